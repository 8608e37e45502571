"""Proves a kernel again with some changes made."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from fenceproof.errors import InputError, Undecided
from fenceproof.launch.types import Launch
from fenceproof.model import Model
from fenceproof.ptx import kernel_of
from fenceproof.ptx.reader import outline
from fenceproof.ptx.syntax import Instruction, Module
from fenceproof.repair.changes import Change, Editor, edits_of
from fenceproof.repair.edits import apply_edits, original_offset
from fenceproof.repair.flow import Flow
from fenceproof.results import Finding, KernelResult, Site

_LEAST_SECONDS, _SLOWDOWN = 20.0, 8  # one hard variant must not use up the time of all the others


class OutOfTime(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Trial:
    changes: tuple[Change, ...]
    text: str
    result: KernelResult

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.result.findings if finding.severity == "error"]

    @property
    def is_clean(self) -> bool:
        return self.result.verdict in ("proved", "bounded")


@dataclass(slots=True)
class Prover:
    """For one kernel. Changes always name the instructions of the original."""

    module: Module
    name: str
    launch: Launch
    model: Model
    original: KernelResult
    deadline: float | None
    proofs: int = 0
    editor: Editor = field(init=False)

    def __post_init__(self) -> None:
        entry = next(entry for entry in self.module.entries if entry.name == self.name)
        self.editor = Editor(self.module, Flow(kernel_of(self.module, entry)))

    def attempt(self, changes: Sequence[Change]) -> Trial | None:
        """None if the changes do not fit together. Raises `OutOfTime`."""
        from fenceproof.prove import verify_kernel  # a replay uses this package's edits, and must not need Z3

        now = time.monotonic()
        if self.deadline is not None and now >= self.deadline:
            raise OutOfTime
        until = min(now + max(_LEAST_SECONDS, _SLOWDOWN * self.original.seconds), self.deadline or float("inf"))
        try:
            text = apply_edits(self.module.text, edits_of(changes))
            module = outline(text, self.module.file).module(only_entry=self.name)
            kernel = kernel_of(module, module.entries[0])
        except (ValueError, InputError, Undecided):
            return None
        self.proofs += 1
        result = verify_kernel(module, kernel, self.launch, self.model, deadline=until, confirm=False)
        if result.verdict in ("bounded", "unknown") and self.deadline is not None and time.monotonic() >= self.deadline:
            raise OutOfTime  # the verdict says more about the clock than about the change
        return Trial(tuple(changes), text, result)

    def locate(self, trial: Trial, site: Site) -> Instruction:
        """The original's instruction for a site of a changed kernel. New code counts as its anchor."""
        rest = trial.text.split("\n", site.ptx_line - 1)[-1]
        offset = len(trial.text) - len(rest) + site.ptx_column
        return self.editor.flow.at_offset(original_offset(self.module.text, edits_of(trial.changes), offset))
