"""A state at the end of a round, as a finite key and a list of numbers; and when an earlier one covers it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from itertools import starmap
from typing import Any, NamedTuple

from msgspec import Struct

from fenceproof.machine.rings.ring import Ring
from fenceproof.machine.run import Run
from fenceproof.machine.state.guarded_writes import unknowns_of
from fenceproof.machine.state.tables import Group, State
from fenceproof.prove.induction.normal_form import Normalizer
from fenceproof.prove.induction.pooling import Pool
from fenceproof.prove.induction.progress import Station
from fenceproof.terms import algebra as t
from fenceproof.terms.facts import Facts
from fenceproof.terms.lags import simplest_table
from fenceproof.terms.path import Path
from fenceproof.terms.rewrite import at_thread, members, restrict, substitute
from fenceproof.terms.term import (
    Atom,
    Term,
    Value,
    is_approximate,
    is_finite,
    is_varying,
    leaves_of,
    span,
    stride,
    symbolic_part,
    symbols_of,
)
from fenceproof.terms.turns import Lagging, lagging, pointwise, turns_in

_FEW = 64  # a stage or a parity has no more values than this
ANY = ("a value that changes in a loop", 0)  # names an unknown function that widening puts into one slot
Binding = dict[Atom, Value]


class Holder(NamedTuple):
    """Where one of a snapshot's numbers lives."""

    container: Any  # a group's values, or None for a cell of memory
    index: Any
    bits: int
    mask: int
    cta: int  # -1 unless the container is that of a running group
    period: int = 0  # if only the number's residue matters

    @property
    def label(self) -> Hashable:
        return self.cta, self.mask, self.index


class _Lags:
    """Shows the tables among some registers as their lags, so that a cursor that is left behind is a counter."""

    def __init__(self, values: list[Value]) -> None:
        self._values, self.tables = values, dict[Hashable, tuple[int, Lagging]]()

    def __getitem__(self, label: Hashable) -> Value:
        return self.tables[label][1].lag

    def __setitem__(self, label: Hashable, lag: Value) -> None:
        slot, found = self.tables[label]
        self.tables[label], self._values[slot] = (slot, found._replace(lag=lag)), found.at(lag)


