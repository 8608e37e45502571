"""One fair run of a witness."""

from __future__ import annotations

import time
from dataclasses import dataclass

from fenceproof.errors import Undecided
from fenceproof.interpret import phases, stepping
from fenceproof.interpret.pins import Pins
from fenceproof.interpret.program import Op, Program
from fenceproof.interpret.state import Warp
from fenceproof.interpret.steps.control import Trap
from fenceproof.interpret.violations import Log, Stop
from fenceproof.interpret.world import World
from fenceproof.results import Step

QUANTUM = 500  # steps of one warp before the next has its turn


@dataclass(frozen=True, slots=True)
class Policy:
    """How to settle what the witness leaves open. Every choice is one that the hardware may make."""

    pinned: bool = True
    reluctant: bool = False  # a wait outside a spin returns false at its first try
    backwards: bool = False  # the last warp goes first, and copies land as late as they can


class Run:
    def __init__(self, program: Program, world: World, log: Log, policy: Policy, deadline: float) -> None:
        self.program, self.policy, self.deadline = program, policy, deadline
        self.machine = stepping.start(program, world, log)
        self.pins = Pins(program, world.witness.order if policy.pinned else ())
        if any(step.reads_from for step in self.pins.order):
            self.machine.history = {}
        self.impossible: Step | None = None  # the pinned step that could never get its turn
        self.trapped = False

    def finish(self) -> None:
        machine = self.machine
        warps = machine.warps[::-1] if self.policy.backwards else machine.warps
        try:
            while True:
                moved = False
                for warp in warps:
                    if time.monotonic() > self.deadline:
                        raise Undecided("the interpreter ran out of time")
                    moved |= self._advance(warp)
                    moved |= not self.policy.backwards and self._land()
                if moved or self._land():
                    continue
                if not (step := self.pins.give_up()):
                    break
                self.impossible = step
            stepping.report_stuck(self.program, machine)
        except Trap:
            self.trapped = True
        except Stop:
            pass

    def _land(self) -> bool:
        machine, landed = self.machine, False
        while machine.flights and (ready := [f for f in phases.can_land(machine) if not self.pins.holds(f)]):
            for flight in ready:
                phases.land(machine, flight)
                self.pins.advance(machine)
            landed = True
        return landed

    def _advance(self, warp: Warp) -> bool:
        """The lanes that are furthest behind go first, so that those which parted come together again."""
        ops, strands, resting, moved = self.program.ops, warp.strands, 0, False
        for _ in range(QUANTUM):
            position = min((at for at, lanes in strands.items() if lanes & ~resting), default=None)
            if position is None:
                break
            op = ops[position]
            if not op.run:
                stepping.coast(self.program, warp, position, strands[position] & ~resting)
                moved = True
                continue
            lanes = strands[position] & ~(0 if op.gathers else resting)
            active = stepping.skip_disabled(self.machine, op, warp, position, lanes)
            retries = op.polls and stepping.tries(self.machine, warp, position, active)
            done = active and self._execute(op, warp, position, active)
            moved |= bool(done or active != lanes)
            resting = resting & ~done | (active if retries else active & ~done)
        return moved

    def _execute(self, op: Op, warp: Warp, position: int, lanes: int) -> int:
        machine, pins = self.machine, self.pins
        machine.fail_poll = self.policy.reluctant and not stepping.tries(machine, warp, position, lanes)
        if op not in pins.sites or pins.turn >= pins.end:
            return stepping.execute(machine, op, warp, position, lanes)
        allowed, occurrences = pins.admit(machine, op, warp, lanes)
        done = allowed and stepping.execute(machine, op, warp, position, allowed)
        pins.ran(machine, op, warp, done, occurrences)
        return done
