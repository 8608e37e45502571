"""One execution, read from a model of the formula."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property

import networkx as nx

from fenceproof.oracles.exact.formula import FALSE, TRUE
from fenceproof.oracles.exact.order import SCHEDULE, Edge, Link, Node
from fenceproof.oracles.exact.program.values import Value, evaluate, symbols_of
from fenceproof.oracles.exact.protocol.query import Query
from fenceproof.oracles.exact.protocol.suspects import Suspect


def names_to_read(query: Query, suspect: Suspect) -> list[str]:
    encoding = query.encoding
    conditions = (edge.condition for edges in encoding.graph.outgoing for edge in edges)
    sources = (c for cell in query.flags.memory.cells.values() for s in cell.sources.values() for c in s.values())
    accomplices = (encoding.formula.name(condition) for condition, _ in suspect.accomplices)
    guards = (write.guard for cell in query.flags.memory.cells.values() for write in cell.writes)
    names = (*encoding.graph.reached, *conditions, *sources, *accomplices, *guards)
    return [name for name in dict.fromkeys(names) if name not in (TRUE, FALSE)]


class Execution:
    def __init__(self, query: Query, model: Mapping[str, int]) -> None:
        self._graph, self._model = query.encoding.graph, {**model, TRUE: 1, FALSE: 0}
        self._known = {symbol: model[name] for symbol, name in query.encoding.term.symbols.items()}
        self._in_formula = set(self._known)

    def holds(self, condition: str) -> bool:
        """`condition` is one of those that were read."""
        return bool(self._model[self._graph.formula.name(condition)])

    def value(self, value: Value) -> int:
        return evaluate(value, self._known)

    def decides(self, value: Value) -> bool:
        """Whether the formula says anything of `value`."""
        return not self._in_formula.isdisjoint(symbols_of([value]))

    def reaches(self, node: Node) -> bool:
        return self.holds(self._graph.reached[node])

    def _is_there(self, edge: Edge) -> bool:
        return self.reaches(edge.target) and self.holds(edge.condition)

    def past(self, nodes: Iterable[Node], order: Link) -> set[Node]:
        """The nodes themselves, and all that precede one."""
        found = set(nodes)
        stack = list(found)
        while stack:
            for edge in self._graph.incoming[stack.pop()]:
                counts = edge.timed if order == SCHEDULE else edge.link & order
                if counts and edge.source not in found and self._is_there(edge):
                    found.add(edge.source)
                    stack.append(edge.source)
        return found

    @cached_property
    def times(self) -> dict[Node, int]:
        """A schedule of the nodes that are reached."""
        order: nx.DiGraph[Node] = nx.DiGraph()
        order.add_nodes_from(node for node in range(len(self._graph.reached)) if self.reaches(node))
        order.add_edges_from(
            (e.source, e.target) for edges in self._graph.outgoing for e in edges if e.timed and self._is_there(e)
        )
        return {node: time for time, node in enumerate(nx.lexicographical_topological_sort(order))}
