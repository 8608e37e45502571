"""`fenceproof fix`"""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import click

from fenceproof.cli import say
from fenceproof.commands import common
from fenceproof.commands.outputs import refuse_inputs, write_file
from fenceproof.errors import InputError, Undecided
from fenceproof.inputs.kernels import choose_kernels, targets_of, unmatched
from fenceproof.inputs.omissions import Choice, omissions
from fenceproof.inputs.source import Reading, Shape, Source
from fenceproof.inputs.sources import read_input
from fenceproof.launch import read_spec
from fenceproof.launch.demangle import short_name
from fenceproof.model import Model, load_model
from fenceproof.ptx.reader import outline
from fenceproof.repair import Repair, repair_kernel
from fenceproof.repair.advice import describe_repair
from fenceproof.repair.candidates import has_candidates, needs_overflow
from fenceproof.repair.trial import verify_until
from fenceproof.results import Finding, KernelResult
from fenceproof.run.batch import within_limits
from fenceproof.run.pool import Send, run_alone
from fenceproof.run.worker import load_engine

_EPILOG = """\b
Examples:
  fenceproof fix kernel.ptx --output fixed.ptx
  fenceproof fix kernel.cu --nvcc-flags '-arch=sm_90a'

Exits with 0 if no error is left, 1 if one is, 3 if a kernel could not be decided, and 2 on bad input."""
_GRACE_SECONDS = 2.0  # between the search's deadline and the kill


@dataclass(frozen=True, slots=True)
class _Fixed:
    text: str
    verdict: str
    report: str


@click.command("fix", epilog=_EPILOG)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--output", "-o", type=click.Path(dir_okay=False, path_type=Path), metavar="NEW.ptx",
    help="Where the repaired PTX goes. Default: FILE.fixed.ptx, unless that exists.",
)  # fmt: skip
@common.spec_option
@common.kernel_option
@common.model_option
@common.nvcc_flags_option
@common.timeout_option
@common.memory_option
@common.launch_options
def command(
    file: Path,
    output: Path | None,
    spec: str | None,
    kernels: tuple[str, ...],
    model: str,
    nvcc_flags: tuple[str, ...],
    timeout: float,
    memory: int,
    given: Shape,
) -> None:
    """Write a copy of the PTX with the weakest repair, proved again, and say what to change in the source."""
    destination = output or file.with_suffix(".fixed.ptx")
    if destination.exists() and (output is None or destination.samefile(file)):
        raise InputError(str(destination), None, "this file is left as it is; name another with --output")
    refuse_inputs("--output", destination, [file, spec, model], suffix=".ptx")
    rules = load_model(model)
    reading = Reading(read_spec(spec) if spec else None, nvcc_flags, timeout, given=given)
    sources = read_input(file, reading)
    if reading.failures:
        raise reading.failures[0]
    source, *others = sources
    if others:
        raise InputError(str(file), None, "it holds several PTX modules; give one, or build for one architecture")
    outlined = within_limits(partial(outline, source.text, source.file), source.file, timeout, memory)
    names = outlined.entry_names
    chosen = choose_kernels(source, names, kernels)
    if errors := unmatched(kernels, names, source.file):
        raise errors[0]
    load_engine("fast")  # once, and not in each child
    text, verdicts = source.text, dict[str, str]()
    pending, has_functions = list(chosen), len(outlined.definitions) > len(names)
    for name in pending:
        fixed = _in_child(replace(source, text=text), name, rules, timeout, memory)
        for line in f"{short_name(name)}: {fixed.report}".split("\n"):
            say(line)
        if fixed.text != text and has_functions and name not in verdicts:
            pending += verdicts  # the change may be in a function that they call too
        text, verdicts[name] = fixed.text, fixed.verdict
    write_file(destination, text, overwrite=output is not None)
    for notice in omissions([Choice(source, names, kernels)]):
        say(f"note: {notice}")
    say(f"wrote {destination}" + (", with no change" if text == source.text else ""))
    raise SystemExit(1 if "violated" in verdicts.values() else 3 if "unknown" in verdicts.values() else 0)


def _in_child(source: Source, name: str, model: Model, timeout: float, memory: int) -> _Fixed:
    answers, ending = run_alone(partial(_fix_kernel, source, name, model, timeout), timeout + _GRACE_SECONDS, memory)
    answer: _Fixed | InputError = (
        answers[-1]
        if answers
        else _Fixed(source.text, "unknown", f"not decided: {ending.how} {ending.detail}".rstrip())
    )
    if isinstance(answer, InputError):
        raise answer
    return answer


def _fix_kernel(source: Source, name: str, model: Model, timeout: float, send: Send) -> None:
    deadline = time.monotonic() + timeout
    try:
        target, *others = targets_of(source, [name])
        if others:
            raise Undecided("it is launched in several shapes; choose one with `--block`")
        module = target.module
        result = verify_until(module, target.kernel, target.launch, model, deadline, _has_work)
    except Undecided as error:
        return send(_Fixed(source.text, "unknown", f"not decided: {error}"))
    except InputError as error:
        return send(error)

    def tell(repair: Repair) -> None:
        send(_Fixed(repair.text, repair.result.verdict, _report(result, repair)))

    tell(Repair((), source.text, result, out_of_time=True))  # the errors are known even if the search is killed
    return tell(repair_kernel(module, target.entry, target.launch, model, result, deadline=deadline, on_progress=tell))


def _has_work(result: KernelResult) -> bool:
    return any(finding.severity == "error" and has_candidates(finding) for finding in result.findings)


def _errors(findings: Iterable[Finding]) -> list[str]:
    errors = (finding for finding in findings if finding.severity == "error")
    return [*dict.fromkeys(f"{e.kind} at PTX line {e.sites[0].ptx_line}: {e.message}" for e in errors)]


def _report(original: KernelResult, repair: Repair) -> str:
    if original.verdict == "unknown":
        return f"not decided: {'; '.join(reason.cause for reason in original.reasons)}"
    if original.verdict != "violated":
        return f"{original.verdict}, nothing to repair"
    headlines = {"unknown": "repaired, but not proved", "violated": "repaired in part"}
    lines = [headlines.get(repair.result.verdict, "repaired") if repair.changes else "not repaired"]
    if repair.changes:
        lines += [f"  was: {error}" for error in _errors(repair.removed)]
        lines += [f"  {line}" for line in describe_repair(repair).split("\n")]
    lines += [f"  left: {error}" for error in _errors(repair.result.findings)]
    if repair.result.verdict == "unknown":
        lines += [f"  not decided: {reason.cause}" for reason in repair.result.reasons]
    elif wrapping := [error for error in repair.result.findings if needs_overflow(error)]:
        values = ", ".join(f"{name} = {value}" for name, value in wrapping[0].inputs.items())
        lines.append(f"  it shows with parameter {values}, where a sum may overflow; give a range in the spec")
    elif not repair.is_complete:
        why = "time ran out; see --timeout" if repair.out_of_time else "no fence, wait, barrier or count removes it"
        lines.append(f"  {why} ({repair.proofs} changes were tried)")
    return "\n".join(lines)
