"""Searches where, how long and in which warps to steer, and shrinks a steering that works."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from fenceproof.replay.steering import Action, Nudge, Position, Steering, Who, threads_of

# The least and the most, as powers of two. A pause comes on every pass, and all together must not look like a hang.
_AMOUNTS: dict[Action, tuple[int, int]] = {
    "delay": (7, 16),
    "shared stores": (3, 9),
    "shared atomics": (3, 9),
    "global stores": (3, 8),
}
_MOST_ACTIVE = 3
_LEAST_AMOUNT = 8


@dataclass(frozen=True, slots=True)
class Space:
    places: tuple[Position, ...]
    threads: int
    unhurried: tuple[int, ...]  # those outside the warps of the later access
    primes_maps: bool


def guesses(space: Space, dice: Random) -> Iterator[Steering]:
    """Endless. All have the same layout, so they cost one run of ptxas."""
    silent = [Nudge(position, action) for position in space.places for action in _AMOUNTS]
    while True:
        nudges = list(silent)
        for index in dice.sample(range(len(nudges)), dice.randint(1, _MOST_ACTIVE)):
            amount = 1 << dice.randint(*_AMOUNTS[nudges[index].action])
            nudges[index] = replace(nudges[index], amount=amount, who=Who(_some_threads(space, dice)))
        yield Steering("searched", tuple(nudges), primes_maps=space.primes_maps)


def _some_threads(space: Space, dice: Random) -> tuple[int, ...]:
    """Roles are warps or groups of four."""
    everyone, unhurried = set(_warps(Who(), space.threads)), {thread // 32 for thread in space.unhurried}
    one = dice.randrange(len(everyone))
    group = {warp for warp in everyone if warp // 4 == one // 4}
    any_half = {warp for warp in everyone if dice.random() < 0.5}
    # Warps four apart share their queues, so the later access would wait behind their traffic.
    apart = {warp for warp in everyone if all((warp - other) % 4 for other in everyone - unhurried)}
    choices = [everyone, unhurried, apart, apart, {one}, everyone - {one}, group, everyone - group, any_half]
    return threads_of(dice.choice(choices) or everyone)


def shrink(steering: Steering, threads: int, still_fails: Callable[[Steering], bool]) -> Steering:
    """Turns off nudges, then warps, and then halves the amounts. The layout stays."""
    nudges = list(steering.nudges)

    def adopt(changes: dict[int, Nudge]) -> bool:
        changed = [changes.get(index, nudge) for index, nudge in enumerate(nudges)]
        if works := still_fails(replace(steering, nudges=tuple(changed))):
            nudges[:] = changed
        return works

    def active() -> list[int]:
        return [index for index, nudge in enumerate(nudges) if nudge.has_dial and not nudge.is_off]

    def without_warps(index: int, warps: Sequence[int]) -> bool:
        nudge = nudges[index]
        left = threads_of(set(_warps(nudge.who, threads)).difference(warps))
        return bool(left) and adopt({index: replace(nudge, who=replace(nudge.who, threads=left))})

    _drop(active(), lambda indices: adopt({index: replace(nudges[index], amount=0) for index in indices}))
    for index in active():
        if not nudges[index].who.splits_warp:
            _drop(_warps(nudges[index].who, threads), partial(without_warps, index))
        while nudges[index].amount >= 2 * _LEAST_AMOUNT:
            if not adopt({index: replace(nudges[index], amount=nudges[index].amount // 2)}):
                break
    return replace(steering, nudges=tuple(nudges))


def _warps(who: Who, threads: int) -> list[int]:
    return [warp for warp in range(-(-threads // 32)) if who.warps >> warp & 1]


def _drop(items: Sequence[int], try_without: Callable[[Sequence[int]], bool]) -> None:
    """All at once, or else each half in the same way."""
    if items and not try_without(items) and len(items) > 1:
        _drop(items[: len(items) // 2], try_without)
        _drop(items[len(items) // 2 :], try_without)