class Snapshot:
    """Taking one may fork, to give a stage that depends on the inputs one value."""

    def __init__(self, run: Run, state: State, normalizer: Normalizer, rings: Sequence[Ring]) -> None:
        self._run, self._program, self._path = run, run.program, Path(state.facts, run.solver)
        self._values: list[Value] = []
        self._sources: list[tuple[Any, Sequence[Any], int, int | None]] = []
        self._ctas = {id(group.values): group.cta for group in state.groups}
        self._lags: list[tuple[_Lags, int]] = []
        groups = tuple(map(self._add_group, state.groups))
        numbers = frozenset(cell for cell in state.cells.items() if run.tracing and type(cell[1][1]) is int)
        locations = sorted(
            state.cells.keys() - dict(numbers).keys(),  # a concrete run widens nothing
            key=lambda at: (at[0].space, str(at[0].owner), hash(at[0].shift), at[1]),
        )
        lagging_slots = tuple([tuple(lags.tables) for lags, _ in self._lags])
        rows = [rows for rows in state.rows if rows.stride]  # the bytes of a first row are in the key anyway
        rows.sort(key=lambda r: (r.node.instruction.line, r.cta, r.lanes, r.is_over, span(r.first)))
        shifts = sorted(state.shifts, key=lambda key: key.token.bit)
        standing = tuple([(g.cta, g.mask, g.pc) for g in state.groups])
        self.place = standing, len(self._values), lagging_slots, *locations, *rows, len(shifts)
        cells = tuple([(location, state.cells[location][0]) for location in locations])
        growths = tuple([(ring, ring.growths) for ring in rings])
        control = groups, state.repeats, numbers, cells, (*rows, *shifts), growths
        tables, self.pool = normalizer.normalize(state, (control, self._moving_lags(state)), rings)
        self.key: Hashable = control, tables
        self._values += state.issued
        self._sources.append((state.issued, range(len(state.issued)), 1, 64))
        self._values += [*map(state.rows.__getitem__, rows), *map(state.shifts.__getitem__, shifts)]
        self._sources += [(state.rows, rows, 1, 64), (state.shifts, shifts, 1, 64)]
        for location in locations:
            size, value = state.cells[location]
            self._values.append(value)
            self._sources.append((None, [location], 1, 8 * size))
        self.values = (*self._values, *(found.lag for lags, _ in self._lags for _, found in lags.tables.values()))

    def _moving_lags(self, state: State) -> Hashable:
        """Those of the cursors that a running loop moves on. They tell how far a ring has drained."""
        resting = {group.mask: group for group in state.groups if group.resting}
        return tuple(
            found.lag % found.period
            for lags, mask in self._lags
            if mask in resting
            for slot, found in lags.tables.values()
            if isinstance(found.lag, int) and slot in self._program.written_in_loop(resting[mask].pc)
        )

    def _add_group(self, group: Group) -> Hashable:
        mask, folds = group.mask, []
        for fold in group.folds:
            self._values.append(restrict(fold.outer[0], mask))
            self._sources.append((fold.outer, [0], mask, 1))
            waiting = tuple((edge, self._add(other, edge.pc, mask)) for edge, other in fold.waiting)
            folds.append((fold.join, waiting, self._add(fold.merged, fold.join, mask) if fold.merged else None))
        fixed = self._add(group.values, group.pc, mask)
        return (
            group.cta,
            mask,
            group.pc,
            group.joins,
            group.held,
            group.lazy,
            group.granted,
            group.expects,
            group.waits_on,
            group.skipped,
            group.stage if group.resting or isinstance(group.stage, tuple) else None,
            tuple(folds),
            fixed,
        )

    def _add(self, container: list[Value], pc: int, mask: int) -> tuple[Hashable, ...]:
        """Adds the numbers of one set of registers, and returns what belongs in the key."""
        few, numeric = self._program.split_live(pc)
        fixed: list[Hashable] = [container[slot] for slot in few]
        lags = _Lags(container)
        for index, value in enumerate(fixed):
            if isinstance(value, Term):
                value = fixed[index] = restrict(value, mask)
                slot = few[index]
                if not _is_settled(value):
                    self._run.rule_out_overflow(value if self._program.bits(slot) > 1 else 0)
                    value = simplest_table(self._path.facts, value) if turns_in(value) else value
                    if not (_is_settled(value) or lagging(value)):
                        value = pointwise(partial(simplest, self._path, bits=self._program.bits(slot)), value)
                    if _is_settled(value) or lagging(value) or self._is_swapped(slot, value):
                        container[slot] = fixed[index] = value
                    else:
                        fixed[index], numeric = None, [*numeric, slot]
                if found := lagging(value):
                    fixed[index], lags.tables["lag", slot] = found.choices, (slot, found)
        if lags.tables:
            self._ctas[id(lags)] = self._ctas.get(id(container), -1)
            self._lags.append((lags, mask))
        self._values += [
            v if isinstance(v := container[slot], int) or not v.varying else restrict(v, mask) for slot in numeric
        ]
        self._sources.append((container, numeric, mask, None))
        return tuple(fixed)

    def _is_swapped(self, slot: int, value: Value) -> bool:
        """Such as a pointer to one of two buffers of a free size. Between the two lies nothing that it could be."""
        is_of_inputs = slot in self._program.swapped and all(symbol.op == "input" for symbol in symbols_of([value]))
        return is_of_inputs and self._program.bits(slot) > 1

    def with_values_of(self, state: State) -> Snapshot:
        """After the state's numbers were replaced, which leaves its key as it was."""
        other = copy(self)
        other.values = tuple(
            state.cells[h.index][1] if h.container is None else restrict(h.container[h.index], h.mask)
            for h in self.holders
        )
        return other

    @cached_property
    def holders(self) -> list[Holder]:
        width = self._program.bits
        return [
            Holder(box, index, bits or width(index), mask, self._ctas.get(id(box), -1))
            for box, indices, mask, bits in self._sources
            for index in indices
        ] + [
            Holder(lags, label, 64, mask, self._ctas[id(lags)], found.period)
            for lags, mask in self._lags
            for label, (_, found) in lags.tables.items()
        ]


def _is_settled(value: Value) -> bool:
    return isinstance(value, int) or len(value.symbols) == len(turns_in(value))


def simplest(path: Path, value: Value, bits: int) -> Value:
    known = path.facts.settle(value)
    if isinstance(known, int) or isinstance(value, int):
        return known
    if is_stage(value, bits) and (is_approximate(value) or all(symbol.op == "input" for symbol in value.symbols)):
        return path.value(value)
    return value


def is_stage(value: Term, bits: int) -> bool:
    return bits > 1 and value.high - value.low < _FEW and not value.varying


