"""Tries one launch after another, and in each the planned steerings and then a search, until the fault shows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, product

from fenceproof.replay.assembler import Assembler
from fenceproof.replay.bench import Bench
from fenceproof.replay.counterexample import Counterexample
from fenceproof.replay.errors import CannotRun, MachineFailed
from fenceproof.replay.launches import PATIENCE, job_of, with_fewest_ctas, with_larger_sizes, with_more_ctas
from fenceproof.replay.machine_code import why_hidden
from fenceproof.replay.outcome import Outcome, Trial
from fenceproof.replay.parameters import index_buffers
from fenceproof.replay.plans import plan, search_spaces
from fenceproof.replay.program import REFERENCE, Program, programs, read_kernel
from fenceproof.replay.protocol import Job, Tally
from fenceproof.replay.steering import Steering
from fenceproof.replay.trials import Trials
from fenceproof.results import Witness

RUNS = 200
SEARCH_SECONDS = 20.0
REFERENCE_RUNS = 8

OpenBench = Callable[[Job, Assembler], Bench]


@dataclass(frozen=True, slots=True)
class _Setting:
    name: str
    witness: Witness
    observed: str  # the loads, in words
    random_indices: bool = False
    is_long_shot: bool = False  # the kernel may well refuse it, which is not worth a note


def replay(
    counterexample: Counterexample,
    *,
    runs: int = RUNS,
    patience: float = PATIENCE,
    exhaustive: bool = False,
    search: float = SEARCH_SECONDS,
    open_bench: OpenBench = Bench,
) -> Outcome:
    """Stops at the first steering that fails half of its runs, unless `exhaustive`."""
    subject, control = programs(counterexample)
    with closing(Assembler()) as assembler:
        return _Replay(subject, control, runs, patience, exhaustive, search, assembler, open_bench).outcome()


@dataclass(slots=True)
class _Replay:
    subject: Program
    control: Program | None
    runs: int
    patience: float
    exhaustive: bool
    search: float
    assembler: Assembler
    open_bench: OpenBench
    trials: list[Trial] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    device: str = ""
    capability: int = 0

    def outcome(self) -> Outcome:
        example, refusals, failure = self.subject.counterexample, [], ""
        settings = list(self._settings())
        for setting in settings:
            try:
                self._try(setting, self.search / len(settings))
            except MachineFailed as error:
                failure = str(error)
                break
            except CannotRun as error:
                refusals += [] if setting.is_long_shot else [(setting.name or "the witness's launch", str(error))]
            if not self.device or any(trial.shows_fault for trial in self.trials):
                break
        if not self.trials:
            refusal = failure or (refusals[0][1] if refusals else self.notes[-1])
            return Outcome(example, self.device, refusal=refusal)
        notes = [*self.notes, *(f"with {name}, {why}" for name, why in refusals), *self._remarks()]
        outcome = Outcome(example, self.device, tuple(self.trials), failure, tuple(dict.fromkeys(notes)))
        if outcome.status != "not reproduced":
            return outcome
        return replace(outcome, machine_code=tuple(why_hidden(self.subject, self.control, self.capability)))

    def _remarks(self) -> Iterator[str]:
        if self.control is None:
            yield "no repair was found, so there is no control; give your own with --control FILE.ptx"
        if self.subject.counterexample.isolated is not None:
            yield "the kernel ran with its other errors repaired, so that a failure is due to this one"
        if any(trial.is_noisy for trial in self.trials):
            yield "where the control's output depends on timing too, wrong bytes count for nothing"
        if any(trial.control and trial.control.hung + trial.control.trapped for trial in self.trials):
            yield "a steering under which the control fails too counts for nothing"

    def _settings(self) -> Iterator[_Setting]:
        example, loads = self.subject.counterexample, self.subject.racing_loads
        larger = with_larger_sizes(self.subject.entry, example.launch, example.witness)
        witnesses = {"": example.witness} | ({"larger sizes": larger} if larger != example.witness else {})
        can_observe = loads and (self.control is None or len(self.control.racing_loads) == len(loads))
        words = f"what PTX line {' and '.join(str(load.line) for load in loads)} loaded"
        for observed, name in product(("", words) if can_observe else ("",), witnesses):
            yield _Setting(", ".join(filter(None, (name, observed and "the load observed"))), witnesses[name], observed)
        if index_buffers(self.subject.entry) & {*example.witness.pointers, *example.launch.params}:
            yield _Setting("random integers", example.witness, "", random_indices=True, is_long_shot=True)
        if self.control and (crowded := with_more_ctas(example.launch, example.witness)) != example.witness:
            yield _Setting("more CTAs", crowded, "", is_long_shot=True)

    def _try(self, setting: _Setting, search: float) -> None:
        bench, reference = self._calibrate(setting, setting.witness)
        fewest = with_fewest_ctas(self.subject.counterexample.launch, setting.witness)
        if reference.unstable and fewest != setting.witness and not setting.is_long_shot:
            bench.close()
            bench, reference = self._calibrate(setting, fewest)
        where = f"with {setting.name}, " if setting.name else ""
        self.notes += [
            f"{where}{buffer} differs from run to run in the reference, so it was not compared"
            for buffer in reference.unstable
        ]
        if reference.is_idle:
            self.notes.append(f"{where}the kernel changes no byte that is compared, so only a hang or trap can show")
        trials = Trials(bench, self.subject, self.control, self.runs, setting.name, bool(setting.observed), self.notes)
        with closing(bench):
            self._steer(trials, reference, search)

    def _steer(self, trials: Trials, reference: Tally, search: float) -> None:
        example = self.subject.counterexample
        module = read_kernel(example.ptx, example.file, example.kernel) if example.isolated else self.subject.module
        found = trials.planned([Steering("none")] if reference.failures else list(plan(example, module)))
        spaces = list(search_spaces(example, module))
        if search and spaces and not (reference.failures or reference.is_idle):
            found = chain(found, trials.searched(spaces, search))
        done: list[Trial] = []
        try:
            for trial in found:
                done.append(trial)
                if any(each.control and each.control.wrong for each in done):
                    done = [replace(each, is_noisy=True) for each in done]
                if done[-1].shows_fault and trial.rate >= 0.5 and not self.exhaustive:
                    break
        finally:
            self.trials += done
        shown = [trial for trial in done if trial.shows_fault]
        smaller = trials.shrunk(max(shown, key=lambda trial: trial.rate)) if shown else None
        self.trials += [replace(smaller, is_shrunk=True)] if smaller and smaller.shows_fault else []

    def _calibrate(self, setting: _Setting, witness: Witness) -> tuple[Bench, Tally]:
        """Runs the reference. Made-up indices may leave a made-up buffer, and random data can be wrong too."""
        batch = (self.control or self.subject).batch(REFERENCE, REFERENCE_RUNS, observes=bool(setting.observed))
        attempts = [(witness, True), *[(replace(witness, memory=()), True)] * bool(witness.memory), (witness, False)]
        for given, random_data in attempts[:1] if setting.is_long_shot else attempts:
            job = job_of(self.subject, self.patience, given, setting.observed, setting.random_indices)
            bench = self.open_bench(replace(job, random_data=random_data), self.assembler)
            try:
                tally = bench.run(batch)
            except BaseException:
                bench.close()
                raise
            finally:
                self.device, self.capability = bench.device or self.device, bench.capability or self.capability
            # Without a control, a wild address says more about the launch than about the finding. So does any
            # failure in a launch that is not the witness's.
            wild = "ILLEGAL_ADDRESS" in tally.error and self.subject.counterexample.finding.kind != "out-of-bounds"
            if not tally.failures or (self.control is None and not wild and not setting.name and given is witness):
                return bench, tally
            bench.close()
        raise CannotRun(
            f"the {'repaired ' * bool(self.control)}kernel {f'traps ({tally.error})' if tally.error else 'hangs'} "
            "with no steering. Give its buffers and sizes with --spec, or a slow kernel more time with --watchdog"
        )
