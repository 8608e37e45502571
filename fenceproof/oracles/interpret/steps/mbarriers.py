"""The `mbarrier` instructions."""

from __future__ import annotations

from collections.abc import Iterator

from fenceproof.oracles.interpret import clocks, phases
from fenceproof.oracles.interpret.addressing import lane_slots, locate, touch_as_lanes
from fenceproof.oracles.interpret.clocks import CLUSTER, CTA, RELAXED_ROWS, Clock, Mark, View
from fenceproof.oracles.interpret.integers import WORD
from fenceproof.oracles.interpret.lanes import at, each, lowest, partition
from fenceproof.oracles.interpret.lifetimes import BARRIER_BYTES, end_barrier, keep_alive, still_in_use
from fenceproof.oracles.interpret.phases import LIMIT, Event, Place
from fenceproof.oracles.interpret.program import Op, Pointer, Text, assign, decodes
from fenceproof.oracles.interpret.shadow import Access
from fenceproof.oracles.interpret.spins import is_spin
from fenceproof.oracles.interpret.state import Barrier, Machine, Warp
from fenceproof.oracles.interpret.steps.fences import released_by
from fenceproof.ptx.syntax import Address, Immediate, Instruction


def barrier_at(machine: Machine, warp: Warp, pointer: Pointer, address: int, own: bool = False) -> Place | None:
    found = locate(machine, warp, pointer, address, 8, 8)
    if found and (found[0].space != "shared" or (own and found[0].cta != warp.cta)):
        machine.log.report("out-of-bounds", [pointer.instruction], "the instruction cannot reach that mbarrier")
        return None
    return found and (found[0].cta, found[1])


def events(machine: Machine, warp: Warp, lanes: int, instruction: Instruction) -> Iterator[Event]:
    for held, view in list(warp.viewers(lanes)):
        yield Event(Mark(warp.first, held, warp.now(held), instruction), view.clock, machine.identity)


@decodes("mbarrier.init", "mbarrier.inval")
def begin_or_end(text: Text) -> Op:
    pointer, instruction, begins = text.pointer(0), text.instruction, text.has("init")
    counts = text.register(text.operands[-1])
    access = Access(instruction, True, marks=frozenset({"barrier"}))

    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        addresses, log = pointer.read(warp), machine.log
        for slot in lane_slots(machine, warp, lanes, access, pointer, 8):
            touch_as_lanes(machine, warp, slot, warp.registers[counts] if begins else 0)
        for lane in each(lanes):
            if not (place := barrier_at(machine, warp, pointer, at(addresses, lane), own=True)):
                continue
            (event,) = events(machine, warp, 1 << lane, instruction)
            cta = machine.ctas[place[0]]
            old = cta.barriers.get(place[1]) if begins else phases.find(machine, place, event)
            if old and not old.ended_by:
                uses = still_in_use(old, event.clock, warp.first, 1 << lane)
                if uses or begins:
                    sites, rule = [instruction, old.init.instruction, *uses], "" if uses else "idle-barrier-reused"
                    log.report("barrier-init", sites, "the mbarrier is still valid or in use", rule)
                end_barrier(machine, *place, instruction)
            if begins:
                expected = at(warp.registers[counts], lane) & WORD
                if not 1 <= expected <= LIMIT:
                    log.report("arrival-mismatch", [instruction], f"an mbarrier cannot expect {expected} arrivals")
                cta.barriers[place[1]] = Barrier(event.mark, expected, expected)
                cta.control &= ~(BARRIER_BYTES << place[1])
                machine.stir()
        return lanes

    return Op(run=run)


def _messages(machine: Machine, warp: Warp, mark: Mark, text: Text, owner: int) -> tuple[Clock, Clock | None]:
    """What any acquiring wait gets of an arrival, and what a wait of cluster scope gets."""
    scope = text.scope(CTA)
    releases = None if text.has("relaxed") or not text.modifiers[0].startswith("arrive") else scope
    local = released_by(warp, mark.lanes, mark.time, releases, CTA)
    if owner == warp.cta:
        return local, None
    rows: tuple[int, ...] = RELAXED_ROWS
    if machine.world.allows("remote-arrive-at-cta-scope"):
        excluded = clocks.IF_CAS_ACQUIRED, clocks.GLOBAL_WRITE, clocks.PEER_WRITE
        rows = tuple(row for row in range(machine.world.height) if row not in excluded)
    return local.only(rows), released_by(warp, mark.lanes, mark.time, releases, CLUSTER) if scope >= CLUSTER else None


