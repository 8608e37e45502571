"""Control flow for unrolling: nodes in an order where only loops jump back, and the registers that are live."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import networkx as nx

Successors = Sequence[Sequence[int]]  # by instruction; one past the last instruction is the exit


@dataclass(frozen=True, slots=True, eq=False)
class Loop:
    head: int
    body: tuple[int | Loop, ...]  # starts with the head
    members: frozenset[int]


def nest(successors: Successors) -> tuple[int | Loop, ...]:
    """A weak topological order of the instructions that the entry reaches."""
    count = len(successors)
    graph: nx.DiGraph[int] = nx.DiGraph((i, j) for i, targets in enumerate(successors) for j in targets if j < count)
    graph.add_nodes_from(range(count))
    if all(i < j for i, j in graph.edges):
        return tuple(range(count))
    rank = {node: -index for index, node in enumerate(nx.dfs_postorder_nodes(graph, 0))}

    def arrange(nodes: set[int], head: int | None) -> tuple[int | Loop, ...]:
        part: nx.DiGraph[int] = nx.DiGraph((i, j) for i in nodes for j in graph[i] if j in nodes and j != head)
        part.add_nodes_from(nodes)
        items: list[int | Loop] = []
        for component in sorted(nx.strongly_connected_components(part), key=lambda c: min(map(rank.__getitem__, c))):
            first = min(component, key=rank.__getitem__)
            if len(component) > 1 or part.has_edge(first, first):
                items.append(Loop(first, arrange(component, first), frozenset(component)))
            else:
                items.append(first)
        return tuple(items)

    return arrange(set(rank), None)


def liveness(
    successors: Successors, needs: Callable[[int, frozenset[str]], frozenset[str]], at_exit: frozenset[str]
) -> list[frozenset[str]]:
    """The registers that are live before each instruction. `needs` takes those that are live after it."""
    live = [frozenset[str]()] * len(successors) + [at_exit]
    changed = True
    while changed:
        changed = False
        for index in reversed(range(len(successors))):
            before = needs(index, frozenset[str]().union(*(live[target] for target in successors[index])))
            changed |= before != live[index]
            live[index] = before
    return live
