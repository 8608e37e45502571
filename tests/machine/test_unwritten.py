"""A value from unwritten bytes is a fault only in the lanes and bytes that it reaches."""

import pytest
from kernels import (
    PROXY_FENCE,
    SYNC,
    SYNC_CLUSTER,
    SYNC_WARP,
    bulk_load,
    bulk_store,
    cta,
    expect,
    fill,
    lines,
    outcome,
    repeat,
    set_up,
    thread,
    verify,
    wait,
    when,
)
from twins import Twins

from fenceproof.reductions import Reduction

UNUSED, USED = "proved, uninitialized", "uninitialized"
FOUR_SUMS = lines(when("%tid_", "lt", 4, "st.shared.u32 [%mine], %tid_;"), SYNC, "ld.shared.u32 %y, [%mine];")
OUTPUT = "st.global.u32 [%own], %y;"


def combine(mode, *distances):
    limit = 0 if mode == "up" else 31
    return lines(*(f"shfl.sync.{mode}.b32 %r1, %y, {d}, {limit}, -1; add.u32 %y, %y, %r1;" for d in distances))


def check(*steps):
    results = {outcome(verify("fast", lines(FOUR_SUMS, *steps), without=off)) for off in ([], [Reduction.TRIES])}
    assert len(results) == 1
    return results.pop()


@pytest.mark.parametrize(
    ("steps", "lanes", "expected"),
    [
        (combine("down", 2, 1), 1, UNUSED),
        (combine("down", 2, 1), 2, USED),
        (combine("down", 4, 2, 1), 1, USED),
        (combine("bfly", 2, 1), 4, UNUSED),
        (combine("bfly", 2, 1), 5, USED),
        (combine("up", 1, 2, 4, 8, 16), 4, UNUSED),
        (combine("down", "%n"), 1, UNUSED),
        (combine("down", "%n"), 2, USED),
        ("and.b32 %r2, %tid_, 3;" + combine("idx", "%r2"), 4, UNUSED),
        ("and.b32 %r2, %tid_, 7; add.u32 %r2, %r2, 1;" + combine("idx", "%r2"), 4, USED),
        ("redux.sync.add.u32 %y, %y, -1;", 1, USED),
    ],
)
def test_shuffles_carry_it_to_some_lanes(steps, lanes, expected):
    assert check(steps, when("%tid_", "lt", lanes, OUTPUT)) == expected


@pytest.mark.parametrize(("word", "expected"), [(3, UNUSED), (4, USED)])
def test_it_may_be_stored_to_bytes_that_nobody_reads(word, expected):
    put_back = lines(combine("up", 1, 2), "st.shared.u32 [%mine], %y;", SYNC_WARP)
    result = verify("fast", lines(FOUR_SUMS, put_back, f"ld.shared.u32 %y, [%data+{4 * word}];", OUTPUT))
    assert outcome(result) == expected


@pytest.mark.parametrize(("writer", "is_proved"), [("0", True), ("%n", False)])
def test_a_later_store_replaces_it_if_it_is_sure_to_happen(writer, is_proved):
    replace = when("%tid_", "eq", writer, "st.shared.u32 [%data+16], 0;")
    steps = ("st.shared.u32 [%mine], %y;", SYNC, replace, SYNC, "ld.shared.u32 %y, [%data+16];", OUTPUT)
    assert (verify("fast", lines(FOUR_SUMS, *steps), n=(0, 32)).verdict == "proved") == is_proved


@pytest.mark.parametrize("store", ["st.volatile.shared", "red.shared.add"])
def test_a_strong_store_may_be_read_at_any_time(store):
    read_first = lines("st.shared.u32 [%mine+128], 0;", SYNC, "ld.volatile.shared.u32 %r2, [%data+144];")
    assert check(read_first, f"{store}.u32 [%mine+128], %y;", SYNC, "ld.shared.u32 %y, [%data+144];", OUTPUT) == USED


@pytest.mark.parametrize(
    ("most", "after", "expected"), [(4, "", UNUSED), (5, "", USED), (4, "add.u32 %y, %y, %x;", USED)]
)
def test_a_prefetch_in_the_last_iteration_is_dropped(most, after, expected):
    written = lines(when("%tid_", "lt", 4, "st.shared.u32 [%mine], %tid_;"), SYNC, "ld.shared.u32 %x, [%data];")
    prefetch = "add.u32 %y, %y, %x; mad.lo.u32 %r1, %i, 4, %data; ld.shared.u32 %x, [%r1+4];"
    loop = f"mov.u32 %i, 0; again: {SYNC} {prefetch} add.u32 %i, %i, 1; setp.lt.u32 %p1, %i, %n; @%p1 bra again;"
    assert outcome(verify("fast", lines(written, loop, SYNC, after, OUTPUT), n=(1, most))) == expected


