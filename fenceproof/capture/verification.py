"""Verifies what a program launched: at the recorded sizes, and then with them set free."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fenceproof.capture.driver.cases import Case
from fenceproof.capture.driver.trace import Launched
from fenceproof.capture.saving import Folder
from fenceproof.inputs import Source
from fenceproof.launch.demangle import short_name
from fenceproof.ptx.text import normalize
from fenceproof.report.wording import inputs_phrase, listed, plural
from fenceproof.results import CONTENTS_NOTE, Finding, KernelResult, Reason
from fenceproof.run import Options, Outcome, Request

Verify = Callable[[Sequence[Request]], list[Outcome]]
_UNBOUNDED = (
    "the buffers are large enough, and hold what the kernel expects; their recorded sizes and any contents gave"
)
_EXCUSED = "faults in global memory are assumed away, since a trace cannot tell whether they are real"
_BEFORE_POINTER = re.compile(r"bytes -\d")
_MOST_LISTED = 20


@dataclass(slots=True)
class Verified:
    outcomes: list[Outcome] = field(default_factory=list)
    general: list[Source] = field(default_factory=list)  # that are proved for all sizes
    unverified: list[KernelResult] = field(default_factory=list)  # for launches that no verdict covers
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Verifier:
    folder: Folder
    options: Options
    verify: Verify
    variants: Mapping[str, str]  # what a compiler specialized it for, by PTX text

    def run(self, cases: Sequence[Case], most_sizes: int, incomplete: Sequence[str]) -> Verified:
        """`incomplete` names the kernels that had launches beyond those recorded."""
        chosen = [(case, launch) for case in cases for launch in case.spread(most_sizes)]
        verified = self._at_recorded_sizes(chosen)
        failed = {case for (case, _), outcome in zip(chosen, verified.outcomes, strict=True) if not _is_proved(outcome)}
        passed = [case for case in cases if case not in failed]
        sources = [self._source(case, case.first, case.code.specs(case.first).general) for case in passed]
        outcomes = self.verify([Request(source, replace(self.options, advice=False)) for source in sources])
        reaches: dict[str, list[str]] = {}
        for case, outcome in zip(passed, outcomes, strict=True):
            title, rest = self._title(case, cases), _rest(case, most_sizes, incomplete)
            reaches.setdefault(_reach(outcome), []).append(title)
            if _is_proved(outcome):
                verified.general.append(outcome.request.source)
                verified.notices += [f"{title}: {rest.cause}, but for the proof for any grid"] if rest else []
            elif rest:
                file, model = str(self.folder.path), Path(self.options.model).stem
                verified.unverified.append(KernelResult(file, case.first.name, "bounded", model=model, reasons=(rest,)))
        verified.notices[:0] = [f"{reach}: {listed(titles, _MOST_LISTED)}" for reach, titles in reaches.items()]
        return verified

    def _at_recorded_sizes(self, chosen: Sequence[tuple[Case, Launched]]) -> Verified:
        """A buffer with a size may hold anything and has nothing before it. What may turn on that is tried without."""
        specs = [case.code.specs(launch) for case, launch in chosen]
        sources = [self._source(*pair, spec.bounded) for pair, spec in zip(chosen, specs, strict=True)]
        outcomes = self.verify([Request(source, self.options) for source in sources])
        doubted = {
            index: self._source(case, launch, specs[index].sized, f"{_UNBOUNDED} {_gist(result)}")
            for index, (case, launch) in enumerate(chosen)
            for result in outcomes[index].results
            if specs[index].bounded != specs[index].sized and _is_doubtful(result, launch)
        }
        excused: dict[str, None] = {}
        again = self.verify([Request(source, self.options) for source in doubted.values()])
        for index, outcome in zip(doubted, again, strict=True):
            (before,), after = _verdicts(outcomes[index]), _verdicts(outcome)
            if after and {before, *after} - {"unknown", "bounded"}:
                outcomes[index] = outcome
            if before == "violated" and _is_proved(outcome):
                excused[f"`{short_name(chosen[index][1].name)}`"] = None
        return Verified(outcomes, notices=[f"{_EXCUSED}: {listed(list(excused), _MOST_LISTED)}"] if excused else [])

    def _source(self, case: Case, launch: Launched, spec: str, *more: str) -> Source:
        return self.folder.source(launch.name, case.code.text, spec, (*self._notes(case, launch), *more))

    def _notes(self, case: Case, launch: Launched) -> Iterator[str]:
        if variant := self.variants.get(normalize(case.code.text)):
            yield f"it is compiled with {variant}"
        if case.code.target != launch.capability:
            yield f"the code that ran on sm_{launch.capability} is that of this PTX, which is for sm_{case.code.target}"
        if aliased := case.code.specs(launch).aliased:
            yield f"it does not matter that the parameters {listed(aliased, 6)} held the same pointer"

    def _title(self, case: Case, cases: Sequence[Case]) -> str:
        """With what tells it from other cases of its kernel."""
        name = f"`{short_name(case.first.name)}`"
        kin = [self._traits(other) for other in cases if other.first.name == case.first.name]
        own = [trait for trait in self._traits(case) if any(trait not in traits for traits in kin)]
        return f"{name} ({', '.join(own)})" if own else name

    def _traits(self, case: Case) -> list[str]:
        if variant := self.variants.get(normalize(case.code.text)):
            return variant.split(", ")
        launch = case.first
        return [
            f"block {list(launch.block)}",
            f"cluster {list(launch.cluster or (1, 1, 1))}",
            f"{launch.dynamic_shared} bytes of dynamic shared memory",
        ]


def _rest(case: Case, most_sizes: int, incomplete: Sequence[str]) -> Reason | None:
    if (left := len(case.sizes) - most_sizes) > 0:
        return Reason(f"{plural(left, 'more recorded size')} went unverified", remedy="raise `--sizes`")
    if case.first.name in incomplete:
        return Reason("launches past those that are recorded went unverified", remedy="run less of the program")
    return None


def _reach(general: Outcome) -> str:
    if _is_proved(general):
        return "also proved for any grid and arguments, assuming that buffers are large enough"
    answer = "; ".join([*map(_gist, general.results), *map(str, general.failures)])
    return f"proved at the recorded sizes only (set free, they give {answer})"


def _verdicts(outcome: Outcome) -> list[str]:
    return [result.verdict for result in outcome.results]


def _is_proved(outcome: Outcome) -> bool:
    return _verdicts(outcome) == ["proved"]


def _is_doubtful(result: KernelResult, launch: Launched) -> bool:
    def may_be_no_fault(error: Finding) -> bool:
        is_before = error.kind == "out-of-bounds" and _BEFORE_POINTER.search(error.sites[0].label)
        return bool(is_before and launch.has_inner_pointer) or any(n.startswith(CONTENTS_NOTE) for n in error.notes)

    errors = [finding for finding in result.findings if finding.severity == "error"]
    return result.verdict != "proved" and all(map(may_be_no_fault, errors))


def _gist(result: KernelResult) -> str:
    for error in (finding for finding in result.findings if finding.severity == "error"):
        inputs = inputs_phrase(error)
        return f"`{error.kind}`: {error.message}" + (f", with {inputs}" if inputs else "")
    return f"`{result.verdict}`" + "".join(f": {reason.cause}" for reason in result.reasons[:1])
