"""Guesses one state that stands for all iterations of a loop, from two that have the same key.

Nothing here needs to be right. A guess is used only in so far as it covers the state that it replaces, and the
search goes on from it, so a wrong one is met again and weakened.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from itertools import count, product
from math import gcd

from fenceproof.isa.effects import Slot
from fenceproof.machine.run import MOST_STEPS, Run
from fenceproof.machine.state.tables import Group, State
from fenceproof.prove.induction.snapshots import (
    ANY,
    Binding,
    Guess,
    Holder,
    Mark,
    Pace,
    Snapshot,
    is_same,
    locals_of,
    match,
    range_conditions,
)
from fenceproof.terms import algebra as t
from fenceproof.terms.counts import has_counts
from fenceproof.terms.facts import Facts
from fenceproof.terms.path import Path
from fenceproof.terms.rewrite import rebuild, restrict, substitute
from fenceproof.terms.term import (
    UNBOUNDED,
    Atom,
    Term,
    Value,
    assemble,
    atom,
    is_concrete,
    is_finite,
    is_varying,
    linear,
    stride,
)
from fenceproof.terms.turns import nearest
from fenceproof.terms.wraps import is_wrap

_FEW_LAPS = 4
_NO_OVERFLOW = f"the counters of a loop that gives a stage, or that nothing bounds, grow by at most {MOST_STEPS:,}"


def _advanced(old: Value, new: Value, moved: Callable[[Value], Value], atoms: Binding) -> Value | None:
    """`old` with each constant that differs in `new` moved on, or None if they differ in more than constants."""
    if is_concrete(difference := t.sub(new, old)):
        return t.add(old, moved(difference))
    if isinstance(old, int) or isinstance(new, int) or old.lanes is not new.lanes:
        return None
    leaving, coming = ([part for part in a.parts if part not in b.parts] for a, b in ((old, new), (new, old)))
    if len(leaving) != 1 or len(coming) != 1:
        return None
    ((before, factor),), ((after, other),) = leaving, coming
    if (before.op, before.name, factor) != (after.op, after.name, other) or before.op not in (
        "ge",
        "eq",
        "and",
        "loaded",
        "div",
    ):
        return None
    args = [_advanced(a, b, moved, atoms) for a, b in zip(before.args, after.args, strict=True)]
    if None in args:
        return None
    atoms[before] = rebuild(before, tuple(arg for arg in args if arg is not None))
    return t.add(t.add(old, t.scale(t.sub(atoms[before], before.term), factor)), moved(new.const - old.const))


class Widening:
    def __init__(self, run: Run, state: State, mark: Mark, snapshot: Snapshot, rounds: int, rigid: set[Atom]) -> None:
        self.run, self.mark, self.snapshot, self.rounds = run, mark, snapshot, rounds
        self.path, self.facts, self._groups = Path(state.facts, run.solver), state.facts, state.groups
        self.taken = {symbol.name for symbol in mark.locals | locals_of(snapshot.values) | rigid}
        free = mark.locals - rigid - mark.inherited
        old = match(mark, snapshot, free, self.facts)
        self.binding: Binding = {}  # turns the guess into the snapshot
        self.candidates: list[Value] = []
        renamed: Binding = {}
        for symbol, value in old.items():
            renamed[symbol] = self._symbol(value, symbol.name)
            self.candidates += range_conditions(symbol, renamed[symbol])
            if -_FEW_LAPS <= (least := self.facts.bounds(value)[0]) < 0:  # the mark was met a little further on
                self.candidates.append(t.at_least(renamed[symbol], least))
        self.renamed = renamed
        self.values = [substitute(value, renamed) for value in mark.values]
        self.candidates += [substitute(condition, renamed) for condition in mark.conditions]
        self.arbitrary = {
            self.values[i]
            for i in mark.arbitrary_slots
            if is_varying(self.values[i]) or not is_varying(snapshot.values[i])
        }
        self.laps: Value = 0  # counts the iterations, if some number grows by a constant
        self.step = 1
        self.leaders: list[tuple[Value, Value, Value]] = []  # old value, change, guess

    def _symbol(self, value: Value, name: object = None) -> Value:
        if name is None:
            name = next(n for k in count() if (n := ("loop", self.mark.level, k)) not in self.taken)
            self.taken.add(name)
        symbol = atom("local", (), -UNBOUNDED, UNBOUNDED, name)
        assert isinstance(symbol, Term)
        self.binding[symbol.parts[0][0]] = value
        return symbol

    def _now(self, value: Value) -> Value:
        return substitute(value, self.binding)

    def _is_general(self, value: Value) -> bool:
        return isinstance(value, Term) and not value.symbols.isdisjoint(self.binding)

    def _fits(self, i: int) -> bool:
        guess = self.values[i]
        return guess in self.arbitrary or is_same(
            self._now(guess), self.snapshot.values[i], self.snapshot.holders[i], self.facts
        )

    def guess(self, ghosts: Mapping[Hashable, Value], from_now: bool = False) -> Guess:
        """`from_now` on, it need not stand for the mark too."""
        values, new, holders = self.values, self.snapshot.values, self.snapshot.holders
        failing = [i for i in range(len(holders)) if not self._fits(i)]
        failing = self._accelerate(failing)
        self.candidates += [t.at_least(self.laps, self.step)] if from_now and self.laps != 0 else []
        changes = {i: self._change(values[i], new[i], holders[i]) for i in failing}
        for i in sorted(failing, key=lambda i: stride(changes[i])):
            values[i] = self._follow(values[i], changes[i]) or self._release(values[i], new[i], changes[i], holders[i])
        general_ghosts = {
            label: self._bound(substitute(old, self.renamed), ghosts[label])
            for label, old in self.mark.ghosts.items()
            if label in ghosts
        }
        for i, holder in enumerate(holders):
            if not self._fits(i):
                values[i] = self._anything(new[i], holder)
        lost = {label for label in ghosts if not self._is_general(general_ghosts.get(label, 0))}
        self.candidates += [p for difference in self._comparisons_again(lost) for p in _signs(difference)]
        known = {label for label, ghost in general_ghosts.items() if self._is_general(ghost)}
        untested = _loop_tests(self.run, self._groups, holders, values, known)
        self.candidates += [p for difference in untested if self._is_general(difference) for p in _signs(difference)]
        alive = locals_of(value for value in values if value not in self.arbitrary)
        conditions = [
            p
            for p in dict.fromkeys(self.candidates)
            if locals_of([p]) <= alive and not is_varying(p) and self.path.implies(self._now(p))
        ]
        symbols = [symbol for symbol in self.binding if symbol in alive]
        return Guess(tuple(values), general_ghosts, conditions, symbols, self.arbitrary, self._pace(general_ghosts))

    def _comparisons_again(self, ghosts: Container[Hashable]) -> Iterator[Value]:
        """Those whose overflows hide how they change, as they come out for the guess. Also with no further overflow."""
        guessed = {now: guess for now, guess in zip(self.snapshot.values, self.values, strict=True) if now != guess}
        for group, (ghost, test) in product(self._groups, self.run.program.comparisons.items()):
            if test.compares and (group.cta, group.mask, ghost) in ghosts:
                held = (restrict(group.values[slot], group.mask) for slot in test.inputs[:2])
                general = test.compares(*(now if isinstance(now, int) else guessed.get(now, now) for now in held))
                parts = general.parts if isinstance(general, Term) else ()
                if wraps := {part: factor for part, factor in parts if is_wrap(part) and self._is_general(part.term)}:
                    at_start = substitute(linear(wraps), dict.fromkeys(self.binding, 0))
                    yield from (general, t.add(t.sub(general, linear(wraps)), at_start))

    def guess_without_new_symbols(self, ghosts: Mapping[Hashable, Value]) -> Guess | None:
        return self.guess(ghosts) if all(map(self._fits, range(len(self.values)))) else None

    def _pace(self, ghosts: Mapping[Hashable, Value]) -> Pace | None:
        """Only if plain counters are all that changed."""
        if isinstance(self.laps, int):
            return None
        lap = self.laps.parts[0][0]

        def rates(values: Iterable[tuple[Hashable, Value]]) -> dict[Hashable, int]:
            return {i: dict(v.parts).get(lap, 0) for i, v in values if isinstance(v, Term) and lap in v.symbols}

        found = rates(zip((holder.label for holder in self.snapshot.holders), self.values, strict=True))
        counts_rounds = self.step == self.rounds - self.mark.rounds
        return Pace(found, rates(ghosts.items()), counts_rounds) if all(found.values()) else None

    def _change(self, old: Value, new: Value, holder: Holder | None = None) -> Value:
        change, bits = t.sub(new, self._now(old)), holder.bits if holder else 64
        change = known if isinstance(known := self.facts.settle(change), int) else change
        if holder and holder.period and isinstance(change, int):
            return nearest(change, holder.period)
        return t.congruent(change, bits) if bits > 1 else change

    def _accelerate(self, failing: list[int]) -> list[int]:
        """Gives the numbers that grew by constants one counter. Returns the others."""
        values, new, holders = self.values, self.snapshot.values, self.snapshot.holders
        amounts: list[int] = []

        def collect(amount: Value) -> Value:
            amounts.append(stride(amount))
            return 0

        def spread(amount: Value) -> Value:
            """Threads may count at paces of their own."""
            return t.mul(self.laps, t.exact_div(amount, self.step))

        def target(i: int) -> Value:
            return t.add(values[i], self._change(values[i], new[i], holders[i]))

        steady = [
            i for i in failing
            if not self._is_general(values[i]) and (holders[i].bits > 1 or type(values[i]) is type(new[i]) is Term)
            and self.mark.widenings < 3 and _advanced(values[i], target(i), collect, {}) is not None
        ]  # fmt: skip
        if not steady:
            return failing
        program = self.run.program
        exact = (
            self.run.precision.congruent
            or self.facts.residues
            or any(holders[i].index in program.steering_counters for i in steady)
        )
        self.step = 1 if exact or self.mark.level else gcd(self.rounds - self.mark.rounds, *amounts)
        # A loop that is unrolled further than another role's cannot stand halfway through an iteration.
        self.step = gcd(self.step, *(self._iterations(values[i], target(i), holders[i]) for i in steady))
        self.laps = self._symbol(self.step)
        self.candidates.append(t.at_least(self.laps))
        atoms: Binding = {}
        for i in steady:
            advanced = _advanced(values[i], target(i), spread, atoms)
            values[i] = values[i] if advanced is None else advanced
        if loaded := {old: now for old, now in atoms.items() if old.op == "loaded"}:
            self.candidates += [substitute(p, loaded) for p in self.candidates]
        return [i for i in failing if i not in steady]

    def _iterations(self, old: Value, new: Value, holder: Holder) -> int:
        """By which a counter has gone on. 0 if that cannot be told."""
        owner = next((group for group in self._groups if group.values is holder.container), None)
        if owner is None:
            return 0
        place, change = self.run.program.steps[owner.pc].node.block, t.sub(new, old)
        increment = self.run.kernel.flow.increment(holder.index, place)
        return change // increment if increment and isinstance(change, int) and not change % increment else 0

    def _follow(self, old: Value, change: Value) -> Value | None:
        """Keeps a number at its distance from one that changed in proportion."""
        for leader, amount, guess in self.leaders:
            if isinstance(amount, Term) and amount.parts and isinstance(change, Term) and change.parts:
                times = change.parts[0][1] // amount.parts[0][1]
            else:
                times = change // amount if isinstance(change, int) and isinstance(amount, int) and amount else 0
            offset = t.sub(old, t.scale(leader, times))
            if times and t.scale(amount, times) == change and not self._is_general(offset):
                return t.add(offset, t.scale(guess, times))
        return None

    def _release(self, old: Value, new: Value, change: Value, holder: Holder) -> Value:
        """Keeps what both values have in common, and the residue of the rest."""
        if is_varying(change) or holder.bits == 1:
            return self._anything(new, holder)
        now = t.add(self._now(old), change)
        common: Value = 0
        if isinstance(old, Term) and isinstance(now, Term):
            parts = {
                part: factor
                for part, factor in old.parts
                if (part, factor) in now.parts and not self._is_general(part.term)
            }
            common = linear(parts, assemble(0, (), old.lanes))
        before, after = t.sub(old, common), t.sub(now, common)
        if is_varying(before) or is_varying(after):
            return self._anything(new, holder)
        (first, start), (second, end) = self._residue(before, self.mark.facts), self._residue(after, self.facts)
        modulus = gcd(first, second, end - start) or 1
        exact = t.add(self.facts.settle(after) if stride(t.add(after, -start)) % modulus else after, -(start % modulus))
        if stride(exact) % modulus:
            modulus, exact = 1, after
        rest = t.add(t.scale(self._symbol(t.exact_div(exact, modulus)), modulus), start % modulus)
        (low, high), (least, most) = self.mark.facts.bounds(self._as_marked(before)), self.facts.bounds(after)
        self.candidates += [t.at_least(rest, bound) for bound in (min(low, least), 0) if is_finite(bound)]
        if is_finite(max(high, most)) and not (self.laps != 0 and has_counts(change)):  # it would hide those below
            self.candidates.append(t.at_least(max(high, most), rest))
        for growth in (self.facts.bounds(change)[1], most - high) if self.laps != 0 and is_finite(high) else ():
            if is_finite(growth):
                self.candidates.append(t.at_least(t.add(high, t.scale(self.laps, -(-growth // self.step))), rest))
        self.leaders.append((old, change, t.add(common, rest)))
        return t.add(common, rest)

    def _as_marked(self, value: Value) -> Value:
        return substitute(
            value, {new.parts[0][0]: old.term for old, new in self.renamed.items() if isinstance(new, Term)}
        )

    @staticmethod
    def _residue(value: Value, facts: Facts) -> tuple[int, int]:
        return (0, value) if isinstance(value, int) else facts.residue(value)

    def _anything(self, new: Value, holder: Holder) -> Value:
        if not is_varying(new) and holder.bits > 1:
            return self._symbol(new)
        index = restrict(self.run.thread_ids, holder.mask) if is_varying(new) else 0
        value = atom("opaque", (self._symbol(0), index), 0, (1 << holder.bits) - 1, ANY)
        self.arbitrary.add(value)
        return value

    def _bound(self, old: Value, now: Value) -> Value:
        """A comparison that came out the same way twice may do so for as long as the loop runs."""
        change = self._change(old, now)
        general = old if change == 0 else self._follow(old, change)
        if general is None and self.laps != 0 and isinstance(change, int) and change % self.step == 0:
            general = t.add(old, t.scale(self.laps, change // self.step))
        if general is None or not self._is_general(general):
            return now if general is None else general
        self.candidates += _signs(general)
        return general


def _signs(difference: Value) -> list[Value]:
    return [
        p for x in _extremes(difference) for p in (t.at_least(x, 1), t.at_least(x), t.at_least(-1, x), t.at_least(0, x))
    ]


def _loop_tests(
    run: Run, groups: Iterable[Group], holders: Iterable[Holder], values: Iterable[Value], known: Container[Hashable]
) -> Iterator[Value]:
    """What the tests that end the groups' loops would compare for these values, but for those with `known` ghosts."""
    held = {holder.label: value for holder, value in zip(holders, values, strict=True)}
    for group in groups:
        for ghost, test in run.program.loop_tests(group.pc).items():
            if test.compares and (group.cta, group.mask, ghost) not in known:
                sides = (held.get((group.cta, group.mask, slot), group.values[slot]) for slot in test.inputs[:2])
                yield restrict(test.compares(*sides), group.mask)


