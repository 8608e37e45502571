"""One fair run of a witness."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from fenceproof.errors import Undecided
from fenceproof.oracles.interpret import phases, stepping
from fenceproof.oracles.interpret.pins import Pins
from fenceproof.oracles.interpret.program import Op, Program
from fenceproof.oracles.interpret.state import Flight, Machine, Warp
from fenceproof.oracles.interpret.steps.control import Trap
from fenceproof.oracles.interpret.steps.tensormaps import Undescribed
from fenceproof.oracles.interpret.violations import Log, Stop
from fenceproof.oracles.interpret.world import World
from fenceproof.results import Step

QUANTUM = 500  # steps of one warp before the next has its turn


@dataclass(frozen=True, slots=True)
class Policy:
    """How to settle what the witness leaves open. Every choice is one that the hardware may make."""

    pinned: bool = True
    stale_reads: bool = True  # a pinned read sees the write that the witness names; else the latest
    reluctant: bool = False  # a wait outside a spin returns false at its first try
    fickle: bool = False  # it does so at random; needs a seed
    backwards: bool = False  # the last warp goes first, and copies land as late as they can
    seed: int | None = None  # warps and completions take single steps in a random order


class Run:
    def __init__(self, program: Program, world: World, log: Log, policy: Policy, deadline: float) -> None:
        self.program, self.policy, self.deadline = program, policy, deadline
        self.machine = stepping.start(program, world, log)
        self.pins = Pins(program, world.witness.order if policy.pinned else ())
        if policy.stale_reads and any(step.reads_from for step in self.pins.order):
            self.machine.history = {}
        self.impossible: Step | None = None  # the pinned step that could never get its turn
        self.trapped = False
        self.steps = 0
        self._paces: dict[int, float] = {}
        self._parked: dict[int, Undescribed] = {}  # by warp
        self.machine.pass_invalid = policy.seed is not None and policy.seed % 2 == 1

    def finish(self, unblock: Callable[[Program, Machine], bool] = lambda program, machine: False) -> None:
        machine = self.machine
        dice = None if self.policy.seed is None else Random(self.policy.seed)
        try:
            while True:
                if self._random_step(dice) if dice else self._round():
                    continue
                if unblock(self.program, machine):
                    continue
                if not (step := self.pins.give_up()):
                    break
                self.impossible = step
            for reason in self._parked.values():
                raise reason
            stepping.report_stuck(self.program, machine)
        except Trap:
            self.trapped = True
        except Stop:
            pass

    def _round(self) -> bool:
        moved, backwards = False, self.policy.backwards
        for warp in self.machine.warps[:: -1 if backwards else 1]:
            moved |= self._advance(warp, QUANTUM)
            moved |= not backwards and self._land()
        return moved or self._land()

    def _random_step(self, dice: Random) -> bool:
        """Mostly towards the step whose turn it is, which the others could spoil by running ahead."""
        machine, due = self.machine, self.pins.due_warps() if dice.random() < 0.8 else set()
        flights = [flight for flight in phases.can_land(machine) if not self.pins.holds(flight)]
        choices: list[Warp | Flight] = [*flights, *(warp for warp in machine.warps if warp.live)]

        def rank(choice: Warp | Flight) -> float:
            index = choice.index if isinstance(choice, Warp) else -1
            is_due = isinstance(choice, Warp) and (choice.cta, choice.rank) in due
            # Each warp keeps its pace for a whole run, so that some fall far behind.
            return dice.random() * self._paces.setdefault(index, 30 ** dice.random()) - 100 * is_due

        for choice in sorted(choices, key=rank):
            if isinstance(choice, Flight):
                phases.land(machine, choice)
                self.pins.advance(machine)
                return True
            if self._advance(choice, 1, dice):
                return True
        return False

    def _land(self) -> bool:
        machine, landed = self.machine, False
        while machine.flights and (ready := [f for f in phases.can_land(machine) if not self.pins.holds(f)]):
            for flight in ready:
                phases.land(machine, flight)
                self.pins.advance(machine)
            landed = True
        return landed

    def _advance(self, warp: Warp, budget: int, dice: Random | None = None) -> bool:
        try:
            return warp.index not in self._parked and self._move(warp, budget, dice)
        except Undescribed as reason:
            self._parked[warp.index] = reason
            return True

    def _move(self, warp: Warp, budget: int, dice: Random | None) -> bool:
        """The lanes that are furthest behind go first, so that those which parted come together again."""
        if time.monotonic() > self.deadline:
            raise Undecided("the interpreter ran out of time")
        ops, strands, resting, moved = self.program.ops, warp.strands, 0, False
        while budget and (awake := [at for at, lanes in strands.items() if lanes & ~resting]):
            position = dice.choice(awake) if dice else min(awake)
            op = ops[position]
            if not op.run:
                stepping.coast(self.program, warp, position, strands[position] & ~resting)
                moved, budget = True, budget - 1
                continue
            lanes = strands[position] & ~(0 if op.gathers else resting)
            active = stepping.skip_disabled(self.machine, op, warp, position, lanes)
            retries = op.polls and stepping.tries(self.machine, warp, position, active)
            done = active and self._execute(op, warp, position, active, dice)
            if done or active != lanes:
                moved, budget = True, budget - 1
                self.steps += 1
            resting = resting & ~done | (active if retries else active & ~done)
        return moved

    def _execute(self, op: Op, warp: Warp, position: int, lanes: int, dice: Random | None) -> int:
        machine, pins = self.machine, self.pins
        reluctant = dice.random() < 0.5 if dice and self.policy.fickle else self.policy.reluctant
        machine.fail_poll = reluctant and stepping.may_fail(machine, warp, position, lanes)
        if op not in pins.sites or pins.turn >= pins.end:
            return stepping.execute(machine, op, warp, position, lanes)
        allowed, occurrences = pins.admit(machine, op, warp, lanes)
        done = allowed and stepping.execute(machine, op, warp, position, allowed)
        pins.ran(machine, op, warp, done, occurrences)
        return done
