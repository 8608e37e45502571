"""The `fenceproof` command. Each subcommand is `command` in its file of `commands/`, loaded only when it runs."""

from __future__ import annotations

import io
import os
import sys
from importlib import import_module
from typing import Any

import click

from fenceproof import __version__
from fenceproof.errors import InputError

# Here, so that `--help` loads no subcommand.
SUMMARIES = {
    "verify": "Prove kernels correct, or show the schedule that breaks them.",
    "init": "Write a commented spec with all that can be inferred.",
    "fix": "Write a copy of the PTX with the weakest repair, proved again.",
    "replay": "Run a saved counterexample on the GPU.",
    "check": "Verify the kernels that a project lists, for CI.",
    "skeleton": "Show the roles, barriers and buffers of a kernel.",
    "explain": "Teach the rule behind a kind of finding.",
    "litmus": "Decide PTX litmus tests with the exact engine.",
}
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130


def print_error(error: InputError) -> None:
    from fenceproof.report.wording import printable

    click.echo("error: " + "\n".join(map(printable, str(error).split("\n"))), err=True)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in SUMMARIES:
            if os.path.exists(cmd_name):
                ctx.fail(f"No such command {cmd_name!r}. Did you mean `fenceproof verify {cmd_name}`?")
            return None
        command: click.Command = import_module(f"fenceproof.commands.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(SUMMARIES.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            print_error(error)
            ctx.exit(EXIT_BAD_INPUT)
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            ctx.exit(EXIT_INTERRUPTED)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="""\b
Examples:
  fenceproof verify kernel.ptx
  fenceproof verify kernel.cu --nvcc-flags '-arch=sm_100a -Iinclude'
  fenceproof verify ~/.triton/cache --kernel 'matmul*'
  fenceproof explain proxy-race""",
)
@click.version_option(__version__, prog_name="fenceproof")
def main() -> None:
    """Proves the synchronization of GPU kernels correct, or gives the schedule that breaks it."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start a thread for each core, and we need none
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a path or a source line need not fit the encoding
