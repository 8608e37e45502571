"""An array that one loop of a run-time length writes, and that another reads."""

import pytest
from kernels import SYNC, lines, outcome, repeat, thread, verify, when

from fenceproof.prove.induction.marks import Induction
from fenceproof.reductions import Reduction

WRITE = thread(0, "st.shared.u32 [%r1], %i;")
READ = "ld.shared.u32 %r2, [%r1]; st.global.u32 [%own], %r2;"
LONGEST = 40


def sweep(access, count="%n"):
    return repeat(count, "mad.lo.u32 %r1, %i, 4, %data;", access, SYNC)


def answer(*parts, without=()):
    return outcome(verify("fast", lines(*parts), n=(1, LONGEST), without=[Reduction.TRIES, *without]))


def test_one_state_stands_for_all_lengths(monkeypatch):
    states, is_covered = [], Induction.is_covered

    def counted(self, lineage, *more):
        states.append(lineage.rounds)
        return is_covered(self, lineage, *more)

    monkeypatch.setattr(Induction, "is_covered", counted)
    loops = "cp.async.commit_group;", sweep(WRITE), sweep(READ)  # beside copies, a read is followed value by value too
    assert answer(*loops) == "proved"
    freed = len(states)
    states.clear()
    assert answer(*loops, without=[Reduction.ARRAYS]) == "proved"
    assert freed < 0.6 * len(states)


def longer_at(length):
    return f"setp.eq.u32 %p1, %n, {length}; selp.u32 %r5, 1, 0, %p1; add.u32 %r5, %r5, %n;"


@pytest.mark.parametrize(("at", "expected"), [(30, "uninitialized"), (LONGEST + 1, "proved")])
def test_a_read_past_the_end_is_found_at_one_length(at, expected):
    assert answer(sweep(WRITE), longer_at(at), sweep(READ, "%r5")) == expected


@pytest.mark.parametrize(("skipped", "expected"), [(30, "uninitialized"), (LONGEST, "proved")])
def test_an_element_that_is_skipped_is_not_taken_as_written(skipped, expected):
    assert answer(sweep(when("%i", "ne", skipped, WRITE)), sweep(READ)) == expected


@pytest.mark.parametrize(("at", "expected"), [(30, "data-race"), (LONGEST + 1, "proved")])
def test_a_race_at_one_length_is_found(at, expected):
    assert answer(sweep(WRITE), sweep(READ), when("%n", "eq", at, "st.shared.u32 [%data], %tid_;")) == expected
