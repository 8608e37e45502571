"""The fast engine's door to networkx.

The library takes longer to load than most proofs take. So it gets nodes as numbers, and can run in another process.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from itertools import count
from typing import Any, Generic, TypeVar

from msgspec import Struct

_Node = TypeVar("_Node", bound=Hashable)
Edges = Iterable[tuple[_Node, _Node]]
Solver = Callable[[str, list[tuple[int, int]]], Any]


def solve(algorithm: str, edges: list[tuple[int, int]]) -> Any:
    """An algorithm that needs a root starts at node 0."""
    import networkx as nx

    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_node(0)
    graph.add_edges_from(edges)
    if algorithm.endswith("_components"):
        return list(getattr(nx, algorithm)(graph))
    found = getattr(nx, algorithm)(graph, 0)
    return found if isinstance(found, dict) else list(found)


_solver: Solver = solve


def solve_with(solver: Solver) -> None:
    """From now on in this process. It must give what `solve` does."""
    global _solver
    _solver = solver


def _ask(algorithm: str, edges: Edges[_Node], *root: _Node) -> tuple[list[_Node], Any]:
    numbers: dict[_Node, int] = defaultdict(count(len(root)).__next__, dict.fromkeys(root, 0))
    numbered = [(numbers[source], numbers[target]) for source, target in edges]
    return list(numbers), _solver(algorithm, numbered) if numbers else ()


def strong_components(edges: Edges[_Node]) -> list[set[_Node]]:
    """Each comes after all that it leads to."""
    nodes, found = _ask("strongly_connected_components", edges)
    return [{nodes[number] for number in component} for component in found]


def weak_components(edges: Edges[_Node]) -> list[set[_Node]]:
    nodes, found = _ask("weakly_connected_components", edges)
    return [{nodes[number] for number in component} for component in found]


def preorder(edges: Edges[_Node], root: _Node) -> list[_Node]:
    nodes, found = _ask("dfs_preorder_nodes", edges, root)
    return [nodes[number] for number in found]


def postorder(edges: Edges[_Node], root: _Node) -> list[_Node]:
    nodes, found = _ask("dfs_postorder_nodes", edges, root)
    return [nodes[number] for number in found]


class Cycle(Struct, Generic[_Node], frozen=True, eq=False):
    head: _Node
    body: tuple[_Node | Cycle[_Node], ...]  # starts with the head
    members: frozenset[_Node]


def nest(edges: list[tuple[_Node, _Node]], root: _Node) -> tuple[_Node | Cycle[_Node], ...]:
    """A weak topological order of what `root` leads to."""
    rank = {node: -index for index, node in enumerate(postorder(edges, root) or [root])}

    def arrange(members: Collection[_Node], inside: list[tuple[_Node, _Node]]) -> tuple[_Node | Cycle[_Node], ...]:
        items: dict[_Node, _Node | Cycle[_Node]] = {node: node for node in members}
        repeated = {source for source, target in inside if source == target}
        for component in strong_components(inside):
            if len(component) > 1 or component <= repeated:
                head = min(component, key=rank.__getitem__)
                for node in component:
                    del items[node]
                inner = [(a, b) for a, b in inside if a in component and b in component and b != head]
                items[head] = Cycle(head, arrange(component, inner), frozenset(component))
        return tuple(items[node] for node in sorted(items, key=rank.__getitem__))

    return arrange(rank, [edge for edge in edges if edge[0] in rank])


def nearest_first(start: _Node, next_to: Mapping[_Node, Iterable[_Node]]) -> Iterator[_Node]:
    """Lazy, since its callers mostly stop after a few nodes."""
    pending, seen = [start], {start}
    for node in pending:
        for other in next_to[node]:
            if other not in seen:
                seen.add(other)
                pending.append(other)
                yield other


def dominators(edges: Edges[_Node], root: _Node) -> dict[_Node, _Node]:
    """The immediate one of each node that `root` leads to."""
    nodes, found = _ask("immediate_dominators", edges, root)
    return {nodes[number]: nodes[above] for number, above in found.items() if number}
