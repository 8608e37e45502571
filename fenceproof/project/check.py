"""Holds a project's results against its baseline."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

from fenceproof.errors import InputError
from fenceproof.project.baseline import Item, Ledger, items_for, read_baseline, write_baseline
from fenceproof.project.cache import Cache
from fenceproof.project.config import Config
from fenceproof.project.verification import Verification
from fenceproof.report import Entry, Report
from fenceproof.report.sources import shown_path
from fenceproof.report.wording import plural
from fenceproof.run.batch import Progress

Listed = tuple[str, Entry]  # with the input's path, as the baseline names it


def check(
    config: Config,
    *,
    cache: Cache | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
    accept_reason: str | None = None,
    prune: bool = False,
) -> Report:
    """With `accept_reason`, open findings join the baseline; with `prune`, those that are gone leave it."""
    root = config.file.parent
    baseline = Path(shown_path(root / config.baseline))
    items = read_baseline(baseline)
    verification = Verification(config, cache, jobs)
    # Flags and patterns are relative to the project, and no finding's identity may depend on where we were started.
    with chdir(root):
        verification.run(progress)
        listed = [(unit.path.as_posix(), entry) for unit in verification.units for entry in unit.entries()]
        excused, unused = _excuse(listed, items)
        added = [item for at in excused for item in items_for(*at, accept_reason)] if accept_reason else []
        if added:
            excused, _ = _excuse(listed, [*items, *added])
    gone = [] if verification.failures else [item for item in unused if _is_gone(item, listed)]

    notices = verification.notices
    if added or (prune and gone):
        for item in gone if prune else ():
            items.remove(item)
        write_baseline(baseline, [*items, *added])
        notices.append(f"{baseline}: added {plural(len(added), 'finding')}, removed {len(gone) if prune else 0}")
    if not prune:
        notices += [
            f"{baseline} accepts a {item.key.kind} in `{item.key.kernel}` that is no longer found at the same lines "
            "of code; `fenceproof check --prune-baseline` removes it"
            for item in gone
        ]
    entries = [replace(e, result=replace(e.result, file=shown_path(root / e.result.file))) for _, e in excused]
    failures = {str(e): InputError(shown_path(root / e.file), e.line, e.cause) for e in verification.failures}
    return Report(entries, list(failures.values()), notices)


def _excuse(listed: Sequence[Listed], items: Sequence[Item]) -> tuple[list[Listed], list[Item]]:
    ledger = Ledger(items)
    return [(path, ledger.excuse(path, entry)) for path, entry in listed], ledger.unused


def _is_gone(item: Item, listed: Sequence[Listed]) -> bool:
    """Not if its kernel's search stopped early: it may only not have been reached."""
    return all(entry.is_whole for path, entry in listed if (path, entry.name) == (item.key.path, item.key.kernel))
