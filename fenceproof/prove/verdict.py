"""Collects what the searches find, and turns it into a result."""

from __future__ import annotations

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from fenceproof.analyze import Kernel
from fenceproof.analyze.flag_waits import probes_table
from fenceproof.analyze.flow import Node
from fenceproof.analyze.origins import Origin
from fenceproof.analyze.precision import SUMMAND_BITS, Words
from fenceproof.frames import brief, lead_frame
from fenceproof.isa.memory import TEXTURE_READS
from fenceproof.launch.types import Launch
from fenceproof.machine.run import Run
from fenceproof.machine.state.inputs import GRID_IS_MODERATE, moderate_bits
from fenceproof.model import Model
from fenceproof.prove.accounting import UNNAMED, Accountant
from fenceproof.prove.coverage import summarize
from fenceproof.prove.effort import Effort
from fenceproof.prove.findings import plain_finding, site_of
from fenceproof.prove.reproduce import Reproduced
from fenceproof.prove.search import Search
from fenceproof.prove.stages import Stages
from fenceproof.ptx.syntax import Dim3, Function, Module
from fenceproof.results import Account, Coverage, Finding, KernelResult, Reason, Site, Verdict
from fenceproof.smt import Z3Session

_SHARE_OF_GUESS = 0.6  # of the time left, for its confirmation
_SECONDS_FOR_FURTHER_ERROR = 3.0
_SECONDS_FOR_WRONG_GUESS = 3.0
_MOST_SITES = 6
_MOST_OBJECTIONS = 3
_GROUPS = {"races": ("data-race", "proxy-race"), "addresses": ("out-of-bounds", "misaligned"), "barriers, phases": ()}
_NAME_IT = "give its `buffer` in the spec, and the sizes and strides that index it"
_UNCHECKED = "{} race in {}: the kernel reads and writes it, and that is not checked"
_ACCEPT = (
    'it depends on data. {}; or, if it holds, accept it in the spec:\n[[accept]]\nkind = "{}"\nat = {}\nreason = "..."'
)


def _place(site: Site) -> Hashable:
    source = site.source
    return (
        site.ptx_line if source is None else tuple((frame.file, frame.line) for frame in (source, *source.inlined_at))
    )


def _remedy(kind: str, place: str) -> str:
    change = "Use the whole warp's mask" if kind == "divergence" else "Mask the index or narrow the parameters"
    return _ACCEPT.format(change, kind, json.dumps(place))


def _source_line(node: Node) -> str:
    """The author's innermost one."""
    frame = lead_frame(site_of(node, ""), depth=sys.maxsize)
    return brief(frame) if frame else str(node.instruction.line)


def _joined(findings: list[Finding], new: Finding) -> bool:
    """One missing fence or barrier shows at many pairs of accesses. Those that share a place are one finding."""
    for index, old in enumerate(findings):
        places = set(map(_place, old.sites))
        if (old.kind, old.rule) == (new.kind, new.rule) and not places.isdisjoint(map(_place, new.sites[:2])):
            more = [site for site in new.sites[:2] if _place(site) not in places]
            findings[index] = replace(old, sites=(*old.sites, *more)[: max(_MOST_SITES, len(old.sites))])
            return True
    return False


