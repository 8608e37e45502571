"""Who holds a value that was read from unwritten bytes.

In `x = sums[lane]` and a scan by shuffles, the lanes past the number of warps get no data and give none to the others.
"""

from __future__ import annotations

from functools import lru_cache

from fenceproof.isa.warp import WARP
from fenceproof.machine.state.footprints import Token
from fenceproof.machine.state.knowledge import whole_warps
from fenceproof.machine.state.tables import Unwritten
from fenceproof.machine.turn import Turn
from fenceproof.terms.rewrite import members


@lru_cache(maxsize=1 << 10)
def _in_one_warp(threads: int) -> int:
    return sum({1 << thread % WARP for thread in members(threads)})


def note_read(turn: Turn, threads: int) -> None:
    run = turn.run
    is_followed = turn.node in run.precision.by_lane and run.program.has_one_proxy and not turn.stands_for_many
    is_followed = is_followed and run.kernel.taint.by_lane(turn.node, _in_one_warp(threads)) is not None
    turn.state.unwritten[Unwritten(turn.node, turn.group.cta, threads if is_followed else None)] = None


def holders(turn: Turn, value: Unwritten) -> int:
    """The threads of this step whose operands may depend on it."""
    if value.threads is None:
        return turn.lanes if turn.group.cta in turn.run.cluster_ctas(value.cta) else 0
    users = turn.run.kernel.taint.by_lane(value.read, _in_one_warp(value.threads))
    lanes = users.get(turn.node, 0) if users and turn.group.cta == value.cta else 0
    threads = members(turn.lanes & whole_warps(value.threads)) if lanes else ()
    return sum(1 << thread for thread in threads if lanes >> thread % WARP & 1)


def follow(turn: Turn, access: Token, reads: bool) -> None:
    """Into the shared bytes to which it is stored. Once those are read, anyone may hold it."""
    values = turn.state.unwritten
    for value in [value for value in values if value.threads is not None]:
        is_at_home = access.region.owner == value.cta
        storing = holders(turn, value) if access.how.writes else 0
        touched = access.bytes_from(0) if is_at_home else 0
        if (reads and value.stored & touched) or (storing and (turn.stands_for_many or not is_at_home)):
            moved = Unwritten(value.read, value.cta, None)
        else:
            replaced = touched if access.how.writes and access.how.sure and not turn.stands_for_many else 0
            moved = value._replace(stored=value.stored & ~replaced | _bytes_of(turn, access, storing))
        del values[value]
        values[moved] = None


def _bytes_of(turn: Turn, access: Token, threads: int) -> int:
    if not threads or turn.vague_address or access.low < 0:
        return threads and access.bytes_from(0)
    found = 0
    for owner, start, size in access.pieces():
        found |= (1 << size) - 1 << start if threads >> owner & 1 else 0
    return found
