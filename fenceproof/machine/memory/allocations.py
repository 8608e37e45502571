"""Allocates and frees tensor memory."""

from __future__ import annotations

from fenceproof.isa.effects import Scope, TmemAllocation
from fenceproof.isa.layouts import TMEM_COLUMNS, TMEM_LANES
from fenceproof.machine.handlers import handles
from fenceproof.machine.memory.accesses import perform
from fenceproof.machine.memory.places import Pieces, Place, resolve, shared_spot
from fenceproof.machine.memory.races import touch
from fenceproof.machine.state.events import Event
from fenceproof.machine.state.footprints import How, Region, thread_shape
from fenceproof.machine.state.knowledge import LANE, WARP
from fenceproof.machine.state.tables import Allocations
from fenceproof.machine.sync.groups import gather_warps, uniform_cases
from fenceproof.machine.turn import Outcome, Turn
from fenceproof.terms.term import memo

_FROM_COLUMN_0 = "tensor memory is allocated from column 0, since shared memory leaves no room for a second CTA"


def pair_of(turn: Turn, pair: bool) -> list[int]:
    run, cta = turn.run, turn.group.cta
    run.met.pairs.add(pair)
    if len(run.met.pairs) > 1:
        turn.undecided("the kernel mixes `cta_group::1` and `cta_group::2`")
    if pair and run.inputs.cluster_size % 2:
        turn.undecided("`cta_group::2` needs a cluster with an even number of CTAs", "[launch]\ncluster = [2, 1, 1]")
    return [cta, cta ^ 1] if pair else [cta]


@memo
def cells_of(lanes: tuple[int, ...], columns: Pieces) -> Pieces:
    return tuple((lane * TMEM_COLUMNS + first, count) for lane in lanes for first, count in columns)


def _peer_has_come(turn: Turn, peer: int) -> bool:
    """The two CTAs of a pair may wait for each other at `alloc` and `dealloc`, so we take it that they do."""
    state, steps = turn.state, turn.run.program.steps
    if state.tmem.get(peer, Allocations()).calls > state.tmem.get(turn.group.cta, Allocations()).calls:
        return True
    effects = [steps[group.pc].effect for group in state.groups if group.cta == peer and group.mask]
    return any(isinstance(effect, TmemAllocation) and effect.ref is not None for effect in effects)


def _marker(turn: Turn, what: int | str, of_peer: bool = False) -> int:
    """For the allocation at a column, for "any" that the permit has served, or for those that were "freed"."""
    return turn.run.tokens.marker(("allocated", turn.group.cta ^ of_peer, what), "allocation")


def _may_precede(turn: Turn, lanes: int, what: int | str, of_peer: bool = False) -> bool:
    threads = lanes << turn.group.cta * turn.run.width
    return turn.state.order.unknown_to(_marker(turn, what, of_peer), threads, any_lane=True) is not None


def _follows_peer(turn: Turn, lanes: int, column: int) -> bool:
    """Whether they know of the other half of a pair's allocation, which is assumed to stand for both."""
    peer = turn.state.tmem.get(turn.group.cta ^ 1, Allocations())
    return bool(peer.calls) and column in dict(peer.live) and not _may_precede(turn, lanes, column, of_peer=True)


def _note(turn: Turn, lanes: int, what: int | str) -> None:
    turn.state.order.add(_marker(turn, what), lanes << turn.group.cta * turn.run.width, LANE | WARP)


def _fail_before_allocation(turn: Turn, message: str, event: Event) -> None:
    fix = "put a barrier between `tcgen05.alloc` and this instruction"
    turn.fail("out-of-bounds", message, event, turn.run.met.allocations[turn.group.cta], fix=fix, reverse=True)


def check_allocated(turn: Turn, lanes: int, column: int) -> None:
    """A kernel that knows where its allocation will start need not read that, and so shows no race."""
    if _may_precede(turn, lanes, column) and not _follows_peer(turn, lanes, column):
        message = f"`{turn.node.name}` can reach tensor memory before it is allocated"
        _fail_before_allocation(turn, message, turn.event("uses its address", lanes))


