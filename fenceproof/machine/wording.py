"""How accesses and races read in a report."""

from __future__ import annotations

import numpy as np

from fenceproof.isa.effects import Unit
from fenceproof.machine.naming import name_bytes, name_variable
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import Event, Violation
from fenceproof.machine.state.footprints import Token
from fenceproof.terms.rewrite import members

NOT_WAITED_FOR = (
    "nothing tells the later access that the asynchronous operation is complete; barriers and fences do not"
)
_WAITS = {
    Unit.CP_ASYNC: "`cp.async.wait_group` in the thread that issued it",
    Unit.BULK_READ: "`cp.async.bulk.wait_group.read` in the thread that issued it",
    Unit.BULK_WRITE: "a wait on its mbarrier, or `cp.async.bulk.wait_group` for a store",
    Unit.WGMMA: "`wgmma.wait_group`",
    Unit.TC_PIPE: "`tcgen05.commit` and a wait on its mbarrier",
    Unit.TC_LOAD: "`tcgen05.wait::ld`",
    Unit.TC_STORE: "`tcgen05.wait::st`",
}


def access(run: Run, token: Token, lanes: int, rival: Token | None = None) -> str:
    """With a rival, an access that spans several variables is named by the bytes that the two share."""
    shape, how = token.shape, token.how
    low, high = token.low, token.high
    if lanes and lanes != shape.lanes and (chosen := np.isin(shape.owners, members(lanes))).any():
        low, high = token.base + int(shape.starts[chosen].min()), token.base + int(shape.ends[chosen].max())
    if (
        rival is not None
        and (common := token.bits & rival.bytes_from(token.low))
        and (token.how.any_lane or token.how.unit == Unit.TC_PIPE)
    ):
        low, high = token.low + (common & -common).bit_length() - 1, token.low + common.bit_length()
    verb = "updates" if how.atomic else "writes" if how.writes else "reads"
    proxy = "" if how.proxy == "generic" or token.region.space == "tmem" else f" through the {how.proxy} proxy"
    return f"{verb} {name_bytes(run, token.region, low, high)}{proxy}"


def actor(token: Token) -> str:
    how, shared = token.how, token.region.space == "shared"
    if how.proxy == "tensormap":
        return "a tensor copy"
    if how.unit in (Unit.BULK_READ, Unit.BULK_WRITE):
        name = next(iter(token.nodes)).name
        return ("a bulk load" if how.writes == shared else "a bulk store") if "bulk" in name else f"`{name}`"
    if how.unit != Unit.NONE or token.region.space == "tmem":
        return f"`{next(reversed(token.nodes)).name}`"
    return "an atomic" if how.atomic else "a write" if how.writes else "a read"


def _headline(run: Run, new: Token, old: Token) -> str:
    common = new.bits & old.bytes_from(new.low)
    name = name_variable(run, new, new.low + (common & -common).bit_length() - 1)
    if new is old and new.how.unit == Unit.NONE:
        return f"several threads write the same bytes of {name} in no order"
    earlier = f"{actor(old)} of it" if old.how.unit else f"an earlier {'write to' if old.how.writes else 'read of'} it"
    if new.how.unit:
        return f"{actor(new)} can {'overwrite' if new.how.writes else 'read'} {name} before {earlier} is done"
    return f"{name} can be {'overwritten' if new.how.writes else 'read'} before {earlier} is done"


def race(run: Run, new: Token, old: Token, events: tuple[Event, ...], in_flight: bool) -> Violation:
    if (
        old.how.unit != Unit.NONE
        and new.how.writes
        and old.how.writes
        and new.how.unit == old.how.unit
        and new.nodes.keys() & old.nodes.keys()
    ):
        note, fix = (
            "two asynchronous writes to the same bytes are not ordered",
            "give each copy its own bytes, or wait for the first",
        )
    elif old.how.unit != Unit.NONE and not in_flight and events[1].lanes != events[0].lanes:
        note = "the asynchronous operation is waited for, but nothing orders the later access after that wait"
        fix = "signal the other thread only after the wait, and let it wait for that signal"
    elif old.how.unit != Unit.NONE:
        note = NOT_WAITED_FOR
        fix = f"wait for it with {_WAITS[old.how.unit]}, and order the later access after that wait"
    elif old.cta != new.cta:
        note = "no release and acquire order the two CTAs' accesses"
        fix = "order them with a release and an acquire whose scope holds both CTAs, or give each CTA its own bytes"
    else:
        near = events[0].lanes.bit_length() - 1 >> 5 == events[1].lanes.bit_length() - 1 >> 5
        note = "no barrier orders the two accesses" + ("; the lanes of a warp need one too" if near else "")
        fix = "put a barrier between them that both threads take part in" + (", such as `__syncwarp()`" if near else "")
    return Violation("data-race", _headline(run, new, old), events, (note,), fix, reverse=True)


def proxy_race(run: Run, new: Token, old: Token, events: tuple[Event, ...], rule: str) -> Violation:
    if new.how.proxy == "tensormap":
        message = "a tensor copy can use a tensor map before an earlier change to it is visible"
        note = "the copy reads its map through the tensormap proxy, which `fence.proxy.async` does not reach"
        fix = (
            "after the change run `fence.proxy.tensormap::generic.release.gpu`, and in the CTA that copies "
            "`fence.proxy.tensormap::generic.acquire.gpu [map], 128`"
        )
        return Violation("proxy-race", message, events, (note,), fix, rule)
    space = (
        "global"
        if new.region.space == "global"
        else "shared::cta"
        if new.region.owner == old.cta
        else "shared::cluster"
    )
    earlier = "write" if old.how.writes else "read"
    note = f"the {earlier} is ordered before the later access, but no proxy fence for its bytes lies between them"
    fix = f"run `fence.proxy.async.{space}` after the {earlier}, in the threads that made it, before they signal"
    return Violation("proxy-race", _headline(run, new, old), events, (note,), fix, rule)


def volatile_exchange(run: Run, new: Token, events: tuple[Event, ...]) -> Violation:
    message = f"lanes exchange data through {name_variable(run, new)} with no `bar.warp.sync`"
    note = "volatile accesses do not race, but which value is read depends on the schedule"
    return Violation(
        "data-race", message, events, (note,), "put `__syncwarp()` between them", "volatile-lane-exchange", True
    )
