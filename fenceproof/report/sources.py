"""Finds the text behind a site: the user's source where it can be found, and the PTX."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fenceproof.errors import InputError
from fenceproof.frames import base_name, brief, is_library, lead_frame
from fenceproof.ptx.locations import LineTable
from fenceproof.ptx.syntax import SourceLocation
from fenceproof.ptx.text import MAX_BYTES, read_text
from fenceproof.results import Site

# A `.file` directive can name anything, and reports get published: quote only what looks like a source file.
SOURCE_SUFFIXES = frozenset(
    (".cu", ".cuh", ".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".hxx", ".inc", ".inl", ".ipp", ".tpp",
     ".py", ".jl", ".rs", ".mojo", ".mlir", ".ttir", ".ttgir", ".ll")
)  # fmt: skip
MAX_SOURCE_BYTES = 16 << 20
_PROJECT_MARKS = (".git", ".hg", "fenceproof.toml")


class Place(NamedTuple):
    """A position in a file whose lines we may have."""

    file: str
    line: int
    column: int = 0  # from 1; 0 if it is not known
    lines: Sequence[str] = ()
    on_disk: bool = True  # False for PTX that was built or extracted on the way

    @property
    def text(self) -> str | None:
        return self.lines[self.line - 1] if 0 < self.line <= len(self.lines) else None


def split_lines(text: str) -> list[str]:
    # `str.splitlines` also splits at form feeds and the like, which compilers do not count.
    return [line.removesuffix("\r") for line in text.removeprefix("\ufeff").removesuffix("\n").split("\n")]


def shown_path(path: Path | str) -> str:
    """Relative to the current folder if it lies inside, as editors and CI want it."""
    absolute = Path(os.path.abspath(path))
    return (absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else absolute).as_posix()


def _read(path: Path, limit: int = MAX_BYTES) -> list[str] | None:
    try:
        return _lines_of(read_text(path, limit)) if os.path.isfile(path) else None
    except InputError:
        return None


def project_of(folder: Path) -> Path:
    """The nearest repository or Fenceproof project around a folder, else the folder itself."""
    real = Path(os.path.realpath(folder))
    around = (up for up in (real, *real.parents) if any(os.path.exists(up / mark) for mark in _PROJECT_MARKS))
    return next(around, real)


# The kernels of a module share its text and sources, and are reported one after another.
_lines_of = lru_cache(16)(split_lines)
_line_table = lru_cache(2)(LineTable)


class Sources:
    """It quotes only files of the project that the run was started in or the input lies in, unless `anywhere`."""

    def __init__(self, file: str, ptx_text: str | None = None, *, anywhere: bool = False) -> None:
        self.file, self._ptx_text, self._anywhere = file, ptx_text, anywhere
        self.is_ptx_file = file.lower().endswith(".ptx")
        self._found: dict[str, tuple[str, list[str]] | None] = {}

    @cached_property
    def ptx_lines(self) -> list[str]:
        if self._ptx_text is not None:
            return _lines_of(self._ptx_text)
        return (_read(Path(self.file)) if self.is_ptx_file else None) or []

    def ptx_name(self, *lines: int) -> str:
        numbers = ", ".join(map(str, lines))
        return f"{base_name(self.file)}:{numbers}" if self.is_ptx_file else f"PTX line {numbers}"

    def brief(self, site: Site, depth: int = 0) -> str:
        frame = lead_frame(site, depth)
        return brief(frame) if frame else self.ptx_name(site.ptx_line)

    def site_at(self, ptx_line: int) -> Site:
        """For what comes with a PTX line only."""
        if not ptx_line:
            return Site(0)
        return Site(ptx_line, source=_line_table(self._ptx_text or "\n".join(self.ptx_lines)).source_of(ptx_line))

    def in_ptx(self, site: Site) -> Place:
        column = site.ptx_column + 1 if site.ptx_column else 0
        return Place(self.file, site.ptx_line, column, self.ptx_lines, self.is_ptx_file)

    def in_source(self, frame: SourceLocation | None) -> Place | None:
        if frame is None:
            return None
        if frame.file not in self._found:
            self._found[frame.file] = self._find(frame.file)
        found = self._found[frame.file]
        if found is None or frame.line > len(found[1]):
            return None
        return Place(found[0], frame.line, frame.column, found[1])

    def place(self, site: Site, depth: int = 0) -> Place:
        """The site in the user's source, or in the PTX if the source is not at hand."""
        return self.in_source(lead_frame(site, depth)) or self.in_ptx(site)

    def _find(self, written: str) -> tuple[str, list[str]] | None:
        if Path(written).suffix.lower() in SOURCE_SUFFIXES:
            for path in self._candidates(written):
                if self._may_quote(path) and (lines := _read(path, MAX_SOURCE_BYTES)) is not None:
                    return shown_path(path), lines
        return None

    def _may_quote(self, path: Path) -> bool:
        if self._anywhere or not os.path.isfile(path):
            return self._anywhere
        real, folders = Path(os.path.realpath(path)), (Path(), Path(self.file).parent)
        return real.suffix.lower() in SOURCE_SUFFIXES and any(real.is_relative_to(project_of(f)) for f in folders)

    def _candidates(self, written: str) -> Iterator[Path]:
        """As written, then ever shorter tails of the path, since the PTX may have been built in another checkout."""
        beside = Path(self.file).parent
        parts = PurePosixPath(written.replace("\\", "/")).parts
        # A library's `util.hpp` must not be mistaken for the user's.
        for start in range(1 if is_library(written) else len(parts)):
            for folder in (beside, Path(), beside / ".."):
                yield folder.joinpath(*parts[start:])
