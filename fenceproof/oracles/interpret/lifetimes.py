"""When a CTA's memory and its mbarriers may be used: after they begin, and before they end."""

from __future__ import annotations

from collections.abc import Iterable

from fenceproof.oracles.interpret.clocks import EXEC, EXEC_ROWS, Clock, Mark
from fenceproof.oracles.interpret.lanes import WARP, is_single
from fenceproof.oracles.interpret.shadow import Slot
from fenceproof.oracles.interpret.state import Barrier, Machine, Warp
from fenceproof.ptx.syntax import Instruction

BARRIER_BYTES = 0xFF


def not_before(clock: Clock, row: int, marks: Iterable[Mark], first: int = -1, lanes: int = 0) -> list[Mark]:
    """The marks that some of `lanes`, which hold `clock` and start at column `first`, do not know."""
    own = lanes if is_single(lanes) else 0
    return [m for m in marks if clock.unseen(row, m.first, m.lanes, m.time) & ~(own if m.first == first else 0)]


def keep_alive(machine: Machine, owner: int, user: int, mark: Mark, clock: Clock, rule: str = "") -> None:
    """`mark`, made by CTA `user` with the knowledge `clock`, needs CTA `owner` to be running."""
    cta, warps = machine.ctas[owner], machine.warps_of(owner)
    if owner != user and not clock.table[EXEC, warps[0].first : warps[-1].first + WARP].any():
        kind = "barrier-init" if mark.instruction.opcode.startswith("mbarrier") else "data-race"
        machine.log.report(kind, [mark.instruction], f"CTA {owner} may not have started")
    cta.users[mark.first, mark.lanes, mark.instruction, rule] = mark.time
    if not cta.live_warps:
        _check_exit(machine, owner)


def leave(machine: Machine, warp: Warp, lanes: int, instruction: Instruction) -> None:
    cta = machine.ctas[warp.cta]
    cluster, past = machine.clusters[warp.cta // machine.world.cluster_size], warp.publish(lanes, warp.now(lanes))
    past = past.only(EXEC_ROWS)
    cta.farewell = past.join(cta.farewell)
    # The cluster barrier waits for an exit as it does for an arrival.
    if lanes & cluster.arrived.get(warp.index, 0):
        cluster.departed = past.join(cluster.departed)
    else:
        cluster.gathered = past.join(cluster.gathered)
    cta.exits |= {instruction}
    warp.live &= ~lanes
    warp.strayed |= lanes & warp.worked_alone
    cta.live_warps -= not warp.live
    if not cta.live_warps:
        _check_exit(machine, warp.cta)
        _check_warpgroups(machine, warp.cta)


def _check_warpgroups(machine: Machine, cta: int) -> None:
    """The four warps must have run the instructions of a warpgroup equally often."""
    warps = machine.warps_of(cta)
    for warp in warps:
        siblings = warps[warp.rank - warp.rank % 4 :][:4]
        for name, (runs, last) in warp.for_warpgroup.items():
            if len(siblings) < 4 or any(other.for_warpgroup.get(name, (0,))[0] < runs for other in siblings):
                machine.log.report("divergence", [last], f"only some warps of a warpgroup run `{name}`")


def _check_exit(machine: Machine, index: int) -> None:
    cta = machine.ctas[index]
    assert cta.farewell
    for (first, lanes, instruction, rule), time in cta.users.items():
        if cta.farewell.unseen(EXEC, first, lanes, time):
            message = f"CTA {index} can exit while line {instruction.line} still uses its memory"
            machine.log.report("early-exit", [instruction, *cta.exits], message, rule)
    cta.users.clear()
    for _, instruction in cta.allocations.values():
        machine.log.report("early-exit", [instruction, *cta.exits], f"CTA {index} exits with tensor memory allocated")


def still_in_use(barrier: Barrier, clock: Clock, first: int, lanes: int) -> list[Instruction]:
    uses = (*barrier.parts[0], *barrier.parts[1], *barrier.waits)
    return [mark.instruction for mark in not_before(clock, EXEC, uses, first, lanes)]


def end_barrier(machine: Machine, cta: int, offset: int, instruction: Instruction) -> None:
    owner = machine.ctas[cta]
    owner.barriers[offset] = owner.barriers[offset]._replace(ended_by=instruction)
    owner.control |= BARRIER_BYTES << offset


def overwrite_barrier(machine: Machine, slot: Slot, offset: int, clock: Clock, lane: int) -> None:
    """An ordinary access has met the bytes of an `mbarrier.init`."""
    barrier, instruction = machine.ctas[slot.memory.cta].barriers.get(offset), slot.access.instruction
    if barrier is None or barrier.ended_by:
        return
    uses = still_in_use(barrier, clock, slot.first, 1 << lane)
    sites, message = [instruction, barrier.init.instruction, *uses], "an ordinary access touches a valid mbarrier"
    machine.log.report("barrier-init", sites, message, "" if uses else "idle-barrier-reused")
    if slot.access.writes:
        end_barrier(machine, slot.memory.cta, offset, instruction)
