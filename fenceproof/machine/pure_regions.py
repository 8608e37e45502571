"""Computes a pure region, warp by warp.

What a loop leaves behind is an unknown that the loop's terms name. So it is the same wherever the loop is written out.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Set
from contextlib import suppress
from functools import partial, reduce

from fenceproof.analyze.flow import Block, Loop, Node
from fenceproof.analyze.origins import param_key
from fenceproof.analyze.precision import MODERATE_BITS, Precision
from fenceproof.analyze.program import Step
from fenceproof.analyze.pure_regions import PureRegion
from fenceproof.isa.effects import Access, Collective, Compute, LaunchCheck, Partly, Slot
from fenceproof.isa.warp import WARP, warps_of
from fenceproof.machine.handlers import handles
from fenceproof.machine.memory.accesses import widened
from fenceproof.machine.memory.cells import at_launch, by_thread
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import TooCoarse
from fenceproof.machine.state.knowledge import whole_warps
from fenceproof.machine.sync import launches
from fenceproof.machine.turn import Outcome, Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.blur import blur_if_large, function_of, whole
from fenceproof.terms.path import NoAnswer
from fenceproof.terms.rewrite import members, restrict, shuffled, substitute
from fenceproof.terms.term import Atom, Term, Value, atom, atoms_in, is_varying, linear, per_thread, span, symbols_of
from fenceproof.terms.turns import turns_in

Values = dict[Slot, Value]
_STAYS = -1  # among the values of an iteration: whether another follows
_KNOWN = -2  # among the results: what holds of them
_MOST_NODES, _MOST_NAMINGS = 20_000, 8
_LARGEST_INDEX = 1 << MODERATE_BITS


class _NotAFunction(Exception):
    """Lanes may part before they meet, or an operand has no term."""


@handles(PureRegion)
def pass_over(turn: Turn, region: PureRegion) -> Outcome | None:
    """Where it cannot, the ordinary steps follow."""
    run, mask, end = turn.run, turn.group.mask, turn.run.program.starts[region.end]
    written = {slot for node in region.nodes for slot in node.writes}
    outputs = sorted(written.intersection(run.program.live(end)))
    read = {slot for node in region.nodes for slot in run.program.slice.uses[node]}.union(outputs)
    dead = written.difference(run.program.live(turn.group.pc))
    inputs = {slot: restrict(turn.values[slot], mask) for slot in sorted(read - dead)}
    turn.entangled = True
    meets = any(isinstance(node.effect, Collective) for node in region.nodes)
    if turn.state.unwritten or any(map(turns_in, inputs.values())):
        return None
    is_present = turn.guard == turn.values[run.program.presence] == 1
    if meets and not (is_present and whole_warps(mask) == mask == turn.lanes):
        return None
    by_warp = {warp: _results(run, region, inputs, warp) for warp in warps_of(mask)}
    results = {warp: found for warp, found in by_warp.items() if found is not None}
    if len(results) < len(by_warp):
        return None
    lanes = tuple(thread % WARP for thread in range(run.threads))
    for slot in outputs:
        holders: dict[Value, int] = {}
        for warp, found in results.items():
            holders[found.get(slot, 0)] = holders.get(found.get(slot, 0), 0) | warp
        turn.write(slot, by_thread(run.threads, [(warps, shuffled(value, lanes)) for value, warps in holders.items()]))
    for found in results.values():
        turn.facts.assume(found[_KNOWN])
    for node in sorted(region.nodes, key=lambda node: node.instruction.line):
        if isinstance(node.effect, LaunchCheck):
            launches.check(Turn(run, turn.state, turn.group, Step(node, node.effect)), node.effect)
    run.notes.visited |= region.nodes
    run.blame.summarized |= region.loops
    turn.group.pc = end
    return Outcome.MOVED


def _results(run: Run, region: PureRegion, inputs: Values, warp: int) -> Values | None:
    """With tables for the lanes of one warp, so that no term tells which."""
    first = members(warp)[0] // WARP * WARP
    lanes = tuple(thread if warp >> thread & 1 else members(warp)[0] for thread in range(first, first + WARP))
    own = {slot: shuffled(value, lanes) for slot, value in inputs.items()}
    if (key := (region, *own.values())) not in run.memo.pure_results:
        try:
            run.memo.pure_results[key] = _Evaluation(run, region).results(own)
        except _NotAFunction:
            run.memo.pure_results[key] = None
    return run.memo.pure_results[key]


class _Evaluation:
    def __init__(self, run: Run, region: PureRegion) -> None:
        self._run, self._region, self._flow, self._work = run, region, run.kernel.flow, 0
        self._known: Value = 1

    def results(self, inputs: Values) -> Values:
        values = self._walk(self._region.first, self._region.end, inputs.copy(), None, False, self._region.start)
        return values | {_KNOWN: self._known}

    def _walk(
        self, block: Block, until: Block, values: Values, loop: Loop | None, apart: bool, start: int = 0
    ) -> Values:
        """Up to `until`, or to the next iteration of `loop`. With `apart`, only some lanes may be here."""
        while True:
            self._perform(block.nodes[start:], values, apart)
            branch, join, start = block.branch, self._flow.join[block], 0
            if branch not in self._region.nodes:
                block = join if branch else block.successors[0]
            else:
                assert branch and branch.guard is not None
                taken = _predicate(branch, values)
                rejoins = not (loop and (loop.head in self._flow.region(block) or join is loop.head))
                end, parted = join if rejoins else until, apart or is_varying(taken)
                jumping, falling = (self._enter(side, end, values.copy(), loop, parted) for side in block.successors)
                values = self._merged(taken, jumping, falling, (end, loop.head) if loop and not rejoins else (end,))
                if not rejoins:
                    return values
                block = join
            if (arrived := self._arrive(block, until, values, loop, apart)) is None:
                return values
            block = arrived

    def _enter(self, block: Block, until: Block, values: Values, loop: Loop | None, apart: bool) -> Values:
        arrived = self._arrive(block, until, values, loop, apart)
        return values if arrived is None else self._walk(arrived, until, values, loop, apart)

    def _arrive(self, block: Block, until: Block, values: Values, loop: Loop | None, apart: bool) -> Block | None:
        """Runs the loops that start here. Gives the block at which to go on, or None if the walk is over."""
        while block is not until and not (loop and block is loop.head):
            inner = next((inner for inner in block.loops[-1:] if inner.head is block), None)
            if inner is None:
                return block
            if loop and inner in loop.head.loops:
                raise _NotAFunction  # some path leaves two loops at once
            while block in inner.blocks:
                block = self._flow.join[block]
            values |= self._last_iteration(inner, block, values, apart)
        values[_STAYS] = int(bool(loop and block is loop.head))
        return None

    def _merged(self, taken: Value, jumping: Values, falling: Values, ends: Iterable[Block]) -> Values:
        slots = {_STAYS}.union(*map(self._live_at, ends))
        return falling | {slot: t.select(taken, jumping.get(slot, 0), falling.get(slot, 0)) for slot in sorted(slots)}

    def _live_at(self, block: Block) -> list[Slot]:
        return self._run.program.live(self._run.program.starts[block])

    def _last_iteration(self, loop: Loop, after: Block, values: Values, apart: bool) -> Values:
        """Slots get one name while they start alike and go on alike, whatever their registers."""
        changed = {slot for node in loop.nodes & self._region.nodes for slot in node.writes}
        carried, bits = sorted(changed.intersection(self._live_at(loop.head))), self._run.program.bits
        depth = len(loop.head.loops) - len(self._region.first.loops)
        names: dict[Slot, Hashable] = {slot: (depth, bits(slot), values.get(slot, 0)) for slot in carried}
        varying, parts = {slot for slot in carried if is_varying(values.get(slot, 0))}, False
        for naming in range(_MOST_NAMINGS):
            self._run.watchdog()
            symbols = {slot: _symbol(names[slot], bits(slot), slot in varying) for slot in carried}
            before = {slot: _held(symbol, bits(slot), slot in varying) for slot, symbol in symbols.items()}
            later = self._walk(loop.head, after, values | before, loop, apart or parts)
            steps = {(symbols[slot], values.get(slot, 0), later[slot]) for slot in carried}
            now_parts = is_varying(later[_STAYS])
            spread = {slot for slot in carried if now_parts or is_varying(later[slot])}
            if naming and spread <= varying and now_parts <= parts and len(steps) == len({*symbols.values()}):
                steady = sorted(steps, key=lambda step: step[0].index)
                last = {
                    step[0]: _last(step[0], later[_STAYS], steps, self._bounds(*step, later[_STAYS])) for step in steady
                }
                if depth == 1 and self._run.precision.no_overflow:
                    held = (p for step in steady for p in self._limits(*step, later[_STAYS], last.keys()))
                    self._known = reduce(t.both, (substitute(p, last) for p in held), self._known)
                return {slot: substitute(later[slot], last) for slot in self._live_at(after) if slot in later}
            names = {slot: (names[slot], later[slot]) for slot in carried}
            varying, parts = varying | spread, parts or now_parts
        raise _NotAFunction

    def _bounds(self, symbol: Atom, first: Value, following: Value, stays: Value) -> tuple[int, int]:
        """An index is shown to remain one, since a later test may set it apart from -1."""
        run, anything = self._run, (symbol.low, symbol.high)
        if anything != _range(32) or span(first)[0] < 0 or span(first)[1] > _LARGEST_INDEX:
            return anything
        leaves = [_is_index(symbol.term), stays, t.negate(_is_index(t.signed(following, 32)))]
        free = [s for s in symbols_of([following]) if run.inputs.may_overflow(s)]
        run.solver.ask_about("an index that a loop carries stays in its range")
        with suppress(NoAnswer):
            if run.solver.example(leaves, quick=True) is None:
                return 0, _LARGEST_INDEX
            limits = [t.at_least(_LARGEST_INDEX, s.term) for s in free if run.keeps_to_small_inputs]
            if limits and run.solver.example(leaves + limits, quick=True) is None:
                raise TooCoarse(Precision(moderate={s.name for s in free}))
        return anything

    def _limits(
        self, symbol: Atom, first: Value, following: Value, stays: Value, carried: Set[Atom]
    ) -> Iterator[Value]:
        """A sum is shown to stay below what the loop compares it with."""
        if (symbol.low, symbol.high) != _range(32) or is_varying(stays):
            return
        tests = (part.args[0] for part in atoms_in([stays]) if part.op == "ge")
        fixed = (
            linear({p: f for p, f in test.parts if carried.isdisjoint(p.symbols)})
            for test in tests
            if isinstance(test, Term)
        )
        self._run.solver.ask_about("a sum that a loop carries stays below its limit")
        for limit in dict.fromkeys(t.scale(part, sign) for part in fixed if part != 0 for sign in (1, -1)):
            holds, exceeds = t.at_least(limit, symbol.term), t.less(limit, t.signed(following, 32))
            if t.at_least(limit, t.signed(first, 32)) == 1:
                with suppress(NoAnswer):
                    if self._run.solver.example([holds, stays, exceeds], quick=True) is None:
                        yield holds

    def _perform(self, nodes: list[Node], values: Values, apart: bool) -> None:
        self._work += len(nodes) + 1
        if self._work > _MOST_NODES:
            raise _NotAFunction
        for node in filter(self._region.nodes.__contains__, nodes):
            if not isinstance(effect := node.effect, Compute | Collective | Access):
                continue
            holds = _predicate(node, values)
            for slot, value in zip(effect.results, self._computed(node, values, apart), strict=False):
                if slot in self._run.program.slice.slots:
                    if value is None or isinstance(value, Partly):
                        raise _NotAFunction
                    values[slot] = self._small(slot, t.select(holds, value, values.get(slot, 0)))

    def _small(self, slot: Slot, value: Value) -> Value:
        """Alike in every run, since no alarm needs to know how the lanes came to their parts of a result."""
        stays = not is_varying(value) or self._run.kernel.origins.may_be_pointer(slot)
        return value if stays else blur_if_large(value, self._run.program.bits(slot), patience=1)

    def _computed(self, node: Node, values: Values, apart: bool) -> Iterable[Value | Partly | None]:
        effect = node.effect
        if isinstance(effect, Compute):
            result = effect.function(*(inputs := [values.get(slot, 0) for slot in effect.inputs]))
            return result if isinstance(result, tuple) else (self._run.as_meant(node, result, inputs),)
        if isinstance(effect, Access):
            address = t.add(values.get(effect.ref.slot, 0), effect.ref.offset)
            return map(partial(self._loaded, effect, address), range(effect.elements))
        assert isinstance(effect, Collective) and effect.function
        if apart:
            raise _NotAFunction
        first, *rest = (values.get(slot, 0) for slot in effect.inputs)
        return effect.function(((1 << WARP) - 1,), WARP, whole(first, 32) if node.name == "shfl.sync" else first, *rest)

    def _loaded(self, read: Access, address: Value, index: int) -> Value | None:
        inputs, address, slot = self._run.inputs, t.add(address, index * read.element), read.results[index]
        if slot not in self._run.program.slice.slots or (read.ref.space == "param" and not isinstance(address, int)):
            return None
        if isinstance(address, int) and read.ref.space == "param":
            value = inputs.parameter(*param_key(address), read.element)
        else:
            value = at_launch(inputs, inputs.memory_of(address), address, read.element)
        return widened(read, value, self._run.program.bits(slot))


def _predicate(node: Node, values: Values) -> Value:
    holds = 1 if node.guard is None else values.get(node.guard, 0)
    return t.negate(holds) if node.negated and node.guard is not None else holds


def _is_index(value: Value) -> Value:
    return t.both(t.at_least(value), t.at_least(_LARGEST_INDEX, value))


def _range(bits: int) -> tuple[int, int]:
    return (0, 1) if bits == 1 else (-1 << bits - 1, (1 << bits - 1) - 1)


def _symbol(name: Hashable, bits: int, varies: bool) -> Atom:
    """If it `varies`, it stands for what all the lanes hold."""
    symbol = atom("local", (), *_range(64 if varies else bits), ("carried", name, varies))
    assert isinstance(symbol, Term)
    return symbol.parts[0][0]


def _held(symbol: Atom, bits: int, varies: bool) -> Value:
    return atom("opaque", (symbol.term, per_thread(range(WARP))), *_range(bits), ("lane", 0)) if varies else symbol.term


def _last(symbol: Atom, stays: Value, steps: set[tuple[Atom, Value, Value]], bounds: tuple[int, int]) -> Value:
    """What a symbol is in the last iteration. Only the slots on which that depends are part of its name."""
    needed, used = {symbol} | symbols_of([stays]), set[tuple[Atom, Value, Value]]()
    while more := {step for step in steps - used if step[0] in needed}:
        used |= more
        needed |= symbols_of(value for _, *terms in more for value in terms)
    outside = [other.term for other in needed - {own for own, _, _ in steps} if not other.args]
    return function_of((symbol, stays, frozenset(used)), outside, *bounds)
