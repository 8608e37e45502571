"""Undoes the chain of choices that a peeled loop leaves: `r == 0 ? a : r == 1 ? a + 8 : a + 16` is `a + 8 * r`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import transform
from fenceproof.terms.term import Atom, Term, Value, memo, span

_LONGEST = 8


def _tests(value: Value) -> Iterator[Term]:
    """The terms that its choices compare with 0."""
    for part, _ in value.parts if isinstance(value, Term) else ():
        if part.op == "eq" and isinstance(compared := part.args[0], Term):
            yield compared
        elif part.op in ("and", "when"):
            for side in part.args:
                yield from _tests(side)


def _given(value: Term, selector: Term, number: int) -> Value:
    def leaf(part: Atom) -> Value | None:
        if part.op == "eq" and isinstance(gap := t.sub(part.args[0], selector), int):
            return int(number + gap == 0)
        return None if part.op in ("and", "when") else part.term

    return transform(value, lambda term: not term.parts, leaf)


@memo
def as_line(value: Value) -> Value:
    """An equal term."""
    if not isinstance(value, Term) or value.size > _LONGEST**4:
        return value
    for selector in dict.fromkeys(_tests(value)):
        low, high = span(selector)
        if 1 < high - low < _LONGEST:
            cases = [_given(value, selector, number) for number in range(low, high + 1)]
            step, *others = {t.sub(after, before) for before, after in pairwise(cases)}
            return value if others else t.add(cases[0], t.mul(step, t.sub(selector, low)))
    return value
