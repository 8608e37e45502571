"""A round of a loop that only looks. The execution would be as good without it, so the thread stalls there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.lane import Context
from fenceproof.oracles.exact.program.operations import Operation
from fenceproof.oracles.exact.program.values import Term, Value
from fenceproof.ptx.syntax import Instruction

_HARMLESS = (ops.Wait, ops.Fence, ops.ProxyFence, ops.Fault, ops.Unfollowed, ops.Assertion, ops.Stall)


@dataclass(frozen=True, slots=True)
class Round:
    """What one thread did between two visits to the head of a loop."""

    enters: Value
    fails: Value  # it comes back to the head
    body: Sequence[Operation]
    serial: int  # later symbols were made in this round

    def only_looks(self, apart: int) -> bool:
        """`apart` is the mask of the lanes that may go round another number of times, and have not exited."""
        return all(
            isinstance(operation, _HARMLESS)
            or (isinstance(operation, ops.Access) and operation.loaded)
            or (isinstance(operation, ops.WarpMeeting) and not operation.mask & apart)
            for operation in self._failing()
        )

    def differs_from_the_last(self) -> bool:
        """Whether it can touch what the round that leaves does not. That may race with what follows the loop."""
        leaves = v.both(self.enters, v.negate(self.fails))
        for operation in self._failing():
            if isinstance(operation, ops.Access | ops.Wait):
                place = operation.span.offset if isinstance(operation, ops.Access) else operation.parity
                is_skipped = v.both(leaves, v.negate(operation.guard)) != 0
                if self._symbols(place) or (is_skipped and self._symbols(operation.guard)):
                    return True
        return False

    def mark_polls(self) -> None:
        for access in self.body:
            if isinstance(access, ops.Access) and access.loaded:
                access.polled = True

    def end(self, poll: Instruction, traps: Value, context: Context) -> list[ops.Stall]:
        """Makes its only wait a blocking one, or else gives the stalls. Under `traps` it leaves the loop for a trap."""
        waits = [operation for operation in self.body if isinstance(operation, ops.Wait)]
        if waits and len(waits) == sum(
            not isinstance(operation, ops.Fault | ops.Unfollowed) for operation in self.body
        ):
            result, tries = waits[0].result, v.some(wait.guard for wait in waits)
            if all(w.result is result for w in waits) and self.fails == v.both(tries, v.negate(v.holds(result))):
                for wait in waits:
                    wait.blocking = True
                return []
        changes: Value = 0
        for access in self.body:
            if isinstance(access, ops.Access) and access.loaded and access.stored is not None:
                kept = v.apply("=", access.stored, access.loaded, access.loaded.bits)
                changes = v.either(changes, v.both(access.guard, v.negate(kept)))
        polled = tuple(operation for operation in self.body if isinstance(operation, ops.Access | ops.Wait))
        futile = v.either(self.fails, traps)
        if clocks := context.clocks.intersection(self._symbols(futile)):
            context.assumptions["a loop that tests the clock ends when its time is up"] = None
            futile = v.for_all(futile, clocks)
        stalls = (
            ops.Stall(poll, v.both(self.fails, changes), "bound"),
            ops.Stall(poll, v.both(self.fails, v.negate(changes)), "spin", polled, futile),
        )
        return [stall for stall in stalls if stall.guard != 0]

    def _failing(self) -> list[Operation]:
        return [operation for operation in self.body if v.both(operation.guard, self.fails) != 0]

    def _symbols(self, value: Value) -> list[Term]:
        return [symbol for symbol in v.symbols_of([value]) if symbol.serial > self.serial]