@pytest.mark.parametrize("choice", ["selp.b32 %r3, %y, 0, %p1;", "mov.u32 %r3, 0; @%p1 mov.u32 %r3, %y;"])
@pytest.mark.parametrize(("least", "expected"), [(512, UNUSED), (0, USED)])
def test_the_size_of_the_block_may_choose_against_it(choice, least, expected):
    assert (
        check(f"mov.u32 %r2, %ntid.x; setp.gt.u32 %p1, %r2, {least};", choice, "st.global.u32 [%own], %r3;") == expected
    )


RAGGED = lines(
    when("%tid_", "lt", "%n", "st.shared.u32 [%mine], %tid_;"), SYNC,
    "xor.b32 %r2, %tid_, 1; mad.lo.u32 %r3, %r2, 4, %data; ld.shared.u32 %y, [%r3]; setp.lt.u32 %p1, HERE, %n;", SYNC,
)  # fmt: skip
TRIPS = "ld.global.u32 %r9, [%rd20]; and.b32 %r9, %r9, 1023; add.u32 %r9, %r9, 100;"
MASKED = {
    "a choice": "selp.b32 %y, %y, 0, %p1;" + OUTPUT,
    "a guard": "mul.lo.u32 %r4, %y, %y; @%p1 add.u32 %x, %x, %r4; st.global.u32 [%own], %x;",
    "a branch": "@!%p1 bra skip; add.u32 %x, %x, %y; skip: st.global.u32 [%own], %x;",
    "a store that is left out": "@%p1 " + OUTPUT,
    "a choice before a reduction": "selp.b32 %y, %y, 0, %p1; redux.sync.add.u32 %y, %y, -1;" + OUTPUT,
    "a choice before a shared store": lines(
        "selp.b32 %y, %y, 0, %p1; st.shared.u32 [%mine], %y;", SYNC, "ld.shared.u32 %y, [%r3];", OUTPUT
    ),
    "an address": "and.b32 %r4, %y, 124; add.u32 %r4, %r4, %data; @%p1 atom.shared.exch.b32 _, [%r4+4096], 0;",
    "a sum in a loop": lines(TRIPS, repeat("%r9", "add.u32 %x, %x, %y;"), "@%p1 st.global.u32 [%own], %x;"),
    "a sum over rounds": lines(TRIPS, repeat("%r9", "add.u32 %x, %x, %y;", SYNC), "@%p1 st.global.u32 [%own], %x;"),
}


@pytest.mark.parametrize("without", [[], [Reduction.TRIES]], ids=["tries", "proof"])
@pytest.mark.parametrize(("index", "expected"), [("%r2", UNUSED), ("%tid_", USED)])
@pytest.mark.parametrize("use", MASKED)
def test_a_read_past_the_data_may_be_masked_by_its_own_index(use, index, expected, without):
    body = lines(fill(128, 32, 4096), RAGGED.replace("HERE", index), MASKED[use])
    assert outcome(verify("fast", body, n=(0, 5000), without=without, seconds=10)) == expected


@pytest.mark.parametrize(("last", "is_proved"), [("%x", True), ("%r4", False)])
def test_a_stain_that_spreads_in_a_late_iteration_is_not_lost(last, is_proved):
    late = "setp.eq.u32 %p2, %i, 90; @%p2 mov.u32 %r4, %y;"
    body = lines(FOUR_SUMS, "mov.u32 %r4, 0;", TRIPS, repeat("%r9", late))
    result = verify("fast", lines(body, f"st.global.u32 [%own], {last};"), without=[Reduction.TRIES], seconds=10)
    assert (result.verdict == "proved") == is_proved


