"""Which bytes are touched, which touches conflict, and which locations the memory model has to follow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from fenceproof.oracles.exact.events import Scope
from fenceproof.oracles.exact.limits import TooLarge
from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.operations import Operation, Region, Span, Thread
from fenceproof.oracles.exact.program.unroll import Program
from fenceproof.oracles.exact.program.values import Term, Value

MAX_CONFLICTS = 200_000
MAX_SYMBOLIC_PAIRS = 1000
LARGEST_ATOMIC = 16  # bytes
MAX_WRITES = 24  # to one location whose value matters


@dataclass(frozen=True, slots=True, eq=False)
class Touch:
    thread: Thread
    operation: ops.Access | ops.Copy
    span: Span
    writes: bool

    @property
    def scope(self) -> Scope:
        return self.operation.scope if isinstance(self.operation, ops.Access) else Scope.THREAD

    @property
    def is_bulk(self) -> bool:
        """Whether it goes through the async proxy."""
        return isinstance(self.operation, ops.Copy) and self.operation.bulk

    def has(self, modifier: str) -> bool:
        return modifier in self.operation.instruction.opcode.split(".")


def overlap(first: Span, second: Span) -> Value:
    distance = v.apply("bvadd", v.apply("bvsub", second.offset, first.offset, 64), second.size - 1, 64)
    return v.apply("bvult", distance, first.size + second.size - 1, 64) if first.size and second.size else 0


def may_overlap(first: Span, second: Span) -> bool:
    return first.region is second.region and max(first.extent[0], second.extent[0]) < min(
        first.extent[1], second.extent[1]
    )


def _touches(thread: Thread) -> Iterator[Touch]:
    for operation in thread.operations:
        if isinstance(operation, ops.Access):
            yield Touch(thread, operation, operation.span, operation.stored is not None)
        elif isinstance(operation, ops.Copy):
            yield Touch(thread, operation, operation.target, True)
            if operation.source:
                yield Touch(thread, operation, operation.source, False)


class Footprints:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.touches = [touch for thread in program.threads for touch in _touches(thread) if touch.span.size]
        self._by_span: dict[Span, list[Touch]] = {}
        for touch in self.touches:
            self._by_span.setdefault(touch.span, []).append(touch)
        self._writes = {span: [t for t in touches if t.writes] for span, touches in self._by_span.items()}
        self._neighbours = self._find_neighbours()
        self.matters: set[Term] = set()
        self.followed: set[Operation] = set()  # the accesses that become events of the memory model
        self.outside: dict[ops.Access, Thread] = {}  # the polls of flags that nothing in the launch writes
        self._follow_values()
        self.conflicts = self._find_conflicts()

    def writes_over(self, span: Span) -> list[Touch]:
        return [touch for other in self._neighbours[span] for touch in self._writes[other]]

    def _find_neighbours(self) -> dict[Span, list[Span]]:
        """For each span, itself and the others that may overlap it, if one of the two is written."""
        neighbours = {span: [span] for span in self._by_span}
        active: dict[Region, list[Span]] = {}
        pairs = symbolic_pairs = 0
        for span in sorted(self._by_span, key=lambda span: span.extent[0]):
            start = span.extent[0]
            earlier = [other for other in active.get(span.region, ()) if other.extent[1] > start]
            if (pairs := pairs + len(earlier)) > MAX_CONFLICTS:
                raise TooLarge(f"{MAX_CONFLICTS} pairs of accesses", self._by_span[span][0].operation.instruction.line)
            for other in earlier:
                if (self._writes[span] or self._writes[other]) and (meets := overlap(other, span)) != 0:
                    if (symbolic_pairs := symbolic_pairs + (meets != 1)) > MAX_SYMBOLIC_PAIRS:
                        line = self._by_span[span][0].operation.instruction.line
                        raise TooLarge(f"{MAX_SYMBOLIC_PAIRS} pairs of symbolic addresses", line)
                    neighbours[span].append(other)
                    neighbours[other].append(span)
            active[span.region] = [*earlier, span]
        return neighbours

    def _follow_values(self) -> None:
        """A value matters if it can decide a guard, an address or a parity, or is stored where such a one is read."""
        operations = [operation for thread in self._program.threads for operation in thread.operations]
        loads = {o.loaded: o for o in operations if isinstance(o, ops.Access) and o.loaded}
        roots = [operation.guard for operation in operations] + [span.offset for span in self._by_span]
        roots += [operation.parity for operation in operations if isinstance(operation, ops.Wait)]
        wanted, cells = v.symbols_of(roots), dict[Span, None]()
        polls = self._outside_polls()
        while wanted:
            symbol = wanted.pop()
            load = None if symbol in self.matters else loads.get(symbol)
            self.matters.add(symbol)
            if load is None or (load.span in cells and load not in polls):
                continue
            writes = self.writes_over(load.span)
            stored = [w.operation.stored for w in writes if isinstance(w.operation, ops.Access) and w.span == load.span]
            if load in polls:
                self.outside[load] = polls[load]
            if load in polls or not isinstance(load.span.offset, int) or len(stored) < len(writes) or _can_tear(load):
                self._program.inputs.approximations[symbol] = load.instruction.line
            elif len(writes) > MAX_WRITES:
                raise TooLarge(f"{MAX_WRITES} writes to a location whose value matters", load.instruction.line)
            else:
                cells[load.span] = None
                wanted += v.symbols_of(value for value in stored if value is not None)
        for touch in (touch for span in cells for touch in self._by_span[span] if touch.operation not in polls):
            access = touch.operation
            if isinstance(access, ops.Access) and (touch.writes or access.scope or access.loaded in self.matters):
                self.followed.add(access)

    def _outside_polls(self) -> dict[ops.Access, Thread]:
        """The strong reads of bytes that the spec leaves open, that nothing changes, and that a thread reads again."""
        polls: dict[ops.Access, Thread] = {}
        for span, touches in self._by_span.items():
            if span.region.is_unfilled and not any(map(_can_change, self.writes_over(span))):
                reads = {t.operation: t.thread for t in touches if isinstance(t.operation, ops.Access) and t.scope}
                tries = Counter((thread, read.instruction) for read, thread in reads.items())
                if any(read.polled for read in reads) or any(count > 1 for count in tries.values()):
                    polls |= reads
        return polls

    def _find_conflicts(self) -> list[tuple[Touch, Touch]]:
        conflicts: list[tuple[Touch, Touch]] = []
        rank = {touch: index for index, touch in enumerate(self.touches)}
        has_flags = any(touch.scope and touch.span.region.cta is None for touch in self.touches)
        for span, writes in self._writes.items():
            unchecked = span.region.pointer is not None and span.region.buffer is None and not has_flags
            for write, other in product(writes, (t for near in self._neighbours[span] for t in self._by_span[near])):
                if other is write or (other.writes and rank[other] < rank[write]):
                    continue
                if unchecked and not (write.is_bulk or other.is_bulk):
                    self._program.context.assumptions[f"plain accesses to {span.region.label} do not collide"] = None
                elif write.thread is not other.thread or not _in_program_order(write, other):
                    conflicts.append((write, other))
                if len(conflicts) > MAX_CONFLICTS:
                    raise TooLarge(f"{MAX_CONFLICTS} pairs of accesses", write.operation.instruction.line)
        return conflicts

    def groups(self) -> list[Sequence[Thread]]:
        """Sets of threads that can be checked apart: each cluster, if no two of them have a conflict."""
        threads = self._program.threads
        if any(first.thread.place.cluster != second.thread.place.cluster for first, second in self.conflicts):
            return [threads]
        size = self._program.layout.cluster_size * self._program.layout.launch.threads
        return [threads[start : start + size] for start in range(0, len(threads), size)]


def _can_change(write: Touch) -> bool:
    """An atomic that writes back what it read is only a poll."""
    return not isinstance(write.operation, ops.Access) or write.operation.stored is not write.operation.loaded


def _can_tear(access: ops.Access) -> bool:
    return access.span.size > LARGEST_ATOMIC


def _in_program_order(write: Touch, other: Touch) -> bool:
    return isinstance(write.operation, ops.Access) and isinstance(other.operation, ops.Access) and not other.has("nc")
