"""A power of two that divides a register on every path. It spares the slice most coordinates of tensor copies."""

from __future__ import annotations

from fenceproof.analyze.flow import Flow, Node
from fenceproof.isa.effects import Slot

LARGEST = 16
_AS_THEIR_OPERANDS = ("mov", "add", "sub", "neg", "abs", "min", "max", "or", "xor", "selp", "cvt", "rem")


def known_factor(flow: Flow, start: Slot) -> int:
    """At most `LARGEST`. Each register starts with that and loses what some writer does not keep."""
    factors, slots = {start: LARGEST}, [start]

    def factor(slot: Slot) -> int:
        if isinstance(content := flow.slots.holds[slot], int):
            return (content | LARGEST) & -(content | LARGEST)
        if slot not in factors:
            factors[slot] = LARGEST
            slots.append(slot)
        return factors[slot]

    def kept_by(node: Node) -> int:
        if node.name == "shfl.sync" and flow.constant(node.reads[0]) in (-1, 0xFFFFFFFF):
            return factor(node.payload[0])
        if not getattr(node.effect, "exact", False) or len(node.writes) != 1 or ".sat" in node.instruction.opcode:
            return 1
        if node.name in _AS_THEIR_OPERANDS:
            return min(map(factor, node.reads[:2]))
        if node.name == "and":
            return max(map(factor, node.reads))
        if node.name == "shl":
            return factor(node.reads[0]) << min((flow.constant(node.reads[1]) or 0) % (1 << 32), LARGEST)
        if node.name in ("mul", "mad") and ".hi" not in node.instruction.opcode:
            return min([factor(node.reads[0]) * factor(node.reads[1]), *map(factor, node.reads[2:])])
        return 1

    while True:
        before = factors.copy()
        for slot in slots:
            own = factor(slot) if isinstance(flow.slots.holds[slot], int) else 1
            factors[slot] = min(factors[slot], min(map(kept_by, flow.writers.get(slot, ())), default=own))
        if factors == before:
            return factors[start]
