"""Guesses, from an address with a count in it, the stretch of memory that each thread's ranks lie in.

Each stretch ends where the next begins. All else that a proof needs of them, it asks the solver.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from fenceproof.terms import algebra as t
from fenceproof.terms.counts import Summand, has_counts, is_count
from fenceproof.terms.rewrite import members, restrict
from fenceproof.terms.term import Term, Value, concrete_part, is_concrete, memo, per_thread, thread_values


class Ranking(NamedTuple):
    start: Value
    end: Value  # in each thread but the last, the start of the next

    def moved(self, distance: int) -> Ranking:
        return Ranking(t.add(self.start, distance), t.add(self.end, distance))


def _alternatives(address: Value) -> Iterator[Value]:
    """A partition ranks the threads once for each of its sides."""
    for part, factor in address.parts if isinstance(address, Term) else ():
        if part.op == "when" and has_counts(part.args[1]) and not is_concrete(part.args[0]):
            otherwise = t.sub(address, t.scale(part.term, factor))
            yield from _alternatives(otherwise)
            yield from _alternatives(t.add(otherwise, t.scale(part.args[1], factor)))
            return
    yield address


def _of_next(table: Value, lanes: int, threads: int) -> Value:
    """The last thread goes on as the one before it does."""
    values, order = list(thread_values(table, threads)), members(lanes)
    beyond = 2 * values[order[-1]] - values[order[-2:][0]]
    for thread, following in pairwise(order):
        values[thread] = values[following]
    values[order[-1]] = beyond
    return restrict(per_thread(values), lanes)


@memo
def rankings(address: Value, lanes: int, threads: int) -> dict[Ranking, int]:
    """Each with a distance by which it is to be moved. The items of a thread may differ in that alone."""
    own, found = restrict(per_thread(range(threads)), lanes), {}
    for place in _alternatives(address):
        starts, ends = [concrete_part(place)], [_of_next(concrete_part(place), lanes, threads)]
        for part, factor in place.parts if isinstance(place, Term) else ():
            if is_count(part):
                first, last = part.args[:2]
                is_inclusive = t.sub(last, own) == 1  # it then counts the item that it places
                limits = first, own if is_inclusive else last
                for sums, between in ((starts, limits), (ends, [_of_next(at, lanes, threads) for at in limits])):
                    sums.append(t.scale(t.add(Summand.of(part).between(*between), is_inclusive), factor))
            elif not part.varying:
                starts.append(t.scale(part.term, factor))
                ends.append(starts[-1])
        if has_counts(start := t.total(starts)):
            distance = thread_values(start, threads)[0]
            found[Ranking(start, t.total(ends)).moved(-distance)] = distance
    return found
