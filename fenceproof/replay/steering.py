"""Ways to push the hardware towards a schedule. None of them orders two accesses of the kernel."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from fenceproof.ptx.syntax import Dim3

Position = tuple[int, int]  # line and column of an instruction in the counterexample's PTX
Traffic = Literal["shared stores", "shared atomics", "global stores", "bulk prefetches", "wgmma", "narrow wgmma"]
Action = Literal["delay", "jitter", "prime-cache", "prime-map"] | Traffic


@dataclass(frozen=True, slots=True)
class Who:
    """Which executions of an instruction are steered. None stands for all."""

    threads: tuple[int, ...] | None = None
    cta: Dim3 | None = None
    rank: int | None = None  # in the cluster
    occurrence: int | None = None

    @property
    def warps(self) -> int:
        """As bits."""
        return 0xFFFFFFFF if self.threads is None else sum({1 << thread // 32 for thread in self.threads})

    @property
    def splits_warp(self) -> bool:
        return self.threads is not None and len(set(self.threads)) != 32 * self.warps.bit_count()


@dataclass(frozen=True, slots=True)
class Nudge:
    """Something that threads do just before an instruction."""

    position: Position
    action: Action
    amount: int = 0  # cycles of a delay, KiB of each prefetch, or instructions of other traffic
    who: Who = Who()

    @property
    def has_dial(self) -> bool:
        """Its amount and its warps are read at run time, so others can be tried without assembling again."""
        return self.action in ("delay", "jitter", "shared stores", "shared atomics", "global stores")

    @property
    def is_off(self) -> bool:
        return self.has_dial and not (self.amount and self.who.warps)

    def __str__(self) -> str:
        what = {
            "delay": f"pause for {self.amount} cycles",
            "jitter": f"pause at random for up to {self.amount} cycles",
            "bulk prefetches": f"prefetch {8 * self.amount} KiB",
            "prime-cache": "fill L1",
            "prime-map": "prefetch the tensor map",
        }.get(self.action, f"queue {self.amount} {self.action}")
        who = "all threads" if self.who.threads is None else threads_in_words(self.who.threads)
        return f"before PTX line {self.position[0]}: {what}, in {who}"


@dataclass(frozen=True, slots=True)
class Steering:
    name: str
    nudges: tuple[Nudge, ...] = ()
    neighbours: Traffic | None = None  # made by a second kernel on the same SMs
    cold: bool = False  # L2 is emptied before each run, so that copies are slow
    poison: int | None = 0x47004700  # fills shared memory; finite in every float format, since NaNs can vanish in a max
    overlaps: bool = False  # an earlier launch lets this one start, and only then writes its inputs
    primes_maps: bool = False  # tensor maps are fetched at the start, so that a copy is quick to begin

    @property
    def dials(self) -> list[tuple[int, int]]:
        """For each nudge, its amount and its warps as bits."""
        return [(nudge.amount, 0 if nudge.is_off else nudge.who.warps) for nudge in self.nudges]

    @property
    def layout(self) -> Steering:
        """What the PTX depends on."""
        nudges = (
            replace(nudge, amount=0, who=nudge.who if nudge.who.splits_warp else replace(nudge.who, threads=None))
            if nudge.has_dial
            else nudge
            for nudge in self.nudges
        )
        return Steering("", tuple(nudges), poison=self.poison, primes_maps=self.primes_maps)


def runs_of(numbers: tuple[int, ...]) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive numbers."""
    groups = (list(run) for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]))
    return [(run[0][1], run[-1][1]) for run in groups]


def threads_in_words(threads: tuple[int, ...]) -> str:
    spans = [str(first) if first == last else f"{first}-{last}" for first, last in runs_of(threads)]
    return f"thread{'s' * (len(threads) > 1)} {', '.join(spans[:6])}{', ...' * (len(spans) > 6)}"


def threads_of(warps: Iterable[int]) -> tuple[int, ...]:
    return tuple(32 * warp + lane for warp in sorted(warps) for lane in range(32))
