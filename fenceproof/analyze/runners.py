"""Which threads of a CTA run an instruction, as far as the graph tells."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache, reduce
from itertools import chain, starmap
from operator import and_
from typing import NamedTuple

from fenceproof.analyze.flow import Block, Node
from fenceproof.analyze.kernel import Kernel
from fenceproof.isa.effects import Access, Collective, Compute, Slot
from fenceproof.isa.warp import WARP, warps_of

_THREAD_INDICES = ("%tid", "%laneid", "%warpid", "%lanemask")


class Test(NamedTuple):
    predicate: Hashable  # its value, since a register may hold several in turn
    outcome: bool | None  # None if either may lead there


class Runners:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._flow = kernel, kernel.flow
        self.chosen_by = cache(self._find_chosen_by)
        self._definitions, self._varies = cache(self._find_definitions), cache(self._find_varies)
        self._side, self._passing = cache(self._find_side), cache(self._find_passing)
        self._defined_by: dict[Hashable, frozenset[Node]] = {}  # for each predicate

    def include(self, node: Node, other: Node) -> bool:
        """Whether the threads that run `other` also run `node`, if the CTA does."""
        return self.chosen_by(node) <= self.chosen_by(other)

    def lead_warps(self, node: Node, other: Node) -> bool:
        """Whether some lane runs `node` in each warp that runs `other`, if the CTA does."""
        leading, own = self.chosen_by(node), self.chosen_by(other)
        if any(self._passing(test) is None for test in leading - own):
            return False
        everyone = (1 << self._kernel.launch.threads) - 1
        leaders, others = (
            reduce(and_, (threads for test in tests if (threads := self._passing(test)) is not None), everyone)
            for tests in (leading, own)
        )
        return all(warp & leaders for warp in warps_of(everyone) if warp & others)

    def _find_passing(self, test: Test) -> int | None:
        """The threads, if their indices alone decide. An election stands for one lane of each warp."""
        launch, passing = self._kernel.launch, 0
        if test.outcome is None or len(definitions := self._defined_by[test.predicate]) != 1:
            return None
        (node,), (width, height, _) = definitions, launch.block
        if isinstance(node.effect, Collective) and node.effect.elects and test.outcome:
            return sum(1 << thread for thread in range(0, launch.threads, WARP))
        if not isinstance(node.effect, Compute) or node.guard is not None or len(node.writes) > 1:
            return None
        for thread in range(launch.threads):
            indices = thread % width, thread // width % height, thread // width // height, thread % WARP
            special = dict(zip(("%tid.x", "%tid.y", "%tid.z", "%laneid"), indices, strict=True))
            if None in (inputs := [self._flow.constant(slot, special=special) for slot in node.effect.inputs]):
                return None
            passing |= (node.effect.function(*inputs) == test.outcome) << thread
        return passing

    def asks_own_place(self, node: Node) -> bool:
        """Whether its address is computed from the thread's index."""
        return any(map(self._differs, self._kernel.producers((slot, node) for slot in self._operands(node))))

    def has_guard_of(self, node: Node, other: Node) -> bool:
        return node.guard is None or (other.guard is not None and self._guard(node) == self._guard(other))

    def accompany(self, node: Node, other: Node) -> bool:
        """Whether a thread that runs both instructions' blocks and `other` also runs `node`."""
        return self.has_guard_of(node, other) and self.include(node, other)

    def _find_chosen_by(self, node: Node) -> frozenset[Test]:
        """The tests that let only some threads run it."""
        own = [self._guard(node)] if self._varies(node) else []
        wait = self._kernel.flag_waits.loops.get(node)
        repeats = wait.exits if wait and wait.head is node.block else ()  # they do not decide who polls at all
        branches = (b for b in self._flow.deciders.get(node.block, ()) if b not in repeats and self._varies(b))
        return frozenset([*own, *(self._way(branch, node.block) for branch in branches)])

    def _guard(self, node: Node) -> Test:
        predicate = frozenset(self._value(each, node.guard) for each in self._definitions(node))
        self._defined_by[predicate] = self._definitions(node)
        return Test(predicate, not node.negated)

    def _value(self, node: Node, slot: Slot | None) -> Hashable:
        """Two comparisons of the same settled registers give the same."""
        is_settled = all(len(self._flow.writers.get(read, ())) <= 1 for read in node.reads)
        if isinstance(node.effect, Compute) and node.guard is None and node.writes[0] == slot and is_settled:
            return node.instruction.opcode, *node.reads
        return node, slot

    def _way(self, branch: Node, block: Block) -> Test:
        reached = [block in self._side(branch.block, first) for first in branch.block.successors]
        if branch.guard is None:
            return Test((branch, *reached), None)
        test, jumps, stays = self._guard(branch), reached[0], reached[-1]
        return test._replace(outcome=None if jumps == stays else test.outcome == jumps)

    def _find_side(self, block: Block, first: Block) -> set[Block]:
        left, found = {*self._flow.region(block)}, [first]
        for current in found:
            if current in left:
                left.remove(current)
                found += current.successors
        return {*self._flow.region(block)} - left

    def _find_definitions(self, user: Node) -> frozenset[Node]:
        """Those whose result its guard may hold."""
        end = None if user is user.block.branch else user.block.nodes.index(user)
        pending = [(user.block, user.block.nodes[:end])]
        found, entered = set[Node](), set[Block]()
        for block, nodes in pending:
            for node in (node for node in reversed(nodes) if user.guard in node.writes):
                found.add(node)
                if node.guard is None:
                    break
            else:
                pending += ((before, before.nodes) for before in block.predecessors if before not in entered)
                entered.update(block.predecessors)
        return frozenset(found)

    def _find_varies(self, user: Node) -> bool:
        """Whether it has a guard, or is a `brx.idx` with an index, that can differ between threads."""
        if user.guard is None:
            return user is user.block.branch and len(user.block.successors) > 1
        sources, shared_way = set(pending := [*self._definitions(user)]), self._flow.deciders.get(user.block, ())
        for node in pending:
            if self._differs(node):
                return True
            uses = [(slot, node) for slot in self._operands(node)]
            if any(len(self._flow.writers.get(slot, ())) > 1 for slot in node.writes):  # a branch may choose among them
                branches = (branch for branch in self._flow.deciders.get(node.block, ()) if branch not in shared_way)
                uses += ((slot, branch) for branch in branches for slot in branch.inputs)
            pending += (more := {*chain.from_iterable(starmap(self._flow.writers_before, uses))} - sources)
            sources |= more
        return False

    @staticmethod
    def _operands(node: Node) -> list[Slot]:
        if isinstance(node.effect, Access):
            return [node.effect.ref.slot]
        return node.inputs if isinstance(node.effect, Compute | Collective) else []

    def _differs(self, node: Node) -> bool:
        """Whether threads get different results from equal registers."""
        match node.effect:
            case Access() as access:
                is_own = "local" in self._kernel.origins.spaces(access.ref)
                return is_own or (access.update is not None and self._kernel.touches_shared(node))
            case Collective(elects=True):
                return True
        return any(str(self._flow.slots.holds[read]).startswith(_THREAD_INDICES) for read in node.inputs)
