"""Where a kernel's control can go from an instruction, and how often a place runs."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice

from fenceproof import graphs
from fenceproof.ptx import control
from fenceproof.ptx.syntax import Function, Instruction
from fenceproof.repair import opcodes

Test = re.Pattern[str] | Callable[[Instruction], bool]
_STOP = re.compile(rf"{opcodes.SYNCHRONIZES.pattern}|{opcodes.EXIT.pattern}|wgmma\.fence|mbarrier\.inval")


class Flow:
    def __init__(self, kernel: Function) -> None:
        self.kernel = kernel
        self._index = {instruction: index for index, instruction in enumerate(kernel.instructions)}
        code, ways = kernel.instructions, control.successors(kernel)
        self._after = {code[index]: [code[to] for to in after if to < len(code)] for index, after in enumerate(ways)}
        self._before: dict[Instruction, list[Instruction]] = defaultdict(list)
        for source, targets in self._after.items():
            for target in targets:
                self._before[target].append(source)
        self.depth: dict[Instruction, int] = defaultdict(int)  # of loops around it, not counting spins
        self.spinning: set[Instruction] = set()
        self._note_loops(control.in_order(ways))
        self._by_offset = sorted(kernel.instructions, key=lambda instruction: instruction.span)

    def _note_loops(self, items: Iterable[int | graphs.Cycle[int]]) -> None:
        for cycle in (item for item in items if isinstance(item, graphs.Cycle)):
            loop = {self.kernel.instructions[index] for index in cycle.members}
            effects = [i for i in loop if _STOP.match(i.opcode) or i.opcode.startswith(("st.", "cp."))]
            if effects and all(opcodes.POLL.match(i.opcode) for i in effects):
                self.spinning |= loop
                continue
            for instruction in loop:
                self.depth[instruction] += 1
            self._note_loops(cycle.body)

    @cached_property
    def is_one_call(self) -> bool:
        """Whether all that synchronizes was inlined at one line of the kernel's source."""
        sources = (instruction.source for instruction in self.matching(_STOP) if instruction.source)
        return len({source.inlined_at[-1].line for source in sources if source.inlined_at}) < 2

    def at_offset(self, offset: int) -> Instruction:
        """The last instruction that starts at or before this offset of the text."""
        return self._by_offset[max(bisect_right(self._by_offset, offset, key=lambda i: i.span[0]) - 1, 0)]

    def matching(self, test: Test) -> list[Instruction]:
        return [instruction for instruction in self.kernel.instructions if _passes(instruction, test)]

    def following(self, start: Instruction, test: Test, count: int) -> list[Instruction]:
        return self._nearest(start, test, count, reverse=False)

    def preceding(self, start: Instruction, test: Test, count: int) -> list[Instruction]:
        return self._nearest(start, test, count, reverse=True)

    def _nearest(self, start: Instruction, test: Test, count: int, reverse: bool) -> list[Instruction]:
        reached = graphs.nearest_first(start, self._before if reverse else self._after)
        return list(islice((instruction for instruction in reached if _passes(instruction, test)), count))

    def reaches(self, start: Instruction, end: Instruction) -> bool:
        return start is end or end in graphs.nearest_first(start, self._after)

    def is_boundary(self, instruction: Instruction) -> bool:
        """Between two boundaries, one place for a fence or barrier is as good as another."""
        splits = bool(instruction.guard and opcodes.BRANCH.match(instruction.opcode))
        return instruction not in self.spinning and (splits or bool(_STOP.match(instruction.opcode)))

    def straight_on(self, start: Instruction) -> Iterator[Instruction]:
        """`start` and what follows it, up to a boundary or a branch."""
        yield start
        for instruction in self.kernel.instructions[self._index[start] + 1 :]:
            if _STOP.match(instruction.opcode) or opcodes.BRANCH.match(instruction.opcode):
                return
            yield instruction

    def last_like(self, start: Instruction) -> Instruction:
        """The last of a straight run of accesses of one sort."""
        return [instruction for instruction in self.straight_on(start) if instruction.opcode == start.opcode][-1]

    def skipping_branch(self, instruction: Instruction) -> Instruction | None:
        """The branch that lets some threads jump over `instruction`, if it stands just before its block."""
        index = self._index[instruction]
        for branch in reversed(self.kernel.instructions[:index]):
            if opcodes.BRANCH.match(branch.opcode):
                skips = branch.guard and any(self._index[to] > index for to in self._after[branch])
                return branch if skips else None
        return None

    def copies(self, instruction: Instruction) -> list[Instruction]:
        """What unrolling made of one line of C++, which an edit of that line changes alike.

        A compiler such as Triton's gives one line to many different barriers, so there each stands alone.
        """
        source = instruction.source
        if source is None or source.line == 0 or source.file.endswith(".py"):
            return [instruction]
        alike = self.matching(lambda other: other.opcode == instruction.opcode and other.source == source)
        return list({other.span: other for other in (instruction, *alike)}.values())


def _passes(instruction: Instruction, test: Test) -> bool:
    return bool(test.match(instruction.opcode)) if isinstance(test, re.Pattern) else test(instruction)
