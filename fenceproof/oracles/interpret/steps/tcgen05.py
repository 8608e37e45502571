"""Tensor memory and the `tcgen05` instructions. A cell's offset is `128 * column + lane`; every cell reads as 0."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence

from fenceproof.oracles.interpret import clocks
from fenceproof.oracles.interpret.addressing import Operation, lane_slots, touch_as_lanes
from fenceproof.oracles.interpret.clocks import View
from fenceproof.oracles.interpret.footprints import spans_of
from fenceproof.oracles.interpret.integers import WORD
from fenceproof.oracles.interpret.lanes import WARP, at, each, lowest, partition
from fenceproof.oracles.interpret.program import Op, Text, decodes
from fenceproof.oracles.interpret.shadow import Access
from fenceproof.oracles.interpret.state import Machine, Warp
from fenceproof.oracles.interpret.steps.accesses import write_pieces
from fenceproof.oracles.interpret.steps.arithmetic import zeroes
from fenceproof.oracles.interpret.steps.bulk import destinations, each_lane, lazily, signal
from fenceproof.oracles.interpret.steps.collectives import whole_warp
from fenceproof.oracles.interpret.steps.copies import hold_back, immediate, in_flight
from fenceproof.oracles.interpret.steps.fences import fence
from fenceproof.oracles.interpret.steps.matrices import read_operand, uniform
from fenceproof.oracles.interpret.steps.mbarriers import barrier_at
from fenceproof.ptx.operands import names
from fenceproof.ptx.syntax import Address

LANES, COLUMNS = 128, 512
SWIZZLES = {0: 0, 1: 128, 2: 128, 4: 64, 6: 32}
Cells = tuple[Sequence[int], int, range]  # the first lane of each run, the lanes of a run, the columns


def _ctas(text: Text, warp: Warp, machine: Machine) -> list[int]:
    return [warp.cta, warp.cta ^ 1] if text.has("cta_group::2") and machine.world.cluster_size > 1 else [warp.cta]


def _touch(operation: Operation, access: Access, stream: int, cta: int, cells: Cells, what: Hashable = None) -> None:
    machine, (runs, length, columns) = operation.machine, cells
    allocated = machine.ctas[cta].allocations.items()
    inside = any(first <= columns.start and columns.stop <= first + count for first, (count, _) in allocated)
    if not inside or runs[-1] + length > LANES:
        machine.log.report(
            "out-of-bounds", [access.instruction], f"columns {columns.start}..{columns.stop} are not allocated"
        )

    def spans() -> list[tuple[int, int]]:
        return spans_of((LANES * column + lane for column in columns for lane in runs), length)

    operation.touch(access, stream, machine.world.tensor[cta], (tuple(runs), length, columns), lazily(spans), what)


def _in_pairs(text: Text, op: Op, first: bool) -> list[Op]:
    """With `cta_group::2` the two CTAs wait for each other, and learn nothing by it."""
    if not text.has("cta_group::2"):
        return [op]

    def enter(machine: Machine, warp: Warp, lanes: int) -> None:
        machine.ctas[warp.cta].pair_steps += 1

    def wait(machine: Machine, warp: Warp, lanes: int) -> int:
        own, *peer = (machine.ctas[cta].pair_steps for cta in _ctas(text, warp, machine))
        return lanes if all(steps >= own for steps in peer) else 0

    return [op, whole_warp(text, enter), Op(run=wait)] if first else [whole_warp(text, enter), Op(run=wait), op]


@decodes("tcgen05.alloc")
def allocate(text: Text) -> list[Op]:
    instruction, pointer, counts = text.instruction, text.pointer(0), text.register(text.operands[1])
    access = Access(instruction, True)

    def act(machine: Machine, warp: Warp, lanes: int) -> bool:
        cta, (count,) = machine.ctas[warp.cta], uniform(machine, warp, lanes, instruction, [counts])
        if count not in (32, 64, 128, 256, 512) or count > cta.largest_allocation:
            machine.log.report("out-of-bounds", [instruction], f"the CTA may not allocate {count} columns")
            count = min(max(32, 1 << (count - 1).bit_length()), COLUMNS)
        taken = {column for first, (size, _) in cta.allocations.items() for column in range(first, first + size, 32)}
        free = [first for first in range(0, COLUMNS, count) if taken.isdisjoint(range(first, first + count))]
        if not free:
            return False
        base = free[0 if machine.world.launch.fills_its_sm else -1]
        cta.allocations[base], cta.largest_allocation = (count, instruction), min(count, cta.largest_allocation)
        memory, cells = machine.world.tensor[warp.cta], range(LANES * base, LANES * (base + count))
        machine.stamps = {
            s: stamp for s, stamp in machine.stamps.items() if s.memory is not memory or s.shape.low not in cells
        }
        warp.meet(lanes)
        leader = 1 << lowest(lanes)
        for slot in lane_slots(machine, warp, leader, access, pointer, 4):
            touch_as_lanes(machine, warp, slot)
            write_pieces(machine, slot, base)
            cta.control |= slot.shape.bytes_from_zero
        time = warp.tick(leader)
        warp.update(lanes, lambda view: view.knowing(view.clock.learn(warp.first, leader, time)))
        return True

    return _in_pairs(text, whole_warp(text, act, full=True), first=True)


@decodes("tcgen05.dealloc")
def free(text: Text) -> list[Op]:
    instruction, operands = text.instruction, [text.register(operand) for operand in text.operands]
    access = Access(instruction, True, "tcgen05.dealloc")

    def act(machine: Machine, warp: Warp, lanes: int) -> None:
        (first, count), cta = uniform(machine, warp, lanes, instruction, operands), machine.ctas[warp.cta]
        if cta.allocations.get(first, (0,))[0] != count:
            machine.log.report("out-of-bounds", [instruction], f"{count} columns from {first} are no live allocation")
            return
        warp.meet(lanes)
        operation, spans = Operation(machine, warp, lanes), [(LANES * first, LANES * (first + count))]
        for owner in _ctas(text, warp, machine):
            operation.touch(access, operation.issuer, machine.world.tensor[owner], (first, count), spans)
        del cta.allocations[first]

    return _in_pairs(text, whole_warp(text, act, full=True), first=False)


@decodes("tcgen05.relinquish_alloc_permit")
def relinquish(text: Text) -> Op:
    def act(machine: Machine, warp: Warp, lanes: int) -> None:
        warp.meet(lanes)
        machine.ctas[warp.cta].largest_allocation = 0

    return whole_warp(text, act, full=True)


@decodes("tcgen05.ld", "tcgen05.st")
def load_or_store(text: Text) -> Op:
    instruction, verb = text.instruction, text.modifiers[0]
    position = next(i for i, operand in enumerate(text.operands) if isinstance(operand, Address))
    pointer, access = text.pointer(position, "tensor"), Access(instruction, verb == "st", f"tcgen05.{verb}")
    length, bits, halves, repeat = re.findall(r"\.(\d+)x(\d+)b(x2)?\.x(\d+)", instruction.opcode)[0]
    count = int(repeat) * int(bits) // 32 * (1 + text.has("pack::16b", "unpack::16b"))
    offsets, clear = (0, immediate(text, position + 1)) if halves else (0,), zeroes(text).compute
    follows_loads = verb == "st" and text.program.flow.matrix_loads_behind(names(text.operands[-1:]))

    def act(machine: Machine, warp: Warp, lanes: int) -> None:
        groups = partition(lanes, pointer.read(warp))
        if len(groups) > 1:
            machine.log.report("divergence", [instruction], "the lanes give different addresses")
        lane, column = divmod(groups[0][1][0], 1 << 16)
        if lane < WARP and warp.rank % 4:
            message = f"warp {warp.rank} names lane {lane}"
            machine.log.report("out-of-bounds", [instruction], message, "tensor-memory-lane-zero")
            lane += WARP * (warp.rank % 4)
        if not 0 <= lane - WARP * (warp.rank % 4) <= WARP - int(length):
            machine.log.report("out-of-bounds", [instruction], f"warp {warp.rank} cannot reach lane {lane}")
        warp.meet(lanes)
        if follows_loads and machine.world.allows("matrix-store-after-load"):
            loads, time = machine.world.agent((warp.index, "ld")), warp.now(lanes)
            warp.update(lanes, lambda view: view.knowing(view.clock.learn(loads, 1, time)))
        operation, stream = Operation(machine, warp, lanes), machine.world.agent((warp.index, verb))
        for offset in offsets:
            _touch(
                operation,
                access,
                stream,
                warp.cta,
                ([lane], int(length), range(column + offset, column + offset + count)),
            )
        for pinned in each(lanes) if machine.completion_pins else ():
            hold_back(machine, stream, 1, pinned, operation.time, instruction)
        assert clear
        clear(warp, lanes)

    return whole_warp(text, act, full=True)


@decodes("tcgen05.wait::ld", "tcgen05.wait::st")
def wait(text: Text) -> Op:
    def act(machine: Machine, warp: Warp, lanes: int) -> bool:
        stream, time = machine.world.agent((warp.index, text.modifiers[0][-2:])), warp.now(lanes)
        if in_flight(machine, stream, 1, time):
            return False
        warp.meet(lanes)
        warp.update(lanes, lambda view: view.knowing(view.clock.learn(stream, 1, time)))
        return True

    return whole_warp(text, act, full=True)


@decodes("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")
def thread_sync_fence(text: Text) -> Op:
    source, target = clocks.EXEC, clocks.BEFORE_THREAD_SYNC
    if text.has("fence::after_thread_sync"):
        source, target = target, clocks.AFTER_THREAD_SYNC

    def change(machine: Machine, warp: Warp, view: View) -> View:
        return view.knowing(view.clock.carry(source, [target]))

    return fence(change)


def _stream(operation: Operation, text: Text) -> int:
    """One thread's mma, cp and commit share a stream."""
    stream = operation.machine.world.agent((operation.issuer, "tcgen05"))
    if not text.has("commit"):
        hold_back(
            operation.machine, stream, 1, operation.issuer - operation.warp.first, operation.time, text.instruction
        )
    return stream


