"""CTA barriers and the cluster barrier."""

from __future__ import annotations

from fenceproof.oracles.interpret import clocks
from fenceproof.oracles.interpret.clocks import CLUSTER, EXEC, Mark
from fenceproof.oracles.interpret.lanes import ALL, WARP, at, lowest
from fenceproof.oracles.interpret.lifetimes import not_before
from fenceproof.oracles.interpret.program import Op, Text, decodes
from fenceproof.oracles.interpret.state import Machine, Round, Warp
from fenceproof.oracles.interpret.steps.collectives import Party, by_mask, whole_warp
from fenceproof.oracles.interpret.steps.fences import released_by
from fenceproof.ptx.syntax import Instruction

BARRIERS = 16


def _number_and_count(text: Text) -> list[int]:
    return [text.register(operand) for operand in (text.operands[1:-1] if text.has("red") else text.operands)]


def _arrive(machine: Machine, warp: Warp, party: Party, lanes: int) -> None:
    (text, own), log = party[0], machine.log
    instruction, cta = text.instruction, machine.ctas[warp.cta]
    number, *counts = (at(warp.registers[register], lowest(own)) for register in _number_and_count(text))
    count = counts[0] if counts else None
    if number >= BARRIERS:
        log.report("out-of-bounds", [instruction], f"there is no barrier {number}")
    filling = cta.rounds.get(number, Round())
    mark = Mark(warp.first, lanes, warp.tick(lanes), instruction)
    past = warp.publish(lanes, mark.time)
    sites = [instruction, *(m.instruction for m in (*filling.arrivals, *filling.earlier))]
    whole = WARP * machine.world.warps_per_cta
    mixed = any((".red" in m.instruction.opcode) != text.has("red") for m in filling.arrivals)
    again = warp.index in filling.warps and (
        text.has("arrive") or not count or not machine.world.allows("arrive-then-sync")
    )
    if count is not None and (not count or count % WARP):
        log.report("arrival-mismatch", sites, f"the count {count} is not a positive multiple of 32")
    elif filling.arrivals and ((count or whole) != (filling.expected or whole) or mixed or again):
        log.report("arrival-mismatch", sites, f"the arrivals of one round of barrier {number} do not fit together")
    early = machine.pairings is None and not_before(past, EXEC, filling.earlier)
    if early or not machine.pair(machine.identity, filling.number):
        log.report("arrival-mismatch", sites, f"the warp can join either of two rounds of barrier {number}")

    warp.at_barrier = not text.has("arrive")
    if not warp.at_barrier:
        warp.update(lanes, lambda view: view.acquire(past.only(clocks.EXEC_ROWS)))
    true = sum((t.predicate(t.operands[-1])(warp) & part).bit_count() for t, part in party if t.has("red"))
    cta.rounds[number] = filling._replace(
        expected=count,
        arrivals=filling.arrivals | {mark},
        warps=filling.warps | {warp.index},
        waiting=filling.waiting | {warp.index} if warp.at_barrier else filling.waiting,
        gathered=past.join(filling.gathered),
        true=filling.true + true,
        threads=filling.threads + lanes.bit_count(),
    )
    _release_if_full(machine, warp.cta, number)


