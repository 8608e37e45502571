"""Everything that is known of one kernel's launch, from the spec, the metadata and the PTX."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from msgspec import Struct

from fenceproof.ptx.syntax import Dim3, Instruction

ParamKey = tuple[int, int]  # position of the parameter, and byte offset within it
GRID = "grid"  # an operator on an axis, which gives the CTAs along it
EARLIER_LAUNCH, ANOTHER_GPU, NOBODY = WRITERS = ("earlier-launch", "another-gpu", "nobody")


@dataclass(frozen=True, slots=True)
class Buffer:
    size: int
    fill: int | None = None
    words: Mapping[int, int] = field(default_factory=dict)  # 32-bit words by byte offset, on top of `fill`


@dataclass(frozen=True, slots=True)
class Param:
    """A parameter or a field that the spec names: a pointer to `buffer`, or an integer in `low..high`."""

    name: str  # as the spec writes it: "2" or "0+12:s32"
    size: int  # bytes
    low: int = 0  # negative only if it is read as signed; a float is given as its bits
    high: int = 0
    multiple_of: int = 1
    buffer: Buffer | None = None
    is_open: bool = False  # `high` is only the largest value of its type


@dataclass(frozen=True, slots=True)
class TensorMap:
    box: tuple[int, ...]
    element_bytes: int
    swizzle: int = 0
    shape: tuple[int, ...] | None = None
    padded_bits: int = 0  # of elements that take a byte each in shared memory, but whose barrier counts only these


class Field(Struct, frozen=True):
    """A parameter in an `assume` expression. Its value is that of `Launch.params[key]`, which always exists."""

    key: ParamKey


class Operation(Struct, frozen=True):
    """On unbounded integers: + - * // % (the last two by a positive constant), == != < <= > >=, and, or, not."""

    operator: str
    operands: tuple[Expression, ...]


Expression = int | Field | Operation


@dataclass(frozen=True, slots=True)
class Promise:
    """What `assume` says of every element of a buffer, as the kernel starts."""

    size: int  # bytes of an element
    is_signed: bool
    lows: tuple[Expression, ...] = ()
    highs: tuple[Expression, ...] = ()
    rises: bool = False  # no element is less than the one before

    def is_kept(self, elements: Mapping[int, int], evaluate: Callable[[Expression], int]) -> bool:
        """By some of them: their bits, by offset."""
        top = self.is_signed << 8 * self.size - 1
        values = [(elements[offset] ^ top) - top for offset in sorted(elements)]
        return (
            all(evaluate(low) <= value for low in self.lows for value in values)
            and all(value <= evaluate(high) for high in self.highs for value in values)
            and (not self.rises or values == sorted(values))
        )


class SharedPart(NamedTuple):
    """A name for some bytes of dynamic shared memory. Only reports use it."""

    label: str
    start: int
    size: int


class SharedRegion(NamedTuple):
    name: str  # of the PTX variable
    label: str  # the user's name for it, demangled
    start: int
    size: int


SIZE_KINDS = ("uninitialized", "out-of-bounds", "misaligned")  # often just a size that does not fit the launch
OPTIONAL_CHECKS = (*SIZE_KINDS, "proxy-race")
ACCEPTABLE = (*OPTIONAL_CHECKS, "data-race", "divergence")


class Accepted(NamedTuple):
    """An obligation that the user takes for granted."""

    kind: str
    file: str  # the end of a source file's path; empty for a line of the PTX
    line: int
    reason: str

    def covers(self, kind: str, instruction: Instruction) -> bool:
        frames = (instruction.source, *instruction.source.inlined_at) if instruction.source else ()
        in_source = any(f"/{frame.file}".endswith(f"/{self.file}") and frame.line == self.line for frame in frames)
        return kind == self.kind and (in_source if self.file else instruction.line == self.line)


@dataclass(frozen=True, slots=True)
class Launch:
    block: Dim3
    cluster: Dim3 = (1, 1, 1)
    grid: Dim3 | None = None  # None: any grid
    dynamic_shared: int | None = None  # None: not given, so the region is as large as the hardware allows
    shared: tuple[SharedRegion, ...] = ()  # by start; every dynamic variable has the same start
    params: Mapping[ParamKey, Param] = field(default_factory=dict)
    tensor_maps: Mapping[ParamKey, TensorMap] = field(default_factory=dict)
    relations: tuple[Expression, ...] = ()  # the spec's `assume`
    assumptions: tuple[str, ...] = ()  # what was inferred, to be printed
    guessed: frozenset[str] = frozenset()  # "block" and "cluster", if a launch may have others
    accepted: tuple[Accepted, ...] = ()
    unchecked: frozenset[str] = frozenset()  # of `OPTIONAL_CHECKS`
    all_buffers: bool = False  # no proof may leave out a buffer that the kernel reads and writes
    written_by: Mapping[ParamKey, str] = field(default_factory=dict)  # of `WRITERS`, for a pointer or a tensor map
    names: tuple[str, ...] = ()  # of the parameters; empty where none is known
    grid_relations: tuple[Expression, ...] = ()  # of `assume`, that speak of a free grid; each is a 1 in `relations`
    promises: Mapping[ParamKey, Promise] = field(default_factory=dict)  # of `assume`, by pointer
    shared_parts: tuple[SharedPart, ...] = ()  # of the last region of `shared`

    def excuses(self, kind: str, instruction: Instruction) -> Accepted | None:
        return next((entry for entry in self.accepted if entry.covers(kind, instruction)), None)

    @property
    def fills_its_sm(self) -> bool:
        """Whether a CTA has over half of an SM's shared memory, so that no other runs beside it."""
        return (self.dynamic_shared or 0) > 114 << 10

    @property
    def threads(self) -> int:
        return prod(self.block)
