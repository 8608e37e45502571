"""Holds a project's results against its baseline."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

from fenceproof.errors import InputError
from fenceproof.launch.demangle import signature
from fenceproof.project.baseline import Item, Ledger, items_for, read_baseline, write_baseline
from fenceproof.project.cache import Cache
from fenceproof.project.config import Config
from fenceproof.project.recovery import recover_findings
from fenceproof.project.verification import Verification
from fenceproof.report import Entry, Report
from fenceproof.report.sources import shown_path
from fenceproof.report.wording import plural
from fenceproof.run.batch import Progress

Listed = tuple[str, Entry]  # with the input's path, as the baseline names it
_GONE = "is no longer found at the same lines of code; `fenceproof check --prune-baseline` removes it"
_VAGUE = (
    "some items name their kernel only in part, and could excuse another instantiation; "
    "`fenceproof check --prune-baseline` writes the whole names"
)
_LAPSED = (
    "has lapsed: the kernel's synchronization or accesses changed, and a new fault at the same instruction would look "
    "like the old one; review the change, then run `fenceproof check --accept-findings REASON`"
)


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
        named = {item.key.path for item in items}
        verification.run(progress, is_whole=lambda path: bool(accept_reason) or path.as_posix() in named)
        recover_findings(verification, items, progress)
        verification.tidy_cache()
        listed = [(unit.path.as_posix(), entry) for unit in verification.units for entry in unit.entries()]
        excused, ledger = _excuse(listed, items)
        added = [item for at in excused for item in items_for(*at, accept_reason)] if accept_reason else []
        gone = [] if verification.failures else [item for item in ledger.unused if _is_gone(item, listed)]
        removed = [*(ledger.lapsed if added else ()), *(gone if prune else ())]
        for item in removed:
            items.remove(item)
        vague = [(old, new) for old, new in ledger.used if not old.signature and old.key.kernel != new.signature]
        renewed = vague if accept_reason or prune else []
        for old, new in renewed:
            items[items.index(old)] = new
        if added:
            excused, ledger = _excuse(listed, [*items, *added])

    notices = verification.notices
    if not renewed and any(old.key.kernel.endswith(("...", "...>")) for old, _ in vague):
        notices.append(f"{baseline}: {_VAGUE}")
    if added or removed or renewed:
        write_baseline(baseline, [*items, *added])
        notices.append(f"{baseline}: added {plural(len(added), 'finding')}, removed {len(removed)}")
    notices += [f"{_named(baseline, item)} {_LAPSED}" for item in ledger.lapsed]
    notices += [f"{_named(baseline, item)} {_GONE}" for item in gone if not prune]
    entries = [replace(e, result=replace(e.result, file=shown_path(root / e.result.file))) for _, e in excused]
    failures = {str(e): InputError(shown_path(root / e.file), e.line, e.cause) for e in verification.failures}
    return Report(entries, list(failures.values()), notices)


def _excuse(listed: Sequence[Listed], items: Sequence[Item]) -> tuple[list[Listed], Ledger]:
    """Where several kernels fit an item by their names, it goes first to one that it describes to the letter."""
    ledger = Ledger(items, {(path, signature(entry.result.name)) for path, entry in listed})

    def misfit(at: int) -> tuple[bool, bool]:
        path, entry = listed[at]
        meant = [item for item in items if item.may_mean(path, entry)]
        found = items_for(path, entry, "") if meant else []
        alike = [(a, b) for a in meant for b in found if (a.key.sites, a.protocol) == (b.key.sites, b.protocol)]
        return not alike, all(a.message != b.message for a, b in alike)

    excused = {at: ledger.excuse(*listed[at]) for at in sorted(range(len(listed)), key=misfit)}
    return [(path, excused[at]) for at, (path, _) in enumerate(listed)], ledger


def _is_gone(item: Item, listed: Sequence[Listed]) -> bool:
    """Not if its kernel's search stopped early: it may only not have been reached."""
    return all(entry.is_whole for path, entry in listed if item.may_mean(path, entry))


def _named(baseline: Path, item: Item) -> str:
    return f"{baseline}: the accepted {item.key.kind} in `{item.key.kernel}` ({item.reason})"
