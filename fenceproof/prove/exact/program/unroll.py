"""Runs all threads through the control flow, joining paths where they meet, up to a bound on symbolic loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fenceproof.launch.types import Launch
from fenceproof.model import Model
from fenceproof.prove.exact.events import Place
from fenceproof.prove.exact.limits import TooLarge, check_time
from fenceproof.prove.exact.loops import Loop, liveness, nest
from fenceproof.prove.exact.program import operations as ops
from fenceproof.prove.exact.program import values as v
from fenceproof.prove.exact.program.inputs import Inputs
from fenceproof.prove.exact.program.lane import Context, Lane
from fenceproof.prove.exact.program.layout import Layout
from fenceproof.prove.exact.program.operations import Operation, Thread
from fenceproof.prove.exact.program.origins import NO_ORIGIN, ORIGIN_BITS
from fenceproof.prove.exact.program.steps import JUMPS, decode
from fenceproof.prove.exact.program.undefined import Undefined
from fenceproof.prove.exact.program.values import Value
from fenceproof.ptx.syntax import Function, Instruction, Symbol

MAX_STEPS = 400_000


@dataclass(slots=True)
class _State:
    guard: Value
    registers: dict[str, Value]
    origins: dict[str, Value]

    def under(self, guard: Value) -> _State:
        return _State(guard, dict(self.registers), dict(self.origins))


class Program:
    """The operations of every thread of the launch."""

    def __init__(self, kernel: Function, launch: Launch, model: Model, bound: int, deadline: float | None) -> None:
        self.kernel, self.bound, self._deadline = kernel, bound, deadline
        self._steps = [decode(instruction) for instruction in kernel.instructions]
        self.layout, self.inputs = Layout(kernel, launch), Inputs(launch)
        read = frozenset[str]().union(*(step.reads for step in self._steps))
        self.context = Context(self.layout, self.inputs, model, kernel.registers, read, Undefined(kernel.registers))
        self.threads = [
            Thread(Place(0, cta.cluster, index, thread))
            for index, cta in enumerate(self.layout.ctas)
            for thread in range(launch.threads)
        ]
        self._successors = [self._targets(index, i) for index, i in enumerate(kernel.instructions)]
        self._live = liveness(self._successors, self._needs, frozenset())
        self._pending: dict[int, dict[Thread, _State]] = {0: {thread: _State(1, {}, {}) for thread in self.threads}}
        self._budget = MAX_STEPS
        self._run(nest(self._successors))

    def cuts(self) -> list[Value]:
        """The guards of the paths that lead to the loop bound."""
        stalls = (
            o for thread in self.threads for o in thread.operations if isinstance(o, ops.Stall) and o.cause == "bound"
        )
        return list(dict.fromkeys(stall.guard for stall in stalls))

    def _targets(self, index: int, instruction: Instruction) -> list[int]:
        if instruction.opcode not in JUMPS:
            return [index + 1]
        label = instruction.operands[0] if instruction.operands else None
        target = self.kernel.labels[label.name] if isinstance(label, Symbol) else len(self.kernel.instructions)
        return [target, index + 1] if instruction.guard else [target]

    def _needs(self, index: int, live: frozenset[str]) -> frozenset[str]:
        step = self._steps[index]
        if step.pure and live.isdisjoint(step.writes):
            return live
        return (live if self.kernel.instructions[index].guard else live - step.writes) | step.reads

    def _run(self, items: Sequence[int | Loop]) -> None:
        for item in items:
            if isinstance(item, Loop):
                self._loop(item)
            elif states := self._pending.pop(item, None):
                self._step(item, states)

    def _send(self, index: int, thread: Thread, state: _State) -> None:
        waiting = self._pending.setdefault(index, {})
        other = waiting.setdefault(thread, state)
        if other is not state:
            joined = {}
            for name in sorted(self._live[index]):
                mine, theirs = state.registers.get(name), other.registers.get(name)
                if mine is not None or theirs is not None:
                    joined[name] = self.context.undefined.select(thread, name, state.guard, mine, theirs)
            origins = {
                name: v.select(
                    state.guard, state.origins.get(name, NO_ORIGIN), other.origins.get(name, NO_ORIGIN), ORIGIN_BITS
                )
                for name in joined
                if name in state.origins or name in other.origins
            }
            waiting[thread] = _State(v.either(state.guard, other.guard), joined, origins)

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
            for lane in lanes if instruction.guard else ():
                lane.predicate = lane.read(instruction.guard, 1)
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
                self._send(self._successors[index][0], lane.thread, state.under(lane.guard) if stays != 0 else state)
            if stays != 0:
                state.guard = stays
                self._send(index + 1, lane.thread, state)

    def _loop(self, loop: Loop) -> None:
        exits = sorted({target for index in loop.members for target in self._successors[index]} - loop.members)
        latch = self.kernel.instructions[max(i for i in loop.members if loop.head in self._successors[i])]
        inside = (self.kernel.instructions[index] for index in sorted(loop.members))
        poll = next((instruction for instruction in inside if instruction.opcode.startswith(("ld.", "atom."))), latch)
        undecided_rounds: dict[Thread, int] = {}
        while any(self._pending.get(index) for index in loop.members):
            starts = {
                thread: (state.under(state.guard), len(thread.operations))
                for thread, state in self._pending.get(loop.head, {}).items()
            }
            self._run(loop.body)
            returned = self._pending.pop(loop.head, {})
            guards = {thread.warp: state.guard for thread, state in returned.items()}
            apart = {
                t.warp
                for t in starts
                if t.warp in guards and (t not in returned or returned[t].guard != guards[t.warp])
            }
            for thread, state in returned.items():
                start, first = starts.get(thread, (None, 0))
                body = thread.operations[first:]
                if start and self._is_spin(loop, start, state, body, together=thread.warp not in apart):
                    self._end_spin(thread, poll, state.guard, body)
                else:
                    if start is None or (state.guard != start.guard and not self._is_enumerated(state.guard)):
                        undecided_rounds[thread] = undecided_rounds.get(thread, 0) + 1
                    if undecided_rounds.get(thread, 0) < self.bound:
                        self._send(loop.head, thread, state)
                        continue
                    thread.operations.append(ops.Stall(latch, state.guard, "bound"))
                self._pretend_exit(thread, state.guard, exits)

    def _is_enumerated(self, guard: Value) -> bool:
        """A loop over a parameter with a few values ends of itself, so only the least bound cuts it."""
        return self.bound > 1 and self.inputs.choices.issuperset(v.symbols_of([guard]))

    def _is_spin(self, loop: Loop, start: _State, end: _State, body: Sequence[Operation], together: bool) -> bool:
        """Whether the round only looked: the execution would be as good without it."""
        for before, after in ((start.registers, end.registers), (start.origins, end.origins)):
            if any(before.get(name) != after.get(name) for name in self._live[loop.head]):
                return False
        harmless = (ops.Wait, ops.Fence, ops.ProxyFence, ops.Fault, ops.Stall, *((ops.WarpMeeting,) * together))
        possible = (operation for operation in body if v.both(operation.guard, end.guard) != 0)
        return all(isinstance(o, harmless) or (isinstance(o, ops.Access) and o.loaded) for o in possible)

    def _end_spin(self, thread: Thread, poll: Instruction, fails: Value, body: Sequence[Operation]) -> None:
        waits = [operation for operation in body if isinstance(operation, ops.Wait)]
        if waits and len(waits) == sum(not isinstance(operation, ops.Fault) for operation in body):
            result, tries = waits[0].result, v.some(wait.guard for wait in waits)
            if all(w.result is result for w in waits) and fails == v.both(tries, v.negate(v.holds(result))):
                for wait in waits:
                    wait.blocking = True
                return
        changes: Value = 0
        for access in body:
            if isinstance(access, ops.Access) and access.loaded:
                access.polled = True
                if access.stored is not None:
                    kept = v.apply("=", access.stored, access.loaded, access.loaded.bits)
                    changes = v.either(changes, v.both(access.guard, v.negate(kept)))
        polled = tuple(operation for operation in body if isinstance(operation, ops.Access | ops.Wait))
        stalls = (
            ops.Stall(poll, v.both(fails, changes), "bound"),
            ops.Stall(poll, v.both(fails, v.negate(changes)), "spin", polled),
        )
        thread.operations += [stall for stall in stalls if stall.guard != 0]

    def _pretend_exit(self, thread: Thread, stalled: Value, exits: Sequence[int]) -> None:
        """A stalled thread runs nothing more, so it may as well take an exit. That keeps later guards simple."""
        for index in exits:
            if (state := self._pending.get(index, {}).get(thread)) is not None:
                state.guard = v.either(state.guard, stalled)
                return
