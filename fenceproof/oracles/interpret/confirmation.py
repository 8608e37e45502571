"""Runs a witness, and checks a finding against what the run shows."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from functools import lru_cache

from msgspec import Struct

from fenceproof.errors import Undecided
from fenceproof.launch.samples import Data
from fenceproof.launch.types import Launch, ParamKey
from fenceproof.model import Model
from fenceproof.oracles.interpret.program import Program
from fenceproof.oracles.interpret.schedule import Policy, Run
from fenceproof.oracles.interpret.steps.tensormaps import Undescribed
from fenceproof.oracles.interpret.violations import RACES, Log, Violation
from fenceproof.oracles.interpret.watches import Lack, OutsideSignal, OutsideWait, Registers, Watch
from fenceproof.oracles.interpret.world import World
from fenceproof.ptx.syntax import Function
from fenceproof.results import Finding, Witness

# One fault can fairly go by any name of its family.
FAMILIES = (
    RACES | {"uninitialized", "barrier-init"},
    frozenset({"arrival-mismatch", "tx-mismatch", "phase-race", "deadlock", "divergence", "barrier-init"}),
)
ATTEMPTS = (
    Policy(),
    Policy(reluctant=True, stale_reads=False),
    Policy(backwards=True, stale_reads=False),
    Policy(pinned=False),
    Policy(pinned=False, reluctant=True, backwards=True),
)
RANDOM_ATTEMPTS = (
    *(Policy(seed % 3 < 2, reluctant=seed % 4 > 1, seed=seed) for seed in range(120)),
    *(Policy(seed % 3 < 2, fickle=True, seed=seed) for seed in range(60)),
)
RANDOM_STEPS = 60_000  # no further random attempt starts once all attempts together took this many steps
TIME_LIMIT = 120.0  # seconds, where the caller sets no deadline


class Confirmation(Struct, frozen=True):
    confirmed: bool
    detail: str


@lru_cache(maxsize=2)
def decoded(kernel: Function) -> Program:
    return Program(kernel)


def _watch_for(finding: Finding) -> Watch | None:
    if finding.rule.startswith("outside-"):
        access, flag = (site.ptx_line for site in finding.sites[:2])
        lack: Lack = "barrier" if finding.kind == "data-race" else "scope" if "below-sys" in finding.rule else "order"
        return (OutsideWait if finding.rule.startswith("outside-flag") else OutsideSignal)(flag, access, lack)
    return Registers() if finding.kind == "register-race" else None


def run(
    kernel: Function,
    launch: Launch,
    model: Model,
    witness: Witness,
    deadline: float = math.inf,
    policy: Policy = ATTEMPTS[0],
    until: Callable[[Violation], bool] | None = None,
    data: Mapping[ParamKey, Data] | None = None,
) -> list[Violation]:
    """The errors and warnings of one run, up to one that `until` picks. Raises `Undecided` if it cannot run."""
    log = Log(model, until)
    Run(decoded(kernel), World(kernel, launch, model, witness, data), log, policy, deadline).finish()
    return log.violations()


def _shows(finding: Finding, violation: Violation) -> bool:
    kinds = {finding.kind, violation.kind}
    return (
        (len(kinds) == 1 or any(kinds <= family for family in FAMILIES))
        and (violation.severity in ("error", finding.severity) or violation.doubtful)
        and any(site.ptx_line in violation.lines for site in finding.sites)
    )


def confirm(
    kernel: Function,
    launch: Launch,
    model: Model,
    finding: Finding,
    deadline: float | None = None,
    thorough: bool = True,
) -> Confirmation:
    """Whether the finding's witness leads to a violation of the same family, at one of the same sites."""
    if finding.witness is None:
        return Confirmation(False, "the finding has no witness")
    deadline = time.monotonic() + TIME_LIMIT if deadline is None else deadline
    notes: list[str] = []
    steps, watch = 0, _watch_for(finding)
    program, watch = (Program(kernel, watch.before), watch) if watch else (decoded(kernel), Watch())
    try:
        for policy in (*ATTEMPTS, *RANDOM_ATTEMPTS):
            if (policy.seed is not None or not thorough) and steps > RANDOM_STEPS // (1 if thorough else 10):
                break
            log = Log(model, lambda violation: _shows(finding, violation), {site.ptx_line for site in finding.sites})
            attempt = Run(program, World(kernel, launch, model, finding.witness), log, policy, deadline)
            watch.start()
            try:
                attempt.finish(watch.unblock)
            except Undescribed as reason:  # another schedule may come to the fault before it needs that map
                notes = notes or [_said(reason)]
            steps += attempt.steps
            if log.found:
                return Confirmation(True, "; ".join([f"{log.found.kind}: {log.found.message}", *_caveats(attempt)]))
            # Another error may have ended the run too soon, so this witness is worth more schedules.
            thorough |= any(other.severity == "error" and not other.doubtful for other in log.violations())
            if not notes:
                seen = ", ".join(f"{v.kind} ({v.severity}) at lines {list(v.lines)}" for v in log.violations()[:4])
                notes = [f"the run shows {seen or 'no violation'}", *_caveats(attempt)]
    except Undecided as reason:
        notes.append(_said(reason))
    return Confirmation(False, "; ".join(notes))


def _said(reason: Undecided) -> str:
    return f"{reason} (line {reason.line})" if reason.line else str(reason)


def _caveats(attempt: Run) -> list[str]:
    caveats = ["the kernel traps"] if attempt.trapped else []
    if step := attempt.impossible:
        what = f"{'the completion of ' * step.completion}line {step.site.ptx_line}, occurrence {step.occurrence}"
        caveats.append(f"the order is impossible from {what}, so the rest ran freely")
    if not attempt.policy.pinned:
        caveats.append("it shows only without the witness's order")
    return caveats
