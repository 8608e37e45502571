"""What an input becomes. Nothing here is parsed, so a source is cheap to hash and to hand to a worker."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fenceproof.errors import InputError
from fenceproof.launch import Spec
from fenceproof.ptx.syntax import Dim3
from fenceproof.results import KernelResult, Reason

_ENTRY = re.compile(r"\.entry\s+([\w$%]+)")


class ToolTimeout(InputError):
    """nvcc or cuobjdump ran out of time. The file may be fine, so `verify` answers `unknown` for it."""

    def result(self, model: str) -> KernelResult:
        reason = Reason(self.cause, remedy="raise `--timeout`")
        return KernelResult(self.file, Path(self.file).stem, "unknown", model=Path(model).stem, reasons=(reason,))


@dataclass(frozen=True, slots=True)
class Shape:
    """A launch that the command line or the host code gives, as far as it is constant."""

    block: Dim3 | None = None
    cluster: Dim3 | None = None
    grid: Dim3 | None = None
    dynamic_shared: int | None = None
    arguments: tuple[int | None, ...] = ()
    is_up_to_callers: bool = False  # the block is a parameter of a function that nothing in sight calls
    origin: str = field(default="the command line", compare=False)


@dataclass(frozen=True, slots=True)
class Source:
    """One PTX module and all else that its verdicts depend on. The spec's own text is `spec.document.text`."""

    file: str  # as it is shown
    text: str
    spec: Spec | None = None
    metadata: Mapping[str, Any] | None = None  # Triton's
    assumptions: tuple[str, ...] = ()  # about how the PTX was made
    notices: tuple[str, ...] = ()  # what was left out or warned of on the way to it
    optional: bool = False  # one of several in its input, and it need not hold a kernel to verify
    machine_only: tuple[str, ...] = ()  # kernels of the same binary that have no PTX
    given: Shape = Shape()  # goes before the spec
    launches: Mapping[str, tuple[Shape, ...]] = field(default_factory=dict)  # of the host code, by kernel
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of parameters in CUDA source, by kernel


@dataclass(slots=True)
class Reading:
    """How inputs are read, and what came to light."""

    spec: Spec | None = None  # None: each file's own, beside it
    nvcc_flags: tuple[str, ...] = ()
    timeout: float | None = None
    jobs: int = 1
    given: Shape = Shape()
    failures: list[InputError] = field(default_factory=list)  # parts of an input that could not be read
    consulted: set[Path] = field(default_factory=set)  # files and folders, also those that were looked for in vain


def kernel_names(text: str) -> list[str]:
    """At a glance, so a comment may add one."""
    return _ENTRY.findall(text)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
