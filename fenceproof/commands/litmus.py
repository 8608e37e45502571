"""`fenceproof litmus`"""

from __future__ import annotations

import json
import time
from pathlib import Path

import click

from fenceproof.cli import EXIT_BAD_INPUT, print_error, say
from fenceproof.commands.common import model_option, timeout_option
from fenceproof.errors import InputError
from fenceproof.model import load_model
from fenceproof.oracles.litmus import decide, read_test

EXIT_UNDECIDED = 3


@click.command(
    "litmus",
    epilog="""\b
Example:
  fenceproof litmus tests/*.litmus --format json

Exits with 2 if a test is unreadable, else with 3 if one is undecided, else with 0, whatever holds.""",
)
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--format", "output", type=click.Choice(("text", "json")), default="text")
@model_option
@timeout_option
@click.option(
    "--emit-smt",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write the solver's queries as SMT-LIB.",
)
def command(files: tuple[str, ...], output: str, model: str, timeout: float, emit_smt: Path | None) -> None:
    """Decide whether the final condition of each litmus test holds, with its quantifier, in the PTX memory model."""
    rules, status = load_model(model), 0
    tests: list[dict[str, object]] = []
    for index, file in enumerate(files, 1):
        folder = emit_smt / f"{index}-{Path(file).stem}" if emit_smt and len(files) > 1 else emit_smt
        try:
            test = read_test(Path(file))
            decision = decide(test, rules, deadline=time.monotonic() + timeout, emit_smt=folder)
        except (InputError, OSError) as error:
            failure = (
                error
                if isinstance(error, InputError)
                else InputError(str(folder), None, f"cannot write there: {error.strerror}")
            )
            print_error(failure)
            tests.append({"file": file, "holds": None, "reason": str(failure)})
            status = EXIT_BAD_INPUT
            continue
        if decision.holds is None:
            tests.append({"file": file, "holds": None, "reason": decision.reason})
            status, answer = status or EXIT_UNDECIDED, f"is undecided: {decision.reason}"
        else:
            tests.append({"file": file, "holds": decision.holds})
            answer = "holds" if decision.holds else "does not hold"
        if output == "text":
            say(f"{file}: `{test.quantifier}` {answer}")
    if output == "json":
        click.echo(json.dumps({"schema": 1, "tests": tests}, indent=2))
    click.get_current_context().exit(status)
