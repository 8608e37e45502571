"""Files that a command writes. None replaces an input, and none is left over from an earlier run or half written."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import click

from fenceproof.errors import InputError
from fenceproof.inputs.neighbours import spec_paths
from fenceproof.report import Report, render_report
from fenceproof.report.sources import SOURCE_SUFFIXES

# Of inputs that are found on the way: in a folder, through `#include`, or beside another.
_INPUT_SUFFIXES = frozenset({*SOURCE_SUFFIXES, ".toml", ".ptx"})


def refuse_inputs(option: str, output: Path, inputs: Iterable[str | Path | None], *, suffix: str = "") -> None:
    """`suffix` is one that this output may have although inputs have it too."""
    named = [Path(file) for file in inputs if file and Path(file).name]
    named += [spec for file in named for spec in spec_paths(file)]
    real = Path(os.path.realpath(output))
    if any(_is_same(output, file) for file in named) or _is_metadata(output) or _is_metadata(real):
        raise click.UsageError(f"{option} would overwrite the input {str(output)!r}")
    if {output.suffix.lower(), real.suffix.lower()} & (_INPUT_SUFFIXES - {suffix}):
        raise click.UsageError(f"{option} would overwrite {str(output)!r}, which has the name of an input")


def _is_same(first: Path, second: Path) -> bool:
    with suppress(OSError, ValueError):
        return first.samefile(second) and first.is_file()
    return os.path.realpath(first) == os.path.realpath(second)


def _is_metadata(file: Path) -> bool:
    with suppress(OSError):
        return file.suffix == ".json" and file.with_suffix(".ptx").exists() and b"num_warps" in _letters(file)
    return False


def _letters(file: Path) -> bytes:
    return file.read_bytes().replace(b"\0", b"") if file.is_file() else b""


class ReportFiles:
    """By their formats."""

    def __init__(self, files: Mapping[str, Path | None], inputs: Iterable[str | Path | None]) -> None:
        self._files = {format: path for format, path in files.items() if path}
        named, earlier = list(inputs), dict[str, Path]()
        for format, path in self._files.items():
            refuse_inputs(f"--{format}", path, named)
            for other in (other for other, taken in earlier.items() if _is_same(path, taken)):
                raise click.UsageError(f"--{other} and --{format} name the same file")
            earlier[format] = path

    def clear(self) -> None:
        """Before the work: however it ends, the last run's verdict must not stand for this one's."""
        for path in self._files.values():
            _discard(path)

    def write(self, report: Report) -> list[InputError]:
        failures = []
        for format, path in self._files.items():
            try:
                write_file(path, render_report(report, format))
            except InputError as error:
                failures.append(error)
        return failures


def write_file(path: Path, text: str, *, overwrite: bool = True) -> None:
    is_open = False
    try:
        with path.open("w" if overwrite else "x", encoding="utf-8", errors="backslashreplace") as stream:
            is_open = True
            stream.write(text)
    except FileExistsError:
        raise InputError(str(path), None, "this file exists, and is left as it is") from None
    except OSError as error:
        if is_open:
            _discard(path)
        raise InputError(str(path), None, f"cannot write it: {error.strerror}") from None


def _discard(path: Path) -> None:
    """A link is kept, and a device left alone."""
    if not os.path.isfile(path) or path.absolute().is_relative_to("/dev/fd") or path.parent == Path("/dev"):
        return
    try:
        os.unlink(os.path.realpath(path))
    except OSError:
        with suppress(OSError):
            os.truncate(path, 0)
