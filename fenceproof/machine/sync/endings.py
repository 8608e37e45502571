"""Threads that exit, and the judgement of a path that can go no further."""

from __future__ import annotations

from typing import NoReturn

from msgspec.structs import replace

from fenceproof.analyze import Precision
from fenceproof.analyze.flow import Node
from fenceproof.errors import Undecided
from fenceproof.isa.effects import (
    Access,
    Barrier,
    BulkCopy,
    ClusterBarrier,
    Collective,
    Exit,
    SetRegisters,
    Trap,
    Unit,
    Wait,
)
from fenceproof.machine import wording
from fenceproof.machine.branches import close_side
from fenceproof.machine.handlers import handles
from fenceproof.machine.memory.races import earlier_access
from fenceproof.machine.naming import name_variable
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import Event, FailedPoll, Fault, TooCoarse, Trapped, Violation, describe_threads
from fenceproof.machine.state.footprints import Region, Token
from fenceproof.machine.state.knowledge import PLAIN, whole_warps
from fenceproof.machine.state.tables import Group, State
from fenceproof.machine.sync.barriers import advance_cluster, advance_round
from fenceproof.machine.sync.groups import live_lanes
from fenceproof.machine.sync.mbarriers import barrier_cases
from fenceproof.machine.sync.phases import Site, culprit, init_event
from fenceproof.machine.turn import Outcome, Turn
from fenceproof.terms import algebra as t


@handles(Exit)
def leave(turn: Turn, effect: Exit) -> Outcome:
    run, state, cta, threads = turn.run, turn.state, turn.group.cta, turn.threads
    for table in (state.order, state.cause):
        table.flow(threads, run.holder("exit", cta), threads)
    first = run.cluster_ctas(cta)[0]
    if run.kernel.has(ClusterBarrier) and (absent := threads & ~state.clusters.get(first, (0, 0))[0]):
        state.order.flow(absent, run.holder("cluster", first), absent)
    turn.record("exits")
    state.live &= ~threads
    turn.group.mask = 0
    for key in [key for key in state.rounds if key[0] == cta]:
        advance_round(turn, key)
    advance_cluster(turn, first)
    return Outcome.MOVED


@handles(Trap)
def trap(turn: Turn, effect: Trap) -> Outcome:
    run = turn.run
    run.assume("paths that end in `trap` or a failed assertion are not followed")
    if turn.group.folds:
        close_side(run, turn.state, turn.group, reached=False)
        return Outcome.MOVED
    if run.inputs.sample or not run.kernel.traps_on_shared_data:
        raise Trapped
    return Outcome.BLOCKED  # the others go on, since one of them may race with the read that led here


def check_exits(run: Run, state: State) -> None:
    """Once all have exited: nothing may have been left that needs a CTA's memory."""
    step = run.program.steps[-1]
    for cta in range(run.inputs.ctas):
        turn = Turn(run, state, Group(cta, run.full, 0, [1] * run.program.size), step)
        holder = run.holder("exit", cta)
        exit_event = turn.earlier(run.cta_threads(cta), lambda event: event.text == "exits") or turn.event("exits")
        if (fact := state.order.outside(run.tokens["in", cta], holder)) is not None:
            tokens = fact.tokens & run.tokens["in", cta]
            what = run.met.marked[tokens & -tokens]
            event = culprit(turn, what, fact) if isinstance(what, Site) else earlier_access(turn, what, fact.lanes)
            name = f"`{what.name}`" if isinstance(what, Site) else name_variable(run, what)
            fix = "wait for it before the last thread exits; for a peer's access, synchronize the cluster at the end"
            turn.fail("early-exit", f"a CTA can exit while {name} is still in use", event, exit_event, fix=fix)
        own = run.tokens[Region("shared", cta)]
        for fact in (fact for fact in state.cause.facts if fact.variant is PLAIN and not fact.seen & holder):
            for token in run.tokens.each(fact.tokens & own):
                if fact.flight:
                    _left_in_flight(turn, token, fact.lanes, exit_event)
                elif not run.precision.landings and any(map(_may_signal_peer, token.nodes)):
                    raise TooCoarse(Precision(landings=True))
        _check_warpgroups(turn)
        if cta in state.tmem and state.tmem[cta].live:
            turn.fail(
                "early-exit",
                "a CTA exits with tensor memory allocated",
                run.met.allocations[cta],
                exit_event,
                fix="free it with `tcgen05.dealloc`",
            )


def _may_signal_peer(node: Node) -> bool:
    """No barrier of the CTA into which it copies then waits for it."""
    return isinstance(node.effect, BulkCopy) and bool(node.effect.pair)


def _check_warpgroups(turn: Turn) -> None:
    for index, warp in enumerate(turn.state.registers.get(turn.group.cta, ())):
        if warp.ahead:
            lanes = 0xFFFFFFFF << 32 * index & turn.run.full
            event = Event(warp.ahead[0], turn.group.cta, lanes, "runs `setmaxnreg` without the rest of the warpgroup")
            message = "`setmaxnreg` is run by only some warps of a warpgroup"
            turn.fail("divergence", message, event, fix="let all four warps of the warpgroup run it")


def _left_in_flight(turn: Turn, token: Token, lanes: int, exit_event: Event) -> None:
    message = f"a CTA can exit while {wording.actor(token)} still uses {name_variable(turn.run, token)}"
    rule = "exit-with-copy-in-flight" if token.how.unit in (Unit.CP_ASYNC, Unit.BULK_READ) else ""
    violation = Violation(
        "early-exit",
        message,
        (earlier_access(turn, token, lanes), exit_event),
        fix="wait for it before exiting",
        rule=rule,
    )
    if not rule:
        raise Fault(violation)
    turn.report(violation)


