"""Lets threads leave a loop in which they have no role. Else they would run ahead of the others by any distance."""

from __future__ import annotations

from functools import cache
from typing import cast

from fenceproof.analyze.flow import Loop
from fenceproof.analyze.program import Branch, Clamp, Edge, Goto, Step
from fenceproof.isa.effects import Access, Compute, Slot, Unknown
from fenceproof.machine.branches import follow
from fenceproof.machine.run import Run
from fenceproof.machine.state.tables import Group, State
from fenceproof.machine.turn import Turn
from fenceproof.reductions import Reduction
from fenceproof.terms.rewrite import restrict
from fenceproof.terms.term import Value, is_concrete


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
            if not self._is_harmless(step := steps[pc]):
                return False
            for edge in self._edges(group, loop, pc):
                if edge.leaves >= 0 and loop not in steps[edge.pc].node.block.loops:
                    exits.add(edge)
                elif edge.pc not in found:
                    found.append(edge.pc)
        if len({edge.pc for edge in exits}) != 1 or any(pc != group.pc and pc in found for pc, _ in group.joins):
            return False
        written = {slot for pc in found for slot in steps[pc].node.writes}
        for slot in sorted(written.intersection(self._run.program.live((way_out := min(exits)).pc))):
            any_value = Turn(self._run, state, group, step).fresh(self._run.program.bits(slot), self._run.thread_ids)
            group.values[slot] = restrict(any_value, group.mask)
        group.lazy = False
        follow(state, group, way_out)
        return True

    def _is_harmless(self, step: Step) -> bool:
        if isinstance(read := step.effect, Access):
            is_unchecked = read.ref.space == "param" or (step.node, read.ref) in self._run.program.slice.untracked
            return is_unchecked and not (read.writes or read.order.scope)
        return isinstance(step.effect, Compute | Clamp | Unknown | Goto | Branch)

    def _edges(self, group: Group, loop: Loop, pc: int) -> tuple[Edge, ...]:
        program, step = self._run.program, self._run.program.steps[pc]

        @cache
        def fixed(slot: Slot) -> Value | None:
            """If it is the same in every iteration."""
            own = [node for node in self._run.kernel.flow.writers.get(slot, ()) if node in loop.nodes]
            if not own:
                return value if is_concrete(value := restrict(group.values[slot], group.mask)) else None
            effect = own[0].effect
            if len(own) > 1 or own[0].guard is not None or slot in program.live(group.pc):
                return None
            if not isinstance(effect, Compute) or len(effect.results) > 1 or own[0] not in program.slice.nodes:
                return None
            inputs = list(map(fixed, effect.inputs))
            return None if None in inputs else restrict(cast(Value, effect.function(*inputs)), group.mask)

        if isinstance(step.effect, Goto):
            return (step.effect.edge,)
        if not isinstance(step.effect, Branch):
            return (Edge(pc + 1),)
        if step.guard is not None and step.effect.index is None and isinstance(holds := fixed(step.guard), int):
            return (step.effect.edges[0 if bool(holds) != step.node.negated else -1],)
        return step.effect.edges
