"""Looks for a range of one free parameter in which a kernel is proved, since its host may well keep to that."""

from __future__ import annotations

import time
from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import product, takewhile
from math import prod

from fenceproof.errors import InputError
from fenceproof.launch import parse_spec, resolve_launch
from fenceproof.launch.types import SIZE_KINDS, Launch
from fenceproof.model import Model
from fenceproof.ptx.syntax import Function, Module
from fenceproof.repair.trial import verify_until
from fenceproof.results import Finding, KernelResult

_OFFER = "or, if every launch keeps to this, give it in the spec; with it the kernel is proved"
_LEAST_LIMIT = 2  # a parameter that may only be 1 is no size


@dataclass(frozen=True, slots=True)
class _Ranges:
    module: Module
    kernel: Function
    launch: Launch
    model: Model
    error: Finding
    key: str
    deadline: float
    proof_seconds: float

    def proves(self, entry: str) -> bool:
        """A range that only keeps threads away from the access says nothing of it."""
        spec = f'[launch]\nblock = {list(self.launch.block)}\n[params]\n"{self.key}" = {{ {entry} }}'
        try:
            given = resolve_launch(self.kernel, parse_spec(spec)).params
        except InputError:
            return False
        if time.monotonic() + self.proof_seconds >= self.deadline or not given.keys().isdisjoint(self.launch.params):
            return False
        launch = replace(self.launch, params={**self.launch.params, **given})
        result = verify_until(self.module, self.kernel, launch, self.model, self.deadline, _has_error, confirm=False)
        unreached = {site.ptx_line for site in result.coverage.unreached}
        return result.verdict == "proved" and self.error.sites[0].ptx_line not in unreached

    def multiples(self) -> list[str]:
        """Here and below, each range is wider than the one before."""
        shown, threads = self.error.inputs[self.key], prod(self.launch.block)
        if shown < 1 and self.proves(entry := "min = 1"):
            return [entry]
        steps = (threads >> bit for bit in range(threads.bit_length()) if not threads % (1 << bit))
        return list(takewhile(self.proves, (f"min = {step}, multiple_of = {step}" for step in steps if shown % step)))

    def limits(self) -> list[str]:
        """A missing barrier often needs a second iteration, which is no reason to forbid one."""
        shown, found = self.error.inputs[self.key], list[str]()

        def fails(limit: int) -> bool:
            found.extend(proved := list(filter(self.proves, [f"min = 1, max = {limit}"])))
            return not proved

        if self.error.kind in SIZE_KINDS and shown > _LEAST_LIMIT and not fails(_LEAST_LIMIT):
            bit = bisect_left(range(shown.bit_length()), True, lo=2, key=lambda bit: fails(1 << bit))
            bisect_left(range(min(1 << bit, shown)), True, lo=(1 << bit - 1) + 1, key=fails)
        return found


def _has_error(result: KernelResult) -> bool:
    return result.verdict == "violated"


def with_precondition(
    module: Module, kernel: Function, launch: Launch, model: Model, result: KernelResult, deadline: float,
    proof_seconds: float,
) -> KernelResult:  # fmt: skip
    """Adds it to the first error's advice. No range is tried once less than `proof_seconds` are left."""
    error = next(finding for finding in result.findings if finding.severity == "error")
    for search, key in product((_Ranges.multiples, _Ranges.limits), error.inputs):
        if entries := search(_Ranges(module, kernel, launch, model, error, key, deadline, proof_seconds)):
            fix = f'{error.fix}\n{_OFFER}\n[params]\n"{error.names.get(key, key)}" = {{ {entries[-1]} }}'
            return replace(result, findings=tuple(replace(f, fix=fix) if f is error else f for f in result.findings))
    return result
