"""Disjunctions as sets, so that one which a loop adds to again and again comes to rest."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import cast

from fenceproof.terms import algebra as t
from fenceproof.terms.term import Term, Value, is_concrete, memo


@memo
def _cases(p: Value) -> frozenset[Value]:
    if (found := t.sole_atom(p)) and found[0].op == "and" and not found[1]:
        return frozenset[Value]().union(*(_cases(t.negate(side)) for side in found[0].args))
    return frozenset([p]) - {0}


def _joined(cases: Iterable[Value]) -> Value:
    def age(case: Value) -> list[tuple[int, int]]:
        return [(part.index, factor) for part, factor in case.parts] if isinstance(case, Term) else []

    return reduce(t.either, sorted(cases, key=lambda case: (not is_concrete(case), age(case))), cast(Value, 0))


def any_of(conditions: Iterable[Value]) -> Value:
    return _joined(frozenset[Value]().union(*map(_cases, conditions)))


def chosen(p: Value, first: Value, second: Value) -> Value:
    """`select` for conditions."""
    if isinstance(p, int):
        return first if p else second
    a, b = _cases(first), _cases(second)
    return any_of([*a & b, t.both(p, _joined(a - b)), t.both(t.negate(p), _joined(b - a))])
