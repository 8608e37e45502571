"""Keeps of a CTA that runs as one only what gives its addresses, so that each loop is met in a few states.

Every branch may then go either way in every round. That is enough where barriers alone order the accesses.
"""

from __future__ import annotations

from fenceproof.analyze.flow import Loop
from fenceproof.analyze.origins import refs_of
from fenceproof.isa.effects import Access, Compute, Jump, Slot
from fenceproof.machine.run import Run
from fenceproof.machine.state.tables import State
from fenceproof.prove.induction.forgetting import unknown_like
from fenceproof.reductions import Reduction
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import restrict
from fenceproof.terms.term import Term, Value, assemble, is_concrete, is_varying, symbolic_part, symbols_of


def applies_to(run: Run) -> bool:
    """A wait must keep the values that it waits for."""
    kernel = run.kernel

    def computes(loop: Loop) -> bool:
        stores = (node for node in loop.nodes if isinstance(node.effect, Access) and node.effect.writes)
        return any(not (any(kernel.global_refs(node)) or kernel.stores_constants(node)) for node in stores)

    return (
        run.uses(Reduction.CONTROL_ONLY)
        and not (run.precision.numbers or run.precision.flags or kernel.flag_waits.loops)
        and run.program.is_synchronous
        and all(map(computes, kernel.loops_on_shared_data))
    )


class ControlOnly:
    def __init__(self, run: Run) -> None:
        self._run, kept = run, run.program.slice
        nodes = [node for node in kept.nodes if not isinstance(node.effect, Compute | Jump)]
        operands = [
            (slot, node)
            for node in nodes
            for slot in node.reads
            if not any(ref.slot == slot and (node, ref) in kept.untracked for ref in refs_of(node.effect))
        ]
        self._given = run.inputs.launch_facts().ranges
        self._carried = run.kernel.cycles(kept.nodes)[0]
        # A counter that gives an address needs its bound.
        steps = (node for node in run.kernel.producers(operands) if not self._carried.isdisjoint(node.writes))
        exits = {exit for node in steps for loop in node.block.loops[-1:] for exit in loop.exits}
        operands += [(slot, exit) for exit in exits for slot in exit.inputs]
        sources = (node for node in run.kernel.producers(operands) if isinstance(node.effect, Compute) or node.payload)
        self._addressing: set[Slot] = {slot for slot, _ in operands}.union(*(node.inputs for node in sources))
        self._addressing |= {run.program.guard, run.program.presence, *run.program.local}

    def forget(self, state: State) -> None:
        run, (group,), names = self._run, state.groups, dict[tuple[Value, int], Value]()

        def unknown(value: Value, bits: int) -> Value:
            lanes = assemble(0, (), value.lanes) if isinstance(value, Term) and bits > 1 else 0
            lanes = 0 if is_varying(symbolic_part(value)) else lanes
            if (held := (t.sub(value, lanes), bits)) not in names:
                state.symbols += 1
                names[held] = unknown_like(*held, state.symbols)
            return t.add(lanes, names[held])

        left = state.array_numbers
        for slot in run.program.live(group.pc):
            value = restrict(group.values[slot], group.mask)
            is_fixed = is_concrete(value) and slot not in self._carried
            if is_fixed or slot in self._addressing or run.kernel.origins.may_be_pointer(slot):
                left.append(value)
            else:
                group.values[slot] = unknown(value, run.program.bits(slot))
        for location, (size, value) in state.cells.items():
            state.cells[location] = size, value if is_concrete(value) else unknown(value, 8 * size)
        needed = symbols_of(left)
        state.facts.drop(lambda form: not (form in self._given or form.symbols <= needed), thoroughly=True)
        run.blame.has_forgotten_numbers = True
