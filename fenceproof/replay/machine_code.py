"""Reads in the machine code why a GPU cannot show a finding. What it says holds for this ptxas and this GPU only."""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from fenceproof.ptx.syntax import Function, Instruction
from fenceproof.repair import opcodes
from fenceproof.replay.assembler import TOOL_SECONDS, assemble
from fenceproof.replay.program import Program

_ROW = re.compile(
    r'//## File "\.nv_debug_ptx_txt", line (?P<line>\d+)|^(?P<label>[.\w$]+):'
    r"|/\*[0-9a-f]+\*/\s+(?P<guard>@\S+ )?(?P<opcode>[\w.]+)(?P<operands>[^;]*);",
    re.MULTILINE,
)
_LOAD = re.compile(r"LD(S|SM|G)?\b")
_WIDTHS = {"64": 2, "128": 4, "2": 2, "4": 4}  # registers, by the modifier of a load
# Whatever may let the other access start, or leads where this reader does not follow.
_SIGNAL = re.compile(r"BAR|SYNCS\.(?!PHASECHK)|ARRIVES|UCGABAR|UTMA|UBLK|UTC|[A-Z]GMMA|ATOM|RED\b|REDG|ST.*STRONG|STAS")
_UNFOLLOWED = re.compile(r"CALL|RET|BRX|JM")
_WGMMA_REMARK = re.compile(r"\(C75\d\d\) (.*(?:serialized|injected).*?)(?: in (?:the )?function .*)?$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Operation:
    ptx_line: int
    guard: str
    opcode: str
    operands: str


@dataclass(frozen=True, slots=True)
class Listing:
    operations: tuple[Operation, ...]
    labels: dict[str, int]

    @property
    def code(self) -> list[tuple[str, str, str]]:
        """Without padding, and with a target as the number of operations before it."""
        real = [index for index, operation in enumerate(self.operations) if operation.opcode != "NOP"]

        def target(found: re.Match[str]) -> str:
            return str(sum(index < self.labels.get(found[1], 0) for index in real))

        kept = (self.operations[index] for index in real)
        return [(each.guard, each.opcode, re.sub(r"`\((.*?)\)", target, each.operands)) for each in kept]


def read_listing(text: str) -> Listing:
    operations, labels, line = list[Operation](), {}, 0
    for row in _ROW.finditer(text):
        if row["line"]:
            line = int(row["line"])
        elif row["label"]:
            labels[row["label"]] = len(operations)
        else:
            operations.append(Operation(line, row["guard"] or "", row["opcode"], row["operands"].strip()))
    return Listing(tuple(operations), labels)


def is_used_before_any_signal(listing: Listing, ptx_lines: Collection[int]) -> bool:
    """A warp cannot use a register before the load of it has finished."""
    loads = [i for i, each in enumerate(listing.operations) if each.ptx_line in ptx_lines and _LOAD.match(each.opcode)]
    return bool(loads) and all(_is_used_first(listing, start) for start in loads)


def _is_used_first(listing: Listing, start: int) -> bool:
    load = listing.operations[start]
    first = re.match(r"R(\d+)", load.operands)
    if first is None:
        return False
    width = max((_WIDTHS.get(modifier, 1) for modifier in load.opcode.split(".")), default=1)
    loaded = {f"R{int(first[1]) + index}" for index in range(width)}
    pending, seen = [start + 1], set()
    while pending:
        if (index := pending.pop()) in seen or index >= len(listing.operations):
            continue
        seen.add(index)
        operation = listing.operations[index]
        if loaded.intersection(re.findall(r"\bR\d+", operation.operands.partition(",")[2])):
            continue
        if _SIGNAL.match(operation.opcode) or _UNFOLLOWED.match(operation.opcode):
            return False
        if operation.opcode.startswith("BRA") and (label := re.search(r"`\((.*?)\)", operation.operands)):
            pending.append(listing.labels[label[1]])
        if operation.guard or operation.opcode not in ("BRA", "EXIT") or "," in operation.operands:
            pending.append(index + 1)
    return True


def _merged_with(entry: Function, load: Instruction) -> set[int]:
    """The lines of its run of loads. ptxas may make one instruction of several, and name only the first."""

    def is_inside(instruction: Instruction) -> bool:
        return not (opcodes.SYNCHRONIZES.match(instruction.opcode) or opcodes.BRANCH.match(instruction.opcode))

    runs = (list(run) for _, run in groupby(entry.instructions, is_inside))
    return {each.line for run in runs if load in run for each in run if each.opcode == load.opcode}


def _disassemble(cubin: bytes) -> Listing | None:
    if not (cubin and shutil.which("nvdisasm")):
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(cubin)
        command = ["nvdisasm", "--print-code", "--print-line-info-ptx", "kernel.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=TOOL_SECONDS)
    return None if done.returncode else read_listing(done.stdout)


def why_hidden(subject: Program, control: Program | None, capability: int) -> Iterator[str]:
    """Of the kernel as it is, with no steering."""
    finding = subject.counterexample.finding
    image = assemble(subject.plain_text, capability, "-lineinfo")
    is_wgmma = finding.kind == "register-race" or any(site.opcode.startswith("wgmma") for site in subject.sites)
    if is_wgmma and (remark := _WGMMA_REMARK.search(image.log)):
        yield f"ptxas adds waits of its own, and says: {remark[1]}"
    listing = _disassemble(image.cubin)
    if listing is None:
        return
    earlier = subject.sites[1:2] if finding.kind == "proxy-race" else ()
    if earlier and is_used_before_any_signal(listing, _merged_with(subject.entry, earlier[0])):
        yield (
            f"ptxas puts a use of what PTX line {earlier[0].line} loads ahead of every barrier and arrival that "
            "follows, so that load has finished before the later access can start"
        )
    repaired = control and _disassemble(assemble(control.plain_text, capability, "-lineinfo").cubin)
    if repaired and repaired.code == listing.code:
        yield "ptxas makes the same instructions of the repaired kernel, so this GPU needs none for the repair"
