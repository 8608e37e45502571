"""Tensor maps in memory, and the fences of their proxy."""

from __future__ import annotations

from fenceproof.errors import Undecided
from fenceproof.oracles.interpret import clocks
from fenceproof.oracles.interpret.addressing import Operation, lane_slots, locate, touch_as_lanes
from fenceproof.oracles.interpret.clocks import GPU, Mark, View
from fenceproof.oracles.interpret.footprints import MAP_BYTES, Map
from fenceproof.oracles.interpret.lanes import at, lowest, partition
from fenceproof.oracles.interpret.program import Op, Pointer, Text, decodes
from fenceproof.oracles.interpret.shadow import Access
from fenceproof.oracles.interpret.state import Machine, Warp
from fenceproof.oracles.interpret.steps.accesses import read_pieces, write_pieces
from fenceproof.oracles.interpret.steps.collectives import whole_warp
from fenceproof.oracles.interpret.steps.copies import immediate
from fenceproof.oracles.interpret.steps.fences import fence

ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2, 4, 4)  # by the code that `tensormap.replace` takes
SWIZZLES = (0, 32, 64, 128)
MAP_ROWS = (clocks.MAP_IN_CTA, clocks.MAP_ANYWHERE)


class Undescribed(Undecided):
    """The warp cannot go on, but the others may yet come to a fault."""


def read_map(operation: Operation, access: Access, pointer: Pointer, address: int, streams: tuple[int, int]) -> Map:
    """The read ends when either stream says so."""
    machine, line = operation.machine, pointer.instruction.line
    place = locate(machine, operation.warp, pointer, address, MAP_BYTES, 64)
    if place and (place[0].space == "shared" or place[0] is machine.world.local):
        machine.log.report("out-of-bounds", [pointer.instruction], f"the tensor map lies in {place[0].name}")
    if place and place[0] is machine.world.params and machine.world.parameter_at(place[1]).align < 64:
        machine.log.report("misaligned", [pointer.instruction], "the tensor map's parameter is not aligned to 64")
    if place and place[0].space == "global":
        memory, start = place
        slot = operation.touch(access, streams[0], memory, (start, MAP_BYTES), [(start, start + MAP_BYTES)])
        slot.also = streams[1]
        acquired = any(where == place for where, _ in machine.ctas[operation.warp.cta].maps_acquired)
        if not acquired and not any(other in machine.stamps for other in slot.neighbours):
            message = "nothing acquires the host's tensor map"
            machine.log.report("proxy-race", [pointer.instruction], message, "host-map-without-acquire")
    found = Map.from_bits(machine.contents.read(*place, MAP_BYTES)) if place else None
    if not found or not found.element:
        raise Undescribed("a tensor copy names a map that the witness does not describe", line)
    return found


@decodes("tensormap.replace")
def replace(text: Text) -> Op:
    pointer, values = text.pointer(0), text.register(text.operands[-1])
    name, offset, size = next((field for field in Map.FIELDS if text.has(field[0])), ("", MAP_BYTES - 4, 4))
    offset += size * (immediate(text, 1) if len(text.operands) == 3 else 0)
    field = pointer._replace(offset=pointer.offset + offset)
    access = Access(text.instruction, True, marks=frozenset({"data"}))

    def encode(value: int) -> int:
        table = {"elemtype": ELEMENT_BYTES, "swizzle_mode": SWIZZLES}.get(name)
        return table[value % len(table)] if table else value + (name == "rank")

    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        for group, (value,) in partition(lanes, warp.registers[values]):
            for slot in lane_slots(machine, warp, group, access, pointer, MAP_BYTES, 64):
                touch_as_lanes(machine, warp, slot, encode(value) << 8 * offset)
            for _, (address,) in partition(group, field.read(warp)):
                if place := locate(machine, warp, field, address, size, 1):
                    machine.contents.write(*place, size, encode(value))
        return lanes

    return Op(run=run)


def _release(text: Text) -> Op:
    rows = MAP_ROWS[: 1 + (text.scope(GPU) > clocks.CTA)]
    return fence(lambda machine, warp, view: view.knowing(view.clock.carry(clocks.GLOBAL_WRITE, rows)))


@decodes("fence.proxy.tensormap::generic")
def map_fence(text: Text) -> Op:
    if text.has("release"):
        return _release(text)
    pointer, rows = text.pointer(0, "generic"), MAP_ROWS[: 1 + (text.scope(GPU) > clocks.CTA)]

    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        mark = Mark(warp.first, lanes, warp.tick(lanes), text.instruction)
        for group, (address,) in partition(lanes, pointer.read(warp)):
            if place := locate(machine, warp, pointer, address, MAP_BYTES, 64):
                acquired = warp.publish(group, mark.time).only(rows)
                machine.ctas[warp.cta].maps_acquired[place, mark._replace(lanes=group)] = acquired
        return lanes

    return Op(run=run)


@decodes("tensormap.cp_fenceproxy")
def copy_and_release(text: Text) -> Op:
    target, source = text.pointer(0, "global"), text.pointer(1, "shared")
    reads, writes, release = Access(text.instruction, False), Access(text.instruction, True), _release(text).run

    def act(machine: Machine, warp: Warp, lanes: int) -> None:
        # Any lane may read the source. The lowest writes the target, and every lane knows of that afterwards.
        leader, bits = 1 << lowest(lanes), 0
        for slot in lane_slots(machine, warp, lanes, reads, source, MAP_BYTES, 64):
            touch_as_lanes(machine, warp, slot)
            bits = at(read_pieces(machine, slot), lowest(lanes))
        for slot in lane_slots(machine, warp, leader, writes, target, MAP_BYTES, 64):
            touch_as_lanes(machine, warp, slot)
            write_pieces(machine, slot, bits)
        time = warp.now(leader)

        def learn(view: View) -> View:
            return view.knowing(view.clock.learn(warp.first, leader, time))

        warp.update(lanes, learn)
        assert release
        release(machine, warp, lanes)

    return whole_warp(text, act)
