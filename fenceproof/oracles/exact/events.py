"""Guarded events: what the memory model sees of a litmus test or of a kernel."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum

from fenceproof.oracles.exact.formula import TRUE
from fenceproof.oracles.exact.order import Node

GENERIC = "generic"


class Scope(IntEnum):
    """`THREAD` is the scope of a weak access: it is morally strong only with its own thread."""

    THREAD = 0
    CTA = 1
    CLUSTER = 2
    GPU = 3
    SYS = 4


@dataclass(frozen=True, slots=True)
class Place:
    gpu: int
    cluster: int
    cta: int
    thread: int

    def distance(self, other: Place) -> Scope:
        """The narrowest scope that holds both threads."""
        if self.gpu != other.gpu:
            return Scope.SYS
        if self.cluster != other.cluster:
            return Scope.GPU
        if self.cta != other.cta:
            return Scope.CLUSTER
        return Scope.THREAD if self.thread == other.thread else Scope.CTA


@dataclass(eq=False, slots=True)
class Strand:
    """The events of one thread. Those that run, run in the order of this list."""

    place: Place
    events: list[Event] = field(default_factory=list)


@dataclass(eq=False, slots=True, kw_only=True)
class Event:
    """Adds itself to the end of its strand."""

    strand: Strand
    node: Node
    guard: str = TRUE  # the thread's path leads here
    ran: str = TRUE  # and the thread has got this far
    scope: Scope = Scope.THREAD
    acquire: bool = False
    release: bool = False
    index: int = field(init=False)

    def __post_init__(self) -> None:
        self.index = len(self.strand.events)
        self.strand.events.append(self)

    @property
    def place(self) -> Place:
        return self.strand.place

    def in_scope_of(self, other: Event) -> bool:
        return self.place.distance(other.place) <= min(self.scope, other.scope)


@dataclass(eq=False, slots=True, kw_only=True)
class Fence(Event):
    sequential: bool = False


@dataclass(eq=False, slots=True, kw_only=True)
class ProxyFence(Event):
    proxies: frozenset[str]  # those that it joins with the generic one; "alias" joins virtual addresses


@dataclass(eq=False, slots=True, kw_only=True)
class Access(Event):
    location: object
    address: object = None  # tells the virtual addresses of one location apart
    proxy: str = GENERIC

    def morally_strong(self, other: Access) -> bool:
        return self.in_scope_of(other) and self.proxy == other.proxy and self.address == other.address


@dataclass(eq=False, slots=True, kw_only=True)
class Read(Access):
    value: str
    may_acquire: bool = True  # false for the read inside `red`
    compares: bool = False  # the read of a compare-and-swap


@dataclass(eq=False, slots=True, kw_only=True)
class Write(Access):
    value: str
    updates: Read | None = None  # the read of the same atomic operation
