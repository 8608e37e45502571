"""Asynchronous copies: `cp.async`, bulk and tensor copies, `st.async` and `try_cancel`."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import partial
from math import prod
from typing import cast

from msgspec import Struct, field

from fenceproof.analyze import Precision
from fenceproof.analyze.flow import Node
from fenceproof.isa.effects import (
    AsyncStore,
    BulkCopy,
    Commit,
    Compute,
    Ref,
    Scope,
    SmallCopy,
    TryCancel,
    Unit,
    WaitGroup,
)
from fenceproof.isa.moves import packed
from fenceproof.machine.handlers import handles
from fenceproof.machine.memory import cells
from fenceproof.machine.memory.accesses import perform
from fenceproof.machine.memory.agreement import note_superseded, same_elements
from fenceproof.machine.memory.places import (
    Pieces,
    Place,
    check_alignment,
    global_memory,
    global_places,
    require,
    resolve,
    shared_places,
    shared_spot,
)
from fenceproof.machine.memory.ragged import CHUNK, any_chunk, note_copied, ragged_place
from fenceproof.machine.memory.tensormaps import MAP_READ, MapUse, check_box_start, look_up_map, tensor_places
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import SurveyChanged
from fenceproof.machine.state.footprints import How, Pairs, Region, Token, thread_shape
from fenceproof.machine.state.knowledge import AGES, LANE
from fenceproof.machine.sync.byte_counts import byte_count, foresee, has_many_values
from fenceproof.machine.sync.mbarriers import barrier_cases, copy_event, deliver, multicast_ranks, tally
from fenceproof.machine.sync.phases import Site, site_at
from fenceproof.machine.turn import Turn
from fenceproof.ptx.syntax import Dim3
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import restrict
from fenceproof.terms.term import Value, atom, concrete_part, is_concrete, is_varying, symbolic_part

_SAMPLED_TILES = 4  # that a try takes over from other clusters


def _global_side(
    turn: Turn, ref: Ref, size: int, align: int, how: How, extent: Value | None = None, chunk: Value = 0
) -> list[Place]:
    if (turn.node, ref) in turn.run.program.slice.untracked:
        return []
    found = global_memory(turn, ref, resolve(turn, ref)[1])
    if not (found and size):
        return []
    return global_places(turn, found[0], t.add(found[1], chunk), ((0, size),), align, how, extent)


@handles(SmallCopy)
def small_copy(turn: Turn, effect: SmallCopy) -> None:
    run, pieces = turn.run, ((0, effect.size),)
    space, address = resolve(turn, effect.target)
    targets = shared_places(turn, effect.target, space, address, effect.size, effect.size)
    lanes, guard, vague_target, turn.vague_address = turn.lanes, turn.guard, turn.vague_address, None
    extent = turn.unsigned(effect.source_size, default=effect.size)
    if (
        effect.source_size
        and turn.is_used(effect.source_size)
        and (thread := require(turn, t.at_least(effect.size, extent))) is not None
    ):
        message = f"`cp.async` of {effect.size} bytes is given a larger source size"
        turn.fail("out-of-bounds", message, turn.event("starts the copy", 1 << thread))
    sources: list[Place] = []
    reading = How(False, unit=Unit.CP_ASYNC)
    if lanes and (turn.node, effect.source) not in run.program.slice.untracked:
        reads = t.both(t.at_least(extent, 1), t.negate(turn.unsigned(effect.ignore_source, 1)))
        turn.guard = restrict(t.both(guard, reads), lanes)
        if is_concrete(turn.guard):
            turn.decide_guard()
        sources = _global_side(turn, effect.source, effect.size, effect.size, reading, extent) if turn.lanes else []
        turn.lanes, turn.guard = lanes, guard
    for place in sources:
        perform(turn, place, ((0, extent),) if isinstance(extent, int) and extent else pieces, reading)
    turn.vague_address = vague_target
    for place in targets:
        copied = [_copied(turn, effect)] if turn.node in run.precision.stored | run.precision.compared else []
        note_superseded(turn, place, effect.size, copied)
        perform(
            turn,
            place,
            pieces,
            How(True, unit=Unit.CP_ASYNC),
            same_values=same_elements(turn, place, effect.size, copied),
        )
        cells.store(turn, place, effect.size, copied)
    note_skipped(turn, effect)


def _copied(turn: Turn, effect: SmallCopy) -> Value:
    """Copies from one source write the same."""
    source = t.add(turn.values[effect.source.slot], effect.source.offset)
    extent = t.when(
        t.negate(turn.unsigned(effect.ignore_source, 1)), turn.unsigned(effect.source_size, default=effect.size)
    )
    return atom("opaque", (source, extent), 0, (1 << 8 * effect.size) - 1, (cells.COPIED, effect.size))


def note_skipped(turn: Turn, effect: SmallCopy) -> None:
    """Remembers the bytes of copies that were predicated off, since reading those is a habit of libraries."""
    if (skipped := turn.group.mask & ~turn.lanes) and turn.step.guard is not None:
        turn.run.met.skipped_copies[turn.group.cta] |= _target_bytes(effect, turn.values[effect.target.slot], skipped)
    elif skipped and turn.group.folds:
        turn.run.met.bypassed_copies[turn.group.cta] |= _target_bytes(effect, turn.values[effect.target.slot], skipped)


def note_bypassed(turn: Turn, side: Iterable[Node], lanes: int) -> None:
    """The same for copies on a side of a branch that these lanes do not take. Their addresses are computed there."""
    values = turn.values.copy()
    for node in side:
        if isinstance(effect := node.effect, SmallCopy):
            turn.run.met.bypassed_copies[turn.group.cta] |= _target_bytes(effect, values[effect.target.slot], lanes)
        elif isinstance(effect, Compute) and all(is_concrete(values[slot]) for slot in effect.inputs):
            results = effect.function(*(values[slot] for slot in effect.inputs))
            for slot, value in zip(effect.results, results if isinstance(results, tuple) else [results], strict=True):
                values[slot] = value


def _target_bytes(copy: SmallCopy, base: Value, lanes: int) -> int:
    address = restrict(t.unsigned(t.add(base, copy.target.offset), 24), lanes)
    if is_concrete(address) and (shape := thread_shape(address, lanes, ((0, copy.size),))).high < 1 << 20:
        return shape.bits << shape.low
    return 0


@handles(Commit)
def commit(turn: Turn, effect: Commit) -> None:
    turn.cover("commits a group")
    for unit in effect.units:
        turn.state.cause.commit(unit, turn.threads, turn.run.kernel.oldest_groups[unit])


@handles(WaitGroup)
def wait_group(turn: Turn, effect: WaitGroup) -> None:
    if effect.pending >= AGES - 1:
        turn.undecided(f"a wait that leaves {AGES - 1} or more groups in flight is not supported")
    turn.cover("waits for its groups")
    turn.record(f"waits until at most {max(effect.pending, 0)} of its groups are in flight")
    turn.state.copying.clear()  # a source may now be free
    for unit in effect.units:
        turn.state.cause.complete(unit, turn.threads, effect.pending, LANE)


class _Transfer(Struct):
    """One bulk copy, with every operand decided."""

    lanes: int
    size: Value
    pieces: Pieces
    map: MapUse | None
    guard: Value = 1  # under which the chunk of a ragged copy is one of its own
    chunk: Value = 0  # and its distance from the start
    starts: dict[Place, Value] = field(default_factory=dict)  # of such a copy, in shared memory
    reads: list[tuple[Place, Pieces]] = field(default_factory=list)
    writes: list[tuple[Place, Pieces]] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)  # one for each shared target

    def any_chunk_at(self, place: Place) -> tuple[Value, int] | None:
        return (t.add(self.starts[place], self.chunk), CHUNK) if self.chunk != 0 else None


def _hows(effect: BulkCopy, element: int) -> tuple[How, How]:
    writing = How(True, "async", Unit.BULK_WRITE)
    if effect.reduces:
        writing = writing._replace(scope=Scope.GPU, size=element, atomic=True)
    return How(False, "async", Unit.BULK_READ), writing


@handles(BulkCopy)
def bulk_copy(turn: Turn, effect: BulkCopy) -> None:
    run, state, everyone, guard = turn.run, turn.state, turn.lanes, turn.guard
    shared = [resolve(turn, ref)[1] if ref.space.startswith("shared") else 0 for ref in (effect.target, effect.source)]
    barrier = turn.concrete(resolve(turn, effect.barrier)[1]) if effect.barrier else 0
    size = byte_count(turn, effect.size)
    # Buffers of a free size lie at free distances.
    is_loose = not is_concrete(size) and run.inputs.cluster_size == 1
    shared = [turn.facts.settle(turn.facts.without_wraps(address)) for address in shared] if is_loose else shared
    loose = [address if is_loose and has_many_values(turn, address) else 0 for address in shared]
    operands = *map(t.sub, shared, loose), barrier, concrete_part(size), turn.unsigned(effect.multicast, 16)
    transfers = []
    for lanes, (target, source, signalled, own, mask) in turn.cases(*operands):
        turn.lanes, turn.guard = lanes, guard
        ends = t.add(target, loose[0]), t.add(source, loose[1])
        transfers.append(_plan(turn, effect, *ends, signalled, t.add(own, symbolic_part(size)), mask))
    foresee(turn, ((site, t.scale(x.size, -x.lanes.bit_count())) for x in transfers for site in x.sites))
    for transfer in transfers:
        turn.lanes, turn.guard = transfer.lanes, transfer.guard
        _carry_out(turn, effect, transfer)
    turn.lanes, turn.guard = everyone, guard
    if effect.barrier is None and turn.node in run.notes.logged:
        state.issued[turn.group.cta] = t.add(state.issued[turn.group.cta], 1)
    state.changes += 1


def _plan(
    turn: Turn, effect: BulkCopy, target: Value, source: Value, barrier: int, size: Value, mask: int
) -> _Transfer:
    run, lanes, loads = turn.run, turn.lanes, effect.barrier is not None
    use = None
    if effect.coordinates:
        use = look_up_map(turn, effect, cast(int, target if loads else source))
        check_box_start(turn, effect, use)
        transfer = _Transfer(lanes, use.size, use.pieces, use)
    else:
        check_alignment(turn, size, CHUNK, "size")
        transfer = _Transfer(lanes, size, ((0, size if isinstance(size, int) else CHUNK),), None)
    align, extent = 128 if use else 16, transfer.pieces[-1][0] + transfer.pieces[-1][1]
    reading, writing = _hows(effect, use.element_bytes if use else effect.element)

    def near_side(ref: Ref, address: Value) -> Place:
        if isinstance(size, int):
            cta, offset = shared_spot(turn, ref, ref.space, cast(int, address), extent, align)
            return Place(Region("shared", cta), offset, lanes)
        place, start = ragged_place(turn, ref, address, size)
        transfer.starts[place] = start
        return place

    def far_side(ref: Ref, how: How) -> list[tuple[Place, Pieces]]:
        if use:
            return tensor_places(turn, effect, use, how)
        # Lanes that give the same operands copy the same bytes, which is harmless.
        alike = not is_varying(resolve(turn, ref)[1]) and run.model.rulings["same-value-writes"] == "fine"
        turn.lanes = lanes & -lanes if alike and not run.tracing else lanes
        places = _global_side(turn, ref, extent, CHUNK, how, chunk=transfer.chunk)
        turn.lanes = lanes
        return [(place._replace(lanes=lanes), transfer.pieces) for place in places]

    is_from_shared = effect.source.space.startswith("shared")
    transfer.reads = [(near_side(effect.source, source), transfer.pieces)] if is_from_shared else []
    landing = near_side(effect.target, target) if loads else None
    transfer.chunk = 0 if isinstance(size, int) else any_chunk(turn, size)
    transfer.guard = turn.guard
    transfer.reads = transfer.reads or far_side(effect.source, reading)
    if effect.barrier is None or landing is None:
        transfer.writes = far_side(effect.target, writing)
        return transfer
    cta = cast(int, landing.region.owner)
    signalled, barrier_offset = shared_spot(turn, effect.barrier, effect.barrier.space, barrier, 8, 8)
    if effect.multicast is None and signalled != cta and not (effect.pair and signalled == cta ^ 1):
        message = "a bulk copy's barrier is not in the CTA that it writes"
        turn.fail("out-of-bounds", message, turn.event("starts the copy"))
    if is_from_shared and cta == turn.group.cta:
        turn.fail(
            "out-of-bounds", "a bulk copy between shared memories must go to another CTA", turn.event("starts the copy")
        )
    for receiver in [cta] if effect.multicast is None else multicast_ranks(turn, mask, lanes):
        transfer.writes.append((place := landing._replace(region=Region("shared", receiver)), transfer.pieces))
        transfer.starts[place] = transfer.starts.get(landing, landing.offsets)
        transfer.sites.append(site_at(run, receiver & ~1 | signalled & 1 if effect.pair else receiver, barrier_offset))
    return transfer


def _carry_out(turn: Turn, effect: BulkCopy, transfer: _Transfer) -> None:
    run, use = turn.run, transfer.map
    reading, writing = _hows(effect, use.element_bytes if use else effect.element)
    events = [copy_event(turn, site, transfer.lanes, transfer.size, effect.target.space) for site in transfer.sites]
    holder = transfer.sites[-1].filling if transfer.sites else 0
    for place in use.places if use else ():
        perform(turn, place, ((0, 128),), MAP_READ, holder)
    if use and not transfer.size:
        for site in transfer.sites:
            tally(turn, site, use.key, transfer.lanes.bit_count())
        return
    for place, pieces in transfer.reads if transfer.size else ():
        turn.vague_address = transfer.any_chunk_at(place)
        for site in transfer.sites[:-1]:
            perform(turn, place, pieces, reading, site.filling)  # each receiver's copy reads on its own
        token = perform(turn, place, pieces, reading, holder)
        if holder and place.region.space == "shared":
            marker = run.tokens.marker(("source", token.bit), ("in", place.region.owner))
            run.met.marked[marker] = token
            turn.state.order.add(marker, token.lanes, 0, holder)
    for index, (place, pieces) in enumerate(transfer.writes if transfer.size else ()):
        holder = transfer.sites[index].filling if transfer.sites else 0
        turn.vague_address = transfer.any_chunk_at(place)
        token = perform(turn, place, pieces, writing, holder, partial(_repeats_copy, turn, effect))
        if holder and run.kernel.has_ragged_copies and not use:
            note_copied(turn, cast(int, place.region.owner), transfer.starts[place], transfer.size)
        if holder and run.precision.landings and (owner := place.region.owner) != transfer.sites[index].key[0]:
            marker = run.tokens.marker(("landing", owner), ("in", owner))
            run.met.marked[marker] = token
            turn.state.order.add(marker, token.lanes, 0, holder)
        turn.state.copying.pop(token.bit, None)
        if turn.node in run.precision.compared:
            turn.state.copying[token.bit] = _source_of(turn, effect)
    if transfer.lanes & transfer.lanes - 1 and transfer.sites and not effect.reduces:
        _check_one_source(turn, effect)
    for site, event in zip(transfer.sites, events, strict=True):
        deliver(turn, site, transfer.size, event)


def _source_operands(turn: Turn, effect: BulkCopy) -> list[Value]:
    start = t.add(turn.values[effect.source.slot], effect.source.offset)
    corner = (turn.values[slot] for slot in (*effect.coordinates, *effect.offsets))
    return [restrict(value, turn.lanes) for value in (start, *corner)]


def _source_of(turn: Turn, effect: BulkCopy) -> Hashable:
    return effect.source.space, *_source_operands(turn, effect)


def _repeats_copy(turn: Turn, effect: BulkCopy, new: Token, old: Token | None, pairs: Pairs) -> bool:
    """Whether a thread copies again what it is still copying. A write to the source in between would be a race."""
    if old is not new or effect.reduces:
        return False
    if unseen := new.nodes.keys() - turn.run.precision.compared:
        turn.run.wish(Precision(compared=unseen))
        return True
    return turn.state.copying.get(new.bit) == _source_of(turn, effect)


def _check_one_source(turn: Turn, effect: BulkCopy) -> None:
    """Several threads copy to the same shared bytes."""
    if turn.node not in turn.run.precision.compared:
        turn.run.wish(Precision(compared={turn.node}))
        return
    if any(map(is_varying, _source_operands(turn, effect))) or not turn.run.allows("same-value-writes"):
        message = "several threads start copies to the same bytes, in no order"
        turn.fail("data-race", message, turn.event("starts the copy"), fix="let one elected thread start the copy")


@handles(AsyncStore)
def async_store(turn: Turn, effect: AsyncStore) -> None:
    run, size = turn.run, effect.element * len(effect.values)
    space, address = resolve(turn, effect.target)
    places = shared_places(turn, effect.target, space, turn.concrete(address), size, size)
    cases = barrier_cases(turn, effect.barrier)
    foresee(turn, ((site, -size * lanes.bit_count()) for lanes, site, _ in cases))
    how = How(True, unit=Unit.BULK_WRITE)
    how = how._replace(scope=Scope.CLUSTER, size=size, atomic=True) if effect.reduces else how
    for lanes, site, _ in cases:
        for place in (p._replace(lanes=p.lanes & lanes) for p in places if p.lanes & lanes):
            if place.region.owner != site.key[0] or run.inputs.cluster_size == 1:
                message = f"`{turn.node.name}` needs a cluster, and its barrier in the CTA that it writes"
                turn.fail("out-of-bounds", message, turn.event("starts the store", place.lanes))
            event = copy_event(turn, site, place.lanes, size)
            if place.shape(((0, size),))[0].collides and not effect.reduces:
                turn.fail("data-race", "several threads store to the same bytes of a peer, in no order", event)
            perform(turn, place, ((0, size),), how, site.filling)
            cells.store(turn, place, effect.element, [turn.values[slot] for slot in effect.values])
            deliver(turn, site, size, event)


def cancelled_cluster(counts: tuple[int, ...], running: tuple[tuple[Value, ...], ...], number: int) -> Dim3 | None:
    """The index of the cluster that the request of that number gets in a concrete run, if any is left."""
    for linear in range(min(prod(counts), number + len(running) + 1)):
        index = (linear % counts[0], linear // counts[0] % counts[1], linear // (counts[0] * counts[1]))
        if index not in running and (number := number - 1) < 0:
            return index
    return None


def _asks_for_ctaid(run: Run) -> bool:
    return any("get_first_ctaid" in node.instruction.opcode for node in run.program.slice.nodes)


def _cancelled_ctaid(turn: Turn) -> tuple[Value, ...] | None:
    """The first CTA of a cluster that has not started, or None if this request fails."""
    run, state, inputs = turn.run, turn.state, turn.run.inputs
    counts = tuple(count if isinstance(count, int) else count.high for count in inputs.cluster_counts)
    index: tuple[Value, ...] | None = cancelled_cluster(counts, inputs.clusters, state.cancelled if run.tracing else 0)
    first = run.cluster_ctas(turn.group.cta)[0]
    seeks_first_tiles = run.precision.tensors and not (run.tracing or run.precision.both_ways)
    can_succeed = index is not None and first not in state.refused and not seeks_first_tiles
    if can_succeed:
        can_succeed = state.cancelled < _SAMPLED_TILES if inputs.sample else turn.choose(2) != run.stays_first
    if index is None or not can_succeed:
        state.refused |= {first}
        return None
    state.cancelled += 1
    if not _asks_for_ctaid(run):
        return 0, 0, 0
    if not run.tracing:
        state.symbols += 1
        index = tuple(
            atom("local", (), 0, count - 1, (state.symbols, f"a cancelled {axis}"))
            for axis, count in zip("xyz", counts, strict=True)
        )
    return tuple(map(t.scale, index, run.launch.cluster))


@handles(TryCancel)
def try_cancel(turn: Turn, effect: TryCancel) -> None:
    run, state, cta = turn.run, turn.state, turn.group.cta
    space, address = resolve(turn, effect.target)
    (lanes, named, (target,)), *others = barrier_cases(turn, effect.barrier, address, local=True)
    if others or lanes & lanes - 1:
        turn.undecided("several threads run one `try_cancel`")
    offset = shared_spot(turn, effect.target, space, target, 16, 16)[1]
    refusal = run.tokens.marker(("refused", run.cluster_ctas(cta)[0]), "refusal")
    if run.cluster_ctas(cta)[0] in state.refused and state.order.unknown_to(refusal, turn.threads) is None:
        turn.undecided("a `try_cancel` can follow one that was seen to fail, which is undefined")
    ctaid = _cancelled_ctaid(turn)
    undefined = [turn.fresh(32, 0) for _ in "xyz" if not (ctaid or run.tracing) and _asks_for_ctaid(run)]
    for receiver in run.cluster_ctas(cta) if effect.multicast else (cta,):
        site, place = site_at(run, receiver, named.key[1]), Place(Region("shared", receiver), offset, lanes)
        if run.survey is not None and site.key not in run.survey.counted:
            run.survey.counted.add(site.key)
            raise SurveyChanged
        event = copy_event(turn, site, lanes, 16)
        perform(turn, place, ((0, 16),), How(True, "async", Unit.BULK_WRITE), site.filling)
        state.cells[place.region, offset] = 16, packed((1, *ctaid) if ctaid else (0, *undefined), 32)
        if ctaid is None and receiver == cta:
            state.order.add(refusal, turn.threads, 0, site.filling)
        deliver(turn, site, 16, event)
