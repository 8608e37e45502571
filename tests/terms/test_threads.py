"""What is said of one unknown thread holds for each real one."""

from random import Random

import pytest
from expressions import seeded

from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import at_thread, mask_of, members, substitute, support
from fenceproof.terms.term import atom, atoms_in, per_thread, size_of, span
from fenceproof.terms.threads import AnyThread, ThreadAt

THREADS = 96
EVERY = (1 << THREADS) - 1
N, INDEX = (atom("input", (), -200, 200, name) for name in ("n", "index"))


def put(term, **numbers):
    return substitute(term, {symbol.parts[0][0]: numbers[symbol.parts[0][0].name] for symbol in (N, INDEX)})


def some_table(dice):
    a, b, length, phase = dice.randint(-9, 9), dice.randint(-99, 99), dice.choice([2, 3, 7, 16, 48]), dice.randrange(5)
    rules = [
        lambda i: a * i + b,
        lambda i: a * ((i + phase) // length) + b * ((i + phase) % length),
        lambda i: i ^ i >> 3,
        lambda i: dice.randrange(9),
    ]
    return per_thread(list(map(dice.choice(rules), range(THREADS))))


def some_threads(dice):
    first = dice.randrange(THREADS)
    return dice.choice([EVERY, EVERY >> first << first, EVERY // 3, dice.getrandbits(THREADS) | 1 << first])


@seeded(150)
def test_a_term_has_its_value_in_each_member(seed):
    dice = Random(seed)
    mask, term = some_threads(dice), t.add(some_table(dice), t.mul(some_table(dice), N))
    general = ThreadAt(mask, INDEX).value(term)
    for thread in members(mask):
        assert put(general, n=7, index=thread) == put(at_thread(term, thread), n=7, index=0)


@seeded(50)
def test_only_its_members_are_in_a_set(seed):
    mask = some_threads(Random(seed))
    is_member = ThreadAt(mask, INDEX).is_member
    assert [i for i in range(-40, 200) if put(is_member, n=0, index=i)] == list(members(mask))


@pytest.mark.parametrize("rule", [lambda i: 4 * i, lambda i: i // 32, lambda i: -((i + 2) // 3), lambda i: i % 48])
def test_a_regular_table_is_a_small_term(rule):
    assert size_of(AnyThread(EVERY, "x").value(per_thread(list(map(rule, range(THREADS)))))) <= 3


def test_a_product_with_a_table_is_linear():
    term = AnyThread(EVERY, "x").value(t.mul(per_thread([i // 16 for i in range(THREADS)]), N))
    assert "mul" not in {part.op for part in atoms_in([term])}


@seeded(100)
def test_a_condition_holds_only_in_its_support(seed):
    dice = Random(seed)
    tests = [t.less(some_table(dice), dice.choice([N, 5, 40])) for _ in range(4)]
    for _ in range(4):
        tests.append(dice.choice([t.both, t.either])(dice.choice(tests), t.negate(dice.choice(tests))))
    assert not mask_of(put(tests[-1], n=dice.randint(-200, 200), index=0), EVERY) & ~support(tests[-1], EVERY)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_choice_is_bounded_by_its_own_condition(sign):
    chosen = t.when(t.at_least(t.scale(N, sign), 150), t.add(N, -160 * sign))
    values = [put(chosen, n=n, index=0) for n in range(-200, 201)]
    assert span(chosen) == (min(values), max(values))
