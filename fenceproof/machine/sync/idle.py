"""Threads that exit early as their inputs say. To fork on that would give a path for each set of them.

So they stay, idle: they come to each barrier with the others, and make no access. `Program.presence` says who is not.
"""

from __future__ import annotations

from fenceproof.analyze.early_exits import may_relay_for_its_warp
from fenceproof.isa.bits import truth
from fenceproof.isa.effects import Slot
from fenceproof.machine.state.tables import Group
from fenceproof.machine.sync.optional import splits_no_warp
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.blur import agreeing_threads
from fenceproof.terms.rewrite import partition, restrict
from fenceproof.terms.term import Value

_FEW_CASES = 2  # sets of threads that exit together, of which each is a fork


def stay_idle(turn: Turn, goes_on: Value, insists: bool = False) -> bool:
    """Not if they know, or may learn, of an access that others do not, which their barriers would then hand on."""
    run, state, slot = turn.run, turn.state, turn.run.program.presence
    if not insists and (run.tracing or len(partition(agreeing_threads(goes_on), turn.lanes)) <= _FEW_CASES):
        return False
    others = state.live & run.cta_threads(turn.group.cta)
    if any(others & ~fact.seen and (fact.lanes | fact.seen) & turn.threads for fact in state.cause.facts):
        return False
    if not splits_no_warp(goes_on, turn.lanes) and may_relay_for_its_warp(run.kernel.flow, turn.node):
        return False
    turn.values[slot] = t.both(turn.values[slot], goes_on)
    run.blame.optional.add(turn.node)
    return True


def contribution(turn: Turn, group: Group, slot: Slot, bits: int, in_warps: bool) -> Value:
    """What each thread gives to a shuffle or a vote. An idle one may give anything."""
    value = truth(group.values[slot]) if bits == 1 else group.values[slot]
    presence = restrict(group.values[turn.run.program.presence], group.mask)
    if presence == 1 or (in_warps and splits_no_warp(presence, group.mask)):
        return value
    return t.select(presence, value, turn.fresh(bits, turn.run.thread_ids))
