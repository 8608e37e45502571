"""Finds the accesses to global memory that may come before the wait for an earlier launch, and puts checks there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from fenceproof.analyze.flow import Block, Flow, Node
from fenceproof.analyze.origins import Origins
from fenceproof.analyze.probes import Probes
from fenceproof.isa.effects import LaunchCheck, LaunchWait, Slot
from fenceproof.launch.types import EARLIER_LAUNCH, NOBODY, Launch

EARLY_ACCESS = "access-before-launch-wait"


def _before_any_wait(flow: Flow) -> Iterator[Node]:
    blocks = [flow.entry]
    for block in blocks:
        for node in block.nodes:
            if isinstance(node.effect, LaunchWait) and node.guard is None:
                break
            yield node
        else:
            blocks += (after for after in dict.fromkeys(block.successors) if after not in blocks)


def _plain_blocks(flow: Flow) -> set[Block]:
    """Those behind a branch that decides no synchronization. A check there would make the search follow it."""
    regions = (flow.region(block) for block in flow.blocks if block.branch)
    plain = (region for region in regions if not any(n.effect.synchronizes for block in region for n in block.nodes))
    return set[Block]().union(*plain)


def watch_early_accesses(probes: Probes, origins: Origins, launch: Launch, is_strict: bool) -> None:
    """Only a check that can give an error is worth following the guards of its access."""
    flow, placed = probes.flow, set[tuple[object, LaunchCheck]]()
    plain = _plain_blocks(flow)
    stretch = 0  # a thread learns nothing between two instructions that synchronize
    versions = Counter[Slot | None]()  # a guard that is written again is another condition
    for node in _before_any_wait(flow):
        stretch += node.effect.synchronizes or node is node.block.nodes[0]
        versions.update(node.writes)
        for origin, writes in sorted(origins.buffers(node), key=str) if not node.block.traps else ():
            writer = launch.written_by.get(origin.name) if isinstance(origin.name, tuple) else None
            if writer == NOBODY and not writes:
                continue
            check = LaunchCheck(origins.label(origin), writes, writer == EARLIER_LAUNCH)
            is_exact = is_strict or check.is_written
            outer = None
            while not is_exact and (outer or node.block) in plain:
                outer = flow.dominators[outer or node.block]
            condition = (node.guard, node.negated, versions[node.guard]) if is_exact else node.guard is None
            place = outer or (stretch, condition)
            if (place, check) in placed:
                continue
            placed.add((place, check))
            if outer:
                probes.check_at_end(outer, node.instruction, check)
            else:
                probes.check(node, check)
