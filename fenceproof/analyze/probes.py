"""Adds nodes to a kernel's graph that stand for no instruction of their own, but check one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

from fenceproof.analyze.flow import Block, Flow, Node
from fenceproof.isa.effects import Compute, Effect, Slot
from fenceproof.ptx.syntax import Instruction
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Value


def drop_cached(holder: object) -> None:
    for name in [name for name in vars(holder) if isinstance(vars(type(holder)).get(name), cached_property)]:
        delattr(holder, name)


class Probes:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self._places: dict[tuple[Block, Node | None], list[Node]] = defaultdict(list)

    def check(self, node: Node, effect: Effect, guard: Slot | None = None) -> None:
        """For the threads that run `node`, and in which `guard` holds."""
        if guard is not None and node.guard is not None:
            both, holds = self.flow.slots.flag(), int(not node.negated)
            self.compute(node, lambda a, b: t.both(a, t.equal(b, holds)), (guard, node.guard), (both,))
            probe = Node(node.instruction, effect, guard=both)
        else:
            probe = Node(node.instruction, effect, guard=node.guard if guard is None else guard, negated=node.negated)
        self._places[node.block, node].append(probe)

    def check_at_end(self, block: Block, instruction: Instruction, effect: Effect) -> None:
        self._places[block, None].append(Node(instruction, effect))

    def compute(
        self, node: Node, function: Callable[..., Value | tuple[Value, ...]], inputs: tuple[Slot, ...],
        results: tuple[Slot, ...],
    ) -> None:  # fmt: skip
        """Before `node`."""
        probe = Node(node.instruction, Compute(function, inputs, results), "probe", inputs, results)
        self._places[node.block, node].append(probe)

    def set(self, node: Node, flag: Slot, value: int) -> None:
        """In the threads that run `node`."""
        self.compute(node, lambda same: same, (self.flow.slots.of(value),), (flag,))
        probe = self._places[node.block, node][-1]
        probe.guard, probe.negated = node.guard, node.negated

    def insert(self) -> None:
        flow = self.flow
        for (block, anchor), probes in self._places.items():
            at = block.nodes.index(anchor) if anchor else len(block.nodes)
            block.nodes[at:at] = probes
            for probe in probes:
                probe.block = block
        if self._places:
            flow.nodes = [node for block in flow.blocks for node in (*block.nodes, block.branch) if node]
            drop_cached(flow)