@decodes("mbarrier.arrive", "mbarrier.arrive_drop", "mbarrier.expect_tx", "mbarrier.complete_tx")
def arrive(text: Text) -> Op:
    instruction, verb = text.instruction, text.modifiers[0]
    position = 0 if isinstance(text.operands[0], Address) else 1
    pointer, token = text.pointer(position), text.register(text.operands[0])
    amounts = text.register((*text.operands[position + 1 :], Immediate(1))[0])

    def step(machine: Machine, warp: Warp, place: Place, event: Event, amount: int) -> None:
        lanes = event.mark.lanes
        if place[0] != warp.cta:
            keep_alive(machine, place[0], warp.cta, event.mark, event.clock)
        if not (barrier := phases.find(machine, place, event)):
            return
        arrivals = 0 if not verb.startswith("arrive") else 1 if text.has("expect_tx") else amount
        tx = amount * (text.has("expect_tx") - text.has("complete_tx"))
        if lanes.bit_count() > 1 and (tx or arrivals * lanes.bit_count() > barrier.pending):
            for lane in each(lanes):  # the phase may end between two of them
                step(machine, warp, place, event._replace(mark=event.mark._replace(lanes=1 << lane)), amount)
            return
        arrivals *= lanes.bit_count()
        if verb == "arrive_drop":
            barrier = barrier._replace(expected=barrier.expected - arrivals)
        if text.has("noComplete") and arrivals >= barrier.pending:
            machine.log.report("arrival-mismatch", [instruction], "a .noComplete arrival completes the phase")
        if token:
            warp.set(token, barrier.phase | barrier.pending * text.has("noComplete") << 32, lanes)
        messages = _messages(machine, warp, event.mark, text, place[0])
        phases.count(machine, place, barrier, event, messages, arrivals=arrivals, tx=tx, announces=verb == "expect_tx")

    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        for group, (address, amount) in partition(lanes, pointer.read(warp), warp.registers[amounts]):
            if place := barrier_at(machine, warp, pointer, address):
                for event in events(machine, warp, group, instruction):
                    step(machine, warp, place, event, amount & WORD)
        warp.tick(lanes)
        return lanes

    return Op(run=run, shared=True)


@decodes("mbarrier.pending_count")
def pending_count(text: Text) -> Op:
    return assign([(text.register(text.operands[0]), lambda token: token >> 32)], [text.register(text.operands[1])])


@decodes("mbarrier.try_wait", "mbarrier.test_wait")
def wait(text: Text) -> Op:
    instruction, by_token, scope = text.instruction, not text.has("parity"), text.scope(CTA)
    result, pointer, awaited = text.register(text.operands[0]), text.pointer(1), text.register(text.operands[2])
    passed = text.predicate(text.operands[0])
    spins: dict[tuple[int, int], bool] = {}

    def acquire(view: View, barrier: Barrier) -> View:
        for distance, message in enumerate(barrier.complete):
            if message and distance <= scope and text.has("relaxed"):
                view = view.acquire(message.only(RELAXED_ROWS)).observe(message, distance)
            elif message and distance <= scope:
                view = view.acquire(message)
        return view

    def succeed(machine: Machine, warp: Warp, lanes: int, place: Place, expected: int) -> None:
        for event in events(machine, warp, lanes, instruction):
            if barrier := phases.find(machine, place, event):
                if by_token and barrier.phase > expected + 1:
                    machine.log.report("phase-race", [instruction, *barrier.sites()], "the token is too old")
                phases.pass_wait(machine, place, barrier, event, by_token)
                warp.update(event.mark.lanes, lambda view: acquire(view, barrier))

    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        done = 0
        for group, (address, expected) in partition(lanes, pointer.read(warp), warp.registers[awaited]):
            place = barrier_at(machine, warp, pointer, address, own=True)
            barrier = machine.ctas[place[0]].barriers.get(place[1]) if place else None
            expected &= WORD
            holds = machine.pass_invalid
            if barrier and not barrier.ended_by:
                holds = barrier.phase > expected if by_token else (barrier.phase ^ expected) & 1 == 1
            key = warp.index, lowest(group)
            if key not in spins and (machine.fail_poll or not holds):
                spins[key] = is_spin(text.program, warp, key[1], text.position, result, (pointer.register, awaited))
            holds = holds and not (machine.fail_poll and not spins[key])
            if place and holds:
                succeed(machine, warp, group, place, expected)
            elif place:
                for event in events(machine, warp, group, instruction):
                    phases.find(machine, place, event)
            if holds or not spins[key]:
                warp.set(result, int(holds), group)
                done |= group
        return done

    def stuck(machine: Machine, warp: Warp, lanes: int) -> tuple[str, list[Instruction]]:
        place = barrier_at(machine, warp, pointer, at(pointer.read(warp), lowest(lanes)))
        if not place or not (barrier := machine.ctas[place[0]].barriers.get(place[1])):
            return "barrier-init", []
        arrived = barrier.pending and barrier.pending < barrier.expected
        return "arrival-mismatch" if arrived else "deadlock" if barrier.pending else "tx-mismatch", barrier.sites()

    return Op(
        run=run,
        shared=True,
        polls=pointer.read,
        asks=pointer.read,
        stuck=stuck,
        spins=spins,
        passed=lambda warp, lanes: passed(warp) & lanes,
    )
