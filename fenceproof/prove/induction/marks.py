"""The states from which a search has gone on. A new one is covered by them, or is made general and joins them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Set
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from fenceproof.analyze.program import NO_GHOST
from fenceproof.isa.effects import Slot
from fenceproof.machine.recall import Recall
from fenceproof.machine.rings.ring import Ring
from fenceproof.machine.run import Run
from fenceproof.machine.state.tables import State
from fenceproof.machine.sync.byte_counts import pin_open_bytes
from fenceproof.prove.induction.control_only import ControlOnly, applies_to
from fenceproof.prove.induction.forgetting import (
    forget_data,
    forget_few_rows,
    forget_guarded_writes,
    forget_settled_accesses,
    keep_pending_terms,
    reduce_parities,
)
from fenceproof.prove.induction.normal_form import Normalizer
from fenceproof.prove.induction.progress import Progress, Station
from fenceproof.prove.induction.rings import Rings
from fenceproof.prove.induction.running_counts import Forgotten, RunningCounts
from fenceproof.prove.induction.sightings import Held, Sightings
from fenceproof.prove.induction.snapshots import (
    Guess,
    Mark,
    Pace,
    Snapshot,
    covers,
    fixed_locals,
    forget_dead,
    is_repetition,
)
from fenceproof.prove.induction.widening import Widening, adopt, anticipate, count_ended_laps, loosen
from fenceproof.reductions import Reduction
from fenceproof.terms.path import Path
from fenceproof.terms.term import Atom, Value, is_concrete

_MOST_WIDENINGS = 16  # of one key on one path
_FEW_LAPS = 8  # of a prologue
_FEW_WIDENINGS = 2  # of a search; one that needs more first tries to do without numbers


class Later(Exception):
    """The state has joined its pool. It is best followed once others have, which spares a search for each."""


class NoFixedPoint(Exception):
    pass


@dataclass(slots=True)
class Lineage:
    """A state, and what its path has been through."""

    state: State
    mark: Mark | None = None
    rounds: int = 0
    station: Station = field(default_factory=Station)  # the last on its path
    generalized: bool = False  # the state may stand for more than can happen
    lone_starts: int = 0  # of single roles, since all started a piece of work together
    cursors: Held = field(default_factory=dict)  # as a scout last saw them
    turning: tuple[Ring, ...] = ()  # the state stands for every position of these
    turned: frozenset[Ring] = frozenset()  # its position 0 may no longer be the real one
    ended: frozenset[Ring] = frozenset()  # and was one case of these, which may be one that cannot happen


@dataclass(slots=True)
class Scouted:
    """What a short search has learnt for the real one."""

    paces: dict[Hashable, Pace] = field(default_factory=dict)
    cursors: Set[Slot] = frozenset()
    sightings: Sightings | None = None  # while it is running
    rings: Rings | None = None


class Induction:
    """Unless it `widens`, it only finds the states that have come before."""

    def __init__(self, run: Run, widens: bool, scouted: Scouted, recall: Recall | None) -> None:
        self.run, self.widens, self.paces, self._scouted = run, widens, scouted.paces, scouted
        self.widened = self._has_meetings = False
        self._widenings = 0
        self.progress = Progress()
        self._normalizer = Normalizer(run, recall)
        self._counts = RunningCounts(run)
        self._exact: dict[Hashable, list[Mark]] = {}
        self._families: dict[Hashable, list[Mark]] = {}

    @cached_property
    def _control_only(self) -> ControlOnly | None:
        return ControlOnly(self.run) if applies_to(self.run) else None

    @property
    def _is_long(self) -> bool:
        return self._has_meetings or self._widenings > _FEW_WIDENINGS

    def can_meet(self, state: State) -> bool:
        """Whether the state can be made so general that other paths come to it too."""
        groups = [group for group in state.groups if group.mask]
        return self.widens and len(groups) == 1 and not groups[0].folds and bool(self._control_only)

    def is_covered(self, lineage: Lineage, after_round: bool, can_wait: bool) -> bool:
        self._has_meetings |= not after_round
        mark, is_new = self._mark_for(lineage, after_round, can_wait)
        self.progress.step(lineage.station, mark.station)
        lineage.station = mark.station
        return not is_new

    def _mark_for(self, lineage: Lineage, after_round: bool, can_wait: bool) -> tuple[Mark, bool]:
        """One that covers the state, or else a new one, widened if its key has come before in the same loop."""
        run, state = self.run, lineage.state
        pin_open_bytes(run, state)
        reduce_parities(run, state)
        if self._is_long and self.can_meet(state) and self._control_only:
            self._control_only.forget(state)
            lineage.generalized = True
        if self._is_long and run.program.is_synchronous and (self._control_only or run.blame.has_widened_index):
            forget_settled_accesses(run, state)
        loosens = self.widens and not run.precision.congruent and run.uses(Reduction.LOOSENING)
        if loosens and run.program.irregular and loosen(run, state):
            lineage.generalized = self.widened = True
        is_passing, forgotten = False, Forgotten.NOTHING
        if (loosens or run.stays_in_loops) and state.repeats > 0 and (forgotten := self._counts.restart(state)):
            lineage.generalized = self.widened = True
            # Between the starts of two roles, one is amid a loop whose length a guess would lose.
            lineage.lone_starts = 0 if forgotten is Forgotten.ALL_WORK else lineage.lone_starts + 1
            is_passing = 0 < lineage.lone_starts <= len(state.groups)
        if loosens and self._counts.reduce_waiting(state):
            lineage.generalized = self.widened = True
        if self.widens and run.patience is not None and forget_data(run, state, lineage.mark):
            lineage.generalized = run.blame.has_blurred = True
        if run.interest is not None and run.interest.projects:
            lineage.generalized = self.widened = True
        keep_pending_terms(run, state)
        state.forget_round()
        forget_guarded_writes(run, state)
        forget_few_rows(run, state)
        if rings := self._scouted.rings:
            rings.forget_idle_cursors(state)
            lineage.turning = rings.set_turning(state, lineage.turning, lineage.ended)
            lineage.turned |= rings.normalize(state, lineage.turning) if self.widens else set()
        snapshot = Snapshot(run, state, self._normalizer, lineage.turning)
        if sightings := self._scouted.sightings:
            lineage.cursors = sightings.note(state, lineage.cursors)
        if self.widens and state.repeats > 0 and count_ended_laps(state, snapshot, of_data=not is_passing):
            snapshot = snapshot.with_values_of(state)
        if not run.tracing:
            forget_dead(state, snapshot, thoroughly=bool(self.paces) and not run.precision.congruent)
        family = self._families.setdefault(snapshot.key, [])
        path, rigid = Path(state.facts, run.solver), fixed_locals(state)
        same = self._exact.setdefault((id(family), snapshot.values), [])
        if cover := _first_cover((*same, *reversed(family)), snapshot, path, rigid):
            return cover, False
        if can_wait and snapshot.pool and forgotten is Forgotten.ALL_WORK:
            raise Later
        mark = self._new_mark(lineage, snapshot, family)
        if self.widens and after_round and not is_passing:
            last = lineage.mark
            mark, is_new = self._generalized(lineage, snapshot, mark, family)
            if not is_new:
                return mark, False
            if last and last.pool and last.guess and last.family != mark.family:
                last.is_superseded |= last.pool is mark.pool and last.guess is mark.guess
            lineage.mark = mark
        (family if (mark.locals and self.widens) or mark.widenings else same).append(mark)
        return mark, True

    def _generalized(self, lineage: Lineage, snapshot: Snapshot, mark: Mark, family: list[Mark]) -> tuple[Mark, bool]:
        """A state comes again once its pool does. Its tables may then still grow, but its numbers need not wait."""
        if self._is_in_prologue(lineage.state, mark):
            return mark, True
        state, ancestors = lineage.state, list(_ancestors(mark))
        path, rigid = Path(state.facts, self.run.solver), fixed_locals(state)
        is_first = all(other.family != mark.family for other in ancestors)
        if guess := self._guess_from_pace(state, snapshot, mark, rigid, first_of_key=is_first):
            mark, lineage.generalized = self._adopt(state, snapshot, guess, mark), True
            cover = _first_cover(family, snapshot.with_values_of(state), Path(state.facts, self.run.solver), rigid)
            return cover or mark, cover is None
        earlier = next((m for m in ancestors if m.family == mark.family or (m.pool and m.pool is mark.pool)), None)
        if (earlier := earlier or self._round_before_in_array(state, mark)) is None:
            return mark, True
        has_moved_on = earlier.family != mark.family and not (earlier.pool or earlier.guess)
        if has_moved_on or not covers(earlier, snapshot, path, rigid, thorough=True):
            lineage.generalized = True
            return self._widen(state, snapshot, earlier, mark, rigid), True
        if earlier.family == mark.family:
            return earlier, False
        earlier.is_superseded = earlier.guess is not None and earlier.pool is not None
        if earlier.guess:
            mark = self._adopt(state, snapshot, earlier.guess, _in_place_of(earlier, mark))
            mark.widenings = earlier.widenings
        return mark, True

    def _is_in_prologue(self, state: State, mark: Mark) -> bool:
        """Whether a producer counts up to a number close by. A widened count could reach it in each round anew."""
        if mark.level or mark.accelerated or sum(not other.level for other in _ancestors(mark)) > _FEW_LAPS:
            return False
        program, producers = self.run.program, (group for group in state.groups if group.resting and group.lazy)
        tests = ((g, ghost) for g in producers for ghost in program.loop_tests(g.pc) if not program.ghosts[ghost])
        distances = (group.values[ghost] for group, ghost in tests)
        return any(isinstance(distance, int) and abs(distance) <= _FEW_LAPS for distance in distances)

    def _indexes_array(self, state: State) -> bool:
        program = self.run.program
        loops = (program.steps[group.pc].node.block.loops[-1] for group in state.groups if group.resting)
        return any(loop in program.array_loops for loop in loops)

    def _round_before_in_array(self, state: State, mark: Mark) -> Mark | None:
        """Each value of an index has a key of its own. So where a loop's length is free, it is widened at once."""
        last = mark.parent
        if not (last and self._indexes_array(state)) or (last.place, last.level) != (mark.place, mark.level):
            return None
        if all(map(is_concrete, mark.ghosts.values())) and last.facts.ranges == state.facts.ranges:
            return None
        self.run.blame.has_widened_index = True
        return last

    def _new_mark(self, lineage: Lineage, snapshot: Snapshot, family: list[Mark]) -> Mark:
        state, parent = lineage.state, lineage.mark
        while parent is not None and (parent.level < state.repeats or parent.level <= state.leaves):
            parent = parent.parent
        ghosts: dict[Hashable, Value] = {
            (g.cta, g.mask, slot): v
            for g in state.groups
            for slot in self.run.program.ghosts
            if (v := g.values[slot]) != NO_GHOST
        }
        facts = state.facts.copy()
        mark = Mark(
            values=snapshot.values,
            place=snapshot.place,
            facts=facts,
            ghosts=ghosts,
            level=state.repeats,
            rounds=lineage.rounds,
            parent=parent,
            family=id(family),
            inherited=set(),
            station=Station(),
            pool=snapshot.pool,
        )
        if parent is not None and parent.level == mark.level:
            mark.inherited, mark.accelerated = parent.inherited, parent.accelerated
        else:
            mark.inherited = {symbol for symbol in mark.locals if symbol.name[0] == "loop"}
        return mark

    def _guess_from_pace(
        self, state: State, snapshot: Snapshot, mark: Mark, rigid: set[Atom], first_of_key: bool
    ) -> Guess | None:
        """An inner loop whose pace is known is made general at its start.

        If its counters do not decide its stage, it keeps those numbers in every round. Each key is then met once,
        however often the loop runs and at whichever stage it starts.
        """
        if mark.level or not (pace := self.paces.get(_looping(state))):
            return None
        if not pace.values.keys() <= {holder.label for holder in snapshot.holders}:
            return None  # a role that kept that pace is in another loop, so the others cannot go on without end
        path, last = Path(state.facts, self.run.solver), mark.parent
        if not mark.accelerated:
            return anticipate(self.run, state, snapshot, mark, pace, rigid) if first_of_key else None
        if not pace.counts_rounds or self.run.precision.congruent or last is None or last.place != mark.place:
            return None
        if not is_repetition(last, snapshot, state.facts, rigid):
            return None
        if last.guess is not None and covers(last, snapshot, path, rigid, thorough=False):
            return last.guess
        if not first_of_key:
            return None
        return Widening(self.run, state, last, snapshot, mark.rounds, rigid).guess_without_new_symbols(mark.ghosts)

    def _widen(self, state: State, snapshot: Snapshot, earlier: Mark, mark: Mark, rigid: set[Atom]) -> Mark:
        if earlier.widenings >= _MOST_WIDENINGS:
            raise NoFixedPoint
        is_other_key = earlier.family != mark.family and not earlier.pool
        guess = Widening(self.run, state, earlier, snapshot, mark.rounds, rigid).guess(mark.ghosts, is_other_key)
        if guess.pace and not earlier.accelerated and not (self.run.precision.congruent or self._indexes_array(state)):
            self.paces[_looping(state)] = guess.pace
        # What lies between the two on this path is an instance of the guess, and would only mislead the next one.
        return self._adopt(state, snapshot, guess, _in_place_of(earlier, mark))

    def _adopt(self, state: State, snapshot: Snapshot, guess: Guess, mark: Mark) -> Mark:
        facts, self.widened = adopt(self.run, state, snapshot, guess), True
        self._widenings += 1
        for group in state.groups:
            for slot, height in self.run.program.ghosts.items():
                # What an outer loop compared at its head bounds its counters. That tells more states apart, so it is
                # kept only where their overflow matters.
                if height <= mark.level or not self.run.precision.short_loops:
                    group.values[slot] = NO_GHOST
        return replace(
            mark,
            values=guess.values,
            facts=facts,
            ghosts=guess.ghosts,
            guess=guess,
            widenings=mark.widenings + 1,
            accelerated=True,
        )


def _in_place_of(earlier: Mark, mark: Mark) -> Mark:
    return replace(earlier, rounds=mark.rounds, station=mark.station, family=mark.family, is_superseded=False)


def _ancestors(mark: Mark) -> Iterator[Mark]:
    while mark.parent:
        yield (mark := mark.parent)


def _first_cover(marks: Iterable[Mark], snapshot: Snapshot, path: Path, rigid: set[Atom]) -> Mark | None:
    return next((mark for mark in marks if covers(mark, snapshot, path, rigid, thorough=False)), None)


def _looping(state: State) -> Hashable:
    return tuple((group.cta, group.mask, group.pc) for group in state.groups if group.resting)
