"""From the address in a register to bytes of a memory, with the checks of alignment and bounds."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from fenceproof.oracles.interpret.clocks import Clock
from fenceproof.oracles.interpret.footprints import Span
from fenceproof.oracles.interpret.lanes import at, each, restrict
from fenceproof.oracles.interpret.memory import CALL_PARAMS, FRAME, RANK_SHIFT, WINDOW_BITS, WINDOWS, Memory
from fenceproof.oracles.interpret.program import Pointer
from fenceproof.oracles.interpret.races import touch
from fenceproof.oracles.interpret.shadow import Access, Piece, Shape, Slot
from fenceproof.oracles.interpret.state import Location, Machine, Warp

WINDOW_SPACES = {WINDOWS["shared"]: "shared::cluster", WINDOWS["local"]: "local", WINDOWS["param"]: "param"}


def locate(
    machine: Machine, warp: Warp, pointer: Pointer, address: int, size: int, align: int, lane: int = 0
) -> Location | None:
    """None if the bytes do not exist."""
    world, space, site = machine.world, pointer.space, [pointer.instruction]
    if space == "generic" and address >> WINDOW_BITS in WINDOW_SPACES:
        space, address = WINDOW_SPACES[address >> WINDOW_BITS], address % (1 << WINDOW_BITS)
    if rest := address % align:
        is_unsized = space in ("generic", "global") and world.buffer_at(address)[0].size is None
        what = "an address in unnamed global memory" if is_unsized else "an address"
        machine.log.report("misaligned", site, f"{what} is {rest} bytes past a multiple of {align}")
    if space.startswith("shared"):
        rank, offset = divmod(address, 1 << RANK_SHIFT)
        owner = world.cluster_of(warp.cta).start + rank
        if rank >= world.cluster_size or (owner != warp.cta and space != "shared::cluster"):
            machine.log.report("out-of-bounds", site, f"the instruction cannot reach the CTA of rank {rank}")
            return None
        return (world.shared[owner], offset) if in_shared(machine, pointer, offset, size) else None
    if space.startswith("param") and address % (1 << WINDOW_BITS) < CALL_PARAMS:
        return world.params, address % (1 << WINDOW_BITS)
    if space == "local" or space.startswith("param"):
        return world.local, (warp.first + lane) * FRAME + address % FRAME
    memory, offset = world.buffer_at(address)
    if memory is world.elsewhere and pointer.is_shared and address >> WINDOW_BITS <= WINDOWS["shared"]:
        machine.log.report("out-of-bounds", site, "a shared address is used as a global one")
    if memory.size is not None and not 0 <= offset <= memory.size - size:
        machine.log.report("out-of-bounds", site, f"bytes {offset}..{offset + size} leave {memory.name}")
    return memory, offset


def in_shared(machine: Machine, pointer: Pointer, offset: int, size: int) -> bool:
    """Whether the bytes are in shared memory at all. They must also stay in the variable that they came from."""
    regions = machine.world.launch.shared
    origins = [region for region in regions if region.name in pointer.variables] or regions
    if not any(r.start <= offset and offset + size <= r.start + r.size for r in origins):
        names = " and ".join(f"`{region.label}`" for region in origins) or "shared memory"
        machine.log.report("out-of-bounds", [pointer.instruction], f"bytes {offset}..{offset + size} leave {names}")
        return bool(regions) and regions[0].start <= offset <= max(r.start + r.size for r in regions) - size
    return True


def lane_slots(
    machine: Machine, warp: Warp, lanes: int, access: Access, pointer: Pointer, size: int, align: int = 0
) -> list[Slot]:
    """Each lane touches `size` bytes at its own address."""
    addresses = restrict(pointer.read(warp), lanes)
    key = access, warp.index, lanes, addresses, size
    if key not in machine.shadow.cache:
        pieces: dict[Memory, list[Piece]] = {}
        for lane in each(lanes):
            if place := locate(machine, warp, pointer, at(addresses, lane), size, align or size, lane):
                pieces.setdefault(place[0], []).append((lane, place[1], place[1] + size))
        first = warp.copies if access.unit == "cp.async" else warp.first
        machine.shadow.cache[key] = [
            machine.shadow.slot(
                access, memory, (warp.cta, warp.index, first or 0, sum(1 << p[0] for p in held)), Shape(held)
            )
            for memory, held in pieces.items()
        ]
    return machine.shadow.cache[key]


def touch_as_lanes(machine: Machine, warp: Warp, slot: Slot, what: Hashable = None) -> None:
    if slot.memory.space != "private":
        if slot.lanes != warp.live:
            warp.worked_alone |= slot.lanes
        viewers = ((held, view.clock) for held, view in warp.viewers(slot.lanes))
        touch(machine, slot, warp.now(slot.lanes), viewers, what)


class Operation:
    """An asynchronous operation at its issue. Its accesses last until somebody sees its stream pass `time`."""

    def __init__(self, machine: Machine, warp: Warp, lanes: int) -> None:
        self.machine, self.warp = machine, warp
        self.issuer = warp.first + each(lanes)[0]
        self.time = warp.tick(lanes)
        self.history: Clock = warp.publish(lanes, self.time)

    def touch(
        self, access: Access, stream: int, memory: Memory, place: Hashable, spans: Iterable[Span], what: Hashable = None
    ) -> Slot:
        """`place` stands for `spans`, which are listed only the first time."""
        shadow, key = self.machine.shadow, (access, stream, memory, place)
        if key not in shadow.cache:
            shape = shadow.shapes.setdefault((memory, place), Shape((0, a, b) for a, b in spans if a < b))
            shadow.cache[key] = [shadow.slot(access, memory, (self.warp.cta, self.warp.index, stream, 1), shape)]
        (slot,) = shadow.cache[key]
        slot.issuer = self.issuer
        touch(self.machine, slot, self.time, [(1, self.history)], what)
        return slot
