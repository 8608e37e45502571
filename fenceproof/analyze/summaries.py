"""Loops without synchronization. One pass with unknown counters can stand for all the iterations of such a loop."""

from __future__ import annotations

import re
from collections.abc import Callable, Container
from typing import NamedTuple

from msgspec import Struct

from fenceproof import graphs
from fenceproof.analyze.flow import Block, Loop, Node
from fenceproof.analyze.kernel import Kernel
from fenceproof.analyze.origins import refs_of
from fenceproof.analyze.slicing import Slice
from fenceproof.analyze.warp_regions import (
    is_followed_by_widest_barrier,
    masks_of_barriers,
    names_whole_warp,
    stays_in_warp,
)
from fenceproof.isa.effects import Access, Compute, MatrixAccess, Slot, SmallCopy

Addends = tuple[tuple[int, Slot], ...]  # each with its sign; the loop changes none of them
_Sums = dict[Slot, tuple[Slot, Addends] | None]  # what a slot held at the loop's head, and what was added since
_SHORT = 8  # iterations
_DEEPEST = 8  # instructions that lead to a first value
_CHANGES_WIDTH = re.compile(r"cvt(\.[su](32|64)){2}")


class Test(NamedTuple):
    """An exit that every iteration passes, and that depends on counters alone."""

    computations: tuple[Node, ...]  # in order, from the loop's head
    predicate: Slot
    stays_if: bool


class Summary(Struct, frozen=True, eq=False):
    loop: Loop
    changed: frozenset[Slot]
    counters: dict[Slot, Addends]  # what each iteration adds to them
    tests: tuple[Test, ...]
    indexes: bool  # some checked address depends on a counter
    cursors: frozenset[Slot]  # the counters that give addresses in shared memory
    stores: bool  # to shared memory
    sources: frozenset[Slot] | None  # if it only computes: threads that agree on these agree on all its results
    needs_each: bool  # a thread's iterations can race with each other, or pass on values in local memory
    in_warps: bool  # the lanes of each warp meet in it, so they are in the same iteration
    runs_ahead: bool  # but no barrier of the whole warp keeps their accesses there
    is_wait: bool  # a thread that goes round once does so for ever


def can_summarize(kept: Slice, loop: Loop, in_warps: bool = False) -> bool:
    """With `in_warps`, also if the lanes of each warp meet in it."""
    kernel, flow = kept.kernel, kept.kernel.flow
    blocks = loop.blocks.union(*(flow.region(exit.block) for exit in loop.exits))
    in_warps = (in_warps or not kept.precision.in_warps.isdisjoint(loop.exits)) and _orders_its_iterations(kept, loop)

    def is_plain(node: Node) -> bool:
        meets = kept.needs_its_threads(node) and not (in_warps and stays_in_warp(node))
        return not (meets or node in kept.flags or node in kernel.spins)

    def skips_to_head(block: Block) -> bool:
        """The sides of such a branch would meet in different iterations."""
        return block.branch in kept.nodes and flow.join[block] in loop.blocks and loop.head in flow.region(block)

    return (
        loop.has_one_entry
        and bool(loop.exits)
        and loop.nodes.isdisjoint(kept.precision.unrolled)
        and all(is_plain(node) for block in blocks for node in block.nodes if node in kept.nodes)
        and all(branch.guard is not None for block in blocks if (branch := block.branch))
        and not any(map(skips_to_head, loop.blocks))
        and all(can_summarize(kept, inner, in_warps) for inner in loop.inner)
    )


def _orders_its_iterations(kept: Slice, loop: Loop) -> bool:
    """Whether one pass shows each race between a warp's iterations. A barrier amid its accesses would hide some."""
    flow, nodes = kept.kernel.flow, loop.nodes & kept.nodes - kept.only_for_values
    spaces = kept.kernel.origins.spaces
    accesses = [node for node in nodes if any(spaces(ref) - {"param", "const"} for ref in refs_of(node.effect))]
    if not all(type(node.effect) in (Access, MatrixAccess) for node in accesses):
        return False
    writes = any(n.effect.writes if isinstance(n.effect, Access) else not n.writes for n in accesses)
    return (
        not (writes and masks_of_barriers(nodes))
        or all(is_followed_by_widest_barrier(flow, node, loop) for node in accesses)
        or all(kept.kernel.last_warp_barriers[node] <= nodes for node in accesses)
    )


