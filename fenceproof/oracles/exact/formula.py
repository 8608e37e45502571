"""SMT-LIB text, built with constant folding. Z3 reads text far faster than its Python API builds terms."""

from __future__ import annotations

from collections.abc import Iterable

from fenceproof.oracles.exact.limits import TooLarge, check_time

MAX_LINES = 120_000
TRUE, FALSE = "true", "false"


def not_(term: str) -> str:
    if term in (TRUE, FALSE):
        return FALSE if term == TRUE else TRUE
    return term[5:-1] if term.startswith("(not ") else f"(not {term})"


def _join(operator: str, neutral: str, terms: Iterable[str]) -> str:
    kept = dict.fromkeys(terms)
    kept.pop(neutral, None)
    if not_(neutral) in kept:
        return not_(neutral)
    if len(kept) <= 1:
        return next(iter(kept), neutral)
    return f"({operator} {' '.join(kept)})"


def all_of(terms: Iterable[str]) -> str:
    return _join("and", TRUE, terms)


def any_of(terms: Iterable[str]) -> str:
    return _join("or", FALSE, terms)


def and_(*terms: str) -> str:
    return _join("and", TRUE, terms)


def or_(*terms: str) -> str:
    return _join("or", FALSE, terms)


def implies(premise: str, conclusion: str) -> str:
    return TRUE if premise == conclusion else or_(not_(premise), conclusion)


def ite(condition: str, then: str, otherwise: str) -> str:
    if condition == TRUE or then == otherwise:
        return then
    return otherwise if condition == FALSE else f"(ite {condition} {then} {otherwise})"


def integer(value: int) -> str:
    return str(value) if value >= 0 else f"(- {-value})"


def equal(left: str, right: str) -> str:
    if left == right:
        return TRUE
    return FALSE if left.isdigit() and right.isdigit() else f"(= {left} {right})"


def total(parts: Iterable[tuple[str, str]]) -> str:
    """The sum of the amounts whose condition holds."""
    terms = [ite(condition, amount, "0") for condition, amount in parts if condition != FALSE]
    constant = sum(int(term) for term in terms if term.isdigit())
    terms = [term for term in terms if not term.isdigit()]
    if constant or not terms:
        terms.append(str(constant))
    return terms[0] if len(terms) == 1 else f"(+ {' '.join(terms)})"


class Formula:
    """Declarations and assertions. Every name is made here, so no text of the user's gets into a query."""

    def __init__(self, deadline: float | None = None) -> None:
        self._deadline = deadline
        self.lines: list[str] = []
        self._names: dict[str, str] = {}

    def fresh(self, stem: str, sort: str = "Bool") -> str:
        name = f"{stem}{len(self.lines)}"
        self.lines.append(f"(declare-const {name} {sort})")
        return name

    def name(self, term: str, sort: str = "Bool") -> str:
        """A constant equal to `term`, so that it can be shared, and read from a model."""
        if not term.startswith("("):
            return term
        if term not in self._names:
            self._names[term] = self.fresh("d", sort)
            self.lines.append(f"(assert (= {self._names[term]} {term}))")
        return self._names[term]

    def require(self, term: str, when: str = TRUE) -> None:
        if (claim := implies(when, term)) != TRUE:
            self.lines.append(f"(assert {claim})")
            check_time(self._deadline)
            if len(self.lines) > MAX_LINES:
                raise TooLarge(f"{MAX_LINES} lines of SMT-LIB")

    def one_of(self, stem: str, count: int, when: str) -> list[str]:
        """Flags of which exactly one is set when `when` holds, and none otherwise."""
        if count == 1:
            return [when]
        flags = [self.fresh(stem) for _ in range(count)]
        self.require(equal(any_of(flags), when))
        earlier = FALSE
        for flag in flags:
            self.require(not_(and_(earlier, flag)))
            earlier = self.name(or_(earlier, flag))
        return flags

    def text(self, *claims: str) -> str:
        return "\n".join([*self.lines, *(f"(assert {claim})" for claim in claims)]) + "\n"
