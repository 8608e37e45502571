"""Pools the tables of states whose threads and barriers stand alike, so that a ring forgets how it was entered.

A state is given every pending access and barrier event that any such state had, and keeps only the good news that all
had. That can only raise more alarms. A ring that is still filling then looks like a full one.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import reduce
from itertools import product
from operator import or_

from fenceproof.isa.effects import Access, Unit
from fenceproof.machine.rings.ring import Ring
from fenceproof.machine.run import Run
from fenceproof.machine.state.footprints import Region
from fenceproof.machine.state.knowledge import AGES, EVERYONE, Fact, Knowledge, about
from fenceproof.machine.state.tables import Mbarrier, State

_IN_GROUPS = (Unit.CP_ASYNC, Unit.BULK_READ)


def beyond(facts: list[Fact], others: list[Fact]) -> list[Fact]:
    """The parts of `facts` that none of `others` stands for, by being known to no more holders."""
    left = []
    for fact in facts:
        seen, lanes, own, tokens = fact.seen, fact.lanes, fact.own, fact.tokens
        for other in others:
            if tokens & other.tokens and not (other.seen & ~seen or lanes & ~other.lanes or other.own & ~own):
                tokens &= ~other.tokens if other.flight == fact.flight else -1
        if tokens:
            left.append(fact.of(tokens))
    return left


def _merged(facts: list[Fact], tokens: int) -> dict[Hashable, int]:
    found: dict[Hashable, int] = {}
    for fact in about(facts, tokens):
        row = fact.of(0)
        found[row] = found.get(row, 0) | fact.tokens
    return found


def _better_known(facts: list[Fact], others: list[Fact]) -> int:
    """The tokens of which `facts` tell some holder more than `others` do, or that the two divide differently."""
    rows: dict[Hashable, tuple[list[Fact], list[Fact]]] = {}
    for side, table in enumerate((facts, others)):
        for fact in table:
            rows.setdefault((fact.lanes, fact.variant, fact.flight), ([], []))[side].append(fact)
    found = 0
    for mine, theirs in rows.values():
        found |= Knowledge(mine).tokens() ^ Knowledge(theirs).tokens()
        for a, b in product(mine, theirs):
            found |= a.tokens & b.tokens if b.seen != EVERYONE and (a.seen & ~b.seen or a.own & ~b.own) else 0
    return found


class _PooledTable:
    def __init__(self) -> None:
        self.plain: list[Fact] = []  # of tokens that are only ever bad news
        # A fence that one state's access has crossed must not excuse another's. So each token here has the facts of
        # one state: that in which it is least known.
        self.whole = Knowledge()

    def less_known_in(self, table: Knowledge, whole: int) -> int | None:
        """The tokens whose facts it must take from the table. None if for some token neither knows less."""
        present, pooled = table.tokens() & whole, self.whole.tokens()
        a, b = _merged(table.facts, present & pooled), _merged(self.whole.facts, present)
        differing = reduce(or_, (a.get(row, 0) ^ b.get(row, 0) for row in a | b), 0)
        theirs, mine = about(table.facts, differing), about(self.whole.facts, differing)
        lacking = _better_known(mine, theirs) if differing else 0
        return None if lacking and lacking & _better_known(theirs, mine) else lacking | present & ~pooled

    def add(self, table: Knowledge, plain: int, taken: int) -> bool:
        """Whether it has grown."""
        if new := beyond(about(table.facts, plain), self.plain):
            self.plain = beyond(self.plain, new) + new
        self.whole.facts = about(self.whole.facts, ~taken) + about(table.facts, taken)
        return bool(new or taken)

    def give(self, table: Knowledge) -> None:
        pooled = self.plain + self.whole.facts
        table.facts = about(table.facts, ~Knowledge(pooled).tokens()) + pooled


def _worse(a: Mbarrier, b: Mbarrier) -> Mbarrier:
    return a._replace(observed=a.observed and b.observed, tried=(a.tried[0] & b.tried[0], a.tried[1] & b.tried[1]))


class Pool:
    def __init__(self, run: Run, state: State) -> None:
        self._run, self._tables = run, (_PooledTable(), _PooledTable())
        self._mbarriers, self._written = state.mbarriers.copy(), state.written.copy()
        self.version = object()

    def admits(self, state: State, plain: int, whole: int) -> bool:
        """Adds the state's tables, if it can."""
        numbering, (cause, order) = self._run.memo.written, self._tables
        if (in_cause := cause.less_known_in(state.cause, whole)) is None:
            return False
        if (in_order := order.less_known_in(state.order, whole)) is None:
            return False
        mbarriers = {key: _worse(barrier, state.mbarriers[key]) for key, barrier in self._mbarriers.items()}
        written = {
            cta: numbering.number(numbering.sets[number] & numbering.sets[state.written.get(cta, 0)])
            for cta, number in self._written.items()
        }
        has_grown = cause.add(state.cause, plain, in_cause) | order.add(state.order, plain, in_order)
        if has_grown or (mbarriers, written) != (self._mbarriers, self._written):
            self._mbarriers, self._written, self.version = mbarriers, written, object()
        return True

    def give(self, state: State) -> None:
        for pooled, table in zip(self._tables, (state.cause, state.order), strict=True):
            pooled.give(table)
        state.mbarriers, state.written = self._mbarriers.copy(), self._written.copy()
        state.inits_seen.clear()