def anticipate(run: Run, state: State, snapshot: Snapshot, mark: Mark, pace: Pace, rigid: set[Atom]) -> Guess:
    """Widens a loop at its start, at the pace that it had when it ran before. No laps at all give the mark itself."""
    taken = {symbol.name for symbol in mark.locals | rigid}
    laps = atom(
        "local", (), -UNBOUNDED, UNBOUNDED, next(n for k in count() if (n := ("loop", mark.level, k)) not in taken)
    )
    assert isinstance(laps, Term)
    values = tuple(
        t.add(value, t.scale(laps, pace.values.get(h.label, 0)))
        for h, value in zip(snapshot.holders, mark.values, strict=True)
    )
    ghosts = {i: t.add(value, t.scale(laps, pace.ghosts.get(i, 0))) for i, value in mark.ghosts.items()}
    conditions, path = [*mark.conditions, t.at_least(laps)], Path(state.facts, run.solver, is_hasty=True)
    paced = {i: ghosts[i] for i in pace.ghosts.keys() & ghosts.keys()}
    for difference in (*paced.values(), *_loop_tests(run, state.groups, snapshot.holders, values, paced)):
        start = substitute(difference, {laps.parts[0][0]: 0})
        if start != difference and locals_of([start]) <= mark.locals:
            signs = zip(_signs(difference), _signs(start), strict=False)
            conditions += [general for general, now in signs if not is_varying(now) and path.implies(now)]
    return Guess(values, ghosts, conditions, [laps.parts[0][0]], set())


