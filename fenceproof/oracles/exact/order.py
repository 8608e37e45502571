"""The orders of an execution, as one graph whose edges hold under conditions.

Paths are encoded from below only: a true edge forces its target to be reached, and nothing forbids more. That is
exact, because every axiom and every fault asks for a path to be *absent*, so the solver gains nothing from extra ones.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import IntFlag
from typing import NamedTuple

import networkx as nx

from fenceproof.oracles.exact.formula import FALSE, TRUE, Formula, and_, not_, or_

Node = int


class Link(IntFlag):
    """What an edge orders. A union of links is an order."""

    CAUSE = 1  # the manual's base causality order
    NARROW_ARRIVAL = 2  # an arrival on a peer's mbarrier and its wait, one of them at CTA scope
    BARE_CAS = 4  # a release that a compare-and-swap observes without acquiring it
    WEAKENED = 8  # would be CAUSE if every fence, strong access and barrier had full strength and scope
    MEETING = 16  # one event happens before the other, and publishes nothing
    TIMING = 32  # just how this schedule went


FULL_STRENGTH = Link.CAUSE | Link.NARROW_ARRIVAL | Link.BARE_CAS | Link.WEAKENED
EXECUTION = FULL_STRENGTH | Link.MEETING
SCHEDULE = EXECUTION | Link.TIMING


class Edge(NamedTuple):
    source: Node
    target: Node
    link: int
    condition: str
    timed: bool  # its source happens before its target; only the order of `fence.sc` need not follow time


class Graph:
    """Whoever adds an edge sees to it that its source is reached whenever its condition holds and its target is."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self.reached: list[str] = []
        self.outgoing: list[list[Edge]] = []
        self.incoming: list[list[Edge]] = []
        self._earlier: dict[tuple[Node, Node], str] = {}
        self._descendants: dict[tuple[Node, int, bool], set[Node]] = {}

    def node(self, reached: str = TRUE) -> Node:
        self.reached.append(self.formula.name(reached))
        self.outgoing.append([])
        self.incoming.append([])
        return len(self.reached) - 1

    def connect(
        self, source: Node, target: Node, link: Link = Link.CAUSE, condition: str = TRUE, timed: bool = True
    ) -> None:
        if condition != FALSE:
            edge = Edge(source, target, int(link), self.formula.name(condition), timed)
            self.outgoing[source].append(edge)
            self.incoming[target].append(edge)
            self._descendants.clear()

    def earlier(self, first: Node, second: Node) -> str:
        """Whether the schedule has `first` before `second`, given that both are reached."""
        if first > second:
            return not_(self.earlier(second, first))
        if (first, second) not in self._earlier:
            flag = self._earlier[first, second] = self.formula.fresh("earlier")
            self.connect(first, second, Link.TIMING, and_(flag, self.reached[first]))
            self.connect(second, first, Link.TIMING, and_(not_(flag), self.reached[second]))
        return self._earlier[first, second]

    def reversed(self) -> Graph:
        """The same nodes, with every edge turned round."""
        turned = Graph(self.formula)
        turned.reached = self.reached
        turned.outgoing, turned.incoming = (
            [[edge._replace(source=edge.target, target=edge.source) for edge in edges] for edges in side]
            for side in (self.incoming, self.outgoing)
        )
        return turned

    def search(self, starts: Iterable[Node], order: Link, *, surely: bool) -> set[Node]:
        """The must set (`surely`) or the may set: the ends of paths of one edge or more."""
        found: set[Node] = set()
        stack, links = list(starts), int(order)
        while stack:
            for _, target, link, condition, _ in self.outgoing[stack.pop()]:
                if link & links and target not in found and (not surely or condition == TRUE):
                    found.add(target)
                    stack.append(target)
        return found

    def descendants(self, start: Node, order: Link, *, surely: bool) -> set[Node]:
        key = (start, int(order), surely)
        if key not in self._descendants:
            self._descendants[key] = self.search([start], order, surely=surely)
        return self._descendants[key]

    def forbid_cycles(self) -> None:
        """In time, and in causality order."""
        edges = [edge for edges in self.outgoing for edge in edges]
        self._add_clocks([edge for edge in edges if edge.timed])
        if not all(edge.timed for edge in edges):
            self._add_clocks([edge for edge in edges if edge.link == Link.CAUSE])

    def _add_clocks(self, edges: list[Edge]) -> None:
        """Only nodes that could lie on a cycle get one; the others can be put in order afterwards."""
        digraph: nx.DiGraph[Node] = nx.DiGraph((edge.source, edge.target) for edge in edges)
        cycles = [sorted(nodes) for nodes in nx.strongly_connected_components(digraph) if len(nodes) > 1]
        cycle_of = {node: index for index, nodes in enumerate(cycles) for node in nodes}
        clocks = {node: self.formula.fresh("clock", "Real") for node in cycle_of}
        for source, target, _, condition, _ in edges:
            if source in clocks and cycle_of[source] == cycle_of.get(target):
                self.formula.require(f"(< {clocks[source]} {clocks[target]})", and_(condition, self.reached[target]))


class Reach:
    """The seeds and the nodes that come after one, in one order. The graph must have all its edges of that order."""

    def __init__(self, graph: Graph, order: Link, seeds: Mapping[Node, str]) -> None:
        self._graph, self._order = graph, order
        self._seeds = {node: condition for node, condition in seeds.items() if condition != FALSE}
        self._may = graph.search(self._seeds, order, surely=False)
        self._must = graph.search((node for node, seed in self._seeds.items() if seed == TRUE), order, surely=True)
        self._flags: dict[Node, str] = {}
        self._unexplained: list[Node] = []

    def at(self, node: Node) -> str:
        result = or_(self._seeds.get(node, FALSE), self._flag(node))
        while self._unexplained:
            target = self._unexplained.pop()
            for edge in self._live_edges(target):
                behind = or_(self._seeds.get(edge.source, FALSE), self._flag(edge.source))
                self._graph.formula.require(self._flags[target], and_(edge.condition, behind))
        return result

    def through(self, gates: Mapping[Node, str]) -> Reach:
        """What comes after a gate, such as a proxy fence, that itself comes after a seed."""
        return Reach(self._graph, self._order, {gate: and_(runs, self.at(gate)) for gate, runs in gates.items()})

    def _live_edges(self, node: Node) -> list[Edge]:
        links = int(self._order)
        edges = self._graph.incoming[node]
        return [e for e in edges if e.link & links and (e.source in self._may or e.source in self._seeds)]

    def _flag(self, node: Node) -> str:
        if node in self._must or node not in self._may:
            return TRUE if node in self._must else FALSE
        chain = []
        while node not in self._flags:
            chain.append(node)
            first, *others = self._live_edges(node)
            if others or first.condition != TRUE or first.source in self._seeds:
                self._flags[node] = self._graph.formula.fresh("after")
                self._unexplained.append(node)
            else:
                node = first.source  # plain program order needs no flag of its own
        self._flags.update(dict.fromkeys(chain, self._flags[node]))
        return self._flags[node]
