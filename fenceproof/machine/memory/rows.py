"""Counts the rows of an array that a loop has written, one in each iteration.

The count is a number of the state. So it is widened with the loop's counter, which a set of bytes could not be.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import reduce
from typing import NamedTuple, cast

from fenceproof.machine.state.footprints import Token, own_bytes, thread_shape
from fenceproof.machine.state.guarded_writes import Rows
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.counts import gathered, has_counts
from fenceproof.terms.rankings import rankings
from fenceproof.terms.rewrite import at_thread, members, partition, restrict
from fenceproof.terms.term import Value, concrete_part, is_concrete, span, symbolic_part

_FEW_RUNS = 4


class _Axis(NamedTuple):
    period: int
    times: Value


class _Area(NamedTuple):
    """Runs of bytes, repeated along some axes."""

    start: Value
    length: Value
    axes: tuple[_Axis, ...]  # the longer period first

    def holds(self, address: Value, size: int) -> Value:
        """Division names a run, which is then checked. So it errs only by saying no."""
        offset, found = t.sub(address, self.start), list[Value]()
        for period, times in self.axes:
            found += [t.at_least(offset), t.less(t.div(offset, period), times)]
            offset = t.mod(offset, period)
        return reduce(t.both, [*found, t.at_least(offset), t.at_least(self.length, t.add(offset, size))])


class _Comb(NamedTuple):
    """The runs of a first row that are alike and evenly spaced."""

    start: int
    length: int
    across: tuple[_Axis, ...]
    rows: Value


def note_rows(turn: Turn, token: Token) -> None:
    """Of a write to shared memory."""
    state, is_own = turn.state, token.region.owner == token.cta
    earlier = state.listed.pop(token.bit, None)
    if turn.node not in turn.run.program.array_accesses or not is_own or turn.stands_for_many:
        return
    if turn.vague_address and has_counts(turn.vague_address[0]):
        rows, is_extended = _append(turn, token, *turn.vague_address)
        if rows and ((is_extended and rows == earlier) or len(state.recent[token.bit]) == 1):
            state.listed[token.bit] = rows
    elif turn.guard == 1 and (found := turn.vague_address or own_bytes(token.shape, token.base, turn.run.threads)):
        _add_row(turn, token, *found)


def _append(turn: Turn, token: Token, address: Value, size: int) -> tuple[Rows | None, bool]:
    """The list to whose end the threads add their items in the order of their ranks, and whether it had begun."""
    state, threads, order = turn.state, turn.run.threads, members(lanes := token.shape.lanes)
    for ranking, distance in rankings(address, lanes, threads).items():
        start, end = ranking.moved(distance)
        is_tight = t.select(
            turn.guard, t.both(t.equal(address, start), t.equal(end, t.add(start, size))), t.equal(start, end)
        )
        first, last = (gathered(at_thread(*at), threads) for at in ((start, order[0]), (end, order[-1])))
        added = t.div(t.sub(last, first), size)
        if turn.path_for("the ranks leave no place out").possible(t.negate(is_tight), lanes):
            continue
        for rows, count in state.rows.items():
            if (rows.cta, rows.size, rows.stride, rows.lanes) == (token.cta, size, size, 1) and _next_row(
                rows, count
            ) == first:
                state.rows[rows] = t.add(count, added)
                return rows, True
        if isinstance(first, int):
            state.rows[rows := Rows(turn.node, token.cta, 1, first, size, size)] = added
            state.listed = {bit: other for bit, other in state.listed.items() if other != rows}
            return rows, False
    return None, False


def _next_row(rows: Rows, count: Value) -> Value:
    return t.add(rows.first, t.scale(count, rows.stride))


def _add_row(turn: Turn, token: Token, address: Value, size: int) -> None:
    counts, lanes = turn.state.rows, token.shape.lanes
    running = [r for r in counts if (r.cta, r.size) == (token.cta, size) and not (r.is_over or r.lanes & ~lanes)]
    for rows in running:
        if rows.stride and _is_next(turn, rows, restrict(address, rows.lanes)):
            counts[rows] = t.add(counts[rows], 1)
            return
    if not is_concrete(address):
        return
    for rows in (rows for rows in running if rows.node is turn.node):
        turn.state.listed.clear()
        count, steps = counts.pop(rows), partition(t.sub(address, rows.first), rows.lanes)
        if not rows.stride and (moving := [step for step in steps if isinstance(step, int) and step]):
            stride = max(moving, key=lambda step: steps[step].bit_count())
            counts[rows._replace(lanes=steps[stride], first=restrict(rows.first, steps[stride]), stride=stride)] = 2
            return
        if not isinstance(count, int):  # else `State.written` has them all
            counts[rows._replace(is_over=True)] = count
    counts[Rows(turn.node, token.cta, lanes, restrict(address, lanes), size)] = 1


def _is_next(turn: Turn, rows: Rows, address: Value) -> bool:
    is_next = t.equal(address, _next_row(rows, turn.state.rows[rows]))
    if isinstance(is_next, int) or rows.node is not turn.node:
        return is_next == 1
    return not turn.path_for("this store writes the next row").possible(t.negate(is_next), rows.lanes, quick=True)


def is_in_rows(turn: Turn, read: Token, address: Value, size: int) -> Value:
    """A condition under which those bytes have been written."""
    alike: dict[Hashable, tuple[int, list[_Comb]]] = {}
    areas = []
    for rows, count in turn.state.rows.items():
        if rows.cta == read.region.owner and rows.is_copied:
            areas.append(_Area(rows.first, t.scale(count, rows.stride), ()))
        elif rows.cta == read.region.owner and rows.stride and not isinstance(count, int):
            for comb in _combs(rows, count):
                alike.setdefault((rows.stride, comb.across, symbolic_part(count)), (rows.stride, []))[1].append(comb)
    areas += (area for stride, combs in alike.values() for area in _areas(combs, stride))
    return reduce(t.either, (area.holds(address, size) for area in areas), cast(Value, 0))


def _combs(rows: Rows, count: Value) -> list[_Comb]:
    runs = thread_shape(rows.first, rows.lanes, ((0, rows.size),)).runs
    (start, end), gap = runs[0], runs[len(runs) > 1][0] - runs[0][0]
    if gap and all(run == (start + k * gap, end + k * gap) for k, run in enumerate(runs)):
        return [_Comb(start, end - start, (_Axis(gap, len(runs)),), count)]
    return [_Comb(start, end - start, (), count) for start, end in runs[:_FEW_RUNS]]


def _areas(combs: list[_Comb], stride: int) -> Iterator[_Area]:
    teams: list[list[_Comb]] = []  # the stores of an unrolled loop lie side by side
    for comb in sorted(combs, key=lambda comb: comb.start):
        if teams and comb.start == teams[-1][-1].start + teams[-1][-1].length < teams[-1][0].start + abs(stride):
            teams[-1].append(comb)
        else:
            teams.append([comb])
    for team in teams:
        if sum(comb.length for comb in team) == abs(stride):
            yield _block(team, stride)
            continue
        for start, length, across, count in team:
            lowest = t.add(start, t.scale(t.sub(count, 1), min(stride, 0)))
            axes = sorted((*across, _Axis(abs(stride), count)), key=lambda axis: -axis.period)
            yield _Area(lowest, length, tuple(axes))


def _block(team: list[_Comb], stride: int) -> _Area:
    """Of stores that leave no gap between them. It ends where the first of them would write next."""
    nexts = [t.add(t.scale(comb.rows, stride), comb.start + comb.length * (stride < 0)) for comb in team]
    ends = sorted(nexts, key=lambda at: span(concrete_part(at)))
    low, high = (team[0].start, ends[0]) if stride > 0 else (ends[-1], team[0].start - stride)
    return _Area(low, t.sub(high, low), team[0].across)
