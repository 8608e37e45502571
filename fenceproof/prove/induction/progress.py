"""Finds waits that never end: states on a cycle from which no path leads to an end of the kernel.

It needs no knowledge of what the loop looks like, only the graph of the states that the search has met.
"""

from __future__ import annotations

from collections.abc import Iterator

from msgspec import Struct, field

from fenceproof import graphs
from fenceproof.machine.state.tables import State


class Station(Struct, eq=False):
    """A state from which the search has gone on."""

    earlier: list[Station] = field(default_factory=list)
    ends: bool = False


class Progress:
    def __init__(self) -> None:
        self._waiting: dict[Station, State] = {}

    def step(self, source: Station, target: Station) -> None:
        if target.ends:
            self.end(source)
        else:
            target.earlier.append(source)

    def end(self, station: Station) -> None:
        """A path from here has finished, or was not followed to its end."""
        pending = [station]
        for current in pending:
            current.ends = True
            self._waiting.pop(current, None)
            pending += current.earlier
            current.earlier = []

    def wait(self, station: Station, state: State) -> None:
        """On a path from here, some threads ask for something that they may not get."""
        if not station.ends:
            self._waiting.setdefault(station, state)

    def endless(self) -> Iterator[State]:
        """Once every path has been followed: one waiting state of each such cycle."""
        edges: list[tuple[Station, Station]] = []
        pending, seen = list(self._waiting), set(self._waiting)
        for station in pending:
            earlier = [other for other in station.earlier if not other.ends]
            edges += ((other, station) for other in earlier)
            pending += (other for other in dict.fromkeys(earlier) if other not in seen)
            seen.update(earlier)
        for cycle in graphs.strong_components(edges):
            waits = [station for station in self._waiting if station in cycle]
            if waits and (len(cycle) > 1 or waits[0] in waits[0].earlier):
                yield self._waiting[waits[0]]
