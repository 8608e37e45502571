"""Tiles of shared memory that are only partly filled, and the loops that read just that part."""

import pytest
from kernels import SYNC, SYNC_WARP, fill, lines, outcome, repeat, thread, verify, when
from twins import Twins

from fenceproof.prove.search import Search
from fenceproof.reductions import Reduction

ANY_SIZE = {"threads": 256, "n": (0, 1 << 20), "without": [Reduction.TRIES], "seconds": 20}
WRITE = "st.shared.u32 [%mine], %tid_;"
KEY = "ld.global.u8 %r1, [%own+4096];"


def use(address):
    return f"ld.shared.u32 %r9, [{address}]; st.global.u32 [%own], %r9;"


def neighbour(edge):
    """The first thread stores the element before the tile, under a condition that names it."""
    is_first = f"setp.eq.u32 %p1, %tid_, {edge}; add.u32 %r1, %tid_, %n; setp.ne.and.u32 %p1, %r1, 7, %p1;"
    store = when("%tid_", "lt", "%n", "st.shared.u32 [%mine+4], 1;", is_first, "@%p1 st.shared.u32 [%data], 2;")
    return lines(store, SYNC, "add.u32 %r1, %tid_, %n;", when("%tid_", "lt", "%n", when("%r1", "ne", 7, use("%mine"))))


def leaders_count(sync):
    """In each warp's own table, one lane adds for all that have its key."""
    elect = "match.any.sync.b32 %r2, %r1, -1; bfind.u32 %r2, %r2; and.b32 %r3, %tid_, 31;"
    place = "shr.u32 %r4, %tid_, 5; mad.lo.u32 %r4, %r4, 256, %r1; mad.lo.u32 %r4, %r4, 4, %data;"
    add = when("%r3", "eq", "%r2", "ld.shared.u32 %r5, [%r4]; add.u32 %r5, %r5, 1; st.shared.u32 [%r4], %r5;")
    return repeat(
        "%n",
        "and.b32 %r1, %i, 3; mad.wide.u32 %rd1, %r1, 1024, %own; ld.global.u8 %r1, [%rd1];",
        elect,
        place,
        add,
        sync,
    )


TWINS = {
    "the element before a tile": Twins(neighbour("HERE"), "300", "0", "uninitialized", ANY_SIZE),
    "a guarded write before a loop with barriers": Twins(
        lines(
            "min.u32 %r1, %n, 256;",
            when("%tid_", "lt", "%r1", WRITE),
            repeat("%n", SYNC, when("%i", "ge", 2, when("%tid_", "HERE", "%r1", use("%mine")))),
        ),
        "le", "lt", "uninitialized", ANY_SIZE,
    ),
    "leaders of equal keys": Twins(
        lines(fill(8192, 256), SYNC, leaders_count("HERE")), "", SYNC_WARP, "data-race", {**ANY_SIZE, "without": []}
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TWINS)
def test_the_fault_is_found_and_its_twin_is_proved(name):
    TWINS[name].check()


@pytest.fixture
def forks(monkeypatch):
    made, fork = [], Search._fork
    monkeypatch.setattr(Search, "_fork", lambda self, *more: (made.append(self), fork(self, *more)))
    return made


@pytest.mark.parametrize(("mask", "expected"), [(255, "proved"), (511, "uninitialized")])
def test_a_read_anywhere_in_a_long_array_has_no_cases(mask, expected, forks):
    read = f"and.b32 %r1, %n, {mask}; mad.lo.u32 %r1, %r1, 4, %data;" + use("%r1")
    assert outcome(verify("fast", lines(WRITE, SYNC, read), **ANY_SIZE)) == expected
    assert not forks or expected != "proved"


def test_nor_have_branches_around_reads(forks):
    reads = (f"bfe.u32 %r1, %n, {bit}, 1;" + when("%r1", "eq", 1, use(f"%data+{4 * bit}")) for bit in range(12))
    assert outcome(verify("fast", lines(WRITE, SYNC, *reads), **ANY_SIZE)) == "proved"
    assert not forks


@pytest.mark.parametrize(("last", "is_proved"), [(0, True), (-1, False)])
def test_a_search_through_known_places_ends_at_a_test_for_one_value(last, is_proved):
    step = "mad.lo.u32 %r2, %r1, 4, %data; ld.shared.u32 %r9, [%r2]; setp.eq.u32 %p1, %r9, %n; @%p1 bra found;"
    again = f"sub.u32 %r3, %r1, {last}; setp.lt.u32 %p1, %r3, 1; sub.u32 %r1, %r1, 1; @!%p1 bra down; found:"
    body = lines(KEY, "st.shared.u32 [%mine], %r1;", SYNC, thread(0, "mov.u32 %r1, 255; down:", step, again))
    assert (verify("fast", body, **ANY_SIZE | {"seconds": 3}).verdict == "proved") == is_proved


@pytest.mark.parametrize(("mask", "is_proved"), [(2047, True), (4095, False)])
def test_an_index_that_is_masked_after_each_step_stays_in_its_table(mask, is_proved):
    probe = "mad.lo.u32 %r2, %r1, 4, %data; ld.shared.u32 %r9, [%r2]; add.u32 %r4, %r1, %r9;"
    walk = lines(
        "walk:", probe, f"and.b32 %r1, %r4, {mask}; add.u32 %j, %j, 1; setp.lt.u32 %p1, %j, %r9; @%p1 bra walk;"
    )
    stores = (f"st.shared.u32 [%mine+{start}], %r3;" for start in range(0, 8192, 1024))
    body = lines("ld.global.u32 %r3, [%own];", *stores, SYNC, KEY, walk)
    assert (verify("fast", body, **ANY_SIZE | {"seconds": 3}).verdict == "proved") == is_proved


def test_warps_that_an_input_sends_into_a_branch_have_no_cases(forks):
    body = lines("shr.u32 %r2, %tid_, 5;", when("%r2", "lt", "%n", WRITE, SYNC_WARP, use("%mine")), SYNC)
    assert (outcome(verify("fast", body, **ANY_SIZE)), forks) == ("proved", [])
