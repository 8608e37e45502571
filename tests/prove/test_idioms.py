"""Idioms of CUDA C++ whose proofs rest on one abstraction each."""

import pytest
from kernels import SYNC, SYNC_CLUSTER, SYNC_WARP, fill, lines, outcome, repeat, thread, verify, wait, when
from twins import Twins

from fenceproof.machine.loops import ENDLESS_WAIT
from fenceproof.reductions import Reduction

TWO_WARPS = {"threads": 64}
NO_TRIES = {"without": [Reduction.TRIES], "seconds": 2}
DATUM = "ld.global.u32 %r1, [%own];"
KEEP = "st.shared.u32 [%mine+4096], %y;"


def histogram(largest, before_reading):
    """The first 64 bins lie in one CTA, and the next in the other."""
    clamp = f"min.s32 %r1, %r1, {largest}; max.s32 %r1, %r1, 0; shr.u32 %r2, %r1, 6; and.b32 %r1, %r1, 63;"
    place = "mad.lo.u32 %r1, %r1, 4, %data; mapa.shared::cluster.u32 %r1, %r1, %r2;"
    count = lines(DATUM, clamp, place, "red.shared::cluster.add.u32 [%r1], 1;")
    return lines(fill(256, 64), SYNC_CLUSTER, count, before_reading, "ld.shared.u32 %y, [%mine];", KEEP, SYNC_CLUSTER)


def among_the_positive(mask):
    share = f"shfl.sync.idx.b32 %y, %tid_, 0, 31, {mask};"
    same = "activemask.b32 %r2; match.any.sync.b32 %r3, %r1, %r2;"
    return repeat("%n", DATUM, when("%r1", "gt", 0, same, thread(0, KEEP), share), SYNC)


def counted_arrivals(*between):
    """Each thread of the first warp adds itself to the count of a barrier, at which it then arrives."""
    enlist = when("%tid_", "lt", 32, "red.shared.add.u32 [%data], 1;")
    set_up = thread(0, "ld.shared.u32 %r1, [%data]; mbarrier.init.shared.b64 [%bars], %r1;")
    arrive = when("%tid_", "lt", 32, "mbarrier.arrive.shared.b64 _, [%bars];")
    return lines(thread(0, "st.shared.u32 [%data], 0;"), SYNC, enlist, *between, SYNC, set_up, SYNC, arrive, wait(0))


def rows(end):
    """Each thread goes through its own column, between two offsets that are loaded."""
    limits = f"ld.global.v2.u32 {{%r1, %r2}}, [%buffer]; add.s32 %r1, %r1, %tid_; add.s32 %r2, %r2, {end};"
    test = "again: setp.ge.s32 %p1, %r1, %r2; @%p1 bra end;"
    exchange = "st.shared.u32 [%mine], %r1;" + SYNC + "xor.b32 %r3, %mine, 128; ld.shared.u32 %y, [%r3];"
    return lines(limits, test, exchange, KEEP, SYNC, "add.s32 %r1, %r1, 64; bra again; end:", "bar.sync 1;")


