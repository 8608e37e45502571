"""What holds a phase open without an arrival of its own, and the check that the phase cannot complete before it.

An announcement is *late* if no arrival of its phase is ordered after it. That is harmless as long as the others
await more bytes than can land without it.
"""

from __future__ import annotations

from fenceproof.machine.state.events import Event
from fenceproof.machine.state.tables import Mbarrier
from fenceproof.machine.sync.phases import Site, check_previous_phase, culprit
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Value

_FIX = "announce the bytes before an arrival that the phase needs, or use `mbarrier.arrive.expect_tx`"


def _is_held_open(turn: Turn, barrier: Mbarrier) -> bool:
    if barrier.late is None:
        return True
    is_open = t.less(barrier.late, t.add(barrier.tx, barrier.landed_after))
    return bool(is_open) if isinstance(is_open, int) else turn.path.implies(is_open)


def _check_held_open(turn: Turn, site: Site, barrier: Mbarrier, event: Event) -> Mbarrier:
    if not _is_held_open(turn, barrier):
        fact = turn.state.order.outside(site.announced, site.filling)
        message = f"the phase of `{site.name}` can complete before an `expect_tx` for it"
        early = culprit(turn, site, fact) if fact else None
        if early and "noComplete" in early.node.instruction.opcode:
            message = f"an arrival marked `.noComplete` can complete the phase of `{site.name}`"
            turn.fail("arrival-mismatch", message, event, early, reverse=True)
        turn.fail("tx-mismatch", message, event, early, fix=_FIX, reverse=True)
    return barrier


def announce(turn: Turn, site: Site, barrier: Mbarrier, event: Event, size: Value = 0) -> Mbarrier:
    """`barrier` already counts the `size` bytes."""
    threads = turn.threads_of(event)
    check_previous_phase(turn, site, threads, "tx-mismatch", event)
    turn.state.order.add(site.announced, threads)
    if barrier.pending:
        return barrier._replace(announced=(*barrier.announced, (threads, size))) if size else barrier
    barrier = barrier._replace(late=t.add(barrier.late or 0, size), landed_after=0)
    if not size or not _is_held_open(turn, barrier):
        message = f"bytes are announced on `{site.name}` after the last arrival of its phase"
        turn.fail("tx-mismatch", message, event, fix=_FIX)
    return barrier


def after_last_arrival(turn: Turn, site: Site, barrier: Mbarrier, event: Event) -> Mbarrier:
    late = 0
    for fact in turn.state.order.facts:
        late |= fact.lanes if fact.tokens & site.announced and not fact.seen & site.filling else 0
    size = t.total([size for threads, size in barrier.announced if threads & late]) if late else None
    return _check_held_open(turn, site, barrier._replace(announced=(), late=size), event)


def after_delivery(turn: Turn, site: Site, barrier: Mbarrier, event: Event, size: Value) -> Mbarrier:
    """`barrier` already counts the `size` bytes. They pass on what their issuer knows, but for announcements."""
    order, threads = turn.state.order, turn.threads_of(event)
    if barrier.late is not None and order.unknown_to(site.announced, threads) is None:
        barrier = barrier._replace(landed_after=t.add(barrier.landed_after, size))
    order.flow(threads, site.filling, threads, only=~site.announced if order.tokens() & site.announced else -1)
    return _check_held_open(turn, site, barrier, event)
