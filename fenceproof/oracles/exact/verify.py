"""Decides a kernel with the exact encoding."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fenceproof.errors import Undecided
from fenceproof.launch.types import Launch
from fenceproof.model import Model
from fenceproof.oracles import interpret
from fenceproof.oracles.exact.execution import Execution, names_to_read
from fenceproof.oracles.exact.findings import Explanation
from fenceproof.oracles.exact.formula import Formula, any_of, equal, not_
from fenceproof.oracles.exact.limits import CannotFollow, TooLarge, check_time
from fenceproof.oracles.exact.program.printing import Printer
from fenceproof.oracles.exact.program.unroll import Program
from fenceproof.oracles.exact.protocol.footprints import Footprints
from fenceproof.oracles.exact.protocol.naming import memory_name
from fenceproof.oracles.exact.protocol.query import Query
from fenceproof.oracles.exact.protocol.suspects import Rank, Suspect
from fenceproof.oracles.exact.solving import Solver
from fenceproof.oracles.exact.vacuity import refuse_vacuous_proof
from fenceproof.ptx.syntax import Function, Module
from fenceproof.results import Coverage, Finding, KernelResult, Reason, Verdict

USUAL_BOUND, DEEPEST_BOUND = 2, 4  # rounds of a loop whose count is symbolic


@dataclass(slots=True)
class _Outcome:
    assumptions: dict[str, None]
    findings: list[Finding] = field(default_factory=list)
    reasons: list[Reason] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    verdict: Verdict = "proved"
    too_large: bool = False


def verify_kernel(
    module: Module,
    kernel: Function,
    launch: Launch,
    model: Model,
    *,
    deadline: float | None = None,
    emit_smt: Path | None = None,
    confirm: bool = True,
    on_partial: Callable[[KernelResult], None] | None = None,
) -> KernelResult:
    """Reports the first cause among the errors, or else every warning. Unrolls further while a loop is cut."""
    start, solver = time.monotonic(), Solver(deadline, emit_smt)

    def result(outcome: _Outcome) -> KernelResult:
        seconds = time.monotonic() - start
        return KernelResult(
            module.file, kernel.name, outcome.verdict, seconds, model.name, tuple(outcome.assumptions),
            tuple(outcome.findings), tuple(outcome.reasons), outcome.coverage,
            {"execute": seconds - solver.session.seconds, "solve": solver.session.seconds},
            exhaustive=outcome.verdict == "proved",
        )  # fmt: skip

    def attempt(bound: int) -> _Outcome:
        outcome = _Outcome(dict.fromkeys(launch.assumptions))
        try:
            program = Program(kernel, launch, model, bound, deadline)
            footprints = Footprints(program)
            queries = [Query(program, footprints, threads, deadline) for threads in footprints.groups()]
            _decide(program, queries, solver, outcome, confirm)
        except Undecided as undecided:
            outcome.verdict, outcome.reasons = (
                "unknown",
                [Reason(undecided.cause, undecided.line or kernel.line, undecided.remedy)],
            )
            outcome.too_large = isinstance(undecided, TooLarge)
        except RecursionError:
            outcome.verdict, outcome.reasons = "unknown", [Reason("a condition is too deep for the exact engine")]
        return outcome

    shallow = attempt(USUAL_BOUND)
    if shallow.too_large:
        return result(attempt(1))
    if shallow.verdict != "bounded":
        return result(shallow)
    if on_partial:
        on_partial(result(shallow))
    deep = attempt(DEEPEST_BOUND)
    out_of_time = deadline is not None and time.monotonic() > deadline
    return result(shallow if deep.verdict == "unknown" and (deep.too_large or out_of_time) else deep)


def _decide(program: Program, queries: Sequence[Query], solver: Solver, outcome: _Outcome, confirm: bool) -> None:
    outcome.assumptions |= dict.fromkeys(_assumptions(program, queries))
    if program.inputs.constraints:
        term = Printer(formula := Formula())
        if not solver.satisfiable(formula, *map(term, program.inputs.constraints)):
            raise Undecided("no launch satisfies the spec", remedy="check its `assume`")
    decided: set[Hashable] = set()
    for query in queries:
        # Clusters that differ only in their addresses give the same text.
        text = query.encoding.formula.text(), *((suspect.rank, suspect.rule) for suspect in query.faults)
        if text not in decided and outcome.verdict != "violated":
            suspects = _faults(query, solver)
            if any(_is_error(query, suspect) for suspect in suspects) and _zero_undefined_registers(query):
                # No witness can set a register, so only the errors that remain can be shown.
                suspects = _faults(query, solver)
                if not any(_is_error(query, suspect) for suspect in suspects):
                    outcome.assumptions["a register that is read before it is written holds 0"] = None
            else:
                decided.add(text)
            for suspect in suspects:
                _record(query, suspect, solver, outcome, confirm)
    if outcome.verdict == "proved":
        refuse_vacuous_proof(program, [query.encoding for query in queries], solver)
    touches = queries[0].encoding.footprints.touches
    outcome.coverage = Coverage(
        barriers=tuple(dict.fromkeys(name for query in queries for name in query.mbarriers.names)),
        buffers=tuple(
            dict.fromkeys(memory_name(program.layout, span) for span in dict.fromkeys(t.span for t in touches))
        ),
        accesses=len({touch.operation.instruction for touch in touches}),
        queries=solver.session.queries,
    )


def _zero_undefined_registers(query: Query) -> bool:
    """Whether the formula has any."""
    term = query.encoding.term
    blanks = [blank for blank in query.encoding.program.context.undefined.blanks.values() if blank in term.symbols]
    for blank in blanks:
        query.encoding.formula.require(equal(term(blank), term(0, blank.bits)))
    return bool(blanks)


def _assumptions(program: Program, queries: Sequence[Query]) -> Iterator[str]:
    layout = program.layout
    if layout.launch.grid:
        yield f"the grid is {' x '.join(map(str, layout.grid))}"
    else:
        yield "the grid is one cluster"
    if sum(region.pointer is not None for region in layout.regions) > 1:
        yield "pointer parameters do not overlap"
    if any(region.pointer and not region.buffer for region in layout.regions):
        yield "pointers that the spec does not name are aligned, and their buffers are large enough"
    if any(query.flags.memory.cells for query in queries):
        yield "no read sees a write that depends on it through program order"
    if len(queries) < len(layout.ctas) // layout.cluster_size:
        yield "all CTAs of the grid make progress"
    yield from program.context.assumptions


def _is_error(query: Query, suspect: Suspect) -> bool:
    return suspect.rank != Rank.BOUND and (not suspect.rule or query.encoding.model.rulings[suspect.rule] == "error")


def _faults(query: Query, solver: Solver) -> list[Suspect]:
    """The error of the first rank that has one. If there is none: one use of each pattern, and a loop that was cut."""
    error, others, open_flags = None, list[Suspect](), dict(query.faults)
    while model := solver.model(query.encoding.formula, [any_of(open_flags.values())], list(open_flags.values())):
        raised = [suspect for suspect, flag in open_flags.items() if model[flag]]
        found = min(raised, key=lambda suspect: (not _is_error(query, suspect), suspect.rank))
        if _is_error(query, found):
            error = found
            open_flags = {s: flag for s, flag in open_flags.items() if s.rank < found.rank}
        else:
            others.append(found)
            open_flags = {s: flag for s, flag in open_flags.items() if (s.rank, s.rule) != (found.rank, found.rule)}
    return [error] if error else others


def _record(query: Query, suspect: Suspect, solver: Solver, outcome: _Outcome, confirm: bool) -> None:
    encoding, line = query.encoding, suspect.actors[0].operation.instruction.line
    if suspect.rank in (Rank.UNFOLLOWED, Rank.UNFOLLOWED_WAIT):
        raise CannotFollow(suspect.message, line)
    if suspect.rank == Rank.BOUND:
        outcome.verdict = "bounded"
        outcome.reasons = [
            Reason(suspect.message, line, "narrow the parameters in the spec, or use the default engine")
        ]
    elif suspect.rule and encoding.model.rulings[suspect.rule] == "fine":
        outcome.assumptions[encoding.model.summaries[suspect.rule]] = None
    elif _is_error(query, suspect) or all(finding.rule != suspect.rule for finding in outcome.findings):
        finding = Explanation(query, suspect, _plainest(query, suspect, solver)).finding()
        if finding.severity == "error":
            _check(query, finding, confirm)
            outcome.verdict, outcome.reasons = "violated", []
        outcome.findings.append(finding)


def _plainest(query: Query, suspect: Suspect, solver: Solver) -> Execution:
    """Prefers an execution in which reads see the latest write, and whose inputs keep the loops within the bound."""
    encoding, names = query.encoding, names_to_read(query, suspect)
    wishes = [query.flags.sequential] * bool(query.flags.memory.cells or encoding.footprints.outside)
    wishes += [not_(encoding.term(cut)) for cut in encoding.program.cuts()]
    for kept in dict.fromkeys((tuple(wishes), tuple(wishes[:1]), ())):
        if (
            model := solver.model(
                encoding.formula, [query.faults[suspect], *kept], [*names, *encoding.term.symbols.values()]
            )
        ) is not None:
            return Execution(query, model)
    raise Undecided("internal error: Z3 found a fault, and then did not")


def _check(query: Query, finding: Finding, confirm: bool) -> None:
    """Raises `Undecided` unless the finding can be trusted."""
    program, footprints = query.encoding.program, query.encoding.footprints
    lines = [line for symbol, line in program.inputs.approximations.items() if symbol in footprints.matters]
    detail = ""
    if confirm:
        confirmation = interpret.confirm(
            program.kernel, program.layout.launch, query.encoding.model, finding, query.encoding.deadline
        )
        if confirmation.confirmed:
            return
        check_time(query.encoding.deadline)
        detail = confirmation.detail
    what = f"a {finding.kind} at line {finding.sites[0].ptx_line}"
    if lines:
        raise Undecided(f"{what} may rest on a value that the exact engine does not compute", min(lines))
    if confirm and program.layout.launch.promises:
        cause = f"{what} may need contents that `assume` rules out, which the exact engine does not heed"
        raise Undecided(cause, finding.sites[0].ptx_line, "use the default engine")
    if confirm:
        raise Undecided(
            f"internal error: the interpreter does not confirm {what}: {detail}",
            finding.sites[0].ptx_line,
            "please report this",
        )
