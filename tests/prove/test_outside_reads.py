"""Memory that the kernel only reads, but with volatile or acquiring loads, and tables among its parameters."""

import time

import pytest
import support
from kernels import PRELUDE, SYNC, lines, outcome, spin, thread, when

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

SETTLED = "nothing outside the launch changes"


def verify(body, table=""):
    params = ".param .u64 buffer, .param .u64 flags, .param .u32 n, .param .u64 map" + table
    loaded = support.load(support.kernel_text(PRELUDE + body, threads=64, params=params), "")
    return verify_kernel(*loaded, load_model("default"), deadline=time.monotonic() + 60)


def exchange(barrier):
    return lines(
        thread(0, "st.shared.u32 [%data], 1;"), barrier, "ld.shared.u32 %y, [%data]; st.global.u32 [%own], %y;"
    )


@pytest.mark.parametrize(("barrier", "expected"), [(SYNC, "proved"), ("", "data-race")])
def test_threads_may_wait_for_any_number_of_flags(barrier, expected):
    poll = spin("ld.acquire.sys.global.u32 %x, [%rd2];")
    each = f"more: setp.ge.u32 %p1, %i, %n; @%p1 bra done; mad.wide.u32 %rd2, %i, 4, %flags; {poll}"
    result = verify(lines("mov.u32 %i, %tid_;", each, "add.u32 %i, %i, 64; bra more; done:", exchange(barrier)))
    assert outcome(result) == expected
    assert expected != "proved" or "something outside the launch ends the wait" in " ".join(result.assumptions)


@pytest.mark.parametrize(("poll", "is_proved"), [("", True), (spin("ld.acquire.sys.global.u32 %x, [%flags];"), False)])
def test_warps_agree_on_a_volatile_word_unless_a_loop_polls_it(poll, is_proved):
    result = verify(lines(poll, "ld.volatile.global.u32 %x, [%flags];", when("%x", "gt", 5, "bar.sync 1, 64;")))
    assert (result.verdict == "proved") == is_proved
    assert (SETTLED in " ".join(result.assumptions)) == is_proved


@pytest.mark.parametrize("is_proved", [True, False])
def test_an_entry_of_a_large_table_is_the_same_for_the_same_index(is_proved):
    agreed = lines(thread(0, "mov.u32 %i, %smid; st.shared.u32 [%data+4], %i;"), SYNC, "ld.shared.u32 %i, [%data+4];")
    choose = agreed if is_proved else "ld.global.u32 %i, [%own];"
    entry = "mov.u64 %rd2, table; mad.wide.u32 %rd2, %i, 4, %rd2; ld.param.u32 %x, [%rd2];"
    result = verify(lines(choose, entry, when("%x", "gt", 5, "bar.sync 1, 64;")), ", .param .align 4 .b8 table[1024]")
    assert (result.verdict == "proved") == is_proved


OWN_WORD, PASSED_ON = "mad.wide.u32 %rd1, %tid_, 16, %rd20;", "add.u32 %y, %y, %x; st.global.u32 [%own], %y;"
LOCAL = "ld.global.u32 %y, [%own];"


@pytest.mark.parametrize(
    ("place", "then", "expected"),
    [
        (OWN_WORD, LOCAL + PASSED_ON, "proved"),
        ("mov.u64 %rd1, %rd20;", LOCAL + PASSED_ON, "scope-race"),
        (OWN_WORD, LOCAL + "st.global.u32 [%own], %y;", "scope-race"),
        (OWN_WORD, "ld.global.u32 %y, [%rd1+4096];" + PASSED_ON, "scope-race"),
        (OWN_WORD, "mad.wide.u32 %rd2, %x, 4, %flags; ld.global.u32 %y, [%rd2];" + PASSED_ON, "scope-race"),
    ],
    ids=["payload", "one word for all", "not passed on", "more of the same buffer", "an index"],
)
def test_data_that_are_their_own_flag_need_no_acquire(place, then, expected):
    assert outcome(verify(lines(place, spin("ld.volatile.global.u32 %x, [%rd1];"), then))) == expected


def test_a_wait_may_look_at_any_word_of_a_vector():
    poll = spin("ld.volatile.global.v2.u32 {%r1, %x}, [%rd20];")
    assert outcome(verify(lines(poll, LOCAL, "st.global.u32 [%own], %y;"))) == "scope-race"
