"""Who holds a value that was read from unwritten bytes.

At first any thread may. If that raises an alarm, the registers' stains tell, and the shared bytes to which it has gone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from itertools import repeat, takewhile
from operator import or_
from typing import cast

from fenceproof.analyze.flow import Node
from fenceproof.isa.effects import Access, Slot, Unit
from fenceproof.machine.memory.places import Place
from fenceproof.machine.memory.writers import Wanted
from fenceproof.machine.run import Run
from fenceproof.machine.state.footprints import Token
from fenceproof.machine.state.knowledge import whole_warps
from fenceproof.machine.state.tables import Unwritten
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.disjunctions import any_of, chosen
from fenceproof.terms.rewrite import mask_of, restrict, truth_of_mask
from fenceproof.terms.term import Value, is_concrete, memo

_VALUES_IN_A_STEP = 16  # that count as one, in `Run.work`


def note_read(turn: Turn, threads: int) -> None:
    run, value = turn.run, Unwritten(turn.node, turn.group.cta, None)
    if turn.node in run.precision.stained:
        value = value._replace(threads=run.full)
    elif run.kernel.taint.is_prefetch(turn.node) and not turn.stands_for_many and _first_step(run, turn.node):
        value = value._replace(threads=whole_warps(threads), is_ahead=True)
    turn.state.unwritten[value] = None


def stain_results(turn: Turn, place: Place, whole: Value, of_byte: Callable[[Wanted], Value], lanes: int) -> None:
    """Of a load: byte by byte where its address is known."""
    run, effect = turn.run, turn.node.effect
    if turn.node not in run.precision.stained:
        return
    is_here = t.both(truth_of_mask(lanes, run.threads), turn.guard)
    size = effect.element if type(effect) is Access and not (place.slack or turn.vague_address) else 0
    for index, result in enumerate(turn.node.writes):
        starts = (t.add(place.offsets, index * size + byte) for byte in range(size))
        by_byte = [of_byte(Wanted.byte(run.threads, lanes, start)) for start in starts]
        parts = run.program.slice.stains.bytes_of.get(result, ())
        found = dict(zip(parts, by_byte or repeat(whole), strict=False))
        for slot, stain in (found | {result: any_of(by_byte or [whole])}).items():
            if (own := run.program.stains.get(slot)) is not None:
                turn.values[own] = t.either(turn.values[own], t.both(is_here, stain))
                turn.written.append((own, turn.values[own]))


def stain_of(turn: Turn, registers: Iterable[Slot]) -> Value:
    stains = turn.run.program.stains
    return any_of(turn.values[stains[slot]] for slot in registers if slot in stains)


def may_be_stained(turn: Turn, stain: Value) -> bool:
    if stain == 0:
        return False
    path = turn.path_for("no value from unwritten bytes comes here")
    return path.possible(restrict(t.both(turn.guard, stain), turn.lanes), turn.lanes)


def _changes_tables(run: Run, node: Node) -> bool:
    is_shared = isinstance(node.effect, Access) and node.effect.ref.space.startswith("shared")
    return node in run.program.slice.nodes and (is_shared or node.effect.synchronizes)


def _first_step(run: Run, read: Node) -> Node | None:
    """One that each thread takes whenever it starts an iteration of that read's loop, and before any outlet."""
    early = takewhile(lambda node: node not in run.program.slice.outlets[read], read.block.loops[-1].head.nodes)
    return next((node for node in early if node.guard is None and _changes_tables(run, node)), None)


def follow_prefetches(turn: Turn) -> None:
    """A thread that leaves the loop drops such a value. Once one goes round again, anyone may hold it."""
    values = turn.state.unwritten
    is_sure = turn.guard == 1 and not turn.group.folds and _changes_tables(turn.run, turn.node)
    for value in [value for value in values if value.is_ahead and value.cta == turn.group.cta]:
        assert value.threads
        if value.threads & turn.lanes and turn.node is _first_step(turn.run, value.read):
            del values[value]
            values[Unwritten(value.read, value.cta, None)] = None
        elif is_sure and value.read.block.loops[-1] not in turn.node.block.loops:
            del values[value]
            left = value.threads & turn.run.full & ~turn.lanes
            values |= {value._replace(threads=left): None} if left else {}


def held(turn: Turn, value: Unwritten) -> Value:
    """The condition under which the operands of this step depend on it. 0 if they cannot."""
    if value.threads is None:
        return int(turn.group.cta in turn.run.cluster_ctas(value.cta))
    stains = turn.run.program.slice.stains
    if value.is_ahead or value.cta != turn.group.cta or (found := stain_of(turn, stains.operands(turn.node))) == 0:
        return 0
    return found if turn.node in stains.users(value.read) and may_be_stained(turn, found) else 0


def follow(turn: Turn, place: Place, access: Token, reads: bool) -> None:
    """Into the shared bytes to which it is stored, and out of them again."""
    values, touched = turn.state.unwritten, access.bytes_from(0)
    turn.run.work += len(values) // _VALUES_IN_A_STEP
    followed = [value for value in values if value.threads is not None and not value.is_ahead]
    stored = reduce(or_, (value.stored for value in followed if value.cta == access.region.owner), 0)
    is_relayed = bool(reads and stored & touched) and _relay(turn, place, access, stored)
    is_sure, stored_stain = access.how.writes and access.how.sure and not turn.stands_for_many, cast(Value, 0)
    for value in followed:
        is_at_home = access.region.owner == value.cta
        stain = restrict(held(turn, value), turn.lanes) if access.how.writes else 0
        storing = mask_of(stain, turn.lanes) if is_concrete(stain) else turn.lanes
        is_touched = is_at_home and value.stored & touched
        if (reads and is_touched and not is_relayed) or (storing and (turn.stands_for_many or not is_at_home)):
            moved = Unwritten(value.read, value.cta, None)
        elif storing or is_touched:
            new = _bytes_of(access, storing, turn.vague_address is not None)
            moved = value._replace(stored=value.stored & ~(touched if is_sure else 0) | new)
        else:
            continue
        stored_stain = stain if storing else stored_stain
        del values[value]
        values[moved] = None
    if stored_stain != 0:
        is_whole = not turn.vague_address and sum(size for *_, size in access.pieces()) == touched.bit_count()
        if is_whole and (is_sure or not stored & touched):
            turn.state.stained.append((access, t.both(turn.guard, stored_stain)))
        else:
            turn.state.stained.clear()


def _relay(turn: Turn, place: Place, read: Token, stored: int) -> bool:
    """Whether its results take on the stains of the bytes. Those of earlier rounds hold under any condition."""
    if read.how.writes or read.how.unit != Unit.NONE or not turn.node.writes or read.region.owner != turn.group.cta:
        return False
    turn.run.met.relays.add(turn.node)

    def of_byte(byte: Wanted) -> Value:
        stain: Value = 1
        for is_served, own in byte.of_writers(pair for pair in turn.state.stained if pair[0].region == read.region):
            stain = chosen(is_served, own, stain)
        return t.both(byte.touch(stored), stain)

    stain_results(turn, place, 1, of_byte, read.shape.lanes)
    return turn.node in turn.run.precision.stained


@memo
def _bytes_of(access: Token, threads: int, is_vague: bool) -> int:
    if not threads or is_vague or access.low < 0:
        return threads and access.bytes_from(0)
    found = 0
    for owner, start, size in access.pieces():
        found |= (1 << size) - 1 << start if threads >> owner & 1 else 0
    return found
