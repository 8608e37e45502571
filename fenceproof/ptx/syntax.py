"""A PTX module as typed data. Names are resolved: those declared in nested `{ }` scopes are made unique."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import Struct

Dim3 = tuple[int, int, int]


@dataclass(frozen=True, slots=True)
class SourceLocation:
    file: str
    line: int
    column: int = 0
    inlined_at: tuple[SourceLocation, ...] = ()  # the outer frames, nearest first


class Register(Struct, frozen=True):
    """A key of `Function.registers`, or else a special register such as `%tid.x`."""

    name: str
    negated: bool = False


class Immediate(Struct, frozen=True):
    """An integer as written (maybe negative), or the bits of a float of `float_bits` bits."""

    value: int
    float_bits: int = 0


class Symbol(Struct, frozen=True):
    """The name of a variable, parameter, function, label or `.branchtargets` list."""

    name: str
    offset: int = 0


class Address(Struct, frozen=True):
    """`[base+offset]`. What follows a comma, such as the coordinates of a tensor copy, is in `rest`."""

    base: Register | Symbol | None
    offset: int = 0
    rest: tuple[Operand, ...] = ()


class Vector(Struct, frozen=True):
    """`{a, b}`, a pair of results `a|b`, or the `(a, b)` of a call."""

    items: tuple[Operand, ...]


class Sink(Struct, frozen=True):
    """`_`"""


Operand = Register | Immediate | Symbol | Address | Vector | Sink


@dataclass(frozen=True, slots=True, eq=False)
class Instruction:
    opcode: str  # with its modifiers: "ld.shared.v4.u32"
    operands: tuple[Operand, ...]
    guard: Register | None
    line: int  # from 1
    column: int  # from 0, of the guard or else the opcode; inline asm puts several instructions on a line
    span: tuple[int, int]  # in `Module.text`, from the guard to just after the semicolon
    source: SourceLocation | None = None


@dataclass(frozen=True, slots=True)
class Variable:
    name: str
    space: str  # "shared", "global", "const", "local" or "param"
    size: int | None  # bytes; None for `name[]`, which in shared memory is the dynamic region
    align: int
    type: str  # of an element: "b8", "u64"
    line: int
    is_array: bool = False
    is_pointer: bool = False  # a parameter marked `.ptr`
    initializer: bytes | None = None  # None also where it holds addresses
    holds_addresses: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Function:
    name: str
    is_entry: bool
    line: int
    params: tuple[Variable, ...]
    returns: tuple[Variable, ...]
    instructions: tuple[Instruction, ...]
    labels: Mapping[str, int]  # to the index of the next instruction, which may be one past the last
    registers: Mapping[str, int]  # every register that is used, with its bits; a predicate has 1
    variables: tuple[Variable, ...] = ()  # of the body; after `kernel_of`, also the module's that it names
    branch_targets: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    reqntid: Dim3 | None = None
    maxntid: Dim3 | None = None
    reqnctapercluster: Dim3 | None = None
    minnctapersm: int | None = None
    maxnreg: int | None = None
    blocks_are_clusters: bool = False  # the host gives the grid in clusters
    body_start: int = 0  # in `Module.text`, just after the opening brace


class Module(Struct, frozen=True, eq=False):
    file: str
    text: str
    version: tuple[int, int]
    target: str
    functions: tuple[Function, ...]
    variables: tuple[Variable, ...]

    @property
    def entries(self) -> tuple[Function, ...]:
        return tuple(function for function in self.functions if function.is_entry)
