"""Recognizes a cursor that has moved on by a count, such as `(stage + n) % 6`, as the same table with a larger lag.

Else each residue of the count would be a case for the rest of the search.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NoReturn

from fenceproof.terms import algebra as t
from fenceproof.terms.facts import Contradiction, Facts
from fenceproof.terms.path import Fork, NoAnswer, Path, TooManyValues
from fenceproof.terms.term import (
    Atom,
    Term,
    Value,
    atoms_in,
    concrete_part,
    is_concrete,
    is_varying,
    memo,
    symbolic_part,
)
from fenceproof.terms.turns import Lagging, entries, lagging, pointwise, settled, shifted, turns_in, unshifted

_MOST_COUNTS = 4
_MOST_CASES = 6  # for one residue
_MOST_PATHS = 200  # to those cases; with no solver, impossible ones can go on without end


class _NoSolver:
    """A case that cannot happen only costs the recognition, and Z3 would take longer than that saves."""

    def ask_about(self, subject: str, line: int | None = None) -> None:
        return

    def example(self, *question: object, **options: object) -> NoReturn:
        raise NoAnswer


def simplest_table(facts: Facts, value: Value) -> Value:
    """An equal value, if possible a table of numbers with a lag. It never forks."""
    if len(turns := turns_in(value)) != 1:
        return settled(facts, value)
    shift, table = unshifted(value, turns[0])
    if isinstance(table, Term) and not lagging(table):
        table = settled(facts, table)
    if isinstance(table, Term) and turns_in(table) and not lagging(table):
        table = _as_lagging(facts.of_only(table.symbols), table) or table
    value = shifted(table, turns[0], shift)
    if (found := lagging(value)) and isinstance(found.lag, Term):
        lag = facts.settle(t.mod(facts.without_laps(found.lag), found.period))
        return found.at(lag) if isinstance(lag, int) else value
    return value


@memo
def _as_lagging(facts: Facts, table: Term) -> Value | None:
    (turn,) = turns_in(table)
    values = entries(table, turn)
    if any(is_varying(symbolic_part(value)) for value in values):
        return None
    return next(filter(None, (_lagging_by(count, facts, table) for count in _counts_in(values))), None)


def _lagging_by(count: Atom, facts: Facts, table: Term) -> Value | None:
    (turn,) = turns_in(table)
    period, seen = turn.high + 1, list[tuple[int, Lagging]]()
    for residue in range(period):
        with suppress(Contradiction):
            (own := facts.copy()).add_residue(count, period, residue)
            cases = list(islice(_cases(own, table), _MOST_CASES + 1))
            if len(cases) > _MOST_CASES or None in cases:
                return None
            if len({case.lag for case in cases if case}) > 1:
                return None
            seen += [(residue, case) for case in cases if case]
    if len({case.choices for _, case in seen}) != 1:
        return None
    first = seen[0][1]
    for rate in range(first.period):
        if len(starts := {t.mod(t.add(case.lag, -rate * residue), first.period) for residue, case in seen}) == 1:
            return first.at(t.add(t.scale(count.term, rate), starts.pop()))
    return None


def _cases(facts: Facts, table: Term) -> Iterator[Lagging | None]:
    """The table of numbers on each path that the facts allow; None where it is no such table."""
    pending = [facts]
    for _ in range(_MOST_PATHS):
        if not pending:
            return
        facts = pending.pop()
        try:
            yield lagging(pointwise(partial(_number, Path(facts, _NoSolver())), table))
        except Fork as fork:
            for side in (fork.condition, t.negate(fork.condition)):
                with suppress(Contradiction):
                    (other := facts.copy()).assume(side)
                    pending.append(other)
        except TooManyValues:
            yield None
        except Contradiction:
            continue
    yield None


def _number(path: Path, value: Value) -> Value:
    return t.add(concrete_part(value), path.value(symbolic_part(value)))


def _counts_in(values: tuple[Value, ...]) -> list[Atom]:
    """The numbers from which all of them are computed, the outermost first."""
    atoms = [set(atoms_in([value])) for value in values if not is_concrete(value)]
    common = set.intersection(*atoms) if atoms else ()
    counts = (part for part in common if not t.is_truth(part.term) and part.high - part.low > 1)
    return sorted(counts, key=lambda part: (-part.size, part.index))[:_MOST_COUNTS]
