"""What every format is given: results, with what a project has accepted of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from fenceproof.errors import InputError
from fenceproof.launch.demangle import short_name
from fenceproof.report.sources import Sources
from fenceproof.results import Finding, KernelResult, Reason, Verdict

Outcome = Verdict | Literal["accepted"]
UNFINISHED = Reason(
    "every error is accepted, but the search did not go on to its end, so there may be others",
    remedy='repair the accepted errors, or set `accept = "bounded"` for this kernel',
)


@dataclass(frozen=True)
class Entry:
    result: KernelResult
    ptx_text: str | None = None
    accepted: Mapping[int, str] = field(default_factory=dict)  # the baseline's reasons, by index of the finding
    accept_bounded: bool = False
    cached: bool = False

    @cached_property
    def name(self) -> str:
        return short_name(self.result.name)

    @cached_property
    def sources(self) -> Sources:
        return Sources(self.result.file, self.ptx_text)

    def findings(self) -> Iterator[tuple[Finding, str | None]]:
        """Each finding, with the reason why it is accepted, if it is."""
        return ((finding, self.accepted.get(index)) for index, finding in enumerate(self.result.findings))

    @property
    def open_findings(self) -> list[Finding]:
        return [finding for finding, excuse in self.findings() if excuse is None]

    @property
    def outcome(self) -> Outcome:
        """The verdict once accepted errors are set aside. They excuse only themselves, never what was not searched."""
        if self.result.verdict != "violated" or not self.accepted:
            return self.result.verdict
        if any(finding.severity == "error" for finding in self.open_findings):
            return "violated"
        return "accepted" if self.result.exhaustive else "bounded"

    @property
    def reasons(self) -> tuple[Reason, ...]:
        unfinished = self.result.verdict == "violated" and self.outcome == "bounded"
        return (UNFINISHED, *self.result.reasons) if unfinished else self.result.reasons

    @property
    def is_whole(self) -> bool:
        """Whether the search went on to its end."""
        return self.result.verdict == "proved" or self.result.exhaustive

    @property
    def passed(self) -> bool:
        return self.outcome in ("proved", "accepted") or (self.outcome == "bounded" and self.accept_bounded)


@dataclass(frozen=True)
class Report:
    entries: Sequence[Entry]
    failures: Sequence[InputError] = ()  # inputs that gave no result
    notices: Sequence[str] = ()  # about the run as a whole
    color: bool = False
    verbose: bool = False  # as text, it gives the time of each pass too

    @property
    def exit_status(self) -> int:
        if self.failures:
            return 2
        if any(entry.outcome == "violated" for entry in self.entries):
            return 1
        return 0 if all(entry.passed for entry in self.entries) else 3
