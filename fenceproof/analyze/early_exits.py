"""Branches at which some threads exit, and the others go on to barriers that do not miss them."""

from __future__ import annotations

from collections.abc import Container, Iterable

from fenceproof.analyze.flow import Block, Flow, Loop, Node
from fenceproof.analyze.slicing import Slice
from fenceproof.analyze.warp_regions import is_of_whole_warp, masks_of_barriers
from fenceproof.isa import effects
from fenceproof.isa.effects import Barrier, Collective, is_counted_barrier

_ON_ITS_OWN = (
    effects.Access, effects.Barrier, effects.Commit, effects.Compute, effects.Exit, effects.Fence, effects.Jump,
    effects.SmallCopy, effects.WaitGroup,
)  # fmt: skip


def _misses_nobody(flow: Flow, node: Node) -> bool:
    """Whether it does for the threads that are left what it would do for them among all."""
    match node.effect:
        case Collective() as collective:
            return is_of_whole_warp(flow, collective) and not collective.elects
        case effect:
            return type(effect) in _ON_ITS_OWN


def _may_exit_or_meet(flow: Flow, start: Node) -> bool:
    """Whether one path from there exits before any barrier of the CTA, and another comes to one."""
    pending, seen, meets = [(start.block, start.block.nodes.index(start))], set[Block](), False
    for block, first in pending:
        if any(isinstance(node.effect, Barrier) for node in block.nodes[first:]):
            meets = True
        else:
            pending += ((after, 0) for after in block.successors if after not in seen)
            seen.update(block.successors)
    return meets and flow.exit in seen


def may_relay_for_its_warp(flow: Flow, branch: Node) -> bool:
    """Whether a lane that stays idle there could learn of an access in its warp, and alone tell the CTA of it."""
    barriers = (node for node in flow.nodes if masks_of_barriers([node]) and flow.reaches(branch.block, node.block))
    return any(_may_exit_or_meet(flow, barrier) for barrier in barriers)


def may_stay_idle(kept: Slice, region: Iterable[Block], ending: Container[Loop]) -> bool:
    """Whether threads that exit before this code may as well run it, without their accesses.

    They must not stop the others there: by a trap, or in a loop that is not known to be `ending` and has no barrier.
    """
    kernel, blocks = kept.kernel, set(region)
    if kept.flags or kernel.flag_waits.loops or any(side.traps for block in blocks for side in block.successors):
        return False
    if any(is_counted_barrier(node.effect) for node in kept.nodes):
        return False  # they would fill a round that counts on them
    loops = {loop for block in blocks for loop in block.loops if not kept.nodes.isdisjoint(loop.exits)}
    return all(
        loop in ending or any(isinstance(node.effect, Barrier) for node in loop.nodes) for loop in loops
    ) and all(_misses_nobody(kernel.flow, node) for block in blocks for node in block.nodes if node in kept.nodes)
