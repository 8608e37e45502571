"""Draws concrete launches that a spec allows."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from math import prod
from random import Random

from fenceproof.analyze import Kernel
from fenceproof.analyze.flow import Node
from fenceproof.analyze.origins import param_key
from fenceproof.analyze.parameter_roles import ParameterRoles, Role
from fenceproof.isa.effects import Access, TryCancel
from fenceproof.launch.samples import Data, Sample, Style
from fenceproof.launch.types import Param, ParamKey
from fenceproof.prove.relations import fitted
from fenceproof.ptx.syntax import Dim3
from fenceproof.results import Value, Witness
from fenceproof.terms.path import Solver

_ONE = {4: int.from_bytes(struct.pack("<f", 1), "little"), 8: int.from_bytes(struct.pack("<d", 1), "little")}
_FLOAT = re.compile(r"\.b?f(16|32|64)$")
_GRID = 2  # clusters along each axis that the kernel reads, if the spec gives no grid
_WHOLE_GRID, _STOLEN_GRID = 6, 8
_MOST_BITS = 6  # for a parameter by which the kernel shifts


class Sampler:
    """Without a `solver`, its launches may miss the relations of the spec."""

    def __init__(self, kernel: Kernel, solver: Solver | None = None) -> None:
        self.kernel, self.launch, self._solver = kernel, kernel.launch, solver
        given = self.launch.params  # a pointer may be given as a number, such as null
        self.pointers = kernel.pointers - given.keys() | {key for key, param in given.items() if param.buffer}
        self._sizes: dict[ParamKey, int] = {}
        self._floats: set[ParamKey] = set()
        for key, size, is_float in self._parameter_reads():
            if not self._overlaps_another(key, size):
                self._sizes[key] = size
                self._floats |= {key} if is_float else set()
        self._roles = ParameterRoles(kernel)
        self._elements = {key: node.effect.element for key, node in self._loads() if isinstance(node.effect, Access)}

    def _parameter_reads(self) -> Iterator[tuple[ParamKey, int, bool]]:
        for node in self.kernel.flow.nodes:
            if not (isinstance(read := node.effect, Access) and read.ref.space == "param"):
                continue
            start, is_float = (
                self.kernel.origins.constant(read.ref.slot),
                node.instruction.opcode.endswith(("f32", "f64")),
            )
            for index in range(read.elements) if start else ():
                yield param_key((start or 0) + read.ref.offset + index * read.element), read.element, is_float

    def _overlaps_another(self, key: ParamKey, size: int) -> bool:
        taken = {**dict.fromkeys(self.pointers, 8), **{k: p.size for k, p in self.launch.params.items()}, **self._sizes}
        return any(
            position == key[0] and offset < key[1] + size and key[1] < offset + width
            for (position, offset), width in taken.items()
        )

    def _loads(self) -> Iterator[tuple[ParamKey, Node]]:
        """From the buffers whose contents nobody promises. Flags are taken to start at 0."""
        kernel = self.kernel
        accesses = [(node, node.effect) for node in kernel.flow.nodes if isinstance(node.effect, Access)]
        flags = {origin for _, access in accesses if access.order.scope for origin in kernel.origins.of(access.ref)}
        for node, access in accesses:
            if access.results and any(kernel.global_refs(node)) and not kernel.is_filled(access.ref):
                for origin in kernel.origins.of(access.ref) - flags:
                    if isinstance(origin.name, tuple) and origin.name not in self.launch.tensor_maps:
                        yield origin.name, node

    def draw(self, sizes: Iterator[int], style: Style | None, scale: int, dice: Random, first: bool = False) -> Sample:
        """`sizes` proposes each integer. Without a `style`, buffers hold zeros.

        Unlike the others, the `first` cluster has work at any size.
        """
        values = {}
        for key, width in self._sizes.items():
            values[key] = width, _ONE[width] if key in self._floats else 1 if width == 1 else next(sizes)
        shifts = (key for key in values if self._roles.of(key) is Role.SHIFT)
        values |= {key: (values[key][0], min(values[key][1], _MOST_BITS)) for key in shifts}
        halving = (key for key in values if self._roles.of(key) is Role.RECIPROCAL)
        values |= {key: (values[key][0], 1 << 8 * values[key][0] - 1) for key in halving}
        for key, param in self.launch.params.items():
            values |= {} if param.buffer else {key: (param.size, _nearest(param, next(sizes)))}
        data = {key: Data(style, n, scale, dice.getrandbits(32)) for key, n in self._elements.items() if style}
        grid = self._grid()
        if self._solver:
            sample = fitted(self.kernel, self._solver, Sample(grid, ((0, 0, 0),), values, data))
            values, grid = dict(sample.values), sample.grid
        every = [(x, y, z) for z, y, x in islice(product(*(range(min(n, 8)) for n in reversed(grid))), 64)]
        together = (
            "global" in (self.kernel.signals if first else self.kernel.read_strongly) and prod(grid) <= _WHOLE_GRID
        )
        return Sample(grid, tuple(every if together else every[:1] if first else [dice.choice(every)]), values, data)

    def without_options(self, sample: Sample) -> Sample:
        """With null for each free pointer that the kernel tests for it."""
        tested = (key for key, value in self._roles.modes if value == 0 and key in self.pointers)
        nulls = {key: (8, 0) for key in tested if key not in self.launch.params}
        return replace(sample, values={**sample.values, **nulls})

    def with_reals(self, sample: Sample) -> Sample:
        """With floats in each buffer whose elements go into floating point."""
        reals = {key for key, node in self._loads() if _is_float(self.kernel, node)}
        data = {
            key: Data("real", size, 0, seed) for seed, (key, size) in enumerate(self._elements.items()) if key in reals
        }
        return replace(sample, data={**sample.data, **data}, computes_floats=True)

    def without_flags(self, sample: Sample) -> Sample:
        """With false for each free `bool`."""
        flags = (key for key, size in self._sizes.items() if size == 1 and self._roles.of(key) is not Role.SHIFT)
        return replace(sample, values={**sample.values, **{k: (1, 0) for k in flags if k not in self.launch.params}})

    def _grid(self) -> Dim3:
        launch, holds = self.launch, self.kernel.flow.slots.holds
        read = [f"%ctaid.{axis}" in holds or f"%clusterid.{axis}" in holds for axis in "xyz"]
        x, y, z = (
            launch.grid[axis] // launch.cluster[axis] if launch.grid else _GRID if read[axis] else 1
            for axis in range(3)
        )
        return (_STOLEN_GRID if self.kernel.has(TryCancel) and not launch.grid else x), y, z

    def witness(self, sample: Sample) -> Witness:
        x, y, z = self.launch.cluster
        inside = [(i, j, k) for k in range(z) for j in range(y) for i in range(x)]
        return Witness(
            (sample.grid[0] * x, sample.grid[1] * y, sample.grid[2] * z),
            tuple((a * x + i, b * y + j, c * z + k) for a, b, c in sample.clusters for i, j, k in inside),
            tuple(Value(key, size, value % (1 << 8 * size)) for key, (size, value) in sample.values.items()),
            tuple(sorted(self.pointers - sample.values.keys())),
        )


def _is_float(kernel: Kernel, load: Node) -> bool:
    users = (user for slot in load.writes for user in kernel.flow.readers.get(slot, ()))
    return any(_FLOAT.search(node.instruction.opcode) for node in (load, *users))


def _nearest(param: Param, wanted: int) -> int:
    step = param.multiple_of
    return max(-(-param.low // step), min(param.high // step, -(-wanted // step))) * step
