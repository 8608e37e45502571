"""Adds watchdogs and steering to a kernel's PTX. The kernel's own instructions stay as they are, in their order."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from functools import partial

from fenceproof.ptx import control
from fenceproof.ptx.syntax import Function, Instruction, Module
from fenceproof.repair import opcodes
from fenceproof.repair.edits import Edit, after, before, spelling
from fenceproof.replay import snippets
from fenceproof.replay.steering import Nudge, Position, Steering, Who, runs_of

_THREADS_WITH_ALL_REGISTERS = 256
_BARRIER = re.compile(r"bar(rier)?(\.cta)?\.(sync|red)|barrier\.cluster\.wait")
_LAST_DIRECTIVE = re.compile(r"^[ \t]*\.(?:target|address_size)\b[^\n]*\n(?:\s*\.address_size[^\n]*\n)?", re.MULTILINE)


def architecture(module: Module) -> tuple[int, str]:
    """`sm_90a` gives (90, "a")."""
    found = re.search(r"sm_(\d+)([af]?)", module.target)
    return (int(found[1]), found[2]) if found else (0, "")


def instructions_of(module: Module) -> list[Instruction]:
    return [instruction for function in module.functions for instruction in function.instructions]


def positions(module: Module) -> dict[Position, Instruction]:
    return {(instruction.line, instruction.column): instruction for instruction in instructions_of(module)}


def counterparts(module: Module, control: Module) -> dict[Position, Instruction]:
    """For each instruction of `module`, the one in its place in `control`, so that both get the same steering."""
    ours, theirs = instructions_of(module), instructions_of(control)
    same_lines = module.text.count("\n") == control.text.count("\n")
    old, new = ([(i.opcode, i.line if same_lines else i.source) for i in side] for side in (ours, theirs))
    found = {}
    for _, start, end, other_start, other_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        for index in range(start, end):
            other = min(other_start + index - start, max(other_end - 1, other_start), len(theirs) - 1)
            found[ours[index].line, ours[index].column] = theirs[other]
    return found if theirs else {}


def rewrite(
    module: Module,
    entry: Function,
    threads: int,
    steering: Steering,
    places: Mapping[Position, Instruction],
    mark_barriers: bool = False,
) -> list[Edit]:
    """`places` gives the instruction of `module` for each position that `steering` names."""
    header = _LAST_DIRECTIVE.search(module.text)
    aligns = (v.align for v in (*module.variables, *entry.variables) if v.space == "shared" and v.size is None)
    declarations = snippets.declarations(max([16, *aligns])) + snippets.declare_dials(len(steering.nudges))
    edits = [Edit(header.end(), header.end(), declarations)] if header else []
    if threads > _THREADS_WITH_ALL_REGISTERS and not (entry.reqntid or entry.maxntid or entry.maxnreg):
        # Or ptxas may give the new code more registers than a CTA of this size can have.
        edits.append(Edit(entry.body_start - 1, entry.body_start - 1, f".maxntid {threads} "))
    for function in module.functions:
        if not function.instructions or (function.is_entry and function is not entry):
            continue
        own = set(function.instructions)
        nudges = {n: nudge for n, nudge in enumerate(steering.nudges) if places.get(nudge.position) in own}
        edits.append(Edit(function.body_start, function.body_start, _prologue(module, function, threads, steering)))
        for number, nudge in nudges.items():
            instruction = places[nudge.position]
            edits.append(before(instruction, _steer(module, instruction, nudge, number)))
        edits += _watchdogs(module, function, threads, mark_barriers)
        if count := max(
            (n for nudge in nudges.values() for k, n in snippets.ACCUMULATORS.items() if k == nudge.action), default=0
        ):
            edits.append(Edit(function.body_start, function.body_start, snippets.declare_accumulators(count)))
            edits += [before(i, snippets.USE_ACCUMULATORS) for i in function.instructions if i.opcode == "ret"]
    return edits


def _prologue(module: Module, function: Function, threads: int, steering: Steering) -> str:
    counted = (number for number, nudge in enumerate(steering.nudges) if nudge.who.occurrence is not None)
    code = [snippets.START_CLOCK, *(f".reg .b32 %fp_count{n}; mov.u32 %fp_count{n}, 0;" for n in counted)]
    if function.is_entry:
        code.append(snippets.RETURN_IF_DRY)
        if steering.poison is not None:
            has_async_proxy = architecture(module)[0] >= 90 and module.version >= (8, 0)
            code.append(snippets.poison(steering.poison, threads, has_async_proxy))
    return " " + " ".join(code)


def _watchdogs(module: Module, function: Function, threads: int, mark_barriers: bool) -> Iterator[Edit]:
    looped = control.in_loops(control.in_order(control.successors(function)))
    has_wgmma = any(opcodes.WGMMA.match(instruction.opcode) for instruction in function.instructions)
    watchdog = partial(snippets.watchdog, threads=threads, has_wgmma=has_wgmma)
    for index, instruction in enumerate(function.instructions):
        if opcodes.PHASE_WAIT.match(instruction.opcode):
            # Only a failed wait pays for the check, so the path from a release to its use stays as short as it was.
            passed = spelling(module, instruction).operands[0].split("|")[0]
            yield after(instruction, watchdog(instruction.line, passed=passed))
        elif opcodes.STRONG_READ.match(instruction.opcode) and index in looped:
            yield before(instruction, watchdog(instruction.line))
        elif _BARRIER.match(instruction.opcode) and mark_barriers:
            yield before(instruction, snippets.mark(instruction.line, threads))
            yield after(instruction, f"{watchdog(instruction.line)} {snippets.mark(0, threads)}")


def _steer(module: Module, instruction: Instruction, nudge: Nudge, number: int) -> str:
    spelled = spelling(module, instruction)
    if nudge.action == "delay":
        code = snippets.delay()
    elif nudge.action == "jitter":
        code = snippets.jitter()
    elif nudge.action == "prime-cache":
        code = snippets.prime_cache()
    elif nudge.action == "prime-map":
        code = snippets.prime_map(spelled.operands[0]) if spelled.operands else ""
    else:
        code = snippets.traffic(nudge.action, "%fp_n" if nudge.has_dial else nudge.amount)
    if nudge.who == Who() and not (spelled.guard or nudge.has_dial):
        return code
    test = _selects(nudge.who, spelled.guard, f"%fp_count{number}")
    if nudge.has_dial:
        test += f" {snippets.test_warp(number)} .reg .b32 %fp_n; {snippets.read_amount(number)}"
        if spelled.guard and not nudge.who.splits_warp:
            # A guard must not split a warp that the kernel keeps together: all lanes go along if one is chosen.
            test += " activemask.b32 %fp_a; vote.sync.any.pred %fp_p, %fp_p, %fp_a;"
    return snippets.scoped(f"{test} @!%fp_p bra fp_skip; {code} fp_skip:")


def _selects(who: Who, guard: str, counter: str) -> str:
    """Sets %fp_p in the threads that are to be steered now."""
    code = [f"setp.eq{'.and' if guard else ''}.u32 %fp_p, 0, 0{f', {guard}' if guard else ''};"]
    if who.occurrence is not None:
        code.append(f"setp.eq.u32 %fp_q, {counter}, {who.occurrence}; @%fp_p add.u32 {counter}, {counter}, 1;")
        code.append("and.pred %fp_p, %fp_p, %fp_q;")
    equal = {} if who.cta is None else dict(zip(("%ctaid.x", "%ctaid.y", "%ctaid.z"), who.cta, strict=True))
    if who.rank is not None:
        equal["%cluster_ctarank"] = who.rank
    code += [f"mov.u32 %fp_a, {name}; setp.eq.and.u32 %fp_p, %fp_a, {value}, %fp_p;" for name, value in equal.items()]
    if who.threads is not None:
        code.append(f"{snippets.THREAD} setp.ne.u32 %fp_q, 0, 0;")
        for first, last in runs_of(who.threads):
            code.append(f"sub.u32 %fp_b, %fp_a, {first}; setp.le.or.u32 %fp_q, %fp_b, {last - first}, %fp_q;")
        code.append("and.pred %fp_p, %fp_p, %fp_q;")
    return " ".join(code)
