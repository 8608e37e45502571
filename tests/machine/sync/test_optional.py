"""Code that each warp runs or skips, as its data say. With a path for each set of warps, no proof here would end."""

import pytest
from kernels import SYNC, SYNC_WARP, lines, outcome, repeat, verify, when, with_tensor_memory
from twins import Twins

from fenceproof.reductions import Reduction

MANY_WARPS = {"threads": 1024, "without": [Reduction.TRIES]}
TWO_WARPS = {**MANY_WARPS, "threads": 64}
WRITE = "st.shared.u32 [%mine], %tid_;"
LOAD = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%y}, [%r21]; tcgen05.wait::ld.sync.aligned;"
STORE, STORED = "tcgen05.st.sync.aligned.32x32b.x1.b32 [%r21], {%y};", "tcgen05.wait::st.sync.aligned;"
OWN_LANES = "shr.u32 %r21, %tid_, 5; mad.lo.u32 %r21, %r21, 2097152, %r20;"


def read(partner):
    return f"xor.b32 %r3, %mine, {4 * partner}; ld.shared.u32 %y, [%r3]; st.global.u32 [%own], %y;"


def if_data(word, *body, team=32):
    address = f"div.u32 %r1, %tid_, {team}; mad.wide.u32 %rd1, %r1, 4, %buffer;"
    return lines(address, f"ld.global.u32 %r2, [%rd1+{4096 + 256 * word}];", when("%r2", "ne", 0, *body))


TWINS = {
    "lanes that exchange values": Twins(if_data(0, WRITE, "HERE", read(1)), "", SYNC_WARP, "data-race", MANY_WARPS),
    "a read in another warp": Twins(
        lines(WRITE, SYNC, if_data(0, WRITE, SYNC_WARP, "HERE")), read(32), read(1), "data-race", MANY_WARPS
    ),
    "a write before the branch": Twins(
        lines(WRITE, if_data(0, SYNC_WARP), "HERE", read(1)), "", SYNC_WARP, "data-race", TWO_WARPS
    ),
    "the same write behind another branch": Twins(
        lines(WRITE, SYNC, if_data(0, WRITE, "HERE"), if_data(1, WRITE, SYNC_WARP), read(1)),
        "",
        SYNC_WARP,
        "data-race",
        TWO_WARPS,
    ),
    "a barrier that the write can go round": Twins(
        lines(WRITE, SYNC, if_data(0, WRITE, if_data(1, SYNC_WARP), "HERE"), read(1)),
        "",
        SYNC_WARP,
        "data-race",
        TWO_WARPS,
    ),
    "a condition that splits a warp": Twins(
        if_data(0, when("%tid_", "lt", "HERE", "movmatrix.sync.aligned.m8n8.trans.b16 %y, %x;")),
        "48",
        "32",
        "divergence",
        TWO_WARPS,
    ),
    "a store to tensor memory that nothing waits for": Twins(
        with_tensor_memory(
            OWN_LANES, STORE, STORED, repeat("%n", *(if_data(k, LOAD, STORE, "HERE") for k in range(4)))
        ),
        "",
        STORED,
        "data-race",
        {**MANY_WARPS, "threads": 128, "target": "sm_100a"},
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_the_fault_is_found_and_its_twin_is_proved(name):
    TWINS[name].check()


def test_a_barrier_orders_earlier_writes_for_the_warps_that_run_it():
    assert outcome(verify("fast", lines(WRITE, if_data(0, SYNC_WARP, read(1))), **TWO_WARPS)) == "proved"


def each_warps_loop(*body):
    length = "shr.u32 %r1, %tid_, 5; mad.wide.u32 %rd1, %r1, 4, %buffer; ld.global.u32 %r2, [%rd1+4096];"
    return verify("fast", lines(length, repeat("%r2", *body), SYNC), **{**MANY_WARPS, "threads": 256})


MATRIX = lines(
    "and.b32 %r3, %tid_, 224; and.b32 %r4, %tid_, 7; mad.lo.u32 %r3, %r3, 4, %data; mad.lo.u32 %r3, %r4, 16, %r3;",
    "ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%y}, [%r3]; st.global.u32 [%own], %y;",
)


@pytest.mark.parametrize("use", [read(1), MATRIX])
def test_a_warps_loop_may_start_with_its_barrier(use):
    assert outcome(each_warps_loop(SYNC_WARP, WRITE, SYNC_WARP, use)) == "proved"
    assert outcome(each_warps_loop(SYNC_WARP, WRITE, use)) == "data-race"
    assert outcome(each_warps_loop(WRITE, SYNC_WARP, use)) == "data-race"


def test_a_barrier_at_the_start_orders_neither_other_warps_nor_the_sides_of_a_branch():
    assert outcome(each_warps_loop(SYNC_WARP, WRITE, SYNC_WARP, read(32))) in ("data-race", "uninitialized")
    odd, even = (when("%r5", "eq", rest, step) for rest, step in ((1, WRITE), (0, read(1))))
    sides = "and.b32 %r5, %tid_, 1;", SYNC_WARP, WRITE, SYNC_WARP, odd
    assert outcome(each_warps_loop(*sides, even)) == "data-race"
    assert outcome(each_warps_loop(*sides, SYNC_WARP, even)) == "proved"
