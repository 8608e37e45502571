"""Warps that each add to one counter, as `cuda::pipeline` does when it is made and when it is left."""

import pytest
from kernels import SYNC, SYNC_WARP, lines, outcome, thread, verify, when

from fenceproof.reductions import Reduction

COUNTER = "[%data+4096]"


def leaders(*body):
    return lines("and.b32 %r1, %tid_, 31;", when("%r1", "eq", 0, *body))


def leave(warps, last=1, order="acq_rel", then=""):
    """Each warp writes its words and counts down. Whoever finds `last` there overwrites a word of the third warp."""
    start = lines(thread(0, f"st.relaxed.cta.shared.u32 {COUNTER}, {warps};"), SYNC)
    count = f"atom.{order}.cta.shared.add.u32 %x, {COUNTER}, -1;"
    clear = when("%x", "eq", last, "st.shared.u32 [%data+260], 7;")
    return lines(start, "st.shared.u32 [%mine], 1;", SYNC_WARP, leaders(count, clear), then)


def answer(body, warps, without=()):
    return outcome(verify("fast", body, threads=32 * warps, seconds=20, without=[Reduction.TRIES, *without]))


def test_twelve_warps_leave_in_any_order():
    assert answer(leave(12), 12) == "proved"


@pytest.mark.parametrize("without", [[], [Reduction.LAST_ARRIVALS]], ids=["the last only", "all orders"])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [({}, "proved"), ({"last": 2}, "data-race"), ({"order": "acquire"}, "scope-race"), ({"then": SYNC}, "proved")],
)
def test_the_verdict_is_that_of_all_orders(fault, expected, without):
    assert answer(leave(4, **fault), 4, without) == expected


def test_each_warp_is_tried_as_the_last():
    only_second = when("%tid_", "eq", 32, "ld.shared.u32 %y, [%data+8000]; st.global.u32 [%own], %y;")
    body = leave(6).replace("st.shared.u32 [%data+260], 7;", only_second)
    assert answer(body, 6) == "uninitialized"


def test_warps_that_count_themselves_before_a_barrier_need_one_order():
    join = leaders(f"atom.relaxed.cta.shared.add.u32 %r2, {COUNTER}, 1;")
    start = lines(thread(0, f"st.relaxed.cta.shared.u32 {COUNTER}, 0;"), SYNC, join, SYNC)
    assert answer(start + leave(12).partition(SYNC)[2], 12) == "proved"
