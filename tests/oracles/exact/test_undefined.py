"""Registers, and shared memory, that are read before every path has written them."""

import pytest
from kernels import cta, lines, outcome, set_up, verify, when

RACE = "st.shared.u32 [%data], %tid_;"
ZERO = "a register that is read before it is written holds 0"
CHOICE = "setp.eq.u32 %p1, %n, 1; setp.eq.u32 %p2, %n, 2; setp.ne.u32 %p3, %n, 1; setp.ne.and.u32 %p3, %n, 2, %p3;"


def judge(*body, **launch):
    result = verify("exact", lines(*body), threads=2, **launch)
    return outcome(result), ZERO in result.assumptions


def test_a_proof_that_needs_a_zero_says_so():
    assert judge(when("%r1", "eq", 5, RACE)) == ("proved", True)
    assert judge(when("%r1", "eq", 0, RACE)) == ("data-race", False)


def test_a_proof_for_any_value_assumes_nothing():
    assert judge(when("%r1", "eq", 5, "st.shared.u32 [%mine], 1;")) == ("proved", False)


def test_an_error_that_needs_no_other_value_is_the_one_reported():
    assert judge(when("%r1", "eq", 5, "st.shared.u32 [%mine+1], 1;"), RACE) == ("data-race", False)


def test_a_write_that_is_predicated_off_leaves_the_register_undefined():
    assert judge(CHOICE, "@%p1 mov.u32 %r1, 1;", when("%r1", "eq", 0, RACE)) == ("data-race", False)
    assert judge(CHOICE, "@%p1 mov.u32 %r1, 1; @!%p1 mov.u32 %r1, 2;", when("%r1", "eq", 0, RACE)) == ("proved", False)


@pytest.mark.parametrize(
    "body",
    [
        "@%p1 mov.u32 %r1, %bars; @%p1 {arrive}",
        "@%p1 mov.u32 %r1, %bars; @%p2 add.u32 %r1, %bars, 8; @%p3 mov.u32 %r1, %bars; {arrive}",
        "@!%p1 bra over; mov.u32 %r1, %bars; over: @%p1 {arrive}",
    ],
)
def test_a_use_under_the_condition_of_the_write_sees_the_value(body):
    body = body.format(arrive="mbarrier.arrive.shared.b64 _, [%r1];")
    assert judge(set_up(2, 2), CHOICE, body) == ("proved", False)


def test_a_zero_in_one_cluster_says_nothing_of_loaded_data_in_another():
    body = lines(cta(1, "ld.global.u32 %r1, [%buffer];"), when("%r1", "eq", 5, RACE))
    assert judge(body, grid=2)[0] == "data-race"


@pytest.mark.parametrize(("barrier", "expected"), [("", "uninitialized"), ("bar.sync 0;", "proved")])
def test_a_strong_read_must_follow_the_first_write(barrier, expected):
    write = when("%tid_", "eq", 0, "st.relaxed.cta.shared.u32 [%data], 7;")
    assert judge(write, barrier, "ld.relaxed.cta.shared.u32 %y, [%data]; st.global.u32 [%own], %y;")[0] == expected
