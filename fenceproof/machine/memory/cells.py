"""The values that memory holds, as far as they decide synchronization or addresses."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from fenceproof.analyze import Precision
from fenceproof.analyze.flow import Node
from fenceproof.analyze.kernel import Kernel
from fenceproof.isa.effects import Access, AsyncStore, Scope, Wait
from fenceproof.launch.params import TENSOR_MAP_BYTES
from fenceproof.launch.types import Buffer
from fenceproof.machine.memory.places import Place
from fenceproof.machine.run import Run
from fenceproof.machine.state.footprints import Region, Token
from fenceproof.machine.state.inputs import Inputs, Memory
from fenceproof.machine.state.tables import FlagWrite, Location, State
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.counts import gathered, has_counts
from fenceproof.terms.rewrite import at_thread, members, partition, truth_of_mask
from fenceproof.terms.term import Term, Value, is_data, is_varying, per_thread, size_of, symbols_of

MOST_WORK = 30_000  # atoms times threads, beyond which a value is not split by thread

COPIED = "the data of a copy"  # named by their source, which may have changed by the time that they are read
CELLS_IN_A_STEP = 32  # that count as one, in `Run.work`
_SCANNED_IN_A_STEP = 512
LARGEST_CELL = 16  # bytes
_MOST_CASES, _MOST_TERMS = 256, 8  # of a value that is put together thread by thread; at first, symbolic ones


def read(state: State, region: Region, offset: int, size: int) -> Value | None:
    """As an unsigned number; None if some byte is not known."""
    if not state.cells:
        return None
    total: Value = 0
    at = offset
    while at < offset + size:
        start = next((s for s in range(at, at - LARGEST_CELL, -1) if (region, s) in state.cells), None)
        if start is None or start + (cell := state.cells[region, start])[0] <= at:
            return None
        taken = min(offset + size, start + cell[0]) - at
        piece = t.unsigned(t.div(cell[1], 1 << 8 * (at - start)), 8 * taken)
        total, at = t.add(total, t.scale(piece, 1 << 8 * (at - offset))), at + taken
    return total


def _cells_near(state: State, token: Token) -> list[Location]:
    if token.bits.bit_count() + LARGEST_CELL * len(token.shape.runs) > LARGEST_CELL * len(state.cells):
        return [at for at in state.cells if token.low - LARGEST_CELL < at[1] < token.high]
    near = {token.base + at for start, end in token.shape.runs for at in range(start - LARGEST_CELL + 1, end)}
    return [at for at in state.cells if at[1] in near]


def clobber(turn: Turn, token: Token) -> None:
    """Forgets what a write may have changed. It is also what makes a flag start over."""
    state = turn.state
    turn.run.work += len(state.cells) // _SCANNED_IN_A_STEP

    def hit(region: Region, offset: int, size: int) -> int:
        near = token.low - size < offset < token.high and region == token.region
        return token.shape.bytes_at(offset - token.base, size) if near else 0

    for region, offset in _cells_near(state, token):
        size, value = state.cells[region, offset]
        if changed := hit(region, offset, size):
            del state.cells[region, offset]
            for index in range(size) if changed.bit_count() < size else ():
                if not changed >> index & 1:
                    state.cells[region, offset + index] = 1, t.unsigned(t.div(value, 1 << 8 * index), 8)
    for counter in [counter for counter in state.counters.values() if counter.location and hit(*counter.location, 4)]:
        del state.counters[counter.number]
    is_flag = turn.node in turn.run.program.slice.flags
    for (region, offset), history in state.flags.items():
        size = turn.run.met.flag_sizes[region, offset]
        if hit(region, offset, size) and not (is_flag and token.how.width == size):
            state.flags[region, offset] = (*history, FlagWrite((), -1, Scope.NONE, ()))
    if isinstance(owner := token.region.owner, int) and (held := state.tmem.get(owner)):
        state.tmem[owner] = held._replace(slots=frozenset(at for at in held.slots if not hit(token.region, at, 4)))
    if turn.node.name != "tensormap.replace":
        for location in [location for location in state.maps if hit(*location, TENSOR_MAP_BYTES)]:
            del state.maps[location]


def store(turn: Turn, place: Place, size: int, values: list[Value]) -> None:
    """Keeps the values of a write, if some read needs them and no other write may come last."""
    if turn.node not in turn.run.precision.stored or not place.sure or turn.contested:
        return
    for index, value in enumerate(values):
        spots, value = partition(t.add(place.offsets, index * size), place.lanes), turn.run.exchanged(value)
        if (
            turn.run.patience == 1
            and not has_counts(value)
            and len(spots) > _MOST_TERMS
            and is_data(value)
            and turn.node not in turn.run.precision.repeated
        ):
            turn.run.blame.has_blurred = True
            continue
        if size_of(value) * place.lanes.bit_count() > MOST_WORK:
            continue  # a read of these bytes then gets an unknown value
        turn.run.work += len(spots) // CELLS_IN_A_STEP
        for offset, writers in spots.items():
            assert isinstance(offset, int)
            if len(written := partition(value, writers)) == 1:
                turn.state.cells[place.region, offset] = size, next(iter(written))


class Update(NamedTuple):
    results: Value
    cells: dict[Location, tuple[int, Value]]
    is_guess: bool  # some of the old values were not known


def update(turn: Turn, effect: Access, place: Place) -> Update | None:
    """An atomic of a concrete run, lane after lane. None if nobody needs its values."""
    run, size = turn.run, effect.element
    if turn.node not in run.precision.stored and any(map(turn.is_used, effect.results)):
        run.wish(Precision(stored={turn.node}), insists=False)
    if turn.node not in run.precision.stored or effect.elements > 1 or effect.update is None:
        return None
    results, changed = [0] * run.threads, dict[Location, tuple[int, Value]]()
    is_guess, run.work = False, run.work + place.lanes.bit_count() // CELLS_IN_A_STEP
    for offset, lanes in partition(place.offsets, place.lanes).items():
        assert isinstance(offset, int)
        is_guess |= (held := read(turn.state, place.region, offset, size)) is None
        held = held or 0
        for lane in members(lanes):
            results[lane] = held if isinstance(held, int) else 0
            operands = (at_thread(turn.values[slot], lane) for slot in effect.values)
            held = t.unsigned(effect.update(results[lane], *operands), 8 * size)
        changed[place.region, offset] = size, held
    return Update(per_thread(results), changed, is_guess)


def only_adds(run: Run, node: Node) -> bool:
    """An atomic whose result nobody reads. Such ones leave the same sum in any order."""
    effect, used = node.effect, run.kernel.flow.used
    return type(effect) is Access and effect.update is t.add and used.isdisjoint(filter(None, effect.results))


def fills_bins(run: Run, node: Node) -> bool:
    """Whether all atomics on its array are such."""
    adds = run.adds_beside(node)
    return bool(adds) and not run.tracing and all(only_adds(run, add) for add in adds)


def sums(turn: Turn, effect: Access, place: Place) -> dict[Location, tuple[int, Value]]:
    """What such an atomic leaves in the shared words whose values are known and needed."""
    run, size, found = turn.run, effect.element, {}
    is_followed = turn.node in run.precision.stored and place.sure and place.region.space == "shared"
    if is_followed and effect.elements == 1 and not turn.stands_for_many and only_adds(run, turn.node):
        for offset, lanes in partition(place.offsets, place.lanes).items():
            assert isinstance(offset, int)
            if (held := read(turn.state, place.region, offset, size)) is not None:
                addends = (at_thread(turn.values[effect.values[0]], lane) for lane in members(lanes))
                found[place.region, offset] = size, t.unsigned(reduce(t.add, addends, held), 8 * size)
    return found


def at_launch(inputs: Inputs, memory: Memory | None, address: Value, size: int) -> Value:
    """What global or constant memory holds before the kernel writes it."""
    buffer = memory.contents if memory else None
    if memory and isinstance(buffer, Buffer):
        offset = t.sub(address, memory.start)
        if isinstance(offset, int):
            words = [buffer.words.get(at - at % 4) for at in range(offset, offset + size)]
            content = [
                buffer.fill if word is None else word >> 8 * ((offset + i) % 4) & 255 for i, word in enumerate(words)
            ]
            if None not in content:
                return sum((byte or 0) << 8 * index for index, byte in enumerate(content))
        elif buffer.fill is not None and not buffer.words:
            return int.from_bytes(bytes([buffer.fill]) * size, "little")
    if inputs.sample:
        return inputs.draw(memory, address, size)
    return inputs.loaded(memory, address, size)


def load(turn: Turn, token: Token, memory: Memory | None, offsets: Value, lanes: int, size: int) -> Value:
    """What the threads of a checked read get from bytes at these concrete offsets."""
    run, state, region = turn.run, turn.state, token.region
    if memory and memory.origin in run.kernel.guarded and not run.tracing:
        return turn.fresh(8 * size, run.thread_ids)  # a CTA that is not being run may have had its turn there
    if memory and run.tokens[memory.key, "written"] & ~run.tokens[region]:
        # A write at an offset that is not known may have come to these bytes.
        run.blame.guessed.add(memory.key)
        return turn.fresh(8 * size, offsets if token.how.sure else run.thread_ids)
    if memory and run.inputs.sample:
        run.inputs.draws.add((memory.key, t.add(region.shift, offsets)))
    spots = partition(offsets, lanes)
    run.work += len(spots) // CELLS_IN_A_STEP
    for counter in list(state.counters.values()) if token.how.sure else ():
        if (at := counter.location) and at[0] == region and token.bytes_from(at[1]) & 15:
            state.cells[at], state.counters[counter.number] = (4, counter.end), counter._replace(location=None)
    found = {
        offset: read(state, region, offset, size) if isinstance(offset, int) and not turn.vague_address else None
        for offset in spots
    }
    if any(symbol.op == "opaque" and symbol.name[0] == COPIED for symbol in symbols_of(filter(None, found.values()))):
        return turn.fresh(8 * size, offsets)
    if None in found.values():
        writers = ask_for_stores(turn, token, len(spots))
        for offset in [offset for offset, value in found.items() if value is None]:
            assert isinstance(offset, int)
            if memory and token.how.sure and not any(w.bytes_from(offset) & (1 << size) - 1 for w in writers):
                found[offset] = at_launch(run.inputs, memory, t.add(memory.start, t.add(region.shift, offset)), size)
            elif run.inputs.sample:
                found[offset] = 0
            elif len(spots) == 1 and not turn.vague_address:
                # Everyone who reads these bytes until the next write must get the same.
                found[offset] = unknown = turn.fresh(8 * size, 0)
                if all((region, at) not in state.cells for at in range(offset - LARGEST_CELL + 1, offset + size)):
                    state.cells[region, offset] = size, unknown
            elif turn.vague_address:
                is_one_word = run.inputs.cluster_size == 1 and not is_varying(turn.vague_address[0])
                return turn.fresh(8 * size, 0 if is_one_word else run.thread_ids)
            else:
                return turn.fresh(8 * size, offsets)
    if run.patience == 1 and sum(isinstance(v, Term) and not has_counts(v) for v in set(found.values())) > _MOST_TERMS:
        run.blame.has_blurred = True
        return turn.fresh(8 * size, offsets)
    parts = [(spots[offset], value) for offset, value in found.items() if value is not None]
    return gathered(by_thread(run.threads, parts), run.threads)


def ask_for_stores(turn: Turn, read: Token, spots: int) -> list[Token]:
    """Gives the writes that a read of unknown bytes may see, and wishes to follow their values."""
    run, is_concrete = turn.run, bool(turn.run.inputs.sample)
    writers = list(run.tokens.each(run.tokens.conflicts(read) & run.tokens["write"] & turn.state.cause.tokens()))
    plain = {node for writer in writers for node in writer.nodes if _stores_values(node.effect, is_concrete)}
    plain |= {node for writer in writers for node in writer.nodes if writer.how.sure and only_adds(run, node)}
    binned = {node for writer in writers for node in writer.nodes if not writer.how.sure and fills_bins(run, node)}
    run.blame.could_count |= bool(binned)
    plain = plain.union(*map(run.adds_beside, binned))
    plain -= run.precision.stored | run.program.slice.flags
    if plain and not turn.vague_address and (spots <= _MOST_CASES or is_concrete or _adds_to_count(turn)):
        run.wish(Precision(stored=plain), insists=read.how.sure and _needs_values(turn, plain, spots))
    return writers


def _adds_to_count(turn: Turn) -> bool:
    readers = turn.run.kernel.flow.readers
    users = (user for slot in turn.node.writes for user in readers.get(slot, ()))
    return turn.run.precision.counts and any(user.name in ("add", "sub", "mad", "shl") for user in users)


def _needs_values(turn: Turn, stores: set[Node], spots: int) -> bool:
    """Whether to follow the stores before an alarm asks for it."""
    kernel, constant = turn.run.kernel, turn.run.stores_constants
    if turn.node in kernel.reads_in_waits and not _only_searches(turn):
        # A loop that works its values out itself waits for nothing.
        loop = turn.node.block.loops[0]
        later = stores & loop.nodes or {node for node in loop.nodes if _may_overwrite(kernel, node, turn.node)}
        is_own = bool(later) and not any(map(constant, later))
        return not is_own or bool(kernel.read_strongly or kernel.foreign_reads) or kernel.has(Wait)
    is_message = spots == 1 and kernel.has(Wait)  # from another role, which must agree with this one
    return is_message or (spots <= _MOST_TERMS and all(map(constant, stores)))


def _only_searches(turn: Turn) -> bool:
    """A loop that nothing synchronizes in, and that looks elsewhere each time, waits for nothing."""
    return turn.node in turn.run.kernel.searching_reads and turn.node.block.loops[-1] in turn.run.program.counts


def _may_overwrite(kernel: Kernel, store: Node, read: Node) -> bool:
    stored, wanted = map(kernel.origins.of_operands, (store, read))
    return kernel.stores_to_shared(store) and not stored.isdisjoint(wanted)


def _stores_values(effect: object, concretely: bool) -> bool:
    return (type(effect) is Access and (effect.update is None or concretely)) or (
        isinstance(effect, AsyncStore) and not effect.reduces
    )


def by_thread(threads: int, parts: list[tuple[int, Value]]) -> Value:
    """One value from those of several sets of threads."""
    if len(parts) == 1:
        return parts[0][1]
    numbers, chosen = [0] * threads, []
    for lanes, value in parts:
        if isinstance(value, int):
            for thread in members(lanes):
                numbers[thread] = value
        else:
            chosen.append(t.when(truth_of_mask(lanes, threads), value))
    return t.add(t.total(chosen), per_thread(numbers))
