"""Mbarriers: their lifetime, their phases, and the waits that see those."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from fenceproof.errors import Undecided
from fenceproof.prove.exact.events import Scope
from fenceproof.prove.exact.formula import FALSE, and_, any_of, equal, ite, not_
from fenceproof.prove.exact.order import EXECUTION, FULL_STRENGTH, Link, Node
from fenceproof.prove.exact.program import operations as ops
from fenceproof.prove.exact.program.operations import Operation, Span
from fenceproof.prove.exact.protocol.channels import Channel, FencedInits
from fenceproof.prove.exact.protocol.copies import Flight
from fenceproof.prove.exact.protocol.footprints import may_overlap
from fenceproof.prove.exact.protocol.meetings import grouped
from fenceproof.prove.exact.protocol.naming import barrier_name
from fenceproof.prove.exact.protocol.phases import Part, Phases
from fenceproof.prove.exact.protocol.proxies import Proxies
from fenceproof.prove.exact.protocol.suspects import Gap, Guarded, Rank, Suspect, gap
from fenceproof.prove.exact.protocol.timelines import Encoding, Point, is_stuck

_ONE_MORE_PENDING = 1 << 24  # as bytes that no copy can deliver, it holds a phase open as a pending arrival does
_NARROW, _RELAXED = "remote-arrive-at-cta-scope", "init-behind-relaxed-cluster-barrier"


class Mbarriers:
    def __init__(self, encoding: Encoding, flights: Mapping[Point[Operation], Flight], proxies: Proxies) -> None:
        self.encoding, self.flights, self.proxies = encoding, flights, proxies
        # Paths from an init start at a node of its own, so that `fence.mbarrier_init` can release it alone.
        self.origins = {init: encoding.graph.node(init.ran) for init in encoding.points(ops.Init)}
        for init, origin in self.origins.items():
            encoding.graph.connect(origin, init.node)
        self.fenced_inits = self._fenced_inits()
        self.could_pass: dict[Point[Operation], str] = {}  # of each wait, when the execution ends
        self.deliveries: dict[Point[Operation], Node] = {}  # the node at which each signal or copy counts
        uses: list[Point[ops.BarrierUse | ops.Copy]] = [*encoding.points(ops.BarrierUse), *encoding.points(ops.Copy)]
        self.names = []
        for barrier, points in grouped(uses, lambda point: point.operation.barrier).items():
            if barrier is not None:
                self.names.append(_Mbarrier(self, barrier, points).name)

    def _fenced_inits(self) -> FencedInits:
        handed: dict[Point[Operation], list[tuple[Node, str]]] = {}
        for timeline in self.encoding.timelines.values():
            fences: dict[Node, list[str]] = {}
            guards: dict[Node, str] = {}
            for point in timeline.points:
                if isinstance(point.operation, ops.Init):
                    origin = self.origins[point]  # type: ignore[index]
                    fences[origin], guards[origin] = [], point.guard
                elif isinstance(point.operation, ops.InitFence):
                    fences = {origin: [*found, point.guard] for origin, found in fences.items()}
                elif isinstance(point.operation, ops.Signal | ops.ClusterBarrier):
                    handed[point] = [(origin, and_(guards[origin], any_of(f))) for origin, f in fences.items() if f]
        return handed


class _Mbarrier:
    def __init__(self, owner: Mbarriers, span: Span, points: Sequence[Point[Operation]]) -> None:
        self._owner, self._encoding, self._graph = owner, owner.encoding, owner.encoding.graph
        self._span, self.name = span, barrier_name(owner.encoding.program.layout, span)
        for touch in self._encoding.footprints.touches:
            if may_overlap(touch.span, span):
                cause = f"the exact engine cannot follow an ordinary access to the bytes of {self.name}"
                raise Undecided(cause, touch.operation.instruction.line, "use the default engine")
        self._inits = [init for init in owner.origins if init.operation.barrier == span]
        uses = [point for point in points if not isinstance(point.operation, ops.Init)]
        self._parts = {part: point for point in uses for part in self._parts_of(point)}
        counts = [init.operation.count for init in self._inits] or [1]
        expected = str(counts[0])
        for init in self._inits[1:]:
            expected = ite(init.guard, str(init.operation.count), expected)
        self._phases = Phases(self._encoding, self.name, list(self._parts), expected, min(counts))
        self._channels: list[Channel] = []
        ctas = sorted({span.region.cta or 0, *(point.agent.thread.place.cta for point in uses)})
        for hub in self._phases.hubs:
            self._channels.append(Channel(self._encoding, hub, ctas, self._channels[-1] if self._channels else None))
        for part, point in self._parts.items():
            self._count(part, point)
        for point in uses:
            if isinstance(point.operation, ops.Wait):
                self._wait(point, point.operation)
        self._suspect_lifetime(uses)

    def _parts_of(self, point: Point[Operation]) -> list[Part]:
        operation, weight, graph = point.operation, point.agent.weight, self._graph
        if isinstance(operation, ops.Signal):
            actor = point.actor(f"arrives on {self.name}" if operation.count else f"counts bytes on {self.name}")
            return [Part(actor, point.node, point.ready, point.ran, operation.count * weight, operation.bytes * weight)]
        if isinstance(operation, ops.Copy):
            end = self._owner.flights[point].written
            actor = replace(
                point.actor(f"delivers {operation.target.size} bytes on {self.name}"), after=end, completion=True
            )
            return [Part(actor, end, point.ran, graph.reached[end], 0, -operation.target.size)]
        if not isinstance(operation, ops.CopyArrival):
            return []
        end = graph.node(self._encoding.formula.fresh("landed"))
        self._encoding.formula.require(point.ran, graph.reached[end])
        graph.connect(point.node, end, Link.MEETING)
        for copy in self._encoding.points(ops.Copy, point.agent):
            if not copy.operation.bulk and copy.node < point.node:
                graph.connect(self._owner.flights[copy].written, end, Link.CAUSE, copy.guard)
        issue = point.actor(f"arrives on {self.name} after its copies")
        landing = Part(replace(issue, after=end, completion=True), end, point.ran, graph.reached[end], weight)
        if operation.counted:
            return [landing]
        holding = Part(issue, point.node, point.ready, point.ran, 0, _ONE_MORE_PENDING)
        return [holding, replace(landing, count=0, bytes=-_ONE_MORE_PENDING)]

    def _count(self, part: Part, point: Point[Operation]) -> None:
        phases = self._phases
        self._owner.deliveries[point] = part.node
        for k, channel in enumerate(self._channels):
            if (member := phases.member(part, k)) == FALSE:
                continue
            if part.actor.completion:
                channel.deliver(part.node, self._span.region.cta or 0, member)
            elif point.events:
                channel.send(point.events[0], member, self._owner.fenced_inits[point], narrow=True)
            else:
                self._graph.connect(part.node, channel.hub, Link.MEETING, member)
        if part.count or part.bytes == -_ONE_MORE_PENDING:
            previous = tuple((hub, phases.member(part, k + 1)) for k, hub in enumerate(phases.hubs))
            message = f"a phase of {self.name} can start before any wait has seen the last one complete"
            suspect = Suspect(
                Rank.PATTERN, "phase-race", message, any_of(later for _, later in previous), (part.actor,)
            )
            unseen = [Gap(EXECUTION, previous, part.node)]
            self._encoding.add_with_excuses(suspect, ["phase-never-observed"], lambda rules: None if rules else unseen)

    def _wait(self, point: Point[Operation], wait: ops.Wait) -> None:
        encoding, phases, event = self._encoding, self._phases, point.events[0]
        tokens = [
            encoding.timelines[point.agent].points[i]
            for i in encoding.folding.token_positions(point.agent.thread, wait)
        ]
        own = [part for part, signal in self._parts.items() if signal in tokens]

        def passes_in(k: int) -> str:
            if wait.token is not None:
                return any_of(phases.member(part, earlier) for part in own for earlier in range(k))
            return not_(encoding.term(wait.parity)) if k % 2 else encoding.term(wait.parity)

        if wait.token is not None and not own:
            raise Undecided(f"a wait on {self.name} takes the token of another mbarrier", wait.instruction.line)
        possible = {k: passes for k in range(len(phases.hubs) + 1) if (passes := passes_in(k)) != FALSE}
        actor = point.actor(f"waits on {self.name}")
        if wait.blocking and wait.result in encoding.footprints.matters:
            encoding.formula.require(encoding.term(wait.result), point.ran)
        for (k, passes), sees in zip(
            possible.items(), encoding.formula.one_of("sees", len(possible), event.ran), strict=True
        ):
            encoding.formula.require(and_(passes, phases.done(k - 1)), sees)
            if k:
                self._channels[k - 1].receive(event, sees)
            if k < len(phases.hubs):
                self._graph.connect(point.node, phases.hubs[k], Link.TIMING, sees)
                lapped = Suspect(
                    Rank.PHASES, "phase-race", f"a wait on {self.name} can pass on the wrong phase, or be lapped",
                    and_(sees, phases.done(k)), (actor,), (gap(EXECUTION, point.node, phases.hubs[k]),),
                    tuple((phases.member(part, k), part.actor) for part in self._parts),
                )  # fmt: skip
                encoding.add(lapped)
            stale = any_of(phases.member(part, earlier) for part in own for earlier in range(k - 1))
            encoding.suspect(
                Rank.PHASES, "phase-race", f"a wait on {self.name} has a stale token", and_(sees, stale), actor
            )
        could_pass = any_of(and_(passes, phases.current(k)) for k, passes in possible.items())
        self._owner.could_pass[point] = could_pass = encoding.formula.name(could_pass)
        if wait.blocking:
            encoding.can_proceed(point.ready, point.ran, could_pass)
            self._suspect_stuck(point)

    def _suspect_stuck(self, point: Point[Operation]) -> None:
        phases, stuck = self._phases, self._encoding.formula.name(is_stuck(self._encoding, point))
        states = [(phases.current(k), arrived) for k, arrived in enumerate(phases.arrived)]
        full = self._encoding.formula.name(
            any_of(and_(now, equal(arrived, phases.expected)) for now, arrived in states)
        )
        begun = self._encoding.formula.name(any_of(and_(now, not_(equal(arrived, "0"))) for now, arrived in states))
        counted = tuple(
            (
                self._encoding.formula.name(
                    any_of(and_(phases.member(part, k), now) for k, (now, _) in enumerate(states))
                ),
                part.actor,
            )
            for part in self._parts
        )
        sites = (*counted, *((init.ran, init.actor(f"initializes {self.name}")) for init in self._inits))
        for rank, kind, cause, when in (
            (Rank.STUCK_ON_BYTES, "tx-mismatch", "the bytes that it expects differ from those delivered", full),
            (
                Rank.STUCK_ON_ARRIVALS,
                "arrival-mismatch",
                "it gets fewer arrivals than it expects",
                and_(begun, not_(full)),
            ),
            (Rank.STUCK_POLLING, "deadlock", "nothing arrives", not_(begun)),
        ):
            message, actor = f"a wait on {self.name} never ends: {cause}", point.actor(f"waits on {self.name}")
            self._encoding.add(Suspect(rank, kind, message, and_(stuck, when), (actor,), accomplices=sites))

    def _suspect_lifetime(self, uses: Sequence[Point[Operation]]) -> None:
        suspect, name = self._encoding.suspect, self.name
        for first, second in combinations(self._inits, 2):
            actors, both = [init.actor(f"initializes {name}") for init in (second, first)], and_(first.ran, second.ran)
            gaps = [gap(Link.CAUSE, first.node, second.node), gap(Link.CAUSE, second.node, first.node)]
            suspect(
                Rank.DOUBLE_INIT, "barrier-init", f"two threads initialize {name} at once", both, *actors, gaps=gaps
            )
            suspect(Rank.BEYOND_ENGINE, "", f"the exact engine cannot follow {name} past a second init", both, *actors)
        for use in uses:
            self._suspect_early_use(use)
        for end in (use for use in uses if isinstance(use.operation, ops.Invalidate)):
            for use in (use for use in uses if use is not end):
                unfinished = gap(EXECUTION, self._owner.deliveries.get(use, use.node), end.node)
                actors, message = (
                    [use.actor(f"uses {name}"), end.actor("invalidates it")],
                    f"{name} can be used after its invalidation",
                )
                suspect(Rank.LIFETIME, "barrier-init", message, and_(use.ready, end.ran), *actors, gaps=[unfinished])

    def _suspect_early_use(self, use: Point[Operation]) -> None:
        encoding = self._encoding
        inits = tuple((self._owner.origins[init], init.guard) for init in self._inits)
        sites = tuple((init.guard, init.actor(f"initializes {self.name}")) for init in self._inits)
        message = f"{self.name} can be used before its init is visible"
        suspect = Suspect(
            Rank.LIFETIME, "barrier-init", message, use.ready, (use.actor(f"uses {self.name}"),), (), sites
        )
        in_cluster = encoding.program.layout.cluster_size > 1
        cluster_waits = tuple((p.node, p.guard) for p in encoding.points(ops.ClusterBarrier) if p.operation.waits)

        def order(rules: Collection[str]) -> Link:
            return Link.CAUSE | Link.NARROW_ARRIVAL if _NARROW in rules else Link.CAUSE

        def unseen(rules: Collection[str]) -> list[Gap]:
            relaxed = [Gap(FULL_STRENGTH, inits, use.before, cluster_waits)] if _RELAXED in rules else []
            return [Gap(order(rules), inits, use.before), *relaxed]

        is_copy = isinstance(use.operation, ops.Copy)
        encoding.add_with_excuses(
            suspect, [_NARROW] * in_cluster + [_RELAXED] * (bool(cluster_waits) and not is_copy), unseen
        )
        if is_copy:
            narrow = "bulk.shared::cta" in use.operation.instruction.opcode
            rule = "init-unfenced-cta-copy" if narrow else "init-unfenced-cluster-copy"
            unfenced = [Gap(FULL_STRENGTH, inits, use.before, self._init_fences())]
            message = f"a bulk copy completes on {self.name}, whose init no fence follows"
            suspect = replace(suspect, message=message, fix="put `fence.mbarrier_init.release.cluster` after the init")
            encoding.add_with_excuses(suspect, [rule], lambda rules: None if rules else unfenced)

    def _init_fences(self) -> Guarded:
        releases = (
            (point.node, point.guard)
            for agent in dict.fromkeys(init.agent for init in self._inits)
            for point in self._encoding.timelines[agent].points
            if isinstance(point.operation, ops.InitFence)
            or any(e.release and e.scope >= Scope.CLUSTER for e in point.events)
        )
        return (*releases, *self._owner.proxies.covering(self._span.region))
