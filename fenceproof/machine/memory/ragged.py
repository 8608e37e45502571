"""The bytes of a bulk copy whose size is a term. It is checked as any one of its chunks, under a guard."""

from __future__ import annotations

from fenceproof.isa.effects import Ref
from fenceproof.isa.moves import RANK
from fenceproof.machine.memory.places import Place, check_alignment, check_shared_bounds, shared_spot, span_of_homes
from fenceproof.machine.state.footprints import Region
from fenceproof.machine.state.guarded_writes import Rows
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Value, atom, symbols_of

CHUNK = 16


def any_chunk(turn: Turn, size: Value) -> Value:
    """Its distance from the start. The step's guard then says that it is copied."""
    turn.state.symbols += 1
    last = min(turn.facts.bounds(size)[1], RANK) // CHUNK
    distance = t.scale(atom("local", (), 0, last, (turn.state.symbols, "a chunk of a copy")), CHUNK)
    turn.guard = t.both(turn.guard, t.less(distance, size))
    return distance


def ragged_place(turn: Turn, ref: Ref, address: Value, size: Value) -> tuple[Place, Value]:
    """All the shared bytes that it may reach, and their start. That is a term only where a CTA is on its own."""
    cta, start = turn.group.cta, address
    if isinstance(address, int):
        cta, start = shared_spot(turn, ref, ref.space, address, CHUNK, CHUNK)
    check_alignment(turn, start, CHUNK)
    check_shared_bounds(turn, ref, start, size)
    first, end = span_of_homes(turn, ref)
    low = max(turn.facts.bounds(start)[0], first) // CHUNK * CHUNK
    high = min(turn.facts.bounds(t.add(start, size))[1], end)
    return Place(Region("shared", cta), low, turn.lanes, range(0, max(high - low, 1), CHUNK), sure=False), start


def note_copied(turn: Turn, cta: int, start: Value, size: Value) -> None:
    """The length of the last ragged copy to each place is a number of the state, as a loop's rows are."""
    rows = turn.state.rows
    for earlier in [r for r in rows if r.is_copied and (r.cta, r.first) == (cta, start)]:
        del rows[earlier]
    if not isinstance(size, int) and all(symbol.op != "local" for symbol in symbols_of([start])):
        rows[Rows(turn.node, cta, 1, start, CHUNK, CHUNK)] = t.div(size, CHUNK)
