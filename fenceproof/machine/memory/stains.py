"""Carries stains from register to register, and asks for them where a value leaves the registers."""

from __future__ import annotations

from functools import reduce

from fenceproof.analyze.flow import Loop
from fenceproof.analyze.stains import Inspect, Stain
from fenceproof.isa.warp import WARP
from fenceproof.machine.handlers import handles
from fenceproof.machine.memory.lifetimes import blame_read
from fenceproof.machine.memory.unwritten import may_be_stained, stain_of
from fenceproof.machine.state.tables import Unwritten
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import restrict, shuffled, truth_of_mask
from fenceproof.terms.term import Value


@handles(Stain)
def stain(turn: Turn, effect: Stain) -> None:
    if effect.choice is None:
        found = stain_of(turn, effect.sources)
    else:
        first, second = (stain_of(turn, [slot]) for slot in effect.sources)
        found = t.either(t.both(chosen := turn.values[effect.choice], first), t.both(t.negate(chosen), second))
    if not isinstance(found, int) and (effect.choice is not None or turn.guard != 1):
        found = found if may_be_stained(turn, found) else 0
    if effect.in_warp and found != 0:
        found = _from_other_lanes(turn, found, effect.lanes)
    for slot in map(turn.run.program.stains.__getitem__, effect.results):
        holds = turn.predicate()
        turn.values[slot] = t.either(t.both(holds, found), t.both(t.negate(holds), turn.values[slot]))


def _from_other_lanes(turn: Turn, own: Value, lanes: tuple[int, ...]) -> Value:
    threads = turn.run.threads
    found = t.both(truth_of_mask(turn.lanes, threads), t.both(turn.guard, own))

    def moved(value: Value, sources: tuple[int, ...]) -> Value:
        return shuffled(value, tuple(min(i - i % WARP + sources[i % WARP], threads - 1) for i in range(threads)))

    if lanes:
        return moved(found, lanes)
    partners = (tuple(lane ^ 1 << bit for lane in range(WARP)) for bit in range(5))
    return restrict(reduce(lambda so_far, each: t.either(so_far, moved(so_far, each)), partners, found), turn.lanes)


@handles(Inspect)
def inspect(turn: Turn, effect: Inspect) -> None:
    if may_be_stained(turn, found := stain_of(turn, effect.sources)):
        users = turn.run.program.slice.stains.users
        _leave(turn, [value for value in turn.state.unwritten if effect.user in users(value.read)], found, effect)


def _leave(turn: Turn, values: list[Unwritten], found: Value, effect: Inspect | None = None) -> None:
    for value in values:
        if (effect and effect.steers) or any(map(turn.is_used, value.read.writes)):
            return blame_read(turn, value.read, found)
        if not (effect and effect.is_followed):
            del turn.state.unwritten[value]
            turn.state.unwritten[Unwritten(value.read, value.cta, None)] = None
    return None


def enter_pass(turn: Turn, loop: Loop) -> None:
    """A pass takes the stains that a loop carries to be those of its first iterations."""
    for slot, before in turn.run.program.carried_stains.get(loop, {}).items():
        turn.values[before] = turn.values[slot]


def check_pass(turn: Turn, loop: Loop) -> None:
    carried = turn.run.program.carried_stains.get(loop, {})
    for slot in filter(carried.__contains__, turn.run.program.live(turn.group.pc)):
        if may_be_stained(turn, spread := t.both(turn.values[slot], t.negate(turn.values[carried[slot]]))):
            _leave(turn, [value for value in turn.state.unwritten if value.threads is not None], spread)
