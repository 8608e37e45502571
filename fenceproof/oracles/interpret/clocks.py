"""Vector clocks. A clock is a table with a row for each order and a column for each agent.

An agent is a thread or an asynchronous operation. Lanes that know the same share one clock; what each knows only of
itself is in the first `PRIVATE` columns, one for the lane and one for its `cp.async`. `publish` moves these to the
lane's public columns, and only published clocks are handed on.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fenceproof.oracles.interpret.lanes import WARP, each, is_single, lowest
from fenceproof.ptx.syntax import Instruction

Table = NDArray[np.int32]
Rows = tuple[int, ...]
PRIVATE = 2 * WARP

# Rows that hold program order. Causality has a row for each class of access, since some fences and barriers order
# only some classes.
EXEC = 0  # happens before, with no promise of visibility
IF_STRONG = 1  # would be visible if every fence, flag and barrier had full strength
IF_CAS_ACQUIRED = 2  # would be visible if a spin on atom.cas acquired
GLOBAL_WRITE, GLOBAL_READ, PEER_WRITE, PEER_READ, OWN_SHARED, INIT = range(3, 9)
INIT_IF_RELEASED = 9  # would be visible if relaxed cluster barriers released
IN_PROGRAM_ORDER = 10
# Rows that a fence or a barrier fills from those above.
BEFORE_THREAD_SYNC, AFTER_THREAD_SYNC, INIT_FENCED, MET_AT_BARRIER, MAP_IN_CTA, MAP_ANYWHERE = range(10, 16)
BEFORE_A_READ_VALUE = 16  # what causes a write that was read, however weak the link
BEFORE_EARLIER_SC = 17  # what precedes any fence.sc that ran before one of ours; it limits stale reads
BRIDGES = 18  # two for each CTA: proxy fences that cover its shared memory, and its own that cover global memory

EXEC_ROWS = (EXEC, BEFORE_THREAD_SYNC, AFTER_THREAD_SYNC)
RELAXED_ROWS = (*EXEC_ROWS, IF_STRONG)
CTA, CLUSTER, GPU = range(3)
SCOPES = {"cta": CTA, "cluster": CLUSTER, "gpu": GPU, "gl": GPU, "sys": GPU}


def shared_bridge(cta: int) -> int:
    return BRIDGES + 2 * cta


def global_bridge(cta: int) -> int:
    return BRIDGES + 2 * cta + 1


@lru_cache(maxsize=16384)
def columns(first: int, lanes: int) -> NDArray[np.intp]:
    return np.array(each(lanes), dtype=np.intp) + first


@lru_cache(maxsize=256)
def _selector(rows: Rows, height: int) -> Table:
    return np.array([[-1 if row in rows else 0] for row in range(height)], dtype=np.int32)


class Mark(NamedTuple):
    """An event of the agents in column `first + lane` for each of `lanes`."""

    first: int
    lanes: int
    time: int
    instruction: Instruction


class Clock:
    """Immutable. A column beyond the table's width holds 0."""

    __slots__ = ("_bytes", "table")

    def __init__(self, table: Table) -> None:
        self.table = table
        self._bytes: bytes | None = None

    def _content(self) -> bytes:
        if self._bytes is None:
            self._bytes = self.table.tobytes()
        return self._bytes

    def __hash__(self) -> int:
        return hash(self._content())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Clock) and self._content() == other._content()

    def _copy(self, width: int = 0) -> Table:
        height, own_width = self.table.shape
        if width <= own_width:
            return self.table.copy()
        wider = np.zeros((height, -(-width // WARP) * WARP), dtype=np.int32)
        wider[:, :own_width] = self.table
        return wider

    def join(self, other: Clock | None) -> Clock:
        if other is None or other is self:
            return self
        mine, theirs = self.table, other.table
        if mine.shape != theirs.shape:
            mine, theirs = self._copy(theirs.shape[1]), other._copy(mine.shape[1])
        return Clock(np.maximum(mine, theirs))

    def only(self, rows: Rows) -> Clock:
        return Clock(self.table & _selector(rows, len(self.table)))

    def only_private(self) -> Clock:
        table = self._copy()
        table[:, PRIVATE:] = 0
        return Clock(table)

    def learn(self, first: int, lanes: int, time: int, rows: int | slice = slice(IN_PROGRAM_ORDER)) -> Clock:
        table = self._copy(first + lanes.bit_length())
        chosen = _choose(first, lanes)
        table[rows, chosen] = np.maximum(table[rows, chosen], time)
        return Clock(table)

    def carry(self, source: int, targets: Iterable[int]) -> Clock:
        """What a fence does: the rows `targets` learn what row `source` holds."""
        table = self._copy()
        for target in targets:
            np.maximum(table[target], table[source], out=table[target])
        return Clock(table)

    def publish(self, first: int, lanes: int, time: int, copies: int | None) -> Clock:
        """All that `lanes` know at `time`. Their columns start at `first`, and those of their cp.async at `copies`."""
        table = self._copy()
        table[:IN_PROGRAM_ORDER, :WARP] = np.maximum(table[:IN_PROGRAM_ORDER, :WARP], time)
        for private, public in ((0, first), (WARP, copies)):
            if public is not None:
                chosen = _choose(public, lanes)
                table[:, chosen] = np.maximum(table[:, chosen], table[:, _choose(private, lanes)])
        table[:, :PRIVATE] = 0
        return Clock(table)

    def unseen(self, row: int, first: int, lanes: int, time: int) -> int:
        """Those of `lanes` whose event at `time` this clock does not know."""
        table = self.table
        if is_single(lanes):
            column = first + lowest(lanes)
            return 0 if column < table.shape[1] and table.item(row, column) >= time else lanes
        known = table[row, first : first + WARP].tolist()
        return 0 if min(known) >= time else sum(1 << lane for lane in each(lanes) if known[lane] < time)

    def knows(self, row: int, mark: Mark) -> bool:
        return not self.unseen(row, mark.first, mark.lanes, mark.time)


@lru_cache(maxsize=16384)
def _choose(first: int, lanes: int) -> slice | NDArray[np.intp]:
    """A slice where the lanes are adjacent, which numpy handles much faster."""
    low = lowest(lanes)
    return slice(first + low, first + lanes.bit_length()) if is_single((lanes >> low) + 1) else columns(first, lanes)


def joined(a: Clock | None, b: Clock | None) -> Clock | None:
    return b if a is None else a.join(b)


ByScope = tuple[Clock | None, ...]
NOTHING: ByScope = (None, None, None)


class View(NamedTuple):
    """What some lanes know."""

    clock: Clock
    released: ByScope = NOTHING  # by earlier fences; a strong write or an arrival carries it that far
    observed: ByScope = NOTHING  # by earlier relaxed reads and waits; a fence of that scope acquires it

    def knowing(self, clock: Clock) -> View:
        return View(clock, self.released, self.observed)

    def acquire(self, message: Clock) -> View:
        return self.knowing(self.clock.join(message))

    def observe(self, message: Clock, distance: int) -> View:
        observed = tuple(message.join(old) if scope == distance else old for scope, old in enumerate(self.observed))
        return View(self.clock, self.released, observed)

    def release(self, past: Clock, reach: int) -> View:
        released = tuple(past.join(old) if scope <= reach else old for scope, old in enumerate(self.released))
        return View(self.clock, released, self.observed)
