"""A change to a kernel: its edits of the text, what it costs at run time, and how to tell it to the author."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fenceproof.languages import language_of
from fenceproof.ptx.syntax import Instruction, Module
from fenceproof.repair import edits
from fenceproof.repair.edits import Edit, Spelling
from fenceproof.repair.flow import Flow

LOOP_FACTOR = 4  # how much more a place costs for each loop around it
Placement = Literal["before", "after", "instead"]


@dataclass(frozen=True, slots=True)
class Part:
    """One edit of the source. Unrolling may have made several instructions of its line."""

    placement: Placement
    anchor: Instruction
    code: str  # at the anchor; empty for a removal
    edits: tuple[Edit, ...]  # the anchor's first
    hint: str = ""  # what to write in CUDA, where `code` does not say it
    is_in_library: bool = False  # the kernel's own source only calls into one


@dataclass(frozen=True, slots=True)
class Change:
    summary: str  # "add a proxy fence"
    parts: tuple[Part, ...]
    cost: float
    needs_proof: bool = False  # it would end the fault even if it were wrong

    @property
    def edits(self) -> tuple[Edit, ...]:
        return tuple(edit for part in self.parts for edit in part.edits)

    def __add__(self, other: Change) -> Change:
        return Change(f"{self.summary}, and {other.summary}", self.parts + other.parts, self.cost + other.cost)

    def respells_all_of(self, other: Change) -> bool:
        respelled = {part.anchor for part in self.parts if part.placement == "instead"}
        return all(part.placement == "instead" and part.anchor in respelled for part in other.parts)

    def scaled(self, factor: float) -> Change:
        return replace(self, cost=self.cost * factor)


def edits_of(changes: Sequence[Change]) -> list[Edit]:
    return list(dict.fromkeys(edit for change in changes for edit in change.edits))


def guarded(code: str) -> Callable[[Spelling], str]:
    """New code for the threads that run its anchor."""
    return lambda anchor: anchor.prefix + code


class Editor:
    """Makes the changes of one kernel. `weight` is the cost of running the new code once."""

    def __init__(self, module: Module, flow: Flow) -> None:
        self.module, self.flow = module, flow
        self.language = language_of(module.text, flow.kernel)

    def spelling(self, instruction: Instruction) -> Spelling:
        return edits.spelling(self.module, instruction)

    def insert(
        self,
        placement: Literal["before", "after"],
        anchor: Instruction,
        code: str | Callable[[Spelling], str],
        summary: str,
        weight: float,
        hint: str = "",
        once: bool = False,
    ) -> Change:
        """`code` may depend on the anchor's spelling, which differs between its copies. `once` leaves those out."""
        copies = [anchor] if once else self.flow.copies(anchor)
        if placement == "after":
            copies = list(dict.fromkeys(map(self.flow.last_like, copies)))
        texts = [code if isinstance(code, str) else code(self.spelling(copy)) for copy in copies]
        made = tuple(map(edits.before if placement == "before" else edits.after, copies, texts))
        part = Part(placement, copies[0], texts[0], made, hint, self.flow.is_one_call)
        return Change(summary, (part,), self._cost(anchor, weight))

    def respell(
        self,
        anchor: Instruction,
        how: str | Callable[[Spelling], Spelling | str],
        summary: str,
        weight: float,
        hint: str = "",
    ) -> Change:
        """Copies that would stay as they are get no edit, so the change may have none."""
        copies = self.flow.copies(anchor)
        pairs = [(copy, how if isinstance(how, str) else str(how(self.spelling(copy)))) for copy in copies]
        made = tuple(edits.instead(copy, text) for copy, text in pairs if text != str(self.spelling(copy)))
        part = Part("instead", anchor, pairs[0][1], made, hint, self.flow.is_one_call)
        return Change(summary, (part,), self._cost(anchor, weight))

    def set_opcode(self, anchor: Instruction, opcode: str, summary: str, weight: float) -> Change:
        return self.respell(anchor, lambda old: replace(old, opcode=opcode), summary, weight)

    def set_operand(self, anchor: Instruction, index: int, value: int, summary: str, weight: float) -> Change:
        def how(old: Spelling) -> Spelling:
            return replace(old, operands=(*old.operands[:index], str(value), *old.operands[index + 1 :]))

        return self.respell(anchor, how, summary, weight)

    def _cost(self, anchor: Instruction, weight: float) -> float:
        return float(weight * LOOP_FACTOR ** min(self.flow.depth[anchor], 3))
