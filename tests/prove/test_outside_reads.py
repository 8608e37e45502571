"""Memory that the kernel only reads, but with volatile or acquiring loads, and tables among its parameters."""

import time

import pytest
import support
from kernels import PARAMS, PRELUDE, SYNC, lines, outcome, repeat, spin, thread, when

from fenceproof.analyze import Kernel
from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

SETTLED = "nothing outside the launch changes"


def verify(body, table=""):
    loaded = support.load(support.kernel_text(PRELUDE + body, threads=64, params=PARAMS + table), "")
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


def chosen_by_rank(*then):
    """%rd1 is one of two pointers from a table in local memory, by a parameter that nothing bounds."""
    copy = "ld.param.v2.u64 {%rd1, %rd2}, [table]; st.local.v2.u64 [kept], {%rd1, %rd2};"
    choose = "mov.u64 %rd3, kept; mad.wide.s32 %rd3, %n, 8, %rd3; ld.local.u64 %rd1, [%rd3];"
    return verify(lines(".local .align 16 .b8 kept[16];", copy, choose, *then), ", .param .align 16 .b8 table[16]")


@pytest.mark.parametrize(("order", "expected"), [("acquire", "proved"), ("relaxed", "scope-race")])
def test_a_free_rank_is_taken_to_stay_inside_its_table(order, expected):
    wait = spin(f"ld.{order}.sys.u32 %x, [%rd1];")
    result = chosen_by_rank(wait, "ld.u32 %y, [%rd1+64]; st.global.u32 [%own], %y;", exchange(SYNC))
    assert outcome(result) == expected
    assert expected != "proved" or "stay inside" in " ".join(result.assumptions)


def test_an_input_beside_a_table_of_peers_is_not_theirs():
    own = "ld.param.u64 %rd4, [table+16]; cvta.to.global.u64 %rd4, %rd4; mad.wide.u32 %rd4, %tid_, 4, %rd4;"
    choose = "mov.u64 %rd3, table; mad.wide.s32 %rd3, %n, 8, %rd3; ld.param.u64 %rd1, [%rd3];"
    wait = lines("mad.wide.u32 %rd1, %tid_, 4, %rd1;", spin("ld.volatile.global.u32 %x, [%rd1];"))

    def result(read):
        body = lines(own, choose, wait, f"ld.global.u32 %y, [{read}];", PASSED_ON)
        return outcome(verify(body, ", .param .align 8 .b8 table[24]"))

    assert (result("%rd4"), result("%rd1+4096")) == ("proved", "scope-race")


@pytest.mark.parametrize(("target", "is_peers"), [("%rd1", True), ("%flags", False)])
def test_peers_end_a_wait_in_a_kernel_that_signals_only_through_a_table(target, is_peers):
    signal = f"ld.global.nc.u64 %rd1, [%buffer]; st.release.sys.global.u32 [{target}], 1;"
    body = PRELUDE + thread(0, signal, spin("ld.acquire.sys.global.u32 %x, [%flags];"))
    assert bool(Kernel(*support.load(support.kernel_text(body, params=PARAMS), "")[1:]).peer_reads) == is_peers


@pytest.mark.parametrize(("pointer", "expected"), [("%own", "proved"), ("%rd2", "data-race")])
def test_a_pointer_from_memory_leads_to_shared_memory_only_if_one_was_made(pointer, expected):
    made = "cvt.u64.u32 %rd2, %data; cvta.shared.u64 %rd2, %rd2;" * (pointer == "%rd2")
    passed = f"mad.lo.u32 %r1, %tid_, 8, %data; st.shared.u64 [%r1+1024], {pointer}; ld.shared.u64 %rd1, [%r1+1024];"
    assert outcome(verify(lines(made, passed, "st.u32 [%rd1], %tid_;"))) == expected


def test_a_read_behind_a_loop_over_several_sizes_is_shown():
    sizes = "ld.param.v2.u32 {%r1, %r2}, [table]; mul.lo.u32 %r1, %r1, %r2; mul.lo.u32 %r1, %r1, %n;"
    work = repeat("%r1", "st.global.u32 [%own], %i;")
    read = "ld.global.u32 %y, [%rd20]; st.shared.u32 [%mine], %y;"
    body = lines(spin("ld.volatile.global.u32 %x, [%flags];"), sizes, work, read)
    result = verify(body, ", .param .align 8 .b8 table[8]")
    assert outcome(result) == "scope-race"
    assert 'written_by = "nobody"' in result.findings[0].notes[1]


@pytest.mark.parametrize(("offset", "expected"), [(0, "proved"), (256, "data-race")])
def test_likely_launches_choose_a_rank_inside_its_table(offset, expected):
    row = "ld.global.u32 %x, [%rd1]; mad.wide.u32 %own, %cta, 256, %own;"
    update = f"ld.global.u32 %y, [%own+{offset}]; add.u32 %y, %y, %x; st.global.u32 [%own], %y;"
    assert outcome(chosen_by_rank(row, update, exchange(SYNC))) == expected
