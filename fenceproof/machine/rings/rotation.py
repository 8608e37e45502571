"""Turns a ring in a state: its barriers, buffers and cursors all move on, and the state can still do the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from operator import or_

from fenceproof.isa.effects import Slot
from fenceproof.isa.moves import RANK
from fenceproof.machine.rings.ring import BarrierKey, Ring
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import StartOver
from fenceproof.machine.state.footprints import Region, Token
from fenceproof.machine.state.guarded_writes import Rows
from fenceproof.machine.state.knowledge import Fact
from fenceproof.machine.state.tables import Group, Location, Mbarrier, State
from fenceproof.machine.sync.phases import Site, site_at
from fenceproof.terms import algebra as t
from fenceproof.terms.lags import simplest_table
from fenceproof.terms.path import Path
from fenceproof.terms.rewrite import transform
from fenceproof.terms.term import UNBOUNDED, Atom, Term, Value, atom, concrete_part, memo, symbolic_part, symbols_of
from fenceproof.terms.turns import at_rest, entries, nearest, shifted, turns_in, unshifted

_OF_ACCESS = ("remote", "source", "first write")  # markers whose key ends with a token
_PLACELESS = ("started", "barrier", "arriving", "allocated", "refused", "flag", "earlier launch")


def _change_values(run: Run, state: State, change: Callable[[Term], Value]) -> None:
    live = run.program.live
    for group in state.groups:
        registers: list[tuple[list[Value], Sequence[int]]] = [(group.values, live(group.pc))]
        for fold in group.folds:
            registers += [(fold.outer, [0]), *((values, live(edge.pc)) for edge, values in fold.waiting)]
            registers += [(fold.merged, live(fold.join))] if fold.merged else []
        for values, slots in registers:
            for slot in slots:
                if type(value := values[slot]) is Term:
                    values[slot] = change(value)
        if isinstance(group.expects, Term):
            group.expects = change(group.expects)


def bring_to_rest(run: Run, state: State) -> None:
    """Keeps only position 0 of each ring."""
    _change_values(run, state, at_rest)


def catch_up_with(run: Run, state: State, value: Value) -> None:
    """Forks until the lag of a table is a number. Then so are those of the tables that were left behind with it."""
    path = Path(state.facts, run.solver)

    def caught_up(turn: Atom, wanted: Term, other: Term) -> Value:
        shift, table = unshifted(other, turn)
        if isinstance(shift, int) or shift.symbols != wanted.symbols:
            return other
        lag = state.facts.without_laps(shift)
        sign = -1 if isinstance(lag, Term) and lag.parts[0][1] < 0 else 1
        rest = path.value(t.mod(t.scale(symbolic_part(lag), sign), turn.high + 1))
        return shifted(table, turn, t.add(concrete_part(lag), sign * rest))

    for turn in turns_in(value):
        if isinstance(shift := unshifted(value, turn)[0], Term):
            _change_values(run, state, partial(caught_up, turn, shift))


def forget_drift(run: Run, state: State) -> None:
    """A cursor that nothing ties to its ring gains a counter with every loop. It gets any lag instead."""
    unknowns: dict[Value, Value] = {}

    def loosened(value: Term) -> Value:
        for turn in turns_in(value):
            shift, table = unshifted(value, turn)
            if sum(symbol.op == "local" for symbol in symbols_of([shift])) > 1:
                if shift not in unknowns:
                    state.symbols += 1
                    unknowns[shift] = atom("local", (), -UNBOUNDED, UNBOUNDED, (state.symbols, "a lag"))
                return shifted(table, turn, unknowns[shift])
        return value

    _change_values(run, state, loosened)


def align_lags(run: Run, state: State, group: Group, slots: Sequence[Slot]) -> None:
    """Tables are computed with entry by entry, so those of one ring must share the unknown part of their lags."""
    values = group.values

    def differ() -> bool:
        shifts = {(turn, unshifted(values[slot], turn)[0]) for slot in slots for turn in turns_in(values[slot])}
        return len(shifts) > len(dict(shifts))

    if differ():
        for slot in (slot for slot in slots if turns_in(values[slot])):
            values[slot] = simplest_table(state.facts, values[slot])
        for slot in slots if differ() else ():
            catch_up_with(run, state, values[slot])


def _bits(number: int) -> Iterator[int]:
    while number:
        yield (bit := number & -number)
        number ^= bit


class Rotation:
    """Valid for as long as the ring does not grow."""

    def __init__(self, run: Run, ring: Ring) -> None:
        self._run, self._ring, self.growths = run, ring, ring.growths
        self._barrier, self._token = cache(self._next_barrier), cache(self._next_token)
        self._tokens, self._place = cache(self._moved_tokens), cache(self._moved_place)
        self._written, self._value = cache(self._moved_bytes), cache(self._moved_value)
        self._find_barriers()

    def _find_barriers(self) -> None:
        self._sites_seen = len(self._run.memo.sites)
        self._keys = sorted(key for key in self._run.memo.sites if self._barrier(key, 1) != (key, 0))
        self._sites = [site_at(self._run, *key) for key in self._keys]
        self._holders = sum(holder for site in self._sites for holder in _holders_of(site))
        self._seen, self._steps = cache(self._moved_holders), cache(self._steps_to_least)

    def normalize(self, state: State) -> bool:
        """Turns the ring until its barriers stand as they do in every equal state. Gives whether it had to."""
        if self._keys:
            steps = self._steps(
                tuple([barrier.parity if (barrier := state.mbarriers.get(k)) else 0 for k in self._keys])
            )
        else:
            live = (group.values[slot] for group in state.groups for slot in self._run.program.live(group.pc))
            first = entries(next((value for value in live if self._ring.turn in turns_in(value)), 0), self._ring.turn)
            steps = min(range(len(first)), key=lambda k: value if isinstance(value := first[k], int) else value.const)
        if steps:
            self.turn(state, steps)
        return steps > 0

    def _steps_to_least(self, parities: tuple[int, ...]) -> int:
        def pattern(steps: int) -> list[tuple[BarrierKey, int]]:
            moved = (self._barrier(key, steps) for key in self._keys)
            return sorted((key, parity ^ flips) for (key, flips), parity in zip(moved, parities, strict=True))

        return min(range(self._ring.period), key=pattern)

    def fix(self, state: State, position: int) -> None:
        """Keeps only one position of the ring."""
        state.forget_round()
        state.maybe_written.clear()
        self.turn(state, position)
        _change_values(self._run, state, lambda value: entries(value, self._ring.turn)[0])

    def turn(self, state: State, steps: int) -> None:
        if self._sites_seen != len(self._run.memo.sites):
            self._find_barriers()
        tokens, seen, holders = self._tokens, self._seen, self._holders
        for table in (state.cause, state.order):
            table.facts = [
                Fact(
                    seen(f.seen, steps) if f.seen > 0 and f.seen & holders else f.seen,
                    f.lanes,
                    f.own,
                    f.variant,
                    f.flight,
                    tokens(f.tokens, steps),
                )
                for f in table.facts
            ]
        moved = ((self._barrier(key, steps), barrier) for key, barrier in state.mbarriers.items())
        state.mbarriers = {key: _flipped(barrier) if flips else barrier for (key, flips), barrier in moved}
        state.inits_seen = {(*self._barrier(key[:2], steps)[0], key[2]): v for key, v in state.inits_seen.items()}
        state.written = {cta: self._written(cta, number, steps) for cta, number in state.written.items()}
        state.cells = {self._place(at, cell[0], steps): cell for at, cell in state.cells.items()}
        state.earlier = {}
        if state.rows:
            state.rows = dict(self._moved_rows(state, steps))
        state.maps = {self._place(at, 128, steps): fields for at, fields in state.maps.items()}
        for cta, held in state.tmem.items():
            slots = (self._place((Region("shared", cta), at), 4, steps)[1] for at in held.slots)
            state.tmem[cta] = held._replace(slots=frozenset(slots))
        _change_values(self._run, state, partial(self._value, steps))

    def _moved_rows(self, state: State, steps: int) -> Iterator[tuple[Rows, Value]]:
        """Those of a copy whose bytes all go one way. It is safe to forget the others."""
        for rows, count in state.rows.items():
            region, first = Region("shared", rows.cta), rows.first
            size = min(state.facts.bounds(count)[1] * rows.stride, RANK)
            if not (rows.is_copied and isinstance(first, int) and size > 0):
                continue
            for _ in range(steps):
                if (distance := self._ring.distance(region, first, size)) is None:
                    break
                first += distance
            else:
                yield rows._replace(first=first), count

    def _give_up(self) -> StartOver:
        self._ring.is_dropped = True
        return StartOver()

    def _moved_place(self, location: Location, size: int, steps: int) -> Location:
        region, offset = location
        if not steps or region not in self._ring.moves:
            return location
        if steps > 1:
            return self._place(self._place(location, size, 1), size, steps - 1)
        if (distance := self._ring.distance(region, offset, size)) is None:
            raise self._give_up()
        return region, offset + distance

    def _next_barrier(self, key: BarrierKey, steps: int) -> tuple[BarrierKey, int]:
        """Where a barrier comes to, and whether with the other parity."""
        flips = 0
        for _ in range(steps):
            flips ^= key in self._ring.flips
            key = key[0], self._place((Region("shared", key[0]), key[1]), 8, 1)[1]
        return key, flips

    def _moved_holders(self, seen: int, steps: int) -> int:
        moved = seen & ~self._holders
        for site in self._sites:
            successor = site_at(self._run, *self._barrier(site.key, steps)[0])
            moved |= sum(new for old, new in zip(_holders_of(site), _holders_of(successor), strict=True) if seen & old)
        return moved

    def _moved_tokens(self, tokens: int, steps: int) -> int:
        if steps > 1:
            return self._tokens(self._tokens(tokens, 1), steps - 1)
        return reduce(or_, map(self._token, _bits(tokens)), 0) if steps else tokens

    def _next_token(self, bit: int) -> int:
        run = self._run
        if (token := run.tokens.by_index[bit.bit_length() - 1]) is not None:
            return sum(part.bit for part in self._next_accesses(token))
        key, sets = run.tokens.naming_of(bit)
        match key:
            case "mbarrier", barrier, part:
                successor = site_at(run, *self._barrier(barrier, 1)[0])
                return run.tokens.marker(("mbarrier", successor.key, part))
            case kind, int(access) if kind in _OF_ACCESS:
                parts = list(run.tokens.each(self._token(access)))
                markers = [run.tokens.marker((kind, part.bit), *sets) for part in parts]
                run.met.marked.update(zip(markers, parts, strict=True))
                return sum(markers)
            case str(kind) | (kind, *_) if kind in _PLACELESS:
                return bit
        raise self._give_up()

    def _next_accesses(self, token: Token) -> list[Token]:
        """An access that no step has shown the successor of is cut where its bytes go different ways."""
        run, tokens, parts = self._run, self._run.tokens, []
        if successor := self._ring.successors.get(token):
            parts, rest = [successor], None
        else:
            rest = token
        for distance, bits in self._ring.moves.get(token.region, {}).items():
            if rest is not None and (inside := bits >> rest.low & rest.bits):
                part, rest = (rest, None) if inside == rest.bits else tokens.divide(rest, inside)
                parts.append(tokens.access(part.region, part.shape, part.base + distance, part.how, part.cta))
        for part in parts:
            part.nodes |= token.nodes
            if token.bit & tokens["elected"]:
                tokens.include(part, "elected")
            if token.how.role == "init" and isinstance(cta := part.region.owner, int):
                run.met.inits[cta, part.low] = run.met.inits.get((cta, part.low), 0) | part.bit
        return parts if rest is None else [*parts, rest]

    def _moved_bytes(self, cta: int, number: int, steps: int) -> int:
        bits = self._run.memo.written.sets[number]
        for _ in range(steps):
            bits = self._ring.moved(Region("shared", cta), bits)
        return self._run.memo.written.number(bits)

    def _moved_value(self, steps: int, value: Term) -> Value:
        moved = shifted(value, self._ring.turn, nearest(steps, self._ring.period))
        if not _holds_try(moved):
            return moved
        return transform(moved, lambda term: not _holds_try(term), partial(self._moved_try, steps))

    def _moved_try(self, steps: int, part: Atom) -> Value | None:
        match part.op, part.args:
            case "try", (int(cta), int(offset), int(parity), scope):
                key, flips = self._barrier((cta, offset), steps)
                return atom("try", (*key, parity ^ flips, scope), 0, 1)
        return None


@memo
def _holds_try(value: Value) -> bool:
    parts = value.parts if isinstance(value, Term) else ()
    return any(part.op == "try" or any(map(_holds_try, part.args)) for part, _ in parts)


def _holders_of(site: Site) -> tuple[int, ...]:
    return site.filling, site.done, site.filling_wide, site.done_wide


def _flipped(barrier: Mbarrier) -> Mbarrier:
    return barrier._replace(parity=barrier.parity ^ 1, tried=(barrier.tried[1], barrier.tried[0]))
