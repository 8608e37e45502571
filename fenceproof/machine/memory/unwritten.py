"""Who holds a value that was read from unwritten bytes.

In `x = sums[lane]` and a scan by shuffles, the lanes past the number of warps get no data and give none to the others.
"""

from __future__ import annotations

from functools import lru_cache

from fenceproof.analyze.flow import Node
from fenceproof.isa.effects import Access
from fenceproof.isa.warp import EVERY_LANE, WARP
from fenceproof.machine.run import Run
from fenceproof.machine.state.footprints import Token
from fenceproof.machine.state.knowledge import whole_warps
from fenceproof.machine.state.tables import Unwritten
from fenceproof.machine.turn import Turn
from fenceproof.terms.rewrite import members
from fenceproof.terms.term import memo

_VALUES_IN_A_STEP = 16  # that count as one, in `Run.work`


@lru_cache(maxsize=1 << 10)
def _in_one_warp(threads: int) -> int:
    return sum({1 << thread % WARP for thread in members(threads)})


def note_read(turn: Turn, threads: int) -> None:
    is_ahead = turn.run.kernel.taint.is_prefetch(turn.node) and not turn.stands_for_many
    if is_ahead and _first_step(turn.run, turn.node):
        turn.state.unwritten[Unwritten(turn.node, turn.group.cta, whole_warps(threads), is_ahead=True)] = None
        return
    run = turn.run
    is_followed = turn.node in run.precision.by_lane and run.program.has_one_proxy and not turn.stands_for_many
    is_followed = is_followed and run.kernel.taint.by_lane(turn.node, _in_one_warp(threads)) is not None
    turn.state.unwritten[Unwritten(turn.node, turn.group.cta, threads if is_followed else None)] = None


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


def holders(turn: Turn, value: Unwritten) -> int:
    """The threads of this step whose operands may depend on it."""
    if value.is_ahead:
        return 0
    if value.threads is None:
        return turn.lanes if turn.group.cta in turn.run.cluster_ctas(value.cta) else 0
    users = turn.run.kernel.taint.by_lane(value.read, _in_one_warp(value.threads))
    lanes = users.get(turn.node, 0) if users and turn.group.cta == value.cta else 0
    in_each_warp = lanes * (whole_warps(value.threads) // EVERY_LANE) if lanes else 0
    return turn.lanes & in_each_warp


def follow(turn: Turn, access: Token, reads: bool) -> None:
    """Into the shared bytes to which it is stored. Once those are read, anyone may hold it."""
    values, touched = turn.state.unwritten, access.bytes_from(0)
    turn.run.work += len(values) // _VALUES_IN_A_STEP
    for value in [value for value in values if value.threads is not None and not value.is_ahead]:
        is_at_home = access.region.owner == value.cta
        storing = holders(turn, value) if access.how.writes else 0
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
