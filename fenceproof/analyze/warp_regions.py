"""Code behind a branch that synchronizes only within warps. Each warp may run it or skip it, and no other can tell."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import cast

from fenceproof.analyze.flow import Block, Flow, Loop, Node
from fenceproof.analyze.origins import refs_of
from fenceproof.isa.bits import truth
from fenceproof.isa.effects import (
    ActiveMask,
    Collective,
    Compute,
    MatrixAccess,
    Slot,
    TileAccess,
    TmemAccess,
    TmemFence,
    Unit,
    WarpWait,
)
from fenceproof.isa.warp import WARP
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Value, atom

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


def among_active_lanes(flow: Flow) -> set[Node]:
    """Collectives whose members all come to them, so that they cannot wait in vain.

    Those are the lanes that `activemask` or `match` gives, or that voted for the branch to it.
    """
    sources = ((node, flow.writers.get(mask, ())) for node, mask in exchanges(flow))
    return {node for node, made in sources if len(made) == 1 and node in _run_by_all_in(flow, made[0])}


def exchanges(flow: Flow) -> Iterator[tuple[Node, Slot]]:
    """The collectives that only exchange values and have no guard, each with its mask."""
    for node in flow.nodes:
        if isinstance(effect := node.effect, Collective) and not (effect.elects or effect.orders_memory):
            yield from [(node, effect.members)] if effect.members is not None and node.guard is None else ()


def _run_by_all_in(flow: Flow, source: Node) -> Iterable[Node]:
    """What exactly the lanes of its result are bound to run, if that is a mask."""
    block, opcode = source.block, source.instruction.opcode
    if source.guard is not None:
        return ()
    if isinstance(source.effect, ActiveMask) or (source.name == "match" and ".any" in opcode):
        return _bound_to_follow(flow, block, block.nodes.index(source) + 1)
    if not (source.name == "vote.sync" and ".ballot" in opcode and block.branch and block.branch.guard is not None):
        return ()
    at_vote, at_end = _values_in(block, source)
    voted, tested = truth(at_vote(source.payload[0])), truth(at_end(block.branch.guard))
    if voted not in (tested, t.negate(tested)):
        return ()
    side = block.successors[0 if (voted == tested) != block.branch.negated else -1]
    return _bound_to_follow(flow, side, 0) if side.predecessors == [block] else ()


def _values_in(block: Block, last: Node) -> tuple[Callable[[Slot], Value], Callable[[Slot], Value]]:
    """What comparisons give before a node of a block and at its end, as terms over what they compare."""

    def held(end: int, slot: Slot) -> Value:
        at = max((at for at, node in enumerate(block.nodes[:end]) if slot in node.writes), default=-1)
        node = block.nodes[at]
        if at >= 0 and node.name == "setp" and node.guard is None and len(node.writes) == 1:
            assert isinstance(node.effect, Compute)
            return cast(Value, node.effect.function(*(held(at, source) for source in node.effect.inputs)))
        return atom("local", (), 0, (1 << 64) - 1, ("held", slot, at))

    return partial(held, block.nodes.index(last)), partial(held, len(block.nodes))


def _after(flow: Flow, block: Block, start: int, is_inside: Callable[[Block], bool]) -> Iterator[Node]:
    """What every path from a place in a block runs, up to the first such block that is not inside."""
    yield from block.nodes[start:]
    while is_inside(block := flow.join[block]):
        yield from block.nodes


def _bound_to_follow(flow: Flow, first: Block, start: int) -> Iterator[Node]:
    """What runs from there on in the same iteration, and in the same threads."""
    loops, deciders = first.loops, flow.deciders.get(first)

    def in_same_iteration(block: Block) -> bool:
        return block is not flow.exit and block.loops == loops and all(loop.head is not block for loop in loops)

    later = _after(flow, first, start, in_same_iteration)
    return (node for node in later if flow.deciders.get(node.block) == deciders)


def is_followed_by_warp_barrier(flow: Flow, node: Node, loop: Loop) -> bool:
    """In the same iteration of that loop."""
    later = _after(flow, node.block, node.block.nodes.index(node), lambda b: b in loop.blocks and b is not loop.head)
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
