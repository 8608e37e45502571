"""Code behind a branch that synchronizes only within warps. Each warp may run it or skip it, and no other can tell."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fenceproof.analyze.flow import Block, Flow, Loop, Node
from fenceproof.analyze.origins import refs_of
from fenceproof.isa.effects import (
    Collective,
    MatrixAccess,
    Slot,
    TileAccess,
    TmemAccess,
    TmemFence,
    Unit,
    WarpWait,
)
from fenceproof.isa.warp import WARP

_ALL_LANES = (-1, (1 << WARP) - 1)


def stays_in_warp(node: Node) -> bool:
    match node.effect:
        case Collective() as collective:
            return collective.team <= WARP and not collective.elects
        case WarpWait() as wait:
            return wait.unit != Unit.WGMMA
        case effect:
            return isinstance(effect, MatrixAccess | TileAccess | TmemAccess | TmemFence)


def may_be_in_tiles(flow: Flow, node: Node) -> bool:
    effect = node.effect
    return isinstance(effect, Collective) and effect.members is not None and not is_of_whole_warp(flow, effect)


def masks_of_barriers(nodes: Iterable[Node]) -> set[Slot]:
    barriers = (node.effect for node in nodes if isinstance(node.effect, Collective) and node.effect.orders_memory)
    return {barrier.members for barrier in barriers if barrier.members is not None}


def is_followed_by_widest_barrier(flow: Flow, node: Node, loop: Loop) -> bool:
    """In the same iteration of that loop, by one of the whole warp or of the only tiles that meet there."""
    block = node.block
    later = block.nodes[block.nodes.index(node) + 1 :]
    while (block := flow.join[block]) in loop.blocks and block is not loop.head:
        later += block.nodes
    certain = masks_of_barriers(later)
    if certain and len(masks := masks_of_barriers(loop.nodes)) == 1:
        writers = flow.writers.get(masks.pop(), ())
        return len(writers) == 1 or loop.nodes.isdisjoint(writers)
    return any(names_whole_warp(flow, mask) for mask in certain)


def last_warp_barriers(flow: Flow) -> dict[Node, frozenset[Node | None]]:
    """For each node, the barriers of a whole warp that a thread may have passed last. None stands for the entry."""
    last, pending = dict[Node, frozenset[Node | None]](), [flow.entry]
    entering = {flow.entry: frozenset[Node | None]([None])}
    for block in pending:
        passed = entering[block]
        for node in block.nodes:
            last[node] = passed
            is_barrier = node.guard is None and any(names_whole_warp(flow, m) for m in masks_of_barriers([node]))
            passed = frozenset([node]) if is_barrier else passed
        for after in block.successors:
            if not passed <= (known := entering.get(after, frozenset())):
                entering[after] = known | passed
                pending.append(after)
    return last


def names_whole_warp(flow: Flow, mask: Slot | None) -> bool:
    return mask is not None and flow.constant(mask) in _ALL_LANES


def is_of_whole_warp(flow: Flow, collective: Collective) -> bool:
    """By its mask, which leaves out the lanes that have exited."""
    return names_whole_warp(flow, collective.members)


def followed_accesses(flow: Flow, region: Iterable[Block]) -> Iterator[tuple[Node, Node]]:
    """Each access of a region, with each instruction there that synchronizes and is bound to follow it."""
    blocks = set(region)
    for block in blocks:
        later, after = [], flow.join[block]
        while after in blocks:
            later += [node for node in after.nodes if node.effect.blocks]
            after = flow.join[after]
        for node in reversed(block.nodes):
            if any(refs_of(node.effect)):
                yield from ((node, follower) for follower in later)
            if node.effect.blocks:
                later.append(node)
