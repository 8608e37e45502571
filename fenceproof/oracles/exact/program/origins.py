"""Which variable or buffer a register points into. An access is bounded by that one, wherever its address lands.

An origin is a value like any other, so it follows branches and `selp`. It is twice the address of the variable or
buffer, plus `COMPUTED`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.values import Value

ORIGIN_BITS = 64
NO_ORIGIN = 0
COMPUTED = 1  # the address's own bits were used, as when it is rounded up
_SEVERAL = 2
_ADDITIVE = frozenset(("mov", "cvt", "cvta", "mapa", "add", "addc", "sub", "subc", "mad", "or", "xor", "min", "max"))


def origin_at(address: int) -> int:
    return 2 * address


def bases(origin: Value, guard: Value) -> Iterator[tuple[int | None, bool, Value]]:
    """Each base address, or None where there is not just one; whether it is `COMPUTED`; and its guard."""
    for entry, condition in _cases(origin):
        if (narrowed := v.both(guard, condition)) != 0:
            yield entry // 2 if entry // 2 > _SEVERAL // 2 else None, bool(entry & COMPUTED), narrowed


def derive(name: str, sources: Sequence[Value], keeps_low_bits: bool) -> Value:
    """The origin of an instruction's result. With `keeps_low_bits` it is too small to be an address."""
    if keeps_low_bits:
        return _combine(lambda a, b: COMPUTED if a | b else NO_ORIGIN, sources)
    if name == "sub":
        return _combine(lambda a, b: (a | b) & COMPUTED if a // 2 == b // 2 else _merge(a, b), sources)
    merged = _combine(_merge, sources)
    return merged if name in _ADDITIVE else _combine(lambda a, b: a and a | b, (merged, COMPUTED))


def are_comparable(first: Value, second: Value) -> bool:
    """Whether comparing the two comes out the same wherever things lie."""
    return first == second and not any(entry & COMPUTED for entry, _ in _cases(first))


def _merge(a: int, b: int) -> int:
    return a | b if min(a, b) <= COMPUTED or a // 2 == b // 2 else _SEVERAL


def _cases(origin: Value) -> Sequence[tuple[int, Value]]:
    return v.cases(origin) or ((_SEVERAL, 1),)


def _combine(rule: Callable[[int, int], int], sources: Sequence[Value]) -> Value:
    def pair(first: Value, second: Value) -> Value:
        if isinstance(first, int) and isinstance(second, int):
            return rule(first, second)
        return v.table(((rule(a, b), v.both(p, q)) for a, p in _cases(first) for b, q in _cases(second)), ORIGIN_BITS)

    return reduce(pair, sources)