@handles(TmemAllocation)
def allocation(turn: Turn, effect: TmemAllocation) -> Outcome | None:
    if not gather_warps(turn, whole=True):
        return Outcome.BLOCKED
    state, cta, ctas = turn.state, turn.group.cta, pair_of(turn, effect.pair)
    turn.cover({"alloc": "allocates", "dealloc": "frees"}.get(effect.action, "stops allocating"), "tensor memory")
    if effect.ref is None:
        if _may_precede(turn, turn.lanes, "any"):
            message = "the permit to allocate can be given up before `tcgen05.alloc`"
            _fail_before_allocation(turn, message, turn.event("gives it up"))
        state.order.forget(_marker(turn, "any") | _marker(turn, "freed"))
        state.tmem[cta] = state.tmem.get(cta, Allocations())._replace(last=0)
        return None
    if effect.pair and not _peer_has_come(turn, ctas[1]):
        return Outcome.BLOCKED
    space, address = resolve(turn, effect.ref)
    for warp, (where, count) in uniform_cases(turn, 32, address, turn.unsigned(effect.columns)):
        event = turn.event(f"runs `{turn.node.name}` for {count} columns", warp)
        if effect.action == "dealloc":
            _free(turn, event, ctas, where, count)
        else:
            _allocate(turn, event, shared_spot(turn, effect.ref, space, where, 4, 4)[1], count)
        state.tmem[cta] = state.tmem[cta]._replace(calls=state.tmem[cta].calls + effect.pair)
    if effect.pair:
        turn.run.assume("once a CTA of a pair has allocated tensor memory, so has its peer")
    return None


def _free(turn: Turn, event: Event, ctas: list[int], column: int, count: int) -> None:
    state, cta, warp = turn.state, turn.group.cta, event.lanes
    held = state.tmem.get(cta, Allocations())
    if (column, count) not in held.live:
        turn.fail("out-of-bounds", "`tcgen05.dealloc` names no live allocation", event)
    check_allocated(turn, warp, column)
    # The two deallocations of a pair do not race with each other.
    how = How(True, scope=Scope.CLUSTER if len(ctas) > 1 else Scope.NONE, any_lane=True)
    for owner in ctas:
        shape = thread_shape(0, warp & -warp, cells_of(tuple(range(TMEM_LANES)), ((0, count),)))
        touch(turn, Region("tmem", owner), shape, column, how)
    state.order.forget(_marker(turn, column))
    if held.last:
        _note(turn, warp, "freed")
    state.tmem[cta] = held._replace(live=tuple(other for other in held.live if other != (column, count)))


def _allocate(turn: Turn, event: Event, slot: int, count: int) -> None:
    run, state, cta, warp = turn.run, turn.state, turn.group.cta, event.lanes
    held = state.tmem.get(cta, Allocations())
    if count & count - 1 or not 32 <= count <= held.last:
        message = "`tcgen05.alloc` needs a power of two from 32 up to the previous count, and the permit to allocate"
        turn.fail("out-of-bounds", message, event)
    if count < held.last and _may_precede(turn, warp, "any"):
        _fail_before_allocation(turn, "`tcgen05.alloc` can come before one for more columns", event)
    if _may_precede(turn, warp, "freed"):
        turn.undecided("nothing orders this allocation after an earlier `tcgen05.dealloc`")
    free = [s for s in range(0, TMEM_COLUMNS, count) if all(s + count <= a or a + n <= s for a, n in held.live)]
    if not free:
        turn.fail("deadlock", f"a CTA asks for more than the {TMEM_COLUMNS} columns of tensor memory", event)
    # Not column 0 unless it must be, so that a kernel that ignores the address is found out.
    column = free[0 if run.launch.fills_its_sm else -1]
    if column != free[-1]:
        run.assume(_FROM_COLUMN_0)
    place, threads = Place(Region("shared", cta), slot, warp & -warp), warp << cta * run.width
    token = perform(turn, place, ((0, 4),), How(True, role="control", any_lane=True))
    state.cause.flow(threads, threads, threads, only=token.bit)
    _note(turn, warp, "any")
    _note(turn, warp, column)
    run.assume("each access to tensor memory is meant for the allocation that it lands in")
    state.cells[place.region, token.low] = 4, column
    state.tmem[cta] = Allocations((*held.live, (column, count)), count, held.slots | {token.low}, held.calls)
    run.met.allocations[cta] = event
