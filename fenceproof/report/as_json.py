"""The JSON that scripts rely on. Keys may be added; those that are here keep their meaning."""

from __future__ import annotations

import json
from typing import Any

from fenceproof.report.entries import Entry, Report
from fenceproof.report.wording import schedule_words
from fenceproof.results import Coverage, Finding, Site

SCHEMA = 1


def render(report: Report) -> str:
    document: dict[str, Any] = {"schema": SCHEMA, "kernels": [_kernel(entry) for entry in report.entries]}
    if report.failures:
        document["errors"] = [{"file": e.file, "line": e.line, "cause": e.cause} for e in report.failures]
    if report.notices:
        document["notices"] = list(report.notices)
    return json.dumps(document, indent=2) + "\n"


def _kernel(entry: Entry) -> dict[str, Any]:
    result = entry.result
    return {
        "file": result.file,
        "name": result.name,
        "short_name": entry.name,
        "verdict": result.verdict,
        "outcome": entry.outcome,
        "passed": entry.passed,
        "cached": entry.cached,
        "model": result.model,
        "seconds": round(result.seconds, 4),
        "stage_seconds": {stage: round(seconds, 4) for stage, seconds in result.stage_seconds.items()},
        "assumptions": list(result.assumptions),
        "unchecked_buffers": list(result.unchecked_buffers),
        "findings": [_finding(entry, finding, excuse) for finding, excuse in entry.findings()],
        "reasons": [{"cause": r.cause, "ptx_line": r.ptx_line, "remedy": r.remedy} for r in entry.reasons],
        "coverage": _coverage(result.coverage),
    }


def _finding(entry: Entry, finding: Finding, excuse: str | None) -> dict[str, Any]:
    return {
        "kind": finding.kind,
        "severity": finding.severity,
        "message": finding.message,
        "sites": [_site(site) for site in finding.sites],
        "notes": list(finding.notes),
        "inputs": dict(finding.inputs),
        "schedule": [str(words) for words in schedule_words(entry, finding)],
        "fix": finding.fix,
        "rule": finding.rule or None,
        "accepted": excuse,
    }


def _site(site: Site) -> dict[str, Any]:
    source = site.source
    return {
        "ptx_line": site.ptx_line,
        "source_file": source.file if source else None,
        "source_line": source.line if source else None,
        "inlined_at": [{"source_file": f.file, "source_line": f.line} for f in (source.inlined_at if source else ())],
        "label": site.label,
    }


def _coverage(coverage: Coverage) -> dict[str, Any]:
    return {
        "roles": [role.threads for role in coverage.roles],
        "barriers": list(coverage.barriers),
        "buffers": list(coverage.buffers),
        "accesses": coverage.accesses,
        "unreached": [_site(site) for site in coverage.unreached],
        "states": coverage.states,
        "queries": coverage.queries,
        "instructions": [
            {**_site(account.site), "status": account.status, "why": account.why} for account in coverage.instructions
        ],
    }
