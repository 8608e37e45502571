"""Runs steerings in one launch, on the faulty kernel and on its control."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from random import Random

from fenceproof.replay.bench import Bench
from fenceproof.replay.errors import CannotRun, MachineFailed
from fenceproof.replay.outcome import Trial
from fenceproof.replay.program import Program
from fenceproof.replay.protocol import Batch, Tally
from fenceproof.replay.search import Space, guesses, shrink
from fenceproof.replay.steering import Steering

MOST_GUESSES = 2000
_GUESS_RUNS, _SHRINK_RUNS = 6, 20
_LENIENCY, _RARE = 8, 5
_SHRINK_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Trials:
    bench: Bench
    subject: Program
    control: Program | None
    runs: int
    setting: str  # how the launch differs from the witness's
    observes: bool
    notes: list[str]

    def planned(self, steerings: Sequence[Steering]) -> Iterator[Trial]:
        self.bench.prepare(self._batch(self.subject, steering, 1) for steering in steerings)
        for steering in steerings:
            try:
                yield self._trial(steering)
            except CannotRun as error:
                self._skip(steering, error)

    def searched(self, spaces: Iterable[Space], seconds: float) -> Iterator[Trial]:
        """Those under which the kernel fails, and at the end one for all the other guesses."""
        dice, missed, count = Random(0), Tally(), 0
        streams = [guesses(space, dice) for space in spaces]
        try:
            for steering in map(next, streams):
                self.bench.run(self._batch(self.subject, steering, 0))  # assembling is not searching
            end = time.monotonic() + seconds
            for steering in islice(chain.from_iterable(zip(*streams, strict=True)), MOST_GUESSES):
                if time.monotonic() >= end:
                    break
                tally = self.bench.run(self._batch(self.subject, steering, _GUESS_RUNS))
                if not tally.failures:
                    missed, count = missed + tally, count + 1
                    continue
                trial = self._trial(steering)
                if trial.kernel.failures:
                    yield trial
                if trial.control and trial.control.wrong:
                    break
        except CannotRun as error:
            self._skip(Steering("searched"), error)
        if count:
            yield Trial(self._name(f"{count} more at random"), missed, Tally() if self.control else None)

    def shrunk(self, trial: Trial) -> Trial | None:
        """The least steering that still fails half as often. A hang or a trap takes too long to try often."""
        end, least = time.monotonic() + _SHRINK_SECONDS, trial.rate / 2

        def still_fails(steering: Steering) -> bool:
            if time.monotonic() >= end:
                return False
            tally = self.bench.run(self._batch(self.subject, steering, _SHRINK_RUNS))
            return tally.wrong >= least * _SHRINK_RUNS

        if trial.kernel.wrong < trial.kernel.failures:
            return None
        smaller = shrink(trial.plan, self.subject.counterexample.launch.threads, still_fails)
        return None if smaller == trial.plan else self._trial(replace(smaller, name=f"{smaller.name}, shrunk"))

    def _skip(self, steering: Steering, error: CannotRun) -> None:
        if isinstance(error, MachineFailed):
            raise error
        self.notes.append(f"the steering `{steering.name}` could not be used: {error}")

    def _name(self, steering: str) -> str:
        return f"{steering} ({self.setting})" if self.setting else steering

    def _batch(self, program: Program, steering: Steering, runs: int, marks: bool = False) -> Batch:
        return program.batch(steering, runs, marks, self.observes)

    def _trial(self, steering: Steering) -> Trial:
        """A steering under which the kernel never fails needs no control."""
        tally = self._measure(self._batch(self.subject, steering, self.runs))
        if tally.hung:
            # Marks at the barriers say where the other threads stood. They change the code, so it is not counted.
            marked = self.bench.run(self._batch(self.subject, steering, 1, marks=True))
            tally = replace(tally, stuck=marked.stuck or tally.stuck)
        passed = None if self.control is None else Tally()
        if self.control and (tally.failures or steering.name == "none"):
            is_rare = 0 < _RARE * tally.failures < tally.runs  # then as many clean runs could be luck
            passed = self._measure(self._batch(self.control, steering, self.runs * (_RARE if is_rare else 1)))
        return Trial(self._name(steering.name), tally, passed, steering)

    def _measure(self, batch: Batch) -> Tally:
        tally = self.bench.run(batch)
        if tally.trapped + tally.hung == 1 and tally.runs < batch.runs:  # a trap or the sentry ended the process
            tally += self.bench.run(replace(batch, runs=batch.runs - tally.runs))
        if 0 < tally.hung < tally.runs and batch.leniency == 1:
            # The watchdog's clock also runs while the GPU serves another process.
            return self._measure(replace(batch, leniency=_LENIENCY))
        return tally
