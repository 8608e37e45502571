"""A set of lanes is a bit mask. A register holds one integer for the whole warp, or one for each lane."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from itertools import repeat

Value = int | tuple[int, ...]
WARP = 32
ALL = (1 << WARP) - 1


@lru_cache(maxsize=4096)
def each(lanes: int) -> tuple[int, ...]:
    return tuple(lane for lane in range(WARP) if lanes >> lane & 1)


def lowest(lanes: int) -> int:
    return (lanes & -lanes).bit_length() - 1


def is_single(lanes: int) -> bool:
    return not lanes & (lanes - 1)


def at(value: Value, lane: int) -> int:
    return value if isinstance(value, int) else value[lane]


def collapse(values: tuple[int, ...]) -> Value:
    return values[0] if values.count(values[0]) == WARP else values


def per_lane(lanes: int, function: Callable[[int], int]) -> Value:
    """`function` of each of `lanes`. What the other lanes get is of no meaning."""
    results = [function(lane) for lane in each(lanes)]
    if results.count(results[0]) == len(results):
        return results[0]
    spread = [0] * WARP
    for lane, result in zip(each(lanes), results, strict=True):
        spread[lane] = result
    return tuple(spread)


@lru_cache(maxsize=4096)
def restrict(value: Value, lanes: int) -> Value:
    """One form for all values that agree in `lanes`."""
    return value if isinstance(value, int) or lanes == ALL else per_lane(lanes, value.__getitem__)


def apply(function: Callable[..., int], operands: list[Value], lanes: int) -> Value:
    if tuple not in map(type, operands):
        return function(*operands)
    if is_single(lanes):
        lane = lowest(lanes)
        return function(*[at(operand, lane) for operand in operands])
    return collapse(tuple(map(function, *[repeat(x) if isinstance(x, int) else x for x in operands])))


def merge(old: Value, new: Value, lanes: int) -> Value:
    """`new` in `lanes`, and `old` elsewhere."""
    if old == new:
        return old
    merged = [old] * WARP if isinstance(old, int) else list(old)
    for lane in each(lanes):
        merged[lane] = new if isinstance(new, int) else new[lane]
    return collapse(tuple(merged))


@lru_cache(maxsize=4096)
def where(value: Value) -> int:
    """The lanes in which a predicate holds."""
    if isinstance(value, int):
        return ALL if value & 1 else 0
    return sum((bit & 1) << lane for lane, bit in enumerate(value))


def partition(lanes: int, *values: Value) -> list[tuple[int, tuple[int, ...]]]:
    """Groups `lanes` by what they hold in `values`."""
    if is_single(lanes) or tuple not in map(type, values):
        return [(lanes, tuple(at(value, lowest(lanes)) for value in values))]
    groups: dict[tuple[int, ...], int] = {}
    for lane in each(lanes):
        held = tuple(at(value, lane) for value in values)
        groups[held] = groups.get(held, 0) | 1 << lane
    return [(group, held) for held, group in groups.items()]
