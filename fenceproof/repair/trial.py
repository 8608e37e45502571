"""Proves a kernel again with some changes made."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from msgspec import Struct

from fenceproof.errors import InputError, Undecided
from fenceproof.launch.types import Launch
from fenceproof.model import Model
from fenceproof.ptx import kernel_of
from fenceproof.ptx.reader import outline
from fenceproof.ptx.syntax import Function, Instruction, Module
from fenceproof.repair.changes import Change, Editor, edits_of
from fenceproof.repair.edits import apply_edits, original_offset
from fenceproof.repair.flow import Flow
from fenceproof.results import Finding, KernelResult, Site

_LEAST_SECONDS, _SLOWDOWN = 20.0, 8  # one hard variant must not use up the time of all the others
_WITNESS_SECONDS = 3.0
_SHARE = 0.8  # of the time left. But an error is often found much sooner than a proof.


class OutOfTime(Exception):
    pass


class _Enough(Exception):
    def __init__(self, result: KernelResult) -> None:
        self.result = result


def verify_until(
    module: Module, kernel: Function, launch: Launch, model: Model, deadline: float,
    is_enough: Callable[[KernelResult], bool], confirm: bool = True,
) -> KernelResult:  # fmt: skip
    """Gives the first partial result that is enough, or else the whole one."""
    from fenceproof.prove import verify_kernel  # a replay uses this package's edits, and must not need Z3

    def on_partial(result: KernelResult) -> None:
        if is_enough(result):
            raise _Enough(result)

    try:
        return verify_kernel(module, kernel, launch, model, deadline=deadline, confirm=confirm, on_partial=on_partial)
    except _Enough as enough:
        return enough.result


class Trial(Struct, frozen=True):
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
    proof_seconds: float = 0.0  # the least that one is expected to take
    proofs: int = 0
    editor: Editor = field(init=False)
    _slowest_error: float = field(init=False)

    def __post_init__(self) -> None:
        entry = next(entry for entry in self.module.entries if entry.name == self.name)
        self._slowest_error = self.original.seconds
        self.editor = Editor(self.module, Flow(kernel_of(self.module, entry)))

    def attempt(self, changes: Sequence[Change], until: Callable[[Trial], bool] = lambda _: False) -> Trial | None:
        """None if the changes do not fit together. Raises `OutOfTime`."""
        now, deadline = time.monotonic(), self.deadline or math.inf
        if now + self.proof_seconds >= deadline:
            raise OutOfTime
        seconds = max(_LEAST_SECONDS, _SLOWDOWN * self.original.seconds, _SHARE * ((self.deadline or now) - now))
        try:
            text = apply_edits(self.module.text, edits_of(changes))
            module, kernel = self._read(text)
        except (ValueError, InputError, Undecided):
            return None
        self.proofs += 1
        trial = partial(Trial, tuple(changes), text)
        limit = min(now + seconds, deadline)
        result = verify_until(module, kernel, self.launch, self.model, limit, lambda r: until(trial(r)), confirm=False)
        if result.verdict == "violated":
            self._slowest_error = max(self._slowest_error, result.seconds)
        elif result.verdict != "proved" and time.monotonic() >= deadline and not self.has_outlasted_errors(result):
            raise OutOfTime  # the verdict says more about the clock than about the change
        return trial(result)

    def has_outlasted_errors(self, result: KernelResult) -> bool:
        """Whether it has run for so long that an error would most likely have shown."""
        return result.seconds >= 3 * self._slowest_error

    def _read(self, text: str) -> tuple[Module, Function]:
        module = outline(text, self.module.file).module(only_entry=self.name)
        return module, kernel_of(module, module.entries[0])

    def shows(self, trial: Trial, error: Finding) -> bool:
        """Whether the interpreter still sees the error in the launch of its witness."""
        from fenceproof.oracles.interpret import confirm

        return confirm(self._read(trial.text)[1], self.launch, self.model, error, self.deadline, False).confirmed

    def leaves(self, changes: Sequence[Change], error: Finding) -> bool:
        """Whether one run of its witness still shows that very error. That is far cheaper than a proof."""
        from fenceproof.oracles.interpret import Violation, run

        def is_same(seen: Violation) -> bool:
            is_sure = seen.severity == "error" and not seen.doubtful
            return is_sure and seen.kind == error.kind and all(site.ptx_line in seen.lines for site in error.sites[:2])

        with suppress(ValueError, InputError, Undecided):
            kernel = self._read(apply_edits(self.module.text, edits_of(changes)))[1]
            deadline = min(self.deadline or math.inf, time.monotonic() + max(_WITNESS_SECONDS, self._slowest_error / 2))
            seen = run(kernel, self.launch, self.model, error.witness, deadline, until=is_same) if error.witness else []
            return any(map(is_same, seen))
        return False

    def locate(self, trial: Trial, site: Site) -> Instruction:
        """The original's instruction for a site of a changed kernel. New code counts as its anchor."""
        rest = trial.text.split("\n", site.ptx_line - 1)[-1]
        offset = len(trial.text) - len(rest) + site.ptx_column
        return self.editor.flow.at_offset(original_offset(self.module.text, edits_of(trial.changes), offset))
