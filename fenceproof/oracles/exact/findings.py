"""Turns a fault and its execution into a finding with a witness."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fenceproof import results
from fenceproof.oracles.exact.events import Read
from fenceproof.oracles.exact.execution import Execution
from fenceproof.oracles.exact.order import FULL_STRENGTH, SCHEDULE, Link, Node
from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.program.operations import Operation, Thread
from fenceproof.oracles.exact.program.values import Term, signed
from fenceproof.oracles.exact.protocol.folding import Agent
from fenceproof.oracles.exact.protocol.naming import barrier_name, bytes_name, plural
from fenceproof.oracles.exact.protocol.query import Query
from fenceproof.oracles.exact.protocol.suspects import Actor, Rank, Suspect
from fenceproof.oracles.exact.protocol.timelines import Point
from fenceproof.results import Finding, Site, Step, Witness

MAX_SHOWN = 12  # steps of a schedule
_RACES = {
    "proxy-race": (
        "accesses to {} are ordered, but no proxy fence lies between them",
        "put `fence.proxy.async` between them",
    ),
    "scope-race": (
        "accesses to {} are ordered only by too weak or too narrow a synchronization",
        "release and acquire at a scope that holds both threads",
    ),
    "data-race": ("conflicting accesses to {} are not ordered", "put a barrier or a wait between them"),
}


class Explanation:
    def __init__(self, query: Query, suspect: Suspect, execution: Execution) -> None:
        self._query, self._encoding, self._suspect, self._execution = query, query.encoding, suspect, execution
        self._layout, self._inputs = query.encoding.program.layout, query.encoding.program.inputs
        self._cast = {actor.agent: actor.thread for actor in suspect.actors}
        self._ctas = sorted({thread.place.cta for thread in query.encoding.threads})

    def finding(self) -> Finding:
        suspect, actors = self._suspect, list(self._suspect.actors)
        kind, message, fix = suspect.kind, suspect.message, suspect.fix
        if not kind:
            kind = self._race_kind(*actors)
            message, fix = _RACES[kind][0].format(message), _RACES[kind][1]
            actors.sort(key=lambda actor: -self._execution.times[actor.before])
            if self._precedes(actors[0], actors[1], SCHEDULE):
                actors.reverse()
        others = {a.operation.instruction: a for when, a in suspect.accomplices if self._execution.holds(when)}
        sites = [self._site(actor) for actor in (*actors, *others.values())]
        order = self._order(actors, list(others.values()))
        shown = list(order[-MAX_SHOWN:])
        shown += [
            self._step(a, [a.thread])
            for a in actors[:1]
            if all(step.site.ptx_line != sites[0].ptx_line for step in shown)
        ]
        model = self._encoding.model
        warns = bool(suspect.rule) and model.rulings[suspect.rule] != "error"
        notes = (f"this is the pattern in which {model.summaries[suspect.rule]}",) if suspect.rule else ()
        return Finding(
            kind, "warning" if warns else "error", message, tuple(sites), notes, self._free_inputs(), tuple(shown), fix,
            suspect.rule, self._witness(order),
        )  # fmt: skip

    def _precedes(self, first: Actor, second: Actor, order: Link) -> bool:
        return first.after in self._execution.past([second.before], order)

    def _race_kind(self, first: Actor, second: Actor) -> str:
        a, b = self._query.races.touches[first], self._query.races.touches[second]
        accepted = (
            Link.CAUSE | Link.NARROW_ARRIVAL
            if self._encoding.model.rulings["remote-arrive-at-cta-scope"] != "error"
            else Link.CAUSE
        )
        if a.has("nc") or b.has("nc"):
            return "data-race"
        if (b.is_bulk and self._precedes(first, second, accepted)) or (
            a.is_bulk and self._precedes(second, first, accepted)
        ):
            return "proxy-race"
        too_narrow = a.thread.place.distance(b.thread.place) > min(a.scope, b.scope) > 0 and a.span.size == b.span.size
        ordered = self._precedes(first, second, FULL_STRENGTH) or self._precedes(second, first, FULL_STRENGTH)
        return "scope-race" if too_narrow or ordered else "data-race"

    def _threads(self, agent: Agent) -> list[Thread]:
        """Which lanes an agent stands for, given those that the fault names."""
        named = {other.is_rest: thread for other, thread in self._cast.items() if other.lanes is agent.lanes}
        single = named.get(False) or next(lane for lane in agent.lanes if lane is not named.get(True))
        return [lane for lane in agent.lanes if (lane is not single) == agent.is_rest]

    def _site(self, actor: Actor) -> Site:
        site, place = self._step(actor, [actor.thread]).site, actor.thread.place
        who = f"thread {place.thread}" + f" of CTA {place.cta}" * (len(self._ctas) > 1)
        return replace(site, label=f"{who} {site.label}")

    def _step(self, actor: Actor, threads: Sequence[Thread]) -> Step:
        instruction, verb = actor.operation.instruction, actor.verb
        if touch := self._query.races.touches.get(actor):
            verb += f" {bytes_name(self._layout, touch.span, self._execution.value(touch.span.offset))}"
            verb += " through the async proxy" * touch.is_bulk
        own = actor.thread.operations if actor.operation in actor.thread.operations else actor.agent.thread.operations
        earlier = own[: own.index(actor.operation)]
        runs = {o.visit for o in earlier if o.instruction is instruction and self._execution.value(o.guard)}
        runs -= {actor.operation.visit, 0}
        numbers = tuple(thread.place.thread for thread in threads)
        site = Site(instruction.line, instruction.column, instruction.source, plural(verb) if threads[1:] else verb)
        return Step(site, self._ctas.index(actor.thread.place.cta), numbers, len(runs), actor.completion)

    def _order(self, actors: Sequence[Actor], others: Sequence[Actor]) -> list[Step]:
        """The steps whose order decides the values read and, for a fault of a barrier, the phases."""
        execution, rank = self._execution, self._suspect.rank
        is_stuck = Rank.STUCK_ON_BYTES <= rank <= Rank.STUCK
        is_race = not self._suspect.kind
        ends = [a.before for a in actors] + [
            a.after for a in (*others, *actors) if not is_race and execution.reaches(a.after)
        ]
        past = set(execution.times) if is_stuck else execution.past(ends, SCHEDULE)
        with_phases = is_stuck or rank in (Rank.ARRIVALS, Rank.BYTES, Rank.PHASES)
        timed: list[tuple[float, Step]] = []
        for point in self._encoding.points(Operation):
            if (
                point.node in past
                and execution.value(point.operation.guard)
                and not (is_race and any(a.operation is point.operation for a in actors))
            ):
                timed += [
                    (execution.times[node], step) for node, step in self._pins(point, with_phases) if node in past
                ]
        if is_race:
            later, earlier = actors
            last = float(len(execution.times))
            if self._precedes(earlier, later, SCHEDULE):
                times = [last + 1, execution.times[earlier.after] - 0.5]
            else:
                times = [last, last + 1]
            timed += [(time, self._access_step(actor)) for time, actor in zip(times, actors, strict=True)]
        return [step for _, step in sorted(timed, key=lambda entry: entry[0])]

    def _access_step(self, actor: Actor) -> Step:
        step = self._step(actor, [actor.thread])
        points = (
            point for point in self._encoding.points(ops.Access, actor.agent) if point.operation is actor.operation
        )
        return replace(step, reads_from=next(map(self._reads_from, points), ()))

    def _pins(self, point: Point[Operation], with_phases: bool) -> list[tuple[Node, Step]]:
        operation, threads = point.operation, self._threads(point.agent)
        if isinstance(operation, ops.Access) and operation.scope:
            verb = "reads" if operation.stored is None else "updates" if operation.loaded else "writes"
            verb += f" {bytes_name(self._layout, operation.span, self._execution.value(operation.span.offset))}"
            return [(point.node, replace(self._step(point.actor(verb), threads), reads_from=self._reads_from(point)))]
        if isinstance(operation, ops.Fence) and operation.sequential and point.agent.weight == 1:
            return [(point.node, self._step(point.actor("runs a fence"), threads))]
        barrier = operation.barrier if isinstance(operation, ops.Signal | ops.Wait | ops.Copy) else None
        if barrier is None or not with_phases:
            return []
        verb = "signals"
        if isinstance(operation, ops.Wait):
            passes = operation.blocking or self._execution.value(operation.result)
            verb = "passes a wait on" if passes else "fails a wait on"
        actor = replace(
            point.actor(f"{verb} {barrier_name(self._layout, barrier)}"), completion=isinstance(operation, ops.Copy)
        )
        return [(self._query.mbarriers.deliveries.get(point, point.node), self._step(actor, threads))]

    def _reads_from(self, point: Point[Operation]) -> tuple[int, ...]:
        """Empty if the read sees the latest write."""
        read, execution = point.events[0], self._execution
        if not isinstance(read, Read) or not read.scope:
            return ()
        cell = self._query.flags.memory.cells[read.location]
        writes = [w for w in cell.writes if execution.reaches(w.node) and execution.holds(w.guard)]
        earlier = sorted(
            (w for w in writes if execution.times[w.node] < execution.times[read.node]),
            key=lambda w: execution.times[w.node],
        )
        source = next(write for write, chosen in cell.sources[read].items() if execution.holds(chosen))
        index = earlier.index(source) + 1 if source else 0
        return () if index == len(earlier) else (index,)

    def _free_inputs(self) -> dict[str, int]:
        inputs = {}
        for key, (size, value) in self._inputs.parameters.items():
            param = self._layout.launch.params.get(key)
            if isinstance(value, Term) and self._execution.decides(value):
                number = self._execution.value(value)
                name = param.name if param else f"{key[0]}+{key[1]}:u{8 * size}" if key[1] else str(key[0])
                inputs[name] = signed(number, 8 * size) if param and param.low < 0 else number
        return inputs

    def _witness(self, order: Sequence[Step]) -> Witness:
        value = self._execution.value
        return Witness(
            self._layout.grid,
            tuple(self._layout.ctas[index].position for index in self._ctas),
            tuple(results.Value(key, size, value(term)) for key, (size, term) in self._inputs.parameters.items()),
            tuple(region.pointer for region in self._layout.regions if region.pointer),
            tuple(
                results.Loaded(span.region.pointer, value(span.offset), span.size, value(term))
                for span, term in self._inputs.memory.items()
                if span.region.pointer and value(term)
            ),
            order=tuple(order),
        )
