"""The bytes of an access, by thread, and the tokens that name accesses and events."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from fenceproof.analyze.flow import Node
from fenceproof.errors import Undecided
from fenceproof.isa.effects import Scope, Unit
from fenceproof.isa.layouts import Ints
from fenceproof.isa.warp import warps_of
from fenceproof.machine.state.knowledge import LANE, WARP, whole_warps
from fenceproof.terms.rewrite import members
from fenceproof.terms.term import Value, memo, per_thread, thread_values

WIDEST = 1 << 27  # bytes from the first to the last of one access
_MARKED = re.compile("1+")

Pairs = tuple[tuple[int, int], ...]  # each of these earlier threads overlaps each of those later ones


class Region(NamedTuple):
    space: str  # "shared", "tmem" or "global"
    owner: Hashable  # a CTA, or a buffer
    shift: Value = 0  # a symbolic offset that all accesses to this region share


class Shape(Struct, frozen=True, eq=False, dict=True):
    """Intervals of bytes, each with the thread that accesses it. Interned, so it compares by identity."""

    starts: Ints
    ends: Ints
    owners: Ints

    @cached_property
    def low(self) -> int:
        return int(self.starts.min())

    @cached_property
    def high(self) -> int:
        return int(self.ends.max())

    @cached_property
    def lanes(self) -> int:
        return sum(1 << owner for owner in set(self.owners.tolist()))

    @cached_property
    def runs(self) -> tuple[tuple[int, int], ...]:
        """The bytes of all threads as disjoint intervals, in order."""
        order = np.argsort(self.starts)
        starts, reach = self.starts[order], np.maximum.accumulate(self.ends[order])
        first = np.flatnonzero(np.concatenate([[True], starts[1:] > reach[:-1]]))
        return tuple(zip(starts[first].tolist(), reach[np.append(first[1:] - 1, -1)].tolist(), strict=True))

    @cached_property
    def bits(self) -> int:
        """Bit i is set if byte `low` + i is accessed."""
        if self.high - self.low > WIDEST:
            raise Undecided(f"one instruction reaches bytes that lie more than {WIDEST >> 20} MiB apart")
        if len(self.runs) <= 4:
            return sum((1 << end - start) - 1 << start - self.low for start, end in self.runs)
        edges = np.array(self.runs).ravel()
        marked = np.repeat(np.arange(1, len(edges)) % 2 == 1, np.diff(edges))
        return int.from_bytes(np.packbits(marked, bitorder="little").tobytes(), "little")

    @cached_property
    def _packed(self) -> bytes:
        return self.bits.to_bytes((self.high - self.low) // 8 + 1, "little")

    def bytes_at(self, start: int, size: int) -> int:
        """A few of its bits, without the cost of shifting them all."""
        first = max(start - self.low, 0) // 8
        near = int.from_bytes(self._packed[first : first + size // 8 + 2], "little")
        return near << size >> start - self.low - 8 * first + size & (1 << size) - 1

    @cached_property
    def is_common(self) -> bool:
        """Whether all threads have the same bytes."""
        return len(set(self.starts.tolist())) * self.lanes.bit_count() == len(self.starts)

    @cached_property
    def collides(self) -> bool:
        """Whether two threads share a byte."""
        if int((self.ends - self.starts).sum()) == sum(end - start for start, end in self.runs):
            return False
        return any(xs != ys or xs & (xs - 1) for xs, ys in overlapping_threads(self, self, 0))


@memo
def thread_shape(offsets: Value, lanes: int, pieces: tuple[tuple[int, int], ...]) -> Shape:
    """Each of `lanes` accesses the pieces, given as start and size, from its own concrete offset."""
    owners = np.array(members(lanes), dtype=np.int64)
    own = np.array(thread_values(offsets, lanes.bit_length()), dtype=np.int64)[owners]
    starts = np.concatenate([own + start for start, _ in pieces])
    return Shape(starts, starts + np.repeat([size for _, size in pieces], len(owners)), np.tile(owners, len(pieces)))


@memo
def own_bytes(shape: Shape, base: int, threads: int) -> tuple[Value, int] | None:
    """The address and the size, if each thread touches one run of bytes."""
    sizes = set((shape.ends - shape.starts).tolist())
    if len(sizes) > 1 or len(shape.owners) != shape.lanes.bit_count():
        return None
    starts = dict(zip(shape.owners.tolist(), shape.starts.tolist(), strict=True))
    return per_thread([base + starts.get(thread, 0) for thread in range(threads)]), sizes.pop()


@memo
def _part_of(shape: Shape, bits: int) -> Shape:
    rows, marks = [], f"{bits:b}"[::-1]
    for start, end, owner in zip(shape.starts.tolist(), shape.ends.tolist(), shape.owners.tolist(), strict=True):
        kept = _MARKED.finditer(marks, start - shape.low, end - shape.low)
        rows += [(shape.low + run.start(), shape.low + run.end(), owner) for run in kept]
    return Shape(*np.array(rows, dtype=np.int64).T)


def chunk_pieces(chunks: Ints, size: int) -> tuple[tuple[int, int], ...]:
    """Sorted chunks of one size as pieces, with neighbours joined."""
    shape = Shape(chunks, chunks + size, chunks)
    return tuple((start, end - start) for start, end in shape.runs)


def _threads_on(target: Shape, other: Shape, distance: int) -> int:
    """Those of `other` that share a byte with any thread of `target`."""
    starts, ends = np.array(target.runs).T
    hit = np.searchsorted(ends, other.starts + distance, "right") < np.searchsorted(starts, other.ends + distance)
    return sum(1 << owner for owner in set(other.owners[hit].tolist()))


def _meetings(earlier: Shape, later: Shape, distance: int) -> NDArray[np.bool_]:
    """By earlier and later thread, whether they share a byte."""
    order = np.argsort(earlier.starts)
    starts, ends, owners = earlier.starts[order], earlier.ends[order], earlier.owners[order]
    begin = np.searchsorted(starts, later.starts + distance - (ends - starts).max(), "right")
    counts = np.maximum(np.searchsorted(starts, later.ends + distance, "left") - begin, 0)
    if counts.sum() > min(len(starts), len(counts)) * (earlier.lanes | later.lanes).bit_length():
        is_finer = len(starts) > len(counts)
        return _by_thread(earlier, later, distance) if is_finer else _by_thread(later, earlier, -distance).T
    y = np.repeat(np.arange(len(counts)), counts)
    x = begin[y] + np.arange(len(y)) - np.repeat(np.cumsum(counts) - counts, counts)
    hit = ends[x] > later.starts[y] + distance
    meet = np.zeros((earlier.lanes.bit_length(), later.lanes.bit_length()), dtype=bool)
    meet[owners[x[hit]], later.owners[y[hit]]] = True
    return meet


def _by_thread(fine: Shape, coarse: Shape, distance: int) -> NDArray[np.bool_]:
    """The same where few intervals span many. Each thread's are laid on a stretch of their own, and searched there."""
    low = min(fine.low, coarse.low + distance)
    stretch = max(fine.high, coarse.high + distance) - low
    order = np.lexsort((fine.starts, fine.owners))
    starts, ends = ((edges + fine.owners * stretch)[order] for edges in (fine.starts, fine.ends))
    shifts = np.arange(fine.lanes.bit_length())[:, None] * stretch + distance
    first = np.searchsorted(np.maximum.accumulate(ends), coarse.starts + shifts, "right")
    x, y = np.nonzero(first < np.searchsorted(starts, coarse.ends + shifts, "left"))
    meet = np.zeros((fine.lanes.bit_length(), coarse.lanes.bit_length()), dtype=bool)
    meet[x, coarse.owners[y]] = True
    return meet


