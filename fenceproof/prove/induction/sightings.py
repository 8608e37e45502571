"""Guesses a kernel's rings from the values that its cursors take. Nothing here needs to be right."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from functools import cache
from itertools import islice, pairwise, product

from msgspec import Struct

from fenceproof import graphs
from fenceproof.analyze.cursors import Cursors, placing_slots
from fenceproof.analyze.flow import Loop, Node
from fenceproof.isa.effects import (
    Arrive,
    ArriveWhenDone,
    Ref,
    Slot,
    TmemCopy,
    TmemMma,
    Wait,
    Wgmma,
)
from fenceproof.isa.moves import RANK
from fenceproof.machine.rings.ring import Ring
from fenceproof.machine.run import Run
from fenceproof.machine.state.footprints import Token
from fenceproof.machine.state.tables import Group, State
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import restrict
from fenceproof.terms.term import Value, is_concrete
from fenceproof.terms.turns import turn_symbol

_MOST_STAGES = 32
Held = dict[tuple[int, int, Slot], Value]  # by CTA, threads and slot


class RingGuess(Struct, frozen=True):
    ring: Ring
    slots: set[Slot]
    users: set[Node]
    stages: int


def _barrier_of(node: Node) -> Ref | None:
    return node.effect.barrier if isinstance(node.effect, Arrive | ArriveWhenDone | Wait) else None


def _on_cycles(changes: set[tuple[Value, Value]]) -> set[Value]:
    return set[Value]().union(*(values for values in graphs.strong_components(changes) if len(values) > 1))


class Sightings:
    """The values that a scout has seen in each cursor."""

    def __init__(self, run: Run) -> None:
        self._run, self.cursors = run, Cursors(run.program)
        self._changes: dict[Slot, set[tuple[Value, Value]]] = defaultdict(set)  # from each value to the next
        self._values = cache(self._recurring)
        self._barriers: set[tuple[Slot, tuple[str, int]]] = set()  # to which a slot leads
        self._loops: dict[Loop, Group] = {}  # with the first threads that were seen there

    def note(self, state: State, last: Held) -> Held:
        """`last` is what it gave for the state before on the same path."""
        held = last.copy()
        for group in state.groups:
            for slot in self.cursors.slots.intersection(self._run.program.live(group.pc)):
                if is_concrete(value := restrict(group.values[slot], group.mask)):
                    self._changes[slot].add((held.get(key := (group.cta, group.mask, slot), value), value))
                    held[key] = value
            for loop in self._run.program.steps[group.pc].node.block.loops:
                if loop not in self._loops:
                    self._loops[loop] = group.copy()
        return held

    def _foresee(self) -> None:
        """A scout sees few iterations of a loop, so its cursors are taken round on their own."""
        for loop, group in sorted(self._loops.items(), key=lambda entry: len(entry[0].blocks)):
            unclosed = {slot for slot in self.cursors.carried if not _on_cycles(self._changes[slot])}
            laps = islice(self.cursors.laps(loop, group.values), 2 * _MOST_STAGES + 2)
            own = [slot for slot in unclosed if any(slot in node.writes for node in loop.nodes)]
            barriers = [ref for node in loop.nodes if (ref := _barrier_of(node)) and ref.slot in self.cursors.slots]
            rows = []
            for values in laps:
                rows.append([restrict(values[slot], group.mask) for slot in own])
                addresses = ((ref.slot, t.add(restrict(values[ref.slot], group.mask), ref.offset)) for ref in barriers)
                self._barriers |= {(slot, ("at", at % RANK)) for slot, at in addresses if isinstance(at, int)}
            for slot, column in zip(own, zip(*rows, strict=True), strict=True):
                if _on_cycles(changes := set(pairwise(column))):
                    self._changes[slot] |= changes

    def _recurring(self, slot: Slot) -> set[Value]:
        """Without a first value that never comes back. A long cycle may not have been seen to close."""
        seen = self._seen(slot)
        recurring = _on_cycles(self._changes[slot])
        return recurring if recurring or len(seen) < 3 else seen

    def _seen(self, slot: Slot) -> set[Value]:
        return {value for _, value in self._changes[slot]}

    def cycle(self, slot: Slot, value: Value) -> list[int]:
        """How far from `value` the others lie that the slot goes through, in order."""
        found = sorted(gap for other in self._values(slot) if isinstance(gap := t.sub(other, value), int))
        return found if len({b - a for a, b in pairwise(found)}) <= 1 else []

    def _users(self) -> dict[Node, list[Slot]]:
        operands = {
            node: [*placing_slots(node.effect), *([node.effect.parity] if isinstance(node.effect, Wait) else [])]
            for node in self._run.program.slice.nodes
        }
        return {node: own for node, slots in operands.items() if (own := [s for s in slots if s in self.cursors.slots])}

    def _families(self, users: dict[Node, list[Slot]]) -> list[set[Slot]]:
        """Slots that are computed from each other, or that lead to the same barrier or bytes."""
        tokens, seen = self._run.tokens, self._run.notes.seen
        links: list[tuple[Hashable, Hashable]] = [*self.cursors.links(), *((slot, slot) for slot in self.cursors.slots)]
        links += sorted(self._barriers)
        # The operands of one product may lie in different rings.
        single = {
            node for node in users.keys() & seen.keys() if not isinstance(node.effect, Wgmma | TmemMma | TmemCopy)
        }
        for node in single:
            places: list[Hashable] = [target for target in seen[node].targets if isinstance(target, str)]
            for token in seen[node].targets:
                if isinstance(token, Token) and token.region.space != "global":
                    places += [token, *(r for r in tokens.each(tokens.conflicts(token)) if single.issuperset(r.nodes))]
            links += product((slot for slot in users[node] if self._has_moved(slot, node)), places)
        return [self.cursors.slots & family for family in graphs.weak_components(links)]

    def _has_moved(self, slot: Slot, user: Node) -> bool:
        """Before that, the register may serve as a constant for another ring."""
        flow = self._run.kernel.flow
        moves = (node for node in flow.writers[slot] if not self.cursors.slots.isdisjoint(node.inputs))
        return any(flow.reaches(node.block, user.block) for node in moves)

    def guesses(self) -> list[RingGuess]:
        self._foresee()
        users, found, writers = self._users(), list[RingGuess](), self._run.kernel.flow.writers
        for slots in sorted(self._families(users), key=min):
            closed = {slot for slot in slots & self.cursors.stages if _on_cycles(self._changes[slot])}
            held = ((slot, value) for slot in closed or slots & self.cursors.stages for value in self._values(slot))
            stages = max((len(self.cycle(slot, value)) for slot, value in held), default=1)
            period = stages * (2 if slots & self.cursors.parities else 1)
            if period > 1 and stages <= _MOST_STAGES and any(len(self._seen(slot)) > 1 for slot in slots):
                updates = (node for slot in slots & self.cursors.carried for node in writers[slot])
                ring = Ring(turn_symbol(len(found), period), {loop for node in updates for loop in node.block.loops})
                found.append(
                    RingGuess(ring, slots, {node for node, own in users.items() if slots.intersection(own)}, stages)
                )
        return found