def _is_wait(kernel: Kernel, loop: Loop) -> bool:
    """Whether shared memory ends it, and nothing that an earlier iteration computed or stored."""
    if loop not in kernel.loops_on_shared_data:
        return False
    inside = loop.nodes
    nodes = [node for node in kernel.flow.nodes if node in inside]
    if any(map(kernel.stores_to_shared, nodes)):
        return False
    needed = {slot for exit in loop.exits for slot in exit.inputs}
    for node in reversed(nodes):
        if not needed.isdisjoint(node.writes):
            if isinstance(node.effect, Access) and node.effect.order.scope:
                return False  # a flag, which other CTAs change
            needed = needed.difference(node.writes if node.guard is None else ()).union(node.inputs)
    return all(needed.isdisjoint(node.writes) for node in nodes)


def summarize(kept: Slice, loop: Loop) -> Summary:
    nodes = loop.nodes & (kept.nodes | kept.cut)
    changed = frozenset(slot for node in nodes for slot in node.writes if slot)
    passed = _always_passed(loop)
    steady = [node for block in passed for node in block.nodes if node in nodes and node.guard is None]
    elsewhere = {slot for node in nodes.difference(steady) for slot in node.writes}
    counters = _counters(steady, changed, elsewhere, kept.kernel.flow.slots.bits)
    exits = (block.branch for block in passed if block.branch in loop.exits and block.branch in kept.nodes)
    tests = tuple(filter(None, (_test(exit, passed, steady, changed, elsewhere, counters) for exit in exits if exit)))
    moving = kept.kernel.dependents([n for n in nodes if not counters.keys().isdisjoint(n.writes)], nodes)
    spaces, effects = kept.kernel.origins.spaces, [node.effect for node in nodes - kept.only_for_values]
    copies = [node.effect.target for node in nodes if isinstance(node.effect, SmallCopy)]
    refs = [*copies, *(effect.ref for effect in effects if isinstance(effect, Access | MatrixAccess))]
    needs_each = bool(copies) or any("local" in spaces(ref) for ref in refs)
    indexes = any(ref.slot in moving for ref in refs)
    in_warps, is_wait = any(map(kept.needs_its_threads, nodes)), _is_wait(kept.kernel, loop)
    stores, sources = any(map(kept.kernel.stores_to_shared, nodes)), _sources(kept, loop)
    runs_ahead = in_warps and not any(names_whole_warp(kept.kernel.flow, mask) for mask in masks_of_barriers(nodes))
    addresses = ((ref.slot, n) for n in nodes for ref in refs_of(n.effect) if "shared" in spaces(ref))
    cursors = frozenset(slot for node in kept.kernel.producers(addresses) for slot in node.writes if slot in counters)
    return Summary(
        loop, changed, counters, tests, indexes, cursors, stores, sources, needs_each, in_warps, runs_ahead, is_wait
    )


def is_short(kept: Slice, loop: Loop) -> bool:
    """Whether constants end it after a few iterations. It can then be run as if it were unrolled."""
    flow, inside, passed = kept.kernel.flow, loop.nodes, _always_passed(loop)
    steady = [node for block in passed for node in (*block.nodes, block.branch) if node in kept.nodes]
    unsteady = {slot for node in inside.difference(steady) for slot in node.writes}
    sizes = {f"%ntid.{axis}": size for axis, size in zip("xyz", kept.kernel.launch.block, strict=True)}

    def at_start(slot: Slot, depth: int = 0) -> int | None:
        before = [node for node in flow.writers.get(slot, ()) if node not in inside]
        if not before:
            content = flow.slots.holds[slot]
            return content if isinstance(content, int) else sizes.get(str(content))
        if len(before) > 1 or depth > _DEEPEST or (depth and before != flow.writers[slot]):
            return None
        return _result(before[0], lambda source: at_start(source, depth + 1))

    values: dict[Slot, int | None] = dict.fromkeys(unsteady)

    def held(slot: Slot) -> int | None:
        return values[slot] if slot in values else values.setdefault(slot, at_start(slot))

    for node in steady * _SHORT:
        if node in loop.exits and node.guard is not None and (holds := held(node.guard)) is not None:
            if node.block.successors[0 if bool(holds) != node.negated else -1] not in loop.blocks:
                return not _branches_on_data(kept, loop)
        elif unsteady.isdisjoint(node.writes):
            values |= dict.fromkeys(node.writes, _result(node, held))
    return False


def _result(node: Node, held: Callable[[Slot], int | None]) -> int | None:
    effect = node.effect
    if not (isinstance(effect, Compute) and node.guard is None and len(effect.results) == 1):
        return None
    inputs = [held(slot) for slot in effect.inputs]
    result = None if None in inputs else effect.function(*inputs)
    return result if isinstance(result, int) else None


