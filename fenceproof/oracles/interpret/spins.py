"""Tells a wait that is retried until it succeeds from one whose failure leads somewhere."""

from __future__ import annotations

from fenceproof.oracles.interpret.lanes import at
from fenceproof.oracles.interpret.program import Program
from fenceproof.oracles.interpret.state import Warp

RETRIES = 256  # a loop that is still trying after this many failures counts as a spin
STEPS = 200  # between two tries


def is_spin(program: Program, warp: Warp, lane: int, position: int, result: int, watched: tuple[int, ...]) -> bool:
    """Whether `lane`, when the wait at `position` gives false, only ever comes back to the same wait, or traps."""
    trial = warp.copy()
    trial.registers, trial.live = [at(value, lane) for value in warp.registers], 1 << lane
    operands, before = [trial.registers[register] for register in watched], None
    for _ in range(RETRIES):
        trial.registers[result] = 0
        stop = _coast(program, trial, position + 1)
        if stop != position or not program.ops[position].enabled(trial, trial.live):
            return program.ops[stop].traps
        if operands != [trial.registers[register] for register in watched]:
            return False
        if trial.registers == before:
            break
        before = trial.registers.copy()
    return True


def _coast(program: Program, warp: Warp, position: int) -> int:
    """Runs one lane up to its next instruction that does more than compute or branch."""
    for _ in range(STEPS):
        op = program.ops[position]
        if not op.enabled(warp, warp.live):
            position += 1
        elif op.compute:
            op.compute(warp, warp.live)
            position += 1
        elif op.jump:
            ((_, position),) = op.jump(warp, warp.live)
        else:
            break
    return position
