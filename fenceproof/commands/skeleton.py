"""`fenceproof skeleton`"""

from __future__ import annotations

import sys

import click

from fenceproof.cli import EXIT_BAD_INPUT, print_error, say
from fenceproof.commands import common
from fenceproof.inputs.source import Reading, Shape, usable_cores
from fenceproof.inputs.sources import read_input
from fenceproof.launch import read_spec
from fenceproof.report.skeleton import render_skeletons
from fenceproof.run import Batch, Options, Request, summarize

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
@common.launch_options
def command(
    file: str,
    spec: str | None,
    kernels: tuple[str, ...],
    model: str,
    nvcc_flags: tuple[str, ...],
    timeout: float,
    memory: int,
    jobs: int | None,
    given: Shape,
) -> None:
    """Show the roles, barriers, buffers and protocol that were extracted from a kernel, to check by eye.

    FILE is anything that `verify` takes. The exit status is 0 whatever the verdict, and 2 for a bad file.
    """
    reading = Reading(read_spec(spec) if spec else None, nvcc_flags, timeout, jobs or usable_cores(), given)
    options = Options(kernels, model, timeout=timeout, memory=memory, advice=False)
    requests = [Request(source, options) for source in read_input(file, reading)]
    with common.progress_line() as progress:
        report = summarize(Batch(requests, jobs).run(progress), reading.failures, model=model)
    if report.entries:
        color = common.use_color()
        click.echo(render_skeletons(report.entries, color=color), nl=False, color=color)
    for notice in report.notices:
        say(f"note: {notice}")
    for failure in report.failures:
        print_error(failure)
    sys.exit(EXIT_BAD_INPUT if report.failures else 0)
