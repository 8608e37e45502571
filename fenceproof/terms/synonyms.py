"""Finds terms that are always equal, so that roles whose code a compiler has arranged differently still share one.

Each term is evaluated at a few random points. Where two agree at all of them, the solver is asked.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import product
from random import Random

from fenceproof.terms import algebra as t
from fenceproof.terms.blur import opened
from fenceproof.terms.path import NoAnswer, Solver
from fenceproof.terms.rewrite import OPERATIONS, transform
from fenceproof.terms.term import Atom, Term, Value, atoms_in, memo
from fenceproof.terms.turns import turns_in

_SCALES = (4, 8, 30, 30, 300, 300, 5000, 1 << 20)  # of the unknowns, at each point
_FEW_VALUES = 3  # so few at all points tell nothing of a term
_MOST_CANDIDATES = _MOST_CHOICES = 2

Numbers = tuple[int, ...]


@memo
def _functions() -> dict[Hashable, int]:
    """A number for each unknown function. Its name may hold a term that is too long to print."""
    return {}


@memo
def _of_atom(part: Atom) -> Numbers:
    operands = [_of_value(arg) for arg in part.args]
    if part.op in OPERATIONS:
        return tuple(map(OPERATIONS[part.op], *operands))
    low = max(part.low, min(0, part.high))
    function = (numbers := _functions()).setdefault((part.op, part.name), len(numbers))
    dice = (Random(f"{function} {point}") for point in zip(range(len(_SCALES)), *operands, strict=True))
    return tuple(die.randint(low, min(part.high, low + scale)) for die, scale in zip(dice, _SCALES, strict=True))


@memo
def _of_value(value: Value) -> Numbers:
    total = [value if isinstance(value, int) else value.const] * len(_SCALES)
    for part, factor in value.parts if isinstance(value, Term) else ():
        total = [before + factor * own for before, own in zip(total, _of_atom(part), strict=True)]
    return tuple(total)


@memo
def _is_long(value: Term) -> bool:
    """The solver can compare shorter ones whenever it matters."""
    return any(leaf.op == "named" for leaf in value.leaves) and not turns_in(value)


def _cases(value: Value, kept: set[Atom]) -> Iterator[Value]:
    """For each outcome of its first choices. One role may choose the operands, and another among the results."""
    choices = (t.sole_atom(part.args[0]) for part in atoms_in([value]) if part.op == "when" and part not in kept)
    tests = list(dict.fromkeys(choice[0] for choice in choices if choice and choice[0] in kept))[:_MOST_CHOICES]
    for outcomes in product((0, 1), repeat=len(tests)):
        yield transform(value, lambda term: not term.parts, dict(zip(tests, outcomes, strict=True)).get)


@memo
def synonyms_for(solver: Solver) -> Synonyms:
    return Synonyms(solver)


class Synonyms:
    def __init__(self, solver: Solver) -> None:
        self._solver = solver
        self._first: dict[tuple[Term, int], Term] = {}
        self._alike: dict[Hashable, list[Term]] = {}

    def first(self, value: Value, bits: int) -> Value:
        """The earliest term that a register of so many bits cannot tell from this one."""
        if isinstance(value, int) or bits == 1 or value.varying or not _is_long(value):
            return value
        if (found := self._first.get((value, bits))) is None:
            numbers = tuple([number % (1 << bits) for number in _of_value(value)])
            alike = self._alike.setdefault((numbers, bits), []) if len(set(numbers)) > _FEW_VALUES else []
            equal = (other for other in alike if self._are_equal(value, other, bits))
            found = self._first[value, bits] = next(equal, value)
            alike += [value] if found is value and len(alike) < _MOST_CANDIDATES else []
        return found

    def _are_equal(self, a: Term, b: Term, bits: int) -> bool:
        if a.symbols != b.symbols or t.congruent(t.sub(a, b), bits) == 0:
            return False
        shared = set(atoms_in([a])).intersection(atoms_in([b]))
        self._solver.ask_about("two terms are always equal")
        cases = (t.unsigned(case, bits) for case in _cases(opened(t.sub(a, b), shared.__contains__), shared))
        try:
            return all(case == 0 or not self._solver.example([t.negate(t.equal(case))], quick=True) for case in cases)
        except NoAnswer:
            return False
