"""Release and acquire patterns, as nodes through which synchronization leaves and enters a thread."""

from __future__ import annotations

from collections.abc import Iterable

from fenceproof.oracles.exact.events import Access, Event, Fence, Read, Scope, Write
from fenceproof.oracles.exact.formula import TRUE
from fenceproof.oracles.exact.order import Graph, Link, Node


class Patterns:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._outlets: dict[tuple[Event, Scope], Node | None] = {}
        self._inlets: dict[tuple[Event, Scope], Node | None] = {}

    def outlet(self, write: Event, scope: Scope) -> Node | None:
        """A node that follows all that a strong write, or an arrival, releases at `scope`."""
        if (write, scope) not in self._outlets:
            candidates = reversed(write.strand.events[: write.index + 1])
            heads = _nearest(write, (e for e in candidates if e.release and e.scope >= scope), Write)
            node = write.node if heads == [write] else self._graph.node(write.ran) if heads else None
            for head in heads:
                if node is not None and head is not write:
                    self._graph.connect(head.node, node, Link.CAUSE, head.guard)
            self._outlets[write, scope] = node
        return self._outlets[write, scope]

    def inlet(self, read: Event, scope: Scope) -> Node | None:
        """A node that precedes all that a strong read, or a wait, protects by acquiring at `scope`."""
        if (read, scope) not in self._inlets:
            candidates = read.strand.events[read.index :]
            tails = _nearest(read, (e for e in candidates if e.acquire and e.scope >= scope), Read)
            node = read.node if tails == [read] else self._graph.node(read.ran) if tails else None
            for tail in tails:
                if node is not None and tail is not read:
                    self._graph.connect(node, tail.node, Link.CAUSE, _guard_given(tail, read))
            self._inlets[read, scope] = node
        return self._inlets[read, scope]


def _guard_given(event: Event, known: Event) -> str:
    return TRUE if event.guard == known.guard else event.guard


def _nearest(anchor: Event, candidates: Iterable[Event], kind: type[Access]) -> list[Event]:
    """The other ends of the anchor's patterns, up to the first that always runs with it: it subsumes the rest."""
    ends = []
    for event in candidates:
        same_location = isinstance(event, kind) and isinstance(anchor, kind) and event.location == anchor.location
        if event is anchor or isinstance(event, Fence) or (same_location and _same_route(event, anchor)):
            ends.append(event)
            if _guard_given(event, anchor) == TRUE:
                break
    return ends


def _same_route(first: Event, second: Event) -> bool:
    return isinstance(first, Access) and isinstance(second, Access) and first.morally_strong(second)