def _branches_on_data(kept: Slice, loop: Loop) -> bool:
    """Whether each iteration may double the paths, which only the end of a round would bring together again."""
    kernel, inside = kept.kernel, loop.nodes & kept.nodes

    def skips_meeting(branch: Node) -> bool:
        return any(kept.needs_its_threads(node) for block in kernel.flow.region(branch.block) for node in block.nodes)

    def is_load(node: Node) -> bool:
        return isinstance(node.effect, Access) and node.effect.ref.space != "param"

    branches = (node for node in inside if node is node.block.branch and skips_meeting(node))
    sources = (kernel.producers((slot, branch) for slot in branch.inputs) for branch in branches)
    return any(any(map(is_load, nodes)) and not nodes.isdisjoint(inside) for nodes in sources)


def _sources(kept: Slice, loop: Loop) -> frozenset[Slot] | None:
    kernel, blocks = kept.kernel, loop.blocks.union(*(kept.kernel.flow.region(exit.block) for exit in loop.exits))

    def only_computes(node: Node) -> bool:
        if not isinstance(read := node.effect, Access):
            return isinstance(node.effect, Compute) and node not in kept.cut
        is_constant = (node, read.ref) in kept.untracked and not kernel.may_write(read.ref)
        return not (read.writes or read.order.scope) and (is_constant or read.ref.space in ("param", "const"))

    nodes = {node for block in blocks for node in block.nodes} & (kept.nodes | kept.cut)
    tests = {block.branch for block in loop.blocks if block.branch} & kept.nodes
    if not all(only_computes(node) for node in nodes - tests if node is not node.block.branch):
        return None
    return frozenset(slot for node in nodes & loop.nodes | tests for slot in (*node.inputs, *node.writes))


def _always_passed(loop: Loop) -> list[Block]:
    """The blocks that each whole iteration runs exactly once, in order."""
    body = ((a, b) for a in loop.blocks for b in a.successors if b in loop.blocks and b is not loop.head)
    dominators, chains = graphs.dominators(body, loop.head), []
    for block in loop.blocks.intersection(loop.head.predecessors):
        chains.append([block])
        while chains[-1][-1] is not loop.head:
            chains[-1].append(dominators[chains[-1][-1]])
    return [b for b in reversed(chains[0]) if b.loops[-1] is loop and all(b in chain for chain in chains)]


def _counters(
    steady: list[Node], changed: Container[Slot], elsewhere: set[Slot], bits: Callable[[Slot], int]
) -> dict[Slot, Addends]:
    sums: _Sums = dict.fromkeys(elsewhere)
    for node in steady:
        found = None
        is_sum = node.name in ("add", "sub", "mov") and isinstance(node.effect, Compute) and node.effect.adds
        moving = [index for index, slot in enumerate(node.reads) if slot in changed]
        if is_sum and len(moving) == 1 and (node.name == "add" or moving == [0]):
            start = sums.get(source := node.reads[moving[0]], (source, ()))
            added = tuple((-1 if node.name == "sub" else 1, slot) for slot in node.reads if slot != source)
            found = start and (start[0], start[1] + added)
        elif _CHANGES_WIDTH.fullmatch(node.instruction.opcode) and moving:
            start = sums.get(source := node.reads[0], (source, ()))
            found = start if start and bits(start[0]) == 32 else None  # those bits stay as they are
        sums |= {slot: None if slot in elsewhere else found for slot in node.writes}
    return {slot: found[1] for slot, found in sums.items() if found and found[0] == slot}


def _test(
    exit: Node, passed: list[Block], steady: list[Node], changed: Container[Slot], elsewhere: set[Slot],
    counters: Container[Slot],
) -> Test | None:  # fmt: skip
    assert exit.guard is not None
    before, needed, computations = passed[: passed.index(exit.block) + 1], {exit.guard}, []
    for node in reversed([node for node in steady if node.block in before]):
        if not needed.isdisjoint(node.writes):
            if not (isinstance(node.effect, Compute) and node.effect.exact and len(node.writes) == 1):
                return None
            if not elsewhere.isdisjoint(node.writes):
                return None
            needed = needed.difference(node.writes).union(node.reads)
            computations.append(node)
    if any(slot in changed and slot not in counters for slot in needed):
        return None
    jumps_inside = exit.block.loops[-1] in exit.block.successors[0].loops
    return Test(tuple(reversed(computations)), exit.guard, jumps_inside != exit.negated)
