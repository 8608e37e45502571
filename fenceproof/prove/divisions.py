"""Settles questions about `x - x / d * d` in linear arithmetic, where `d` is no constant.

Z3 stalls on such a product. So products stay unknowns, and the query says what a division implies for them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache

from fenceproof.prove.nudging import Point, Points
from fenceproof.prove.queries import TermSolver
from fenceproof.prove.smtlib import IntegerScript
from fenceproof.smt import Z3Session
from fenceproof.terms import algebra as t
from fenceproof.terms.blur import is_linear
from fenceproof.terms.term import Atom, Term, Value, atoms_in

_EFFORT = 200_000  # Z3's steps
_MULTIPLES = (-1, 0, 1, 2)  # of the quotient's magnitude, that a signed quotient is put together from


def _signed(magnitude: Value) -> Value:
    """The term of which it is the absolute value, or else itself."""
    for part, _ in magnitude.parts if isinstance(magnitude, Term) else ():
        if part.op == "when" and part.args[1] == t.scale(rest := t.sub(magnitude, part.term), -2):
            return rest
    return magnitude


def _between(low: Value, value: Value, high: Value) -> Value:
    return t.both(t.at_least(value, low), t.at_least(high, value))


def _implies(p: Value, q: Value) -> Value:
    return t.either(t.negate(p), q)


def _products(ratio: Atom, factors: Iterable[Value]) -> Iterator[Value]:
    """What holds of its divisor, times each of some factors that are computed from it."""
    (dividend, size), divisor = ratio.args, _signed(ratio.args[1])
    whole = t.mul(ratio.term, divisor)
    for sign in (1, -1):
        rest = t.sub(dividend, t.scale(whole, sign))
        applies = t.both(t.equal(size, t.scale(divisor, sign)), t.both(t.less(0, size), t.at_least(dividend)))
        yield _implies(applies, t.both(_between(0, rest, dividend), t.less(rest, size)))
    for factor in factors:
        multiple = t.mul(factor, divisor)
        yield _implies(t.equal(divisor), t.equal(multiple))
        for times in _MULTIPLES:
            yield _implies(t.equal(factor, t.scale(ratio.term, times)), t.equal(multiple, t.scale(whole, times)))


class _LinearScript(IntegerScript):
    """It looks into some named terms, and into no product."""

    def __init__(self, opens: Callable[[Value], bool]) -> None:
        super().__init__(precise=False)
        self._opens = opens

    def _definition(self, part: Atom) -> tuple[str, bool]:
        if part.op == "named" and self._opens(part.args[0]):
            return self.number(part.args[0]), False
        return super()._definition(part)


class DividingSolver(TermSolver):
    def __init__(self, session: Z3Session) -> None:
        super().__init__(session)
        self._lemmas, self.has_lemmas = cache(self._find_lemmas), False
        self._linear_points = Points(is_linear)

    def _lemmas_in(self, values: list[Value]) -> list[Value]:
        return [lemma for part in atoms_in(values) if part.op == "named" for lemma in self._lemmas(part)]

    def _point_for(self, conditions: list[Value]) -> Point | None:
        lemmas = self._lemmas_in(conditions)
        self.has_lemmas |= bool(lemmas)
        return self._linear_points.meeting(conditions + lemmas) if lemmas else super()._point_for(conditions)

    def _ask(
        self, script: IntegerScript, conditions: list[Value], asked: list[Term], effort: int, fresh: bool
    ) -> tuple[str, dict[Value, int] | None]:
        lemmas = [] if fresh else self._lemmas_in([*conditions, *asked])
        script.abstracted |= bool(lemmas)
        self.has_lemmas |= bool(lemmas)
        return super()._ask(_LinearScript(is_linear) if lemmas else script, conditions + lemmas, asked, effort, fresh)

    def _find_lemmas(self, named: Atom) -> list[Value]:
        """Whether it lies where the multiple of a divisor does, or the remainder."""
        (definition,), value = named.args, named.term
        parts = definition.parts if isinstance(definition, Term) and not named.varying else ()
        factors = dict.fromkeys(factor for part, _ in parts if part.op == "mul" for factor in part.args)
        ratios = (part for part in atoms_in(list(factors)) if part.op == "ratio")
        if (ratio := max(ratios, key=lambda part: part.index, default=None)) is None:
            return []
        size, signed = ratio.args[1], _signed(ratio.args[0])
        known = list(_products(ratio, (factor for factor in factors if ratio in atoms_in([factor]))))
        divides = t.both(t.at_least(signed), t.less(0, size))
        guesses = (
            _implies(t.at_least(signed), _between(0, value, signed)),
            _implies(divides, t.less(t.sub(signed, value), size)),
            _implies(divides, t.less(value, size)),
        )
        return [guess for guess in guesses if isinstance(guess, Term) and self._follows(guess, known, ratio)]

    def _follows(self, claim: Value, known: list[Value], ratio: Atom) -> bool:
        script = _LinearScript(lambda value: ratio in atoms_in([value]))
        claims = " ".join(map(script.truth, (t.negate(claim), *known)))
        return (
            self.session.check("\n".join([*script.lines, f"(assert (and {claims}))"]), effort=_EFFORT).status == "unsat"
        )
