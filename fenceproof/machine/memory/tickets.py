"""Lists in shared memory that threads append to, each at the place that an atomic add gives it."""

from __future__ import annotations

from collections.abc import Iterator

from fenceproof.analyze import Precision
from fenceproof.isa.effects import Access
from fenceproof.machine.memory import cells
from fenceproof.machine.memory.places import Place
from fenceproof.machine.state.events import TooCoarse
from fenceproof.machine.state.footprints import Token
from fenceproof.machine.state.tables import Counter, Draw, Placed
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.counts import LARGEST_SHARE
from fenceproof.terms.rewrite import restrict
from fenceproof.terms.term import Term, Value, atom, atoms_in, concrete_part, span
from fenceproof.terms.tickets import Ticket, is_ticket

_MOST = (1 << 31) - 1
_NO_OVERFLOW = "a counter from which threads draw tickets stays below 2^31"


def counter_at(turn: Turn, effect: Access, place: Place) -> Counter | None:
    """That to which an atomic adds, as it stands before. None if its tickets are not followed."""
    run, state = turn.run, turn.state
    if run.tracing or not (adds := run.adds_beside(turn.node)) or not adds.isdisjoint(run.precision.uncounted):
        return None
    if not (run.precision.counts and adds <= run.precision.stored):
        if any(map(turn.is_used, effect.results)):
            run.blame.could_count = True
            run.wish(Precision(stored=adds), insists=False)
        return None
    turn.entangled, (low, high) = True, span(restrict(turn.values[effect.values[0]], place.lanes))
    # Earlier tickets rest on what all later adds do.
    lanes, most = run.met.shares.setdefault(adds, (place.lanes, high))
    is_capped = not any(node.block.loops for node in adds) and adds.isdisjoint(run.precision.uncapped)
    if low < 0 or high > LARGEST_SHARE:
        raise TooCoarse(Precision(uncounted=adds))
    if is_capped and (place.lanes & ~lanes or high > most):
        raise TooCoarse(Precision(uncapped=adds))
    if turn.vague_address or not isinstance(place.offsets, int):
        return None
    location = place.region, place.offsets
    if counter := next((counter for counter in state.counters.values() if counter.location == location), None):
        return counter
    start = cells.read(state, *location, effect.element)
    if start is None or span(start)[0] > _MOST // 2 or turn.stands_for_many or cells.only_adds(run, turn.node):
        return None
    cap = span(start)[1] + len(adds) * lanes.bit_count() * most if is_capped else _MOST
    state.symbols += 1
    end = atom("local", (), span(start)[0], min(cap, _MOST), (state.symbols, "the last value of a counter"))
    return Counter(state.symbols, location, start, end)


def draw(turn: Turn, effect: Access, place: Place, counter: Counter | None, token: Token) -> Value | None:
    """After the access. A counter starts only from a value that no other add may yet be changing."""
    run, state = turn.run, turn.state
    if counter is None and run.precision.counts and not run.tracing and run.adds_beside(turn.node):
        cells.ask_for_stores(turn, token, 1)
    if counter is None or (turn.contested and not counter.draws):
        return None
    if span(counter.end)[1] == _MOST:
        run.assume(_NO_OVERFLOW)
    size, thread = t.when(turn.guard, turn.values[effect.values[0]]), restrict(run.thread_ids, place.lanes)
    ticket = Ticket(counter.number, len(counter.draws), thread, restrict(size, place.lanes), counter.start, counter.end)
    state.counters[counter.number] = counter._replace(draws=(*counter.draws, Draw(place.lanes, ticket.term)))
    return ticket.term


def note_placed(turn: Turn, token: Token, address: Value, size: int) -> None:
    """Of a store, if it fills the place of each ticket of one draw, as far as there is room."""
    parts = address.parts if isinstance(address, Term) else ()
    part = next((part for part, factor in parts if is_ticket(part) and factor == size), None)
    if part is None or (counter := turn.state.counters.get((ticket := Ticket.of(part)).counter)) is None:
        return
    tests = (t.sub(part.term, test.args[0]) for test in atoms_in([turn.guard]) if test.op == "ge")
    first, room = span(concrete_part(address))[0], max((n for n in tests if isinstance(n, int)), default=token.high)
    draws, placed = list(counter.draws), Placed(first, size, min(first + size * room, token.high))
    if draws[ticket.draw][:2] != (token.shape.lanes, part.term) or not t.is_truth(ticket.size):
        return
    place = t.add(t.scale(part.term, size), placed.first)
    is_owed = t.both(ticket.size, t.at_least(placed.end, t.add(place, size)))
    is_missed = t.both(is_owed, t.negate(t.both(turn.guard, t.equal(address, place))))
    if not turn.path_for("each ticket's place is written").possible(is_missed, token.shape.lanes):
        draws[ticket.draw] = draws[ticket.draw]._replace(placed=draws[ticket.draw].placed | {placed})
        turn.state.counters[counter.number] = counter._replace(draws=tuple(draws))


def filled_lists(turn: Turn) -> Iterator[tuple[Value, Value, int]]:
    """Where the places of all tickets of a counter that has been read start and end, and a limit to those."""
    for counter in turn.state.counters.values():
        if counter.location is None:
            for first, size, limit in sorted(frozenset.intersection(*(draw.placed for draw in counter.draws))):
                start, end = (t.add(t.scale(ticket, size), first) for ticket in (counter.start, counter.end))
                yield start, end, limit - (limit - first) % size
