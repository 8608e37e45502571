"""Whether two threads, or two CTAs, can ever touch the same bytes of a global buffer.

Such addresses grow with every iteration, so no finite state can hold them. Each access is logged as a term
instead, and Z3 compares two independent instances of the terms.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import combinations_with_replacement, product
from operator import or_

from msgspec import Struct
from msgspec.structs import replace

from fenceproof.analyze.flow import Node
from fenceproof.isa.effects import Scope
from fenceproof.machine.run import Run
from fenceproof.machine.state.inputs import GRID_IS_MODERATE, MODERATE_GRID
from fenceproof.machine.state.notes import Logged
from fenceproof.prove.induction.snapshots import locals_of
from fenceproof.terms import algebra as t
from fenceproof.terms.blur import opened
from fenceproof.terms.path import NoAnswer
from fenceproof.terms.rewrite import substitute
from fenceproof.terms.term import UNBOUNDED, Atom, Value, atom, atoms_in, size_of, span, symbolic_part, symbols_of
from fenceproof.terms.threads import AnyThread

Runs = list[tuple[int, int]]  # start and end
_WIDE_STRIDE = 1 << 12
GRID_IS_FLAT = "the grid extends only along the axes whose index the kernel reads"


class Collision(Struct, frozen=True):
    first: Logged
    second: Logged
    node: Node
    conditions: list[Value]
    clusters: tuple[tuple[Value, ...], ...]  # one, if both lie in the same cluster


class _Instance(Struct, frozen=True):
    byte: Value
    thread: Value
    number: Value | None
    conditions: list[Value]


def merged_runs(pieces: Sequence[tuple[int, int]]) -> Runs:
    runs: Runs = []
    for start, size in sorted(pieces):
        if runs and start <= runs[-1][1]:
            runs[-1] = runs[-1][0], max(runs[-1][1], start + size)
        else:
            runs.append((start, start + size))
    return runs


def _any_of(starts: list[int], name: str) -> tuple[Value, Value]:
    """One of some sorted numbers, and the condition for it. Regular grids become sums, which Z3 does better with."""
    for period in range(1, len(starts)):
        if len(starts) % period == 0:
            step = starts[period] - starts[0]
            if all(b - a == step for a, b in zip(starts, starts[period:], strict=False)):
                inner, condition = _any_of(starts[:period], name + "'")
                return t.add(
                    inner, t.scale(atom("local", (), 0, len(starts) // period - 1, (name, "row")), step)
                ), condition
    value, condition = atom("local", (), starts[0], starts[-1], (name, "start")), 0
    for start in starts:
        condition = t.either(condition, t.equal(value, start))
    return value, condition


def _byte_in(runs: Runs, name: str) -> tuple[Value, Value]:
    if len({end - start for start, end in runs}) == 1:
        start, condition = _any_of([start for start, _ in runs], name)
        return t.add(start, atom("local", (), 0, runs[0][1] - runs[0][0] - 1, (name, "byte"))), condition
    byte = atom("local", (), runs[0][0], runs[-1][1] - 1, (name, "byte"))
    inside: Value = 0
    for start, end in runs:
        inside = t.either(inside, t.both(t.at_least(byte, start), t.less(byte, end)))
    return byte, inside


def _twin(symbol: Atom, name: str) -> Value:
    return atom("local", (), symbol.low, symbol.high, (name, symbol.name))


def _instance(entry: Logged, runs: Runs, name: str, moved: dict[Atom, Value]) -> _Instance:
    terms = [entry.offset, entry.guard, entry.instance or 0, *entry.conditions]
    binding = moved | {symbol: _twin(symbol, name) for symbol in locals_of(terms)}
    thread = AnyThread(entry.lanes, name)
    offset, guard, number, *conditions = (thread.value(substitute(term, binding)) for term in terms)
    byte, inside = _byte_in(runs, name)
    return _Instance(
        t.add(offset, byte),
        thread.index,
        None if entry.instance is None else number,
        [thread.is_member, guard, inside, *conditions],
    )


def _are_strong(a: Logged, b: Logged, distance: Scope) -> bool:
    return min(a.strength[0], b.strength[0]) >= distance and a.strength[1:] == b.strength[1:]


class Comparison:
    def __init__(self, run: Run) -> None:
        self.run = run
        (self.cluster,) = run.inputs.clusters
        self.moved = {symbol: _twin(symbol, "other") for symbol in symbols_of(self.cluster)}
        self.other = tuple(substitute(index, self.moved) for index in self.cluster)
        launch = run.inputs.launch_facts().conditions()
        self.launch = launch + [substitute(condition, self.moved) for condition in launch]
        self.elsewhere: Value = 0
        for mine, theirs in zip(self.cluster, self.other, strict=True):
            self.elsewhere = t.either(self.elsewhere, t.negate(t.equal(mine, theirs)))
        unread = [axis for axis in range(3) if not run.kernel.reads_index(axis)]
        self.in_line = [t.equal(self.cluster[axis], self.other[axis]) for axis in unread]
        self.is_flat = 0 < len(unread) < 3 and not run.launch.grid
        self._numbers = run.inputs.linear_index(0), substitute(run.inputs.linear_index(0), self.moved)

    def overlap(self, a: Logged, a_runs: Runs, b: Logged, b_runs: Runs, across: bool) -> list[Value] | None:
        """The conditions of `meeting`, if they can hold."""
        conditions = self.meeting(a, a_runs, b, b_runs, across)
        if conditions and across and self.is_flat:
            self.run.assume(GRID_IS_FLAT)
            conditions += self.in_line
        if conditions and across and self._are_numbered_apart(conditions, symbols_of([a.offset, b.offset])):
            return None
        if conditions and across and self._are_a_stride_apart(conditions, a):
            return None
        return conditions if conditions and self.run.solver.example(conditions, precise=True) else None

    def _are_numbered_apart(self, conditions: list[Value], symbols: set[Atom]) -> bool:
        """For offsets that count through a free grid. Z3 does not see that two CTAs have different numbers."""
        if not symbols.issuperset(symbols_of(self.run.inputs.cluster_counts[:1])) or self.run.launch.grid:
            return False
        differ = [*conditions, t.negate(t.equal(*self._numbers))]
        with suppress(NoAnswer):
            if self.run.solver.example(differ, quick=True) is None:
                return True
        small = [t.less(number, MODERATE_GRID << 32) for number in self._numbers]
        with suppress(NoAnswer):
            if self.run.solver.example([*differ, *small], quick=True) is None:
                self.run.assume(GRID_IS_MODERATE)
                return True
        return False

    def _are_a_stride_apart(self, conditions: list[Value], entry: Logged) -> bool:
        """Whether CTAs have parts of their own in an unnamed buffer, once the host gives a stride other than 0."""
        run, fields = self.run, self.run.inputs.fields
        factors = symbols_of(f for p in atoms_in([entry.offset]) if p.op == "mul" for f in p.args if size_of(f) == 1)
        strides = [s for s in factors if not s.args and s.name in fields and not fields[s.name].in_spec]
        if len(strides) != 1 or entry.memory.origin in run.kernel.origins.named_buffers:
            return False
        numbered = [t.negate(t.equal(*self._numbers)), *(t.less(number, MODERATE_GRID) for number in self._numbers)]
        wide = (substitute(condition, {strides[0]: _WIDE_STRIDE}) for condition in conditions)
        with suppress(NoAnswer):
            if run.solver.example([*(opened(c, lambda p: p.op == "mul") for c in wide), *numbered], quick=True) is None:
                name = fields[strides[0].name].name
                run.assume(f"the stride in parameter {name} keeps the CTAs' parts of {entry.memory.label} apart")
                return True
        return False

    def meeting(self, a: Logged, a_runs: Runs, b: Logged, b_runs: Runs, across: bool) -> list[Value] | None:
        """The conditions under which two accesses race: in two clusters, or else within one. None if plainly never."""
        (a_low, a_high), (b_low, b_high) = span(a.offset), span(b.offset)
        if a_high + a_runs[-1][1] <= b_low + b_runs[0][0] or b_high + b_runs[-1][1] <= a_low + a_runs[0][0]:
            return None
        if _are_strong(a, b, Scope.GPU if across else Scope.CTA if a.rank == b.rank else Scope.CLUSTER):
            return None
        if self.elsewhere == 0 if across else self._is_followed(a, b):
            return None
        first, second = _instance(a, a_runs, "first", {}), _instance(b, b_runs, "second", self.moved if across else {})
        apart = self.elsewhere if across else 1
        if not across and a.rank == b.rank:
            apart = t.either(t.negate(t.equal(first.thread, second.thread)), _other_execution(a, b, first, second))
        return [apart, t.equal(first.byte, second.byte), *first.conditions, *second.conditions, *self.launch]

    def _is_followed(self, a: Logged, b: Logged) -> bool:
        """Whether the search itself has ordered the two, byte by byte."""
        shift = symbolic_part(a.offset)
        alike = shift == symbolic_part(b.offset) and not locals_of([shift])
        return a.shadowed and b.shadowed and (alike or (a.memory.key, "concrete") in self.run.precision.shadowed)


def _families(run: Run) -> list[tuple[Logged, Runs, list[Logged]]]:
    """The entries that differ only in their paths, each with one that stands for them all."""
    groups: dict[Logged, list[Logged]] = {}
    for entry in run.notes.log:
        offset = substitute(
            entry.offset, {s: _any_number(i, -UNBOUNDED, UNBOUNDED) for i, s in enumerate(_counters(entry))}
        )
        instance = None if entry.instance is None else _any_number(-1, 0, 1)
        groups.setdefault(replace(entry, offset=offset, lanes=0, guard=1, instance=instance, conditions=()), []).append(
            entry
        )
    families = []
    for key, entries in groups.items():
        alike = list(zip(*map(_counters, entries), strict=True))
        widest = {
            same[0]: _any_number(i, min(s.low for s in same), max(s.high for s in same)) for i, same in enumerate(alike)
        }
        whole = replace(
            key, offset=substitute(entries[0].offset, widest), lanes=reduce(or_, (e.lanes for e in entries))
        )
        families.append((whole, merged_runs([piece for entry in entries for piece in run.notes.log[entry]]), entries))
    return families


def _counters(entry: Logged) -> list[Atom]:
    return sorted(locals_of([entry.offset]), key=lambda symbol: str(symbol.name))


def _any_number(index: int, low: int, high: int) -> Value:
    return atom("local", (), low, high, ("any", index))


def collisions(run: Run) -> Iterator[Collision]:
    """May raise `NoAnswer`."""
    compare, log = Comparison(run), run.notes.log
    own_boxes = {("tensor", corner[0]) for corner in run.met.corners}  # which are assumed to be apart
    for (a, a_runs, firsts), (b, b_runs, seconds) in combinations_with_replacement(_families(run), 2):
        line = next(iter(log[seconds[0]].values())).instruction.line
        run.solver.ask_about("no other thread touches these bytes of global memory", line)
        for across in (False, True) if a.memory is b.memory and (a.writes or b.writes) else ():
            is_guarded = across and (a.memory.origin in run.kernel.guarded or a.memory.key in own_boxes)
            if is_guarded or compare.overlap(a, a_runs, b, b_runs, across) is None:
                continue
            for x, y in combinations_with_replacement(firsts, 2) if a is b else product(firsts, seconds):
                if conditions := compare.overlap(x, merged_runs(list(log[x])), y, merged_runs(list(log[y])), across):
                    clusters = (compare.cluster, compare.other) if across else (compare.cluster,)
                    yield Collision(x, y, next(iter(log[y].values())), conditions, clusters)


def _other_execution(a: Logged, b: Logged, first: _Instance, second: _Instance) -> Value:
    """Whether two accesses of one thread can be ones that program order does not order."""
    if first.number is None and second.number is None:
        return 0
    if first.number is None or second.number is None or a.writes != b.writes:
        return 1
    return t.negate(t.equal(first.number, second.number))
