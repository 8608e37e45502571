"""Conflicting accesses that may lack an order, and reads that may lack a write."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from itertools import pairwise

from fenceproof.oracles.exact.events import Access
from fenceproof.oracles.exact.formula import and_, not_
from fenceproof.oracles.exact.limits import check_time
from fenceproof.oracles.exact.memory import Memory
from fenceproof.oracles.exact.order import EXECUTION, Link, Node
from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.arithmetic import field
from fenceproof.oracles.exact.program.operations import Operation, Span, Thread
from fenceproof.oracles.exact.program.values import Value
from fenceproof.oracles.exact.protocol.copies import Flight
from fenceproof.oracles.exact.protocol.footprints import Touch, may_overlap, overlap
from fenceproof.oracles.exact.protocol.naming import memory_name
from fenceproof.oracles.exact.protocol.proxies import Proxies
from fenceproof.oracles.exact.protocol.suspects import Actor, Gap, Guarded, Rank, Suspect, gap
from fenceproof.oracles.exact.protocol.timelines import Encoding, Point

_SAME, _MAYBE_SAME = "same-value-writes", "maybe-same-value-writes"
_VOLATILE, _VECTOR = "volatile-lane-exchange", "flag-and-value-in-one-vector"
_NARROW, _BARE_CAS = "remote-arrive-at-cta-scope", "cas-spin-without-acquire"
_MET, _FAR_FENCE, _FAR_ASYNC = "readers-met-before-release", "global-fence-in-other-cta", "async-to-async-across-ctas"
_OUTRIGHT = frozenset((_SAME, _MAYBE_SAME, _VOLATILE, _VECTOR))


class Races:
    def __init__(
        self, encoding: Encoding, memory: Memory, flights: Mapping[Point[Operation], Flight], proxies: Proxies
    ) -> None:
        self._encoding, self._memory, self._flights, self._proxies = encoding, memory, flights, proxies
        self._layout, self._own = encoding.program.layout, set(encoding.threads)
        self._placed: dict[tuple[Touch, bool], tuple[Actor, str]] = {}
        self._seen: set[Hashable] = set()
        links = {edge.link for edges in encoding.graph.outgoing for edge in edges}
        self._habits = [
            rule for rule, link in ((_NARROW, Link.NARROW_ARRIVAL), (_BARE_CAS, Link.BARE_CAS)) if link in links
        ]
        self.touches: dict[Actor, Touch] = {}

    def place(self, touch: Touch, beside: Thread | None = None) -> tuple[Actor, str]:
        """The touch between its nodes, and whether it happens."""
        encoding, operation = self._encoding, touch.operation
        key = touch, encoding.folding.agent(touch.thread, beside).is_rest
        if key not in self._placed:
            actor, happens = encoding.place(operation, touch.thread, beside, "writes" if touch.writes else "reads")
            if isinstance(operation, ops.Copy) or operation in encoding.footprints.followed:
                point = encoding.timelines[actor.agent].points[encoding.folding.positions[operation]]
                if isinstance(operation, ops.Copy):
                    flight = self._flights[point]
                    actor = replace(
                        actor, before=point.node, after=flight.written if touch.writes else flight.read, completion=True
                    )
                elif isinstance(event := point.events[-1], Access):
                    actor = replace(actor, before=point.node, after=self._memory.wake(event))
            self._placed[key], self.touches[actor] = (actor, happens), touch
        return self._placed[key]

    def suspect_races(self) -> None:
        for first, second in self._encoding.footprints.conflicts:
            if first.thread in self._own:
                check_time(self._encoding.deadline)
                self._suspect_race(first, second)

    def _suspect_race(self, first: Touch, second: Touch) -> None:
        if (rules := self._excuses(first, second)) is None or (meets := overlap(first.span, second.span)) == 0:
            return
        (a, a_happens), (b, b_happens) = self.place(first), self.place(second, first.thread)
        when = and_(a_happens, b_happens, self._encoding.term(meets))
        key = (a.before, a.after, b.before, b.after, when, first.span.region, *rules)
        source = first.operation.source if _SAME in rules and isinstance(first.operation, ops.Copy) else None
        key += (first.operation.instruction, second.operation.instruction, source)
        if key in self._seen:
            return
        self._seen.add(key)
        rules += self._habits + self._proxy_excuses(first, second) + self._proxy_excuses(second, first)

        def gaps(accepted: Collection[str]) -> list[Gap] | None:
            if not _OUTRIGHT.isdisjoint(accepted):
                return None
            if second.has("nc"):
                return []
            return [self._unordered(first, second, a, b, accepted), self._unordered(second, first, b, a, accepted)]

        suspect = Suspect(Rank.RACE, "", memory_name(self._layout, first.span), when, (a, b))
        self._encoding.add_with_excuses(suspect, list(dict.fromkeys(rules)), gaps)
        if source:
            self._suspect_new_contents(first, source, replace(suspect, gaps=tuple(gaps(()) or ())))

    def _suspect_new_contents(self, copy: Touch, source: Span, race: Suspect) -> None:
        """Two copies of one source write the same values only if no write to it comes between them."""
        a, b = race.actors
        places = [self.place(write, copy.thread) for write in self._encoding.footprints.writes_over(source)]
        for before, after, happens in dict.fromkeys((actor.before, actor.after, happens) for actor, happens in places):
            for early, late in ((a, b), (b, a)):
                between = gap(EXECUTION, after, early.before), gap(EXECUTION, late.before, before)
                self._encoding.add(replace(race, when=and_(race.when, happens), gaps=(*race.gaps, *between)))

    def _excuses(self, first: Touch, second: Touch) -> list[str] | None:
        """The patterns that would excuse the pair outright, or None if it cannot race at all."""
        a, b, same_bytes = first.operation, second.operation, first.span == second.span
        if isinstance(a, ops.Copy) or isinstance(b, ops.Copy):
            one_source = isinstance(a, ops.Copy) and isinstance(b, ops.Copy) and _origin(a) == _origin(b)
            return [_SAME] if same_bytes and second.writes and one_source and first.is_bulk == second.is_bulk else []
        if second.has("nc"):
            return []
        in_scope = first.thread.place.distance(second.thread.place) <= min(a.scope, b.scope)
        widths = [next((n for n in (2, 4, 8) if touch.has(f"v{n}")), 1) for touch in (first, second)]
        if in_scope and ((is_atomic(a) and is_atomic(b)) or first.span.size == second.span.size):
            if first.thread.warp == second.thread.warp and all(t.has("volatile") for t in (first, second)):
                return None if a.polled or b.polled or (same_bytes and a.stored == b.stored) else [_VOLATILE]
            return [_VECTOR] if max(widths) > 1 else None
        if in_scope and first.span.size // widths[0] == second.span.size // widths[1]:
            return None  # a vector access is one access for each element
        if a.stored is None or b.stored is None or a.loaded or b.loaded:
            return []
        if first.span.size != second.span.size:
            return [_SAME] if _agree_where_they_meet(first.span, a.stored, second.span, b.stored) else []
        if a.stored == b.stored:
            return [_SAME]
        undecided = v.apply("=", a.stored, b.stored, 8 * first.span.size) != 0
        return [_MAYBE_SAME] if undecided and a.instruction is b.instruction else []

    def _proxy_excuses(self, earlier: Touch, later: Touch) -> list[str]:
        if not later.is_bulk:
            return []
        if earlier.span.region.cta is None:
            far = earlier.thread.place.cta != later.thread.place.cta
            return [_FAR_ASYNC, _FAR_FENCE] if earlier.is_bulk and far else [_FAR_FENCE] * far
        return [_MET] if not earlier.writes and not earlier.is_bulk and self._meetings_without(earlier, later) else []

    def _meetings_without(self, read: Touch, copy: Touch) -> Guarded:
        """The barriers of the reader's CTA that the copy's issuer never uses."""
        used = {o.number for o in copy.thread.operations if isinstance(o, ops.CtaBarrier)}
        points = (p for p in self._encoding.points(ops.CtaBarrier) if p.agent.thread.place.cta == read.thread.place.cta)
        return tuple((p.node, p.guard) for p in points if p.operation.waits and p.operation.number not in used)

    def _unordered(self, earlier: Touch, later: Touch, a: Actor, b: Actor, accepted: Collection[str]) -> Gap:
        order, region = Link.CAUSE, earlier.span.region
        if _BARE_CAS in accepted:
            order |= Link.BARE_CAS
        if _NARROW in accepted and (not earlier.writes or earlier.is_bulk or region.cta == earlier.thread.place.cta):
            order |= Link.NARROW_ARRIVAL
        far = region.cta is None and earlier.thread.place.cta != later.thread.place.cta
        if not later.is_bulk or (earlier.is_bulk and (not far or _FAR_ASYNC in accepted)):
            return gap(order, a.after, b.before)
        gates = self._proxies.covering(region, later.thread.place.cta if far and _FAR_FENCE not in accepted else None)
        if _MET in accepted and not earlier.writes:
            gates += self._meetings_without(earlier, later)
        return gap(order, a.after, b.before, gates)

    def suspect_unwritten(self) -> None:
        skipped = [o for thread in self._encoding.threads for o in thread.operations if isinstance(o, ops.SkippedCopy)]
        for read in self._encoding.footprints.touches:
            if read.thread not in self._own or read.span.region.cta is None:
                continue
            check_time(self._encoding.deadline)
            operation = read.operation
            for span in operation.used if isinstance(operation, ops.Access) else [read.span] * (not read.writes):
                writes = [w for w in self._encoding.footprints.writes_over(read.span) if w.operation is not operation]
                near = [copy for copy in skipped if may_overlap(copy.span, span)]
                for byte in _samples(span, [*(w.span for w in writes), *(copy.span for copy in near)]):
                    left_out = v.some(v.both(copy.guard, overlap(copy.span, byte)) for copy in near)
                    self._suspect_unwritten(read, writes, byte, left_out)

    def _suspect_unwritten(self, read: Touch, writes: list[Touch], byte: Span, left_out: Value) -> None:
        encoding, (actor, happens) = self._encoding, self.place(read)
        sources: dict[tuple[Node, str], None] = {}
        anyway: Value = 0  # a write that needs no path
        for write in writes:
            if (covers := v.both(write.operation.guard, overlap(write.span, byte))) == 0:
                continue
            if write.thread is read.thread and not (
                isinstance(write.operation, ops.Copy) or isinstance(read.operation, ops.Copy)
            ):
                operations = read.thread.operations
                anyway = v.either(
                    anyway, covers if operations.index(write.operation) < operations.index(read.operation) else 0
                )
            else:
                sources[self.place(write, read.thread)[0].after, encoding.term(covers)] = None
        missing = (Gap(EXECUTION, tuple(sources), actor.before),)
        unwritten = and_(happens, encoding.term(v.negate(anyway)))
        if (key := (unwritten, missing, left_out, read.operation.instruction)) in self._seen:
            return
        self._seen.add(key)
        message = f"{memory_name(self._layout, read.span)} is read where nothing has written it"
        suspect = Suspect(
            Rank.UNINITIALIZED,
            "uninitialized",
            message,
            and_(unwritten, not_(encoding.term(left_out))),
            (actor,),
            missing,
        )
        encoding.add(suspect)
        excusable = replace(suspect, when=and_(unwritten, encoding.term(left_out)))
        encoding.add_with_excuses(excusable, ["read-of-skipped-cp-async"], lambda rules: None if rules else missing)


def _agree_where_they_meet(first: Span, a: Value, second: Span, b: Value) -> bool:
    if not (isinstance(first.offset, int) and isinstance(second.offset, int)):
        return False
    start, end = max(first.offset, second.offset), min(first.offset + first.size, second.offset + second.size)
    mine = field(a, 8 * first.size, 8 * (start - first.offset), 8 * (end - start))
    return mine == field(b, 8 * second.size, 8 * (start - second.offset), 8 * (end - start))


def _origin(copy: ops.Copy) -> object:
    return copy.source or copy.contents or copy


def is_atomic(access: ops.Access) -> bool:
    return access.loaded is not None and access.stored is not None


def _samples(span: Span, others: list[Span]) -> list[Span]:
    """Bytes of `span` such that, if the others cover these, they cover all."""
    if isinstance(span.offset, int) and all(isinstance(other.offset, int) for other in others):
        start, end = span.extent
        cuts = sorted({start, end, *(edge for other in others for edge in other.extent if start < edge < end)})
        return [Span(span.region, first, 1) for first, _ in pairwise(cuts)]
    step = v.symbol(64, 0, span.size - 1) if span.size > 1 else 0
    return [Span(span.region, v.apply("bvadd", span.offset, step, 64), 1)]