def _release_if_full(machine: Machine, index: int, number: int) -> None:
    cta = machine.ctas[index]
    filling = cta.rounds[number]
    missing = any(warp.live and warp.index not in filling.warps for warp in machine.warps_of(index))
    if not filling.gathered or (WARP * len(filling.arrivals) < filling.expected if filling.expected else missing):
        return
    message, times = filling.gathered, {(m.first - clocks.PRIVATE) // WARP: m.time for m in filling.arrivals}
    if not filling.expected:
        message = message.join(cta.farewell)
    if len(filling.warps) < machine.world.warps_per_cta:
        for mark in filling.arrivals:
            message = message.learn(mark.first, mark.lanes, mark.time, clocks.MET_AT_BARRIER)
    for waiter in filling.waiting:
        warp = machine.warps[waiter]
        warp.synchronize(warp.live, message)
        warp.at_barrier, warp.reduced = False, (filling.true, filling.threads)
        warp.met.update(times)
    cta.rounds[number] = Round(filling.number + 1, earlier=filling.arrivals)


@decodes("bar", "barrier")
def cta_barrier(text: Text) -> list[Op]:
    _number_and_count(text)
    result = text.register(text.operands[0])
    text.register(text.operands[-1], "pred")
    if text.name == "bar" or text.has("aligned"):
        arrive = whole_warp(text, lambda machine, warp, lanes: _arrive(machine, warp, [(text, lanes)], lanes))
    else:
        arrive = by_mask(text, _arrive, ALL)
    arrive.shared = True

    def wait(machine: Machine, warp: Warp, lanes: int) -> int:
        if warp.at_barrier:
            return 0
        if text.has("red"):
            true, threads = warp.reduced
            warp.set(result, true if text.has("popc") else int(true == threads if text.has("and") else true > 0), lanes)
        return lanes

    def stuck(machine: Machine, warp: Warp, lanes: int) -> tuple[str, list[Instruction]]:
        rounds = machine.ctas[warp.cta].rounds.values()
        return "deadlock", [m.instruction for r in rounds if warp.index in r.waiting for m in r.arrivals]

    return [arrive] if text.has("arrive") else [arrive, Op(run=wait, stuck=stuck)]


def _open_cluster_barrier(machine: Machine, cta: int) -> None:
    cluster = machine.clusters[cta // machine.world.cluster_size]
    warps = (warp for peer in machine.world.cluster_of(cta) for warp in machine.warps_of(peer))
    if cluster.arrived and not any(warp.live & ~cluster.arrived.get(warp.index, 0) for warp in warps):
        cluster.may_pass, cluster.arrived, cluster.complete = cluster.arrived, {}, cluster.gathered
        cluster.gathered, cluster.departed = clocks.joined(cluster.gathered, cluster.departed), None


@decodes("barrier.cluster")
def cluster_barrier(text: Text) -> Op:
    def arrive(machine: Machine, warp: Warp, lanes: int) -> bool:
        cluster = machine.clusters[warp.cta // machine.world.cluster_size]
        if lanes & (cluster.arrived.get(warp.index, 0) | cluster.may_pass.get(warp.index, 0)):
            machine.log.report("arrival-mismatch", [text.instruction], "a thread arrives twice in one round")
        if text.has("aligned"):
            warp.meet(lanes)
        time = warp.tick(lanes)
        rows = (*clocks.RELAXED_ROWS, clocks.INIT_IF_RELEASED)
        message = released_by(warp, lanes, time, None if text.has("relaxed") else CLUSTER, CLUSTER, rows)
        cluster.gathered = message.join(cluster.gathered)
        cluster.arrived[warp.index] = cluster.arrived.get(warp.index, 0) | lanes
        _open_cluster_barrier(machine, warp.cta)
        return True

    def wait(machine: Machine, warp: Warp, lanes: int) -> bool:
        cluster = machine.clusters[warp.cta // machine.world.cluster_size]
        message = cluster.complete
        if message is None or lanes & ~cluster.may_pass.get(warp.index, 0):
            return False
        cluster.may_pass[warp.index] &= ~lanes
        warp.update(lanes, lambda view: view.acquire(message))
        return True

    act = arrive if text.has("arrive") else wait
    return whole_warp(text, act) if text.has("aligned") else Op(run=lambda m, warp, lanes: lanes * act(m, warp, lanes))


def release_after_exit(machine: Machine, warp: Warp) -> None:
    _open_cluster_barrier(machine, warp.cta)
    for number in [] if warp.live else list(machine.ctas[warp.cta].rounds):
        _release_if_full(machine, warp.cta, number)
