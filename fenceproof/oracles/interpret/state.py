"""What changes during a run. Every field is immutable or a flat container, so a state is cheap to copy and hash."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from fenceproof.oracles.interpret.clocks import EXEC_ROWS, IN_PROGRAM_ORDER, PRIVATE, Clock, Mark, View
from fenceproof.oracles.interpret.lanes import ALL, WARP, Value, at, each, is_single, merge, restrict
from fenceproof.oracles.interpret.memory import Contents, Memory
from fenceproof.oracles.interpret.shadow import Shadow, Slot, Stamp
from fenceproof.oracles.interpret.violations import Log
from fenceproof.oracles.interpret.world import World
from fenceproof.ptx.syntax import Instruction

Location = tuple[Memory, int]
Marks = frozenset[Mark]


class Record:
    def copy(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = {k: v.copy() if type(v) in (dict, list) else v for k, v in self.__dict__.items()}
        return twin

    def key(self) -> Hashable:
        fields = self.__dict__.values()
        return tuple([frozenset(v.items()) if type(v) is dict else tuple(v) if type(v) is list else v for v in fields])


class Issued(NamedTuple):
    """One warp's part of a wgmma."""

    mark: Mark
    descriptors: tuple[int, ...]
    history: Clock


@dataclass(eq=False)
class Warp(Record):
    index: int  # among all that run
    cta: int
    rank: int  # in its CTA
    first: int  # the column of lane 0
    copies: int | None  # that of its cp.async
    live: int
    registers: list[Value]
    strands: dict[int, int]  # the lanes at each position in the program
    views: list[tuple[int, View]]
    time: Value = 1
    groups: dict[tuple[str, int], tuple[int, ...]] = field(default_factory=dict)  # commit times, by kind and lane
    releases: dict[tuple[Location, int, int], Release] = field(default_factory=dict)  # by word, lane and scope
    bulk_issuers: int = 0
    wgmmas: tuple[Issued, ...] = ()
    copies_signalled: int = 0  # the time of the last cp.async.mbarrier.arrive
    at_barrier: bool = False
    elections: dict[int, int] = field(default_factory=dict)  # the last time at which each lane was elected
    register_count: int = 0  # 0 until `setmaxnreg` changes it
    for_warpgroup: dict[str, tuple[int, Instruction]] = field(default_factory=dict)  # runs and last run, by opcode
    reduced: tuple[int, int] = (0, 0)  # how many threads of the last bar.red held true, and how many took part
    met: dict[int, int] = field(default_factory=dict)  # each warp's time when this one last met it at a CTA barrier
    worked_alone: int = 0  # lanes that touched memory since the whole warp last met
    strayed: int = 0  # those of them that then exited

    def key(self) -> Hashable:
        """Without what exited lanes left behind, and without what only doubtful reports use."""
        twin = self.copy()
        twin.registers = [x if isinstance(x, int) else restrict(x, self.live) for x in self.registers]
        twin.time, twin.worked_alone, twin.strayed = restrict(self.time, self.live), 0, 0
        twin.views = sorted(self.viewers(self.live), key=lambda entry: entry[0])
        return Record.key(twin)

    def set(self, register: int, value: Value, lanes: int) -> None:
        self.registers[register] = value if lanes == self.live else merge(self.registers[register], value, lanes)

    def move(self, lanes: int, start: int, to: int | None) -> None:
        strands = self.strands
        if strands[start] == lanes:
            del strands[start]
        else:
            strands[start] &= ~lanes
        if to is not None:
            strands[to] = strands.get(to, 0) | lanes

    def now(self, lanes: int) -> int:
        """One time for an event of all `lanes`. It may skip ahead, which orders nothing."""
        if isinstance(self.time, int):
            return self.time
        time = max(at(self.time, lane) for lane in each(lanes))
        self._set_time(time, lanes)
        return time

    def tick(self, lanes: int) -> int:
        """The time of an event after which the lanes' work is new to everybody else."""
        time = self.now(lanes)
        self._set_time(time + 1, lanes)
        return time

    def _set_time(self, time: int, lanes: int) -> None:
        self.time = time if lanes == self.live else merge(self.time, time, lanes)

    def viewers(self, lanes: int) -> Iterator[tuple[int, View]]:
        return ((held & lanes, view) for held, view in self.views if held & lanes)

    def update(self, lanes: int, change: Callable[[View], View]) -> None:
        changed = [(held, change(view)) for held, view in self.viewers(lanes)]
        self.views = [(held & ~lanes, view) for held, view in self.views if held & self.live & ~lanes] + changed

    def publish(self, lanes: int, time: int) -> Clock:
        """All that any of `lanes` knows."""
        first, *others = (v.clock.publish(self.first, held, time, self.copies) for held, v in self.viewers(lanes))
        for other in others:
            first = first.join(other)
        return first

    def settled(self, view: View, time: int) -> Clock:
        """`view` with each lane's own past written out, for a fence to act on."""
        return view.clock.learn(0, ALL, time, slice(IN_PROGRAM_ORDER))

    def synchronize(self, lanes: int, message: Clock) -> None:
        """`message` holds all that `lanes` know, so they can share it from now on."""
        merged: dict[tuple[int, int], tuple[int, View]] = {}
        for held, view in self.viewers(lanes):
            alike = id(view.released), id(view.observed)
            merged[alike] = merged.get(alike, (0,))[0] | held, view.knowing(message)
        self.views = [(held & ~lanes, view) for held, view in self.views if held & self.live & ~lanes]
        self.views += merged.values()

    def meet(self, lanes: int) -> None:
        """The lanes wait for each other, which makes nothing visible."""
        if not is_single(lanes):
            message = self.publish(lanes, self.tick(lanes)).only(EXEC_ROWS)
            self.update(lanes, lambda view: view.acquire(message))

    def name(self, lanes: int) -> str:
        threads = [WARP * self.rank + lane for lane in each(lanes)]
        who = f"thread {threads[0]}" if len(threads) == 1 else f"threads {threads[0]}-{threads[-1]}"
        return f"{who} of CTA {self.cta}"


