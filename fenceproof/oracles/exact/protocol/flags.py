"""Locations whose values matter, under the axioms of the memory model; and the threads that stall."""

from __future__ import annotations

from collections.abc import Mapping

from fenceproof.oracles.exact.events import Access, Read
from fenceproof.oracles.exact.formula import FALSE, and_, any_of, not_, or_
from fenceproof.oracles.exact.memory import Memory
from fenceproof.oracles.exact.order import Link
from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.operations import Operation
from fenceproof.oracles.exact.program.values import Value
from fenceproof.oracles.exact.protocol.outside import encode_outside_flags
from fenceproof.oracles.exact.protocol.suspects import Rank
from fenceproof.oracles.exact.protocol.timelines import Encoding, Point


class Flags:
    """Call `memory.constrain` once the graph is complete."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding, graph = encoding, encoding.graph
        initial: dict[object, str] = {}
        for access in (point.operation for point in encoding.points(ops.Access)):
            if access.span.region.cta is None and access.span not in initial:
                contents = encoding.program.inputs.contents(access.span, access.instruction.line, written=True)
                if access.span.region.contents is not None:
                    encoding.program.context.assumptions[
                        f"{access.span.region.label} holds its initial value at launch"
                    ] = None
                initial[access.span] = encoding.term(contents, 8 * access.span.size)
        self.memory = Memory(encoding.patterns, graph, [t.strand for t in encoding.timelines.values()], initial)
        # Under this flag every read sees the latest write, which makes for the plainer counterexample.
        self.sequential = encoding.formula.fresh("sequential")
        encode_outside_flags(encoding, self.sequential)
        for (earlier, later), ordered in self.memory.fence_order.items():
            graph.connect(earlier.node, later.node, Link.TIMING, and_(self.sequential, ordered))
        for cell in self.memory.cells.values():
            for read, sources in cell.sources.items():
                for write, chosen in sources.items():
                    if write and write.strand is not read.strand:
                        graph.connect(
                            write.node, read.node, Link.WEAKENED if write.scope and read.scope else Link.TIMING, chosen
                        )
                for write in (write for write in cell.writes if read.scope and write.strand is not read.strand):
                    graph.connect(read.node, write.node, Link.TIMING, and_(self.sequential, cell.misses(read, write)))
            for (first, second), ordered in cell.coherence.items():
                if first.strand is not second.strand:
                    graph.connect(first.node, second.node, Link.TIMING, and_(self.sequential, ordered))

    def suspect_stalls(self, could_pass: Mapping[Point[Operation], str]) -> None:
        encoding = self._encoding
        for point in encoding.points(ops.Stall):
            stall = point.operation
            if stall.cause == "spin":
                polled = [p for p in encoding.timelines[point.agent].points if p.operation in stall.polled]
                changes = any_of(self._could_differ(other, could_pass) for other in polled)
                encoding.can_proceed(point.ready, FALSE, or_(changes, not_(encoding.term(self._futile(stall)))))
                for other in polled:
                    self._suspect_unraised(other, and_(encoding.maximal, point.ready))
                actors = [other.actor("polls for ever") for other in polled or [point]]
                encoding.suspect(
                    Rank.STUCK_POLLING, "deadlock", "a spin never ends", and_(encoding.maximal, point.ready), *actors
                )
            else:
                encoding.can_proceed(point.ready, FALSE)
            if stall.cause == "bound":
                message = f"a loop can run more than the {encoding.program.bound} rounds that were unrolled"
                encoding.suspect(Rank.BOUND, "", message, point.ready, point.actor("goes round again"))

    def _suspect_unraised(self, poll: Point[Operation], stuck: str) -> None:
        """The launch has not written the flag, nor does the spec fill it. So it may be raised from outside."""
        read = poll.events[0]
        if (
            isinstance(read, Read)
            and read.scope
            and isinstance(poll.operation, ops.Access)
            and poll.operation.span.region.is_unfilled
        ):
            cell = self.memory.cells[read.location]
            others = any_of(write.ran for write in cell.writes if write.updates is not read)
            what = "a wait on a flag that has no `fill` in the spec, and that the launch may write only later"
            self._encoding.suspect(
                Rank.UNFOLLOWED_WAIT, "", what, and_(stuck, poll.ran, not_(others)), poll.actor("polls")
            )

    def _futile(self, stall: ops.Stall) -> Value:
        """Whether the spin fails whatever is written from outside the launch."""
        reads = (read for read in stall.polled if isinstance(read, ops.Access))
        outside = {read.loaded for read in reads if read in self._encoding.footprints.outside and read.loaded}
        futile = v.for_all(stall.futile, outside)
        # A poll that such a write leads to must have run, or its value means nothing.
        for poll in stall.polled if outside else ():
            futile = v.both(futile, v.either(poll.guard, v.for_all(v.negate(poll.guard), outside)))
        return futile

    def _could_differ(self, point: Point[Operation], could_pass: Mapping[Point[Operation], str]) -> str:
        """Whether polling once more, when all else has stopped, might give another result."""
        event = point.events[0]
        if isinstance(event, Read):
            return and_(point.ran, not_(self.memory.cells[event.location].must_end_as(event.value)))
        return FALSE if isinstance(event, Access) else and_(point.ran, not_(event.ran), could_pass[point])