@memo
def overlapping_threads(earlier: Shape, later: Shape, distance: int) -> Pairs:
    """`later` lies `distance` bytes further on than its intervals say."""
    if earlier.is_common:
        return ((earlier.lanes, ys),) if (ys := _threads_on(earlier, later, distance)) else ()
    if later.is_common:
        return ((xs, later.lanes),) if (xs := _threads_on(later, earlier, -distance)) else ()
    meet = _meetings(earlier, later, distance)
    grouped: dict[int, int] = {}
    for thread in np.flatnonzero(meet.any(axis=1)).tolist():
        others = int.from_bytes(np.packbits(meet[thread], bitorder="little").tobytes(), "little")
        grouped[others] = grouped.get(others, 0) | 1 << thread
    return tuple((xs, ys) for ys, xs in grouped.items())


@memo
def among(pairs: Pairs, lanes: int) -> Pairs:
    return tuple((xs & lanes, ys) for xs, ys in pairs if xs & lanes)


@memo
def unordered(pairs: Pairs, lanes: int, own: int, seen: int, any_lane: bool) -> Pairs:
    """The pairs whose later thread does not learn of the earlier from a fact with these fields."""
    told = whole_warps(seen) if any_lane else seen
    left = []
    for xs, ys in pairs:
        if xs & ~lanes:
            left.append((xs & ~lanes, ys))
        if not (xs := xs & lanes) or not (ys := ys & ~told):
            continue
        if own & WARP or (own and any_lane):
            left += [(part, ys & ~whole_warps(part)) for part in warps_of(xs)]
        elif own & LANE and xs & ys:
            left += [(1 << thread, ys & ~(1 << thread)) for thread in members(xs)]
        else:
            left.append((xs, ys))
    return tuple((xs, ys) for xs, ys in left if ys)


