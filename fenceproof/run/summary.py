"""Makes one report of a run."""

from __future__ import annotations

from collections.abc import Sequence

from fenceproof.errors import InputError
from fenceproof.inputs.kernels import unmatched
from fenceproof.inputs.omissions import Choice, omissions
from fenceproof.inputs.source import ToolTimeout
from fenceproof.report import Entry, Report
from fenceproof.run.batch import Outcome


def summarize(
    outcomes: Sequence[Outcome],
    failures: Sequence[InputError] = (),
    *,
    model: str = "default",
    accept_bounded: bool = False,
) -> Report:
    """`failures` are those of reading the inputs. A pattern that fits no kernel of any input is one more."""
    entries = [
        Entry(answer.result, outcome.request.source.text, accept_bounded=accept_bounded, cached=answer.is_reused)
        for outcome in outcomes
        for answer in outcome.answers.values()
    ]
    entries += [Entry(late.result(model), "") for late in failures if isinstance(late, ToolTimeout)]
    errors = [failure for failure in failures if not isinstance(failure, ToolTimeout)]
    errors += [failure for outcome in outcomes for failure in outcome.failures]
    choices = [
        Choice(outcome.request.source, outcome.entries if outcome.is_read else None, outcome.request.options.kernels)
        for outcome in outcomes
    ]
    file = choices[0].source.file if len(choices) == 1 else "--kernel"
    if all(outcome.is_read or outcome.failures for outcome in outcomes):
        names = [name for choice in choices for name in (*(choice.names or ()), *choice.source.machine_only)]
        patterns = list(dict.fromkeys(pattern for choice in choices for pattern in choice.patterns))
        errors += unmatched(patterns, names, file) if names else []
    if choices and not (entries or errors):
        errors.append(InputError(choices[0].source.file, None, "there is no kernel to verify"))
    # Files that share a bad spec report it once.
    return Report(entries, list({str(error): error for error in errors}.values()), omissions(choices))
