"""Moves the steps and limits of counters out of loops. Short of registers, a compiler computes them there anew."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from fenceproof.analyze.flow import Block, Flow, Node
from fenceproof.isa.effects import Access, Compute, Slot


def hoist_invariants(flow: Flow) -> None:
    moved: dict[Node, Block] = {}
    for slot in dict.fromkeys(_steps_and_limits(flow)):
        if not any(writer.block.loops for writer in flow.writers.get(slot, ())):
            continue
        for node in _computation(flow, slot) or ():
            moved[node] = node.block
            while moved[node].loops:
                moved[node] = flow.dominators[moved[node].loops[0].head]
    for node, before in moved.items():
        node.block.nodes.remove(node)
        node.block = before
        before.nodes.append(node)
    if moved:
        flow.nodes = [node for block in flow.blocks for node in (*block.nodes, block.branch) if node]


def _steps_and_limits(flow: Flow) -> Iterator[Slot]:
    tests = {block.branch.guard for block in flow.blocks if block.branch and block.loops}
    for node in (node for node in flow.nodes if node.block.loops):
        is_step = node.name in ("add", "sub") and not set(node.writes).isdisjoint(node.reads)
        if is_step or (node.name == "setp" and not tests.isdisjoint(node.writes)):
            yield from node.reads


def _computation(flow: Flow, slot: Slot) -> list[Node] | None:
    """The instructions in loops that give its value, in order. None unless that is the same wherever it is read."""
    writers = flow.writers.get(slot, ())
    if not writers:
        return None if slot in flow.slots.volatile or flow.slots.holds[slot] in flow.slots.kernel.registers else []
    node = writers[0]
    if len(writers) > 1 or node.guard is not None:
        return None
    if not node.block.loops:
        return [] if _comes_first(flow, node) else None
    if not (_is_pure(flow, node) and node.block.loops[0].has_one_entry and _comes_first(flow, node)):
        return None
    found = []
    for source in node.reads:
        if (steps := _computation(flow, source)) is None:
            return None
        found += steps
    return [*dict.fromkeys(found), node]


def _is_pure(flow: Flow, node: Node) -> bool:
    if isinstance(effect := node.effect, Access) and effect.ref.space == "param" and not effect.writes:
        name = getattr(flow.slots.holds[effect.ref.slot], "name", None)
        return any(parameter.name == name for parameter in flow.slots.kernel.params)
    return isinstance(effect, Compute) and effect.exact


def _comes_first(flow: Flow, writer: Node) -> bool:
    """Whether it alone writes its results, and has run before any reader does."""
    results, follows = [slot for slot in writer.writes if slot], partial(flow.precedes, writer)
    return all(len(flow.writers[slot]) == 1 and all(map(follows, flow.readers.get(slot, ()))) for slot in results)
