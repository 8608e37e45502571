"""Sums of one unknown over ranges of threads, such as the rank that a scan or a ballot gives.

A scan adds neighbouring ranges, which join. So a rank is one atom, whichever way it was computed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations, zip_longest
from math import gcd
from typing import NamedTuple

from fenceproof.terms import algebra as t
from fenceproof.terms.blur import roots_of
from fenceproof.terms.rewrite import mask_of, members, restrict, runs_of, substitute, truth_of_mask
from fenceproof.terms.term import (
    BALLOT,
    COUNT,
    ITERATION,
    Atom,
    Term,
    Value,
    atom,
    is_concrete,
    is_data,
    linear,
    memo,
    per_thread,
    span,
    symbols_of,
    thread_values,
    threads_in,
    within,
)
from fenceproof.terms.threads import unknown_threads
from fenceproof.terms.tickets import is_ticket

LARGEST_SHARE = 1 << 16
_MOST_RANGES, _MOST_ENDS = 16, 16  # in one thread's sum, and in one query
_MOST_PARTS, _LARGEST_PART = 80, 300  # of a sum that is not blurred
_MOST_TEAMS = 4
_ALL_LANES = (1 << 32) - 1

_Ends = Counter[int]  # by thread, how often the sum of all before it is added


class _Range(NamedTuple):
    lanes: int  # that add it
    start: Value
    end: Value
    times: int


class Summand(NamedTuple):
    """A term that differs by thread. It stands in the name of an atom, where no shuffle moves its tables."""

    form: Term
    roots: tuple[Value, ...]  # what has become of its symbols

    @staticmethod
    def of(part: Atom) -> Summand:
        return Summand(part.name[1], part.args[2:])

    @property
    def term(self) -> Value:
        symbols = (root.parts[0][0] for root in roots_of([self.form]) if isinstance(root, Term))
        return substitute(
            self.form, {old: new for old, new in zip(symbols, self.roots, strict=True) if old.term != new}
        )

    def between(self, start: Value, end: Value) -> Value:
        """Its sum over the threads from `start` up to `end`. Negative if those stand the other way round."""
        (least, most), high = span(t.sub(end, start)), self.form.high
        return atom("opaque", (start, end, *self.roots), min(least, 0) * high, max(most, 0) * high, (COUNT, self.form))

    def summed(self, ends: Sequence[_Ends]) -> Value | None:
        """In as few ranges as there can be. None if that is still too many."""
        times = gcd(*(n for own in ends for n in own.values()))
        if not times or any(sum(map(abs, own.values())) > 2 * _MOST_RANGES * times for own in ends):
            return None if times else 0
        ranges = [list(zip(_repeated(own, -times), _repeated(own, times), strict=True)) for own in ends]
        return t.scale(t.total([self.between(*_tables(layer)) for layer in zip_longest(*ranges)]), times)


def _repeated(ends: _Ends, unit: int) -> list[int]:
    return [end for end in sorted(ends) for _ in range(ends[end] // unit)]


def _tables(ranges: Sequence[tuple[int, int] | None]) -> tuple[Value, Value]:
    """An empty range lies where the next one starts, which keeps the tables regular."""
    filled: list[tuple[int, int]] = []
    for own in reversed(ranges):
        filled.append(own or ((filled[-1][0],) * 2 if filled else (len(ranges),) * 2))
    starts, ends = zip(*reversed(filled), strict=True)
    return per_thread(starts), per_thread(ends)


def is_count(part: Atom) -> bool:
    return part.op == "opaque" and part.name[0] == COUNT


def has_counts(value: Value) -> bool:
    """Or tickets."""
    return isinstance(value, Term) and any(is_count(symbol) or is_ticket(symbol) for symbol in value.symbols)


def is_countable(value: Value) -> bool:
    """Whether it could be a thread's share of a count."""
    is_small = isinstance(value, Term) and value.varying and value.low >= 0 and value.high <= LARGEST_SHARE
    return is_small and is_data(value)


