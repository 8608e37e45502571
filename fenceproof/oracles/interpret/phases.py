"""The state machine of an mbarrier, and the checks that each event falls into the same phase in every schedule.

A single run reads that from the clocks. The explorer compares its interleavings instead (`Machine.pairings`).
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from fenceproof.oracles.interpret import clocks
from fenceproof.oracles.interpret.clocks import EXEC, EXEC_ROWS, Clock, Mark, joined
from fenceproof.oracles.interpret.lifetimes import not_before
from fenceproof.oracles.interpret.state import Barrier, Flight, Machine

LIMIT = (1 << 20) - 1
ASYNCHRONOUS = ("cp.", "wgmma.mma", "tcgen05.mma", "tcgen05.cp", "tcgen05.commit", "tcgen05.ld", "tcgen05.st",
                "st.async", "red.async", "clusterlaunchcontrol.try")  # fmt: skip
Place = tuple[int, int]  # CTA and offset


class Event(NamedTuple):
    """Lanes that know the same, or an asynchronous operation, act on a barrier."""

    mark: Mark
    clock: Clock
    identity: Hashable
    in_order: bool = True  # it follows the earlier events of its own column

    def misses(self, row: int, marks: frozenset[Mark] | tuple[Mark, ...]) -> list[Mark]:
        return not_before(self.clock, row, marks, self.mark.first, self.mark.lanes * self.in_order)


def find(machine: Machine, place: Place, event: Event) -> Barrier | None:
    """The barrier at `place` if it is valid. Its init must be visible."""
    barrier, instruction = machine.ctas[place[0]].barriers.get(place[1]), event.mark.instruction
    if barrier is None:
        machine.log.report("barrier-init", [instruction], "the mbarrier is not initialized")
        return None
    if barrier.ended_by:
        machine.log.report("barrier-init", [instruction, barrier.ended_by], "the mbarrier is no longer valid")
        return None
    if event.misses(clocks.INIT, (barrier.init,)):
        habit = instruction.opcode.startswith("mbarrier") and not event.misses(clocks.INIT_IF_RELEASED, (barrier.init,))
        rule = "init-behind-relaxed-cluster-barrier" if habit else ""
        machine.log.report("barrier-init", [instruction, barrier.init.instruction], "the init is not visible", rule)
    return barrier


def count(
    machine: Machine,
    place: Place,
    barrier: Barrier,
    event: Event,
    messages: tuple[Clock, Clock | None],
    *,
    arrivals: int = 0,
    tx: int = 0,
    announces: bool = False,
) -> None:
    """One atomic step. `announces`: it only holds the phase open, so an arrival has to follow it."""
    log, mark = machine.log, event.mark
    kind = "tx-mismatch" if tx and not arrivals else "arrival-mismatch"
    sites = [mark.instruction, *barrier.sites()]
    by_clocks = machine.pairings is None
    if (by_clocks and event.misses(EXEC, barrier.parts[1])) or not machine.pair(event.identity, barrier.phase):
        log.report(kind, sites, f"line {mark.instruction.line} can count towards either of two phases")
    elif arrivals > 0 and barrier.phase and not _follows_a_wait(barrier, event):
        log.report("phase-race", sites, f"no wait has seen phase {barrier.phase - 1}", "phase-never-observed")
    if not 0 <= barrier.pending - arrivals <= LIMIT:
        log.report("arrival-mismatch", sites, f"{arrivals} arrivals come while {barrier.pending} are pending")
    if abs(barrier.tx + tx) > LIMIT:
        log.report("tx-mismatch", sites, "the count of bytes overflows")

    announced = barrier.announced | {mark} if announces else barrier.announced
    if arrivals > 0 and announced and not mark.instruction.opcode.startswith("cp.async"):
        announced = frozenset(not_before(messages[0], EXEC, announced))
    barrier = barrier._replace(
        pending=max(barrier.pending - arrivals, 0),
        tx=barrier.tx + tx,
        near=messages[0].join(barrier.near),
        far=joined(barrier.far, messages[1]),
        parts=(barrier.parts[0] | {mark}, *barrier.parts[1:]),
        announced=announced,
    )
    machine.ctas[place[0]].barriers[place[1]] = (
        barrier if barrier.pending or barrier.tx else _complete(machine, barrier)
    )


def _follows_a_wait(barrier: Barrier, event: Event) -> bool:
    clock, mark = event.clock, event.mark
    waited = sum({w.lanes for w in barrier.waits if w.first == mark.first and not mark.lanes & ~w.lanes})
    return bool(waited) or any(clock.unseen(EXEC, w.first, w.lanes, w.time) != w.lanes for w in barrier.waits)


def _complete(machine: Machine, barrier: Barrier) -> Barrier:
    assert barrier.near
    if machine.pairings is None:
        for mark in barrier.announced:
            kind = "arrival-mismatch" if mark.instruction.opcode.startswith("cp.async") else "tx-mismatch"
            machine.log.report(kind, [mark.instruction, *barrier.sites()], "the last arrival can come before it")
        for mark in not_before(barrier.near, EXEC, barrier.waits):
            message = f"the wait can still be polling when phase {barrier.phase} completes"
            machine.log.report("phase-race", [mark.instruction, *barrier.sites()], message)
    machine.stir()
    return barrier._replace(
        phase=barrier.phase + 1,
        pending=barrier.expected,
        complete=(barrier.near, barrier.far),
        parts=(frozenset(), *barrier.parts[:2]),
        announced=frozenset(),
        waits=frozenset(),
    )


def pass_wait(machine: Machine, place: Place, barrier: Barrier, event: Event, by_token: bool) -> None:
    early = machine.pairings is None and not by_token and event.misses(EXEC, barrier.parts[2])
    if early or not machine.pair(event.identity, barrier.phase):
        sites = [event.mark.instruction, *barrier.sites()]
        machine.log.report("phase-race", sites, "the wait can pass on either of two phases")
    machine.ctas[place[0]].barriers[place[1]] = barrier._replace(waits=barrier.waits | {event.mark})


def _is_commit(flight: Flight) -> bool:
    return flight.instruction.opcode.startswith("tcgen05.commit")


def land(machine: Machine, flight: Flight) -> None:
    """Completes an asynchronous operation. It publishes its own accesses, and of its issuer only the execution."""
    machine.flights = tuple(other for other in machine.flights if other is not flight)
    if flight.barrier is None or flight.history is None:
        return
    message = flight.history.only(EXEC_ROWS).learn(flight.stream, flight.lanes, flight.time)
    if _is_commit(flight):
        message = message.learn(flight.stream, flight.lanes, flight.time, clocks.BEFORE_THREAD_SYNC)
        message = message.join(flight.history) if machine.world.allows("commit-releases") else message
    mark = Mark(flight.stream, flight.lanes, flight.time, flight.instruction)
    event = Event(mark, flight.history, flight.identity, in_order=_is_commit(flight))
    if barrier := find(machine, flight.barrier, event):
        amounts = (1, 0) if flight.bytes is None else (0, -flight.bytes)
        count(machine, flight.barrier, barrier, event, (message, None), arrivals=amounts[0], tx=amounts[1])


def can_land(machine: Machine) -> list[Flight]:
    """One thread's commits arrive in the order of their issue; all else lands in any order."""
    oldest: dict[tuple[int, int], int] = {}
    for flight in machine.flights:
        oldest.setdefault((flight.stream, flight.lanes), flight.time)
    return [f for f in machine.flights if not _is_commit(f) or oldest[f.stream, f.lanes] == f.time]
