"""Turns `piece * steps` into a count of its own, where it gives a stage. A sum has a residue, and a product none."""

from __future__ import annotations

from fenceproof.analyze.flow import Flow, Node
from fenceproof.analyze.probes import drop_cached
from fenceproof.isa.effects import Compute, Slot, Wait
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Value

_PRODUCTS = ("mul.lo.s32", "mul.lo.u32", "mad.lo.s32", "mad.lo.u32")
_STEPS = ("add.s32", "add.u32", "mov.u32", "mov.b32", "mov.s32")


def count_steps(flow: Flow) -> None:
    for product in _products_before_waits(flow):
        for counter, factor in (product.reads[:2], product.reads[1::-1]):
            if (writers := _counting(flow, counter)) and _is_fixed_before(flow, factor, [product, *writers]):
                _replace(flow, product, counter, factor, writers)
                break


def _products_before_waits(flow: Flow) -> list[Node]:
    slots = [node.effect.barrier.slot for node in flow.nodes if isinstance(node.effect, Wait) and node.block.loops]
    found: dict[Node, None] = {}
    for slot in slots:
        for node in flow.writers.get(slot, ()):
            if node.block.loops and isinstance(node.effect, Compute) and node not in found:
                found[node] = None
                slots += node.reads
    return [node for node in found if node.instruction.opcode in _PRODUCTS and node.guard is None]


def _counting(flow: Flow, counter: Slot) -> list[Node]:
    """Its writers and those of its copies, if they only set it to a number, or add one."""
    slots, writers = [counter], []
    for slot in slots:
        for node in flow.writers.get(slot, ()):
            sources = [source for source in node.reads if not isinstance(flow.slots.holds[source], int)]
            is_plain = node.instruction.opcode in _STEPS
            is_plain &= (len(node.writes), len(node.reads)) == (1, 1 + (node.name == "add"))
            if not is_plain or node.guard is not None or len(sources) > 1:
                return []
            slots += [source for source in sources if source not in slots]
            writers.append(node)
    is_closed = all(slot in flow.writers for slot in slots)
    return writers if is_closed and any(node.name == "add" and node.block.loops for node in writers) else []


def _number_in(flow: Flow, writer: Node) -> int:
    return sum(number for source in writer.reads if isinstance(number := flow.slots.holds[source], int))


def _is_fixed_before(flow: Flow, factor: Slot, users: list[Node]) -> bool:
    writer, *others = flow.writers.get(factor, [None])
    if writer is None or others or writer.block.loops or flow.constant(factor) is not None:
        return False
    needing = [users[0], *(node for node in users[1:] if _number_in(flow, node))]
    return all(node.block is not writer.block and flow.dominates(writer.block, node.block) for node in needing)


def _replace(flow: Flow, product: Node, counter: Slot, factor: Slot, writers: list[Node]) -> None:
    """Beside each register of the counter stands one that holds it times the factor."""
    multiples = {node.writes[0]: flow.slots.word() for node in writers}
    for writer in writers:
        earlier = next((multiples[source] for source in writer.reads if source in multiples), flow.slots.of(0))
        twin = Node(writer.instruction, writer.effect, writes=(multiples[writer.writes[0]],))
        number, twin.block = _number_in(flow, writer), writer.block
        _compute(twin, *(factor, flow.slots.of(number)) if number else (), earlier)
        writer.block.nodes.insert(writer.block.nodes.index(writer) + 1, twin)
    _compute(product, multiples[counter], *product.reads[2:])
    flow.nodes = [node for block in flow.blocks for node in (*block.nodes, block.branch) if node]
    drop_cached(flow)


def _compute(node: Node, *operands: Slot) -> None:
    """Makes it a `mov`, an `add` or a `mad`, by their number."""
    node.name, node.reads = ("mov", "add", "mad")[len(operands) - 1], operands
    node.effect = Compute(_sum, operands, tuple(node.writes), operands[2:] or operands)


def _sum(*values: Value) -> Value:
    return t.congruent(t.total(values) if len(values) < 3 else t.add(t.mul(*values[:2]), values[2]), 32)