def locals_of(values: Iterable[Value]) -> set[Atom]:
    return {symbol for symbol in symbols_of(values) if symbol.op == "local"}


def fixed_locals(state: State) -> set[Atom]:
    """Those that the key itself mentions, so that they cannot be renamed."""
    flags = locals_of(value for history in state.flags.values() for write in history for value in write.values)
    return flags.union(*starmap(unknowns_of, state.maybe_written.items()))


def forget_dead(state: State, snapshot: Snapshot, thoroughly: bool) -> None:
    facts = state.facts
    mentioned = locals_of([*facts.ranges, *facts.holes, *(part.term for part in facts.residues)])
    if mentioned and (dead := mentioned - locals_of(snapshot.values) - fixed_locals(state)):
        facts.drop(lambda form: not dead.isdisjoint(form.symbols), thoroughly)


class Guess(Struct):
    values: tuple[Value, ...]
    ghosts: dict[Hashable, Value]
    conditions: list[Value]
    symbols: list[Atom]  # that have no bounds of their own yet
    arbitrary: set[Value]  # the unknown functions that it made or kept
    pace: Pace | None = None


class Pace(Struct, frozen=True):
    """By how much a loop's numbers and comparisons grow in one lap, by their label."""

    values: dict[Hashable, int]
    ghosts: dict[Hashable, int]
    counts_rounds: bool  # a lap is one round, and not a turn of the ring


class Mark(Struct, eq=False, dict=True):
    """A state from which the search has gone on. It stands for every value of its local symbols that `facts` allow."""

    values: tuple[Value, ...]
    place: Hashable  # equal for those whose values lie in the same holders
    facts: Facts
    ghosts: Mapping[Hashable, Value]
    level: int
    rounds: int
    parent: Mark | None  # the previous one on its path, in loops that are still running
    family: int  # equal for those with the same key
    inherited: set[Atom]  # the counters of other loops, which stand still while this one runs
    station: Station
    pool: Pool | None
    is_superseded: bool = False  # by a later one with the same numbers, after its pool had grown
    accelerated: bool = False  # it, or an earlier state of the same run of its loop, was widened
    widenings: int = 0
    guess: Guess | None = None  # that its values come from

    @cached_property
    def locals(self) -> set[Atom]:
        return locals_of(self.values)

    @cached_property
    def conditions(self) -> list[Value]:
        return self.facts.conditions()

    @cached_property
    def outermost_leaves(self) -> set[Atom]:
        """Those that the path knew of before its loops began. Another role may yet ask about them."""
        return self.parent.outermost_leaves if self.parent else leaves_of(self.conditions)

    @cached_property
    def general_conditions(self) -> list[Value]:
        return [condition for condition in self.conditions if not locals_of([condition])]

    @cached_property
    def arbitrary_slots(self) -> set[int]:
        """Those that may hold anything at all, since nothing else mentions their unknown function."""
        found = set()
        for i, value in enumerate(self.values):
            if self.guess and (sole := t.sole_atom(value)) and sole[1] and sole[0].name == ANY:
                others = [*self.values[:i], *self.values[i + 1 :], *self.conditions]
                if value in self.guess.arbitrary and symbols_of(sole[0].args[:1]).isdisjoint(symbols_of(others)):
                    found.add(i)
        return found

    @cached_property
    def plain_slots(self) -> list[int]:
        return [
            i for i, value in enumerate(self.values) if isinstance(value, int) or self.locals.isdisjoint(value.symbols)
        ]


def match(mark: Mark, snapshot: Snapshot, free: set[Atom], facts: Facts) -> Binding:
    """A guess at values for the `free` symbols that turn the mark's numbers into the snapshot's."""
    binding: Binding = {}
    pending, lags = [], []
    for old, new, holder in zip(mark.values, snapshot.values, snapshot.holders, strict=True):
        if isinstance(old, Term) and not free.isdisjoint(old.symbols):
            if old is new:
                binding |= {symbol: symbol.term for symbol in old.symbols & free}
            elif holder.period:
                lags.append((old, new, holder))
            else:
                pending.append((old, new, holder.bits))
    pending.sort(key=lambda entry: is_varying(symbolic_part(entry[0])))  # such a term has several forms
    for _ in range(2):
        for old, new, bits in pending:
            _solve(old, new, bits, free, binding, facts)
    for old, new, holder in lags:
        if not is_same(substitute(old, binding), new, holder, facts):
            pending.append((old, new, holder.bits))
    for old, new, bits in pending:
        # Of several unknowns in one number, the newest of the running loop takes up the difference.
        if unbound := old.symbols & free - binding.keys():
            newest = max(unbound - mark.inherited or unbound, key=lambda symbol: symbol.index)
            _solve(old, new, bits, {newest}, binding, facts)
    return {symbol: value for symbol, value in binding.items() if value is not symbol.term}