class Barrier(NamedTuple):
    """An mbarrier. `near` is what any acquiring wait gets, and `far` what needs cluster scope."""

    init: Mark
    expected: int
    pending: int
    tx: int = 0
    phase: int = 0
    ended_by: Instruction | None = None  # an inval, or a write over it
    near: Clock | None = None
    far: Clock | None = None
    complete: tuple[Clock | None, Clock | None] = (None, None)  # both, as they were when the last phase completed
    parts: tuple[Marks, Marks, Marks] = (frozenset(), frozenset(), frozenset())  # this phase, and the two before
    announced: Marks = frozenset()  # each expect_tx of this phase that precedes no arrival yet
    waits: Marks = frozenset()  # those that saw the last phase

    def sites(self) -> list[Instruction]:
        return [mark.instruction for mark in (self.init, *self.parts[0], *self.parts[1], *self.waits)]


class Round(NamedTuple):
    """A CTA barrier that is filling."""

    number: int = 0
    expected: int | None = None  # threads; None: all that have not exited
    arrivals: Marks = frozenset()
    earlier: Marks = frozenset()
    warps: frozenset[int] = frozenset()
    waiting: frozenset[int] = frozenset()
    gathered: Clock | None = None
    true: int = 0
    threads: int = 0


@dataclass(eq=False)
class Cta(Record):
    live_warps: int
    barriers: dict[int, Barrier] = field(default_factory=dict)
    rounds: dict[int, Round] = field(default_factory=dict)
    written: int = 0  # a bit for each byte of shared memory
    skipped: int = 0  # those whose cp.async was predicated off
    unwritten_reads: dict[tuple[int, Instruction], str] = field(default_factory=dict)  # by warp and load
    control: int = 0  # those of dead mbarriers and of the slots of tcgen05.alloc
    users: dict[tuple[int, int, Instruction, str], int] = field(default_factory=dict)  # what must end before the exit
    farewell: Clock | None = None  # what the exited threads knew
    exits: frozenset[Instruction] = frozenset()
    allocations: dict[int, tuple[int, Instruction]] = field(default_factory=dict)  # column to count
    largest_allocation: int = 512
    pair_steps: int = 0  # allocs and deallocs of cta_group::2
    maps_acquired: dict[tuple[Location, Mark], Clock] = field(default_factory=dict)


@dataclass(eq=False)
class Cluster(Record):
    arrived: dict[int, int] = field(default_factory=dict)  # lanes by warp
    may_pass: dict[int, int] = field(default_factory=dict)
    gathered: Clock | None = None
    complete: Clock | None = None
    departed: Clock | None = None  # what threads knew that exited after their arrival; it counts for the next round


class Flight(NamedTuple):
    """An asynchronous operation whose completion is still to come."""

    stream: int  # the column of lane 0
    lanes: int
    time: int
    instruction: Instruction
    barrier: tuple[int, int] | None = None  # CTA and offset
    bytes: int | None = None  # None: it arrives
    history: Clock | None = None  # what the issuer knew
    identity: Hashable = None
    pin: int = -1  # its place in the witness's order


