"""What a path knows never excludes an input that takes the path."""

import operator
from dataclasses import replace

import pytest
from expressions import RANGES, Pool, evaluate, seeded

from fenceproof.prove.queries import TermSolver
from fenceproof.smt import Z3Session
from fenceproof.terms import algebra as t
from fenceproof.terms.facts import Contradiction, Facts
from fenceproof.terms.path import Path
from fenceproof.terms.term import atom

POINTS = 12


def follow(pool, facts, count, agreeing=range(POINTS)):
    """Assumes conditions as they turn out at the first point, and gives the points that agree."""
    for _ in range(count):
        if pool.random.random() < 0.4:
            left = pool.apply(t.mod, operator.mod, pool.number(), pool.constant([2, 2, 3, 4, 6, 8]))
            p = pool.apply(t.equal, operator.eq, left, pool.constant([left.values[0], 0]))
        else:
            p = pool.truth()
        facts.assume(p.term if p.values[0] else t.negate(p.term))
        agreeing = [i for i in agreeing if p.values[i] == p.values[0]]
        if pool.random.random() < 0.5:
            # The engine goes on computing with settled terms. Off the path they mean nothing.
            sample = pool.number()
            pool.samples.append(replace(sample, term=facts.settle(sample.term)))
            pool.grow(1)
    return agreeing


def check(pool, facts, agreeing):
    for i in agreeing:
        point = pool.points[i]
        for sample in pool.samples:
            low, high = facts.bounds(sample.term)
            assert low <= sample.values[i] <= high, sample.text
            assert evaluate(facts.settle(sample.term), point) == sample.values[i], sample.text
            if t.is_truth(sample.term):
                assert facts.truth(sample.term) in (None, bool(sample.values[i])), sample.text
        for symbol, value in point.items():
            low, high = facts.tight_bounds(symbol)
            assert low <= value <= high
        assert all(evaluate(condition, point) == 1 for condition in facts.conditions())


@seeded(400)
def test_an_input_that_takes_the_path_stays_possible(seed):
    pool, facts = Pool(seed, threads=1, points=POINTS, ranges=RANGES + RANGES[1:6]).grow(6), Facts()
    agreeing = follow(pool, facts, 5)
    check(pool.grow(3), facts, agreeing)
    symbol = pool.random.choice(pool.symbols)
    assert set(facts.conditions([symbol.term])) <= set(facts.conditions())
    facts.drop(lambda form: symbol in form.symbols, thoroughly=pool.random.random() < 0.5)
    assert not any(symbol in condition.symbols for condition in facts.conditions() if condition)
    check(pool, facts, agreeing)


@seeded(100)
def test_a_copy_learns_apart(seed):
    pool, facts = Pool(seed, threads=1, points=POINTS).grow(6), Facts()
    agreeing = follow(pool, facts, 1)
    other, samples = facts.copy(), list(pool.samples)
    check(pool, other, follow(pool, other, 3, agreeing))
    pool.samples = samples
    check(pool, facts, agreeing)


def test_bounds_holes_and_residues_combine():
    x, facts = atom("input", (), 0, 100, "x"), Facts()
    facts.assume(t.at_least(x, 5))
    facts.assume(t.equal(t.mod(x, 4), 3))
    facts.assume(t.negate(t.equal(x, 7)))
    assert facts.bounds(x) == (11, 99)
    assert facts.settle(t.mod(x, 2)) == 1
    assert facts.truth(t.equal(x, 15)) is None
    with pytest.raises(Contradiction):
        facts.assume(t.less(x, 11))


def test_a_part_whose_value_is_known_does_not_hide_a_residue():
    """A compiler masks the high bits of a count that it rounds down, although they are 0."""
    count, laps = atom("input", (), -(1 << 30), 1 << 30, "count"), atom("local", (), 0, 1 << 20, ("loop", 0, 0))
    facts = Facts()
    facts.confine(count, 0, 1000)
    facts.assume(t.equal(t.mod(count, 1 << 24), t.add(t.scale(laps, 7), 3)))
    assert facts.residue(count) == (7, 3)


@pytest.mark.parametrize(("holds", "bounds"), [(True, (2, 256)), (False, (-(1 << 31), (1 << 31) - 1))])
def test_one_unsigned_comparison_bounds_both_ends(holds, bounds):
    facts, size = Facts(), atom("input", (), -(1 << 31), (1 << 31) - 1, "size")
    is_inside = t.less(t.unsigned(t.add(size, -2), 32), 255)
    facts.assume(is_inside if holds else t.negate(is_inside))
    assert facts.bounds(size) == bounds
    assert facts.truth(is_inside) is holds


def test_a_test_that_the_solver_has_settled_helps_to_fix_a_residue():
    size, other, laps = (atom("input", (), 0, 1000, name) for name in ("size", "other", "laps"))
    facts, counter = Facts(), t.add(t.scale(laps, 4), 1)
    facts.assume(t.at_least(other, counter))
    facts.assume(t.at_least(size, other))
    assert Path(facts, TermSolver(Z3Session())).decide(t.at_least(size, counter))
    facts.assume(t.at_least(counter, size))
    assert facts.settle(t.mod(size, 4)) == 1
