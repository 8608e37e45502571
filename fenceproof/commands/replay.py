"""`fenceproof replay`"""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

import click

from fenceproof.errors import InputError, Undecided
from fenceproof.launch import read_spec, resolve_launch
from fenceproof.ptx import kernel_of, read_module
from fenceproof.replay import Counterexample, describe, read_counterexample, replay
from fenceproof.replay.launches import PATIENCE, relaunched
from fenceproof.replay.outcome import EXIT_CODES, as_json
from fenceproof.replay.program import read_kernel
from fenceproof.replay.run import RUNS, SEARCH_SECONDS

_EPILOG = """\b
Examples:
  fenceproof verify kernel.ptx --save-counterexamples found
  fenceproof replay found/gemm-proxy-race-1f0c22ab.json
  fenceproof replay found/gemm-deadlock-77d0e1c4.json --control my-fix.ptx

Exits with 1 if the fault is reproduced, 0 if it is not, 3 if it cannot run here, and 2 on bad input.
The file holds code that runs on your GPU: replay only files that you trust."""


@click.command("replay", epilog=_EPILOG)
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--control", type=click.Path(path_type=Path), metavar="FILE.ptx", help="Your own repair, as the control.")
@click.option("--spec", metavar="FILE.toml", help="Another launch, such as a recorded one.")
@click.option("--runs", type=click.IntRange(1, 10**6), default=RUNS, show_default=True, help="For each steering.")
@click.option(
    "--watchdog", type=click.FloatRange(0.01, 60), default=PATIENCE, show_default=True, metavar="SECONDS",
    help="How long a thread may run before a wait counts as a hang.",
)  # fmt: skip
@click.option(
    "--search", type=click.FloatRange(0, 86400), default=SEARCH_SECONDS, show_default=True, metavar="SECONDS",
    help="How long to try steerings at random, if no planned one shows the fault.",
)  # fmt: skip
@click.option("--all", "exhaustive", is_flag=True, help="Try every steering, also after one has shown the fault.")
@click.option("--format", "output_format", type=click.Choice(["text", "json"]), default="text", show_default=True)
def command(
    file: Path, control: Path | None, spec: str | None, runs: int, watchdog: float, search: float, exhaustive: bool,
    output_format: str,
) -> None:  # fmt: skip
    """Run a saved counterexample on the GPU, with the repaired kernel as a control."""
    for option, seconds in (("--watchdog", watchdog), ("--search", search)):
        if seconds != seconds:  # NaN passes a range check
            raise click.BadParameter("it must be a number", param_hint=option)
    counterexample = read_counterexample(file)
    if control is not None:
        counterexample = replace(counterexample, control=read_module(control).text, isolated=None)
    if spec is not None:
        counterexample = _in_launch_of(spec, counterexample)
    try:
        outcome = replay(counterexample, runs=runs, patience=watchdog, exhaustive=exhaustive, search=search)
    except InputError as error:
        raise InputError(str(file), None, f"in its PTX: {error}") from None
    click.echo(json.dumps(as_json(outcome)) if output_format == "json" else describe(outcome))
    raise SystemExit(EXIT_CODES[outcome.status])


def _in_launch_of(file: str, counterexample: Counterexample) -> Counterexample:
    """What the spec does not say stays as it was saved."""
    spec, saved = read_spec(file).for_kernel(counterexample.kernel), counterexample.launch
    module = read_kernel(counterexample.ptx, counterexample.file, counterexample.kernel)
    if spec.block not in (None, saved.block) or spec.cluster not in (None, saved.cluster):
        raise InputError(file, None, "its block or cluster is not that of the counterexample")
    try:
        given = resolve_launch(
            kernel_of(module, module.entries[0]), replace(spec, block=saved.block, cluster=saved.cluster)
        )
    except Undecided as error:
        raise InputError(file, None, error.cause) from None
    launch = replace(
        saved,
        grid=given.grid or saved.grid,
        dynamic_shared=given.dynamic_shared or saved.dynamic_shared,
        params={**saved.params, **given.params},
        tensor_maps={**saved.tensor_maps, **given.tensor_maps},
        written_by={**saved.written_by, **given.written_by},
    )
    return relaunched(counterexample, launch)
