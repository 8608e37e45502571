"""Where a protocol treats some CTAs or grids apart, so that a few CTAs cannot stand for more.

What decides the accesses to flags is computed on the graph, for the first iteration of each loop. A landmark is a
comparison or a quotient in there that has a new outcome in a larger grid, or with another value of a parameter.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import islice, product
from typing import NamedTuple

from fenceproof.analyze import Kernel
from fenceproof.analyze.flow import Node
from fenceproof.analyze.origins import Origin, param_key
from fenceproof.analyze.parameter_roles import EQUALITY
from fenceproof.isa.effects import Access, Compute, Slot
from fenceproof.launch.samples import Sample
from fenceproof.launch.types import ParamKey
from fenceproof.machine.state.inputs import MODERATE, MODERATE_GRID, Inputs
from fenceproof.prove.divisions import atoms_in
from fenceproof.terms import algebra as t
from fenceproof.terms.path import NoAnswer, Solver
from fenceproof.terms.rewrite import at_thread, substitute
from fenceproof.terms.term import Atom, Term, Value, atom, size_of, symbols_of

_ALTERNATIVES, _LARGEST_TERM = 8, 200
_WRAP = 1 << 31  # a quotient by this or more only says that a register overflows
_COUNTING = (".add", ".inc")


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
    def __init__(self, kernel: Kernel, solver: Solver) -> None:
        self._kernel, self._solver, self._inputs = kernel, solver, Inputs(kernel)
        self._counter = atom("input", (), 0, MODERATE_GRID, "the value of a counter")
        accesses = {node: node.effect for node in kernel.flow.nodes if isinstance(node.effect, Access)}
        reads = [node for node in kernel.global_flag_reads if node not in kernel.foreign_reads]
        buffers = {origin for node in reads for origin in self._buffers(node)}
        flags = [n for n, a in accesses.items() if a.order.scope and buffers & self._buffers(n)]
        counters = {o for n in flags if any(w in n.instruction.opcode for w in _COUNTING) for o in self._buffers(n)}
        self._counter_reads = {node for node in reads if counters & self._buffers(node)}
        self._stores: dict[Hashable, list[Node]] = {}
        for node in (node for node, access in accesses.items() if access.writes and not access.update):
            self._stores.setdefault(self._word(node), []).append(node)
        self._stores.pop(None, None)
        self._results: dict[Node, list[Value]] = {}
        self._conditions: dict[Value, Node] = {}
        for node in self._deciding(flags):
            self._note(node, atoms_in(self._values_of(node)))
        sizes, counter = symbols_of(self._inputs.cluster_counts), symbols_of([self._counter])
        users = set[Node]().union(*(kernel.taint.users(read, True) for read in self._counter_reads))
        # A ticket that is compared by size chooses work. One that is compared for equality says who is last.
        for node in (node for node in kernel.flow.nodes if node in users and EQUALITY.match(node.instruction.opcode)):
            for test in (value for value in self._values_of(node) if counter <= symbols_of([value])):
                self._note(node, atoms_in([test])[: None if sizes & symbols_of([test]) else 1])

    def _buffers(self, node: Node) -> set[Origin]:
        return {origin for origin, _ in self._kernel.origins.buffers(node)}

    def _word(self, node: Node) -> Hashable:
        """Of an access to one fixed word of shared memory, by which a thread tells the others of a flag."""
        access, flow = node.effect, self._kernel.flow
        if not (isinstance(access, Access) and access.ref.space.startswith("shared") and access.elements == 1):
            return None
        starts = {region.name: region.start for region in self._kernel.launch.shared}
        address = flow.constant(access.ref.slot, lambda symbol: starts.get(symbol.name, 0) + symbol.offset)
        return None if address is None else address + access.ref.offset

    def _writers(self, slot: Slot, user: Node) -> list[Node]:
        flow, nodes = self._kernel.flow, user.block.nodes
        before = nodes if user is user.block.branch else nodes[: nodes.index(user)]
        near = [node for node in flow.writers.get(slot, ()) if node.block is user.block and node in before]
        if near and near[-1].guard is None:
            return near[-1:]
        return [node for node in flow.writers.get(slot, ()) if flow.reaches(node.block, user.block)]

    def _deciding(self, flags: list[Node]) -> list[Node]:
        found, seen = flags.copy(), set(flags)
        for node in found:
            sources = [writer for slot in node.inputs for writer in self._writers(slot, node)]
            sources += self._kernel.flow.deciders.get(node.block, ())
            sources += self._stores.get(self._word(node), ()) if node.writes else ()
            found += (source for source in dict.fromkeys(sources) if source not in seen)
            seen.update(sources)
        return found

    def _note(self, node: Node, parts: list[Atom]) -> None:
        for condition in map(_condition, parts):
            if isinstance(condition, Term) and self._conditions.setdefault(condition, node) is not node:
                self._conditions[condition] = min(node, self._conditions[condition], key=lambda n: n.instruction.line)

    def _held(self, slot: Slot, user: Node) -> list[Value]:
        if slot not in self._kernel.flow.writers:
            return [self._inputs.initial(self._kernel.flow.slots.holds[slot], 0)]
        values = (
            value
            for node in self._writers(slot, user)
            for value in self._values_of(node)[list(node.writes).index(slot) :: len(node.writes)]
        )
        return list(dict.fromkeys(values))

    def _values_of(self, node: Node) -> list[Value]:
        """All its results, for some of the ways in which its operands are written."""
        if node not in self._results:
            self._results[node] = []
            rows = (row for row in islice(self._compute(node), _ALTERNATIVES) if max(map(size_of, row)) < _LARGEST_TERM)
            self._results[node] = [value for row in rows for value in row]
        return self._results[node]

    def _compute(self, node: Node) -> Iterator[tuple[Value, ...]]:
        effect = node.effect
        if isinstance(effect, Compute) and effect.exact:
            for operands in product(*(self._held(slot, node) for slot in effect.inputs)):
                result = effect.function(*operands)
                yield result if isinstance(result, tuple) else (result,)
        elif node.name == "shfl.sync":
            yield from ((value, 1)[: len(node.writes)] for value in self._held(node.payload[0], node))
        elif node in self._counter_reads:
            yield (self._counter,) * len(node.writes)
        elif isinstance(effect, Access) and effect.results and effect.ref.space == "param":
            if start := self._kernel.origins.constant(effect.ref.slot):
                keys = (param_key(start + effect.ref.offset + i * effect.element) for i in range(effect.elements))
                yield tuple(self._inputs.parameter(*key, effect.element) for key in keys)
        elif node.writes:
            stores = self._stores.get(self._word(node), ())
            yield from ((value,) for store in stores for value in self._held(store.payload[0], store))

    def _along(self, axis: int, index: Value, count: Value) -> dict[Atom, Value]:
        binding: dict[Atom, Value] = {}
        for each in range(3):
            binding |= dict.fromkeys(symbols_of([self._inputs.clusters[0][each]]), index if each == axis else 0)
            binding |= dict.fromkeys(symbols_of([self._inputs.cluster_counts[each]]), count if each == axis else 1)
        return binding

    def _is_possible(self, *conditions: Value) -> bool:
        with suppress(NoAnswer):
            everyone = (1 << self._kernel.launch.threads) - 1
            return self._solver.example(conditions, threads=everyone, precise=True, quick=True) is not None
        return False

    def _first_grid(self, condition: Value, axis: int, known: int, most: int) -> int | None:
        """The fewest clusters with which it has an outcome that `known` and fewer do not show."""
        index, count = (atom("input", (), 0, MODERATE_GRID, name) for name in ("some index", "some count"))
        outcome = substitute(condition, self._along(axis, index, count))
        ctas = t.scale(count, self._inputs.cluster_size)
        fits = t.less(index, count), t.less(self._counter, ctas), t.at_least(count, 2)
        for side in (outcome, t.negate(outcome)):

            def shows(clusters: int, side: Value = side) -> bool:
                return self._is_possible(side, *fits, t.at_least(clusters, count))

            if not shows(known) and shows(most):
                return bisect_left(range(most + 1), True, known, key=shows)
        return None

    def beyond(self, known: int, most: dict[int, int]) -> list[Landmark]:
        """`most` gives the clusters that a launch can have along some axes."""
        indices, found = symbols_of(self._inputs.clusters[0]), []
        followed = indices | symbols_of([*self._inputs.cluster_counts, self._counter])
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
            sides = [substitute(at_thread(condition, 0), self._along(axis, i, count)) for i in (0, count - 1)]
            if indices & symbols and len(free := symbols_of(sides)) == 1 and (symbol := free.pop()) in fields:
                wanted = [t.negate(t.equal(*sides)), t.less(0, symbol.term), t.less(symbol.term, MODERATE)]
                with suppress(NoAnswer):
                    if example := self._solver.example(wanted, [symbol.term], precise=True, quick=True):
                        yield fields[symbol], example.values[symbol.term]
