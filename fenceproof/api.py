"""The Python API."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fenceproof.capture import hooks, spool
from fenceproof.capture.recording import Recording, entries_of
from fenceproof.errors import InputError
from fenceproof.inputs import Source, collect, source_of_text
from fenceproof.inputs.sources import ToolTimeout
from fenceproof.launch import Spec, parse_spec, read_spec
from fenceproof.ptx.text import decode
from fenceproof.results import Finding, KernelResult, Verdict
from fenceproof.run import Batch, Options, Request, summarize
from fenceproof.run.options import DEFAULT_MEMORY, DEFAULT_TIMEOUT, ENGINES

_WORST_FIRST: tuple[Verdict, ...] = ("violated", "unknown", "bounded", "proved")


@dataclass(frozen=True, slots=True)
class Verification:
    """The results of one call. It is true only if every kernel is proved, and `str()` gives the report."""

    kernels: tuple[KernelResult, ...]
    _ptx_texts: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    notices: tuple[str, ...] = ()  # what was left out, such as kernels that the spec does not name

    @property
    def verdict(self) -> Verdict:
        """The worst of the kernels' verdicts."""
        return min((kernel.verdict for kernel in self.kernels), key=_WORST_FIRST.index, default="unknown")

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(finding for kernel in self.kernels for finding in kernel.findings)

    def render(self, format: str = "text") -> str:
        """As `fenceproof verify --format` prints it."""
        from fenceproof.report import render

        return render(self.kernels, format, ptx_texts=self._ptx_texts, notices=self.notices)

    def __bool__(self) -> bool:
        return self.verdict == "proved"

    def __str__(self) -> str:
        return self.render()

    def __repr__(self) -> str:
        return f"<Verification {self.verdict}: kernels={len(self.kernels)}, findings={len(self.findings)}>"


def verify(
    target: Any,
    spec: str | os.PathLike[str] | None = None,
    *,
    kernel: str | None = None,
    model: str = "default",
    engine: str = "fast",
    timeout: float = DEFAULT_TIMEOUT,
    memory: int = DEFAULT_MEMORY,
    jobs: int | None = None,
    nvcc_flags: str | Sequence[str] = (),
    advice: bool = True,
    all_buffers: bool = False,
) -> Verification:
    """Verifies a path (PTX, CUDA source, a binary or a folder), PTX text, a `Recording`, or a compiled kernel of
    Triton, CuTe DSL or TileLang.

    `spec` is a path or TOML text; the other arguments are the flags of `fenceproof verify`. Raises `InputError`
    where that command exits with 2.
    """
    if engine not in ENGINES:
        raise ValueError(f"`engine` must be one of: {', '.join(ENGINES)}")
    if not (timeout > 0 and memory > 0 and (jobs is None or jobs > 0)):
        raise ValueError("`timeout`, `memory` and `jobs` must be positive")
    flags = shlex.split(nvcc_flags) if isinstance(nvcc_flags, str) else nvcc_flags
    options = Options((kernel,) if kernel else (), model, engine, timeout, memory, advice, all_buffers=all_buffers)
    try:
        sources = _sources(target, _spec(spec), flags, timeout)
    except ToolTimeout as late:
        return Verification((late.result(model),))
    report = summarize(Batch([Request(source, options) for source in sources], jobs).run(), model=model)
    if report.failures:
        raise report.failures[0]
    results = tuple(entry.result for entry in report.entries)
    return Verification(results, {source.file: source.text for source in sources}, tuple(report.notices))


def record(arch: str | None = None) -> Recording:
    """Collects the kernels that Triton, CuTe DSL and TileLang compile in a `with` block, also in child processes.

    With `arch`, such as "sm_90", they compile for that GPU and need none. A Triton launch then runs nothing.
    """
    return Recording(arch)


def _spec(spec: str | os.PathLike[str] | None) -> Spec | None:
    if spec is None:
        return None
    is_text = isinstance(spec, str) and (not spec or "\n" in spec or ("=" in spec and not os.path.isfile(spec)))
    return parse_spec(os.fspath(spec)) if is_text else read_spec(spec)


def _sources(target: Any, spec: Spec | None, nvcc_flags: Sequence[str], timeout: float) -> list[Source]:
    if isinstance(target, bytes):
        target = decode(target, "<ptx>")
    if isinstance(target, str) and ("\n" in target or target.lstrip().startswith(".version")):
        return [source_of_text(target, spec=spec)]
    if isinstance(target, str | os.PathLike):
        return collect(target, spec, nvcc_flags=nvcc_flags, timeout=timeout)
    if isinstance(target, Recording):
        sources, lost = spool.unpack(entries_of(target))
        if lost or not sources:
            raise lost[0] if lost else InputError("<recording>", None, spool.NOTHING_COMPILED)
        return [replace(source, spec=spec) for source in sources]
    if source := hooks.compiled_source(target):
        return [replace(source, spec=spec)]
    hint = "; compile or launch it within `fenceproof.record()`, and pass that" if callable(target) else ""
    raise TypeError(f"expected a path, PTX text, a recording or a compiled kernel, not {type(target).__name__}{hint}")
