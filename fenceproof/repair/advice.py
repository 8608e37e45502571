"""Tells the author what to write in the source, and where."""

from __future__ import annotations

import re
import time
from dataclasses import replace
from pathlib import PurePath

from fenceproof.languages import CUDA, Language
from fenceproof.repair.changes import Change, Part
from fenceproof.repair.search import Repair
from fenceproof.results import KernelResult

LEAST_SECONDS, MOST_SECONDS, THOROUGH_SECONDS = 2.0, 4.0, 60.0
_PROOF_BY_ERROR = 3  # a proof seldom takes less than so many times what it took to come to the fault
_GUARD = re.compile(r"^@\S+ ")
_ORDERED = re.compile(r"(atom|red|ld|st)\.(relaxed|acquire|release|acq_rel)\.(cta|cluster|gpu|sys)\b")
_WORDS = {"before": "before this line, add", "after": "after this line, add", "instead": "on this line, write instead"}


def advice_deadline(result: KernelResult, deadline: float | None, *, thorough: bool = False) -> float:
    """Advice takes about as long as a few proofs of the kernel, and never the time that is not there."""
    seconds = THOROUGH_SECONDS if thorough else min(max(3 * result.seconds, LEAST_SECONDS), MOST_SECONDS)
    now = time.monotonic()
    if deadline is None:
        return now + seconds
    return min(
        now + seconds, now + 0.8 * (deadline - now), deadline
    )  # a proof can overrun, and files are yet to be saved


def proof_seconds(first_error: KernelResult) -> float:
    """The least to expect for a proof of the repaired kernel, from the result as it was at its first error."""
    explaining = sum(first_error.stage_seconds.get(stage, 0.0) for stage in ("counterexample", "confirmation"))
    return _PROOF_BY_ERROR * (first_error.seconds - explaining)


def with_advice(result: KernelResult, repair: Repair) -> KernelResult:
    """Puts a complete repair in place of the first error's unchecked advice. The verdict stays."""
    errors = [finding for finding in result.findings if finding.severity == "error"]
    if not (errors and repair.changes and repair.is_complete):
        return result
    fixes = {id(error): "the change for the first error removes this one too" for error in errors[1:]}
    fixes[id(errors[0])] = describe_repair(repair)
    return replace(result, findings=tuple(replace(f, fix=fixes.get(id(f), f.fix)) for f in result.findings))


def describe_repair(repair: Repair) -> str:
    outcome = {
        "proved": "the kernel is proved",
        "bounded": "no error is left, up to a bound",
        "unknown": "no error is found, but there is no proof",
    }
    summary = ", and ".join(dict.fromkeys(change.summary for change in repair.changes))
    lines = [f"{summary}; with this {outcome.get(repair.result.verdict, 'fewer errors are left')}"]
    return "\n".join(lines + [line for change in repair.changes for line in describe_change(change, repair.language)])


def describe_change(change: Change, language: Language) -> list[str]:
    lines = []
    for part in change.parts:
        lines.append(f"  {where(part)}: {part.hint or _WORDS[part.placement]}")
        if not part.hint:
            lines += [f"      {line}" for line in written_in(language, part)]
        elif language.is_automatic and not language.calls:
            lines.append(f"      # the compiler left this out; you cannot write it here in {language.name}")
    return lines


def where(part: Part) -> str:
    """The author's own line, not that of a wrapper around one instruction."""
    instruction, source = part.anchor, part.anchor.source
    frames = [frame for frame in (source, *source.inlined_at) if frame.line] if source else []
    if not frames:
        return f"PTX line {instruction.line}"
    own = next(frame for frame in frames if frame.file == frames[-1].file)
    if own is frames[-1] and len(frames) > 3 and part.is_in_library:
        own = frames[1]
    return f"{PurePath(own.file).name}:{own.line} (PTX line {instruction.line})"


def written_in(language: Language, part: Part) -> list[str]:
    code = _GUARD.sub("", part.code)
    note = "in the same threads" if code != part.code and part.placement != "instead" else ""
    if language is CUDA:
        return [(language.call(code.removesuffix(";")) or _as_assembly(code, part)) + (note and f"  // {note}")]
    if language.ordering and part.placement == "instead" and (order := _ORDERED.match(code)):
        arguments = language.ordering.format(order=order[2], scope=order[3])
        return [f"{arguments}  # " + ("for its atomic operation" if order[1] in ("atom", "red") else "make it atomic")]
    whole = code.removesuffix(";")
    pieces = [whole] if language.call(whole) else whole.split("; ")
    return [
        (language.call(piece) or f"# {_without_call(language, piece)}") + (note and f"  # {note}") for piece in pieces
    ]


def _without_call(language: Language, instruction: str) -> str:
    if language.is_automatic:
        return f"the compiler left this out: `{instruction}`, which you cannot write here in {language.name}"
    return f"as inline PTX: {instruction};"


def _as_assembly(code: str, part: Part) -> str:
    names = list(dict.fromkeys(re.findall(r"%\w+", code)))
    code = re.sub(r"%\w+", lambda found: f"%{names.index(found[0])}", code)
    if names and part.placement == "instead":
        return f'asm volatile("{code}" ...);  // with the operands that it has'
    inputs = ", ".join('"l"(map)' for _ in names)  # the only new instruction with a register is a tensormap fence
    return f'asm volatile("{code}" {f":: {inputs} :" if inputs else ":::"} "memory");'
