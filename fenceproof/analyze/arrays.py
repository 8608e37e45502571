"""The arrays in shared memory that a loop's counter indexes."""

from __future__ import annotations

from collections.abc import Iterable

from fenceproof.analyze.flow import Loop, Node
from fenceproof.analyze.slicing import Slice
from fenceproof.isa.effects import Access, Slot

_AFFINE = ("add", "sub", "neg", "mul", "mad", "shl", "or", "mov", "cvt", "cvta", "selp")


def array_accesses(kept: Slice, loops: Iterable[Loop]) -> dict[Loop, set[Node]]:
    """For each loop that has any, the accesses whose addresses rise or fall with its counters and never wrap round."""
    kernel, found = kept.kernel, {}
    affine = {node for node in kept.nodes if node.name in _AFFINE and ".hi" not in node.instruction.opcode}
    counters = kernel.cycles(kept.nodes)[1]

    def moved_by(step: Node) -> set[Slot]:
        return kernel.dependents([step], affine) - kernel.dependents(kernel.users([step], kept.nodes) - affine)

    for loop in loops:
        plain = counters.difference(*(node.writes for node in loop.nodes - affine))
        steps = [n for n in loop.nodes & affine if n.block.loops[-1] is loop and not plain.isdisjoint(n.writes)]
        indices = {slot for step in steps for slot in moved_by(step)}
        if accesses := {
            node
            for node in kept.nodes
            if type(effect := node.effect) is Access and effect.ref.slot in indices and kernel.touches_shared(node)
        }:
            found[loop] = accesses
    return found


def adjacent_loads(load: Node) -> tuple[int, int]:
    """Of the loads around it that leave no gap from one base: their bytes before its own, and all their bytes."""
    own = load.effect
    assert isinstance(own, Access)
    accesses = (node.effect for node in load.block.nodes if node.guard is None and type(node.effect) is Access)
    alike = (access for access in accesses if access.ref.slot == own.ref.slot and not access.writes)
    ends = {access.ref.offset: access.ref.offset + access.element * access.elements for access in alike}
    starts, first, end = {end: start for start, end in ends.items()}, own.ref.offset, own.ref.offset
    while first in starts:
        first = starts[first]
    while end in ends:
        end = ends[end]
    return own.ref.offset - first, end - first
