"""Quotes the lines of a diagnostic, with a labelled underline at each site."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from unicodedata import combining, east_asian_width

from fenceproof.frames import inlining, lead_frame
from fenceproof.report.sources import Place, Sources
from fenceproof.report.terminal import Page
from fenceproof.report.wording import printable
from fenceproof.results import Site

WIDTH = 116  # beyond it, a label moves below its underline
MAX_QUOTED = 160  # characters of one line; a `wgmma` with its registers has thousands
_TOKEN = re.compile(r"(?:@!?%?\w+\s+)?[\w$%]+(?:(?:\.|::)\w+)*|\S")
_CALL = re.compile(r"(?!(?:if|for|while|switch)\b)[\w.:]+(?:<[^;()]*>)?\(")
_COMMENT = re.compile(r"(?<=[;{})])\s*/[/*]|\s#")


@dataclass(slots=True)
class _Mark:
    place: Place
    site: Site
    primary: bool
    ptx_lines: list[int]


def marked_span(place: Place, is_ptx: bool) -> tuple[int, int]:
    """An opcode, or the name of a call. Else the whole statement: compilers give only where it starts."""
    text = place.text or ""
    tokens = [match.span() for match in _TOKEN.finditer(text)] or [(0, 1)]
    start, end = next((span for span in tokens if span[1] >= place.column), tokens[0])
    if is_ptx or _CALL.match(text, start):
        return start, end
    statement = _COMMENT.split(text[start:])[0].rstrip().removesuffix(";")
    return start, max(end, start + len(statement))


def _cells(text: str) -> int:
    return sum(0 if combining(char) else 1 + (east_asian_width(char) in "WF") for char in printable(text))


class Snippet:
    def __init__(self, sources: Sources, sites: Sequence[Site], depth: int = 0) -> None:
        self._sources, self._depth = sources, depth
        marks: dict[tuple[str, int, int, str], _Mark] = {}
        for site in sites:
            place = sources.place(site, depth)
            mark = marks.setdefault(
                (place.file, place.line, place.column, site.label), _Mark(place, site, not marks, [])
            )
            if site.ptx_line not in mark.ptx_lines:
                mark.ptx_lines.append(site.ptx_line)
        self._marks = list(marks.values())
        self.margin = " " * max([2, *(len(str(mark.place.line)) for mark in self._marks)])

    def write(self, page: Page, kernel: str, style: str) -> None:
        if not self._marks:
            return
        page.line((f"{self.margin}--> ", "margin"), self._heading(self._marks[0], f" in `{kernel}`"))
        files = list(dict.fromkeys(self._file_of(mark) for mark in self._marks))
        for file in files:
            marks = sorted((m for m in self._marks if self._file_of(m) == file), key=lambda mark: mark.place.line)
            if file != files[0]:
                self.rule(page)
                page.line((f"{self.margin}::: ", "margin"), self._position(marks[0].place))
            self.rule(page)
            previous = None
            for number, on_line in groupby(marks, lambda mark: mark.place.line):
                if previous is not None and number > previous + 1:
                    page.line(("...", "margin"))
                self._quote(page, list(on_line), style)
                previous = number

    def rule(self, page: Page) -> None:
        page.line((f"{self.margin} |", "margin"))

    @staticmethod
    def _file_of(mark: _Mark) -> tuple[str, bool]:
        return mark.place.file, mark.place.on_disk

    def _is_ptx(self, place: Place) -> bool:
        return place.lines is self._sources.ptx_lines

    @staticmethod
    def _position(place: Place) -> str:
        if not place.on_disk:
            return f"{place.file}, PTX line {place.line}"
        return f"{place.file}:{place.line}" + (f":{place.column}" if place.column else "")

    def _heading(self, mark: _Mark, kernel: str) -> str:
        return self._position(mark.place) + kernel + self._elsewhere(mark)

    def _elsewhere(self, mark: _Mark) -> str:
        """The position in the other of the two languages."""
        if not self._is_ptx(mark.place):
            return f" ({self._sources.ptx_name(*mark.ptx_lines)})"
        frame = lead_frame(mark.site, self._depth)
        return f" (from {frame.file}:{frame.line})" if frame else ""

    def _quote(self, page: Page, marks: list[_Mark], style: str) -> None:
        place = marks[0].place
        text, is_ptx = place.text or "", self._is_ptx(place)
        first = max(0, marked_span(place, is_ptx)[0] - MAX_QUOTED // 4) if len(text) > MAX_QUOTED else 0
        last = first + MAX_QUOTED
        lead, tail = "..." * (first > 0), "..." * (len(text) > last)
        page.line((f"{place.line:>{len(self.margin)}} | ", "margin"), lead + text[first:last] + tail)
        for mark in marks:
            start, end = (min(max(at, first), last) for at in marked_span(mark.place, is_ptx))
            self._underline(page, mark, _cells(lead + text[first:start]), max(1, _cells(text[start:end])), style)

    def _underline(self, page: Page, mark: _Mark, indent: int, length: int, style: str) -> None:
        margin = (f"{self.margin} | {' ' * indent}", "margin")
        sign, style, elsewhere = ("^", style, "") if mark.primary else ("-", "margin", self._elsewhere(mark))
        underline, label = sign * length + " ", mark.site.label
        if label and length > 12 and indent + length + len(label + elsewhere) > WIDTH:
            page.line(margin, (underline.rstrip(), style))
            underline = ""
        page.line(margin, ((underline + label).rstrip(), style), (elsewhere, "dim"))
        if label and (inlined := inlining(mark.site, lead_frame(mark.site, self._depth))):
            page.line(margin, " " * len(underline), (inlined, "dim"))
