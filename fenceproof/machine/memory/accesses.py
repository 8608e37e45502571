"""Loads, stores and atomics, and the accesses of whole matrices."""

from __future__ import annotations

from functools import partial

from fenceproof.analyze.origins import param_key
from fenceproof.analyze.precision import MOST_VALUES
from fenceproof.isa.effects import Access, BulkZero, Unknown, Unsupported
from fenceproof.machine.handlers import handles
from fenceproof.machine.memory import cells, histograms, tickets, unwritten
from fenceproof.machine.memory.agreement import note_superseded, same_elements
from fenceproof.machine.memory.lifetimes import check_first_write, check_initialized, check_outlet, note_written
from fenceproof.machine.memory.places import (
    Pieces,
    Place,
    check_alignment,
    global_memory,
    global_places,
    resolve,
    shared_places,
)
from fenceproof.machine.memory.races import SameValues, access_event, agrees_with_itself, earlier_access, touch
from fenceproof.machine.memory.trusted import is_trusted
from fenceproof.machine.naming import name_variable
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import Fault, Violation
from fenceproof.machine.state.footprints import How, Shape, Token
from fenceproof.machine.state.inputs import MODERATE
from fenceproof.machine.state.tables import Allocations
from fenceproof.machine.sync.flags import flag_access
from fenceproof.machine.turn import Outcome, Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.facts import Contradiction
from fenceproof.terms.path import TooManyValues
from fenceproof.terms.rewrite import restrict, substitute, truth_of_mask
from fenceproof.terms.term import Value, atom, is_varying, symbols_of


@handles(Unsupported)
def unsupported(turn: Turn, effect: Unsupported) -> None:
    turn.undecided(effect.cause)


_BYTES_IN_A_STEP = 1 << 21  # of footprints that are compared, which count as one in `Run.work`


@handles(Unknown)
def unknown(turn: Turn, effect: Unknown) -> None:
    run = turn.run
    if turn.node.name == "mov" and turn.node in run.kernel.workspace_indices:
        run.assume("`%smid` gives each CTA a part of the buffer of its own, as its index in the grid would")
        turn.write(effect.results[0], run.inputs.linear_index(turn.group.cta))
    else:
        run.blame.has_blurred |= turn.node in run.program.slice.cut and bool(run.precision.stored) and run.patience == 1
        turn.write_unknown(effect.results)


def perform(
    turn: Turn, place: Place, pieces: Pieces, how: How, holder: int = 0, same_values: SameValues | None = None
) -> Token:
    """All that follows from reading or writing some bytes."""
    shape, base = place.shape(pieces)
    return perform_shape(turn, place, shape, base, how, holder, same_values)


def perform_shape(
    turn: Turn, place: Place, shape: Shape, base: int, how: How, holder: int = 0, same_values: SameValues | None = None
) -> Token:
    state, tokens = turn.state, turn.run.tokens
    before = state.cause.tokens() if place.region.space == "global" else 0
    if before and turn.run.inputs.sample:
        turn.run.work += (shape.high - shape.low) * tokens[place.region].bit_count() // _BYTES_IN_A_STEP
    token = touch(turn, place.region, shape, base, how if place.sure else how._replace(sure=False), holder, same_values)
    if before and not is_trusted(turn, token):
        _check_read_only(
            turn, token, tokens.conflicts(token) & (-1 if how.role == "read-only" else tokens["read-only"]), before
        )
    reads = not how.writes or (how.atomic and not _only_stores(turn))
    if reads:
        check_initialized(turn, place, token)
    if state.unwritten and token.region.space == "shared":
        unwritten.follow(turn, place, token, reads)
        if reads:  # it may send on what it has just read
            check_outlet(turn)
    if how.scope:
        check_first_write(turn, token, reads)
    if how.writes:
        note_written(turn, token)
        if state.cells or state.flags or state.maps or state.counters:
            cells.clobber(turn, token)
    return token


def _only_stores(turn: Turn) -> bool:
    """An exchange whose result nothing uses."""
    return ".exch" in turn.node.instruction.opcode and turn.run.kernel.flow.used.isdisjoint(turn.node.writes)


