"""Normal forms and rewrites keep the value of a term, and its bounds hold."""

import operator
from functools import reduce
from itertools import product

import pytest
from expressions import Pool, evaluate, seeded

from fenceproof.terms import algebra as t
from fenceproof.terms.ceilings import as_ceiling
from fenceproof.terms.disjunctions import any_of, chosen
from fenceproof.terms.products import product_lemmas
from fenceproof.terms.rewrite import at_thread, members, partition, restrict, shuffled, substitute
from fenceproof.terms.term import atom, per_thread, span, stride
from fenceproof.terms.wraps import under


@seeded(300)
def test_a_term_has_the_value_of_its_expression(seed):
    pool = Pool(seed).grow(14)
    for sample in pool.samples:
        assert [evaluate(sample.term, *cell) for cell in pool.cells] == sample.values, sample.text
        step = stride(sample.term)
        assert all(value % step == 0 if step else value == 0 for value in sample.values), sample.text


@seeded(100)
def test_substitution_and_choice_of_thread_commute(seed):
    pool = Pool(seed, points=3).grow(12)
    for sample in pool.samples[-6:]:
        for (point, thread), value in zip(pool.cells, sample.values, strict=True):
            assert at_thread(substitute(sample.term, point), thread) == value, sample.text
            assert substitute(at_thread(sample.term, thread), point) == value, sample.text


@seeded(100)
def test_a_symbol_can_be_replaced_by_a_term(seed):
    pool = Pool(seed, points=3).grow(12)
    symbol, sample = pool.random.choice(pool.symbols), pool.number()
    term = t.add(t.mod(sample.term, symbol.high - symbol.low + 1), symbol.low)
    for other in pool.samples[-6:]:
        replaced = substitute(other.term, {symbol: term})
        for point, thread in pool.cells:
            moved = {**point, symbol: evaluate(term, point, thread)}
            assert evaluate(replaced, point, thread) == evaluate(other.term, moved, thread), other.text


@seeded(100)
def test_moving_values_between_threads(seed):
    pool = Pool(seed, points=3).grow(12)
    sources, mask = tuple(pool.random.choices(range(4), k=4)), pool.random.randint(1, 15)
    for sample in pool.samples[-6:]:
        classes = partition(sample.term, mask)
        assert sorted(thread for threads in classes.values() for thread in members(threads)) == list(members(mask))
        for index, point in enumerate(pool.points):
            values = sample.values[4 * index : 4 * index + 4]
            assert [evaluate(shuffled(sample.term, sources), point, i) for i in range(4)] == [
                values[i] for i in sources
            ]
            for own, threads in classes.items():
                for thread in members(threads):
                    assert evaluate(restrict(sample.term, mask), point, thread) == values[thread], sample.text
                    assert evaluate(own, point) == values[thread], sample.text


@pytest.mark.parametrize(("divisor", "magic", "shift"), [(3, 0xAAAAAAAB, 1), (5, 0xCCCCCCCD, 2), (6, 0xAAAAAAAB, 2)])
def test_a_compiled_division_is_the_division(divisor, magic, shift):
    x = atom("input", (), 0, 2**32 - 1, "x")
    assert t.div(t.scale(x, magic), 2**32 << shift) is t.div(x, divisor)
    assert t.div(t.scale(x, magic + 2), 2**32 << shift) is not t.div(x, divisor)


@pytest.mark.parametrize("highest", [1 << 20, (1 << 32) - 1])
@pytest.mark.parametrize(("magic", "is_right"), [(613566757, True), (613566757 + 9000, False)])
def test_a_division_by_a_multiplier_of_33_bits_is_the_division(highest, magic, is_right):
    x = t.unsigned(t.add(atom("input", (), 0, highest, "x"), 3), 32)
    high = t.div(t.scale(x, magic), 1 << 32)
    halved = t.div(t.unsigned(t.sub(x, high), 32), 2)
    assert (t.div(t.unsigned(t.add(halved, high), 32), 4) is t.div(x, 7)) == is_right


@pytest.mark.parametrize("lowest", [1, -1000])
@pytest.mark.parametrize(("modulus", "is_ceiling"), [(64, True), (32, False)])
def test_a_quotient_plus_whether_there_is_a_remainder_is_one_quotient(lowest, modulus, is_ceiling):
    x = atom("input", (), lowest, 1000, "x")
    towards_zero = t.add(x, t.scale(t.less(x, 0), 63))
    has_rest = t.negate(t.equal(x, t.scale(t.div(towards_zero, modulus), modulus)))
    value = t.add(t.div(towards_zero, 64), t.both(t.at_least(x), has_rest))
    assert as_ceiling(value) is (t.div(t.add(x, 63), 64) if is_ceiling else value)


