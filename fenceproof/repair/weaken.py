"""The weaker forms of a fence, wait or barrier. `--redundant` and the mutation benchmark both use them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from fenceproof.ptx.syntax import Immediate, Instruction
from fenceproof.repair import opcodes
from fenceproof.repair.changes import Change, Editor
from fenceproof.repair.edits import Spelling
from fenceproof.repair.fences import scope_of, with_ordering, with_scope

REMOVED = "removed"
_REMOVABLE = re.compile(
    "|".join(p.pattern for p in (opcodes.FENCE, opcodes.BARRIER, opcodes.GROUP_WAIT, opcodes.OTHER_WAIT))
)


def weakenings(editor: Editor, instruction: Instruction) -> Iterator[Change]:
    """From the weakest. Each summary completes the words "it can be"."""
    opcode = instruction.opcode
    if _REMOVABLE.match(opcode) and ".red" not in opcode:  # a reduction's result is used
        yield editor.respell(instruction, "", REMOVED, 0)
    if opcodes.PHASE_WAIT.match(opcode):
        yield editor.respell(instruction, _passed_at_once, REMOVED, 0)
    if opcodes.CTA_SYNC.match(opcode):
        warp = Spelling("", "bar.warp.sync", ("-1",))
        yield editor.respell(instruction, lambda old: replace(warp, guard=old.guard), "a warp barrier", 0)
    if opcodes.GROUP_WAIT.match(opcode) and isinstance(pending := instruction.operands[0], Immediate):
        yield editor.set_operand(instruction, 0, pending.value + 1, f"a wait that leaves {pending.value + 1} groups", 0)
    for weaker in _weaker_opcodes(opcode, editor):
        yield editor.set_opcode(instruction, weaker, f"`{weaker}`", 0)


def _passed_at_once(wait: Spelling) -> Spelling:
    return Spelling(wait.guard, "setp.eq.u32", (wait.operands[0], "0", "0"))


def _weaker_opcodes(opcode: str, editor: Editor) -> Iterator[str]:
    target = re.search(r"\d+", editor.module.target)
    has_clusters = target is not None and int(target[0]) >= 90
    scope = scope_of(opcode)
    if opcode == "fence.proxy.async":
        yield from (f"{opcode}.{space}" for space in ("shared::cta", "shared::cluster", "global"))
    elif opcode == "cp.async.bulk.wait_group":
        yield f"{opcode}.read"
    elif re.match(r"barrier\.cluster\.arrive(?!\.relaxed)", opcode):
        yield "barrier.cluster.arrive.relaxed" + ".aligned" * opcode.endswith(".aligned")
    elif (opcodes.ARRIVE.match(opcode) or opcodes.PHASE_WAIT.match(opcode)) and ".relaxed" not in opcode:
        if has_clusters and editor.module.version >= (8, 6) and "noComplete" not in opcode:
            yield with_ordering(opcode, "relaxed", scope or "cta")
    elif scope and opcodes.SCOPED_FENCE.match(opcode):
        narrower = [s for s in opcodes.SCOPES[: opcodes.SCOPES.index(scope)] if s != "cluster" or has_clusters]
        is_sequential = opcode.startswith("membar") or ".sc" in opcode
        for each in (*narrower, scope):
            if is_sequential:
                yield f"fence.acq_rel.{each}"
            if each != scope:
                yield with_scope(opcode, each)
    elif scope and opcodes.STRONG.match(opcode) and re.search(r"\.(acquire|release|acq_rel)", opcode):
        yield with_ordering(opcode, "relaxed", scope)
