"""Edits of PTX text, by the spans of its instructions."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from fenceproof.ptx.syntax import Instruction, Module

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_PARTS = re.compile(r"(?:@\s*(!?)\s*([%$\w]+)\s+)?([\w.:]+)\s*(.*);", re.DOTALL)
_OPERAND = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,])+")


@dataclass(frozen=True, slots=True)
class Edit:
    start: int
    end: int
    text: str


@dataclass(frozen=True, slots=True)
class Spelling:
    """An instruction as the file spells it. The parser renames the registers of nested scopes; an edit must not."""

    guard: str  # "%p1", "!%p1" or ""
    opcode: str
    operands: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.prefix}{self.opcode} {', '.join(self.operands)}".rstrip() + ";"

    @property
    def prefix(self) -> str:
        return f"@{self.guard} " if self.guard else ""


def spelling(module: Module, instruction: Instruction) -> Spelling:
    start, end = instruction.span
    parts = _PARTS.fullmatch(_COMMENT.sub(" ", module.text[start:end]))
    if parts is None:
        return Spelling("", instruction.opcode, ())
    negation, predicate, opcode, operands = parts.groups(default="")
    return Spelling(negation + predicate, opcode, tuple(" ".join(o.split()) for o in _OPERAND.findall(operands)))


def before(instruction: Instruction, text: str) -> Edit:
    return Edit(instruction.span[0], instruction.span[0], f"{text} ")


def after(instruction: Instruction, text: str) -> Edit:
    return Edit(instruction.span[1], instruction.span[1], f" {text}")


def instead(instruction: Instruction, text: str) -> Edit:
    return Edit(*instruction.span, text)


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    """Edits at one place keep their order. A replacement keeps the line breaks of what it replaces, so that
    one-line edits leave every instruction on its line."""
    pieces, done = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        if edit.start < done:
            raise ValueError(f"edits overlap at offset {edit.start}")
        pieces += [text[done : edit.start], edit.text, "\n" * text.count("\n", edit.start, edit.end)]
        done = edit.end
    return "".join([*pieces, text[done:]])


def original_offset(text: str, edits: Iterable[Edit], offset: int) -> int:
    """Maps an offset of the edited text back. One inside new text gives the start of its edit."""
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        if offset < edit.start:
            break
        length = len(edit.text) + text.count("\n", edit.start, edit.end)
        if offset < edit.start + length:
            return edit.start
        offset -= length - (edit.end - edit.start)
    return offset
