"""Takes a step for all positions of the turning rings at once, and checks that it may.

The state's tables are those of position 0, where the step runs. It also runs on blank tables at every other position.
If what it reaches there is what it reaches here, moved by the ring, then its checks come out alike too.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from typing import cast

import numpy as np

from fenceproof.analyze.cursors import placing_slots
from fenceproof.analyze.origins import refs_of
from fenceproof.analyze.program import Branch
from fenceproof.errors import Undecided
from fenceproof.isa.effects import Collective, Slot, Wait
from fenceproof.machine.rings.ring import Asymmetric, Ring, Unturn
from fenceproof.machine.rings.rotation import catch_up_with
from fenceproof.machine.state.events import Fault, StartOver, TooCoarse, Violation
from fenceproof.machine.state.footprints import Region, Shape, Token
from fenceproof.machine.state.tables import Allocations, Group, Mbarrier, State
from fenceproof.machine.sync.phases import LIMIT, Site
from fenceproof.machine.turn import Outcome, Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.facts import Contradiction
from fenceproof.terms.lags import simplest_table
from fenceproof.terms.path import Fork
from fenceproof.terms.rewrite import restrict
from fenceproof.terms.term import Value
from fenceproof.terms.turns import at_rest, entries, is_evenly_turned, pointwise, settled, turns_in

_Tmem = dict[int, Allocations]
_BARRIER_BYTES = 0xFF
_COPY_TARGETS = ("shared::cta", "shared::cluster")


class _AtRest:
    """A group's values with every ring at position 0. It notes the tables that were read."""

    def __init__(self, turn: Turn) -> None:
        self._group, self._lanes, self.read = turn.group, turn.lanes or turn.group.mask, dict[Slot, Value]()

    def __getitem__(self, slot: Slot) -> Value:
        if turns_in(value := self._group.values[slot]):
            self.read[slot] = restrict(value, self._lanes)
        return at_rest(value)

    def __setitem__(self, slot: Slot, value: Value) -> None:
        self._group.values[slot] = value


class _Probe(Turn):
    """On blank tables only the operands matter, and those alone can make it fail."""

    def report(self, violation: Violation) -> None:
        return

    def choose(self, outcomes: int) -> int:
        return 0


