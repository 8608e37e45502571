"""After how many steps a running count gives the same stages and parities again. It is a guess."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from math import lcm

from fenceproof.analyze.program import Program
from fenceproof.isa.effects import Compute, Slot, Wait
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Term, Value, atom, size_of

_LARGEST = 1 << 24  # so that nothing overflows
_LARGEST_TERM = 60


def _unknown(slot: Slot) -> Value:
    return atom("input", (), 0, _LARGEST, ("slot", slot))


def _divisors(value: Value, outer: int = 1) -> Iterator[tuple[Slot, int]]:
    """Each slot in a term, with the product of the constants by which it is divided there."""
    for part, _ in value.parts if isinstance(value, Term) else ():
        divisor = part.args[1] if part.op == "div" else 1
        if part.op == "input":
            yield part.name[1], outer
        elif isinstance(divisor, int) and outer * divisor <= _LARGEST:
            for argument in part.args:
                yield from _divisors(argument, outer * divisor)


def periods_of(program: Program) -> dict[Slot, int]:
    flow, counts = program.kernel.flow, program.steering_counters
    held: dict[Slot, Value] = {}
    periods: dict[Slot, int] = {}

    def value_of(slot: Slot) -> Value:
        constant = None if slot in held or slot in counts else flow.constant(slot)
        return held.get(slot, _unknown(slot)) if constant is None else constant

    for node in filter(program.slice.nodes.__contains__, flow.nodes):
        effect = node.effect
        places = (value_of(effect.barrier.slot), t.mod(value_of(effect.parity), 2)) if isinstance(effect, Wait) else ()
        for slot, divisor in chain.from_iterable(map(_divisors, places)):
            periods[slot] = lcm(periods.get(slot, 1), divisor)
        if isinstance(effect, Compute) and len(effect.results) == 1 and (slot := effect.results[0]) in program.steering:
            if slot in counts:  # it may be a copy of another
                sources = (value_of(source) for source in effect.inputs if source in counts and source != slot)
                held[slot] = t.add(_unknown(slot), next(sources, 0))
            else:
                result = effect.function(*map(value_of, effect.inputs))
                held[slot] = _unknown(slot) if isinstance(result, tuple) or size_of(result) > _LARGEST_TERM else result
    return {slot: period for slot, period in periods.items() if period > 1 and slot in counts}