class How(NamedTuple):
    """The kind of an access."""

    writes: bool
    proxy: str = "generic"
    unit: Unit = Unit.NONE
    scope: Scope = Scope.NONE
    size: int = 0  # of each element of a strong access
    width: int = 0  # and of all of them together
    atomic: bool = False
    role: str = (
        ""  # "init", "control", "volatile", "read-only", "feeds", "superseded", or the shape of a tcgen05 operation
    )
    valued: bool = False  # a strong read whose result is used as if nothing raced with it
    sure: bool = True  # False if it stands for accesses that may not happen, or only to some of its bytes
    any_lane: bool = False  # it follows whatever precedes any lane of its warp
    maker: Node | None = None  # if it must be told from the same access by another instruction


class Token:
    __slots__ = (
        "base",
        "bit",
        "bits",
        "checked",
        "conflicts",
        "covers",
        "cta",
        "high",
        "how",
        "lanes",
        "lanes_or_warps",
        "low",
        "nodes",
        "region",
        "shape",
    )

    def __init__(self, bit: int, region: Region, shape: Shape, base: int, how: How, cta: int, width: int) -> None:
        self.bit, self.region, self.shape, self.base, self.how, self.cta = bit, region, shape, base, how, cta
        self.low, self.high, self.bits = base + shape.low, base + shape.high, shape.bits
        self.lanes = shape.lanes << cta * width
        self.lanes_or_warps = whole_warps(self.lanes) if how.any_lane else self.lanes  # whose knowledge counts
        self.checked = self.conflicts = self.covers = 0
        self.nodes: dict[Node, None] = {}  # that have made this access

    def pieces(self) -> Iterator[tuple[int, int, int]]:
        """The thread, start and size of each."""
        shape = self.shape
        starts, sizes = shape.starts - shape.low + self.low, shape.ends - shape.starts
        return zip(map(int, shape.owners.tolist()), starts.tolist(), sizes.tolist(), strict=True)

    def bytes_from(self, origin: int) -> int:
        return self.bits << self.low - origin if self.low >= origin else self.bits >> origin - self.low


