"""Runs a few CTAs together on likely launches, with their flags in many orders, to find races and deadlocks.

Like any try it proves nothing.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain, count, islice, repeat
from math import prod

from msgspec import Struct, field

from fenceproof.analyze import Kernel, Precision, build_program
from fenceproof.analyze.flow import Node
from fenceproof.analyze.origins import Origin
from fenceproof.analyze.parameter_roles import ParameterRoles, Role
from fenceproof.errors import Undecided
from fenceproof.isa.effects import Access
from fenceproof.launch.samples import Data, Sample
from fenceproof.launch.types import Launch, ParamKey
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import UnknownBox
from fenceproof.machine.state.inputs import Inputs
from fenceproof.machine.state.notes import GlobalRaces
from fenceproof.machine.state.tables import Location, State
from fenceproof.machine.sync.in_turn import RunInTurn
from fenceproof.prove.driver import Driver
from fenceproof.prove.engine import WHOLE_GRID, Engine, is_small_grid
from fenceproof.prove.findings import plain_finding
from fenceproof.prove.foreign_waits import is_written
from fenceproof.prove.gates import Gates
from fenceproof.prove.graph_terms import GraphTerms
from fenceproof.prove.likely_launches import Meeting, along, likely_launches, with_value
from fenceproof.prove.orders import SchedulerInTurn, newest_values, oldest_values, shuffled_order
from fenceproof.prove.reproduce import Reproduced, describe_faults
from fenceproof.prove.search import Limits, Order, OutOfTime, Search, Suspicion
from fenceproof.ptx.syntax import Dim3
from fenceproof.results import Finding
from fenceproof.terms.facts import Contradiction

_LAUNCHES = 8
_ROUNDS, _STEPS, _STEPS_IN_ONE_ORDER = 150, 300, 500
_WORK, _ALL_WORK, _WORK_OF_STEP = 8000, 16_000, 30  # of one launch, and of a series
_WIDEST, _WIDE_WORK = 13, 4000
_MOST_PATIENCE = 6  # times those limits, for a kernel of which no launch ends within them
_SHARE = 0.4  # of the time left
_RESTARTS, _ORDERS_OF_ALL_AXES = 12, 3
_INTERPRETED = 6_000_000  # the interpreter's time grows with the threads of a CTA, and the cube of the CTAs

Parting = Callable[[Sample], Iterable[tuple[ParamKey, int]]]  # more values to try in a launch


class Searched(Struct):
    """What the launches showed, beyond the errors that went into the tally."""

    ctas: set[int] = field(default_factory=set)  # the sizes of the grids in which every order was tried
    widest: int = 0  # the most CTAs that were run to their end
    colliding: set[Node] = field(default_factory=set)  # plain stores that two CTAs made to the same bytes
    has_waited: bool = False  # some run has come to a wait, whether or not it came to its end
    ended: set[Node] = field(default_factory=set)  # waits that some launch got past
    hung: set[Node] = field(default_factory=set)  # waits that no order of some launch ends
    unanswered: set[Node] = field(default_factory=set)  # those of them on a flag that no other thread wrote
    warnings: list[Finding] = field(default_factory=list)
    unconfirmed: list[tuple[int, Finding]] = field(default_factory=list)  # of large grids, with their CTAs
    is_cut_short: bool = False  # by the time limit
    others: list[Reproduced] = field(default_factory=list)  # faults within a CTA, for which the launch may be unfit


def _grids(kernel: Kernel, signals: bool) -> list[Dim3]:
    launch = kernel.launch
    x, y, z = (n // size for n, size in zip(launch.grid or (1 << 16,) * 3, launch.cluster, strict=True))
    if launch.grid and x * y * z <= (WHOLE_GRID if signals else 2):
        return [(x, y, z)]
    free = [axis for axis, count in enumerate((x, y, z)) if count > 1]
    read = [axis for axis in free if kernel.reads_index(axis)]
    counts = [(count, axis) for count in ((2, 3) if signals else (2,)) for axis in read or free[:1]]
    return [along(axis, n) for n, axis in counts]


def is_interpretable(launch: Launch, clusters: int) -> bool:
    return (clusters * prod(launch.cluster)) ** 3 * launch.threads <= _INTERPRETED


def _without_grid(launch: Launch, roles: ParameterRoles) -> Launch:
    """Nor the parameters that only repeat its size, so that they shrink with it."""
    assert launch.grid
    sizes = {prod(launch.grid), *launch.grid} - {1}
    counts = {key for key, p in launch.params.items() if roles.of(key) is Role.COUNT and p.low == p.high in sizes}
    counts = set() if launch.relations or launch.grid_relations else counts
    return replace(launch, grid=None, params={k: p for k, p in launch.params.items() if k not in counts})


class SmallGrids:
    """`has_lapse` says whether the graph already shows that flags guard an access's buffer, but not well.

    One that `stands_beside` another runs large grids in turn. It adds to what that one has found.
    """

    def __init__(
        self, kernel: Kernel, engine: Engine, has_lapse: Callable[[Node], bool] = lambda node: False,
        stands_beside: SmallGrids | None = None,
    ) -> None:  # fmt: skip
        self._engine, self._tally, self._has_lapse = engine, engine.tally, has_lapse
        self._signals = "global" in kernel.read_strongly
        given = kernel.launch.grid
        self.grids = _grids(kernel, self._signals)
        self._in_turn = stands_beside is not None
        self._is_scaled = self._signals and given is not None and not (is_small_grid(kernel.launch) or self._in_turn)
        self.roles: ParameterRoles = stands_beside.roles if stands_beside else ParameterRoles(kernel)
        launch = _without_grid(kernel.launch, self.roles) if self._is_scaled else kernel.launch
        unnamed = {
            origin for origin in kernel.updated - kernel.origins.named_buffers if origin.name not in kernel.map_buffers
        }
        self.kernel = kernel.viewed(launch=launch, trusted=unnamed | kernel.flag_buffers)
        if self._in_turn:
            self.kernel.has_relaxed = False  # its runs are strengthened, so no fence adds anything
        fixed = self._is_scaled and any(self.roles.of(key) is Role.COUNT for key in launch.params)
        self._counts_fit = not (fixed or self.roles.derives_counts)
        least = Precision.least(self.kernel, engine.precision.without)
        flags = self.kernel.read_strongly & (self.kernel.signals | {"global"})
        self._driver = Driver(replace(least, guesses=True, flags=flags, all_global=False), follows_all_global=False)
        self._build, self._work = cache(partial(build_program, self.kernel)), 0
        self._runs: list[tuple[Inputs, int]] = []  # each with the cost of one path
        self._silent: dict[Node, dict[int, set[Location]]] = {}  # by wait and CTAs, its flags that nothing wrote
        self._finished: list[Sample] = []
        self._patience, self._deadline = 1, engine.deadline
        self.searched: Searched = stands_beside.searched if stands_beside else Searched()
        self.work_of_cluster = 0  # the most on a path that was run

    @cached_property
    def terms(self) -> GraphTerms:
        return GraphTerms(self.kernel)

    def launches(self, grids: list[Dim3], few: list[Dim3] | None = None) -> Iterator[Sample]:
        samples = likely_launches(self.kernel, self._engine.solver, self.roles, grids, few)
        if not (self._signals and self.kernel.global_flag_reads):
            return samples
        foreign = self.kernel.foreign_reads & self.kernel.flag_waits.loops.keys()
        samples = (self._answered(sample, foreign, but=self.kernel.flag_buffers) for sample in samples)
        return map(Gates(self.kernel, self.terms).steered, samples, (turn for turn in count() for _ in grids))

    def search(self, share: float = _SHARE) -> Searched:
        """The first launch of each grid in every order, and some more launches in one."""
        self._start_clock(share)
        samples = list(islice(self.launches(self.grids), _LAUNCHES))
        first = {sample.grid: sample for sample in reversed(samples)}
        self._try_each((sample for sample in samples if sample is first[sample.grid]), repeat(None))
        orders = chain([oldest_values], map(shuffled_order, count()))
        self._try_each((sample for sample in samples if sample is not first[sample.grid]), orders)
        is_worth_more = self.kernel.launch.grid or any(map(self._has_lapse, self.kernel.flow.nodes))
        if self._signals and is_worth_more and not self._finished:
            self._patience, self._runs = _MOST_PATIENCE, []
            self._try_each(samples[:1], [newest_values])
        answered = (
            self._answered(sample, self.searched.unanswered) for sample in samples if sample.grid == samples[0].grid
        )
        self._try_each(filter(self._is_answered, answered), repeat(newest_values))
        return self.searched

    def search_further(self, share: float = _SHARE, parting: Parting = lambda sample: ()) -> None:
        """A grid as wide as the effort allows, one along all axes, and the values that the kernel treats apart."""
        if not self._finished or self._patience > 1 or self._tally.errors:
            return
        self._start_clock(share)
        base, cost = max(self._runs, key=lambda run: run[1] if run[0].sample in self._finished else -1)
        assert base.sample
        most = min(_WIDEST, _WIDE_WORK * prod(base.sample.grid) // cost)
        self._try_each(self._wide_launches(base.sample, most), [newest_values])
        if not self.roles.has_counts:  # a count could be that of any axis, or of all
            self._search_all_axes(_WIDE_WORK * prod(base.sample.grid) // cost)
        values = (*islice(parting(base.sample), _LAUNCHES // 2), *self.roles.modes)
        modes = [(key, value) for key, value in values if self.roles.of(key) is not Role.COUNT]
        changed = (with_value(self.kernel, base.sample, key, value) for key, value in modes)
        self._try_each(islice(filter(None, changed), _LAUNCHES), repeat(oldest_values))

    def _search_all_axes(self, clusters: int) -> None:
        """Two along each that the kernel reads, in a few orders if so many `clusters` can be run."""
        x, y, z = (min(2, max(counts)) for counts in zip(*self.grids, strict=True))
        orders = min(max(clusters, 4) // (x * y * z), _ORDERS_OF_ALL_AXES if self._signals else 1)
        for sample in islice(self.launches([(x, y, z)]), x * y * z > 2 and len(self.grids) > 1):
            for seed in range(orders):
                self.search_races(sample, shuffled_order(seed))

    def likely_values(self) -> dict[ParamKey, int]:
        """Of the parameters in the first launch, but for those that count its CTAs."""
        values = (item for sample in islice(self.launches(self.grids), 1) for item in sample.values.items())
        return {key: value for key, (_, value) in values if self.roles.of(key) is not Role.COUNT}

    def search_meeting(self, meeting: Meeting, has_lapse: bool) -> bool:
        """Whether its two clusters came to their end. Only a lapse is worth unlikely counts and data."""
        is_small = prod(meeting.grid) <= max(map(prod, self.grids))
        sample = next(self.launches([meeting.grid], None if is_small else list(meeting.clusters)), None)
        if sample is None or not has_lapse:
            return is_small or (sample is not None and self.search_races(sample, None))
        for key, value in meeting.values:
            sample = with_value(self.kernel, sample, key, value) or sample
        return self.search_races(replace(sample, data={}) if meeting.is_on_data else sample, None)

    def search_races(self, sample: Sample, order: Order | None) -> bool:
        """In a launch whose waits need not end. Gives whether they did."""
        if self._tally.errors:
            return False
        self._work, self._patience = 0, max(self._patience, len(sample.clusters) // _WIDEST + 1)
        with suppress(Contradiction, Undecided, UnknownBox, OutOfTime):
            search, found = self._run_noting_races(sample, order)
            self._report_races(search, [suspicion for suspicion in found if not suspicion.stalled], order)
            return bool(search.finished)
        return False

    def run_in_turn(self, sample: Sample) -> bool:
        """Whether it came to its end. The graph has checked the releases and acquires, so this takes them as given."""
        self._start_clock(1.0)
        self._patience = len(sample.clusters) // _WIDEST + 1
        self._try_each([sample], [newest_values])
        return sample in self._finished

    def _start_clock(self, share: float) -> None:
        """The budgets of work should end a series long before this."""
        now = time.monotonic()
        self._deadline = now + share * (self._engine.deadline - now)

    def _wide_launches(self, narrow: Sample, most: int) -> Iterator[Sample]:
        launch = self._tally.launch
        given = launch.grid and tuple(n // size for n, size in zip(launch.grid, launch.cluster, strict=True))
        axis = narrow.grid.index(max(narrow.grid))
        n = min(most, given[axis] if given else most)
        if n > prod(narrow.grid) + 1 and (self._is_scaled or not self._signals or not given):
            yield from islice(self.launches([along(axis, n)]), 1)

    def _try_each(self, samples: Iterable[Sample], orders: Iterable[Order | None]) -> None:
        self._work = 0
        for sample, order in zip(samples, orders, strict=False):
            if self._work > _ALL_WORK or self._tally.errors:
                break
            try:
                if not any(_reads_the_same(inputs, sample) for inputs, _ in self._runs):
                    with suppress(Contradiction, Undecided, UnknownBox):
                        self._examine(sample, order)
            except OutOfTime:
                self.searched.is_cut_short = True
                break

    def _run(
        self, sample: Sample, order: Order | None, suffices: Callable[[Search, list[Suspicion]], bool],
        notes_races: bool = False, strengthened: bool = False,
    ) -> tuple[Search, list[Suspicion]]:  # fmt: skip
        engine = self._engine
        most = _ROUNDS, _STEPS_IN_ONE_ORDER if order else _STEPS, _WORK
        rounds, steps, work = (self._patience * limit for limit in most)
        limits = Limits(self._deadline if notes_races else engine.deadline, rounds, steps, work=work, order=order)
        for _ in range(_RESTARTS):
            program = self._build(self._driver.precision.concrete(self.kernel))
            inputs = Inputs(self.kernel, sample=sample)
            kind, is_strong = (RunInTurn, True) if self._in_turn else (Run, strengthened)
            run = kind(program, engine.model, inputs, engine.solver, True, is_strong, engine.boxes.sizes)
            run.global_races = GlobalRaces() if notes_races else None
            search = Search(run, limits, whole_grid=self._signals)
            search.scheduler = SchedulerInTurn(run) if self._in_turn else search.scheduler
            found: list[Suspicion] = []
            try:
                with self._driver.attempt():
                    for suspicion in search.suspicions():
                        found += [suspicion] if suspicion else []
                        if not suspicion and suffices(search, found):
                            break
                    return search, found
            except UnknownBox as unknown:
                engine.infer_boxes(unknown)
            finally:
                self._work += _cost(search)
            if notes_races and self._work > self._patience * _ALL_WORK:
                break
        raise Undecided("a try needs too many details")

    def _run_noting_races(self, sample: Sample, order: Order | None) -> tuple[Search, list[Suspicion]]:
        def has_answer(search: Search, found: list[Suspicion]) -> bool:
            races = search.run.global_races
            is_faulty = bool(races and races.nodes) or any(suspicion.stalled for suspicion in found)
            return bool(search.finished) and (is_faulty or order is not None or not self._signals)

        search, found = self._run(sample, order, has_answer, notes_races=True)
        races = search.run.global_races
        assert races
        may_order = self._signals and self.kernel.has_sequential_fences and not self._in_turn
        if races.nodes and may_order and not self._driver.precision.ordered_fences:
            self._driver.grant(Precision(ordered_fences=True))
            return self._run_noting_races(sample, order)
        self.searched.colliding.update(races.colliding)
        return search, found

    def _examine(self, sample: Sample, order: Order | None) -> None:
        search, found = self._run_noting_races(sample, order)
        run, searched, stalls = search.run, self.searched, [suspicion for suspicion in found if suspicion.stalled]
        races = run.global_races
        assert races
        self._runs.append((run.inputs, _cost(search) if order else _cost_of_one_path(search)))
        self.work_of_cluster = max(self.work_of_cluster, _steps_of_one_path(search, stalls) // len(sample.clusters))
        searched.has_waited |= not self.kernel.spins.isdisjoint(run.notes.visited)
        searched.warnings += (plain_finding(run, violation, "warning") for violation in run.notes.warnings.values())
        others = [suspicion for suspicion in found if not suspicion.stalled]
        known = {(fault.finding.kind, fault.node) for fault in searched.others}
        new = [s for s in others if (s.violation.kind, s.violation.events[0].node) not in known]
        fatal = [] if any(fault.fatal for fault in searched.others) else [s for s in new if s.fatal][:1]
        searched.others += self._describe(run, [*(s for s in new if not s.fatal), *fatal], order)
        if self._is_answered(sample):
            if search.finished and not (races.nodes or stalls):
                passed = (self.kernel.spins & run.notes.visited) - searched.unanswered
                searched.ended, searched.hung = searched.ended | passed, searched.hung - passed
                searched.widest = max(searched.widest, run.inputs.ctas)
            return None
        if self._signals and not self._is_scaled:
            self._report(run, [suspicion for suspicion in others if _is_race(suspicion)][:1], order)
        if search.complete and not order and (search.finished or not stalls):
            searched.ctas.add(run.inputs.ctas)
        if not search.finished:
            is_whole = search.complete and len(sample.clusters) == prod(sample.grid)
            self._note_hang(run, [suspicion.state for suspicion in stalls if is_whole])
            is_certain = is_whole and not self.roles.has_counts and not run.notes.zeroed_flags
            if is_certain and searched.ended and self._counts_fit and not self._is_scaled:
                self._report(run, stalls[:1], order)
            if stalls and searched.hung:  # it may be the start of a larger grid
                self._report_races(search, others, order)
            return None
        self._finished.append(sample)
        searched.widest = max(searched.widest, run.inputs.ctas * (len(sample.clusters) == prod(sample.grid)))
        searched.ended |= self.kernel.spins & run.notes.visited
        if self._counts_fit:
            self._report(run, stalls[:1], order)
        return self._report_races(search, others, order)

    def _report_races(self, search: Search, others: list[Suspicion], order: Order | None) -> None:
        run, sample, races = search.run, search.run.inputs.sample, search.run.global_races
        assert sample and races
        has_lapse = any(map(self._has_lapse, races.nodes))
        # Many kernels read all three indices of their CTA, but expect a grid along x.
        is_meant = has_lapse or sample.grid[0] > 1 or self._tally.launch.grid is not None
        are_guarded = all(is_behind_flag or self._has_lapse(node) for node, is_behind_flag in races.colliding.items())
        collides = races.statement_collides or bool(races.colliding and not (are_guarded and is_meant))
        if not collides:
            self._report(run, [suspicion for suspicion in others if _spans_clusters(run, suspicion)][:1], order)
        if races.nodes and not collides and (self._counts_fit or has_lapse):
            search, found = self._run(sample, order, _has_race)
            self._report(search.run, [suspicion for suspicion in found if _is_race(suspicion)][:1], order)

    def _answered(self, sample: Sample, waits: Iterable[Node], but: Collection[Origin] = ()) -> Sample:
        """With the flags set that another GPU or the host is to set."""
        reads = (wait.effect for wait in waits if isinstance(wait.effect, Access))
        flags = {
            origin.name: Data("same", read.element, 1, 0)
            for read in reads
            for origin in self.kernel.origins.of(read.ref)
            if read.order.system and isinstance(origin.name, tuple) and origin not in but
        }
        return replace(sample, data={**sample.data, **flags})

    def _is_answered(self, sample: Sample) -> bool:
        """Then flags of the launch's own may be set too, so that what two CTAs do to each other is not reported."""
        return any(origin.name in sample.data for origin in self.kernel.flag_buffers)

    def _note_hang(self, run: Run, states: list[State]) -> None:
        loops = self.kernel.flag_waits.loops
        groups = (group for state in states for group in state.groups)
        stuck = {loop for group in groups for loop in run.program.steps[group.pc].node.block.loops}
        waits = {wait for wait in self.kernel.spins if loops[wait] in stuck}
        self.searched.hung |= waits
        for wait in waits:
            read = (token for token in run.tokens.each(run.tokens["strong"]) if wait in token.nodes)
            places = {(token.region, start + token.base) for token in read for start in token.shape.starts.tolist()}
            silent = {place for place in places if all(len(state.flags.get(place, ())) <= 1 for state in states)}
            if silent and isinstance(wait.effect, Access) and not self.kernel.is_filled(wait.effect.ref):
                by_size = self._silent.setdefault(wait, {})
                by_size.setdefault(run.inputs.ctas, set()).update(silent)
                self.searched.unanswered.add(wait)
                # Where the launch writes such flags itself, more CTAs must write those that fewer have left.
                if (
                    is_written(run, wait.effect)
                    and not wait.effect.order.system
                    and set.intersection(*by_size.values())
                ):
                    self.searched.unanswered.remove(wait)

    def _describe(self, run: Run, found: list[Suspicion], order: Order | None) -> list[Reproduced]:
        sample, launch = run.inputs.sample, self._tally.launch
        assert sample
        given = {key for key, param in self.kernel.launch.params.items() if param.low == param.high}
        shown = {f.name: f.value for f in run.inputs.fields.values() if isinstance(f.value, int) and f.key not in given}
        widened = partial(self._run, sample, order, _has_race, strengthened=True)
        described = describe_faults(run, found, shown, lambda: widened()[1])
        if not (self._is_scaled and launch.grid):
            return described
        note = f"it shows in a grid of {run.inputs.ctas} CTAs, which stands for the spec's {prod(launch.grid)}"
        return [replace(d, finding=replace(d.finding, notes=(*d.finding.notes, note))) for d in described]

    def _report(self, run: Run, found: list[Suspicion], order: Order | None) -> None:
        for fault in self._describe(run, found, order):
            if self._tally.launch.excuses(fault.finding.kind, fault.node.instruction):
                continue
            if not self._in_turn or is_interpretable(run.launch, len(run.inputs.clusters)):
                self.add(fault)
            if self._in_turn and not self._tally.errors:
                self.searched.unconfirmed.append((run.inputs.ctas, fault.finding))
        if self._tally.errors and found:
            self._tally.describe(run, None)

    def add_others(self) -> None:
        while self.searched.others:
            self.searched.others.sort(key=lambda fault: fault.fatal)
            self.add(self.searched.others.pop(0))

    def add(self, fault: Reproduced) -> None:
        self._tally.add(fault, self._engine.deadline, guessed=True, launch=self.kernel.launch, thorough=True)


