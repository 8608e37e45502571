"""Questions about values on one path. One that has two answers raises `Fork`; the step is then run on both sides."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from fenceproof.terms import algebra as t
from fenceproof.terms.facts import Contradiction, Facts, form_of
from fenceproof.terms.products import product_lemmas
from fenceproof.terms.rewrite import at_thread, members, partition, restrict
from fenceproof.terms.term import Term, Value, concrete_part, is_varying, per_thread, span, symbolic_part, symbols_of


class Example(Struct, frozen=True):
    thread: int  # at which the conditions that vary by thread hold
    values: Mapping[Value, int]


class NoAnswer(Exception):
    """The solver gave up."""


class Solver(Protocol):
    def ask_about(self, subject: str, line: int | None = None) -> None:
        """Names the queries that follow, for their export."""

    def example(
        self,
        conditions: Sequence[Value],
        wanted: Sequence[Value] = (),
        threads: int = 1,
        precise: bool = False,
        quick: bool = False,
    ) -> Example | None:
        """Values under which all conditions hold in one of `threads`, or None if there are none.

        Unless `precise`, a product of unknowns may be anything within its bounds. A `quick` query gives up at once.
        """


class Fork(Exception):
    """Both sides of `condition` can happen. The side on which it holds is followed first."""

    def __init__(self, condition: Value) -> None:
        self.condition = condition


class TooManyValues(Exception):
    def __init__(self, term: Value) -> None:
        self.term = term


class Path:
    """A hasty one takes for possible what the solver does not rule out at a glance."""

    __slots__ = ("facts", "is_hasty", "solver")

    def __init__(self, facts: Facts, solver: Solver, is_hasty: bool = False) -> None:
        self.facts, self.solver, self.is_hasty = facts, solver, is_hasty

    def possible(self, p: Value, threads: int = 1, quick: bool = False) -> bool:
        """False only if `p` holds in none of `threads` on this path."""
        known = self.facts.truth(p)
        if known is not None:
            return known
        return self._has_example([p], threads, quick)

    def possible_together(self, conditions: Sequence[Value]) -> bool:
        return self._has_example([*conditions, *product_lemmas(conditions)], 1, quick=False)

    def _has_example(self, conditions: Sequence[Value], threads: int, quick: bool) -> bool:
        known = self.facts.conditions(conditions, deeply=False)
        try:
            return self.solver.example([*conditions, *known], threads=threads, quick=quick or self.is_hasty) is not None
        except NoAnswer:
            return True

    def implies(self, p: Value) -> bool:
        return not self.possible(t.negate(p))

    def decide(self, p: Value, first: bool = True, quick: bool = False) -> bool:
        """With `quick`, a side is followed unless it is plainly impossible. An alarm on it is examined anyway."""
        if (known := self.facts.truth(p)) is None:
            known = self.facts.truth(p := self.facts.without_wraps(p))
        if known is not None:
            return known
        if not self._plainly_open(p):
            for holds, side, other in ((False, t.negate(p), p), (True, p, t.negate(p))):
                if not self.possible(other, quick=quick):
                    self._note(side)
                    return holds
        raise Fork(p if first else t.negate(p))

    def _note(self, implied: Value) -> None:
        """A later test may then fix a loop's laps, and so a residue. Most residues would only tell states apart."""
        part, holds = t.sole_atom(implied) or (None, True)
        moves_bound = part is not None and part.op == "eq" and not holds and 0 in self.facts.bounds(part.args[0])
        if moves_bound or t.threshold(implied) is not None or all(s.op == "input" for s in symbols_of([implied])):
            self.facts.assume(implied)

    def _plainly_open(self, p: Value) -> bool:
        """Whether nothing but the bounds just tried bears on `p`. A wrong yes costs only an impossible path."""
        found = t.sole_atom(p)
        if found is None:
            return False
        compared = found[0].args[0] if found[0].op in ("ge", "eq") else found[0].term
        assert isinstance(compared, Term)
        form = form_of(compared)[0]
        if len(form.leaves) != len(form.parts) or not all(_is_simple(part.term) for part, _ in form.parts):
            return False
        return all(
            other is form or other.leaves.isdisjoint(form.leaves) or _is_simple(other)
            for other in (*self.facts.ranges, *self.facts.holes)
        )

    def value(self, term: Value, most: int = 1024) -> int:
        """The one value of a uniform term; forks until it has one."""
        term = self.facts.settle(term)
        if isinstance(term, int):
            return term
        low, high = self.facts.bounds(term)
        step = self.facts.residue(term)[0]
        if len(term.parts) > 1 or term.parts[0][0].op == "when":
            for part, _ in term.parts:
                if part.op == "when" or t.is_truth(part.term):
                    choice = part.args[0] if part.op == "when" else part.term
                    self.facts.assume(choice if self.decide(choice) else t.negate(choice))
        if (high - low) // step >= most:
            low = self._least_of_few(term, most)
        others: list[Value] = []
        while not self.decide(t.equal(term, low)):
            others.append(t.negate(t.equal(term, low)))  # two queries may differ in what they abstract
            low = self._example_value(term, others)
        return low

    def _least_of_few(self, term: Term, most: int) -> int:
        """Some value of a term whose bounds are too loose to count its values."""
        others: list[Value] = []
        first = found = self._example_value(term)
        for _ in range(min(most, 64)):
            others.append(t.negate(t.equal(term, found)))
            try:
                found = self._example_value(term, others)
            except Contradiction:
                return first
        raise TooManyValues(term)

    def _example_value(self, term: Term, also: Sequence[Value] = ()) -> int:
        try:
            example = self.solver.example([*also, *self.facts.conditions([term], deeply=False)], [term])
        except NoAnswer:
            raise TooManyValues(term) from None
        if example is None:
            raise Contradiction
        return example.values[term]

    def concrete(self, term: Value, mask: int, threads: int) -> Value:
        """`term` as a number for each thread of `mask`; forks until it is one."""
        term = restrict(term, mask)
        if isinstance(term, int) or not term.parts:
            return term
        # A condition is decided as it stands, since settling it could hide that it has been decided before.
        is_condition = t.sole_atom(term) is not None and t.is_truth(term)
        term = term if is_condition else self.facts.settle(term)
        symbolic = symbolic_part(term)
        if not is_condition and not is_varying(symbolic):
            return t.add(concrete_part(term), self.value(symbolic))
        values = [0] * threads
        for own, holders in partition(term, mask).items():
            number = self.decide(own) if t.is_truth(own) else self.value(own)
            for thread in members(holders):
                values[thread] = int(number)
        return restrict(per_thread(values), mask)

    def counterexample(self, p: Value, mask: int) -> int | None:
        """A thread of `mask` in which `p` can fail; the path then assumes that it does."""
        failure = t.negate(restrict(p, mask))
        if self.facts.truth(failure) is False:
            return None
        if not self.possible(failure, mask):
            return None
        example = self.solver.example([failure, *self.facts.conditions([failure])], threads=mask, precise=True)
        if example is None:
            return None
        if isinstance(instance := at_thread(failure, example.thread), Term) and self.decide(instance):
            self.facts.assume(instance)
        return example.thread


def extremes(p: Value) -> tuple[Value, Value] | None:
    """Whether a comparison holds in some thread and whether in all, if only a concrete table varies."""
    limit = t.threshold(p)
    if limit is None or is_varying(symbolic := symbolic_part(limit)):
        return None
    low, high = span(concrete_part(limit))
    return t.at_least(t.add(symbolic, high)), t.at_least(t.add(symbolic, low))


def _is_simple(form: Term) -> bool:
    """A symbol, or a quotient of one."""
    if len(form.parts) != 1:
        return False
    part = form.parts[0][0]
    inner = part.args[0] if part.op == "div" else None
    return part.op in ("input", "local", "named") or (isinstance(inner, Term) and _is_simple(inner))