class Tokens:
    """Every token of a run, and the sets of them that the checks ask for."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.by_index: list[Token | None] = []
        self._accesses: dict[Hashable, Token] = {}
        self._markers: dict[Hashable, int] = {}
        self._sets: dict[Hashable, int] = {}

    def marker(self, key: Hashable, *sets: Hashable) -> int:
        """The bit of an event that is no access."""
        if key not in self._markers:
            self._markers[key] = self._next(None, sets)
        return self._markers[key]

    def naming_of(self, marker: int) -> tuple[Hashable, list[Hashable]]:
        """The key of a marker, and the sets that hold it."""
        key = next(key for key, bit in self._markers.items() if bit == marker)
        return key, [name for name, bits in self._sets.items() if bits & marker]

    def access(self, region: Region, shape: Shape, base: int, how: How, cta: int) -> Token:
        key = (region, shape, base, how, cta)
        token = self._accesses.get(key)
        if token is None:
            token = self._accesses[key] = Token(1 << len(self.by_index), region, shape, base, how, cta, self.width)
            sets: list[Hashable] = [
                region,
                region.space,
                how.proxy,
                how.unit,
                how.role,
                how.maker,
                "write" if how.writes else "read",
            ]
            if how.writes and how.proxy == "generic" and how.role != "init" and region != ("shared", cta, 0):
                sets.append("exported")
            if how.writes and region.space == "global":
                sets.append((region.owner, "written"))
            self._next(token, [*sets, "strong"] if how.scope else sets)
        return token

    def divide(self, token: Token, inside: int) -> tuple[Token, Token]:
        """The access to those of its bytes that `inside` has, as `Token.bits` counts them, and to the others."""
        first, second = (
            self.access(token.region, _part_of(token.shape, bits), token.base, token.how, token.cta)
            for bits in (inside, token.bits & ~inside)
        )
        first.nodes |= token.nodes
        second.nodes |= token.nodes
        return first, second

    def superseded(self, token: Token, inside: int) -> Token:
        """Stands for a write to some of its bytes, whose values there are no longer in memory."""
        how = token.how._replace(role="superseded")
        part = self.access(token.region, _part_of(token.shape, inside), token.base, how, token.cta)
        part.nodes |= token.nodes
        return part

    def _next(self, token: Token | None, sets: tuple[Hashable, ...] | list[Hashable]) -> int:
        bit = 1 << len(self.by_index)
        self.by_index.append(token)
        for name in sets:
            self._sets[name] = self._sets.get(name, 0) | bit
        return bit

    def include(self, token: Token, name: Hashable) -> None:
        self._sets[name] = self[name] | token.bit

    def __getitem__(self, name: Hashable) -> int:
        return self._sets.get(name, 0)

    def each(self, bits: int) -> Iterator[Token]:
        while bits:
            index = bits.bit_length() - 1
            bits ^= 1 << index
            if (token := self.by_index[index]) is not None:
                yield token

    def conflicts(self, token: Token) -> int:
        """The tokens that share a byte with `token`, where either writes."""
        rivals = self._sets[token.region]
        if rivals != token.checked:
            new = rivals & ~token.checked
            for other in self.each(new if token.how.writes else new & self["write"]):
                if other.low < token.high and token.low < other.high:
                    common = other.bits & token.bytes_from(other.low)
                    token.conflicts |= other.bit if common else 0
                    token.covers |= other.bit if common == other.bits else 0
            token.checked = rivals
        return token.conflicts

    def pairs(self, earlier: Token, later: Token) -> Pairs:
        local = overlapping_threads(earlier.shape, later.shape, later.base - earlier.base)
        return _placed(local, earlier.cta * self.width, later.cta * self.width) if earlier.cta or later.cta else local


@memo
def _placed(pairs: Pairs, first: int, second: int) -> Pairs:
    return tuple((xs << first, ys << second) for xs, ys in pairs)
