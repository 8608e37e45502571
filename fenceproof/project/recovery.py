"""Keeps the baselines of earlier releases valid.

A baseline names the faults that a search met first, and what it had seen by then. Tries and abstractions can change
both. So where a kernel's findings do not fit its baseline, they are sought again in the order of the first release.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fenceproof.project.baseline import Item, Ledger
from fenceproof.project.verification import Unit, Verification
from fenceproof.reductions import Reduction
from fenceproof.report import Entry
from fenceproof.run.batch import Progress

_LATER_SHORTCUTS = frozenset({Reduction.TRIES, Reduction.BRIEF_SEARCH, Reduction.BLURRING, Reduction.SUMMARIES})
_LATER_PATTERNS = frozenset({
    "arrive-then-sync", "elected-lane-releases", "matrix-store-after-load", "commit-releases",
    "tensor-memory-lane-zero", "st-async-refill-at-cta-scope", "unwritten-read-unused", "commit-to-bare-address",
})  # fmt: skip


def recover_findings(verification: Verification, items: Sequence[Item], progress: Progress | None) -> None:
    """A second result is taken only if the baseline excuses every error in it, and more findings than before."""
    doubted = [unit for unit in verification.units if any(_misfits(unit, entry, items) for entry in unit.entries())]
    seconds = [_as_first_released(unit, items) for unit in doubted]
    verification.decide(seconds, progress)
    for unit, second in zip(doubted, seconds, strict=True):
        others = {entry.result.name: _excused(unit, entry, items)[0] for entry in second.entries()}
        for index, entry in enumerate(unit.entries()):
            other, first = others.get(entry.result.name), _excused(unit, entry, items)[0]
            if other and _misfits(unit, entry, items) and _fits_better(other, first):
                unit.results[index] = other.result


def _as_first_released(unit: Unit, items: Sequence[Item]) -> Unit:
    """It read no launch from the source. One that shows an error which no item names must still count."""
    options = replace(unit.options, without=_LATER_SHORTCUTS, forbidden=_LATER_PATTERNS)
    excused = {entry.result.name: _excused(unit, entry, items) for entry in unit.entries()}
    with_news = {name for name, (entry, ledger) in excused.items() if len(entry.open_findings) > len(ledger.lapsed)}
    launches = {name: shapes for name, shapes in unit.source.launches.items() if name in with_news}
    return replace(unit, source=replace(unit.source, launches=launches), options=options, results=[], cached=False)


def _excused(unit: Unit, entry: Entry, items: Sequence[Item]) -> tuple[Entry, Ledger]:
    ledger = Ledger(item for item in items if item.may_mean(unit.path.as_posix(), entry))
    return ledger.excuse(unit.path.as_posix(), entry), ledger


def _misfits(unit: Unit, entry: Entry, items: Sequence[Item]) -> bool:
    excused, ledger = _excused(unit, entry, items)
    return bool(excused.open_findings and (ledger.unused or ledger.lapsed))


def _fits_better(second: Entry, first: Entry) -> bool:
    keeps_verdict = second.result.verdict == first.result.verdict
    return keeps_verdict and second.outcome != "violated" and len(second.accepted) > len(first.accepted)
