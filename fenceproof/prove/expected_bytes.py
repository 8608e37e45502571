"""Gives a free parameter that says how many bytes a barrier expects the value that its copies need."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from fenceproof.analyze import Kernel
from fenceproof.analyze.byte_parameters import free_byte_parameters
from fenceproof.errors import Undecided
from fenceproof.launch.types import Param, ParamKey
from fenceproof.machine.state.events import UnknownBox
from fenceproof.prove.engine import Engine


def with_expected_bytes(kernel: Kernel, new_engine: Callable[[Kernel], Engine]) -> Kernel:
    if not (parameters := free_byte_parameters(kernel)):
        return kernel
    engine = new_engine(_pinned(kernel, dict.fromkeys(parameters.values(), 0)))
    engine.surveyor.survey.parameters = parameters
    for node, key in parameters.items():
        try:
            engine.infer_boxes(UnknownBox(key, node.instruction.line))
        except Undecided:
            name = _name(kernel, key)
            cause = f"parameter {name} gives the bytes that this barrier expects, and the spec leaves it free"
            raise Undecided(cause, node.instruction.line, f'give its value:\n[params]\n"{name}" = BYTES') from None
    return _pinned(kernel, {key: engine.boxes.sizes[key] for key in parameters.values()})


def _name(kernel: Kernel, key: ParamKey) -> str:
    return f"{key[0]}+{key[1]}:u32" if kernel.function.params[key[0]].is_array else str(key[0])


def _pinned(kernel: Kernel, sizes: Mapping[ParamKey, int]) -> Kernel:
    launch = kernel.launch
    params = {key: Param(_name(kernel, key), 4, size, size) for key, size in sizes.items()}
    why = "the bytes of the copies that it announces (inferred)"
    notes = (*launch.assumptions, *(f"parameter {param.name} is {param.low}, {why}" for param in params.values()))
    return kernel.viewed(launch=replace(launch, params={**launch.params, **params}, assumptions=notes))