def _solve(old: Value, new: Value, bits: int, free: set[Atom], binding: Binding, facts: Facts) -> None:
    if isinstance(old, int):
        return
    unbound = [
        (part, factor) for part, factor in old.parts if any(s in free and s not in binding for s in part.symbols)
    ]
    if len(unbound) == 1 and unbound[0][0].op == "local":
        symbol, factor = unbound[0]
        rest = t.sub(new, substitute(t.sub(old, t.scale(symbol.term, factor)), binding))
        rest = (
            t.congruent(rest, bits) if 1 < bits <= 64 and not (is_finite(symbol.high) and span(rest)[0] >= 0) else rest
        )
        rest = facts.settle(rest) if stride(rest) % factor else rest
        if stride(rest) % factor == 0 and not (isinstance(rest, Term) and rest.varying):
            binding[symbol] = t.exact_div(rest, factor)
        return
    for part, factor in unbound if isinstance(new, Term) else ():
        assert isinstance(new, Term)
        alike = [
            other for other, own in new.parts if own == factor and other.op == part.op and other not in dict(old.parts)
        ]
        if len(alike) == 1 and len(alike[0].args) == len(part.args):
            for old_arg, new_arg in zip(part.args, alike[0].args, strict=True):
                _solve(old_arg, new_arg, 0, free, binding, facts)


def is_same(a: Value, b: Value, holder: Holder, facts: Facts) -> bool:
    if a == b:
        return True

    def is_zero(difference: Value) -> bool:
        difference = t.congruent(difference, holder.bits) if holder.bits > 1 else difference
        difference = t.mod(difference, holder.period) if holder.period else difference
        return difference == 0 or facts.settle(difference) == 0

    if is_zero(difference := restrict(t.sub(a, b), holder.mask)):
        return True
    # A number that only some threads count on has several forms, which agree in each thread.
    is_per_thread = is_varying(symbolic_part(difference)) and not is_approximate(difference)
    return is_per_thread and all(is_zero(at_thread(difference, thread)) for thread in members(holder.mask))


def range_conditions(symbol: Atom, value: Value) -> list[Value]:
    low = [t.at_least(value, symbol.low)] if is_finite(symbol.low) else []
    return low + ([t.at_least(symbol.high, value)] if is_finite(symbol.high) else [])


def covers(mark: Mark, snapshot: Snapshot, path: Path, rigid: set[Atom], thorough: bool) -> bool:
    """Whether every state that the snapshot stands for is one that the mark stands for. Only `thorough` asks Z3."""
    facts, values = path.facts, snapshot.values

    def holds(p: Value) -> bool:
        known = facts.truth(p)
        return known or (known is None and thorough and path.implies(p))

    binding: Binding = {}
    if mark.values != values:
        differing = [i for i in mark.plain_slots if mark.values[i] != values[i]]
        if differing and not (
            thorough and all(is_same(mark.values[i], values[i], snapshot.holders[i], facts) for i in differing)
        ):
            return False
        if not all(map(holds, mark.general_conditions)):
            return False
        holders = snapshot.holders
        binding = match(mark, snapshot, mark.locals - rigid, facts)
        for i, (old, new) in enumerate(zip(mark.values, values, strict=True)):
            if i in mark.arbitrary_slots and (is_varying(old) or not is_varying(new)):
                continue
            if not is_same(substitute(old, binding), new, holders[i], facts):
                return False
    ranges = [p for symbol, value in binding.items() for p in range_conditions(symbol, value)]
    return all(holds(substitute(p, binding)) for p in mark.conditions) and all(map(holds, ranges))


def is_repetition(mark: Mark, snapshot: Snapshot, facts: Facts, rigid: set[Atom]) -> bool:
    """Whether the snapshot knows just what the mark knew, of its own counters. A hint only: `covers` decides."""
    binding = match(mark, snapshot, mark.locals - rigid, facts)
    known = {substitute(condition, binding) for condition in mark.conditions}
    return known.issuperset(facts.conditions()) and all(facts.truth(condition) for condition in known)
