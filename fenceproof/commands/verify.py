"""`fenceproof verify`"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import click

from fenceproof.cli import EXIT_INTERRUPTED
from fenceproof.commands import common
from fenceproof.errors import InputError
from fenceproof.inputs import Source, collect
from fenceproof.inputs.kernels import unmatched
from fenceproof.inputs.sources import ToolTimeout
from fenceproof.launch import read_spec
from fenceproof.launch.types import OPTIONAL_CHECKS
from fenceproof.report import FORMATS, Entry, Report, render_report
from fenceproof.run import Batch, Options, Outcome, Request
from fenceproof.run.options import ENGINES

_FOLDER = click.Path(file_okay=False, path_type=Path)
_EPILOG = """\b
Examples:
  fenceproof verify kernel.ptx
  fenceproof verify kernel.cu --nvcc-flags '-arch=sm_100a -Iinclude' --html report.html
  fenceproof verify ~/.triton/cache --kernel 'matmul*'
  fenceproof verify libops.so --spec gemm.toml --format sarif > gemm.sarif

\b
Exit status:
  0  every kernel is proved
  1  a kernel is violated
  2  bad usage, or a bad file
  3  a kernel is bounded or unknown"""


def _left_out(context: click.Context, option: click.Parameter, text: str) -> frozenset[str]:
    words = {word.strip() for word in text.split(",")} - {"all"}
    if wrong := words - {f"-{kind}" for kind in OPTIONAL_CHECKS}:
        raise click.BadParameter(f"{min(wrong)!r} is not `all` or one of: -{', -'.join(OPTIONAL_CHECKS)}")
    return frozenset(word[1:] for word in words)


@click.command("verify", epilog=_EPILOG)
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@common.spec_option
@common.kernel_option
@common.model_option
@common.nvcc_flags_option
@click.option("--format", type=click.Choice(FORMATS), default="text", help="Of the report on standard output.")
@click.option("--html", metavar="FILE", type=click.Path(dir_okay=False, path_type=Path), help="Also write a web page.")
@click.option("--accept", type=click.Choice(["bounded"]), help="Exit with 0 on this verdict too.")
@click.option(
    "--checks", "unchecked", metavar="-KIND,...", default="all", callback=_left_out,
    help=f"Leave out some of: {', '.join(OPTIONAL_CHECKS)}. The verdict says so.",
)  # fmt: skip
@common.timeout_option
@common.memory_option
@common.jobs_option
@click.option("--engine", type=click.Choice(ENGINES), default="fast", help="`exact` is for small, bounded kernels.")
@click.option("--advice/--no-advice", default=True, help="Search for a fix of each error and prove it. On by default.")
@click.option("--redundant", is_flag=True, help="List fences and barriers that the proof does not need.")
@click.option("--save-counterexamples", metavar="DIR", type=_FOLDER, help="Write a file for each error, to replay.")
@click.option("--replay", is_flag=True, help="Run each counterexample on the GPU.")
@click.option("--emit-smt", metavar="DIR", type=_FOLDER, help="Write the solver's queries as SMT-LIB.")
def command(
    files: tuple[str, ...],
    spec: str | None,
    kernels: tuple[str, ...],
    model: str,
    nvcc_flags: tuple[str, ...],
    format: str,
    html: Path | None,
    accept: str | None,
    unchecked: frozenset[str],
    timeout: float,
    memory: int,
    jobs: int | None,
    engine: str,
    advice: bool,
    redundant: bool,
    save_counterexamples: Path | None,
    replay: bool,
    emit_smt: Path | None,
) -> None:
    """Prove kernels correct, or show the schedule that breaks them.

    FILE is PTX, CUDA source (.cu), a binary with embedded PTX, a folder of PTX such as Triton's cache, or - for
    standard input.
    """
    if html and html.exists() and any(Path(file).exists() and html.samefile(file) for file in (*files, spec) if file):
        raise click.UsageError(f"--html would overwrite the input {html}")
    sources, failures = _collect(files, spec, nvcc_flags, timeout)
    with ExitStack() as stack:
        folder = _made(save_counterexamples)
        if replay and not folder:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fenceproof-")))
        options = Options(
            kernels, model, engine, timeout, memory, advice, redundant, _made(emit_smt), folder, unchecked
        )
        batch, interrupted = Batch([Request(source, options) for source in sources], jobs), False
        try:
            with common.progress_line() as progress:
                batch.run(progress)
        except KeyboardInterrupt:
            interrupted = True
        if not interrupted and (names := [name for outcome in batch.outcomes for name in outcome.entries]):
            failures += unmatched(kernels, names, files[0] if len(files) == 1 else "--kernel")
        report = _report(batch.outcomes, failures, model, accept_bounded=accept == "bounded")
        common.print_report(report, format)
        if html:
            common.write_file(html, render_report(report, "html"))
        if interrupted:
            sys.exit(EXIT_INTERRUPTED)
        for path in (path for outcome in batch.outcomes for path in outcome.counterexamples):
            if save_counterexamples:
                click.echo(f"saved {path}", err=True)
            if replay:
                _replay(path, to_stderr=format != "text")
    sys.exit(report.exit_status)


def _collect(
    files: Sequence[str], spec_file: str | None, nvcc_flags: Sequence[str], timeout: float
) -> tuple[list[Source], list[InputError]]:
    spec = read_spec(spec_file) if spec_file else None
    sources: list[Source] = []
    failures: list[InputError] = []
    for file in dict.fromkeys(files):
        try:
            sources += collect(file, spec, nvcc_flags=nvcc_flags, timeout=timeout, failures=failures)
        except InputError as error:
            failures.append(error)
    return sources, failures


def _made(folder: Path | None) -> Path | None:
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(str(folder), None, f"cannot make this folder: {error.strerror}") from None
    return folder


def _report(outcomes: Sequence[Outcome], failures: Sequence[InputError], model: str, accept_bounded: bool) -> Report:
    entries = [
        Entry(result, outcome.request.source.text, accept_bounded=accept_bounded)
        for outcome in outcomes
        for result in outcome.results
    ]
    entries += [Entry(late.result(model), "") for late in failures if isinstance(late, ToolTimeout)]
    failures = [failure for failure in failures if not isinstance(failure, ToolTimeout)]
    # Files that share a bad spec report it once.
    distinct = {str(error): error for error in (*failures, *(e for outcome in outcomes for e in outcome.failures))}
    return Report(entries, list(distinct.values()))


def _replay(path: Path, to_stderr: bool) -> None:
    from fenceproof.replay import describe, read_counterexample, replay

    click.echo(describe(replay(read_counterexample(path))), err=to_stderr)
