"""Bulk and tensor copies. Data moves at the issue; only a race could tell."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import partial

from fenceproof.oracles.interpret import clocks
from fenceproof.oracles.interpret.addressing import Operation, locate
from fenceproof.oracles.interpret.clocks import GPU, Mark
from fenceproof.oracles.interpret.footprints import Span, box_in_shared
from fenceproof.oracles.interpret.integers import WORD, reader
from fenceproof.oracles.interpret.lanes import at, each
from fenceproof.oracles.interpret.lifetimes import keep_alive
from fenceproof.oracles.interpret.memory import Memory
from fenceproof.oracles.interpret.phases import Place
from fenceproof.oracles.interpret.program import Op, Text, decodes
from fenceproof.oracles.interpret.races import version
from fenceproof.oracles.interpret.shadow import Access
from fenceproof.oracles.interpret.state import Flight, Machine, Warp
from fenceproof.oracles.interpret.steps.copies import commit, committed, hold_back, immediate, in_flight
from fenceproof.oracles.interpret.steps.mbarriers import barrier_at
from fenceproof.oracles.interpret.steps.tensormaps import read_map
from fenceproof.ptx.syntax import Address, Instruction


def each_lane(issue: Callable[[Operation, int], None]) -> Op:
    """Every executing thread starts an operation of its own."""

    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        for lane in each(lanes):
            issue(Operation(machine, warp, 1 << lane), lane)
        return lanes

    return Op(run=run)


def lazily(spans: Callable[[], list[Span]]) -> Iterator[Span]:
    yield from spans()


def destinations(operation: Operation, instruction: Instruction, mask: int) -> list[int]:
    cluster = operation.machine.world.cluster_of(operation.warp.cta)
    if mask >> len(cluster):
        operation.machine.log.report("out-of-bounds", [instruction], f"the mask {mask:#x} leaves the cluster")
    return [cta for rank, cta in enumerate(cluster) if mask >> rank & 1]


def signal(operation: Operation, instruction: Instruction, stream: int, barrier: Place, size: int | None) -> None:
    """Completes on `barrier`, with `size` bytes or else with an arrival."""
    machine, warp = operation.machine, operation.warp
    if barrier[0] != warp.cta:
        keep_alive(machine, barrier[0], warp.cta, Mark(stream, 1, operation.time, instruction), operation.history)
    pin, identity = machine.completion_pins.get(operation.issuer - warp.first, -1), (machine.identity, barrier)
    machine.flights += (
        Flight(stream, 1, operation.time, instruction, barrier, size, operation.history, identity, pin),
    )


def _check_init_fence(operation: Operation, text: Text, place: Place) -> None:
    barrier, history = operation.machine.ctas[place[0]].barriers.get(place[1]), operation.history
    if barrier and not any(
        history.knows(row, barrier.init) for row in (clocks.INIT_FENCED, clocks.shared_bridge(place[0]))
    ):
        rule = "init-unfenced-cluster-copy" if text.spaces[0] == "shared::cluster" else "init-unfenced-cta-copy"
        sites = [text.instruction, barrier.init.instruction]
        operation.machine.log.report("barrier-init", sites, "no fence follows the mbarrier's init", rule)


class _Copy:
    def __init__(self, text: Text) -> None:
        self.text, instruction = text, text.instruction
        self.is_tensor, self.is_store = text.has("tensor"), text.spaces[0] == "global"
        if text.has("cp_mask"):
            raise text.unknown()
        spaces = ["generic" if self.is_tensor and space == "global" else space for space in text.spaces]
        self.target, self.source = text.pointer(0, spaces[0]), text.pointer(1, spaces[1])
        position = 2 if self.is_tensor else 3
        if self.is_tensor:
            box = text.operands[not self.is_store]
            assert isinstance(box, Address)
            self.amounts = [register for part in box.rest for register in text.registers(part)]
        else:
            self.amounts = [text.register(text.operands[2])]
        self.barrier = None if self.is_store else text.pointer(position, spaces[0])
        self.im2col = any(modifier.startswith("im2col") for modifier in text.modifiers)
        if self.im2col and not self.is_store:
            self.amounts += text.registers(text.operands[position + 1])
        self.mask = text.register(text.operands[position + 1 + self.im2col]) if text.has("multicast::cluster") else None
        self.reduces = text.has("reduce")
        unit = "bulk store" if self.is_store else "bulk"
        self.reads = Access(instruction, False, unit, "async")
        self.writes = Access(instruction, True, unit, "async", GPU if self.reduces else None, self.reduces)
        self.map_read = Access(instruction, False, unit, "tensormap")

    def issue(self, operation: Operation, lane: int) -> None:
        machine, warp, instruction = operation.machine, operation.warp, self.text.instruction
        warp.bulk_issuers |= 1 << lane
        amounts = [at(warp.registers[register], lane) & WORD for register in self.amounts]
        target, source = at(self.target.read(warp), lane), at(self.source.read(warp), lane)
        read_stream, write_stream = (machine.world.agent((operation.issuer, end)) for end in ("read", "written"))
        if self.barrier is None:
            hold_back(machine, read_stream, 1, lane, operation.time, instruction)
            self._transfer(operation, amounts, target, source, None, (read_stream, write_stream))
            return
        barrier = barrier_at(machine, warp, self.barrier, at(self.barrier.read(warp), lane))
        if barrier is None:
            return
        owners: list[int | None] = [None]
        if self.mask is not None:
            owners = [*destinations(operation, instruction, at(warp.registers[self.mask], lane) & 0xFFFF)]
        for owner in owners:
            stream = machine.world.agent((operation.issuer, instruction, target, barrier, owner))
            moved = self._transfer(operation, amounts, target, source, owner, (stream, stream))
            if moved is None:
                continue
            owner, size = moved
            paired = self.text.has("cta_group::2")
            home = barrier[0] if self.mask is None else owner & ~1 | barrier[0] & 1 if paired else owner
            if home | paired != owner | paired or (self.source.space.startswith("shared") and owner == warp.cta):
                machine.log.report("out-of-bounds", [instruction], "the copy or its mbarrier is in the wrong CTA")
            _check_init_fence(operation, self.text, (home, barrier[1]))
            signal(operation, instruction, stream, (home, barrier[1]), size)

    def _transfer(
        self, operation: Operation, amounts: list[int], to: int, start: int, owner: int | None, streams: tuple[int, int]
    ) -> tuple[int, int] | None:
        """Gives the CTA that receives the bytes, and their number."""
        machine, warp = operation.machine, operation.warp
        if self.is_tensor:
            return self._transfer_box(
                operation, amounts, *((start, to) if self.is_store else (to, start)), owner, streams
            )
        (size,) = amounts
        if size % 16:
            machine.log.report("misaligned", [self.text.instruction], f"the size {size} is no multiple of 16")
        target, source = (
            locate(machine, warp, self.target, to, size, 16),
            locate(machine, warp, self.source, start, size, 16),
        )
        if not target or not source:
            return None
        memory = target[0] if owner is None else machine.world.shared[owner]
        size = min(size, 1 << 20)
        read = operation.touch(self.reads, streams[0], source[0], (source[1], size), [(source[1], source[1] + size)])
        origin = None if self.reduces else (source[0], source[1] - target[1], version(machine, read))
        operation.touch(self.writes, streams[1], memory, (target[1], size), [(target[1], target[1] + size)], origin)
        if not self.reduces:
            machine.contents.move(memory, target[1], *source, size)
        return memory.cta, size

    def _transfer_box(
        self,
        operation: Operation,
        amounts: list[int],
        tile: int,
        where: int,
        owner: int | None,
        streams: tuple[int, int],
    ) -> tuple[int, int] | None:
        machine, text = operation.machine, self.text
        in_shared, to_map = (self.source, self.target) if self.is_store else (self.target, self.source)
        ends = streams[0], machine.world.agent((operation.issuer, "read"))
        tensor = read_map(operation, self.map_read, to_map, where, ends)
        corner = tuple(map(reader(32, True), amounts))
        if self.im2col:  # the box has channels and pixels; where the pixels lie in the tensor is not modelled
            corner = corner[0], hash(corner[1:]) % 2**16 * 1024
        corners = [(corner[0], row) for row in corner[1:]] if text.has("tile::gather4", "tile::scatter4") else [corner]
        if self.is_store and min(corner) < 0:
            machine.log.report("out-of-bounds", [text.instruction], "a tensor store has a negative coordinate")
        if corner[0] * tensor.element % 16:
            machine.log.report("misaligned", [text.instruction], "the box does not start at a multiple of 16 bytes")
        if len(corners[0]) != tensor.rank:
            machine.log.report("out-of-bounds", [text.instruction], "the map has another number of dimensions")
            return None
        size = tensor.box_bytes * len(corners)
        if not (place := locate(machine, operation.warp, in_shared, tile, size, 128)):
            return None
        shared, (memory, base) = (
            place[0] if owner is None else machine.world.shared[owner],
            machine.world.buffer_at(tensor.address),
        )
        layout = place[1], size, tensor.swizzle, tensor.row_bytes
        near = shared, layout, lazily(partial(box_in_shared, *layout))
        far = memory, (tensor, corner), ((base + a, base + b) for c in corners for a, b in tensor.box_in_global(c))
        sides: list[tuple[Memory, Hashable, Iterator[Span]]] = [near, far]
        source, target = sides if self.is_store else sides[::-1]
        read = operation.touch(self.reads, streams[0], *source)
        origin = None if self.reduces else (tensor, corner, tile, version(machine, read))
        operation.touch(self.writes, streams[1], *target, origin)
        if not self.is_store:
            machine.contents.clear(shared, place[1], size)
        return shared.cta, size * (tensor.padded_bits or 8) // 8


@decodes("cp.async.bulk", "cp.reduce.async.bulk")
def copy(text: Text) -> Op:
    return each_lane(_Copy(text).issue)


@decodes("cp.async.bulk.commit_group")
def commit_group(text: Text) -> Op:
    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        if lanes & warp.bulk_issuers:
            commit(warp, "bulk", lanes & warp.bulk_issuers)
        return lanes

    return Op(run=run)


@decodes("cp.async.bulk.wait_group")
def wait_group(text: Text) -> Op:
    newest, ends = immediate(text, 0), ("read",) if text.has("read") else ("read", "written")

    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        done = lanes
        for lane in each(lanes & warp.bulk_issuers):
            time = at(committed(warp, "bulk", 1 << lane, newest), lane)
            streams = [machine.world.agent((warp.first + lane, end)) for end in ends]
            if in_flight(machine, streams[0], 1, time):
                done &= ~(1 << lane)
                continue
            for stream in streams if time else ():
                warp.update(1 << lane, lambda view: view.knowing(view.clock.learn(stream, 1, time)))  # noqa: B023
        return done

    return Op(run=run)
