"""The roles, barriers, buffers and protocol that were extracted from a kernel, for its author to check by eye."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from string import ascii_uppercase

from fenceproof.report.as_text import write_reason
from fenceproof.report.entries import Entry
from fenceproof.report.terminal import Page, aligned
from fenceproof.report.wording import listed, tally
from fenceproof.results import Action, Role

MOST_TARGETS = 4
_RANGE = re.compile(r"\b(\d+)\.\.(\d+)\b")
_INDEX = re.compile(r"(?<=[\[+])(\d+)(?=\]|$| )")


@dataclass(frozen=True, slots=True)
class Row:
    roles: frozenset[str]
    unit: str
    verb: str
    where: str
    targets: list[str] = field(default_factory=list, compare=False)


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
    letters = ascii_uppercase if len(coverage.roles) <= len(ascii_uppercase) else range(1, len(coverage.roles) + 1)
    roles = dict(zip(map(str, letters), coverage.roles, strict=False))
    _section(page, "roles", [f"{letter}  {role.threads}" for letter, role in roles.items()])
    _section(page, "barriers", _barrier_lines(coverage.barriers))
    _section(page, "buffers", sorted(coverage.buffers))
    # The targets of an operation that writes hold its source and its barrier too.
    table = [
        (
            " ".join(letter if letter in row.roles else "." * len(letter) for letter in roles),
            f"{row.unit} {'uses' if row.verb == 'writes' else row.verb}" if row.unit else row.verb,
            listed(condensed(row.targets), MOST_TARGETS),
            row.where,
        )
        for row in _rows(entry, roles)
    ]
    _section(page, "protocol, in the order of the PTX", ["".join(cells) for cells in aligned(table, widest=56)])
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


def _barrier_lines(barriers: Sequence[str]) -> list[str]:
    by_count: dict[str, list[str]] = {}
    for name, _, count in (barrier.partition(": ") for barrier in barriers):
        by_count.setdefault(count, []).append(name)
    return [f"{name}: {count}" if count else name for count, names in by_count.items() for name in condensed(names)]


def _rows(entry: Entry, roles: Mapping[str, Role]) -> list[Row]:
    """Unrolling copies an instruction many times; the author wrote it once, so it gets one row."""
    actors: dict[Action, set[str]] = {}
    for letter, role in roles.items():
        for action in role.actions:
            actors.setdefault(action, set()).add(letter)
    rows: list[Row] = []
    by_origin: dict[object, Row] = {}
    for action in sorted(actors, key=lambda action: (action.site.ptx_line, action.site.ptx_column)):
        row = Row(frozenset(actors[action]), action.unit, action.site.label, entry.sources.brief(action.site))
        origin = (row, action.site.source)
        if origin not in by_origin:
            if rows[-1:] != [row]:
                rows.append(row)
            by_origin[origin] = rows[-1]
        by_origin[origin].targets.extend(action.targets)
    return rows


def condensed(targets: Iterable[str]) -> list[str]:
    """Joins ranges of one buffer that touch, and lists the indices of one name once: `full[0, 1, 2]`."""
    numbers: dict[str, set[tuple[int, int]]] = {}
    for target in targets:
        match = _RANGE.search(target) or _INDEX.search(target)
        form = f"{target[: match.start()]}\0{target[match.end() :]}" if match else target
        numbers.setdefault(form, set()).update([(int(match[1]), int(match[match.lastindex or 1]))] if match else [])
    return [form.replace("\0", _numbers_phrase(form, sorted(spans))) for form, spans in numbers.items()]


def _numbers_phrase(form: str, spans: list[tuple[int, int]]) -> str:
    merged: list[tuple[int, int]] = []
    for low, high in spans:
        if merged and low <= merged[-1][1]:
            low, end = merged.pop()
            high = max(high, end)
        merged.append((low, high))
    parts = [f"{low}..{high}" if high > low else str(low) for low, high in merged]
    text = ", ".join(parts if len(parts) <= MOST_TARGETS else [*parts[:2], "...", parts[-1]])
    return f"{{{text}}}" if len(parts) > 1 and "+\0" in form else text
