"""Whether a CTA keeps its side of a protocol with others, judged on its graph alone.

Its writes must come before a release that is wide enough, and its reads after such an acquire. Where only some threads
signal or wait, a barrier must join them to the others. What values the flags take is not asked here.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from enum import Enum
from functools import cache, partial
from typing import NamedTuple, TypeVar

from fenceproof.analyze.flow import Block, Node
from fenceproof.analyze.kernel import Kernel
from fenceproof.analyze.origins import LOST, Origin
from fenceproof.analyze.runners import Runners
from fenceproof.analyze.warp_regions import is_of_whole_warp
from fenceproof.isa.effects import (
    Access,
    Barrier,
    BulkCopy,
    ClusterBarrier,
    Collective,
    Commit,
    Compute,
    Fence,
    Order,
    ProxyFence,
    Scope,
    SmallCopy,
    Unit,
    Wait,
    WaitGroup,
)
from fenceproof.model import Model

Progress = TypeVar("Progress", bound=Hashable)
_UNGUARDED = "neither follows a wait nor comes before a signal"
_NONE, _NARROW, _GPU, _SYSTEM = range(4)  # how far a release or an acquire reaches
_MOST_GROUPS = 16  # that are counted behind a copy


class Lapse(NamedTuple):
    access: Node
    flag: Node | None
    what: str  # completes "the access ..."
    is_related: bool = True  # False if no access to its buffer has to do with a flag


class Handover(NamedTuple):
    """What lies between a wait and a later read, on some path."""

    wait: Node
    read: Node
    acquired: int
    is_joined: bool  # the threads that read have waited themselves, or met those that did
    is_sequential: bool  # a `fence.sc` lies between
    is_fenced_by_reader: bool  # behind their meeting. That acquires what a `fence.sc` has released, and nothing else

    @property
    def is_acquired(self) -> bool:
        return self.acquired > _NONE

    @property
    def spans_the_system(self) -> bool:
        return self.acquired == _SYSTEM


class Lack(Enum):
    """What keeps a signal from publishing an access. Each completes "the access ..."."""

    COMPLETION = "may still be in flight at the signal"
    BARRIER = "is joined by no barrier to the threads that signal"
    RELEASE = "is not released by the signal"
    SCOPE = "is not released widely enough by the signal"


class _Acquiring(NamedTuple):
    own: int  # by the threads that waited
    passed_on: int = -1  # to the others, once they have met
    in_warp: int = -1  # the same for the other lanes of their warps
    is_used: bool = False
    is_sequential: bool = False
    is_fenced_late: bool = False  # by a `fence.sc` of all, once they have met


class _Publishing(NamedTuple):
    commits: int | None  # that have followed a copy which is still in flight
    has_met: bool = False
    fence: Node | None = None  # the last that follows the write in its own threads, or behind a barrier
    is_fenced_late: bool = False  # that one lies behind the barrier


def _reach(order: Order) -> int:
    return _SYSTEM if order.system else _GPU if order.scope == Scope.GPU else _NARROW


def _access(node: Node) -> Access:
    assert isinstance(node.effect, Access)
    return node.effect


def _is_strong(node: Node) -> bool:
    return isinstance(node.effect, Access) and node.effect.order.scope > Scope.NONE


def _is_sequential(node: Node) -> bool:
    return isinstance(node.effect, Fence) and node.effect.sequential


def _joins_threads(node: Node) -> bool:
    if not (isinstance(node.effect, Barrier | ClusterBarrier) and node.effect.waits and node.guard is None):
        return False
    if isinstance(node.effect, Barrier):
        return True
    # Only what precedes the arrival is handed on.
    earlier = node.block.nodes[: node.block.nodes.index(node)]
    before = [other for other in earlier if not isinstance(other.effect, Compute)]
    arrival = before[-1].effect if before and before[-1].guard is None else None
    return isinstance(arrival, ClusterBarrier) and arrival.ordered


class Protocols:
    def __init__(self, kernel: Kernel, model: Model | None = None) -> None:
        """Without a `model`, nothing is excused and no fence joins proxies."""
        self.kernel, self._model = kernel, model
        self._cas_acquires = model is not None and model.rulings["cas-spin-without-acquire"] != "error"
        self._uses = [
            (node, kernel.origins.of(ref), writes)
            for node in kernel.flow.nodes
            for ref, writes in kernel.global_refs(node)
            if not node.block.traps
        ]
        self._runners, self.is_payload = Runners(kernel), cache(self._is_payload)

    def touching(self, buffer: Origin) -> list[tuple[Node, bool]]:
        return [(node, writes) for node, origins, writes in self._uses if buffer in origins or LOST in origins]

    def _joins_global_proxies(self, node: Node) -> bool:
        if not (self._model and isinstance(node.effect, ProxyFence)):
            return False
        return "global" in self._model.spaces_bridged(node.effect.name, "async")

    def _joins_lanes(self, node: Node) -> bool:
        if not isinstance(meeting := node.effect, Collective):
            return False
        return meeting.orders_memory and node.guard is None and is_of_whole_warp(self.kernel.flow, meeting)

    def _after(
        self, start: Node, progress: Progress, step: Callable[[Node, Progress], Progress | None]
    ) -> Iterator[tuple[Node, Progress]]:
        """Each node that can follow `start`, with the progress before it. A path ends where `step` gives None."""
        pending = [(start.block, start.block.nodes.index(start) + 1, progress)]
        entered: set[tuple[Block, Progress]] = set()
        for block, first, current in pending:
            for node in filter(None, (*block.nodes[first:], block.branch)):
                yield node, current
                if (following := step(node, current)) is None:
                    break
                current = following
            else:
                pending += ((after, 0, current) for after in block.successors if (after, current) not in entered)
                entered.update((after, current) for after in block.successors)

    def first_after(self, start: Node, wanted: Collection[Node]) -> set[Node]:
        reached = self._after(start, 0, lambda node, _: None if node in wanted else 0)
        return {node for node, _ in reached if node in wanted}

    def _is_payload(self, wait: Node) -> bool:
        """Whether each thread waits for data of its own, which it passes on and which lead it to no other data."""
        users = self.kernel.taint.users(wait, True)
        derived = {slot for node in (wait, *users) for slot in node.writes}
        accesses = [_access(n) for n, _, _ in self._uses if n in users and isinstance(n.effect, Access)]
        is_passed_on = any(not derived.isdisjoint(access.values) for access in accesses if access.writes)
        is_index = any(not (writes or _is_strong(node)) for node, _, writes in self._uses if node in users)
        return is_passed_on and not is_index and self._runners.asks_own_place(wait)

    def _acquiring_again(self, wait: Node, waits: Collection[Node]) -> list[Node]:
        """Reads of the same flag behind a spin. They see that value or a later one, so nobody looks at it."""
        if wait not in self.kernel.flag_waits.loops or _access(wait).order.acquire:
            return []
        reads = (node for node, _, _ in self._uses if _is_strong(node) and node.writes and node not in waits)
        same = {n for n in reads if _access(n).order.acquire and _access(n).ref == _access(wait).ref}
        same = {node for node in same if node.guard is None or self._runners.chosen_by(node)}
        return sorted(self.first_after(wait, {*same, *waits}) & same, key=lambda node: node.instruction.line)

    def handovers(self, waits: Iterable[Node], reads: Iterable[Node]) -> Iterator[Handover]:
        """From each wait up to the next, once its value has been used."""
        ends, wanted = dict.fromkeys(waits), set(reads)
        repeats = [again for wait in ends for again in self._acquiring_again(wait, ends)]
        ends |= dict.fromkeys(repeats)

        def step(wait: Node, users: set[Node], node: Node, so_far: _Acquiring) -> _Acquiring | None:
            if isinstance(fence := node.effect, Fence) and fence.order.acquire and not fence.only:
                is_run = self._runners.has_guard_of(node, wait) or node in users
                is_full = fence.sequential and fence.order.scope == Scope.GPU
                is_sequential, own = so_far.is_sequential or is_full, max(so_far.own, _reach(fence.order))
                if is_full and node.guard is None and so_far.passed_on >= 0:
                    so_far = so_far._replace(is_fenced_late=True)
                return so_far._replace(own=own, is_sequential=is_sequential) if is_run else so_far
            if node in users and not isinstance(node.effect, Compute):
                so_far = so_far._replace(is_used=True)
            so_far = so_far._replace(in_warp=so_far.own) if self._joins_lanes(node) else so_far
            return None if node in ends else so_far._replace(passed_on=so_far.own) if _joins_threads(node) else so_far

        for wait in ends:
            access, users = _access(wait), self.kernel.taint.users(wait, True)
            acquires = access.order.acquire or (self._cas_acquires and access.conditional)
            start = _Acquiring(_reach(access.order) * acquires, is_used=wait in repeats)
            for node, so_far in self._after(wait, start, partial(step, wait, users)):
                if node in wanted and (so_far.is_used or node in users):
                    acquired = so_far.own if self._runners.include(wait, node) else so_far.passed_on
                    if so_far.in_warp > acquired and self._runners.lead_warps(wait, node):
                        acquired = so_far.in_warp
                    reach = min(max(acquired, _NONE), _reach(access.order))
                    is_fenced = so_far.is_fenced_late and _reach(access.order) >= _GPU
                    yield Handover(wait, node, reach, acquired >= 0, so_far.is_sequential, is_fenced)

    def _in_flight(self, copy: Node, node: Node, commits: int) -> int | None:
        """The commits behind a copy once `node` has run, or None if that completes it."""
        is_store = isinstance(copy.effect, BulkCopy) and copy.effect.barrier is None
        unit = Unit.BULK_WRITE if is_store else Unit.CP_ASYNC if isinstance(copy.effect, SmallCopy) else None
        match node.effect:
            case Wait() if not is_store:
                return None
            case Commit(units=units) if unit in units and self._runners.accompany(node, copy):
                return min(commits + 1, _MOST_GROUPS)
            case WaitGroup(units=units, pending=pending) if unit in units and commits > pending:
                return None if self._runners.accompany(node, copy) else commits
        return commits

    def _signals_after(
        self, start: Node, signals: set[Node], pairs_up: bool, reach: int, needs_sc: bool = False
    ) -> Iterator[tuple[Node, Lack | None]]:
        """The first on each path, with what it lacks to publish `start` as far as `reach`.

        With `pairs_up` the readers run `fence.sc`, so that one in the writing thread is enough before any signal.
        Some readers may have no other acquire, and then it `needs_sc`.
        """

        def covers_any_signal(so_far: _Publishing) -> bool:
            return bool(pairs_up and so_far.fence and _is_sequential(so_far.fence) and not so_far.is_fenced_late)

        @cache
        def stays_in_warps() -> bool:
            return all(self._runners.lead_warps(signal, start) for signal in self.first_after(start, signals))

        def step(node: Node, so_far: _Publishing) -> _Publishing | None:
            effect = node.effect
            releases = isinstance(effect, Fence) and effect.order.release and _reach(effect.order) >= reach
            if so_far.commits is not None:
                so_far = _Publishing(self._in_flight(start, node, so_far.commits))
            elif (
                releases and (so_far.has_met or self._runners.accompany(node, start)) and not covers_any_signal(so_far)
            ):
                return so_far._replace(fence=node, is_fenced_late=so_far.has_met)
            elif _joins_threads(node) or (self._joins_lanes(node) and stays_in_warps()):
                return so_far._replace(has_met=True)
            return None if node in signals else so_far

        is_copy = isinstance(start.effect, BulkCopy | SmallCopy)
        for node, so_far in self._after(start, _Publishing(0 if is_copy else None), step):
            if node not in signals:
                continue
            order, is_own = _access(node).order, self._runners.include(node, start)
            is_fenced = (
                so_far.fence and (is_own or so_far.is_fenced_late) and self._runners.accompany(so_far.fence, node)
            )
            is_sequential = is_fenced and so_far.fence and _is_sequential(so_far.fence)
            if so_far.commits is not None:
                yield node, Lack.COMPLETION
            elif not (is_own or so_far.has_met):
                yield node, Lack.BARRIER
            elif not (covers_any_signal(so_far) or (is_sequential if needs_sc else order.release or is_fenced)):
                yield node, Lack.RELEASE
            else:
                yield node, Lack.SCOPE if _reach(order) < reach else None

    def lacks_for_peers(self, write: Node, signals: set[Node]) -> Iterator[tuple[Node, Lack]]:
        narrow = {signal for signal, lack in self._signals_after(write, signals, True, _NARROW) if lack is Lack.RELEASE}
        for signal, lack in self._signals_after(write, signals, True, _SYSTEM):
            if lack:
                yield signal, Lack.SCOPE if lack is Lack.RELEASE and signal not in narrow else lack

    def _unfenced_copy(self, accesses: dict[Node, bool], waits: list[Node], signals: set[Node]) -> Lapse | None:
        """A bulk copy with no proxy fence after its wait, where a plain access has none before its signal."""
        fences = set(filter(self._joins_global_proxies, self.kernel.flow.nodes))
        copies = {node for node in accesses if isinstance(node.effect, BulkCopy)}
        plain = accesses.keys() - copies if copies else ()
        unfenced = {accesses[node] for node in plain if self.first_after(node, fences | signals) - fences}
        for copy in (node for node, writes in accesses.items() if node in copies and any(writes | w for w in unfenced)):
            if wait := next((wait for wait in waits if copy in self.first_after(wait, {copy, *fences})), None):
                return Lapse(copy, wait, "follows no proxy fence after the wait")
        return None

    def _lapse_with(self, buffer: Origin, flags: Origin, private: Collection[Node]) -> Lapse | None:
        kernel = self.kernel
        strong = [(node, writes) for node, writes in self.touching(flags) if _is_strong(node)]
        waits = [node for node, _ in strong if node in kernel.global_flag_reads]
        takes_a_lock = kernel.flag_waits.loops
        # A workspace may hold sums beside its flags.
        are_floats = {node.is_float for node in waits}
        signals = {n for n, writes in strong if writes and n not in takes_a_lock and n.is_float in {False, *are_floats}}
        exempt = {*signals, *waits, *private, *(node for wait in waits for node in self._acquiring_again(wait, waits))}
        accesses = dict(use for use in self.touching(buffer) if use[0] not in exempt)
        protected, pairs_up, needs_sc = set(), True, False
        for handover in self.handovers(waits, accesses):
            pairs_up &= handover.is_sequential
            # What a ticket has seen of its own counter is ordered with no acquire.
            is_ticket = _access(handover.wait).update is not None and handover.wait not in takes_a_lock
            if isinstance(handover.read.effect, Access) and handover.read.effect.read_only:
                return Lapse(handover.read, handover.wait, "is not coherent, so it may miss the writes before the wait")
            if handover.acquired >= _GPU or (buffer == flags and is_ticket and handover.is_joined):
                protected.add(handover.read)
            elif handover.is_fenced_by_reader:
                protected.add(handover.read)
                needs_sc = True
            elif not accesses[handover.read]:
                what = "follows no acquire of the whole GPU after the wait"
                what = what if handover.is_joined else "is joined by no barrier to the threads that wait"
                return Lapse(handover.read, handover.wait, what)
        for node, writes in accesses.items():
            is_due = writes or node not in protected
            for signal, lack in self._signals_after(node, signals, pairs_up, _GPU, needs_sc) if is_due else ():
                if lack:
                    return Lapse(node, signal, lack.value)
                protected.add(node)
        if unfenced := self._unfenced_copy(accesses, waits, signals):
            return unfenced
        lone = (node for node in accesses if node not in protected)
        return next((Lapse(node, None, _UNGUARDED, is_related=bool(protected)) for node in lone), None)

    def lapse(self, buffer: Origin, private: Collection[Node] = ()) -> Lapse | None:
        """None if the flags of some one buffer guard all accesses to this one, but those that meet no other CTA."""
        origins = self.kernel.origins
        # What peers send word by word admits no CTA of this launch to anything else.
        foreign = self.kernel.foreign_reads
        reads = (node for node in self.kernel.global_flag_reads if not (node in foreign and self.is_payload(node)))
        flags = sorted({origin for node in reads for origin in origins.of(_access(node).ref)}, key=str)
        if not flags:
            return next((Lapse(node, None, _UNGUARDED, is_related=False) for node, _ in self.touching(buffer)), None)
        lapses = []
        for each in flags:
            if (found := self._lapse_with(buffer, each, private)) is None:
                return None
            lapses.append(found)
        return min(lapses, key=lambda lapse: (not lapse.is_related, lapse.flag is None))

    def narrow_flag(self) -> Node | None:
        flags = (node for buffer in sorted(self.kernel.flag_buffers, key=str) for node, _ in self.touching(buffer))
        return next((node for node in flags if _is_strong(node) and _access(node).order.scope < Scope.GPU), None)

    def last_barriers(self, access: Node) -> set[Node | None]:
        """Those of the whole CTA that can come last before it; None stands for the start."""
        flow, found = self.kernel.flow, set[Node | None]()
        pending, entered = [(access.block, access.block.nodes.index(access))], set[Block]()
        for block, end in pending:
            barriers = (n for n in reversed(block.nodes[:end]) if isinstance(n.effect, Barrier) and _joins_threads(n))
            last = next((n for n in barriers if len(n.reads) == 1 and not self._runners.chosen_by(n)), None)
            if last or block is flow.entry:
                found.add(last)
            if not last:
                pending += ((before, len(before.nodes)) for before in block.predecessors if before not in entered)
                entered.update(block.predecessors)
        return found
