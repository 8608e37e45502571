"""The interpreter as a judge: every interleaving where there are few enough, else some seeded runs."""

import time
from itertools import product

from differential.answers import Answer
from fenceproof.errors import Undecided
from fenceproof.oracles.interpret import run
from fenceproof.oracles.interpret.explore import explore
from fenceproof.oracles.interpret.schedule import Policy
from fenceproof.results import Value, Witness

STATE_LIMIT = 2_000
FEW_VALUES = 5
SOME_VALUES = (0, 1, 4)  # stand in for a parameter that has more
RUN_SECONDS = 2
POLICIES = (
    Policy(),
    Policy(reluctant=True),
    Policy(backwards=True),
    *(Policy(fickle=seed % 2 == 1, seed=seed) for seed in range(21)),
)
FEW_POLICIES = POLICIES[:7]  # for a warpgroup, or for many values of the parameters


def _is_error(violation):
    return violation.severity == "error"


def _sample(kernel, launch, model, witness, policies):
    for policy in policies:
        seen = run(kernel, launch, model, witness, time.monotonic() + RUN_SECONDS, policy, _is_error)
        if error := next(filter(_is_error, seen), None):
            return error
    return None


def judge(kernel, launch, model, finite):
    ranges = {key: range(p.low, p.high + 1) for key, p in launch.params.items() if not p.buffer}
    large = launch.threads >= 128 or any(len(values) > FEW_VALUES for values in ranges.values())
    ctas, states, runs = tuple((x, 0, 0) for x in range(launch.grid[0])), 0, 0
    exhaustive, policies = finite and not large, FEW_POLICIES if large else POLICIES
    for values in product(*(SOME_VALUES if len(values) > FEW_VALUES else values for values in ranges.values())):
        witness = Witness(launch.grid, ctas, tuple(Value(key, 4, v) for key, v in zip(ranges, values, strict=True)))
        if exhaustive:
            try:
                result = explore(kernel, launch, model, witness, STATE_LIMIT)
                error, states = result.error, states + result.states
            except Undecided:
                exhaustive = False
        if not exhaustive:
            try:
                error, runs = _sample(kernel, launch, model, witness, policies), runs + len(policies)
            except Undecided as reason:
                return Answer(None, str(reason), sampled=True)
        if error:
            detail = f"{error.kind} at {list(error.lines)} with parameters {values}: {error.message}"
            return Answer(True, detail, sampled=not exhaustive)
    return Answer(False, f"{states} states, {runs} single runs", sampled=not exhaustive)
