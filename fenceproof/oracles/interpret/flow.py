"""What the text of a kernel shows of its registers and loops, whatever the path."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property

from fenceproof import graphs
from fenceproof.ptx.control import successors
from fenceproof.ptx.forms import has_result
from fenceproof.ptx.operands import names
from fenceproof.ptx.syntax import Address, Function, Instruction, Vector

KEEPS_POINTER = frozenset({"mov", "add", "sub", "mad", "cvt", "cvta", "and", "or", "xor", "selp", "mapa", "shfl"})
WRITES_OR_SIGNALS = ("st.", "stmatrix", "red.", "cp.", "mbarrier.arrive", "wgmma", "tcgen05")
INPUTS = ("ld", "atom", "mma", "wgmma", "tcgen05.ld")
SPECIAL_INPUTS = ("%ctaid", "%nctaid", "%clusterid", "%nclusterid", "%clock", "%globaltimer", "%smid")


def _reach(edges: Mapping[str, list[str]], seeds: Iterable[str]) -> set[str]:
    reached, work = set(), list(seeds)
    while work:
        if (name := work.pop()) not in reached:
            reached.add(name)
            work += edges.get(name, ())
    return reached


class Flow:
    def __init__(self, kernel: Function) -> None:
        self._kernel = kernel
        self.outlets = cache(self._find_outlets)
        self._effects = [
            (i, list(names(i.operands[: has_result(i)])), list(names(i.operands[has_result(i) :])))
            for i in kernel.instructions
        ]

    def _edges(self, opcodes: frozenset[str] | None = None, backwards: bool = False) -> dict[str, list[str]]:
        edges: dict[str, list[str]] = defaultdict(list)
        for instruction, results, sources in self._effects:
            if opcodes is None or instruction.opcode.partition(".")[0] in opcodes:
                for name in results if backwards else sources:
                    edges[name] += sources if backwards else results
        return edges

    @cached_property
    def used(self) -> set[str]:
        return {name for instruction, _, sources in self._effects for name in (*sources, *names([instruction.guard]))}

    @cached_property
    def from_inputs(self) -> set[str]:
        """Registers that depend on the launch, loaded data, or results that we do not compute."""
        seeds = (name for i, results, _ in self._effects if i.opcode.startswith(INPUTS) for name in results)
        read = {name for _, _, sources in self._effects for name in sources if name.startswith(SPECIAL_INPUTS)}
        return _reach(self._edges(), [*seeds, *read])

    def matrix_loads_behind(self, registers: Iterable[str]) -> frozenset[Instruction]:
        sources = _reach(self._sources, registers)
        loads = ((i, results) for i, results, _ in self._effects if i.opcode.startswith(("ldmatrix", "tcgen05.ld")))
        return frozenset(load for load, results in loads if not sources.isdisjoint(results))

    @cached_property
    def _sources(self) -> dict[str, list[str]]:
        return self._edges(backwards=True)

    @cached_property
    def feeds_wgmma(self) -> set[str]:
        products = [i for i in self._kernel.instructions if i.opcode.startswith("wgmma.mma")]
        matrices = (i.operands[1] for i in products if isinstance(i.operands[1], Vector))
        return _reach(self._sources, names([*matrices, *(i.operands[3] for i in products if ".sp" in i.opcode)]))

    @cached_property
    def points_into(self) -> dict[str, set[str]]:
        """The shared variables from which each register may be derived."""
        edges, origins = self._edges(KEEPS_POINTER), defaultdict(set)
        for variable in self._kernel.variables:
            for name in _reach(edges, [variable.name]) if variable.space == "shared" else ():
                origins[name].add(variable.name)
        return origins

    @cached_property
    def loaded_pointers(self) -> set[str]:
        loads = (results for i, results, _ in self._effects if i.opcode.startswith(("ld", "atom")))
        return _reach(self._edges(KEEPS_POINTER), (name for results in loads for name in results))

    def _find_outlets(self, load: Instruction) -> frozenset[Instruction]:
        """Where its result, by way of registers, becomes a guard or an address, or goes to global memory."""
        values = _reach(self._edges(), names(load.operands[:1]))

        def uses(instruction: Instruction, sources: list[str]) -> Iterator[str]:
            yield from names([instruction.guard, *(x for x in instruction.operands if isinstance(x, Address))])
            if instruction.opcode.startswith(("st.", "red.", "atom.")) and ".global" in instruction.opcode:
                yield from sources

        return frozenset(i for i, _, sources in self._effects if not values.isdisjoint(uses(i, sources)))

    def may_spin(self, instruction: Instruction) -> bool:
        """Whether some loop through `instruction` neither writes nor signals."""
        start = self._kernel.instructions.index(instruction)
        quiet = self._quiet_successors
        return any(start in quiet[index] for index in graphs.nearest_first(start, quiet))

    @cached_property
    def _quiet_successors(self) -> dict[int, list[int]]:
        ways = zip(self._kernel.instructions, successors(self._kernel), strict=True)
        quiet = (after if i.guard or not i.opcode.startswith(WRITES_OR_SIGNALS) else [] for i, after in ways)
        return dict(enumerate([*quiet, []]))
