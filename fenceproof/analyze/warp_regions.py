"""Code behind a branch that synchronizes only within warps. Each warp may run it or skip it, and no other can tell."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from fenceproof.analyze.flow import Block, Flow, Loop, Node
from fenceproof.analyze.origins import refs_of
from fenceproof.isa.effects import (
    ActiveMask,
    Collective,
    MatrixAccess,
    TileAccess,
    TmemAccess,
    TmemFence,
    Unit,
    WarpWait,
)
from fenceproof.isa.warp import WARP

_ALL_LANES = (-1, (1 << WARP) - 1)


def stays_in_warp(flow: Flow, node: Node) -> bool:
    match node.effect:
        case Collective() as collective:
            is_fixed = collective.members is None or flow.constant(collective.members) is not None
            return collective.team <= WARP and not collective.elects and (is_fixed or not collective.orders_memory)
        case WarpWait() as wait:
            return wait.unit != Unit.WGMMA
        case effect:
            return isinstance(effect, MatrixAccess | TileAccess | TmemAccess | TmemFence)


def among_active_lanes(flow: Flow) -> set[Node]:
    """Collectives whose members `activemask` or `match` gives. Those all come to it, so it cannot wait in vain."""
    sources = [node for node in flow.nodes if isinstance(node.effect, ActiveMask) and node.guard is None]
    found = set[Node]()
    for source in sources:
        if flow.writers.get(mask := source.writes[0]) != [source]:
            continue
        for node in _bound_to_follow(flow, source):
            if isinstance(effect := node.effect, Collective) and effect.members == mask and not effect.orders_memory:
                found.update([] if effect.elects else [node])
                sources += [node] if node.name == "match" and ".any" in node.instruction.opcode else []
    return found


def _after(flow: Flow, node: Node, is_inside: Callable[[Block], bool]) -> Iterator[Node]:
    """What every path from it runs, up to the first such block that is not inside."""
    block = node.block
    yield from block.nodes[block.nodes.index(node) + 1 :]
    while is_inside(block := flow.join[block]):
        yield from block.nodes


def _bound_to_follow(flow: Flow, node: Node) -> Iterator[Node]:
    """What runs after it in the same iteration, and in the same threads."""
    loops, deciders = node.block.loops, flow.deciders.get(node.block)

    def in_same_iteration(block: Block) -> bool:
        return block is not flow.exit and block.loops == loops and all(loop.head is not block for loop in loops)

    return (later for later in _after(flow, node, in_same_iteration) if flow.deciders.get(later.block) == deciders)


def is_followed_by_warp_barrier(flow: Flow, node: Node, loop: Loop) -> bool:
    """In the same iteration of that loop."""
    later = _after(flow, node, lambda block: block in loop.blocks and block is not loop.head)
    barriers = (after.effect for after in later if isinstance(after.effect, Collective) and after.effect.orders_memory)
    return any(is_of_whole_warp(flow, barrier) for barrier in barriers)


def is_of_whole_warp(flow: Flow, collective: Collective) -> bool:
    """By its mask, which leaves out the lanes that have exited."""
    return collective.members is not None and flow.constant(collective.members) in _ALL_LANES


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
