"""The state of a cluster, or of a small grid, on one path."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from fenceproof.analyze.flow import Node
from fenceproof.analyze.program import NO_LOOP, Edge
from fenceproof.isa.effects import Scope
from fenceproof.machine.state.events import Event, Violation
from fenceproof.machine.state.footprints import Region, Token
from fenceproof.machine.state.guarded_writes import GuardedWrites, Rows
from fenceproof.machine.state.knowledge import Fact, Knowledge
from fenceproof.terms.facts import Facts
from fenceproof.terms.term import Value


class Unwritten(NamedTuple):
    """What a read has got from bytes that hold no data."""

    read: Node
    cta: int
    threads: int | None  # that got it. None if any thread of the cluster may hold it by now
    stored: int = 0  # the shared bytes to which it has gone since
    is_ahead: bool = False  # only the next iteration of its loop would use it


@dataclass(slots=True)
class Fold:
    """A branch whose sides run one after the other under symbolic guards, and whose results are then merged."""

    to_join: Edge
    outer: list[Value]  # holds the guard from before the branch
    waiting: list[tuple[Edge, list[Value]]]
    merged: list[Value] | None = None

    @property
    def join(self) -> int:
        return self.to_join.pc

    def copy(self) -> Fold:
        waiting = [(edge, values.copy()) for edge, values in self.waiting]
        return Fold(self.to_join, self.outer.copy(), waiting, self.merged and self.merged.copy())


@dataclass(slots=True, eq=False)
class Group:
    """Threads of one CTA that stand at the same step. Stepping together orders nothing."""

    cta: int
    mask: int  # 0 once it has exited or joined another
    pc: int
    values: list[Value]
    joins: tuple[tuple[int, int], ...] = ()  # where it will wait for which threads, innermost last
    folds: list[Fold] = field(default_factory=list)
    held: tuple[int, int] | None = None  # the CTA barrier at which it has arrived, and which will move it on
    resting: bool = False  # it has started a new iteration in this round
    lazy: bool = False  # it starts its iteration only when no other group can
    granted: int | None = None  # the outcome chosen for the step at which it stands
    expects: Value | None = None  # the early try that the next spin must repeat
    waits_on: frozenset[tuple[Value, Value]] = frozenset()  # conditions that keep it in a wait
    skipped: int | None = None  # the step at which others of its warp or warpgroup wait, and that it went round
    has_met: bool = False  # other paths, at the branch where it stands
    was_fed: bool = False  # a producer has run in this iteration of an outer loop. It only steers the schedule
    stage: Hashable = None  # where its counters stand in their ring. It only keeps states apart

    def copy(self) -> Group:
        folds = [fold.copy() for fold in self.folds]
        return Group(
            self.cta,
            self.mask,
            self.pc,
            self.values.copy(),
            self.joins,
            folds,
            self.held,
            self.resting,
            self.lazy,
            self.granted,
            self.expects,
            self.waits_on,
            self.skipped,
            self.has_met,
            self.was_fed,
            self.stage,
        )


class Mbarrier(NamedTuple):
    expected: int
    pending: int
    tx: Value = 0
    parity: int = 0  # of the phase in progress
    observed: bool = True  # some wait has seen the last completed phase
    arrived: bool = False  # the phase in progress has had an arrival
    tried: tuple[int, int] = (0, 0)  # by parity, the threads whose early try is still good
    announced: tuple[tuple[int, Value], ...] = ()  # threads and bytes of each `expect_tx` without an arrival
    late: Value | None = None  # the bytes of those that no arrival is ordered after, if there are any
    landed_after: Value = 0  # bytes whose copies are ordered after all of those


class Round(NamedTuple):
    """A CTA barrier that is filling."""

    needs: int | None  # threads; None for all that have not exited
    reduces: bool
    present: int = 0  # threads that wait for the rest of their warp
    arrived: int = 0
    counted: int = 0  # 32 for each arrival of a warp


class FlagWrite(NamedTuple):
    values: tuple[Value, ...]
    thread: int  # -1 for what was there before
    scope: Scope
    heads: tuple[int, ...]  # the writes whose releases a read of this one acquires
    eager: bool = False  # it ran without being interleaved
    read_together: bool = False  # by several warps in one step


class MapFields(NamedTuple):
    """What we follow of a tensor map in memory. None is not known."""

    box: tuple[int | None, ...]
    steps: tuple[int, ...] = (1,) * 5
    rank: int | None = None
    element_bytes: int | None = None
    swizzle: int | None = None
    interleaved: bool = False
    padded_bits: int = 0
    tensor: Hashable = None


class Allocations(NamedTuple):
    live: tuple[tuple[int, int], ...] = ()  # first column and count
    last: int = 512  # 0 once the permit is given up
    slots: frozenset[int] = frozenset()  # where addresses were stored
    calls: int = 0  # of `alloc` and `dealloc`, in a pair of CTAs


class Registers(NamedTuple):
    """Of one warp."""

    each: int  # for each thread
    ahead: tuple[Node, ...] = ()  # each `setmaxnreg` that it has run, and the rest of its warpgroup not yet


class Terms(NamedTuple):
    """Of an access whose token only bounds it."""

    guard: Value
    address: Value | None  # None if the token has it exactly
    size: int
    known: tuple[Fact, ...] = ()  # if it stands for those of earlier rounds, who knew of them at its first in this one


class Shifted(NamedTuple):
    """Such an access to an array, whose address is a concrete one plus a number of the state."""

    token: Token
    address: Value
    size: int


Location = tuple[Region, int]


class Placed(NamedTuple):
    """A list in shared memory."""

    first: int  # the place of ticket 0
    size: int
    end: int


class Draw(NamedTuple):
    lanes: int
    ticket: Value
    placed: frozenset[Placed] = frozenset()  # the lists in which the places of all its tickets have been written


class Counter(NamedTuple):
    number: int
    location: Location | None  # None once it has been read, so that it gives no more tickets
    start: Value
    end: Value  # what it will hold by then
    draws: tuple[Draw, ...] = ()


class Board(Struct, frozen=True, eq=False):
    """A copy of a state's tables that is never changed, so that it can stand for them in a key."""

    contents: tuple[Any, ...]