def count_ended_laps(state: State, snapshot: Snapshot, of_data: bool) -> bool:
    """Puts in what a loop's exit says of its laps. Else a count that goes on would gain a symbol each time."""
    changed = False
    for form, (low, high) in state.facts.ranges.items():
        laps = [(part, factor) for part, factor in form.parts if part.op == "local" and part.name[0] == "loop"]
        if low != high or not laps or any(lap.name[1] >= state.repeats for lap, _ in laps):
            continue
        if not of_data and any(symbol.op == "loaded" for symbol in form.symbols):
            continue  # the counter of a role that is still in that loop would seem able to overflow
        (lap, factor), zero = laps[-1], t.sub(form, low)
        for holder in snapshot.holders:
            value = holder.container and holder.container[holder.index]
            if isinstance(value, Term) and (own := dict(value.parts).get(lap)) and own % factor == 0:
                holder.container[holder.index], changed = t.sub(value, t.scale(zero, own // factor)), True
    return changed


def _extremes(value: Value) -> list[Value]:
    if isinstance(value, int) or not value.lanes:
        return [value]
    return [assemble(value.const + offset, value.parts) for offset in (value.lanes.low, value.lanes.high)]


def adopt(run: Run, state: State, snapshot: Snapshot, guess: Guess) -> Facts:
    """Makes the state the guess. Its symbols get the bounds that follow, so that their sums are seen not to wrap."""
    general = Facts()
    for condition in guess.conditions:
        general.assume(condition)
    bounded: Binding = {}
    limits = general.copy()

    def symbols_in(slots: set[Slot]) -> set[Atom]:
        return locals_of(
            v for h, v in zip(snapshot.holders, guess.values, strict=True) if h.cta >= 0 and h.index in slots
        )

    steering = symbols_in(run.program.steering_counters)
    slow = set(guess.symbols) - symbols_in(run.kernel.multiplied) if run.precision.short_loops else set()
    for _ in range(2):
        for symbol in guess.symbols:
            low, high = limits.tight_bounds(symbol)
            cap = max(low, 0) + MOST_STEPS // _largest_step(symbol, snapshot, guess)
            if symbol in slow and is_finite(low) and high > cap and (symbol in steering or not is_finite(high)):
                high = cap
                if not run.stays_in_loops:
                    run.assume(_NO_OVERFLOW)
            limits.confine(symbol.term, low, high)
            bounded[symbol] = atom(
                "local", (), low if is_finite(low) else -UNBOUNDED, high if is_finite(high) else UNBOUNDED, symbol.name
            )
    state.facts = Facts()
    for condition in guess.conditions:
        state.facts.assume(substitute(condition, bounded))
    for holder, old, new in zip(snapshot.holders, snapshot.values, guess.values, strict=True):
        # A snapshot has only its own threads' part of a value. The whole one can be merged with other groups' again.
        if (value := substitute(new, bounded)) != old:
            if holder.container is None:
                state.cells[holder.index] = holder.bits // 8, value
            else:
                holder.container[holder.index] = value
    return general


def _largest_step(symbol: Atom, snapshot: Snapshot, guess: Guess) -> int:
    narrow = (value for holder, value in zip(snapshot.holders, guess.values, strict=True) if holder.bits == 32)
    return max([1, *(abs(dict(value.parts).get(symbol, 0)) for value in narrow if isinstance(value, Term))])


def loosen(run: Run, state: State) -> bool:
    """Forgets what irregular counters hold once it is a choice between values, as that grows in every iteration."""
    program, symbols = run.program, dict[tuple[Value, int], Value]()
    for group in state.groups:
        live = program.live(group.pc)
        # Roles whose limits are equal only on this path must still come to share one counter.
        for slot in (program.irregular | program.irregular_limits).intersection(live):
            group.values[slot] = state.facts.settle(state.facts.without_wraps(group.values[slot]))
        for slot in program.irregular.intersection(live):
            value = group.values[slot]
            if (
                isinstance(value, Term)
                and not value.varying
                and any(part.op in ("when", "eq", "ge") for part, _ in value.parts)
            ):
                if (held := (value, program.bits(slot))) not in symbols:
                    state.symbols += 1
                    half = 1 << program.bits(slot) - 1
                    symbols[held] = atom("local", (), -half, half - 1, (state.symbols, ANY[0]))
                group.values[slot] = symbols[held]
    return bool(symbols)
