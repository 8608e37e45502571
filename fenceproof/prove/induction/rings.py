"""Makes a state stand for all the positions of the rings that were guessed.

Nothing here needs to be right. Position 0 is always the state itself, and each step checks the symmetry.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial, reduce
from itertools import product
from operator import or_
from typing import cast

from fenceproof.analyze.flow import Node
from fenceproof.isa.effects import (
    Collective,
    Compute,
    Slot,
)
from fenceproof.machine.rings.ring import Ring
from fenceproof.machine.rings.rotation import Rotation, forget_drift
from fenceproof.machine.run import Run
from fenceproof.machine.state.tables import Group, State
from fenceproof.prove.induction.forgetting import unknown_like
from fenceproof.prove.induction.sightings import RingGuess, Sightings
from fenceproof.prove.induction.snapshots import simplest
from fenceproof.terms import algebra as t
from fenceproof.terms.facts import Facts
from fenceproof.terms.lags import simplest_table
from fenceproof.terms.path import Path
from fenceproof.terms.rewrite import restrict
from fenceproof.terms.term import Value, is_concrete, is_varying, span
from fenceproof.terms.turns import lagging, table

_QUIET_ROUNDS = 2  # in which a ring must not grow before states are turned, since growth then costs a restart


class Rings:
    def __init__(self, run: Run, sightings: Sightings) -> None:
        self._run, self._sightings, self._cursors = run, sightings, sightings.cursors
        self._guesses = sightings.guesses()
        self._rotations: dict[Ring, Rotation] = {}
        self._ahead: dict[Hashable, set[Node]] = {}
        self.all = [guess.ring for guess in self._guesses]
        loops = {loop for ring in self.all for loop in ring.loops}
        self._outer = {loop for loop in loops if not loops.isdisjoint(loop.inner)}
        for guess in self._guesses:
            looping = {node for node in guess.users if not guess.ring.loops.isdisjoint(node.block.loops)}
            guess.ring.lies_ahead = partial(self._comes_to, looping)

    def _comes_to(self, nodes: set[Node], group: Group) -> bool:
        return not nodes.isdisjoint(self._ahead_of(group))

    def start_search(self, is_relied_on: Callable[[Ring], bool]) -> None:
        self._rotations.clear()
        for ring in self.all:
            ring.start_search(is_relied_on)

    @property
    def all_hold(self) -> bool:
        return not any(ring.is_dropped for ring in self.all)

    def take_as_grown(self) -> None:
        for ring in self.all:
            ring.quiet_rounds = _QUIET_ROUNDS + 1

    def rotation(self, ring: Ring) -> Rotation:
        if ring not in self._rotations or self._rotations[ring].growths != ring.growths:
            self._rotations[ring] = Rotation(self._run, ring)
        return self._rotations[ring]

    def set_turning(self, state: State, turning: tuple[Ring, ...], ended: frozenset[Ring]) -> tuple[Ring, ...]:
        """Gives the cursors of each ring that is ready their tables. It may fork, and then has changed nothing."""
        waiting = [g for g in self._guesses if not (g.ring in turning or g.ring in ended or g.ring.is_dropped)]
        found = {guess.ring: tables for guess in waiting if (tables := self._tables(guess, state))}
        for group, slot, value in (entry for tables in found.values() for entry in tables):
            group.values[slot] = value
        return tuple(ring for ring in self.all if ring in found or ring in turning) if found else turning

    def forget_idle_cursors(self, state: State) -> None:
        """A role may move a cursor that it never uses, as a pair's second CTA does. Its lag would tell states apart."""
        for group, guess in product(state.groups, self._guesses):
            if not group.folds and not self._comes_to(guess.users, group):
                for slot in sorted(guess.slots.intersection(self._run.program.live(group.pc))):
                    state.symbols += 1
                    group.values[slot] = unknown_like(0, self._run.program.bits(slot), state.symbols)

    def normalize(self, state: State, turning: tuple[Ring, ...]) -> set[Ring]:
        """Gives the rings that it has turned."""
        if turning:
            forget_drift(self._run, state)
        for ring in turning:
            ring.quiet_rounds += state.repeats > 0 or len(ring.loops) > len(self._outer & ring.loops)
        return {ring for ring in turning if ring.quiet_rounds > _QUIET_ROUNDS and self.rotation(ring).normalize(state)}

    def _tables(self, guess: RingGuess, state: State) -> list[tuple[Group, Slot, Value]]:
        """None while some threads have yet to set their cursor."""
        program, found = self._run.program, []
        own = guess.slots & (self._cursors.stages | self._cursors.parities | self._cursors.others)
        if any(self._comes_to(guess.ring.starts_after, group) for group in state.groups):
            return []
        users = (group for group in state.groups if group.folds or self._comes_to(guess.users, group))
        live = [(group, own.intersection(program.live(group.pc))) for group in users]
        # Warps that are told their role in a loop are taken to get only those that a tour has seen.
        seen = (self._run.notes.seen[node].lanes for node in guess.users & self._run.notes.seen.keys())
        workers = reduce(or_, seen, 0)
        live = [(group, slots) for group, slots in live if slots or group.mask & workers]
        if any(group.folds or not slots or slots & self._cursors.others for group, slots in live):
            return []
        path = Path(state.facts, self._run.solver)
        for group, slots in live:
            if ahead := self._tables_ahead(guess, state.facts, group, slots):
                found += [(group, slot, value) for slot, value in ahead.items()]
                continue
            values = {slot: simplest(path, restrict(group.values[slot], group.mask), 32) for slot in sorted(slots)}
            cycles = {slot: self._cycle(guess, group, slot, values[slot]) for slot in slots & self._cursors.stages}
            for slot in [slot for slot, cycle in cycles.items() if 0 not in cycle]:
                # One that is unwritten in some lanes is written again before it is used.
                if (value := values.pop(slot)) != 0 and not is_varying(value):
                    return []
            for slot, value in values.items():
                partner = slot if slot in cycles else self._cursors.partners(group.pc).get(slot)
                cycle = cycles.get(partner, [0]) if partner is not None else [0]
                if len(cycle) != guess.stages or 0 not in cycle or (slot not in cycles and value not in (0, 1)):
                    return []
                places = [divmod(cycle.index(0) + k, len(cycle)) for k in range(guess.ring.period)]
                if slot in cycles:
                    each = [t.add(value, cycle[place]) for _, place in places]
                else:
                    each = [t.negate(value) if laps % 2 else value for laps, _ in places]
                found.append((group, slot, table(guess.ring.turn, each)))
        return found

    def _ahead_of(self, group: Group) -> set[Node]:
        """Roles may follow each other in the code, each behind a test of the thread's index."""
        flow, bits, known = self._run.kernel.flow, self._run.program.bits, dict[Slot, Value]()
        here = self._run.program.steps[group.pc].node.block

        def fixed(slot: Slot) -> Value:
            """As far as it is the same whenever these threads compute it."""
            if slot not in known:
                own, held = flow.writers.get(slot, []), restrict(group.values[slot], group.mask)
                known[slot] = unknown_like(0, bits(slot), -slot) if own else held
                effect = own[0].effect if len(own) == 1 and own[0].guard is None else None
                if isinstance(effect, Collective) and is_concrete(held) and not flow.reaches(here, own[0].block):
                    known[slot] = held
                elif isinstance(effect, Compute) and len(effect.results) == 1:
                    known[slot] = restrict(cast(Value, effect.function(*map(fixed, effect.inputs))), group.mask)
            return known[slot]

        if (key := (group.cta, group.mask, group.pc)) not in self._ahead:
            self._ahead[key] = self._cursors.ahead(group.pc, lambda p: bool(v) if type(v := fixed(p)) is int else None)
        return self._ahead[key]

    def _tables_ahead(self, guess: RingGuess, facts: Facts, group: Group, slots: set[Slot]) -> dict[Slot, Value]:
        """For cursors that start a count of steps ahead, and that are taken to count from 0."""
        values = {slot: facts.settle(restrict(group.values[slot], group.mask)) for slot in slots}
        partners, ring, found = self._cursors.partners(group.pc), guess.ring, {}
        if all(map(is_concrete, values.values())):
            return {}
        for slot, value in values.items():
            stage = value if slot in self._cursors.stages else values.get(partners.get(slot, -1))
            if stage is None or not 0 <= span(stage)[0] <= span(stage)[1] < guess.stages:
                return {}
            counts = [t.add(stage, k) for k in range(1, ring.period)]
            if slot in self._cursors.stages:
                each = [t.mod(count, guess.stages) for count in counts]
            else:
                each = [t.mod(t.add(value, t.div(count, guess.stages)), 2) for count in counts]
            found[slot] = simplest_table(facts, table(ring.turn, [value, *each]))
        return found if all(map(lagging, found.values())) else {}

    def _cycle(self, guess: RingGuess, group: Group, slot: Slot, value: Value) -> list[int]:
        """How far from `value` the slot lies at each stage."""
        if len(seen := self._sightings.cycle(slot, value)) == guess.stages or guess.stages == 1:
            return seen if guess.stages > 1 else [0]
        gaps = (t.sub(self._at_stage(group, slot, stage), value) for stage in range(guess.stages))
        return sorted(gap for gap in gaps if isinstance(gap, int))

    def _at_stage(self, group: Group, slot: Slot, stage: int) -> Value:
        """For a slot that was not seen to go round. A cursor is taken to count from 0."""
        writer, *others = self._run.kernel.flow.writers[slot]
        if others or slot in self._cursors.carried or not isinstance(effect := writer.effect, Compute):
            return stage
        inputs = [
            self._at_stage(group, s, stage) if s in self._cursors.slots else group.values[s] for s in effect.inputs
        ]
        return stage if isinstance(result := effect.function(*inputs), tuple) else restrict(result, group.mask)
