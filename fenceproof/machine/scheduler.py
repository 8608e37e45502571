"""The canonical schedule. In each round every group runs until it blocks or starts another iteration of a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from enum import Enum, auto
from functools import cache, partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from fenceproof.analyze.flow import Node
from fenceproof.analyze.program import Branch, Clamp, Enter, Goto, PickStage, Repeat
from fenceproof.analyze.stains import Stain
from fenceproof.isa.effects import Compute, Effect, Slot, SmallCopy, Unknown, Wait
from fenceproof.machine import branches, loops, pure_regions
from fenceproof.machine.handlers import HANDLERS
from fenceproof.machine.idle_loops import IdleLoops
from fenceproof.machine.memory import accesses, allocations, copies, matrices, stains, tensorcore, tensormaps
from fenceproof.machine.memory.lifetimes import check_outlet
from fenceproof.machine.null_tests import on_base, tests_for_null
from fenceproof.machine.recall import Recall
from fenceproof.machine.rings.ring import Ring
from fenceproof.machine.rings.rotation import align_lags, bring_to_rest
from fenceproof.machine.rings.symmetry import Symmetry
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import Apart, Postponed
from fenceproof.machine.state.knowledge import whole_warps
from fenceproof.machine.state.tables import Group, State
from fenceproof.machine.sync import barriers, endings, fences, mbarriers, optional, registers, waiting
from fenceproof.machine.sync.groups import leave_behind, rejoin, split
from fenceproof.machine.turn import Outcome, Turn
from fenceproof.reductions import Reduction
from fenceproof.terms import algebra as t
from fenceproof.terms.blur import blurred_result, commuted
from fenceproof.terms.rewrite import restrict
from fenceproof.terms.term import Value, is_data, is_varying, span
from fenceproof.terms.turns import pointwise
from fenceproof.terms.wraps import wrapped_alike

# Importing these registers their handlers.
FAMILIES = (
    accesses, allocations, barriers, branches, copies, endings, fences, loops, matrices, mbarriers, pure_regions,
    registers, stains, tensorcore, tensormaps, waiting,
)  # fmt: skip

_STEPS_UNWATCHED = 16
_KEEP_RELATIONS = ("add", "sub", "mov", "cvt", "cvta", "neg", "not", "min", "max", "selp")
_COMMUTATIVE = ("add", "mul", "min", "max", "and", "or", "xor")


class Straight(NamedTuple):
    computations: list[Callable[[list[Value]], None]]  # in a row
    end: int  # the step after them
    cursors: tuple[Slot, ...]  # that they read before they write them


class Pause(Enum):
    ROUND = auto()  # some group stands at the head of a loop
    OFFERS = auto()  # only steps that must be interleaved are left: `Run.offers`
    MEETING = auto()  # the search has stopped it at a branch, to which other paths may have come alike
    FINISHED = auto()


def _as_meant(run: Run, node: Node, function: Callable[..., Any], *inputs: Value) -> Value:
    return run.as_meant(node, function(*inputs), inputs)


def _gathering(run: Run, slot: Slot, function: Callable[..., Any], *inputs: Value) -> Value:
    return run.blurred(slot, function(*inputs))


def _blurring(run: Run, node: Node, effect: Compute) -> Callable[..., Value | tuple[Value, ...]]:
    function, slot, holds = effect.function, effect.results[0], run.kernel.flow.slots.holds
    if len(effect.results) > 1:
        return function
    if roughly := run.program.slice.approximation(node):
        return roughly
    if tests_for_null(run, node, effect):
        function = partial(on_base, run, function)
    if run.precision.no_overflow:
        function = partial(_as_meant, run, node, function)
    if run.patience is None:
        return partial(_gathering, run, slot, function) if run.precision.counts else function
    scales = (
        node.name in ("mul", "mad", "shl")
        and isinstance(holds[effect.inputs[1]], int)
        and ".hi" not in node.instruction.opcode
    )
    is_simple = effect.exact and (scales or node.name in _KEEP_RELATIONS or node.instruction.opcode.endswith("pred"))
    blurred = partial(run.blurred, slot) if is_simple else partial(run.blurred, slot, tolerance=1)
    commutes, bits = (
        node.name in _COMMUTATIVE and len(effect.inputs) == 2 and ".wide" not in node.instruction.opcode,
        run.program.bits(slot),
    )

    is_float_test = node.name == "setp" and not effect.compares
    may_skip_term = (
        run.patience == 1 and (is_float_test or not effect.exact) and not run.kernel.origins.may_be_pointer(slot)
    )
    commutes &= not run.kernel.origins.may_be_pointer(slot)
    decides_meeting = node in run.program.tests_before_meetings

    def compute(*inputs: Value) -> Value:
        if may_skip_term and any(is_varying(value) and is_data(value) for value in inputs):
            run.blame.has_blurred, opcode, high = True, node.instruction.opcode, (1 << bits) - 1
            shared = commuted(opcode, inputs[0], inputs[1], bits, 0, high) if commutes else None
            return blurred_result(opcode, inputs, 0, high) if shared is None else shared
        result: Value = function(*inputs)  # type: ignore[assignment]
        if isinstance(result, int) or not result.parts:
            return result
        if decides_meeting and result.varying and not is_varying(agreed := wrapped_alike(result)):
            run.assume(f"the signed values that PTX line {node.instruction.line} compares are far from overflow")
            return blurred(agreed)
        if commutes and result.varying and not run.keeps_count(result):
            limits = span(result) if result.high - result.low < 1 << bits else (-(1 << bits - 1), (1 << bits - 1) - 1)
            if (shared := commuted(node.instruction.opcode, inputs[0], inputs[1], bits, *limits)) is not None:
                return shared
        return blurred(result)

    return compute


def _lowest_bit(function: Callable[..., Any], *inputs: Value) -> Value:
    return t.mod(function(*inputs), 2)


def _compile(run: Run, pc: int, effect: Compute, cursors: Set[Slot]) -> Callable[[list[Value]], None]:
    step, inputs, results = run.program.steps[pc], effect.inputs, effect.results
    select: Callable[[Value, Value, Value], Value] = t.select
    if len(results) == 1 and run.program.is_parity(pc + 1, results[0]):
        effect = replace(effect, function=partial(_lowest_bit, effect.function))
    if cursors.isdisjoint(results):
        function = _blurring(run, step.node, effect)
    else:  # a stage is never blurred, since each of its values is a case
        function, select = cache(partial(pointwise, effect.function)), cache(partial(pointwise, t.select))
    if run.precision.counts and cursors.isdisjoint(results):
        select = partial(_gathering, run, results[0], t.select)
    guard, negated, ghost, compares = step.guard, step.node.negated, step.ghost, effect.compares
    target = results[0]

    def general(values: list[Value]) -> None:
        holds = 1 if guard is None else t.negate(values[guard]) if negated else values[guard]
        if holds == 0:
            return
        if ghost is not None and compares is not None:
            values[ghost] = compares(values[inputs[0]], values[inputs[1]])
        computed = function(*[values[slot] for slot in inputs])
        for slot, value in zip(results, computed if isinstance(computed, tuple) else (computed,), strict=True):
            values[slot] = select(holds, value, values[slot])

    if guard is not None or ghost is not None or len(results) > 1 or len(inputs) > 3:
        return general
    single: Callable[..., Value] = function  # type: ignore[assignment]
    a, b, c = (*inputs, 0, 0)[:3]

    def unary(values: list[Value]) -> None:
        values[target] = single(values[a])

    def binary(values: list[Value]) -> None:
        values[target] = single(values[a], values[b])

    def ternary(values: list[Value]) -> None:
        values[target] = single(values[a], values[b], values[c])

    return (unary, binary, ternary)[len(inputs) - 1]


class _Straights(dict[int, Straight | None]):
    """By their first step. Each is compiled when a group first comes to it."""

    def __init__(self, run: Run, cursors: Set[Slot]) -> None:
        self._run, self._cursors = run, cursors

    def __missing__(self, start: int) -> Straight | None:
        run, cursors, end = self._run, self._cursors, start
        computations, read, written = [], set[Slot](), set[Slot]()
        while isinstance(effect := (step := run.program.steps[end]).effect, Compute):
            computations.append(_compile(run, end, effect, cursors))
            if cursors:
                read |= {*effect.inputs} - written & cursors
                written.update(effect.results if step.guard is None else ())
            end += 1
        self[start] = Straight(computations, end, tuple(sorted(read))) if computations else None
        return self[start]


def _perform(turn: Turn) -> Outcome | None:
    group, effect, trace = turn.group, turn.step.effect, turn.state.trace
    turn.run.work += 1
    if turn.run.work >= turn.run.watched + _STEPS_UNWATCHED:
        turn.run.watched = turn.run.work
        turn.run.watchdog()
    if effect.synchronizes and turn.run.program.slice.needs_its_threads(turn.node):
        if not group.folds:
            turn.decide_guard()
        elif turn.lanes:
            optional.keep_to_whole_teams(turn)
    if not turn.lanes and type(effect) not in (Branch, Enter, Repeat):
        if isinstance(effect, SmallCopy):
            copies.note_skipped(turn, effect)
        outcome = None
    else:
        try:
            if turn.state.unwritten:
                check_outlet(turn)
            outcome = HANDLERS[type(effect)](turn, effect)
        except Postponed:
            return Outcome.BLOCKED
        except Apart as apart:
            return _part(turn, apart.lanes)
        turn.run.notes.visited.add(turn.node)
    if outcome is not Outcome.BLOCKED:
        group.granted, group.has_met = None, False
        group.pc += outcome is None
        if turn.state.trace is not trace:
            turn.record("", counts=True)
    return outcome


def _part(turn: Turn, lanes: int) -> Outcome:
    group = turn.group
    if group.folds or turn.step.effect.blocks:
        turn.undecided("an address points into different memories in different threads")
    if not group.joins or group.joins[-1][0] != group.pc + 1:
        group.joins += ((group.pc + 1, group.mask),)
    split(turn.run, turn.state, group, lanes)
    return Outcome.MOVED


def _note_wait(run: Run, state: State, group: Group, wait: Wait) -> None:
    if run.program.steering_counters and wait.barrier.slot not in run.program.few_valued:
        address = state.facts.settle(restrict(group.values[wait.barrier.slot], group.mask))
        group.stage = address if isinstance(address, int) else group.stage


def _wake_for_empty_work(run: Run, state: State, is_idle: bool) -> bool:
    """Roles that have skipped a piece of work did not ask for its producer, which would fall behind without end.

    Nor does one that a table has told to skip a step, or whose idle loop a concrete run would follow to its end.
    """
    lazy = [group for group in state.groups if group.lazy and not group.resting]
    starting = [g for g in state.groups if lazy and g.resting and run.program.starts_outer_loop(g.pc)]
    has_skipped = lazy and is_idle and (run.tracing or run.kernel.skips_copies_by_data)
    if not has_skipped and (not starting or any(group.was_fed for group in starting)):
        return False
    for group in lazy:
        group.lazy = False
    return True


def _needs_no_table(effect: Effect) -> bool:
    """It can then be taken while the tables of a state lag behind the steps that were recalled."""
    if isinstance(effect, Branch):
        return effect.goes_on is None
    return isinstance(effect, Clamp | Enter | PickStage | Stain | Unknown)


class Scheduler:
    def __init__(self, run: Run, rings: Sequence[Ring] = (), cursors: Set[Slot] = frozenset()) -> None:
        self.run, self.steps = run, run.program.steps
        self.straights = _Straights(run, cursors)
        self._waits_in = cache(lambda loop: any(isinstance(node.effect, Wait) for node in loop.nodes))
        self._idle_loops = IdleLoops(run)
        self.symmetry = Symmetry(rings, _perform)
        self.perform = self.symmetry.perform if rings else _perform
        recalls = not (run.tracing or run.survey) and run.uses(Reduction.RECALL)
        self.recall = Recall(run, self.perform) if recalls else None
        self._private = [not run.precision.unwritten and _needs_no_table(step.effect) for step in self.steps]

    def advance(self, state: State, turning: tuple[Ring, ...] = ()) -> Pause:
        """Runs to the end of a round. After a `Fork` or a `Choice` it goes on at the step that raised it."""
        self.symmetry.turning = turning
        self._idle_loops.leave(state)
        if self.recall is None:
            return self._advance(state)
        self.recall.context = sum(1 << ring.turn.name for ring in turning)
        self.recall.enter(state)
        try:
            return self._advance(state)
        finally:
            self.recall.catch_up(state)

    def _advance(self, state: State) -> Pause:
        run, groups, changes = self.run, state.groups, state.changes
        while True:
            idle = 0
            run.offers.clear()
            while idle < len(groups):
                state.turn %= len(groups)
                group = groups[state.turn]
                if group.mask and not (group.resting or group.held or group.lazy) and self._run(state, group):
                    idle = 0
                    run.offers.clear()
                else:
                    idle += 1
                state.turn += 1
            groups[:] = sorted((g for g in groups if g.mask), key=lambda g: (g.cta, g.mask & -g.mask))
            state.turn = 0
            if any(group.resting for group in groups):
                if self._release_other_roles(state) or _wake_for_empty_work(run, state, state.changes == changes):
                    continue
                return Pause.ROUND
            if any(group.lazy for group in groups):
                for group in groups:
                    group.lazy = False
                continue
            if self.recall is not None:
                self.recall.catch_up(state)
            parked = [(g.cta, g.joins[-1]) for g in groups if g.joins and g.joins[-1][0] == g.pc and not g.held]
            if run.offers and not parked:
                return Pause.OFFERS
            if not groups:
                endings.check_exits(run, state)
                return Pause.FINISHED
            if not parked and (state.stalled or not run.tracing):
                bring_to_rest(run, state)
                endings.judge_stall(run, state)
            if not parked:
                state.stalled = True
                continue
            # Waiting for the other side of a branch is only our habit, so it must never cause a deadlock.
            leave_behind(run, state, *min(parked, key=lambda entry: entry[1][1].bit_count()))

    def _release_other_roles(self, state: State) -> bool:
        """Warps do not wait at a join for a loop that may wait for them. It would run a whole ring ahead."""
        for group in (group for group in state.groups if group.resting and group.joins):
            loops, own = self.steps[group.pc].node.block.loops, whole_warps(group.mask)
            for join in group.joins:
                parked = (g for g in state.groups if g.cta == group.cta and g.pc == join[0] and join in g.joins)
                if any(other.mask & ~own for other in parked):
                    outside = self.steps[join[0]].node.block.loops
                    if any(self._waits_in(loop) for loop in loops if loop not in outside):
                        leave_behind(self.run, state, group.cta, join)
                        return True
        return False

    def _run(self, state: State, group: Group) -> bool:
        """Whether the group moved."""
        run, steps, straights, recall, moved = self.run, self.steps, self.straights, self.recall, False
        private = self._private
        while group.mask and not (group.resting or group.held):
            pc = group.pc
            if group.folds and group.folds[-1].join == pc:
                branches.close_side(run, state, group)
            elif group.joins and group.joins[-1][0] == pc and not group.folds:
                if not rejoin(run, state, group):
                    break
            else:
                values = group.values
                if (straight := straights[pc]) is not None:
                    computations, end, cursors = straight
                    if len(cursors) > 1:
                        align_lags(run, state, group, cursors)
                    for compute in computations:
                        compute(values)
                    pc = group.pc = end
                    moved = True
                step = steps[pc]
                effect = step.effect
                if type(effect) is Wait:
                    _note_wait(run, state, group, effect)
                if type(effect) is Goto:
                    branches.follow(state, group, effect.edge)
                elif (
                    type(effect) is Branch
                    and effect.is_plain
                    and not effect.copying
                    and type(taken := values[step.guard or 0]) is int
                ):
                    branches.follow(state, group, effect.edges[0 if bool(taken) != step.node.negated else -1])
                elif recall is None or private[pc]:
                    if self.perform(Turn(run, state, group, step)) is Outcome.BLOCKED:
                        break
                elif recall.take(state, group, step) is Outcome.BLOCKED:
                    break
            moved = True
        return moved
