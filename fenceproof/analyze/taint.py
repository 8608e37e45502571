"""Where the results of one instruction may go, through registers and shared memory."""

from __future__ import annotations

from functools import cache

from fenceproof.analyze.flow import Block, Flow, Loop, Node
from fenceproof.analyze.origins import Origins, refs_of
from fenceproof.isa.effects import (
    Access,
    AsyncStore,
    BulkCopy,
    Collective,
    Compute,
    MatrixAccess,
    Slot,
    TmemCopy,
    TmemMma,
    Wgmma,
)
from fenceproof.ptx.syntax import Dim3

_MEMORY = -1  # stands for all shared and local bytes
_Entered = dict[tuple[Block, Loop | None], set[Slot]]


class Taint:
    def __init__(self, flow: Flow, origins: Origins, block: Dim3) -> None:
        self._flow, self._origins = flow, origins
        self._sizes = {f"%ntid.{axis}": size for axis, size in zip("xyz", block, strict=True)}
        self._sources = cache(self._find_sources)
        self.users = cache(self._find_users)
        self.is_prefetch, self.steers = cache(self._is_prefetch), cache(self._steers)

    def _find_sources(self, node: Node) -> frozenset[Slot]:
        """A reduction that is compiled for the largest block loads the sums of all its warps, and then chooses."""
        effect = node.effect
        if node.guard is not None and self._flow.constant(node.guard, special=self._sizes) == node.negated:
            return frozenset()
        if node.name == "selp" and (holds := self._flow.constant(node.reads[2], special=self._sizes)) is not None:
            return frozenset([node.reads[0 if holds else 1]])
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

    def _is_prefetch(self, read: Node) -> bool:
        """Whether its results come to nothing if its loop ends with this iteration."""
        users = self._find_users(read, False, last=read.block.loops[-1]) if read.block.loops else {read}
        return all(isinstance(user.effect, Compute | Collective) for user in users)

    def _steers(self, read: Node) -> bool:
        """Whether its results give an address, or decide on synchronization, without going through memory."""
        users = self.users(read, False)
        slots = {slot for node in (read, *users) for slot in node.writes}
        decided = (node for user in users for node in self._decided_by(user))
        return any(ref.slot in slots for user in users for ref in refs_of(user.effect)) or any(
            node.effect.synchronizes for node in decided
        )

    def _decided_by(self, node: Node) -> list[Node]:
        region = self._flow.region(node.block) if node is node.block.branch else []
        return [inner for block in region for inner in block.nodes]

    def _detours(self, user: Node) -> list[tuple[Block, set[Slot]]]:
        """What a branch decides, from its join on; and what is stored, from the entry on, for the other roles."""
        decided = self._decided_by(user)
        ways = [(self._flow.join[user.block], {slot for node in decided for slot in node.writes})] if decided else []
        return ways + [(self._flow.entry, {_MEMORY})] * any(map(self._stores, (user, *decided)))

    def _find_users(
        self, source: Node, through_memory: bool, last: Loop | None = None, detours: bool = False
    ) -> set[Node]:
        """Those whose operands may depend on its results. Without memory, only until it runs again.

        With `last`, it ran in the last iteration of that loop, which an outer one may enter again.
        """
        found, detoured, entered, pending = set[Node](), set[Node](), _Entered(), _Entered()

        def enter(block: Block, slots: set[Slot], ending: Loop | None = None) -> None:
            if new := slots - entered.setdefault((block, ending), set()):
                entered[block, ending] |= new
                pending.setdefault((block, ending), set()).update(new)

        def follow(block: Block, tainted: set[Slot], ending: Loop | None, start: int = 0) -> None:
            for node in filter(None, (*block.nodes[start:], block.branch)):
                if node is source and not (through_memory or last):
                    return
                if not tainted.isdisjoint(self._sources(node)):
                    if detours and node not in detoured:
                        detoured.add(node)
                        found.update(self._decided_by(node))
                        for way in self._detours(node):
                            enter(*way)
                    found.add(node)
                    tainted.update(filter(None, node.writes), [_MEMORY] * (through_memory and self._stores(node)))
                elif node.guard is None:
                    tainted.difference_update(node.writes)
            for after in (after for after in block.successors if not ending or after is not ending.head):
                enter(after, tainted, ending if ending in after.loops else None)

        follow(source.block, set(source.writes), last, source.block.nodes.index(source) + 1)
        while pending:  # in the order of the text, so that most blocks are passed once
            place = min(pending, key=lambda place: place[0].index)
            follow(place[0], pending.pop(place), place[1])
        return found
