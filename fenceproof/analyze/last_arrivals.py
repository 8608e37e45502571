"""Adds to a shared counter after which a thread only waits for the others or exits, unless it was the last to add."""

from __future__ import annotations

from typing import NamedTuple

from fenceproof.analyze.flow import Block, Flow, Node
from fenceproof.isa.effects import Access, Barrier, Compute, Exit, Jump, Slot
from fenceproof.terms import algebra as t


class Arrival(NamedTuple):
    compared: Slot | None  # what its result must equal for a thread to do anything else
    exits: bool  # the others do; else they wait


def last_arrivals(flow: Flow) -> dict[Node, Arrival]:
    adds = (n for n in flow.nodes if type(n.effect) is Access and n.effect.update is t.add and n.effect.elements == 1)
    return {add: arrival for add in adds if (arrival := _arrival(flow, add))}


def _arrival(flow: Flow, add: Node) -> Arrival | None:
    rest = add.block.nodes[add.block.nodes.index(add) + 1 :]
    if flow.used.isdisjoint(add.writes):
        return _ending(flow, add.block, rest, None)
    (result,), branch = add.writes, add.block.branch
    test, *others = flow.readers.get(result, [add])
    if others or test not in rest or not all(isinstance(node.effect, Compute) for node in rest):
        return None
    if not (test.instruction.opcode.startswith(("setp.eq.", "setp.ne.")) and len(test.inputs) == 2):
        return None
    if not branch or [branch.guard] != list(test.writes) or sum(branch.guard in node.writes for node in rest) > 1:
        return None
    other = next((slot for slot in test.inputs if slot != result), None)
    if other is None or any(other in node.writes or result in node.writes for node in rest):
        return None
    side = add.block.successors[0 if (".ne." in test.instruction.opcode) != branch.negated else -1]
    return _ending(flow, side, side.nodes, other)


def awaits_all_threads(node: Node) -> bool:
    return isinstance(barrier := node.effect, Barrier) and barrier.waits and barrier.count is None


def _ending(flow: Flow, first: Block, nodes: list[Node], compared: Slot | None) -> Arrival | None:
    """If every path from these nodes of a block exits before all else, or each comes to a barrier of all threads."""
    pending, seen, waits = [(first, nodes)], {first} & {flow.exit}, False
    for block, rest in pending:
        step = next((node for node in rest if not isinstance(node.effect, Compute | Jump | Exit)), None)
        if step is None:
            pending += ((after, after.nodes) for after in block.successors if after not in seen)
            seen.update(block.successors)
        elif awaits_all_threads(step):
            waits = True
        else:
            return None
    return Arrival(compared, not waits) if waits != (flow.exit in seen) else None
