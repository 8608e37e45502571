"""What a run sees go wrong."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable

from msgspec import Struct

from fenceproof.model import Model, Ruling
from fenceproof.ptx.syntax import Instruction

RACES = frozenset({"proxy-race", "data-race", "scope-race"})


class Violation(Struct, frozen=True):
    kind: str
    severity: Ruling
    lines: tuple[int, ...]  # of the instructions that take part; the first is where it shows
    message: str
    rule: str = ""  # the model's pattern, if one decided the severity
    doubtful: bool = False  # one run cannot tell whether the excuse holds, so it may well be an error


class Stop(Exception):
    """Ends a run, because it has seen what it was for or cannot go on."""


class Log:
    """Keeps each violation once, and raises `Stop` at the first that is `wanted`."""

    def __init__(
        self, model: Model, wanted: Callable[[Violation], bool] | None = None, lines: Container[int] | None = None
    ) -> None:
        self.lines = lines  # if given, races in global memory are sought only at these
        self._model, self._wanted = model, wanted
        self._seen: dict[tuple[str, tuple[int, ...], str, bool], Violation] = {}
        self.found: Violation | None = None

    def report(
        self, kind: str, sites: Iterable[Instruction], message: str, rule: str = "", doubtful: bool = False
    ) -> None:
        severity: Ruling = self._model.rulings[rule] if rule else "fine" if doubtful else "error"
        if severity == "fine" and not doubtful:
            return
        first, *others = (site.line for site in sites)
        lines = (first, *sorted(set(others) - {first}))
        violation = Violation(kind, severity, lines, message, rule, doubtful)
        self._seen.setdefault((kind, lines, rule, doubtful), violation)
        if self._wanted and self._wanted(violation):
            self.found = violation
            raise Stop

    def violations(self) -> list[Violation]:
        """Errors and warnings. A read that only came too early is a race, and not also `uninitialized`."""
        seen = [violation for violation in self._seen.values() if violation.severity != "fine"]
        racing = {line for v in seen if v.kind in RACES and v.severity == "error" for line in v.lines}
        return [v for v in seen if v.kind != "uninitialized" or v.lines[0] not in racing]
