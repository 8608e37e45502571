"""Reads launches from the host code of CuTe DSL, in MLIR's LLVM dialect.

It is what runs, so a multicast box is already split there. What is not a constant is left out.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from fenceproof.capture.tensor_maps import decoded
from fenceproof.launch.host import HostLaunch
from fenceproof.launch.types import TensorMap
from fenceproof.ptx.syntax import Dim3

ORIGIN = "CuTe DSL's host code"
_VALUE = r"%\w+"
_GRID, _BLOCK, _SHARED, _STREAM, _ATTRIBUTES = range(5)  # fields of `cudaLaunchConfig_t`
_ID, _PADDING, _SETTING = range(3)  # of `cudaLaunchAttribute`
_CLUSTER_DIMENSION = 4
_MOST_PARAMETERS = 1024

Place = tuple[str, tuple[int | str, ...]]  # an `alloca`, and the indices into it: numbers, or values that are none


def launches_in(ir: str, kernels: Sequence[str]) -> dict[str, HostLaunch]:
    found: dict[str, list[HostLaunch]] = {}
    for body in ir.split("llvm.func "):
        function = _Function()
        for line in body.splitlines() if "call @_cudaLaunchKernelEx" in body else ():
            if call := re.search(rf"call @_cudaLaunchKernelEx\(({_VALUE}), ({_VALUE}), ({_VALUE})\)", line):
                symbol = function.symbol(call[2])
                name = max((kernel for kernel in kernels if symbol.endswith(kernel)), key=len, default="")
                found.setdefault(name, []).append(function.launch(call[1], call[3]))
            else:
                function.read(line.strip())
    return {name: all_[0] for name, all_ in found.items() if name and all(other == all_[0] for other in all_)}


class _Function:
    """Its values and memory so far. Its only branches look for a free attribute, so the last store holds."""

    def __init__(self) -> None:
        self._definitions: dict[str, tuple[str, str]] = {}
        self._stored: dict[Place, str] = {}

    def read(self, line: str) -> None:
        if definition := re.match(rf"({_VALUE}) = llvm\.([\w.]+) ?(.*)", line):
            self._definitions[definition[1]] = definition[2], definition[3]
        elif store := re.match(rf"llvm\.store ({_VALUE}), ({_VALUE})", line):
            self._stored[self._place(store[2])] = store[1]

    def _definition(self, value: str | None) -> tuple[str, str, list[str]]:
        operation, rest = self._definitions.get(value or "", ("", ""))
        return operation, rest, re.findall(_VALUE, rest)

    def _place(self, pointer: str) -> Place:
        operation, rest, operands = self._definition(pointer)
        if operation == "getelementptr":
            base, path = self._place(operands[0])
            indices = rest[rest.index("[") + 1 : rest.index("]")].split(", ")
            numbers = [self._index(index) for index in indices]
            return base, (*path, *(numbers[1:] if numbers[0] == 0 and len(numbers) > 1 else numbers))
        if operation in ("ptrtoint", "inttoptr"):
            return self._place(operands[0])
        if operation == "load" and (held := self._held(self._place(operands[0]))):
            return self._place(held)
        return pointer, ()

    def _index(self, text: str) -> int | str:
        number = int(text) if text.isdigit() else self._number(text)
        return text if number is None else number

    def _held(self, place: Place, *indices: int) -> str | None:
        base, path = place[0], (*place[1], *indices)
        return self._stored.get((base, path)) or self._stored.get(
            (base, path[:-1] if path[-1:] == (0,) else (*path, 0))
        )

    def _number(self, value: str | None) -> int | None:
        operation, rest, _ = self._definition(value)
        number = re.match(r"\((-?\d+) :", rest)
        return int(number[1]) if operation == "mlir.constant" and number else None

    def _fixed_bits(self, value: str | None, low: int, high: int) -> int | None:
        """The bits from `low` up to `high`, in their places, where the rest may come from the tensor's sizes."""
        operation, _, operands = self._definition(value)
        if (number := self._number(value)) is not None:
            return number & (1 << high) - (1 << low)
        if operation == "or":
            first, second = (self._fixed_bits(operand, low, high) for operand in operands)
            return None if first is None or second is None else first | second
        if operation == "shl" and (self._number(operands[1]) or 0) >= high:
            return 0
        if operation == "and" and any(self._fixed_bits(operand, low, high) == 0 for operand in operands):
            return 0
        return None

    def symbol(self, kernel: str) -> str:
        operation, rest, operands = self._definition(kernel)
        return self.symbol(operands[0]) if operation == "load" else rest.partition(" : ")[0].strip('@"')

    def launch(self, config: str, arguments: str) -> HostLaunch:
        settings, pointers = self._place(config), self._place(arguments)
        maps = {
            (position, 0): tensor_map
            for position in range(_MOST_PARAMETERS)
            if (pointer := self._held(pointers, position))
            and (tensor_map := self._tensor_map(self._held(self._place(pointer))))
        }
        block, grid = (self._shape(settings, field) for field in (_BLOCK, _GRID))
        return HostLaunch(
            ORIGIN, block, self._cluster(settings), grid, self._number(self._held(settings, _SHARED)), maps
        )

    def _cluster(self, settings: Place) -> Dim3 | None:
        attributes, _ = self._place(self._held(settings, _ATTRIBUTES) or "")
        for (base, path), value in self._stored.items():
            if base == attributes and path[1:] == (_ID,) and self._number(value) == _CLUSTER_DIMENSION:
                return self._shape((base, path[:1]), _SETTING)
        return None

    def _shape(self, settings: Place, field: int) -> Dim3 | None:
        x, y, z = (self._number(self._held(settings, field, axis)) for axis in range(3))
        return (x, y, z) if x and y and z else None

    def _tensor_map(self, value: str | None) -> TensorMap | None:
        operation, rest, operands = self._definition(value)
        if operation == "insertvalue" and "[0] :" in rest:
            return self._tensor_map(operands[0])
        if operation != "load" or not rest.endswith("<(array<16 x i64>)>"):
            return None
        words = self._place(operands[0])
        head, steps, boxes = (
            self._fixed_bits(self._held(words, index), low, high)
            for index, low, high in ((1, 0, 21), (6, 32, 64), (7, 0, 32))
        )
        return None if head is None or steps is None or boxes is None else decoded(head, steps >> 32, boxes)
