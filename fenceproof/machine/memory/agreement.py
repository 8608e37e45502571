"""Whether writes that collide store the same values, which makes their order harmless."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from operator import or_
from typing import cast

from fenceproof.analyze import Precision
from fenceproof.machine.memory import cells
from fenceproof.machine.memory.places import Place
from fenceproof.machine.memory.races import SameValues, access_event
from fenceproof.machine.naming import name_variable
from fenceproof.machine.state.events import TooCoarse, Violation
from fenceproof.machine.state.footprints import Pairs, Region, Token
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import members, partition, restrict, shuffled
from fenceproof.terms.term import Value, leaves_of, size_of, symbols_of


def same_elements(turn: Turn, place: Place, size: int, values: Sequence[Value]) -> SameValues:
    pieces = [(t.add(place.offsets, index * size), value) for index, value in enumerate(values)]
    return partial(same_values, turn, place.region, size, pieces)


def note_superseded(turn: Turn, place: Place, size: int, values: Sequence[Value]) -> None:
    """Memory keeps only the last value. A write that is unordered with an earlier, other one must not be excused."""
    run, state = turn.run, turn.state
    if turn.node not in run.precision.repeated or turn.node not in run.precision.stored:
        return
    pending = list(run.tokens.each(state.cause.tokens() & run.tokens[place.region] & run.tokens["write"]))
    spots = (
        (cast(int, offset), restrict(t.unsigned(value, 8 * size), lanes))
        for index, value in enumerate(values)
        for offset, lanes in partition(t.add(place.offsets, index * size), place.lanes).items()
    )
    starts = [offset for offset, value in spots if cells.read(state, place.region, offset, size) != value]
    first = min((*starts, *(old.low for old in pending)), default=0)
    changed = reduce(or_, ((1 << size) - 1 << start - first for start in starts), 0)
    for old in pending:
        if (inside := old.bits & changed >> old.low - first) and old.how.role != "superseded":
            state.cause.rename({old.bit: old.bit | run.tokens.superseded(old, inside).bit})


def same_values(
    turn: Turn,
    region: Region,
    size: int,
    pieces: Sequence[tuple[Value, Value]],
    new: Token,
    old: Token | None,
    pairs: Pairs,
) -> bool:
    """Each of `pieces` gives the offset and value of `size` bytes in every thread."""
    run, node = turn.run, turn.node
    if old is not None and old.how.role == "superseded":
        return False
    if old is None and node not in run.precision.compared | run.precision.stored:
        run.wish(Precision(compared={node}))
        return True
    if old is not None and (missing := {n for n in (node, *old.nodes) if n.payload} - run.precision.stored):
        run.wish(Precision(stored=missing, repeated=set(old.nodes)))
        return True
    colliding = 0
    for _, later in pairs:
        colliding |= later >> new.cta * run.width
    differences = []
    spots = [partition(offsets, colliding) for offsets, _ in pieces]
    writers = Counter(offset for classes in spots for offset in classes)
    first: dict[int, Value] = {}  # by offset, a value that an earlier piece has there
    for classes, (_, value) in zip(spots, pieces, strict=True):
        value = t.unsigned(value, 8 * size)
        if old is None and all(writers[at] == 1 for at in classes) and _agrees_by_index(value, classes, run.threads):
            continue
        if size_of(value) * colliding.bit_count() > cells.MOST_WORK:
            differences.append(turn.fresh(1, 0))
            break
        for offset, lanes in classes.items():
            assert isinstance(offset, int)
            written = list(partition(value, lanes))
            written = [first.setdefault(offset, written[0]), *written]
            if old is not None and old.bytes_from(offset) & (1 << size) - 1:
                earlier = cells.read(turn.state, region, offset, size)
                written = [turn.fresh(8 * size, 0) if earlier is None else earlier, *written]
            differences += [t.negate(t.equal(written[0], other)) for other in written[1:] if other != written[0]]
            if any(map(_is_approximate, differences[-1:])):
                break  # it can only be a warning now, or an error that the other bytes would not add to
    # Data that pass a test which is not computed may be equal for that very reason.
    is_filtered = old is None and _has("opaque", turn.guard)
    undecided = [p for p in differences if _is_approximate(p) or (is_filtered and _has("loaded", p))]
    for difference in differences:
        if difference not in undecided and turn.path.possible(difference):
            if turn.guard == 1:
                turn.facts.assume(difference)
            return False
    if not undecided:
        return True
    if run.blame.has_forgotten_numbers and not is_filtered:
        raise TooCoarse(Precision(numbers=True))
    copies = any(symbol.name[0] == cells.COPIED for symbol in symbols_of(differences) if symbol.op == "opaque")
    if copies or node not in (old or new).nodes or run.model.rulings["maybe-same-value-writes"] == "error":
        return False
    message = f"several threads write the same bytes of {name_variable(run, new)}, with values that may differ"
    events = (access_event(turn, new, colliding),)
    turn.report(
        Violation("data-race", message, events, fix="let one thread write them", rule="maybe-same-value-writes")
    )
    turn.contested = True
    return True


def _agrees_by_index(value: Value, classes: Mapping[Value, int], threads: int) -> bool:
    """Whether each thread's term is that of the first thread that writes the same bytes."""
    sources, everyone = list(range(threads)), sum(classes.values())
    for lanes in classes.values():
        for thread in members(lanes):
            sources[thread] = members(lanes)[0]
    return size_of(value) < cells.MOST_WORK and restrict(shuffled(value, tuple(sources)), everyone) == restrict(
        value, everyone
    )


def _has(op: str, value: Value) -> bool:
    return any(symbol.op == op for symbol in symbols_of([value]))


def _is_approximate(value: Value) -> bool:
    """Data at two addresses can differ, whichever iteration reads them."""
    unknowns = (leaf.term for leaf in leaves_of([value]) if leaf.op != "loaded")
    return _has("opaque", value) or any(_has("local", unknown) for unknown in unknowns)
