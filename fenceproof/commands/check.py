"""`fenceproof check`"""

from __future__ import annotations

import sys
from pathlib import Path

import click

from fenceproof.cli import EXIT_BAD_INPUT, print_error
from fenceproof.commands import common
from fenceproof.commands.outputs import ReportFiles
from fenceproof.errors import InputError
from fenceproof.project.cache import Cache
from fenceproof.project.check import check
from fenceproof.project.config import DEFAULT_BASELINE, find_config, read_config
from fenceproof.report import FORMATS, Report
from fenceproof.report.sources import shown_path

_FILE = click.Path(dir_okay=False, path_type=Path)
_EPILOG = """\b
A fenceproof.toml (or the same under [tool.fenceproof] in pyproject.toml):
  [[kernel]]
  path = "src/gemm.cu"
  nvcc_flags = "-arch=sm_90a -Iinclude"

\b
Examples:
  fenceproof check
  fenceproof check --format github --sarif fenceproof.sarif
  fenceproof check --accept-findings 'in vendored code; reported upstream'

\b
Exit status:
  0  every kernel is proved, or has only accepted errors
  1  a kernel has an error that is not accepted
  2  bad usage, or a bad file
  3  a kernel is bounded or unknown"""


@click.command("check", epilog=_EPILOG)
@click.option("--config", metavar="FILE", type=_FILE, help="Default: the nearest fenceproof.toml or pyproject.toml.")
@click.option("--format", type=click.Choice(FORMATS), default="text", help="Of the report on standard output.")
@click.option("--text", metavar="FILE", type=_FILE, help="Also write the text report.")
@click.option("--json", metavar="FILE", type=_FILE, help="Also write JSON.")
@click.option("--sarif", metavar="FILE", type=_FILE, help="Also write SARIF 2.1.0.")
@click.option("--junit", metavar="FILE", type=_FILE, help="Also write JUnit XML.")
@click.option("--html", metavar="FILE", type=_FILE, help="Also write a web page.")
@common.jobs_option
@click.option(
    "--cache-dir", metavar="DIR", type=click.Path(file_okay=False, path_type=Path),
    help="Default: .fenceproof-cache beside the configuration.",
)  # fmt: skip
@click.option("--no-cache", is_flag=True, help="Verify every kernel again, and store nothing.")
@click.option("--accept-findings", metavar="REASON", help="Add all current findings to the baseline, with this reason.")
@click.option("--prune-baseline", is_flag=True, help="Remove from the baseline what is no longer found.")
def command(
    config: Path | None,
    format: str,
    jobs: int | None,
    cache_dir: Path | None,
    no_cache: bool,
    accept_findings: str | None,
    prune_baseline: bool,
    **outputs: Path | None,
) -> None:
    """Verify the kernels that a project lists, skipping those that have not changed."""
    if accept_findings is not None and not accept_findings.strip():
        raise click.UsageError("--accept-findings needs a reason")
    project, failure = None, None
    try:
        config = config or find_config(Path.cwd())
        project = read_config(config)
    except InputError as error:
        failure = error
    files = ReportFiles(outputs, project.inputs() if project else [config, DEFAULT_BASELINE])
    files.clear()
    try:
        if project:
            cache = None if no_cache else Cache((cache_dir or project.file.parent / ".fenceproof-cache").absolute())
            with common.progress_line() as progress:
                report = check(
                    project,
                    cache=cache,
                    jobs=jobs,
                    progress=progress,
                    accept_reason=accept_findings,
                    prune=prune_baseline,
                )
    except InputError as error:
        failure = error
    if failure:
        # In every format, or a dashboard would go on showing the last good run.
        report = Report([], [InputError(shown_path(failure.file), failure.line, failure.cause)])
    unwritten = files.write(report)
    common.print_report(report, format)
    for failure in unwritten:
        print_error(failure)
    sys.exit(EXIT_BAD_INPUT if unwritten else report.exit_status)
