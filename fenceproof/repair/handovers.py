"""Repairs of a hand-over from one role to another, where no barrier of either role alone can help."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from fenceproof.ptx.syntax import Instruction
from fenceproof.repair import opcodes
from fenceproof.repair.changes import Change
from fenceproof.repair.edits import Spelling
from fenceproof.repair.fault import Fault, ranked
from fenceproof.repair.waits import constant_value

_COPY_ARRIVAL = re.compile(r"cp\.async\.mbarrier\.arrive\.noinc")
_NEW_ID = re.compile(r"bar\.arrive (\d+)")
_BARRIER_IDS = 16


def ordinary_arrivals(fault: Fault) -> Iterator[Change]:
    """The arrival of `cp.async` speaks only for copies. Without `.noinc` it adds its own count, and the thread's
    arrival, which releases its other accesses, takes its place."""

    def with_arrival(old: Spelling) -> str:
        opcode = old.opcode.replace(".noinc", "")
        arrival = Spelling(old.guard, opcode.removeprefix("cp.async."), ("_", *old.operands))
        return f"{replace(old, opcode=opcode)} {arrival}"

    accesses = (site for site in reversed(fault.sites[:2]) if opcodes.PLAIN_ACCESS.match(site.opcode))
    hint = "this arrival does not cover ordinary loads and stores: drop `.noinc`, and add an `mbarrier.arrive` after it"
    found = (arrival for access in accesses for arrival in fault.flow.following(access, _COPY_ARRIVAL, 2))
    yield from ranked(
        fault.editor.respell(each, with_arrival, "let the thread itself arrive", 0.1, hint) for each in found
    )


def role_barriers(fault: Fault) -> Iterator[Change]:
    """A new named barrier, on which the earlier role arrives and the later one waits."""
    if len(fault.sites) < 2:
        return
    flow, (first, second) = fault.flow, fault.sites[:2]
    taken = {value[1] for i in flow.matching(opcodes.CTA_BARRIER) if (value := constant_value(fault, i.operands[0]))}
    taken |= {int(found) for change in fault.made for edit in change.edits for found in _NEW_ID.findall(edit.text)}
    free = set(range(1, _BARRIER_IDS)) - taken
    if flow.reaches(first, second) or flow.reaches(second, first) or not free:
        return
    counts = [a + b for a, b in product(_role_sizes(fault, first), _role_sizes(fault, second))]
    counts = [count for count in dict.fromkeys([*counts, fault.launch.threads]) if count <= fault.launch.threads]
    for (rank, count), (earlier, later) in product(enumerate(counts), ((second, first), (first, second))):
        operands, summary = f"{max(free)}, {count};", "add a barrier between the two roles"
        weight = 1 + 2 * rank + (earlier is first)
        arrivals, waits = (
            [
                # Both sides must come equally often, so a line of several accesses gets one barrier.
                fault.editor.insert(p.side, p.anchor, f"{opcode} {operands}", summary, weight + p.rank, once=True)
                for p in places
            ]
            for opcode, places in (("bar.arrive", fault.after(earlier, 2)), ("bar.sync", fault.before(later, 1)))
        )
        yield from (replace(arrival + wait, summary=summary) for arrival, wait in product(arrivals, waits))


def _role_sizes(fault: Fault, site: Instruction) -> list[int]:
    """The count of a barrier that the same code has, or else the warps that the schedule shows there."""
    barriers = fault.flow.following(site, opcodes.CTA_SYNC, 1) + fault.flow.preceding(site, opcodes.CTA_SYNC, 1)
    counts = [value[1] for each in barriers if each.operands[1:] and (value := constant_value(fault, each.operands[1]))]
    warps = {thread // 32 for step in fault.steps if fault.locate(step.site) is site for thread in step.threads}
    return counts or [32 * max(len(warps), 1), 128]
