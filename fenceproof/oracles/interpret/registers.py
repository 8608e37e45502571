"""Follows the values in a warp's registers, to see whether one is touched while a `wgmma` owns it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec import Struct

from fenceproof.ptx.forms import has_result
from fenceproof.ptx.operands import names
from fenceproof.ptx.syntax import Immediate, Instruction, Vector

Misuse = tuple[Instruction, str]  # the other instruction, and what is wrong


class _Value(Struct, frozen=True, eq=False):
    writer: Instruction | None  # None for the result of a `wgmma`
    fences: int  # that had run when it was written


@dataclass(eq=False)
class _Flight:
    wgmma: Instruction
    results: set[_Value]
    operands: dict[str, frozenset[_Value]]
    commits: int = 0


def _shape(wgmma: Instruction) -> list[str]:
    return re.findall(r"m64n\d+k\d+", wgmma.opcode)


@dataclass
class RegisterWatch:
    held: dict[object, frozenset[_Value]] = field(default_factory=dict)  # by register or constant
    flights: list[_Flight] = field(default_factory=list)
    fences: int = 0

    def see(self, instruction: Instruction) -> Iterator[Misuse]:
        opcode, operands = instruction.opcode, instruction.operands
        if opcode.startswith("wgmma.fence"):
            self.fences += 1
        elif opcode.startswith("wgmma.commit"):
            for flight in self.flights:
                flight.commits += 1
        elif opcode.startswith("wgmma.wait") and isinstance(newest := operands[0], Immediate):
            self.flights = [flight for flight in self.flights if flight.commits <= newest.value]
        elif opcode.startswith("wgmma.mma"):
            yield from self._issue(instruction)
        elif opcode.startswith("mov."):
            yield from self._move(instruction)
        else:
            results = has_result(instruction)
            yield from self._read(self._values(*names(operands[results:])), self.flights)
            for name in names(operands[:results]):
                yield from self._write(name, frozenset([_Value(instruction, self.fences)]))

    def _values(self, *registers: object) -> frozenset[_Value]:
        return frozenset[_Value]().union(*(self.held.get(register, ()) for register in registers))

    def _read(self, values: frozenset[_Value], flights: list[_Flight]) -> Iterator[Misuse]:
        return ((flight.wgmma, "its result is not there yet") for flight in flights if flight.results & values)

    def _write(self, register: str, values: frozenset[_Value]) -> Iterator[Misuse]:
        old, self.held[register] = self._values(register), values
        for flight in self.flights:
            if flight.operands.get(register, values) != values:
                yield flight.wgmma, "it may still read the register"
            if any(all(value not in held for held in self.held.values()) for value in flight.results & old):
                yield flight.wgmma, "it may still write the register"

    def _move(self, move: Instruction) -> Iterator[Misuse]:
        targets, source = list(names(move.operands[:1])), move.operands[1]
        sources: list[object] = [*names([source])] or [source]
        for origin in sources:
            self.held.setdefault(origin, frozenset([_Value(move, 0)]))
        pieces = [self._values(origin) for origin in sources]
        for index, target in enumerate(targets):
            yield from self._write(target, pieces[index] if len(pieces) == len(targets) else frozenset().union(*pieces))

    def _issue(self, wgmma: Instruction) -> Iterator[Misuse]:
        results, a = list(names(wgmma.operands[:1])), wgmma.operands[1]
        operands = {name: self._values(name) for name in (names([a]) if isinstance(a, Vector) else ())}
        yield from self._read(self._values(*operands), self.flights)
        yield from self._read(self._values(*results), [f for f in self.flights if _shape(f.wgmma) != _shape(wgmma)])
        for value in self._values(*results, *operands):
            if value.writer and value.fences == self.fences:
                yield value.writer, "no wgmma.fence lies between them"
        self.held.update({name: frozenset([_Value(None, 0)]) for name in results})
        self.flights.append(_Flight(wgmma, set(self._values(*results)), operands))
