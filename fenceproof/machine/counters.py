"""The counters of a loop that has a summary: in some iteration, and at its end."""

from __future__ import annotations

from fenceproof.analyze.summaries import Summary
from fenceproof.isa.effects import Compute, Slot
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Value


def _step_of(turn: Turn, summary: Summary, slot: Slot) -> Value:
    return t.total([t.scale(turn.values[addend], sign) for sign, addend in summary.counters.get(slot, ())])


def counters_at(turn: Turn, summary: Summary, iteration: Value) -> dict[Slot, Value]:
    """That many iterations from now."""
    moved = {
        slot: t.add(turn.values[slot], t.mul(_step_of(turn, summary, slot), iteration)) for slot in summary.counters
    }
    return {slot: t.congruent(value, turn.run.program.bits(slot)) for slot, value in moved.items()}


def counters_at_exit(turn: Turn, leaves: Value) -> dict[Slot, Value]:
    """For the threads in which `leaves` holds, if it says that a counter has come to its limit.

    No iteration is left for them. With those that are left added, a counter is the same term at each iteration's exit.
    """
    if not (summary := turn.run.program.summaries.get(turn.node.block.loops[-1])):
        return {}
    for comparison in (test.computations[-1].effect for test in summary.tests if test.computations):
        if isinstance(comparison, Compute) and comparison.compares:
            a, b = comparison.inputs[:2]
            gap = comparison.compares(turn.values[a], turn.values[b])
            step = t.sub(_step_of(turn, summary, a), _step_of(turn, summary, b))
            if isinstance(step, int) and step and leaves == t.equal(gap):
                return counters_at(turn, summary, t.div(t.scale(gap, -1 if step > 0 else 1), abs(step)))
    return {}
