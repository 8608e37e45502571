"""JUnit XML: a test case for each kernel."""

from __future__ import annotations

from xml.etree.ElementTree import Element, indent, tostring

from fenceproof.report.as_text import write_entry
from fenceproof.report.entries import Entry, Report
from fenceproof.report.markup import tag
from fenceproof.report.terminal import Page


def render(report: Report) -> str:
    cases = [_case(entry) for entry in report.entries]
    cases += [
        tag("testcase", tag("error", str(e), type="input", message=e.cause), classname=e.file, name="input")
        for e in report.failures
    ]
    counts = {
        "tests": len(cases),
        "failures": sum(case.find("failure") is not None for case in cases),
        "errors": sum(case.find("error") is not None for case in cases),
        "time": f"{sum(_seconds(entry) for entry in report.entries):.3f}",
    }
    notices = tag("system-out", "\n".join(report.notices)) if report.notices else None
    root = tag("testsuites", tag("testsuite", *cases, notices, name="fenceproof", skipped=0, **counts), **counts)
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="us-ascii").decode()}\n'


def _seconds(entry: Entry) -> float:
    return 0.0 if entry.cached else entry.result.seconds


def _case(entry: Entry) -> Element:
    page = Page()
    write_entry(page, entry)
    if entry.passed:
        body = tag("system-out", page.text())
    elif errors := [finding for finding in entry.open_findings if finding.severity == "error"]:
        body = tag("failure", page.text(), type=errors[0].kind, message=errors[0].message)
    else:
        # Not `skipped`, which most dashboards show as green.
        body = tag("error", page.text(), type=entry.outcome, message="; ".join(r.cause for r in entry.reasons))
    return tag("testcase", body, classname=entry.result.file, name=entry.name, time=f"{_seconds(entry):.3f}")
