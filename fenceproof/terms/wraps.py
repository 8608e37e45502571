"""The quotients that count how often a value has overflowed its register."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import cast

from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import at_thread, transform
from fenceproof.terms.term import (
    Atom,
    Term,
    Value,
    atoms_in,
    concrete_part,
    is_varying,
    memo,
    span,
    symbolic_part,
    symbols_of,
)

_CLOSE = 1 << 20
_HALF = 1 << 31
_LEAST_FACTOR = 1 << 10  # that is left of an overflow's 2^32 after a shift


def is_wrap(part: Atom) -> bool:
    """Whether it counts overflows. A factor of the value that overflows makes the divisor smaller."""
    return part.op == "div" and (cast(int, part.args[1]) >= 1 << 26 or is_signed_wrap(part))


def is_signed_wrap(part: Atom) -> bool:
    """Such a one is offset by about half its divisor, and so is 0 for values near 0."""
    if not (part.op == "div" and isinstance(size := part.args[0], Term) and isinstance(whole := part.args[1], int)):
        return False
    return whole >= _CLOSE and abs(2 * size.const - whole) < whole // (2 if whole >= 1 << 26 else 64)


@memo
def turns_on_overflow(value: Value) -> bool:
    """Of a signed number, other than within an address or a named term."""
    parts = (part for part, _ in value.parts if part.op not in ("loaded", "named")) if isinstance(value, Term) else ()
    return any(is_signed_wrap(part) or any(map(turns_on_overflow, part.args)) for part in parts)


def wraps_a_product(value: Value) -> bool:
    sizes = (part.args[0] for part in atoms_in([value]) if is_wrap(part))
    return any(part.op == "mul" for size in sizes if isinstance(size, Term) for part, _ in size.parts)


def real_wraps(conditions: Sequence[Value]) -> set[Atom]:
    """The signed ones, but for the quotients by which the kernel itself rounds, as in `(x + (1 << 19)) >> 20`.

    A count of overflows is multiplied back, and taken from the value that has overflowed.
    """

    def is_real(wrap: Atom, factor: int, total: Term) -> bool:
        beside = (part.term for part, _ in total.parts if part is not wrap)
        is_taken_off = abs(factor) >= _LEAST_FACTOR and wrap.symbols <= symbols_of(beside)
        return is_taken_off or max(abs(factor), cast(int, wrap.args[1])) >= 2 * _HALF

    sums = (*conditions, *(argument for part in atoms_in(conditions) for argument in part.args))
    uses = ((part, factor, total) for total in sums if isinstance(total, Term) for part, factor in total.parts)
    return {part for part, factor, total in uses if is_signed_wrap(part) and is_real(part, factor, total)}


def wrapped_alike(condition: Term) -> Value:
    """As it is if signed values that lie close together overflow in all threads or in none."""
    wraps = cache(lambda: real_wraps([condition]))

    def leaf(part: Atom) -> Value | None:
        if not (is_signed_wrap(part) and isinstance(size := part.args[0], Term) and size.lanes):
            return None
        is_close = size.lanes.high - size.lanes.low < _CLOSE and not is_varying(symbolic_part(size))
        return at_thread(part.term, 0) if is_close and part in wraps() else None

    return transform(condition, lambda term: not term.varying, leaf)


@memo
def as_sum(value: Value) -> Value | None:
    """A register's term as a sum of signed numbers. None if it has large constants, as a hash does, which must wrap."""
    if isinstance(value, int):
        return value if abs(value) < _HALF // 2 else None
    if max(map(abs, span(total := concrete_part(value)))) >= _HALF // 2:
        return None
    for part, factor in value.parts:
        meant: Value | None = part.term
        if part.op in ("when", "mul") and not (part.low >= -_HALF and part.high < _HALF):
            left, right = map(as_sum, part.args)
            meant = None if left is None or right is None else t.mul(left, right)
        elif part.low >= 0 and (part.high < 2 * _HALF or part.op != "local"):
            meant = t.signed(part.term, 32)  # unlike a counter, wide data may be narrowed to a negative number
        if meant is None or abs(factor) >= _CLOSE:
            return None
        total = t.add(total, t.scale(meant, factor))
    return total


def without_overflow(result: Value, operands: Iterable[Value]) -> Value:
    """The result of an instruction that reads these as signed 32-bit numbers, if none of them has overflowed."""
    counts: dict[Atom, Value] = {}
    for operand in operands:
        wraps = t.div(t.add(operand, _HALF), 2 * _HALF)
        is_one = isinstance(wraps, Term) and [factor for _, factor in wraps.parts] == [1]
        if is_one and isinstance(wraps, Term) and (meant := as_sum(operand)) is not None:
            counts[wraps.parts[0][0]] = t.sub(t.div(t.sub(operand, meant), 2 * _HALF), concrete_part(wraps))
    return transform(result, lambda term: not term.parts, counts.get) if counts else result


@memo
def under(value: Value, guard: Value) -> Value:
    """A term that is equal where the guard holds, without the overflows that its comparisons rule out."""
    floors = list(_thresholds(guard))

    def leaf(part: Atom) -> Value | None:
        if not is_wrap(part):
            return None
        size, whole = part.args
        gaps = (gap for floor in floors if isinstance(gap := t.sub(size, floor), int))
        return part.high if any(t.div(gap, cast(int, whole)) == part.high for gap in gaps) else None

    return transform(value, lambda term: not term.parts, leaf) if floors else value


def _thresholds(p: Value) -> Iterator[Value]:
    """Terms that are not negative where it holds."""
    if (limit := t.threshold(p)) is not None:
        yield limit
    elif (found := t.sole_atom(p)) and found[0].op == "and" and found[1]:
        for side in found[0].args:
            yield from _thresholds(side)
