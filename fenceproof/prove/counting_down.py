"""Where all threads that can still run are about to add to one counter, only who adds last can matter."""

from __future__ import annotations

from fenceproof.analyze.last_arrivals import awaits_all_threads
from fenceproof.isa.effects import Access
from fenceproof.machine.memory.places import resolve
from fenceproof.machine.run import Run
from fenceproof.machine.state.footprints import Region
from fenceproof.machine.state.tables import Group, State
from fenceproof.machine.turn import Turn
from fenceproof.reductions import Reduction
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import restrict
from fenceproof.terms.term import Value

_LARGEST_SUM = 1 << 30


def candidates_for_last(run: Run, state: State) -> list[Group]:
    """The groups of `Run.offers` that each lead to another future by coming last. Empty if more orders matter."""
    adders = list(run.offers)
    step = run.program.steps[adders[0].pc]
    arrival, add = run.kernel.last_arrivals.get(step.node), step.effect
    if not (arrival and isinstance(add, Access) and run.uses(Reduction.LAST_ARRIVALS)) or run.inputs.ctas > 1:
        return []
    if len(adders) < 2 or any(group.pc != adders[0].pc or group.mask.bit_count() > 1 for group in adders):
        return []
    others = (run.program.steps[group.pc].node for group in state.groups if group not in run.offers)
    if any(arrival.exits or not awaits_all_threads(node) for node in others):
        return []

    def held(slot: int) -> list[Value]:
        return [t.signed(restrict(group.values[slot], group.mask), 8 * add.element) for group in adders]

    addresses = {restrict(group.values[add.ref.slot], group.mask) for group in adders}
    if len(addresses) > 1 or not isinstance(addresses.pop(), int):
        return []
    space, address = resolve(Turn(run, state, adders[0], step), add.ref)
    if not (space.startswith("shared") and isinstance(address, int)):
        return []
    if arrival.compared is None:
        return adders[-1:]
    history = state.flags.get((Region("shared", 0), address))
    addends = [addend for addend in held(add.values[0]) if isinstance(addend, int)]
    if len(addends) < len(adders) or not (history and history[-1].values):
        return []
    # If the counter only rises or only falls, no other thread finds the value that the last one would.
    is_monotone = (min(addends) > 0 or max(addends) < 0) and abs(sum(addends)) < _LARGEST_SUM
    found = [t.signed(t.add(history[-1].values[0], sum(addends) - own), 8 * add.element) for own in addends]
    return adders if is_monotone and found == held(arrival.compared) else []
