"""A guess may fail, but one that is given meets its conditions."""

from expressions import Pool, evaluate, seeded

from fenceproof.prove.guessing import guess
from fenceproof.terms import algebra as t
from fenceproof.terms.term import atom, forget

WORK = 20_000


@seeded(60)
def test_a_guess_meets_every_condition(seed):
    pool = Pool(seed, threads=1).grow(10)
    truths = [pool.truth() for _ in range(3)]
    # The first point meets them all, unless the last is turned round.
    conditions = [truth.term if truth.values[0] else t.negate(truth.term) for truth in truths]
    conditions[-1] = t.negate(conditions[-1]) if seed % 3 == 0 else conditions[-1]
    wanted = [sample.term for sample in pool.samples if not isinstance(sample.term, int)]
    if (found := guess(conditions, [*wanted, *(symbol.term for symbol in pool.symbols)], WORK)) is not None:
        point = {symbol: found[symbol.term] for symbol in pool.symbols}
        assert all(evaluate(condition, point) == 1 for condition in conditions)
        assert all(evaluate(term, point) == found[term] for term in wanted)


def test_a_product_is_found_if_there_is_one():
    forget()
    x, y = (atom("input", (), 2, 1 << 31, name) for name in "xy")
    found = guess([t.equal(t.mul(x, y), 12)], [x, y], WORK)
    assert found[x] * found[y] == 12
    assert guess([t.equal(t.mul(x, y), 13)], [x, y], WORK) is None


def test_an_unknown_function_has_one_result_for_equal_operands():
    forget()
    x, y = (atom("input", (), 0, 9, name) for name in "xy")
    differ = t.negate(t.equal(*(atom("opaque", (value,), 0, 9, ("f", 0)) for value in (x, y))))
    assert guess([differ, t.equal(x, y)], [x, y], WORK) is None
