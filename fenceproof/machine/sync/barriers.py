"""CTA barriers, the cluster barrier, and the collectives of a warp."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from fenceproof.isa.effects import ActiveMask, Barrier, BulkCopy, ClusterBarrier, Collective, Order, Partly, Scope
from fenceproof.isa.warp import warps_of
from fenceproof.machine.handlers import handles
from fenceproof.machine.memory.cells import by_thread
from fenceproof.machine.memory.obligations import leave_open
from fenceproof.machine.state.events import Event
from fenceproof.machine.state.knowledge import LANE, WARP, whole_warps
from fenceproof.machine.state.tables import Group, Round
from fenceproof.machine.sync.fences import acquire, effective, release
from fenceproof.machine.sync.groups import beside, gather, gather_warps, live_lanes, merge, split
from fenceproof.machine.sync.idle import contribution
from fenceproof.machine.sync.optional import meet_in_teams, meet_in_warps
from fenceproof.machine.sync.phases import INIT_RELAXED
from fenceproof.machine.turn import Outcome, Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import members, partition, restrict, truth_of_mask
from fenceproof.terms.term import Value, is_concrete, is_data, is_varying, memo, per_thread, size_of

BARRIERS = 16
_LARGEST_SHUFFLED = 150  # atoms; each step of a reduction doubles a term, so beyond this its value is given up
_WARP = 0xFFFFFFFF


@handles(Barrier)
def barrier(turn: Turn, effect: Barrier) -> Outcome | None:
    run, state, group = turn.run, turn.state, turn.group
    if effect.aligned and not gather_warps(turn):
        return Outcome.BLOCKED
    (lanes, (number, given)), *others = turn.cases(turn.unsigned(effect.number), turn.unsigned(effect.count))
    if others:
        split(run, state, group, group.mask ^ lanes)
        turn.lanes = lanes
    count, key, name = None if effect.count is None else given, (group.cta, number), f"barrier {number}"
    event = turn.event(
        f"arrives at {name}" + (f", which counts {count} threads" if count else ""), barrier=name, phase=0
    )
    if number >= BARRIERS:
        turn.fail("out-of-bounds", f"a CTA has {BARRIERS} barriers, and no {name}", event)
    if count is not None and (count % 32 or not count):
        turn.fail("arrival-mismatch", f"the count of {name} is {count}, which is no positive multiple of 32", event)
    turn.entangled |= key in state.rounds or bool(effect.reduction)
    filling = state.rounds.get(key) or Round(count, bool(effect.reduction))
    counts = {run.width if c is None else c for c in (count, filling.needs)}
    if len(counts) > 1 or filling.reduces != bool(effect.reduction):
        message = f"the arrivals of one round of {name} disagree on its count, or on `.red`"
        turn.fail(
            "arrival-mismatch",
            message,
            event,
            _last_arrival(turn, name),
            fix="give each set of warps a barrier of its own",
        )
    turn.cover("synchronizes at" if effect.waits else "arrives at", name)
    run.notes.barrier_counts.setdefault(name, None)
    group.held, state.rounds[key] = key, filling._replace(needs=count or filling.needs, present=filling.present | lanes)
    advance_round(turn, key)
    return Outcome.MOVED


def _last_arrival(turn: Turn, name: str, threads: int = -1) -> Event | None:
    return turn.earlier(
        threads & turn.run.cta_threads(turn.group.cta), lambda e: e.barrier == name and e.gives is not None
    )


def advance_round(turn: Turn, key: tuple[int, int]) -> None:
    """Lets the warps arrive whose live lanes are all there, and ends the round if it is full."""
    run, state, (cta, number) = turn.run, turn.state, key
    filling, live, shift = state.rounds[key], live_lanes(run, state, cta), cta * run.width
    name, holder, marker = f"barrier {number}", run.holder("barrier", key), run.tokens.marker(("barrier", key), "round")
    ready = filling.present & ~whole_warps(live & ~filling.present)
    arrived, threads = filling.arrived | ready, ready << shift
    phase, counted = state.phases.get(("barrier", key), 0), filling.counted + whole_warps(ready).bit_count()
    if ready:
        event = turn.event(f"arrives at {name}", ready, barrier=name, phase=phase, gives=(name, cta, phase))
        fix = "give each set of warps a barrier of its own, and a count of exactly its threads"
        again = ready & filling.arrived
        syncs = all(_effect(turn, group).waits for group in state.groups if group.held == key and group.mask & again)
        if again and not (filling.needs and syncs and run.allows("arrive-then-sync")):
            turn.fail(
                "arrival-mismatch",
                f"a warp arrives twice in one round of {name}",
                event,
                _last_arrival(turn, name),
                fix=fix,
            )
        crowded = filling.needs is not None and counted > filling.needs
        if (fact := state.order.unknown_to(marker, threads, any_lane=True)) is not None or crowded:
            message = f"which warps make up a round of {name} depends on the schedule"
            message += f": {counted} threads can arrive, and it takes {filling.needs}" if crowded else ""
            turn.fail(
                "arrival-mismatch",
                message,
                event,
                _last_arrival(turn, name, fact.lanes if fact else -1),
                fix=fix,
                reverse=True,
            )
        state.order.add(run.tokens.marker(("arriving", key), "round"), threads, LANE | WARP)
        if run.tracing:
            state.trace = event
    full = not live & ~arrived if filling.needs is None else counted == filling.needs
    waiting = [g for g in state.groups if g.held == key and g.mask & arrived & ~(filling.present & ~ready)]
    leaving = [g for g in waiting if g.mask & ready and not _effect(turn, g).waits]
    passing = [g for g in waiting if _effect(turn, g).waits] if full else []
    receivers = sum(g.mask & arrived for g in passing) << shift
    for table in (state.order, state.cause):
        if ready:
            table.flow(threads, receivers if full else holder, threads)
        if full and filling.arrived:
            table.hand_over(holder, receivers)
    if full and filling.needs is None and live != run.full:
        state.order.flow(run.holder("exit", cta), receivers)
    state.changes += bool(leaving)
    state.rounds[key] = filling._replace(present=filling.present & ~ready, arrived=arrived, counted=counted)
    if full:
        _end_round(turn, key, arrived, passing, receivers)
    _move_on(turn, [*leaving, *passing], arrived)


def _effect(turn: Turn, group: Group) -> Barrier:
    effect = turn.run.program.steps[group.pc].effect
    assert isinstance(effect, Barrier)
    return effect


def _end_round(turn: Turn, key: tuple[int, int], arrived: int, passing: list[Group], receivers: int) -> None:
    run, state, cta = turn.run, turn.state, key[0]
    filling, marker = state.rounds.pop(key), run.tokens.marker(("barrier", key), "round")
    if filling.present:
        state.rounds[key] = filling._replace(arrived=0, counted=0)
    partial = run.cta_threads(cta) & state.live & ~receivers
    state.order.rename({marker: 0, run.tokens.marker(("arriving", key), "round"): marker if partial else 0})
    if partial and run.kernel.has(BulkCopy):
        reads = run.tokens["generic"] & run.tokens["read"] & run.tokens["shared"]
        turn.cross(state.cause, ("met", receivers), reads, receivers)
    if filling.reduces:
        _reduce(turn, passing, arrived)
    if run.tracing:
        name, phase = f"barrier {key[1]}", state.phases.get(("barrier", key), 0)
        state.phases["barrier", key] = phase + 1
        for group in passing:
            node = run.program.steps[group.pc].node
            takes = ((name, cta, phase),)
            state.trace = Event(
                node,
                cta,
                group.mask & arrived,
                f"passes {name}",
                barrier=name,
                phase=phase,
                takes=takes,
                previous=state.trace,
            )


def _reduce(turn: Turn, groups: list[Group], arrived: int) -> None:
    effects = [_effect(turn, group) for group in groups]
    if not any(turn.is_used(effect.result) for effect in effects):
        return
    voters = zip(groups, effects, strict=True)
    ballots = [contribution(turn, group, effect.vote or 0, 1, in_warps=False) for group, effect in voters]
    if turn.run.patience == 1 and any(is_varying(ballot) and is_data(ballot) for ballot in ballots):
        turn.run.blame.has_blurred = True
        count, answer = turn.fresh(32, 0, most=arrived.bit_count()), turn.fresh(1, 0)
        for group, effect in zip(groups, effects, strict=True):
            group.values[effect.result] = count if effect.reduction == "popc" else answer
        return
    votes = [
        (vote, lanes.bit_count())
        for group, ballot in zip(groups, ballots, strict=True)
        for vote, lanes in partition(ballot, group.mask & arrived).items()
    ]
    results: dict[str, Value] = {
        "popc": reduce(t.add, (t.scale(vote, count) for vote, count in votes)),
        "and": reduce(t.both, (vote for vote, _ in votes)),
        "or": reduce(t.either, (vote for vote, _ in votes)),
    }
    for group, effect in zip(groups, effects, strict=True):
        group.values[effect.result] = results[effect.reduction]


def _move_on(turn: Turn, groups: list[Group], lanes: int) -> None:
    run, state = turn.run, turn.state
    moved = []
    for group in groups:
        if group.mask & ~lanes:
            split(run, state, group, group.mask & ~lanes)
        group.held, group.pc = None, group.pc + 1
        moved.append(group)
    for group in moved if len(moved) > 1 else ():
        if group.mask:
            merge(run, state, group, [other for other in beside(state, group, lanes) if other.joins == group.joins])


@handles(ClusterBarrier)
def cluster_barrier(turn: Turn, effect: ClusterBarrier) -> Outcome | None:
    run, state = turn.run, turn.state
    if effect.aligned and not gather_warps(turn):
        return Outcome.BLOCKED
    first, threads = run.cluster_ctas(turn.group.cta)[0], turn.threads
    arrived, passing = state.clusters.get(first, (0, 0))
    filling, done = run.holder("cluster", first), run.holder("cluster done", first)
    order = effective(run, Order(Scope.CLUSTER, effect.ordered, effect.ordered))
    name, phase = "the cluster barrier", state.phases.get(("cluster", first), 0)
    turn.cover("waits on" if effect.waits else "arrives on", name)
    run.notes.barrier_counts.setdefault(name, None)
    if effect.waits:
        if threads & ~passing:
            return Outcome.BLOCKED
        state.order.flow(done, threads)
        acquire(turn, threads, order, Scope.CLUSTER, done)
        state.clusters[first] = arrived, passing & ~threads
        turn.record(f"passes {name}", barrier=name, phase=phase - 1, takes=((name, first, phase - 1),))
        return None
    if threads & (arrived | passing):
        turn.fail(
            "arrival-mismatch",
            f"a thread arrives on {name} again without having waited",
            turn.event(f"arrives on {name}"),
        )
    state.order.flow(threads, filling, threads)
    release(turn, threads, order, Scope.CLUSTER, filling)
    if not order.release:
        state.cause.derive(INIT_RELAXED, run.tokens["init"], threads, holder=filling)
    state.clusters[first] = arrived | threads, passing
    state.changes += 1
    turn.record(f"arrives on {name}", barrier=name, phase=phase, gives=(name, first, phase))
    advance_cluster(turn, first)
    return None


def advance_cluster(turn: Turn, first: int) -> None:
    run, state = turn.run, turn.state
    arrived, passing = state.clusters.get(first, (0, 0))
    if arrived and not state.live & sum(map(run.cta_threads, run.cluster_ctas(first))) & ~arrived:
        for table in (state.order, state.cause):
            table.hand_over(run.holder("cluster", first), run.holder("cluster done", first))
        # What a thread has done between its arrival and its exit precedes only the next round.
        state.order.flow(sum(run.holder("exit", cta) for cta in run.cluster_ctas(first)), run.holder("cluster", first))
        state.clusters[first] = 0, passing | arrived
        if run.tracing:
            state.phases["cluster", first] = state.phases.get(("cluster", first), 0) + 1


@memo
def _teams(lanes: int, mask: int) -> tuple[int, ...]:
    return tuple(mask << members(warp)[0] // 32 * 32 for warp in warps_of(lanes))


def teams_of(turn: Turn, effect: Collective) -> list[int]:
    teams: list[int] = []
    for lanes, (mask,) in turn.cases(turn.unsigned(effect.members, default=_WARP)):
        teams += (own := _teams(lanes, mask))
        if outside := lanes & ~sum(own):
            message = f"a lane runs `{turn.node.name}` but is not in its own member mask"
            turn.fail("divergence", message, turn.event(f"gives the mask {mask:#010x}", outside))
    if len(teams) > 1 and sum(teams) != reduce(int.__or__, teams):
        message = f"the lanes of `{turn.node.name}` give masks that overlap but differ"
        turn.fail("divergence", message, turn.event("give different masks"))
    return teams


@handles(Collective)
def collective(turn: Turn, effect: Collective) -> Outcome | None:
    run, group = turn.run, turn.group
    is_known = not (group.folds or turn.stands_for_many) and is_concrete(turn.unsigned(effect.members))
    if not (is_known or run.program.slice.needs_its_threads(turn.node)):
        if not run.program.slice.waits_for_nobody(turn.node):
            leave_open(turn, "divergence", "just the lanes in its mask come to this instruction", [turn.node])
        turn.write_unknown(effect.results)
        return None
    if effect.team and not gather_warps(turn, effect.team, whole=True):
        return Outcome.BLOCKED
    mask, teams = turn.lanes, teams_of(turn, effect)
    if sum(teams) != mask:
        if not gather(turn, teams):
            return _meet_elsewhere(turn, teams) if effect.orders_memory else Outcome.BLOCKED
        if group.mask != mask:
            return Outcome.MOVED  # the lanes that joined have their own masks to check
        teams = [team & mask for team in teams]
    results = effect.results
    if results and any(map(turn.is_used, results)):
        large = any(size_of(turn.values[slot]) > _LARGEST_SHUFFLED for slot in effect.inputs)
        values: Sequence[Value | Partly | None] = [None] * len(results)
        if effect.function and not large and turn.node not in run.program.slice.cut:
            bits = 1 if turn.node.name == "vote.sync" else 64 if "b64" in turn.node.instruction.opcode else 32
            given = [run.exchanged(contribution(turn, group, slot, bits, in_warps=True)) for slot in effect.inputs[:1]]
            values = effect.function(tuple(teams), run.threads, *given, *[turn.values[s] for s in effect.inputs[1:]])
        for slot, value in zip(results, values, strict=False):
            if isinstance(value, Partly):
                anything = turn.fresh(32, run.thread_ids)
                turn.write(slot, t.select(truth_of_mask(value.undefined, run.threads), anything, value.value))
            elif value is None and turn.node.name in ("vote.sync", "redux.sync"):
                leaders = by_thread(run.threads, [(team, members(team)[0]) for team in teams])
                turn.write(slot, turn.fresh(run.program.bits(slot), restrict(leaders, turn.lanes)))
            elif value is None:
                turn.write_unknown([slot])
            else:
                turn.write(slot, value)
    if effect.elects:
        run.assume("`elect.sync` picks the lowest lane of its mask")
        for team in (team << group.cta * run.width for team in teams if run.tokens["elected"]):
            turn.state.cause.flow(team, team & -team, team, only=run.tokens["elected"])
        turn.entangled |= bool(run.precision.elected)
    _meet(turn, teams, effect.orders_memory)
    return None


@handles(ActiveMask)
def active_mask(turn: Turn, effect: ActiveMask) -> None:
    """Which lanes run together is up to the hardware. The two extremes stand for all."""
    run = turn.run
    if turn.group.folds or turn.stands_for_many:
        turn.write_unknown([effect.result])
        return
    alone = not run.precision.flags and turn.choose(2)  # lanes that signal one by one have too many orders
    run.assume(
        "`activemask` gives all the lanes that came the same way" + ", or each lane alone" * (not run.precision.flags)
    )
    lanes = (1 << thread if alone else turn.lanes for thread in range(run.threads))
    masks = [mask >> thread - thread % 32 & _WARP for thread, mask in enumerate(lanes)]
    turn.write(effect.result, t.congruent(per_thread(masks), 32))


def _meet(turn: Turn, teams: list[int], orders_memory: bool) -> None:
    run, state, shift = turn.run, turn.state, turn.group.cta * turn.run.width
    everyone = sum(teams)
    for table in (state.order, state.cause) if orders_memory else (state.order,):
        if whole_warps(everyone) & run.full == everyone and len(teams) * 32 == whole_warps(everyone).bit_count():
            meet_in_warps(turn, table, everyone << shift)
        else:
            meet_in_teams(turn, table, [team << shift for team in teams])
    if orders_memory:
        turn.cover("synchronizes the warp")
        for team in teams if run.tracing else ():
            channel = object()
            turn.record("meets at `bar.warp.sync`", team, gives=channel, takes=(channel,))


def _meet_elsewhere(turn: Turn, teams: list[int]) -> Outcome:
    """The lanes of `bar.warp.sync` may come from different instructions, if they give the same mask."""
    run, state, cta = turn.run, turn.state, turn.group.cta
    turn.entangled = True
    for team in teams:
        present = []
        for other in state.groups:
            step = run.program.steps[other.pc]
            if other.cta != cta or not other.mask & team or not isinstance(step.effect, Collective):
                continue
            if step.effect.orders_memory and team in teams_of(Turn(run, state, other, step), step.effect):
                present.append(other)
        needed = team & live_lanes(run, state, cta)
        if not needed & ~sum(other.mask for other in present):
            _meet(turn, [needed], orders_memory=True)
            for other in present:
                split(run, state, other, other.mask & team).pc += 1
            return Outcome.MOVED
    return Outcome.BLOCKED
