"""Loops that only barriers order are first proved without their numbers, and their paths meet at branches."""

import pytest
from kernels import SYNC, lines, outcome, repeat, thread, verify, when

from fenceproof.machine.loops import ENDLESS_WAIT
from fenceproof.reductions import Reduction

LAUNCH = {"threads": 64, "n": (0, 1 << 20)}
NO_TRIES = [Reduction.TRIES]
NEIGHBOUR = "xor.b32 %r9, %tid_, 32; mad.lo.u32 %r9, %r9, 4, %data;"


def exchange(last=SYNC):
    return lines("st.shared.u32 [%mine], %x;", SYNC, "ld.shared.u32 %x, [%r9];", last)


def choices(count, *after):
    """Each iteration runs some of `count` exchanges, as the data say."""
    row = "mad.wide.u32 %rd1, %i, 32, %buffer;"
    steps = (lines(f"ld.global.u32 %r1, [%rd1+{4 * k}];", when("%r1", "eq", k, exchange())) for k in range(count))
    return lines(NEIGHBOUR, repeat("%n", "and.b32 %j, %i, 63;", row.replace("%i", "%j"), *steps, *after))


@pytest.fixture
def steps(steps_of):
    def count(body, without):
        return steps_of(lambda: verify("fast", body, without=[*NO_TRIES, *without], **LAUNCH))

    return count


def test_branches_in_a_row_cost_far_fewer_steps(steps):
    assert 2 * steps(choices(6), []) < steps(choices(6), [Reduction.CONTROL_ONLY])


@pytest.mark.parametrize(("last", "expected"), [(SYNC, "proved"), ("", "data-race")])
def test_a_fault_behind_the_last_branch_is_found(last, expected):
    rare = lines("ld.global.u32 %r1, [%rd1+28];", when("%r1", "eq", 77, exchange(last)))
    assert outcome(verify("fast", choices(6, rare), without=NO_TRIES, **LAUNCH)) == expected


@pytest.mark.parametrize(("size", "expected"), [(64, "proved"), (48, "divergence")])
def test_a_branch_that_forks_twice_is_followed_to_its_last_case(size, expected):
    """Lanes part only if the bound lies between them, which takes two questions to find out."""
    bound = f"ld.global.u32 %r1, [%rd1+28]; and.b32 %r1, %r1, 1; mul.lo.u32 %r1, %r1, {size};"
    body = choices(4, bound, when("%tid_", "lt", "%r1", SYNC))
    assert outcome(verify("fast", body, without=NO_TRIES, **LAUNCH)) == expected


def test_numbers_come_back_where_two_branches_must_agree():
    write, read = "st.shared.u32 [%mine+256], %x;", "ld.shared.u32 %x, [%r9+256];"
    halves = lines("and.b32 %r2, %i, 1;", when("%r2", "eq", 0, write), SYNC, when("%r2", "eq", 1, read))
    body = choices(6, halves, when("%r2", "eq", 1, SYNC), "st.global.u32 [%own+4096], %x;")
    assert outcome(verify("fast", body, without=NO_TRIES, **LAUNCH)) == "proved"


@pytest.mark.parametrize(("stored", "expected"), [("%n", "proved"), ("5", f"unknown: {ENDLESS_WAIT}")])
def test_a_wait_keeps_the_value_that_it_waits_for(stored, expected):
    wait = f"again: {SYNC} ld.shared.u32 %y, [%data+512]; setp.ne.u32 %ok, %y, %n; @%ok bra again;"
    body = lines(choices(4), thread(0, f"st.shared.u32 [%data+512], {stored};"), wait)
    assert outcome(verify("fast", body, without=NO_TRIES, **LAUNCH)) == expected


@pytest.mark.parametrize(("lane", "expected"), [("0", "proved"), ("%tid_", "data-race")])
def test_colliding_values_are_not_left_undecided_for_want_of_numbers(lane, expected):
    row = f"add.u32 %r3, %j, {lane}; mad.wide.u32 %rd2, %r3, 4, %buffer; ld.global.u32 %r4, [%rd2];"
    store = lines(row, "st.shared.u32 [%data+1024], %r4;", SYNC)
    late = lines("ld.global.u32 %r1, [%rd1+28];", when("%r1", "ne", 77, when("%i", "eq", 3, store)))
    assert outcome(verify("fast", choices(4, late), without=NO_TRIES, **LAUNCH)) == expected
