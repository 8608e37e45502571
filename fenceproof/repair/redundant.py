"""Lists the fences and barriers that can be removed or weakened with the proof intact."""

from __future__ import annotations

import re
from dataclasses import replace

from fenceproof.languages import Language
from fenceproof.launch.types import Launch
from fenceproof.model import Model
from fenceproof.ptx.syntax import Function, Instruction, Module
from fenceproof.repair import opcodes
from fenceproof.repair.advice import describe_change
from fenceproof.repair.changes import Change
from fenceproof.repair.trial import OutOfTime, Prover, Trial
from fenceproof.repair.weaken import REMOVED, weakenings
from fenceproof.results import Finding, KernelResult, Reason, Site

KIND = "redundant"
# The two halves of a cluster barrier go together. Waits are left out: those of wgmma also guard registers.
_CANDIDATE = re.compile(rf"{opcodes.FENCE.pattern}|{opcodes.BARRIER.pattern}")
_NOTES = (
    "it was proved together with the changes listed before it, so all of them can be made at once",
    "the proof has the kernel's assumptions: it may still order global memory that the spec names no buffer for",
)


def with_redundant(
    module: Module,
    entry: Function,
    launch: Launch,
    model: Model,
    result: KernelResult,
    *,
    deadline: float | None = None,
) -> KernelResult:
    """Adds a warning for each. The verdict stays, and only a `proved` one has any."""
    if result.verdict != "proved":
        return result
    prover = Prover(module, entry.name, launch, model, result, deadline)
    pending, accepted, reasons = _groups(prover), list[Change](), result.reasons
    for done, instruction in enumerate(pending):
        try:
            for change in _weaker(prover, instruction):
                if _is_intact(result, prover.attempt((*accepted, change))):
                    accepted.append(change)
                    break
        except OutOfTime:
            cause = f"time ran out after {done} of {len(pending)} fences and barriers were tried for redundancy"
            reasons += (Reason(cause, instruction.line, "give more time with --timeout"),)
            break
    findings = (_finding(change, prover.editor.language) for change in accepted)
    return replace(result, findings=(*result.findings, *findings), reasons=reasons)


def _groups(prover: Prover) -> list[Instruction]:
    """One instruction for each line of source. Those in the deepest loops come first: they cost the most."""
    flow, unreached = prover.editor.flow, {(s.ptx_line, s.ptx_column) for s in prover.original.coverage.unreached}
    reached = [i for i in flow.matching(_CANDIDATE) if (i.line, i.column) not in unreached]
    groups = {min(copy.span for copy in flow.copies(instruction)): instruction for instruction in reversed(reached)}
    return sorted(groups.values(), key=lambda instruction: (-flow.depth[instruction], instruction.span))


def _weaker(prover: Prover, instruction: Instruction) -> list[Change]:
    if opcodes.CLUSTER_WAIT.match(instruction.opcode):
        return []
    changes = list(weakenings(prover.editor, instruction))
    if opcodes.CLUSTER_BARRIER.match(instruction.opcode):
        for wait in prover.editor.flow.following(instruction, opcodes.CLUSTER_WAIT, 1):
            changes[0] = replace(changes[0] + next(weakenings(prover.editor, wait)), summary=REMOVED)
    return changes


def _is_intact(original: KernelResult, trial: Trial | None) -> bool:
    """A proof that needs a new warning or assumption leans on a habit that the model merely tolerates."""
    if trial is None or trial.result.verdict != "proved":
        return False
    return set(trial.result.assumptions) <= set(original.assumptions) and _warnings(trial.result) <= _warnings(original)


def _warnings(result: KernelResult) -> set[tuple[str, str, tuple[int, ...]]]:
    return {(f.kind, f.rule, tuple(site.ptx_line for site in f.sites[:1])) for f in result.findings}


def _finding(change: Change, language: Language) -> Finding:
    anchor, copies = change.parts[0].anchor, len(change.parts[0].edits)
    label = "the proof holds without this" if change.summary == REMOVED else "the proof holds with less"
    sites = tuple(Site(part.anchor.line, part.anchor.column, part.anchor.source, label) for part in change.parts)
    notes = (f"this holds for all {copies} instructions that the line compiles to",) * (copies > 1) + _NOTES
    fix = "delete it" if change.summary == REMOVED else "\n".join(["weaken it", *describe_change(change, language)])
    return Finding(KIND, "warning", f"`{anchor.opcode}` can be {change.summary}", sites, notes, fix=fix)