@pytest.mark.parametrize(("divisor", "magic", "shift"), [(5, 1717986919, 1), (6, 715827883, 0)])
def test_a_compiled_signed_division_keeps_its_values(divisor, magic, shift):
    x = atom("input", (), -(2**31), 2**31 - 1, "x")
    quotient = t.div(t.scale(x, magic), 2**32 << shift)
    assert quotient is t.div(t.sub(x, t.less(x, 0)), divisor)
    for number in (-(2**31), *range(-13, 14), 2**31 - 1):
        assert substitute(quotient, {x.parts[0][0]: number}) == number * magic >> 32 + shift


def test_rounding_towards_zero_cannot_overflow():
    x = atom("input", (), -(2**31), 2**31 - 1, "x")
    assert span(t.add(x, t.scale(t.less(x, 0), 63))) == (-(2**31) + 63, 2**31 - 1)


def test_a_long_sum_is_the_term_that_adding_one_by_one_gives():
    symbols = [atom("input", (), -k, 2 * k, ("summand", k)) for k in range(1, 30)]
    values = [
        *symbols,
        7,
        per_thread([0, 3]),
        t.scale(symbols[0], -1),
        t.add(t.scale(symbols[1], 4), per_thread([1, 0])),
    ]
    total = t.total(values)
    assert span(total) == (-434 - 8 + 7 + 1, 868 + 16 + 7 + 3)
    assert total is reduce(t.add, values)


@seeded(200)
def test_a_term_is_simplified_only_as_far_as_its_guard_allows(seed):
    pool = Pool(seed).grow(14)
    guard = pool.apply(t.both, operator.and_, pool.truth(), pool.truth())
    for sample in list(pool.samples):
        simpler = [under(sample.term, guard.term)]
        simpler += [t.given(t.both(guard.term, sample.term), guard.term)] if t.is_truth(sample.term) else []
        for cell, holds, value in zip(pool.cells, guard.values, sample.values, strict=True):
            assert not holds or {evaluate(term, *cell) for term in simpler} == {value}, (sample.text, guard.text)


def test_a_guard_rules_out_the_overflow_that_it_tests():
    x = atom("input", (), 0, 2**32 - 1, "x")
    wrapped = t.unsigned(t.sub(x, 4), 32)
    assert under(wrapped, t.at_least(x, 4)) is t.sub(x, 4)
    assert under(wrapped, t.at_least(x, 3)) is wrapped


def test_a_number_is_zero_where_it_is_zero():
    x = atom("input", (), 0, 99, "x")
    assert t.when(t.equal(x, 7), t.sub(t.scale(x, 4), 28)) == 0
    assert t.when(t.negate(t.equal(x, 7)), t.sub(7, x)) is t.sub(7, x)
    assert evaluate(t.when(t.equal(x, 7), t.sub(x, 6)), {x.parts[0][0]: 7}) == 1


@pytest.mark.parametrize(("step", "is_dropped"), [(8, True), (7, False)])
def test_a_remainder_is_dropped_from_a_test_that_it_cannot_change(step, is_dropped):
    n, k = atom("input", (), 0, 99, "n"), atom("input", (), 0, 9, "k")
    multiple = t.scale(k, step)
    test = t.less(t.add(t.mod(n, 8), multiple), t.scale(t.div(n, 16), step))
    assert (test is t.less(k, t.div(n, 16))) == is_dropped
    for a, b in product(range(100), range(10)):
        assert evaluate(test, {n.parts[0][0]: a, k.parts[0][0]: b}) == (a % 8 + step * b < a // 16 * step)


@seeded(100)
def test_the_lemmas_of_products_hold(seed):
    pool = Pool(seed, ranges=[(0, 9), (-6, 6), (1, 40)]).grow(4)
    shared = pool.number().term
    for lemma in product_lemmas([t.mul(shared, pool.number().term) for _ in range(3)]):
        assert all(evaluate(lemma, *cell) for cell in pool.cells)


@seeded(100)
def test_a_disjunction_keeps_its_value_as_a_set(seed):
    pool = Pool(seed).grow(8)
    p, *cases = (pool.truth() for _ in range(4))
    first, second = any_of(case.term for case in cases[:2]), any_of(case.term for case in cases[1:])
    result = chosen(p.term, first, second)
    for cell, holds, *row in zip(pool.cells, p.values, *(case.values for case in cases), strict=True):
        assert evaluate(result, *cell) == any(row[:2] if holds else row[1:])
