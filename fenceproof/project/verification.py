"""Verifies what a configuration lists, taking from the cache what has not changed. Runs in the project's folder."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fenceproof.errors import InputError
from fenceproof.inputs.kernels import unmatched
from fenceproof.inputs.omissions import Choice, omissions
from fenceproof.inputs.source import Reading, Source, usable_cores
from fenceproof.inputs.sources import read_input
from fenceproof.inputs.toolkit import in_parallel
from fenceproof.launch import read_spec
from fenceproof.model import load_model
from fenceproof.project.cache import Cache, digest_of
from fenceproof.project.config import Config, Target
from fenceproof.reductions import Reduction
from fenceproof.report import Entry
from fenceproof.results import KernelResult
from fenceproof.run import Batch, Options, Outcome, Request
from fenceproof.run.batch import Progress


@dataclass(slots=True)
class Unit:
    """One PTX module of one target."""

    target: Target
    path: Path
    source: Source
    options: Options
    inputs: str  # a digest of all but the launches and `Options.without` that decides the results
    results: list[KernelResult] = field(default_factory=list)
    kernel_names: list[str] | None = None  # all of them, once the module is read
    cached: bool = False

    @property
    def digest(self) -> str:
        return digest_of(
            self.inputs, repr(self.source.launches), *sorted(reduction.name for reduction in self.options.without)
        )

    def entries(self) -> list[Entry]:
        accept = self.target.settings.accept_bounded
        return [Entry(result, self.source.text, accept_bounded=accept, cached=self.cached) for result in self.results]


class Verification:
    def __init__(self, config: Config, cache: Cache | None, jobs: int | None) -> None:
        self._config, self._cache, self._jobs = config, cache, jobs or usable_cores()
        self.units: list[Unit] = []
        self.failures: list[InputError] = []
        self.notices: list[str] = []

    def run(self, progress: Progress | None, is_whole: Callable[[Path], bool]) -> None:
        """Where an input `is_whole`, its search goes on after the first error for as long as it takes."""
        self._build()
        for unit in (unit for unit in self.units if is_whole(unit.path)):
            unit.options = replace(unit.options, without=frozenset({Reduction.BRIEF_SEARCH}))
        self.decide(self.units, progress)
        self._require_matches()
        self.notices += omissions([Choice(unit.source, unit.kernel_names, unit.options.kernels) for unit in self.units])

    def decide(self, units: Sequence[Unit], progress: Progress | None) -> None:
        for unit in units:
            if self._cache and (stored := self._cache.load(unit.digest, unit.source.file)):
                (unit.results, unit.kernel_names), unit.cached = stored, True
        pending = [unit for unit in units if not unit.cached]
        batch = Batch([Request(unit.source, unit.options) for unit in pending], self._jobs)
        try:
            if pending:
                batch.run(progress)
        finally:  # after Ctrl-C too, so that the next run goes on from here
            for unit, outcome in zip(pending, batch.outcomes, strict=True):
                self._record(unit, outcome)

    def tidy_cache(self) -> None:
        if self._cache and not self.failures:
            self._cache.drop_unused()

    def _build(self) -> None:
        inputs: list[tuple[Target, Path]] = []
        for target in self._config.targets:
            try:
                inputs += [(target, path) for path in target.paths()]
            except InputError as error:
                self.failures.append(error)
        for units, failures in in_parallel(lambda pair: _units(*pair, self._jobs), inputs, self._jobs):
            self.units += units
            self.failures += failures

    def _record(self, unit: Unit, outcome: Outcome) -> None:
        unit.results, unit.kernel_names = outcome.results, outcome.entries if outcome.is_read else None
        self.failures += outcome.failures
        if self._cache and _is_lasting(outcome, unit.target):
            try:
                self._cache.store(unit.digest, unit.results, outcome.entries)
            except InputError as error:
                self.notices.append(f"results are not cached: {error}")
                self._cache = None

    def _require_matches(self) -> None:
        """A renamed kernel must not drop out of CI unnoticed."""
        for target in self._config.targets:
            units = [unit for unit in self.units if unit.target is target]
            names = [name for unit in units for name in unit.kernel_names or ()]
            if target.name and names and not any(unit.results for unit in units):
                self.failures += [target.table.error("name", e.cause) for e in unmatched([target.name], names, "")]
            elif units and all(unit.kernel_names == [] for unit in units):
                self.failures.append(target.table.error("path", f"there is no kernel in `{target.pattern}`"))


def _options(target: Target) -> Options:
    kernels, given = (target.name,) if target.name else (), target.settings
    return Options(kernels, given.model, timeout=given.timeout, memory=given.memory, all_buffers=given.all_buffers)


def _units(target: Target, path: Path, jobs: int) -> tuple[list[Unit], list[InputError]]:
    settings = target.settings
    try:
        model = load_model(settings.model)
        reading = Reading(read_spec(target.spec) if target.spec else None, settings.nvcc_flags, settings.timeout, jobs)
    except InputError as error:
        return [], [error]
    # A bound depends on the limits; a proof does not.
    limits = (settings.timeout, settings.memory) if settings.accept_bounded else None
    units = []
    for source in read_input(path, reading):
        about = [source.assumptions, source.metadata, source.machine_only, source.names]
        facts = json.dumps([target.name, limits, settings.all_buffers, *about], sort_keys=True, default=repr)
        spec = (source.spec.document.file, source.spec.document.text) if source.spec else ()
        units.append(Unit(target, path, source, _options(target), digest_of(source.text, *spec, repr(model), facts)))
    return units, reading.failures


def _is_lasting(outcome: Outcome, target: Target) -> bool:
    """A result that a busy machine may have cut short gets another try, unless the project is content with it."""
    if outcome.failures or not outcome.answers or not all(answer.final for answer in outcome.answers.values()):
        return False
    content = target.settings.accept_bounded
    return all(r.verdict == "proved" or r.exhaustive or (content and r.verdict != "unknown") for r in outcome.results)
