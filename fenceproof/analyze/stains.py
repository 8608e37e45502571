"""Steps that follow a value from unwritten bytes through the registers.

Each register that it may reach gets a *stain*: the condition under which it does. So a kernel may read past its data,
and then mask the value or leave out the store.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import cache
from itertools import chain, count, islice

from fenceproof.analyze.flow import Block, Node
from fenceproof.analyze.kernel import Kernel
from fenceproof.analyze.needed_bytes import needed_bytes
from fenceproof.isa.effects import Access, Collective, Compute, Effect, Slot


class Stain(Effect, frozen=True):
    """Gives the results of an instruction the stains of its operands."""

    results: tuple[Slot, ...]
    sources: tuple[Slot, ...]
    choice: Slot | None = None  # a predicate that takes the first of two sources
    in_warp: bool = False  # a lane gets those of others
    lanes: tuple[Slot, ...] = ()  # the operands by which a shuffle picks one


class Inspect(Effect, frozen=True):
    """Stands before an instruction through which a value leaves the registers."""

    user: Node
    sources: tuple[Slot, ...]
    steers: bool = False  # it gives an address or decides a branch
    is_followed: bool = False  # it goes to shared or global bytes that are looked after


class Stains:
    def __init__(self, kernel: Kernel, reads: Set[Node]) -> None:
        self._kernel, self._flow = kernel, kernel.flow
        self._readers: dict[Slot, list[Node]] = defaultdict(list)
        for node in self._flow.nodes if reads else ():
            for slot in self._flow.operands(node):
                self._readers[slot].append(node)
        self._reads, self.users = reads, cache(self._users_through_memory)
        self.operands = cache(self._find_operands)
        users = self._users(reads)
        registers = sorted({slot for node in (*reads, *users) for slot in node.writes if slot})
        self._stained = set(registers)
        self.nodes = users.union(*(self._flow.writers[slot] for slot in registers))
        # A load's padding, or the end of its vector, may be cut off again. These stand beside the slots of registers.
        numbers = count(-1, -1)
        self.bytes_of = {
            slot: tuple(islice(numbers, load.element))
            for load in (node.effect for node in self._flow.nodes if node in reads)
            if isinstance(load, Access)
            for slot in filter(None, load.results)
            if len(self._flow.writers[slot]) == 1 and self._flow.slots.bits(slot) == 8 * load.element
        }
        self.slots = [*registers, *chain(*self.bytes_of.values())]

    def _users_through_memory(self, read: Node) -> set[Node]:
        users = self._users([read])
        return self._users(self._reads) if any(map(self._kernel.stores_to_shared, users)) else users

    def _users(self, reads: Iterable[Node]) -> set[Node]:
        pending, found = list(reads), set[Node]()
        for node in pending:
            pending += (new := {user for slot in node.writes if slot for user in self._readers[slot]} - found)
            found |= new
        return found

    def among(self, slots: Iterable[Slot | None]) -> tuple[Slot, ...]:
        return tuple(slot for slot in dict.fromkeys(slots) if slot in self._stained)

    def with_bytes(self, slots: Iterable[Slot]) -> tuple[Slot, ...]:
        return tuple(each for slot in self.among(slots) for each in (slot, *self.bytes_of.get(slot, ())))

    def touched_by(self, node: Node) -> tuple[Slot, ...]:
        """Those that its own step may ask about or add to."""
        return *self.operands(node), *self.with_bytes(node.writes)

    def _registers(self, node: Node) -> tuple[Slot, ...]:
        return self.among(sorted(self._flow.operands(node))) if node in self.nodes else ()

    def _find_operands(self, node: Node, results: Sequence[Slot] = ()) -> tuple[Slot, ...]:
        """Those that may be stained. Of what a load gave, only the bytes that the results need."""
        found: list[Slot] = []
        for slot in self._registers(node):
            parts = self.bytes_of.get(slot)
            places = needed_bytes(self._flow, self._readers, node, slot, results or node.writes) if parts else ()
            found += [parts[place] for place in sorted(places)] if parts else [slot]
        return tuple(found)

    def needed(self, node: Node) -> list[Slot]:
        """The operands whose values its steps need. A predicate that may be stained is taken to go either way."""
        asked = [node.guard] * (node is not node.block.branch) + [*node.reads[2:]] * (node.name == "selp")
        return [*(slot for slot in asked if slot is not None and slot not in self._stained), *_lane_operands(node)]

    def in_block(self, block: Block, kept: Iterable[Node]) -> Iterator[Node]:
        """The nodes that are kept, with the steps for all."""
        kept = set(kept)
        for node in filter(None, (*block.nodes, block.branch)):
            early = (*self._inspections(node), *self._stains(node)) if node in self.nodes else ()
            yield from (self._beside(node, effect) for effect in early)
            yield from [node] * (node in kept)
            if is_in_warp(node) and (results := self.among(node.writes)):  # once the lanes have met
                yield self._beside(node, Stain(results, results, in_warp=True, lanes=_lane_operands(node)))

    def _beside(self, node: Node, effect: Effect) -> Node:
        return node.beside(node.block, effect, node.guard if node.guard in self.needed(node) else None)

    def _inspections(self, node: Node) -> Iterator[Inspect]:
        effect = node.effect
        if isinstance(effect, Compute):
            return
        if steering := self.among([*node.reads, node.guard]):
            yield Inspect(node, steering, steers=True)
        stays = node.writes and is_in_warp(node)
        if not stays and (data := tuple(slot for slot in self.operands(node) if slot not in steering)):
            spaces = self._kernel.origins.spaces(effect.ref) if isinstance(effect, Access) else set()
            is_plain = isinstance(effect, Access) and not effect.order.scope and spaces == {"shared"}
            yield Inspect(node, data, is_followed=is_plain or spaces == {"global"})

    def _stains(self, node: Node) -> Iterator[Stain]:
        if not (results := self.among(node.writes)):
            return
        if node.guard in self._stained:
            yield Stain(self.with_bytes(results), (*self.operands(node), *results))
        elif node.name == "selp" and node.reads[2] not in self._stained:
            yield Stain(results, tuple(node.reads[:2]), node.reads[2])
        elif self.bytes_of.keys().isdisjoint(self._registers(node)) or not {*results}.isdisjoint(node.inputs):
            yield Stain(self.with_bytes(results), self.operands(node))
        else:
            yield from (Stain(self.with_bytes([result]), self._find_operands(node, [result])) for result in results)


def _lane_operands(node: Node) -> tuple[Slot, ...]:
    operands = node.effect.inputs[1:] if node.name == "shfl.sync" and isinstance(node.effect, Collective) else ()
    return operands if {*node.writes}.isdisjoint(operands) else ()


def is_in_warp(node: Node) -> bool:
    return ".sync" in node.instruction.opcode
