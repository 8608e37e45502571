"""Loads, stores and atomics, and what strong ones release and acquire."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from fenceproof.oracles.interpret import clocks, floats, integers
from fenceproof.oracles.interpret.addressing import lane_slots, touch_as_lanes
from fenceproof.oracles.interpret.clocks import GPU, RELAXED_ROWS, Clock, Mark, View
from fenceproof.oracles.interpret.integers import ones, reader
from fenceproof.oracles.interpret.lanes import WARP, Value, apply, at, partition, per_lane, restrict
from fenceproof.oracles.interpret.lifetimes import not_before
from fenceproof.oracles.interpret.memory import CALL_PARAMS, Memory
from fenceproof.oracles.interpret.program import Op, Text, decodes
from fenceproof.oracles.interpret.shadow import Access, Piece, Slot
from fenceproof.oracles.interpret.state import Machine, Release, Signal, Warp, Written
from fenceproof.ptx.operands import names
from fenceproof.ptx.syntax import Operand, Vector

CHAIN_LIMIT = 8  # a longer chain of releases is joined


def describe(text: Text, writes: bool, data: Iterable[Operand] = (), *marks: str) -> Access:
    flow, atomic = text.program.flow, text.name in ("atom", "red")
    strong = atomic or text.has("relaxed", "acquire", "release", "volatile", "mmio")
    holds = {
        "volatile": text.has("volatile"),
        "spin": strong and text.name in ("ld", "atom") and flow.may_spin(text.instruction),
        "vector": strong and text.has("v2", "v4", "v8"),
        "nc": text.has("nc") or text.name == "ldu",
        "data": writes and not flow.from_inputs.isdisjoint(names(data)),
        "feeds wgmma": not writes and not flow.feeds_wgmma.isdisjoint(names(data)),
    }
    found = frozenset(mark for mark, true in holds.items() if true).union(marks)
    scope, element = (text.scope(GPU), text.bits() // 8) if strong else (None, 0)
    loads = flow.matrix_loads_behind(names(data)) if text.name == "stmatrix" else frozenset()
    return Access(text.instruction, writes, scope=scope, atomic=atomic, element=element, marks=found, follows=loads)


def write(machine: Machine, slot: Slot, piece: Piece, value: int, signal: Signal | None = None) -> None:
    memory, (lane, start, end) = slot.memory, piece
    size = end - start
    if machine.contents.write(memory, start, size, value):
        machine.stir(signals=signal is not None)
    if machine.history is not None and slot in machine.stamps:
        mark = Mark(slot.first, 1 << lane, machine.stamps[slot].time, slot.access.instruction)
        machine.history.setdefault((memory, start), []).append(Written(value & ones(8 * size), signal, mark))
    for word in range(start & ~3, start + size, 4) if signal or machine.signals else ():
        if signal:
            machine.signals[memory, word] = signal
        else:
            machine.signals.pop((memory, word), None)


def write_pieces(machine: Machine, slot: Slot, values: Value) -> None:
    """A weak store. The pieces of a lane take its value in order, low bits first."""
    if values == 0 and machine.contents.is_zero(slot.memory) and not machine.signals and machine.history is None:
        return
    used = [0] * WARP
    for lane, start, end in slot.pieces:
        write(machine, slot, (lane, start, end), at(values, lane) >> used[lane])
        used[lane] += 8 * (end - start)


def read_pieces(machine: Machine, slot: Slot) -> Value:
    if machine.contents.is_zero(slot.memory):
        return 0
    values, used = [0] * WARP, [0] * WARP
    for lane, start, end in slot.pieces:
        values[lane] |= machine.contents.read(slot.memory, start, end - start) << used[lane]
        used[lane] += 8 * (end - start)
    return per_lane(slot.lanes, values.__getitem__)


def pack(warp: Warp, registers: list[int], bits: int, lanes: int) -> Value:
    mask = ones(bits)
    values = [restrict(warp.registers[register], lanes) for register in registers]
    return apply(lambda *parts: sum([(part & mask) << bits * i for i, part in enumerate(parts)]), values, lanes)


def unpacker(text: Text, bits: int) -> Callable[[Warp, Value, int], None]:
    """Spreads loaded bits over the result registers, which may be wider than the type."""
    result = text.operands[0]
    items = result.items if isinstance(result, Vector) else (result,)
    number = reader(bits, text.types[-1][0] == "s")
    targets = [(text.register(item), bits * i, ones(max(bits, text.width(item)))) for i, item in enumerate(items)]

    def unpack(warp: Warp, loaded: Value, lanes: int) -> None:
        for register, shift, mask in targets:
            if isinstance(loaded, int):
                warp.set(register, number(loaded >> shift) & mask, lanes)
            else:
                warp.set(register, tuple([number(value >> shift) & mask for value in loaded]), lanes)

    return unpack


def _morally_strong(machine: Machine, signal: Signal, slot: Slot) -> bool:
    scopes = signal.slot.access.scope or 0, slot.access.scope or 0
    return min(scopes) >= machine.world.distance(signal.slot.cta, slot.cta)


def _acquire(machine: Machine, warp: Warp, slot: Slot, lanes: int, signal: Signal, text: Text) -> None:
    """`lanes` read what `signal` wrote."""
    world, linked = machine.world, _morally_strong(machine, signal, slot)
    acquires = text.has("acquire", "acq_rel")
    spins_on_cas = text.has("cas") and "spin" in slot.access.marks
    messages = [(release, release.message(), world.distance(release.cta, warp.cta)) for release in signal.releases]

    def change(view: View) -> View:
        for release, message, distance in messages:
            if not linked or release.scope < distance:
                view = view.acquire(message.only(RELAXED_ROWS))
            elif acquires and (slot.access.scope or 0) >= distance:
                view = view.acquire(message)
            else:
                rows = (*RELAXED_ROWS, clocks.IF_CAS_ACQUIRED) if spins_on_cas else RELAXED_ROWS
                view = view.acquire(message.only(rows)).observe(message, distance)
        for _, message, _ in messages[: None if linked else 1] if machine.sc_fences else ():
            row, causes = clocks.BEFORE_A_READ_VALUE, message.only((clocks.GLOBAL_WRITE,))
            view = view.acquire(causes.carry(clocks.GLOBAL_WRITE, [row]).only((row,)))
        if linked:
            view = view.knowing(view.clock.learn(world.agent(signal.chain), 1, signal.number))
        return view

    warp.update(lanes, change)


def _signal(machine: Machine, warp: Warp, slot: Slot, lane: int, start: int, time: int, text: Text) -> Signal:
    """What a strong write hands on: its own release, earlier fences, and the sequence that it continues."""
    ((_, view),) = warp.viewers(1 << lane)
    scope = (slot.access.scope or 0) if text.has("release", "acq_rel") else -1
    releases = [Release(warp.cta, scope, view.clock, (warp.first, 1 << lane, time, warp.copies))]
    fenced = enumerate(view.released)
    releases += (Release(warp.cta, s, c, (warp.first, 1 << lane, 0, warp.copies)) for s, c in fenced if c and s > scope)
    # A thread's strong write continues its own earlier releases of the word, and an atomic those of everybody.
    place = slot.memory, start & ~3
    releases += filter(None, (warp.releases.get((place, lane, wider)) for wider in range(scope + 1, GPU + 1)))
    if scope >= 0:
        warp.releases[place, lane, scope] = releases[0]
    chain, number = (slot, lane), machine.strong_writes.get(place, 0) + 1
    if slot.access.atomic and (last := machine.signals.get(place)):
        linked = _morally_strong(machine, last, slot)
        chain = last.chain if linked else chain
        releases += (release if linked else release._replace(scope=-1) for release in last.releases)
    if len(releases) > CHAIN_LIMIT + 4 * len(machine.ctas):
        sums: dict[tuple[int, int], Clock] = {}
        for release in releases[1:]:
            sums[release[:2]] = release.message().join(sums.get(release[:2]))
        releases[1:] = [Release(cta, reach, clock, None) for (cta, reach), clock in sums.items()]
    machine.strong_writes[place], machine.chains[slot, lane] = number, (chain, number)
    return Signal(slot, chain, number, tuple(releases))


def _visible(machine: Machine, warp: Warp, memory: Memory, piece: Piece) -> tuple[int, Signal | None] | None:
    """The write that a strong read sees: the latest, unless the witness names another. None if that is yet to come."""
    lane, start, size = piece[0], piece[1], piece[2] - piece[1]
    writes = machine.history.get((memory, start), []) if machine.history else []
    wanted = machine.reads_from.get(lane, len(writes))
    for number, later in enumerate(writes[wanted:], wanted + 1):  # a read cannot go behind a write that it follows
        ((_, view),) = warp.viewers(1 << lane)
        known = not not_before(view.clock, clocks.GLOBAL_WRITE, [later.mark], warp.first, 1 << lane)
        if known or view.clock.knows(clocks.BEFORE_EARLIER_SC, later.mark):
            wanted = number
    if wanted == len(writes):
        return machine.contents.read(memory, start, size), machine.signals.get((memory, start & ~3))
    if wanted > len(writes):
        return None
    return writes[wanted - 1][:2] if wanted else (machine.world.contents.read(memory, start, size), None)


def _strong_load(machine: Machine, warp: Warp, slot: Slot, text: Text) -> Value | None:
    seen = {piece[0]: _visible(machine, warp, slot.memory, piece) for piece in slot.pieces}
    if None in seen.values():
        return None
    values = [0] * WARP
    readers: dict[int, tuple[Signal, int]] = {}
    for lane, (value, signal) in ((lane, write) for lane, write in seen.items() if write):
        values[lane] = value
        if signal:
            readers[id(signal)] = signal, readers.get(id(signal), (signal, 0))[1] | 1 << lane
    touch_as_lanes(machine, warp, slot)
    for signal, lanes in readers.values():
        _acquire(machine, warp, slot, lanes, signal, text)
    return per_lane(slot.lanes, values.__getitem__)


@decodes("ld", "ldu")
def load(text: Text) -> Op:
    result, bits, pointer = text.operands[0], text.bits(), text.pointer(1)
    items = result.items if isinstance(result, Vector) else (result,)
    unused = not all(text.program.flow.used.intersection(names([item])) for item in items) and len(items) > 1
    access = describe(text, False, [result], *["unused"] * unused)
    size, unpack = len(items) * bits // 8, unpacker(text, bits)
    # Elements that nothing uses may be uninitialized, so the others are checked one by one.
    elements = [
        (describe(text, False, [item]), pointer._replace(offset=pointer.offset + i * bits // 8))
        for i, item in enumerate(items)
        if unused and access.scope is None and text.program.flow.used.intersection(names([item]))
    ]

    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        for part, address in elements:
            for slot in lane_slots(machine, warp, lanes, part, address, bits // 8, 1):
                touch_as_lanes(machine, warp, slot)
        for slot in lane_slots(machine, warp, lanes, access, pointer, size):
            if access.scope is None:
                touch_as_lanes(machine, warp, slot)
            loaded = read_pieces(machine, slot) if access.scope is None else _strong_load(machine, warp, slot, text)
            if loaded is None:
                return 0
            unpack(warp, loaded, slot.lanes)
        return lanes

    def from_params(machine: Machine, warp: Warp, lanes: int) -> int:
        address = pointer.read(warp)
        if not isinstance(address, int) or address >= CALL_PARAMS:
            return run(machine, warp, lanes)
        unpack(warp, machine.contents.read(machine.world.params, address, size), lanes)
        return lanes

    if pointer.space.startswith("param"):
        return Op(run=from_params)
    strong = access.scope is not None
    asks = pointer.read if strong else None
    return Op(run=run, shared=strong, polls=pointer.read if "spin" in access.marks else None, asks=asks)


@decodes("st")
def store(text: Text) -> Op:
    pointer, bits, sources = text.pointer(0), text.bits(), text.registers(text.operands[1], text.types[-1])
    access, size = describe(text, True, text.operands[1:2]), len(sources) * bits // 8

    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        values = pack(warp, sources, bits, lanes)
        for slot in lane_slots(machine, warp, lanes, access, pointer, size):
            touch_as_lanes(machine, warp, slot, values)
            if access.scope is None:
                write_pieces(machine, slot, values)
                continue
            time = warp.tick(slot.lanes)
            for lane, start, _ in slot.pieces:
                signal = _signal(machine, warp, slot, lane, start, time, text)
                write(machine, slot, (lane, start, start + size), at(values, lane), signal)
        return lanes

    return Op(run=run, shared=access.scope is not None)


@decodes("st.bulk")
def clear_bytes(text: Text) -> Op:
    pointer, amount, access = text.pointer(0), text.register(text.operands[1]), Access(text.instruction, True)

    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        for group, (size,) in partition(lanes, warp.registers[amount]):
            if size % 8:
                machine.log.report("misaligned", [text.instruction], f"the size {size} is no multiple of 8")
            for slot in lane_slots(machine, warp, group, access, pointer, size, 8) if size else ():
                touch_as_lanes(machine, warp, slot, 0)
                write_pieces(machine, slot, 0)
        return lanes

    return Op(run=run)


def atomic_update(text: Text) -> integers.Function:
    """From the old value and the operands to the new value."""
    type, bits = text.types[-1], text.bits()
    special: dict[str, integers.Function] = {
        "exch": lambda old, a: a,
        "cas": lambda old, a, b: b if old == a & ones(bits) else old,
        "inc": lambda old, a: 0 if old >= a & ones(bits) else old + 1,
        "dec": lambda old, a: a if old == 0 or old > a & ones(bits) else old - 1,
    }
    name = next((m for m in text.modifiers if m in (*special, "add", "min", "max", *integers.LOGIC)), "")
    if "f" in type:
        return (type in floats.FLOAT_TYPES and floats.float_function(name, type)) or (lambda old, a: 0)
    return special.get(name) or integers.integer_function(name, (), bits, type[0] == "s") or special[name]


@decodes("atom", "red")
def atomic(text: Text) -> Op:
    returns = text.name == "atom"
    pointer, update = text.pointer(int(returns)), atomic_update(text)
    operands = [text.registers(x, text.types[-1]) for x in text.operands[returns + 1 :][: 1 + text.has("cas")]]
    only_stores = text.has("exch") and text.program.flow.used.isdisjoint(names(text.operands[:1]))
    bits, count, access = text.bits(), len(operands[0]), describe(text, True, (), *["unused"] * only_stores)
    unpack = unpacker(text, bits) if returns else None
    size = count * bits // 8

    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        slots = lane_slots(machine, warp, lanes, access, pointer, size)
        if any(not _visible(machine, warp, slot.memory, slot.pieces[0]) for slot in slots):
            return 0
        old = [0] * WARP
        for slot in slots:
            touch_as_lanes(machine, warp, slot)
            time = warp.now(slot.lanes)
            for lane, start, _ in slot.pieces:
                old[lane] = machine.contents.read(slot.memory, start, size)
                last = machine.signals.get((slot.memory, start & ~3))
                if last and returns:
                    _acquire(machine, warp, slot, 1 << lane, last, text)
                new = 0
                for i in range(count):
                    given = (at(warp.registers[registers[i]], lane) for registers in operands)
                    new |= (update(old[lane] >> bits * i & ones(bits), *given) & ones(bits)) << bits * i
                write(
                    machine,
                    slot,
                    (lane, start, start + size),
                    new,
                    _signal(machine, warp, slot, lane, start, time, text),
                )
            warp.tick(slot.lanes)
        if unpack:
            unpack(warp, per_lane(lanes, old.__getitem__), lanes)
        return lanes

    return Op(
        run=run,
        shared=True,
        polls=pointer.read if "spin" in access.marks else None,
        asks=pointer.read if returns else None,
    )
