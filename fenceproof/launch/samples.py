"""One concrete launch with made-up data. It needs no solver to run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import blake2b
from typing import Literal, NamedTuple

from fenceproof.launch.types import ParamKey
from fenceproof.ptx.syntax import Dim3

Style = Literal["small", "rising", "same", "noise", "real"]
_REALS = {2: (0x3C00, 10), 4: (0x3E000000, 25), 8: (0x3FC0 << 48, 54)}  # the least, and the bits that vary


class Data(NamedTuple):
    """The endless contents of a buffer: indices below `scale`, offsets that rise by as much, `scale`, any bits, or
    floats between 0 and 2.
    """

    style: Style
    element: int  # bytes
    scale: int
    seed: int

    def read(self, offset: int, size: int) -> int:
        first, skip = divmod(offset, self.element)
        count = -(-(skip + size) // self.element)
        whole = sum(self._element(first + i) << 8 * self.element * i for i in range(count))
        return whole >> 8 * skip & (1 << 8 * size) - 1

    def _element(self, index: int) -> int:
        bits = int.from_bytes(blake2b((index << 32 | self.seed).to_bytes(16, signed=True), digest_size=8).digest())
        if self.style == "same":
            bits = self.scale
        elif self.style == "real":
            least, varying = _REALS.get(self.element, (0, 0))
            bits = least + bits % (1 << varying)
        elif self.style != "noise":
            bits = bits % self.scale + (index * self.scale if self.style == "rising" else 0)
        return bits % (1 << 8 * self.element)


@dataclass(frozen=True, slots=True)
class Sample:
    grid: Dim3  # in clusters
    clusters: tuple[Dim3, ...]  # that run
    values: Mapping[ParamKey, tuple[int, int]]  # the size and value of each parameter that is no pointer
    data: Mapping[ParamKey, Data]  # other buffers hold what the spec says, or zeros
    computes_floats: bool = False
