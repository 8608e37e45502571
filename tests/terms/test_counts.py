"""Sums over ranges of threads have the values that the threads would compute."""

from itertools import accumulate

from hypothesis import given, settings
from hypothesis import strategies as st

from fenceproof.terms import algebra as t
from fenceproof.terms.counts import ballot_of, bits_set, count_lemmas, counted, gathered, is_count
from fenceproof.terms.rewrite import at_thread, shuffled, substitute, transform, truth_of_mask
from fenceproof.terms.term import atom, per_thread, span
from fenceproof.terms.threads import AnyThread

THREADS = 8
masks = st.integers(0, (1 << THREADS) - 1)
sources = st.lists(st.integers(0, THREADS - 1), min_size=THREADS, max_size=THREADS).map(tuple)
steps = st.lists(st.tuples(sources, masks, st.sampled_from((1, 1, -1, 4))), max_size=4)
shares = st.lists(st.integers(0, 3), min_size=THREADS, max_size=THREADS)


def share(most=3, threads=THREADS):
    return atom("opaque", (per_thread(range(threads)),), 0, most, ("a share", most))


def evaluated(value, data):
    before = [0, *accumulate(data)]

    def leaf(part):
        if part.op != "opaque":
            return None
        return before[part.args[1]] - before[part.args[0]] if is_count(part) else data[part.args[0]]

    return [transform(at_thread(value, thread), lambda term: False, leaf) for thread in range(len(data))]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(steps, shares)
def test_any_exchange_keeps_each_threads_value_and_its_bounds(steps, data):
    value, expected = share(), data
    for partners, lanes, times in steps:
        received = t.scale(shuffled(counted(value, THREADS), partners), times)
        value = gathered(t.select(truth_of_mask(lanes, THREADS), t.add(value, received), value), THREADS)
        expected = [own + times * expected[partners[i]] * (lanes >> i & 1) for i, own in enumerate(expected)]
        if span(value)[0] < 0 or not any(map(is_count, getattr(value, "symbols", ()))):
            break  # another unknown would stand for it from here on
    assert evaluated(value, data) == expected
    assert all(span(value)[0] <= number <= span(value)[1] for number in expected)


def test_a_scan_gives_one_atom():
    value = share()
    for distance in (1, 2, 4):
        received = shuffled(counted(value, THREADS), tuple(max(i - distance, 0) for i in range(THREADS)))
        value = gathered(t.add(value, t.when(truth_of_mask(255 << distance & 255, THREADS), received)), THREADS)
    assert t.sole_atom(value)[0].args == (0, per_thread(range(1, THREADS + 1)))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, (1 << 64) - 1), st.integers(0, (1 << 16) - 1))
def test_the_bits_of_a_ballot_are_counted_in_each_warp(votes, lanes):
    data, firsts = [votes >> i & 1 for i in range(64)], [i - i % 32 for i in range(64)]
    chosen = [lanes << i % 17 for i in range(64)]
    ballot = ballot_of(counted(share(1, 64), 64), per_thread(firsts))
    if (count := bits_set(t.bit_and(ballot, per_thread(chosen), 32))) is not None:
        assert evaluated(count, data) == [
            (votes >> first & own).bit_count() for first, own in zip(firsts, chosen, strict=True)
        ]
    assert evaluated(bits_set(ballot), data) == [sum(data[first : first + 32]) for first in firsts]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(sources, shares, st.integers(0, THREADS - 1))
def test_the_lemmas_hold_for_any_data(partners, data, index):
    own, thread = counted(share(), THREADS), AnyThread((1 << THREADS) - 1, "thread")
    question = thread.value(gathered(t.sub(own, shuffled(own, partners)), THREADS))
    chosen = {thread.index.parts[0][0]: index}
    lemmas = list(count_lemmas([question, thread.value(own)]))
    assert {evaluated(substitute(lemma, chosen), data)[0] for lemma in lemmas} == {1}
