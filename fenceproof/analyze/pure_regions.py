"""Stretches of code with a loop that only computes, such as a search for the next piece of work.

Their results are functions of their inputs. So roles that each run such a search agree, although nobody follows it.
"""

from __future__ import annotations

from collections.abc import Iterator

from fenceproof.analyze.flow import Block, Loop, Node
from fenceproof.analyze.slicing import Slice
from fenceproof.analyze.warp_regions import is_of_whole_warp
from fenceproof.isa.effects import Access, Collective, Compute, Effect, Jump, LaunchCheck, Wait


class PureRegion(Effect, frozen=True, eq=False):
    """Stands before its first node. A run that passes over it finds the ordinary steps behind it."""

    first: Block
    start: int  # an index into that block's nodes
    end: Block  # the first one after it
    nodes: frozenset[Node]
    loops: frozenset[Loop]


def pure_regions(kept: Slice) -> dict[Block, PureRegion]:
    found, taken = {}, set[Block]()
    for block in kept.kernel.flow.blocks if any(_is_search(kept, loop) for loop in _loops(kept)) else ():
        if block not in taken and (region := _region_from(kept, block)):
            found[block] = region
            taken.update(node.block for node in region.nodes)
    return found


def _loops(kept: Slice) -> set[Loop]:
    return {loop for block in kept.kernel.flow.blocks for loop in block.loops}


def _is_pure(kept: Slice, node: Node) -> bool:
    kernel = kept.kernel
    match node.effect:
        case Compute():
            return node not in kept.cut
        case LaunchCheck():
            return True  # no thread learns anything here, so it is made for all at the start
        case Jump() as jump:
            return jump.index is None
        case Collective() as meeting:
            is_whole = is_of_whole_warp(kernel.flow, meeting) and node.guard is None and node not in kept.cut
            return is_whole and meeting.function is not None and not meeting.elects
        case Access() as read if not (read.writes or read.order.scope or node in kernel.flag_waits.loops):
            is_constant = (node, read.ref) in kept.untracked and not kernel.may_write(read.ref)
            return (is_constant and not kept.is_foreign(node)) or read.ref.space in ("param", "const")
    return False


def _used(kept: Slice, block: Block) -> list[Node]:
    return [node for node in (*block.nodes, block.branch) if node and (node in kept.nodes or node in kept.cut)]


def _is_search(kept: Slice, loop: Loop) -> bool:
    """A summary would give each role, or each warp, unknowns of its own."""
    nodes = [node for block in loop.blocks for node in _used(kept, block)]
    if not (nodes and all(_is_pure(kept, node) for node in nodes) and loop.nodes.isdisjoint(kept.precision.unrolled)):
        return False
    return kept.kernel.has(Wait) or any(isinstance(node.effect, Collective) for node in nodes)


def _pieces(kept: Slice, block: Block) -> Iterator[tuple[set[Block], Block]]:
    """What lies between one block that is bound to follow and the next, for as long as it only computes."""
    flow, seen, around = kept.kernel.flow, {block}, block.loops
    while block is not flow.exit and not block.traps:
        after = flow.join[block]
        while after is not flow.exit and after.loops != around and after.loops[: len(around)] == around:
            after = flow.join[after]
        between = list(dict.fromkeys(block.successors))
        for inner in between:
            between += () if inner is after else [s for s in dict.fromkeys(inner.successors) if s not in between]
        inside = set(between) - {after}
        if after is flow.exit or after.loops != around or after in seen or not seen.isdisjoint(inside):
            return
        if any(b is flow.exit or b.traps or b.loops[: len(around)] != around for b in inside):
            return
        seen |= inside
        if not all(seen.issuperset(b.predecessors) for b in (*inside, after)):
            return
        if not all(_is_pure(kept, node) for b in inside for node in _used(kept, b)):
            return
        if block.branch in kept.nodes and not _is_pure(kept, block.branch):
            return
        yield inside, after
        if not all(_is_pure(kept, node) for node in _used(kept, after) if node is not after.branch):
            return
        seen.add(block := after)


def _region_from(kept: Slice, first: Block) -> PureRegion | None:
    """It begins and ends where lanes load or meet, so that the cursors of rings stay outside."""
    impure = [
        index for index, node in enumerate(first.nodes) if node in _used(kept, first) and not _is_pure(kept, node)
    ]
    start = impure[-1] + 1 if impure else 0
    nodes = {node for node in _used(kept, first) if node not in first.nodes[:start]}
    pending, end, last = set[Node](), None, first
    for inside, after in _pieces(kept, first):
        pending.update(node for block in (inside if last is first else {last, *inside}) for node in _used(kept, block))
        if any(_is_heavy(node, first) for node in (pending if end else pending | nodes)):
            nodes, pending, end = nodes | pending, set(), after
        elif end is None:
            return None
        last = after
    loops = frozenset(loop for node in nodes for loop in node.block.loops[len(first.loops) :])
    if end and loops and all(loop.has_one_entry and loop.exits and _is_search(kept, loop) for loop in loops):
        return PureRegion(first, start, end, frozenset(nodes), loops)
    return None


def _is_heavy(node: Node, first: Block) -> bool:
    is_load = isinstance(node.effect, Access) and node.effect.ref.space != "param"
    return is_load or isinstance(node.effect, Collective) or node.block.loops != first.loops
