"""A spec's tensor map, from the arguments that the driver encodes or from the encoded bits."""

from __future__ import annotations

from collections.abc import Sequence

from fenceproof.launch.types import TensorMap

_BYTES = dict(enumerate((1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)))  # by CUtensorMapDataType
_PACKED_4_BITS, _PADDED_BITS = 13, {14: 4, 15: 6}
_SWIZZLE_BYTES = {0: 0, 1: 32, 2: 64, 3: 128}  # by CUtensorMapSwizzle
_DATA_TYPES = {8: 10, 9: 8, 10: 9}  # the bits number types as `tensormap.replace` does, and the driver otherwise


def decoded(head: int, steps: int, boxes: int) -> TensorMap | None:
    """From the 32-bit words at bytes 8 and 52 of a map, and the one at byte 56."""
    if head & 1:  # im2col
        return None
    rank, data_type = (head >> 4 & 7) + 1, head >> 7 & 15
    box = [size + 1 for size in (steps >> 24, *boxes.to_bytes(4, "little"))[:rank]]
    strides = [(steps >> 3 * axis & 7) + 1 for axis in range(rank)]
    return encoded(_DATA_TYPES.get(data_type, data_type), box, strides, head >> 11 & 3, head >> 13 & 3)


def encoded(
    data_type: int | None,
    box: Sequence[int | None],
    steps: Sequence[int | None],
    interleave: int | None,
    swizzle: int | None,
    shape: Sequence[int | None] = (),
) -> TensorMap | None:
    """None stands for what is not constant. A map that a spec cannot describe gives None, and is left to inference."""
    sizes, extents = [size or 0 for size in box], [extent or 0 for extent in shape]
    if data_type is None or swizzle not in _SWIZZLE_BYTES or not all(sizes) or interleave != 0 or set(steps) != {1}:
        return None
    if data_type == _PACKED_4_BITS:
        return TensorMap((sizes[0] // 2, *sizes[1:]), 1, _SWIZZLE_BYTES[swizzle])
    if data_type not in _BYTES and data_type not in _PADDED_BITS:
        return None
    known = tuple(extents) if extents and all(extents) else None
    return TensorMap(
        tuple(sizes), _BYTES.get(data_type, 1), _SWIZZLE_BYTES[swizzle], known, _PADDED_BITS.get(data_type, 0)
    )
