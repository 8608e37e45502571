"""The bytes that tensor copies and matrix instructions touch."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from fenceproof.launch.types import TensorMap

Span = tuple[int, int]  # start and end
CHUNK = 16
MAP_BYTES = 128
MAX_RANK = 5
UNSHAPED_BITS = 40  # a tensor of unknown shape is given about this many bits of address


def swizzled(address: int, width: int) -> int:
    return address ^ ((address >> 7) & (width // CHUNK - 1)) << 4 if width else address


def spans_of(chunks: Iterable[int], size: int = CHUNK) -> list[Span]:
    spans: list[Span] = []
    for start in sorted(set(chunks)):
        if spans and spans[-1][1] == start:
            spans[-1] = (spans[-1][0], start + size)
        else:
            spans.append((start, start + size))
    return spans


def box_in_shared(address: int, size: int, width: int, row: int) -> list[Span]:
    """A row that is narrower than the swizzle still takes up its whole width."""
    if not width or (row >= width and not (address | size) % 128):
        return [(address, address + size)]
    starts = (address + offset // row * max(row, width) + offset % row for offset in range(0, size, CHUNK))
    return spans_of(swizzled(start, width) for start in starts)


def operand_chunks(
    descriptor: int, width: int, rows: range, *, mn_major: bool = False, element: int = 2, k_bytes: int = 32
) -> list[int]:
    """The 16-byte chunks that hold `rows` of a tensor-core operand in shared memory."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    if not mn_major:
        pitch, step = (width, CHUNK) if width else (CHUNK, leading)
        offsets = [r // 8 * stride + r % 8 * pitch + c * step for r in rows for c in range(k_bytes // CHUNK)]
    else:
        across = range(rows.start * element // CHUNK, -(-rows.stop * element // CHUNK))
        pairs, n = product(across, range(k_bytes // element)), width // CHUNK
        if width:
            offsets = [i // n * leading + i % n * CHUNK + k // 8 * stride + k % 8 * width for i, k in pairs]
        else:
            offsets = [i * stride + k // 8 * leading + k % 8 * CHUNK for i, k in pairs]
    return [swizzled(start + offset, width) for offset in offsets]


def fragment(lane: int, transposed: bool) -> list[tuple[int, int, int]]:
    """The row, first byte and size of each piece of an 8x8 matrix that `lane` holds, low bits first."""
    if transposed:
        return [(2 * (lane % 4) + half, 2 * (lane // 4), 2) for half in (0, 1)]
    return [(lane // 4, 4 * (lane % 4), 4)]


@dataclass(frozen=True, slots=True)
class Map:
    """A tensor map. It lives in memory in a layout of our own, so a kernel may copy it like any other bytes."""

    address: int
    rank: int
    element: int
    swizzle: int
    box: tuple[int, ...]
    shape: tuple[int, ...]
    steps: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all dimensions but the first
    padded_bits: int = 0

    LAYOUT = struct.Struct("<Q3I5I5I5I4QI12x")
    # The offset and the size of each field that `tensormap.replace` can set.
    FIELDS = (
        ("global_address", 0, 8), ("rank", 8, 4), ("elemtype", 12, 4), ("swizzle_mode", 16, 4), ("box_dim", 20, 4),
        ("global_dim", 40, 4), ("element_stride", 60, 4), ("global_stride", 80, 8),
    )  # fmt: skip

    @classmethod
    def from_spec(cls, given: TensorMap, address: int) -> Map:
        rank = len(given.box)
        shape = given.shape or (1 << min(31, UNSHAPED_BITS // rank),) * rank
        strides = tuple(given.element_bytes * prod(shape[:i]) for i in range(1, MAX_RANK))
        padding = (1,) * (MAX_RANK - rank)
        box, steps = (*given.box, *padding), (1,) * MAX_RANK
        head = address, rank, given.element_bytes, given.swizzle
        return cls(*head, box, (*shape, *padding), steps, strides, given.padded_bits)

    @classmethod
    def from_bits(cls, bits: int) -> Map:
        fields = cls.LAYOUT.unpack(bits.to_bytes(MAP_BYTES, "little"))
        lists = fields[4:9], fields[9:14], fields[14:19], fields[19:23]
        return cls(fields[0], fields[1], fields[2], fields[3], *lists, fields[23])

    def bits(self) -> int:
        head = (self.address, self.rank, self.element, self.swizzle)
        rest = (*self.box, *self.shape, *self.steps, *self.strides, self.padded_bits)
        return int.from_bytes(self.LAYOUT.pack(*head, *rest), "little")

    @property
    def row_bytes(self) -> int:
        return self.element * self.box[0]

    @property
    def box_bytes(self) -> int:
        counts = (-(-size // max(step, 1)) for size, step in zip(self.box[: self.rank], self.steps, strict=False))
        return self.element * prod(counts)

    def box_in_global(self, corner: Sequence[int]) -> list[Span]:
        """As offsets from `address`, without what lies outside the tensor."""
        inner, *outer = (
            range(max(start, 0), min(start + size, limit), max(step, 1))
            for start, size, limit, step in zip(corner, self.box, self.shape, self.steps, strict=False)
        )
        rows = (sum(i * stride for i, stride in zip(index, self.strides, strict=False)) for index in product(*outer))
        return spans_of((row + inner.start * self.element for row in rows), len(inner) * self.element) if inner else []
