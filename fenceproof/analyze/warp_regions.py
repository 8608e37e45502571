"""Code behind a branch that synchronizes only within warps. Each warp may run it or skip it, and no other can tell."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fenceproof.analyze.flow import Block, Flow, Node
from fenceproof.analyze.origins import refs_of
from fenceproof.isa.effects import Collective, MatrixAccess, TileAccess, TmemAccess, TmemFence, Unit, WarpWait
from fenceproof.isa.warp import WARP


def stays_in_warp(flow: Flow, node: Node) -> bool:
    match node.effect:
        case Collective() as collective:
            is_fixed = collective.members is None or flow.constant(collective.members) is not None
            return collective.team <= WARP and not collective.elects and (is_fixed or not collective.orders_memory)
        case WarpWait() as wait:
            return wait.unit != Unit.WGMMA
        case effect:
            return isinstance(effect, MatrixAccess | TileAccess | TmemAccess | TmemFence)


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
