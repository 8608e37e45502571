"""Where a protocol treats some CTAs or grids apart, so that a few CTAs cannot stand for more.

A landmark is a comparison or a quotient that decides an access to a flag, and has a new outcome in a larger grid.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from fenceproof.analyze import Kernel
from fenceproof.analyze.flow import Node
from fenceproof.analyze.parameter_roles import EQUALITY
from fenceproof.launch.samples import Sample
from fenceproof.launch.types import ParamKey
from fenceproof.machine.state.inputs import MODERATE, MODERATE_GRID
from fenceproof.prove.graph_terms import GraphTerms
from fenceproof.terms import algebra as t
from fenceproof.terms.path import NoAnswer, Solver
from fenceproof.terms.rewrite import at_thread, substitute
from fenceproof.terms.term import Atom, Term, Value, atom, atoms_in, symbols_of

_WRAP = 1 << 31  # a quotient by this or more only says that a register overflows


class Landmark(NamedTuple):
    clusters: int  # the fewest that show it
    axis: int
    node: Node
    counts: bool  # it turns on the grid's size or on a counter, and not only on a CTA's index


def _condition(part: Atom) -> Value | None:
    if part.op == "div" and isinstance(divisor := part.args[1], int) and divisor < _WRAP:
        return t.equal(part.term, substitute(part.term, dict.fromkeys(part.symbols, 1)))
    return part.term if part.op in ("ge", "eq") else None


class Landmarks:
    def __init__(self, kernel: Kernel, terms: GraphTerms, solver: Solver) -> None:
        self._kernel, self._solver, self._terms, self._inputs = kernel, solver, terms, terms.inputs
        self._conditions: dict[Value, Node] = {}
        for node in terms.deciding_flags():
            self._note(node, atoms_in(terms.values_of(node)))
        sizes, counter = symbols_of(self._inputs.cluster_counts), symbols_of([self._terms.counter])
        users = set[Node]().union(*(kernel.taint.users(read, True) for read in terms.counter_reads))
        # A ticket that is compared by size chooses work. One that is compared for equality says who is last.
        for node in (node for node in kernel.flow.nodes if node in users and EQUALITY.match(node.instruction.opcode)):
            for test in (value for value in terms.values_of(node) if counter <= symbols_of([value])):
                self._note(node, atoms_in([test])[: None if sizes & symbols_of([test]) else 1])

    def _note(self, node: Node, parts: list[Atom]) -> None:
        for condition in map(_condition, parts):
            if isinstance(condition, Term) and self._conditions.setdefault(condition, node) is not node:
                self._conditions[condition] = min(node, self._conditions[condition], key=lambda n: n.instruction.line)

    def _is_possible(self, *conditions: Value) -> bool:
        with suppress(NoAnswer):
            everyone = (1 << self._kernel.launch.threads) - 1
            return self._solver.example(conditions, threads=everyone, precise=True, quick=True) is not None
        return False

    def _first_grid(self, condition: Value, axis: int, known: int, most: int) -> int | None:
        """The fewest clusters with which it has an outcome that `known` and fewer do not show."""
        index, count = (atom("input", (), 0, MODERATE_GRID, name) for name in ("some index", "some count"))
        outcome = substitute(condition, self._terms.along(axis, index, count))
        ctas = t.scale(count, self._inputs.cluster_size)
        fits = t.less(index, count), t.less(self._terms.counter, ctas), t.at_least(count, 2)
        for side in (outcome, t.negate(outcome)):

            def shows(clusters: int, side: Value = side) -> bool:
                return self._is_possible(side, *fits, t.at_least(clusters, count))

            if not shows(known) and shows(most):
                return bisect_left(range(most + 1), True, known, key=shows)
        return None

    def beyond(self, known: int, most: dict[int, int]) -> list[Landmark]:
        """`most` gives the clusters that a launch can have along some axes."""
        indices, found = symbols_of(self._inputs.clusters[0]), []
        followed = indices | symbols_of([*self._inputs.cluster_counts, self._terms.counter])
        for (condition, node), axis in product(self._conditions.items(), most):
            self._solver.ask_about("a small grid shows each outcome of this test", node.instruction.line)
            symbols = symbols_of([condition])
            if symbols and symbols <= followed and (first := self._first_grid(condition, axis, known, most[axis])):
                found.append(Landmark(first, axis, node, not symbols <= indices))
        return sorted(found, key=lambda landmark: landmark[:2])

    def parting_values(self, sample: Sample) -> Iterator[tuple[ParamKey, int]]:
        """Of single parameters, with which the first and the last cluster of a launch take different sides."""
        axis, indices = sample.grid.index(count := max(sample.grid)), symbols_of(self._inputs.clusters[0])
        fields = {s: f.key for f in self._inputs.fields.values() if not f.in_spec for s in symbols_of([f.value])}
        for condition in self._conditions:
            symbols = symbols_of([condition])
            sides = [substitute(at_thread(condition, 0), self._terms.along(axis, i, count)) for i in (0, count - 1)]
            if indices & symbols and len(free := symbols_of(sides)) == 1 and (symbol := free.pop()) in fields:
                wanted = [t.negate(t.equal(*sides)), t.less(0, symbol.term), t.less(symbol.term, MODERATE)]
                with suppress(NoAnswer):
                    if example := self._solver.example(wanted, [symbol.term], precise=True, quick=True):
                        yield fields[symbol], example.values[symbol.term]
