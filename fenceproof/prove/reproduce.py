"""Picks the smallest inputs for a suspicion, and runs them concretely. Only what that run shows becomes a finding."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from fenceproof.analyze import Precision
from fenceproof.analyze.flow import Node
from fenceproof.isa.effects import Access, Fence, TryCancel, Unit
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import TooCoarse
from fenceproof.machine.state.inputs import MODERATE_GRID, Inputs
from fenceproof.prove.circumstances import with_circumstances
from fenceproof.prove.findings import concrete_finding
from fenceproof.prove.search import Limits, OutOfTime, Search, Suspicion
from fenceproof.prove.small_inputs import small_case
from fenceproof.ptx.syntax import Dim3
from fenceproof.results import Finding
from fenceproof.terms import algebra as t
from fenceproof.terms.path import Example, NoAnswer, Solver
from fenceproof.terms.rewrite import substitute
from fenceproof.terms.term import Atom, Value, is_approximate, symbols_of

_STEPS, _FEW_STEPS = 200_000, 100  # the latter for huge inputs, whose loops no run could finish
_HUGE = (1 << 24, MODERATE_GRID)  # a parameter or a CTA index from which on a fault is put down to overflow
_WORK_IN_DOUBT = 5000
_SHARE = 0.5  # of the time left; a run that forks on data must leave some for a more exact proof
_TILES = 6  # of a grid whose clusters can be cancelled
_HARD_QUESTIONS = 6
_OPEN_PATHS = 1500  # forks and ends, where the inputs do not settle the path
_IF_DATA_DIFFER = "if real data keep this index in bounds, say so with `assume` in the spec, or `[[accept]]` it"

# Makes a run from pinned symbols, the clusters that run, and whether every scope is widened.
NewRun = Callable[[dict[Hashable, int], tuple[Dim3, ...], bool], Run]


@dataclass(frozen=True, slots=True)
class Reproduced:
    finding: Finding
    fatal: bool
    node: Node
    approximated: tuple[str, ...]  # values on its path that we did not compute


def smallest(solver: Solver, conditions: Sequence[Value], symbols: Sequence[Atom]) -> dict[Atom, int] | None:
    """Each symbol in turn is as near to 0 as it can be, and not negative if that is possible."""
    if not symbols:
        return {}
    known, stand_ins = small_case(solver, conditions) or (list(conditions), {})
    terms = [stand_ins.get(symbol, symbol.term) for symbol in symbols]
    best, patience = solver.example(known, terms, precise=True), _HARD_QUESTIONS

    def example_with(*more: Value) -> Example | None:
        """A witness need not be the very smallest, so a hard question counts as a no."""
        nonlocal patience
        try:
            return solver.example([*known, *more], terms, precise=True, quick=True) if patience else None
        except NoAnswer:
            patience -= 1
            return None

    for symbol, value in zip(symbols, terms, strict=True) if best else ():
        assert best is not None
        if best.values[value] < 0:
            best = example_with(t.at_least(value)) or best
        sign = 1 if best.values[value] >= 0 else -1
        size, low, stride = t.scale(value, sign), max(0, symbol.low), 0
        while low < (high := sign * best.values[value]):
            middle = min(low + stride, (low + high) // 2)
            smaller = example_with(t.at_least(size, low), t.at_least(middle, size))
            best, low, stride = (smaller, low, stride) if smaller else (best, middle + 1, 4 * stride + 1)
        known.append(t.equal(value, best.values[value]))
    return {symbol: best.values[term] for symbol, term in zip(symbols, terms, strict=True)} if best else None


def _free_inputs(inputs: Inputs, conditions: Sequence[Value], clusters: Sequence[Sequence[Value]]) -> list[Atom]:
    indices = [index for cluster in clusters for index in cluster]
    found = {s for s in symbols_of(conditions) if s.op == "input" and s not in inputs.memories} | symbols_of(indices)
    return sorted(found, key=lambda symbol: (symbol not in symbols_of(indices), symbol.index))


def _is_of_data(condition: Value) -> bool:
    kinds = {symbol.op for symbol in symbols_of([condition])}
    return "loaded" in kinds and kinds <= {"loaded", "input", "base"}


def _precondition(inputs: Inputs, finding: Finding) -> tuple[str, ...]:
    free = (field.name for field in inputs.fields.values() if field.name in finding.inputs and not field.in_spec)
    open_fields = {finding.names.get(key, key): finding.inputs[key] for key in free}
    if not open_fields or inputs.sample:
        return ()
    lines = "\n".join(f'"{name}" = {{ min = LOW, max = HIGH }}' for name in open_fields)
    names = ", ".join(f"{name} = {value}" for name, value in open_fields.items())
    return (
        f"it shows with parameter {names}, which the spec leaves free; "
        f"if launches keep to a range, give it:\n[params]\n{lines}",
    )


def reproduce(
    source: Run,
    conditions: Sequence[Value],
    clusters: Sequence[Sequence[Value]],
    new_run: NewRun,
    deadline: float,
    whole_grid: bool,
    fatal: bool,
    in_doubt: bool,
) -> list[Reproduced]:
    """`fatal` says that a fault is sought; otherwise the errors of one path will do.

    `in_doubt` says that a more exact run would follow a failure, so that only a short try is worth it.
    """
    inputs = source.inputs
    if source.memo.pure_results and any(map(is_approximate, conditions)):
        return []  # no solver can choose the data that lead a search there, and a run would fork in each lane
    conditions = [*conditions, *inputs.launch_facts().conditions()]
    if source.kernel.has(TryCancel) and not source.launch.grid:
        conditions.append(t.at_least(inputs.cluster_counts[0], _TILES))
    symbols = _free_inputs(inputs, conditions, clusters)
    source.solver.ask_about("the inputs of a witness")
    try:
        chosen = smallest(source.solver, conditions, symbols)
    except NoAnswer:
        chosen = None
    if chosen is None:
        return []
    sizes = {s: n % (1 << 32) if s.name in source.kernel.unsigned_sizes else abs(n) for s, n in chosen.items()}
    huge = {s.name for s, size in sizes.items() if inputs.may_overflow(s) and size >= _HUGE[s.name[0] == "cluster"]}
    if huge and source.keeps_to_small_inputs:
        raise TooCoarse(Precision(moderate=huge))
    pinned: dict[Hashable, int] = dict(inputs.pinned)
    for symbol in symbols_of([*(field.value for field in inputs.fields.values()), *inputs.cluster_counts]):
        if (
            symbol.op == "input"
            and symbol not in inputs.memories
            and (symbol in chosen or symbol.name[0] == "clusters")
        ):
            pinned[symbol.name] = chosen.get(symbol, symbol.low)
    running = tuple(_indices(cluster, chosen) for cluster in clusters)
    # What the suspicion does not depend on gets its smallest value, or its loops would be tried at every length.
    others = [
        s
        for s in symbols_of(f.value for f in inputs.fields.values() if f.in_spec)
        if s.op == "input" and s not in chosen
    ]
    pinned |= (
        {symbol.name: min(max(symbol.low, 1), symbol.high) for symbol in others} if not source.launch.relations else {}
    )
    run = new_run(pinned, running, False)
    run.of_data = [p for p in (substitute(condition, chosen) for condition in conditions) if _is_of_data(p)]
    steps = _STEPS if source.keeps_to_small_inputs else _FEW_STEPS
    limits = Limits(deadline, steps, steps, work=_WORK_IN_DOUBT if in_doubt else math.inf)
    now = time.monotonic()
    try:
        found = _run_until_fault(run, replace(limits, deadline=now + _SHARE * (deadline - now)), whole_grid, fatal)
    except OutOfTime:
        return []
    shown = {
        f.name: v
        for f in inputs.fields.values()
        if not isinstance(f.value, int) and isinstance(v := substitute(f.value, chosen), int)
    }
    return describe_faults(
        run, found, shown, lambda: _run_until_fault(new_run(pinned, running, True), limits, whole_grid, True)
    )


def describe_faults(
    run: Run, found: Sequence[Suspicion], shown: dict[str, int], strengthened: Callable[[], list[Suspicion]]
) -> list[Reproduced]:
    """`strengthened` runs the same launch with every scope widened."""
    results = []
    for suspicion in found:
        finding = concrete_finding(run, suspicion.state, suspicion.violation, shown)
        finding = with_circumstances(finding, run, suspicion.violation.events)
        finding = replace(finding, notes=(*finding.notes, *_precondition(run.inputs, finding)))
        if finding.kind == "out-of-bounds" and finding.witness and finding.witness.memory:
            finding = replace(finding, notes=(*finding.notes, _IF_DATA_DIFFER))
        if _may_be_scope_race(run, suspicion) and not any(
            other.fatal and _nodes(other) & _nodes(suspicion) for other in strengthened()
        ):
            finding = _as_scope_race(finding, suspicion)
        opaque = [s for s in symbols_of(suspicion.state.facts.conditions()) if s.op in ("opaque", "local")]
        names = {str(s.name[0] if s.op == "opaque" else s.name[1]) for s in opaque}
        results.append(Reproduced(finding, suspicion.fatal, suspicion.violation.events[0].node, tuple(sorted(names))))
    return results


def _indices(cluster: Sequence[Value], chosen: dict[Atom, int]) -> Dim3:
    x, y, z = (index for value in cluster if isinstance(index := substitute(value, chosen), int))
    return x, y, z


def _run_until_fault(run: Run, limits: Limits, whole_grid: bool, fatal: bool) -> list[Suspicion]:
    search = Search(run, limits, whole_grid)
    found: list[Suspicion] = []
    paths = 0
    for suspicion in search.suspicions():
        paths += suspicion is None
        found += [suspicion] if suspicion else []
        if (
            (suspicion and suspicion.fatal)
            or (found and not fatal and search.finished and not suspicion)
            or paths > _OPEN_PATHS
        ):
            break
    return found


def _nodes(suspicion: Suspicion) -> set[Node]:
    return {event.node for event in suspicion.violation.events[:2]}


def _may_be_scope_race(run: Run, suspicion: Suspicion) -> bool:
    violation, kernel = suspicion.violation, run.kernel
    if (
        violation.kind != "data-race"
        or not suspicion.fatal
        or len(violation.events) < 2
        or not violation.events[0].token
    ):
        return False
    strong = any(isinstance(node.effect, Access) and node.effect.order.scope for node in _nodes(suspicion))
    first, second = violation.events[:2]
    if (first.cta, first.lanes) == (second.cta, second.lanes) and second.unit in (Unit.TC_LOAD, Unit.TC_STORE):
        return False  # only the thread's own wait ends those
    is_in_cta = first.cta == second.cta and all(map(kernel.touches_shared, _nodes(suspicion)))
    if is_in_cta and not (strong or kernel.has_relaxed_barrier or "shared" in kernel.read_strongly):
        return run.inputs.cluster_size > 1  # the flags in global memory are there for other CTAs
    return strong or kernel.has_relaxed or run.inputs.cluster_size > 1 or (kernel.has(Fence) and bool(kernel.signals))


def _as_scope_race(finding: Finding, suspicion: Suspicion) -> Finding:
    first, second = suspicion.violation.events[:2]
    scope = "cta" if first.cta == second.cta else "gpu, or cluster within one"
    note = "the synchronization between them would order them, but it is relaxed or its scope is too narrow"
    fix = f"release before the signal and acquire after it, with a scope that holds both threads ({scope})"
    kept = tuple(text for text in finding.notes if not text.startswith(("no ", "nothing ")))
    return replace(finding, kind="scope-race", notes=(note, *kept), fix=fix)