class Tally:
    def __init__(
        self, module: Module, kernel: Function, launch: Launch, model: Model, session: Z3Session, confirm: bool,
        on_partial: Callable[[KernelResult], None] | None,
    ) -> None:  # fmt: skip
        self.module, self.kernel, self.launch, self.model = module, kernel, launch, model
        self.session, self.confirm, self.on_partial = session, confirm, on_partial
        self.started = self._published = time.monotonic()
        self.effort = Effort()
        self.errors: list[Finding] = []
        self.warnings: list[Finding] = []
        self.reasons: list[Reason] = []
        self.explained: set[tuple[str, Node]] = set()
        self.stopped = False  # by a fault after which nothing can be said
        self._has_cut_path = False
        self.exhaustive = False
        self.unconfirmed = False
        self._bound: Reason | None = None
        self._open: list[Reason] = []
        self._open_coverage = Coverage()
        self._effects: list[Finding] = []  # errors that a fault found later would explain
        self._refuted: defaultdict[tuple[str, Node], float] = defaultdict(float)  # seconds of failed confirmations
        self._suspicions: list[Reason] = []
        self._objections: list[Reason] = []
        self._inferred: list[str] = []
        self._assumptions: list[str] = []
        self._coverage = Coverage()
        self._stages = Stages()
        self.has_given_up = False
        self._later_warnings: list[Finding] = []  # of passes other than the proof
        self._unchecked: list[str] = []

    def fresh(self) -> Tally:
        """For another attempt at the same kernel, on the same clock."""
        other = Tally(self.module, self.kernel, self.launch, self.model, self.session, self.confirm, self.on_partial)
        other.started, other._stages = self.started, self._stages
        return other

    @property
    def is_proved(self) -> bool:
        return self.exhaustive and not self.errors

    def give_up(self, reason: Reason) -> None:
        self.reasons.append(reason)
        self.has_given_up, self.exhaustive = True, False

    def fall_short(self, reason: Reason) -> None:
        """The proof holds, but does not cover all."""
        self.exhaustive = False
        self.bound(reason)

    def warn(self, warning: Finding) -> None:
        self._later_warnings.append(warning)

    def assume(self, *texts: str) -> None:
        self._assumptions += texts

    def note_in_place(self, kernel: Kernel, undecided: Mapping[Origin, bool]) -> None:
        """`undecided` says of each buffer whether races between CTAs are open too."""
        for across in (True, False):
            for name in kernel.origins.labels([buffer for buffer in undecided if undecided[buffer] == across]):
                who = "no two threads" if across else "no two threads of one CTA"
                self._unchecked.append(name)
                self.assume(_UNCHECKED.format(who, name))
        decided = kernel.unchecked - undecided.keys()
        reads = {
            (node.instruction.line, node.instruction.column)
            for node in kernel.flow.nodes
            for ref, writes in kernel.global_refs(node)
            if not writes and kernel.origins.of(ref) & decided and kernel.origins.of(ref).isdisjoint(undecided)
        }
        accounts = tuple(
            Account(a.site, "checked") if a.why == UNNAMED and (a.site.ptx_line, a.site.ptx_column) in reads else a
            for a in self._coverage.instructions
        )
        self._coverage = replace(self._coverage, instructions=accounts)
        if objections := self._left_out() or _checked_nothing(self._coverage):
            self.reasons += objections
            self.exhaustive = False

    def _left_out(self) -> list[Reason]:
        names = self._unchecked if self.launch.all_buffers else ()
        return [Reason(f"races in {name} are not checked", remedy=_NAME_IT) for name in names]

    def timing(self, stage: str) -> AbstractContextManager[None]:
        return self._stages.timing(stage)

    def add(
        self, found: Reproduced, deadline: float, guessed: bool = False, launch: Launch | None = None,
        thorough: bool = False,
    ) -> None:  # fmt: skip
        """A fault that rests on `guessed` values counts for nothing unless it is confirmed, in `launch` if given."""
        finding = found.finding
        is_known = (finding.kind, found.node) in self.explained or _joined(self.errors.copy(), finding)
        if guessed and self._refuted[finding.kind, found.node] > _SECONDS_FOR_WRONG_GUESS:
            return  # the same wrong guess leads there in every launch
        started = time.monotonic()
        is_checked = not is_known and (self.confirm or guessed)
        doubt = self._doubt(found, deadline, launch or self.launch, thorough or not guessed) if is_checked else None
        if doubt and guessed:
            self._refuted[finding.kind, found.node] += time.monotonic() - started
            return
        # In a long run, an early exit is often only the last effect of a fault that a short one shows.
        may_be_effect = guessed and finding.kind == "early-exit"
        self.stopped |= found.fatal and not may_be_effect
        self._has_cut_path |= found.fatal
        self.explained.add((finding.kind, found.node))
        if doubt:
            self.doubt(doubt)
        elif not _joined(self.errors, finding) and not is_known:
            if found.fatal and not may_be_effect:
                self.errors = [error for error in self.errors if error not in self._effects]
            self._effects += [finding] if may_be_effect else []
            self.errors.append(finding)
            self._publish()

    def doubt(self, reason: Reason) -> None:
        self.reasons.append(reason)
        self._suspicions.append(reason)
        self.unconfirmed, self.exhaustive = True, False

    def _doubt(self, found: Reproduced, deadline: float, launch: Launch, thorough: bool) -> Reason | None:
        from fenceproof.oracles.interpret import confirm  # only a finding needs it

        finding = found.finding
        if not thorough:  # a wrong guess must leave time for the proof
            deadline -= (deadline - time.monotonic()) * (1 - _SHARE_OF_GUESS)
        if self.errors:  # the verdict is settled
            deadline = min(deadline, time.monotonic() + _SECONDS_FOR_FURTHER_ERROR)
        with self.timing("confirmation"):
            checked = confirm(self.kernel, launch, self.model, finding, deadline, thorough)
        claim = f"a fault of the kind `{finding.kind}` ({finding.message})"
        cause = f"{claim} is suspected, but the interpreter did not confirm it: {checked.detail}"
        if time.monotonic() >= deadline:
            cause = f"the time limit was reached while {claim} was checked"
        elif found.approximated:
            cause = f"{claim} is possible, but rests on what was not computed: {', '.join(found.approximated)}"
        return None if checked.confirmed else Reason(cause, finding.sites[0].ptx_line)

    def start_over(self, launch: Launch) -> None:
        """The proof holds only if it holds for this launch too."""
        self.launch, self.exhaustive = launch, False

    def forget_bound(self) -> None:
        self._bound, self.reasons = None, self._suspicions.copy()

    def bound(self, reason: Reason) -> None:
        self._bound = reason
        self._publish()

    def _publish(self) -> None:
        if self.on_partial is not None:
            self.on_partial(self.result())

    def publish_bottleneck(self, deadline: float) -> None:
        """Each time that half of the time left has passed, in case the solver overruns it and the process is killed."""
        if self.on_partial is not None and time.monotonic() > (self._published + deadline) / 2 > self._published + 1:
            self._published, result = time.monotonic(), self.result()
            if not (self.errors or self._open) and (found := self.effort.bottleneck()):
                self.on_partial(replace(result, reasons=(*result.reasons, found)))

    def note_boxes(self, boxes: dict[Hashable, int]) -> None:
        self._inferred = []
        for key, size in boxes.items():
            name = (
                f"used at line {key.instruction.line}"
                if isinstance(key, Node)
                else "in parameter " + "+".join(map(str, key if isinstance(key, tuple) else (key,))).removesuffix("+0")
            )
            self._inferred.append(f"the box of the tensor map {name} has {size} bytes (inferred)")
        self._inferred.append("an inferred box cannot also check the bytes of its `expect_tx`")

    def describe(self, run: Run, search: Search | None, beyond: Collection[Node] = ()) -> None:
        """`beyond` holds what a search without the assumed ranges has reached."""
        complete = search is not None and search.complete and not self._has_cut_path
        accountant = Accountant(run, complete, beyond)
        self._coverage = summarize(run, search.steps if search else 0, accountant.accounts())
        self._objections = list(accountant.objections())[:_MOST_OBJECTIONS]
        if search and not search.finishes and not self._objections:
            cause = "no launch that the proof covers runs to its end: each one traps or never stops"
            self._objections = [Reason(cause, remedy="check the launch and the ranges in the spec")]
        self._assumptions = [*_standing_assumptions(run), *run.notes.assumptions]
        for (kind, node), claim in run.notes.accepted.items():
            accepted = run.launch.excuses(kind, node.instruction)
            self._assumptions.append(f"at {_source_line(node)}, {claim} (the spec: {accepted and accepted.reason})")
        self._unchecked = [f"the tensor at {_source_line(node)}" for node in run.notes.unchecked_tensors.values()]
        self.assume(*(_UNCHECKED.format("no two copies", name) for name in self._unchecked))
        self._objections += self._left_out()
        self.warnings = []
        for violation in run.notes.warnings.values():
            if not _joined(self.warnings, warning := plain_finding(run, violation, "warning")):
                self.warnings.append(warning)

    def hold_open(self, run: Run) -> None:
        """All else is proved. This is the answer unless a more exact run gives a better one."""
        kinds = {kind for kind, _ in run.notes.open}
        rest = [name for name, own in _GROUPS.items() if kinds.isdisjoint(own)]
        claims = reversed(run.notes.open.items())
        places = {(kind, _source_line(node)): (node, claim) for (kind, node), (claim, _) in claims}
        self._open = [
            Reason(f"open: {claim}", node.instruction.line, _remedy(kind, place))
            for (kind, place), (node, claim) in reversed(places.items())
        ]
        count = f"{len(places)} obligation{'s' * (len(places) > 1)}"
        self._open.insert(0, Reason(f"{', '.join(rest)} and all else are proved, but for {count}"))
        self._open_coverage = self._coverage
        self._publish()

    def conclude(self, run: Run, clusters: Sequence[Dim3], whole_grid: bool) -> None:
        """The search has reached its end."""
        grid, checks_later = self.launch.grid, run.kernel.unchecked - run.kernel.tracked
        if clusters and not (whole_grid and grid):
            remedy = "give a small grid in the spec, to prove that one:\n[launch]\ngrid = [4, 1, 1]"
            self._bound = Reason(
                f"the CTAs signal each other, and only {run.inputs.ctas} of them were run together", remedy=remedy
            )
        elif run.notes.limits:
            self._bound = Reason(*next(iter(run.notes.limits.items())))
        elif objections := self._objections or ([] if checks_later else _checked_nothing(self._coverage)):
            self._bound = None
            self.reasons += objections
        else:
            self.exhaustive = not (self._has_cut_path or self.unconfirmed)
            self._bound = None
            self._assumptions += [f"the grid is {grid[0]} x {grid[1]} x {grid[2]}"] if clusters and grid else []

    def result(self) -> KernelResult:
        verdict: Verdict = (
            "violated"
            if self.errors
            else "proved"
            if self.exhaustive
            else "bounded"
            if self._bound and not self.unconfirmed
            else "unknown"
        )
        reasons = [*([self._bound] if self._bound and verdict == "bounded" else []), *self.reasons]
        coverage = self._coverage
        if self._open and verdict in ("bounded", "unknown"):
            lines = {reason.ptx_line for reason in self._open}
            suspicions = [reason for reason in self._suspicions if reason.ptx_line not in lines]
            verdict, reasons, coverage = "unknown", [*self._open, *suspicions], self._open_coverage
        if verdict == "violated":
            reasons = [reason for reason in reasons if not self._has_cut_path]
        warnings = self.warnings.copy()
        for warning in self._later_warnings:
            warnings += [] if _joined(warnings, warning) else [warning]
        return KernelResult(
            self.module.file,
            self.kernel.name,
            verdict,
            time.monotonic() - self.started,
            self.model.name,
            tuple(dict.fromkeys([*self.launch.assumptions, *self._inferred, *self._assumptions])),
            (*self.errors, *warnings),
            tuple(dict.fromkeys(reasons)),
            replace(coverage, queries=self.session.queries),
            self._stages.seconds,
            self.exhaustive,
            tuple(self._unchecked),
        )


