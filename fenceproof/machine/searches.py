"""Binary searches. The pass that stands for all their iterations keeps the two ends within where they began.

That is a guess, which the pass must bear out: if it holds before an iteration, it holds before the next.
"""

from __future__ import annotations

from itertools import permutations

from fenceproof.analyze import Precision
from fenceproof.analyze.summaries import Summary
from fenceproof.isa.effects import Slot
from fenceproof.machine.state.events import TooCoarse
from fenceproof.machine.state.memo import Interval
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Value, symbols_of

_MOST_SLOTS = 3  # that a search changes
_CLAIM = "a search stays between its ends"


def _number(turn: Turn, slot: Slot) -> Value:
    return t.signed(turn.values[slot], turn.run.program.bits(slot))


def is_kept(turn: Turn, interval: Interval) -> Value:
    low, high = _number(turn, interval.low), _number(turn, interval.high)
    is_inside = t.both(t.at_least(low, interval.first), t.at_least(interval.last, high))
    return t.both(is_inside, t.at_least(high, t.add(low, interval.gap)))


def _is_sure(turn: Turn, claim: Value) -> bool:
    return not turn.path_for(_CLAIM).possible(t.both(turn.guard, t.negate(claim)), turn.lanes)


def guess_interval(turn: Turn, summary: Summary, slots: list[Slot]) -> Interval | None:
    """Before `slots` become unknowns. Only a run that is to close obligations spends queries on it."""
    run, loop, found = turn.run, summary.loop, None
    slots = [slot for slot in slots if run.program.bits(slot) >= 32]
    is_plain = not (summary.in_warps or loop.inner) and len(slots) <= _MOST_SLOTS
    if is_plain and run.precision.unblurred and not run.tracing and run.precision.unordered.isdisjoint(loop.exits):
        pairs = [(low, high, _number(turn, low), _number(turn, high)) for low, high in permutations(slots, 2)]
        guesses = (Interval(low, high, gap, first, last) for gap in (1, 0) for low, high, first, last in pairs)
        found = next((guess for guess in guesses if _is_sure(turn, is_kept(turn, guess))), None)
    run.met.intervals[loop, turn.threads] = found
    return found


def check_interval(turn: Turn, summary: Summary) -> None:
    """At the end of the pass."""
    for (loop, threads), interval in turn.run.met.intervals.items():
        is_own = loop is summary.loop and threads & turn.threads
        if interval and is_own and not _is_sure(turn, is_kept(turn, interval)):
            # The sum of the ends really overflows for the largest sizes.
            free = {symbol.name for symbol in symbols_of([interval.last]) if turn.run.inputs.may_overflow(symbol)}
            is_narrowed = free and turn.run.keeps_to_small_inputs
            raise TooCoarse(Precision(moderate=free) if is_narrowed else Precision(unordered=set(loop.exits)))
