"""`wgmma` and `tcgen05`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from operator import or_

import numpy as np

from fenceproof.isa import layouts
from fenceproof.isa.effects import (
    Ref,
    TmemAccess,
    TmemCopy,
    TmemFence,
    TmemMma,
    Unit,
    WarpWait,
    Wgmma,
    WgmmaCommit,
)
from fenceproof.isa.layouts import CHUNK, TMEM_COLUMNS, TMEM_LANES, Descriptor
from fenceproof.isa.table import NotUnderstood
from fenceproof.isa.warp import WARPGROUP
from fenceproof.machine.handlers import handles
from fenceproof.machine.memory.accesses import perform_shape
from fenceproof.machine.memory.allocations import cells_of, check_allocated, pair_of
from fenceproof.machine.memory.places import Pieces, Place, resolve
from fenceproof.machine.memory.races import AFTER_SYNC, BEFORE_SYNC, FED_WGMMA, ISSUED, touch
from fenceproof.machine.naming import name_bytes
from fenceproof.machine.state.events import Violation
from fenceproof.machine.state.footprints import How, Region, Shape, chunk_pieces, thread_shape
from fenceproof.machine.state.knowledge import AGES, LANE, WARP
from fenceproof.machine.state.tables import Allocations
from fenceproof.machine.sync.groups import gather_warps, teams_in, uniform_cases
from fenceproof.machine.sync.optional import meet_in_warps, ordered_here
from fenceproof.machine.turn import Outcome, Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import members
from fenceproof.terms.term import memo

_WGMMA_READ = How(False, "async", Unit.WGMMA, any_lane=True)
_COVERS_GROUP = "wgmma-wait-covers-warpgroup"


@memo
def operand_pieces(descriptor: Descriptor, rows: range, count: int, transposed_element: int) -> Pieces:
    return chunk_pieces(layouts.operand_chunks(descriptor, rows, count, transposed_element), CHUNK)


def _operand(turn: Turn, bits: int, blackwell: bool, rows: range, count: int, transposed_element: int) -> Pieces:
    """Its bytes, which must lie in the variable in which it starts."""
    try:
        descriptor = layouts.descriptor(bits, blackwell)
    except NotUnderstood as error:
        turn.undecided(f"{error} is not supported")
    pieces = operand_pieces(descriptor, rows, count, transposed_element)
    low, high = min(descriptor.start, pieces[0][0]), sum(pieces[-1])
    if not any(home.start <= low and high <= home.start + home.size for home in turn.run.launch.shared):
        message = f"a matrix descriptor of `{turn.node.name}` reaches outside its shared variable"
        event = turn.event(f"reads {name_bytes(turn.run, Region('shared', turn.group.cta), low, high)}")
        turn.fail("out-of-bounds", message, event, fix="check the descriptor's start address and strides")
    return pieces


@memo
def _read_by(*parts: tuple[int, Pieces]) -> Shape:
    """From the bytes that each of some threads reads."""
    rows = [(start, start + size, thread) for thread, pieces in parts for start, size in pieces]
    return Shape(*np.array(rows, dtype=np.int64).T)


def wgmma_shape(
    effect: Wgmma, team: int, a: int, b: int, operand: Callable[[int, bool, range, int, int], Pieces]
) -> Shape:
    def chunks(bits: int, rows: range, count: int, transposed: bool) -> Pieces:
        return operand(bits, False, rows, count, effect.element if transposed else 0)

    shared, parts = chunks(b, range(effect.n), effect.b_chunks, effect.transposed[1]), []
    for warp, leader in enumerate(members(team)[::32]):
        parts.append((leader, shared))
        if effect.a is not None:
            parts.append((leader, chunks(a, range(16 * warp, 16 * warp + 16), 2, effect.transposed[0])))
    return _read_by(*parts)


@handles(Wgmma)
def wgmma(turn: Turn, effect: Wgmma) -> Outcome | None:
    if not gather_warps(turn, WARPGROUP, whole=True):
        return Outcome.BLOCKED
    run, region = turn.run, Region("shared", turn.group.cta)
    for team, (a, b) in uniform_cases(turn, WARPGROUP, turn.unsigned(effect.a, 64), turn.unsigned(effect.b, 64)):
        key = (team, a, b, effect.n, effect.b_chunks, effect.transposed, effect.a is None)
        if (shape := run.memo.operands.get(key)) is None:
            shape = run.memo.operands[key] = wgmma_shape(effect, team, a, b, partial(_operand, turn))
        perform_shape(turn, Place(region, 0, team), shape, 0, _WGMMA_READ)
        if run.model.rulings[_COVERS_GROUP] == "fine":
            # Whoever waits for its group learns that the whole warpgroup came to this issue.
            threads = team << turn.group.cta * run.width
            turn.state.order.flow(threads, run.holder("wgmma", threads, 0), threads)
    if effect.fed:
        turn.state.cause.derive(FED_WGMMA, run.tokens["feeds"], turn.threads, flight=Unit.WGMMA * AGES)
    if run.program.slice.slots.intersection(effect.results):
        turn.write_unknown(effect.results)
    return None


@handles(WgmmaCommit)
def commit(turn: Turn, effect: WgmmaCommit) -> Outcome | None:
    if not gather_warps(turn, WARPGROUP, whole=True):
        return Outcome.BLOCKED
    run, state, oldest = turn.run, turn.state, turn.run.kernel.oldest_groups[Unit.WGMMA]
    turn.cover("commits a group")
    state.cause.commit(Unit.WGMMA, turn.threads, oldest)
    state.order.meet(turn.threads)
    for team in teams_in(turn.lanes, WARPGROUP) if run.model.rulings[_COVERS_GROUP] == "fine" else ():
        threads = team << turn.group.cta * run.width
        for age in reversed(range(oldest)):
            state.order.hand_over(run.holder("wgmma", threads, age), run.holder("wgmma", threads, age + 1))
    return None


@handles(WarpWait)
def wait(turn: Turn, effect: WarpWait) -> Outcome | None:
    run, state, is_wgmma = turn.run, turn.state, effect.unit == Unit.WGMMA
    if not gather_warps(turn, WARPGROUP if is_wgmma else 32, whole=True):
        return Outcome.BLOCKED
    turn.cover("waits for its groups")
    turn.record(f"runs `{turn.node.name}`" + (f" {effect.pending}" if is_wgmma else ""))
    if not (is_wgmma and run.allows(_COVERS_GROUP)):
        table = state.cause if is_wgmma else state.order
        table.complete(effect.unit, turn.threads, effect.pending, LANE | WARP, only=ordered_here(turn))
        return None
    for team in teams_in(turn.lanes, WARPGROUP):
        threads, ages = (
            team << turn.group.cta * run.width,
            range(effect.pending + 1, run.kernel.oldest_groups[Unit.WGMMA] + 1),
        )
        state.cause.complete(Unit.WGMMA, threads, effect.pending, 0, threads)
        state.order.hand_over(sum(run.holder("wgmma", threads, age) for age in ages), threads)
    return None


def _touch_tmem(
    turn: Turn, cta: int, threads: int, address: int, lanes: tuple[int, ...], columns: Pieces, how: How
) -> None:
    lane, column = address >> 16, address & 0xFFFF
    live = turn.state.tmem.get(turn.group.cta, Allocations()).live  # a pair allocates the same columns in both
    for first, count in columns:
        homes = [start for start, size in live if start <= column + first and column + first + count <= start + size]
        if lane + lanes[-1] >= TMEM_LANES or not homes:
            event = turn.event(f"accesses columns {column + first}..{column + first + count} from lane {lane}", threads)
            turn.fail("out-of-bounds", f"`{turn.node.name}` reaches tensor memory outside every live allocation", event)
        check_allocated(turn, threads, homes[0])
    shape = thread_shape(0, threads, cells_of(lanes, columns))
    token = touch(turn, Region("tmem", cta), shape, lane * TMEM_COLUMNS + column, how)
    if how.unit == Unit.TC_PIPE:
        turn.state.order.add(token.bit, token.lanes, variant=ISSUED)
        if threads & threads - 1 and how.writes:
            message = f"several threads run one `{turn.node.name}`, and each writes the same tensor memory"
            turn.fail(
                "data-race",
                message,
                turn.event("each start an operation", threads),
                fix="let one elected thread issue it",
            )


def _complete_sources(turn: Turn) -> None:
    """The loads from which a store's data are computed have ended when it starts."""
    run, order, consumers = turn.run, turn.state.order, turn.run.kernel.taint.consumers
    flying = reduce(
        or_,
        (fact.tokens for fact in order.facts if fact.flight // AGES == Unit.TC_LOAD and fact.lanes & turn.threads),
        0,
    )
    done = sum(old.bit for old in run.tokens.each(flying) if old.how.maker and turn.node in consumers(old.how.maker))
    if (done := done & ordered_here(turn)) and run.allows("matrix-store-after-load"):
        order.complete(Unit.TC_LOAD, turn.threads, -1, LANE | WARP, only=done)


def _disown_loads(turn: Turn) -> None:
    """A load runs again, so its registers no longer stand for what it still has in flight."""
    tokens, order = turn.run.tokens, turn.state.order
    flying = reduce(or_, (fact.tokens for fact in order.facts if fact.flight and fact.lanes & turn.threads), 0)
    for old in tokens.each(flying & tokens[turn.node]):
        new = tokens.access(old.region, old.shape, old.base, old.how._replace(maker=None), old.cta)
        new.nodes |= old.nodes
        order.rename({old.bit: new.bit})


@handles(TmemAccess)
def tmem_access(turn: Turn, effect: TmemAccess) -> Outcome | None:
    if not gather_warps(turn, whole=True):
        return Outcome.BLOCKED
    stores = turn.node.name == "tcgen05.st"
    how = How(stores, unit=Unit.TC_STORE if stores else Unit.TC_LOAD, sure=turn.guard == 1, any_lane=True)
    warps = uniform_cases(turn, 32, resolve(turn, effect.ref)[1])
    if stores:
        _complete_sources(turn)
    else:
        _disown_loads(turn)
        how = how._replace(maker=turn.node)
    for warp, (address,) in warps:
        own = members(warp)[0] % WARPGROUP
        if own and address >> 16 < 32:
            message = f"a warp names lane {address >> 16} of tensor memory, but may only reach {own} to {own + 31}"
            event, fix = turn.event(f"accesses lane {address >> 16}", warp), "add 32 * (warp % 4) to the address's lane"
            turn.report(Violation("out-of-bounds", message, (event,), fix=fix, rule="tensor-memory-lane-zero"))
            address += own << 16
        if not own <= address >> 16 <= own + 32 - effect.lanes:
            message = f"a warp may only reach lanes {own} to {own + 31} of tensor memory"
            turn.fail("out-of-bounds", message, turn.event(f"accesses lane {address >> 16}", warp))
        _touch_tmem(turn, turn.group.cta, warp & -warp, address, tuple(range(effect.lanes)), effect.columns, how)
    meet_in_warps(turn, turn.state.order, turn.threads)
    turn.write_unknown(effect.results)
    return None


def _read_operands(turn: Turn, ctas: list[int], lanes: int, operands: tuple[tuple[int, int, int, int], ...]) -> None:
    """Each operand is a descriptor, its rows, its chunks along K, and its element's bytes if it is transposed."""
    if (shape := turn.run.memo.operands.get((lanes, operands))) is None:
        parts = [_operand(turn, bits, True, range(rows), *rest) for bits, rows, *rest in operands]
        shape = _read_by(*product(members(lanes), parts))
        turn.run.memo.operands[lanes, operands] = shape
    for cta in ctas:
        perform_shape(turn, Place(Region("shared", cta), 0, lanes), shape, 0, How(False, "async", Unit.TC_PIPE))


@handles(TmemMma)
def tmem_mma(turn: Turn, effect: TmemMma) -> None:
    ctas, element = pair_of(turn, effect.pair), layouts.MMA_ELEMENT_BYTES.get(effect.kind, 1)
    sparse, scaled = effect.sparsity is not None, bool(effect.scales)
    left = resolve(turn, effect.a)[1] if isinstance(effect.a, Ref) else turn.unsigned(effect.a, 64)
    decisive = t.unsigned(t.bit_and(turn.values[effect.descriptor], layouts.decisive_bits(scaled), 32), 32)
    # The top bits of a scale's address choose a byte of its cells.
    extras = [t.unsigned(resolve(turn, ref)[1], 30) for ref in filter(None, (*effect.scales, effect.sparsity))]
    operands = resolve(turn, effect.d)[1], left, turn.unsigned(effect.b, 64), decisive, *extras
    for lanes, (d, a, b, bits, *addresses) in turn.cases(*operands):
        try:
            shape = layouts.mma_shape(bits, sparse, scaled)
            rows, columns = layouts.accumulator_cells(shape, effect.pair, effect.weight_stationary)
        except NotUnderstood as error:
            turn.undecided(f"{error} is not supported")
        shared = [(b, shape.n // len(ctas), 4 if sparse else 2, element * shape.b_transposed)]
        if not isinstance(effect.a, Ref):
            shared.append((a, shape.m // len(ctas), 2, element * shape.a_transposed))
        _read_operands(turn, ctas, lanes, tuple(shared))
        reads = [(a, rows, 8)] if isinstance(effect.a, Ref) else []
        if addresses:
            turn.run.assume("scales take a column for every 32 rows, and sparse metadata two, in all lanes")
            widths = [-(-n // 32) for n in (shape.m // len(ctas), shape.n) if scaled] + [2] * sparse
            reads += [(at, tuple(range(TMEM_LANES)), width) for at, width in zip(addresses, widths, strict=True)]
        role = f"{effect.kind} {shape.m} {shape.n}"
        for cta in ctas:
            for address, cells, width in reads:
                _touch_tmem(turn, cta, lanes, address, cells, ((0, width),), How(False, unit=Unit.TC_PIPE, role=role))
            _touch_tmem(turn, cta, lanes, d, rows, ((0, columns),), How(True, unit=Unit.TC_PIPE, role=role))


@handles(TmemCopy)
def tmem_copy(turn: Turn, effect: TmemCopy) -> None:
    ctas, rows = pair_of(turn, effect.pair), tuple(range(4 if effect.rows == 4 else TMEM_LANES))
    for lanes, (target, source) in turn.cases(resolve(turn, effect.target)[1], turn.unsigned(effect.source, 64)):
        _read_operands(turn, ctas, lanes, ((source, effect.rows, effect.row_bytes // CHUNK, 0),))
        for cta in ctas:
            _touch_tmem(
                turn, cta, lanes, target, rows, ((0, effect.row_bytes // 4),), How(True, unit=Unit.TC_PIPE, role="cp")
            )


@handles(TmemFence)
def thread_fence(turn: Turn, effect: TmemFence) -> None:
    turn.cover("fences")
    if turn.run.model.rulings["tcgen05-fence-missing"] != "fine" and turn.guard == 1:
        source, variant = (None, BEFORE_SYNC) if effect.before else (BEFORE_SYNC, AFTER_SYNC)
        turn.cross(turn.state.order, variant, turn.run.tokens["tmem"], turn.threads, source)
