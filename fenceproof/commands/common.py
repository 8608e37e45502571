"""Options and terminal behaviour that several commands share."""

from __future__ import annotations

import math
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

import click

from fenceproof.cli import print_error
from fenceproof.inputs.source import Shape
from fenceproof.ptx.syntax import Dim3
from fenceproof.report import Report, render_report
from fenceproof.report.wording import printable
from fenceproof.run.batch import Progress
from fenceproof.run.options import DEFAULT_MEMORY, DEFAULT_TIMEOUT

_QUIET_SECONDS = 1.0  # a shorter run shows no progress


def _split_flags(_: click.Context, __: click.Parameter, values: Sequence[str]) -> tuple[str, ...]:
    try:
        return tuple(flag for value in values for flag in shlex.split(value))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _check_seconds(_: click.Context, __: click.Parameter, value: float) -> float:
    if not (math.isfinite(value) and 0 < value <= 1e6):
        raise click.BadParameter("it must be more than 0 and at most 1000000")
    return value


def _dimensions(_: click.Context, __: click.Parameter, text: str | None) -> Dim3 | None:
    if text is None:
        return None
    sizes = re.split(r"\s*[,x ]\s*", text.strip("[]() "))
    if len(sizes) > 3 or not all(re.fullmatch(r"0*[1-9][0-9]{0,9}", size) for size in sizes):
        raise click.BadParameter("it must be one to three positive numbers, such as 256 or 32,8")
    x, y, z = (*map(int, sizes), 1, 1)[:3]
    return x, y, z


def launch_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets them together, as `given`."""

    @click.option("--block", metavar="X[,Y,Z]", callback=_dimensions, help="Threads of a CTA, for every kernel.")
    @click.option("--cluster", metavar="X[,Y,Z]", callback=_dimensions, help="CTAs of a cluster.")
    @click.option("--grid", metavar="X[,Y,Z]", callback=_dimensions, help="CTAs of the launch. Default: any grid.")
    @click.option("--shared", metavar="BYTES", type=click.IntRange(0), help="Dynamic shared memory.")
    @wraps(command)
    def with_launch(
        block: Dim3 | None, cluster: Dim3 | None, grid: Dim3 | None, shared: int | None, **rest: Any
    ) -> None:
        command(given=Shape(block, cluster, grid, shared), **rest)

    return with_launch


spec_option = click.option(
    "--spec", metavar="FILE.toml", help="The launch and its parameters. Default: FILE.toml or spec.toml beside FILE."
)
kernel_option = click.option(
    "--kernel", "kernels", metavar="NAME", multiple=True, help="Only this kernel; a pattern such as 'gemm*' works too."
)
model_option = click.option(
    "--model", metavar="NAME", default="default", help="The memory model: default, strict, or a file."
)
nvcc_flags_option = click.option(
    "--nvcc-flags", metavar="FLAGS", multiple=True, callback=_split_flags, help="Passed to nvcc for a .cu file."
)
timeout_option = click.option(
    "--timeout", metavar="SECONDS", type=float, default=DEFAULT_TIMEOUT, callback=_check_seconds, show_default=True,
    help="Time for each kernel.",
)  # fmt: skip
memory_option = click.option(
    "--memory", metavar="MIB", type=click.IntRange(1), default=DEFAULT_MEMORY, show_default=True,
    help="Memory for each kernel.",
)  # fmt: skip
jobs_option = click.option(
    "--jobs", "-j", metavar="N", type=click.IntRange(1), help="Kernels to verify at once. Default: one for each core."
)


def use_color() -> bool:
    """For standard output."""
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (sys.stdout.isatty() and os.environ.get("TERM") != "dumb")


def print_report(report: Report, format: str) -> None:
    """Bad inputs go to standard error; the formats for tools list them as well."""
    if format != "text":
        click.echo(render_report(report, format), nl=False)
    elif report.entries or report.notices:
        color = use_color()
        click.echo(render_report(replace(report, failures=(), color=color), format), nl=False, color=color)
    for failure in report.failures:
        print_error(failure)


@contextmanager
def progress_line() -> Iterator[Progress | None]:
    """A line on standard error, if that is a terminal. It is drawn by hand: a drawing thread is not safe to fork."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield None
        return
    start, shown = time.monotonic(), ""

    def draw(line: str) -> None:
        nonlocal shown
        if line != shown:
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            click.echo(f"\r\x1b[K{printable(line)[: width - 1]}", err=True, nl=False, color=True)
            shown = line

    def update(done: int, known: int, running: Sequence[str]) -> None:
        if not running:
            draw("")
        elif (seconds := time.monotonic() - start) > _QUIET_SECONDS:
            draw(f"[{done}/{known}] {seconds:.0f} s, verifying {', '.join(running)}")

    try:
        yield update
    finally:
        draw("")