def _accumulator(address: int, m: int, n: int, paired: bool, weight_stationary: bool) -> Cells:
    lane, column = divmod(address, 1 << 16)
    rows = m // 2 if paired else m
    if rows == 64 and not paired and not weight_stationary:
        return range(lane, LANES, WARP), 16, range(column, column + n)
    return [lane], LANES, range(column, column + n * rows // LANES)


@decodes("tcgen05.mma")
def multiply(text: Text) -> Op:
    instruction, paired, sparse = text.instruction, text.has("cta_group::2"), text.has("sp")
    d, b, shape = text.pointer(0, "tensor"), text.register(text.operands[2]), text.register(text.operands[3 + sparse])
    a_cells = text.pointer(1, "tensor") if isinstance(text.operands[1], Address) else None
    a, element = text.register(text.operands[1]), 4 if text.has("kind::tf32") else 2 if text.has("kind::f16") else 1
    scales = [text.pointer(4 + sparse + side, "tensor") for side in (0, 1) if text.has("block_scale")]
    metadata = [text.pointer(3, "tensor")] if sparse else []
    reads, writes = Access(instruction, False, "tcgen05.mma", "async"), Access(instruction, True, "tcgen05.mma")

    def issue(operation: Operation, lane: int) -> None:
        warp, stream = operation.warp, _stream(operation, text)
        word, address = at(warp.registers[shape], lane) & WORD, at(d.read(warp), lane)
        m = (word >> 27 & 3) * 128 if text.has("block_scale") else (word >> 24 & 31) * 16
        n = (word >> 17 & 63) * 8
        cells = _accumulator(address, m, n, paired, text.has("ws"))
        operands = [(b, n, word >> 16 & 1, 64 if sparse else 32), (a, m, word >> 15 & 1, 32)]
        for cta in _ctas(text, warp, operation.machine):
            for register, rows, mn_major, k_bytes in operands[: 1 if a_cells else 2]:
                descriptor = at(warp.registers[register], lane)
                layout = (
                    descriptor,
                    SWIZZLES.get(descriptor >> 61, 0),
                    range(rows >> paired),
                    bool(mn_major),
                    element,
                    k_bytes,
                )
                read_operand(operation, reads, stream, cta, layout)
            if a_cells:
                column = at(a_cells.read(warp), lane) & 0xFFFF
                _touch(operation, reads, stream, cta, (*cells[:2], range(column, column + 8)))
            for pointer, rows in [*zip(scales, (m >> paired, n), strict=False), *((cells, 64) for cells in metadata)]:
                column = at(pointer.read(warp), lane) & 0xFFFF
                _touch(operation, reads, stream, cta, ([0], LANES, range(column, column + (rows + 31) // 32)))
            _touch(operation, writes, stream, cta, cells, (address, m, n, element))

    return each_lane(issue)


@decodes("tcgen05.cp")
def copy(text: Text) -> Op:
    target, source = text.pointer(0, "tensor"), text.register(text.operands[1])
    rows, bits = map(int, re.findall(r"\.(\d+)x(\d+)b", text.instruction.opcode)[0])
    reads, writes = (Access(text.instruction, w, "tcgen05.cp", "generic" if w else "async") for w in (False, True))

    def issue(operation: Operation, lane: int) -> None:
        warp, stream = operation.warp, _stream(operation, text)
        descriptor, (first, column) = at(warp.registers[source], lane), divmod(at(target.read(warp), lane), 1 << 16)
        layout = descriptor, SWIZZLES.get(descriptor >> 61, 0), range(rows), False, 1, bits // 8
        for cta in _ctas(text, warp, operation.machine):
            read_operand(operation, reads, stream, cta, layout)
            _touch(
                operation, writes, stream, cta, ([first], 4 if rows == 4 else LANES, range(column, column + bits // 32))
            )

    return each_lane(issue)


@decodes("tcgen05.commit")
def commit(text: Text) -> Op:
    instruction, pointer = text.instruction, text.pointer(0)
    mask = text.register(text.operands[1]) if text.has("multicast::cluster") else None

    def issue(operation: Operation, lane: int) -> None:
        warp, stream = operation.warp, _stream(operation, text)
        address = at(pointer.read(warp), lane)
        is_bare = not address >> 32 and operation.machine.world.allows("commit-to-bare-address")
        named = pointer._replace(space="shared::cluster") if is_bare else pointer
        if place := barrier_at(operation.machine, warp, named, address):
            ctas = destinations(operation, instruction, at(warp.registers[mask], lane) & 0xFFFF) if mask else [place[0]]
            for cta in ctas:
                signal(operation, instruction, stream, (cta, place[1]), None)

    return each_lane(issue)
