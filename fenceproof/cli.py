"""The `fenceproof` command. Each subcommand is `command` in its file of `commands/`, loaded only when it runs."""

from __future__ import annotations

import atexit
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from typing import Any, NoReturn

import click
from click.exceptions import NoArgsIsHelpError

from fenceproof import __version__
from fenceproof.errors import InputError

# Here, so that `--help` loads no subcommand.
SUMMARIES = {
    "verify": "Prove kernels correct, or show the schedule that breaks them.",
    "run": "Run a program, and verify the kernels that it launches.",
    "init": "Write a commented spec with all that can be inferred.",
    "fix": "Write a copy of the PTX with the weakest repair, proved again.",
    "replay": "Run a saved counterexample on the GPU.",
    "check": "Verify the kernels that a project lists, for CI.",
    "skeleton": "Show the roles, barriers and buffers of a kernel.",
    "explain": "Teach the rule behind a kind of finding.",
    "litmus": "Decide PTX litmus tests with the exact engine.",
}
EXIT_BAD_INPUT = 2
_OBJECTS_PER_SWEEP = 1_000_000
_OWN_PROCESS = object()


class Stopped(KeyboardInterrupt):
    """A signal that asks us to end. It unwinds as Ctrl-C does, so that workers, tools and their files go too."""


def exit_status_after(interrupt: KeyboardInterrupt) -> int:
    number: int = interrupt.args[0] if isinstance(interrupt, Stopped) else signal.SIGINT
    return 128 + number


def say(line: str, *, err: bool = False) -> None:
    """One line that may hold a user's text."""
    click.echo(_as_text(line), err=err)


def _as_text(line: str) -> str:
    from fenceproof.report.wording import inert, printable

    return inert(printable(line))


def print_error(error: InputError) -> None:
    first, *rest = error.cause.split("\n")
    say(f"error: {InputError(error.file, error.line, first)}", err=True)
    for line in rest:
        say(f"  | {line}", err=True)


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    def stop(number: int, _: object) -> None:
        raise Stopped(number)

    is_main = threading.current_thread() is threading.main_thread()
    taken = [n for n in (signal.SIGTERM, signal.SIGHUP) if is_main and signal.getsignal(n) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def _leaving_at_once() -> Iterator[None]:
    """After the other exit handlers. Python would go on to free each object of each module."""
    statuses: list[int] = []

    def leave() -> None:
        if statuses:
            _flush()
            os._exit(statuses[0])

    atexit.register(leave)
    try:
        yield
    except SystemExit as ending:
        statuses += [ending.code] if isinstance(ending.code, int) else []
        raise


@contextmanager
def _never_as_a_verdict() -> Iterator[None]:
    """Python would exit with 1, which means `violated`."""
    try:
        yield
    except click.UsageError as error:
        if (said := error.format_message()) != _as_text(said) and not isinstance(error, NoArgsIsHelpError):
            raise click.UsageError(_as_text(said), error.ctx) from None  # it quotes an argument
        raise
    except (click.ClickException, click.exceptions.Exit, click.Abort):
        raise
    except KeyboardInterrupt as interrupt:
        _end("interrupted", exit_status_after(interrupt))
    except InputError as error:
        with suppress(OSError):
            print_error(error)
        _end("", EXIT_BAD_INPUT)
    except OSError as error:
        _end(f"error: {error.filename or 'cannot write the output'}: {error.strerror or error}", EXIT_BAD_INPUT)
    except Exception as error:
        if os.environ.get("FENCEPROOF_TRACEBACK"):
            raise
        _end(
            f"internal error: {error!r}; please report it, with the output under FENCEPROOF_TRACEBACK=1", EXIT_BAD_INPUT
        )


def _end(message: str, status: int) -> NoReturn:
    with suppress(OSError):
        if message:
            say(message, err=True)
    _flush()
    sys.exit(status)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again as it ends, and change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Commands(click.Group):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """As the program of a process. Most of what it allocates is modules, so to sweep them is time lost."""
        gc.set_threshold(_OBJECTS_PER_SWEEP)
        with _leaving_at_once():
            return self.main(*arguments, obj=_OWN_PROCESS, **options)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if ctx.obj is _OWN_PROCESS and args[0] == "verify":  # before its modules load
            from fenceproof.graph_process import GraphProcess

            with suppress(OSError):  # a worker will tell that no process can start
                ctx.obj = ctx.with_resource(closing(GraphProcess()))
        return super().resolve_command(ctx, args)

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

    def main(self, *arguments: Any, **options: Any) -> Any:
        with _never_as_a_verdict():
            return super().main(*arguments, **options)

    # Around these two as well, since click's own handlers would exit with 1.
    def make_context(self, *arguments: Any, **options: Any) -> click.Context:
        with _never_as_a_verdict():
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with _never_as_a_verdict(), _stopping_on_signals():
            if sys.stdout is None:
                raise InputError("<stdout>", None, "it is closed")
            return super().invoke(ctx)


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
