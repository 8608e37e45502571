"""The axioms of the PTX memory model over guarded events: reads-from, coherence, observation and causality."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations, permutations, product

from fenceproof.oracles.exact.events import GENERIC, Access, Fence, Place, ProxyFence, Read, Scope, Strand, Write
from fenceproof.oracles.exact.formula import FALSE, TRUE, all_of, and_, any_of, equal, implies, not_, or_
from fenceproof.oracles.exact.order import Graph, Link, Node, Reach
from fenceproof.oracles.exact.patterns import Patterns

ALIAS = "alias"


class Cell:
    """The accesses to one location, with their reads-from, coherence and observation relations."""

    def __init__(self, graph: Graph, accesses: Sequence[Access], initial: str | None) -> None:
        self._graph, self._formula, self.initial = graph, graph.formula, initial
        self.reads = [access for access in accesses if isinstance(access, Read)]
        self.writes = [access for access in accesses if isinstance(access, Write)]
        self.coherence = {(a, b): self._choose_coherence(a, b) for a, b in permutations(self.writes, 2)}
        self.sources = {read: self._choose_source(read) for read in self.reads}  # None stands for the launch
        self._order_writes()
        self.observed = self._observe()

    def is_last(self, write: Write | None) -> str:
        if write is None:
            return not_(any_of(other.ran for other in self.writes))
        return and_(write.ran, *(not_(self.coherence[write, other]) for other in self.writes if other is not write))

    def may_end_as(self, value: str) -> str:
        """Coherence is partial, so several writes can be last. Any of them can give the final value."""
        return any_of(and_(self.is_last(write), self._holds(write, value)) for write in (None, *self.writes))

    def must_end_as(self, value: str) -> str:
        return all_of(implies(self.is_last(write), self._holds(write, value)) for write in (None, *self.writes))

    def misses(self, read: Read, write: Write) -> str:
        """From-reads: the read takes its value from a write that `write` follows in coherence order."""
        return any_of(
            and_(chosen, write.ran if source is None else self.coherence[source, write])
            for source, chosen in self.sources[read].items()
            if source is not write
        )

    def _holds(self, write: Write | None, value: str) -> str:
        stored = self.initial if write is None else write.value
        return TRUE if stored is None else equal(stored, value)

    def _surely_before(self, first: Access, second: Access) -> bool:
        if first.strand is second.strand:
            return first.index < second.index and first.morally_strong(second)
        plain = first.proxy == second.proxy == GENERIC and first.address == second.address
        return plain and second.node in self._graph.descendants(first.node, Link.CAUSE, surely=True)

    def _choose_coherence(self, first: Write, second: Write) -> str:
        if self._surely_before(second, first):
            return FALSE
        both = and_(first.ran, second.ran)
        if self._surely_before(first, second):
            return self._formula.name(both)
        flag = self._formula.fresh("co")
        self._formula.require(both, flag)
        return flag

    def _choose_source(self, read: Read) -> dict[Write | None, str]:
        hiding = [write for write in self.writes if write.guard == TRUE and self._surely_before(write, read)]
        candidates: list[Write | None] = [] if hiding else [None]
        candidates += [
            write
            for write in self.writes
            if not self._surely_before(read, write) and not any(self._surely_before(write, w) for w in hiding)
        ]
        sources = dict(zip(candidates, self._formula.one_of("rf", len(candidates), read.ran), strict=True))
        for write, chosen in sources.items():
            self._formula.require(and_(write.ran if write else TRUE, self._holds(write, read.value)), chosen)
        return sources

    def _order_writes(self) -> None:
        require, coherence = self._formula.require, self.coherence
        for a, b in combinations(self.writes, 2):
            require(not_(and_(coherence[a, b], coherence[b, a])))
            if a.morally_strong(b):
                require(or_(coherence[a, b], coherence[b, a]), and_(a.ran, b.ran))
        for a, b, c in permutations(self.writes, 3):
            require(coherence[a, c], and_(coherence[a, b], coherence[b, c]))
        for other, update in permutations(self.writes, 2):
            if update.updates and other.morally_strong(update):
                require(not_(and_(coherence[other, update], self.misses(update.updates, other))))

    def _observe(self) -> dict[tuple[Write, Read], str]:
        """Morally strong reads-from, continued through atomics. Like a path, it is bounded from below only."""
        direct = {
            (write, read): chosen
            for read, sources in self.sources.items()
            for write, chosen in sources.items()
            if write and write.morally_strong(read)
        }
        relays = [(write.updates, write) for write in self.writes if write.updates]
        if not relays:
            return direct
        observed = {
            (write, read): self._formula.fresh("observed")
            for write, read in product(self.writes, self.reads)
            if not self._surely_before(read, write)
        }
        for (write, read), flag in observed.items():
            relayed = (
                and_(observed.get((write, relay_in), FALSE), direct.get((relay_out, read), FALSE))
                for relay_in, relay_out in relays
            )
            self._formula.require(flag, or_(direct.get((write, read), FALSE), *relayed))
            self._formula.require(and_(write.ran, read.ran), flag)
        return observed


class Memory:
    """Made once program order is in the graph, it adds the edges of synchronization; `constrain` adds the axioms."""

    def __init__(
        self, patterns: Patterns, graph: Graph, strands: Sequence[Strand], initial: Mapping[object, str]
    ) -> None:
        self._graph, self._patterns = graph, patterns
        events = [event for strand in strands for event in strand.events]
        by_location: dict[object, list[Access]] = {}
        for event in events:
            if isinstance(event, Access):
                by_location.setdefault(event.location, []).append(event)
        self.cells = {location: Cell(graph, found, initial.get(location)) for location, found in by_location.items()}
        self._proxy_fences = [event for event in events if isinstance(event, ProxyFence)]
        self._reaches: dict[tuple[Node, tuple[tuple[str, Place | None], ...]], Reach] = {}
        self.fence_order: dict[tuple[Fence, Fence], str] = {}
        self._wakes: dict[Write, Node] = {}
        for cell in self.cells.values():
            self._synchronize(cell)
        if self.cells:  # only the values read can force the order of the fences
            self._order_fences([event for event in events if isinstance(event, Fence) and event.sequential])

    def wake(self, access: Access) -> Node:
        """Where paths from the access start. At its own bytes, a write also precedes the reads that observe it."""
        return self._wakes.get(access, access.node) if isinstance(access, Write) else access.node

    def constrain(self) -> None:
        require = self._graph.formula.require
        backwards = self._graph.reversed() if self.cells else self._graph
        for cell in self.cells.values():
            # Reads tend to be many and writes few, so the paths from one to the other are sought from their ends.
            pasts = {write: Reach(backwards, Link.CAUSE, {write.node: TRUE}) for write in cell.writes}
            for (first, second), ordered in cell.coherence.items():
                require(ordered, and_(first.ran, second.ran, self._causes(first, second)))
            for read, write in product(cell.reads, cell.writes):
                if (
                    seen := or_(cell.sources[read].get(write, FALSE), cell.observed.get((write, read), FALSE))
                ) != FALSE:
                    precedes = self._causes(read, write) if _gates(read, write) else pasts[write].at(read.node)
                    require(not_(and_(seen, precedes)))
                if (missed := cell.misses(read, write)) != FALSE:
                    require(not_(and_(missed, self._causes(write, read))))

    def _synchronize(self, cell: Cell) -> None:
        connect = self._graph.connect
        for (write, read), observed in cell.observed.items():
            if write not in self._wakes:
                self._wakes[write] = self._graph.node(write.ran)
                connect(self._wakes[write], write.node)
            connect(self._wakes[write], read.node, Link.CAUSE, observed)
            distance = write.place.distance(read.place)
            if Scope.THREAD in (distance, write.scope, read.scope) or not read.may_acquire:
                continue
            if (outlet := self._patterns.outlet(write, distance)) is not None:
                if (inlet := self._patterns.inlet(read, distance)) is not None:
                    connect(outlet, inlet, Link.CAUSE, observed)
                if read.compares:
                    connect(outlet, read.node, Link.BARE_CAS, observed)

    def _order_fences(self, fences: Sequence[Fence]) -> None:
        """Of two morally strong `fence.sc`, one synchronizes with the other. The graph's clocks keep this acyclic."""
        for first, second in combinations(fences, 2):
            if first.strand is not second.strand and first.in_scope_of(second):
                forward, both = self._graph.formula.fresh("sc"), and_(first.ran, second.ran)
                self.fence_order[first, second] = and_(both, forward)
                self.fence_order[second, first] = and_(both, not_(forward))
        for (first, second), ordered in self.fence_order.items():
            self._graph.connect(first.node, second.node, Link.CAUSE, ordered, timed=False)

    def _causes(self, first: Access, second: Access) -> str:
        """Causality order, with the proxy fences that the pair needs along the way."""
        return self._reach(self.wake(first), _gates(first, second)).at(second.node)

    def _reach(self, start: Node, gates: tuple[tuple[str, Place | None], ...]) -> Reach:
        if (start, gates) not in self._reaches:
            if gates:
                proxy, place = gates[-1]
                fences = {
                    fence.node: fence.guard
                    for fence in self._proxy_fences
                    if proxy in fence.proxies and (place is None or place.distance(fence.place) <= Scope.CTA)
                }
                self._reaches[start, gates] = self._reach(start, gates[:-1]).through(fences)
            else:
                self._reaches[start, gates] = Reach(self._graph, Link.CAUSE, {start: TRUE})
        return self._reaches[start, gates]


def _gates(first: Access, second: Access) -> tuple[tuple[str, Place | None], ...]:
    """The proxy fences, in order, that must lie between the two: each is a proxy and the CTA that has to fence it."""
    gates: list[tuple[str, Place | None]] = []
    same_cta = first.place.distance(second.place) <= Scope.CTA
    if first.address != second.address or first.proxy != second.proxy or not same_cta:
        gates += [(first.proxy, first.place)] if first.proxy != GENERIC else []
        gates += [(ALIAS, None)] if first.address != second.address else []
        gates += [(second.proxy, second.place)] if second.proxy != GENERIC else []
    return tuple(gates)
