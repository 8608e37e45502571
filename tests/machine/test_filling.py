"""Shared memory that one loop of a run-time length writes and another reads."""

import pytest
from kernels import SYNC, SYNC_CLUSTER, lines, outcome, repeat, verify, when

from fenceproof.prove.driver import Driver
from fenceproof.reductions import Reduction


def loop(name, body, end="%n"):
    head = f"mov.u32 %i, %tid_; setp.ge.u32 %ok, %i, {end}; @%ok bra {name}_end; {name}:"
    return lines(head, body, f"add.u32 %i, %i, 32; setp.lt.u32 %ok, %i, {end}; @%ok bra {name}; {name}_end:")


def kernel(guard="", index="mov.u32 %j, %i;", end="%n"):
    store = f"mad.lo.u32 %r1, %i, 4, %data; {guard} st.shared.u32 [%r1], %i;"
    load = f"{index} mad.lo.u32 %r2, %j, 4, %data; ld.shared.u32 %y, [%r2]; add.u32 %x, %x, %y;"
    return lines(
        "min.u32 %r3, %n, 1500;", loop("fill", store, end), SYNC, loop("use", load), "st.global.u32 [%own], %x;"
    )


@pytest.mark.parametrize("index", ["mov.u32 %j, %i;", "sub.u32 %j, %n, %i; sub.u32 %j, %j, 1;", "shr.u32 %j, %i, 1;"])
def test_what_the_first_loop_wrote_is_proved_written(index):
    assert outcome(verify("fast", kernel(index=index), n=(1, 2048))) == "proved"


@pytest.mark.parametrize(
    "flaw",
    [
        {"end": "%r3"},
        {"guard": "setp.ne.u32 %p1, %i, 1777; @%p1"},
        {"guard": "ld.global.u32 %r4, [%own+4096]; setp.lt.u32 %p2, %i, 1500; setp.ne.or.u32 %p1, %r4, 7, %p2; @%p1"},
    ],
    ids=["ends early", "skips one", "skips on data"],
)
def test_a_gap_is_never_proved(flaw):
    assert verify("fast", kernel(**flaw), n=(1, 2048), seconds=1.5).verdict != "proved"


def ragged_tile(otherwise):
    """A full row of 64 is copied or else padded, after a test has shown that its first eight lie inside."""
    inside = "setp.lt.u32 %p1, %tid_, %n; @%p1 bra copy;"
    padding = f"setp.lt.u32 %p2, %tid_, {otherwise}; @%p2 st.shared.u32 [%mine], 0; bra done;"
    read = "and.b32 %r1, %tid_, 31; mad.lo.u32 %r1, %r1, 8, %data; ld.shared.v2.u32 {%x, %y}, [%r1];"
    sides = lines(inside, padding, "copy: st.shared.u32 [%mine], %tid_; done:")
    return lines(sides, SYNC, read, "add.u32 %x, %x, %y; st.global.u32 [%own], %x;")


@pytest.mark.parametrize(("otherwise", "expected"), [(64, "proved"), (63, "uninitialized")])
def test_the_sides_of_a_branch_write_a_tile_between_them_although_some_lanes_know_their_side(otherwise, expected):
    assert outcome(verify("fast", ragged_tile(otherwise), threads=64, n=(8, 100))) == expected


def test_a_binary_search_is_no_wait_so_the_first_run_does_not_follow_its_data(monkeypatch):
    granted, grant = [], Driver.grant
    monkeypatch.setattr(Driver, "grant", lambda driver, more: granted.append(more) or grant(driver, more))
    probe = "add.u32 %r3, %r1, %r2; shr.u32 %r3, %r3, 1; and.b32 %r4, %r3, 31; mad.lo.u32 %r4, %r4, 4, %data;"
    halve = "ld.shared.u32 %y, [%r4]; setp.lt.u32 %p1, %y, %x; add.u32 %r5, %r3, 1;"
    halve += "selp.u32 %r1, %r5, %r1, %p1; selp.u32 %r2, %r2, %r3, %p1; setp.lt.u32 %p1, %r1, %r2; @%p1 bra again;"
    start = "ld.global.nc.u32 %x, [%own]; st.shared.u32 [%mine], %x; mov.u32 %r1, 0; mov.u32 %r2, 32;"
    result = verify("fast", lines(start, SYNC, "again:", probe, halve), without=[Reduction.TRIES])
    assert (outcome(result), any(more.stored for more in granted)) == ("proved", False)


@pytest.mark.parametrize(("rank", "is_proved"), [("%cta", True), ("%r5", False)])
def test_stores_to_a_cta_that_data_choose_fill_no_array(rank, is_proved):
    start = "ld.global.u32 %r5, [%own]; and.b32 %r5, %r5, 1; mad.lo.u32 %mine, %cta, 4096, %mine;"
    store = (
        f"mad.lo.u32 %r4, %i, 128, %mine; mapa.shared::cluster.u32 %r2, %r4, {rank}; st.shared::cluster.u32 [%r2], 1;"
    )
    read = when("%n", "gt", 20, "ld.shared.u32 %x, [%mine+2560];")
    output = "mad.wide.u32 %own, %cta, 1024, %own; st.global.u32 [%own+4096], %x;"
    body = lines(SYNC_CLUSTER, start, repeat("%n", store), SYNC_CLUSTER, read, output)
    result = verify("fast", body, cluster=2, n=(0, 30), without=[Reduction.TRIES], seconds=2)
    assert (result.verdict == "proved") == is_proved


@pytest.mark.parametrize(("more", "expected"), [(0, "proved"), (1, "uninitialized")])
def test_an_index_may_be_a_remainder_by_the_length(more, expected):
    index = f"add.u32 %r3, %n, {more}; mad.lo.u32 %r4, %i, 3, 7; div.u32 %j, %r4, %r3; mul.lo.u32 %j, %j, %r3;"
    assert outcome(verify("fast", kernel(index=index + "sub.u32 %j, %r4, %j;"), n=(1, 2000), seconds=5)) == expected


@pytest.mark.parametrize(("slices", "expected"), [(0, "proved"), (4, "uninitialized")])
def test_no_thread_beyond_the_cta_fills_a_slice(slices, expected):
    place = (
        "shr.u32 %r1, %tid_, 5; and.b32 %r2, %tid_, 31; mad.lo.u32 %r3, %r1, %n, %r2; mad.lo.u32 %r3, %r3, 4, %data;"
    )
    test = "ld.global.u32 %x, [%rd20]; and.b32 %x, %x, 3; mul.lo.u32 %x, %x, %n; setp.lt.u32 %p1, %x, 500;"
    read = f"mad.lo.u32 %r3, %n, {4 * slices}, %r3; @%p1 ld.shared.u32 %y, [%r3]; st.global.u32 [%own], %y;"
    body = lines(place, "st.shared.u32 [%r3], 1;", SYNC, test, read)
    assert outcome(verify("fast", body, threads=128, n=(32, 250), without=[Reduction.TRIES])) == expected
