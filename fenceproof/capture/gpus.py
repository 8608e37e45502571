"""The GPU that stands in for an architecture where there is none."""

from __future__ import annotations

import re
from typing import NamedTuple

# KiB of shared memory that a CTA can have, and the SMs of a large card, by compute capability.
_SIZES = {
    70: (96, 80), 75: (64, 72), 80: (163, 108), 86: (99, 84), 87: (163, 16), 89: (99, 142), 90: (227, 132),
    120: (99, 188), 121: (99, 48),
}  # fmt: skip
_OTHER_SIZES = 227, 148


class Gpu(NamedTuple):
    arch: str  # with the instructions that only this GPU has, as the languages choose when they see one
    capability: int
    shared_bytes: int
    processors: int


def gpu_of(arch: str) -> Gpu:
    """Raises `ValueError` with the cause."""
    if not (found := re.fullmatch(r"sm_((?:[7-9]|1[0-9])[0-9])([af]?)", arch)):
        raise ValueError(f"{arch!r} is not an architecture such as 'sm_80', 'sm_90' or 'sm_100a'")
    capability = int(found[1])
    shared, processors = _SIZES.get(capability, _OTHER_SIZES)
    return Gpu(arch if found[2] or capability < 90 else f"{arch}a", capability, shared << 10, processors)
