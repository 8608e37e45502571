"""The bytes that copies bring and barriers await, as terms where they have many values.

A term that stands for a size or for a barrier's open bytes is never 0: a step forks on that before it acts.
"""

from __future__ import annotations

from collections.abc import Iterable

from fenceproof.isa.effects import Slot
from fenceproof.machine.memory.places import is_exact
from fenceproof.machine.run import Run
from fenceproof.machine.state.tables import Mbarrier, State
from fenceproof.machine.sync.phases import FEW_BYTES, LIMIT, Site
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.blur import opened
from fenceproof.terms.path import Path
from fenceproof.terms.rewrite import restrict
from fenceproof.terms.term import Term, Value, atoms_in, is_concrete, is_varying, spacing, symbols_of

_FEW_VALUES, _FEW_CHOICES = 4, 3


def has_many_values(turn: Turn, value: Value) -> bool:
    if is_concrete(value) or is_varying(value):
        return False
    low, high = turn.facts.bounds(value)
    return high - low >= _FEW_VALUES * spacing(value)


def byte_count(turn: Turn, slot: Slot | None) -> Value:
    """A number for each thread, or one term for all."""
    run, size = turn.run, restrict(turn.unsigned(slot), turn.lanes)
    follows_global = run.precision.all_global or run.precision.shadowed
    if is_concrete(size) or not run.kernel.has_ragged_copies or is_exact(turn) or follows_global or run.survey:
        return turn.concrete(size)
    _keep_small(turn, turn.values[slot or 0])
    # The minimum that gives a whole tile or the last one has a number on one side.
    size = opened(size, lambda part: part.op == "loaded")
    choices = [part.args[0] for part in atoms_in([size]) if part.op == "when" and not part.varying]
    for choice in reversed(choices) if len(choices) <= _FEW_CHOICES else ():
        _decide(turn, turn.facts.settle(choice))
    size = turn.facts.settle(turn.facts.without_wraps(turn.facts.settle(size)))
    if not has_many_values(turn, size):
        return turn.concrete(size)
    return 0 if _decide(turn, t.equal(size)) else size


def _keep_small(turn: Turn, size: Value) -> None:
    """One that is a multiple of free parameters could else wrap to 0."""
    parts = (part for part, _ in size.parts) if isinstance(size, Term) else ()
    is_free = all(part.op == "input" and part.high > LIMIT for part in parts) and not is_varying(size)
    if is_free and turn.facts.truth(is_small := t.at_least(LIMIT, size)) is None:
        turn.run.assume(FEW_BYTES)
        turn.facts.assume(is_small)


def _decide(turn: Turn, p: Value) -> bool:
    holds = turn.path.decide(p)
    turn.facts.assume(p if holds else t.negate(p))
    return holds


def foresee(turn: Turn, changes: Iterable[tuple[Site, Value]]) -> None:
    """Decides which of a step's changes to its barriers' bytes leave none open."""
    totals: dict[Site, Value] = {}
    for site, change in changes:
        before = totals.get(site, turn.state.mbarriers.get(site.key, Mbarrier(0, 0)).tx)
        totals[site] = t.add(before, change)
        if not isinstance(totals[site], int) and _decide(turn, t.equal(totals[site])):
            totals[site] = 0


def with_bytes(turn: Turn, barrier: Mbarrier, change: Value) -> Mbarrier:
    """After a change that was foreseen."""
    total = t.add(barrier.tx, change)
    if change != 0 and not isinstance(total, int):
        if (is_zero := turn.facts.truth(t.equal(total))) is None:
            turn.undecided("cannot tell whether these bytes are the last that their barrier expects")
        total = 0 if is_zero else total
    return barrier._replace(tx=total)


def pin_open_bytes(run: Run, state: State) -> None:
    """The barriers are part of a state's key, in which only the inputs keep their meaning. It may fork."""

    def pinned(size: Value) -> Value:
        is_lasting = all(symbol.op != "local" for symbol in symbols_of([size]))
        return size if is_lasting else Path(state.facts, run.solver).value(size)

    for key, barrier in state.mbarriers.items() if run.kernel.has_ragged_copies else ():
        state.mbarriers[key] = barrier._replace(
            tx=pinned(barrier.tx),
            announced=tuple((threads, pinned(size)) for threads, size in barrier.announced),
            late=barrier.late and pinned(barrier.late),
            landed_after=pinned(barrier.landed_after),
        )