@dataclass(slots=True, eq=False)
class State:
    groups: list[Group]
    facts: Facts
    live: int  # threads that have not exited
    cause: Knowledge = field(default_factory=Knowledge)  # what is visible
    order: Knowledge = field(default_factory=Knowledge)  # what has happened before
    mbarriers: dict[tuple[int, int], Mbarrier] = field(default_factory=dict)  # by CTA and offset
    rounds: dict[tuple[int, int], Round] = field(default_factory=dict)  # by CTA and number
    clusters: dict[int, tuple[int, int]] = field(default_factory=dict)  # threads that arrived, and that may pass
    written: dict[int, int] = field(default_factory=dict)  # by CTA, a number for the shared bytes that hold data
    rows: dict[Rows, Value] = field(default_factory=dict)  # how many of them hold data too
    maybe_written: GuardedWrites = field(default_factory=dict)
    cells: dict[Location, tuple[int, Value]] = field(default_factory=dict)  # size and value
    flags: dict[Location, tuple[FlagWrite, ...]] = field(default_factory=dict)
    maps: dict[Location, MapFields] = field(default_factory=dict)
    tmem: dict[int, Allocations] = field(default_factory=dict)
    registers: dict[int, tuple[Registers, ...]] = field(default_factory=dict)  # by CTA and warp
    issued: list[Value] = field(default_factory=list)  # by CTA, its logged asynchronous writes
    refused: frozenset[int] = frozenset()  # clusters whose `try_cancel` has failed
    unwritten: dict[Unwritten, None] = field(default_factory=dict)

    shifts: dict[Shifted, Value] = field(default_factory=dict)  # where the pending accesses of earlier rounds lie
    listed: dict[int, Rows] = field(default_factory=dict)  # by token, the list that holds all its stores so far
    earlier: dict[int, tuple[Terms, ...]] = field(default_factory=dict)  # by token, with symbols of their own
    # What follows does not change what the kernel can do next.
    inits_seen: dict[tuple[int, int, str], int] = field(default_factory=dict)
    recent: dict[int, tuple[Terms, ...]] = field(default_factory=dict)  # by token, if it is one of this round
    copying: dict[int, Hashable] = field(default_factory=dict)  # by token, the source of a bulk copy of this round
    counters: dict[int, Counter] = field(default_factory=dict)  # by number, those that have given tickets in this round
    stained: list[tuple[Token, Value]] = field(default_factory=list)  # this round's stores of stains, in order
    symbols: int = 0  # made so far
    changes: int = 0  # steps that other threads could notice
    turn: int = 0  # the group that runs
    repeats: int = NO_LOOP  # of this round, as in `Edge`
    leaves: int = NO_LOOP
    trace: Event | None = None  # the last one
    phases: dict[Hashable, int] = field(default_factory=dict)
    cancelled: int = 0
    stalled: bool = False  # no step may be postponed any more
    suspect: Violation | None = None  # a read of nothing, unless a racing write turns up
    board: Board | None = None  # the last that held its tables

    def copy(self) -> State:
        other = copy.copy(self)
        other.groups = [group.copy() for group in self.groups]
        other.facts, other.cause, other.order = self.facts.copy(), self.cause.copy(), self.order.copy()
        for name in TABLES:
            setattr(other, name, getattr(self, name).copy())
        return other

    @property
    def array_numbers(self) -> list[Value]:
        return [*self.rows.values(), *self.shifts.values()]

    def forget_round(self) -> None:
        """What holds terms of this round, whose symbols may get another meaning."""
        for table in (self.recent, self.copying, self.counters, self.stained):
            table.clear()


TABLES = (
    "mbarriers",
    "rounds",
    "clusters",
    "written",
    "rows",
    "shifts",
    "listed",
    "earlier",
    "cells",
    "flags",
    "maps",
    "tmem",
    "registers",
    "unwritten",
    "issued",
    "inits_seen",
    "maybe_written",
    "recent",
    "copying",
    "counters",
    "stained",
    "phases",
)
