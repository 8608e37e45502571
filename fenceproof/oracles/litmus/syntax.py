"""A litmus test as data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fenceproof.oracles.exact.events import GENERIC, Place, Scope

Operand = int | str  # a constant or a register


@dataclass(frozen=True, slots=True)
class Name:
    """A name of memory: which location it is, through which virtual address."""

    location: str
    address: str


@dataclass(frozen=True, slots=True)
class Instruction:
    kind: str  # load, store, atom, red, fence, proxy-fence, compute, branch, sync or arrive
    line: int
    operator: str = ""  # of an atomic, a computation or a branch; for a fence, its opcode
    result: str | None = None
    operands: tuple[Operand, ...] = ()
    target: str = ""  # a name of memory, or a label
    semantics: str = "weak"
    scope: Scope = Scope.THREAD
    proxy: str = GENERIC


@dataclass(frozen=True, slots=True)
class Thread:
    place: Place
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    registers: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Register:
    thread: int
    name: str


@dataclass(frozen=True, slots=True)
class Condition:
    operator: str  # "and", "or", "not", or a comparison of two registers, locations or constants
    operands: tuple[Condition | Register | str | int, ...]

    def leaves(self) -> Iterator[Register | str | int]:
        for operand in self.operands:
            if isinstance(operand, Condition):
                yield from operand.leaves()
            else:
                yield operand


@dataclass(frozen=True, slots=True)
class Test:
    name: str
    memory: Mapping[str, int]
    aliases: Mapping[str, Name]
    threads: Mapping[int, Thread]
    quantifier: str  # "exists", "~exists" or "forall"
    condition: Condition

    def resolve(self, name: str) -> Name:
        return self.aliases.get(name, Name(name, name))
