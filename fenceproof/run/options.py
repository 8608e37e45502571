"""How to verify a kernel."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from fenceproof.reductions import Reduction

ENGINES = ("fast", "exact")
DEFAULT_TIMEOUT = 120.0
DEFAULT_MEMORY = 4096


@dataclass(frozen=True, slots=True)
class Options:
    kernels: tuple[str, ...] = ()  # names or patterns
    model: str = "default"
    engine: str = "fast"
    timeout: float = DEFAULT_TIMEOUT  # seconds for one kernel
    memory: int = DEFAULT_MEMORY  # MiB for one kernel
    advice: bool = True  # look for a fix, and prove it
    redundant: bool = False
    emit_smt: Path | None = None
    save_counterexamples: Path | None = None
    unchecked: frozenset[str] = frozenset()  # kinds of fault that are not looked for
    all_buffers: bool = False  # no proof may leave out a buffer that the kernel reads and writes
    without: frozenset[Reduction] = frozenset()  # shortcuts of the fast engine
    forbidden: frozenset[str] = frozenset()  # patterns that are errors, whatever the model rules
