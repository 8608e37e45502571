"""Which variable or pointer parameter each address comes from. One that has no origin may point anywhere."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from msgspec.structs import astuple

from fenceproof.analyze.flow import Flow, Node
from fenceproof.isa.effects import (
    Access,
    AsyncStore,
    BulkCopy,
    Collective,
    Compute,
    Effect,
    MapCopy,
    MapReplace,
    Ref,
    Slot,
    SmallCopy,
)
from fenceproof.isa.moves import WINDOWS
from fenceproof.launch.params import TENSOR_MAP_BYTES
from fenceproof.launch.types import Launch, ParamKey
from fenceproof.ptx.syntax import Function, Symbol

PARAM_STRIDE = 1 << 16  # between the addresses that we give to parameters


class Origin(NamedTuple):
    space: str  # "pointer" for a parameter's value; "loaded" for a pointer that the host left in memory; "lost"
    name: str | ParamKey = ""


LOADED, LOST = Origin("loaded"), Origin("lost")
GRID_WORKSPACE = Origin("global", "%envreg")  # of a cooperative launch; it holds the counter of `grid.sync()`
WORKSPACE_HALVES = ("%envreg2", "%envreg1")  # of its address, the low one first
BySlot = dict[Slot, frozenset[Origin]]
_NONE = frozenset[Origin]()


def param_key(address: int) -> ParamKey:
    position, offset = divmod(address % WINDOWS["param"], PARAM_STRIDE)
    return position - 1, offset


def refs_of(effect: Effect) -> Sequence[Ref]:
    return () if type(effect) is Compute else [value for value in astuple(effect) if isinstance(value, Ref)]


class Origins:
    def __init__(self, function: Function, flow: Flow, launch: Launch) -> None:
        self.flow, self._function = flow, function
        self._positions = {variable.name: position for position, variable in enumerate(function.params)}
        seeds = self._seeds(function)
        added = self._spread(seeds, _addends)
        self._sure = {origin for origins in seeds.values() for origin in origins if origin.space in WINDOWS}
        self.named_buffers = frozenset(Origin("pointer", key) for key, param in launch.params.items() if param.buffer)
        self._sure |= self.named_buffers
        self._sure |= {Origin("pointer", (i, 0)) for i, param in enumerate(function.params) if param.is_pointer}
        for node in flow.nodes:
            if node.instruction.opcode.startswith("cvta.to.global") and len(found := added.get(node.reads[0], ())) == 1:
                self._sure.update(origin for origin in found if origin.space == "pointer")
        self._add_tables(seeds, added)
        for node in filter(self._may_make_pointer, flow.nodes):
            known = {origin for slot in node.reads for origin in added.get(slot, ())}
            if not any(node.name == "mov" or origin.space in WINDOWS.keys() - {"global"} for origin in known):
                seeds[node.writes[0]] = seeds.get(node.writes[0], _NONE) | {LOST}
        alone = self._spread(seeds, _addends)
        for ref in (ref for node in flow.nodes for ref in refs_of(node.effect) if ref.space == "global"):
            if len(found := alone.get(ref.slot, ())) == 1:  # nothing else could be the pointer
                self._sure.update(origin for origin in found if origin.space == "pointer")
        if distances := {node for node in flow.nodes if self._is_distance(node, added)}:
            added = self._spread(seeds, lambda node: () if node in distances else _addends(node))

        def beside_no_base(node: Node) -> Iterable[Slot]:
            """A 64-bit offset is added just as a pointer is. It is no origin beside a known one."""
            slots = _addends(node)
            based = [slot for slot in slots if self._sure.intersection(added.get(slot, ()))]
            return slots if node.name in _CHOICES else based or slots

        self._of = self._spread({slot: origins & self._sure for slot, origins in seeds.items()}, self._sources)
        for node in flow.nodes:
            if self._may_choose_lost(node, alone):
                seeds[node.writes[0]] = seeds.get(node.writes[0], _NONE) | {LOST}
        doubtful = self._spread({slot: origins - self._sure for slot, origins in seeds.items()}, beside_no_base)
        for slot, origins in doubtful.items():
            self._of[slot] = self._of.get(slot, _NONE) | origins
        self.stored: set[Origin] = set()  # pointers that the kernel writes to memory
        self._has_tables = False
        self.leaks: list[Ref] = []  # where it writes them to global memory
        self._find_stored()
        self._has_tables = any(variable.holds_addresses for variable in function.variables)
        self.stored |= {origin for origin in self._sure if origin.space == "global" and self._has_tables}
        self.global_refs = cache(self._find_global_refs)

    def of(self, ref: Ref) -> frozenset[Origin]:
        found = self._of.get(ref.slot) or frozenset((LOST,))
        return found | {LOST} if (self.leaks or self._has_tables) and LOADED in found else found

    def is_from_memory(self, ref: Ref) -> bool:
        """A struct of pointers that an index picks from is often copied to local memory first."""
        return LOADED in self.of(ref) or (LOST in self.of(ref) and bool(self._kept_in_local))

    def is_in_table(self, origin: Origin) -> bool:
        is_picked = origin == LOST and bool(self._kept_in_local)
        return is_picked or origin == LOADED or origin.name in self.table_entries or origin in self._kept_in_local

    @cached_property
    def _kept_in_local(self) -> set[Origin]:
        stores = (n.effect for n in self.flow.nodes if isinstance(n.effect, Access) and n.effect.ref.space == "local")
        held = (
            origin for store in stores if store.element == 8 for s in store.values for origin in self._of.get(s, ())
        )
        return {origin for origin in held if origin.space == "pointer"}

    def of_operands(self, node: Node) -> set[Origin]:
        return {origin for ref in refs_of(node.effect) for origin in self.of(ref)}

    def is_sure_pointer(self, origin: Origin) -> bool:
        """Else it may be a 64-bit offset, which is added just as a pointer is."""
        return origin in self._sure

    def may_be_pointer(self, slot: Slot) -> bool:
        return slot in self._addresses

    @cached_property
    def _addresses(self) -> set[Slot]:
        """The wide slots that are added into an address without being scaled."""
        found = list({ref.slot for node in self.flow.nodes for ref in refs_of(node.effect)})
        seen = set(found)
        for slot in found:
            new = {source for node in self.flow.writers.get(slot, ()) for source in _addends(node)} - seen
            found += new
            seen |= new
        return {slot for slot in seen if slot in self._of and self.flow.slots.bits(slot) == 64}

    def spaces(self, ref: Ref) -> set[str]:
        """Where the address may point: "shared", "global", "local", "param", "const" or "tmem"."""
        if ref.space != "generic":
            return {ref.space.partition(":")[0]}
        found = {origin.space for origin in self.of(ref)}
        if "lost" in found:
            return {"global", *self._generic_windows, *found & {"shared", "local"}}
        return {"global" if space in ("pointer", "loaded") else space for space in found}

    @cached_property
    def _generic_windows(self) -> set[str]:
        """No pointer from outside leads into these. `tcgen05.commit` takes a bare offset for a generic address."""
        opcodes = {node.instruction.opcode for node in self.flow.nodes}
        casts = "".join(opcode for opcode in opcodes if opcode.startswith("cvta") and ".to." not in opcode)
        commits = any(opcode.startswith("tcgen05.commit") for opcode in opcodes)
        return {space for space in ("shared", "local") if space in casts or (commits and space == "shared")}

    def _find_global_refs(self, node: Node) -> Sequence[tuple[Ref, bool]]:
        """The operands through which a node may reach global data, and whether it writes."""
        match node.effect:
            case Compute():
                return ()
            case Access(ref=ref) as access:
                refs = [(ref, access.writes)]
            case MapReplace(ref=ref):
                refs = [(ref, True)]
            case BulkCopy(coordinates=(_, *_)):
                refs = []
            case SmallCopy(target, source) | BulkCopy(target, source) | MapCopy(target, source):
                refs = [(target, True), (source, False)]
            case _:
                refs = []
        return [(ref, writes) for ref, writes in refs if "global" in self.spaces(ref)]

    def buffers(self, node: Node) -> set[tuple[Origin, bool]]:
        """The global memory that a node may touch, and whether it writes. A tensor goes by its map."""
        refs = list(self.global_refs(node))
        if isinstance(copy := node.effect, BulkCopy) and copy.coordinates:
            descriptor = copy.source if copy.barrier else copy.target
            if address := self.constant(descriptor.slot):
                return {(Origin("pointer", param_key(address + descriptor.offset)), not copy.barrier)}
            refs = [(descriptor, not copy.barrier)]
        found = ((origin, writes) for ref, writes in refs for origin in self.of(ref))
        return {
            (self._as_buffer(origin), writes) for origin, writes in found if origin.space not in ("shared", "local")
        }

    def _as_buffer(self, origin: Origin) -> Origin:
        return Origin("pointer", (self._positions[str(origin.name)], 0)) if origin.space == "param" else origin

    def label(self, origin: Origin) -> str:
        if not isinstance(origin.name, tuple):
            return f"`{origin.name}`" if origin.name else "what a pointer from memory points to"
        position, offset = origin.name
        is_field = self._function.params[position].size not in (8, TENSOR_MAP_BYTES)
        return f"parameter {position}{f'+{offset}:u64' * is_field}'s buffer"

    def labels(self, origins: Collection[Origin]) -> list[str]:
        """The entries of a table of pointers go by one name."""
        in_tables = {o: o.name[0] for o in origins if isinstance(o.name, tuple) and o.name in self.table_entries}
        names = {f"the buffers of parameter {position}" for position in in_tables.values()}
        return sorted(names.union(self.label(o) for o in origins if not (o in in_tables or (names and o == LOADED))))

    def constant(self, slot: Slot) -> int | None:
        """The value of a slot that is a number or a parameter's address, plus such constants."""

        def address(symbol: Symbol) -> int | None:
            position = self._positions.get(symbol.name)
            return None if position is None else (position + 1) * PARAM_STRIDE + symbol.offset

        return self.flow.constant(slot, address)

    def _seeds(self, function: Function) -> BySlot:
        spaces = {variable.name: variable.space for variable in (*function.variables, *function.params)}
        seeds = {
            slot: frozenset((Origin(spaces[content.name], content.name),))
            for slot, content in enumerate(self.flow.slots.holds)
            if isinstance(content, Symbol) and content.name in spaces
        }
        holds = self.flow.slots.holds
        seeds |= {holds.index(half): frozenset((GRID_WORKSPACE,)) for half in WORKSPACE_HALVES if half in holds}
        for access in self._wide_loads():
            ref = access.ref
            address = self.constant(ref.slot) if ref.space == "param" else None
            for index, slot in enumerate(access.results):
                origin = LOADED if ref.space in ("global", "param", "const") else LOST
                if address is not None:
                    origin = Origin("pointer", param_key(address + ref.offset + 8 * index))
                seeds[slot] = seeds.get(slot, _NONE) | {origin}
        return seeds

    def _may_make_pointer(self, node: Node) -> bool:
        """From narrower values, such as its two halves."""
        packs = node.name == "mov" and len(node.reads) > len(node.writes) and self.flow.slots.bits(node.writes[0]) == 64
        return packs or node.instruction.opcode.startswith(("cvta.shared", "cvta.local"))

    def _is_distance(self, node: Node, added: BySlot) -> bool:
        return node.name == "sub" and all(self._sure.intersection(added.get(slot, ())) for slot in node.reads)

    def _may_choose_lost(self, node: Node, added: BySlot) -> bool:
        """Between a pointer parameter and a computed value that has no origin."""
        if node.name not in _CHOICES or not node.writes or self.flow.slots.bits(node.writes[0]) != 64:
            return False
        if not any(origin.space == "pointer" for origin in self._sure.intersection(added.get(node.writes[0], ()))):
            return False
        computed = (slot for slot in _addends(node) if self.flow.writers.get(slot) and self.constant(slot) is None)
        return any(slot not in added and slot not in self._of for slot in computed)

    def _wide_loads(self) -> Iterator[Access]:
        return (n.effect for n in self.flow.nodes if isinstance(n.effect, Access) and n.effect.element == 8)

    def _add_tables(self, seeds: BySlot, added: BySlot) -> None:
        """A load from a parameter at an offset that is not constant may give any of its pointers."""
        for access in self._wide_loads():
            if access.ref.space == "param" and self.constant(access.ref.slot) is None:
                tables = {self._positions.get(str(origin.name)) for origin in added.get(access.ref.slot, ())}
                held = {o for o in self._sure if isinstance(o.name, tuple) and (o.name[0] in tables or not tables)}
                for slot in access.results:
                    seeds[slot] |= held

    @cached_property
    def table_entries(self) -> set[ParamKey]:
        """The fields of parameters that an index may choose as a pointer: all that are not read as something else."""
        reads = [n.effect for n in self.flow.nodes if isinstance(n.effect, Access) and n.effect.ref.space == "param"]
        tables, others = set[int](), set[ParamKey]()
        for read in reads:
            is_pointer = read.element == 8 and any(map(self.may_be_pointer, read.results))
            if (start := self.constant(read.ref.slot)) is None and is_pointer:
                tables.update(self._positions[str(o.name)] for o in self.of(read.ref) if o.name in self._positions)
            elif start and not is_pointer:
                others.update(param_key(start + read.ref.offset + i * read.element & ~7) for i in range(read.elements))
        sizes = {position: self._function.params[position].size or 0 for position in tables}
        return {(position, at) for position, size in sizes.items() for at in range(0, size - 7, 8)} - others

    def _sources(self, node: Node) -> Iterable[Slot]:
        """Any arithmetic may keep a pointer, such as two shifts that align it, unless it changes the width."""
        slots, bits = _addends(node), self.flow.slots.bits
        if not isinstance(node.effect, Compute):
            return slots
        return (*slots, *(slot for slot in node.effect.inputs if bits(slot) == bits(node.writes[0]) > 1))

    def _spread(self, seeds: BySlot, sources: Callable[[Node], Iterable[Slot]]) -> BySlot:
        found = {slot: origins for slot, origins in seeds.items() if slot and origins}
        pending = list(found)
        for slot in pending:
            for node in self.flow.readers.get(slot, ()):
                for result in filter(None, node.writes) if slot in sources(node) else ():
                    if not found[slot] <= (known := found.get(result, _NONE)):
                        found[result] = known | found[slot]
                        pending.append(result)
        return found

    def _find_stored(self) -> None:
        stores = [
            (effect, {origin for slot in effect.values for origin in self._of.get(slot, ())})
            for node in self.flow.nodes
            if isinstance(effect := node.effect, Access | AsyncStore) and effect.values
        ]
        self.stored = self._sure.intersection(origin for _, origins in stores for origin in origins)
        self.leaks = [
            effect.ref
            for effect, origins in stores
            if isinstance(effect, Access) and self.stored and origins & {*self.stored, LOST}
            if "global" in self.spaces(effect.ref)
        ]
        copies = (node.effect for node in self.flow.nodes if isinstance(node.effect, BulkCopy))
        self.leaks += [copy.target for copy in copies if self.stored and copy.target.space == "global"]


_CHOICES = ("selp", "slct", "min", "max", "mov")


def _addends(node: Node) -> tuple[Slot, ...]:
    if isinstance(node.effect, Compute):
        return node.effect.inputs if node.name == "mov" else node.effect.adds
    return node.effect.inputs[:1] if isinstance(node.effect, Collective) and node.name == "shfl.sync" else ()
