"""Which variable or pointer parameter each address comes from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fenceproof.isa.effects import Access, Collective, Compute, Effect, Ref, Slot
from fenceproof.isa.moves import WINDOWS
from fenceproof.launch.types import Launch, ParamKey
from fenceproof.ptx.syntax import Function, Symbol
from fenceproof.skeleton.flow import Flow, Node

PARAM_STRIDE = 1 << 16  # between the addresses that we give to parameters


class Origin(NamedTuple):
    space: str  # "pointer" for a parameter's value; "loaded" for a global pointer in memory; "lost"
    name: str | ParamKey = ""


LOADED, LOST = Origin("loaded"), Origin("lost")


def param_key(address: int) -> ParamKey:
    position, offset = divmod(address % WINDOWS["param"], PARAM_STRIDE)
    return position - 1, offset


def refs_of(effect: Effect) -> Iterator[Ref]:
    return (value for value in vars(effect).values() if isinstance(value, Ref))


class Origins:
    def __init__(self, function: Function, flow: Flow, launch: Launch) -> None:
        self.flow = flow
        self._spaces = {variable.name: variable.space for variable in (*function.variables, *function.params)}
        self._positions = {variable.name: position for position, variable in enumerate(function.params)}
        self._of: dict[Slot, frozenset[Origin]] = {}
        self._sure = {Origin("pointer", key) for key, param in launch.params.items() if param.buffer}
        self._sure |= {Origin("pointer", (i, 0)) for i, param in enumerate(function.params) if param.is_pointer}
        for node in flow.nodes:
            if node.instruction.opcode.startswith("cvta.to.global") and len(found := self._walk(node.reads[0])) == 1:
                self._sure |= found

    def of(self, ref: Ref) -> frozenset[Origin]:
        if ref.slot not in self._of:
            found = self._walk(ref.slot)
            # A 64-bit offset is added just as a pointer is; it is no origin beside a known one.
            known = {origin for origin in found if origin in self._sure or origin.space in WINDOWS}
            doubtful = {LOADED, LOST} if len(known) < len(found) and self._is_chosen(ref.slot) else set()
            self._of[ref.slot] = frozenset(known | (found & doubtful) if known else found)
        return self._of[ref.slot]

    def spaces(self, ref: Ref) -> set[str]:
        """Where the address may point: "shared", "global", "local", "param", "const" or "tmem"."""
        if ref.space != "generic":
            return {ref.space.partition(":")[0]}
        found = {origin.space for origin in self.of(ref)}
        if not found or "lost" in found:
            return {"shared", "global", "local"}
        return {"global" if space in ("pointer", "loaded") else space for space in found}

    def _is_chosen(self, slot: Slot) -> bool:
        """Whether the address is one of several, by a selection or a join of branches."""
        return any(node.name == "selp" or len(self.flow.writers[s]) > 1 for s, node in self._sources(slot))

    def _sources(self, start: Slot) -> Iterator[tuple[Slot, Node]]:
        seen, pending = {start}, [start]
        for slot in pending:
            for node in self.flow.writers.get(slot, ()):
                yield slot, node
                for source in _passed_on(node):
                    if source not in seen:
                        seen.add(source)
                        pending.append(source)

    def _walk(self, start: Slot) -> set[Origin]:
        found, leaves = set(), [start]
        for slot, node in self._sources(start):
            leaves += _passed_on(node)
            if isinstance(effect := node.effect, Access) and effect.element == 8:
                if effect.ref.space == "param" and (address := self.constant(effect.ref.slot)) is not None:
                    address += effect.ref.offset + 8 * effect.results.index(slot)
                    found.add(Origin("pointer", param_key(address)))
                else:
                    found.add(LOADED if effect.ref.space in ("global", "param", "const") else LOST)
        for slot in leaves:
            if isinstance(symbol := self.flow.slots.holds[slot], Symbol) and symbol.name in self._spaces:
                found.add(Origin(self._spaces[symbol.name], symbol.name))
        return found

    def constant(self, slot: Slot, depth: int = 0) -> int | None:
        """The value of a slot that is a number or a parameter's address, plus such constants."""
        content = self.flow.slots.holds[slot]
        if isinstance(content, int):
            return content
        if isinstance(content, Symbol):
            position = self._positions.get(content.name)
            return None if position is None else (position + 1) * PARAM_STRIDE + content.offset
        writers = self.flow.writers.get(slot, ())
        if len(writers) != 1 or depth > 16 or not isinstance(effect := writers[0].effect, Compute):
            return None
        inputs = [self.constant(source, depth + 1) for source in effect.inputs]
        value = None if None in inputs else effect.function(*inputs)
        return value if isinstance(value, int) else None


def _passed_on(node: Node) -> tuple[Slot, ...]:
    if isinstance(node.effect, Compute):
        return node.effect.inputs if node.name == "mov" else node.effect.adds
    return node.effect.inputs[:1] if isinstance(node.effect, Collective) and node.name == "shfl.sync" else ()
