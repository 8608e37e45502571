"""Which threads of a CTA run an instruction, as far as the graph tells."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

from fenceproof.analyze.flow import Block, Node
from fenceproof.analyze.kernel import Kernel
from fenceproof.isa.effects import Access, Collective, Compute, Slot

_THREAD_INDICES = ("%tid", "%laneid", "%warpid")


class Test(NamedTuple):
    predicate: Hashable  # its value, since a register may hold several in turn
    outcome: bool | None  # None if either may lead there


class Runners:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._flow = kernel, kernel.flow
        self.chosen_by = cache(self._find_chosen_by)
        self._definitions, self._varies = cache(self._find_definitions), cache(self._find_varies)
        self._side = cache(self._find_side)

    def include(self, node: Node, other: Node) -> bool:
        """Whether the threads that run `other` also run `node`, if the CTA does."""
        return self.chosen_by(node) <= self.chosen_by(other)

    def has_guard_of(self, node: Node, other: Node) -> bool:
        return node.guard is None or (other.guard is not None and self._guard(node) == self._guard(other))

    def accompany(self, node: Node, other: Node) -> bool:
        """Whether a thread that runs both instructions' blocks and `other` also runs `node`."""
        return self.has_guard_of(node, other) and self.include(node, other)

    def _find_chosen_by(self, node: Node) -> frozenset[Test]:
        """The tests that let only some threads run it."""
        own = [self._guard(node)] if self._varies(node) else []
        branches = filter(self._varies, self._flow.deciders.get(node.block, ()))
        return frozenset([*own, *(self._way(branch, node.block) for branch in branches)])

    def _guard(self, node: Node) -> Test:
        values = (self._value(each, node.guard) for each in self._definitions(node))
        return Test(frozenset(values), not node.negated)

    def _value(self, node: Node, slot: Slot | None) -> Hashable:
        """Two comparisons of the same settled registers give the same."""
        is_settled = all(len(self._flow.writers.get(read, ())) <= 1 for read in node.reads)
        if isinstance(node.effect, Compute) and node.guard is None and node.writes[0] == slot and is_settled:
            return node.instruction.opcode, *node.reads
        return node, slot

    def _way(self, branch: Node, block: Block) -> Test:
        test, sides = self._guard(branch), branch.block.successors
        jumps, stays = (block in self._side(branch.block, first) for first in (sides[0], sides[-1]))
        return test._replace(outcome=None if jumps == stays else test.outcome == jumps)

    def _find_side(self, block: Block, first: Block) -> set[Block]:
        left, found = {*self._flow.region(block)}, [first]
        for current in found:
            if current in left:
                left.remove(current)
                found += current.successors
        return {*self._flow.region(block)} - left

    def _find_definitions(self, user: Node) -> frozenset[Node]:
        """Those whose result its guard may hold."""
        end = None if user is user.block.branch else user.block.nodes.index(user)
        pending = [(user.block, user.block.nodes[:end])]
        found, entered = set[Node](), set[Block]()
        for block, nodes in pending:
            for node in (node for node in reversed(nodes) if user.guard in node.writes):
                found.add(node)
                if node.guard is None:
                    break
            else:
                pending += ((before, before.nodes) for before in block.predecessors if before not in entered)
                entered.update(block.predecessors)
        return frozenset(found)

    def _find_varies(self, user: Node) -> bool:
        """Whether it has a guard that can differ between threads."""
        if user.guard is None:
            return False
        producers, holds, loads = self._kernel.producers, self._flow.slots.holds, set[Node]()
        last = self._definitions(user)
        computed = (node for node in last if isinstance(node.effect, Compute | Collective))
        sources = producers((slot, node) for node in computed for slot in node.inputs) | last
        while more := {node: node.effect for node in sources - loads if isinstance(node.effect, Access)}:
            loads.update(more)
            sources |= producers((access.ref.slot, node) for node, access in more.items())
        return any(
            (isinstance(node.effect, Collective) and node.effect.elects)
            or (node not in loads and any(str(holds[read]).startswith(_THREAD_INDICES) for read in node.inputs))
            for node in sources
        )
