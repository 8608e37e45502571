"""An mbarrier's phases, and the checks that every schedule pairs the same arrivals with the same waits."""

from __future__ import annotations

from msgspec import Struct

from fenceproof.isa.effects import Unit
from fenceproof.machine.naming import name_barrier
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import Event, Violation
from fenceproof.machine.state.knowledge import Fact
from fenceproof.machine.state.tables import Mbarrier
from fenceproof.machine.sync.phase_tokens import age_tokens
from fenceproof.machine.turn import Turn

LIMIT = (1 << 20) - 1  # of a count, and of the bytes in flight
FEW_BYTES = "the bytes that one phase of an mbarrier expects add up to less than 2^20"
INIT_FENCED = "init fenced"  # variants of an `mbarrier.init`
INIT_RELAXED = "init behind a relaxed cluster barrier"


class Site(Struct, frozen=True):
    """The holders and tokens of the mbarrier at one address."""

    key: tuple[int, int]
    name: str
    filling: int  # holds what the phase in progress has been given
    done: int  # and what the completed ones have
    filling_wide: int  # the same for what only a wait of cluster scope acquires
    done_wide: int
    current: int  # the arrivals and completions of the phase in progress
    last: int
    older: int
    waited: int  # the waits for the last completed phase
    announced: int  # an `expect_tx` that came without an arrival
    tried: int  # the tries that need not have passed

    @property
    def uses(self) -> int:
        return self.current | self.last | self.older | self.waited | self.announced | self.tried


def site_at(run: Run, cta: int, offset: int) -> Site:
    key = (cta, offset)
    if (site := run.memo.sites.get(key)) is None:
        holders = [run.holder("mbarrier", key, part) for part in range(4)]
        markers = [run.tokens.marker(("mbarrier", key, part), ("in", cta)) for part in range(6)]
        site = run.memo.sites[key] = Site(key, name_barrier(run, cta, offset), *holders, *markers)
        for marker in markers:
            run.met.marked[marker] = site
    return site


def note_user(turn: Turn, site: Site, threads: int, as_stage: bool = True) -> None:
    turn.reached[site] = None
    if turn.run.interest is not None:
        user = (turn.node, site.key[0]) if as_stage else None
        turn.run.interest.of_barrier(site.key, site.uses, turn.run.cta_threads(site.key[0]), threads, user)


def phase_of(turn: Turn, site: Site) -> int:
    return turn.state.phases.get(site.key, 0)


def culprit(turn: Turn, site: Site, fact: Fact) -> Event | None:
    """The event that a fact about a barrier stands for."""
    phase = phase_of(turn, site)
    if fact.tokens & site.tried:
        return turn.earlier(fact.lanes, lambda e: e.barrier == site.name and e.takes == (None,))
    if fact.tokens & site.waited:
        return turn.earlier(fact.lanes, lambda e: e.barrier == site.name and bool(e.takes) and e.phase == phase - 1)
    phase -= 0 if fact.tokens & (site.current | site.announced) else 1 if fact.tokens & site.last else 2
    return turn.earlier(fact.lanes, lambda e: e.barrier == site.name and not e.takes and e.phase == phase)


def init_event(turn: Turn, site: Site) -> Event | None:
    found = turn.earlier(-1, lambda event: event.barrier == site.name and event.phase is None)
    return found or turn.run.met.init_events.get(site.key)


def check_previous_phase(
    turn: Turn, site: Site, threads: int, kind: str, event: Event, in_order: Unit = Unit.NONE
) -> None:
    """Whatever counts in a phase must come after the phase before it is complete."""
    if not turn.run.survey and (fact := turn.state.order.unknown_to(site.last, threads, in_order=in_order)) is not None:
        what = "an arrival on" if kind == "arrival-mismatch" else "bytes counted on"
        fix = "check the barrier's count against the threads that arrive, and wait for the previous phase first"
        if kind == "tx-mismatch":
            fix = "make `expect_tx` equal to the bytes that are copied, and wait until the stage is free before copying"
        note = "nothing orders it after the completion of the previous phase, so it can be counted in that one"
        message = f"{what} `{site.name}` can fall into either of two phases"
        turn.fail(
            kind,
            message,
            event,
            culprit(turn, site, fact),
            init_event(turn, site),
            notes=(note,),
            fix=fix,
            reverse=True,
        )


def settle(turn: Turn, site: Site, barrier: Mbarrier, event: Event) -> bool:
    """Stores the barrier's new state, and completes its phase if that is due."""
    state = turn.state
    state.changes += 1
    if not isinstance(barrier.tx, int):
        turn.run.assume(FEW_BYTES)
    elif abs(barrier.tx) > LIMIT:
        turn.fail("tx-mismatch", f"the byte count of `{site.name}` leaves its range", event)
    if barrier.pending or barrier.tx:
        state.mbarriers[site.key] = barrier
        return False
    # A survey awaits no bytes, so its phases lack the order that copies bring.
    if turn.run.survey is None and (late := state.order.outside(site.waited, site.filling)) is not None:
        turn.fail(
            "phase-race",
            f"a wait on `{site.name}` can be lapped: the next phase can complete while a thread still polls",
            event,
            culprit(turn, site, late),
            notes=(
                "the wait then sees its own parity again, and blocks; no arrival of the next phase is ordered after it",
            ),
            fix="order an arrival of the next phase after every wait, or let only the threads that act on it wait",
            reverse=True,
        )
    state.order.rename(
        {site.waited: 0, site.announced: 0, site.older: 0, site.last: site.older, site.current: site.last}
    )
    state.order.hand_over(site.filling, site.done)
    state.cause.hand_over(site.filling, site.done)
    if turn.run.inputs.cluster_size > 1:
        state.cause.hand_over(site.filling_wide, site.done_wide)
    age_tokens(turn, *site.key)
    tried = (0, barrier.tried[1]) if barrier.parity else (barrier.tried[0], 0)
    state.mbarriers[site.key] = Mbarrier(barrier.expected, barrier.expected, 0, barrier.parity ^ 1, False, False, tried)
    if turn.run.tracing:
        state.phases[site.key] = phase_of(turn, site) + 1
    return True


def retire(turn: Turn, cta: int, offset: int, threads: int, text: str, invalidates: bool = False) -> None:
    """The bytes of a valid mbarrier are put to another use, which every use of the barrier must precede."""
    state, site = turn.state, site_at(turn.run, cta, offset)
    note_user(turn, site, threads, as_stage=False)
    if (fact := state.order.unknown_to(site.uses, threads)) is not None:
        turn.fail(
            "barrier-init",
            f"`{site.name}` is {'invalidated' if invalidates else 'reused'} while it can still be in use",
            turn.event(text),
            culprit(turn, site, fact),
            fix="wait for its last phase, and synchronize with every thread that uses it, first",
            reverse=True,
        )
    if not invalidates and not turn.is_settled("barrier-init", "idle-barrier-reused"):
        events = tuple(filter(None, (turn.event(text), init_event(turn, site))))
        message = f"the memory of `{site.name}` is reused without `mbarrier.inval`"
        turn.report(
            Violation("barrier-init", message, events, fix="invalidate the barrier first", rule="idle-barrier-reused")
        )
    del state.mbarriers[site.key]
    state.order.forget(site.uses)
    state.order.hand_over(site.filling | site.done, 0)
    state.cause.hand_over(site.filling | site.done | site.filling_wide | site.done_wide, 0)
    state.inits_seen = {key: seen for key, seen in state.inits_seen.items() if key[:2] != site.key}