TWINS = {
    "data choose the CTA": Twins(histogram(127, "HERE"), SYNC, SYNC_CLUSTER, "data-race", TWO_WARPS | {"cluster": 2}),
    "data choose a CTA that is not there": Twins(
        histogram("HERE", SYNC_CLUSTER), "128", "127", "out-of-bounds", TWO_WARPS | {"cluster": 2}
    ),
    "atomics add up the count of a barrier": Twins(
        counted_arrivals(thread(40, "red.shared.add.u32 [%data], HERE;")), "1", "0", "arrival-mismatch", TWO_WARPS
    ),
    "threads keep their distance in a loop that synchronizes": Twins(
        rows("HERE"), "0", "%tid_", "divergence", TWO_WARPS
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_twins(name):
    TWINS[name].check()


@pytest.mark.parametrize("name", TWINS)
def test_the_proof_is_withheld_also_where_no_try_finds_the_fault(name):
    twins = TWINS[name]
    assert verify("fast", twins.body.replace("HERE", twins.flawed), **twins.launch, **NO_TRIES).verdict != "proved"


@pytest.mark.parametrize("mask", ["%r2", "%r3"], ids=["activemask", "match"])
def test_the_lanes_that_run_together_may_exchange_values_whichever_they_are(mask):
    assert outcome(verify("fast", among_the_positive(mask), **TWO_WARPS)) == "proved"


def test_a_mask_from_before_the_lanes_parted_names_some_that_do_not_come():
    body = lines("activemask.b32 %r4;", among_the_positive("%r4"))
    assert outcome(verify("fast", body, **TWO_WARPS)) in ("divergence", "deadlock")


@pytest.mark.parametrize("rival", ["st.relaxed.cta.shared.u32 [%data], 32;", "red.shared.max.u32 [%data], 7;"])
def test_a_sum_is_not_known_if_another_kind_of_write_may_fall_among_its_terms(rival):
    assert verify("fast", counted_arrivals(thread(40, rival)), **TWO_WARPS, **NO_TRIES).verdict != "proved"


def test_a_proof_names_the_comparison_that_must_not_overflow():
    behind_pointer = rows("%tid_").replace("[%buffer]", "[%rd1]")
    result = verify("fast", lines("ld.global.u64 %rd1, [%buffer];", behind_pointer), **TWO_WARPS)
    assert result.verdict == "proved" and any("far from overflow" in line for line in result.assumptions)


def copied_or_cleared(relation):
    """A row past the end is not copied, and the thread clears its bytes instead."""
    copy = when("%r1", "lt", "%n", "cp.async.ca.shared.global [%mine], [%own], 4;")
    return lines(DATUM, copy, when("%r1", relation, "%n", "st.shared.u32 [%mine], 0;"), "cp.async.wait_all;")


def test_a_thread_may_clear_what_it_does_not_copy():
    assert outcome(verify("fast", copied_or_cleared("ge"), threads=128)) == "proved"
    assert outcome(verify("fast", copied_or_cleared("ne"), threads=128)) == "data-race"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd20, {%y, %y}], [%data];", "proved, uninitialized"),
        ("cp.async.bulk.global.shared::cta.bulk_group [%buffer], [%data], 128;", "uninitialized"),
    ],
)
def test_a_tensor_store_may_clip_what_comes_of_a_copy_that_lay_behind_a_branch(output, expected):
    copy = when("%tid_", "lt", 20, "cp.async.ca.shared.global [%mine+1024], [%buffer+4096], 4;")
    staged = "cp.async.wait_all; ld.shared.u32 %x, [%mine+1024]; st.shared.u32 [%mine], %x; fence.proxy.async;"
    sent = when("%tid_", "eq", 0, output, "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;")
    spec = '[[tensor_map]]\nparam = "3"\nbox = [32, 1]\nelement_bytes = 4'
    assert outcome(verify("fast", lines(copy, staged, SYNC, sent), spec=spec)) == expected


@pytest.mark.parametrize(("offset", "expected"), [(0, "proved, uninitialized"), (512, "uninitialized")])
def test_ldmatrix_may_read_rows_whose_copy_lay_behind_a_branch(offset, expected):
    row = "mad.lo.u32 %r1, %tid_, 16, %data;"
    copy = when("%tid_", "lt", 20, row, "cp.async.cg.shared.global [%r1], [%buffer+4096], 16;")
    read = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%r2, %r3, %r4, %r5}}, [%r1+{offset}];"
    body = lines(copy, "cp.async.wait_all;", SYNC, row, read, "st.global.u32 [%own], %r5;")
    assert outcome(verify("fast", body)) == expected


@pytest.mark.parametrize(("offset", "expected"), [(0, "proved, uninitialized"), (512, "uninitialized")])
def test_ldmatrix_may_read_rows_that_no_size_lets_a_lane_copy(offset, expected):
    row = "mad.lo.u32 %r1, %tid_, 16, %data;"
    copy = when("%tid_", "lt", "%n", row, "cp.async.cg.shared.global [%r1], [%buffer+4096], 16;")
    read = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%r2, %r3, %r4, %r5}}, [%r1+{offset}];"
    body = lines(copy, "cp.async.wait_all;", SYNC, row, read, "st.global.u32 [%own], %r5;")
    assert outcome(verify("fast", body, n=(1, 16))) == expected