def widened(effect: Access, value: Value, held: int) -> Value:
    """What a register of so many bits holds of a loaded element."""
    if held > (bits := 8 * effect.element):
        value = t.signed(value, bits) if effect.signed else t.unsigned(value, bits)
    return t.congruent(value, held)


def set_result(turn: Turn, effect: Access, index: int, value: Value) -> None:
    slot = effect.results[index]
    turn.write(slot, widened(effect, value, turn.run.program.bits(slot)))


def _pieces(turn: Turn, effect: Access) -> Pieces:
    """A compiler widens a load over bytes that nobody wants; those do not count."""
    wanted = [i for i, slot in enumerate(effect.results) if slot and slot in turn.run.kernel.flow.used]
    if effect.order.scope or len(wanted) in (0, effect.elements):
        return ((0, effect.element * effect.elements),)
    return tuple((index * effect.element, effect.element) for index in wanted)


def _how(turn: Turn, effect: Access, used: bool) -> How:
    size, scope = effect.element * effect.elements, effect.order.scope
    role = "volatile" if effect.volatile else "read-only" if effect.read_only else ""
    role = role or ("feeds" if turn.node in turn.run.kernel.wgmma_feeders else "")
    valued = bool(scope) and used and not effect.update and turn.node not in turn.run.program.slice.flags
    return How(
        effect.writes,
        scope=scope,
        size=effect.element if scope else 0,
        width=size if scope else 0,
        atomic=effect.update is not None,
        role=role,
        valued=valued,
        maker=turn.node if turn.node in turn.run.precision.stored else None,
    )


@handles(Access)
def access(turn: Turn, effect: Access) -> Outcome | None:
    run, size = turn.run, effect.element * effect.elements
    if (facts := run.memo.accesses.get(turn.node)) is None:
        wanted = [index for index, slot in enumerate(effect.results) if turn.is_used(slot)]
        facts = run.memo.accesses[turn.node] = wanted, _pieces(turn, effect), _how(turn, effect, bool(wanted))
    used, pieces, how = facts
    if effect.writes and not effect.update and (turn.node, effect.ref) in run.program.slice.untracked:
        return None
    space, address = resolve(turn, effect.ref)
    if space in ("param", "local"):
        _private(turn, effect, space, address, used)
        return None
    memory, places = None, []
    if space.startswith("shared"):
        places = shared_places(turn, effect.ref, space, address, size, size)
    elif space == "global" and (found := global_memory(turn, effect.ref, address)):
        memory = found[0]
        places = global_places(turn, *found, pieces, size, how)
    if not turn.lanes:
        return None
    if places and turn.node in run.program.slice.flags and space.partition(":")[0] in run.precision.flags:
        return flag_access(
            turn,
            effect,
            places,
            memory,
            partial(perform, turn, pieces=pieces, how=how),
            partial(set_result, turn, effect),
        )
    if space == "global" and memory is None:
        run.notes.unchecked.add(turn.node)
    if not places or run.program.slice.is_foreign(turn.node):
        for place in places:
            _perform_access(turn, effect, place, pieces, how._replace(valued=False))
        for index in used:
            set_result(turn, effect, index, _unchecked_value(turn, effect, t.add(address, index * effect.element)))
        return None
    parts: dict[int, list[tuple[int, Value]]] = {index: [] for index in used}
    for place in places:
        updated = cells.update(turn, effect, place) if effect.update and run.inputs.sample else None
        sums = cells.sums(turn, effect, place) if effect.update and not updated else {}
        sums |= histograms.bins_after(turn, effect, place) if effect.update and place.slack else {}
        counter = tickets.counter_at(turn, effect, place) if effect.update else None
        token = _perform_access(turn, effect, place, pieces, how)
        ticket = tickets.draw(turn, effect, place, counter, token) if effect.update else None
        turn.state.cells.update({} if turn.contested or counter else sums)
        if updated and updated.is_guess and place.region.space not in run.kernel.signals:  # those need an order too
            cells.ask_for_stores(turn, token, len(updated.cells))
        turn.state.cells.update(updated.cells if updated else ())
        for index in used:
            offsets = t.add(place.offsets, index * effect.element)
            if updated:
                value = updated.results
            elif ticket is not None:
                value = ticket
            elif turn.stands_for_many:
                value = turn.fresh(8 * effect.element, run.thread_ids)  # an earlier iteration may have written it
            elif effect.update or (how.scope and (run.precision.racy_values or (memory and _others_may_write(run)))):
                value = turn.fresh(8 * effect.element, run.thread_ids if place.lanes & place.lanes - 1 else 0)
            else:
                value = cells.load(turn, token, memory, offsets, place.lanes, effect.element)
            parts[index].append((place.lanes, value))
    for index, values in parts.items():
        set_result(turn, effect, index, cells.by_thread(run.threads, values))
    return None


