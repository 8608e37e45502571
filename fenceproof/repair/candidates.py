"""The changes worth trying for each kind of finding, from the cheapest."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from fenceproof.machine.wording import NOT_WAITED_FOR
from fenceproof.repair.changes import Change
from fenceproof.repair.counts import arrival_counts, byte_counts, parities, single_arrivals
from fenceproof.repair.edits import Edit
from fenceproof.repair.fault import Fault
from fenceproof.repair.fences import init_fences, memory_fences, proxy_fences, register_fences, wider_scopes
from fenceproof.repair.handovers import ordinary_arrivals, role_barriers
from fenceproof.repair.outside import system_orders
from fenceproof.repair.waits import barriers, group_waits, launch_waits, matched_barriers, phase_waits
from fenceproof.results import Finding

Family = Callable[[Fault], Iterator[Change]]
_NEAR_OVERFLOW = 1 << 16  # a size this close to the largest `int` wraps when it is rounded up

# For each kind: the families that address its usual cause, then those that are tried if none of these helps.
# A wrong address is not a matter of synchronization, so `misaligned` and `out-of-bounds` have none.
_FAMILIES: dict[str, tuple[tuple[Family, ...], tuple[Family, ...]]] = {
    "proxy-race": ((proxy_fences,), (barriers,)),
    "data-race": (
        (group_waits, phase_waits, ordinary_arrivals, role_barriers, barriers, memory_fences),
        (parities, arrival_counts, byte_counts),
    ),
    "scope-race": ((system_orders, wider_scopes, ordinary_arrivals, memory_fences), (barriers,)),
    "barrier-init": ((init_fences, barriers, phase_waits), (wider_scopes,)),
    "arrival-mismatch": ((single_arrivals, arrival_counts, phase_waits), (barriers, parities)),
    "tx-mismatch": ((byte_counts, phase_waits), (barriers, arrival_counts)),
    "phase-race": ((phase_waits, parities, barriers), (single_arrivals, arrival_counts)),
    "deadlock": ((parities, arrival_counts, matched_barriers), (byte_counts, phase_waits)),
    "divergence": ((matched_barriers, arrival_counts), ()),
    "uninitialized": ((group_waits, phase_waits, ordinary_arrivals, role_barriers), ()),
    "early-exit": ((group_waits, phase_waits, barriers), ()),
    "launch-race": ((launch_waits,), ()),
    "register-race": ((register_fences, group_waits), ()),
}


def needs_overflow(finding: Finding) -> bool:
    return any(0 < (1 << 31) - abs(value) <= _NEAR_OVERFLOW for value in finding.inputs.values())


def has_candidates(finding: Finding) -> bool:
    return finding.kind in _FAMILIES and bool(finding.sites) and not needs_overflow(finding)


def candidates(fault: Fault) -> Iterator[Change]:
    seen: set[frozenset[Edit]] = {frozenset()}
    likeliest = [(group_waits,)] if NOT_WAITED_FOR in fault.finding.notes else []
    for families in (*likeliest, *_FAMILIES[fault.finding.kind]) if has_candidates(fault.finding) else ():
        for change in sorted((change for family in families for change in family(fault)), key=lambda c: c.cost):
            if frozenset(change.edits) not in seen:
                seen.add(frozenset(change.edits))
                yield change