def rows_of_a_warp(*step, count="ld.global.u32 %r2, [%rd1];"):
    """Each of eight warps goes round as often as its own datum says."""
    start = lines("shr.u32 %r1, %tid_, 5; mad.wide.u32 %rd1, %r1, 4, %buffer;", count, "mov.u32 %r4, 0;")
    return lines(start, repeat("%r2", *step))


WRITE, READ_NEXT = "st.shared.u32 [%mine], %i;", "xor.b32 %r3, %mine, 4; ld.shared.u32 %y, [%r3];" + KEEP
EIGHT_WARPS = {"threads": 256}


@pytest.mark.parametrize(
    "step",
    [(WRITE, SYNC_WARP, READ_NEXT, SYNC_WARP), ("shfl.sync.bfly.b32 %y, %i, 1, 31, -1;",)],
    ids=["barriers", "shuffles"],
)
def test_each_warp_may_have_a_trip_count_of_its_own(step):
    assert outcome(verify("fast", rows_of_a_warp(*step), **EIGHT_WARPS)) == "proved"


IN_WARPS = {
    "no barrier before the next iteration": rows_of_a_warp(WRITE, SYNC_WARP, READ_NEXT),
    "no barrier before the read": rows_of_a_warp(WRITE, READ_NEXT, SYNC_WARP),
    "a word of another warp": rows_of_a_warp(WRITE, SYNC_WARP, READ_NEXT.replace(", 4;", ", 128;"), SYNC_WARP),
    "a word of another warp from a late iteration on": rows_of_a_warp(
        WRITE, SYNC_WARP, when("%i", "ge", 20, "xor.b32 %r3, %mine, 128; st.shared.u32 [%r3], %tid_;"), SYNC_WARP
    ),
    "lanes that come to differ": lines(
        rows_of_a_warp(SYNC_WARP, "sub.u32 %r2, %r2, %r4; mov.u32 %r4, %r5; and.b32 %r5, %tid_, 1;"), SYNC
    ),
}


@pytest.mark.parametrize("name", IN_WARPS)
def test_no_fault_hides_in_the_summary_of_such_a_loop(name):
    assert verify("fast", IN_WARPS[name], **EIGHT_WARPS, **NO_TRIES).verdict != "proved"


@pytest.mark.parametrize(("distance", "expected"), [(4, "proved"), (128, "uninitialized")])
def test_a_warp_barrier_orders_the_first_volatile_write_of_a_word(distance, expected):
    read = f"xor.b32 %r1, %mine, {distance}; ld.volatile.shared.u32 %y, [%r1];"
    body = lines("st.volatile.shared.u32 [%mine], 1;", SYNC_WARP, read, KEEP)
    assert outcome(verify("fast", body, **TWO_WARPS)) == expected


@pytest.mark.parametrize(("distance", "expected"), [(4, "proved, data-race"), (128, "uninitialized")])
def test_without_it_the_lanes_of_one_warp_get_the_warning_for_volatile_exchange(distance, expected):
    read = f"xor.b32 %r1, %mine, {distance}; ld.volatile.shared.u32 %y, [%r1];"
    assert outcome(verify("fast", lines("st.volatile.shared.u32 [%mine], 1;", read, KEEP), **TWO_WARPS)) == expected


@pytest.mark.parametrize(("use", "expected"), [("", "proved"), (KEEP, "uninitialized")])
def test_an_exchange_may_be_the_first_write_if_nothing_uses_its_result(use, expected):
    body = lines(
        "atom.shared.exch.b32 %r1, [%data], 0;", use.replace("%y", "%r1"), SYNC, "ld.shared.u32 %y, [%data];", KEEP
    )
    assert outcome(verify("fast", body, **TWO_WARPS)) == expected


def insertion(order, probes=1):
    probe = f"and.b32 %r2, %r1, 63; mad.lo.u32 %r2, %r2, 4, %data; atom{order}.shared.cas.b32 %r3, [%r2], 0, 1;"
    again = "add.u32 %r1, %r1, 1; setp.ne.u32 %p1, %r3, 0; @%p1 bra probe;"
    unrolled = [probe + "setp.eq.u32 %p1, %r3, 0; @%p1 bra placed;"] * (probes - 1)
    return lines(fill(8192, 64), SYNC, DATUM, "probe:", *unrolled, probe, again, "placed:")