def _others_may_write(run: Run) -> bool:
    """A cluster that is not being run can change global memory, and its strong write races with no strong read."""
    return not run.tracing and any(count != 1 for count in run.inputs.cluster_counts)


def _perform_access(turn: Turn, effect: Access, place: Place, pieces: Pieces, how: How) -> Token:
    slots = turn.state.tmem.get(turn.group.cta, Allocations()).slots
    if slots and not how.writes and pieces == ((0, 4),) and place.offsets in slots:
        how = how._replace(role="control")
    if how.writes and place.region.space == "global" and place.region.owner in turn.run.launch.tensor_maps:
        turn.run.assume("plain stores leave a tensor map as the spec describes it")
    values = [turn.values[slot] for slot in effect.values]
    note_superseded(turn, place, effect.element, values)
    token = perform(
        turn,
        place,
        pieces,
        how,
        same_values=same_elements(turn, place, effect.element, values) if how.writes else None,
    )
    if not effect.update:
        cells.store(turn, place, effect.element, values)
    return token


def _check_read_only(turn: Turn, token: Token, rivals: int, before: int) -> None:
    if other := next(turn.run.tokens.each(rivals & before), None):
        events = access_event(turn, token), earlier_access(turn, other, other.lanes)
        message = f"`ld.global.nc` reads bytes of {name_variable(turn.run, token)} that this launch writes"
        raise Fault(Violation("data-race", message, events, fix="use an ordinary load, or drop `const __restrict__`"))


def _unchecked_value(turn: Turn, effect: Access, address: Value) -> Value:
    run, address = turn.run, restrict(address, turn.lanes)
    memory, foreign = run.inputs.memory_of(address), run.program.slice.is_foreign(turn.node)
    if foreign and turn.node in run.kernel.flag_waits.loops:
        line = turn.node.instruction.line
        run.assume(f"something outside the launch ends the wait at line {line}, and its data are visible then")
    if foreign and memory and not effect.update and (run.tracing or turn.node in run.kernel.settled_reads):
        if not run.tracing:  # where a witness can only say what it holds from the start
            run.assume(f"nothing outside the launch changes {memory.label}, which no loop polls")
        return cells.at_launch(run.inputs, memory, address, effect.element)
    if run.precision.small_tickets and turn.node in run.kernel.work_tickets:
        run.assume("a counter from which CTAs draw their work lies between 0 and 2^30")
        return turn.fresh(32, restrict(run.thread_ids, turn.lanes), most=MODERATE)
    if effect.order.scope:
        together = not (effect.update or is_varying(address)) and (foreign or not run.kernel.may_write(effect.ref))
        readers = t.div(run.thread_ids, 32) if together else run.thread_ids
        return turn.fresh(8 * effect.element, restrict(readers, turn.lanes))
    is_read_only = effect.read_only and not (memory and memory.origin in run.kernel.written)
    if effect.ref.space == "const" or is_read_only or run.inputs.sample or not run.kernel.may_write(effect.ref):
        return cells.at_launch(run.inputs, memory, address, effect.element)
    if memory:
        run.blame.guessed.add(memory.key)
    if turn.stands_for_many:
        address = restrict(run.thread_ids, turn.lanes)
    return turn.fresh(8 * effect.element, address if is_varying(address) else 0)


