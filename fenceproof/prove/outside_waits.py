"""Waits that the host or another GPU ends. A weak read after one sees that writer's data only behind an acquire."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice

from fenceproof.analyze import Kernel
from fenceproof.analyze.flow import Node
from fenceproof.analyze.origins import LOADED
from fenceproof.analyze.parameter_roles import ParameterRoles
from fenceproof.analyze.protocols import Handover, Protocols
from fenceproof.isa.effects import Access
from fenceproof.launch.types import ANOTHER_GPU, NOBODY
from fenceproof.prove.findings import site_of
from fenceproof.prove.reproduce import Reproduced
from fenceproof.prove.sampling import Sampler
from fenceproof.prove.small_grids import likely_launches
from fenceproof.prove.verdict import Tally
from fenceproof.results import Finding, Reason, Step

NARROW_ACQUIRE, UNACQUIRED = "outside-flag-below-sys", "outside-flag-unacquired"
NARROW_FOR_PEER = "outside-flag-of-peer-below-sys"
_LAUNCHES = 3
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
    return Finding(kind, "error", message, sites, (lack,), fix=_FIX, rule=rule)


def _show(kernel: Kernel, finding: Finding, read: Node, tally: Tally, deadline: float) -> bool:
    """Whether the interpreter sees it in a likely launch."""
    sampler, schedule = Sampler(kernel), tuple(Step(site, 0, (0,)) for site in reversed(finding.sites))
    for sample in islice(likely_launches(kernel, ParameterRoles(kernel), [(1, 1, 1)]), _LAUNCHES):
        witness = sampler.witness(sample)
        witness = replace(witness, grid=kernel.launch.grid or witness.grid)
        shown = replace(finding, schedule=schedule, witness=witness)
        tally.add(Reproduced(shown, False, read, ()), deadline, guessed=True)
        if (finding.kind, read) in tally.explained:
            return True
    return False


def check_outside_waits(kernel: Kernel, waits: Collection[Node], tally: Tally, deadline: float) -> None:
    reads: dict[Node, bool] = {}
    for node, is_peers in _weak_reads(kernel):
        reads[node] = reads.get(node, False) or is_peers
    judged: set[tuple[Node, str]] = set()
    for handover in Protocols(kernel).handovers(kernel.global_flag_reads, reads):
        wait, read = handover.wait, handover.read
        # Threads that do not wait may read what nobody else writes.
        is_theirs = reads[read] or any(origin == LOADED for origin, _ in kernel.origins.buffers(read))
        if wait not in waits or handover.spans_the_system or not (handover.is_joined or is_theirs):
            continue
        finding = _finding(kernel, handover, reads[read])
        ruling = tally.model.rulings[finding.rule]
        if (wait, finding.rule) in judged or ruling == "fine":
            continue
        judged.add((wait, finding.rule))
        if ruling == "warning":
            tally.warn(replace(finding, severity="warning"))
        elif not _show(kernel, finding, read, tally, deadline):
            cause = f"{finding.message}, which could be neither shown nor ruled out: {finding.notes[0]}"
            tally.doubt(Reason(cause, read.instruction.line, _FIX))
