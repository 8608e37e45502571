"""What linear arithmetic can know of products that share a factor, such as `row * width` and `rows * width`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

from fenceproof.terms import algebra as t
from fenceproof.terms.term import Atom, Term, Value, atoms_in, memo

_MOST_PRODUCTS = 6  # with one factor
_MOST_STEPS = 5  # of a loop that is unrolled four times, after its first


class Product(NamedTuple):
    """Of a thread's entry in a table and a factor."""

    entry: Value
    factor: Value
    as_sum: Value
    is_thread: Value  # for another index, the entry has more bits than the sum


def as_products(products: Iterable[Product], conditions: Sequence[Value]) -> list[Value]:
    """That each sum is that product, if its factor is one in the conditions too."""
    factors = {factor for part in atoms_in(conditions) if part.op == "mul" for factor in part.args}
    wanted = (product for product in products if product.factor in factors)
    return [t.either(t.negate(p.is_thread), t.equal(t.mul(p.entry, p.factor), p.as_sum)) for p in wanted]


def product_lemmas(conditions: Sequence[Value]) -> Iterator[Value]:
    """A product with a factor that is not negative grows with the other one, and by at least as much."""
    multiples: dict[Value, dict[Value, Value]] = defaultdict(dict)
    for part in atoms_in(conditions):
        for factor, other in permutations(part.args) if part.op == "mul" else ():
            multiples[factor][other] = part.term
    for factor, products in multiples.items():
        if len(products) <= _MOST_PRODUCTS:
            for (x, left), (y, right) in permutations([(0, 0), *products.items()], 2):
                gap, is_negative = t.sub(left, right), t.less(factor, 0)
                yield t.either(t.negate(t.equal(x, y)), t.equal(gap))
                for steps in range(1, _MOST_STEPS + 1):
                    is_nearer = t.less(t.sub(x, y), steps)
                    yield t.either(t.either(is_negative, is_nearer), t.at_least(gap, t.scale(factor, steps)))


@memo
def multiplied_ratios(value: Value) -> tuple[Atom, ...]:
    """The quotients by an unknown that are multiplied again, as in a remainder. Not those within a named term."""
    found: list[Atom] = []
    for part, _ in value.parts if isinstance(value, Term) else ():
        if part.op == "mul":
            factors = (factor for factor in part.args if isinstance(factor, Term))
            found += (inner for factor in factors for inner, _ in factor.parts if inner.op == "ratio")
        if part.op not in ("named", "loaded", "opaque"):
            found += (ratio for argument in part.args for ratio in multiplied_ratios(argument))
    return tuple(dict.fromkeys(found))


def remainder_lemmas(conditions: Iterable[Value]) -> Iterator[Value]:
    for ratio in dict.fromkeys(ratio for condition in conditions for ratio in multiplied_ratios(condition)):
        dividend, divisor = ratio.args
        rest = t.sub(dividend, t.mul(ratio.term, divisor))
        is_remainder = t.both(t.both(t.at_least(rest), t.less(rest, divisor)), t.at_least(dividend, rest))
        yield t.either(t.either(t.less(dividend, 0), t.less(divisor, 1)), is_remainder)
