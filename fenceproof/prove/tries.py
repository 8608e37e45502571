"""Concrete runs of a few plausible launches. They need no solver, and their witnesses are ones that a user believes.

What a try does not compute, it guesses. So it proves nothing, and only a fault that the interpreter confirms counts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import cycle, repeat
from random import Random

from fenceproof.analyze import Precision
from fenceproof.analyze.flow import Node
from fenceproof.errors import Undecided
from fenceproof.launch.samples import Sample, Style
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import SurveyChanged, UnknownBox
from fenceproof.machine.state.inputs import Inputs
from fenceproof.prove.driver import Driver
from fenceproof.prove.reproduce import Reproduced, describe_faults
from fenceproof.prove.sampling import Sampler
from fenceproof.prove.search import Limits, Search, Suspicion
from fenceproof.terms.facts import Contradiction

# The value of every integer, and the data: a round size, a ragged one, one that laps every ring, and no trip at all.
_LAUNCHES: tuple[tuple[int, Style | None, int], ...] = (
    (256, "rising", 200),
    (3, "small", 4),
    (1296, None, 0),
    (1, "rising", 520),
    (0, None, 0),
)
_ROUNDER_SIZES = (2048, 8192)  # in place of the first, if the kernel asserts that its sizes are multiples of more
# The second has two rounds of 1024 threads with eight elements each. The third has offsets that give loops some trips.
_LAUNCHES_FOR_FLOATS: tuple[tuple[int, Style, int], ...] = ((256, "small", 4), (8448, "small", 4), (3, "rising", 40))
_WITHOUT_OPTIONS = 1  # the launch that is also tried with its optional pointers null, and its flags false
_SIZES = (1, 2, 3, 5, 33, 70, 256, 1296, 1296, 1296)
# Wide offsets give two tables lengths that differ by many tiles.
_DATA: tuple[tuple[Style, int], ...] = (
    ("small", 4), ("same", 2000), ("noise", 0), ("small", 2), ("rising", 40), ("rising", 2000),
)  # fmt: skip
_RANDOM_LAUNCHES = 30
_ROUNDS = 150  # of one try
_WORK, _ALL_WORK = 8000, 16_000  # of one try, and of a series
_LONGER = (3, 9)  # times as much
_WORK_OF_ROUND = 10
_PATHS = 8  # where a try still has a choice
_RESTARTS = 12

NewRun = Callable[[Precision, Sample, bool], Run]  # the last says whether every scope is widened


class Tries:
    def __init__(
        self, sampler: Sampler, precision: Precision, new_run: NewRun, deadline: float, stops: Callable[[], bool]
    ) -> None:
        self._driver, self._new_run = Driver(replace(precision, guesses=True)), new_run
        self._deadline, self._stops = deadline, stops
        self._sampler, self._work = sampler, 0
        self.spent = 0  # the work of all series that look for faults
        self._taught: Precision | None = None
        self._last: Run | None = None
        self._spare: set[Node] = set()
        self._visited: set[Node] = set()
        self._behind_floats: set[Node] = set()
        self.read_data = self._has_trapped = False

    def new_lessons(self, precision: Precision) -> Precision | None:
        """What the tries have needed, unless a proof has it all. It follows their paths too, so it would come to."""
        if self._taught is (had := self._driver.precision):
            return None
        self._taught = had
        needed = Precision(
            stored=had.stored - self._spare, compared=had.compared, repeated=had.repeated, divided=had.divided,
            elected=had.elected, commits=had.commits, coordinates=had.coordinates,
            unwritten=had.unwritten, stained=had.stained,
        )  # fmt: skip
        return needed if precision | needed != precision else None

    def _plausible(self) -> Iterator[Sample]:
        dice = Random(0)
        for number, (size, style, scale) in enumerate(_LAUNCHES):
            sample = self._sampler.draw(repeat(size), style, scale, dice, first=True)
            yield sample
            for rounder in _ROUNDER_SIZES if number == 0 else ():
                if self._has_trapped:
                    yield self._sampler.draw(repeat(rounder), style, scale, Random(0), first=True)
            if number == _WITHOUT_OPTIONS:
                bare = self._sampler.without_options(sample)
                if bare != sample:
                    yield bare
                if (plain := self._sampler.without_flags(bare)) != bare:
                    yield plain
        for size, style, scale in _LAUNCHES_FOR_FLOATS:
            if self._behind_floats - self._visited:
                self._work = 0
                yield self._sampler.with_reals(self._sampler.draw(repeat(size), style, scale, dice, first=True))

    def _random(self) -> Iterator[Sample]:
        for dice, data in zip(map(Random, range(_RANDOM_LAUNCHES)), cycle(_DATA)):
            sizes = iter(partial(dice.choice, _SIZES), None)
            yield self._sampler.draw(sizes, *data, dice, first=True)

    def _new(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        """Without those that differ from an earlier one only in what its run did not read."""
        runs: list[Inputs] = []
        self._work = 0
        for sample in samples:
            if self._work < _ALL_WORK and not any(_reads_the_same(inputs, sample) for inputs in runs):
                self._last = None
                yield sample
                runs += [self._last.inputs] if self._last else []

    def surveys(self, prepare: Callable[[Run], None]) -> Iterator[Search]:
        for sample in self._new(self._plausible()):
            with suppress(Contradiction, Undecided):
                yield self._run(sample, prepare=prepare)[0]

    def longer_surveys(self, prepare: Callable[[Run], None]) -> Iterator[Search]:
        """For copies behind a loop whose length was fixed when the kernel was compiled."""
        for length in _LONGER:
            with suppress(Contradiction, Undecided):
                yield self._run(next(self._plausible()), prepare=prepare, length=length)[0]

    def _run(
        self, sample: Sample, strengthened: bool = False, prepare: Callable[[Run], None] = lambda run: None,
        length: int = 1,
    ) -> tuple[Search, list[Suspicion]]:  # fmt: skip
        rounds = length * _ROUNDS
        limits = Limits(self._deadline, rounds, 2 * rounds, on_step=self._stops, work=length * _WORK, is_try=True)
        for _ in range(_RESTARTS):
            precision = replace(self._driver.precision, floats=sample.computes_floats)
            prepare(run := self._new_run(precision, sample, strengthened))
            self._last = run
            search = Search(run, limits, whole_grid=False)
            try:
                with self._driver.attempt():
                    return search, _follow_one_path(search)
                self._spare |= run.blame.spare
            except SurveyChanged:
                continue
            finally:
                self._work += (work := run.work + _WORK_OF_ROUND * search.steps)
                self.spent += 0 if run.survey else work
                self._has_trapped = search.traps
                self._visited |= run.notes.visited
                self._behind_floats |= run.program.slice.behind_floats
                self.read_data |= bool(run.inputs.drawn)
        raise Undecided("a try needs too many details")

    def faults(self, infer: Callable[[UnknownBox], None], at_random: bool) -> Iterator[tuple[Run, list[Reproduced]]]:
        """For each launch that the spec allows."""
        for sample in self._new(self._random() if at_random else self._plausible()):
            with suppress(Contradiction, Undecided, UnknownBox):
                try:
                    yield self._faults_of(sample)
                except UnknownBox as unknown:
                    infer(unknown)
                    yield self._faults_of(sample)

    def _faults_of(self, sample: Sample) -> tuple[Run, list[Reproduced]]:
        search, found = self._run(sample)
        run = search.run
        given = {key for key, param in run.launch.params.items() if param.low == param.high}
        shown = {f.name: f.value for f in run.inputs.fields.values() if isinstance(f.value, int) and f.key not in given}
        return run, describe_faults(run, found, shown, lambda: self._run(sample, strengthened=True)[1])


def _reads_the_same(inputs: Inputs, sample: Sample) -> bool:
    assert inputs.sample
    is_alike = not inputs.has_drawn and inputs.sample.computes_floats == sample.computes_floats
    return is_alike and all(inputs.sample.values.get(key) == sample.values.get(key) for key in inputs.fields)


def _follow_one_path(search: Search) -> list[Suspicion]:
    found: list[Suspicion] = []
    paths = 0
    for suspicion in search.suspicions():
        found += [suspicion] if suspicion else []
        paths += suspicion is None
        if (suspicion and suspicion.fatal) or (not suspicion and (search.finished or search.cut or paths > _PATHS)):
            break
    return found
