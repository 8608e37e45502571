"""Shared memory exists from the start of its CTA to the exit of its last thread."""

from __future__ import annotations

from collections.abc import Hashable

from fenceproof.oracles.exact.formula import all_of, and_
from fenceproof.oracles.exact.order import EXECUTION, Link, Node
from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.protocol.meetings import grouped
from fenceproof.oracles.exact.protocol.naming import barrier_name, memory_name
from fenceproof.oracles.exact.protocol.races import Races
from fenceproof.oracles.exact.protocol.suspects import Actor, Rank, Suspect, gap
from fenceproof.oracles.exact.protocol.timelines import Encoding


def suspect_lifetimes(encoding: Encoding, races: Races) -> None:
    graph, layout, own = encoding.graph, encoding.program.layout, set(encoding.threads)
    starts: dict[int, Node] = {}
    ends: dict[int, Node] = {}
    for index, agents in grouped(encoding.timelines, lambda agent: agent.thread.place.cta).items():
        timelines = [encoding.timelines[agent] for agent in agents]
        starts[index], ends[index] = graph.node(), graph.node(all_of(graph.reached[t.exit] for t in timelines))
        for timeline in timelines:
            graph.connect(starts[index], timeline.start, Link.MEETING)
            graph.connect(timeline.exit, ends[index], Link.MEETING)
    seen: set[Hashable] = set()

    def suspect_use(actor: Actor, happens: str, cta: int, name: str, rules: list[str]) -> None:
        if (key := (actor.before, actor.after, happens, cta)) in seen:
            return
        seen.add(key)
        unfinished = [gap(EXECUTION, actor.after, ends[cta])]
        message = f"a CTA can exit while {name} is still in use"
        suspect = Suspect(Rank.EXIT, "early-exit", message, and_(happens, graph.reached[ends[cta]]), (actor,))
        encoding.add_with_excuses(suspect, rules, lambda accepted: None if accepted else unfinished)

    for touch in encoding.footprints.touches:
        cta, operation = touch.span.region.cta, touch.operation
        if cta is None or touch.thread not in own:
            continue
        is_remote = cta != touch.thread.place.cta
        if is_remote or isinstance(operation, ops.Copy):
            (actor, happens), name = races.place(touch), memory_name(layout, touch.span)
            in_group = isinstance(operation, ops.Copy) and not operation.barrier
            suspect_use(actor, happens, cta, name, ["exit-with-copy-in-flight"] * in_group)
            if is_remote:
                message, early = (
                    f"{name} can be touched before its CTA has started",
                    gap(EXECUTION, starts[cta], actor.before),
                )
                encoding.suspect(Rank.RACE, "data-race", message, happens, actor, gaps=[early])
    for signal in encoding.points(ops.Signal):
        barrier = signal.operation.barrier
        if barrier.region.cta is not None and barrier.region.cta != signal.agent.thread.place.cta:
            name = barrier_name(layout, barrier)
            suspect_use(signal.actor(f"arrives on {name}"), signal.ready, barrier.region.cta, name, [])
