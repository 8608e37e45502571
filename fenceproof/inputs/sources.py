"""Finds the PTX behind an input."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fenceproof.errors import InputError
from fenceproof.inputs.folders import ptx_files
from fenceproof.inputs.neighbours import metadata_for, spec_for
from fenceproof.inputs.source import Reading, Source, ToolTimeout, kernel_names, usable_cores
from fenceproof.launch import Spec
from fenceproof.launch.demangle import names_kernel
from fenceproof.ptx.text import MAX_BYTES, binary_kind, decode, normalize, read_text, unreadable

__all__ = ["Source", "ToolTimeout", "collect", "read_input", "source_of_text", "source_of_triton"]

STDIN = "-"


def collect(
    name: str | os.PathLike[str],
    spec: Spec | None = None,
    *,
    nvcc_flags: Sequence[str] = (),
    timeout: float | None = None,
) -> list[Source]:
    """The sources of one input. Raises `InputError` if any part of it cannot be read."""
    reading = Reading(spec, tuple(nvcc_flags), timeout, usable_cores())
    sources = read_input(name, reading)
    if reading.failures:
        raise reading.failures[0]
    return sources


def read_input(name: str | os.PathLike[str], reading: Reading) -> list[Source]:
    """The sources of a file, a folder or `-`. What cannot be read goes to `reading.failures`."""
    path = Path(name)
    try:
        if os.fspath(name) == STDIN:
            sources = [source_of_text(_standard_input(), "<stdin>", reading.spec)]
        else:
            sources = _folder(path, reading) if os.path.isdir(path) else _file(path, reading)
    except InputError as error:
        reading.failures.append(error)
        return []
    return [replace(source, given=reading.given) for source in sources]


def source_of_text(text: str, file: str = "<ptx>", spec: Spec | None = None) -> Source:
    return Source(file, normalize(text), spec)


def source_of_triton(kernel: Any, spec: Spec | None = None) -> Source:
    """For what `triton.compile`, a launch or `warmup` returns."""
    metadata = kernel.metadata if isinstance(kernel.metadata, Mapping) else kernel.metadata._asdict()
    file = f"{metadata.get('name', 'kernel')}.ptx"
    file = str(getattr(kernel, "metadata_group", {}).get(file, file))
    if "ptx" not in kernel.asm:
        raise InputError(file, None, "this Triton kernel has no PTX; it must be compiled for an NVIDIA target")
    return Source(file, normalize(kernel.asm["ptx"]), spec, metadata)


def _standard_input() -> str:
    try:
        data = sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
    except OSError as error:
        raise unreadable("<stdin>", error) from None
    if len(data) > MAX_BYTES:
        raise InputError("<stdin>", None, f"the input is larger than the limit of {MAX_BYTES >> 20} MiB")
    return decode(data, "<stdin>")


def _folder(path: Path, reading: Reading) -> list[Source]:
    failed = len(reading.failures)
    files, notices = ptx_files(path, reading)
    sources = [source for file in files for source in read_input(file, reading)]
    if len(reading.failures) == failed and not any(".entry" in source.text for source in sources):
        database = path / "compile_commands.json"
        instead = f"name {database}" if os.path.isfile(database) else "name `.cu` files one by one"
        raise InputError(str(path), None, f"this folder holds no `.ptx` file with a kernel; {instead}")
    sources = [source if kernel_names(source.text) else replace(source, optional=True) for source in sources]
    return [*(replace(first, notices=(*notices, *first.notices)) for first in sources[:1]), *sources[1:]]


def _file(path: Path, reading: Reading) -> list[Source]:
    reading.consulted.add(path)
    try:
        path.stat()
        is_binary = path.is_file() and _is_binary(path)  # a pipe can be read only once
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
    if path.suffix == ".py":
        cause = "this is Python; run it, then verify Triton's cache folder, or use `pytest --fenceproof`"
        raise InputError(str(path), None, cause)
    if path.name == "CMakeLists.txt":
        cause = "configure with `-DCMAKE_EXPORT_COMPILE_COMMANDS=ON`, then name the build's `compile_commands.json`"
        raise InputError(str(path), None, cause)
    # Most runs start no program, and load none of this.
    if is_binary:
        from fenceproof.inputs.binaries import embedded_sources

        return _as_parts(embedded_sources(path, spec_for(path, reading), reading))
    if path.suffix in (".cu", ".json"):
        from fenceproof.inputs.compile_commands import cuda_commands
        from fenceproof.inputs.nvcc import Command, built_sources

        commands = [Command(path, reading.nvcc_flags)] if path.suffix == ".cu" else cuda_commands(path, reading)
        return _as_parts(built_sources(commands, reading))
    spec = spec_for(path, reading)
    return [Source(str(path), normalize(read_text(path)), spec, metadata_for(path, reading))]


def _as_parts(sources: list[Source]) -> list[Source]:
    """Of the modules of one input, it is enough that one has a kernel, or the kernel that their spec names."""

    def has_its_kernel(source: Source) -> bool:
        pattern = (source.spec and source.spec.kernel) or "*"
        return any(names_kernel(pattern, name) for name in kernel_names(source.text))

    served = {source.spec and source.spec.document.file for source in sources if has_its_kernel(source)}

    def is_optional(source: Source) -> bool:
        return source.spec.document.file in served if source.spec and source.spec.kernel else bool(served)

    return [replace(source, optional=is_optional(source)) for source in sources]


def _is_binary(path: Path) -> bool:
    with path.open("rb") as stream:
        return binary_kind(stream.read(8)) is not None