HALVES = lines("mad.lo.u32 %r2, %tid_, 2, %data;", when("%tid_", "lt", "%n", "st.shared.u16 [%r2], 1;"), SYNC)
UNPACKED = {
    "a narrow store": ("", "%r4", "%r5"),
    "an unpacked pair": ("mov.b32 {%rs1, %rs2}, %r4; mov.b32 {%rs3, %rs4}, %r5;", "%rs1", "%rs2"),
    "two conversions": ("cvt.u64.u32 %rd1, %r4; cvt.u16.u64 %rs1, %rd1; shr.u32 %r6, %r4, 8;", "%rs1", "%r6"),
}


@pytest.mark.parametrize("name", UNPACKED)
def test_the_end_of_a_vector_may_be_cut_off(name):
    def answer(register):
        read = "ld.shared.v2.u32 {%r4, %r5}, [%data];" + unpack + f"st.global.u16 [%own], {register};"
        return outcome(verify("fast", lines(HALVES, read), n=(1, 5000), seconds=10))

    unpack, first, later = UNPACKED[name]
    assert (answer(first), answer(later)) == (UNUSED, USED)


@pytest.mark.parametrize("without", [[], [Reduction.TRIES]], ids=["tries", "proof"])
@pytest.mark.parametrize(("index", "expected"), [("%tid_", UNUSED), ("%r2", USED)])
def test_a_stain_goes_through_shared_memory_and_back(index, expected, without):
    back = "st.shared.u32 [%r3+4096], %y;", SYNC, "ld.shared.u32 %x, [%mine+4096]; @%p1 st.global.u32 [%own], %x;"
    body = lines(RAGGED.replace("HERE", index), *back)
    assert outcome(verify("fast", body, n=(0, 5000), without=without, seconds=10)) == expected


@pytest.mark.parametrize(("index", "expected"), [("%r2", UNUSED), ("%tid_", USED)])
def test_a_read_may_be_masked_beside_the_async_proxy(index, expected):
    copy = thread(0, expect(0, 128), bulk_load(offset=4096))
    body = lines(set_up(1), copy, wait(0), RAGGED.replace("HERE", index), MASKED["a choice"])
    assert outcome(verify("fast", body, n=(0, 5000), seconds=10)) == expected


@pytest.mark.parametrize(("late", "is_proved"), [("%x", True), ("%y", False)])
def test_a_late_iteration_may_store_what_the_one_before_has_got(late, is_proved):
    each = f"st.global.u32 [%own], %r4; setp.eq.u32 %p2, %i, 90; @%p2 mov.u32 %r4, {late};"
    body = lines(FOUR_SUMS, "mov.u32 %r4, 0;", TRIPS, repeat("%r9", each))
    assert (verify("fast", body, without=[Reduction.TRIES], seconds=10).verdict == "proved") == is_proved


@pytest.mark.parametrize(("word", "expected"), [(3, UNUSED), (4, USED)])
def test_a_value_that_only_arithmetic_keeps_away_hides_no_other(word, expected):
    never = "mul.lo.u32 %r1, %n, %n; setp.eq.u32 %p1, %r1, 200; selp.b32 %y, %y, 0, %p1;"
    other = f"ld.shared.u32 %x, [%data+{4 * word}]; add.u32 %y, %y, %x;"
    result = verify("fast", lines(FOUR_SUMS, never, other, OUTPUT), n=(0, 5000), without=[Reduction.TRIES])
    assert outcome(result) == expected


@pytest.mark.parametrize(("size", "expected"), [(16, UNUSED), (32, USED)])
def test_a_bulk_store_may_send_it_out(size, expected):
    staged = lines("st.shared.u32 [%mine], %y;", PROXY_FENCE, SYNC)
    assert check(staged, thread(0, bulk_store(size), "cp.async.bulk.wait_group 0;")) == expected


