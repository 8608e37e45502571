"""Strong accesses that signal. Their order is not determinate, so every interleaving and every stale value is tried.

A location keeps its writes in coherence order. A read may see any that is not older than one its thread knows.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from math import prod

from msgspec.structs import replace

from fenceproof.analyze import Precision
from fenceproof.isa.effects import Access, Order, Scope
from fenceproof.isa.warp import warps_of
from fenceproof.machine.memory import cells
from fenceproof.machine.memory.places import Place
from fenceproof.machine.memory.races import access_event
from fenceproof.machine.state.events import TooCoarse, Violation
from fenceproof.machine.state.footprints import How, Token
from fenceproof.machine.state.inputs import Memory
from fenceproof.machine.state.knowledge import whole_warps
from fenceproof.machine.state.tables import FlagWrite, Location, State
from fenceproof.machine.sync.fences import LEVELS, acquire, effective, observe_fences, release
from fenceproof.machine.sync.groups import split
from fenceproof.machine.sync.in_turn import RunInTurn
from fenceproof.machine.turn import Outcome, Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import at_thread, members, partition, restrict
from fenceproof.terms.term import Value, is_varying, symbols_of

_MOST_OUTCOMES = 256
_HEADS_IN_A_STEP = 8  # that count as one, in `Run.work`


def _marker(turn: Turn, location: Location, index: int) -> int:
    return turn.run.tokens.marker(("flag", location, index), "flag")


def _oldest_visible(turn: Turn, location: Location, threads: int) -> int:
    history = turn.state.flags.get(location, ())
    for index in reversed(range(len(history))):
        if not history[index].scope or turn.state.cause.known_to(_marker(turn, location, index)) & threads:
            return index
    return 0


def _history(
    turn: Turn, effect: Access, location: Location, token: Token, memory: Memory | None, lanes: int
) -> tuple[FlagWrite, ...]:
    """The location's writes. The value that ordinary writes left there is fetched when it is first needed."""
    run, state, offset = turn.run, turn.state, location[1]
    if run.met.flag_sizes.setdefault(location, token.how.width) != token.how.width:
        turn.undecided("a flag is accessed with two different sizes")
    history = state.flags.get(location) or (FlagWrite((), -1, Scope.NONE, ()),)
    if not history[-1].values:
        values = [
            cells.load(turn, token, memory, offset + i * effect.element, lanes, effect.element)
            for i in range(effect.elements)
        ]
        if memory and memory.size is None and any(s.op == "loaded" for s in symbols_of(values)):
            run.assume(f"the flags in {memory.label} are 0 at launch")
            values = [0] * len(values)
        history = (*history[:-1], history[-1]._replace(values=tuple(values)))
    if memory and memory.size is None:
        run.notes.zeroed_flags.add(turn.node)
    state.flags[location] = history
    return history


