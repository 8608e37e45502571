"""The steps of a witness that have to happen in a given order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from fenceproof.oracles.interpret.lanes import WARP, at, each
from fenceproof.oracles.interpret.phases import ASYNCHRONOUS
from fenceproof.oracles.interpret.program import Op, Program
from fenceproof.oracles.interpret.state import Flight, Machine, Warp
from fenceproof.results import Step

Thread = tuple[int, int]  # CTA, and index within it
Site = tuple[int, int]  # line and column


class Pins:
    def __init__(self, program: Program, order: Sequence[Step]) -> None:
        self.order, self.turn, self.end = order, 0, len(order)
        self.sites: dict[Op, Site] = {}
        self._places: dict[tuple[Site, Thread, int, bool], int] = {}
        self._awaited = [{(step.cta, thread) for thread in step.threads} for step in order]
        self._runs: dict[tuple[Site, Thread], int] = defaultdict(int)
        self._last_poll: dict[tuple[Site, Thread], tuple[int, int]] = {}
        by_line = defaultdict(list)
        for op in program.ops:
            if op.run and not op.follows:
                by_line[op.instruction.line].append(op)
        for place, step in enumerate(order):
            on_line = by_line[step.site.ptx_line]
            for op in [op for op in on_line if op.instruction.column == step.site.ptx_column] or on_line:
                self.sites[op] = site = op.instruction.line, op.instruction.column
                completion = step.completion and op.instruction.opcode.startswith(ASYNCHRONOUS)
                for thread in self._awaited[place]:
                    self._places.setdefault((site, thread, step.occurrence, completion), place)

    def _threads(self, warp: Warp, lanes: int) -> list[tuple[int, Thread]]:
        return [(lane, (warp.cta, WARP * warp.rank + lane)) for lane in each(lanes)]

    def _occurrence(self, op: Op, warp: Warp, lane: int, thread: Thread) -> int:
        """The tries of a spin count as one."""
        key = self.sites[op], thread
        retry = op.polls and self._last_poll.get(key) == (at(op.polls(warp), lane), at(warp.time, lane))
        return self._runs[key] - bool(retry)

    def admit(self, machine: Machine, op: Op, warp: Warp, lanes: int) -> tuple[int, dict[int, int]]:
        """The lanes that may run `op` now, and the occurrence of each. Tells `machine` what their steps ask for."""
        occurrences = {lane: self._occurrence(op, warp, lane, thread) for lane, thread in self._threads(warp, lanes)}
        site, allowed, due = self.sites[op], lanes, False
        for lane, thread in self._threads(warp, lanes):
            place = self._places.get((site, thread, occurrences[lane], False), -1)
            due |= place == self.turn
            if self.turn < place < self.end:
                allowed &= ~(1 << lane)
            elif (
                machine.history is not None and place == self.turn < self.end and (step := self.order[place]).reads_from
            ):
                machine.reads_from[lane] = step.reads_from[min(step.threads.index(thread[1]), len(step.reads_from) - 1)]
            if 0 <= (place := self._places.get((site, thread, occurrences[lane], True), -1)) < self.end:
                machine.completion_pins[lane] = place
        if op.gathers and allowed != lanes:  # the lanes of a collective go together
            allowed = lanes * due
        return allowed, occurrences

    def ran(self, machine: Machine, op: Op, warp: Warp, lanes: int, occurrences: dict[int, int]) -> None:
        site = self.sites[op]
        for lane, thread in self._threads(warp, lanes):
            self._runs[site, thread] = occurrences[lane] + 1
            if op.polls and not op.passed:
                self._last_poll[site, thread] = at(op.polls(warp), lane), at(warp.time, lane)
            for completion in (False, True):
                if (place := self._places.get((site, thread, occurrences[lane], completion))) is not None:
                    self._awaited[place].discard(thread)
        machine.reads_from, machine.completion_pins = {}, {}
        self.advance(machine)

    def due_warps(self) -> set[tuple[int, int]]:
        """The CTA and rank of each warp that the current step waits for."""
        return {(cta, thread // WARP) for cta, thread in self._awaited[self.turn]} if self.turn < self.end else set()

    def holds(self, flight: Flight) -> bool:
        return self.turn < flight.pin < self.end

    def advance(self, machine: Machine) -> None:
        while self.turn < self.end and not self._awaited[self.turn]:
            if any(flight.pin == self.turn for flight in machine.flights):
                break
            self.turn += 1

    def give_up(self) -> Step | None:
        """Drops the step whose turn it is and all after it. None if there was none."""
        step, self.end = self.order[self.turn] if self.turn < self.end else None, min(self.turn, self.end)
        return step
