"""Phrases that several formats share."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from fenceproof.frames import shared_depth
from fenceproof.report.entries import Entry
from fenceproof.results import Coverage, Finding, Step

WARP = 32
# Control characters, marks that reorder or break a line, and code points that XML or UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_COMMAND_START = re.compile(r"^\s*::(?!: )")  # `::: ` heads a snippet of another file


def printable(text: str) -> str:
    """One line that cannot steer a terminal: such characters are spelled out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\t", "    "))


def inert(line: str) -> str:
    """For a log. GitHub's runner takes a line for a command if it starts with `::`, or holds `##[` anywhere."""
    return _COMMAND_START.sub(": :", line).replace("##[", "## [") if "::" in line or "##[" in line else line


def plural(count: int, noun: str, nouns: str = "") -> str:
    return f"{count} {noun if count == 1 else nouns or noun + 's'}"


def ordinal(number: int) -> str:
    suffix = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"


def listed(items: Sequence[str], most: int) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def threads_phrase(threads: Iterable[int]) -> str:
    members = sorted(set(threads))
    warps = sorted({thread // WARP for thread in members})
    noun, numbers = ("warp", warps) if len(members) == WARP * len(warps) else ("thread", members)
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(spans) > 4:
        spans = [*spans[:2], "...", spans[-1]]
    return f"{noun}{'s' if len(numbers) > 1 else ''} {', '.join(spans)}"


def cta_phrase(finding: Finding, cta: int) -> str:
    """Empty where only one CTA takes part."""
    several = any(step.cta for step in finding.schedule) or (finding.witness and len(finding.witness.ctas) > 1)
    return f"CTA {cta}" if several else ""


def inputs_phrase(finding: Finding) -> str:
    named = ((finding.names.get(key, key), value) for key, value in finding.inputs.items())
    return ", ".join(f"{'parameter ' if key[:1].isdigit() else ''}{key} = {value}" for key, value in named)


class StepWords(NamedTuple):
    who: str
    when: str  # empty where no instruction of the schedule runs twice
    what: str
    where: str

    def __str__(self) -> str:
        return f"{self.who}{f', {self.when}' if self.when else ''}: {self.what} ({self.where})"


def schedule_words(entry: Entry, finding: Finding) -> list[StepWords]:
    depth = shared_depth(finding)
    repeats = any(step.occurrence for step in finding.schedule)

    def words(step: Step) -> StepWords:
        who = " in ".join(filter(None, (threads_phrase(step.threads), cta_phrase(finding, step.cta))))
        if step.completion:
            who = f"{step.unit or 'async unit'} of {who}"
        when = f"{ordinal(step.occurrence + 1)} time" if repeats else ""
        return StepWords(who, when, step.site.label, entry.sources.brief(step.site, depth))

    return [words(step) for step in finding.schedule]


def advice(text: str) -> tuple[str, list[str]]:
    """A note, fix or remedy is a sentence, and then maybe lines to paste."""
    sentence, *code = text.rstrip("\n").split("\n")
    return sentence, code


def tally(entry: Entry) -> str:
    """`violated, 1 error, 2 warnings`"""
    counts = Counter(finding.severity for finding in entry.open_findings)
    excused = Counter(finding.severity for finding, excuse in entry.findings() if excuse is not None)
    parts = [plural(count, severity) for severity, count in sorted(counts.items())]
    parts += [plural(count, f"accepted {severity}") for severity, count in sorted(excused.items())]
    return ", ".join([entry.outcome, *parts])


def totals(entries: Sequence[Entry]) -> str:
    """`3 kernels: 2 proved, 1 violated; 1 accepted finding`"""
    counts = Counter(entry.outcome for entry in entries)
    text = plural(len(entries), "kernel")
    if entries:
        text += ": " + ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
    if accepted := sum(len(entry.accepted) for entry in entries):
        text += f"; {plural(accepted, 'accepted finding')}"
    if cached := sum(entry.cached for entry in entries):
        text += f"; {cached} from the cache"
    return text


def coverage_phrase(coverage: Coverage) -> str:
    return (
        f"{plural(len(coverage.roles), 'role')}, {plural(len(coverage.barriers), 'barrier')}, "
        f"{plural(coverage.accesses, 'memory instruction')} on {plural(len(coverage.buffers), 'buffer')}"
    )


def details(entry: Entry, finding: Finding, *, schedule: bool = True) -> list[str]:
    """All that follows a finding's headline, as plain lines, for formats that quote no source."""
    depth = shared_depth(finding)
    lines = list(dict.fromkeys(f"{entry.sources.brief(s, depth)}: {s.label}" for s in finding.sites if s.label))
    lines += [line for note in finding.notes for line in f"note: {note}".split("\n")]
    if finding.inputs:
        lines.append(f"note: it shows with {inputs_phrase(finding)}")
    if schedule:
        lines += [f"{number}. {words}" for number, words in enumerate(schedule_words(entry, finding), 1)]
    return [*lines, *(f"help: {finding.fix}".split("\n") if finding.fix else [])]
