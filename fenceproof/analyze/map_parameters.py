"""Finds the parameters that hold tensor maps, or point to them."""

from __future__ import annotations

from fenceproof.analyze.flow import Flow
from fenceproof.analyze.origins import Origins, param_key
from fenceproof.isa.effects import BulkCopy, MapCopy
from fenceproof.launch.params import TENSOR_MAP_BYTES
from fenceproof.launch.types import Launch, ParamKey
from fenceproof.ptx.syntax import Function


def map_parameters(function: Function, launch: Launch) -> list[ParamKey]:
    """Those that a tensor copy uses as the host made them. One whose place in a struct is computed is missed."""
    flow = Flow(function)
    origins = Origins(function, flow, launch)
    whole = {param.name: (at, 0) for at, param in enumerate(function.params) if param.size == TENSOR_MAP_BYTES}
    found, made = set[ParamKey](), set[object]()
    for node in flow.nodes:
        if isinstance(copy := node.effect, MapCopy):
            made.update(origin.name for origin in origins.of(copy.target))
        elif isinstance(copy, BulkCopy) and copy.coordinates:
            descriptor = copy.source if copy.barrier else copy.target
            address = origins.constant(descriptor.slot)
            for space, name in origins.of(descriptor):
                if isinstance(name, tuple):
                    found.add(name)
                elif space == "param" and (address or name in whole):
                    found.add(param_key(address + descriptor.offset) if address else whole[name])
    return sorted(found - made)
