"""The phases of mbarriers, and the waits that see them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fenceproof.errors import Undecided
from fenceproof.oracles.exact.formula import FALSE, and_, any_of, equal, integer, ite, not_, total
from fenceproof.oracles.exact.limits import CannotFollow
from fenceproof.oracles.exact.order import EXECUTION, Link, Node
from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.program.asynchronous import MAX_COUNT
from fenceproof.oracles.exact.program.operations import Operation, Span
from fenceproof.oracles.exact.protocol.channels import Channel
from fenceproof.oracles.exact.protocol.copies import Flight
from fenceproof.oracles.exact.protocol.footprints import may_overlap
from fenceproof.oracles.exact.protocol.inits import Inits, Life
from fenceproof.oracles.exact.protocol.meetings import grouped
from fenceproof.oracles.exact.protocol.naming import barrier_name
from fenceproof.oracles.exact.protocol.phases import Part, Phases
from fenceproof.oracles.exact.protocol.suspects import Gap, Rank, Suspect, gap
from fenceproof.oracles.exact.protocol.timelines import Encoding, Point, is_stuck

_ONE_MORE_PENDING = 1 << 24  # as bytes that no copy can deliver, it holds a phase open as a pending arrival does


class Mbarriers:
    """The barriers of warps, CTAs and clusters must be in the graph."""

    def __init__(self, encoding: Encoding, flights: Mapping[Point[Operation], Flight], inits: Inits) -> None:
        self.encoding, self.flights, self.fenced_inits = encoding, flights, inits.fenced
        self.could_pass: dict[Point[Operation], str] = {}  # of each wait, when the execution ends
        self.deliveries: dict[Point[Operation], Node] = {}  # the node at which each signal or copy counts
        self.names: list[str] = []
        uses: list[Point[ops.BarrierUse | ops.Copy]] = [*encoding.points(ops.BarrierUse), *encoding.points(ops.Copy)]
        by_barrier = grouped(uses, lambda point: point.operation.barrier)
        for barrier, lives in [(span, inits.lives(span, points)) for span, points in by_barrier.items() if span]:
            self.names.append(name := barrier_name(encoding.program.layout, barrier))
            for touch in encoding.footprints.touches:
                if may_overlap(touch.span, barrier):
                    raise CannotFollow(f"an ordinary access to the bytes of {name}", touch.operation.instruction.line)
            for life in lives:
                _Mbarrier(self, barrier, name, life)
            inits.suspect(barrier, name, lives, self.deliveries)


class _Mbarrier:
    def __init__(self, owner: Mbarriers, span: Span, name: str, life: Life) -> None:
        self._owner, self._encoding, self._graph = owner, owner.encoding, owner.encoding.graph
        self._span, self.name, self._inits, uses = span, name, life.inits, life.uses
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
        self._suspect_overflow()

    def _suspect_overflow(self) -> None:
        """A complete phase owes nothing, so the bytes of all phases add up to what the open one owes."""
        parts = [part for part in self._parts if 0 < abs(part.bytes) != _ONE_MORE_PENDING]
        if sum(abs(part.bytes) for part in parts) > MAX_COUNT:
            owed = total((part.ran, integer(part.bytes)) for part in parts)
            when = f"(not (<= {integer(-MAX_COUNT)} {owed} {MAX_COUNT}))"
            message = f"{self.name} cannot count so many bytes"
            self._encoding.suspect(Rank.BYTES, "tx-mismatch", message, when, parts[-1].actor)

    def _parts_of(self, point: Point[Operation]) -> list[Part]:
        operation, weight, graph = point.operation, point.agent.weight, self._graph
        if isinstance(operation, ops.Signal):
            actor = point.actor(f"arrives on {self.name}" if operation.count else f"counts bytes on {self.name}")
            return [Part(actor, point.node, point.ready, point.ran, operation.count * weight, operation.bytes * weight)]
        if isinstance(operation, ops.Copy):
            end = self._owner.flights[point].written
            actor = replace(point.actor(f"delivers {operation.size} bytes on {self.name}"), after=end, completion=True)
            return [Part(actor, end, point.ran, graph.reached[end], 0, -operation.size)]
        if not isinstance(operation, ops.CopyArrival):
            return []
        end = graph.node(self._encoding.formula.fresh("landed"))
        self._encoding.formula.require(point.ran, graph.reached[end])
        graph.connect(point.node, end, Link.MEETING)
        for copy in self._encoding.points(ops.Copy, point.agent):
            if not (copy.operation.bulk or copy.operation.barrier) and copy.node < point.node:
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
                self._graph.connect(point.node, phases.last_moment(k), Link.TIMING, sees)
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
