"""Carries stains from register to register, and asks for them where a value leaves the registers."""

from __future__ import annotations

from collections.abc import Iterable

from fenceproof.analyze.flow import Loop
from fenceproof.analyze.stains import Inspect, Stain
from fenceproof.isa.effects import Slot
from fenceproof.isa.warp import WARP, lanes_read
from fenceproof.machine.handlers import handles
from fenceproof.machine.memory.lifetimes import blame_read
from fenceproof.machine.memory.unwritten import may_be_stained, stain_of
from fenceproof.machine.state.tables import Unwritten
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.disjunctions import any_of, chosen
from fenceproof.terms.rewrite import restrict, shuffled, truth_of_mask
from fenceproof.terms.term import Value, is_approximate, is_concrete, is_varying, size_of, thread_values

_LARGEST = 2000  # atoms; a larger stain is taken to hold


@handles(Stain)
def stain(turn: Turn, effect: Stain) -> None:
    if effect.choice is None:
        found = stain_of(turn, effect.sources)
    else:
        first, second = (stain_of(turn, [slot]) for slot in effect.sources)
        found = chosen(turn.values[effect.choice], first, second)
    if not isinstance(found, int) and (effect.choice is not None or turn.guard != 1):
        found = found if may_be_stained(turn, found) else 0
    if effect.in_warp and found != 0:
        found = _from_other_lanes(turn, found, effect.lanes)
    for slot in map(turn.run.program.stains.__getitem__, effect.results):
        result = chosen(turn.predicate(), found, turn.values[slot])
        turn.values[slot] = result if size_of(result) < _LARGEST else 1


def _from_other_lanes(turn: Turn, own: Value, lane_operands: tuple[Slot, ...]) -> Value:
    threads, opcode = turn.run.threads, turn.node.instruction.opcode
    found = t.both(truth_of_mask(turn.lanes, threads), t.both(turn.guard, own))

    def moved(value: Value, lanes: Iterable[int]) -> Value:
        return shuffled(value, tuple(min(i - i % WARP + lane, threads - 1) for i, lane in enumerate(lanes)))

    operands = [turn.facts.settle(turn.unsigned(slot)) for slot in lane_operands]
    if operands and not (is_varying(operands[0]) or is_approximate(operands[0])):
        operands[0] = turn.path.value(t.mod(operands[0], WARP))
    if operands and all(map(is_concrete, operands)):
        rows = zip(*(thread_values(operand, threads) for operand in operands), strict=True)
        return moved(found, (lanes_read(opcode, b, c)[i % WARP] for i, (b, c) in enumerate(rows)))
    for bit in range(5):
        found = any_of([found, moved(found, (i % WARP ^ 1 << bit for i in range(threads)))])
    return restrict(found, turn.lanes)


@handles(Inspect)
def inspect(turn: Turn, effect: Inspect) -> None:
    if not may_be_stained(turn, found := stain_of(turn, effect.sources)):
        return
    stained, users = turn.run.precision.stained, turn.run.program.slice.stains.users
    for value in [
        value for value in turn.state.unwritten if value.read in stained and effect.user in users(value.read)
    ]:
        if effect.steers or any(map(turn.is_used, value.read.writes)):
            blame_read(turn, value.read, found)
        elif not effect.is_followed:
            del turn.state.unwritten[value]
            turn.state.unwritten[Unwritten(value.read, value.cta, None)] = None


def enter_pass(turn: Turn, loop: Loop) -> None:
    """A pass takes the stains that a loop carries to be those of its first iterations."""
    for slot, before in turn.run.program.carried_stains.get(loop, {}).items():
        turn.values[before] = turn.values[slot]


def check_pass(turn: Turn, loop: Loop) -> None:
    """The next iteration comes to steps that this pass has taken already."""
    carried = turn.run.program.carried_stains.get(loop, {})
    for slot in filter(carried.__contains__, turn.run.program.live(turn.group.pc)):
        if may_be_stained(turn, spread := t.both(turn.values[slot], t.negate(turn.values[carried[slot]]))):
            for value in (value for value in turn.state.unwritten if value.read in turn.run.precision.stained):
                blame_read(turn, value.read, spread)
    for value in turn.state.unwritten:
        if value.threads is None and not turn.run.program.slice.outlets[value.read].isdisjoint(loop.nodes):
            blame_read(turn, value.read, 1)