def _checked_nothing(coverage: Coverage) -> list[Reason]:
    accounts = coverage.instructions
    if coverage.unreached and not (coverage.barriers or any(a.status == "checked" and not a.why for a in accounts)):
        cause = "no allowed input reaches the kernel's synchronization, so a proof would say nothing of it"
        return [Reason(cause, coverage.unreached[0].ptx_line, "check the ranges in the spec")]
    if accounts and all(account.status != "checked" for account in accounts):
        cause = f"nothing was checked, so a proof would say nothing: {accounts[0].why}"
        return [Reason(cause, accounts[0].site.ptx_line, "name the kernel's buffers in the spec, and check its ranges")]
    return []


def _standing_assumptions(run: Run) -> Iterator[str]:
    kernel, kept = run.kernel, run.program.slice
    if len(kernel.pointers) + len(run.launch.tensor_maps) > 1:
        yield "pointer parameters do not overlap"
    if kernel.uses_unsized_memory:
        yield "accesses through pointers that the spec does not name are aligned and in bounds"
    if any(
        writes and (node, ref) in kept.untracked
        for node in kernel.flow.nodes
        for ref, writes in kernel.global_refs(node)
    ):
        yield "plain stores through pointers that the spec does not name do not collide"
    if kernel.indexes_private_memory:
        yield "indices into `.local`, `.const` and `.param` variables stay inside them"
    if any(node.name in TEXTURE_READS for node in kernel.flow.nodes):
        yield "the launch writes nothing that it reads as a texture"
    for node in kernel.unsure_tickets:
        yield f"the atomic at {_source_line(node)} adds more than 0, so that its loop ends"
    for node in (node for node in kernel.flow.nodes if probes_table(kernel.flow, node)):
        yield f"the `cas` at {_source_line(node)} comes to a free word, so that its loop ends"
    if run.program.may_read_unwritten:
        yield "a register that is read before it is written holds 0"
    for key, field in run.inputs.fields.items():
        if key in run.precision.moderate:
            bits = moderate_bits(run.precision.input_bits[key], field.size)
            within = f"0..2^{bits}" if key in kernel.unsigned_sizes and not field.in_spec else f"+-2^{bits}"
            yield f"parameter {field.name} lies within {within}, so that no counter overflows"
    for words in sorted(key.label for key in run.precision.moderate if isinstance(key, Words)):
        yield f"the 32-bit words of {words} lie within +-2^{SUMMAND_BITS}, so that no length or counter overflows"
    if ("cluster", 0) in run.precision.moderate:
        yield GRID_IS_MODERATE
    if "global" in run.precision.flags:
        yield "the CTAs that wait for each other run at the same time"
    if run.precision.flags:
        yield "no read of a flag sees a later write, and writes to flags keep the order in which they run"
    if any(node.name == "griddepcontrol.launch_dependents" for node in kernel.flow.nodes):
        yield "a later launch waits for this one before it touches the same memory"
