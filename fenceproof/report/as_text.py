"""Diagnostics in the manner of a compiler, then each kernel's verdict with what it rests on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import get_args

from fenceproof.frames import shared_depth
from fenceproof.report.entries import Entry, Report
from fenceproof.report.snippet import Snippet
from fenceproof.report.terminal import Page, aligned
from fenceproof.report.wording import (
    advice,
    coverage_phrase,
    inputs_phrase,
    listed,
    plural,
    schedule_words,
    tally,
    totals,
)
from fenceproof.results import Finding, Reason, Status


def render(report: Report) -> str:
    page = Page(report.color)
    several_files = len({entry.result.file for entry in report.entries}) > 1
    shared = _shared_assumptions(report.entries)
    for entry in report.entries:
        write_entry(page, entry, name_file=several_files, shared=shared)
        if report.verbose:
            _write_passes(page, entry)
    for assumption, mark in shared.items():
        page.line((f"assumption {mark}" if mark else "each verdict assumes", "dim"), f"{':' * bool(mark)} {assumption}")
    page.gap()
    for failure in report.failures:
        page.line(("error", "error"), (f": {failure}", "bold"))
    for notice in report.notices:
        page.line(("note", "note"), f": {notice}")
    page.gap()
    errors = [f for entry in report.entries for f in entry.open_findings if f.severity == "error"]
    if errors:
        page.line((f"`fenceproof explain {errors[0].kind}` gives the rule, with a wrong and a right example.", "dim"))
    if len(report.entries) != 1 or report.failures:
        unread = f"; {plural(len(report.failures), 'input')} could not be read" if report.failures else ""
        page.line((totals(report.entries) + unread, "bold"))
    return page.text()


def render_fixes(earlier: Report, report: Report) -> str:
    """The proved fixes that have been found since `earlier` was printed."""
    page = Page(report.color)
    for old, entry in zip(earlier.entries, report.entries, strict=False):
        for before, finding in zip(old.result.findings, entry.result.findings, strict=False):
            if finding.fix != before.fix:
                where = entry.sources.brief(finding.sites[0], shared_depth(finding))
                page.gap()
                page.line((f"{entry.name}: ", "bold"), f"{finding.kind} at {where}")
                _write_help(page, finding.fix, "  ")
    return f"\n{page.text()}" if page.text().strip() else ""


def _shared_assumptions(entries: Sequence[Entry]) -> dict[str, str]:
    """Those of several kernels, each with its mark, which is empty if all kernels have it."""
    counts = Counter(text for entry in entries for text in dict.fromkeys(entry.result.assumptions))
    decided = sum(bool(entry.result.assumptions) or entry.result.verdict != "unknown" for entry in entries)
    some = [text for text, count in counts.items() if 1 < count < decided]
    everywhere = {text: "" for text, count in counts.items() if 1 < count == decided}
    return everywhere | {text: f"[{number}]" for number, text in enumerate(some, 1)}


def write_entry(page: Page, entry: Entry, *, name_file: bool = False, shared: Mapping[str, str] | None = None) -> None:
    for finding in sorted(entry.open_findings, key=lambda finding: finding.severity != "error"):
        write_finding(page, entry, finding)
    for reason in entry.reasons:
        write_reason(page, entry, reason)
    _write_verdict(page, entry, name_file, shared or {})


def write_finding(page: Page, entry: Entry, finding: Finding) -> None:
    page.line((f"{finding.severity}[{finding.kind}]", finding.severity), (f": {finding.message}", "bold"))
    snippet = Snippet(entry.sources, finding.sites, shared_depth(finding))
    snippet.write(page, entry.name, finding.severity)
    notes = list(finding.notes)
    if finding.rule:
        notes.append(f"model `{entry.result.model}` rules the pattern `{finding.rule}` to be {_a(finding.severity)}")
    inputs = inputs_phrase(finding)
    # A lone first step only repeats the label above.
    steps = schedule_words(entry, finding)
    steps = steps if len(steps) > 1 or any(step.when for step in steps) else []
    if steps:
        notes.append(f"one schedule, with {inputs}:" if inputs else "one schedule:")
    elif inputs:
        notes.append(f"it shows with {inputs}")
    if notes:
        snippet.rule(page)
    for sentence, code in map(advice, notes):
        page.line((f"{snippet.margin} = ", "margin"), ("note", "bold"), f": {sentence}")
        for line in code:
            page.line(f"{snippet.margin}     ", line)
    for number, (*cells, where) in enumerate(aligned([(s.who, s.when, s.what, s.where) for s in steps]), 1):
        page.line(f"{snippet.margin}    {number:>2}. ", *cells, (where.rstrip(), "dim"))
    _write_help(page, finding.fix, snippet.margin)
    page.gap()


def write_reason(page: Page, entry: Entry, reason: Reason) -> None:
    level = entry.outcome if entry.outcome in ("unknown", "bounded") else "note"
    page.line((level, level), (f": {reason.cause}", "bold"))
    snippet = Snippet(entry.sources, [entry.sources.site_at(reason.ptx_line)] if reason.ptx_line else [])
    snippet.write(page, entry.name, level)
    _write_help(page, reason.remedy, snippet.margin)
    page.gap()


def _write_verdict(page: Page, entry: Entry, name_file: bool, shared: Mapping[str, str]) -> None:
    result, coverage = entry.result, entry.result.coverage
    facts = [result.file] if name_file else []
    facts += [f"model `{result.model}`", "cached" if entry.cached else f"{result.seconds:.1f} s"]
    page.line((f"{entry.name}: ", "bold"), (tally(entry), entry.outcome), f" ({', '.join(facts)})")
    for finding, excuse in entry.findings():
        if excuse is not None:
            where = f" at {entry.sources.brief(finding.sites[0], shared_depth(finding))}" if finding.sites else ""
            page.line(("  accepts ", "dim"), f"{finding.kind}{where}: {excuse}")
    if coverage.roles or result.verdict == "proved":
        page.line(("  checked ", "dim"), coverage_phrase(coverage))
    if coverage.unreached and result.verdict == "proved":
        places = list(dict.fromkeys(entry.sources.brief(site) for site in coverage.unreached))
        page.line(("  skipped ", "warning"), f"synchronization that no allowed input reaches: {listed(places, 6)}")
    if result.verdict == "proved":
        _write_accounts(page, entry)
    for assumption in result.assumptions:
        if assumption not in shared:
            page.line(("  assumes ", "dim"), assumption)
    if marks := [shared[assumption] for assumption in result.assumptions if shared.get(assumption)]:
        page.line(("  assumes ", "dim"), " ".join(marks))
    page.gap()


def _write_passes(page: Page, entry: Entry) -> None:
    for name, seconds in entry.result.stage_seconds.items():
        page.line((f"{seconds:7.2f} s ", "dim"), name)
    page.gap()


def _write_accounts(page: Page, entry: Entry) -> None:
    accounts = entry.result.coverage.instructions
    if counts := Counter(account.status for account in accounts):
        shares = ", ".join(f"{counts[status]} {status}" for status in get_args(Status))
        page.line(("  counted ", "dim"), f"{plural(len(accounts), 'instruction')} on memory or barriers: {shares}")
    for why in dict.fromkeys(account.why for account in accounts if account.status == "open"):
        places = dict.fromkeys(entry.sources.brief(account.site) for account in accounts if account.why == why)
        page.line(("  open    ", "warning"), f"{listed(list(places), 4)}: {why}")


def _write_help(page: Page, text: str, margin: str) -> None:
    if not text:
        return
    sentence, code = advice(text)
    page.line(("help", "help"), f": {sentence}")
    for line in code:
        # No sign in the margin, so that the lines can be pasted as they are.
        page.line(f"{margin}   ", (line, "added"))


def _a(severity: str) -> str:
    return "an error" if severity == "error" else "a warning"
