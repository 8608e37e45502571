"""`fenceproof replay`"""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

import click

from fenceproof.errors import InputError
from fenceproof.ptx import read_module
from fenceproof.replay import describe, read_counterexample, replay
from fenceproof.replay.outcome import EXIT_CODES, as_json
from fenceproof.replay.run import PATIENCE, RUNS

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
@click.option("--runs", type=click.IntRange(1, 10**6), default=RUNS, show_default=True, help="For each steering.")
@click.option(
    "--watchdog", type=click.FloatRange(0.01, 60), default=PATIENCE, show_default=True, metavar="SECONDS",
    help="How long a thread may run before a wait counts as a hang.",
)  # fmt: skip
@click.option("--all", "exhaustive", is_flag=True, help="Try every steering, also after one has shown the fault.")
@click.option("--format", "output_format", type=click.Choice(["text", "json"]), default="text", show_default=True)
def command(file: Path, control: Path | None, runs: int, watchdog: float, exhaustive: bool, output_format: str) -> None:
    """Run a saved counterexample on the GPU, with the repaired kernel as a control."""
    if watchdog != watchdog:  # NaN passes a range check
        raise click.BadParameter("it must be a number", param_hint="--watchdog")
    counterexample = read_counterexample(file)
    if control is not None:
        counterexample = replace(counterexample, control=read_module(control).text)
    try:
        outcome = replay(counterexample, runs=runs, patience=watchdog, exhaustive=exhaustive)
    except InputError as error:
        raise InputError(str(file), None, f"in its PTX: {error}") from None
    click.echo(json.dumps(as_json(outcome)) if output_format == "json" else describe(outcome))
    raise SystemExit(EXIT_CODES[outcome.status])
