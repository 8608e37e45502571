"""Follows the `.loc` directives of a module."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress

from fenceproof.ptx.syntax import SourceLocation
from fenceproof.ptx.text import Lines, Malformed, blank_comments

_MAX_FRAMES = 256
_FILE = re.compile(r'\.file\s+(\d{1,10})\s+("(?>(?:[^"\\\n]|\\.)*)")')
_LOC_OR_FUNCTION = re.compile(r"\.loc((?:\s+\d+){3}(?:\s*,[^,]*+,\s*inlined_at(?:\s+\d+){3})?)|\.(?:entry|func)\b")


class Locations:
    def __init__(self, files: Mapping[int, str]) -> None:
        self.current: SourceLocation | None = None
        self._files = files
        # `inlined_at` names only the next frame; the frames beyond are those of its latest `.loc`.
        self._frames: dict[tuple[str, ...], tuple[SourceLocation, ...]] = {}
        self._places: dict[tuple[str, ...], tuple[SourceLocation, ...]] = {}

    def advance(self, arguments: str) -> None:
        words = arguments.replace(",", " ").split()
        key, outer = tuple(words[:3]), tuple(words[-3:])
        frames = (self._frames.get(outer) or self._place(outer))[-_MAX_FRAMES:] if len(words) > 3 else ()
        place = self._place(key)
        self._frames[key] = place + frames
        if place:
            here = place[0]
            self.current = SourceLocation(here.file, here.line, here.column, frames) if frames else here

    def _place(self, key: tuple[str, ...]) -> tuple[SourceLocation, ...]:
        """One frame, or none for line 0, which marks code with no place of its own."""
        if key not in self._places:
            if any(len(word) > 10 for word in key):
                raise Malformed("a number of this `.loc` is too large")
            file, line, column = map(int, key)
            known = line and file in self._files
            self._places[key] = (SourceLocation(self._files[file], line, column),) if known else ()
        return self._places[key]


class LineTable:
    """The source of any line of a module, from one scan of its text."""

    def __init__(self, text: str) -> None:
        self._starts: list[int] = [0]
        self._sources: list[SourceLocation | None] = [None]
        with suppress(Malformed):
            code, lines = blank_comments(text), Lines(text)
            locations = Locations({int(number): unquote(name) for number, name in _FILE.findall(code)})
            is_head = False
            for found in _LOC_OR_FUNCTION.finditer(code):
                if not found[1]:
                    locations.current, is_head = None, True
                else:
                    locations.advance(found[1])
                    if is_head:  # compilers begin a function with the line that declares it
                        self._sources[-1], is_head = locations.current, False
                self._starts.append(lines.line(found.start()))
                self._sources.append(locations.current)

    def source_of(self, line: int) -> SourceLocation | None:
        return self._sources[bisect_right(self._starts, line) - 1]


def unquote(string: str) -> str:
    """Compilers escape backslashes and quotes, and write other bytes of a path in octal."""

    def unescape(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 8)]) if match[1] else match[2]

    escaped = string[1:-1].encode(errors="replace")
    return re.sub(rb'\\(?:([0-3][0-7]{2})|([\\"]))', unescape, escaped).decode(errors="replace")
