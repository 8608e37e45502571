"""Reads which kernels a project wants proved, from `fenceproof.toml` or `[tool.fenceproof]` in `pyproject.toml`."""

from __future__ import annotations

import glob
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from fenceproof.errors import InputError
from fenceproof.launch.tables import Table, parse_toml
from fenceproof.ptx.text import read_text
from fenceproof.run.options import DEFAULT_MEMORY, DEFAULT_TIMEOUT

FORMAT = 1
DEFAULT_BASELINE = "fenceproof-baseline.json"
MAX_BYTES = 1 << 20
MAX_TIMEOUT = 7 * 24 * 3600
_SETTINGS = ("model", "timeout", "memory", "accept", "nvcc_flags", "all_buffers")
_MINIMAL = 'list each input as a table `[[kernel]]` with a key such as `path = "src/gemm.cu"`'


@dataclass(frozen=True, slots=True)
class Settings:
    model: str = "default"
    timeout: float = DEFAULT_TIMEOUT
    memory: int = DEFAULT_MEMORY
    accept_bounded: bool = False
    nvcc_flags: tuple[str, ...] = ()
    all_buffers: bool = False


@dataclass(frozen=True, slots=True)
class Target:
    """One `[[kernel]]`. Paths are relative to the configuration's folder."""

    table: Table
    pattern: str
    name: str | None
    spec: Path | None
    settings: Settings

    def matches(self, root: Path) -> list[Path]:
        if os.path.lexists(root / self.pattern):
            return [Path(self.pattern)]
        return sorted(map(Path, glob.glob(self.pattern, root_dir=root, recursive=True)))

    def paths(self) -> list[Path]:
        """A pattern that matches nothing is an error: a renamed kernel must not drop out of CI unnoticed."""
        if found := self.matches(Path()):
            return found
        raise self.table.error("path", f"no file matches `{self.pattern}`")


@dataclass(frozen=True, slots=True)
class Config:
    file: Path
    targets: tuple[Target, ...]
    baseline: Path

    def inputs(self) -> set[Path]:
        """The files that it names."""
        root = self.file.parent
        named = [self.file, self.baseline, *(target.spec for target in self.targets if target.spec)]
        named += [Path(target.settings.model) for target in self.targets]
        matched = [path for target in self.targets for path in target.matches(root)]
        return {root / path for path in (*named, *matched)}


def find_config(start: Path) -> Path:
    """The nearest one, looking upwards but not beyond the repository."""
    for folder in (start, *start.parents):
        if (folder / "fenceproof.toml").is_file():
            return folder / "fenceproof.toml"
        pyproject = folder / "pyproject.toml"
        if pyproject.is_file() and "fenceproof" in _read(pyproject).table("tool").entries:
            return pyproject
        if (folder / ".git").exists():
            break
    cause = f"not found, and no pyproject.toml has `[tool.fenceproof]`; create it and {_MINIMAL}"
    raise InputError("fenceproof.toml", None, cause)


def read_config(file: Path) -> Config:
    file = file.absolute()  # the run changes folder
    top = _read(file)
    if file.name == "pyproject.toml":
        top = top.table("tool").table("fenceproof")
    top.one_of("format", [FORMAT])
    top.allow(("format", "kernel", "baseline", *_SETTINGS), {"path": "in a `[[kernel]]`", "spec": "in a `[[kernel]]`"})
    defaults = _settings(top, Settings())
    targets = tuple(_target(table, defaults) for table in top.tables("kernel"))
    if not targets:
        minimal = _MINIMAL.replace("[[", "[[tool.fenceproof.") if file.name == "pyproject.toml" else _MINIMAL
        raise InputError(str(file), None, f"there is nothing to check; {minimal}")
    return Config(file, targets, Path(_text(top, "baseline") or DEFAULT_BASELINE))


def _read(file: Path) -> Table:
    return parse_toml(read_text(file, MAX_BYTES), str(file))


def _target(table: Table, defaults: Settings) -> Target:
    table.allow(("path", "name", "spec", *_SETTINGS), {"baseline": "above the first `[[kernel]]`"})
    pattern, spec = _text(table, "path"), _text(table, "spec")
    if pattern is None:
        raise table.document.error(table.path, "each `[[kernel]]` needs a `path`")
    return Target(table, pattern, _text(table, "name"), Path(spec) if spec else None, _settings(table, defaults))


def _settings(table: Table, outer: Settings) -> Settings:
    accept = _text(table, "accept")
    if accept not in (None, "proved", "bounded"):
        raise table.error("accept", '`accept` must be "proved" or "bounded"')
    if not isinstance(all_buffers := table.entries.get("all_buffers", outer.all_buffers), bool):
        raise table.error("all_buffers", "`all_buffers` must be true or false")
    return replace(
        outer,
        model=_text(table, "model") or outer.model,
        timeout=table.integer("timeout", 1, MAX_TIMEOUT) or outer.timeout,
        memory=table.integer("memory", 1, 1 << 30) or outer.memory,
        accept_bounded=accept == "bounded" if accept else outer.accept_bounded,
        nvcc_flags=_flags(table) if "nvcc_flags" in table.entries else outer.nvcc_flags,
        all_buffers=all_buffers,
    )


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value) and "\0" not in value


def _text(table: Table, key: str) -> str | None:
    value: str | None = table.entries.get(key)
    if value is not None and not _is_text(value):
        raise table.error(key, f"`{key}` must be a string that is not empty")
    return value


def _flags(table: Table) -> tuple[str, ...]:
    flags = table.entries["nvcc_flags"]
    try:
        flags = shlex.split(flags) if isinstance(flags, str) else flags
    except ValueError as error:
        raise table.error("nvcc_flags", f"`nvcc_flags` cannot be split: {str(error).lower()}") from None
    if not isinstance(flags, list) or not all(map(_is_text, flags)):
        raise table.error("nvcc_flags", "`nvcc_flags` must be a string or a list of strings")
    return tuple(flags)
