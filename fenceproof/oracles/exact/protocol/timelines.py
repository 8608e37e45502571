"""Program order: a node for each synchronizing operation of each agent, and how far each agent gets.

An execution is any prefix. An agent may stop before an operation that can block, and runs every other one at once.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from fenceproof.oracles.exact import events
from fenceproof.oracles.exact.events import Event, Scope, Strand
from fenceproof.oracles.exact.formula import FALSE, TRUE, Formula, and_, implies, not_
from fenceproof.oracles.exact.limits import TooLarge, check_time
from fenceproof.oracles.exact.order import Graph, Link, Node
from fenceproof.oracles.exact.patterns import Patterns
from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.program.operations import Operation, Thread
from fenceproof.oracles.exact.program.printing import Printer
from fenceproof.oracles.exact.program.unroll import Program
from fenceproof.oracles.exact.protocol.folding import Agent, Folding
from fenceproof.oracles.exact.protocol.footprints import Footprints
from fenceproof.oracles.exact.protocol.suspects import Actor, Gap, Rank, Suspect, is_closed

MAX_EVENTS = 4000
O = TypeVar("O", bound=Operation, covariant=True)  # noqa: E741


@dataclass(slots=True, eq=False)
class Point(Generic[O]):
    """An operation of one agent."""

    agent: Agent
    operation: O
    guard: str
    ready: str  # the agent has come to it
    ran: str  # and has got past it
    before: Node
    entry: Node  # where a barrier is entered, or an atomic reads
    node: Node
    events: list[Event] = field(default_factory=list)

    def actor(self, verb: str) -> Actor:
        return Actor(self.agent, self.agent.lanes[self.agent.is_rest], self.operation, self.before, self.node, verb)


@dataclass(slots=True, eq=False)
class Timeline:
    strand: Strand
    start: Node
    points: list[Point[Operation]] = field(default_factory=list)
    exit: Node = -1


class Encoding:
    """The formula under construction, for some clusters of a launch."""

    def __init__(
        self, program: Program, footprints: Footprints, threads: Sequence[Thread], deadline: float | None
    ) -> None:
        self.program, self.footprints, self.model, self.deadline = program, footprints, program.context.model, deadline
        self.formula = Formula(deadline)
        self.graph, self.term = Graph(self.formula), Printer(self.formula)
        self.patterns = Patterns(self.graph)
        self.threads, self.folding = threads, Folding(threads, footprints)
        self.suspects: list[Suspect] = []
        self.maximal = self.formula.fresh("maximal")  # nothing that could still run is left out
        self._count = 0
        self.timelines = {agent: self._walk(agent, index) for index, agent in enumerate(self.folding.agents)}

    def points(self, kind: type[O], agent: Agent | None = None) -> Iterator[Point[O]]:
        for timeline in [self.timelines[agent]] if agent else self.timelines.values():
            yield from (point for point in timeline.points if isinstance(point.operation, kind))  # type: ignore[misc]

    def place(self, operation: Operation, thread: Thread, beside: Thread | None, verb: str) -> tuple[Actor, str]:
        """Where an operation of any thread lies on the timeline that stands for it, and whether it is reached."""
        agent, position = self.folding.agent(thread, beside), self.folding.positions[operation]
        timeline = self.timelines[agent]
        before = timeline.points[position - 1].node if position else timeline.start
        after = timeline.points[position].entry if position < len(timeline.points) else timeline.exit
        reached = and_(self.graph.reached[before], self.term(operation.guard))
        return Actor(agent, thread, operation, before, after, verb), reached

    def can_proceed(self, ready: str, ran: str, enabled: str = TRUE) -> None:
        self.formula.require(implies(and_(ready, enabled), ran), self.maximal)

    def suspect(self, rank: Rank, kind: str, message: str, when: str, *actors: Actor, gaps: Sequence[Gap] = ()) -> None:
        self.add(Suspect(rank, kind, message, when, actors, tuple(gaps)))

    def add(self, suspect: Suspect) -> None:
        if suspect.when != FALSE:
            self.suspects.append(suspect)

    def add_with_excuses(
        self, suspect: Suspect, rules: Sequence[str], gaps: Callable[[Collection[str]], Sequence[Gap] | None]
    ) -> None:
        """`gaps` gives what is missing when some patterns are accepted, or None if they excuse the fault outright."""
        accepted = [rule for rule in rules if self.model.rulings[rule] != "error"]
        if (missing := gaps(accepted)) is not None:
            refused = next((rule for rule in rules if rule not in accepted and gaps([rule]) is None), "")
            self.add(replace(suspect, gaps=tuple(missing), rule=refused))
        for rule in accepted:
            # What another pattern excuses for good needs no warning.
            others = [
                other
                for other in accepted
                if other != rule and (gaps([other]) is not None or self.model.rulings[other] == "fine")
            ]
            if (missing := gaps(others)) is not None:
                self.add(replace(suspect, rank=Rank.PATTERN, gaps=tuple(missing), rule=rule))

    def open_suspects(self) -> list[Suspect]:
        """Those that the must sets do not clear. The graph has to be complete."""
        found = []
        for suspect in self.suspects:
            check_time(self.deadline)
            if not any(is_closed(self.graph, missing) for missing in suspect.gaps):
                found.append(suspect)
        return found

    def _walk(self, agent: Agent, index: int) -> Timeline:
        timeline = Timeline(Strand(replace(agent.thread.place, thread=index)), self.graph.node())
        last = timeline.start
        for operation in self.folding.skeletons[agent.thread]:
            self._count += 1
            if self._count > MAX_EVENTS:
                raise TooLarge(f"{MAX_EVENTS} synchronizing events", operation.instruction.line)
            point = self._point(agent, operation, last)
            self._add_events(timeline.strand, point)
            timeline.points.append(point)
            last = point.node
        timeline.exit = self._follow(last, self.graph.reached[last])
        return timeline

    def _follow(self, last: Node, reached: str) -> Node:
        node = self.graph.node(reached)
        self.graph.connect(last, node, Link.CAUSE)
        return node

    def _point(self, agent: Agent, operation: Operation, before: Node) -> Point[Operation]:
        alive, guard = self.graph.reached[before], self.term(operation.guard)
        ready = self.formula.name(and_(alive, guard))
        meets = isinstance(operation, ops.WarpMeeting | ops.CtaBarrier)
        blocks = (
            meets
            or isinstance(operation, ops.Signal)
            or (isinstance(operation, ops.Wait) and operation.blocking)
            or (isinstance(operation, ops.ClusterBarrier) and operation.waits)
            or (isinstance(operation, ops.CopyArrival) and not operation.counted)
        )
        ran = self.formula.fresh("ran") if blocks else FALSE if isinstance(operation, ops.Stall) else ready
        self.formula.require(ready, ran)
        goes_on = alive if ran == ready else ran if guard == TRUE else and_(alive, implies(guard, ran))
        updates = isinstance(operation, ops.Access) and operation.loaded and operation.stored is not None
        entry = self._follow(before, alive) if meets or updates else None
        node = self._follow(before if entry is None else entry, goes_on)
        return Point(agent, operation, guard, ready, ran, before, node if entry is None else entry, node)

    def _add_events(self, strand: Strand, point: Point[Operation]) -> None:
        operation = point.operation

        def add(kind: Callable[..., Event], node: Node = point.node, ran: str = point.ran, **more: object) -> None:
            point.events.append(kind(strand=strand, node=node, guard=point.guard, ran=ran, **more))

        if isinstance(operation, ops.Fence):
            order = {"acquire": operation.acquire, "release": operation.release, "sequential": operation.sequential}
            add(events.Fence, point.node, point.ran, scope=operation.scope, **order)
        elif isinstance(operation, ops.Signal):
            add(Event, scope=operation.scope, release=operation.release)
        elif isinstance(operation, ops.Wait):
            succeeds = point.ran if operation.blocking else and_(point.ran, self.term(operation.result))
            add(Event, ran=self.formula.name(succeeds), scope=operation.scope, acquire=operation.acquire)
        elif isinstance(operation, ops.ClusterBarrier):
            ordered = not operation.relaxed
            add(
                Event, scope=Scope.CLUSTER, acquire=ordered and operation.waits, release=ordered and not operation.waits
            )
        elif isinstance(operation, ops.Access):
            span, scope, opcode = operation.span, operation.scope, operation.instruction.opcode
            if operation.loaded:
                add(
                    events.Read, point.entry, location=span, scope=scope, value=self.term(operation.loaded),
                    acquire=operation.acquire, may_acquire=not opcode.startswith("red."),
                    compares=operation.polled and operation.has("cas"),
                )  # fmt: skip
            if operation.stored is not None:
                value, read = self.term(operation.stored, 8 * span.size), point.events[0] if point.events else None
                add(events.Write, location=span, scope=scope, value=value, release=operation.release, updates=read)


def is_stuck(encoding: Encoding, point: Point[Operation]) -> str:
    return and_(encoding.maximal, point.ready, not_(point.ran))
