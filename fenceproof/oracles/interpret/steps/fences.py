"""Memory fences and proxy fences."""

from __future__ import annotations

from collections.abc import Callable

from fenceproof.oracles.interpret import clocks
from fenceproof.oracles.interpret.clocks import CLUSTER, GPU, INIT, INIT_FENCED, RELAXED_ROWS, Clock, Mark, Rows, View
from fenceproof.oracles.interpret.program import Op, Text, decodes
from fenceproof.oracles.interpret.state import Machine, Release, Warp

INIT_ROWS = (INIT, clocks.INIT_IF_RELEASED, INIT_FENCED)


def fence(change: Callable[[Machine, Warp, View], View]) -> Op:
    """`change` gets each view with the lanes' own past written out."""

    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        time = warp.tick(lanes)
        warp.update(lanes, lambda view: change(machine, warp, view.knowing(warp.settled(view, time))))
        return lanes

    return Op(run=run)


def released_by(
    warp: Warp, lanes: int, time: int, scope: int | None, distance: int, rows: Rows = RELAXED_ROWS
) -> Clock:
    """What an arrival of `lanes` carries over `distance`. `scope` is that of its own release, if it is one."""
    message = warp.publish(lanes, time)
    if scope is not None and scope >= distance:
        return message.carry(INIT, [INIT_FENCED]) if scope >= CLUSTER else message
    message = message.only(rows)
    for held, view in warp.viewers(lanes):
        if fenced := view.released[distance]:
            message = message.join(fenced.publish(warp.first, held, 0, warp.copies))
    return message


def _shared_bridges(machine: Machine, warp: Warp) -> Rows:
    return tuple(map(clocks.shared_bridge, machine.world.cluster_of(warp.cta)))


def _after_forced_fences(machine: Machine, warp: Warp, view: View, scope: int) -> View:
    """Two `fence.sc` may be ordered either way, unless one way would make a read precede the write that it saw."""
    for mark, other in machine.sc_fences.items():
        if not other.author or min(scope, other.scope) < machine.world.distance(warp.cta, other.cta):
            continue
        if machine.history is not None:
            row = clocks.BEFORE_EARLIER_SC
            view = view.acquire(other.message().carry(clocks.GLOBAL_WRITE, [row]).only((row,)))
        forced = mark.lanes & ~view.clock.unseen(clocks.BEFORE_A_READ_VALUE, mark.first, mark.lanes, mark.time)
        new = forced and view.clock.unseen(clocks.GLOBAL_WRITE, mark.first, forced, mark.time)
        if new:
            view = view.acquire(other.clock.publish(mark.first, new, *other.author[2:]))
    return view


@decodes("fence", "membar")
def memory_fence(text: Text) -> Op:
    scope, restricted = text.scope(GPU), any(m.startswith("sync_restrict") for m in text.modifiers)
    is_sc = text.has("sc") or text.name == "membar"
    if text.has("proxy") and not restricted:
        raise text.unknown()

    def change(machine: Machine, warp: Warp, view: View) -> View:
        near = (clocks.OWN_SHARED, *INIT_ROWS, *_shared_bridges(machine, warp))
        for seen in [] if text.has("release") else filter(None, view.observed[: scope + 1]):
            view = view.acquire(seen.only((*near, clocks.PEER_READ, clocks.PEER_WRITE)) if restricted else seen)
        if is_sc:
            view = _after_forced_fences(machine, warp, view, scope)
        if text.has("proxy"):
            view = view.knowing(view.clock.carry(clocks.OWN_SHARED, _shared_bridges(machine, warp)))
        if text.has("acquire"):
            return view
        if scope >= CLUSTER:
            view = view.knowing(view.clock.carry(INIT, [INIT_FENCED]))
        return view.release(view.clock.only(near) if restricted else view.clock, scope)

    op = fence(change)

    def run_and_note(machine: Machine, warp: Warp, lanes: int) -> int:
        assert op.run
        time = warp.now(lanes)
        op.run(machine, warp, lanes)
        for held, view in warp.viewers(lanes):
            release = Release(warp.cta, scope, view.clock, (warp.first, held, time, warp.copies))
            machine.sc_fences[Mark(warp.first, held, time, text.instruction)] = release
        return lanes

    return Op(run=run_and_note) if is_sc else op


@decodes("fence.mbarrier_init")
def init_fence(text: Text) -> Op:
    def change(machine: Machine, warp: Warp, view: View) -> View:
        own = view.clock.only_private().carry(INIT, [INIT_FENCED]).only(INIT_ROWS)
        return view.acquire(own).release(own, CLUSTER)

    return fence(change)


@decodes("fence.proxy.async", "membar.proxy.async")
def async_fence(text: Text) -> Op:
    def change(machine: Machine, warp: Warp, view: View) -> View:
        spaces, clock = machine.world.model.spaces_bridged(text.instruction.opcode, "async"), view.clock
        for cta in machine.world.cluster_of(warp.cta):
            if ("shared::cta" if cta == warp.cta else "shared::cluster") in spaces:
                clock = clock.carry(clocks.OWN_SHARED, [clocks.shared_bridge(cta)])
        if "global" in spaces:
            clock = clock.carry(clocks.GLOBAL_READ, [clocks.global_bridge(warp.cta)])
        return view.knowing(clock)

    return fence(change)
