"""Assertions on loaded data, such as `assert(index < n)`. They hold in each thread that gets to the access behind."""

from __future__ import annotations

from typing import NamedTuple

from fenceproof.analyze.flow import Node
from fenceproof.analyze.kernel import Kernel
from fenceproof.isa.effects import Access, Compute, Slot


class Assertion(NamedTuple):
    predicate: Slot
    holds: bool  # its value in the threads that go on


def assertions_before(kernel: Kernel) -> dict[Node, list[Assertion]]:
    """For each access, those that it cannot get past and that test data from which its address comes."""
    flow = kernel.flow
    asserting = [block for block in flow.blocks if sorted(side.traps for side in block.successors) == [False, True]]
    if not asserting:
        return {}
    found = dict[Node, list[Assertion]]()
    for block in asserting:
        if (branch := block.branch) is None or branch.guard is None:
            continue
        # With one writer that comes first, the predicate cannot change between the test and the access.
        writers = flow.writers.get(branch.guard, ())
        if len(writers) != 1 or not flow.dominates(writers[0].block, block):
            continue
        sources = kernel.producers([(branch.guard, branch)])
        loads = {node for node in sources if node in kernel.of_data and not isinstance(node.effect, Compute)}
        assertion = Assertion(branch.guard, holds=block.successors[0].traps == branch.negated)
        for slot in {slot for node in kernel.users(loads) for slot in node.writes if slot}:
            for node in flow.readers.get(slot, ()):
                is_address = type(node.effect) is Access and node.effect.ref.slot == slot
                if is_address and node.block is not block and flow.dominates(block, node.block):
                    found.setdefault(node, []).append(assertion)
    return found
