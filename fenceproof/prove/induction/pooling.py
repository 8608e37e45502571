"""Pools the pending facts of states whose threads and barriers stand alike, so that a ring forgets how it was entered.

A state is given every pending access and barrier event that any such state had. That can only raise more alarms.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from fenceproof.isa.effects import Unit
from fenceproof.machine.run import Run
from fenceproof.machine.state.knowledge import Fact, about
from fenceproof.machine.state.tables import State


def poolable_tokens(run: Run) -> int:
    """Those of which a fact is only ever bad news. From others, a fence, a commit or a read draws good news."""
    tokens = run.tokens
    events = tokens["round"] | sum(tokens["in", cta] for cta in range(run.inputs.ctas))
    needs_fence = tokens[Unit.TC_PIPE] if run.model.rulings["overwrite-after-tcgen05-read"] != "fine" else 0
    return events | tokens["async"] & tokens["shared"] & ~needs_fence


def _operands_in_flight(run: Run, state: State) -> Hashable:
    """A commit publishes what these have read. So states may pool who knows of them, but not which there are."""
    found: dict[tuple[int, int], int] = {}
    for _, lanes, _, _, flight, tokens in about(state.cause.facts, run.tokens[Unit.TC_PIPE]):
        found[lanes, flight] = found.get((lanes, flight), 0) | tokens
    return frozenset(found.items())


def beyond(facts: list[Fact], others: list[Fact]) -> list[Fact]:
    """The parts of `facts` that none of `others` stands for, by being known to no more holders."""
    left = []
    for seen, lanes, own, variant, flight, tokens in facts:
        for other in others:
            if tokens & other[5] and not (other[0] & ~seen or lanes & ~other[1] or other[2] & ~own):
                tokens &= ~other[5] if other[4] == flight else -1
        if tokens:
            left.append((seen, lanes, own, variant, flight, tokens))
    return left


@dataclass(slots=True)
class Pool:
    tables: list[list[Fact]] = field(default_factory=lambda: [[], []])  # cause and order
    version: object = field(default_factory=object)

    def add(self, run: Run, state: State) -> None:
        tokens = poolable_tokens(run)
        for pooled, table in zip(self.tables, (state.cause, state.order), strict=True):
            if new := beyond(about(table.facts, tokens), pooled):
                pooled[:] = beyond(pooled, new) + new
                self.version = object()

    def give(self, run: Run, state: State) -> None:
        tokens = poolable_tokens(run)
        for pooled, table in zip(self.tables, (state.cause, state.order), strict=True):
            table.facts = about(table.facts, ~tokens) + pooled


class Pools:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._by_rest: dict[Hashable, Pool] = {}
        self._by_key: dict[Hashable, Pool] = {}

    def join(self, state: State, control: Hashable, key: Hashable) -> Pool:
        """The pool that now holds the state's facts. `key` stands for all its tables."""
        if (pool := self._by_key.get((control, key))) is None:
            others = ~poolable_tokens(self._run)
            rest = (frozenset(about(table.facts, others)) for table in (state.cause, state.order))
            alike = control, _operands_in_flight(self._run, state), *rest
            pool = self._by_key[control, key] = self._by_rest.setdefault(alike, Pool())
            pool.add(self._run, state)
        return pool
