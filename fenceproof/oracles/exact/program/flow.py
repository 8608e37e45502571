"""The control flow of a kernel: its loops, and the tests that decide whether it traps."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import networkx as nx

from fenceproof.ptx import control
from fenceproof.ptx.syntax import Function, Instruction

JUMPS = ("bra", "bra.uni", "ret", "ret.uni", "exit")


class Flow:
    """Instructions go by their index. One past the last is the exit."""

    def __init__(self, kernel: Function) -> None:
        self._instructions, self.exit = kernel.instructions, len(kernel.instructions)
        ways = control.successors(kernel)
        # Unrolling goes on past a trap, which keeps later guards simple. The thread stalls there all the same.
        self.successors = [targets or [index + 1] for index, targets in enumerate(ways)]
        self.order = control.in_order(self.successors)
        self.in_loops = {kernel.instructions[index] for index in control.in_loops(self.order)}
        self._graph: nx.DiGraph[int] = nx.DiGraph((index, to) for index, after in enumerate(ways) for to in after)
        self._graph.add_nodes_from(range(self.exit + 1))
        traps = [index for index, instruction in enumerate(kernel.instructions) if instruction.opcode == "trap"]
        self.doomed = set(traps).union(*(nx.ancestors(self._graph, trap) for trap in traps))
        self.doomed -= nx.ancestors(self._graph, self.exit)

    def traps_when(self, index: int) -> bool | None:
        """The value of the instruction's predicate that leads to a trap, if the other does not."""
        instruction = self._instructions[index]
        if not instruction.guard or index in self.doomed:
            return None
        if instruction.opcode == "trap" or self.successors[index][0] in self.doomed:
            return True
        return False if index + 1 in self.doomed else None

    def is_exit(self, index: int) -> bool:
        return index == self.exit or (
            self.successors[index] == [self.exit] and self._instructions[index].opcode in JUMPS
        )

    def reachable(
        self, starts: Iterable[Instruction], stops: Callable[[Instruction], bool] = lambda _: False
    ) -> Collection[Instruction]:
        """Those at which it stops are among them."""
        found, stack = dict[int, None](), [self._instructions.index(start) for start in starts]
        while stack:
            if (index := stack.pop()) not in found and index != self.exit:
                found[index] = None
                if not stops(self._instructions[index]):
                    stack += self._graph[index]
        return dict.fromkeys(self._instructions[index] for index in sorted(found))
