"""`cp.async`, and the groups in which it and other asynchronous operations are awaited."""

from __future__ import annotations

from fenceproof.oracles.interpret import phases
from fenceproof.oracles.interpret.addressing import lane_slots, touch_as_lanes
from fenceproof.oracles.interpret.clocks import RELAXED_ROWS
from fenceproof.oracles.interpret.integers import WORD
from fenceproof.oracles.interpret.lanes import WARP, Value, at, each, partition, per_lane, restrict
from fenceproof.oracles.interpret.program import Op, Text, decodes
from fenceproof.oracles.interpret.races import version
from fenceproof.oracles.interpret.shadow import Access
from fenceproof.oracles.interpret.state import Flight, Machine, Warp
from fenceproof.oracles.interpret.steps.mbarriers import barrier_at, events
from fenceproof.ptx.syntax import Immediate, Instruction

KEPT_GROUPS = 64


def immediate(text: Text, position: int) -> int:
    operand = text.operands[position]
    if not isinstance(operand, Immediate):
        raise text.unknown()
    return operand.value


def commit(warp: Warp, kind: str, lanes: int) -> None:
    time = warp.tick(lanes)
    for lane in each(lanes):
        warp.groups[kind, lane] = (*warp.groups.get((kind, lane), ())[-KEPT_GROUPS:], time)


def committed(warp: Warp, kind: str, lanes: int, newest: int) -> Value:
    """For each lane, the time up to which its operations are in groups other than the `newest`."""

    def bound(lane: int) -> int:
        times = warp.groups.get((kind, lane), ())
        return times[-1 - newest] if len(times) > newest else 0

    return per_lane(lanes, bound)


def hold_back(machine: Machine, stream: int, lanes: int, lane: int, time: int, instruction: Instruction) -> None:
    """An operation that signals no barrier is complete at once, unless the witness gives its completion a turn."""
    if lane in machine.completion_pins:
        machine.flights += (Flight(stream, lanes, time, instruction, pin=machine.completion_pins[lane]),)


def in_flight(machine: Machine, stream: int, lanes: int, time: int) -> bool:
    return any(f.stream == stream and f.lanes & lanes and f.time <= time and not f.barrier for f in machine.flights)


@decodes("cp.async")
def copy(text: Text) -> Op:
    instruction, size = text.instruction, immediate(text, 2)
    target, source = text.pointer(0, text.spaces[0]), text.pointer(1, "global")
    extra = text.operands[3 : len(text.operands) - text.has("L2::cache_hint")]
    ignores = text.predicate(extra[0]) if extra and text.width(extra[0]) == 1 else None
    amounts = text.register(extra[0] if extra and not ignores else Immediate(size))
    writes, reads = Access(instruction, True, "cp.async"), Access(instruction, False, "cp.async")

    def note_skipped(machine: Machine, warp: Warp, lanes: int) -> None:
        addresses = target.read(warp)
        for lane in each(lanes):
            machine.ctas[warp.cta].skipped |= (1 << size) - 1 << at(addresses, lane) % (1 << 18)

    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        sources, contents, ignored = (
            restrict(source.read(warp), lanes),
            machine.contents,
            ignores(warp) if ignores else 0,
        )
        lengths = per_lane(lanes, lambda lane: 0 if ignored >> lane & 1 else at(warp.registers[amounts], lane) & WORD)
        time, rewritten = warp.now(lanes), False
        data: dict[int, int] = {}
        for group, (length,) in partition(lanes, lengths):
            if length > size:
                machine.log.report("out-of-bounds", [instruction], f"src-size {length} exceeds the copy's {size}")
            for slot in lane_slots(machine, warp, group, reads, source, min(length, size), size) if length else ():
                touch_as_lanes(machine, warp, slot)
                rewritten |= bool(version(machine, slot))
                if not contents.is_zero(slot.memory):
                    data |= {lane: contents.read(slot.memory, start, end - start) for lane, start, end in slot.pieces}
        for slot in lane_slots(machine, warp, lanes, writes, target, size):
            touch_as_lanes(machine, warp, slot, None if rewritten else sources)
            for lane, start, _ in slot.pieces if data or not contents.is_zero(slot.memory) else ():
                contents.write(slot.memory, start, size, data.get(lane, 0))
        for lane in each(lanes) if machine.completion_pins else ():
            hold_back(machine, warp.copies or 0, 1 << lane, lane, time, instruction)
        return lanes

    return Op(run=run, skipped=note_skipped)


@decodes("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all")
def groups(text: Text) -> list[Op]:
    newest = immediate(text, 0) if text.has("wait_group") else 0

    def close(machine: Machine, warp: Warp, lanes: int) -> int:
        commit(warp, "cp.async", lanes)
        return lanes

    def wait(machine: Machine, warp: Warp, lanes: int) -> int:
        done = 0
        for group, (time,) in partition(lanes, committed(warp, "cp.async", lanes, newest)):
            if not in_flight(machine, warp.copies or 0, group, time):
                warp.update(group, lambda view: view.knowing(view.clock.learn(WARP, group, time)))  # noqa: B023
                done |= group
        return done

    return [Op(run=close)] * (not text.has("wait_group")) + [Op(run=wait)] * (not text.has("commit_group"))


@decodes("cp.async.mbarrier.arrive")
def arrive_when_done(text: Text) -> Op:
    pointer, instruction = text.pointer(0), text.instruction

    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        addresses, time = pointer.read(warp), warp.now(lanes)
        for lane in each(lanes):
            if not (place := barrier_at(machine, warp, pointer, at(addresses, lane), own=True)):
                continue
            (event,) = events(machine, warp, 1 << lane, instruction)
            history = warp.publish(1 << lane, time)
            if not text.has("noinc") and (barrier := phases.find(machine, place, event)):
                messages = history.only(RELAXED_ROWS), None
                phases.count(machine, place, barrier, event, messages, arrivals=-1, announces=True)
            identity, pin = (machine.identity, "lands"), machine.completion_pins.get(lane, -1)
            flight = Flight(warp.copies or 0, 1 << lane, time, instruction, place, None, history, identity, pin)
            machine.flights += (flight,)
        warp.copies_signalled = max(warp.copies_signalled, warp.tick(lanes))
        return lanes

    return Op(run=run, shared=not text.has("noinc"))
