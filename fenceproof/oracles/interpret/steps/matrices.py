"""`ldmatrix`, `stmatrix` and `wgmma`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache

from fenceproof.oracles.interpret.addressing import Operation, in_shared, lane_slots, locate, touch_as_lanes
from fenceproof.oracles.interpret.clocks import EXEC_ROWS, Mark
from fenceproof.oracles.interpret.footprints import CHUNK, Span, fragment, operand_chunks, spans_of
from fenceproof.oracles.interpret.lanes import ALL, WARP, at, each, lowest, partition
from fenceproof.oracles.interpret.program import Op, Pointer, Text, decodes
from fenceproof.oracles.interpret.shadow import Access, Piece, Shape, Slot
from fenceproof.oracles.interpret.state import Issued, Machine, Warp
from fenceproof.oracles.interpret.steps.accesses import describe, pack, read_pieces, unpacker, write_pieces
from fenceproof.oracles.interpret.steps.arithmetic import zeroes
from fenceproof.oracles.interpret.steps.collectives import whole_warp
from fenceproof.oracles.interpret.steps.copies import commit, committed, hold_back, immediate, in_flight
from fenceproof.ptx.syntax import Immediate, Instruction, Vector

WARPGROUP = 4
SWIZZLES = (0, 128, 64, 32)
FRAGMENTS = {t: [(lane, *piece) for lane in range(WARP) for piece in fragment(lane, t)] for t in (False, True)}


@decodes("ldmatrix", "stmatrix")
def matrix_access(text: Text) -> Op:
    stores = text.name == "stmatrix"
    pointer, data = text.pointer(int(not stores)), text.operands[stores]
    registers, access = text.registers(data), describe(text, stores, [data])
    matrices = next(n for n in (1, 2, 4) if text.has(f"x{n}")) * (2 if text.has("m16n16") else 1)
    unpack = None if stores else unpacker(text, 32)

    def slots(machine: Machine, warp: Warp) -> list[Slot]:
        addresses = pointer.read(warp)
        if (key := (access, warp.index, addresses)) not in machine.shadow.cache:
            places = [locate(machine, warp, pointer, at(addresses, row), CHUNK, CHUNK) for row in range(8 * matrices)]
            rows = [place[1] for place in places if place]
            pieces: list[Piece] = []
            if len(rows) == len(places) and text.has("m8n8"):
                layout = FRAGMENTS[text.has("trans")]
                pieces = [
                    (i, rows[m + r] + at_, rows[m + r] + at_ + n)
                    for m in range(0, len(rows), 8)
                    for i, r, at_, n in layout
                ]
            elif len(rows) == len(places):  # which lane holds which byte is not modelled: all of them hold the row
                if stores and len(set(rows)) < len(rows):
                    machine.log.report("data-race", [text.instruction], "two rows lie at one address")
                pieces = [(lane, row, row + CHUNK) for row in rows for lane in range(WARP)]
            pieces = [piece for piece in pieces if warp.live >> piece[0] & 1]
            who, memory = (warp.cta, warp.index, warp.first, warp.live), machine.world.shared[warp.cta]
            machine.shadow.cache[key] = [machine.shadow.slot(access, memory, who, Shape(pieces))] if pieces else []
        return machine.shadow.cache[key]

    def act(machine: Machine, warp: Warp, lanes: int) -> None:
        warp.meet(lanes)
        values = pack(warp, registers, 32, lanes) if stores and text.has("m8n8") else 0
        for slot in slots(machine, warp):
            # The bytes of a row that is not modelled by lane agree within a warp, and with no other warp's.
            own = int.from_bytes(bytes([warp.rank + 1]) * CHUNK * 8 * matrices)
            touch_as_lanes(machine, warp, slot, None if not stores else values if text.has("m8n8") else own)
            if unpack:
                unpack(warp, read_pieces(machine, slot), lanes)
            else:
                write_pieces(machine, slot, values)

    return whole_warp(text, act, full=True)


@decodes("wmma.load", "wmma.store")
def tile_access(text: Text) -> Op:
    stores, bits = text.has("store"), text.bits()
    m, n, k = map(int, re.findall(r"\.m(\d+)n(\d+)k(\d+)", text.instruction.opcode)[0])
    height, width = (m, k) if text.has("a") else (k, n) if text.has("b") else (m, n)
    rows, length = (height, width) if text.has("row") else (width, height)
    pointer, access = text.pointer(int(not stores)), describe(text, stores)
    strides, clear = text.register((*text.operands[2:], Immediate(length))[0]), None if stores else zeroes(text).compute

    def act(machine: Machine, warp: Warp, lanes: int) -> None:
        warp.meet(lanes)
        if len(partition(lanes, warp.registers[pointer.register], warp.registers[strides])) > 1:
            machine.log.report("divergence", [text.instruction], "the lanes give different operands")
        pitch = at(warp.registers[strides], 0) * bits // 8
        for row in range(rows):
            moved = pointer._replace(offset=pointer.offset + row * pitch)
            for slot in lane_slots(machine, warp, lanes, access, moved, length * bits // 8, 1):
                if pitch % min(length * bits // 8, CHUNK) and slot.memory.named:
                    machine.log.report("misaligned", [text.instruction], "the stride leaves the later rows misaligned")
                if stores and pitch < length * bits // 8 and slot.memory.named:
                    machine.log.report("data-race", [text.instruction], "the rows overlap")
                touch_as_lanes(machine, warp, slot)
        if clear:
            clear(warp, lanes)

    return whole_warp(text, act, full=True)


@lru_cache(maxsize=4096)
def _operand_spans(descriptor: int, width: int, rows: range, mn_major: bool, element: int, k_bytes: int) -> list[Span]:
    return spans_of(operand_chunks(descriptor, width, rows, mn_major=mn_major, element=element, k_bytes=k_bytes))


def read_operand(
    operation: Operation, access: Access, stream: int, cta: int, layout: tuple[int, int, range, bool, int, int]
) -> None:
    """`layout`: descriptor, swizzle, rows, whether it is MN-major, bytes of an element, bytes of K."""
    machine = operation.machine

    def spans() -> Iterator[Span]:
        anywhere = Pointer(0, 0, 0, "shared", frozenset(), False, access.instruction)
        listed = _operand_spans(*layout)
        regions = machine.world.launch.shared
        low = min([(layout[0] & 0x3FFF) << 4, *(start for start, _ in listed[:1])])
        if listed and not any(r.start <= low and listed[-1][1] <= r.start + r.size for r in regions):
            machine.log.report("out-of-bounds", [access.instruction], "an operand leaves its variable")
            listed = [span for span in listed if in_shared(machine, anywhere, span[0], span[1] - span[0])]
        yield from listed

    operation.touch(access, stream, machine.world.shared[cta], layout, spans())


def uniform(
    machine: Machine, warp: Warp, lanes: int, instruction: Instruction, registers: list[int]
) -> tuple[int, ...]:
    groups = partition(lanes, *(warp.registers[register] for register in registers))
    if len(groups) > 1:
        machine.log.report("divergence", [instruction], "the lanes give different operands")
    return groups[0][1]


def _warpgroup(machine: Machine, warp: Warp) -> list[Warp]:
    first = warp.rank - warp.rank % WARPGROUP
    return machine.warps_of(warp.cta)[first : first + WARPGROUP]


@decodes("wgmma.mma_async")
def multiply(text: Text) -> Op:
    instruction, sparse = text.instruction, text.has("sp")
    n = int(re.findall(r"m64n(\d+)k", instruction.opcode)[0])
    a_in_registers, can_transpose = isinstance(text.operands[1], Vector), text.modifiers[-1] in ("f16", "bf16")
    descriptors = [text.register(operand) for operand in text.operands[1 + a_in_registers : 3]]
    a_transposed = can_transpose and not a_in_registers and bool(immediate(text, -2))
    b_transposed = can_transpose and bool(immediate(text, -1))
    access, clear = Access(instruction, False, "wgmma", "async"), zeroes(text).compute

    def act(machine: Machine, warp: Warp, lanes: int) -> None:
        given, siblings = uniform(machine, warp, lanes, instruction, descriptors), _warpgroup(machine, warp)
        issued = [s.wgmmas[len(warp.wgmmas)] for s in siblings if len(s.wgmmas) > len(warp.wgmmas)]
        others = [i.mark.instruction for i in issued if (i.mark.instruction, i.descriptors) != (instruction, given)]
        if others or len(siblings) < WARPGROUP:
            machine.log.report("divergence", [instruction, *others], "the four warps do not run the same wgmma")
        operation, stream = Operation(machine, warp, lanes), machine.world.agent((warp.index, "wgmma"))
        if not a_in_registers:
            rows = range(16 * (warp.rank % WARPGROUP), 16 * (warp.rank % WARPGROUP + 1))
            read_operand(
                operation, access, stream, warp.cta, (given[0], SWIZZLES[given[0] >> 62], rows, a_transposed, 2, 32)
            )
        layout = given[-1], SWIZZLES[given[-1] >> 62], range(n), b_transposed, 2, 64 if sparse else 32
        read_operand(operation, access, stream, warp.cta, layout)
        history = operation.history.only(EXEC_ROWS)
        warp.update(lanes, lambda view: view.acquire(history))
        warp.wgmmas += (Issued(Mark(stream, 1, operation.time, instruction), given, history),)
        for lane in each(lanes) if machine.completion_pins else ():
            hold_back(machine, stream, 1, lane, operation.time, instruction)
        assert clear
        clear(warp, lanes)

    return whole_warp(text, act, full=True)


@decodes("wgmma.commit_group")
def commit_group(text: Text) -> Op:
    return whole_warp(text, lambda machine, warp, lanes: commit(warp, "wgmma", lanes), full=True)


@decodes("wgmma.wait_group")
def wait_group(text: Text) -> Op:
    newest = immediate(text, 0)

    def awaited(machine: Machine, warp: Warp, lanes: int) -> tuple[int, list[Warp]]:
        """How many of each warp's operations the wait covers, and those warps."""
        time, count = at(committed(warp, "wgmma", lanes, newest), lowest(lanes)), len(warp.wgmmas)
        while count and warp.wgmmas[count - 1].mark.time > time:
            count -= 1
        whole = machine.world.allows("wgmma-wait-covers-warpgroup")
        return count, [] if not count else _warpgroup(machine, warp) if whole else [warp]

    def act(machine: Machine, warp: Warp, lanes: int) -> bool:
        count, warps = awaited(machine, warp, lanes)
        if any(len(other.wgmmas) < count for other in warps):
            return False
        last = [other.wgmmas[count - 1] for other in warps]
        if any(in_flight(machine, issued.mark.first, ALL, issued.mark.time) for issued in last):
            return False
        warp.meet(lanes)
        for issued in last:
            message = issued.history.learn(issued.mark.first, 1, issued.mark.time)
            warp.update(lanes, lambda view: view.acquire(message))  # noqa: B023
        return True

    op = whole_warp(text, act, full=True)
    op.stuck = lambda machine, warp, lanes: ("divergence", [issued.mark.instruction for issued in warp.wgmmas[-8:]])
    return op
