"""Asks about a formula. A query that Z3 does not decide raises, so that it cannot be read as unsatisfiable."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from fenceproof.errors import Undecided
from fenceproof.oracles.exact.formula import FALSE, Formula
from fenceproof.smt import Z3Session


class Solver:
    def __init__(self, deadline: float | None, emit_smt: Path | None) -> None:
        self.session = Z3Session(deadline, emit_smt)

    def model(self, formula: Formula, claims: Sequence[str], names: Sequence[str]) -> Mapping[str, int] | None:
        if FALSE in claims:
            return None
        answer = self.session.check(formula.text(*claims), names)
        if answer.status == "unknown":
            if answer.reason in ("timeout", "canceled"):
                raise Undecided("the time limit ran out in Z3", remedy="raise --timeout")
            raise Undecided(f"Z3 gave no answer ({answer.reason})")
        return answer.values if answer.status == "sat" else None

    def satisfiable(self, formula: Formula, *claims: str) -> bool:
        return self.model(formula, claims, ()) is not None