def _private(turn: Turn, effect: Access, space: str, address: Value, used: list[int]) -> None:
    """Parameters and local memory, which cannot race."""
    run, size = turn.run, effect.element
    if space == "local" and not run.program.local:
        return
    if space == "local":
        turn.entangled = True
        if not _keep_inside(turn, address, size * effect.elements):
            return
    try:
        cases = turn.cases(address)
    except TooManyValues:
        if space == "local" or any(map(run.kernel.origins.may_be_pointer, effect.results)):
            raise
        for index in used:  # an entry of a table
            entry = atom("opaque", (t.add(address, index * size),), 0, (1 << 8 * size) - 1, ("a parameter", size))
            set_result(turn, effect, index, entry)
        return
    for index in used:
        parts = []
        for lanes, (start,) in cases:
            at = start + index * size
            if space == "param" and turn.node.instruction.opcode.endswith("f32"):
                run.inputs.floats.add(param_key(at))
            parts.append((lanes, _parameter(turn, at, size) if space == "param" else _local(turn, at, size)))
        set_result(turn, effect, index, cells.by_thread(run.threads, parts))
    for index, slot in enumerate(effect.values):
        for lanes, (start,) in cases:
            chosen = t.both(turn.predicate(), 1 if len(cases) == 1 else truth_of_mask(lanes, run.threads))
            _store_local(turn, start + index * size, size, turn.values[slot], chosen)


def _keep_inside(turn: Turn, address: Value, size: int) -> bool:
    """That is assumed of an index into local memory which a free parameter gives, such as a GPU's rank.

    False on a path on which no thread makes the access.
    """
    symbols = symbols_of([address])
    is_free = bool(symbols) and all(map(turn.run.inputs.is_free_number, symbols))
    if is_free and not (is_varying(address) or is_varying(turn.guard) or turn.stands_for_many):
        if not turn.path.decide(turn.guard):
            return False
        turn.facts.assume(t.both(t.at_least(address), t.at_least(4 * len(turn.run.program.local) - size, address)))
    return True


def _parameter(turn: Turn, at: int, size: int) -> Value:
    position, offset = param_key(at)
    if not 0 <= position < len(turn.run.kernel.function.params):
        if turn.guard != 1:
            return turn.fresh(8 * size, turn.run.thread_ids)
        raise Contradiction  # an index is assumed to stay inside its parameter
    value = turn.run.inputs.parameter(position, offset, size)
    pinned = (symbol for symbol in symbols_of([value]) if symbol.name in turn.run.precision.pinned)
    return substitute(value, {symbol: turn.path.value(symbol.term, most=MOST_VALUES) for symbol in pinned})


def _words(turn: Turn, at: int, size: int) -> range:
    local = turn.run.program.local
    words = local[at // 4 : (at + size + 3) // 4]
    if at < 0 or len(words) * 4 < size:
        turn.fail("out-of-bounds", "an access leaves local memory", turn.event(f"accesses local byte {at}"))
    return words


def _local(turn: Turn, at: int, size: int) -> Value:
    total: Value = 0
    for index, slot in enumerate(_words(turn, at, size)):
        total = t.add(total, t.scale(t.unsigned(turn.values[slot], 32), 1 << 32 * index))
    return t.unsigned(t.div(total, 1 << 8 * (at % 4)), 8 * size)


def _store_local(turn: Turn, at: int, size: int, value: Value, chosen: Value) -> None:
    value = t.unsigned(value, 8 * size)
    for index, slot in enumerate(_words(turn, at, size)):
        old = turn.values[slot]
        if size < 4:
            new = t.add(old, t.scale(t.sub(value, _local(turn, at, size)), 1 << 8 * (at % 4)))
        else:
            new = t.unsigned(t.div(value, 1 << 32 * index), 32)
        turn.values[slot] = t.select(chosen, new, old)


@handles(BulkZero)
def zero_bytes(turn: Turn, effect: BulkZero) -> None:
    space, address = resolve(turn, effect.target)
    everyone, planned = turn.lanes, []
    for lanes, (size,) in turn.cases(turn.values[effect.size]):
        turn.lanes = lanes
        check_alignment(turn, size, 8, "size")
        planned += [(place, size) for place in shared_places(turn, effect.target, space, address, size, 8) if size]
    turn.lanes = everyone
    for place, size in planned:
        perform(turn, place, ((0, size),), How(True), same_values=agrees_with_itself)
