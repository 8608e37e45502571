"""Memory fences and proxy fences."""

from __future__ import annotations

from collections.abc import Callable

from fenceproof.interpret import clocks
from fenceproof.interpret.clocks import CLUSTER, GPU, INIT, INIT_FENCED, RELAXED_ROWS, Clock, Rows, View
from fenceproof.interpret.program import Op, Text, decodes
from fenceproof.interpret.state import Machine, Warp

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


@decodes("fence", "membar")
def memory_fence(text: Text) -> Op:
    scope, restricted = text.scope(GPU), any(m.startswith("sync_restrict") for m in text.modifiers)
    if text.has("proxy") and not restricted:
        raise text.unknown()

    def change(machine: Machine, warp: Warp, view: View) -> View:
        near = (clocks.OWN_SHARED, *INIT_ROWS, *_shared_bridges(machine, warp))
        for seen in [] if text.has("release") else filter(None, view.observed[: scope + 1]):
            view = view.acquire(seen.only((*near, clocks.PEER_READ, clocks.PEER_WRITE)) if restricted else seen)
        if text.has("proxy"):
            view = view.knowing(view.clock.carry(clocks.OWN_SHARED, _shared_bridges(machine, warp)))
        if text.has("acquire"):
            return view
        if scope >= CLUSTER:
            view = view.knowing(view.clock.carry(INIT, [INIT_FENCED]))
        return view.release(view.clock.only(near) if restricted else view.clock, scope)

    return fence(change)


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