def _cost(search: Search) -> int:
    return search.run.work + _WORK_OF_STEP * search.steps + 1


def _cost_of_one_path(search: Search) -> int:
    events = search.finished[0].trace.history() if search.finished and search.finished[0].trace else ()
    return min(_cost(search), sum(_WORK_OF_STEP if event.pinned else 1 for event in events) or _WORK)


def _steps_of_one_path(search: Search, stalls: list[Suspicion]) -> int:
    states = [*search.finished, *(stall.state for stall in stalls)]
    return sum(event.counts for event in states[0].trace.history()) if states and states[0].trace else search.run.work


def _spans_clusters(run: Run, suspicion: Suspicion) -> bool:
    return len({event.cta // run.inputs.cluster_size for event in suspicion.violation.events[:2]}) > 1


def _is_race(suspicion: Suspicion) -> bool:
    return suspicion.fatal and suspicion.violation.kind == "data-race"


def _has_race(search: Search, found: list[Suspicion]) -> bool:
    return any(map(_is_race, found)) or (search.limits.order is not None and bool(search.finished))


def _reads_the_same(inputs: Inputs, sample: Sample) -> bool:
    assert inputs.sample
    same_values = all(inputs.sample.values.get(key) == sample.values.get(key) for key in inputs.fields)
    same_values &= inputs.sample.data.keys() == sample.data.keys()
    return (
        same_values
        and (inputs.sample.grid, inputs.sample.clusters) == (sample.grid, sample.clusters)
        and not inputs.has_drawn
    )
