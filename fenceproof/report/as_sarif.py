"""SARIF 2.1.0, for code scanning and editors."""

from __future__ import annotations

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fenceproof import __version__
from fenceproof.frames import shared_depth
from fenceproof.launch.demangle import signature
from fenceproof.report.entries import Entry, Report
from fenceproof.report.identity import identity
from fenceproof.report.kinds import lessons
from fenceproof.report.sources import Place, shown_path
from fenceproof.report.wording import details, printable, schedule_words
from fenceproof.results import Finding, Site

Json = dict[str, Any]
SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
# A kernel that is not decided gets a result too, or it would look clean.
UNDECIDED = {
    "unknown": "The kernel was not decided: an instruction or a limit is beyond the checker.",
    "bounded": "No violation was found up to a bound; beyond it the kernel is not checked.",
}


def render(report: Report) -> str:
    notifications = [
        {"level": "error", "message": _message(e.cause), "locations": [_location(Place(e.file, e.line or 0))]}
        for e in report.failures
    ]
    notifications += [{"level": "note", "message": _message(notice)} for notice in report.notices]
    run = {
        "tool": {"driver": {"name": "Fenceproof", "version": __version__, "rules": list(_rules())}},
        "invocations": [{"executionSuccessful": not report.failures, "toolExecutionNotifications": notifications}],
        "columnKind": "unicodeCodePoints",
        "results": [result for entry in report.entries for result in _results(entry)],
        "properties": {"kernels": [_verdict(entry) for entry in report.entries]},
    }
    return json.dumps({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rules() -> Iterator[Json]:
    for kind, lesson in lessons().items():
        yield {
            "id": kind,
            "shortDescription": _message(lesson.summary),
            "fullDescription": _message(lesson.rule),
            "help": _message(lesson.remedy),
            "defaultConfiguration": {"level": "error"},
        }
    for verdict, description in UNDECIDED.items():
        texts = {key: _message(description) for key in ("shortDescription", "fullDescription", "help")}
        yield {"id": verdict, **texts, "defaultConfiguration": {"level": "warning"}}


def _verdict(entry: Entry) -> Json:
    result = entry.result
    return {
        "file": result.file,
        "name": result.name,
        "verdict": result.verdict,
        "model": result.model,
        "assumptions": list(result.assumptions),
        "accepted": [
            {"kind": finding.kind, "message": finding.message, "justification": excuse}
            for finding, excuse in entry.findings()
            if excuse is not None
        ],
    }


def _results(entry: Entry) -> Iterator[Json]:
    """Accepted findings are left out: GitHub's code scanning reads no `suppressions`, and would open alerts."""
    seen: Counter[str] = Counter()
    for finding, excuse in entry.findings():
        name = json.dumps([signature(entry.result.name), finding.kind, identity(finding, entry.sources)])
        seen[name] += 1
        if excuse is None:
            yield _finding(entry, finding) | _fingerprints(name, seen[name])
    if entry.outcome in UNDECIDED:
        reasons = "\n".join(f"{r.cause}\nhelp: {r.remedy}" if r.remedy else r.cause for r in entry.reasons)
        line = next((reason.ptx_line for reason in entry.reasons if reason.ptx_line), 0)
        yield {
            "ruleId": entry.outcome,
            "level": "note" if entry.passed else "warning",
            "message": _message(f"`{entry.name}` is {entry.outcome}: {reasons}"),
            "locations": [_location(entry.sources.place(entry.sources.site_at(line)))],
        } | _fingerprints(signature(entry.result.name), 1)


def _fingerprints(name: str, number: int) -> Json:
    """Code scanning reads only the first key."""
    digest = f"{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:32]}:{number}"
    return {"partialFingerprints": {"primaryLocationLineHash": digest, "sites/v1": digest}}


def _finding(entry: Entry, finding: Finding) -> Json:
    depth = shared_depth(finding)
    sites = finding.sites or (Site(0),)
    related = [_location(entry.sources.place(site, depth), site.label) for site in sites[1:]]
    if entry.sources.is_ptx_file:
        related += [_location(entry.sources.in_ptx(site), f"in the PTX: {site.label}") for site in finding.sites]
    primary = _location(entry.sources.place(sites[0], depth), sites[0].label)
    primary["logicalLocations"] = [{"name": entry.name, "decoratedName": entry.result.name, "kind": "function"}]
    result: Json = {
        "ruleId": finding.kind,
        "level": finding.severity,
        "message": _message("\n".join([finding.message, *details(entry, finding, schedule=False)])),
        "locations": [primary],
        "relatedLocations": [{"id": number, **location} for number, location in enumerate(related, 1)],
    }
    if finding.schedule:
        result["codeFlows"] = [{"threadFlows": list(_thread_flows(entry, finding))}]
    return result


def _thread_flows(entry: Entry, finding: Finding) -> Iterator[Json]:
    steps = enumerate(zip(finding.schedule, schedule_words(entry, finding), strict=True), 1)
    located = [
        (words.who, order, _location(entry.sources.place(step.site, shared_depth(finding)), f"{order}. {words}"))
        for order, (step, words) in steps
    ]
    for who, flow in groupby(sorted(located, key=lambda step: step[:2]), lambda step: step[0]):
        yield {"id": who, "locations": [{"executionOrder": order, "location": place} for _, order, place in flow]}


def _location(place: Place, label: str = "") -> Json:
    # Code scanning shows nothing through a link, and wants a line.
    path = shown_path(os.path.realpath(place.file) if os.path.exists(place.file) else place.file)
    uri = Path(path).as_uri() if Path(path).is_absolute() else quote(path, errors="surrogateescape")
    physical: Json = {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}
    if place.line and place.on_disk:
        physical["region"] = {"startLine": place.line} | ({"startColumn": place.column} if place.column else {})
    return {"physicalLocation": physical} | ({"message": _message(label)} if label else {})


def _message(text: str) -> Json:
    """In a SARIF message, braces make a placeholder and `[text](target)` makes a link."""
    text = "\n".join(map(printable, text.split("\n"))).replace("{", "{{").replace("}", "}}")
    if "](" in text:
        text = text.replace("\\", "\\\\").replace("[", "\\[").replace("]", "\\]")
    return {"text": text}
