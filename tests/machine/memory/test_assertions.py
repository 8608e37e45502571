"""An assertion on a thread's own data bounds the addresses that come from those data."""

import pytest
from kernels import SYNC, lines, outcome, repeat, verify

LOAD = "ld.global.nc.u32 %r1, [%own];"
CLEAR = lines("st.shared.u32 [%mine], 0;", SYNC)
COUNT = "mad.lo.u32 %r2, %r1, 4, %data; red.shared.add.u32 [%r2], 1;"
FORMS = {
    "skip": "setp.lt.u32 %p1, %r1, {}; @%p1 bra fine; trap; fine:",
    "skip unless": "setp.ge.u32 %p1, %r1, {}; @!%p1 bra fine; trap; fine:",
    "trap": "setp.ge.u32 %p1, %r1, {}; @%p1 trap;",
    "trap unless": "setp.lt.u32 %p1, %r1, {}; @!%p1 trap;",
}


def check(*steps):
    return verify("fast", lines(CLEAR, *steps), threads=64, seconds=10)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_an_asserted_index_is_in_bounds(form):
    assert outcome(check(LOAD, form.format(64), COUNT)) == "proved"
    assert check(LOAD, form.format(1 << 20), COUNT).verdict != "proved"


def test_it_holds_in_each_round_of_a_loop():
    load = "mad.wide.u32 %rd1, %i, 256, %own; ld.global.nc.u32 %r1, [%rd1];"
    assert outcome(check(repeat("%n", load, FORMS["trap"].format(64), COUNT))) == "proved"


@pytest.mark.parametrize(
    "steps",
    [
        (LOAD, COUNT, FORMS["trap"].format(64)),
        (LOAD, "setp.eq.u32 %p2, %n, 1; @%p2 bra past;", FORMS["trap"].format(64), "past:", COUNT),
        (LOAD, FORMS["trap"].format(64), "ld.global.nc.u32 %r1, [%own+1024];", COUNT),
        (LOAD, FORMS["trap"].format(1 << 20), "setp.ge.u32 %p1, %r1, 64;", COUNT),
    ],
    ids=["too late", "on one side", "of another value", "predicate used again"],
)
def test_an_assertion_that_does_not_cover_the_access_proves_nothing(steps):
    assert check(*steps).verdict != "proved"
