"""Waits that the host or another GPU ends. A weak read after one sees that writer's data only behind an acquire.

Where the other GPUs run this kernel too, it must also release what it writes for them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import chain, filterfalse, islice

from fenceproof.analyze import Kernel
from fenceproof.analyze.flow import Node
from fenceproof.analyze.origins import LOADED, LOST, Origin
from fenceproof.analyze.parameter_roles import ParameterRoles
from fenceproof.analyze.protocols import Handover, Lack, Protocols
from fenceproof.isa.effects import Access
from fenceproof.launch.samples import Sample
from fenceproof.launch.types import ANOTHER_GPU, NOBODY
from fenceproof.prove.findings import site_of
from fenceproof.prove.likely_launches import likely_launches, with_value
from fenceproof.prove.reproduce import Reproduced
from fenceproof.prove.sampling import Sampler
from fenceproof.prove.verdict import Tally
from fenceproof.results import Finding, Reason, Step
from fenceproof.terms.path import Solver

NARROW_ACQUIRE, UNACQUIRED = "outside-flag-below-sys", "outside-flag-unacquired"
NARROW_FOR_PEER, PAYLOAD = "outside-flag-of-peer-below-sys", "outside-flag-is-payload"
UNRELEASED, NARROW_RELEASE = "outside-signal-unreleased", "outside-signal-below-sys"
NARROW_RELEASE_FOR_PEER = "outside-signal-to-peer-below-sys"
_RELEASE = "put a barrier behind the writes, then signal with `st.release.sys` or after `fence.acq_rel.sys`"
_IF_SETTLED = 'if nothing writes this buffer while the kernel runs, give it `written_by = "nobody"` in the spec'
_LAUNCHES, _SMALL_SIZE = 3, 16
_FIX = "wait with `ld.acquire.sys`, or run `fence.acq_rel.sys` after the wait; the writer needs a release of that scope"


def _weak_reads(kernel: Kernel) -> Iterator[tuple[Node, bool]]:
    """Each with whether another GPU is known to write there."""
    for node in kernel.flow.nodes:
        is_strong = isinstance(node.effect, Access) and node.effect.order.scope
        for origin, writes in kernel.origins.buffers(node) if not (is_strong or node.block.traps) else ():
            writer = kernel.launch.written_by.get(origin.name) if isinstance(origin.name, tuple) else None
            if not writes and writer != NOBODY:
                yield node, writer == ANOTHER_GPU


def _finding(kernel: Kernel, handover: Handover, is_peers: bool) -> Finding:
    wait, read = handover.wait, handover.read
    assert isinstance(wait.effect, Access)
    is_peers |= kernel.is_written_by(wait.effect.ref, ANOTHER_GPU)
    sites = site_of(read, "reads global memory"), site_of(wait, "waits for a flag that is written from outside")
    kind, rule, lack = "scope-race", UNACQUIRED, "no acquire lies between the wait and the read"
    if not handover.is_joined:
        kind, lack = "data-race", "other threads wait, and no barrier lies between their wait and the read"
    elif handover.is_acquired:
        rule, lack = (
            NARROW_FOR_PEER if is_peers else NARROW_ACQUIRE,
            "the acquire between the wait and the read is below `.sys`",
        )
    message = "a read after a wait for another GPU or the host can return old data"
    notes = (lack,) if is_peers or _shared_with_peers(kernel, read) else (lack, _IF_SETTLED)
    return Finding(kind, "error", message, sites, notes, fix=_FIX, rule=rule)


def _shrunk(kernel: Kernel, sample: Sample) -> Sample:
    """A product of several likely sizes is more than the interpreter can run through."""
    for key, (_, value) in sample.values.items():
        sample = (_SMALL_SIZE < value < 1 << 16 and with_value(kernel, sample, key, _SMALL_SIZE)) or sample
    return sample


def _show(kernel: Kernel, solver: Solver, finding: Finding, read: Node, tally: Tally, deadline: float) -> bool:
    """Whether the interpreter sees it in a likely launch."""
    sampler, schedule = Sampler(kernel), tuple(Step(site, 0, (0,)) for site in reversed(finding.sites))
    likely = list(islice(likely_launches(kernel, solver, ParameterRoles(kernel), [(1, 1, 1)]), _LAUNCHES))
    shrunk = [small for sample in likely[:1] if (small := _shrunk(kernel, sample)) is not sample]
    for sample in (*shrunk, *likely):
        witness = sampler.witness(sample)
        witness = replace(witness, grid=kernel.launch.grid or witness.grid)
        shown = replace(finding, schedule=schedule, witness=witness)
        tally.add(Reproduced(shown, False, read, ()), deadline, guessed=True)
        if (finding.kind, read) in tally.explained:
            return True
    return False


def _beside_payload(kernel: Kernel, protocols: Protocols, waits: Collection[Node]) -> Callable[[Handover], bool]:
    """Tells whether the wait is for data, and the read is of a buffer that carries none between GPUs."""
    payloads, origins = set(filter(protocols.is_payload, waits)), kernel.origins
    strong = (node for node in kernel.flow.nodes if isinstance(node.effect, Access) and node.effect.order.scope)
    # An index into a struct's array may reach any of its pointers, which says nothing of each.
    named = (origins.of_operands(node) for node in strong if LOADED not in origins.of_operands(node))
    mailboxes = {LOST, LOADED}.union(*named)

    def is_local(read: Node) -> bool:
        is_multicast = isinstance(read.effect, Access) and read.effect.multicast
        return not (is_multicast or any(o in mailboxes or _is_peers(kernel, o) for o, _ in origins.buffers(read)))

    return lambda handover: handover.wait in payloads and is_local(handover.read)


def _unacquired(protocols: Protocols, waits: Collection[Node]) -> Iterator[tuple[Finding, Node, Node]]:
    """Each with the access, and the flag's instruction."""
    kernel, reads = protocols.kernel, dict[Node, bool]()
    for node, is_peers in _weak_reads(kernel):
        reads[node] = reads.get(node, False) or is_peers
    beside_payload = _beside_payload(kernel, protocols, waits)
    handovers = protocols.handovers(kernel.global_flag_reads, reads)
    # Only one read is reported for a wait, so the peers' data come before the table that leads to them.
    for handover in sorted(handovers, key=lambda each: not _shared_with_peers(kernel, each.read)):
        wait, read = handover.wait, handover.read
        # Threads that do not wait may read what nobody else writes.
        is_theirs = bool(_shared_with_peers(kernel, read))
        if wait in waits and not handover.spans_the_system and (handover.is_joined or is_theirs):
            finding = _finding(kernel, handover, reads[read])
            is_excused = finding.rule == UNACQUIRED and beside_payload(handover)
            yield replace(finding, rule=PAYLOAD) if is_excused else finding, read, wait