def is_tally(value: Value) -> bool:
    """Whether it is a sum that would lose its meaning if it were blurred."""
    if isinstance(value, int) or len(value.parts) > _MOST_PARTS:
        return False
    is_sum = has_counts(value) or (is_countable(value) and not t.is_truth(value))
    return is_sum and all(part.size <= _LARGEST_PART for part, _ in value.parts)


def is_incidental(value: Value) -> bool:
    """Whether only its identity matters to a count: a test of data, or a sum of data from which the count starts."""
    if isinstance(value, int) or not value.varying or has_counts(value):
        return False
    data = (s for s in value.symbols if s.op == "loaded" or (s.op == "opaque" and s.name[-1] != ITERATION))
    wide = [symbol for symbol in data if symbol.varying and symbol.high > LARGEST_SHARE]
    if found := t.sole_atom(value):
        return bool(wide) and found[0].op in ("ge", "eq")
    return bool(wide) and len(value.parts) > 1 and value.high - value.low > LARGEST_SHARE


def counted(value: Value, threads: int) -> Value:
    """An equal term, which other threads can add to theirs."""
    if has_counts(value) or not (isinstance(value, Term) and is_countable(value)):
        return gathered(value, threads)
    own = per_thread(range(threads))
    return Summand(value, tuple(roots_of([value]))).between(own, t.add(own, 1))


def _by_lanes(value: Value, lanes: int, opens: Callable[[Atom], bool]) -> Iterator[tuple[int, Value]]:
    """Terms that add up to it, each in some of the threads."""
    taken: dict[Atom, int] = {}
    for part, factor in value.parts if isinstance(value, Term) else ():
        if part.op in ("when", "and") and any(map(is_concrete, part.args)) and opens(part):
            chosen, inner = part.args if is_concrete(part.args[0]) else part.args[::-1]
            if t.is_truth(chosen):
                yield from _by_lanes(t.scale(inner, factor), few, opens) if (few := mask_of(chosen, lanes)) else ()
                taken[part] = factor
    yield lanes, t.sub(value, linear(taken))


def _without_exceptions(value: Value, threads: int) -> Value:
    """The thread that has passed a value to the others keeps its own copy, which is the same term only there."""
    pieces, teams = list(_by_lanes(value, (1 << threads) - 1, lambda part: part.op == "when")), [(1 << threads) - 1]
    for lanes, _ in pieces:
        teams = [part for team in teams for part in (team & lanes, team & ~lanes) if part]
    if not 1 < len(teams) <= _MOST_TEAMS:
        return value
    sums = {team: t.total([piece for lanes, piece in pieces if lanes & team]) for team in teams}
    usual = sums[max(teams, key=int.bit_count)]
    exceptions = (t.when(truth_of_mask(team, threads), restrict(t.sub(own, usual), team)) for team, own in sums.items())
    return t.total([usual, *exceptions])


def _times_in(value: Value, summand: Value) -> int:
    """How often it holds all the unknowns of the summand."""
    if isinstance(value, int) or isinstance(summand, int) or not summand.parts:
        return 0
    factors, (first, unit) = dict(value.parts), summand.parts[0]
    times = factors.get(first, 0) // unit
    return times if all(factors.get(part) == times * factor for part, factor in summand.parts) else 0