class Pools:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._alike: dict[Hashable, list[Pool]] = {}
        self._by_key: dict[Hashable, Pool] = {}
        accesses = (node.effect for node in run.program.slice.nodes if isinstance(node.effect, Access))
        # Such a read counts on any write that it knows of to have come first.
        self._reads_strongly = any(a.order.scope and "shared" in run.kernel.origins.spaces(a.ref) for a in accesses)

    def join(self, state: State, control: Hashable, key: Hashable, rings: Sequence[Ring]) -> Pool:
        """The pool that now holds the state's tables. `key` stands for those, and `control` for all else."""
        if (pool := self._by_key.get((control, key))) is None:
            plain, whole = self._poolable()
            pools = self._alike.setdefault((control, self._unpooled(state, ~(plain | whole), rings)), [])
            if (pool := next((pool for pool in pools if pool.admits(state, plain, whole)), None)) is None:
                pools.append(pool := Pool(self._run, state))
                pool.admits(state, plain, whole)
            self._by_key[control, key] = pool
        return pool

    def _poolable(self) -> tuple[int, int]:
        """The tokens for `_PooledTable.plain` and `whole`."""
        run, tokens = self._run, self._run.tokens
        events = tokens["round"] | tokens["allocation"] | sum(tokens["in", cta] for cta in range(run.inputs.ctas))
        needs_fence = tokens[Unit.TC_PIPE] if run.model.rulings["overwrite-after-tcgen05-read"] != "fine" else 0
        plain = events | tokens["async"] & tokens["shared"] & ~needs_fence
        accesses = tokens["tmem"] | tokens["read"] | (0 if self._reads_strongly else tokens["write"])
        return plain, accesses & ~plain

    def _unpooled(self, state: State, others: int, rings: Sequence[Ring]) -> Hashable:
        def outside_rings(cta: int) -> int:
            moving = reduce(or_, (ring.moving(Region("shared", cta)) for ring in rings), 0)
            return self._run.memo.written.sets[state.written.get(cta, 0)] & ~moving

        # The next commit publishes what these have read, so a state must not get any that it lacks.
        uncommitted = [fact for fact in state.cause.facts if fact.flight == Unit.TC_PIPE * AGES]
        # Where a counter gives the stage of a copy that no mbarrier follows, nothing else tells the stages apart.
        grouped = [
            f for f in state.cause.facts if f.flight // AGES in _IN_GROUPS and self._run.program.steering_counters
        ]
        return (
            frozenset(_merged([Fact(0, f.lanes, 0, None, f.flight, f.tokens) for f in grouped], -1).items()),
            frozenset((key, b._replace(observed=True, tried=(0, 0))) for key, b in state.mbarriers.items()),
            tuple(map(outside_rings, range(self._run.inputs.ctas))),
            state.cause.tokens() & self._run.tokens["init"],
            frozenset(_merged([Fact(0, f.lanes, 0, None, 0, f.tokens) for f in uncommitted], -1).items()),
            *(frozenset(_merged(table.facts, others).items()) for table in (state.cause, state.order)),
        )
