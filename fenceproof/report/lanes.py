"""Arranges a finding's schedule into lanes, phases and arrows. `diagram.py` draws them."""

from __future__ import annotations

from dataclasses import dataclass

from fenceproof.report.wording import cta_phrase, threads_phrase
from fenceproof.results import Finding, Site, Step

MISSING = {
    "proxy-race": "no proxy fence",
    "data-race": "not ordered",
    "scope-race": "order too weak",
    "barrier-init": "not ordered",
    "phase-race": "not ordered",
    "early-exit": "not ordered",
}


@dataclass(frozen=True, slots=True)
class Lane:
    cta: int
    unit: str  # empty for threads
    threads: frozenset[int]

    @staticmethod
    def of(step: Step) -> Lane:
        return Lane(step.cta, (step.unit or "async unit") if step.completion else "", frozenset(step.threads))

    def within(self, other: Lane) -> bool:
        return (self.cta, self.unit) == (other.cta, other.unit) and self.threads <= other.threads


@dataclass(frozen=True, slots=True)
class Phase:
    number: int | None
    steps: tuple[int, ...]


class Lanes:
    """A lane for each smallest set of threads that a step names. A step of more threads spans all their lanes."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding
        self._actors = [Lane.of(step) for step in finding.schedule]
        distinct = list(dict.fromkeys(self._actors))
        smallest = [lane for lane in distinct if not any(other != lane and other.within(lane) for other in distinct)]
        self.lanes = sorted(smallest, key=lambda lane: (lane.cta, bool(lane.unit), min(lane.threads, default=0)))
        self.of_step = [[at for at, lane in enumerate(self.lanes) if lane.within(actor)] for actor in self._actors]
        self.faulty = self._faulty_steps()

    def title(self, at: int) -> tuple[str, str]:
        """The lane's role is the largest set of threads that acts in it alone."""
        lane = self.lanes[at]
        alone = [actor.threads for actor, lanes in zip(self._actors, self.of_step, strict=True) if lanes == [at]]
        role = max(alone, key=len)
        who, cta = threads_phrase(role), cta_phrase(self.finding, lane.cta)
        return (lane.unit, f"of {who}{cta and ' in '}{cta}") if lane.unit else (who, cta)

    def program_order(self) -> list[tuple[int, int, int]]:
        """Lane, step, and the next step of that lane. Asynchronous operations have no such order."""
        edges = []
        for at, lane in enumerate(self.lanes):
            steps = [number for number, lanes in enumerate(self.of_step) if at in lanes and not lane.unit]
            edges += [(at, steps[k], steps[k + 1]) for k in range(len(steps) - 1)]
        return edges

    def synchronization(self) -> list[tuple[int, int]]:
        """Between different actors; within one, program order says it."""
        return [
            (earlier, number)
            for number, step in enumerate(self.finding.schedule)
            for earlier in step.after
            if 0 <= earlier < number and self._actors[earlier] != self._actors[number]
        ]

    def missing_edge(self) -> tuple[int, int, str] | None:
        """From the second site to the first. It points upwards where the schedule shows them the wrong way round."""
        if len(self.faulty) < 2:
            return None
        first, second = self.faulty
        # What has to come first is the access, not the exit.
        source, target = (first, second) if self.finding.kind == "early-exit" else (second, first)
        return source, target, MISSING[self.finding.kind]

    def barriers(self) -> dict[str, list[Phase]]:
        phases: dict[str, dict[int | None, list[int]]] = {}
        for number, step in enumerate(self.finding.schedule):
            if step.barrier:
                phases.setdefault(step.barrier, {}).setdefault(step.phase, []).append(number)
        return {name: [Phase(n, tuple(steps)) for n, steps in found.items()] for name, found in phases.items()}

    def _faulty_steps(self) -> list[int]:
        """The last run of the first site and, in a race, the first run of the second."""
        sites = self.finding.sites[: 2 if self.finding.kind in MISSING else 1]
        later = self._runs(sites[0])[-1:] if sites else []
        earlier = [number for number in self._runs(sites[1]) if number not in later] if len(sites) > 1 else []
        # An asynchronous access takes place at its completion, not at its issue.
        effects = [number for number in earlier if self.finding.schedule[number].completion]
        return later + (effects or earlier)[:1]

    def _runs(self, site: Site) -> list[int]:
        at = (site.ptx_line, site.ptx_column)
        return [n for n, step in enumerate(self.finding.schedule) if (step.site.ptx_line, step.site.ptx_column) == at]
