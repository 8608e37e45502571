"""Repairs of a barrier's protocol: a count, a parity, or the threads that arrive."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fenceproof.ptx.syntax import Address, Instruction
from fenceproof.repair import opcodes
from fenceproof.repair.changes import Change, guarded
from fenceproof.repair.edits import Spelling
from fenceproof.repair.fault import Fault, ranked
from fenceproof.repair.waits import constant_address, constant_value

_COUNTED = re.compile(r"\b(?:expects|gets|room for|counts) (\d+)")
_MAX_VALUES = 6


def _reported(fault: Fault) -> list[int]:
    """The counts that the finding gives: what a barrier expects, and what it gets."""
    finding = fault.finding
    text = " ".join((finding.message, *finding.notes, *(site.label for site in finding.sites)))
    return list(dict.fromkeys(map(int, _COUNTED.findall(text))))


def _values(fault: Fault, instruction: Instruction, index: int, unit: int) -> list[int]:
    """What an operand could be instead, in multiples of `unit`."""
    known = constant_value(fault, instruction.operands[index]) if index < len(instruction.operands) else ("", 1)
    reported = _reported(fault)
    guesses = list(reported)
    if known:
        now = known[1]
        # A difference, such as "128 more bytes than it gets", or a pair that names one.
        differences = [abs(reported[0] - reported[1])] if len(reported) > 1 else reported
        guesses = [now + sign * difference for difference in differences for sign in (-1, 1)] + reported
        guesses += [now * 2, now // 2, now - unit, now + unit]
    valid = (value for value in guesses if value > 0 and value % unit == 0 and ("", value) != known)
    return list(dict.fromkeys(valid))[:_MAX_VALUES]


def arrival_counts(fault: Fault) -> Iterator[Change]:
    editor = fault.editor
    inits = fault.involved(opcodes.INIT) or fault.flow.matching(opcodes.INIT)[:4]
    for init in inits:
        values = _values(fault, init, 1, 1)
        yield from ranked(editor.set_operand(init, 1, n, f"let the mbarrier expect {n}", 1) for n in values)
    for barrier in fault.involved(opcodes.CTA_SYNC):
        values = _values(fault, barrier, 1, 32) if len(barrier.operands) > 1 else []
        yield from ranked(editor.set_operand(barrier, 1, n, f"let the barrier count {n} threads", 1) for n in values)
        yield editor.respell(barrier, lambda old: replace(old, operands=old.operands[:1]), "count the whole CTA", 1.5)


def single_arrivals(fault: Fault) -> Iterator[Change]:
    """Every thread arrives where one should, for its warp or for all."""
    for arrival in fault.involved(opcodes.ARRIVE):
        if arrival.guard:
            continue
        threads = [thread for step in fault.steps if fault.locate(step.site) is arrival for thread in step.threads]
        choices = [("%laneid", 0, "one lane of each warp", "threadIdx.x % 32 == 0")]
        if fault.launch.block[1:] == (1, 1):
            first = min(threads, default=0) // 32 * 32
            choices.append(("%tid.x", first, "one thread", f"threadIdx.x == {first}"))
        for register, value, who, condition in choices:
            hint = f"put the arrival under `if ({condition})`"
            yield fault.editor.respell(arrival, partial(_only_if, register, value), f"arrive in {who}", 0.2, hint)


def _only_if(register: str, value: int, old: Spelling) -> str:
    test = f"mov.u32 %fp_id, {register}; setp.eq.u32 %fp_one, %fp_id, {value};"
    return f"{{ .reg .pred %fp_one; .reg .b32 %fp_id; {test} {replace(old, guard='%fp_one')} }}"


def byte_counts(fault: Fault) -> Iterator[Change]:
    editor = fault.editor
    expects = fault.involved(opcodes.EXPECT) or fault.nearby(opcodes.EXPECT, 1)
    for expect in expects:
        index = len(expect.operands) - 1
        values = _values(fault, expect, index, 16)
        yield from ranked(editor.set_operand(expect, index, n, f"expect {n} bytes", 0.25) for n in values)
    for expect in expects[:1]:
        for copy in fault.flow.following(expect, opcodes.BULK_COPY, 4):
            yield from _skipped_bytes(fault, copy)


def _skipped_bytes(fault: Fault, copy: Instruction) -> Iterator[Change]:
    """A branch skips a copy whose bytes are expected all the same."""
    branch = fault.flow.skipping_branch(copy)
    if branch is None or len(copy.operands) < 4 or not isinstance(copy.operands[3], Address):
        return
    size, barrier = constant_value(fault, copy.operands[2]), constant_address(fault, copy.operands[3])
    if size and barrier:
        code = f"mbarrier.complete_tx.relaxed.cta.shared::cta.b64 [{barrier}], {size[1]};"
        hint = f"expect {size[1]} bytes fewer when this branch skips the copy"
        yield fault.editor.insert("before", branch, guarded(code), "account for the skipped copy", 0.3, hint)


def parities(fault: Fault) -> Iterator[Change]:
    def flipped(old: Spelling) -> str:
        wait = replace(old, operands=(*old.operands[:2], "%fp_parity", *old.operands[3:]))
        return f"{{ .reg .b32 %fp_parity; xor.b32 %fp_parity, {old.operands[2]}, 1; {wait} }}"

    waits = [wait for wait in fault.involved(opcodes.PHASE_WAIT) if ".parity" in wait.opcode]
    hint = "wait with `parity ^ 1`"
    changes = (fault.editor.respell(wait, flipped, "wait for the other parity", 0.25, hint) for wait in waits)
    yield from ranked(replace(change, needs_proof=True) for change in changes)
