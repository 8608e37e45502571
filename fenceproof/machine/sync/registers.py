"""Registers: the pool that `setmaxnreg` draws on, and those that a `wgmma` owns."""

from __future__ import annotations

from msgspec.structs import replace

from fenceproof.isa.effects import RegisterCheck, SetRegisters, Unit
from fenceproof.isa.warp import WARP, WARPGROUP, warps_of
from fenceproof.launch.registers import registers_at_launch
from fenceproof.machine.handlers import handles
from fenceproof.machine.state.events import Event, Violation
from fenceproof.machine.state.tables import Registers
from fenceproof.machine.sync.groups import gather_warps, live_lanes, split
from fenceproof.machine.turn import Outcome, Turn

_WARPS = WARPGROUP // WARP
_ISSUES, _WAIT = "starts a `wgmma`, and does not wait for it", "run `wgmma.wait_group` before the register is used"
_MISUSES = {  # the message, what the later and the earlier instruction do, and the remedy
    "reads": ("an accumulator is read while a `wgmma` may still write it", "reads the register", _ISSUES, _WAIT),
    "writes": ("an accumulator is written while a `wgmma` may still use it", "writes the register", _ISSUES, _WAIT),
    "reloads": ("a register of A is written while a `wgmma` may still read it", "writes the register", _ISSUES, _WAIT),
    "unfenced": (
        "a `wgmma` takes a register with no `wgmma.fence` after its last write",
        "starts a `wgmma`",
        "writes the register",
        "run `wgmma.fence` between the write and the `wgmma`",
    ),
}


@handles(RegisterCheck)
def check_registers(turn: Turn, effect: RegisterCheck) -> None:
    message, later, earlier, fix = _MISUSES[effect.use]
    node = next(node for node in turn.run.kernel.flow.all_nodes if node.instruction is effect.earlier)
    last = turn.earlier(turn.threads, lambda event: event.node is node) or Event(node, turn.group.cta, turn.lanes, "")
    events = turn.event(later), replace(last, text=earlier, lanes=turn.lanes, unit=Unit.NONE)
    turn.report(Violation("register-race", message, events, fix=fix))


@handles(SetRegisters)
def set_registers(turn: Turn, effect: SetRegisters) -> Outcome | None:
    if not gather_warps(turn, whole=True):
        return Outcome.BLOCKED
    run, state, cta = turn.run, turn.state, turn.group.cta
    start = registers_at_launch(run.kernel.function, run.threads)
    run.assume(f"each thread starts with {start} registers, the most that the launch bounds allow")
    warps = list(state.registers.get(cta) or [Registers(start)] * (run.width // WARP))
    live, served = live_lanes(run, state, cta), 0
    held = (warps[(lanes.bit_length() - 1) // WARP].each for lanes in warps_of(turn.lanes))
    gives_back = any(each > max(start, effect.count) for each in held)  # another may have needed those first
    for lanes in warps_of(turn.lanes):
        index = (lanes.bit_length() - 1) // WARP
        others = sum(w.each for i, w in enumerate(warps) if i != index and live >> i * WARP & (1 << WARP) - 1)
        if others + effect.count <= start * len(warps):
            warps[index], served = Registers(effect.count, (*warps[index].ahead, turn.node)), served | lanes
    if (served != turn.lanes and any(warp.each > start for warp in warps)) or gives_back:
        run.assume("of two `setmaxnreg.inc` that compete for registers, either may be served first")
    if not served:
        return Outcome.BLOCKED
    if served != turn.lanes:
        split(run, state, turn.group, turn.lanes ^ served)
    for first in range(0, len(warps) - _WARPS + 1, _WARPS):
        if all(warp.ahead for warp in warps[first : first + _WARPS]):
            if len({warp.ahead[0].effect for warp in warps[first : first + _WARPS]}) > 1:
                run.assume("the warps of a warpgroup may give `setmaxnreg` different counts, as libraries do")
            warps[first : first + _WARPS] = [w._replace(ahead=w.ahead[1:]) for w in warps[first : first + _WARPS]]
    state.registers[cta] = tuple(warps)
    state.order.meet(served << cta * run.width)
    state.changes += 1
    return None