@pytest.mark.parametrize("probes", [1, 2])
def test_the_probes_of_a_hash_table_are_no_wait_and_the_proof_says_so(probes):
    assert outcome(result := verify("fast", insertion("", probes), **TWO_WARPS)) == "proved"
    assert any("comes to a free word" in line for line in result.assumptions)
    lock = verify("fast", insertion(".acquire"), **TWO_WARPS, **NO_TRIES)
    assert not any("comes to a free word" in line for line in lock.assumptions)


@pytest.mark.parametrize(("between", "expected"), [(SYNC, "proved"), ("", "data-race")])
def test_a_loop_may_run_until_no_thread_has_a_change(between, expected):
    change = "setp.lt.u32 %p1, %y, %r1; min.u32 %r1, %r1, %y; @%p1 st.shared.u32 [%mine], %r1;"
    neighbours = "xor.b32 %r3, %mine, 128; ld.shared.u32 %y, [%r3]; xor.b32 %r3, %mine, 4; ld.shared.u32 %x, [%r3];"
    step = lines(neighbours, "min.u32 %y, %y, %x;", between, change, "bar.red.or.pred %p2, 0, %p1; @%p2 bra again;")
    body = lines(DATUM, "st.shared.u32 [%mine], %r1;", SYNC, "again:", step)
    assert outcome(verify("fast", body, **EIGHT_WARPS)) == expected


@pytest.mark.parametrize(("beyond", "expected"), [(0, "proved"), (1, "uninitialized")])
def test_a_loop_may_read_as_many_words_as_threads_have_stored(beyond, expected):
    read = "mad.lo.u32 %r2, %i, 4, %data; ld.shared.u32 %x, [%r2]; add.u32 %y, %y, %x;"
    body = lines(when("%tid_", "lt", "%n", WRITE), SYNC, f"add.u32 %r1, %n, {beyond};", repeat("%r1", read))
    result = verify("fast", lines(body, "st.global.u32 [%own], %y;"), threads=1024, n=(0, 1023))
    assert outcome(result) == expected


@pytest.mark.parametrize(("flag", "expected"), [(0, f"unknown: {ENDLESS_WAIT}"), (1, "proved")])
def test_a_loop_that_stores_elsewhere_still_waits_for_its_flag(flag, expected):
    test = "ld.shared.u32 %r1, [%bars]; setp.eq.u32 %p1, %r1, 0; @%p1 bra again;"
    body = lines(thread(0, f"st.shared.u32 [%bars], {flag};"), "again:", "st.shared.u32 [%mine], %tid_;", SYNC, test)
    assert outcome(verify("fast", body, **TWO_WARPS, seconds=10)) == expected


@pytest.mark.parametrize(("share", "expected"), [("0f3D000000", "proved"), ("0f3D800000", "uninitialized")])
def test_the_count_of_warps_may_be_a_float(share, expected):
    first = "shr.u32 %r1, %tid_, 5; mad.lo.u32 %r1, %r1, 4, %data; st.shared.u32 [%r1], 1;"
    count = f"mov.u32 %r2, %ntid.x; cvt.rn.f32.u32 %f1, %r2; mul.f32 %f1, %f1, {share}; cvt.rn.f32.u32 %f2, %tid_;"
    read = "setp.lt.f32 %p1, %f2, %f1; @%p1 ld.shared.u32 %y, [%mine]; st.global.u32 [%own], %y;"
    assert outcome(verify("fast", lines(first, SYNC, count, read), **EIGHT_WARPS, seconds=2)) == expected


def test_a_load_may_choose_between_an_element_and_a_local_default():
    default = ".local .align 4 .b8 zero[4]; mov.u64 %rd1, zero; st.local.u32 [%rd1], 0; cvta.local.u64 %rd1, %rd1;"
    read = "setp.lt.u32 %p1, %tid_, %n; selp.b64 %rd2, %rd20, %rd1, %p1; ld.u32 %y, [%rd2];"
    assert outcome(verify("fast", lines(default, read, KEEP, SYNC))) == "proved"
