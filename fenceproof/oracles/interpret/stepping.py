"""Moves the lanes of one warp. Both the scheduler and the explorer are built on it."""

from __future__ import annotations

from fenceproof.oracles.interpret import steps as steps  # registers the instructions
from fenceproof.oracles.interpret.lanes import ALL, restrict
from fenceproof.oracles.interpret.program import Op, Program
from fenceproof.oracles.interpret.state import Machine, Warp
from fenceproof.oracles.interpret.violations import Log
from fenceproof.oracles.interpret.world import World

PATIENCE = 1000  # a poll that is repeated this often while nothing changes is a spin, even if it counts its tries
STRETCH = 5000  # the most register instructions in a row, so that an endless loop cannot hold up the run


def start(program: Program, world: World, log: Log) -> Machine:
    return Machine(world, log, lambda cta, warp: program.registers_of(world, cta, warp), program.flow.outlets)


def coast(program: Program, warp: Warp, position: int, lanes: int) -> None:
    """Computes and branches until the lanes part, meet others, or come to an instruction that does more."""
    ops, strands = program.ops, warp.strands
    warp.move(lanes, position, None)
    for _ in range(STRETCH):
        op = ops[position]
        if op.run:
            break
        active = lanes if op.guard is None else op.enabled(warp, lanes)
        position += 1
        if active and op.compute:
            op.compute(warp, active)
        elif active and op.jump:
            targets = op.jump(warp, active)
            if targets[0][0] == lanes and not strands:
                position = targets[0][1]
                continue
            for group, target in targets:
                strands[target] = strands.get(target, 0) | group
            lanes &= ~active
            break
        if position in strands:
            break
    if lanes:
        strands[position] = strands.get(position, 0) | lanes


def skip_disabled(machine: Machine, op: Op, warp: Warp, position: int, lanes: int) -> int:
    """Moves on the lanes whose guard is false, and gives the others."""
    active = op.enabled(warp, lanes)
    if active != lanes:
        if op.skipped:
            op.skipped(machine, warp, lanes & ~active)
        warp.move(lanes & ~active, position, position + 1)
    return active


def tries(machine: Machine, warp: Warp, position: int, lanes: int) -> int:
    """How often the lanes have polled here since memory last changed."""
    return machine.polls.get((warp.index, position, lanes), ((), 0))[1]


def may_fail(machine: Machine, warp: Warp, position: int, lanes: int) -> bool:
    """A try may fail for no reason, but not for ever, even if the lanes change memory between their tries."""
    asked = machine.asked.get((warp.index, position, lanes), (0, 0))[1]
    return not tries(machine, warp, position, lanes) and asked < PATIENCE


def execute(machine: Machine, op: Op, warp: Warp, position: int, lanes: int) -> int:
    """Gives the lanes that went on. Lanes that would only repeat a poll stay until memory changes."""
    assert op.run
    key, before = (warp.index, position, lanes), None
    if op.polls:
        before = (op.polls(warp), *warp.registers)
        if lanes != ALL:
            before = tuple([value if type(value) is int else restrict(value, lanes) for value in before])
        last, count = machine.polls.get(key, ((), 0))
        count = count if last[:1] == before[:1] else 0
        if last == before or count > PATIENCE:
            return 0
    address, asked = op.asks and restrict(op.asks(warp), lanes), 0
    if op.asks and (earlier := machine.asked.get(key)) and earlier[0] == address:
        asked = earlier[1]
    if asked > PATIENCE:
        return 0
    done = op.run(machine, warp, lanes)
    if done:
        for (reader, load), message in machine.ctas[warp.cta].unwritten_reads.items():
            if reader == warp.index and op.instruction in machine.outlets(load):
                machine.log.report("uninitialized", [load], message)
        if address is not None:
            machine.asked[key] = address, asked + 1
        warp.move(done, position, position + 1 if done & warp.live else None)
        if before and done == lanes and not machine.reads_from and not (op.passed and op.passed(warp, lanes) == lanes):
            machine.polls[key] = before[:1] if op.passed and machine.fail_poll else before, count + 1
    return done


def report_stuck(program: Program, machine: Machine) -> None:
    """Nothing can move any more. Lanes that wait for their own warp are the cause only if no other wait is."""
    blocked = [(warp, program.ops[at], lanes) for warp in machine.warps for at, lanes in sorted(warp.strands.items())]
    everywhere = [op.instruction for _, op, _ in blocked]
    for warp, op, lanes in blocked:
        kind, sites = op.stuck(machine, warp, lanes) if op.stuck else ("deadlock", [])
        if op.gathers and (missing := op.gathers(warp, lanes) & ~lanes):
            late = [program.ops[at] for at, others in warp.strands.items() if others & missing]
            if not any(other.gathers for other in late):
                continue
            kind, sites = "divergence", [other.instruction for other in late]
        machine.log.report(kind, [op.instruction, *sites], f"{warp.name(lanes)} can wait for ever")
    if everywhere:
        machine.log.report("deadlock", everywhere, "no thread can go on", doubtful=True)