def _shared_with_peers(kernel: Kernel, node: Node) -> set[Origin]:
    is_multicast = isinstance(node.effect, Access) and node.effect.multicast
    origins = (LOADED if kernel.origins.is_in_table(o) else o for o, _ in kernel.origins.buffers(node))
    return {origin for origin in origins if is_multicast or origin == LOADED or _is_peers(kernel, origin)}


def _is_peers(kernel: Kernel, origin: Origin) -> bool:
    return isinstance(origin.name, tuple) and kernel.launch.written_by.get(origin.name) == ANOTHER_GPU


def _unreleased(protocols: Protocols, waits: Collection[Node]) -> Iterator[tuple[Finding, Node, Node]]:
    """Writes to memory that it shares with its peers, and that it reads itself behind the next wait."""
    kernel, flow = protocols.kernel, protocols.kernel.flow
    stores = {node: node.effect for node in flow.nodes if isinstance(node.effect, Access) and node.effect.writes}
    signals = {node for node, store in stores.items() if store.order.scope and _shared_with_peers(kernel, node)}
    every = protocols.handovers(kernel.peer_reads.intersection(waits), dict(_weak_reads(kernel)))
    handovers = set(filterfalse(_beside_payload(kernel, protocols, waits), every))
    for write in (node for node, store in stores.items() if not store.order.scope):
        theirs = _shared_with_peers(kernel, write)
        awaited = {h.wait for h in handovers if not theirs.isdisjoint(_shared_with_peers(kernel, h.read))}
        for signal, lack in protocols.lacks_for_peers(write, signals) if awaited else ():
            if awaited.isdisjoint(protocols.first_after(signal, kernel.global_flag_reads)):
                continue
            is_known = any(_is_peers(kernel, o) for node in (write, signal) for o, _ in kernel.origins.buffers(node))
            rule = UNRELEASED if lack is not Lack.SCOPE else NARROW_RELEASE_FOR_PEER if is_known else NARROW_RELEASE
            sites = site_of(write, "writes memory that other GPUs read"), site_of(signal, "signals them")
            kind, notes = "data-race" if lack is Lack.BARRIER else "scope-race", (f"the write {lack.value}",)
            message = "another GPU can see a signal before the data that it stands for"
            yield Finding(kind, "error", message, sites, notes, fix=_RELEASE, rule=rule), write, signal


def check_outside_waits(kernel: Kernel, solver: Solver, waits: Collection[Node], tally: Tally, deadline: float) -> None:
    protocols, judged = Protocols(kernel), set[tuple[Node, str]]()
    for finding, access, flag in chain(_unacquired(protocols, waits), _unreleased(protocols, waits)):
        ruling = tally.model.rulings[finding.rule]
        if (flag, finding.rule) in judged:
            continue
        judged.add((flag, finding.rule))
        if ruling == "fine":
            tally.assume(tally.model.as_assumption(finding.rule))
        elif ruling == "warning":
            tally.warn(replace(finding, severity="warning"))
        elif not _show(kernel, solver, finding, access, tally, deadline):
            cause = f"{finding.message}, which could be neither shown nor ruled out: {finding.notes[0]}"
            tally.doubt(Reason(cause, access.instruction.line, finding.fix))
