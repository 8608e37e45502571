"""Who holds a value that was read from unwritten bytes.

At first any thread may. If that raises an alarm, the registers' stains tell, and the shared bytes to which it has gone.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import cast

from fenceproof.analyze.flow import Node
from fenceproof.isa.effects import Access, Slot
from fenceproof.machine.run import Run
from fenceproof.machine.state.footprints import Token
from fenceproof.machine.state.knowledge import whole_warps
from fenceproof.machine.state.tables import Unwritten
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import mask_of, restrict, truth_of_mask
from fenceproof.terms.term import Value, is_concrete, memo

_VALUES_IN_A_STEP = 16  # that count as one, in `Run.work`


def note_read(turn: Turn, threads: int, lacking: Value) -> None:
    run, value = turn.run, Unwritten(turn.node, turn.group.cta, None)
    if turn.node in run.precision.stained:
        value, lacking = value._replace(threads=run.full), t.both(truth_of_mask(threads, run.threads), lacking)
        for slot in (run.program.stains[result] for result in turn.node.writes if result):
            turn.values[slot] = t.either(turn.values[slot], lacking)
            turn.written.append((slot, turn.values[slot]))
    elif run.kernel.taint.is_prefetch(turn.node) and not turn.stands_for_many and _first_step(run, turn.node):
        value = value._replace(threads=whole_warps(threads), is_ahead=True)
    turn.state.unwritten[value] = None


def stain_of(turn: Turn, registers: Iterable[Slot]) -> Value:
    stains = turn.run.program.stains
    return reduce(t.either, (turn.values[stains[slot]] for slot in registers if slot in stains), cast(Value, 0))


def may_be_stained(turn: Turn, stain: Value) -> bool:
    if stain == 0:
        return False
    path = turn.path_for("no value from unwritten bytes comes here")
    return path.possible(restrict(t.both(turn.guard, stain), turn.lanes), turn.lanes)


def _changes_tables(run: Run, node: Node) -> bool:
    is_shared = isinstance(node.effect, Access) and node.effect.ref.space.startswith("shared")
    return node in run.program.slice.nodes and (is_shared or node.effect.synchronizes)


def _first_step(run: Run, read: Node) -> Node | None:
    """One that each thread takes whenever it starts an iteration of that read's loop."""
    return next((n for n in read.block.loops[-1].head.nodes if n.guard is None and _changes_tables(run, n)), None)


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


def follow(turn: Turn, access: Token, reads: bool) -> None:
    """Into the shared bytes to which it is stored. Once those are read, anyone may hold it."""
    values, touched = turn.state.unwritten, access.bytes_from(0)
    turn.run.work += len(values) // _VALUES_IN_A_STEP
    for value in [value for value in values if value.threads is not None and not value.is_ahead]:
        is_at_home = access.region.owner == value.cta
        stain = restrict(held(turn, value), turn.lanes) if access.how.writes else 0
        storing = mask_of(stain, turn.lanes) if is_concrete(stain) else turn.lanes
        is_touched = is_at_home and value.stored & touched
        if not (storing or is_touched):
            continue
        if (reads and is_touched) or (storing and (turn.stands_for_many or not is_at_home)):
            moved = Unwritten(value.read, value.cta, None)
        else:
            replaced = touched if access.how.writes and access.how.sure and not turn.stands_for_many else 0
            moved = value._replace(
                stored=value.stored & ~replaced | _bytes_of(access, storing, turn.vague_address is not None)
            )
        del values[value]
        values[moved] = None


@memo
def _bytes_of(access: Token, threads: int, is_vague: bool) -> int:
    if not threads or is_vague or access.low < 0:
        return threads and access.bytes_from(0)
    found = 0
    for owner, start, size in access.pieces():
        found |= (1 << size) - 1 << start if threads >> owner & 1 else 0
    return found