def judge_stall(run: Run, state: State) -> NoReturn:
    """No thread can move. Names the likeliest cause."""
    turns = [Turn(run, state, group, run.program.steps[group.pc]) for group in state.groups if group.mask]
    if any(isinstance(turn.step.effect, Trap) for turn in turns):
        raise Trapped
    if any(isinstance(turn.step.effect, Wait) and turn.group.granted is not None for turn in turns):
        raise FailedPoll
    stuck = {turn: _stuck_event(turn) for turn in turns}
    _judge_divergence(turns, stuck)
    for turn in turns:
        if isinstance(turn.step.effect, SetRegisters) and not whole_warps(turn.lanes) & run.full & ~turn.lanes:
            message = f"`setmaxnreg.inc` asks for {turn.step.effect.count} registers that the CTA's pool never has"
            fix = "give up more in the other warpgroups: together they can hold only what the launch gave them"
            turn.fail("deadlock", message, stuck[turn], fix=fix)
    ranked: list[tuple[int, int, Turn, Site]] = []
    for turn in turns:
        if isinstance(turn.step.effect, Wait):
            site = barrier_cases(turn, turn.step.effect.barrier)[0][1]
            barrier = state.mbarriers[site.key]
            ranked.append((0 if not barrier.pending else 1 if barrier.arrived else 2, len(ranked), turn, site))
    if not ranked:
        first = min(
            turns,
            key=lambda turn: (
                not isinstance(turn.step.effect, Access)
                and not (isinstance(turn.step.effect, Barrier) and turn.step.effect.count)
            ),
        )
        others = [event for turn, event in stuck.items() if turn is not first][:3]
        message = f"{describe_threads(first.lanes)} can wait for ever: no schedule ends the wait"
        fix = (
            "check that every thread that the barrier counts reaches it"
            if not isinstance(first.step.effect, Access)
            else "check that some thread writes the value that is waited for"
        )
        if first.group.held and (filling := state.rounds[first.group.held]).needs:
            present = filling.counted
            message = f"barrier {first.group.held[1]} expects {filling.needs} threads, but only {present} ever arrive"
        first.fail("deadlock", message, stuck[first], *others, fix=fix)
    rank, _, turn, site = min(ranked)
    barrier, others = state.mbarriers[site.key], [event for other, event in stuck.items() if other is not turn][:3]
    last = turn.earlier(-1, lambda event: event.barrier == site.name and event.gives is not None and not event.unit)
    if rank == 0:
        tx = barrier.tx
        more = f"{abs(tx)} {'more' if tx > 0 else 'fewer'}" if isinstance(tx, int) else "more or fewer"
        message = f"`{site.name}` expects {more} bytes than it gets, so a wait on it never ends"
        turn.fail(
            "tx-mismatch",
            message,
            stuck[turn],
            last,
            fix="make `expect_tx` equal to the bytes of the copies that are started",
        )
    if rank == 1:
        count = barrier.expected - barrier.pending
        message = f"`{site.name}` expects {barrier.expected} arrivals but gets {count}, so a wait on it never ends"
        turn.fail(
            "arrival-mismatch",
            message,
            stuck[turn],
            last,
            init_event(turn, site),
            fix="make the count equal to the arrivals of one phase",
        )
    message = f"a wait on `{site.name}` never ends: nothing arrives in its phase"
    turn.fail(
        "deadlock",
        message,
        stuck[turn],
        *others,
        init_event(turn, site),
        fix="check the parity that each role starts with, and that all roles run as many iterations",
    )


def _stuck_event(turn: Turn) -> Event:
    effect = turn.step.effect
    if isinstance(effect, Wait):
        _, site, (parity,) = barrier_cases(turn, effect.barrier, t.mod(turn.values[effect.parity], 2))[0]
        return turn.event(
            f"waits on `{site.name}` for parity {parity}", barrier=site.name, phase=turn.state.phases.get(site.key, 0)
        )
    return turn.event("spins on a flag" if isinstance(effect, Access) else f"waits at `{turn.node.instruction.opcode}`")


def _judge_divergence(turns: list[Turn], stuck: dict[Turn, Event]) -> None:
    """Lanes wait for the rest of their warp, which waits at another instruction that needs the whole warp."""

    def gathers(turn: Turn) -> bool:
        effect = turn.step.effect
        return (
            effect.blocks
            and not isinstance(effect, Wait)
            and not (isinstance(effect, Barrier | ClusterBarrier) and not effect.aligned)
        )

    for turn in filter(gathers, turns):
        group, live = turn.group, live_lanes(turn.run, turn.state, turn.group.cta)
        team = whole_warps(group.mask)
        if turn.node.name.startswith("wgmma") and not team & live & ~group.mask:
            team = sum(
                (1 << 128) - 1 << first
                for first in range(0, turn.run.width, 128)
                if group.mask >> first & (1 << 128) - 1
            )
        absent = [other for other in turns if other.group.cta == group.cta and other.group.mask & team & ~group.mask]
        if absent and not group.held and not any(isinstance(other.step.effect, Wait | Access) for other in absent):
            if isinstance(turn.step.effect, Collective) and any(
                o.node.instruction.opcode == turn.node.instruction.opcode and turn.step.effect.function for o in absent
            ):
                raise Undecided(
                    f"the lanes of one `{turn.node.name}` come from different instructions", turn.node.instruction.line
                )
            message = (
                f"`{turn.node.instruction.opcode}` is reached by only some of the threads that must run it together"
            )
            others = [replace(stuck[other], text=f"{stuck[other].text} instead") for other in absent[:2]]
            turn.fail(
                "divergence",
                message,
                stuck[turn],
                *others,
                fix="move it out of the branch, so that all of them run the same instruction",
            )