class Symmetry:
    def __init__(self, rings: Sequence[Ring], perform: Callable[[Turn], Outcome | None]) -> None:
        self.turning: tuple[Ring, ...] = ()
        self._rings, self._perform = rings, perform
        self._checked: set[Hashable] = set()

    def perform(self, turn: Turn) -> Outcome | None:
        if not self.turning:
            return self._perform(turn)
        node, effect, group = turn.node, turn.step.effect, turn.group
        if ending := next((ring for ring in self.turning if node in ring.ends_at), None):
            raise Unturn(ending)
        if isinstance(effect, Branch):
            if not (effect.foldable and effect.stays is None and effect.survivor is None and effect.index is None):
                self._refuse_tables(turn, (group.values[slot] for slot in node.inputs))
            return self._perform(turn)
        self._refuse_tables(turn, [turn.guard])
        if isinstance(effect, Collective):
            return self._perform(turn)  # it computes with tables as with any other term

        def concrete(value: Value) -> Value:
            return turn.path.concrete(value, group.mask, turn.run.threads)

        for slot in (slots := _position_slots(turn)):
            if turns_in(value := group.values[slot]) and not _is_even(restrict(value, turn.lanes or group.mask)):
                if turn.stands_for_many:
                    self._refuse_tables(turn, [value])
                group.values[slot] = simplest_table(turn.facts, restrict(value, group.mask))
                catch_up_with(turn.run, turn.state, group.values[slot])
                group.values[slot] = pointwise(concrete, settled(turn.facts, group.values[slot]))
        view, pc, before = _AtRest(turn), group.pc, turn.state.tmem.copy()
        turn.values = cast("list[Value]", view)
        try:
            outcome = self._perform(turn)
        except (Fault, TooCoarse):
            self._check(turn, pc, slots, view.read, before)
            raise
        self._check(turn, pc, slots, view.read, before)
        return outcome

    def _refuse_tables(self, turn: Turn, values: Iterable[Value]) -> None:
        symbols = {symbol for value in values for symbol in turns_in(value)}
        if ring := next((ring for ring in self.turning if ring.turn in symbols), None):
            raise ring.refuse(turn.node, turn.group)

    def _check(self, turn: Turn, pc: int, slots: list[Slot], read: dict[Slot, Value], tmem: _Tmem) -> None:
        group = turn.group
        key = (pc, group.cta, group.mask, self.turning, *read.items(), *turn.reached, *tmem.items())
        if key in self._checked:
            return
        self._refuse_tables(turn, (value for slot, value in read.items() if slot not in slots))
        is_outgrown = False
        for ring in self.turning:
            tables = {slot: value for slot, value in read.items() if ring.turn in turns_in(value)}
            try:
                if not tables:
                    self._stand_still(turn, ring)
                elif turn.reached:
                    with ring.all_or_nothing():
                        is_outgrown |= self._follow(turn, ring, pc, tables, read, tmem)
            except (Asymmetric, Fault, TooCoarse, Fork, Contradiction, Undecided):
                raise ring.refuse(turn.node, turn.group) from None
        if is_outgrown:
            raise StartOver
        self._checked.add(key)

    def _stand_still(self, turn: Turn, ring: Ring) -> None:
        # An access to all stages is alike at every position, unless it has a value for each.
        has_values = turn.node in turn.run.precision.stored or any(map(turn.is_used, turn.node.writes))
        for place in turn.reached:
            region, bits = _bytes_of(place)
            if (
                isinstance(place, Token)
                and place.shape.is_common
                and not has_values
                and ring.moved(region, bits) == bits
            ):
                ring.successors[place] = place
                bits &= ~ring.moving(region)
            if region.space != "global":
                ring.claim_move(region, bits, 0)
            if isinstance(place, Site) and isinstance(turn.step.effect, Wait):
                ring.claim_flip(place.key, 0)

    def _follow(
        self, turn: Turn, ring: Ring, pc: int, tables: dict[Slot, Value], read: dict[Slot, Value], tmem: _Tmem
    ) -> bool:
        """Gives whether the ring has grown into something that the search has taken to stand still."""
        effect = turn.step.effect
        is_shared = len({symbol for value in read.values() for symbol in turns_in(value)}) > 1
        if (is_shared and isinstance(effect, Wait)) or not all(
            turns_in(value) == (ring.turn,) and is_evenly_turned(value, ring.turn) for value in tables.values()
        ):
            raise Asymmetric
        positions = [*range(ring.period), 0]
        fixed = {slot: at_rest(value) for slot, value in read.items()}
        operands = [fixed | {slot: entries(value, ring.turn)[k] for slot, value in tables.items()} for k in positions]
        reached = [self._probe(turn, ring, pc, each, tmem) for each in operands]
        if len(set(map(len, reached))) > 1 or not set(reached[0]).issuperset(turn.reached):
            raise Asymmetric
        is_outgrown, growths = False, ring.growths
        for (here, there), (now, then) in zip(pairwise(reached), pairwise(operands), strict=True):
            for old, new in zip(here, there, strict=True):
                steps = (t.sub(then[slot], now[slot]) for slot in tables)
                if turn.vague_address and _start(new) - _start(old) not in steps:
                    raise Asymmetric  # its bounds have been cut to the array, and do not move as its address does
                is_outgrown |= self._claim(ring, old, new)
                if isinstance(effect, Wait) and isinstance(old, Site):
                    change = t.sub(then.get(effect.parity, 0), now.get(effect.parity, 0))
                    assert isinstance(change, int)
                    is_outgrown |= ring.claim_flip(old.key, change % 2)
        if ring.growths > growths:
            self._check_apart(ring)
        return is_outgrown

    def _claim(self, ring: Ring, old: Token | Site, new: Token | Site) -> bool:
        region, bits = _bytes_of(old)
        if region != _bytes_of(new)[0] or type(old) is not type(new):
            raise Asymmetric
        if isinstance(old, Site) or isinstance(new, Site):
            return ring.claim_move(region, bits, _start(new) - _start(old))
        if old is new and region.space == "global":
            return False
        if (old.how, old.cta) != (new.how, new.cta):
            raise Asymmetric
        if ring.successors.get(old) is new:
            return False
        claims = [ring.claim_move(region, part, distance) for distance, part in _moves(old, new)]
        ring.successors[old] = new
        return any(claims)

    def _check_apart(self, ring: Ring) -> None:
        """Two rings can turn on their own only if they have nothing in common."""
        for other in (other for other in self._rings if other is not ring and not other.is_dropped):
            for one, two in ((ring, other), (other, ring)):
                if any(key in two.flips or two.distance(Region("shared", key[0]), key[1], 8) for key in one.flips):
                    raise Asymmetric
            if any(ring.moving(region) & other.moving(region) for region in ring.moves):
                raise Asymmetric

    def _probe(self, turn: Turn, ring: Ring, pc: int, operands: dict[Slot, Value], tmem: _Tmem) -> list[Token | Site]:
        run, state = turn.run, turn.state
        group = Group(turn.group.cta, turn.group.mask, pc, turn.group.values.copy())
        for slot, value in operands.items():
            group.values[slot] = value
        inputs = (group.values[slot] for slot in (run.program.guard, *run.program.slice.uses[turn.node]))
        if (key := (pc, group.cta, group.mask, *inputs, *tmem.items())) in ring.probed:
            return ring.probed[key]
        blank = State([group], state.facts.copy(), state.live, tmem=tmem.copy(), issued=state.issued.copy())
        blank.maps = state.maps.copy()
        blank.mbarriers = dict.fromkeys(state.mbarriers, Mbarrier(LIMIT, LIMIT, tried=(-1, -1)))
        blank.inits_seen = {(*key, target): -1 for key in state.mbarriers for target in _COPY_TARGETS}
        blank.written = dict.fromkeys(range(run.inputs.ctas), run.memo.written.number(-1))
        self._perform(probe := _Probe(run, blank, group, turn.step))
        if not probe.entangled:
            ring.probed[key] = list(probe.reached)
        return list(probe.reached)


