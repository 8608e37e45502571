"""Arithmetic and logic on terms. Each operation returns a normal form, and an `int` whenever it can."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from math import gcd

from fenceproof.terms.term import (
    Atom,
    Lanes,
    Term,
    Value,
    assemble,
    atom,
    concrete_part,
    each_thread,
    is_concrete,
    linear,
    memo,
    size_of,
    span,
    stride,
    symbolic_part,
    within,
)

_FEW_VALUES, _FEW_SUMMANDS = 8, 24
_SMALLEST_MAGIC = 1 << 8  # compilers divide by multiplying, and then shift by at least this much


def add(a: Value, b: Value) -> Value:
    if isinstance(b, int):
        if isinstance(a, int):
            return a + b
        return within(assemble(a.const + b, a.parts, a.lanes), a.low + b, a.high + b) if b else a
    return add(b, a) if isinstance(a, int) else _sum(a, b)


def total(values: Sequence[Value]) -> Value:
    """One by one, a long sum would cost the square of its length."""
    if len(values) <= _FEW_SUMMANDS:
        return reduce(add, values) if values else 0
    factors: Counter[Atom] = Counter()
    for value in values:
        factors.update(dict(value.parts) if isinstance(value, Term) else {})
    lows, highs = zip(*map(span, values), strict=True)
    return within(linear(factors, reduce(add, map(concrete_part, values))), sum(lows), sum(highs))


@memo
def _sum(a: Term, b: Term) -> Value:
    return _bound_remainders(within(_plain_sum(a, b), a.low + b.low, a.high + b.high))


def _plain_sum(a: Term, b: Term) -> Value:
    factors = dict(a.parts)
    for part, factor in b.parts:
        factors[part] = factors.get(part, 0) + factor
    if a.lanes and b.lanes:
        return linear(factors, add(_lane_sum(a.lanes, b.lanes), a.const + b.const))
    return linear(factors, assemble(a.const + b.const, (), a.lanes or b.lanes))


@memo
def _lane_sum(a: Lanes, b: Lanes) -> Value:
    return each_thread(operator.add, assemble(0, (), a), assemble(0, (), b))


def _without(value: Term, part: Atom) -> tuple[tuple[Atom, int], ...]:
    return tuple(entry for entry in value.parts if entry[0] is not part)


def _bound_remainders(value: Value) -> Value:
    """x - c * (x / c) is below c, and x + c * (x < 0) cannot overflow. The bounds of their parts do not show it."""
    if isinstance(value, int) or len(value.parts) < 2:
        return value
    for part, factor in reversed(value.parts):
        if part.op == "div":
            dividend, divisor = part.args
            assert isinstance(dividend, Term) and isinstance(divisor, int)
            if factor % divisor == 0 and dividend.parts[0][0] in dict(value.parts):
                times = factor // divisor
                others = assemble(value.const, _without(value, part), value.lanes)
                low, high = span(add(others, scale(dividend, times)))
                lost = -times * (divisor - 1)
                return within(value, low + min(lost, 0), high + max(lost, 0))
            if factor == -1 and dividend.parts[0][0] in dict(value.parts):
                # x - x / c is not negative, which compilers count on in a division by 7.
                whole = sub(scale(assemble(value.const, _without(value, part), value.lanes), divisor), dividend)
                low, high = (bound * stride(whole) for bound in span(exact_div(whole, stride(whole) or 1)))
                return within(value, -(-low // divisor), -(-high // divisor))
        elif part.op == "ge" and isinstance(tested := part.args[0], Term):
            others = assemble(tested.const, _without(value, part), value.lanes)
            if others is tested:
                gap = value.const - tested.const
                return within(value, min(tested.low, factor) + gap, max(tested.high + factor, -1) + gap)
    return value


def scale(a: Value, factor: int) -> Value:
    if isinstance(a, int):
        return a * factor
    return a if factor == 1 else _scaled(a, factor) if factor else 0


@memo
def _scaled(a: Term, factor: int) -> Value:
    concrete = add(_lane_scaled(a.lanes, factor), a.const * factor) if a.lanes else a.const * factor
    low, high = sorted((a.low * factor, a.high * factor))
    return within(linear({part: own * factor for part, own in a.parts}, concrete), low, high)


@memo
def _lane_scaled(lanes: Lanes, factor: int) -> Value:
    return each_thread(operator.mul, assemble(0, (), lanes), factor)


def sub(a: Value, b: Value) -> Value:
    return add(a, -b if isinstance(b, int) else _scaled(b, -1))


def mul(a: Value, b: Value) -> Value:
    if isinstance(b, int):
        return scale(a, b)
    return scale(b, a) if isinstance(a, int) else _product(a, b)


@memo
def _product(a: Term, b: Term) -> Value:
    if not a.parts and not b.parts:
        return each_thread(operator.mul, a, b)
    for flag, other in ((a, b), (b, a)):
        if is_truth(flag):
            return when(flag, other)
    if len(a.parts) * len(b.parts) > 1 and all(symbol.op == "input" for symbol in a.symbols | b.symbols):
        return _monomial(a, b)
    # Multiplying out keeps (i + 1) * k and i * k + k the same term.
    result: Value = mul(concrete_part(a), concrete_part(b))
    for x, factor in _summands(a):
        for y, other_factor in _summands(b):
            if not (is_concrete(x) and is_concrete(y)):
                result = add(result, scale(_monomial(x, y), factor * other_factor))
    corners = [x * y for x in span(a) for y in span(b)]
    return within(result, min(corners), max(corners))


def _summands(a: Term) -> list[tuple[Value, int]]:
    lanes: list[tuple[Value, int]] = [(assemble(0, (), a.lanes), 1)] if a.lanes else []
    return [(1, a.const), *lanes, *((part.term, factor) for part, factor in a.parts)]


def _monomial(a: Value, b: Value) -> Value:
    if isinstance(a, int) or isinstance(b, int) or is_truth(a) or is_truth(b):
        return mul(a, b)
    corners = [x * y for x in span(a) for y in span(b)]
    return atom("mul", ordered(a, b), min(corners), max(corners))


def ordered(a: Value, b: Value) -> tuple[Value, Value]:
    """The operands of a commutative operation, in an order that does not depend on how they came."""
    return (a, b) if _rank(a) <= _rank(b) else (b, a)


def _rank(a: Value) -> tuple[object, ...]:
    if isinstance(a, int):
        return ((), a, ())
    return (tuple((part.index, factor) for part, factor in a.parts), a.const, a.lanes.values if a.lanes else ())


def div(a: Value, divisor: int) -> Value:
    """Rounds down; `divisor` is positive."""
    if isinstance(a, int):
        return a // divisor
    low, high = a.low // divisor, a.high // divisor
    return low if low == high else a if divisor == 1 else within(_quotient(a, divisor), low, high)


@memo
def _quotient(a: Term, divisor: int) -> Value:
    if not a.parts:
        return each_thread(operator.floordiv, a, divisor)
    if (recognized := _undo_magic(a, divisor)) is not None or (recognized := _undo_average(a, divisor)) is not None:
        return recognized
    first, factor = a.parts[0]
    if len(a.parts) == 1 and not a.lanes and is_truth(first.term):
        return add(a.const // divisor, scale(first.term, (a.const + factor) // divisor - a.const // divisor))
    if len(a.parts) == factor == 1 and first.op == "div" and gcd(stride(symbolic_part(first.args[0])), divisor) > 1:
        # The second shift of a compiled division finishes what the first began: (2x / 3) / 2 is x / 3.
        inner_divisor = first.args[1]
        assert isinstance(inner_divisor, int)
        return div(add(first.args[0], scale(concrete_part(a), inner_divisor)), inner_divisor * divisor)
    whole = {part: factor // divisor for part, factor in a.parts if factor % divisor == 0}
    rest = {part: factor for part, factor in a.parts if part not in whole}
    common = gcd(divisor, *rest.values())
    concrete, divisor = div(concrete_part(a), common), divisor // common
    carried = (concrete if isinstance(concrete, int) else concrete.const) // divisor
    inner = linear({part: factor // common for part, factor in rest.items()}, add(concrete, -carried * divisor))
    if divisor > 1:
        low, high = span(inner)
        inner = atom("div", (inner, divisor), low // divisor, high // divisor)
    return add(linear(whole, carried), inner)


def _unrounded(a: Value) -> tuple[Value, int] | None:
    """A sum with a quotient, as one dividend and its divisor."""
    for part, factor in reversed(a.parts) if isinstance(a, Term) else ():
        if part.op == "div" and factor == 1 and isinstance(divisor := part.args[1], int):
            return add(part.args[0], scale(sub(a, part.term), divisor)), divisor
    return None


def _undo_average(a: Term, divisor: int) -> Value | None:
    """Where a multiplier has 33 bits, a compiler shifts (x - h) / 2 + h, with h the high word of a product of x."""
    if len(a.parts) > 1 and (halved := _unrounded(a)) and halved[1] == 2 and (found := _unrounded(halved[0])):
        whole, inner = found
        return div(whole, 2 * inner * divisor) if stride(symbolic_part(whole)) > inner else None
    return None


def _undo_magic(a: Term, divisor: int) -> Value | None:
    """Recognizes a division that was compiled to a multiplication and one or two shifts."""
    if divisor & (divisor - 1):
        return None
    for part, factor in a.parts:
        if part.op == "div" and factor == 1 and isinstance(first := part.args[1], int) and first >= 1 << 16:
            whole = add(part.args[0], scale(sub(a, part.term), first))
            return _undo_magic(whole, first * divisor) if isinstance(whole, Term) and whole.parts else None
    multiplier = stride(a)
    if divisor < _SMALLEST_MAGIC or multiplier & (multiplier - 1) == 0:
        return None
    exact = Fraction(multiplier, divisor)
    for limit in (1 << 4, 1 << 8, 1 << 12, 1 << 16):
        near = exact.limit_denominator(limit)
        error = (exact - near) * near.denominator
        if error > 0 and error * (a.high // multiplier) < 1 and error * (-a.low // multiplier) <= 1:
            # The multiplier is a little too large, which takes a negative multiple down to the next quotient.
            dividend = exact_div(a, multiplier)
            return div(sub(scale(dividend, near.numerator), less(dividend, 0)), near.denominator)
    return None


def exact_div(a: Value, divisor: int) -> Value:
    """`divisor` divides `stride(a)`, and may be negative."""
    if isinstance(a, int):
        return a // divisor
    concrete = each_thread(operator.floordiv, concrete_part(a), divisor)
    low, high = (a.low, a.high) if divisor > 0 else (a.high, a.low)
    quotient = linear({part: factor // divisor for part, factor in a.parts}, concrete)
    return within(quotient, -(-low // divisor), high // divisor)


def mod(a: Value, divisor: int) -> Value:
    return a % divisor if isinstance(a, int) else within(sub(a, scale(div(a, divisor), divisor)), 0, divisor - 1)


def unsigned(a: Value, bits: int) -> Value:
    if isinstance(a, int):
        return a & ((1 << bits) - 1)
    return a if a.low >= 0 and not a.high >> bits else mod(a, 1 << bits)


def signed(a: Value, bits: int) -> Value:
    half = 1 << (bits - 1)
    if isinstance(a, int):
        return ((a + half) & (2 * half - 1)) - half
    return a if -half <= a.low and a.high < half else add(mod(add(a, half), 2 * half), -half)


def congruent(a: Value, bits: int) -> Value:
    """The simplest term that a register of `bits` bits can hold for `a`."""
    half = 1 << (bits - 1)
    if isinstance(a, int):
        return ((a + half) & (2 * half - 1)) - half
    return a if a.magnitude < half else _congruent(a, bits)


@memo
def _congruent(a: Term, bits: int) -> Value:
    half = 1 << (bits - 1)
    factors = {part: (factor + half) % (2 * half) - half for part, factor in a.parts}
    return linear(factors, signed(concrete_part(a), bits))


def is_truth(a: Value) -> bool:
    low, high = span(a)
    return low >= 0 and high <= 1


def negate(p: Value) -> Value:
    return sub(1, p)


def at_least(a: Value, b: Value = 0) -> Value:
    difference = sub(a, b)
    if isinstance(difference, int):
        return int(difference >= 0)
    return 1 if difference.low >= 0 else 0 if difference.high < 0 else _not_negative(difference)


def less(a: Value, b: Value) -> Value:
    return at_least(add(b, -1), a)


@memo
def _not_negative(a: Term) -> Value:
    if not a.parts:
        return each_thread(lambda x: int(x >= 0), a)
    if (a.low, a.high) == (-1, 0):
        return add(a, 1)
    first, factor = a.parts[0]
    if len(a.parts) == 1 and is_truth(first.term):
        return select(first.term, at_least(concrete_part(a), -factor), at_least(concrete_part(a)))
    if factor < 0:
        return negate(at_least(sub(-1, a)))
    if (whole := _without_remainder(a)) is not None:
        return at_least(whole)
    common = gcd(*(factor for _, factor in a.parts))
    reduced = add(exact_div(symbolic_part(a), common), div(concrete_part(a), common))
    return at_least(reduced) if is_concrete(reduced) else atom("ge", (reduced,), 0, 1)


def _without_remainder(a: Term) -> Value | None:
    """A term of the same sign, if a remainder in it is too small to matter beside the rest.

    So an unrolled loop's test, `i + step * (left + 4 * k) < n`, comes down to `k < trips / 4`.
    """
    for part, factor in a.parts if len(a.parts) > 2 else ():
        if part.op == "div" and isinstance(divisor := part.args[1], int) and not factor % divisor:
            remainder = scale(mod(part.args[0], divisor), -factor // divisor)
            rest = sub(a, remainder)
            if isinstance(rest, Term) and len(rest.parts) < len(a.parts) - 1:
                unit = stride(symbolic_part(rest))
                low, high = (div(add(rest, bound), unit) for bound in span(remainder)) if unit else (0, 1)
                if low == high:
                    return low
    return None


def equal(a: Value, b: Value = 0) -> Value:
    difference = sub(a, b)
    if isinstance(difference, int):
        return int(difference == 0)
    return 0 if difference.low > 0 or difference.high < 0 else _is_zero(difference)


@memo
def _is_zero(a: Term) -> Value:
    if not a.parts:
        return each_thread(lambda x: int(x == 0), a)
    first, factor = a.parts[0]
    if len(a.parts) == 1 and is_truth(first.term):
        return select(first.term, equal(concrete_part(a), -factor), equal(concrete_part(a)))
    common = gcd(a.lanes.stride if a.lanes else 0, *(factor for _, factor in a.parts))
    if a.const % common:
        return 0
    reduced = exact_div(a, common if factor > 0 else -common)
    if isinstance(reduced, int):  # its bounds leave one multiple
        return int(reduced == 0)
    if a.high - a.low == common and 0 in (a.low, a.high):
        return negate(exact_div(a, a.low or a.high))
    return atom("eq", (reduced,), 0, 1)


def sole_atom(p: Value) -> tuple[Atom, bool] | None:
    """The atom that `p` is or negates, and whether it is the former."""
    if isinstance(p, Term) and not p.lanes and len(p.parts) == 1 and (p.const, p.parts[0][1]) in ((0, 1), (1, -1)):
        return p.parts[0][0], p.const == 0
    return None


def threshold(p: Value) -> Value | None:
    """A term that is not negative exactly when `p` holds, if `p` is one comparison."""
    found = sole_atom(p)
    if found is None or found[0].op != "ge":
        return None
    return found[0].args[0] if found[1] else sub(-1, found[0].args[0])


def both(p: Value, q: Value) -> Value:
    if isinstance(p, int):
        return q if p else 0
    if isinstance(q, int):
        return p if q else 0
    return p if p is q else _conjunction(p, q)


@memo
def _conjunction(p: Term, q: Term) -> Value:
    if not p.parts and not q.parts:
        return each_thread(operator.and_, p, q)
    if negate(p) is q:
        return 0
    x, y = threshold(p), threshold(q)
    if x is not None and y is not None:
        if symbolic_part(x) is symbolic_part(y):
            return at_least(add(symbolic_part(x), each_thread(min, concrete_part(x), concrete_part(y))))
        if span(add(x, y))[1] < 0:
            return 0
    for outer, inner in ((p, q), (q, p)):
        if (found := sole_atom(outer)) and found[0].op == "and" and found[1]:
            if inner in found[0].args:
                return outer
            if negate(inner) in found[0].args:
                return 0
    return atom("and", ordered(p, q), 0, 1)


def given(p: Value, known: Value) -> Value:
    """What is left to ask of a conjunction that was built on `known`."""
    found = sole_atom(p)
    if p == known or found is None or found[0].op != "and" or not found[1] or not isinstance(known, Term):
        return 1 if p == known != 0 else p
    a, b = (given(side, known) if size_of(side) >= known.size else side for side in found[0].args)
    return both(a, b)


def either(p: Value, q: Value) -> Value:
    return negate(both(negate(p), negate(q)))


def when(p: Value, a: Value) -> Value:
    """`a` if `p` holds, else 0."""
    if isinstance(p, int) or isinstance(a, int) or not (p.parts or a.parts):
        return mul(p, a)
    if is_truth(a):
        return both(p, a)
    if (found := sole_atom(p)) and found[0].op == "eq" and _is_multiple(a, found[0].args[0]):
        return 0 if found[1] else a
    low, high = a.low, a.high
    if (margin := threshold(p)) is not None:  # as in a minimum or a maximum
        low, high = max(low, span(sub(a, margin))[0]), min(high, span(add(a, margin))[1])
    return atom("when", (p, a), min(low, 0), max(high, 0))


def _is_multiple(a: Term, b: Value) -> bool:
    is_alike = isinstance(b, Term) and a.parts and len(a.parts) == len(b.parts)
    return bool(is_alike) and isinstance(b, Term) and scale(a, b.parts[0][1]) == scale(b, a.parts[0][1])


def select(p: Value, a: Value, b: Value) -> Value:
    if isinstance(p, int):
        return a if p else b
    if a == b:
        return a
    if is_truth(a) and is_truth(b):
        return either(both(p, a), both(negate(p), b))
    (a_low, a_high), (b_low, b_high) = span(a), span(b)
    return within(add(b, when(p, sub(a, b))), min(a_low, b_low), max(a_high, b_high))


def bit_and(a: Value, b: Value, bits: int) -> Value:
    if isinstance(a, int) and isinstance(b, int):
        return a & b
    return _masked(b, a, bits) if isinstance(a, int) else _masked(a, b, bits)


@memo
def _masked(a: Value, b: Value, bits: int) -> Value:
    if is_concrete(a) and is_concrete(b):
        return each_thread(operator.and_, a, b)
    if not _possible_bits(a) & _possible_bits(b) & ((1 << bits) - 1):
        return 0
    if is_truth(a) and is_truth(b):
        return both(a, b)
    if not isinstance(b, int):
        x, y = ordered(unsigned(a, bits), unsigned(b, bits))
        return atom("bits", (x, y), 0, min(span(x)[1], span(y)[1]))
    result: Value = 0
    mask = b & ((1 << bits) - 1)
    while mask:
        lowest = mask & -mask
        beyond = (mask + lowest) & -(mask + lowest)
        field = div(a, lowest)
        # The top field needs no mask: the register drops what lies above it.
        result = add(result, scale(field if beyond >> bits else mod(field, beyond // lowest), lowest))
        mask &= -beyond
    return result


def _possible_bits(a: Value) -> int:
    if isinstance(a, int):
        return a
    concrete = concrete_part(a)
    known = concrete if isinstance(concrete, int) else _any_bits(concrete)
    if not a.parts:
        return known
    step = stride(symbolic_part(a))
    if not a.lanes and a.high - a.low <= _FEW_VALUES * step:
        return reduce(operator.or_, range(a.low + (a.const - a.low) % step, a.high + 1, step), 0)
    free = -(step & -step)
    return (known & ~free | free) & ((1 << a.high.bit_length()) - 1 if a.low >= 0 else -1)


@memo
def _any_bits(a: Term) -> int:
    assert a.lanes
    return reduce(operator.or_, {a.const + offset for offset in a.lanes.values})
