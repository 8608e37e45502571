"""Folds the lanes of a warp that synchronize alike into two agents: one lane, and all the rest in step.

Every execution of the folded program is a real one. Conversely, the phase checks relate just two events, so if they
hold with the rest in step, every schedule has the same order between any two lanes: the one that the two agents show.
Lanes that read a value that matters, or that expect or deliver bytes on their own, are never folded.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields

from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.program.operations import Operation, Thread
from fenceproof.oracles.exact.protocol.footprints import Footprints

_BETWEEN_NODES = (ops.Access, ops.SkippedCopy, ops.Fault, ops.Unfollowed, ops.Assertion)


@dataclass(frozen=True, slots=True, eq=False)
class Agent:
    lanes: tuple[Thread, ...]  # the whole class; the first lends its operations
    is_rest: bool

    @property
    def thread(self) -> Thread:
        return self.lanes[0]

    @property
    def weight(self) -> int:
        return len(self.lanes) - 1 if self.is_rest else 1


class Folding:
    def __init__(self, threads: Sequence[Thread], footprints: Footprints) -> None:
        self._footprints = footprints
        self.skeletons: dict[Thread, list[Operation]] = {}  # the operations that get nodes of their own
        self.positions: dict[Operation, int] = {}  # how many of the skeleton come before it
        classes: dict[Hashable, list[Thread]] = {}
        for thread in threads:
            skeleton = self.skeletons[thread] = []
            for operation in thread.operations:
                self.positions[operation] = len(skeleton)
                if operation in footprints.followed or not isinstance(operation, _BETWEEN_NODES):
                    skeleton.append(operation)
            signature = tuple(self._signature(thread, operation) for operation in skeleton)
            classes.setdefault((thread.warp, signature), []).append(thread)
        self.agents: list[Agent] = []
        self._of: dict[Thread, list[Agent]] = {}
        for lanes in map(tuple, classes.values()):
            pair = [Agent(lanes, is_rest) for is_rest in (False, True)[: len(lanes)]]
            self.agents += pair
            self._of |= dict.fromkeys(lanes, pair)

    def agent(self, thread: Thread, beside: Thread | None = None) -> Agent:
        """The agent that stands for `thread`, when the single lane of its class stands for `beside`."""
        pair = self._of[thread]
        return pair[beside is not None and beside is not thread and self._of[beside] is pair]

    def token_positions(self, thread: Thread, wait: ops.Wait) -> tuple[int, ...]:
        return tuple(self.positions[thread.operations[index]] for index in wait.token or ())

    def _signature(self, thread: Thread, operation: Operation) -> Hashable:
        if isinstance(operation, ops.Copy):
            return operation if operation.barrier else (operation.instruction, operation.guard)
        if isinstance(operation, ops.Wait) and operation.blocking and operation.result not in self._footprints.matters:
            phase = operation.parity, self.token_positions(thread, operation)
            return operation.instruction, operation.guard, operation.barrier, phase
        if (
            isinstance(operation, ops.Access)
            or (isinstance(operation, ops.Signal) and not operation.count)
            or (isinstance(operation, ops.CopyArrival) and not operation.counted)
        ):
            return operation
        return tuple(getattr(operation, field.name) for field in fields(operation))
