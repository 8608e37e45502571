"""The accesses of whole matrices by a warp: `ldmatrix`, `stmatrix`, `wmma.load` and `wmma.store`."""

from __future__ import annotations

from functools import partial

import numpy as np

from fenceproof.isa.effects import MatrixAccess, TileAccess
from fenceproof.isa.layouts import matrix_pieces
from fenceproof.isa.warp import WARP, warps_of
from fenceproof.machine.handlers import handles
from fenceproof.machine.memory.accesses import perform, perform_shape
from fenceproof.machine.memory.agreement import same_values
from fenceproof.machine.memory.places import (
    Place,
    check_alignment,
    global_memory,
    global_places,
    require,
    resolve,
    shared_places,
)
from fenceproof.machine.memory.races import SameValues, agrees_with_itself
from fenceproof.machine.state.footprints import How, Pairs, Shape, Token
from fenceproof.machine.state.knowledge import whole_warps
from fenceproof.machine.sync.groups import gather_warps
from fenceproof.machine.sync.optional import meet_in_warps
from fenceproof.machine.turn import Outcome, Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import members, restrict, shuffled
from fenceproof.terms.term import Value, memo, per_thread, thread_values


@memo
def _matrix_shape(offsets: Value, lanes: int, rows: int, layout: str) -> Shape:
    """Each piece belongs to the lane that holds its data, not to the one that gave its row's address."""
    holders, givers, within, size = matrix_pieces(rows, layout)
    firsts = np.array([members(warp)[0] for warp in warps_of(lanes)], dtype=np.int64)[:, None]
    starts = (np.array(thread_values(offsets, lanes.bit_length()), dtype=np.int64)[firsts + givers] + within).ravel()
    return Shape(starts, starts + size, (firsts + holders).ravel())


def _same_fragments(
    turn: Turn, effect: MatrixAccess, place: Place, new: Token, old: Token | None, pairs: Pairs
) -> bool:
    """Compares what colliding lanes of one `stmatrix` hold, piece by piece."""
    if old is not None:
        return False
    _, givers, within, size = matrix_pieces(effect.rows, effect.layout)
    threads, rows, pieces = range(turn.run.threads), thread_values(place.offsets, turn.run.width), []
    for index, first in enumerate(range(0, len(givers), WARP)):
        half, register = divmod(index, len(effect.values))
        offsets = [rows[i - i % WARP + givers[first + i % WARP]] + int(within[first + i % WARP]) for i in threads]
        pieces.append((per_thread(offsets), t.div(turn.values[effect.values[register]], 1 << 16 * half)))
    return same_values(turn, place.region, size, pieces, new, old, pairs)


def _disown_loads(turn: Turn) -> None:
    """A load runs again, so its registers no longer stand for what it has read before."""
    tokens, cause = turn.run.tokens, turn.state.cause
    for old in tokens.each(cause.tokens() & tokens[turn.node]):
        if old.lanes & turn.threads:
            new = tokens.access(old.region, old.shape, old.base, old.how._replace(maker=None), old.cta)
            new.nodes |= old.nodes
            cause.rename({old.bit: new.bit})


@handles(MatrixAccess)
def matrix_access(turn: Turn, effect: MatrixAccess) -> Outcome | None:
    if not gather_warps(turn, whole=True):
        return Outcome.BLOCKED
    run, warps = turn.run, turn.lanes
    turn.lanes = sum(warp & (1 << effect.rows + members(warp)[0]) - 1 for warp in warps_of(warps))
    space, address = resolve(turn, effect.ref)
    address = turn.concrete(address)
    (place,) = shared_places(turn, effect.ref, "shared::cta" if space.startswith("shared") else space, address, 16, 16)
    agree: SameValues | None = partial(_same_fragments, turn, effect, place)
    if effect.layout == "shared":
        agree = None if place.shape(((0, 16),))[0].collides else agrees_with_itself
    turn.lanes, base = warps, place.offsets if isinstance(place.offsets, int) else place.offsets.const
    shape = _matrix_shape(t.add(place.offsets, -base), warps, effect.rows, effect.layout)
    role = "feeds" if turn.node in run.kernel.wgmma_feeders else ""
    meet_in_warps(turn, turn.state.order, turn.threads)
    maker = turn.node if effect.results and run.kernel.stores_matrices else None
    if maker:
        _disown_loads(turn)
    perform_shape(turn, place, shape, base, How(not effect.results, role=role, maker=maker), same_values=agree)
    turn.write_unknown(effect.results)
    return None


def _within_warps(new: Token, old: Token | None, pairs: Pairs) -> bool:
    return old is None and all(whole_warps(xs | ys).bit_count() == WARP for xs, ys in pairs)


@handles(TileAccess)
def tile_access(turn: Turn, effect: TileAccess) -> Outcome | None:
    """Which lane holds which element is not stated, so every row belongs to all of them."""
    if not gather_warps(turn, whole=True):
        return Outcome.BLOCKED
    everyone, how = turn.lanes, How(effect.writes, role="tile")
    space, address = resolve(turn, effect.ref)
    found = global_memory(turn, effect.ref, address) if space == "global" else None
    planned = []
    for operand in (address, turn.unsigned(effect.stride)) if space != "global" else ():
        first = shuffled(operand, tuple(thread - thread % WARP for thread in range(turn.run.threads)))
        if (thread := require(turn, restrict(t.equal(operand, first), turn.lanes))) is not None:
            message = f"the threads that run one `{turn.node.name}` give it different operands"
            turn.fail("divergence", message, turn.event("disagrees with its warp", 1 << thread))
    for lanes, (stride,) in turn.cases(turn.unsigned(effect.stride)) if found or space != "global" else ():
        pitch = stride * effect.bits // 8
        pieces = tuple((row * pitch, effect.element) for row in range(effect.rows))
        turn.lanes = lanes
        check_alignment(turn, pitch, min(effect.element, 16), "stride in bytes")
        if effect.writes and pitch < effect.element:
            turn.fail("data-race", "the rows of a stored tile overlap", turn.event(f"gives a stride of {pitch} bytes"))
        if found:
            places = global_places(turn, *found, pieces, 16, how)
        else:
            places = shared_places(turn, effect.ref, space, turn.concrete(address), pieces[-1][0] + effect.element, 16)
        planned += [(place, pieces) for place in places]
    if not planned and not found:
        turn.run.notes.unchecked.add(turn.node)
    turn.lanes = everyone
    meet_in_warps(turn, turn.state.order, turn.threads)
    for place, pieces in planned:
        perform(turn, place, pieces, how, same_values=_within_warps)
    turn.write_unknown(effect.results)
    return None
