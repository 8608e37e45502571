"""Turns results into text for people and for tools. Each format is a module, imported only when it is asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import import_module
from types import MappingProxyType

from fenceproof.report.entries import Entry, Report
from fenceproof.results import KernelResult

__all__ = ["FORMATS", "Entry", "Report", "render", "render_report"]

FORMATS = ("text", "json", "sarif", "junit", "github", "html")


def render(
    results: Sequence[KernelResult],
    format: str,
    *,
    color: bool = False,
    ptx_texts: Mapping[str, str] = MappingProxyType({}),
    accept_bounded: bool = False,
    notices: Sequence[str] = (),
) -> str:
    """The whole report, ending in a newline. `ptx_texts` gives the PTX by `KernelResult.file`, where no file has it."""
    entries = [Entry(result, ptx_texts.get(result.file), accept_bounded=accept_bounded) for result in results]
    return render_report(Report(entries, notices=notices, color=color), format)


def render_report(report: Report, format: str) -> str:
    if format not in FORMATS:
        raise ValueError(f"unknown format `{format}`; choose one of: {', '.join(FORMATS)}")
    text: str = import_module(f"{__name__}.as_{format}").render(report)
    return text
