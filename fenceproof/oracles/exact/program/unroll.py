"""Runs all threads through the control flow, joining paths where they meet, up to a bound on symbolic loops."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from fenceproof.graphs import Cycle
from fenceproof.launch.types import Launch
from fenceproof.model import Model
from fenceproof.oracles.exact.events import Place
from fenceproof.oracles.exact.limits import TooLarge, check_time
from fenceproof.oracles.exact.liveness import liveness
from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.flow import JUMPS, Flow
from fenceproof.oracles.exact.program.inputs import Inputs
from fenceproof.oracles.exact.program.lane import Context, Lane
from fenceproof.oracles.exact.program.layout import Layout
from fenceproof.oracles.exact.program.operations import Thread
from fenceproof.oracles.exact.program.origins import NO_ORIGIN, ORIGIN_BITS
from fenceproof.oracles.exact.program.spins import Round
from fenceproof.oracles.exact.program.steps import decode
from fenceproof.oracles.exact.program.undefined import Undefined
from fenceproof.oracles.exact.program.values import Value
from fenceproof.ptx.syntax import Function

MAX_STEPS = 400_000


@dataclass(slots=True)
class _State:
    guard: Value
    registers: dict[str, Value]
    origins: dict[str, Value]

    def under(self, guard: Value) -> _State:
        return _State(guard, dict(self.registers), dict(self.origins))

    def agrees_with(self, other: _State, names: Iterable[str]) -> bool:
        return all(
            self.registers.get(name) == other.registers.get(name) and self.origins.get(name) == other.origins.get(name)
            for name in names
        )


class Program:
    """The operations of every thread of the launch."""

    def __init__(self, kernel: Function, launch: Launch, model: Model, bound: int, deadline: float | None) -> None:
        self.kernel, self.bound, self._deadline = kernel, bound, deadline
        self._steps = [decode(instruction) for instruction in kernel.instructions]
        self.flow = Flow(kernel)
        self.layout, self.inputs = Layout(kernel, launch, self.flow.in_loops), Inputs(launch)
        read = frozenset[str]().union(*(step.reads for step in self._steps))
        self.context = Context(self.layout, self.inputs, model, kernel.registers, read, Undefined(kernel.registers))
        self.threads = [
            Thread(Place(0, cta.cluster, index, thread))
            for index, cta in enumerate(self.layout.ctas)
            for thread in range(launch.threads)
        ]
        self._live = liveness(self.flow.successors, self._needs, frozenset())
        self._pending: dict[int, dict[Thread, _State]] = {0: {thread: _State(1, {}, {}) for thread in self.threads}}
        self._budget = MAX_STEPS
        self._run(self.flow.order)

    def cuts(self) -> list[Value]:
        """The guards of the paths that lead to the loop bound."""
        stalls = (
            o for thread in self.threads for o in thread.operations if isinstance(o, ops.Stall) and o.cause == "bound"
        )
        return list(dict.fromkeys(stall.guard for stall in stalls))

    def _needs(self, index: int, live: frozenset[str]) -> frozenset[str]:
        step = self._steps[index]
        if step.pure and live.isdisjoint(step.writes):
            return live
        return (live if self.kernel.instructions[index].guard else live - step.writes) | step.reads

    def _run(self, items: Sequence[int | Cycle[int]]) -> None:
        for item in items:
            if isinstance(item, Cycle):
                self._loop(item)
            elif states := self._pending.pop(item, None):
                self._step(item, states)

    def _send(self, index: int, thread: Thread, state: _State) -> None:
        waiting = self._pending.setdefault(index, {})
        other = waiting.setdefault(thread, state)
        if other is not state:
            joined = _State(v.either(state.guard, other.guard), {}, {})
            for name in sorted(self._live[index]):
                mine, theirs = state.registers.get(name), other.registers.get(name)
                if mine is not None or theirs is not None:
                    joined.registers[name] = self.context.undefined.select(thread, name, state.guard, mine, theirs)
                if name in state.origins or name in other.origins:
                    mine, theirs = state.origins.get(name, NO_ORIGIN), other.origins.get(name, NO_ORIGIN)
                    joined.origins[name] = v.select(state.guard, mine, theirs, ORIGIN_BITS)
            waiting[thread] = joined

    def _step(self, index: int, states: dict[Thread, _State]) -> None:
        instruction, step = self.kernel.instructions[index], self._steps[index]
        check_time(self._deadline)
        self._budget -= len(states)
        self.context.visits += 1
        if self._budget < 0:
            raise TooLarge(f"{MAX_STEPS} instructions over all threads", instruction.line)
        if not step.pure or not self._live[index + 1].isdisjoint(step.writes):
            lanes = [
                Lane(self.context, thread, instruction, s.guard, 1, s.registers, s.origins)
                for thread, s in states.items()
            ]
            traps_when = self.flow.traps_when(index)
            for lane in lanes if instruction.guard else ():
                lane.predicate = lane.read(instruction.guard, 1)
                if traps_when is not None:
                    holds = v.negate(lane.predicate) if traps_when else lane.predicate
                    lane.emit(ops.Assertion(instruction, lane.guard, holds))
                if step.when_skipped and (skipped := v.both(lane.guard, v.negate(lane.predicate))) != 0:
                    step.when_skipped(replace(lane, guard=skipped, predicate=1))
                lane.guard = v.both(lane.guard, lane.predicate)
            if instruction.opcode in JUMPS:
                return self._jump(index, lanes, states)
            if active := [lane for lane in lanes if lane.guard != 0]:
                try:
                    step.run(active)
                except (ValueError, IndexError):
                    raise active[0].refuse(f"the operands of `{instruction.opcode}`") from None
        if index + 1 not in self._pending:
            self._pending[index + 1] = states
        else:
            for thread, state in states.items():
                self._send(index + 1, thread, state)
        return None

    def _jump(self, index: int, lanes: Sequence[Lane], states: dict[Thread, _State]) -> None:
        for lane in lanes:
            state = states[lane.thread]
            stays = v.both(state.guard, v.negate(lane.predicate))
            if lane.guard != 0:
                self._send(
                    self.flow.successors[index][0], lane.thread, state.under(lane.guard) if stays != 0 else state
                )
            if stays != 0:
                state.guard = stays
                self._send(index + 1, lane.thread, state)

    def _loop(self, loop: Cycle[int]) -> None:
        successors = self.flow.successors
        exits = sorted({target for index in loop.members for target in successors[index]} - loop.members)
        latch = self.kernel.instructions[max(i for i in loop.members if loop.head in successors[i])]
        inside = (self.kernel.instructions[index] for index in sorted(loop.members))
        poll = next((instruction for instruction in inside if instruction.opcode.startswith(("ld.", "atom."))), latch)
        undecided_rounds: dict[Thread, int] = {}
        repeated: set[Thread] = set()  # those whose spin was given a round that fails and goes on
        while any(self._pending.get(index) for index in loop.members):
            starts = {
                thread: (state.under(state.guard), len(thread.operations))
                for thread, state in self._pending.get(loop.head, {}).items()
            }
            serial = v.serial()
            self._run(loop.body)
            returned = self._pending.pop(loop.head, {})
            spins = self._spins(loop, starts, returned, serial)
            again = {t.warp for t, spin in spins.items() if t not in repeated and spin.differs_from_the_last()}
            repeated |= spins.keys()
            for spin in spins.values():
                spin.mark_polls()
            for thread, state in returned.items():
                if thread in spins and thread.warp not in again:
                    traps = (self._pending.get(index, {}).get(thread) for index in exits if index in self.flow.doomed)
                    doomed = v.some(trap.guard for trap in traps if trap)
                    thread.operations += spins[thread].end(poll, doomed, self.context)
                else:
                    is_decided = thread in starts and (
                        state.guard == starts[thread][0].guard or self._is_enumerated(state.guard)
                    )
                    if thread not in spins and not is_decided:
                        undecided_rounds[thread] = undecided_rounds.get(thread, 0) + 1
                    if undecided_rounds.get(thread, 0) < self.bound:
                        self._send(loop.head, thread, state)
                        continue
                    thread.operations.append(ops.Stall(latch, state.guard, "bound"))
                self._pretend_exit(thread, state.guard, exits)

    def _is_enumerated(self, guard: Value) -> bool:
        """A loop over a parameter with a few values ends of itself, so only the least bound cuts it."""
        return self.bound > 1 and self.inputs.choices.issuperset(v.symbols_of([guard]))

    def _spins(
        self,
        loop: Cycle[int],
        starts: Mapping[Thread, tuple[_State, int]],
        returned: Mapping[Thread, _State],
        serial: int,
    ) -> dict[Thread, Round]:
        """The rounds that only looked. `starts` has each thread's state, and its number of operations, before it."""
        rounds = {
            thread: Round(start.guard, returned[thread].guard, thread.operations[first:], serial)
            for thread, (start, first) in starts.items()
            if thread in returned and start.agrees_with(returned[thread], self._live[loop.head])
        }
        running = {t for index, states in self._pending.items() if not self.flow.is_exit(index) for t in states}
        apart: dict[tuple[int, int], dict[Value, int]] = {}  # the lanes that go on, by when they repeat such a round
        for thread in running.union(returned):
            lanes, fails = apart.setdefault(thread.warp, {}), rounds[thread].fails if thread in rounds else 0
            lanes[fails] = lanes.get(fails, 0) | 1 << thread.place.thread % ops.WARP
        return {
            thread: round_
            for thread, round_ in rounds.items()
            if round_.only_looks(sum(lanes for fails, lanes in apart[thread.warp].items() if fails != round_.fails))
        }

    def _pretend_exit(self, thread: Thread, stalled: Value, exits: Sequence[int]) -> None:
        """A stalled thread runs nothing more, so it may as well take an exit. That keeps later guards simple."""
        for index in exits:
            if (state := self._pending.get(index, {}).get(thread)) is not None:
                state.guard = v.either(state.guard, stalled)
                return
