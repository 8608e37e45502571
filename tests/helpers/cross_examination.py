"""Runs a kernel in the interpreter on random launches, data and schedules. An error refutes a proof."""

import re
import time
from dataclasses import dataclass, field, replace
from itertools import product, repeat
from random import Random

from fenceproof.analyze import Kernel
from fenceproof.errors import Undecided
from fenceproof.oracles import interpret
from fenceproof.oracles.interpret.schedule import Policy
from fenceproof.prove.sampling import Sampler

SIZES = (0, 1, 2, 3, 5, 8, 16, 33, 64, 100, 128, 200, 256, 384, 520)

# What a proof may say that it assumes, and the fault of an input that breaks that. Such a run goes on.
ASSUMED = {
    "aligned and in bounds": "an address in unnamed global memory",
    "no store has a negative coordinate": "a tensor store has a negative coordinate",
}
BOXES_APART = "the boxes of different tensor stores do not overlap"


@dataclass
class Examined:
    finished: int = 0  # runs that came to their end
    cut: int = 0  # and those that ran out of time, waited for another device, or were refused
    outside: int = 0  # finished runs whose input broke an assumption that the proof prints
    errors: list = field(default_factory=list)


def is_assumed_away(violation, tensor_stores, assumptions):
    said = "\n".join(assumptions)
    if violation.kind == "data-race" and "in the tensor of" in violation.message and BOXES_APART in said:
        return tensor_stores.issuperset(violation.lines)
    return any(claim in said and fault in violation.message for claim, fault in ASSUMED.items())


def examine(kernel, launch, model, maps, seeds, seconds=float("inf"), assumptions=()):
    """`maps` and `assumptions` are those of the proof. Each run gets `seconds`."""
    stores = {i.line for i in kernel.instructions if re.match(r"cp\.async\.bulk\.tensor\.\dd\.global", i.opcode)}

    def is_error(violation):
        is_sure = violation.severity == "error" and not violation.doubtful
        return is_sure and not is_assumed_away(violation, stores, assumptions)

    sampler, examined = Sampler(Kernel(kernel, launch)), Examined()
    # A proof assumes, and says, that something outside the launch ends these waits. Here nothing does.
    foreign = {node.instruction.line for node in sampler.kernel.foreign_reads}
    for seed in seeds:
        dice = Random(seed)
        sizes = dice.sample(SIZES, dice.choice((1, 1, 3, len(SIZES))))
        style = dice.choice((None, "small", "small", "rising", "noise"))
        sample = sampler.draw(map(dice.choice, repeat(sizes)), style, dice.choice((2, 7, 100)), dice)
        if "global" in sampler.kernel.read_strongly:  # a CTA alone would wait for the others for ever
            sample = replace(sample, clusters=tuple(product(*map(range, sample.grid))))
        witness = replace(sampler.witness(sample), tensor_maps=dict(maps))
        random_order = dice.random() < 0.3
        policy = Policy(
            reluctant=dice.random() < 0.5, backwards=dice.random() < 0.5, seed=seed if random_order else None
        )
        try:
            seen = interpret.run(
                kernel, launch, model, witness, time.monotonic() + seconds, policy, is_error, sample.data
            )
        except Undecided:
            examined.cut += 1
            continue
        if any(v.kind == "deadlock" and foreign.intersection(v.lines) for v in seen):
            examined.cut += 1
            continue
        examined.finished += 1
        examined.outside += any(is_assumed_away(v, stores, assumptions) for v in seen)
        if errors := [f"seed {seed}: {v.kind} at {list(v.lines)}: {v.message}" for v in seen if is_error(v)]:
            examined.errors += errors
            break
    return examined
