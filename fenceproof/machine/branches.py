"""Branches: a fork of the path, a split of the group, or both sides under guards."""

from __future__ import annotations

from fenceproof.analyze import Precision
from fenceproof.analyze.program import NO_LOOP, Branch, Clamp, Edge, PickStage
from fenceproof.machine.counters import counters_at_exit
from fenceproof.machine.handlers import handles
from fenceproof.machine.memory.copies import note_bypassed
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import TooCoarse
from fenceproof.machine.state.tables import Fold, Group, State
from fenceproof.machine.sync.groups import split
from fenceproof.machine.sync.idle import stay_idle
from fenceproof.machine.sync.optional import is_up_to_each_team
from fenceproof.machine.turn import Outcome, Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.chains import as_line
from fenceproof.terms.facts import Contradiction
from fenceproof.terms.path import extremes
from fenceproof.terms.rewrite import mask_of, partition, restrict, substitute
from fenceproof.terms.term import (
    Term,
    Value,
    atom,
    atoms_in,
    is_approximate,
    is_concrete,
    is_data,
    is_varying,
    symbols_of,
)
from fenceproof.terms.turns import pointwise
from fenceproof.terms.wraps import under

_WIDEST = 1 << 64


def follow(state: State, group: Group, edge: Edge) -> None:
    group.pc = edge.pc
    # Where the sides of a fold meet at the head of a loop, the iteration ends once all have come.
    if edge.repeats != NO_LOOP and not (group.folds and group.folds[-1].join == edge.pc):
        group.resting, state.repeats = True, max(state.repeats, edge.repeats)
        group.lazy = edge.feeds
        for other in state.groups if edge.feeds else ():
            other.was_fed = True
    if edge.leaves > state.leaves:
        state.leaves = edge.leaves


def _condition(turn: Turn) -> Value:
    return restrict(turn.predicate(), turn.group.mask)


@handles(Branch)
def branch(turn: Turn, effect: Branch) -> Outcome:
    group = turn.group
    turn.lanes = group.mask
    if effect.index is not None:
        cases = turn.cases(turn.unsigned(effect.index))
        if any(index >= len(effect.edges) for _, (index,) in cases):
            turn.undecided("the index of `brx.idx` can lie outside its list")
        if group.folds and len(cases) > 1:
            turn.undecided("threads part at `brx.idx` under a condition that depends on data")
        _part(turn, effect, [(lanes, effect.edges[index]) for lanes, (index,) in cases])
        return Outcome.MOVED
    taken = asked = _condition(turn)
    if effect.is_second_test and group.folds:
        if not stay_idle(turn, t.negate(taken) if effect.goes_on else taken, insists=True):
            raise TooCoarse(Precision(exact={turn.node}))
        taken = int(effect.goes_on == 0)
    if isinstance(taken, Term) and taken.parts:
        if turn.node in turn.run.kernel.waits.retries and any(part.op == "try" for part in atoms_in([taken])):
            return _retry(turn, effect, taken)
        taken = _decided(turn, effect, taken)
    if not effect.is_plain or effect.waits:
        _note_sides(turn, effect, asked, taken)
    if effect.copying and is_concrete(taken):
        jumping = mask_of(taken, group.mask)
        for side, absent in zip(effect.copying, (group.mask ^ jumping, jumping), strict=True):
            note_bypassed(turn, side if absent else (), absent)
    if isinstance(taken, int):
        _follow_side(turn, effect, effect.edges[0 if taken else -1])
    elif is_concrete(taken) and not group.folds:
        jumping = mask_of(taken, group.mask)
        _part(turn, effect, [(jumping, effect.edges[0]), (group.mask ^ jumping, effect.edges[-1])])
    else:
        _fold(turn, effect, taken)
    return Outcome.MOVED


def _follow_side(turn: Turn, effect: Branch, edge: Edge) -> None:
    group = turn.group
    if group.folds and effect.stays is not None and edge is effect.edges[1 - effect.stays]:
        leaves = turn.predicate() if effect.stays else t.negate(turn.predicate())
        for slot, value in counters_at_exit(turn, leaves).items():
            turn.values[slot] = value
        if group.folds[-1].waiting and edge.pc != effect.join and _ends_pass(turn, edge):
            # The code at a `break` comes after the rest of the pass, which also stands for earlier iterations.
            group.folds[-1].waiting.insert(0, (edge, group.values))
            close_side(turn.run, turn.state, group, reached=False)
            return
    follow(turn.state, group, edge)


