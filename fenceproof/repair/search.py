"""Tries changes from the cheapest until the kernel is free of errors, then takes back what was not needed."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from fenceproof.languages import CUDA, Language
from fenceproof.launch.types import Launch
from fenceproof.model import Model
from fenceproof.ptx.syntax import Function, Module
from fenceproof.repair.candidates import candidates, has_candidates
from fenceproof.repair.changes import Change, edits_of
from fenceproof.repair.edits import apply_edits
from fenceproof.repair.fault import Fault
from fenceproof.repair.trial import OutOfTime, Prover, Trial
from fenceproof.results import Finding, KernelResult, Site

MAX_CHANGES = 8
MAX_PROOFS = 200
LOOKAHEAD = 5  # after a change that only moves an error, or gives no proof, so many more may do better
UNDECIDED_SECONDS = 5.0  # for proofs that fail; what keeps one change from a proof seldom spares the next
_SLOW_SECONDS = 2.0  # for an error; with more, a change is first run on its witness
_VERDICTS = ("violated", "unknown", "bounded", "proved")
# A wrong change causes these, and the engine reports them in place of the race that is still there.
_BLOCKING = ("deadlock", "divergence", "arrival-mismatch", "tx-mismatch", "phase-race", "misaligned", "out-of-bounds")
_Key = tuple[str, frozenset[tuple[int, int]]]  # an error's kind, and the spans of its two sites
_ONLY_ORDERS = re.compile(r"(@\S+ )?(fence|ld|st|atom|red)\.[^;]*;")
_FULL_WAIT = re.compile(r"(?<=wait_group)((?:\.\w+)* )0;")


@dataclass(frozen=True, slots=True)
class Repair:
    changes: tuple[Change, ...]
    text: str  # the PTX with the changes
    result: KernelResult  # of that PTX
    proofs: int = 0
    out_of_time: bool = False
    language: Language = CUDA  # that the changes are told in
    removed: tuple[Finding, ...] = ()  # an error for each change; one error can hide the next
    # By an error's sites: the PTX with just the changes that are there for other errors.
    isolated: Mapping[tuple[Site, ...], str] = field(default_factory=dict)

    @property
    def is_complete(self) -> bool:
        return self.result.verdict in ("proved", "bounded")

    @property
    def control(self) -> str | None:
        """It need not be proved, since a replay checks its control on the GPU."""
        return self.text if self.changes and self.result.verdict != "violated" else None

    def control_for(self, error: Finding) -> str | None:
        """A repair in part will do for an error that it removes."""
        return self.text if any(each.sites == error.sites for each in self.removed) else self.control


def repair_kernel(
    module: Module,
    entry: Function,
    launch: Launch,
    model: Model,
    result: KernelResult,
    *,
    deadline: float | None = None,
    proof_seconds: float = 0.0,
    on_progress: Callable[[Repair], None] = lambda _: None,
) -> Repair:
    """`result` is the kernel's own. If not all errors can be removed, the repair has the changes that remove some.

    No change is tried once less than `proof_seconds` are left. `on_progress` gets what stands if the process is killed.
    """
    start = Trial((), module.text, result)
    if not start.errors:
        return Repair((), module.text, result)
    search = _Search(Prover(module, entry.name, launch, model, result, deadline, proof_seconds), start, on_progress)
    out_of_time = False
    try:
        search.run()
    except OutOfTime:
        out_of_time = True
    with suppress(OutOfTime):
        search.trim()
    out_of_time |= deadline is not None and time.monotonic() >= deadline
    return replace(search.as_repair(search.best, out_of_time), isolated=search.isolated())


class _Cause(NamedTuple):
    """The error that a change is there for."""

    error: Finding
    key: _Key


class _Search:
    """A trial stops at its first error, which the next change is for. Only one with none costs a whole proof."""

    def __init__(self, prover: Prover, start: Trial, on_progress: Callable[[Repair], None]) -> None:
        self.prover, self.start, self.best, self._on_progress = prover, start, start, on_progress
        self.causes: dict[Change, _Cause] = {}
        self._given_up: set[_Key] = set()
        self._made: set[Change] = set()  # also those that a later change has replaced, so that none comes back
        self._undecided_seconds = 0.0

    def run(self) -> None:
        while not self._is_over and (error := self._next_error(trial := self.best)):
            self._extend(trial)
            if self.best is trial:
                self._given_up.add(self._key(trial, error))

    @property
    def _is_over(self) -> bool:
        return not self.best.errors or self.prover.proofs >= MAX_PROOFS or len(self.best.changes) >= MAX_CHANGES

    def _next_error(self, trial: Trial) -> Finding | None:
        wanted = (error for error in trial.errors if has_candidates(error))
        return next((error for error in wanted if self._key(trial, error) not in self._given_up), None)

    def _attempt(self, changes: Sequence[Change]) -> Trial | None:
        def is_enough(so_far: Trial) -> bool:
            if self.best.errors and not so_far.errors and self.prover.has_outlasted_errors(so_far.result):
                self._on_progress(self.as_repair(so_far, out_of_time=True))
            return self._next_error(so_far) is not None

        self._on_progress(self.as_repair(self.best, out_of_time=True))
        return self.prover.attempt(changes, until=is_enough)

    def as_repair(self, trial: Trial, out_of_time: bool) -> Repair:
        prover, start = self.prover, self.start
        language = prover.editor.language.at(prover.locate(start, site) for site in start.errors[0].sites)
        removed = tuple(self.causes[change].error for change in trial.changes)
        return Repair(trial.changes, trial.text, trial.result, prover.proofs, out_of_time, language, removed)

    def _extend(self, trial: Trial) -> None:
        """Depth first, until a change makes progress that stands on its own."""
        error, before = self._next_error(trial), self.best
        if error is None or len(trial.changes) >= MAX_CHANGES:
            return
        for better in self._improvements(trial, error):
            self._made.add(better.changes[-1])
            if self._is_progress(better):
                self.best = better
            else:
                self._extend(better)
            if self.best is not before:
                return
            self._made.remove(better.changes[-1])

    def _improvements(self, trial: Trial, error: Finding) -> Iterator[Trial]:
        """Trials in which `error` is gone but others are left. It stops at one that has none."""
        prover = self.prover
        fault = Fault(error, prover.editor, prover.launch, partial(prover.locate, trial), trial.changes)
        helpful: list[Trial] = []
        patience = lookahead = 1 if trial.result.seconds > UNDECIDED_SECONDS else LOOKAHEAD
        for change in (change for change in candidates(fault) if change not in self._made):
            if prover.proofs >= MAX_PROOFS:
                return
            self.causes[change] = _Cause(error, self._key(trial, error))
            changes = (*(old for old in trial.changes if not change.respells_all_of(old)), change)
            if trial.result.seconds > _SLOW_SECONDS and prover.leaves(changes, error):
                continue
            changed = self._attempt(changes)
            if changed and not changed.errors:
                self._consider(changed)
            elif changed and self._helps(changed):
                helpful.append(changed)
            patience -= bool(helpful) or not self.best.errors
            is_settled = not self.best.errors and (patience == 0 or self._undecided_seconds >= UNDECIDED_SECONDS)
            if self.best.result.verdict == "proved" or is_settled:
                return
            if patience == 0 or (helpful and self.best.errors and self._is_progress(helpful[-1])):
                yield max(helpful, key=self._is_progress)
                helpful, patience = [], lookahead
        if helpful and self.best.errors:
            yield max(helpful, key=self._is_progress)

    def _consider(self, changed: Trial) -> None:
        """A trial with no error. One that is undecided is kept only until something is proved."""
        is_guess = not changed.is_clean and any(change.needs_proof for change in changed.changes)
        if not is_guess and self._still_runs(changed) and not self._only_assumes(changed):
            self._undecided_seconds += 0 if changed.is_clean else changed.result.seconds
            self.best = max(self.best, changed, key=lambda trial: _VERDICTS.index(trial.result.verdict))

    def _still_runs(self, changed: Trial) -> bool:
        """A change that keeps threads from reaching the fault has not repaired it."""
        steps = (step.site for error in self.start.errors for step in error.schedule)
        reached = {self.prover.locate(self.start, site) for site in steps}
        return reached.isdisjoint(self.prover.locate(changed, site) for site in changed.result.coverage.unreached)

    def _only_assumes(self, changed: Trial) -> bool:
        """Nor has one after which the proof no longer looks at the fault, while its witness still shows it."""
        unchecked = {each.site.ptx_line for each in changed.result.coverage.instructions if each.status == "open"}
        errors = (self.causes[change].error for change in dict.fromkeys((*changed.changes, *self._made)))
        doubtful = (error for error in errors if any(site.ptx_line in unchecked for site in error.sites[:2]))
        if not changed.is_clean:  # all is open then, and a mere warning at the same line would count against it
            return any(self.prover.leaves(changed.changes, error) for error in doubtful)
        return any(self.prover.shows(changed, error) for error in doubtful)

    def _key(self, trial: Trial, error: Finding) -> _Key:
        return error.kind, frozenset(self.prover.locate(trial, site).span for site in error.sites[:2])

    def _keys(self, trial: Trial) -> set[_Key]:
        return {self._key(trial, error) for error in trial.errors}

    def _helps(self, changed: Trial) -> bool:
        removed, left = [self.causes[change].key for change in (*self._made, changed.changes[-1])], self._keys(changed)
        new = (kind for kind, _ in left - self._keys(self.start))
        harms = (*_BLOCKING, "uninitialized")  # a barrier in the wrong place pairs with another's arrivals
        is_worse = _may_block(changed) and any(kind in harms and kind != removed[-1][0] for kind in new)
        return left.isdisjoint(removed) and not is_worse

    def _is_progress(self, changed: Trial) -> bool:
        """What is left is another fault, and not the last one at a neighbouring instruction."""
        removed, spans = self.causes[changed.changes[-1]].key
        new, may_block = self._keys(changed) - self._keys(self.start), _may_block(changed)
        if new and removed in _BLOCKING:
            return False  # a wrong count or parity ends one hang as well as the right one does
        return all(not may_block if kind in _BLOCKING else spans.isdisjoint(others) for kind, others in new)

    def isolated(self) -> dict[tuple[Site, ...], str]:
        texts, changes = {}, self.best.changes
        for error in self.start.errors:
            kind, spans = self._key(self.start, error)
            keys = ((change, self.causes[change].key) for change in changes)
            others = [change for change, (other, where) in keys if other != kind or spans.isdisjoint(where)]
            if 0 < len(others) < len(changes):
                texts[error.sites] = apply_edits(self.start.text, edits_of(others))
        return texts

    def trim(self) -> None:
        """Drops the changes that later ones made needless, and weakens the others as far as the proof allows."""
        if self.best.errors:
            return
        for change in self.best.changes:
            index = self.best.changes.index(change)
            if len(self.best.changes) > 1 and self._adopt(index, ()):
                continue
            for pending in (1, 2, 3):
                is_wait = self.best.is_clean and _FULL_WAIT.search(change.parts[0].code)
                if not is_wait or not self._adopt(index, (_leaving(change, pending),)):
                    break

    def _adopt(self, index: int, instead: tuple[Change, ...]) -> bool:
        changes = self.best.changes
        self.causes |= dict.fromkeys(instead, self.causes[changes[index]])
        trial = self._attempt((*changes[:index], *instead, *changes[index + 1 :]))
        if trial is None or trial.result.verdict not in ("proved", self.best.result.verdict):
            return False
        if self._only_assumes(trial):
            return False
        self.best = trial
        return True


def _may_block(trial: Trial) -> bool:
    """Fences and stronger accesses cause no hang, so one that shows behind them was there before."""
    return not all(_ONLY_ORDERS.fullmatch(part.code) for change in trial.changes for part in change.parts)


def _leaving(change: Change, pending: int) -> Change:
    """The same new wait, with some groups left pending."""
    loosen = partial(_FULL_WAIT.sub, rf"\g<1>{pending};")
    part = change.parts[0]
    edits = tuple(replace(edit, text=loosen(edit.text)) for edit in part.edits)
    return replace(change, parts=(replace(part, code=loosen(part.code), edits=edits), *change.parts[1:]))
