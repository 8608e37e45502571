"""Lets threads leave a loop in which they have no role. Else they would run ahead of the others by any distance."""

from __future__ import annotations

from itertools import takewhile
from typing import cast

from fenceproof.analyze.flow import Loop, Node
from fenceproof.analyze.program import Branch, Clamp, Edge, Goto, Step
from fenceproof.isa.effects import Access, Compute, Slot, Unknown
from fenceproof.machine.branches import follow
from fenceproof.machine.run import Run
from fenceproof.machine.state.tables import Group, State
from fenceproof.reductions import Reduction
from fenceproof.terms.rewrite import restrict
from fenceproof.terms.term import Value, is_concrete

_DEEPEST = 6  # instructions behind a test


class IdleLoops:
    def __init__(self, run: Run) -> None:
        self._run, program = run, run.program
        skips = not run.tracing and not program.stains and run.uses(Reduction.IDLE_LOOPS)
        self._heads = {program.starts[loop.head]: loop for loop in program.outer_loops} if skips else {}
        self._busy: set[tuple[int, int, int]] = set()

    def leave(self, state: State) -> None:
        for group in state.groups if self._heads and len(state.groups) > 1 else ():
            if group.pc in self._heads and (key := (group.cta, group.mask, group.pc)) not in self._busy:
                is_free = group.mask and not (group.folds or group.resting or group.held)
                if is_free and not self._leave(state, group, self._heads[group.pc]):
                    self._busy.add(key)

    def _leave(self, state: State, group: Group, loop: Loop) -> bool:
        steps, found, exits = self._run.program.steps, [group.pc], set[Edge]()
        for pc in found:
            if not self._is_harmless(steps[pc]):
                return False
            for edge in self._edges(group, loop, pc):
                if edge.leaves >= 0 and loop not in steps[edge.pc].node.block.loops:
                    exits.add(edge)
                elif edge.pc not in found:
                    found.append(edge.pc)
        if len({edge.pc for edge in exits}) != 1 or any(pc != group.pc and pc in found for pc, _ in group.joins):
            return False
        written = {slot for pc in found for slot in steps[pc].node.writes}
        if not written.isdisjoint(self._run.program.live((way_out := min(exits)).pc)):
            return False
        group.lazy = False
        follow(state, group, way_out)
        return True

    def _is_harmless(self, step: Step) -> bool:
        if isinstance(read := step.effect, Access):
            is_unchecked = read.ref.space == "param" or (step.node, read.ref) in self._run.program.slice.untracked
            return is_unchecked and not (read.writes or read.order.scope)
        return isinstance(step.effect, Compute | Clamp | Unknown | Goto | Branch)

    def _edges(self, group: Group, loop: Loop, pc: int) -> tuple[Edge, ...]:
        step = self._run.program.steps[pc]
        if isinstance(step.effect, Goto):
            return (step.effect.edge,)
        if not isinstance(step.effect, Branch):
            return (Edge(pc + 1),)
        holds = self._fixed(group, loop, step.guard, step.node) if step.guard and step.effect.index is None else None
        if isinstance(holds, int):
            return (step.effect.edges[0 if bool(holds) != step.node.negated else -1],)
        return step.effect.edges

    def _fixed(self, group: Group, loop: Loop, slot: Slot, user: Node, depth: int = 0) -> Value | None:
        """An operand's number for each thread, if that is the same in every iteration."""
        program, block = self._run.program, user.block
        own = [node for node in self._run.kernel.flow.writers.get(slot, ()) if node in loop.nodes]
        if not own:
            return value if is_concrete(value := restrict(group.values[slot], group.mask)) else None
        near = [node for node in takewhile(lambda node: node is not user, block.nodes) if node in own]
        if not near and (len(own) > 1 or slot in program.live(group.pc)):
            return None
        writer = (near or own)[-1]
        effect, is_sure = writer.effect, writer.guard is None and writer in program.slice.nodes and depth < _DEEPEST
        if not (is_sure and isinstance(effect, Compute) and len(effect.results) == 1):
            return None
        inputs = [self._fixed(group, loop, source, writer, depth + 1) for source in effect.inputs]
        return None if None in inputs else restrict(cast(Value, effect.function(*inputs)), group.mask)
