"""Shadow memory: which accesses touch the same bytes.

A slot is one instruction of some agents on some bytes. Only its latest run is kept: whatever races with an earlier
run also races with that one. Slots and their overlaps do not depend on the schedule.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fenceproof.interpret.clocks import EXEC, GLOBAL_READ, GLOBAL_WRITE, OWN_SHARED, PEER_READ, PEER_WRITE
from fenceproof.interpret.memory import Memory
from fenceproof.ptx.syntax import Instruction

LINE_BITS = 7
Piece = tuple[int, int, int]  # lane, start, end


@dataclass(frozen=True, slots=True, eq=False)
class Access:
    """How an instruction touches memory."""

    instruction: Instruction
    writes: bool
    unit: str = ""  # what makes the access if the thread does not: "cp.async", "bulk", "wgmma", "tcgen05.mma", ...
    proxy: str = "generic"
    scope: int | None = None  # None: weak
    atomic: bool = False
    marks: frozenset[str] = frozenset()  # "volatile", "spin", "vector", "nc", "feeds wgmma", "data", "barrier"


class Stamp(NamedTuple):
    time: int
    what: Hashable = None  # a write's values by lane, or where a copy took them from


class Slot:
    def __init__(self, access: Access, memory: Memory, who: tuple[int, int, int], pieces: Sequence[Piece]) -> None:
        self.access, self.memory, self.pieces = access, memory, pieces
        self.cta, self.warp, self.first = who  # lane 0 of the pieces has column `first`
        self.lanes = sum({1 << lane for lane, _, _ in pieces})
        self.issuer = -1  # the column of the thread behind an asynchronous operation
        self.also: int | None = None  # another stream whose completion ends the access too
        self.neighbours: dict[Slot, None] = {}
        self._overlaps: dict[Slot, list[tuple[Piece, Piece]]] = {}
        if memory.space == "tensor":
            self.row = EXEC
        elif memory.space == "global":
            self.row = GLOBAL_WRITE if access.writes and access.proxy == "generic" else GLOBAL_READ
        elif memory.cta == self.cta or access.unit:
            self.row = OWN_SHARED
        else:
            self.row = PEER_WRITE if access.writes else PEER_READ

    @cached_property
    def _bounds(self) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
        return np.array(self.pieces, dtype=np.int64)

    @cached_property
    def low(self) -> int:
        return min(start for _, start, _ in self.pieces)

    @cached_property
    def bytes(self) -> int:
        """A bit for each byte, from `low`."""
        mask, low = 0, self.low
        for _, start, end in self.pieces:
            mask |= (1 << end - start) - 1 << start - low
        return mask

    def overlap(self, other: Slot) -> list[tuple[Piece, Piece]]:
        if other not in self._overlaps:
            mine, theirs = self._bounds, other._bounds
            i, j = np.nonzero((mine[:, 1:2] < theirs[:, 2]) & (theirs[:, 1] < mine[:, 2:3]))
            pairs = zip(i.tolist(), j.tolist(), strict=True)
            self._overlaps[other] = [(self.pieces[a], other.pieces[b]) for a, b in pairs]
        return self._overlaps[other]


class Shadow:
    def __init__(self) -> None:
        self.cache: dict[Hashable, list[Slot]] = {}  # by whatever decides an instruction's slots
        self._lines: dict[tuple[Memory, bool], dict[int, list[Slot]]] = defaultdict(lambda: defaultdict(list))

    def slot(self, access: Access, memory: Memory, who: tuple[int, int, int], pieces: Sequence[Piece]) -> Slot:
        """A new slot. Its neighbours are the slots that share a line with it and may conflict."""
        slot = Slot(access, memory, who, pieces)
        if memory.space == "private":
            return slot
        lines = {line for _, start, end in pieces for line in range(start >> LINE_BITS, (end - 1 >> LINE_BITS) + 1)}
        own = self._lines[memory, access.writes]
        for line in lines:
            own[line].append(slot)
        for index in (self._lines[memory, True], self._lines[memory, False])[: 1 + access.writes]:
            for line in lines & index.keys() if len(index) < len(lines) else lines:
                slot.neighbours.update(dict.fromkeys(index.get(line, ())))
        for neighbour in list(slot.neighbours):
            neighbour.neighbours[slot] = None
        return slot
