"""Warps, or tiles of them, that may or may not run some code, as their data say. All run it under a guard.

What synchronizes there orders only the accesses that it is bound to follow, since it runs whenever those do.
"""

from __future__ import annotations

from functools import reduce
from operator import or_

from fenceproof.analyze import Precision
from fenceproof.analyze.program import Branch
from fenceproof.isa.effects import Collective, Unit
from fenceproof.isa.warp import WARP
from fenceproof.machine.state.events import TooCoarse
from fenceproof.machine.state.footprints import Token
from fenceproof.machine.state.knowledge import Knowledge
from fenceproof.machine.sync.groups import is_whole, live_lanes
from fenceproof.machine.turn import Turn
from fenceproof.terms.blur import agreeing_threads
from fenceproof.terms.rewrite import partition, restrict
from fenceproof.terms.term import Value, is_data, is_varying, per_thread

_TILES = (32, 16, 8, 4, 2, 1)


def tile_of(condition: Value, lanes: int) -> int:
    """The size of the largest tiles of a warp that these lanes fill, and within which they agree on a condition."""
    classes = partition(agreeing_threads(condition), lanes).values()
    return next(size for size in _TILES if all(is_whole(alike, size) for alike in classes))


def splits_no_warp(condition: Value, lanes: int) -> bool:
    return tile_of(condition, lanes) == WARP


def is_up_to_each_team(turn: Turn, condition: Value, effect: Branch) -> bool:
    """Whether to fork on it would give a path for each set of warps, or of their tiles."""
    mask = turn.group.mask
    if effect.has_tiles and is_varying(condition):
        return tile_of(condition, mask) > 1
    if not (is_data(condition) or (is_varying(condition) and turn.run.program.is_synchronous)):
        return False
    has_others = is_varying(condition) or mask != live_lanes(turn.run, turn.state, turn.group.cta)
    return has_others and splits_no_warp(condition, mask)


def _keeps_to_tiles(turn: Turn, size: int) -> bool:
    """Whether each lane of a collective names just the lanes of some tile around it, no larger than that."""
    effect = turn.step.effect
    if not isinstance(effect, Collective) or effect.members is None:
        return False
    masks, threads = restrict(turn.unsigned(effect.members), turn.lanes), range(turn.run.threads)
    tiles = (per_thread([(1 << own) - 1 << i % WARP - i % own for i in threads]) for own in _TILES if own <= size)
    return any(masks == restrict(tile, turn.lanes) for tile in tiles)


def keep_to_whole_teams(turn: Turn) -> None:
    size = min(tile_of(1, turn.group.mask), tile_of(turn.guard, turn.lanes))
    if size < WARP and not _keeps_to_tiles(turn, size):
        raise TooCoarse(Precision(exact={turn.node}))
    if turn.guard != 1:
        turn.run.blame.optional.add(turn.node)


def ordered_here(turn: Turn) -> int:
    """The tokens that the step can order."""
    if turn.guard == 1:
        return -1
    return reduce(or_, (turn.run.tokens[node] for node in turn.run.program.followed.get(turn.node, ())), 0)


def follows_warp_barrier(turn: Turn, earlier: Token) -> bool:
    """Whether the step's warps have met since they made that access, although the barrier ran under a guard."""
    if not (turn.group.folds and is_whole(turn.group.mask, WARP)):
        return False
    last, turn.entangled = turn.run.kernel.last_warp_barriers, True  # more instructions may come to make that token
    return earlier.how.unit == Unit.NONE and all(last[node].isdisjoint(last[turn.node]) for node in earlier.nodes)


def meet_in_warps(turn: Turn, table: Knowledge, threads: int) -> None:
    if turn.guard == 1:
        table.meet(threads)
    else:
        table.share_in_warps(threads, ordered_here(turn))


def meet_in_teams(turn: Turn, table: Knowledge, teams: list[int]) -> None:
    """Under a guard, each lane tells only of its own accesses."""
    for team in teams:
        table.flow(team if turn.guard == 1 else 0, team, team, only=ordered_here(turn))
