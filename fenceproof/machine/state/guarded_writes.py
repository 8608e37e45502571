"""The writes to shared memory that only some inputs make, or whose addresses are terms."""

from __future__ import annotations

from collections.abc import Set
from typing import NamedTuple

from fenceproof.analyze.flow import Loop, Node
from fenceproof.isa.effects import BulkCopy
from fenceproof.machine.state.footprints import Token
from fenceproof.terms.rewrite import substitute
from fenceproof.terms.term import Atom, Value, symbols_of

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
    node: Node
    token: Token


class VagueStore(NamedTuple):
    node: Node
    token: Token
    address: Value
    size: int
    sweep: Sweep | None = None
    symbols: int = 0  # unknowns made before it


class Rows(NamedTuple):
    """What a store has written in the iterations of a loop, each time `stride` bytes further on."""

    node: Node
    cta: int
    lanes: int
    first: Value  # the address of each lane
    size: int
    stride: int = 0  # known from the second row on
    is_over: bool = False  # the loop has started anew

    @property
    def is_copied(self) -> bool:
        """They are the chunks of one bulk copy."""
        return isinstance(self.node.effect, BulkCopy)


GuardedWrites = dict[ExactStore | VagueStore | Sweep, Value]  # with their guards


def _terms_of(write: ExactStore | VagueStore | Sweep, guard: Value) -> list[Value]:
    sweep = write if isinstance(write, Sweep) else write.sweep if isinstance(write, VagueStore) else None
    terms = [guard, write.address if isinstance(write, VagueStore) else 0]
    return [*terms, sweep.condition, sweep.iteration] if sweep else terms


def unknowns_of(write: ExactStore | VagueStore | Sweep, guard: Value) -> set[Atom]:
    return {symbol for symbol in symbols_of(_terms_of(write, guard)) if symbol.op == "local"}


def unchanged_by(writes: GuardedWrites, loops: Set[Loop]) -> GuardedWrites:
    """Those made outside the loops, and those that only the inputs decide."""
    return {
        write: guard
        for write, guard in writes.items()
        if loops.isdisjoint((write.loop.head if isinstance(write, Sweep) else write.node.block).loops)
        or all(symbol.op == "input" for symbol in symbols_of(_terms_of(write, guard)))
    }
