"""What a kernel does with each of its integer parameters, so that a made-up launch can give it a likely value."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum, auto

from fenceproof.analyze.flow import Node
from fenceproof.analyze.kernel import Kernel
from fenceproof.analyze.origins import refs_of
from fenceproof.isa.effects import Access, Compute, Slot
from fenceproof.launch.types import ParamKey

_DIVISIONS = ("div", "rem", "shr")
_LIMITS = ("setp", "set", "min", "max", "and", *_DIVISIONS)
_LINEAR = ("mov", "cvt", "add", "mul", "mad", "shl")
EQUALITY = re.compile(r"setp\.(eq|ne)")


class Role(IntEnum):
    COUNT = auto()  # meets the value of a flag, so it may have to fit the grid
    ENTRY = auto()  # chooses from an array among the parameters or in local memory, as a GPU's rank does
    SHIFT = auto()  # is a number of bits
    RECIPROCAL = auto()  # stands for a divisor, in the high half of a product
    TRIPS = auto()  # ends a loop that synchronizes
    FILTER = auto()  # is compared with data
    SIZE = auto()  # is compared or divided
    STRIDE = auto()  # only moves addresses


def _with_sources(kernel: Kernel, uses: Iterable[tuple[Slot, Node]]) -> set[Slot]:
    uses = list(uses)
    computed = (node for node in kernel.producers(uses) if isinstance(node.effect, Compute))
    return {slot for slot, _ in uses}.union(*(node.inputs for node in computed))


def _reciprocal(kernel: Kernel, node: Node) -> Sequence[Slot]:
    is_high = node.name == "mul" and ".hi" in node.instruction.opcode
    return node.reads if is_high and all(kernel.flow.constant(slot) is None for slot in node.reads) else ()


def _copied_to(kernel: Kernel, slots: Iterable[Slot]) -> set[Slot]:
    found = list(set(slots))
    for slot in found:
        copies = (node for node in kernel.flow.writers.get(slot, ()) if node.name in ("mov", "cvt"))
        found += (source for node in copies for source in node.reads if source not in found)
    return set(found)


def _private_indices(kernel: Kernel) -> set[Slot]:
    """What is only scaled and added on its way into such an address."""
    accesses = ((node.effect.ref, node) for node in kernel.flow.nodes if isinstance(node.effect, Access))
    uses = [(ref.slot, node) for ref, node in accesses if ref.space in ("local", "param")]
    ends = {node for node in kernel.flow.nodes if node.name not in _LINEAR}
    return {slot for node in kernel.producers(uses, ends) - ends for slot in node.inputs}


def _beside_flags(kernel: Kernel) -> list[tuple[Slot, Node]]:
    """The operands that are written to global flags, or compared with them."""
    reads, origins = kernel.global_flag_reads, kernel.origins
    flags = {origin for node in reads for ref in refs_of(node.effect) for origin in origins.of(ref)}
    stores = ((node, node.effect) for node in kernel.flow.nodes if isinstance(node.effect, Access))
    written = [(a.values[0], node) for node, a in stores if a.writes and a.order.scope and flags & origins.of(a.ref)]
    waited = kernel.users(kernel.flag_waits.loops.keys() & reads)
    # A ticket that is compared by size chooses work. One that is compared for equality says who is last.
    tests = (node for node in kernel.users(reads) if node.name == "setp")
    tests = (node for node in tests if node in waited or EQUALITY.match(node.instruction.opcode))
    return [*written, *((slot, node) for node in tests for slot in node.reads)]


def _compared_with(kernel: Kernel, slot: Slot) -> Iterator[int]:
    for test in kernel.flow.readers.get(slot, ()) if slot else ():
        if EQUALITY.match(test.instruction.opcode):
            yield from (value for other in test.reads[:2] if (value := kernel.flow.constant(other)) is not None)


class ParameterRoles:
    def __init__(self, kernel: Kernel) -> None:
        nodes, beside_flags = kernel.flow.nodes, _beside_flags(kernel)
        synchronizing = {loop for node in nodes if node.effect.synchronizes for loop in node.block.loops}
        loads = (node for node in nodes if node.writes and any(kernel.global_refs(node)))
        filters = (node for node in kernel.users(loads) if node.name == "setp")
        slots = {
            Role.COUNT: _with_sources(kernel, beside_flags),
            Role.ENTRY: _private_indices(kernel),
            Role.SHIFT: _copied_to(kernel, (node.reads[1] for node in nodes if node.name in ("shl", "shr"))),
            Role.RECIPROCAL: _copied_to(kernel, (slot for node in nodes for slot in _reciprocal(kernel, node))),
            Role.TRIPS: _with_sources(kernel, ((s, e) for loop in synchronizing for e in loop.exits for s in e.inputs)),
            Role.FILTER: _with_sources(kernel, ((slot, node) for node in filters for slot in node.reads)),
            Role.SIZE: _with_sources(kernel, ((s, node) for node in nodes if node.name in _LIMITS for s in node.reads)),
        }
        self._roles: dict[ParamKey, Role] = {}
        self.modes: dict[tuple[ParamKey, int], None] = {}  # values that the kernel treats apart
        counts = []
        for node, slot, key in kernel.loaded_parameters():
            role = next((role for role, held in slots.items() if slot in held), Role.STRIDE)
            self._roles[key] = min(role, self.of(key))
            self.modes |= {(key, value): None for value in _compared_with(kernel, slot)}
            counts += [node] if role is Role.COUNT else []
        self.has_counts = bool(counts)
        between = kernel.users(counts) & kernel.producers(beside_flags)
        self.derives_counts = any(node.name in _DIVISIONS or ".hi" in node.instruction.opcode for node in between)

    def of(self, key: ParamKey) -> Role:
        return self._roles.get(key, Role.STRIDE)
