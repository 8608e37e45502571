"""Workflow commands, which GitHub Actions shows as annotations on the lines of a pull request."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fenceproof.frames import shared_depth
from fenceproof.report.entries import Entry, Report
from fenceproof.report.sources import Place, shown_path
from fenceproof.report.wording import details, inert, printable, tally, totals
from fenceproof.results import Site


def render(report: Report) -> str:
    lines = [line for entry in report.entries for line in _annotations(entry)]
    lines += [_command("error", "bad input", [e.cause], Place(e.file, e.line or 0)) for e in report.failures]
    lines += [_command("notice", "fenceproof", [notice]) for notice in report.notices]
    lines += [_plain(f"{entry.name}: {tally(entry)} ({entry.result.file})") for entry in report.entries]
    return "\n".join([*lines, _plain(totals(report.entries))]) + "\n"


def _annotations(entry: Entry) -> Iterator[str]:
    for finding in entry.open_findings:
        place = entry.sources.place(finding.sites[0] if finding.sites else Site(0), shared_depth(finding))
        title = f"{finding.kind} in {entry.name}"
        yield _command(finding.severity, title, [finding.message, *details(entry, finding)], place)
    if entry.outcome in ("unknown", "bounded"):
        for reason in entry.reasons:
            lines = [reason.cause, *(f"help: {reason.remedy}".split("\n") if reason.remedy else [])]
            place = entry.sources.place(entry.sources.site_at(reason.ptx_line or 0))
            yield _command("notice" if entry.passed else "error", f"{entry.name} is {entry.outcome}", lines, place)


def _command(level: str, title: str, lines: Sequence[str], place: Place | None = None) -> str:
    properties = {"title": title}
    if place:
        properties["file"] = shown_path(place.file)
        if place.line and place.on_disk:
            properties |= {"line": str(place.line)} | ({"col": str(place.column)} if place.column else {})
    joined = ",".join(f"{k}={_escaped(v).replace(':', '%3A').replace(',', '%2C')}" for k, v in properties.items())
    return f"::{level} {joined}::{'%0A'.join(map(_escaped, lines))}"


def _escaped(text: str) -> str:
    return printable(text).replace("%", "%25")


def _plain(text: str) -> str:
    return inert(f"fenceproof: {printable(text)}")
