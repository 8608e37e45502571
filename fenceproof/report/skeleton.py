"""The roles, barriers, buffers and protocol that were extracted from a kernel, for its author to check by eye."""

from __future__ import annotations

from collections.abc import Sequence

from fenceproof.report.as_text import write_reason
from fenceproof.report.entries import Entry
from fenceproof.report.terminal import Page, aligned
from fenceproof.report.wording import listed, tally
from fenceproof.results import Role

MOST_TARGETS = 4


def render_skeletons(entries: Sequence[Entry], *, color: bool = False) -> str:
    page = Page(color)
    for entry in entries:
        page.line((f"{entry.name}: ", "bold"), (tally(entry), entry.outcome), f" ({entry.result.file})")
        page.gap()
        write_protocol(page, entry)
        _section(page, "assumptions", entry.result.assumptions)
        for reason in entry.reasons:
            write_reason(page, entry, reason)
        if not entry.is_whole:
            page.line(("note", "note"), ": the run stopped early, so this is only the part that it reached")
            page.gap()
    return page.text()


def write_protocol(page: Page, entry: Entry) -> None:
    coverage = entry.result.coverage
    _section(page, "barriers", coverage.barriers)
    _section(page, "buffers", coverage.buffers)
    for role in coverage.roles:
        page.line((role.threads, "bold"))
        for *cells, where in aligned(_rows(entry, role)):
            page.line("  ", *cells, (where.rstrip(), "dim"))
        page.gap()
    unreached = [f"{entry.sources.brief(site)}  {site.label}" for site in coverage.unreached]
    title = "synchronization that no allowed input reaches" if entry.is_whole else "synchronization not reached"
    _section(page, title, list(dict.fromkeys(unreached)))
    if not coverage.roles:
        page.line("No synchronization or checked access was seen.")
        page.gap()


def _section(page: Page, title: str, lines: Sequence[str]) -> None:
    if lines:
        page.line((title, "bold"))
        for line in lines:
            page.line(f"  {line}")
        page.gap()


def _rows(entry: Entry, role: Role) -> list[tuple[str, str, str, str]]:
    """Unrolling copies an instruction many times; the author wrote it once, so it gets one row."""
    merged: dict[tuple[str, str, object], tuple[str, dict[str, None], list[int]]] = {}
    for action in role.actions:
        where = entry.sources.brief(action.site)
        key = (action.site.label, action.unit, action.site.source or where)
        _, targets, ptx_lines = merged.setdefault(key, (where, {}, []))
        targets.update(dict.fromkeys(action.targets))
        ptx_lines.append(action.site.ptx_line)
    rows: dict[tuple[str, str, str, str], None] = {}
    for (verb, unit, _), (where, targets, _) in merged.items():
        rows[verb, listed(list(targets), MOST_TARGETS), f"by {unit}" if unit else "", where] = None
    return list(rows)
