"""The result of a replay, and its text."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal

from fenceproof.replay.counterexample import Counterexample
from fenceproof.replay.protocol import Tally
from fenceproof.replay.steering import Steering, threads_in_words

Status = Literal["reproduced", "not reproduced", "cannot run"]
EXIT_CODES: dict[Status, int] = {"reproduced": 1, "not reproduced": 0, "cannot run": 3}

_WHY_HIDDEN = {
    "proxy-race": "this GPU may happen to finish the earlier access before the other proxy starts the later one",
    "scope-race": "this GPU may give a narrow fence more reach than PTX promises",
    "barrier-init": "this GPU may happen to finish an `mbarrier.init` before the barrier's first use can start",
    "data-race": "the window may be too narrow on this GPU, or the wrong bytes may not reach global memory",
    "divergence": "the behaviour is undefined, and this GPU with this ptxas may happen to do what was meant",
    "out-of-bounds": "shared memory is allotted in blocks, and an access just past the end may stay inside the last",
    "uninitialized": "the bytes that were read may not reach global memory",
    "early-exit": "the memory of a CTA that has left keeps its contents until another CTA takes it",
    "launch-race": "the two launches may not have overlapped, or the bytes that came early may not reach an output",
    "register-race": "ptxas may see the hazard, and wait or choose other registers",
}
_MOST_NUDGES = 6
_WHY_ELSE = "the delays did not produce the schedule, or its harm did not reach global memory"


@dataclass(frozen=True, slots=True)
class Trial:
    steering: str
    kernel: Tally
    control: Tally | None  # None if there is no repaired kernel; it has no runs where the kernel never failed
    plan: Steering = Steering("none")  # noqa: RUF009
    is_shrunk: bool = False
    is_noisy: bool = False  # in its launch, some steering made the control give wrong bytes too

    @property
    def rate(self) -> float:
        return self.kernel.failures / self.kernel.runs

    @property
    def nudges(self) -> list[str]:
        return [str(nudge) for nudge in self.plan.nudges if not nudge.is_off]

    @property
    def shows_fault(self) -> bool:
        failures = self.kernel.failures - self.kernel.wrong * self.is_noisy
        return failures > 0 and (self.control is None or self.control.failures == 0)


@dataclass(frozen=True, slots=True)
class Outcome:
    counterexample: Counterexample
    device: str = ""
    trials: tuple[Trial, ...] = ()
    refusal: str = ""  # why it cannot run
    notes: tuple[str, ...] = ()
    machine_code: tuple[str, ...] = ()  # what it says about why the fault cannot show

    @property
    def best(self) -> Trial | None:
        shown = [trial for trial in self.trials if trial.shows_fault]
        return max(shown, key=lambda trial: (trial.is_shrunk, trial.rate), default=None)

    @property
    def status(self) -> Status:
        return "reproduced" if self.best else "cannot run" if self.refusal else "not reproduced"


def as_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "schema": 1,
        "kernel": outcome.counterexample.kernel,
        "kind": outcome.counterexample.finding.kind,
        "result": outcome.status,
        "device": outcome.device,
        "steering": outcome.best and outcome.best.steering,
        "reason": outcome.refusal,
        "notes": list(outcome.notes),
        "nudges": outcome.best.nudges if outcome.best else [],
        "machine_code": list(outcome.machine_code),
        "trials": [
            {"steering": each.steering, "kernel": asdict(each.kernel), "control": each.control and asdict(each.control)}
            for each in outcome.trials
        ],
    }


def describe(outcome: Outcome) -> str:
    finding, best = outcome.counterexample.finding, outcome.best
    lines = [f"{outcome.status}: {finding.kind}: {finding.message}"]
    if outcome.status == "cannot run":
        lines.append(f"  {outcome.refusal}")
    elif best is None and outcome.machine_code:
        lines += [f"  In the machine code: {reason}." for reason in outcome.machine_code]
        lines.append("  The finding stands: PTX does not promise that, and another ptxas or GPU need not do it.")
    elif best is None:
        lines.append(f"  The finding stands: {_WHY_HIDDEN.get(finding.kind, _WHY_ELSE)}.")
    else:
        lines += _evidence(best)
    if outcome.trials:
        lines.append(f"  failed runs on the {outcome.device}, by steering:")
        width = max(32, *(len(trial.steering) for trial in outcome.trials))
        for trial in outcome.trials:
            control = f"control {_score(trial.control)}" if trial.control and trial.control.runs else ""
            control = "no control" if trial.control is None else control
            lines.append(f"    {trial.steering:<{width}}{_score(trial.kernel):>14}    {control}".rstrip())
    lines += [f"  note: {note}" for note in outcome.notes]
    # The file may come from anyone, so its text must not drive the terminal.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _score(tally: Tally) -> str:
    return f"{tally.failures} of {tally.runs}"


def _evidence(trial: Trial) -> list[str]:
    tally, lines = trial.kernel, []
    if difference := tally.difference:
        lines.append(
            f"  {tally.wrong} of {tally.runs} runs gave wrong bytes: {difference.bytes} in {difference.buffer}"
        )
        lines.append(f"    at offset {difference.offset}: {difference.actual:#010x}, not {difference.expected:#010x}")
    if tally.hung:
        lines.append(f"  {tally.hung} of {tally.runs} runs hung until the watchdog ended them")
        lines += [f"    {threads_in_words(threads)} waited at PTX line {line}" for line, threads in tally.stuck.items()]
    if tally.trapped:
        lines.append(f"  {tally.trapped} of {tally.runs} runs trapped: {tally.error}")
    if trial.control:
        lines.append(f"  the repaired kernel failed {_score(trial.control)} runs under the same steering")
    if nudges := trial.nudges:
        lines += ["  the steering:", *(f"    {nudge}" for nudge in nudges[:_MOST_NUDGES])]
        lines += [f"    and {len(nudges) - _MOST_NUDGES} more"] * (len(nudges) > _MOST_NUDGES)
    return lines
