"""Follows every path of a run, until each ends or comes to a state that an earlier one covers."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from typing import NoReturn

from msgspec import Struct

from fenceproof.analyze import Precision
from fenceproof.analyze.flow import Node
from fenceproof.analyze.origins import refs_of
from fenceproof.analyze.program import NO_LOOP
from fenceproof.errors import Undecided
from fenceproof.isa.effects import Wait
from fenceproof.machine.loops import ENDLESS_WAIT
from fenceproof.machine.memory.cells import CELLS_IN_A_STEP
from fenceproof.machine.rings.ring import Ring, Unturn
from fenceproof.machine.rings.rotation import bring_to_rest
from fenceproof.machine.run import Run
from fenceproof.machine.scheduler import Pause, Scheduler
from fenceproof.machine.state.events import Choice, FailedPoll, Fault, StartOver, TooCoarse, Trapped, Violation
from fenceproof.machine.state.tables import Group, State
from fenceproof.machine.sync.endings import judge_stall
from fenceproof.machine.sync.flags import check_warps_together
from fenceproof.prove.counting_down import candidates_for_last
from fenceproof.prove.effort import Effort, too_many_values
from fenceproof.prove.induction.marks import Induction, Later, Lineage, NoFixedPoint, Scouted
from fenceproof.prove.small_inputs import (
    is_plainly_impossible,
    is_possible,
    is_unusual,
    limits_that_overflow,
    overflowing_inputs,
    overflowing_words,
    smaller_summands,
)
from fenceproof.reductions import Reduction
from fenceproof.terms.algebra import negate
from fenceproof.terms.facts import Contradiction
from fenceproof.terms.path import Fork, NoAnswer, TooManyValues
from fenceproof.terms.rewrite import restrict
from fenceproof.terms.term import Value, is_approximate, is_varying, leaves_of
from fenceproof.terms.turns import turns_in

_TRIAL_ROUNDS = 4
_MOST_FALSE_ALARMS = 3
_WORK_OF_FORK = 250  # in a concrete run, whose conditions nothing lets go of
_FEW_FORKS = 4  # at one branch; after more, the paths that come there are compared
_MANY_FORKS = 24  # at one branch, which are then put down to overflow, if its condition has any
_AFTER_OVERSIGHT = 40  # steps in which a search that must start again looks for more reasons to
_MOST_FLAG_WRITES = 128  # in a loop; they are part of the key, so no fixed point would come
_BEFORE_RESTART, _BEFORE_WISHES = 24, 400  # steps in which more wishes are collected, if one is needed and if not

Option = tuple[int, int]  # a group, and how many of its flag's newest writes it misses
Order = Callable[[list[Option], set[int]], list[Option]]  # from the best; it is told which groups spin


class OutOfTime(Exception):
    pass


class _Exhausted(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Limits:
    deadline: float
    rounds: int  # on one path
    steps: int  # rounds and forks, over all paths
    induction: bool = False
    on_step: Callable[[], bool] = lambda: False  # True ends the search
    work: float = math.inf
    on_work: Callable[[], None] = lambda: None  # also within a round
    effort: Effort = field(default_factory=Effort)
    order: Order | None = None  # the only one of the flags that is followed; such a search proves nothing
    laps: int = 0  # after so many, a path leaves a loop where it can, and is cut where it cannot
    is_try: bool = False


class Suspicion(Struct, frozen=True):
    violation: Violation
    state: State
    fatal: bool
    stalled: bool = False  # some threads wait for a flag, and no thread can end that


@dataclass(slots=True)
class _Task(Lineage):
    pause: Pause | None = None  # reached, but not yet dealt with
    was_put_off: bool = False  # at this pause
    hopeful: bool = False  # at its station, a poll had been taken to succeed and had not yet
    option: Option | None = None  # that it is to take. Until then it shares its state with the other options


class Search:
    def __init__(self, run: Run, limits: Limits, whole_grid: bool = True, scouted: Scouted | None = None) -> None:
        self.run, self.limits, self.whole_grid = run, limits, whole_grid
        scouted = scouted or Scouted()
        self._rings = rings = scouted.rings
        self.scheduler = Scheduler(run, rings.all if rings else (), scouted.cursors)
        if rings:
            rings.start_search(self._relies_on)
        self.steps = 0
        self.cut_at: int | None = None  # the line of a loop in which a path was given up
        self.exhausted = False  # the limit on steps was reached
        self.undecided: list[tuple[Undecided, bool]] = []  # and whether the state was generalized
        self.finished: list[State] = []
        self.cut: list[State] = []  # and those that did not, as far as they came
        self.finishes = False  # some path has come to the end of the kernel
        self.traps = False  # and some to a failed assertion
        self.keeps_finished = run.survey is not None or run.tracing
        self.induction = Induction(run, limits.induction, scouted, self.scheduler.recall)
        self._stack: list[_Task] = []
        self._running: list[_Task] = []
        self._false_alarms: set[frozenset[Value]] = set()  # by their paths
        self._oversights = self._overlooked_at = self._needed_at = 0
        self._needs = Precision()
        self._outer_laps, self._has_split_on_data = 0, False
        self._forks: Counter[Node | None] = Counter()
        self._failed_polls: set[Node] = set()
        self._turned_and_covered: set[Ring] = set()
        run.watchdog = self._watch

    @property
    def complete(self) -> bool:
        return self.cut_at is None and not (self.exhausted or self.undecided or self._stack)

    @property
    def has_rings(self) -> bool:
        return bool(self._rings and self._rings.all)

    def _relies_on(self, ring: Ring) -> bool:
        """Whether a state that was turned is still to be followed, itself or as the one that covers it."""
        return ring in self._turned_and_covered or any(ring in task.turned for task in (*self._stack, *self._running))

    def suspicions(self) -> Iterator[Suspicion | None]:
        """Also yields None after each path, so that the caller can stop."""
        run, progress = self.run, self.induction.progress
        if run.interest is not None:
            run.interest.start_search()
        self._stack.append(_Task(run.start()))
        while self._stack and not self.exhausted:
            task, fault = self._stack.pop(), None
            if task.mark and task.mark.is_superseded and task.station is task.mark.station:
                continue
            if task.option:
                task = self._granted(task, *task.option)
            self._running[:] = [task]
            try:
                self._follow(task)
            except Fork as fork:
                self._fork(task, fork.condition)
            except Choice as choice:
                self._stack += [self._granted(task, task.state.turn, k) for k in self._outcomes(task, choice)]
            except Unturn as unturn:
                self._stack += self._positions_of(task, unturn.ring)
            except Trapped:
                self.traps = True
                progress.end(task.station)
            except (Contradiction, _Exhausted):
                pass
            except FailedPoll:
                self._note_failed_poll(task)
            except Fault as raised:
                fault = raised.violation
                self.cut += [task.state] if run.survey else []
                progress.end(task.station)
            except (TooManyValues, NoAnswer) as error:
                term = error.term if isinstance(error, TooManyValues) else 0
                if run.blame.has_blurred and any(leaf.op == "named" for leaf in leaves_of([term])):
                    raise TooCoarse(run.precision.sharper()) from None
                self._give_up(task, too_many_values(term, run.inputs, self._line(task)))
            except Undecided as error:
                self._give_up(task, Undecided(error.cause, error.line or self._line(task), error.remedy))
            if (interest := run.interest) and (interest.oversights or interest.was_hasty):
                if fault or run.notes.errors or task.state.suspect:
                    interest.blame()
                    self._distrust(())
                if interest.oversights:
                    continue
            if task.ended and (fault or run.notes.errors):
                self._distrust(task.ended)
            if run.blame.needs and self._stack and not run.tracing:
                continue
            if run.blame.needs:
                raise TooCoarse(run.blame.needs)
            if run.blame.wishes and (run.notes.errors or fault or self.undecided or task.state.suspect):
                raise TooCoarse(run.blame.wishes)
            while run.notes.errors:
                violation, state = run.notes.errors.pop(0)
                if self._is_possible(state):
                    yield Suspicion(violation, state, False)
                else:
                    run.notes.reported.discard((violation.kind, violation.events[0].node))
                    if self.scheduler.recall is not None:
                        self.scheduler.recall.forget()  # or the step would not report it on another path
            if (fault := _first_cause(task.state.suspect, fault, ended=not task.state.groups)) and self._is_possible(
                task.state
            ):
                yield Suspicion(fault, task.state, True, stalled=task.pause is Pause.OFFERS)
            yield None
        if run.interest and run.interest.oversights:
            self._distrust(())
        if run.blame.wishes and (run.blame.needs or not self.complete):
            raise TooCoarse(run.blame.wishes)
        if self.whole_grid and not self.exhausted:
            yield from self._endless_waits()

    def _positions_of(self, task: _Task, ring: Ring) -> list[_Task]:
        assert self._rings
        turning, ended = tuple(other for other in task.turning if other is not ring), task.ended | {ring}
        tasks = [replace(task, state=task.state.copy(), turning=turning, ended=ended) for _ in range(ring.period)]
        for position, each in enumerate(tasks):
            self._rings.rotation(ring).fix(each.state, position)
        return tasks

    def _distrust(self, rings: Iterable[Ring]) -> NoReturn:
        """An alarm may stem from an oversight, or from a position that no launch brings these rings to."""
        notes = self.run.notes
        notes.reported -= {(violation.kind, violation.events[0].node) for violation, _ in notes.errors}
        notes.errors.clear()
        for ring in rings:
            ring.is_dropped = True
        raise StartOver

    def _endless_waits(self) -> Iterator[Suspicion]:
        for state in filter(self._is_possible, self.induction.progress.endless()):
            if self.run.blame.wishes:
                raise TooCoarse(self.run.blame.wishes)
            bring_to_rest(self.run, state)
            for group in state.groups:
                group.granted = None
            try:
                if (line := self._repeats_on_data(state)) is not None:
                    raise Undecided(ENDLESS_WAIT, line)
                judge_stall(self.run, state)
            except Trapped:
                pass
            except Fault as fault:
                yield Suspicion(fault.violation, state, True, stalled=True)
            except Undecided as error:
                self.undecided.append((error, False))

    def _repeats_on_data(self, state: State) -> int | None:
        """The line of a loop that plain reads of shared memory end, if some threads are about to repeat it."""
        kernel, steps = self.run.kernel, self.run.program.steps
        for node in (steps[group.pc].node for group in state.groups if group.resting and kernel.loops_on_shared_data):
            loops = kernel.loops_on_shared_data.intersection(node.block.loops[-1:])
            if loops and loops.isdisjoint(kernel.flag_waits.loops.values()):
                return node.instruction.line
        return None

    def _note_failed_poll(self, task: _Task) -> None:
        """Only the state that the path came from is real, and only if no poll was bound to succeed there."""
        if not task.hopeful:
            self.induction.progress.wait(task.station, task.state)

    def _node(self, task: _Task) -> Node | None:
        groups = task.state.groups
        return self.run.program.steps[groups[task.state.turn % len(groups)].pc].node if groups else None

    def _line(self, task: _Task) -> int | None:
        return node.instruction.line if (node := self._node(task)) else None

    def _looping(self, state: State) -> Node:
        resting = next((group for group in state.groups if group.resting), state.groups[0])
        return self.run.program.steps[resting.pc].node

    def _is_possible(self, state: State) -> bool:
        """Asked of a path that ends in an alarm. Blurring that leads to several impossible ones costs too much."""
        self.run.solver.ask_about("the path of an alarm is impossible")
        if is_possible(self.run, state.facts.conditions()):
            return True
        self._false_alarms.add(frozenset(state.facts.conditions()))
        # Its siblings would each run on to an alarm of their own.
        while self._stack and is_plainly_impossible(self.run.solver, self._stack[-1].state.facts.conditions()):
            self._stack.pop()
        if self.run.blame.has_blurred and len(self._false_alarms) > _MOST_FALSE_ALARMS:
            raise TooCoarse(smaller_summands(self.run) or self.run.precision.sharper())
        return False

    def _may_finish(self, state: State) -> bool:
        """What a path assumes so as not to trap may rule out every input."""
        conditions = state.facts.conditions()
        self.run.solver.ask_about("some launch runs to its end")
        try:
            return not conditions or self.run.solver.example(conditions) is not None
        except NoAnswer:
            return True

    def _give_up(self, task: _Task, error: Undecided) -> None:
        self.induction.progress.end(task.station)
        if task.ended:
            self._distrust(task.ended)
        if self._is_possible(task.state):
            self.undecided.append((error, task.generalized))
            self.limits.effort.obstacle = error

    def _spend(self) -> None:
        self.steps += 1
        self.exhausted = self.steps > self.limits.steps or self.limits.on_step()
        if (interest := self.run.interest) and interest.oversights > self._oversights:
            self._oversights, self._overlooked_at = interest.oversights, self.steps
        if self._oversights and (self.exhausted or self.steps - self._overlooked_at > _AFTER_OVERSIGHT):
            self._distrust(())
        if (needs := self.run.blame.needs) is not self._needs and needs != self._needs:
            self._needs, self._needed_at = needs, self.steps
        if needs and self.steps - self._needed_at > _BEFORE_RESTART:
            raise TooCoarse(self.run.blame.needs)
        may_help = self._has_split_on_data and not self.run.blame.has_forgotten_numbers
        if self.run.blame.wishes and self.steps > _BEFORE_WISHES and may_help:
            raise TooCoarse(self.run.blame.wishes)
        if self.run.blame.has_forgotten_numbers and self.run.notes.open:
            raise TooCoarse(Precision(numbers=True))
        if time.monotonic() > self.limits.deadline:
            raise OutOfTime

    def _watch(self) -> None:
        self.limits.effort.work.update(filter(None, map(self._node, self._running)))
        if time.monotonic() > self.limits.deadline:
            raise OutOfTime
        if self.run.work > self.limits.work:
            self.exhausted = True
            raise _Exhausted
        self.limits.on_work()

    def _fork(self, task: _Task, condition: Value) -> None:
        if turns := turns_in(condition):
            self._distrust(ring for ring in task.turning if ring.turn in turns)
        if node := self._node(task):
            self.limits.effort.note_fork(node, condition, self.run.inputs)
        # The roles of a ring would each count on past an overflow in their own way.
        if self.run.interest and node and node.block.loops and (free := overflowing_inputs(self.run, condition)):
            raise TooCoarse(Precision(moderate=free))
        if node and node.block.loops and (words := overflowing_words(self.run, condition)):
            raise TooCoarse(Precision(moderate=words, summed=words))
        self.run.blame.splits.add(condition)
        self._has_split_on_data |= is_approximate(condition)
        self.run.work += _WORK_OF_FORK * self.run.tracing
        self._spend()
        self._forks[node] += 1
        may_narrow = self._forks[node] == _MANY_FORKS and self.run.keeps_to_small_inputs and self.limits.induction
        if may_narrow and (less := Precision(moderate=limits_that_overflow(self.run)) or smaller_summands(self.run)):
            raise TooCoarse(less)
        if self.run.blame.needs and self._forks[node] > 1:
            return  # the search must start again, and only new code can give it more reasons to
        is_busy = self._forks[node] > _FEW_FORKS and node is not None and node is node.block.branch
        if is_busy and self.induction.can_meet(task.state) and self._meet(task):
            return
        is_last_lap = self.limits.laps and not self._forks[node] % self.limits.laps
        if is_last_lap or (self.run.stays_first and is_unusual(condition)):
            condition = negate(condition)
        for side, p in ((replace(task, state=task.state.copy()), negate(condition)), (task, condition)):
            try:
                side.state.facts.assume(p)
            except Contradiction:
                continue
            self._stack.append(side)

    def _meet(self, task: _Task) -> bool:
        """Only once for a step, and not at a pause: else the state would be covered by its own mark."""
        (group,) = (group for group in task.state.groups if group.mask)
        guard = self.run.program.steps[group.pc].guard
        if group.has_met or task.pause is not None:
            return False
        if guard is not None and is_varying(restrict(group.values[guard], group.mask)):
            return False  # nor may it forget which threads take the branch together
        group.has_met, task.pause, task.state.groups[:], task.state.turn = True, Pause.MEETING, [group], 0
        self._stack.append(task)
        return True

    def _outcomes(self, task: _Task, choice: Choice) -> Iterable[int]:
        """The last is followed first. A try follows only that, so there each poll fails once, which orders less."""
        node, outcomes = self._node(task), range(choice.outcomes)
        if self.limits.is_try and node and isinstance(node.effect, Wait) and node not in self._failed_polls:
            self._failed_polls.add(node)
            return outcomes
        return reversed(outcomes)

    def _granted(self, task: _Task, group: int, outcome: int) -> _Task:
        state = task.state.copy()
        state.turn, state.groups[group].granted = group, outcome
        return replace(task, state=state, pause=None, option=None)

    def _all_granted(self, task: _Task, groups: list[Group], but: Group) -> _Task:
        state = task.state.copy()
        for old, new in zip(task.state.groups, state.groups, strict=True):
            new.granted = 0 if old in groups and old is not but else new.granted
        return replace(task, state=state, pause=None)

    def _follow(self, task: _Task) -> None:
        state = task.state
        while not self.exhausted:
            task.pause = task.pause or self.scheduler.advance(state, task.turning)
            if self.run.precision.flags:
                check_warps_together(state)
            if task.pause is Pause.FINISHED:
                self.finishes = self.finishes or not self.run.notes.sides or self._may_finish(state)
                self.induction.progress.end(task.station)
                self.finished += [state] if self.keeps_finished else []
                return
            self._spend()
            self.run.solver.ask_about("an earlier state covers this one", self._looping(state).instruction.line)
            try:
                if self.induction.is_covered(
                    task, task.pause is Pause.ROUND, bool(self._stack) and not task.was_put_off
                ):
                    self._turned_and_covered |= task.turned
                    return
                task.was_put_off = False
            except Later:
                task.was_put_off = True
                self._stack.insert(0, task)
                return
            except NoFixedPoint:
                self._cut(task)
                return
            if task.pause is Pause.MEETING:
                task.pause = None
                continue
            task.hopeful = any(group.granted is not None for group in state.groups)
            if task.pause is Pause.OFFERS:
                self._interleave(task)
                return
            if self._repeats_on_data(state) is not None:
                self.induction.progress.wait(task.station, state.copy())
            task.rounds += 1
            self._outer_laps += state.repeats > 0
            self.run.work += len(state.cells) // CELLS_IN_A_STEP
            self.limits.effort.rounds[self._looping(state)] += 1
            longest_history = max(map(len, state.flags.values()), default=0) if self.limits.induction else 0
            is_long = task.rounds > self.limits.rounds or min(task.rounds, longest_history) > _MOST_FLAG_WRITES
            is_long |= bool(self.run.survey) and 2 * self.run.work > self.limits.work  # its sums need a whole round
            if is_long or 0 < 2 * self.limits.laps < self._outer_laps:
                self._cut(task)
                return
            _next_round(self.run, state)
            task.pause = None

    def _cut(self, task: _Task) -> None:
        self.induction.progress.end(task.station)
        self.cut += [task.state] if self.keeps_finished else []
        self.cut_at = self.cut_at or self._looping(task.state).instruction.line

    def _interleave(self, task: _Task) -> None:
        run, state = self.run, task.state
        run.offers.clear()
        self.scheduler.advance(state, task.turning)
        offers = [(state.groups.index(group), outcomes) for group, outcomes in run.offers.items()]
        waiting = list(run.offers)
        self.limits.effort.interleavings.update(run.program.steps[group.pc].node for group in waiting[:1])
        if not self.limits.order and (lasts := candidates_for_last(run, state)):
            self._stack += [self._all_granted(task, waiting, but=last) for last in lasts]
            return
        options = [(group, k) for group, outcomes in sorted(offers) for k in range(outcomes)]
        useful = self._useful(task, options)
        # Outcome 0 reads the newest values, and in the end every read does.
        if self.whole_grid and not any(outcome == 0 for _, outcome in useful):
            judge_stall(run, state)
        if not task.hopeful and any(run.program.steps[group.pc].node in run.kernel.spins for group in waiting):
            self.induction.progress.wait(task.station, state)
        self._stack += [replace(task, option=option) for option in reversed(useful)]

    def _useful(self, task: _Task, options: list[Option]) -> list[Option]:
        if self.limits.order is None:
            return [option for option in options if not self._is_futile(task, *option)]
        nodes = {group: self.run.program.steps[task.state.groups[group].pc].node for group, _ in options}
        spinning = {group for group, node in nodes.items() if node in self.run.kernel.spins}
        left = list(dropwhile(lambda option: self._is_futile(task, *option), self.limits.order(options, spinning)))
        # A spin may lead back to this state, so the other options stay to fall back on.
        return left if left and (left[0][0] in spinning or left[0][1]) else left[:1]

    def _is_futile(self, task: _Task, group: int, outcome: int) -> bool:
        """Whether a read only sends its threads round a spin and back to where they were."""
        run, before = self.run, task.state
        loops, kept = run.program.steps[before.groups[group].pc].node.block.loops, run.program.slice
        if not (loops and run.uses(Reduction.FUTILE_READS)):
            return False
        if any(any(refs_of(node.effect)) for node in loops[-1].nodes & kept.nodes - kept.flags):
            return False  # another access on the way round may race
        trial = self._granted(task, group, outcome).state
        try:
            for _ in range(_TRIAL_ROUNDS):
                pause = self.scheduler.advance(trial, task.turning)
                if pause is not Pause.ROUND or trial.changes != before.changes:
                    break
                _next_round(run, trial)
        except (Fork, Choice, Contradiction, FailedPoll, Fault, TooManyValues, NoAnswer, Undecided):
            return False
        return (
            pause is Pause.OFFERS
            and trial.changes == before.changes
            and self._positions(trial) == self._positions(before)
        )

    def _positions(self, state: State) -> list[object]:
        live = self.run.program.live
        return [(g.cta, g.mask, g.pc, [restrict(g.values[slot], g.mask) for slot in live(g.pc)]) for g in state.groups]


def _next_round(run: Run, state: State) -> None:
    for group in state.groups:
        group.was_fed &= not (group.resting and run.program.starts_outer_loop(group.pc))
        group.resting = False
    state.repeats = state.leaves = NO_LOOP


def _first_cause(suspect: Violation | None, fault: Violation | None, ended: bool) -> Violation | None:
    """A read of nothing is the fault, unless it then turns out to race with the write that it was meant to see."""
    if suspect is None or (fault is None and not ended):
        return fault
    return fault if fault is not None and fault.kind == "data-race" else suspect
