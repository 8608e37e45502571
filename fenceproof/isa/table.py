"""The table of instructions, and the decoding of one against it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from fenceproof.isa.effects import Compute, Effect, Ref, Scope, Slot, Unknown, Unsupported
from fenceproof.ptx.syntax import Address, Function, Immediate, Instruction, Operand, Register, Sink, Symbol, Vector
from fenceproof.terms.algebra import negate
from fenceproof.terms.term import Value

INTEGER = r"[bsu](8|16|32|64)"
FLOAT = r"b?f16(x2)?|f32|f64|f32x2|tf32|u?e\dm\d(x\d)?"
SCOPE = "cta|cluster|gpu|sys"
SHARED = "shared|shared::cta|shared::cluster"
HINTS = r"L[12]::\w+|ca|cg|cs|lu|cv|wb|wt"

# Special registers whose value can differ from one read to the next.
_VOLATILE = re.compile(r"%(clock|globaltimer|pm\d|warpid|smid)")
_WORDS = re.compile(r"[\w:|]*")


class Slots:
    """Numbers the registers, constants and symbols of a kernel, so that one list holds all their values."""

    DISCARD = 0  # takes the results that are written to `_`

    def __init__(self, kernel: Function) -> None:
        self.kernel = kernel
        self.holds: list[str | int | Symbol] = ["_"]
        self.volatile: set[Slot] = set()
        self._numbers: dict[str | int | Symbol, Slot] = {}

    def of(self, content: str | int | Symbol) -> Slot:
        slot = self._numbers.get(content)
        if slot is None:
            slot = self._numbers[content] = len(self.holds)
            self.holds.append(content)
            if isinstance(content, str) and content not in self.kernel.registers and _VOLATILE.match(content):
                self.volatile.add(slot)
        return slot

    def flag(self) -> Slot:
        """A new predicate that no instruction names. It starts false."""
        return self.of(f"?{len(self.holds)}")

    def word(self) -> Slot:
        """The same with 32 bits."""
        return self.of(f"*{len(self.holds)}")

    def bits(self, slot: Slot) -> int:
        content = self.holds[slot]
        if isinstance(content, str) and content[0] in "?*":
            return 1 if content[0] == "?" else 32
        return self.kernel.registers.get(content, 64) if isinstance(content, str) else 64


class NotUnderstood(Exception):
    """An instruction has a form that its entry does not cover."""


class Decoded:
    """An instruction while its entry reads it. What the entry reads and writes is noted for the slice."""

    def __init__(self, instruction: Instruction, slots: Slots) -> None:
        self.instruction, self.operands, self.slots = instruction, instruction.operands, slots
        self.name = ""
        self.modifiers: Mapping[str, str] = {}
        self.reads: list[Slot] = []
        self.writes: list[Slot] = []
        self.payload: list[Slot] = []  # read only if something asks what was stored
        self.prelude: list[tuple[Slot, Slot]] = []  # negated predicates: where to, where from
        self.effect: Effect = Effect()

    def __getitem__(self, name: str) -> str:
        return self.modifiers.get(name, "")

    def bits(self, name: str = "type") -> int:
        return bits_of(self[name])

    def scope(self, default: Scope) -> Scope:
        return {"cta": Scope.CTA, "cluster": Scope.CLUSTER, "": default}.get(self["scope"], Scope.GPU)

    def slot(self, operand: Operand | int) -> Slot:
        if type(operand) is Register and not operand.negated:  # most are, and a pattern is slow
            return self.slots.of(operand.name)
        match operand:
            case Register(name):
                self.prelude.append((self.slots.of(f"!{name}"), self.slots.of(name)))
                return self.prelude[-1][0]
            case Immediate(value, 64) if {"f32", "f64"}.intersection(self.instruction.opcode.split(".")) == {"f32"}:
                return self.slots.of(int(np.uint64(value).view(np.float64).astype(np.float32).view(np.uint32)))
            case Immediate(value) | int(value):
                return self.slots.of(value)
            case Symbol():
                return self.slots.of(operand)
        raise NotUnderstood("this kind of operand")

    def read(self, operand: Operand | int) -> Slot:
        self.reads.append(self.slot(operand))
        return self.reads[-1]

    def read_all(self, *operands: Operand) -> tuple[Slot, ...]:
        slots = tuple([self.slot(item) for operand in operands for item in items(operand)])
        self.reads += slots
        return slots

    def data(self, *operands: Operand) -> tuple[Slot, ...]:
        slots = tuple(self.slot(item) for operand in operands for item in items(operand))
        self.payload += slots
        return slots

    def write(self, operand: Operand) -> tuple[Slot, ...]:
        slots = tuple(map(self._result, items(operand)))
        self.writes += slots
        return slots

    def _result(self, item: Operand) -> Slot:
        if isinstance(item, Register):
            return self.slot(item)
        if isinstance(item, Sink):
            return Slots.DISCARD
        raise NotUnderstood("a result that is not a register")

    def address(self, operand: Operand, space: str) -> Ref:
        if not isinstance(operand, Address):
            raise NotUnderstood("an address without brackets")
        space = {"": "generic", "shared": "shared::cta", "param::entry": "param"}.get(space, space)
        return Ref(self.read(operand.base or 0), operand.offset, space)

    def constant(self, operand: Operand) -> int:
        if not isinstance(operand, Immediate):
            raise NotUnderstood("a register where a constant is needed")
        return operand.value

    def compute(
        self, function: Callable[..., Value | tuple[Value, ...]], *, adds: tuple[int, ...] = (), exact: bool = True
    ) -> Effect:
        """The first operand is a function of the others. `adds` are those that pass into it unscaled."""
        results, inputs = self.write(self.operands[0]), self.read_all(*self.operands[1:])
        if not self.slots.volatile.isdisjoint(inputs):
            self.reads.clear()
            return Unknown(results)
        return Compute(function, inputs, results, tuple(map(inputs.__getitem__, adds)), exact)


def items(operand: Operand) -> tuple[Operand, ...]:
    return operand.items if isinstance(operand, Vector) else (operand,)


@cache
def bits_of(type_name: str) -> int:
    if type_name == "pred":
        return 1
    found = re.fullmatch(r"[a-z]+?(\d+)(?:x(\d))?", type_name)
    if found is None:
        raise NotUnderstood("this type")
    return int(found[1]) * int(found[2] or 1)


Builder = Callable[[Decoded], Effect]


class Entry(NamedTuple):
    name: str
    modifiers: Mapping[str, str]  # regular expressions; those of `ignored` may come any number of times
    build: Builder


_TABLE: dict[str, list[Entry]] = {}


def instruction(*names: str, **modifiers: str) -> Callable[[Builder], Builder]:
    """Registers an entry. An instruction with a modifier that no entry of its name lists is not supported."""

    def register(build: Builder) -> Builder:
        for name in names:
            _TABLE.setdefault(name, []).append(Entry(name, modifiers, build))
        return build

    return register


def catalogue() -> list[tuple[str, str, tuple[str, ...]]]:
    """The family, name and modifier patterns of every entry."""
    entries = [entry for group in _TABLE.values() for entry in group]
    return sorted((e.build.__module__.rpartition(".")[2], e.name, tuple(e.modifiers.values())) for e in entries)


def _fits(pattern: str, word: str) -> bool:
    """Most patterns only list words, and need not be compiled."""
    return word in pattern.split("|") if _WORDS.fullmatch(pattern) else re.fullmatch(pattern, word) is not None


@cache
def _look_up(opcode: str) -> tuple[Entry, dict[str, str]] | None:
    words = opcode.split(".")
    for length in range(len(words), 0, -1):
        for entry in _TABLE.get(".".join(words[:length]), ()):
            chosen: dict[str, str] = {}
            for word in words[length:]:
                roles = (r for r, pattern in entry.modifiers.items() if r not in chosen and _fits(pattern, word))
                if (role := next(roles, None)) is None:
                    break
                if role != "ignored":
                    chosen[role] = word
            else:
                return entry, chosen
    return None


def decode(source: Instruction, slots: Slots) -> Decoded:
    op = Decoded(source, slots)
    found = _look_up(source.opcode)
    try:
        if found is None:
            raise NotUnderstood("")
        op.name, op.modifiers = found[0].name, found[1]
        op.effect = found[0].build(op)
    except (NotUnderstood, ValueError, IndexError) as error:
        detail = str(error) if isinstance(error, NotUnderstood) else "these operands"
        op = Decoded(source, slots)
        op.effect = Unsupported(f"`{source.opcode}` is not supported" + (f" with {detail}" if detail else ""))
    return op


def negation(target: Slot, source: Slot) -> Compute:
    return Compute(negate, (source,), (target,))
