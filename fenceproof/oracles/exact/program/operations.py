"""What a thread does, once it is unrolled. `guard` says whether the thread's path leads to the operation."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from fenceproof.launch.types import Buffer, ParamKey
from fenceproof.oracles.exact.events import Place, Scope
from fenceproof.oracles.exact.program.values import Term, Value, bounds
from fenceproof.ptx.syntax import Dim3, Instruction

WARP = 32


@dataclass(frozen=True, slots=True, eq=False)
class Region:
    """A buffer or a variable in global memory, or the shared memory of one CTA."""

    label: str
    cta: int | None = None  # of shared memory
    pointer: ParamKey | None = None
    buffer: Buffer | None = None  # None where the size is not known
    contents: bytes | None = None  # of a variable

    @property
    def is_unfilled(self) -> bool:
        """Whether it is a buffer whose contents the spec leaves open."""
        return self.pointer is not None and (self.buffer is None or self.buffer.fill is None)


@dataclass(frozen=True, slots=True)
class Span:
    region: Region
    offset: Value  # of 64 bits
    size: int

    @property
    def extent(self) -> tuple[int, int]:
        """The first byte that it can cover, and one past the last."""
        low, high = bounds(self.offset)
        return low, high + self.size


@dataclass(slots=True, eq=False)
class Operation:
    instruction: Instruction
    guard: Value
    visit: int = field(default=0, kw_only=True)  # the same for all operations of one execution of an instruction


@dataclass(slots=True, eq=False)
class Access(Operation):
    """A load, a store, or both at once."""

    span: Span
    loaded: Term | None
    stored: Value | None
    scope: Scope = Scope.THREAD
    acquire: bool = False
    release: bool = False
    used: tuple[Span, ...] = ()  # what it loads, less the elements of a vector whose registers nothing reads
    polled: bool = False  # it lies in a spin

    def has(self, modifier: str) -> bool:
        return modifier in self.instruction.opcode.split(".")


@dataclass(slots=True, eq=False)
class SkippedCopy(Operation):
    """A `cp.async` whose predicate was false."""

    span: Span


@dataclass(slots=True, eq=False)
class Fault(Operation):
    """An error whenever it is reached."""

    kind: str
    message: str


@dataclass(slots=True, eq=False)
class Unfollowed(Operation):
    """The verdict is unknown if it is reached."""

    what: str


@dataclass(slots=True, eq=False)
class Assertion(Operation):
    """A test that leads to a trap unless it holds."""

    holds: Value


@dataclass(slots=True, eq=False)
class Fence(Operation):
    scope: Scope
    acquire: bool
    release: bool
    sequential: bool


@dataclass(slots=True, eq=False)
class InitFence(Operation):
    pass


@dataclass(slots=True, eq=False)
class ProxyFence(Operation):
    spaces: frozenset[str]


@dataclass(slots=True, eq=False)
class WarpMeeting(Operation):
    family: str  # meets only its own kind: "matrix", or else its opcode
    mask: int


@dataclass(slots=True, eq=False)
class CtaBarrier(Operation):
    number: int
    threads: int | None
    waits: bool
    aligned: bool


@dataclass(slots=True, eq=False)
class ClusterBarrier(Operation):
    waits: bool  # else it arrives
    relaxed: bool
    aligned: bool


@dataclass(slots=True, eq=False)
class BarrierUse(Operation):
    barrier: Span


@dataclass(slots=True, eq=False)
class Init(BarrierUse):
    count: int


@dataclass(slots=True, eq=False)
class Invalidate(BarrierUse):
    pass


@dataclass(slots=True, eq=False)
class Signal(BarrierUse):
    """One atomic step of an mbarrier: bytes are expected (or delivered, if negative), and arrivals are counted."""

    count: int
    bytes: int
    scope: Scope
    release: bool


@dataclass(slots=True, eq=False)
class Wait(BarrierUse):
    parity: Value
    token: tuple[int, ...] | None  # else the parity counts; the positions of the arrivals that can have given it
    scope: Scope
    acquire: bool
    result: Term
    blocking: bool = False  # it stands for a whole spin


@dataclass(slots=True, eq=False)
class CopyArrival(BarrierUse):
    counted: bool  # `.noinc`: the count of `init` includes it


@dataclass(slots=True, eq=False)
class Copy(Operation):
    bulk: bool
    barrier: Span | None  # else it completes in a group
    source: Span | None  # None for a tensor, a register or nothing
    target: Span
    size: int
    contents: tuple[Value, ...] = ()  # with no source: what decides the bytes, such as a map and coordinates


@dataclass(slots=True, eq=False)
class Commit(Operation):
    bulk: bool


@dataclass(slots=True, eq=False)
class GroupWait(Operation):
    bulk: bool
    pending: int
    reads_only: bool


@dataclass(slots=True, eq=False)
class Stall(Operation):
    """The thread goes no further: its spin fails, it traps, or it is cut off at the loop bound."""

    cause: Literal["spin", "trap", "bound"]
    polled: tuple[Operation, ...] = ()
    futile: Value = 1  # of a spin: with what it polled, it fails or traps at any time


@dataclass(slots=True, eq=False)
class Thread:
    place: Place  # its `cta` is an index into `Program.ctas`
    operations: list[Operation] = field(default_factory=list)

    @property
    def warp(self) -> tuple[int, int]:
        return self.place.cta, self.place.thread // WARP


@dataclass(frozen=True, slots=True)
class Cta:
    position: Dim3
    cluster: int
    rank: int
