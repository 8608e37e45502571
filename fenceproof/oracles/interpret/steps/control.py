"""Branches and exits."""

from __future__ import annotations

from fenceproof.launch.types import EARLIER_LAUNCH
from fenceproof.oracles.interpret.lanes import partition
from fenceproof.oracles.interpret.lifetimes import leave
from fenceproof.oracles.interpret.program import Op, Text, assign, decodes
from fenceproof.oracles.interpret.state import Machine, Warp
from fenceproof.oracles.interpret.steps.barriers import release_after_exit
from fenceproof.ptx.operands import names


class Trap(Exception):
    """The launch ends."""


@decodes("bra")
def branch(text: Text) -> Op:
    (label,) = names(text.operands)
    return Op(jump=lambda warp, lanes: [(lanes, text.program.target(label))])


@decodes("brx")
def branch_by_index(text: Text) -> Op:
    index, program = text.register(text.operands[0]), text.program
    labels = program.kernel.branch_targets[next(names(text.operands[1:]))]

    def jump(warp: Warp, lanes: int) -> list[tuple[int, int]]:
        choices = partition(lanes, warp.registers[index])
        if any(choice >= len(labels) for _, (choice,) in choices):
            raise Trap
        return [(group, program.target(labels[choice])) for group, (choice,) in choices]

    return Op(jump=jump)


@decodes("ret", "exit")
def exit_thread(text: Text) -> Op:
    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        leave(machine, warp, lanes, text.instruction)
        release_after_exit(machine, warp)
        return lanes

    return Op(run=run)


@decodes("griddepcontrol.wait")
def wait_for_earlier_launch(text: Text) -> Op:
    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        column = machine.world.agent(EARLIER_LAUNCH)
        warp.update(lanes, lambda view: view.knowing(view.clock.learn(column, 1, 1)))
        return lanes

    return Op(run=run)


@decodes("call")
def call(text: Text) -> Op:
    """All other calls are inlined."""
    callees = set(names(text.operands))
    if "__assertfail" in callees:
        return trap(text)
    if "vprintf" not in callees:
        raise text.unknown()
    return assign([], [])


@decodes("trap", "brkpt")
def trap(text: Text) -> Op:
    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        raise Trap

    return Op(run=run, traps=True)
