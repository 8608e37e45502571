"""Lists in shared memory that threads append to, each at the place that an atomic add gives it."""

from __future__ import annotations

from collections.abc import Iterator

from fenceproof.analyze import Precision
from fenceproof.analyze.flow import Node
from fenceproof.isa.effects import Access
from fenceproof.isa.warp import WARP
from fenceproof.machine.memory import cells
from fenceproof.machine.memory.places import Place
from fenceproof.machine.state.events import TooCoarse
from fenceproof.machine.state.footprints import Token
from fenceproof.machine.state.knowledge import whole_warps
from fenceproof.machine.state.tables import Counter, Draw, Placed
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.counts import LARGEST_SHARE, Summand, is_count
from fenceproof.terms.rewrite import members, restrict, shuffled
from fenceproof.terms.term import Atom, Term, Value, atom, atoms_in, concrete_part, span
from fenceproof.terms.tickets import Ticket, is_ticket

_MOST = (1 << 31) - 1
_NO_OVERFLOW = "a counter from which threads draw tickets stays below 2^31"


def _is_capped(turn: Turn, adds: frozenset[Node]) -> bool:
    """Whether each of them is taken to run once for a counter. `draw` checks that."""
    sweeps = (loop for node in adds for loop in node.block.loops if loop in turn.run.program.counts)
    return adds.isdisjoint(turn.run.precision.uncapped) and not any(sweeps)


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
    is_capped = _is_capped(turn, adds)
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
    is_stray, adds = counter is None or (turn.contested and not counter.draws), run.adds_beside(turn.node)
    is_extra = turn.contested if is_stray else counter and len(counter.draws) >= len(adds)
    if is_extra and any(add.block.loops for add in adds) and adds in run.met.shares and _is_capped(turn, adds):
        raise TooCoarse(Precision(uncapped=adds))
    if counter is None or is_stray:
        return None
    if span(counter.end)[1] == _MOST:
        run.assume(_NO_OVERFLOW)
    size, thread = t.when(turn.guard, turn.values[effect.values[0]]), restrict(run.thread_ids, place.lanes)
    ticket = Ticket(counter.number, len(counter.draws), thread, restrict(size, place.lanes), counter.start, counter.end)
    state.counters[counter.number] = counter._replace(draws=(*counter.draws, Draw(place.lanes, ticket.term)))
    return ticket.term


def _share_of(turn: Turn, lanes: int, part: Atom, draw: Draw) -> tuple[Value, Value] | None:
    """Whether each thread has a place in its ticket, and which. A warp may have drawn one for all its lanes."""
    size, own = Ticket.of(part).size, turn.run.thread_ids
    if (lanes, part.term) == draw[:2] and t.is_truth(size):
        return size, 0
    firsts, found = t.scale(t.div(own, WARP), WARP), t.sole_atom(size)
    leaders = {thread // WARP: thread for thread in members(draw.lanes)}
    if not (found and found[1] and is_count(found[0]) and len(leaders) == draw.lanes.bit_count()):
        return None
    sources = tuple(leaders.get(thread // WARP, thread) for thread in range(turn.run.threads))
    summand = Summand.of(found[0])
    is_of_warp = restrict(t.sub(size, summand.between(firsts, t.add(firsts, WARP))), lanes) == 0
    is_its_own = lanes == whole_warps(draw.lanes) and restrict(shuffled(draw.ticket, sources), lanes) == part.term
    if is_of_warp and is_its_own and t.is_truth(summand.term):
        return summand.term, summand.between(firsts, own)
    return None


def note_placed(turn: Turn, token: Token, address: Value, size: int) -> None:
    """Of a store, if it fills the place of each ticket of one draw, as far as there is room."""
    parts = address.parts if isinstance(address, Term) else ()
    part = next((part for part, factor in parts if is_ticket(part) and factor == size), None)
    if part is None or (counter := turn.state.counters.get((ticket := Ticket.of(part)).counter)) is None:
        return
    tests = (t.sub(part.term, test.args[0]) for test in atoms_in([turn.guard]) if test.op == "ge")
    first, room = span(concrete_part(address))[0], max((n for n in tests if isinstance(n, int)), default=token.high)
    draws, placed = list(counter.draws), Placed(first, size, min(first + size * room, token.high))
    if (share := _share_of(turn, token.shape.lanes, part, draws[ticket.draw])) is None:
        return
    place = t.add(t.scale(t.add(part.term, share[1]), size), placed.first)
    is_owed = t.both(share[0], t.at_least(placed.end, t.add(place, size)))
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
