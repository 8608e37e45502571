"""Whether two threads, or two CTAs, can ever touch the same bytes of a global buffer.

Such addresses grow with every iteration, so no finite state can hold them. Each access is logged as a term
instead, and Z3 compares two independent instances of the terms.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

from fenceproof.execute.run import Logged, Run
from fenceproof.isa.effects import Scope
from fenceproof.prove.queries import AnyThread
from fenceproof.prove.snapshots import locals_of
from fenceproof.skeleton.flow import Node
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import substitute
from fenceproof.terms.term import Atom, Value, atom, span, symbolic_part, symbols_of

Runs = list[tuple[int, int]]  # start and end


@dataclass(frozen=True, slots=True)
class Collision:
    first: Logged
    second: Logged
    node: Node
    conditions: list[Value]
    clusters: tuple[tuple[Value, ...], ...]  # one, if both lie in the same cluster


@dataclass(frozen=True, slots=True)
class _Instance:
    byte: Value
    thread: Value
    number: Value | None
    conditions: list[Value]


def _runs(pieces: Sequence[tuple[int, int]]) -> Runs:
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
                return t.add(inner, t.scale(atom("local", (), 0, len(starts) // period - 1, (name, "row")), step)), condition
    value, condition = atom("local", (), starts[0], starts[-1], (name, "start")), 0
    for start in starts:
        condition = t.either(condition, t.equal(value, start))
    return value, condition


def _byte_in(runs: Runs, name: str) -> tuple[Value, Value]:
    if len({end - start for start, end in runs}) == 1:
        start, condition = _any_of([start for start, _ in runs], name)
        return t.add(start, atom("local", (), 0, runs[0][1] - runs[0][0] - 1, (name, "byte"))), condition
    byte, inside = atom("local", (), runs[0][0], runs[-1][1] - 1, (name, "byte")), 0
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
    return _Instance(t.add(offset, byte), thread.index, None if entry.instance is None else number, [thread.is_member, guard, inside, *conditions])


def _are_strong(a: Logged, b: Logged, distance: Scope) -> bool:
    return min(a.strength[0], b.strength[0]) >= distance and a.strength[1:] == b.strength[1:]


def collisions(run: Run) -> Iterator[Collision]:
    """May raise `NoAnswer`."""
    log = run.log
    runs = {entry: _runs(list(pieces)) for entry, pieces in log.items()}
    (cluster,) = run.inputs.clusters
    moved = {symbol: _twin(symbol, "other") for symbol in symbols_of(cluster)}
    other = tuple(substitute(index, moved) for index in cluster)
    launch = run.inputs.launch_facts().conditions()
    launch += [substitute(condition, moved) for condition in launch]
    elsewhere: Value = 0
    for mine, theirs in zip(cluster, other, strict=True):
        elsewhere = t.either(elsewhere, t.negate(t.equal(mine, theirs)))

    for a, b in combinations_with_replacement(log, 2):
        if a.memory is not b.memory or not (a.writes or b.writes):
            continue
        (a_low, a_high), (b_low, b_high) = span(a.offset), span(b.offset)
        if a_high + runs[a][-1][1] <= b_low + runs[b][0][0] or b_high + runs[b][-1][1] <= a_low + runs[a][0][0]:
            continue
        node, first = next(iter(log[b].values())), _instance(a, runs[a], "first", {})
        shift = symbolic_part(a.offset)
        followed = a.shadowed and b.shadowed and (
            (a.memory.key, "concrete") in run.detail.shadowed or (shift == symbolic_part(b.offset) and not locals_of([shift]))
        )  # fmt: skip
        if not followed and not _are_strong(a, b, Scope.CTA if a.rank == b.rank else Scope.CLUSTER):
            second = _instance(b, runs[b], "second", {})
            apart = 1 if a.rank != b.rank else t.either(t.negate(t.equal(first.thread, second.thread)), _other_execution(a, b, first, second))
            conditions = [apart, t.equal(first.byte, second.byte), *first.conditions, *second.conditions, *launch]
            if run.solver.example(conditions, precise=True):
                yield Collision(a, b, node, conditions, (cluster,))
        if not _are_strong(a, b, Scope.GPU):
            second = _instance(b, runs[b], "second", moved)
            conditions = [elsewhere, t.equal(first.byte, second.byte), *first.conditions, *second.conditions, *launch]
            if run.solver.example(conditions, precise=True):
                yield Collision(a, b, node, conditions, (cluster, other))


def _other_execution(a: Logged, b: Logged, first: _Instance, second: _Instance) -> Value:
    """Whether two accesses of one thread can be ones that program order does not order."""
    if first.number is None and second.number is None:
        return 0
    if first.number is None or second.number is None or a.writes != b.writes:
        return 1
    return t.negate(t.equal(first.number, second.number))
