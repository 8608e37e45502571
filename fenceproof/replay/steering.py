"""Ways to push the hardware towards a schedule. None of them orders two accesses of the kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from fenceproof.ptx.syntax import Dim3

Position = tuple[int, int]  # line and column of an instruction in the counterexample's PTX
Traffic = Literal["shared stores", "global stores", "bulk prefetches", "wgmma", "narrow wgmma"]
Action = Literal["delay", "jitter", "prime-cache", "prime-map"] | Traffic


@dataclass(frozen=True, slots=True)
class Who:
    """Which executions of an instruction are steered. None stands for all."""

    threads: tuple[int, ...] | None = None
    cta: Dim3 | None = None
    rank: int | None = None  # in the cluster
    occurrence: int | None = None


@dataclass(frozen=True, slots=True)
class Nudge:
    """Something that threads do just before an instruction."""

    position: Position
    action: Action
    amount: int = 0  # cycles of a delay, KiB of each prefetch, or instructions of other traffic
    who: Who = Who()


@dataclass(frozen=True, slots=True)
class Steering:
    name: str
    nudges: tuple[Nudge, ...] = ()
    neighbours: Traffic | None = None  # made by a second kernel on the same SMs
    cold: bool = False  # L2 is emptied before each run, so that copies are slow
    poison: int | None = 0x47004700  # fills shared memory; finite in every float format, since NaNs can vanish in a max
