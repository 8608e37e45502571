"""Waiting on an mbarrier: spins, early tries and polls."""

from __future__ import annotations

from fenceproof.analyze import Precision
from fenceproof.isa.effects import Order, Scope, Wait
from fenceproof.isa.warp import warps_of
from fenceproof.machine.handlers import handles
from fenceproof.machine.state.events import TooCoarse
from fenceproof.machine.state.knowledge import whole_warps
from fenceproof.machine.sync.fences import acquire, effective
from fenceproof.machine.sync.groups import live_lanes, split
from fenceproof.machine.sync.mbarriers import barrier_cases, usable
from fenceproof.machine.sync.phase_tokens import STALE, age_of
from fenceproof.machine.sync.phases import (
    Site,
    culprit,
    note_user,
    phase_of,
)
from fenceproof.machine.turn import Outcome, Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Value, atom, atoms_in

_SAME_ANSWER = "the lanes of a warp get the same answer from a `try_wait` that is not repeated until it succeeds"


def early_try(site: Site, parity: int, order: Order) -> Value:
    """Stands for the result of a try whose spin is still to come."""
    return atom("try", (*site.key, parity, 2 * order.scope + order.acquire), 0, 1)


def _check_token(turn: Turn, effect: Wait, site: Site, lanes: int) -> None:
    if effect.parity not in turn.run.kernel.token_slots:
        turn.run.assume("a token that has passed through memory is of the current phase or the one before")
    elif any(part & lanes and age == STALE for part, (age,) in turn.cases(age_of(turn.values[effect.parity]))):
        turn.fail(
            "phase-race",
            f"a wait on `{site.name}` is given a token that is older than the last completed phase",
            turn.event(f"waits on `{site.name}`", lanes, barrier=site.name, phase=phase_of(turn, site), takes=(None,)),
            fix="wait on a token before the next phase can complete",
        )


@handles(Wait)
def wait(turn: Turn, effect: Wait) -> Outcome | None:
    run, state, group, node = turn.run, turn.state, turn.group, turn.node
    (lanes, site, (parity,)), *others = barrier_cases(
        turn, effect.barrier, t.mod(turn.values[effect.parity], 2), local=True
    )
    waits = run.kernel.waits
    is_early = node in waits.early and node not in run.precision.polls
    spin = None if node in run.precision.polls else waits.spins.get(node)
    is_poll = not is_early and spin is None
    if effect.by_token:
        _check_token(turn, effect, site, lanes)
    if spin and spin.needs_warp:
        turn.entangled = True
        run.assume(_SAME_ANSWER)
        if whole_warps(lanes) & live_lanes(run, state, group.cta) != lanes:
            raise TooCoarse(Precision(polls={node}))
    if is_poll:
        turn.entangled = True
        run.assume(_SAME_ANSWER)
        lanes = next(warps_of(lanes))
    if others or lanes != group.mask:
        split(run, state, group, group.mask ^ lanes)
        turn.lanes = lanes
    threads, barrier = turn.threads, state.mbarriers.get(site.key)
    passes = barrier is not None and barrier.parity != parity
    phase = phase_of(turn, site) - passes
    text = f"waits on `{site.name}` for parity {parity}"
    note_user(turn, site, threads)
    if barrier is None or threads & ~state.inits_seen.get((*site.key, ""), 0):
        barrier = usable(turn, site, turn.event(text, barrier=site.name, phase=phase, takes=(None,)))
    if not run.survey and (fact := state.order.unknown_to(site.older if passes else site.last, threads)) is not None:
        turn.fail(
            "phase-race",
            f"a wait on `{site.name}` can pass on an earlier phase of the same parity",
            turn.event(text, barrier=site.name, phase=phase, takes=(None,)),
            culprit(turn, site, fact),
            notes=("it can start before the phase that precedes its own is complete",),
            fix="check how the parity advances; a thread must see one phase complete before it waits for the next",
            reverse=True,
        )
    turn.cover("waits on", site.name)
    if run.interest is not None:
        holders = site.done | site.done_wide | site.filling | site.filling_wide
        inner = node in run.kernel.inner_waits and not run.precision.relays
        run.interest.of_waiters(site.key, holders, site.filling, threads, inner, (node, group.cta))
    if spin is None and run.kernel.invalidates_barriers:
        state.order.forget(site.tried, threads)
        state.order.add(site.tried, threads)
        turn.record(f"tries `{site.name}`", barrier=site.name, phase=phase, takes=(None,))
    if is_early:
        answer = early_try(site, parity, effect.order)
        held = [turn.values[slot] for slot in run.program.live_tries(group.pc)]
        if threads & ~barrier.tried[parity] and any(part.term == answer for part in atoms_in(held)):
            raise TooCoarse(Precision(polls=set(waits.early)))  # a stale answer would pass for the new one
        tried = (
            (barrier.tried[0], barrier.tried[1] | threads) if parity else (barrier.tried[0] | threads, barrier.tried[1])
        )
        state.mbarriers[site.key] = barrier._replace(tried=tried) if waits.early[node] else barrier
        turn.write(effect.result, answer)
        return None
    if group.expects is not None and (
        is_poll or group.expects != early_try(site, parity, effect.order) or threads & ~barrier.tried[parity]
    ):
        raise TooCoarse(Precision(polls=set(waits.early)))
    if is_poll and turn.choose(2):
        turn.write(effect.result, 0)
        turn.record(f"finds `{site.name}` not ready", pinned=True)
        return None
    if not passes:
        return Outcome.BLOCKED
    group.expects, order = None, effective(run, effect.order)
    state.order.flow(site.done, threads)
    state.order.add(site.waited, threads)
    acquire(turn, threads, order, Scope.CTA, site.done)
    if run.inputs.cluster_size > 1:
        acquire(turn, threads, order, Scope.CLUSTER, site.done_wide)
    if not barrier.observed:
        state.mbarriers[site.key] = barrier._replace(observed=True)
    turn.write(effect.result, 1)
    turn.write_unknown(spin.counters if spin else ())
    if run.tracing:
        channels = tuple((site.key, earlier) for earlier in (phase, phase - 1))
        turn.record(f"passes its wait on `{site.name}`", barrier=site.name, phase=phase, takes=channels, pinned=is_poll)
    return None
