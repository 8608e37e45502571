"""Finds the global buffers into which a kernel copies a parameter's tensor map with plain stores."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from fenceproof.analyze.origins import Origin, param_key
from fenceproof.isa.effects import Access
from fenceproof.launch.params import TENSOR_MAP_BYTES
from fenceproof.launch.types import TensorMap

if TYPE_CHECKING:
    from fenceproof.analyze.kernel import Kernel


def copied_maps(kernel: Kernel) -> dict[Hashable, TensorMap]:
    """By buffer. One that gets maps of different boxes is left out, since only its offsets tell them apart."""
    found: dict[Hashable, set[TensorMap]] = {}
    for node in kernel.flow.nodes:
        if not (isinstance(store := node.effect, Access) and store.writes):
            continue
        for buffer in {origin.name for origin in kernel.origins.of(store.ref)} & kernel.map_buffers:
            for source in kernel.producers((slot, node) for slot in store.values):
                if isinstance(source.effect, Access):
                    found.setdefault(buffer, set()).update(_maps_read(kernel, source.effect))
    return {buffer: maps.pop() for buffer, maps in found.items() if len(maps) == 1}


def _maps_read(kernel: Kernel, load: Access) -> Iterator[TensorMap]:
    start, origins = kernel.origins.constant(load.ref.slot), kernel.origins.of(load.ref)
    for (position, offset), given in kernel.launch.tensor_maps.items():
        declared = kernel.function.params[position]
        holds_map = Origin("param", declared.name) in origins and (declared.size or 0) >= TENSOR_MAP_BYTES
        if holds_map and (start is None or 0 <= param_key(start + load.ref.offset)[1] - offset < TENSOR_MAP_BYTES):
            yield replace(given, shape=None)