def flag_access(
    turn: Turn, effect: Access, places: list[Place], memory: Memory | None, perform: Callable[[Place], Token],
    set_result: Callable[[int, Value], None],
) -> Outcome | None:  # fmt: skip
    run, state, shift = turn.run, turn.state, turn.group.cta * turn.run.width
    if not all(place.sure for place in places):
        raise TooCoarse(Precision(exact={turn.node}))
    first_warp = next(warps_of(turn.lanes))
    together = turn.node in run.kernel.lone_spins and not (effect.writes or run.precision.warps_apart)
    if first_warp != turn.lanes and not together and not (effect.update and not effect.results):
        split(run, state, turn.group, turn.group.mask & ~whole_warps(first_warp))
        return Outcome.MOVED
    may_be_stale = not (effect.writes or isinstance(run, RunInTurn))
    spots = [
        (place, (place.region, offset), part)
        for place in places
        for offset, lanes in partition(place.offsets, place.lanes).items()
        if isinstance(offset, int)
        for part in (_readers(turn, (place.region, offset), lanes) if may_be_stale else (lanes,))
    ]
    used = [index for index, slot in enumerate(effect.results) if turn.is_used(slot)]
    latest = [max(len(state.flags.get(location, ())) - 1, 0) for _, location, _ in spots]
    ranges = [range(last, last - 1, -1) for last in latest]
    if may_be_stale:
        ranges = [
            range(last, _oldest_visible(turn, spot[1], spot[2] << shift) - 1, -1)
            for last, spot in zip(latest, spots, strict=True)
        ]
    outcomes = prod(map(len, ranges))
    if outcomes > _MOST_OUTCOMES:
        run.notes.limits["a read of many flags was not tried with every mix of old and new values"] = (
            turn.node.instruction.line
        )
    eager = effect.writes and not effect.update and not run.precision.ordered_stores
    is_due = isinstance(run, RunInTurn) and (
        turn.node not in run.kernel.spins
        or run.is_new(
            (turn.node, turn.group.cta, *((*spot[1:], last) for spot, last in zip(spots, latest, strict=True)))
        )
    )
    chosen = 0 if eager or is_due else turn.interleave(min(outcomes, _MOST_OUTCOMES))
    if chosen is None:
        return Outcome.BLOCKED
    picks = next(pick for number, pick in enumerate(product(*ranges)) if number == chosen)

    probes = {
        place: run.tokens.access(
            place.region, *place.shape(((0, effect.element * effect.elements),)), _probe(effect), turn.group.cta
        )
        for place in places
    }
    for place, location, lanes in spots:
        _history(turn, effect, location, probes[place], memory, lanes)
    tokens = {place: perform(place) for place in places}
    order = _order(turn, effect, next(iter(tokens.values())))
    results: list[list[tuple[int, Value]]] = [[] for _ in range(effect.elements)]
    sources: dict[int, int] = {}
    for (place, location, lanes), pick in zip(spots, picks, strict=True):
        if lanes & lanes - 1 and effect.writes and (used or not effect.update or _differ(turn, effect, lanes)):
            run.notes.limits["the threads of one instruction were not tried in every order on a flag"] = (
                turn.node.instruction.line
            )
        elif lanes & lanes - 1 and not effect.writes:
            sharers = "in a spin" if turn.node in run.kernel.spins else "but for the first"
            run.assume(f"the lanes of a warp, {sharers}, that read one flag together see the same write")
        if first_warp != turn.lanes and not effect.writes:
            history = state.flags[location]
            state.flags[location] = (*history[:pick], history[pick]._replace(read_together=True), *history[pick + 1 :])
        for part in [1 << thread for thread in members(lanes)] if effect.writes else [lanes]:
            run.work += 1
            index = len(state.flags[location]) - 1 if effect.writes else pick
            if effect.results or effect.update:
                for element, value in enumerate(_read(turn, effect, order, location, index, part << shift)):
                    results[element].append((part, value))
                sources |= dict.fromkeys(members(part), index)
            if effect.writes:
                _write(turn, effect, order, location, tokens[place], members(part)[0], eager)
    for index in used:
        set_result(index, cells.by_thread(run.threads, results[index]))
    if run.tracing and state.trace is not None:
        channels = tuple(
            (location, head)
            for (_, location, _), pick in zip(spots, picks, strict=True)
            for head in state.flags[location][pick].heads
        )
        gives = (spots[0][1], len(state.flags[spots[0][1]]) - 1) if effect.writes else None
        from_launch = not effect.writes and all(
            run.tokens.conflicts(token) & run.tokens["write"] & ~run.tokens["strong"] == 0 for token in tokens.values()
        )
        reads_from = tuple(index for _, index in sorted(sources.items())) if from_launch else ()
        state.trace = replace(
            state.trace, gives=gives, takes=channels if sources else (), reads_from=reads_from, pinned=True
        )
    return None


def _differ(turn: Turn, effect: Access, lanes: int) -> bool:
    return any(is_varying(restrict(turn.values[slot], lanes)) for slot in effect.values)


def _readers(turn: Turn, location: Location, lanes: int) -> list[int]:
    """Lanes may see different writes. To try every mix would be too many; this one shows code that needs agreement."""
    parts = [lanes] if turn.node in turn.run.kernel.spins else [lanes & -lanes, lanes & lanes - 1]
    shift = turn.group.cta * turn.run.width
    for index in range(1, len(turn.state.flags.get(location, ()))) if lanes & lanes - 1 else ():
        informed = turn.state.cause.known_to(_marker(turn, location, index)) >> shift
        parts = [side for part in parts for side in (part & informed, part & ~informed) if side]
    return [part for part in parts if part]


def check_warps_together(state: State) -> None:
    """The warps of a spin may read in one step only the last write of a flag, which none of them can miss."""
    if any(write.read_together for history in state.flags.values() for write in history[:-1]):
        raise TooCoarse(Precision(warps_apart=True))


def _probe(effect: Access) -> How:
    return How(False, scope=effect.order.scope, size=effect.element, width=effect.element * effect.elements)


