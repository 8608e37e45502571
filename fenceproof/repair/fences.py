"""Repairs by a fence, or by more strength or scope for an instruction that is there."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import product
from operator import add

from fenceproof.ptx.syntax import Instruction
from fenceproof.repair import opcodes
from fenceproof.repair.changes import Change, guarded
from fenceproof.repair.edits import Spelling
from fenceproof.repair.fault import Fault, Place, ranked

_SCOPE_WEIGHT = {"cta": 1, "cluster": 2, "gpu": 3}
_ORDERING = re.compile(r"\.(weak|volatile|relaxed|acquire|release|acq_rel|cta|cluster|gpu|sys|ca|cg|cs|wb|wt)(?=\.|$)")
_SCOPE = re.compile(r"\.(cta|cluster|gl|gpu|sys)(?=\.|$)")


def scope_of(opcode: str) -> str | None:
    found = _SCOPE.search(opcode)
    return found[1].replace("gl", "gpu") if found else None


def with_scope(opcode: str, scope: str) -> str:
    return f"fence.sc.{scope}" if opcode.startswith("membar") else _SCOPE.sub(f".{scope}", opcode, count=1)


def with_ordering(opcode: str, semantics: str, scope: str) -> str:
    """For `ld`, `st`, `atom`, `red` and the operations of an mbarrier."""
    head = re.match(r"mbarrier\.\w+(\.expect_tx|\.parity|\.noComplete)*|\w+", opcode)
    assert head is not None
    return f"{head[0]}.{semantics}.{scope}{_ORDERING.sub('', opcode[head.end() :])}"


def proxy_fences(fault: Fault) -> Iterator[Change]:
    if len(fault.sites) < 2:
        return
    later, earlier = fault.sites[:2]
    if not opcodes.ASYNC_PROXY.match(later.opcode):
        yield from fault.inserted(fault.before(later), "fence.proxy.async;", "add a proxy fence", 4)
        return
    is_global = ".global" in earlier.opcode and not opcodes.SMALL_COPY.match(earlier.opcode)
    narrow = "fence.proxy.async.global" if is_global else "fence.proxy.async.shared::cta"
    is_map = bool(opcodes.TENSOR_COPY.match(later.opcode)) and (is_global or earlier.opcode.startswith("tensormap"))
    if is_map:
        yield from _tensormap_fences(fault, earlier, later)
    if earlier.opcode.startswith("tensormap"):
        return
    for opcode, weight in ((narrow, 2), ("fence.proxy.async", 12)):
        summary = "add a proxy fence"
        if opcodes.ONE_ISSUER.match(later.opcode):  # one thread runs it there, and many anywhere else
            yield fault.editor.insert("before", later, guarded(f"{opcode};"), summary, weight / 2)
        yield from fault.inserted(fault.between(earlier, later), f"{opcode};", summary, weight)
    for fence in fault.nearby(opcodes.ASYNC_FENCE, 1):
        if fence.opcode != narrow or fault.is_clustered:
            yield fault.editor.set_opcode(fence, "fence.proxy.async", "widen a proxy fence", 1)
        yield fault.editor.respell(fence, lambda old: replace(old, guard=""), "run a proxy fence in every thread", 2)


def _tensormap_fences(fault: Fault, write: Instruction, copy: Instruction) -> Iterator[Change]:
    editor, fence = fault.editor, "fence.proxy.tensormap::generic"
    for scope in fault.scopes:
        weight = _SCOPE_WEIGHT[scope]

        def acquire_copied(anchor: Spelling, scope: str = scope) -> str:
            operand = next((o for o in anchor.operands if "{" in o), "")
            return f"{anchor.prefix}{fence}.acquire.{scope} {operand.split(',')[0]}], 128;"

        def acquire_written(anchor: Spelling, scope: str = scope) -> str:
            return f"{anchor.prefix}{fence}.acquire.{scope} {anchor.operands[0]}, 128;"

        acquires = [editor.insert("before", copy, acquire_copied, "add a tensormap acquire fence", weight)]
        if write.opcode.startswith("tensormap"):
            acquires.append(editor.insert("after", write, acquire_written, "add a tensormap acquire fence", weight))
        code = guarded(f"{fence}.release.{scope};")
        release = editor.insert("after", write, code, "add a tensormap release fence", weight)
        yield release
        yield from acquires
        yield from (release + acquire for acquire in acquires)


def init_fences(fault: Fault) -> Iterator[Change]:
    if not fault.has_hopper_instructions:
        return
    code, summary = "fence.mbarrier_init.release.cluster;", "fence the initialization"
    inits = fault.involved(opcodes.INIT) or fault.flow.preceding(fault.sites[0], opcodes.INIT, 1)
    for init in inits[:2]:
        yield fault.editor.insert("after", init, guarded(code), summary, 0.5)
        yield from fault.inserted(fault.after(init, 3), code, summary, 1)


def register_fences(fault: Fault) -> Iterator[Change]:
    wgmma, write = fault.sites[:2]
    if opcodes.WGMMA.match(wgmma.opcode) and not opcodes.WGMMA.match(write.opcode):
        yield fault.editor.insert("before", wgmma, "wgmma.fence.sync.aligned;", "add a `wgmma.fence`", 1)


def wider_scopes(fault: Fault) -> Iterator[Change]:
    """A pattern holds only if all its parts are wide enough, so they are also widened together."""
    editor = fault.editor
    found = [*fault.nearby(opcodes.SCOPED_FENCE, 1), *fault.nearby(opcodes.STRONG, 1)]
    for scope in fault.scopes:
        narrow = [i for i in found if opcodes.SCOPES.index(scope_of(i.opcode) or "sys") < opcodes.SCOPES.index(scope)]
        weight, summary = _SCOPE_WEIGHT[scope] / 16, f"widen a scope to `.{scope}`"
        changes = [editor.set_opcode(i, with_scope(i.opcode, scope), summary, weight) for i in narrow]
        yield from changes
        if len(changes) > 1:
            yield replace(reduce(add, changes), summary=f"widen the scopes to `.{scope}`")
    scope = "cluster" if len({step.cta for step in fault.steps}) > 1 else "cta"
    if scope == "cta" or fault.is_clustered:
        arrivals, waits = (
            [
                editor.set_opcode(i, with_ordering(i.opcode, semantics, scope), f"make it `.{semantics}.{scope}`", 1)
                for i in fault.nearby(family, 1)
                if ".relaxed" in i.opcode or (scope == "cluster" and scope_of(i.opcode) != scope)
            ]
            for family, semantics in ((opcodes.ARRIVE, "release"), (opcodes.PHASE_WAIT, "acquire"))
        )
        yield from (*arrivals, *waits, *(a + w for a, w in product(arrivals[:2], waits[:2])))
    for barrier in fault.nearby(re.compile(r"barrier\.cluster\.arrive\.relaxed"), 1):
        yield editor.set_opcode(barrier, barrier.opcode.replace("relaxed", "release"), "make the arrival a release", 2)


def memory_fences(fault: Fault) -> Iterator[Change]:
    """A release before the flag is written, an acquire after it is read, or both."""
    if len(fault.sites) < 2:
        return
    flow, (first, second) = fault.flow, fault.sites[:2]
    # Where an order was meant, an atomic access would end the race and still read the old value.
    atomic = 64 if fault.finding.kind == "scope-race" else 0.5
    for scope in fault.scopes:
        code, weight = f"fence.acq_rel.{scope};", _SCOPE_WEIGHT[scope]
        for site, other in ((first, second), (second, first)):
            if opcodes.STRONG.match(other.opcode) and re.match(r"(ld|st)\.(?!.*(relaxed|volatile|\.nc))", site.opcode):
                opcode = with_ordering(site.opcode, "relaxed", scope)
                yield fault.editor.set_opcode(site, opcode, "make it atomic", atomic)
        writes = flow.following(second, fault.as_changed(opcodes.STRONG_WRITE), 2)
        reads = flow.preceding(first, fault.as_changed(opcodes.STRONG_READ), 2)
        if not (writes and reads):
            continue
        if fault.editor.language.ordering:  # there the order is an argument of the atomic, and a fence may have no call
            releases, acquires = _ordered(fault, writes, "release", scope), _ordered(fault, reads, "acquire", scope)
            yield from (*releases, *acquires, *(r + a for r, a in product(releases, acquires)))
            yield from _ordered(fault, [write for write in writes if write in reads], "acq_rel", scope)
        # A lock's atomic is in a spin, where a fence would run on every try.
        before_writes = [place for write in writes for place in fault.before(write, 1)[:1]]
        after_reads = [place for read in reads for place in _after_read(fault, read)]
        releases = list(ranked(fault.inserted(before_writes, code, "add a release fence", weight)))
        acquires = list(
            ranked(fault.inserted([*after_reads, Place("before", first)], code, "add an acquire fence", weight))
        )
        yield from (*releases, *acquires, *(r + a for r, a in product(releases, acquires)))


def _ordered(fault: Fault, accesses: list[Instruction], semantics: str, scope: str) -> list[Change]:
    def stronger(opcode: str) -> str:
        has_other = re.search(r"\.(acquire|release|acq_rel)", opcode) and semantics not in opcode
        return with_ordering(opcode, "acq_rel" if has_other else semantics, scope)

    weight, summary = _SCOPE_WEIGHT[scope] / 64, f"make it `.{semantics}`"
    return list(ranked(fault.editor.set_opcode(i, stronger(i.opcode), summary, weight) for i in accesses))


def _after_read(fault: Fault, read: Instruction) -> list[Place]:
    return fault.after(read, 1)[:1] if read in fault.flow.spinning else [Place("after", read)]
