"""Initializing mbarriers, arriving on them, and the completions of copies."""

from __future__ import annotations

from msgspec.structs import replace

from fenceproof.isa.effects import Arrive, ArriveWhenDone, AsyncStore, BarrierInit, Order, Ref, Scope, Unit
from fenceproof.machine.handlers import handles
from fenceproof.machine.memory.allocations import pair_of
from fenceproof.machine.memory.cells import clobber
from fenceproof.machine.memory.lifetimes import note_written
from fenceproof.machine.memory.places import resolve, shared_spot
from fenceproof.machine.memory.races import ASYNC, BEFORE_SYNC, VIA_MBARRIER, agrees_with_itself, publish_under, touch
from fenceproof.machine.state.events import Event, Postponed, Violation
from fenceproof.machine.state.footprints import How, Region, thread_shape
from fenceproof.machine.state.knowledge import AGES, PLAIN, about
from fenceproof.machine.state.tables import Mbarrier
from fenceproof.machine.sync import announcements
from fenceproof.machine.sync.byte_counts import byte_count, foresee, with_bytes
from fenceproof.machine.sync.fences import effective, release
from fenceproof.machine.sync.phase_tokens import new_token
from fenceproof.machine.sync.phases import (
    FEW_BYTES,
    INIT_FENCED,
    INIT_RELAXED,
    LIMIT,
    Site,
    check_previous_phase,
    init_event,
    note_user,
    phase_of,
    retire,
    settle,
    site_at,
)
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import members, truth_of_mask
from fenceproof.terms.term import Value, concrete_part, span, symbolic_part

_INIT_FIX = (
    "after `mbarrier.init` run `fence.mbarrier_init.release.cluster`, "
    "then a barrier that all its users pass (of the cluster, for a peer)"
)


def barrier_cases(turn: Turn, ref: Ref, *values: Value, local: bool = False) -> list[tuple[int, Site, tuple[int, ...]]]:
    """The lanes, split by their barrier and by other operands."""
    space, address = resolve(turn, ref)
    space = "shared::cta" if local and space.startswith("shared") else space
    cases = [
        (lanes, site_at(turn.run, *shared_spot(turn, ref, space, numbers[0], 8, 8)), numbers[1:])
        for lanes, numbers in turn.cases(address, *values)
    ]
    turn.reached.update((site, None) for _, site, _ in cases)
    return cases


def usable(turn: Turn, site: Site, event: Event, copies_to: str = "") -> Mbarrier:
    """The barrier's state, once its `init` is known to precede this use."""
    run, state, threads = turn.run, turn.state, turn.threads_of(event)
    note_user(turn, site, threads)
    barrier = state.mbarriers.get(site.key)
    if barrier is None:
        earlier = turn.earlier(-1, lambda e: e.barrier == site.name and e.phase is None)
        if earlier is None and run.tracing and not state.stalled:
            raise Postponed
        message = f"`{site.name}` can be used " + (
            "after it was invalidated" if earlier else "before it is initialized"
        )
        turn.fail(
            "barrier-init",
            message,
            event,
            earlier,
            fix="order this use before `mbarrier.inval`" if earlier else _INIT_FIX,
        )
    key = (*site.key, copies_to)
    if run.survey or not threads & ~state.inits_seen.get(key, 0):
        return barrier
    inits = run.met.inits[site.key]
    if state.cause.unknown_to(inits, threads) is not None:
        events = tuple(filter(None, (event, init_event(turn, site))))
        violation = Violation(
            "barrier-init", f"`{site.name}` can be used before its init is visible", events, fix=_INIT_FIX, reverse=True
        )
        if threads & ~state.cause.known_to(inits, INIT_RELAXED) or not turn.node.name.startswith("mbarrier"):
            turn.fail(violation.kind, violation.message, *events, fix=_INIT_FIX, reverse=True)
        turn.report(replace(violation, rule="init-behind-relaxed-cluster-barrier", reverse=False))
    if copies_to and threads & ~(state.cause.known_to(inits, INIT_FENCED) | state.cause.known_to(inits, ASYNC)):
        message = f"a bulk copy completes on `{site.name}`, whose init no fence has published"
        note = (
            "the PTX manual does not ask for this fence, since the copy reaches its barrier through the generic "
            "proxy; libraries have it, and a kernel was fixed by adding it"
        )
        rule = "init-unfenced-cta-copy" if copies_to == "shared::cta" else "init-unfenced-cluster-copy"
        turn.report(
            Violation(
                "barrier-init", message, tuple(filter(None, (event, init_event(turn, site)))), (note,), _INIT_FIX, rule
            )
        )
    state.inits_seen[key] = state.inits_seen.get(key, 0) | threads
    return barrier