def _is_even(value: Value) -> bool:
    return all(is_evenly_turned(value, symbol) for symbol in turns_in(value))


def _position_slots(turn: Turn) -> list[Slot]:
    """The operands that may hold a table: places in shared or tensor memory, and a parity."""
    effect, node, origins = turn.step.effect, turn.node, turn.run.kernel.origins
    slots = [*placing_slots(effect), *([effect.parity] if isinstance(effect, Wait) else [])]
    elsewhere = {ref.slot for ref in refs_of(effect) if origins.spaces(ref) - {"shared", "tmem"}}
    elsewhere.update(() if node.guard is None else node.writes)  # the lanes that skip the step keep their table
    return [s for s in slots if s not in elsewhere and node.inputs.count(s) <= slots.count(s)]


def _bytes_of(place: Token | Site) -> tuple[Region, int]:
    if isinstance(place, Site):
        return Region("shared", place.key[0]), _BARRIER_BYTES << place.key[1]
    return place.region, 0 if place.region.space == "global" else place.bytes_from(0)


def _start(place: Token | Site) -> int:
    return place.key[1] if isinstance(place, Site) else place.low


def _moves(old: Token, new: Token) -> list[tuple[int, int]]:
    """The distances by which the pieces of one access lie further on in another, each with its bytes."""
    a, b = old.shape, new.shape
    if a is b:
        return [(new.base - old.base, old.bytes_from(0))]
    if not (np.array_equal(a.owners, b.owners) and np.array_equal(a.ends - a.starts, b.ends - b.starts)):
        raise Asymmetric
    distances = b.starts - a.starts + (new.base - old.base)
    parts = ((far, distances == far) for far in set(distances.tolist()))
    shapes = ((far, Shape(a.starts[rows], a.ends[rows], a.owners[rows])) for far, rows in parts)
    return [(far, shape.bits << shape.low + old.base) for far, shape in shapes]
