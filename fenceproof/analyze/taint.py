"""Where the results of one instruction may go, through registers and shared memory."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, cached_property, reduce
from operator import or_
from typing import NamedTuple

from fenceproof.analyze.flow import Block, Flow, Loop, Node, bit_set
from fenceproof.analyze.origins import Origins, refs_of
from fenceproof.isa.effects import (
    Access,
    AsyncStore,
    BulkCopy,
    Collective,
    Compute,
    MapCopy,
    MapReplace,
    MatrixAccess,
    Slot,
    TmemCopy,
    TmemMma,
    Wgmma,
)
from fenceproof.ptx.syntax import Dim3

_MEMORY = 1  # in a set of slots, the bit that stands for all shared and local bytes
_Entered = dict[tuple[Block, Loop | None], int]


class _Step(NamedTuple):
    node: Node
    sources: int  # as bit sets of slots
    results: int
    stores: bool


def _bits(slots: Iterable[Slot]) -> int:
    return bit_set(slots) & ~_MEMORY


class Taint:
    def __init__(self, flow: Flow, origins: Origins, block: Dim3) -> None:
        self._flow, self._origins = flow, origins
        self._sizes = {f"%ntid.{axis}": size for axis, size in zip("xyz", block, strict=True)}
        self.users = cache(self._find_users)
        self.consumers = cache(self._find_consumers)
        self.is_prefetch, self.steers = cache(self._is_prefetch), cache(self._steers)

    def _sources(self, node: Node) -> int:
        """A reduction that is compiled for the largest block loads the sums of all its warps, and then chooses."""
        effect = node.effect
        if node.guard is not None and self._flow.constant(node.guard, special=self._sizes) == node.negated:
            return 0
        if node.name == "selp" and (holds := self._flow.constant(node.reads[2], special=self._sizes)) is not None:
            return _bits([node.reads[0 if holds else 1]])
        if isinstance(effect, BulkCopy):
            loads = effect.source.space.startswith("shared")
        elif isinstance(effect, Access | MatrixAccess):
            loads = bool(effect.results) and not self._origins.spaces(effect.ref).isdisjoint(("shared", "local"))
        else:
            loads = isinstance(effect, Wgmma | TmemMma | TmemCopy | MapCopy)
        return _bits(self._flow.operands(node)) | _MEMORY * loads

    def _stores(self, node: Node) -> bool:
        effect = node.effect
        if isinstance(effect, MapReplace) or (isinstance(effect, Access) and effect.writes):
            return self._origins.spaces(effect.ref) != {"global"}
        return isinstance(effect, AsyncStore) or (isinstance(effect, MatrixAccess) and not effect.results)

    @cached_property
    def _steps(self) -> dict[Block, list[_Step]]:
        steps: dict[Block, list[_Step]] = {block: [] for block in (*self._flow.blocks, self._flow.exit)}
        for node in self._flow.nodes:
            steps[node.block].append(_Step(node, self._sources(node), _bits(node.writes), self._stores(node)))
        return steps

    @cached_property
    def _live(self) -> dict[Block, int]:
        """What may still be read from the start of each block on."""
        live, pending = dict.fromkeys(self._steps, 0), list(self._flow.blocks)
        while pending:
            block = pending.pop()
            slots = reduce(or_, (live[after] for after in block.successors), 0)
            for node, sources, results, _ in reversed(self._steps[block]):
                slots = (slots & ~results if node.guard is None else slots) | sources
            if slots != live[block]:
                live[block] = slots
                pending += (before for before in block.predecessors if before not in pending)
        return live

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

    def _detours(self, user: Node) -> list[tuple[Block, int]]:
        """What a branch decides, from its join on; and what is stored, from the entry on, for the other roles."""
        decided = self._decided_by(user)
        ways = [(self._flow.join[user.block], _bits(s for node in decided for s in node.writes))] if decided else []
        return ways + [(self._flow.entry, _MEMORY)] * any(map(self._stores, (user, *decided)))

    def _find_consumers(self, source: Node) -> set[Node]:
        """Those whose operands are computed from its latest results, on every path from it."""
        entering, is_fed = dict[Block, int](), dict[Node, bool]()
        pending = [(source.block, _bits(source.writes), source.block.nodes.index(source) + 1)]
        while pending:
            block, fed, start = pending.pop()
            for node, sources, results, _ in self._steps[block][start:]:
                if node is source:
                    break
                is_fed[node] = is_fed.get(node, True) and bool(fed & sources)
                if not fed & sources:
                    fed &= ~results
                elif node.guard is None:
                    fed |= results
            else:
                for after in block.successors:
                    if (common := entering.get(after, fed) & fed) != entering.get(after):
                        entering[after] = common
                        pending.append((after, common, 0))
        return {node for node, always in is_fed.items() if always}

    def _find_users(
        self, source: Node, through_memory: bool, last: Loop | None = None, detours: bool = False
    ) -> set[Node]:
        """Those whose operands may depend on its results.

        With `last`, it ran in the last iteration of that loop, which an outer one may enter again.
        """
        found, decided, entered, pending = set[Node](), set[Node](), _Entered(), _Entered()

        def enter(block: Block, slots: int, ending: Loop | None = None) -> None:
            place = block, ending
            if new := slots & self._live[block] & ~entered.get(place, 0):
                entered[place], pending[place] = entered.get(place, 0) | new, pending.get(place, 0) | new

        def follow(block: Block, tainted: int, ending: Loop | None, start: int = 0) -> None:
            for node, sources, results, stores in self._steps[block][start:]:
                if tainted & sources:
                    if detours and node not in found and (stores or node is block.branch):
                        decided.update(self._decided_by(node))
                        for way in self._detours(node):
                            enter(*way)
                    found.add(node)
                    tainted |= results | _MEMORY * (through_memory and stores)
                elif node.guard is None and tainted & results:
                    tainted &= ~results
            for after in (after for after in block.successors if not ending or after is not ending.head):
                enter(after, tainted, ending if ending in after.loops else None)

        follow(source.block, _bits(source.writes), last, source.block.nodes.index(source) + 1)
        while pending:  # in the order of the text, so that most blocks are passed once
            place = min(pending, key=lambda place: place[0].index)
            follow(place[0], pending.pop(place), place[1])
        return found | decided
