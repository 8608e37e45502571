"""What a judge says about a program, and when several answers cannot all be right."""

from dataclasses import dataclass

# What docs/exact.md lists as its limits: loops that it cannot unroll, and instructions and pointers that it lacks.
EXACT_LIMITS = ("bounded", "unknown; the exact engine does not know", "unknown; the exact engine cannot follow")
# Neither engine follows the values of a flag that is accessed with two sizes.
MIXED_SIZES = "unknown; a flag is accessed with two different sizes"


@dataclass(frozen=True)
class Answer:
    error: bool | None  # None: undecided
    detail: str
    seconds: float = 0.0
    unconfirmed: str = ""  # why the interpreter rejects one of the engine's errors
    crashed: bool = False
    sampled: bool = False  # only some runs were tried, so an error may have been missed
    assumed_away: bool = False  # the error is one that a proof may exclude by a printed assumption

    @property
    def binds(self):
        """Whether the opposite answer is wrong."""
        return not self.assumed_away if self.error else self.error is False and not self.sampled


def faults(answers):
    """What is wrong among the answers of several judges; empty if they agree."""
    found = [f"{judge} is not confirmed" for judge, answer in answers.items() if answer.unconfirmed]
    found += [f"{judge} crashes" for judge, answer in answers.items() if answer.crashed]
    binding = {judge: answer.error for judge, answer in answers.items() if answer.binds}
    if len(set(binding.values())) > 1:
        found.append("error only for " + ", ".join(judge for judge, error in binding.items() if error))
    return found


def undecided(answers):
    silent = {judge: answer for judge, answer in answers.items() if answer.error is None and not answer.crashed}
    if "fast" in silent and silent["fast"].detail == MIXED_SIZES:
        return []
    excused = {"exact"} if "exact" in silent and silent["exact"].detail.startswith(EXACT_LIMITS) else set()
    return [f"{judge} is undecided" for judge in silent if judge not in excused]
