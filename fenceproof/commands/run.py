"""`fenceproof run`"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from fenceproof.capture import spool
from fenceproof.capture.driver import injection
from fenceproof.capture.driver.cases import cases_of
from fenceproof.capture.driver.trace import Launched, read_traces
from fenceproof.capture.gpus import gpu_of
from fenceproof.capture.recording import Recording, entries_of
from fenceproof.capture.saving import Folder
from fenceproof.capture.verification import Verifier
from fenceproof.commands import common
from fenceproof.errors import InputError
from fenceproof.inputs.kernels import unmatched
from fenceproof.inputs.source import kernel_names
from fenceproof.launch.demangle import names_kernel, short_name
from fenceproof.model import load_model
from fenceproof.report import FORMATS, Entry
from fenceproof.report.wording import listed, plural
from fenceproof.run import Batch, Options, Outcome, Request, summarize

_COMMAND = "fenceproof run"
_MOST_LISTED = 20
_EPILOG = """\b
Examples:
  fenceproof run -- ./build/tests
  fenceproof run --kernel 'attn*' -- python train.py --steps 1
  fenceproof run --arch sm_90 -- python model.py

The exit status is that of `verify`. It is 2 if COMMAND fails or nothing was verified."""


def _architecture(_: click.Context, __: click.Parameter, arch: str | None) -> str | None:
    try:
        return arch and gpu_of(arch).arch
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command("run", epilog=_EPILOG, context_settings={"allow_interspersed_args": False})
@click.argument("program", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option(
    "--arch", metavar="sm_90", callback=_architecture, help="Use no GPU: compile Python's kernels for this one."
)
@common.kernel_option
@click.option(
    "--save", metavar="DIR", type=click.Path(file_okay=False, path_type=Path), default="fenceproof-launches",
    show_default=True, help="Where the PTX and the specs go.",
)  # fmt: skip
@click.option(
    "--sizes", metavar="N", type=click.IntRange(1), default=20, show_default=True,
    help="How many recorded sizes to verify, for each kernel and block.",
)  # fmt: skip
@common.model_option
@click.option("--format", type=click.Choice(FORMATS), default="text", help="Of the report on standard output.")
@common.timeout_option
@common.memory_option
@common.jobs_option
def command(
    program: tuple[str, ...],
    arch: str | None,
    kernels: tuple[str, ...],
    save: Path,
    sizes: int,
    model: str,
    format: str,
    timeout: float,
    memory: int,
    jobs: int | None,
) -> None:
    """Run a program, and verify the kernels that it launches as it launches them."""

    def is_chosen(kernel: str) -> bool:
        return not kernels or any(names_kernel(pattern, kernel) for pattern in kernels)

    def verify(requests: Sequence[Request]) -> list[Outcome]:
        with common.progress_line() as show:
            return Batch(requests, jobs).run(show) if requests else []

    load_model(model)
    with TemporaryDirectory(prefix="fenceproof-") as name:
        scratch = Path(name)
        environment = {} if arch else injection.environment(scratch)
        folder = Folder(save)
        with Recording(arch) as recording:
            failures = _execute(program, environment, to_stderr=format != "text")
        trace = read_traces(scratch)
        cases = cases_of([launch for launch in trace.launches if is_chosen(launch.name)], timeout)
    compiled, lost = spool.unpack(entries_of(recording))
    variants = {source.text: (source.metadata or {}).get("variant", "") for source in compiled}
    # On a GPU, the trace has more of Triton's launches. The other languages load machine code, and keep no PTX.
    compiled = [source for source in compiled if arch or "spec" in (source.metadata or {})]
    known = {kernel for source in compiled for kernel in kernel_names(source.text)}
    bare = [launch for launch in cases.without_ptx if launch.name not in known]
    own = [folder.compiled(source) for source in compiled if any(map(is_chosen, kernel_names(source.text)))]

    options = Options(model=model, timeout=timeout, memory=memory)
    verified = Verifier(folder, options, verify, variants).run(cases.found, sizes, trace.incomplete)
    outcomes = [*verified.outcomes, *verify([Request(source, replace(options, kernels=kernels)) for source in own])]
    if outcomes and not failures:
        folder.clear()
    folder.save([*(outcome.request.source for outcome in outcomes), *verified.general])

    failures += [*trace.failures, *cases.failures, *lost]
    failures += unmatched(kernels, [*known, *(launch.name for launch in trace.launches)], "--kernel")
    if bare and (kernels or not outcomes):
        failures.append(InputError(_COMMAND, None, _without_ptx(bare)))
    elif not (outcomes or failures):
        cause = spool.NOTHING_COMPILED if arch else "nothing was verified: the program launched no kernel"
        failures.append(InputError(_COMMAND, None, cause))
    report = summarize(outcomes, failures, model=model)
    entries = [*report.entries, *map(Entry, verified.unverified)]
    notices = [*report.notices, *verified.notices]
    notices += [_without_ptx(bare)] if bare and outcomes and not kernels else []
    notices += [f"`fenceproof verify {save}` checks these launches again, with no GPU"] if outcomes else []
    common.print_report(report := replace(report, entries=entries, notices=notices), format)
    sys.exit(report.exit_status)


def _execute(program: Sequence[str], environment: Mapping[str, str], to_stderr: bool) -> list[InputError]:
    """What a failing program launched is still verified."""
    try:
        status = subprocess.run(program, env={**os.environ, **environment}, stdout=2 if to_stderr else None).returncode
    except OSError as error:
        raise InputError(program[0], None, f"cannot start it: {error.strerror}") from None
    ending = f"exited with {status}" if status > 0 else f"was ended by signal {-status}"
    return [InputError(program[0], None, f"it {ending}, so it may not have launched all its kernels")] if status else []


def _without_ptx(launches: Sequence[Launched]) -> str:
    names = list(dict.fromkeys(f"`{short_name(launch.name)}`" for launch in launches))
    target = f"compute_{launches[0].capability}{'a' if launches[0].capability >= 90 else ''}"
    return (
        f"{plural(len(names), 'kernel')} had no PTX for this GPU and went unverified: {listed(names, _MOST_LISTED)}; "
        f"nvcc keeps it with `-gencode arch={target},code={target}`"
    )
