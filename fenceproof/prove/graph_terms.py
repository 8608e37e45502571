"""Values as terms over the inputs of a launch, read off the graph. Only the first iteration of a loop is followed.

A register may hold other values than these, so they only say where to look.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import islice, product

from fenceproof.analyze import Kernel
from fenceproof.analyze.flow import Node
from fenceproof.analyze.origins import Origin, param_key
from fenceproof.isa.effects import Access, Compute, Slot
from fenceproof.machine.state.inputs import MODERATE_GRID, Inputs
from fenceproof.terms.term import Atom, Value, atom, size_of, symbols_of

_ALTERNATIVES, _LARGEST_TERM = 8, 200
_COUNTING = (".add", ".inc")


def _is_flag(kernel: Kernel, read: Node) -> bool:
    """Not data that are declared volatile, and that decide nothing."""
    is_plain = isinstance(read.effect, Access) and read.effect.volatile
    decides = not is_plain or any(user.guard is not None for user in kernel.taint.users(read, True))
    return decides and read not in kernel.foreign_reads


class GraphTerms:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self.inputs = kernel, Inputs(kernel)
        self.counter = atom("input", (), 0, MODERATE_GRID, "the value of a counter")
        accesses = {node: node.effect for node in kernel.flow.nodes if isinstance(node.effect, Access)}
        reads = [node for node in kernel.global_flag_reads if _is_flag(kernel, node)]
        buffers = {origin for node in reads for origin in self._buffers(node)}
        self._flags = flags = [n for n, a in accesses.items() if a.order.scope and buffers & self._buffers(n)]
        counters = {o for n in flags if any(w in n.instruction.opcode for w in _COUNTING) for o in self._buffers(n)}
        self.counter_reads = {node for node in reads if counters & self._buffers(node)}
        self._stores: dict[Hashable, list[Node]] = {}
        for node in (node for node, access in accesses.items() if access.writes and not access.update):
            self._stores.setdefault(self._word(node), []).append(node)
        self._stores.pop(None, None)
        self._results: dict[Node, list[Value]] = {}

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
        return flow.writers_before(slot, user)

    def deciding_flags(self) -> list[Node]:
        found, seen = self._flags.copy(), set(self._flags)
        for node in found:
            sources = [writer for slot in node.inputs for writer in self._writers(slot, node)]
            sources += self._kernel.flow.deciders.get(node.block, ())
            sources += self._stores.get(self._word(node), ()) if node.writes else ()
            found += (source for source in dict.fromkeys(sources) if source not in seen)
            seen.update(sources)
        return found

    def held(self, slot: Slot, user: Node) -> list[Value]:
        if slot not in self._kernel.flow.writers:
            return [self.inputs.initial(self._kernel.flow.slots.holds[slot], 0)]
        values = (
            value
            for node in self._writers(slot, user)
            for value in self.values_of(node)[list(node.writes).index(slot) :: len(node.writes)]
        )
        return list(dict.fromkeys(values))

    def values_of(self, node: Node) -> list[Value]:
        """All its results, for some of the ways in which its operands are written."""
        if node not in self._results:
            self._results[node] = []
            rows = (row for row in islice(self._compute(node), _ALTERNATIVES) if max(map(size_of, row)) < _LARGEST_TERM)
            self._results[node] = [value for row in rows for value in row]
        return self._results[node]

    def _compute(self, node: Node) -> Iterator[tuple[Value, ...]]:
        effect = node.effect
        if isinstance(effect, Compute) and effect.exact:
            for operands in product(*(self.held(slot, node) for slot in effect.inputs)):
                result = effect.function(*operands)
                yield result if isinstance(result, tuple) else (result,)
        elif node.name == "shfl.sync":
            yield from ((value, 1)[: len(node.writes)] for value in self.held(node.payload[0], node))
        elif node in self.counter_reads:
            yield (self.counter,) * len(node.writes)
        elif isinstance(effect, Access) and effect.results and effect.ref.space == "param":
            if start := self._kernel.origins.constant(effect.ref.slot):
                keys = (param_key(start + effect.ref.offset + i * effect.element) for i in range(effect.elements))
                yield tuple(self.inputs.parameter(*key, effect.element) for key in keys)
        elif node.writes:
            stores = self._stores.get(self._word(node), ())
            yield from ((value,) for store in stores for value in self.held(store.payload[0], store))

    def along(self, axis: int, index: Value, count: Value) -> dict[Atom, Value]:
        binding: dict[Atom, Value] = {}
        for each in range(3):
            binding |= dict.fromkeys(symbols_of([self.inputs.clusters[0][each]]), index if each == axis else 0)
            binding |= dict.fromkeys(symbols_of([self.inputs.cluster_counts[each]]), count if each == axis else 1)
        return binding
