"""Barriers at which a known set of threads meets: those of a warp, of a CTA and of a cluster."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import combinations, filterfalse
from typing import TypeVar

from fenceproof.oracles.exact.formula import all_of, and_, any_of, equal, not_, or_
from fenceproof.oracles.exact.limits import CannotFollow
from fenceproof.oracles.exact.order import EXECUTION, Link, Node
from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.operations import WARP, Operation
from fenceproof.oracles.exact.program.values import Value
from fenceproof.oracles.exact.protocol.channels import Channel, FencedInits
from fenceproof.oracles.exact.protocol.folding import Agent
from fenceproof.oracles.exact.protocol.phases import Part, Phases
from fenceproof.oracles.exact.protocol.suspects import Gap, Rank
from fenceproof.oracles.exact.protocol.timelines import Encoding, Point, is_stuck

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Tally = dict[int, Value]  # how many operations have run, with the condition for each number


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def count_one(tally: Tally, guard: Value) -> Tally:
    counted: Tally = {}
    for number, condition in tally.items():
        for result, when in ((number, v.both(condition, v.negate(guard))), (number + 1, v.both(condition, guard))):
            if when != 0:
                counted[result] = v.either(counted.get(result, 0), when)
    return counted


class Rendezvous:
    """Round r is done when each participant has made its r-th arrival, or has exited without it."""

    def __init__(self, encoding: Encoding, participants: Sequence[Agent], arrivals: Sequence[Point[Operation]]) -> None:
        self._encoding, graph, term = encoding, encoding.graph, encoding.term
        self.joins: dict[Point[Operation], dict[int, str]] = {}
        self.rounds: dict[int, list[Point[Operation]]] = {}
        tallies: dict[Agent, Tally] = {agent: {0: 1} for agent in participants}
        for point in arrivals:
            joins = ((r, v.both(when, point.operation.guard)) for r, when in tallies[point.agent].items())
            self.joins[point] = {r: term(when) for r, when in joins if when != 0}
            tallies[point.agent] = count_one(tallies[point.agent], point.operation.guard)
            for r in self.joins[point]:
                self.rounds.setdefault(r, []).append(point)
        self.hubs: dict[int, Node] = {}
        self._present: dict[int, dict[tuple[int, int], str]] = {}  # by round and warp
        for r, points in self.rounds.items():
            absent = {a: term(v.some(when for n, when in tally.items() if n <= r)) for a, tally in tallies.items()}
            present = {a: [and_(absent[a], graph.reached[encoding.timelines[a].exit])] for a in participants}
            for point in points:
                present[point.agent].append(self.arrived(point, r))
            self._present[r] = {
                warp: encoding.formula.name(all_of(any_of(present[agent]) for agent in agents))
                for warp, agents in grouped(participants, lambda agent: agent.thread.warp).items()
            }
            self.hubs[r] = graph.node(all_of(self._present[r].values()))
            for agent in participants:
                graph.connect(encoding.timelines[agent].exit, self.hubs[r], Link.MEETING, absent[agent])

    def arrived(self, point: Point[Operation], r: int) -> str:
        return and_(self.joins[point][r], point.ready)

    def done(self, r: int) -> str:
        return self._encoding.graph.reached[self.hubs[r]]

    def gather(self, link: Link) -> None:
        for point, joins in self.joins.items():
            for r, joined in joins.items():
                self._encoding.graph.connect(point.entry, self.hubs[r], link, joined)

    def release(self, point: Point[Operation], sources: Callable[[int], Node], link: Link) -> None:
        """The point is passed as soon as the source of its round is reached."""
        graph = self._encoding.graph
        opens = any_of(and_(joined, graph.reached[sources(r)]) for r, joined in self.joins[point].items())
        self._encoding.formula.require(equal(point.ran, and_(point.ready, opens)))
        for r, joined in self.joins[point].items():
            graph.connect(sources(r), point.node, link, joined)

    def suspect_stuck(self, point: Point[Operation], name: str, needs_warp: bool) -> None:
        stuck, actor = is_stuck(self._encoding, point), point.actor(f"waits at {name}")
        if needs_warp:
            warp = point.agent.thread.warp
            partial = any_of(and_(joined, not_(self._present[r][warp])) for r, joined in self.joins[point].items())
            message = f"only a part of a warp comes to {name}"
            self._encoding.suspect(Rank.STUCK_WITHOUT_LANES, "divergence", message, and_(stuck, partial), actor)
        if not isinstance(point.operation, ops.WarpMeeting):
            self._encoding.suspect(Rank.STUCK, "deadlock", f"{name} never opens", stuck, actor)

    def suspect_mixed_forms(self, name: str) -> None:
        for r, points in self.rounds.items():
            reductions, others = list(filter(_reduces, points)), list(filterfalse(_reduces, points))
            if reductions and others:
                when = and_(*(any_of(self.arrived(point, r) for point in form) for form in (reductions, others)))
                actors = (form[0].actor(f"arrives at {name}") for form in (reductions, others))
                message = f"one round of {name} has arrivals with a reduction and without"
                self._encoding.suspect(Rank.ARRIVALS, "arrival-mismatch", message, when, *actors)

    def suspect_misalignment(self, name: str) -> None:
        for r, points in self.rounds.items():
            for lanes in grouped(points, lambda point: point.agent.thread.warp).values():
                for ours, theirs in combinations(grouped(lanes, lambda p: p.operation.instruction).values(), 2):
                    if _is_aligned(ours[0]) or _is_aligned(theirs[0]):
                        for point in ours:
                            when = and_(self.arrived(point, r), any_of(self.arrived(other, r) for other in theirs))
                            actors = (p.actor(f"comes to {name}") for p in (point, theirs[0]))
                            message = f"the lanes of a warp come to {name} at different instructions"
                            self._encoding.suspect(Rank.ALIGNMENT_OF_LANES, "divergence", message, when, *actors)


def _is_aligned(point: Point[Operation]) -> bool:
    return isinstance(point.operation, ops.CtaBarrier | ops.ClusterBarrier) and point.operation.aligned


def _reduces(point: Point[Operation]) -> bool:
    return ".red." in point.operation.instruction.opcode


def encode_meetings(encoding: Encoding, inits: FencedInits) -> None:
    agents = encoding.folding.agents
    warps = grouped(agents, lambda agent: agent.thread.warp)
    collectives = grouped(
        encoding.points(ops.WarpMeeting), lambda p: (p.agent.thread.warp, p.operation.family, p.operation.mask)
    )
    for (warp, family, mask), points in collectives.items():
        members = [a for a in warps[warp] if any(mask >> lane.place.thread % WARP & 1 for lane in a.lanes)]
        _all_meet(
            encoding, members, points, "a warp's collective", Link.CAUSE if family == "bar.warp.sync" else Link.MEETING
        )
    barriers = grouped(encoding.points(ops.CtaBarrier), lambda p: (p.agent.thread.place.cta, p.operation.number))
    for (cta, number), arrivals in barriers.items():
        if all(point.operation.threads is None for point in arrivals):
            members = [agent for agent in agents if agent.thread.place.cta == cta]
            _all_meet(encoding, members, arrivals, f"barrier {number}", Link.CAUSE)
        else:
            _counted_barrier(encoding, warps, arrivals, f"barrier {number}")
    for members in grouped(agents, lambda agent: agent.thread.place.cluster).values():
        _cluster_barrier(encoding, members, inits)


def _all_meet(
    encoding: Encoding, members: Sequence[Agent], points: Sequence[Point[Operation]], name: str, link: Link
) -> None:
    meeting = Rendezvous(encoding, members, points)
    meeting.gather(link)
    meeting.suspect_misalignment(name)
    meeting.suspect_mixed_forms(name)
    for point in points:
        meeting.release(point, meeting.hubs.__getitem__, link)
        meeting.suspect_stuck(point, name, isinstance(point.operation, ops.WarpMeeting) or _is_aligned(point))


def _counted_barrier(
    encoding: Encoding, warps: dict[tuple[int, int], list[Agent]], points: Sequence[Point[ops.CtaBarrier]], name: str
) -> None:
    """Each count is a barrier of its own, whose rounds may not overlap those of another count."""
    if reduction := next(filter(_reduces, points), None):
        raise CannotFollow(f"a reduction at {name}, which is also given a count", reduction.operation.instruction.line)
    everyone = encoding.program.layout.launch.threads + WARP - 1
    by_count = grouped(points, lambda point: (point.operation.threads or everyone) // WARP)
    barriers = [_count_warps(encoding, warps, arrivals, count, name) for count, arrivals in by_count.items()]

    def unfinished(phases: Phases, part: Part, other: Part) -> Gap:
        return Gap(EXECUTION, tuple((hub, phases.member(part, k)) for k, hub in enumerate(phases.hubs)), other.node)

    for ours, theirs in combinations(barriers, 2):
        for a, b in ((a, b) for a in ours.parts for b in theirs.parts):
            gaps, message = (
                [unfinished(ours, a, b), unfinished(theirs, b, a)],
                f"one round of {name} is given two counts",
            )
            encoding.suspect(
                Rank.ARRIVALS, "arrival-mismatch", message, and_(a.ran, b.ran), a.actor, b.actor, gaps=gaps
            )


def _count_warps(
    encoding: Encoding,
    warps: dict[tuple[int, int], list[Agent]],
    points: Sequence[Point[ops.CtaBarrier]],
    count: int,
    name: str,
) -> Phases:
    graph, formula = encoding.graph, encoding.formula
    parts: list[Part] = []
    departures: dict[Part, Node] = {}
    for warp, arrivals in grouped(points, lambda point: point.agent.thread.warp).items():
        meeting = Rendezvous(encoding, warps[warp], arrivals)
        meeting.gather(Link.CAUSE)
        meeting.suspect_misalignment(name)
        counted, opened = dict[int, Node](), dict[int, Node]()
        for r, hub in meeting.hubs.items():
            counted[r], opened[r] = graph.node(formula.fresh("ran")), graph.node(formula.fresh("opened"))
            ready = formula.name(and_(meeting.done(r), any_of(meeting.arrived(p, r) for p in meeting.rounds[r])))
            formula.require(ready, graph.reached[counted[r]])
            graph.connect(hub, counted[r])
            graph.connect(counted[r], opened[r], Link.MEETING)
            actor = meeting.rounds[r][0].actor(f"arrives at {name}")
            parts.append(Part(actor, counted[r], ready, graph.reached[counted[r]], 1))
            departures[parts[-1]] = opened[r]
        for point in arrivals:
            waits = point.operation.waits
            meeting.release(point, (opened if waits else counted).__getitem__, Link.CAUSE if waits else Link.MEETING)
            meeting.suspect_stuck(point, name, point.operation.aligned)
    phases = Phases(encoding, name, parts, str(count), count)
    for part, departure in departures.items():
        opens = any_of(and_(phases.member(part, k), phases.done(k)) for k in range(len(phases.hubs)))
        formula.require(equal(graph.reached[departure], opens))
        for k, hub in enumerate(phases.hubs):
            graph.connect(part.node, hub, Link.CAUSE, phases.member(part, k))
            graph.connect(hub, departure, Link.CAUSE, phases.member(part, k))
    for same_warp in grouped(parts, lambda part: part.actor.thread.warp).values():
        for first, second in combinations(same_warp, 2):
            message, when = f"a warp arrives twice in one round of {name}", phases.together(first, second)
            encoding.suspect(Rank.ARRIVALS, "arrival-mismatch", message, when, second.actor, first.actor)
    return phases


def _cluster_barrier(encoding: Encoding, members: Sequence[Agent], inits: FencedInits) -> None:
    name = "the cluster's barrier"
    points = [point for agent in members for point in encoding.points(ops.ClusterBarrier, agent)]
    if not points:
        return
    meeting = Rendezvous(encoding, members, [point for point in points if not point.operation.waits])
    meeting.suspect_misalignment(name)
    Rendezvous(encoding, members, [point for point in points if point.operation.waits]).suspect_misalignment(name)
    ctas = sorted({agent.thread.place.cta for agent in members})
    channels = {r: Channel(encoding, hub, ctas) for r, hub in meeting.hubs.items()}
    for own in grouped(points, lambda point: point.agent).values():
        arrivals: Tally = {0: 1}
        between: Value = 0  # it has arrived, and has not waited since
        for point in own:
            guard = point.operation.guard
            if point.operation.waits:
                rounds = {
                    n - 1: encoding.term(v.both(v.both(when, between), guard)) for n, when in arrivals.items() if n
                }
                opens = or_(*(and_(joined, meeting.done(r)) for r, joined in rounds.items()))
                encoding.formula.require(equal(point.ran, and_(point.ready, opens)))
                for r, joined in rounds.items():
                    channels[r].receive(point.events[0], joined)
                actor = point.actor(f"waits at {name}")
                encoding.suspect(Rank.STUCK, "deadlock", f"{name} never opens", is_stuck(encoding, point), actor)
            else:
                for r, joined in meeting.joins[point].items():
                    channels[r].send(point.events[0], joined, inits.get(point, ()))
                arrivals = count_one(arrivals, guard)
                twice, actor = (
                    and_(point.ready, encoding.term(v.both(between, guard))),
                    point.actor(f"arrives at {name}"),
                )
                encoding.suspect(Rank.ARRIVALS, "arrival-mismatch", f"a thread arrives twice at {name}", twice, actor)
            between = v.branch(guard, int(not point.operation.waits), between)
