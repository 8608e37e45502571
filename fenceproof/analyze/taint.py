"""Where the results of one instruction may go, through registers and shared memory."""

from __future__ import annotations

from functools import cache

from fenceproof.analyze.flow import Block, Flow, Node
from fenceproof.analyze.origins import Origins
from fenceproof.isa.effects import Access, AsyncStore, BulkCopy, MatrixAccess, Slot, TmemCopy, TmemMma, Wgmma

_MEMORY = -1  # stands for all shared and local bytes


class Taint:
    def __init__(self, flow: Flow, origins: Origins) -> None:
        self._flow, self._origins = flow, origins
        self._sources = cache(self._find_sources)
        self.users = cache(self._find_users)

    def _find_sources(self, node: Node) -> frozenset[Slot]:
        effect = node.effect
        if isinstance(effect, BulkCopy):
            loads = effect.source.space.startswith("shared")
        elif isinstance(effect, Access | MatrixAccess):
            loads = bool(effect.results) and not self._origins.spaces(effect.ref).isdisjoint(("shared", "local"))
        else:
            loads = isinstance(effect, Wgmma | TmemMma | TmemCopy)
        return frozenset({*self._flow.operands(node), *[_MEMORY] * loads})

    def _stores(self, node: Node) -> bool:
        effect = node.effect
        if isinstance(effect, Access):
            return effect.writes and self._origins.spaces(effect.ref) != {"global"}
        return isinstance(effect, AsyncStore) or (isinstance(effect, MatrixAccess) and not effect.results)

    def _find_users(self, source: Node, through_memory: bool) -> set[Node]:
        """Those whose operands may depend on its results. Without memory, only until it runs again."""
        pending = [(source.block, source.block.nodes.index(source) + 1, set(source.writes))]
        found, entered = set[Node](), dict[Block, set[Slot]]()
        for block, start, tainted in pending:
            for node in filter(None, (*block.nodes[start:], block.branch)):
                if node is source and not through_memory:
                    break
                if not tainted.isdisjoint(self._sources(node)):
                    found.add(node)
                    tainted.update(filter(None, node.writes), [_MEMORY] * (through_memory and self._stores(node)))
                elif node.guard is None:
                    tainted.difference_update(node.writes)
            else:
                for after in block.successors:
                    if new := tainted - entered.setdefault(after, set()):
                        entered[after] |= new
                        pending.append((after, 0, new))
        return found
