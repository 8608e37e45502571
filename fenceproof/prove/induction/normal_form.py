"""Brings a state's tables into one form, so that states which can do the same have the same key."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fenceproof.isa.effects import Unit
from fenceproof.machine.memory.races import ASYNC
from fenceproof.machine.recall import Recall
from fenceproof.machine.rings.ring import Ring
from fenceproof.machine.run import Run
from fenceproof.machine.state.knowledge import Fact
from fenceproof.machine.state.tables import State
from fenceproof.prove.induction.pooling import Pool, Pools
from fenceproof.reductions import Reduction


class TablesKey(NamedTuple):
    cause: frozenset[Fact]
    order: frozenset[Fact]
    mbarriers: Hashable
    written: Hashable
    rest: tuple[object, ...]  # that no pool changes


class Normalizer:
    def __init__(self, run: Run, recall: Recall | None) -> None:
        self._run, self._recall = run, recall
        pools = run.interest is not None and run.interest.projects and run.uses(Reduction.POOLING)
        self._pools = Pools(run) if pools else None

    def normalize(self, state: State, control: Hashable, rings: Sequence[Ring]) -> tuple[TablesKey, Pool | None]:
        """`control` says where the state's threads stand, and `rings` are those that turn."""
        if self._recall is None:
            return self._compact(state), None
        version = self._run.interest and self._run.interest.version
        key = self._recall.normalize(state, version, lambda: self._compact(state))
        if self._pools is None:
            return key, None
        pool = self._pools.join(state, (control, key.rest), key, rings)

        def pooled() -> TablesKey:
            pool.give(state)
            return self._compact(state)

        return self._recall.normalize(state, (version, pool.version), pooled), pool

    def _compact(self, state: State) -> TablesKey:
        run = self._run
        everyone, lasting = run.everyone(state), run.lasting()
        if state.refused and run.uses(Reduction.COMMON_REFUSAL):
            # To know of a refusal only forbids, so it is safe to tell all once the thread that asked knows.
            state.order.tell_all(run.tokens["refusal"])
        if run.interest is not None:
            run.interest.live = state.live
        if run.interest is not None and run.interest.projects:
            for table in (state.cause, state.order):
                table.facts = run.interest.project(table.facts, state.live)
        inexact = state.maybe_written, state.listed, state.earlier
        tables = (state.rounds, state.clusters, state.flags, state.maps, state.tmem, *inexact)
        registers = frozenset(state.registers.items()), frozenset(state.unwritten)
        cause, tokens = state.cause.compact(everyone, lasting[0], run.interest), run.tokens
        if state.cause.drop_crossed(ASYNC, tokens["shared"] & tokens["read"] & tokens[Unit.NONE] & ~tokens["elected"]):
            cause = state.cause.compact(everyone, lasting[0], run.interest)
        return TablesKey(
            cause,
            state.order.compact(everyone, lasting[1], run.interest),
            frozenset(state.mbarriers.items()),
            frozenset(state.written.items()),
            (state.refused, registers, *[frozenset(table.items()) for table in tables]),
        )
