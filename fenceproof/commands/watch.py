"""`fenceproof verify --watch`: reads an input again when one of the files that went into it changes."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fenceproof.errors import InputError
from fenceproof.inputs.source import Reading, Source
from fenceproof.inputs.sources import read_input
from fenceproof.launch import read_spec

_POLL_SECONDS = 0.05
_POLL_SHARE = 10  # with many files, looking takes at most one part in so many of the time
_Stamp = tuple[int, int, int] | None


class Read(NamedTuple):
    """What one input gave."""

    sources: list[Source]
    failures: list[InputError]
    stamps: dict[Path, _Stamp]  # None also for a file that changed while it was read

    def is_current(self) -> bool:
        return all(_stamp(path) == stamp for path, stamp in self.stamps.items())


def read(file: str, spec_file: str | None, how: Reading, before: Read | None = None) -> Read:
    start = time.time_ns()
    reading = replace(how, failures=[], consulted={Path(spec_file)} if spec_file else set())
    sources: list[Source] = []
    try:
        reading.spec = read_spec(spec_file) if spec_file else None
        sources = read_input(file, reading)
    except InputError as error:
        reading.failures.append(error)
    # A build that fails may not get as far as to name its headers.
    paths = reading.consulted | (before.stamps.keys() if before and reading.failures else set())
    stamps = {path: _stamp(path) for path in paths}
    end = time.time_ns()
    return Read(sources, reading.failures, {p: None if s and start <= s[0] <= end else s for p, s in stamps.items()})


def rounds(files: Sequence[str], spec_file: str | None, how: Reading, model: str) -> Iterator[list[Read]]:
    """The inputs now, and again each time that they have come to differ. It never ends."""
    reads, model_stamp = [read(file, spec_file, how) for file in files], _stamp(Path(model))
    yield reads
    while True:
        start = time.monotonic()
        is_stale = [not each.is_current() for each in reads]
        # Also after a change: an editor may save in several steps.
        time.sleep(max(_POLL_SECONDS, _POLL_SHARE * (time.monotonic() - start)))
        before, earlier_model, model_stamp = reads, model_stamp, _stamp(Path(model))
        reads = [
            read(file, spec_file, how, each) if stale else each
            for file, each, stale in zip(files, reads, is_stale, strict=True)
        ]
        if model_stamp != earlier_model or (any(is_stale) and _contents(reads) != _contents(before)):
            yield reads


def _contents(reads: Sequence[Read]) -> object:
    return [(each.sources, list(map(str, each.failures))) for each in reads]


def _stamp(path: Path) -> _Stamp:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino
