"""The writes of this round to shared memory that only some inputs make, or whose addresses are terms."""

from __future__ import annotations

from typing import NamedTuple

from fenceproof.analyze.flow import Loop
from fenceproof.machine.state.footprints import Token
from fenceproof.terms.rewrite import substitute
from fenceproof.terms.term import Value, symbols_of

SOME_ITERATION = ("some", "iteration")


class Sweep(NamedTuple):
    """A pass that stands for many iterations of a loop that only its counters end."""

    loop: Loop
    cta: int
    lanes: int
    iteration: Value
    number: int  # of that unknown. The next one says whether the pass runs at all
    condition: Value  # that the iteration before `SOME_ITERATION` passes the tests

    def runs(self, iteration: Value) -> Value:
        return substitute(
            self.condition, {s: iteration for s in symbols_of([self.condition]) if s.name == SOME_ITERATION}
        )


class ExactStore(NamedTuple):
    token: Token


class VagueStore(NamedTuple):
    token: Token
    address: Value
    size: int
    sweep: Sweep | None = None
    symbols: int = 0  # unknowns made before it
