"""Tries one steering after another on a counterexample and on its control."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from math import prod

from fenceproof.errors import InputError
from fenceproof.ptx import parse
from fenceproof.ptx.syntax import Function, Instruction, Module
from fenceproof.replay.arena import CannotRun, lay_out
from fenceproof.replay.bench import Bench
from fenceproof.replay.counterexample import Counterexample
from fenceproof.replay.outcome import Outcome, Trial
from fenceproof.replay.plans import plan
from fenceproof.replay.protocol import Batch, Job, Tally
from fenceproof.replay.rewrite import architecture, counterparts, positions, rewrite
from fenceproof.replay.steering import Position, Steering

RUNS = 200
PATIENCE = 0.25
MAX_CTAS = 1 << 24
REFERENCE_RUNS = 8
REFERENCE = Steering("reference", poison=0x3C003C00)  # another poison, so that a read of it shows


@dataclass(frozen=True, slots=True)
class Program:
    """The faulty kernel or its control."""

    counterexample: Counterexample
    module: Module
    places: dict[Position, Instruction]

    def batch(self, steering: Steering, runs: int, marks: bool = False) -> Batch:
        example = self.counterexample
        ptx = rewrite(self.module, example.kernel, prod(example.launch.block), steering, self.places, marks)
        return Batch(ptx, steering, runs, is_reference=steering is REFERENCE)


def programs(counterexample: Counterexample) -> tuple[Program, Program | None]:
    module = parse(counterexample.ptx, counterexample.file)
    subject = Program(counterexample, module, positions(module))
    if counterexample.control is None:
        return subject, None
    control = parse(counterexample.control, "the control")
    sizes = [[param.size for param in _entry(each, counterexample.kernel).params] for each in (module, control)]
    if sizes[0] != sizes[1]:
        raise InputError(control.file, None, f"its `{counterexample.kernel}` takes other parameters")
    return subject, Program(counterexample, control, counterparts(module, control))


def _entry(module: Module, name: str) -> Function:
    for entry in module.entries:
        if entry.name == name:
            return entry
    raise InputError(module.file, None, f"it has no kernel named `{name}`")


def job_of(program: Program, patience: float = PATIENCE) -> Job:
    example, module = program.counterexample, program.module
    launch, entry = example.launch, _entry(module, example.kernel)
    if prod(example.witness.grid) > MAX_CTAS:
        raise CannotRun(f"its grid has more than {MAX_CTAS} CTAs")
    has_dynamic = any(v.space == "shared" and v.size is None for v in (*module.variables, *entry.variables))
    unit = launch.cluster if entry.blocks_are_clusters else (1, 1, 1)
    x, y, z = (count // size for count, size in zip(example.witness.grid, unit, strict=True))
    return Job(
        example.kernel,
        architecture(module),
        (x, y, z),
        launch.block,
        launch.cluster if prod(launch.cluster) > 1 or ".explicitcluster" in module.text else None,
        launch.dynamic_shared if has_dynamic else launch.dynamic_shared or 0,
        lay_out(entry, launch, example.finding, example.witness),
        patience,
    )


def replay(
    counterexample: Counterexample,
    *,
    runs: int = RUNS,
    patience: float = PATIENCE,
    exhaustive: bool = False,
    open_bench: Callable[[Job], Bench] = Bench,
) -> Outcome:
    """Stops at the first steering that fails half of its runs, unless `exhaustive`."""
    subject, control = programs(counterexample)
    try:
        bench, reference = _calibrate(job_of(subject, patience), subject, control, open_bench)
    except CannotRun as error:
        return Outcome(counterexample, refusal=str(error))
    try:
        steerings = [Steering("none")] if reference.failures else plan(counterexample, subject.module)
        trials, notes = _try_each(bench, subject, control, steerings, runs, exhaustive)
    finally:
        bench.close()
    refusal = "" if trials else notes.pop()
    notes += [
        f"{buffer} differs from run to run in the reference, so it was not compared" for buffer in reference.unstable
    ]
    if control is None:
        notes.append("no repair was found, so there is no control; give your own with --control FILE.ptx")
    if any(trial.control and trial.control.failures for trial in trials):
        notes.append("a steering under which the control fails too counts for nothing")
    return Outcome(counterexample, bench.device, tuple(trials), refusal, tuple(notes))


def _calibrate(
    job: Job, subject: Program, control: Program | None, open_bench: Callable[[Job], Bench]
) -> tuple[Bench, Tally]:
    """Runs the reference. Random data can be wrong for a kernel that loads indices, so zeros get a try too."""
    batch = (control or subject).batch(REFERENCE, REFERENCE_RUNS)
    for random_data in (True, False):
        bench = open_bench(replace(job, random_data=random_data))
        try:
            tally = bench.run(batch)
        except BaseException:
            bench.close()
            raise
        # Without a control, a wild address says more about the launch than about the finding.
        wild = "ILLEGAL_ADDRESS" in tally.error and subject.counterexample.finding.kind != "out-of-bounds"
        if not tally.failures or (control is None and not wild):
            return bench, tally
        bench.close()
    raise CannotRun(
        f"the {'repaired ' * (control is not None)}kernel {f'traps ({tally.error})' if tally.error else 'hangs'} "
        "with no steering. Give its buffers and sizes in the spec, or a slow kernel more time with --watchdog"
    )


def _try_each(
    bench: Bench, subject: Program, control: Program | None, steerings: Iterable[Steering], runs: int, exhaustive: bool
) -> tuple[list[Trial], list[str]]:
    trials, notes = [], []
    for steering in steerings:
        try:
            # The control goes first, since a trap of the faulty kernel costs the process.
            passed = _measure(bench, control.batch(steering, runs)) if control else None
            tally = _measure(bench, subject.batch(steering, runs))
            if tally.hung:
                # Marks at the barriers say where the other threads stood. They change the code, so it is not counted.
                tally = replace(tally, stuck=bench.run(subject.batch(steering, 1, marks=True)).stuck or tally.stuck)
            trial = Trial(steering.name, tally, passed)
        except CannotRun as error:
            notes.append(f"the steering `{steering.name}` could not be used: {error}")
            continue
        trials.append(trial)
        if trial.shows_fault and 2 * trial.kernel.failures >= trial.kernel.runs and not exhaustive:
            break
    return trials, notes


def _measure(bench: Bench, batch: Batch) -> Tally:
    tally = bench.run(batch)
    if tally.trapped + tally.hung == 1 and tally.runs < batch.runs:  # a trap or the sentry ended the process
        tally += bench.run(replace(batch, runs=batch.runs - tally.runs))
    return tally