LOAD, SENT = "ld.shared.u32 %x, [%mine];", "st.global.u32 [%own], %y;"
TILE = "wmma.load.a.sync.aligned.row.m16n16k16.shared.f16 {%r1, %r2, %r3, %r4, %r5, %r6, %r7, %r8}, [%data], 16;"
FAR_COPY = "cp.async.ca.shared.global [%mine+1024], [%rd1], 4; cp.async.wait_all;"
WAYS_OUT = {  # HERE stands where the bytes would be written
    "another role": lines(
        when("%tid_", "lt", 32, "HERE", LOAD, "st.shared.u32 [%mine+1024], %x; barrier.sync 1; ret;"),
        "barrier.sync 1; ld.shared.u32 %y, [%mine+896];",
        SENT,
    ),
    "a branch": lines("HERE", LOAD, when("%x", "eq", 0, "mov.u32 %y, 1;"), SENT),
    "a global address": lines("HERE", LOAD, "and.b32 %x, %x, 4; mad.wide.u32 %rd1, %x, 1, %rd20;", FAR_COPY),
    "an address, through memory": lines(
        "HERE",
        LOAD,
        "st.shared.u32 [%mine+1024], %x; ld.shared.u32 %y, [%mine+1024];",
        "and.b32 %y, %y, 256; add.u32 %y, %y, %mine; st.shared.u32 [%y+2048], 1;",
    ),
    "a store before a loop's first barrier": lines(
        "HERE mov.u32 %i, 0; again: st.global.u32 [%own], %x;",
        SYNC,
        LOAD,
        "add.u32 %i, %i, 1; setp.lt.u32 %ok, %i, %n; @%ok bra again;",
    ),
    "a strong read that has run earlier": lines(
        "HERE",
        thread(0, "st.shared.u32 [%data+1024], 0;"),
        SYNC,
        thread(0, "ld.volatile.shared.u32 %y, [%data+1024];", SENT),
        thread(32, LOAD, "st.volatile.shared.u32 [%data+1024], %x;"),
    ),
    "the last rows of a tile": lines(
        "st.shared.u32 [%mine], 0; add.u32 %mine, %mine, 256; HERE",
        SYNC,
        TILE,
        *(f"st.global.u32 [%own+{256 * k}], %r{k + 1};" for k in range(8)),
    ),
    "a copy that data send elsewhere": lines(
        "HERE ld.global.u32 %x, [%rd20]; and.b32 %x, %x, 256; add.u32 %r1, %x, %mine;",
        "cp.async.ca.shared.global [%r1], [%rd20], 4; cp.async.wait_all; ld.shared.u32 %y, [%mine];",
        SENT,
    ),
}


@pytest.mark.parametrize("name", WAYS_OUT)
@pytest.mark.parametrize(("written", "expected"), [("", USED), ("st.shared.u32 [%mine], 0;", "proved")])
def test_it_may_leave_by_a_detour(name, written, expected):
    body = WAYS_OUT[name].replace("HERE", written)
    assert outcome(verify("fast", body, threads=64, n=(1, 2), without=[Reduction.TRIES])) == expected


@pytest.mark.parametrize(("reader", "expected"), [(0, UNUSED), (1, USED)])
def test_a_copy_that_is_left_out_excuses_only_its_own_cta(reader, expected):
    copy = cta(0, "setp.eq.u32 %p1, %n, 7; @%p1 cp.async.ca.shared.global [%mine], [%rd20], 4; cp.async.wait_all;")
    body = lines(copy, SYNC_CLUSTER, cta(reader, "ld.shared.u32 %y, [%mine];", SENT))
    assert outcome(verify("fast", body, cluster=2)) == expected


STRONG_STORE, STRONG_LOAD = "st.relaxed.cta.shared.u32", "ld.relaxed.cta.shared"
FIRST_WRITES = {
    "of the other half of a vector": lines(
        "and.b32 %r1, %tid_, 31; shr.u32 %r2, %tid_, 3; add.u32 %r2, %r2, %data;",
        when("%r1", "eq", 0, f"{STRONG_STORE} [%r2], 1;"),
        "HERE",
        when("%r1", "eq", 0, f"{STRONG_LOAD}.v2.u32 {{%x, %y}}, [%data]; add.u32 %y, %y, %x;"),
    ),
    "under a guard": f"setp.ge.u32 %p1, %tid_, %n; @%p1 {STRONG_STORE} [%data], 1; HERE {STRONG_LOAD}.u32 %y, [%data];",
    "at a free place": lines(
        f"mad.lo.u32 %r3, %n, 64, %data; mad.lo.u32 %r1, %tid_, 4, %r3; {STRONG_STORE} [%r1], 1; HERE",
        f"xor.b32 %r2, %tid_, 32; mad.lo.u32 %r2, %r2, 4, %r3; {STRONG_LOAD}.u32 %y, [%r2];",
    ),
}


@pytest.mark.parametrize("name", FIRST_WRITES)
def test_a_thread_that_writes_too_may_overtake_the_first_write(name):
    Twins(lines(FIRST_WRITES[name], SENT), "", SYNC, USED, {"threads": 64, "n": (0, 63)}).check()
