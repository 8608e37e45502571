"""`fenceproof skeleton`"""

from __future__ import annotations

import sys

import click

from fenceproof.cli import EXIT_BAD_INPUT
from fenceproof.commands import common
from fenceproof.errors import InputError
from fenceproof.inputs import collect
from fenceproof.inputs.kernels import unmatched
from fenceproof.launch import read_spec
from fenceproof.report import Entry
from fenceproof.report.skeleton import render_skeletons
from fenceproof.run import Batch, Options, Request

_EPILOG = """\b
Examples:
  fenceproof skeleton kernel.ptx
  fenceproof skeleton kernel.cu --kernel 'gemm*'"""


@click.command("skeleton", epilog=_EPILOG)
@click.argument("file")
@common.spec_option
@common.kernel_option
@common.model_option
@common.nvcc_flags_option
@common.timeout_option
@common.memory_option
@common.jobs_option
def command(
    file: str,
    spec: str | None,
    kernels: tuple[str, ...],
    model: str,
    nvcc_flags: tuple[str, ...],
    timeout: float,
    memory: int,
    jobs: int | None,
) -> None:
    """Show the roles, barriers, buffers and protocol that were extracted from a kernel, to check by eye.

    FILE is anything that `verify` takes. The exit status is 0 whatever the verdict, and 2 for a bad file.
    """
    failures: list[InputError] = []
    sources = collect(
        file, read_spec(spec) if spec else None, nvcc_flags=nvcc_flags, timeout=timeout, failures=failures
    )
    options = Options(kernels, model, timeout=timeout, memory=memory, advice=False)
    with common.progress_line() as progress:
        outcomes = Batch([Request(source, options) for source in sources], jobs).run(progress)
    failures += [error for outcome in outcomes for error in outcome.failures]
    if names := [name for outcome in outcomes for name in outcome.entries]:
        failures += unmatched(kernels, names, file)
    if entries := [Entry(result, outcome.request.source.text) for outcome in outcomes for result in outcome.results]:
        color = common.use_color()
        click.echo(render_skeletons(entries, color=color), nl=False, color=color)
    for failure in failures:
        click.echo(f"error: {failure}", err=True)
    sys.exit(EXIT_BAD_INPUT if failures else 0)