class Release(NamedTuple):
    """What a strong write hands on as far as `scope`. It is published only if somebody reads it."""

    cta: int
    scope: int  # -1: it orders execution only
    clock: Clock
    author: tuple[int, int, int, int | None] | None  # the arguments of `Clock.publish`; None if that is done

    def message(self) -> Clock:
        return self.clock.publish(*self.author) if self.author else self.clock


class Signal(NamedTuple):
    """The last write of a word, if it was strong."""

    slot: Slot
    chain: tuple[Slot, int]  # the slot and lane of the write from which a chain of atomics leads to this one
    number: int  # among the strong writes of the word
    releases: tuple[Release, ...]  # the first is the write's own


class Written(NamedTuple):
    value: int
    signal: Signal | None
    mark: Mark


class Machine:
    def __init__(
        self,
        world: World,
        log: Log,
        registers: Callable[[int, int], list[Value]],
        outlets: Callable[[Instruction], frozenset[Instruction]],
    ) -> None:
        self.world, self.log, self.shadow, self.outlets = world, log, Shadow(), outlets
        self.warps = [self._warp(i, registers) for i in range(world.thread_columns // WARP)]
        self.ctas = [Cta(world.warps_per_cta) for _ in world.shared]
        self.clusters = [Cluster() for _ in world.shared[:: world.cluster_size]]
        self.contents: Contents = world.contents.copy()
        self.stamps: dict[Slot, Stamp] = {}
        self.signals: dict[Location, Signal] = {}
        self.strong_writes: dict[Location, int] = {}  # how many each word has had
        self.chains: dict[tuple[Slot, int], tuple[tuple[Slot, int], int]] = {}  # `Signal.chain` and `.number` by writer
        self.sc_fences: dict[Mark, Release] = {}
        self.flights: tuple[Flight, ...] = ()
        self.polls: dict[tuple[int, int, int], tuple[tuple[Value, ...], int]] = {}  # since memory last changed
        self.cancelled = 0
        # How the run is steered. None of this is part of the state.
        self.history: dict[Location, list[Written]] | None = None  # every write, for `reads_from`
        self.asked: dict[tuple[int, int, int], tuple[Value, int]] = {}  # since a flag or a barrier last changed
        self.reads_from: dict[int, int] = {}  # by lane, for the step that is running
        self.completion_pins: dict[int, int] = {}  # likewise
        self.fail_poll = False  # a wait outside a spin returns false, as it always may
        self.pass_invalid = False  # a wait on an mbarrier that is not valid returns true
        self.identity: Hashable = None  # of the step that is running, the same in every interleaving
        self.pairings: dict[Hashable, int] | None = None  # set where all interleavings are compared

    def _warp(self, index: int, registers: Callable[[int, int], list[Value]]) -> Warp:
        world = self.world
        cta, rank = divmod(index, world.warps_per_cta)
        first, live = PRIVATE + WARP * index, (1 << min(WARP, world.launch.threads - WARP * rank)) - 1
        copies = first + world.thread_columns if world.has_copies else None
        return Warp(index, cta, rank, first, copies, live, registers(cta, rank), {0: live}, [(live, View(world.zero))])

    def warps_of(self, cta: int) -> list[Warp]:
        count = self.world.warps_per_cta
        return self.warps[cta * count : (cta + 1) * count]

    def stir(self, signals: bool = True) -> None:
        """Something that a spin may be watching has changed. With `signals`, it was a flag or a barrier."""
        self.polls.clear()
        if signals:
            self.asked.clear()

    def pair(self, identity: Hashable, phase: int) -> bool:
        """Whether an event meets the same phase as in all other interleavings so far."""
        return self.pairings is None or self.pairings.setdefault(identity, phase) == phase

    def copy(self) -> Machine:
        twin = object.__new__(Machine)
        twin.__dict__ = self.__dict__.copy()
        twin.warps = [warp.copy() if warp.live else warp for warp in self.warps]
        twin.ctas, twin.clusters = [cta.copy() for cta in self.ctas], [cluster.copy() for cluster in self.clusters]
        twin.contents, twin.stamps = self.contents.copy(), self.stamps.copy()
        twin.signals, twin.polls, twin.sc_fences = self.signals.copy(), self.polls.copy(), self.sc_fences.copy()
        twin.strong_writes, twin.chains = self.strong_writes.copy(), self.chains.copy()
        twin.asked = self.asked.copy()
        return twin

    def key(self) -> Hashable:
        records = [record.key() for record in (*(warp for warp in self.warps if warp.live), *self.ctas, *self.clusters)]
        tables = [
            frozenset(table.items()) for table in (self.stamps, self.signals, self.polls, self.sc_fences, self.chains)
        ]
        return (*records, *tables, self.contents.key(), frozenset(self.flights), self.cancelled)
