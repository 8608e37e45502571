"""Shadow memory: which accesses touch the same bytes.

A slot is one instruction of some agents on some bytes. Only its latest run is kept: whatever races with an earlier
run also races with that one. Slots and their overlaps do not depend on the schedule.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from fenceproof.oracles.interpret.clocks import EXEC, GLOBAL_READ, GLOBAL_WRITE, OWN_SHARED, PEER_READ, PEER_WRITE
from fenceproof.oracles.interpret.memory import Memory
from fenceproof.ptx.syntax import Instruction

LINE_BITS = 7
Who = tuple[int, int, int, int]  # CTA, warp, the column of lane 0, lanes
Piece = tuple[int, int, int]  # lane, start, end


class Access(Struct, frozen=True, eq=False):
    """How an instruction touches memory."""

    instruction: Instruction
    writes: bool
    unit: str = ""  # what makes the access if the thread does not: "cp.async", "bulk", "wgmma", "tcgen05.mma", ...
    proxy: str = "generic"
    scope: int | None = None  # None: weak
    atomic: bool = False
    element: int = 0  # bytes, of a strong access
    marks: frozenset[str] = frozenset()  # "volatile", "spin", "vector", "nc", "feeds wgmma", "data", "barrier"
    follows: frozenset[Instruction] = frozenset()  # the matrix loads from which a matrix store's data come


class Stamp(NamedTuple):
    time: int
    what: Hashable = None  # a write's values by lane, or where a copy took them from


class Shape:
    """Bytes, and the lane that touches each. They are listed only when somebody asks."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._pieces = pieces
        self._overlaps: dict[Shape, list[tuple[Piece, Piece]]] = {}

    @cached_property
    def pieces(self) -> list[Piece]:
        return list(self._pieces)

    @cached_property
    def _bounds(self) -> NDArray[np.int64]:
        """A row of starts and a row of ends."""
        return np.array(self.pieces, dtype=np.int64).reshape(-1, 3).T[1:].copy()

    @cached_property
    def low(self) -> int:
        return min((start for _, start, _ in self.pieces), default=0)

    @cached_property
    def bytes(self) -> int:
        """A bit for each byte, from `low`."""
        mask, low = 0, self.low
        for _, start, end in self.pieces:
            mask |= (1 << end - start) - 1 << start - low
        return mask

    @property
    def bytes_from_zero(self) -> int:
        return self.bytes << self.low

    def lines(self) -> set[int]:
        spans = {(start >> LINE_BITS, end - 1 >> LINE_BITS) for _, start, end in self.pieces}
        return {line for first, last in spans for line in range(first, last + 1)}

    def shares_bytes(self, other: Shape) -> bool:
        low, high = (self, other) if self.low <= other.low else (other, self)
        return bool(low.bytes >> high.low - low.low & high.bytes)

    def overlap(self, other: Shape) -> list[tuple[Piece, Piece]]:
        if other not in self._overlaps:
            mine, theirs = self._bounds, other._bounds
            meet = (mine[0, :, None] < theirs[1]) & (theirs[0] < mine[1, :, None])
            pairs = (divmod(index, len(other.pieces)) for index in np.flatnonzero(meet).tolist())
            self._overlaps[other] = [(self.pieces[a], other.pieces[b]) for a, b in pairs]
        return self._overlaps[other]


class Slot:
    def __init__(self, access: Access, memory: Memory, who: Who, shape: Shape) -> None:
        self.access, self.memory, self.shape = access, memory, shape
        self.cta, self.warp, self.first, self.lanes = who
        self.issuer = -1  # the column of the thread behind an asynchronous operation
        self.also: int | None = None  # another stream whose completion ends the access too
        self.neighbours: dict[Slot, None] = {}
        if memory.space == "tensor":
            self.row = EXEC
        elif memory.space == "global":
            self.row = GLOBAL_WRITE if access.writes and access.proxy == "generic" else GLOBAL_READ
        elif memory.cta == self.cta or access.unit:
            self.row = OWN_SHARED
        else:
            self.row = PEER_WRITE if access.writes else PEER_READ

    @property
    def pieces(self) -> list[Piece]:
        return self.shape.pieces


class Shadow:
    def __init__(self) -> None:
        self.cache: dict[Hashable, list[Slot]] = {}  # by whatever decides an instruction's slots
        self.shapes: dict[Hashable, Shape] = {}  # those that several asynchronous operations may have
        self._lines: dict[Memory, dict[int, list[Shape]]] = defaultdict(lambda: defaultdict(list))
        self._near: dict[tuple[Memory, Shape], list[Shape]] = {}
        self._slots: dict[tuple[Memory, Shape, bool], list[Slot]] = defaultdict(list)
        self._unlisted: dict[Memory, list[Slot]] = defaultdict(list)

    def slot(self, access: Access, memory: Memory, who: Who, shape: Shape) -> Slot:
        """A new slot. Reads of a memory that nothing writes cost nothing: their pieces are not even listed."""
        slot = Slot(access, memory, who, shape)
        if memory.space != "private":
            self._unlisted[memory].append(slot)
            if access.writes or memory in self._lines:
                for waiting in self._unlisted.pop(memory):
                    self._introduce(waiting)
        return slot

    def _introduce(self, slot: Slot) -> None:
        """Finds the slots that may conflict with it."""
        memory, writes = slot.memory, slot.access.writes
        self._slots[memory, slot.shape, writes].append(slot)
        for shape in self._shapes_near(memory, slot.shape):
            for kind in (True, False)[: 1 + writes]:
                for other in self._slots.get((memory, shape, kind), ()):
                    slot.neighbours[other] = other.neighbours[slot] = None

    def _shapes_near(self, memory: Memory, shape: Shape) -> list[Shape]:
        if (memory, shape) not in self._near:
            index, candidates = self._lines[memory], []
            for line in sorted(shape.lines()):
                candidates += index[line]
                index[line].append(shape)
            near = [s for s in dict.fromkeys(candidates) if memory.space == "global" or shape.shares_bytes(s)]
            for other in near:
                self._near[memory, other].append(shape)
            self._near[memory, shape] = [*near, shape]
        return self._near[memory, shape]
