"""Tries changes from the cheapest until the kernel is free of errors, then takes back what was not needed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from fenceproof.languages import CUDA, Language
from fenceproof.launch.types import Launch
from fenceproof.model import Model
from fenceproof.ptx.syntax import Function, Module
from fenceproof.repair.candidates import candidates
from fenceproof.repair.changes import Change
from fenceproof.repair.fault import Fault
from fenceproof.repair.trial import OutOfTime, Prover, Trial
from fenceproof.results import Finding, KernelResult

MAX_CHANGES = 8
MAX_PROOFS = 200
LOOKAHEAD = 5  # after a change that helps in part or gives only `bounded`, so many more may do better
# A wrong change causes these, and the engine reports them in place of the race that is still there.
_BLOCKING = ("deadlock", "divergence", "arrival-mismatch", "tx-mismatch", "phase-race", "misaligned", "out-of-bounds")
_FULL_WAIT = re.compile(r"(?<=wait_group)((?:\.\w+)* )0;")


@dataclass(frozen=True, slots=True)
class Repair:
    changes: tuple[Change, ...]
    text: str  # the PTX with the changes
    result: KernelResult  # of that PTX
    proofs: int = 0
    out_of_time: bool = False
    language: Language = CUDA  # that the changes are told in

    @property
    def is_complete(self) -> bool:
        return self.result.verdict in ("proved", "bounded")

    @property
    def control(self) -> str | None:
        return self.text if self.changes and self.is_complete else None


def repair_kernel(
    module: Module,
    entry: Function,
    launch: Launch,
    model: Model,
    result: KernelResult,
    *,
    deadline: float | None = None,
) -> Repair:
    """`result` is the kernel's own. If not all errors can be removed, the repair has the changes that remove some."""
    start = Trial((), module.text, result)
    if not start.errors:
        return Repair((), module.text, result)
    search = _Search(Prover(module, entry.name, launch, model, result, deadline), start)
    out_of_time = False
    try:
        search.extend(start)
    except OutOfTime:
        out_of_time = True
    with suppress(OutOfTime):
        search.trim()
    best, prover = search.best, search.prover
    language = prover.editor.language.at(prover.locate(start, site) for site in start.errors[0].sites)
    return Repair(best.changes, best.text, best.result, prover.proofs, out_of_time, language)


class _Search:
    def __init__(self, prover: Prover, start: Trial) -> None:
        self.prover, self.start, self.best = prover, start, start

    def extend(self, trial: Trial) -> None:
        """Depth first, on the first error that has candidates."""
        if len(trial.changes) >= MAX_CHANGES:
            return
        for error in trial.errors:
            for better in self._improvements(trial, error):
                self.extend(better)
                if self.best.is_clean:
                    return
            if self.best.is_clean or trial is not self.start:
                return

    def _improvements(self, trial: Trial, error: Finding) -> Iterator[Trial]:
        """Trials in which `error` is gone but others are left. It stops at one that is clean."""
        prover = self.prover
        fault = Fault(error, prover.editor, prover.launch, partial(prover.locate, trial))
        helpful: list[Trial] = []
        patience = LOOKAHEAD
        for change in candidates(fault):
            if prover.proofs >= MAX_PROOFS:
                return
            changed = None if change in trial.changes else prover.attempt((*trial.changes, change))
            if changed and changed.is_clean and self._still_runs(changed):
                if changed.result.verdict == "proved" or not self.best.is_clean:
                    self.best = changed
            elif changed and self._helps(trial, error, changed):
                helpful.append(changed)
                is_fewer = self._keys(changed) < self._keys(self.start) and len(changed.errors) < len(self.best.errors)
                self.best = changed if is_fewer else self.best
            patience -= bool(helpful) or self.best.is_clean
            if self.best.result.verdict == "proved" or (patience == 0 and self.best.is_clean):
                return
            if patience == 0:
                yield min(helpful, key=lambda each: len(each.errors))
                helpful, patience = [], LOOKAHEAD
        if helpful and not self.best.is_clean:
            yield min(helpful, key=lambda each: len(each.errors))

    def _still_runs(self, changed: Trial) -> bool:
        """A change that keeps threads from reaching the fault has not repaired it."""
        steps = (step.site for error in self.start.errors for step in error.schedule)
        reached = {self.prover.locate(self.start, site) for site in steps}
        return reached.isdisjoint(self.prover.locate(changed, site) for site in changed.result.coverage.unreached)

    def _key(self, trial: Trial, error: Finding) -> tuple[str, frozenset[tuple[int, int]]]:
        return error.kind, frozenset(self.prover.locate(trial, site).span for site in error.sites[:2])

    def _keys(self, trial: Trial) -> set[tuple[str, frozenset[tuple[int, int]]]]:
        return {self._key(trial, error) for error in trial.errors}

    def _helps(self, trial: Trial, error: Finding, changed: Trial) -> bool:
        before, after = self._keys(trial), self._keys(changed)
        is_worse = any(kind in _BLOCKING and kind != error.kind for kind, _ in after - before)
        return bool(after) and self._key(trial, error) not in after and not is_worse

    def trim(self) -> None:
        """Drops the changes that later ones made needless, and weakens the others as far as the proof allows."""
        if not self.best.is_clean:
            return
        for change in self.best.changes:
            index = self.best.changes.index(change)
            if len(self.best.changes) > 1 and self._adopt(index, ()):
                continue
            for pending in (1, 2, 3):
                if not _FULL_WAIT.search(change.parts[0].code) or not self._adopt(index, (_leaving(change, pending),)):
                    break

    def _adopt(self, index: int, instead: tuple[Change, ...]) -> bool:
        changes = self.best.changes
        trial = self.prover.attempt((*changes[:index], *instead, *changes[index + 1 :]))
        if trial is None or trial.result.verdict not in ("proved", self.best.result.verdict):
            return False
        self.best = trial
        return True


def _leaving(change: Change, pending: int) -> Change:
    """The same new wait, with some groups left pending."""
    loosen = partial(_FULL_WAIT.sub, rf"\g<1>{pending};")
    part = change.parts[0]
    edits = tuple(replace(edit, text=loosen(edit.text)) for edit in part.edits)
    return replace(change, parts=(replace(part, code=loosen(part.code), edits=edits), *change.parts[1:]))
