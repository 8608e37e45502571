"""Runs a loop without synchronization under guards: its few iterations one by one, or else one that stands for all."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from functools import partial, reduce
from itertools import takewhile
from typing import cast

from fenceproof.analyze import Precision
from fenceproof.analyze.program import ANY_ITERATION, Edge, Enter, Repeat
from fenceproof.analyze.summaries import Summary, Test
from fenceproof.isa.effects import Compute, Slot
from fenceproof.machine.branches import close_side, follow
from fenceproof.machine.counters import counters_at
from fenceproof.machine.handlers import handles
from fenceproof.machine.memory import stains
from fenceproof.machine.run import MOST_STEPS, NO_OVERFLOW
from fenceproof.machine.searches import check_interval, guess_interval, is_kept
from fenceproof.machine.state.events import TooCoarse
from fenceproof.machine.state.guarded_writes import SOME_ITERATION, Sweep
from fenceproof.machine.sync.optional import tile_of
from fenceproof.machine.turn import Outcome, Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.blur import agreeing_threads
from fenceproof.terms.facts import Contradiction
from fenceproof.terms.rewrite import restrict
from fenceproof.terms.term import ITERATION, Value, atom, is_concrete, span, symbols_of

ENDLESS_WAIT = "a loop waits for a value in shared memory that nothing writes"
_DEEPEST = 2  # instructions, that are looked at for the range of a number
_FEW = 8  # iterations that are run one by one, which keeps their bytes exact
_FEW_VAGUE = 3  # the same if their addresses are terms in any case
_MOST_CONCRETE = 64  # the same while the loop's own tests are concrete
_LONGEST_KNOWN, _LONGEST, _ENDLESS = 1 << 10, 1 << 16, (1 << 64) - 1

Condition = Callable[[Value], Value]  # whether the iteration of that number, from the next one, runs


@handles(Enter)
def enter(turn: Turn, effect: Enter) -> None:
    turn.values[effect.count], turn.values[effect.count + 1] = 0, turn.values[turn.run.program.guard]


@handles(Repeat)
def repeat(turn: Turn, effect: Repeat) -> Outcome:
    run, group, values = turn.run, turn.group, turn.values
    count, is_known = values[effect.count], values[run.program.guard] == values[effect.count + 1]
    assert isinstance(count, int)
    if not group.folds and count != ANY_ITERATION:
        values[effect.count] = min(count + 1, _MOST_CONCRETE)
        follow(turn.state, group, effect.edge if count >= _MOST_CONCRETE else Edge(effect.edge.pc))
        return Outcome.MOVED
    summary, group.pc = effect.summary, effect.edge.pc
    if count == ANY_ITERATION and summary.in_warps:
        _check_teams_agree(turn, summary)
    if count == ANY_ITERATION:
        check_interval(turn, summary)
        stains.check_pass(turn, summary.loop)
    if count == ANY_ITERATION or (summary.indexes and not turn.path.possible(turn.guard, turn.lanes)):
        if not group.folds:
            raise Contradiction
        close_side(run, turn.state, group, reached=False)
        return Outcome.MOVED
    if summary.is_wait and turn.path.possible(turn.guard, turn.lanes):
        turn.undecided(ENDLESS_WAIT)
    conditions = [_condition(turn, summary, test) for test in summary.tests if summary.indexes]

    def runs(iteration: Value) -> Value:
        every: list[Value] = [1, *(condition(iteration) for condition in conditions)]
        return restrict(reduce(t.both, every), turn.lanes)

    def has_ended(iteration: int) -> bool:
        return not turn.path.possible(t.both(turn.guard, runs(iteration)), turn.lanes)

    patience = _MOST_CONCRETE if summary.stores or summary.needs_each or run.tracing or not conditions else _FEW
    few = _FEW if summary.needs_each or all(is_concrete(values[slot]) for slot in summary.cursors) else _FEW_VAGUE
    if (conditions and count < few and has_ended(few - count)) or (is_known and count < patience):
        values[effect.count] = count + 1
        return Outcome.MOVED
    if summary.needs_each:
        raise TooCoarse(Precision(unrolled=set(summary.loop.exits)))
    last = _ENDLESS
    stains.enter_pass(turn, summary.loop)
    run.blame.summarized.add(summary.loop)
    run.blame.lengths.add(runs(1))
    if conditions and has_ended(_LONGEST):
        reach = next(1 << bits for bits in range(4, _LONGEST.bit_length()) if has_ended(1 << bits))
        last = bisect_left(range(reach), True, key=has_ended) - 1
    elif conditions and (end := _first_to_fail(runs)) is not None:
        last = end - 1
    elif run.precision.no_overflow and summary.counters:
        run.assume(NO_OVERFLOW)
        steps = (t.sub(value, values[slot]) for slot, value in counters_at(turn, summary, 1).items())
        last = MOST_STEPS // max([1, *(abs(step) for step in steps if isinstance(step, int))])
    team = _team_size(turn, summary) if summary.in_warps else 0
    threads = _agreeing_threads(turn, summary, team)
    values[effect.count + 1] = turn.state.symbols + 1
    iteration = turn.fresh(64, threads, most=max(last, 1), role=ITERATION)
    if isinstance(threads, int):
        run.blame.searches |= dict.fromkeys(symbols_of([iteration]), summary.loop)
    is_counted = len(conditions) == len(summary.loop.exits) and not turn.stands_for_many
    if is_counted and last < _ENDLESS and not run.inputs.sample:
        condition = runs(atom("local", (), 0, last + 2, SOME_ITERATION))
        sweep = Sweep(summary.loop, group.cta, turn.lanes, iteration, turn.state.symbols, condition)
        turn.state.maybe_written[sweep] = turn.guard
    # Without a guard, its accesses would count as sure ones.
    guard = t.both(runs(iteration), turn.fresh(1, threads))
    counters = counters_at(turn, summary, iteration)
    unknown = sorted(summary.changed.intersection(run.program.live(group.pc)) - counters.keys())
    interval = guess_interval(turn, summary, unknown)
    limits = {slot: _most_in(turn, summary, slot) for slot in unknown}
    for slot in unknown:
        owners = threads
        if summary.in_warps and tile_of(restrict(values[slot], group.mask), group.mask) >= team:
            run.met.common_in_teams[summary.loop].add((slot, team))
        elif summary.in_warps:
            owners = restrict(run.thread_ids, group.mask)
        values[slot] = turn.fresh(run.program.bits(slot), owners, limits[slot])
    for slot, value in counters.items():
        values[slot] = value
    guard = t.both(guard, is_kept(turn, interval)) if interval else guard
    values[run.program.guard], values[effect.count] = t.both(values[run.program.guard], guard), ANY_ITERATION
    return Outcome.MOVED


def _most_in(turn: Turn, summary: Summary, slot: Slot, depth: int = 0) -> int | None:
    """If it never holds a negative or a greater number in the loop, as an index that is masked after each step."""
    program, spans = turn.run.program, [span(turn.values[slot])]

    def anything(source: Slot) -> Value:
        if source not in summary.changed:
            return turn.values[source]
        most = _most_in(turn, summary, source, depth + 1) if depth < _DEEPEST else None
        return atom("local", (), 0, (1 << program.bits(source)) - 1 if most is None else most, ("any", source))

    for node in summary.loop.nodes.intersection(program.kernel.flow.writers[slot]):
        if not (isinstance(node.effect, Compute) and node.effect.exact and len(node.writes) == 1):
            return None
        spans.append(span(cast(Value, node.effect.function(*map(anything, node.effect.inputs)))))
    lows, highs = zip(*spans, strict=True)
    return max(*highs, 1) if min(lows) >= 0 and max(highs) < _LONGEST else None


def _first_to_fail(runs: Condition) -> int | None:
    """For a test of known numbers that later iterations would pass again, as one for a single value would."""
    outcomes = takewhile(is_concrete, map(runs, range(_LONGEST_KNOWN)))
    return next((iteration for iteration, outcome in enumerate(outcomes) if outcome == 0), None)


def _check_teams_agree(turn: Turn, summary: Summary) -> None:
    """The pass took its lanes to agree where they did after the first iteration. So they must after any."""
    mask, common = turn.group.mask, turn.run.met.common_in_teams[summary.loop]
    if any(tile_of(restrict(turn.values[slot], mask), mask) < size for slot, size in common):
        raise TooCoarse(Precision(unrolled=set(summary.loop.exits)))


def _team_size(turn: Turn, summary: Summary) -> int:
    """The lanes of such a tile are in the same iteration."""
    run, mask = turn.run, turn.group.mask
    size = tile_of(restrict(turn.values[run.program.guard], mask), mask)
    run.met.common_in_teams.setdefault(summary.loop, set()).add((run.program.guard, size))
    return size


def _agreeing_threads(turn: Turn, summary: Summary, team: int) -> Value:
    run, mask = turn.run, turn.group.mask
    if summary.in_warps:
        return restrict(t.div(run.thread_ids, team), mask)
    if summary.sources is None:
        return restrict(run.thread_ids, mask)
    slots = [run.program.guard, *summary.sources.intersection(run.program.live(turn.group.pc))]
    return restrict(agreeing_threads(*(restrict(turn.values[slot], mask) for slot in slots)), mask)


def _evaluate(turn: Turn, summary: Summary, test: Test, iteration: Value) -> tuple[Value, Value | None]:
    """Whether that iteration passes the test, and the difference that it wants to be other than 0, if that is all."""
    values, difference = counters_at(turn, summary, iteration), None
    for node in test.computations:
        effect = node.effect
        assert isinstance(effect, Compute)
        inputs = [values.get(slot, turn.values[slot]) for slot in effect.inputs]
        result = effect.function(*inputs)
        assert not isinstance(result, tuple)
        values[effect.results[0]] = turn.run.as_meant(node, result, inputs)
        difference = effect.compares and turn.run.as_meant(node, effect.compares(*inputs[:2]), inputs)
    stays = values.get(test.predicate, turn.values[test.predicate])
    stays = stays if test.stays_if else t.negate(stays)
    return stays, difference if difference is not None and stays == t.negate(t.equal(difference)) else None


def _condition(turn: Turn, summary: Summary, test: Test) -> Condition:
    """An iteration runs only if the one before it passed the test. If that one counts down to 0, so did all before."""
    evaluate = partial(_evaluate, turn, summary, test)
    some = atom("local", (), 0, _ENDLESS, ("any", "iteration"))
    first, second, general = (evaluate(iteration)[1] for iteration in (0, 1, some))
    if first is not None and second is not None and general is not None:
        bits = max(map(turn.run.program.bits, summary.changed.intersection(test.computations[-1].reads)), default=64)
        step = t.congruent(t.sub(second, first), bits)
        wraps = t.sub(general, t.add(first, t.mul(step, some)))
        is_linear = wraps == 0 or (t.congruent(wraps, bits) == 0 and max(map(abs, span(first))) < 2 << bits)
        if is_linear and isinstance(step, int) and step:
            distance = t.scale(first, -1 if step > 0 else 1)
            for left in dict.fromkeys((distance, t.unsigned(distance, bits))):  # the plainer one first
                is_reached = t.both(t.at_least(left), t.equal(t.mod(left, abs(step))))
                if not turn.path.possible(t.both(turn.guard, t.negate(is_reached)), turn.lanes):
                    return partial(_is_within, left, abs(step))
    return lambda iteration: evaluate(t.add(iteration, -1))[0]


def _is_within(distance: Value, step: int, iteration: Value) -> Value:
    return t.at_least(distance, t.scale(iteration, step))
