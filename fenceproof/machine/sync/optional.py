"""Warps that may or may not run some code, as their data say. All run it at once, under a guard.

What synchronizes there orders only the accesses that it is bound to follow, since it runs whenever those do.
"""

from __future__ import annotations

from functools import reduce
from operator import or_

from fenceproof.analyze import Precision
from fenceproof.machine.state.events import TooCoarse
from fenceproof.machine.state.knowledge import Knowledge, whole_warps
from fenceproof.machine.sync.groups import live_lanes
from fenceproof.machine.turn import Turn
from fenceproof.terms.blur import agreeing_threads
from fenceproof.terms.rewrite import partition
from fenceproof.terms.term import Value, is_data, is_varying


def splits_no_warp(condition: Value, lanes: int) -> bool:
    return all(whole_warps(alike) == alike for alike in partition(agreeing_threads(condition), lanes).values())


def is_up_to_each_warp(turn: Turn, condition: Value) -> bool:
    """Whether to fork on it would give a path for each set of warps."""
    mask = turn.group.mask
    has_others = is_varying(condition) or mask != live_lanes(turn.run, turn.state, turn.group.cta)
    return has_others and is_data(condition) and splits_no_warp(condition, mask)


def keep_to_whole_warps(turn: Turn) -> None:
    if not (splits_no_warp(1, turn.group.mask) and splits_no_warp(turn.guard, turn.lanes)):
        raise TooCoarse(Precision(exact={turn.node}))
    if turn.guard != 1:
        turn.run.blame.optional.add(turn.node)


def ordered_here(turn: Turn) -> int:
    """The tokens that the step can order."""
    if turn.guard == 1:
        return -1
    return reduce(or_, (turn.run.tokens[node] for node in turn.run.program.followed.get(turn.node, ())), 0)


def meet_in_warps(turn: Turn, table: Knowledge, threads: int) -> None:
    if turn.guard == 1:
        table.meet(threads)
    else:
        table.share_in_warps(threads, ordered_here(turn))
