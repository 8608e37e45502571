"""The tensor behind a tensor map, as far as nobody has described it."""

from __future__ import annotations

from itertools import accumulate
from math import prod
from operator import mul

from fenceproof.launch.types import TensorMap

UNSIZED = 32 << 20  # bytes of a buffer or a tensor whose size the spec does not give
_MAX_BOX, _ROW, _WIDEST = 256, 128, 8  # elements along one axis; bytes of a made-up row, and of an element
_PITCH_ALIGN = 16
_COLUMNS, _FEW_COLUMNS = 4096, 528


def encodable(inferred: TensorMap) -> TensorMap:
    """Of an inferred box only the bytes are known. Wide elements keep most coordinates aligned to 16 bytes."""
    left, box = inferred.element_bytes * prod(inferred.box) // _WIDEST, list[int]()
    for axis in range(len(inferred.box)):
        is_narrow = axis == 0 and left * _WIDEST <= _ROW * _MAX_BOX ** (len(inferred.box) - 1)
        most, step = _ROW // _WIDEST if is_narrow else _MAX_BOX, 1 if axis else _PITCH_ALIGN // _WIDEST
        box.append(max((size for size in range(step, most + 1, step) if left % size == 0), default=1))
        left //= box[-1]
    return TensorMap(tuple(box), _WIDEST) if left == 1 else inferred


def shape_and_strides(layout: TensorMap) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Strides are in bytes, one for each axis. A box that leaves the tensor is filled or clipped, so any shape runs."""
    box, element = layout.box, layout.element_bytes
    if layout.shape is not None or len(box) < 3:
        shape = layout.shape or ((1 << 20,) if len(box) == 1 else (_COLUMNS, _COLUMNS))
        return shape, (element, *accumulate(shape[1:-1], mul, initial=_pitch(shape[0] * element)))[: len(box)]
    # Nothing says which axis is the long one, so all are long and they overlap. Within a box no two rows do.
    columns = max(_FEW_COLUMNS, box[0])
    strides = tuple(accumulate(box[1:-1], mul, initial=_pitch(columns * element)))
    extents = (max(size, min(_COLUMNS, 2 * UNSIZED // stride)) for size, stride in zip(box[1:], strides, strict=True))
    return (columns, *extents), (element, *strides)


def _pitch(row_bytes: int) -> int:
    return row_bytes + -row_bytes % _PITCH_ALIGN


def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return strides[0] + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
