"""Results of earlier runs, by a digest of everything that decides them. A damaged file is only a miss."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, is_dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from fenceproof import __version__
from fenceproof.project.storage import write_whole
from fenceproof.results import KernelResult, Witness

_OUR_FILE = re.compile(r"[0-9a-f]{64}\.json")
_hints = cache(get_type_hints)


@cache
def release() -> str:
    """The code itself counts, since two installs from git can have the same version number."""
    package = Path(__file__).parent.parent
    digest = hashlib.sha256(f"{__version__} {version('z3-solver')}".encode())
    for source in sorted(package.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def digest_of(*inputs: str) -> str:
    digests = (hashlib.sha256(text.encode(errors="surrogatepass")).digest() for text in (release(), *inputs))
    return hashlib.sha256(b"".join(digests)).hexdigest()


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._used: set[str] = set()

    def load(self, digest: str, file: str) -> tuple[list[KernelResult], list[str]] | None:
        """The results, and the names of all kernels of the module."""
        self._used.add(f"{digest}.json")
        try:
            stored = json.loads((self.folder / f"{digest}.json").read_bytes())
            results = [replace(_rebuild(KernelResult, data), file=file) for data in stored["results"]]
            return (results, list(_rebuild(tuple[str, ...], stored["kernels"]))) if results else None
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return None

    def store(self, digest: str, results: Sequence[KernelResult], kernels: Sequence[str]) -> None:
        """Raises InputError if the folder cannot be written."""
        if not self.folder.exists():
            write_whole(self.folder / ".gitignore", "*\n")
        stored = {"results": [asdict(_light(result)) for result in results], "kernels": kernels}
        write_whole(self.folder / f"{digest}.json", json.dumps(stored))

    def drop_unused(self) -> None:
        with suppress(OSError):
            for file in self.folder.iterdir():
                if _OUR_FILE.fullmatch(file.name) and file.name not in self._used:
                    file.unlink()


def _light(result: KernelResult) -> KernelResult:
    """Reports need of a witness only its CTAs; `verify` is the command that saves counterexamples."""
    findings = (replace(f, witness=f.witness and Witness(f.witness.grid, f.witness.ctas)) for f in result.findings)
    return replace(result, findings=tuple(findings))


def _rebuild(hint: Any, data: Any) -> Any:
    """The inverse of `asdict` and JSON, led by the type hints."""
    origin, arguments = get_origin(hint), get_args(hint)
    if isinstance(hint, type) and is_dataclass(hint):
        return hint(**{name: _rebuild(inner, data[name]) for name, inner in _hints(hint).items()})
    if origin is UnionType:
        return None if data is None else _rebuild(arguments[0], data)
    if origin is tuple:
        return tuple(_rebuild(arguments[0], item) for item in data)
    if origin is Mapping:
        return {key: _rebuild(arguments[1], value) for key, value in data.items()}
    if not (data in arguments if origin is Literal else isinstance(data, (int, float) if hint is float else hint)):
        raise TypeError(hint)
    return data
