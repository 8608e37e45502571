"""`fenceproof verify`"""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click
from msgspec import Struct

from fenceproof.cli import EXIT_BAD_INPUT, exit_status_after, print_error, say
from fenceproof.commands import common
from fenceproof.commands.outputs import ReportFiles
from fenceproof.commands.watch import Read, read, rounds
from fenceproof.errors import InputError
from fenceproof.graph_process import GraphProcess
from fenceproof.inputs.source import Reading, Shape, usable_cores
from fenceproof.inputs.sources import STDIN
from fenceproof.launch.types import OPTIONAL_CHECKS
from fenceproof.report import FORMATS, Report
from fenceproof.run import Batch, Options, Request, summarize
from fenceproof.run.loading import load_all, load_first
from fenceproof.run.options import ENGINES
from fenceproof.run.reuse import Earlier

_PATIENCE = 0.5  # seconds that a text report waits for fixes, so that a quick one stands with its finding
_FOLDER = click.Path(file_okay=False, path_type=Path)
_EPILOG = """\b
Examples:
  fenceproof verify kernel.ptx
  fenceproof verify kernel.cu --nvcc-flags '-arch=sm_100a -Iinclude' --html report.html
  fenceproof verify build/compile_commands.json --watch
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
@click.option("--all-buffers", is_flag=True, help="Exit with 3 if a buffer that is read and written stays unchecked.")
@common.timeout_option
@common.memory_option
@common.jobs_option
@click.option("--engine", type=click.Choice(ENGINES), default="fast", help="`exact` is for small, bounded kernels.")
@click.option("--advice/--no-advice", default=True, help="Search for a fix of each error and prove it. On by default.")
@click.option("--redundant", is_flag=True, help="List fences and barriers that the proof does not need.")
@click.option("--save-counterexamples", metavar="DIR", type=_FOLDER, help="Write a file for each error, to replay.")
@click.option("--replay", is_flag=True, help="Run each counterexample on the GPU.")
@click.option("--watch", is_flag=True, help="Stay, and verify the kernels that change whenever a file is saved.")
@click.option("--emit-smt", metavar="DIR", type=_FOLDER, help="Write the solver's queries as SMT-LIB.")
@click.option("-v", "--verbose", is_flag=True, help="List the passes of each kernel, with their times.")
@common.launch_options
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
    all_buffers: bool,
    timeout: float,
    memory: int,
    jobs: int | None,
    engine: str,
    advice: bool,
    redundant: bool,
    save_counterexamples: Path | None,
    replay: bool,
    watch: bool,
    emit_smt: Path | None,
    verbose: bool,
    given: Shape,
) -> None:
    """Prove kernels correct, or show the schedule that breaks them.

    FILE is PTX, CUDA source (.cu), a compile_commands.json, a binary with embedded PTX, a folder of PTX such as
    Triton's cache, or - for standard input.
    """
    if watch and STDIN in files:
        raise click.UsageError("--watch needs files, not standard input")
    files = tuple(dict.fromkeys(files))
    outputs = ReportFiles({"html": html}, [*files, spec, model])
    outputs.clear()
    reading = Reading(None, nvcc_flags, timeout, jobs or usable_cores(), given)
    with ExitStack() as stack:
        folder = _made(save_counterexamples)
        if replay and not folder:
            from tempfile import TemporaryDirectory

            folder = Path(stack.enter_context(TemporaryDirectory(prefix="fenceproof-")))
        options = Options(
            kernels, model, engine, timeout, memory, advice, redundant, _made(emit_smt), folder, unchecked, all_buffers
        )
        run = _Run(options, jobs, format, outputs, accept == "bounded", bool(save_counterexamples), replay, verbose)
        graphs = click.get_current_context().find_object(GraphProcess)
        if not watch:
            sys.exit(run.verify([read(file, spec, reading) for file in files], graphs))
        if graphs:
            graphs.close()
        run.earlier = Earlier()
        for reads in rounds(files, spec, reading, model):
            outputs.clear()
            try:
                status = run.verify(reads)
            except InputError as error:  # of the model
                status = EXIT_BAD_INPUT
                print_error(error)
            say(f"-- {time.strftime('%X')}, waiting for a change; Ctrl-C ends", err=True)
            run.earlier.end_round(is_whole=status != EXIT_BAD_INPUT)
            load_all([engine])


class _Run(Struct):
    options: Options
    jobs: int | None
    format: str
    outputs: ReportFiles
    accept_bounded: bool
    names_counterexamples: bool
    replays: bool
    verbose: bool
    earlier: Earlier | None = None

    def verify(self, reads: Sequence[Read], graphs: GraphProcess | None = None) -> int:
        """Reports, and gives the exit status. After an interrupt it reports what was decided, and exits."""
        failures = [failure for each in reads for failure in each.failures]
        requests = [Request(source, self.options) for each in reads for source in each.sources]
        batch = Batch(requests, self.jobs, self.earlier)
        decided_at, printed, interrupt = None, None, None

        def summary() -> Report:
            report = summarize(batch.outcomes, failures, model=self.options.model, accept_bounded=self.accept_bounded)
            return replace(report, verbose=self.verbose)

        try:
            with common.progress_line() as show:

                def progress(done: int, known: int, running: Sequence[str]) -> None:
                    nonlocal decided_at, printed
                    if batch.is_outlined:  # beside the workers
                        load_first(f"fenceproof.report.as_{self.format}")
                    decided_at = decided_at or (time.monotonic() if batch.has_verdicts else None)
                    if (
                        self.format == "text"
                        and not printed
                        and decided_at
                        and time.monotonic() > decided_at + _PATIENCE
                    ):
                        if show:
                            show(done, known, ())
                        common.print_report(printed := summary(), "text")
                    if show:
                        show(done, known, running)

                batch.run(progress, graphs)
        except KeyboardInterrupt as error:
            interrupt = error
        report = summary()
        unwritten = self.outputs.write(report)
        self._print(report, printed)
        for failure in unwritten:
            print_error(failure)
        if interrupt:
            sys.exit(exit_status_after(interrupt))
        for path in (path for outcome in batch.outcomes for path in outcome.counterexamples):
            if self.names_counterexamples:
                say(f"saved {path}", err=True)
            if self.replays:
                _replay(path, to_stderr=self.format != "text")
        return EXIT_BAD_INPUT if unwritten else report.exit_status

    def _print(self, report: Report, printed: Report | None) -> None:
        if not printed:
            return common.print_report(report, self.format)
        from fenceproof.report.as_text import render_fixes

        color = common.use_color()
        click.echo(render_fixes(printed, replace(report, color=color)), nl=False, color=color)
        for failure in report.failures:
            if failure not in printed.failures:
                print_error(failure)
        return None


def _made(folder: Path | None) -> Path | None:
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(str(folder), None, f"cannot make this folder: {error.strerror}") from None
    return folder


def _replay(path: Path, to_stderr: bool) -> None:
    from fenceproof.replay import describe, read_counterexample, replay

    click.echo(describe(replay(read_counterexample(path))), err=to_stderr)