@handles(BarrierInit)
def initialize(turn: Turn, effect: BarrierInit) -> None:
    run, state = turn.run, turn.state
    for lanes, site, (count,) in barrier_cases(turn, effect.barrier, turn.unsigned(effect.count), local=True):
        verb = "invalidates" if effect.count is None else "initializes"
        event = turn.event(
            f"{verb} `{site.name}`" + (f" with a count of {count}" if count else ""), lanes, barrier=site.name
        )
        if effect.count is None:
            usable(turn, site, event)
            if lanes & lanes - 1:
                turn.fail(
                    "barrier-init", f"several threads invalidate `{site.name}`", event, fix="let one thread do it"
                )
        elif not 1 <= count <= LIMIT:
            turn.fail("arrival-mismatch", f"`{site.name}` is initialized with a count of {count}", event)
        if site.key in state.mbarriers:
            retire(turn, *site.key, lanes << turn.group.cta * run.width, event.text, invalidates=effect.count is None)
        how = How(True, role="control" if effect.count is None else "init")
        shape = thread_shape(0, lanes, ((0, 8),))
        token = touch(turn, Region("shared", site.key[0]), shape, site.key[1], how, same_values=agrees_with_itself)
        clobber(turn, token)
        note_written(turn, token)
        run.notes.seen[turn.node].targets.pop(token, None)
        turn.cover(verb, site.name)
        if effect.count is not None:
            state.mbarriers[site.key] = Mbarrier(count, count)
            state.phases.pop(site.key, None)
            run.met.inits[site.key] = run.met.inits.get(site.key, 0) | token.bit
            run.met.init_events[site.key] = replace(event, previous=None)
            run.notes.barrier_counts[site.name] = count
            if run.survey is not None:
                run.survey.landmarks.add(site.key[1])
        turn.record(event.text, lanes, barrier=site.name, token=token.bit)


def _event(turn: Turn, site: Site, lanes: int, text: str, unit: Unit = Unit.NONE) -> Event:
    phase = phase_of(turn, site)
    return turn.event(text, lanes, unit=unit, barrier=site.name, phase=phase, gives=(site.key, phase))


def _finish(turn: Turn, site: Site, barrier: Mbarrier, event: Event) -> None:
    completed = settle(turn, site, barrier, event)
    if turn.run.tracing:
        text = event.text + (f"; phase {event.phase} completes" if completed else "")
        turn.state.trace = replace(event, text=text, previous=turn.state.trace)


def _count_arrivals(
    turn: Turn, site: Site, barrier: Mbarrier, count: int, event: Event, in_order: Unit = Unit.NONE
) -> Mbarrier:
    state, threads = turn.state, turn.threads_of(event)
    total = count * event.lanes.bit_count()
    if total > barrier.pending or count < 1:
        message = f"`{site.name}` gets {total} arrivals at once, but its phase has room for {barrier.pending}"
        note = "each thread that runs the instruction arrives; those beyond the count fall into the next phase"
        fix = "let one elected thread arrive, or initialize the barrier with the number of threads that do"
        turn.fail("arrival-mismatch", message, event, init_event(turn, site), notes=(note,), fix=fix)
    check_previous_phase(turn, site, threads, "arrival-mismatch", event, in_order)
    if not barrier.observed and not turn.is_settled("phase-race", "phase-never-observed"):
        message = f"`{site.name}` starts a phase before any wait has seen the last one complete"
        turn.report(Violation("phase-race", message, (event,), rule="phase-never-observed"))
    state.order.flow(threads, site.filling, threads)
    barrier = barrier._replace(pending=barrier.pending - total, arrived=True)
    return barrier if barrier.pending else announcements.after_last_arrival(turn, site, barrier, event)


def tally(turn: Turn, site: Site, what: object, amount: Value) -> None:
    """While boxes are inferred, bytes are only added up, by barrier."""
    assert isinstance(amount, int)
    key = ("tally", site.key, what)
    turn.state.phases[key] = turn.state.phases.get(key, 0) + amount


