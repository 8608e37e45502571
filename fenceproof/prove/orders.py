"""Single orders of the flags, for runs in which there are too many to try them all."""

from __future__ import annotations

from random import Random

from fenceproof.prove.search import Option, Order


def newest_values(options: list[Option], spinning: set[int]) -> list[Option]:
    """The cheapest: a spin is asked only when nothing else can move."""
    return sorted((option for option in options if not option[1]), key=lambda option: option[0] in spinning)


def oldest_values(options: list[Option], spinning: set[int]) -> list[Option]:
    """The first CTA runs ahead, and each wait learns as little as it can."""
    return sorted(options, key=lambda option: (option[0], -option[1]))


def shuffled_order(seed: int) -> Order:
    """It depends on nothing but its arguments, so that a run can be repeated."""

    def order(options: list[Option], spinning: set[int]) -> list[Option]:
        return Random(f"{seed} {options} {sorted(spinning)}").sample(options, len(options))

    return order