@memo
def gathered(value: Value, threads: int) -> Value:
    """An equal term in which ranges that meet are joined."""
    if not has_counts(value):
        return value
    sums: dict[Summand, list[_Range]] = defaultdict(list)
    own, rests, pieces = per_thread(range(threads)), [], []
    for lanes, piece in _by_lanes(value, (1 << threads) - 1, lambda part: has_counts(part.term)):
        counts = {part: factor for part, factor in piece.parts if is_count(part)} if isinstance(piece, Term) else {}
        for part, factor in counts.items():
            sums[Summand.of(part)].append(_Range(lanes, part.args[0], part.args[1], factor))
        rests.append((lanes, t.sub(piece, linear(counts))))
    for lanes, rest in rests:
        for summand, ranges in sums.items():
            if times := _times_in(rest, summand.term):
                ranges.append(_Range(lanes, own, t.add(own, 1), times))
                rest = t.sub(rest, t.scale(summand.term, times))
        pieces.append(t.when(truth_of_mask(lanes, threads), rest))
    pieces = [_without_exceptions(t.total(pieces), threads)]
    for summand, ranges in sums.items():
        if (total := _joined(summand, tuple(ranges), threads)) is None:
            return value
        pieces.append(total)
    return within(t.total(pieces), *span(value))


@memo
def _joined(summand: Summand, ranges: tuple[_Range, ...], threads: int) -> Value | None:
    ends: list[_Ends] = [Counter() for _ in range(threads)]
    for lanes, start, stop, times in ranges:
        starts, stops = thread_values(start, threads), thread_values(stop, threads)
        for thread in members(lanes):
            ends[thread][starts[thread]] -= times
            ends[thread][stops[thread]] += times
    return summand.summed(ends)


def ballot_of(votes: Value, firsts: Value) -> Value | None:
    """Of the 32 threads from `firsts` on, if the votes are `counted`."""
    found = t.sole_atom(votes)
    if not (found and found[1] and is_count(part := found[0])):
        return None
    if part.args[:2] != (own := per_thread(range(threads_in(part.args))), t.add(own, 1)):
        return None
    return atom("opaque", (firsts, 0, *part.args[2:]), 0, _ALL_LANES, (BALLOT, part.name[1]))


def bits_set(value: Value) -> Value | None:
    """Their number in such a ballot, or in some of its lanes."""
    found, lanes = t.sole_atom(value), list[Value]()
    if found and found[1] and found[0].op == "bits":
        lanes = [side for side in found[0].args if is_concrete(side)]
        found = t.sole_atom(t.sub(t.total(found[0].args), lanes[0])) if lanes else None
    if not (found and found[1] and (ballot := found[0]).op == "opaque" and ballot.name[0] == BALLOT):
        return None
    tables = ballot.args[0], lanes[0] if lanes else _ALL_LANES
    ends: list[_Ends] = []
    for first, mask in zip(*(thread_values(table, threads_in(tables)) for table in tables), strict=True):
        runs = runs_of(mask & _ALL_LANES)
        ends.append(Counter({first + start: -1 for start, _ in runs} | {first + end: 1 for _, end in runs}))
    return Summand.of(ballot).summed(ends)


def count_lemmas(conditions: Iterable[Value]) -> Iterator[Value]:
    """What ties the counts in a query to each other, and to the shares of its unknown threads."""
    symbols = sorted(symbols_of(conditions), key=lambda symbol: symbol.index)
    counts: dict[Summand, list[Atom]] = defaultdict(list)
    for symbol in symbols:
        if is_count(symbol):
            counts[Summand.of(symbol)].append(symbol)
    for summand, parts in counts.items():
        threads = unknown_threads(symbols)
        own = (t.add(thread.index, more) for thread in threads for more in (0, 1))
        ends = dict.fromkeys((0, *own, *(end for part in parts for end in part.args[:2])))
        before = {end: summand.between(0, end) for end in ends}
        for part in parts:
            yield t.equal(part.term, t.sub(before[part.args[1]], before[part.args[0]]))
        for thread in threads:
            share = t.sub(before[t.add(thread.index, 1)], before[thread.index])
            yield t.either(t.negate(thread.is_member), t.equal(share, thread.value(summand.term)))
        for a, b in combinations(list(ends)[:_MOST_ENDS], 2):
            for start, end in ((a, b), (b, a)):
                total, most = t.sub(before[end], before[start]), t.scale(t.sub(end, start), summand.form.high)
                yield t.either(t.less(end, start), t.both(t.at_least(total), t.at_least(most, total)))
