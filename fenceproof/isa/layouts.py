"""Which bytes of shared memory a matrix descriptor or a tensor copy reaches, and which cells of tensor memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fenceproof.isa.table import NotUnderstood

Ints = NDArray[np.int64]
CHUNK = 16
# Of a matrix descriptor, for Blackwell or not. Its version, in bit 46, is 1 by the manual and 0 in Triton 3.4.
_RESERVED = {False: 0x3FFF_C000_C000_C000, True: 0x1FFF_8000_C000_C000}
# Of an instruction descriptor, block-scaled or not: reserved bits, the shift of `.ws`, and a K of 96.
_UNDECODED = {False: 1 << 6 | 1 << 23 | 7 << 29, True: 1 << 3 | 1 << 6 | 7 << 24 | 1 << 31}
_SHAPE = 1 << 2 | 0xFF << 15 | 31 << 24
TMEM_LANES, TMEM_COLUMNS = 128, 512
MMA_ELEMENT_BYTES = {"f16": 2, "tf32": 4}  # the other kinds take one byte or less


def swizzled(addresses: Ints, width: int) -> Ints:
    return addresses ^ ((addresses >> 7) & (width // CHUNK - 1)) << 4 if width else addresses


class Descriptor(NamedTuple):
    start: int
    leading: int
    stride: int
    swizzle: int  # bytes; 0 for none


def descriptor(bits: int, blackwell: bool) -> Descriptor:
    start, leading, stride = ((bits >> position & 0x3FFF) << 4 for position in (0, 16, 32))
    if bits >> 49 & 7:
        raise NotUnderstood("a matrix descriptor with a base offset")
    mode = bits >> 61 & 7
    if blackwell and (mode & 1 or bits >> 52 & 1):
        raise NotUnderstood("a matrix descriptor with 32-byte atoms or an absolute leading offset")
    if bits & _RESERVED[blackwell]:
        raise NotUnderstood("a matrix descriptor with reserved bits, or of another version")
    return Descriptor(start, leading, stride, (0, 128, 64, 32)[mode >> 1])


def operand_chunks(d: Descriptor, rows: range, chunks: int = 2, transposed_element: int = 0) -> Ints:
    """The 16-byte chunks of some rows of an operand. It is MN-major if its element's bytes are given."""
    if not transposed_element:
        r, c = np.meshgrid(np.arange(rows.start, rows.stop), np.arange(chunks))
        within = r % 8 * d.swizzle + CHUNK * c if d.swizzle else r % 8 * CHUNK + c * d.leading
        offsets = r // 8 * d.stride + within
    else:
        per_chunk = CHUNK // transposed_element
        i, k = np.meshgrid(
            np.arange(rows.start // per_chunk, -(-rows.stop // per_chunk)), np.arange(chunks * per_chunk)
        )
        if d.swizzle:
            n = d.swizzle // CHUNK
            offsets = i // n * d.leading + i % n * CHUNK + k // 8 * d.stride + k % 8 * d.swizzle
        else:
            offsets = i * d.stride + k // 8 * d.leading + k % 8 * CHUNK
    found: Ints = np.sort(swizzled(d.start + offsets.ravel().astype(np.int64), d.swizzle))
    return np.compress(np.diff(found, prepend=-1), found)  # `np.unique` would load masked arrays, which takes 20 ms


class MmaShape(NamedTuple):
    m: int
    n: int
    a_transposed: bool
    b_transposed: bool


def decisive_bits(scaled: bool) -> int:
    """Those of an instruction descriptor that bear on what `tcgen05.mma` touches. The others may be anything."""
    return _SHAPE | _UNDECODED[scaled]


def mma_shape(bits: int, sparse: bool, scaled: bool) -> MmaShape:
    """Decodes the instruction descriptor of `tcgen05.mma`."""
    if undecoded := bits & _UNDECODED[scaled] | (bits ^ sparse << 2) & 1 << 2:
        raise NotUnderstood(f"a tcgen05.mma with this value in bit {undecoded.bit_length() - 1} of its descriptor")
    return MmaShape((bits >> 24 & 31) * 16, (bits >> 17 & 63) * 8, bool(bits >> 15 & 1), bool(bits >> 16 & 1))


def accumulator_cells(shape: MmaShape, pair: bool, weight_stationary: bool) -> tuple[tuple[int, ...], int]:
    """The lanes, counted from that of the address, and the number of columns that D takes in each CTA."""
    rows = shape.m // 2 if pair else shape.m
    if rows == 64 and not pair and not weight_stationary:
        return tuple(lane for lane in range(TMEM_LANES) if lane % 32 < 16), shape.n
    if rows not in (32, 64, 128) or (rows == 32 and not weight_stationary) or not shape.n:
        raise NotUnderstood(f"a tcgen05.mma with M = {shape.m} and N = {shape.n}")
    return tuple(range(TMEM_LANES)), shape.n * rows // TMEM_LANES


def matrix_pieces(rows: int, layout: str) -> tuple[Ints, Ints, Ints, int]:
    """For `ldmatrix` and `stmatrix`: who holds each piece, who names its row, its offset there, and its size."""
    lane, matrix = (grid.ravel().astype(np.int64) for grid in np.meshgrid(np.arange(32), np.arange(rows // 8)))
    if layout == "plain":
        return lane, 8 * matrix + lane // 4, lane % 4 * 4, 4
    if layout == "transposed":
        row = 8 * matrix + lane % 4 * 2
        return np.tile(lane, 2), np.concatenate([row, row + 1]), np.tile(lane // 4 * 2, 2), 2
    lane, row = (grid.ravel().astype(np.int64) for grid in np.meshgrid(np.arange(32), np.arange(rows)))
    return lane, row, 0 * row, CHUNK
