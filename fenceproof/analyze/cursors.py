"""The registers that hold a place in a ring: a stage, a parity, or what is computed from them. All of it is a guess."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

from fenceproof.analyze.flow import Loop, Node
from fenceproof.analyze.origins import refs_of
from fenceproof.analyze.program import Branch, Program, successors
from fenceproof.isa.effects import Collective, Compute, Effect, Slot, TmemCopy, TmemMma, Wait, Wgmma
from fenceproof.terms.term import Value, is_concrete


def placing_slots(effect: Effect) -> list[Slot]:
    """The operands that say which bytes an instruction reaches."""
    slots = [ref.slot for ref in refs_of(effect)]
    if isinstance(effect, Wgmma | TmemMma):
        slots += [operand for operand in (effect.a, effect.b) if isinstance(operand, int)]
    if isinstance(effect, TmemMma):
        slots += [ref.slot for ref in effect.scales]
    return [*slots, effect.source] if isinstance(effect, TmemCopy) else slots


class Cursors:
    def __init__(self, program: Program) -> None:
        self._program, kernel, kept = program, program.kernel, program.slice.nodes
        self._following = successors(program.steps)
        self._computed = {node for node in kept if isinstance(node.effect, Compute | Collective)}
        self._repeated, cyclic = {node for node in self._computed if node.block.loops}, kernel.cycles(kept)[0]
        # Before a loop, one register often borrows its first value from another that it has nothing to do with.
        self._related = self._repeated | {node for node in self._computed if cyclic.isdisjoint(node.writes)}
        addresses = self._feeding(slot for node in kept for slot in placing_slots(node.effect))
        parities = self._feeding(node.effect.parity for node in kept if isinstance(node.effect, Wait)) - addresses
        self.carried = carried = cyclic & program.few_valued & (addresses | parities)
        writers = (node for slot in carried for node in kernel.flow.writers[slot] if node in self._computed)
        self.slots = carried | kernel.dependents(writers, self._computed)
        self.stages, self.parities = self.slots & addresses, self.slots & parities
        # Such as the test for the last stage. Others only borrow a cursor's first value.
        self.others = {
            s for s in self.slots - addresses - parities if self._repeated.issuperset(kernel.flow.writers[s])
        }
        self.partners = cache(self._partners)

    def _feeding(self, slots: Iterable[Slot]) -> set[Slot]:
        """The slots from which these are computed, but not through a predicate."""
        found, writers = list(dict.fromkeys(slots)), self._program.kernel.flow.writers
        seen = set(found)
        for slot in found:
            sources = (source for node in writers.get(slot, ()) if node in self._related for source in node.inputs)
            found += (new := [s for s in dict.fromkeys(sources) if s not in seen and self._program.bits(s) > 1])
            seen.update(new)
        return seen

    def links(self) -> Iterable[tuple[Slot, Slot]]:
        """Pairs of slots of which one is computed from the other."""
        nodes = (node for node in self._computed if node in self._repeated or self.carried.isdisjoint(node.writes))
        pairs = ((a, b) for node in nodes for a in node.inputs for b in node.writes)
        return (pair for pair in pairs if self.slots.issuperset(pair))

    def laps(self, loop: Loop, start: Sequence[Value]) -> Iterator[list[Value]]:
        """The registers after each iteration, if it ran every computation of a cursor once."""
        kernel, inside = self._program.kernel, loop.nodes & self._computed
        moves = [node for node in inside if not self.slots.isdisjoint(node.writes)]
        needed = kernel.producers((slot, node) for node in moves for slot in node.inputs).union(moves) & inside
        ordered, values = [node for node in kernel.flow.nodes if node in needed], list(start)
        while True:
            for node in ordered:
                if isinstance(effect := node.effect, Compute) and node.guard is None and len(effect.results) == 1:
                    inputs = [values[slot] for slot in effect.inputs]
                    result = effect.function(*inputs) if all(map(is_concrete, inputs)) else 0
                    values[effect.results[0]] = 0 if isinstance(result, tuple) else result
            yield values

    def ahead(self, pc: int, decide: Callable[[Slot], bool | None]) -> set[Node]:
        """The instructions that can still run. `decide` gives the predicates that choose a role."""
        found, seen, steps = [pc], {pc}, self._program.steps
        for at in found:
            following, step = self._following[at], steps[at]
            if isinstance(step.effect, Branch) and step.guard and (holds := decide(step.guard)) is not None:
                following = [following[0 if holds != step.node.negated else -1]]
            found += (new := [after for after in following if after not in seen])
            seen.update(new)
        return {steps[at].node for at in found}

    def _partners(self, pc: int) -> dict[Slot, Slot]:
        """For each live parity, the live stage at whose wrap it flips: the first that it is used together with."""
        live = self.slots.intersection(self._program.live(pc))
        found: dict[Slot, Slot] = {}
        pending, seen = [(pc, {slot: frozenset([slot]) for slot in live})], {pc}
        for at, origins in pending:
            node = self._program.steps[at].node
            is_computed = node in self._computed
            if is_computed or isinstance(node.effect, Wait):
                met = frozenset[Slot]().union(*(origins.get(slot, ()) for slot in node.inputs))
                if stages := met & self.stages:
                    found = dict.fromkeys(met & self.parities, min(stages)) | found
                origins = origins | dict.fromkeys(node.writes, met if is_computed else frozenset())
            pending += [(after, origins) for after in self._following[at] if after not in seen]
            seen.update(self._following[at])
        return found
