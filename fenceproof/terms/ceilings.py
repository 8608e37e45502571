"""Recognizes a division that rounds up by adding whether there is a remainder. As one quotient, it has residues."""

from __future__ import annotations

from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import transform
from fenceproof.terms.term import Atom, Term, Value, memo


def as_ceiling(value: Value) -> Value:
    """An equal value."""
    if isinstance(value, Term) and len(value.parts) > 1 and any(part.op in ("eq", "and") for part, _ in value.parts):
        return _of_any_sign(value)
    return value


@memo
def _of_any_sign(value: Term) -> Value:
    """A signed division rounds a negative number up by itself."""
    tests = (t.sole_atom(side) for part, _ in value.parts if part.op == "and" for side in part.args)
    for sign in (found[0] for found in tests if found and found[0].op == "ge"):
        if (rounded := _rounded_up(_given(value, sign, 1))) == _rounded_up(_given(value, sign, 0)):
            return rounded
    return _rounded_up(value)


def _given(value: Term, test: Atom, holds: int) -> Value:
    return transform(value, lambda term: not test.symbols <= term.symbols, {test: holds}.get)


def _rounded_up(value: Value) -> Value:
    parts = value.parts if isinstance(value, Term) else ()
    for part, factor in parts:
        if part.op == "div" and isinstance(divisor := part.args[1], int):
            is_exact = t.sole_atom(t.equal(t.mod(part.args[0], divisor)))
            if is_exact and is_exact[1] and (is_exact[0], -factor) in parts:
                lower = t.div(t.add(part.args[0], -1), divisor)
                return t.add(value, t.scale(t.sub(lower, t.sub(part.term, is_exact[0].term)), factor))
    return value
