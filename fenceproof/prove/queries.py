"""Turns questions about terms into SMT-LIB over the integers, and remembers the answers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from fenceproof.prove.guessing import guess
from fenceproof.prove.nudging import Point, Points
from fenceproof.prove.smtlib import BitVectorScript, IntegerScript, width_for
from fenceproof.smt import Z3Session
from fenceproof.terms.counts import count_lemmas, has_counts
from fenceproof.terms.path import Example, NoAnswer
from fenceproof.terms.products import remainder_lemmas
from fenceproof.terms.rewrite import members
from fenceproof.terms.term import Term, Value, is_varying
from fenceproof.terms.threads import AnyThread
from fenceproof.terms.tickets import ticket_lemmas
from fenceproof.terms.turns import turns_in

_GLANCE, _QUICK, _PATIENT = 100_000, 1_000_000, 6_000_000  # Z3's steps for one try; a million take a second
_HURRIED = 150_000
_STREAK = 4  # after which earlier values are not worth trying
_WIDEST = 140  # bits


class TermSolver:
    def __init__(self, session: Z3Session) -> None:
        self.session, self._is_hurried = session, False
        self.is_worth_more: Callable[[], bool] = lambda: True  # asked when a first glance has settled nothing
        self._answers: dict[Hashable, Example | NoAnswer | None] = {}
        self._points = Points()
        self._refuted = Counter[str]()  # by subject, the last questions in a row that had no example

    def ask_about(self, subject: str, line: int | None = None) -> None:
        self.session.subject = subject, line

    @contextmanager
    def hurried(self, is_hurried: bool = True) -> Iterator[None]:
        before, self._is_hurried = self._is_hurried, is_hurried
        try:
            yield
        finally:
            self._is_hurried = before

    def example(
        self,
        conditions: Sequence[Value],
        wanted: Sequence[Value] = (),
        threads: int = 1,
        precise: bool = False,
        quick: bool = False,
    ) -> Example | None:
        key = (frozenset(conditions), tuple(wanted), threads, precise, quick)
        if key not in self._answers:
            try:
                self._answers[key] = self._solve(list(dict.fromkeys(conditions)), wanted, threads, precise, quick)
            except NoAnswer as error:
                if self._is_hurried:
                    raise
                self._answers[key] = error
        if isinstance(answer := self._answers[key], NoAnswer):
            raise answer
        return answer

    def _solve(
        self, conditions: list[Value], wanted: Sequence[Value], threads: int, precise: bool, quick: bool
    ) -> Example | None:
        if any(map(turns_in, (*conditions, *wanted))):
            raise NoAnswer
        thread: Value = members(threads)[0]
        if any(map(is_varying, conditions)):
            one = AnyThread(threads, "thread")
            conditions, thread = [one.is_member, *map(one.value, conditions)], one.index
        if is_counted := any(map(has_counts, terms := [*conditions, *wanted])):
            conditions = [*conditions, *ticket_lemmas(terms), *count_lemmas(terms)]
        conditions += remainder_lemmas(conditions.copy())
        if 0 in conditions:
            return None
        subject = self.session.subject[0]
        if not (wanted or precise) and self._refuted[subject] < _STREAK and (point := self._point_for(conditions)):
            self.session.spared += 1
            self._refuted[subject] = 0
            return Example(point.number(thread), {})
        asked = [value for value in dict.fromkeys((thread, *wanted)) if isinstance(value, Term)]
        for attempt, (script, effort, fresh) in enumerate(_attempts([*conditions, *asked], precise)):
            status, found = self._ask(script, conditions, asked, _HURRIED if self._is_hurried else effort, fresh)
            self._refuted[subject] = self._refuted[subject] + 1 if status == "unsat" else 0
            if status == "unsat":
                return None
            if status != "sat" or (precise and script.abstracted):
                guesses = not attempt and (precise or not (quick or is_counted)) and self.session.seconds_left > 0
                found = guess(conditions, asked, _GLANCE // 3 if quick else _GLANCE) if guesses else None
            if found is not None:
                values = found | {value: value for value in (thread, *wanted) if isinstance(value, int)}
                return Example(values[thread], values)
            if quick or not self.is_worth_more():
                break
        raise NoAnswer

    def _point_for(self, conditions: list[Value]) -> Point | None:
        return self._points.meeting(conditions)

    def _ask(
        self, script: IntegerScript, conditions: list[Value], asked: list[Term], effort: int, fresh: bool
    ) -> tuple[str, dict[Value, int] | None]:
        names = [f"w{index}" for index in range(len(asked))]
        claims = [script.truth(condition) for condition in conditions if condition != 1]
        claims += [f"(= {name} {script.number(value)})" for name, value in zip(names, asked, strict=True)]
        lines = [
            *(f"(declare-const {name} {script.sort})" for name in names),
            *script.lines,
            f"(assert (and true true {' '.join(claims)}))",
        ]
        answer = self.session.check("\n".join(lines), names, effort, fresh)
        return answer.status, {
            value: script.decode(answer.values.get(name, 0)) for name, value in zip(names, asked, strict=True)
        }


def _attempts(values: list[Value], precise: bool) -> Iterator[tuple[IntegerScript, int, bool]]:
    """Integers answer most questions at once, but can stall on one about residues, which bit-vectors settle."""
    yield IntegerScript(precise=False), _GLANCE, False
    if not any(map(has_counts, values)) and (width := width_for(values, precise)) is not None and width <= _WIDEST:
        yield BitVectorScript(width, precise), _PATIENT // 3 if precise else _QUICK, True
    yield IntegerScript(precise), _PATIENT if precise else _QUICK, True
