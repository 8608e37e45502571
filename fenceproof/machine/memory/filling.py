"""Shows that loops of a run-time length have written the bytes that a later read gets.

For one unknown byte of the read, it names the thread and the iteration of each earlier store that would have reached
it, and asks whether one of those stores ran.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import islice, product
from typing import NamedTuple, cast

from fenceproof.analyze.arrays import adjacent_loads
from fenceproof.isa.effects import Access, BulkCopy
from fenceproof.machine.memory.places import span_of_homes
from fenceproof.machine.memory.rows import is_in_rows
from fenceproof.machine.memory.tickets import filled_lists, note_placed
from fenceproof.machine.state.footprints import Token, own_bytes
from fenceproof.machine.state.guarded_writes import ExactStore, Sweep, VagueStore
from fenceproof.machine.turn import Turn, number_of
from fenceproof.terms import algebra as t
from fenceproof.terms.counts import has_counts
from fenceproof.terms.products import as_products
from fenceproof.terms.rankings import Ranking, rankings
from fenceproof.terms.rewrite import at_thread, members, runs_of, transform
from fenceproof.terms.term import (
    Atom,
    Term,
    Value,
    atom,
    atoms_in,
    is_approximate,
    linear,
    spacing,
    span,
    symbolic_part,
    symbols_of,
    thread_values,
)
from fenceproof.terms.threads import AnyThread, ThreadAt
from fenceproof.terms.wraps import is_wrap

_MOST_STORES, _MOST_RUNS, _MOST_RANKINGS = 48, 8, 4


class _Store(NamedTuple):
    lanes: int
    guard: Value
    address: Value
    size: int
    sweep: Sweep | None = None
    symbols: int = 0


def note_store(turn: Turn, token: Token, address: Value, size: int) -> None:
    if type(turn.node.effect) is not Access or token.how.atomic or token.region.owner != turn.group.cta:
        return
    note_placed(turn, token, address, size)
    loops, written = turn.summarized_loops, turn.state.maybe_written
    sweeps = (sweep for sweep in _sweeps(turn) if [sweep.loop] == loops and not token.shape.lanes & ~sweep.lanes)
    sweep = max(sweeps, key=lambda sweep: sweep.number, default=None)
    is_known = not is_approximate(address) or any(_sweeps(turn)) or has_counts(address)
    if sweep or (is_known and not loops):
        key = VagueStore(turn.node, token, address, size, sweep, turn.state.symbols if sweep else 0)
        written[key] = t.either(written.get(key, 0), turn.guard)
    elif loops:
        turn.run.blame.has_endless_store = True


def _sweeps(turn: Turn) -> Iterator[Sweep]:
    return (key for key in turn.state.maybe_written if isinstance(key, Sweep) and key.cta == turn.group.cta)


def _stores_under(turn: Turn, read: Token, missing: int) -> Iterator[_Store]:
    for key, guard in turn.state.maybe_written.items():
        if isinstance(key, VagueStore) and key.token.region == read.region and key.token.bytes_from(0) & missing:
            yield _Store(key.token.shape.lanes, guard, *key[2:])
        elif isinstance(key, ExactStore) and key.token.region == read.region and turn.run.inputs.cluster_size == 1:
            found = own_bytes(key.token.shape, key.token.base, turn.run.threads)
            if found and missing >> key.token.low:
                yield _Store(key.token.shape.lanes, guard, *found)


class _Question:
    def __init__(self, turn: Turn, sweeps: list[Sweep], byte: Value) -> None:
        self.turn, self.sweeps, self.byte = turn, sweeps, byte
        self.conditions: list[Value] = []
        self.writers: dict[Value, ThreadAt] = {}

    def really(self, value: Value, store: _Store | None = None, iteration: Value = 0, thread: Value = 0) -> Value:
        """With the loops that have ended taken to have run, and that of `store` in one iteration of one thread."""
        switches = {sweep.number + 1 for sweep in self.sweeps}

        def leaf(part: Atom) -> Value | None:
            if (number := number_of(part)) in switches:
                return 1
            if not (store and store.sweep and store.sweep.number <= number <= store.symbols):
                return None
            if number == store.sweep.number:
                return iteration
            return atom("local", (), part.low, part.high, ("in", iteration, thread, part))

        return transform(value, lambda term: not term.symbols, leaf) if switches else value

    def last_iterations(self, threads: Iterable[ThreadAt]) -> Iterator[Value]:
        """What the other conditions need to know of the iterations in which loops have ended."""
        named = set(map(number_of, symbols_of(self.conditions)))
        for sweep, thread in product((sweep for sweep in self.sweeps if sweep.number in named), threads):
            is_last = t.both(sweep.runs(sweep.iteration), t.negate(sweep.runs(t.add(sweep.iteration, 1))))
            claim = t.either(t.negate(self.turn.state.maybe_written[sweep]), is_last)
            is_out = t.negate(thread.is_in(sweep.lanes))
            yield t.either(is_out, thread.value(self.really(claim), sweep.lanes))

    def writer(self, store: _Store, reader: ThreadAt) -> ThreadAt | None:
        """The thread whose stores are in line with the byte, if they lie at equal distances along one or two axes.

        Where they start at a free distance, as the slices of warps do, it stands as the reader does.
        """
        starts, threads = thread_values(store.address, self.turn.run.threads), members(store.lanes)
        sign = -1 if starts[threads[-1]] < starts[threads[0]] else 1
        starts = [sign * start for start in starts]
        axes, reach = _axes(threads, starts), max(starts[thread] for thread in threads) - starts[threads[0]]
        if any(gap < 0 for gap, _ in axes):
            return None
        parts = store.address.parts if isinstance(store.address, Term) else ()
        start = linear({part: factor for part, factor in parts if abs(factor) <= reach and not _counts_rounds(part)})
        if period := spacing(t.sub(symbolic_part(store.address), start)):
            axes.append((period, 0))
        first = starts[threads[0]] - (store.size - 1) * (sign < 0)
        index, distance = cast(Value, threads[0]), t.sub(t.scale(t.sub(self.byte, reader.value(start)), sign), first)
        for gap, step in sorted(axes, key=lambda axis: (-axis[0], axis[1])):
            along = t.div(distance, gap) if gap else t.div(t.sub(reader.index, threads[0]), step)
            index, distance = t.add(index, t.scale(along, step)), t.mod(distance, gap) if gap else distance
        return self.writers.setdefault(index, ThreadAt((1 << self.turn.run.threads) - 1, index))

    def ranked_writers(self, stores: list[_Store]) -> Iterator[AnyThread]:
        """For each way to rank threads, the last one whose places do not begin behind the byte."""
        nearest: dict[tuple[int, Ranking], int] = {}
        for store in stores:
            for ranking, distance in rankings(store.address, store.lanes, self.turn.run.threads).items():
                nearest[store.lanes, ranking] = min(nearest.get((store.lanes, ranking), distance), distance)
        for number, ((lanes, (start, end)), distance) in enumerate(islice(nearest.items(), _MOST_RANKINGS)):
            thread, order, byte = AnyThread(lanes, f"ranked {number}"), members(lanes), t.sub(self.byte, distance)
            is_last = t.either(thread.is_in(1 << order[-1]), t.less(byte, thread.value(end)))
            is_found = t.both(t.at_least(byte, thread.value(start)), is_last)
            self.conditions += [thread.is_member, t.either(t.less(byte, at_thread(start, order[0])), is_found)]
            yield thread

    def rule_out(self, store: _Store, thread: ThreadAt) -> None:
        iteration: Value = 0
        ran = thread.is_in(store.lanes)
        if store.sweep:
            parts = store.address.parts if isinstance(store.address, Term) else ()
            step = next((factor for part, factor in parts if number_of(part) == store.sweep.number), 0)
            distance = t.sub(self.byte, thread.value(self.really(store.address, store), store.lanes))
            if step:
                iteration = t.div(distance if step > 0 else t.sub(store.size - 1, distance), abs(step))
            ran = t.both(ran, t.both(t.at_least(iteration), t.at_least(span(store.sweep.iteration)[1], iteration)))
        terms = (self.really(value, store, iteration, thread.index) for value in (store.guard, store.address))
        guard, start = (thread.value(term, store.lanes) for term in terms)
        reaches = t.both(t.at_least(self.byte, start), t.less(self.byte, t.add(start, store.size)))
        self.conditions.append(t.negate(t.both(t.both(ran, guard), reaches)))


def _counts_rounds(part: Atom) -> bool:
    return any(symbol.op == "local" for symbol in part.term.symbols)


def _axes(threads: Sequence[int], starts: Sequence[int]) -> list[tuple[int, int]]:
    """The distance in bytes and in threads between neighbours, and between rows if that pattern breaks."""
    offsets = [(starts[thread] - starts[threads[0]], thread - threads[0]) for thread in threads[1:]]
    later = (at for k, at in enumerate(offsets, 1) if at != (k * offsets[0][0], k * offsets[0][1]))
    return [*offsets[:1], *islice(later, 1)]


def _has_no_gap(turn: Turn, sweep: Sweep) -> bool:
    """Whether an iteration that passes its tests has only such before it."""
    some = atom("local", (), 0, span(sweep.iteration)[1], ("any", "iteration"))
    gap = t.both(sweep.runs(t.add(some, 1)), t.negate(sweep.runs(some)))
    return not turn.path.possible(t.both(turn.state.maybe_written[sweep], gap), sweep.lanes)


def _among(byte: Value, missing: int) -> Value:
    runs = runs_of(missing)
    runs = runs if len(runs) <= _MOST_RUNS else [(runs[0][0], runs[-1][1])]
    return reduce(t.either, (t.both(t.at_least(byte, start), t.less(byte, end)) for start, end in runs))


def is_filled_by_loops(turn: Turn, read: Token, missing: int) -> bool:
    if ("uninitialized", turn.node) in turn.run.notes.open or type(turn.node.effect) not in (Access, BulkCopy):
        return False
    found = turn.vague_address or own_bytes(read.shape, read.base, turn.run.threads)
    return found is not None and (
        _is_filled_with_neighbours(turn, read, missing) or _is_filled(turn, read, missing, found)
    )


def _is_filled_with_neighbours(turn: Turn, read: Token, missing: int) -> bool:
    """The loads of an unrolled loop lie side by side, so one question can serve them all."""
    run, state, load = turn.run, turn.state, turn.node.effect
    if not (turn.vague_address and type(load) is Access and run.inputs.cluster_size == 1):
        return False
    address, size = turn.facts.without_wraps(turn.vague_address[0]), turn.vague_address[1]
    before, whole = adjacent_loads(turn.node)
    if whole < before + size or whole == size or any(map(is_wrap, atoms_in([address]))):
        return False
    first, end = span_of_homes(turn, load.ref)
    missing |= (1 << end) - (1 << first) & ~run.memo.written.sets[state.written.get(turn.group.cta, 0)]
    found = t.add(address, -before), whole
    known = *turn.facts.conditions(), *state.maybe_written.items(), *state.rows.items(), *filled_lists(turn)
    if (key := (turn.node.block, read.lanes, turn.guard, found, missing, known)) not in run.memo.filled:
        run.memo.filled[key] = _is_filled(turn, read, missing, found)
    return run.memo.filled[key]


def _is_filled(turn: Turn, read: Token, missing: int, found: tuple[Value, int]) -> bool:
    """`found` is the address and the size that each reader asks for."""
    ended = [sweep for sweep in _sweeps(turn) if sweep.loop not in turn.node.block.loops]
    is_at_home = read.region.owner == turn.group.cta
    stores = list(islice(_stores_under(turn, read, missing), _MOST_STORES)) if is_at_home else []
    lists = list(filled_lists(turn)) if is_at_home else []
    if (is_row := is_in_rows(turn, read, *found)) != 0:
        is_outside = t.both(turn.guard, t.negate(is_row))
        if not turn.path_for("these bytes lie in written rows").possible(is_outside, read.shape.lanes, quick=True):
            return True
    # Where each read lies within one concrete store, the guards of those have been asked already.
    is_symbolic = symbolic_part(found[0]) or any(symbolic_part(s.address) or s.size < found[1] for s in stores)
    if not (lists or is_row != 0 or is_symbolic):
        return False
    sweeps = [sweep for sweep in ended if _has_no_gap(turn, sweep)]
    reader = AnyThread(read.shape.lanes, "reader")
    byte = t.add(reader.value(found[0]), atom("local", (), 0, found[1] - 1, ("reader", "byte")))

    def may_lack(is_own: bool) -> bool:
        question = _Question(turn, sweeps, byte)
        question.conditions += [reader.is_member, reader.value(question.really(turn.guard)), _among(byte, missing)]
        question.conditions.append(t.negate(is_in_rows(turn, read, byte, 1)))
        for start, end, limit in lists:
            question.conditions.append(
                t.either(t.less(byte, start), t.either(t.at_least(byte, end), t.at_least(byte, limit)))
            )
        ranked = [store for store in stores if has_counts(store.address) and not store.sweep]
        for thread, store in product(() if is_own else question.ranked_writers(ranked), ranked):
            question.rule_out(store, thread)
        for store in (store for store in stores if store not in ranked):
            if store.sweep in (None, *sweeps) and (writer := reader if is_own else question.writer(store, reader)):
                question.rule_out(store, writer)
        threads = [reader, *question.writers.values()]
        conditions = [*question.conditions, *question.last_iterations(threads)]
        conditions += as_products([each for thread in threads for each in thread.products], conditions)
        return turn.path_for("some store has come to these bytes").possible_together(conditions)

    # It is far easier to show that the reader has stored them itself.
    return not (may_lack(is_own=True) and may_lack(is_own=False))