@handles(Arrive)
def arrive(turn: Turn, effect: Arrive) -> None:
    run, state, order = turn.run, turn.state, effective(turn.run, effect.order)
    expected, delivered = (byte_count(turn, slot) for slot in (effect.expects, effect.delivers))
    amounts = turn.unsigned(effect.count), concrete_part(expected), concrete_part(delivered)
    cases = [
        (lanes, site, count, t.add(more, symbolic_part(expected)), t.add(fewer, symbolic_part(delivered)))
        for lanes, site, (count, more, fewer) in barrier_cases(turn, effect.barrier, *amounts, local=effect.token != 0)
    ]
    foresee(turn, ((site, t.scale(t.sub(more, fewer), lanes.bit_count())) for lanes, site, _, more, fewer in cases))
    for lanes, site, count, expects, delivers in cases:
        threads, size = lanes << turn.group.cta * run.width, lanes.bit_count()
        change = t.scale(t.sub(expects, delivers), size)
        text = f"arrives on `{site.name}`" if effect.count is not None else f"counts bytes on `{site.name}`"
        event = _event(turn, site, lanes, f"{text}, expecting {expects} bytes" if expects else text)
        barrier = before = usable(turn, site, event)
        if run.survey is not None and site.key not in run.survey.counted:
            tally(turn, site, None, change)
            if parameter := run.survey.parameters.get(turn.node):
                tally(turn, site, parameter, -size)
            expects = delivers = change = 0
        barrier = with_bytes(turn, barrier, change)
        if effect.count is not None:
            barrier = _count_arrivals(turn, site, barrier, count, event)
        elif effect.delivers is not None:
            run.assume(FEW_BYTES)
            check_previous_phase(turn, site, threads, "tx-mismatch", event)
            barrier = announcements.after_delivery(turn, site, barrier, event, t.scale(delivers, size))
        else:
            barrier = announcements.announce(turn, site, barrier, event, t.scale(expects, size))
        if effect.count is not None or effect.delivers is not None:
            state.order.add(site.current, threads, seen=site.filling)
            _release_to(turn, site, threads, order)
        if effect.drops:
            barrier = barrier._replace(expected=barrier.expected - count * size)
        if effect.must_not_complete and barrier.pending:
            state.order.add(site.announced, threads)  # like an `expect_tx`, it must precede another arrival
        elif effect.must_not_complete:
            turn.fail(
                "arrival-mismatch", f"an arrival marked `.noComplete` can complete the phase of `{site.name}`", event
            )
        if turn.is_used(effect.token):
            pending = turn.fresh(20, run.thread_ids) if effect.must_not_complete else 0
            token = new_token(site.key[1], before.parity, pending)
            turn.write(
                effect.token,
                t.select(truth_of_mask(lanes, run.threads), token, turn.values[effect.token])
                if lanes != turn.group.mask
                else token,
            )
        turn.cover("arrives on" if effect.count is not None else "counts bytes on", site.name)
        _finish(turn, site, barrier, event)


def _release_to(turn: Turn, site: Site, threads: int, order: Order) -> None:
    if site.key[0] == turn.group.cta:
        release(turn, threads, order, Scope.CTA, site.filling)
        return
    release(turn, threads, order, Scope.CLUSTER, site.filling_wide)
    if turn.run.allows("remote-arrive-at-cta-scope"):
        exported, refills = turn.run.tokens["exported"], turn.run.tokens["exported"] & turn.run.tokens[Unit.BULK_WRITE]
        if turn.run.kernel.has(AsyncStore) and turn.run.allows("st-async-refill-at-cta-scope"):
            exported &= ~refills
        release(turn, threads, order, Scope.CTA, site.filling, ~exported)


def copy_event(turn: Turn, site: Site, lanes: int, size: Value, copies_to: str = "") -> Event:
    """The checks at the issue of a copy that completes on a barrier."""
    event = _event(turn, site, lanes, f"delivers {size} bytes to `{site.name}`", Unit.BULK_WRITE)
    usable(turn, site, event, copies_to)
    return event


def deliver(turn: Turn, site: Site, size: Value, event: Event) -> None:
    """The copy's completion. It hands on that its issue has happened, but none of what its issuer has seen."""
    state, threads = turn.state, turn.threads_of(event)
    total = t.scale(size, event.lanes.bit_count())
    seen = turn.run.notes.seen.get(turn.node)
    turn.cover(seen.verb if seen else "signals", site.name, Unit.BULK_WRITE)
    if turn.run.survey is not None and site.key not in turn.run.survey.counted:
        tally(turn, site, None, t.scale(total, -1))
        return
    barrier = state.mbarriers[site.key]
    tx = 0 if barrier.pending else barrier.tx
    if isinstance(size, int) and isinstance(tx, int) and size * event.lanes.bit_count() > tx > 0 and tx % size == 0:
        turn.fail("tx-mismatch", f"`{site.name}` gets more bytes than its phase expects", event, init_event(turn, site))
    check_previous_phase(turn, site, threads, "tx-mismatch", event)
    barrier = announcements.after_delivery(turn, site, with_bytes(turn, barrier, t.scale(total, -1)), event, total)
    state.order.add(site.current, threads, 0, site.filling)
    _finish(turn, site, barrier, event)


