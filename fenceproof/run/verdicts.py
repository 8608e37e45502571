"""One verdict for a kernel from those of its launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fenceproof.inputs.launches import Plan
from fenceproof.launch.types import SIZE_KINDS, Launch
from fenceproof.results import Account, Finding, KernelResult, Reason, Site

_WORST_FIRST = ("violated", "unknown", "bounded", "proved")
_MOST_OPEN_FIRST = ("open", "checked", "unreachable")
_ELSEWHERE = "with other arguments than those in the source"


class Decided(NamedTuple):
    result: KernelResult
    launch: Launch | None = None  # if one alone gave it


Decide = Callable[[Launch, float], Decided]  # with the share of the time left that it may take


def decide_plan(plan: Plan, decide: Decide, share: float) -> Decided:
    """For any arguments if that can be proved. A fault of synchronization counts whichever arguments it needs."""
    general = decide(plan.general, share / 2 if plan.exact else share)
    if general.result.verdict == "proved" or not plan.exact:
        return general
    errors = _errors(general.result)
    if any(error.kind not in SIZE_KINDS for error in errors):
        return general
    exact = merged([decide(launch, share / (len(plan.exact) - at)) for at, launch in enumerate(plan.exact)])
    if exact.result.verdict == "proved":
        notes = tuple(Reason(f"{_ELSEWHERE}, {error.message}") for error in errors)
        return exact._replace(result=replace(exact.result, reasons=(*exact.result.reasons, *notes)))
    return exact if exact.result.verdict == "violated" or general.result.verdict == "unknown" else general


def merged(all_decided: Sequence[Decided]) -> Decided:
    """A violation is that of the first launch that has one, so that its counterexamples fit that launch."""
    worst = min(all_decided, key=lambda decided: _WORST_FIRST.index(decided.result.verdict))
    results = [decided.result for decided in all_decided]
    if len(results) == 1:
        return worst
    if worst.result.verdict == "violated":
        shown = set(map(_key, _errors(worst.result)))
        is_whole = all(r.verdict == "proved" or (r.exhaustive and set(map(_key, _errors(r))) <= shown) for r in results)
        return worst._replace(result=replace(worst.result, exhaustive=is_whole))
    accounts: dict[Site, Account] = {}
    for account in (account for result in results for account in result.coverage.instructions):
        alike = account, accounts.get(account.site, account)
        accounts[account.site] = min(alike, key=lambda each: _MOST_OPEN_FIRST.index(each.status))
    widest = max((result.coverage for result in results), key=lambda coverage: coverage.accesses)
    unreached = tuple(site for site in widest.unreached if all(site in r.coverage.unreached for r in results))
    result = replace(
        worst.result,
        seconds=sum(result.seconds for result in results),
        assumptions=tuple(dict.fromkeys(text for result in results for text in result.assumptions)),
        findings=tuple({_key(finding): finding for result in results for finding in result.findings}.values()),
        reasons=tuple(dict.fromkeys(reason for result in results for reason in result.reasons)),
        coverage=replace(widest, unreached=unreached, instructions=tuple(accounts.values())),
        unchecked_buffers=tuple(dict.fromkeys(name for result in results for name in result.unchecked_buffers)),
        exhaustive=all(result.exhaustive for result in results),
    )
    return Decided(result)


def _errors(result: KernelResult) -> list[Finding]:
    return [finding for finding in result.findings if finding.severity == "error"]


def _key(finding: Finding) -> tuple[str, frozenset[tuple[int, int]]]:
    return finding.kind, frozenset((site.ptx_line, site.ptx_column) for site in finding.sites)