def _ends_pass(turn: Turn, edge: Edge) -> bool:
    return not {*turn.summarized_loops} <= {*turn.run.program.steps[edge.pc].node.block.loops}


def _note_sides(turn: Turn, effect: Branch, asked: Value, taken: Value) -> None:
    group, sides = turn.group, [0 if taken else 1] if isinstance(taken, int) else [0, 1]
    turn.run.notes.sides.update((turn.node, side) for side in sides)
    if not effect.waits:
        return
    # A wait that ends for some inputs must not stand for the same wait with the others.
    if not any(effect.waits[side] for side in sides):
        group.waits_on = frozenset()
    elif isinstance(asked, Term) and asked.parts:
        group.waits_on |= {(_nameless(asked), _nameless(taken))}


def _nameless(condition: Value) -> Value:
    """The same in each round, although rounds name their counters anew."""
    counters = sorted((s for s in symbols_of([condition]) if s.op == "local"), key=lambda symbol: symbol.index)
    return substitute(condition, {s: atom("local", (), -_WIDEST, _WIDEST, ("any", k)) for k, s in enumerate(counters)})


@handles(Clamp)
def clamp(turn: Turn, effect: Clamp) -> None:
    compute = effect.compute
    result = compute.function(*(inputs := [turn.values[slot] for slot in compute.inputs]))
    assert not isinstance(result, tuple)
    result = turn.run.as_meant(turn.node, result, inputs)
    for part, factor in result.parts if isinstance(result, Term) else ():
        if turn.stands_for_many:
            break
        if part.op == "when" and not part.varying and all(symbol.op == "input" for symbol in part.symbols):
            chosen = part.args[1] if turn.path.decide(part.args[0]) else 0
            result = t.add(result, t.scale(t.sub(chosen, part.term), factor))
    turn.write(compute.results[0], result)


@handles(PickStage)
def pick_stage(turn: Turn, effect: PickStage) -> None:
    *sides, condition = (turn.values[slot] for slot in effect.compute.inputs)
    if not (is_varying(own := restrict(condition, turn.lanes)) or turn.stands_for_many):
        condition = int(turn.path.decide(own))
    result = effect.compute.function(*sides, condition)
    assert not isinstance(result, tuple)
    turn.write(effect.compute.results[0], result)


def _retry(turn: Turn, effect: Branch, taken: Term) -> Outcome:
    """Takes the side on which an early try failed. Its spin orders no more than a success would have."""
    found = t.sole_atom(taken)
    if effect.retry is None or found is None or found[0].op != "try" or found[1] != (effect.retry == 1):
        raise TooCoarse(
            Precision(polls={node for node, tests in turn.run.kernel.waits.early.items() if turn.node in tests})
        )
    turn.group.expects = found[0].term
    follow(turn.state, turn.group, effect.edges[effect.retry])
    return Outcome.MOVED


def _decided(turn: Turn, effect: Branch, taken: Term) -> Value:
    """The condition as a number for each thread, unless both sides are to be run under guards."""
    run, path, guarded = turn.run, turn.path, turn.values[turn.run.program.guard] != 1
    if (known := turn.facts.truth(taken)) is not None:
        return int(known)
    if effect.survivor is not None:
        safe = taken if effect.survivor == 0 else t.negate(taken)
        run.assume("paths that end in `trap` or a failed assertion are not followed")
        run.notes.sides.add((turn.node, 1 - effect.survivor))
        if not guarded and not _depends_on_data(safe):
            for instance in partition(safe, turn.lanes):
                turn.facts.assume(instance)
        return int(effect.survivor == 0)
    if (
        effect.is_summarized
        and (effect.guardable or effect.skips_in_warps)
        and (turn.group.folds or turn.stands_for_many or effect.stays is not None)
    ):
        return taken
    if effect.goes_on is not None and stay_idle(turn, t.negate(taken) if effect.goes_on else taken):
        return int(effect.goes_on == 0)
    is_cheap = effect.only_reads and run.program.is_synchronous and not taken.varying
    if effect.skips and (is_cheap or is_data(taken)) and not (run.tracing or turn.node in run.program.exact_deciders):
        return taken
    if effect.skips_in_warps and not run.tracing and is_up_to_each_team(turn, taken, effect):
        return taken
    if effect.warp_loops and taken.varying and not run.tracing and is_up_to_each_team(turn, taken, effect):
        raise TooCoarse(Precision(in_warps=effect.warp_loops))
    if not taken.varying:
        is_quick = run.patience is not None or (run.tracing and is_approximate(taken))
        return (
            taken
            if effect.foldable and not run.tracing
            else int(path.decide(taken, first=(effect.stays != 0) != run.stays_first, quick=is_quick))
        )
    if not effect.guardable or (run.tracing and not guarded and not effect.foldable):
        return turn.concrete(taken)
    if effect.stays is not None and (bounds := extremes(taken if effect.stays == 0 else t.negate(taken))):
        some, every = bounds
        if not path.decide(some, first=False):
            return effect.stays
        if path.decide(every, first=False):
            return 1 - effect.stays
    return taken