def _order(turn: Turn, effect: Access, token: Token) -> Order:
    run, order = turn.run, effective(turn.run, effect.order)
    if effect.elements > 1 and not turn.is_settled("data-race", "flag-and-value-in-one-vector"):
        message = "a flag and its value travel in one vector access, whose elements the manual does not keep together"
        turn.report(Violation("data-race", message, (access_event(turn, token),), rule="flag-and-value-in-one-vector"))
    lenient = run.model.rulings["cas-spin-without-acquire"] != "error"
    if (
        lenient
        and effect.conditional
        and not order.acquire
        and turn.node in run.kernel.spins
        and not run.kernel.is_followed_by_acquire(turn.node)
    ):
        violation = Violation(
            "scope-race",
            "a spin on `atom.cas` acquires nothing",
            (access_event(turn, token),),
            fix="add `.acquire`, or a fence after the loop",
            rule="cas-spin-without-acquire",
        )
        turn.report(violation)
        return replace(order, acquire=True)
    return order


def _read(turn: Turn, effect: Access, order: Order, location: Location, index: int, threads: int) -> tuple[Value, ...]:
    run, state, history = turn.run, turn.state, turn.state.flags[location]
    write = history[index]
    if write.thread >= 0:
        if effect.update and write.eager and not state.cause.known_to(_marker(turn, location, index)) & threads:
            raise TooCoarse(Precision(ordered_stores=True))
        state.cause.add(_marker(turn, location, index), threads, 0, threads)
        if min(order.scope, write.scope) >= run.distance(turn.group.cta, write.thread // run.width):
            state.cause.flow(run.holder("flag itself", location, index), threads)
            if run.precision.ordered_fences:
                observe_fences(turn, threads, run.holder("known at", location, index))
    run.work += len(write.heads) // _HEADS_IN_A_STEP
    released = dict.fromkeys((Scope.NONE, *LEVELS), 0)
    for head in write.heads:
        for level in (Scope.NONE, run.distance(turn.group.cta, history[head].thread // run.width)):
            released[level] |= run.holder("flag", location, head, level)
    state.order.flow(released[Scope.NONE], threads)
    if effect.results and min(order.scope, write.scope) >= run.distance(turn.group.cta, write.thread // run.width):
        for level in filter(released.get, LEVELS):
            acquire(turn, threads, order, level, released[level])
    return write.values


def _write(turn: Turn, effect: Access, order: Order, location: Location, token: Token, lane: int, eager: bool) -> None:
    run, state, history = turn.run, turn.state, turn.state.flags[location]
    thread, last, bits = turn.group.cta * run.width + lane, history[-1], 8 * effect.element
    operands = [at_thread(turn.values[slot], lane) for slot in effect.values]
    if effect.update:
        count = len(operands) // effect.elements
        operands = [effect.update(old, *operands[i * count : (i + 1) * count]) for i, old in enumerate(last.values)]
    values = tuple(t.unsigned(value, bits) for value in operands)
    index, threads = len(history), 1 << thread
    for element, value in enumerate(last.values if values == last.values else values):
        if effect.update or effect.values[element] in run.program.slice.uses[turn.node]:
            state.cells[location[0], location[1] + element * effect.element] = effect.element, value
    if effect.update and values == last.values and (effect.conditional or turn.node in run.kernel.spins):
        return  # a failed attempt leaves nothing that a later read could tell apart
    if (
        eager
        and last.thread not in (-1, thread)
        and not state.cause.known_to(_marker(turn, location, index - 1)) & threads
    ):
        raise TooCoarse(Precision(ordered_stores=True))
    linked = (
        effect.update
        and last.thread >= 0
        and min(order.scope, last.scope) >= run.distance(turn.group.cta, last.thread // run.width)
    )
    own = [head for head, write in enumerate(history) if write.thread == thread]
    heads = (*sorted({*own, *(last.heads if linked else ())}), index)
    state.flags[location] = (*history, FlagWrite(values, thread, order.scope, heads, eager))
    state.cause.add(_marker(turn, location, index), threads)
    state.order.flow(threads, run.holder("flag", location, index, Scope.NONE), threads)
    state.cause.flow(threads, run.holder("flag itself", location, index), threads, only=token.bit)
    if run.precision.ordered_fences:
        state.cause.flow(threads, run.holder("known at", location, index))
    if linked:
        state.cause.flow(run.holder("flag itself", location, index - 1), run.holder("flag itself", location, index))
    if linked and run.precision.ordered_fences:
        state.cause.flow(run.holder("known at", location, index - 1), run.holder("known at", location, index))
    for level in LEVELS:
        release(turn, threads, order, level, run.holder("flag", location, index, level))
    state.changes += 1
