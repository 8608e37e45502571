"""Follows the `.loc` directives of a module."""

from __future__ import annotations

from collections.abc import Mapping

from fenceproof.ptx.syntax import SourceLocation
from fenceproof.ptx.text import Malformed

_MAX_FRAMES = 256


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
