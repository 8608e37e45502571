"""Runs a few CTAs together on made-up launches, with their flags in every order, to find races and deadlocks.

Like any try it proves nothing. Strides are large and unrelated, so that no two rows meet by chance.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import cycle, islice, product, repeat
from math import prod
from random import Random

from fenceproof.analyze import Detail, Kernel, build_program
from fenceproof.analyze.flow import Node
from fenceproof.analyze.parameter_roles import ParameterRoles, Role
from fenceproof.errors import Undecided
from fenceproof.isa.effects import Access
from fenceproof.launch.samples import Sample
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import Refine, UnknownBox
from fenceproof.machine.state.inputs import Inputs
from fenceproof.machine.state.notes import GlobalRaces
from fenceproof.machine.state.tables import State
from fenceproof.prove.engine import WHOLE_GRID, Engine
from fenceproof.prove.findings import plain_finding
from fenceproof.prove.reproduce import Reproduced, describe_faults
from fenceproof.prove.sampling import Sampler
from fenceproof.prove.search import Limits, Search, Suspicion
from fenceproof.ptx.syntax import Dim3
from fenceproof.results import Finding
from fenceproof.terms.facts import Contradiction

_LAUNCHES, _DRAWS = 8, 60  # that run, and that are drawn to find them
_SIZES, _TRIPS = (1296, 48, 208, 400, 80, 16, 3), (2, 3, 208, 48, 1)  # the first launch has the first of each
_STRIDES = range(1 << 12, 1 << 14, 64)
_ROUNDS, _STEPS = 150, 1500
_WORK, _ALL_WORK, _WORK_OF_STEP = 12_000, 24_000, 6  # of one launch, and of all
_RESTARTS = 12


@dataclass
class Searched:
    """What the launches showed, beyond the errors that went into the tally."""

    ctas: set[int] = field(default_factory=set)  # the sizes of the grids in which every order was tried
    ended: set[Node] = field(default_factory=set)  # waits that some launch got past
    hung: set[Node] = field(default_factory=set)  # waits that no order of some launch ends
    unanswered: set[Node] = field(default_factory=set)  # those of them on a flag that no other thread wrote
    warnings: list[Finding] = field(default_factory=list)
    others: list[Reproduced] = field(default_factory=list)  # faults within a CTA, for which the launch may be unfit


def likely_launches(kernel: Kernel, roles: ParameterRoles, grids: list[Dim3]) -> Iterator[Sample]:
    """Those that the spec allows. `grids` count clusters, and say which ones run."""
    sampler, launch = Sampler(kernel), kernel.launch
    for number, grid in zip(range(_DRAWS), cycle(grids)):
        dice, is_first = Random(number), number < len(grids)
        choices = {Role.COUNT: [prod(grid)], Role.TRIPS: _TRIPS, Role.SIZE: _SIZES, Role.STRIDE: _STRIDES}
        choices[Role.SHIFT] = (0,)
        choices[Role.FILTER] = (0,) if number // len(grids) % 2 else _SIZES  # a mask of 0 lets all data pass
        sample = sampler.draw(repeat(-1), "rising", 40, dice, first=True)
        values = dict(sample.values)
        for key, (size, drawn) in values.items():
            role, given = roles.of(key), launch.params.get(key)
            value = choices[role][0] if is_first and role is not Role.STRIDE else dice.choice(choices[role])
            if given:
                step = given.multiple_of
                values[key] = size, max(-(-given.low // step), min(given.high // step, -(-value // step))) * step
            elif drawn == -1:  # not a float or a truth value
                values[key] = size, value
        clusters = tuple((x, y, z) for z, y, x in product(*map(range, reversed(grid))))
        sample = replace(sample, grid=grid, clusters=clusters, values=values)
        with suppress(Contradiction):
            Inputs(kernel, sample=sample).launch_facts()
            yield sample


def _grids(kernel: Kernel, signals: bool) -> list[Dim3]:
    launch, holds = kernel.launch, kernel.flow.slots.holds
    x, y, z = (n // size for n, size in zip(launch.grid or (1 << 16,) * 3, launch.cluster, strict=True))
    if launch.grid and x * y * z <= (WHOLE_GRID if signals else 2):
        return [(x, y, z)]
    free = [axis for axis, count in enumerate((x, y, z)) if count > 1]
    read = [axis for axis in free if not {f"%ctaid.{'xyz'[axis]}", f"%clusterid.{'xyz'[axis]}"}.isdisjoint(holds)]
    counts = [(count, axis) for count in ((2, 3) if signals else (2,)) for axis in read or free[:1]]
    return [(n if axis == 0 else 1, n if axis == 1 else 1, n if axis == 2 else 1) for n, axis in counts]


class SmallGrids:
    """`has_lapse` says whether the graph already shows that an access is not guarded as it should be."""

    def __init__(self, kernel: Kernel, engine: Engine, has_lapse: Callable[[Node], bool] = lambda node: False) -> None:
        self._engine, self._tally, self._has_lapse = engine, engine.tally, has_lapse
        self._signals = "global" in kernel.read_strongly
        given = kernel.launch.grid
        self._grids = _grids(kernel, self._signals)
        self._is_scaled = self._signals and given is not None and prod(given) > WHOLE_GRID * prod(kernel.launch.cluster)
        launch = replace(kernel.launch, grid=None) if self._is_scaled else kernel.launch
        self.kernel = kernel.viewed(launch=launch, trusted=kernel.unchecked | kernel.flag_buffers)
        self.roles = ParameterRoles(self.kernel)
        fixed = self._is_scaled and any(self.roles.of(key) is Role.COUNT for key in launch.params)
        self._counts_fit = not (fixed or self.roles.derives_counts)
        least = Detail.least(self.kernel, engine.detail.without)
        self._detail = replace(least, guesses=True, flags=self.kernel.read_strongly, all_global=False)
        self._build, self._work = cache(partial(build_program, self.kernel)), 0
        self.searched = Searched()

    def search(self) -> Searched:
        runs: list[Inputs] = []
        for sample in islice(likely_launches(self.kernel, self.roles, self._grids), _LAUNCHES):
            if self._work > _ALL_WORK or self._tally.errors:
                break
            if not any(_reads_the_same(inputs, sample) for inputs in runs):
                with suppress(Contradiction, Undecided, UnknownBox):
                    runs.append(self._examine(sample))
        return self.searched

    def _run(
        self, sample: Sample, suffices: Callable[[Search, list[Suspicion]], bool], notes_races: bool = False,
        strengthened: bool = False,
    ) -> tuple[Search, list[Suspicion]]:  # fmt: skip
        engine = self._engine
        for _ in range(_RESTARTS):
            program = self._build(replace(self._detail, unrolled=frozenset(self.kernel.flow.nodes)))
            inputs = Inputs(self.kernel, sample=sample)
            run = Run(program, engine.model, inputs, engine.solver, True, strengthened, engine.boxes.sizes)
            run.global_races = GlobalRaces() if notes_races else None
            search = Search(run, Limits(engine.deadline, _ROUNDS, _STEPS, work=_WORK), whole_grid=self._signals)
            found: list[Suspicion] = []
            try:
                for suspicion in search.suspicions():
                    found += [suspicion] if suspicion else []
                    if not suspicion and suffices(search, found):
                        break
                return search, found
            except Refine as refine:
                self._detail = replace(self._detail.grown(refine.more), all_global=False)
            except UnknownBox as unknown:
                engine.infer_boxes(unknown)
            finally:
                self._work += run.work + _WORK_OF_STEP * search.steps
        raise Undecided("a try needs too many details")

    def _examine(self, sample: Sample) -> Inputs:
        def has_answer(search: Search, found: list[Suspicion]) -> bool:
            races = search.run.global_races
            is_faulty = bool(races and races.nodes) or any(suspicion.stalled for suspicion in found)
            return bool(search.finished) and (is_faulty or not self._signals)

        search, found = self._run(sample, has_answer, notes_races=True)
        run, searched, stalls = search.run, self.searched, [suspicion for suspicion in found if suspicion.stalled]
        races = run.global_races
        assert races
        searched.warnings += (plain_finding(run, violation, "warning") for violation in run.notes.warnings.values())
        if others := [suspicion for suspicion in found if not suspicion.stalled][: not searched.others]:
            searched.others = self._describe(run, others)
        if search.complete:
            searched.ctas.add(run.inputs.ctas)
        if not search.finished:
            for suspicion in stalls if search.complete else ():
                self._note_hang(run, suspicion.state)
            return run.inputs
        searched.ended |= self.kernel.spins & run.notes.visited
        has_lapse = any(map(self._has_lapse, races.nodes))
        # Many kernels read all three indices of their CTA, but expect a grid along x.
        is_meant = has_lapse or sample.grid[0] > 1 or self._tally.launch.grid is not None
        collides = races.stores_collide or (races.stores_collide_behind_flags and not is_meant)
        if stalls and self._counts_fit:
            self._report(run, stalls[:1])
        if races.nodes and not collides and (self._counts_fit or has_lapse):
            search, found = self._run(sample, _has_race)
            self._report(search.run, [suspicion for suspicion in found if _is_race(suspicion)][:1])
        return run.inputs

    def _note_hang(self, run: Run, state: State) -> None:
        loops = self.kernel.flag_waits.loops
        stuck = {loop for group in state.groups for loop in run.program.steps[group.pc].node.block.loops}
        waits = {wait for wait in self.kernel.spins if loops[wait] in stuck}
        self.searched.hung |= waits
        for wait in waits:
            read = (token for token in run.tokens.each(run.tokens["strong"]) if wait in token.nodes)
            places = {(token.region, start + token.base) for token in read for start in token.shape.starts.tolist()}
            is_silent = any(len(state.flags.get(place, ())) == 1 for place in places)
            if is_silent and isinstance(wait.effect, Access) and not self.kernel.is_filled(wait.effect.ref):
                self.searched.unanswered.add(wait)

    def _describe(self, run: Run, found: list[Suspicion]) -> list[Reproduced]:
        sample, launch = run.inputs.sample, self._tally.launch
        assert sample
        given = {key for key, param in launch.params.items() if param.low == param.high}
        shown = {f.name: f.value for f in run.inputs.fields.values() if isinstance(f.value, int) and f.key not in given}
        described = describe_faults(run, found, shown, lambda: self._run(sample, _has_race, strengthened=True)[1])
        if not (self._is_scaled and launch.grid):
            return described
        note = f"it shows in a grid of {run.inputs.ctas} CTAs, which stands for the spec's {prod(launch.grid)}"
        return [replace(d, finding=replace(d.finding, notes=(*d.finding.notes, note))) for d in described]

    def _report(self, run: Run, found: list[Suspicion]) -> None:
        for fault in self._describe(run, found):
            if not self._tally.launch.excuses(fault.finding.kind, fault.node.instruction):
                self.add(fault)
        if self._tally.errors:
            self._tally.describe(run, None)

    def add(self, fault: Reproduced) -> None:
        self._tally.add(fault, self._engine.deadline, guessed=True, launch=self.kernel.launch, thorough=True)


def _is_race(suspicion: Suspicion) -> bool:
    return suspicion.fatal and suspicion.violation.kind == "data-race"


def _has_race(search: Search, found: list[Suspicion]) -> bool:
    return any(map(_is_race, found))


def _reads_the_same(inputs: Inputs, sample: Sample) -> bool:
    assert inputs.sample
    same_values = all(inputs.sample.values.get(key) == sample.values.get(key) for key in inputs.fields)
    return same_values and inputs.sample.grid == sample.grid and not inputs.has_drawn
