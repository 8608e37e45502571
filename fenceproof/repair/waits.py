"""Repairs by a wait or a barrier."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from msgspec import Struct

from fenceproof.ptx import written_name
from fenceproof.ptx.syntax import Address, Immediate, Instruction, Operand, Register, Symbol
from fenceproof.repair import opcodes
from fenceproof.repair.changes import LOOP_FACTOR, Change, guarded
from fenceproof.repair.edits import Spelling
from fenceproof.repair.fault import NEAR, Fault, Place, ranked

CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
_AT_THE_START = NEAR + 1  # its rank among the places


class _Unit(Struct, frozen=True):
    """An asynchronous unit whose operations a thread can wait for."""

    operation: re.Pattern[str]
    waits: tuple[str, ...]  # from the weakest
    commit: str = ""


_UNITS = (
    _Unit(opcodes.SMALL_COPY, ("cp.async.wait_group 0;",), "cp.async.commit_group;"),
    _Unit(
        opcodes.BULK_STORE,
        ("cp.async.bulk.wait_group.read 0;", "cp.async.bulk.wait_group 0;"),
        "cp.async.bulk.commit_group;",
    ),
    _Unit(opcodes.WGMMA, ("wgmma.wait_group.sync.aligned 0;",), "wgmma.commit_group.sync.aligned;"),
    _Unit(re.compile(r"tcgen05\.ld"), ("tcgen05.wait::ld.sync.aligned;",)),
    _Unit(re.compile(r"tcgen05\.st"), ("tcgen05.wait::st.sync.aligned;",)),
)


def _pairs(fault: Fault) -> list[tuple[Instruction, Instruction]]:
    """(earlier, later). Accesses that nothing orders may be meant to come in either order."""
    first, second = (fault.sites * 2)[:2]
    return list(dict.fromkeys(((second, first), (first, second))))


def group_waits(fault: Fault) -> Iterator[Change]:
    for operation, other in _pairs(fault):
        for unit in _UNITS:
            if unit.operation.match(operation.opcode):
                yield from _deeper_waits(fault, unit, operation, other)
                yield from _new_waits(fault, unit, operation, other)


def launch_waits(fault: Fault) -> Iterator[Change]:
    """A wait that has passed once costs nothing more, so the start of the kernel is the last resort."""
    places = [*fault.before(fault.sites[0]), Place("before", fault.flow.kernel.instructions[0], _AT_THE_START)]
    for place in places:
        weight = (1 + place.rank) / LOOP_FACTOR ** min(fault.flow.depth[place.anchor], 3)
        yield fault.editor.insert("before", place.anchor, "griddepcontrol.wait;", "wait for the earlier launch", weight)


def _deeper_waits(fault: Fault, unit: _Unit, operation: Instruction, other: Instruction) -> Iterator[Change]:
    family = re.compile(re.escape(unit.waits[-1].split()[0]) + r"(\.read)?$")
    waits = dict.fromkeys([*fault.flow.preceding(other, family, 2), *fault.flow.following(operation, family, 3)])
    for rank, wait in enumerate(waits):
        if wait.operands and isinstance(pending := wait.operands[0], Immediate):
            for value in dict.fromkeys(n for n in (pending.value - 1, pending.value - 2, 0) if 0 <= n < pending.value):
                weight = 0.75 * (pending.value - value) + rank / 8
                yield fault.editor.set_operand(wait, 0, value, "leave fewer groups pending", weight)
        if wait.opcode.endswith(".read"):
            yield fault.editor.set_opcode(wait, wait.opcode.removesuffix(".read"), "wait for the writes too", 3 + rank)


def _new_waits(fault: Fault, unit: _Unit, operation: Instruction, other: Instruction) -> Iterator[Change]:
    # The later a thread waits, the more it overlaps: the best place is just before it lets another go on.
    signals = [*fault.flow.preceding(other, opcodes.SIGNAL, 2), *fault.flow.following(operation, opcodes.SIGNAL, 3)]
    places = [Place("before", signal, rank) for rank, signal in enumerate(dict.fromkeys(signals))]
    places += [replace(place, rank=place.rank + 1) for place in fault.between(operation, other, 2)]
    places = [place for place in places if fault.flow.reaches(operation, place.anchor)]  # not in another role
    for strength, wait in enumerate(unit.waits, 1):
        yield from fault.inserted(places, wait, "add a wait", 2 * strength**2)
        if unit.commit:
            yield from fault.inserted(places[:1], f"{unit.commit} {wait}", "add a commit and a wait", 12 * strength)
        yield from fault.inserted(
            fault.before(other, 1), f"{wait} bar.sync 0;", "add a wait and a barrier", 12 * strength
        )


def phase_waits(fault: Fault) -> Iterator[Change]:
    """A wait whose failure is ignored becomes a spin; a copy that nobody waits for gets one."""
    ignored = [wait for wait in fault.nearby(opcodes.PHASE_WAIT, 4) if wait not in fault.flow.spinning]
    hint = "repeat the `try_wait` until it returns true"
    yield from ranked(fault.editor.respell(wait, _spin, "spin until the wait succeeds", 0.25, hint) for wait in ignored)
    for copy, other in _pairs(fault):
        if opcodes.BULK_COPY.match(copy.opcode) and "mbarrier" in copy.opcode:
            addresses = [operand for operand in copy.operands if isinstance(operand, Address)]
            if barrier := constant_address(fault, addresses[-1]):
                wait = Spelling("", "mbarrier.try_wait.parity.shared::cta.b64", ("%fp_done", f"[{barrier}]", "0"))
                code, summary = f"{{ .reg .pred %fp_done; {_spin(wait)} }}", "wait for the copy's mbarrier"
                hint = "before this line, spin on `mbarrier.try_wait.parity` of the copy's barrier, with parity 0"
                yield fault.editor.insert("before", fault.before(other, 1)[0].anchor, code, summary, 8, hint)


def _spin(wait: Spelling) -> str:
    skip = f"@{wait.guard[1:] if wait.guard[0] == '!' else '!' + wait.guard} bra fp_past; " if wait.guard else ""
    return f"{{ {skip}fp_spin: {replace(wait, guard='')} @!{wait.operands[0]} bra fp_spin; fp_past: }}"


def constant_value(fault: Fault, operand: Operand | None, steps: int = 8) -> tuple[str, int] | None:
    """(variable or "", offset), if the operand is that wherever it is defined."""
    if isinstance(operand, Immediate):
        return "", operand.value
    if isinstance(operand, Symbol):
        return written_name(operand.name), operand.offset
    if not isinstance(operand, Register) or steps == 0:
        return None
    definitions = fault.flow.matching(lambda instruction: instruction.operands[:1] == (operand,))
    if len(definitions) != 1 or not definitions[0].opcode.startswith(("mov.", "add.")):
        return None
    terms = [term for o in definitions[0].operands[1:] if (term := constant_value(fault, o, steps - 1))]
    if len(terms) < len(definitions[0].operands) - 1:
        return None
    return "".join(name for name, _ in terms), sum(offset for _, offset in terms)


def constant_address(fault: Fault, address: Address) -> str | None:
    base = constant_value(fault, address.base)
    return f"{base[0]}+{base[1] + address.offset}" if base and base[0] else None


def barriers(fault: Fault) -> Iterator[Change]:
    spans_ctas = fault.is_clustered and len({step.cta for step in fault.steps}) != 1
    for penalty, (earlier, later) in zip((1, 1.5), _pairs(fault), strict=False):
        yield from (change.scaled(penalty) for change in _barriers_between(fault, earlier, later, spans_ctas))
    for wait in fault.involved(opcodes.PHASE_WAIT)[:2]:  # lanes that only wait must not fall behind their warp
        yield from fault.inserted(fault.after(wait, 1)[:1], "bar.warp.sync -1;", "add a warp barrier", 1)
    for signal in fault.involved(opcodes.SIGNAL)[:3]:
        for change in _cta_barriers(fault, signal, fault.before(signal, 1)):
            yield change.scaled(1.5)


def _barriers_between(fault: Fault, earlier: Instruction, later: Instruction, spans_ctas: bool) -> Iterator[Change]:
    # A warp barrier helps if the two are in one warp, or if one lane signals for the others.
    warps = {(step.cta, thread // 32) for step in fault.steps for thread in step.threads}
    signals = fault.flow.following(earlier, opcodes.SIGNAL, 1)
    if len(warps) == 1 or not all(opcodes.CTA_BARRIER.match(signal.opcode) for signal in signals):
        yield from fault.inserted(fault.between(earlier, later, 1), "bar.warp.sync -1;", "add a warp barrier", 3)
    yield from _cta_barriers(fault, later, fault.before(later))
    yield from (change.scaled(1.2) for change in _cta_barriers(fault, earlier, fault.after(earlier)))
    if not fault.is_clustered:
        return
    weight = 6 if spans_ctas else 24
    for sync in (
        *fault.flow.following(earlier, opcodes.CTA_SYNC, 1),
        *fault.flow.preceding(later, opcodes.CTA_SYNC, 1),
    ):
        if not sync.guard:
            yield fault.editor.respell(sync, CLUSTER_SYNC, "make the barrier cluster-wide", weight / 2)
    yield from fault.inserted(fault.between(earlier, later, 3), CLUSTER_SYNC, "add a cluster barrier", weight)
    for arrive in fault.flow.preceding(later, opcodes.CLUSTER_ARRIVE, 1):
        if not any(
            opcodes.CLUSTER_WAIT.match(i.opcode) for i in fault.flow.following(arrive, opcodes.CLUSTER_BARRIER, 1)
        ):
            places = [*reversed(fault.before(later, 3)), *fault.after(arrive, 3)]
            yield from fault.inserted(places, "barrier.cluster.wait;", "add a cluster wait", 0.5)


def _cta_barriers(fault: Fault, site: Instruction, places: Iterable[Place]) -> Iterator[Change]:
    """Where warps have roles, only the barrier that the same code uses already is reached by the right ones."""
    known = [*fault.flow.preceding(site, opcodes.CTA_SYNC, 1), *fault.flow.following(site, opcodes.CTA_SYNC, 1)]
    codes = [_constant_spelling(fault, barrier) for barrier in reversed(known)]
    places = list(places)
    for rank, code in enumerate(dict.fromkeys([*filter(None, codes), "bar.sync 0;"])):
        yield from fault.inserted(places, code, "add a barrier", 4 + 2 * rank)


def _constant_spelling(fault: Fault, barrier: Instruction) -> str | None:
    values = [str(value[1]) for operand in barrier.operands if (value := constant_value(fault, operand))]
    return str(Spelling("", barrier.opcode, tuple(values))) if len(values) == len(barrier.operands) else None


def matched_barriers(fault: Fault) -> Iterator[Change]:
    """The threads that branch around a barrier get one of their own. Without `.aligned` the two make one round."""
    for barrier in fault.involved(opcodes.CTA_SYNC):
        branch, code = fault.flow.skipping_branch(barrier), _constant_spelling(fault, barrier)
        if branch and code:
            unaligned = f"barrier.sync {code.split(' ', 1)[1]}"
            hint = f'give this branch an `else` that runs asm volatile("{unaligned}" ::: "memory");'
            summary = "add a barrier for the threads that skip this one"
            outer = fault.editor.insert("before", branch, guarded(unaligned), summary, 4, hint)
            yield outer + fault.editor.respell(barrier, unaligned, "drop its `.aligned`", 1)
