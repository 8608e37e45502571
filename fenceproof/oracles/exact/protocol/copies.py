"""Asynchronous copies. Each starts after its issue, and hands on only its own accesses when it completes."""

from __future__ import annotations

from dataclasses import dataclass

from fenceproof.oracles.exact.order import Link, Node
from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.operations import Operation
from fenceproof.oracles.exact.protocol.meetings import Tally, count_one
from fenceproof.oracles.exact.protocol.timelines import Encoding, Point


@dataclass(frozen=True, slots=True)
class Flight:
    """The accesses of a copy come after the node of its issue, and before these."""

    read: Node
    written: Node


def encode_copies(encoding: Encoding) -> dict[Point[Operation], Flight]:
    graph, flights = encoding.graph, dict[Point[Operation], Flight]()
    for timeline in encoding.timelines.values():
        commits: dict[Point[ops.Copy], Tally] = {}  # since each copy that completes in a group
        for point in timeline.points:
            operation = point.operation
            if isinstance(operation, ops.Copy):
                # A copy that signals an mbarrier may still be on its way when the execution ends.
                landed = encoding.formula.fresh("landed") if operation.barrier else point.ran
                encoding.formula.require(point.ran, landed)
                read = graph.node(landed)
                written = graph.node(landed) if operation.bulk and not operation.barrier else read
                graph.connect(point.node, read, Link.MEETING)
                if written != read:
                    graph.connect(read, written)
                flights[point] = Flight(read, written)
                if not operation.barrier:
                    commits[point] = {0: operation.guard}  # type: ignore[index]
            elif isinstance(operation, ops.Commit):
                commits |= {
                    c: count_one(n, operation.guard) for c, n in commits.items() if c.operation.bulk == operation.bulk
                }
            elif isinstance(operation, ops.GroupWait):
                for copy, tally in list(commits.items()):
                    if copy.operation.bulk == operation.bulk:
                        covered = v.both(
                            operation.guard, v.some(when for n, when in tally.items() if n > operation.pending)
                        )
                        end = flights[copy].read if operation.reads_only else flights[copy].written
                        graph.connect(end, point.node, Link.CAUSE, encoding.term(covered))
    return flights
