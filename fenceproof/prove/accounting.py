"""Says what became of every instruction that touches memory or synchronizes. It walks the PTX, not a log."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from fenceproof.analyze.flow import Block, Node
from fenceproof.analyze.origins import refs_of
from fenceproof.isa.effects import Access, SmallCopy, Trap
from fenceproof.machine.run import Run
from fenceproof.prove.findings import site_of
from fenceproof.results import Account, Reason, Status

_PRIVATE = frozenset(("local", "param", "const"))
UNNAMED = "the spec does not name this global memory, so its stores are assumed not to collide"
_BEFORE_TRAP = "only a trap follows"


class Accountant:
    """With `complete`, the run has followed every path. `beyond` holds what only inputs outside its range reach."""

    def __init__(self, run: Run, complete: bool, beyond: Collection[Node] = ()) -> None:
        self.run, self.kernel, self.complete = run, run.kernel, complete
        self._reachable = set(self.kernel.flow.nodes)
        spins = self.kernel.waits.spins
        merged = (spins[node].on_failure for node in run.notes.visited & spins.keys() - run.precision.polls)
        self._visited = run.notes.visited.union(*merged)
        self._cut_off = dict(self._find_cut_off(beyond)) if complete else {}

    def accounts(self) -> tuple[Account, ...]:
        nodes = (node for node in self.kernel.flow.all_nodes if self._counts(node))
        return tuple(Account(site_of(node, node.instruction.opcode), *self._judge(node)) for node in nodes)

    def objections(self) -> Iterator[Reason]:
        """Why a search that came to its end is no proof."""
        for node, (cause, remedy) in self._cut_off.items():
            yield Reason(f"`{node.name}` is not checked: {cause}", node.instruction.line, remedy)
        for node in self.kernel.flow.nodes:
            if self._counts(node) and self._is_dropped(node):
                yield Reason(f"internal error: `{node.name}` dropped out of the proof", node.instruction.line)

    def _counts(self, node: Node) -> bool:
        effect = node.effect
        if isinstance(effect, Access):
            return not self.kernel.origins.spaces(effect.ref) <= _PRIVATE
        return effect.synchronizes or isinstance(effect, SmallCopy)

    def _is_unnamed(self, node: Node) -> bool:
        untracked = self.run.program.slice.untracked
        if node not in self.run.program.slice.nodes and isinstance(access := node.effect, Access):
            origins = self.kernel.origins
            if origins.spaces(access.ref) == {"global", "local"}:  # a choice between an element and a default
                return self.kernel.tracked.isdisjoint(origins.of(access.ref))
        return node in self.run.notes.unchecked or any((node, ref) in untracked for ref in refs_of(node.effect))

    def _is_dropped(self, node: Node) -> bool:
        return node not in self.run.program.slice.nodes and not (node.block.traps or self._is_unnamed(node))

    def _judge(self, node: Node) -> tuple[Status, str]:
        if node not in self._reachable:
            return "unreachable", "no branch leads to it"
        if node in self._cut_off:
            return "open", self._cut_off[node][0]
        claims = [*(claim for (_, at), (claim, _) in self.run.notes.open.items() if at is node), *(
            f"the spec accepts that {claim}" for (_, at), claim in self.run.notes.accepted.items() if at is node
        )]  # fmt: skip
        if claims:
            return "open", claims[0]
        in_slice = node in self.run.program.slice.nodes
        if in_slice and not self.complete:
            return "open", "the search did not come to an end"
        if in_slice and node not in self._visited:
            return "unreachable", "no allowed input reaches it"
        if self._is_unnamed(node):
            # What nothing writes cannot race, and its bounds are not known.
            races = any(writes or self.kernel.may_write(ref) for ref, writes in self.kernel.global_refs(node))
            return ("open", UNNAMED) if races else ("checked", "" if in_slice else "the kernel never writes there")
        if not in_slice:
            return "open", _BEFORE_TRAP if node.block.traps else "it dropped out of the proof"
        return "checked", ""

    def _find_cut_off(self, beyond: Collection[Node]) -> Iterator[tuple[Node, tuple[str, str]]]:
        """What the kernel can reach, but the proof did not: the cause, and the remedy."""
        run = self.run
        missed = {n for n in run.program.slice.nodes - self._visited if self._counts(n) and self._is_protocol(n)}
        for node in sorted(missed, key=lambda node: node.instruction.line):
            if node in beyond:
                cause = "only inputs beyond the assumed range reach it"
                yield node, (cause, "give the range of the parameters, or the grid, in the spec")
            elif node.effect.synchronizes and (found := self._assumption_behind(node)):
                yield node, found
        for branch, side in sorted(run.notes.sides, key=lambda taken: (taken[0].instruction.line, taken[1])):
            sides = branch.block.successors
            if sides[side].traps and (branch, 1 - side) not in run.notes.sides:
                cause = f"every thread that comes to line {branch.instruction.line} goes on to a trap"
                remedy = "if that is an assertion on the launch, give a launch in the spec that meets it"
                yield from ((n, (cause, remedy)) for n in self._first_behind(sides[1 - side]) if n in missed)

    def _is_protocol(self, node: Node) -> bool:
        spaces = self.kernel.origins.spaces
        return node.effect.synchronizes or any(spaces(ref) == {"shared"} for ref in refs_of(node.effect))

    def _first_behind(self, start: Block) -> Iterator[Node]:
        """What lies between a block and the code that did run."""
        pending = [start]
        for block in pending:
            for node in block.nodes:
                if node in self._visited or isinstance(node.effect, Trap):
                    break
                yield node
            else:
                pending += (after for after in dict.fromkeys(block.successors) if after not in pending)

    def _assumption_behind(self, node: Node) -> tuple[str, str] | None:
        """A guess about the launch on which it depends whether the node runs."""
        run, flow = self.run, self.kernel.flow
        tests = (*flow.deciders.get(node.block, ()), node)
        sources = self.kernel.producers((test.guard, test) for test in tests if test.guard is not None)
        names = [str(flow.slots.holds[slot]) for source in sources for slot in source.inputs]
        if "block" in run.launch.guessed and any(name.startswith("%ntid") for name in names):
            return "it depends on the block size, which was guessed", "give `block` in the spec"
        if "cluster" in run.launch.guessed and any(name.startswith("%cluster_") for name in names):
            return "it depends on the cluster, which was guessed", "give `cluster` in the spec"
        if not sources.isdisjoint(run.notes.zeroed_flags):
            return "it depends on flags that were taken to start at 0", "give their buffer with `fill` in the spec"
        return None
