"""Finds the PTX behind an input. Nothing here parses it, so sources are cheap to hash and to hand to a worker."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fenceproof.errors import InputError
from fenceproof.launch import Spec, find_metadata, find_spec, read_spec
from fenceproof.ptx.text import MAX_BYTES, binary_kind, decode, normalize, read_bytes
from fenceproof.results import KernelResult, Reason

STDIN = "-"


class ToolTimeout(InputError):
    """nvcc or cuobjdump ran out of time. The file may be fine, so `verify` answers `unknown` for it."""

    def result(self, model: str) -> KernelResult:
        reason = Reason(self.cause, remedy="raise `--timeout`")
        return KernelResult(self.file, Path(self.file).stem, "unknown", model=Path(model).stem, reasons=(reason,))


@dataclass(frozen=True, slots=True)
class Source:
    """One PTX module and all else that its verdicts depend on. The spec's own text is `spec.document.text`."""

    file: str  # as it is shown
    text: str
    spec: Spec | None = None
    metadata: Mapping[str, Any] | None = None  # Triton's
    assumptions: tuple[str, ...] = ()  # about how the PTX was made


def collect(
    name: str | os.PathLike[str],
    spec: Spec | None = None,
    *,
    nvcc_flags: Sequence[str] = (),
    timeout: float | None = None,
    failures: list[InputError] | None = None,
) -> list[Source]:
    """The sources of a file, a folder or `-`. Without `spec`, each file's own is looked for beside it.

    Raises `InputError`, except that a bad file within a folder goes to `failures` if that is given.
    """
    if os.fspath(name) == STDIN:
        return [source_of_text(decode(sys.stdin.buffer.read(MAX_BYTES + 1), "<stdin>"), "<stdin>", spec)]
    path = Path(name)
    if not os.path.isdir(path):
        return _file(path, spec, nvcc_flags, timeout)
    sources, broken = [], []
    for file in _ptx_files(path):
        try:
            sources += [source for source in _file(file, spec, (), timeout) if ".entry" in source.text]
        except InputError as error:
            if failures is None:
                raise
            broken.append(error)
    if not sources and not broken:
        raise InputError(str(path), None, "this folder holds no `.ptx` file with a kernel; name `.cu` files one by one")
    if failures is not None:
        failures += broken
    return sources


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


def _ptx_files(folder: Path) -> list[Path]:
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in files if name.lower().endswith(".ptx")]
    return sorted(found)


def _file(path: Path, spec: Spec | None, nvcc_flags: Sequence[str], timeout: float | None) -> list[Source]:
    try:
        path.stat()
        is_binary = path.is_file() and _is_binary(path)  # a pipe can be read only once
        spec_path = None if spec else find_spec(path)
    except (OSError, ValueError) as error:
        raise InputError(str(path), None, f"cannot read it: {getattr(error, 'strerror', None) or error}") from None
    spec = read_spec(spec_path) if spec_path else spec
    if path.suffix == ".py":
        cause = "this is Python; run it, then verify Triton's cache folder, or use `pytest --fenceproof`"
        raise InputError(str(path), None, cause)
    if not is_binary and path.suffix != ".cu":
        return [Source(str(path), normalize(decode(read_bytes(path), str(path))), spec, find_metadata(path))]

    from fenceproof.inputs.toolkit import compile_cuda, extract_ptx  # most runs start no program

    if not is_binary:
        text, assumptions = compile_cuda(path, nvcc_flags, timeout)
        return [Source(str(path), normalize(text), spec, assumptions=assumptions)]
    modules = extract_ptx(path, timeout)
    names = [str(path)] if len(modules) == 1 else [f"{path}({member})" for member in modules]
    return [Source(name, normalize(text), spec) for name, text in zip(names, modules.values(), strict=True)]


def _is_binary(path: Path) -> bool:
    with path.open("rb") as stream:
        return binary_kind(stream.read(8)) is not None
