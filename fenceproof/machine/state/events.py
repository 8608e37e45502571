"""What a step reports: events for a schedule, violations, and requests to whoever drives the run."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from msgspec import Struct

from fenceproof.analyze import Precision
from fenceproof.analyze.flow import Node
from fenceproof.isa.effects import Unit
from fenceproof.terms.facts import Contradiction
from fenceproof.terms.rewrite import members

UNIT_NAMES = {
    Unit.CP_ASYNC: "cp.async",
    Unit.BULK_READ: "bulk copy",
    Unit.BULK_WRITE: "bulk copy",
    Unit.WGMMA: "wgmma",
    Unit.TC_PIPE: "tcgen05",
    Unit.TC_LOAD: "tcgen05",
    Unit.TC_STORE: "tcgen05",
}


class Event(Struct, frozen=True, eq=False):
    node: Node
    cta: int
    lanes: int
    text: str  # without its subject: "arrives on `full[0]`"
    unit: Unit = Unit.NONE  # of the asynchronous operation whose effect this is
    token: int = 0
    barrier: str = ""
    phase: int | None = None
    gives: Hashable = None  # a channel into which it releases
    takes: tuple[Hashable, ...] = ()  # channels from which it acquires
    reads_from: tuple[int, ...] = ()
    pinned: bool = False  # its place among such events is part of the witness
    counts: bool = False  # it only says that its instruction ran once more
    previous: Event | None = None

    def history(self) -> Iterator[Event]:
        event: Event | None = self
        while event is not None:
            yield event
            event = event.previous


class Violation(Struct, frozen=True, eq=False):
    kind: str
    message: str
    events: tuple[Event, ...]  # where it shows, then the earlier event that it clashes with, then others
    notes: tuple[str, ...] = ()
    fix: str = ""
    rule: str = ""
    reverse: bool = False  # the harm shows when the first event overtakes the second


class Fault(Exception):
    """A violation after which the run means nothing."""

    def __init__(self, violation: Violation) -> None:
        self.violation = violation


class StartOver(Exception):
    """The search has relied on something about a ring, or about who asks for a fact, that does not hold."""


class TooCoarse(Exception):
    """The run cannot go on without more precision. Only a `Driver` grants it."""

    def __init__(self, needed: Precision) -> None:
        self.needed = needed


class Apart(Exception):
    """These lanes must take the step on their own, since their address lies in another memory than the others'."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes


class Postponed(Exception):
    """A step is wrong already, but waits so that its finding can name the event that should have come first."""


class Trapped(Contradiction):
    """The launch ends, so the path is not followed."""


class FailedPoll(Exception):
    """A poll was taken to succeed, but nothing can make it."""


class UnknownBox(Exception):
    """A tensor map's size must be inferred before the run can go on."""

    def __init__(self, key: Hashable, line: int) -> None:
        self.key, self.line = key, line


class SurveyChanged(Exception):
    """A barrier's bytes turn out to need counting, so the survey of boxes must start again."""


class Choice(Exception):
    """The running group's step has several outcomes, whatever the inputs."""

    def __init__(self, outcomes: int) -> None:
        self.outcomes = outcomes


def describe_threads(lanes: int) -> str:
    threads = members(lanes)
    if len(threads) == 1:
        return f"thread {threads[0]}"
    warps = sorted({thread // 32 for thread in threads})
    if len(threads) == 32 * len(warps):
        return f"warp {warps[0]}" if len(warps) == 1 else f"warps {describe_numbers(warps)}"
    return f"threads {describe_numbers(list(threads))}"


def describe_numbers(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ", ".join(words if len(words) <= 4 else [*words[:3], "...", words[-1]])
