"""Decides a litmus test with the exact engine's encoding of the memory model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fenceproof.errors import Undecided
from fenceproof.model import Model
from fenceproof.oracles.exact.events import Scope
from fenceproof.oracles.exact.formula import FALSE, TRUE, Formula, all_of, and_, any_of, equal, not_, or_, total
from fenceproof.oracles.exact.memory import Memory
from fenceproof.oracles.exact.order import Graph, Link
from fenceproof.oracles.exact.patterns import Patterns
from fenceproof.oracles.exact.solving import Solver
from fenceproof.oracles.litmus.syntax import Condition, Register, Test
from fenceproof.oracles.litmus.unroll import LOOP_BOUND, WORD, Barrier, Unrolled, apply, word

MAX_THREADS = 32


@dataclass(frozen=True, slots=True)
class Decision:
    holds: bool | None
    reason: str = ""  # why `holds` is None


def decide(test: Test, model: Model, *, deadline: float | None = None, emit_smt: Path | None = None) -> Decision:
    try:
        return Decision(_holds(test, model, Solver(deadline, emit_smt)))
    except Undecided as undecided:
        return Decision(None, undecided.cause)


def _holds(test: Test, model: Model, solver: Solver) -> bool:
    if len(test.threads) > MAX_THREADS:
        raise Undecided(f"the test has more than {MAX_THREADS} threads")
    formula = Formula(solver.session.deadline)
    graph = Graph(formula)
    registers = [leaf for leaf in test.condition.leaves() if isinstance(leaf, Register)]
    threads = {
        index: Unrolled(test, thread, model, graph, frozenset(r.name for r in registers if r.thread == index))
        for index, thread in test.threads.items()
    }
    everyone_comes = _meet(graph, [barrier for thread in threads.values() for barrier in thread.barriers])
    initial: dict[object, str] = {}
    for thread in test.threads.values():
        for instruction in thread.instructions:
            location = test.resolve(instruction.target).location
            initial[location] = word(test.memory.get(location, 0))
    memory = Memory(Patterns(graph), graph, [thread.strand for thread in threads.values()], initial)
    memory.constrain()
    graph.forbid_cycles()
    _forbid_thin_air(formula, memory, list(threads.values()))

    condition = _translate(test.condition, _final_values(test, formula, memory, threads))
    sought = not_(condition) if test.quantifier == "forall" else condition
    if solver.satisfiable(formula, sought, everyone_comes, *(thread.finished for thread in threads.values())):
        return test.quantifier == "exists"
    cut = any_of(thread.cut for thread in threads.values())
    if cut != FALSE and solver.satisfiable(formula, cut):
        raise Undecided(f"a loop can run more than {LOOP_BOUND} times and change something each time")
    return test.quantifier != "exists"


def _meet(graph: Graph, barriers: Sequence[Barrier]) -> str:
    """Orders the threads at each barrier, and gives the condition that none of them waits for ever."""
    formula = graph.formula
    turns = {
        barrier: total(
            (and_(earlier.guard, _same_barrier(earlier, barrier)), "1")
            for earlier in barriers[:index]
            if earlier.strand is barrier.strand
        )
        for index, barrier in enumerate(barriers)
    }
    counted = {b: b.guard if b.quorum is None else and_(b.guard, formula.fresh("quorum")) for b in barriers}
    opens = []
    for waiter in barriers:
        if waiter.departure is None:
            continue
        joins = {b: and_(counted[b], _same_barrier(b, waiter), equal(turns[b], turns[waiter])) for b in barriers}
        for other, joined in joins.items():
            if other.strand is not waiter.strand:
                graph.connect(other.arrival, waiter.departure, Link.CAUSE, and_(joined, waiter.guard))
        if waiter.quorum is not None:
            count = " ".join(f"(ite {joined} {word(1)} {word(0)})" for joined in joins.values() if joined != FALSE)
            opens.append(or_(not_(waiter.guard), apply(">=", f"(bvadd {word(0)} {count})", waiter.quorum)))
            continue
        for strand in dict.fromkeys(barrier.strand for barrier in barriers):
            theirs = [barrier for barrier in barriers if barrier.strand is strand]
            expected = and_(waiter.guard, any_of(_same_barrier(barrier, waiter) for barrier in theirs))
            opens.append(or_(not_(expected), *(joins[barrier] for barrier in theirs)))
    return all_of(opens)


def _same_barrier(first: Barrier, second: Barrier) -> str:
    if first.instance != second.instance or first.strand.place.distance(second.strand.place) > Scope.CTA:
        return FALSE
    return equal(first.identifier, second.identifier) if first.identifier and second.identifier else TRUE


def _forbid_thin_air(formula: Formula, memory: Memory, threads: Sequence[Unrolled]) -> None:
    """No value may justify itself through reads-from and dependencies."""
    flow = Graph(formula)
    nodes = {event: flow.node(event.ran) for thread in threads for event in thread.strand.events}
    for thread in threads:
        for write, dependencies in thread.dependencies.items():
            for read, condition in dependencies.items():
                flow.connect(nodes[read], nodes[write], condition=condition)
    for cell in memory.cells.values():
        for read, sources in cell.sources.items():
            for source, chosen in sources.items():
                if source:
                    flow.connect(nodes[source], nodes[read], condition=chosen)
    flow.forbid_cycles()


def _final_values(test: Test, formula: Formula, memory: Memory, threads: Mapping[int, Unrolled]) -> dict[object, str]:
    values: dict[object, str] = {}
    for leaf in test.condition.leaves():
        if isinstance(leaf, Register):
            values[leaf] = threads[leaf.thread].final(leaf.name)
        elif isinstance(leaf, int):
            values[leaf] = word(leaf)
        else:
            location = test.resolve(leaf).location
            if location not in memory.cells:
                values[location] = word(test.memory.get(location, 0))
            elif location not in values:
                values[location] = formula.fresh("final", WORD)
                formula.require(memory.cells[location].may_end_as(values[location]))
            values[leaf] = values[location]
    return values


def _translate(condition: Condition, values: Mapping[object, str]) -> str:
    parts = [_translate(part, values) if isinstance(part, Condition) else values[part] for part in condition.operands]
    if condition.operator == "not":
        return not_(parts[0])
    if condition.operator in ("and", "or"):
        return all_of(parts) if condition.operator == "and" else any_of(parts)
    return apply(condition.operator, *parts)