def multicast_ranks(turn: Turn, mask: int, lanes: int) -> list[int]:
    ctas = turn.run.cluster_ctas(turn.group.cta)
    if mask >> len(ctas):
        message = f"a multicast mask of {mask:#b} names a CTA outside the cluster of {len(ctas)}"
        turn.fail("out-of-bounds", message, turn.event("multicasts", lanes))
    return [ctas[rank] for rank in members(mask)] if mask else []


@handles(ArriveWhenDone)
def arrive_when_done(turn: Turn, effect: ArriveWhenDone) -> None:
    run, state, unit = turn.run, turn.state, effect.unit
    ref = effect.barrier
    if unit == Unit.TC_PIPE:
        pair_of(turn, effect.pair)
    is_bare = unit == Unit.TC_PIPE and ref.space == "generic" and not span(turn.values[ref.slot])[1] >> 32
    ref = ref._replace(space="shared::cluster") if is_bare and run.allows("commit-to-bare-address") else ref
    cases = barrier_cases(turn, ref, turn.unsigned(effect.multicast, 16), local=unit == Unit.CP_ASYNC)
    for lanes, named, (mask,) in cases:
        threads = lanes << turn.group.cta * run.width
        ctas = [named.key[0]] if effect.multicast is None else multicast_ranks(turn, mask, lanes)
        for site in (site_at(run, cta, named.key[1]) for cta in ctas):
            event = _event(turn, site, lanes, f"arrives on `{site.name}` once its earlier operations are done", unit)
            barrier = usable(turn, site, event)
            if not effect.counted:
                barrier = announcements.announce(turn, site, barrier, event)
                barrier = barrier._replace(pending=barrier.pending + lanes.bit_count())
            in_order = unit if unit == Unit.TC_PIPE else Unit.NONE
            if effect.counted:
                barrier = _count_arrivals(turn, site, barrier, 1, event, in_order)
            else:
                # Its own completion must not be what vouches for the increment.
                state.order.flow(threads, site.filling, threads, only=~site.announced)
                barrier = barrier._replace(pending=barrier.pending - lanes.bit_count())
            state.order.add(site.current, threads, 0, flight=in_order * AGES, seen=site.filling)
            if unit == Unit.TC_PIPE:
                state.order.publish(unit, threads, site.filling)
                _publish_operands(turn, threads, site.filling)
                if run.precision.commits and run.allows("commit-releases"):
                    state.cause.flow(threads, site.filling, threads)
                if run.model.rulings["tcgen05-fence-missing"] != "fine":
                    _commit_includes_fence(turn, threads, site.filling)
            else:
                state.cause.flow(0, site.filling, threads, only=run.tokens[unit])
                _mark_copies(turn, threads, site.filling)
            state.cause.publish(unit, threads, site.filling)
            turn.cover("arrives on", site.name, unit)
            _finish(turn, site, barrier, event)


def _publish_operands(turn: Turn, threads: int, holder: int) -> None:
    """The writes that an operation read are done when it is, although it hands on nothing else of its issuer's."""
    cause, committed, reads = turn.state.cause, turn.run.holder("committed operands", threads), 0
    for fact in cause.facts:
        reads |= fact.tokens if fact.flight == Unit.TC_PIPE * AGES and fact.lanes & threads else 0
    publish_under(turn, list(turn.run.tokens.each(reads)), threads, committed)
    cause.commit(Unit.TC_PIPE, threads, oldest=1)
    cause.flow(committed, holder)


def _commit_includes_fence(turn: Turn, threads: int, holder: int) -> None:
    order = turn.state.order
    for fact in about(order.facts, turn.run.tokens["tmem"]):
        if fact.variant is PLAIN and fact.flight // AGES == Unit.TC_PIPE and fact.lanes & threads:
            order.add(fact.tokens, fact.lanes & threads, 0, holder, variant=BEFORE_SYNC)
    order.derive(BEFORE_SYNC, turn.run.tokens["tmem"], threads, holder=holder)


def _mark_copies(turn: Turn, threads: int, holder: int) -> None:
    cause = turn.state.cause
    for fact in about(cause.facts, turn.run.tokens[Unit.CP_ASYNC]):
        if fact.variant is PLAIN and fact.lanes & threads:
            cause.add(fact.tokens, fact.lanes & threads, 0, holder, variant=VIA_MBARRIER)
