"""A fault that ends the search must not hide an earlier one that only some data reach."""

import pytest
from kernels import PROXY_FENCE, SYNC, bulk_store, lines, outcome, thread, verify, when


@pytest.mark.parametrize(("fence", "kinds"), [("", ["proxy-race", "data-race"]), (PROXY_FENCE, ["data-race"])])
def test_the_plausible_launches_run_before_a_fatal_fault_is_reported(fence, kinds):
    store = thread(0, bulk_store(), "cp.async.bulk.wait_group 0;")
    work = lines("st.shared.u32 [%mine], 1;", fence, SYNC, store, SYNC)
    body = lines(
        "ld.global.s32 %y, [%buffer+4096]; setp.lt.s32 %ok, %y, 1; @%ok bra past;",
        work, "past:",
        "st.shared.u32 [%mine+1024], %tid_; ld.shared.u32 %x, [%data+1024]; st.global.u32 [%own+1024], %x;",
    )  # fmt: skip
    assert [finding.kind for finding in verify("fast", body).findings] == kinds


@pytest.mark.parametrize(("barrier", "expected"), [("", "data-race"), (SYNC, "proved")])
def test_a_witness_misaligns_an_address_by_its_index_and_not_by_its_buffer(barrier, expected):
    exchange = lines("st.shared.u32 [%mine], 1;", barrier, "ld.shared.u32 %x, [%data]; st.global.u32 [%own], %x;")
    body = lines(
        "ld.global.u32 %r1, [%buffer+4096]; ld.global.u32 %r2, [%buffer+4100];",
        "mad.wide.u32 %rd2, %r1, 4, %rd20; ld.global.u32 %y, [%rd2]; st.global.u32 [%own+1024], %y;",
        "and.b64 %rd3, %rd2, 15; cvt.u32.u64 %r3, %rd3;",
        when("%r3", "eq", 12, when("%r2", "eq", 123_456, exchange)),
    )
    assert outcome(verify("fast", body, threads=64)) == expected


def behind_a_sum(barrier):
    """The threads exchange their words only if the product of two loaded floats is large enough."""
    product = "ld.global.nc.f32 %f1, [%buffer]; ld.global.nc.f32 %f2, [%buffer+4]; mul.f32 %f3, %f1, %f2;"
    test = "fma.rn.f32 %f3, %f3, %f3, %f3; setp.lt.f32 %p1, %f3, 0f3C000000; @%p1 bra end;"
    exchange = f"st.shared.u32 [%mine], %tid_; {barrier} ld.shared.u32 %y, [%data]; st.shared.u32 [%mine+1024], %y;"
    return lines(product, test, exchange, "end:")


@pytest.mark.parametrize(("barrier", "expected"), [("", "data-race"), (SYNC, "proved")])
def test_a_race_that_only_real_floats_lead_to_is_shown(barrier, expected):
    assert outcome(verify("fast", behind_a_sum(barrier), threads=64, seconds=10)) == expected


@pytest.mark.parametrize(("barrier", "expected"), [("", "data-race"), (SYNC, "proved")])
def test_a_race_behind_a_size_that_is_clamped_as_a_float_is_shown(barrier, expected):
    size = "cvt.rn.f32.u32 %f1, %n; min.f32 %f2, %f1, 0f42800000; cvt.rzi.s32.f32 %r1, %f2;"
    exchange = f"st.shared.u32 [%mine], %tid_; {barrier} ld.shared.u32 %y, [%data]; st.shared.u32 [%mine+1024], %y;"
    assert outcome(verify("fast", lines(size, when("%r1", "eq", 64, exchange)), threads=64, n=(0, 1000))) == expected


@pytest.mark.parametrize(("barrier", "expected"), [("", "data-race"), (SYNC, "proved")])
def test_a_race_that_takes_real_floats_and_a_long_segment_is_shown(barrier, expected):
    length = "ld.global.nc.u32 %r1, [%buffer+4096]; ld.global.nc.u32 %r2, [%buffer+4100]; sub.s32 %r2, %r2, %r1;"
    body = lines(length, "setp.lt.s32 %p2, %r2, 5; @%p2 bra end;", behind_a_sum(barrier).replace("%buffer", "%rd20"))
    assert outcome(verify("fast", body, threads=64, seconds=10)) == expected
