"""Words of shared memory from which threads may draw tickets: no strong write does anything to them but add."""

from __future__ import annotations

from fenceproof.analyze.flow import Loop, Node
from fenceproof.analyze.kernel import Kernel
from fenceproof.analyze.origins import LOST, refs_of
from fenceproof.isa.effects import Access, Barrier
from fenceproof.terms import algebra as t


def _is_add(kernel: Kernel, node: Node) -> bool:
    access = node.effect
    is_add = type(access) is Access and access.update is t.add and (access.element, access.elements) == (4, 1)
    return is_add and all(kernel.origins.spaces(ref) == {"shared"} for ref in refs_of(access))


def _has_barrier(loop: Loop) -> bool:
    return any(isinstance(node.effect, Barrier) for node in loop.nodes)


def adds_beside(kernel: Kernel, add: Node) -> frozenset[Node]:
    """The atomics that may reach the same word, if all are adds and only loops with barriers also reset it."""
    if not _is_add(kernel, add) or kernel.launch.cluster != (1, 1, 1):
        return frozenset()
    homes = kernel.origins.of_operands(add)

    def may_write_it(node: Node) -> bool:
        origins = kernel.origins.of_operands(node)
        is_read = isinstance(node.effect, Access) and not node.effect.writes
        return kernel.touches_shared(node) and not is_read and bool(LOST in origins | homes or origins & homes)

    writes = set(filter(may_write_it, kernel.flow.nodes))
    adds = frozenset(node for node in writes if _is_add(kernel, node) and kernel.origins.of_operands(node) == homes)
    loops = {loop for node in adds for loop in node.block.loops if not _has_barrier(loop)}

    def is_harmless(node: Node) -> bool:
        return type(node.effect) is Access and not node.effect.order.scope and loops.isdisjoint(node.block.loops)

    return adds if all(map(is_harmless, writes - adds)) else frozenset()
