"""A fault that some execution might have: a condition, and paths that are missing from the execution's orders."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from fenceproof.oracles.exact.formula import FALSE, TRUE, and_, not_, or_
from fenceproof.oracles.exact.order import Graph, Link, Node, Reach
from fenceproof.oracles.exact.program.operations import Operation, Thread
from fenceproof.oracles.exact.protocol.folding import Agent

Guarded = tuple[tuple[Node, str], ...]


class Rank(IntEnum):
    """Of several errors the first is reported, since the later ones tend to follow from it."""

    ADDRESS = auto()
    UNFOLLOWED = auto()  # no error, but it leaves the rest in doubt
    DOUBLE_INIT = auto()
    LIFETIME = auto()
    ALIGNMENT_OF_LANES = auto()
    ARRIVALS = auto()
    BYTES = auto()
    PHASES = auto()
    RACE = auto()
    UNINITIALIZED = auto()
    UNFOLLOWED_WAIT = auto()  # no error either, but it leaves a deadlock in doubt
    STUCK_ON_BYTES = auto()
    STUCK_ON_ARRIVALS = auto()
    STUCK_POLLING = auto()
    STUCK_WITHOUT_LANES = auto()
    STUCK = auto()
    EXIT = auto()
    PATTERN = auto()
    BOUND = auto()


@dataclass(frozen=True, slots=True)
class Actor:
    """An operation of one thread, which lies between two nodes of the agent that stands for the thread."""

    agent: Agent
    thread: Thread
    operation: Operation
    before: Node
    after: Node
    verb: str
    completion: bool = False


@dataclass(frozen=True, slots=True)
class Gap:
    """No source leads to the target; if there are gates, none does by way of one."""

    order: Link
    sources: Guarded
    target: Node
    gates: Guarded | None = None


def gap(order: Link, source: Node, target: Node, gates: Guarded | None = None) -> Gap:
    return Gap(order, ((source, TRUE),), target, gates)


@dataclass(frozen=True, slots=True, eq=False)
class Suspect:
    rank: Rank
    kind: str  # empty for a race, whose kind depends on the execution
    message: str
    when: str
    actors: tuple[Actor, ...]
    gaps: tuple[Gap, ...] = ()
    accomplices: tuple[tuple[str, Actor], ...] = ()  # further sites, under conditions
    rule: str = ""  # the model's pattern that rules on it
    fix: str = ""


def is_closed(graph: Graph, missing: Gap) -> bool:
    """Whether the path is there in every execution."""

    def leads(start: Node, end: Node) -> bool:
        return start == end or end in graph.descendants(start, missing.order, surely=True)

    for source in (node for node, condition in missing.sources if condition == TRUE):
        if missing.gates is None and leads(source, missing.target):
            return True
        gates = (gate for gate, condition in missing.gates or () if condition == TRUE)
        if any(leads(source, gate) and leads(gate, missing.target) for gate in gates):
            return True
    return False


def encode(graph: Graph, suspects: Sequence[Suspect]) -> dict[Suspect, str]:
    """A flag for each suspect that can be true only if the execution has that fault.

    Suspects share their searches: raising a flag seeds them. So the formula grows with the graph, not with its square.
    """
    formula = graph.formula
    flags = {suspect: formula.fresh("fault") for suspect in suspects}
    seeds: dict[tuple[int, Link], dict[Node, list[str]]] = {}
    for suspect, flag in flags.items():
        for slot, missing in enumerate(suspect.gaps):
            found = seeds.setdefault((slot, missing.order), {})
            for node, condition in missing.sources:
                found.setdefault(node, []).append(and_(flag, condition))
    reaches = {
        key: Reach(graph, key[1], {node: formula.name(or_(*raised)) for node, raised in found.items()})
        for key, found in seeds.items()
    }
    gated: dict[tuple[int, Link, Guarded], Reach] = {}
    for suspect, flag in flags.items():
        paths = FALSE
        for slot, missing in enumerate(suspect.gaps):
            reach = reaches[slot, missing.order]
            if missing.gates is not None:
                key = (slot, missing.order, missing.gates)
                reach = gated[key] = gated.get(key) or reach.through(dict(missing.gates))
            paths = or_(paths, reach.at(missing.target))
        formula.require(and_(suspect.when, not_(paths)), flag)
    return flags