def _depends_on_data(condition: Value) -> bool:
    return isinstance(condition, Term) and is_varying(condition) and extremes(condition) is None


def _part(turn: Turn, effect: Branch, sides: list[tuple[int, Edge]]) -> None:
    run, state, group = turn.run, turn.state, turn.group
    if len(sides) > 1 and effect.rejoins and not (group.joins and group.joins[-1][0] == effect.join):
        group.joins += ((effect.join, group.mask),)
    for lanes, edge in sides:
        follow(state, split(run, state, group, lanes), edge)


def _fold(turn: Turn, effect: Branch, taken: Value) -> None:
    group, slot = turn.group, turn.run.program.guard
    taken = under(taken, guard := group.values[slot])
    sides = [(effect.edges[0], t.both(guard, taken)), (effect.edges[-1], t.both(guard, t.negate(taken)))]
    if effect.stays is not None and effect.is_summarized:
        sides = [sides[1 - effect.stays], sides[effect.stays]]
    elif effect.stays is not None and effect.edges[1 - effect.stays].pc != effect.edges[effect.stays].pc:
        # A loop ends on some path only if it can be said that no thread goes on.
        if extremes(sides[effect.stays][1]) is None and not turn.choose(2):
            sides[effect.stays] = (effect.edges[effect.stays], 0)
        sides = [sides[1 - effect.stays], sides[effect.stays]]
    sides = [(edge, p) for edge, p in sides if turn.facts.truth(restrict(p, group.mask)) is not False]
    forks = effect.stays is not None and not effect.is_summarized
    if forks and len(sides) == 2 and (bounds := extremes(restrict(sides[1][1], group.mask))):
        sides = sides if turn.path.decide(bounds[0], first=False) else sides[:1]
    if effect.survivor is not None:
        sides = [(effect.edges[effect.survivor], guard)]
    if not sides:
        if not group.folds:
            raise Contradiction
        close_side(turn.run, turn.state, group, reached=False)
        return
    if not group.folds or group.folds[-1].join != effect.join:
        group.folds.append(Fold(effect.to_join, [guard], []))
    for edge, p in sides[1:]:
        other = group.values.copy()
        other[slot] = p
        group.folds[-1].waiting.append((edge, other))
    group.values[slot] = sides[0][1]
    _follow_side(turn, effect, sides[0][0])


def close_side(run: Run, state: State, group: Group, reached: bool = True) -> None:
    """One side of a fold has come to the join. Starts the next, or goes on with the merged values."""
    fold, slot = group.folds[-1], run.program.guard
    if reached and fold.merged is None:
        fold.merged = group.values
    elif reached and fold.merged is not None:
        chosen = restrict(t.given(group.values[slot], fold.outer[0]), group.mask)
        for live in run.program.live(fold.join):
            if live != slot:
                merged = pointwise(t.select, chosen, group.values[live], fold.merged[live])
                fold.merged[live] = run.blurred(live, merged if merged is fold.merged[live] else as_line(merged))
    if fold.waiting:
        edge, group.values = fold.waiting.pop()
        follow(state, group, edge)
        return
    group.folds.pop()
    group.values = fold.merged or group.values
    group.values[slot] = fold.outer[0]
    follow(state, group, fold.to_join._replace(leaves=NO_LOOP))
