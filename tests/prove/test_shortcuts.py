"""Faults that a shortcut of the fast engine would hide if it went a little further than it may."""

import pytest
from faults import RACE, READ_OTHER, TRY, WRITE, race_if
from kernels import (
    BLACKWELL,
    PROXY_FENCE,
    SYNC,
    SYNC_CLUSTER,
    SYNC_WARP,
    arrive,
    bulk_store,
    fill,
    lines,
    outcome,
    repeat,
    set_up,
    spin,
    thread,
    verify,
    wait,
    when,
    with_tensor_memory,
)
from twins import Twins

TWO_WARPS = {"threads": 64}
KEEP = "st.global.u32 [%own], %y;"
INDEX_BY_Y = "mad.lo.u32 %r30, %y, 4, %data; st.shared.u32 [%r30], 1;"
CLEAR = lines(thread(0, "st.shared.v4.u32 [%data], {%x, %x, %x, %x};"), SYNC)
DELAY = repeat(2, "st.shared.u32 [%mine+1024], 1;")  # lets the other warp go first in the canonical schedule
GENERIC = "cvt.u64.u32 %rd1, %mine; cvta.shared.u64 %rd1, %rd1;"
STORED = "cp.async.bulk.wait_group 0;"
ALLOCATE = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%data], 32;"
FREE = "tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r20, 32;"


def first_warp(*body):
    return when("%tid_", "lt", 32, *body)


def second_warp(*body):
    return when("%tid_", "ge", 32, *body)


def pair_of_words(partner):
    """Loads %y, which the thread wrote, and %r10, which the one whose pair lies `partner` bytes away wrote."""
    return lines(
        f"mad.lo.u32 %r1, %tid_, 8, %data; xor.b32 %r2, %r1, {partner};",
        "st.shared.u32 [%r1], %tid_; st.shared.u32 [%r2+4], %tid_; HERE",
        "ld.shared.v2.u32 {%y, %r10}, [%r1];",
        KEEP,
    )


def copy_word(source):
    return f"cp.async.ca.shared.global [%data], [%buffer+{source}], 4; cp.async.wait_all;"


TWINS = {
    "a vector element that only an mma uses": Twins(
        lines(
            pair_of_words(256),
            "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%f0,%f1,%f2,%f3}, {%r10,%x}, {%x}, {%f0,%f1,%f2,%f3};",
        ),
        "", SYNC, "data-race", TWO_WARPS,
    ),
    "a vector element that only goes to tensor memory": Twins(
        with_tensor_memory(
            pair_of_words(8), "tcgen05.st.sync.aligned.32x32b.x1.b32 [%r20], {%r10}; tcgen05.wait::st.sync.aligned;"
        ),
        "", SYNC, "data-race", BLACKWELL,
    ),
    "the same value as the last write but not as the one before": Twins(
        lines(thread(0, "HERE st.shared.u32 [%data], 2;"), thread(32, "st.shared.u32 [%data], 2;")),
        "st.shared.u32 [%data], 1;", "", "data-race", TWO_WARPS,
    ),
    "the same source as the last copy but not as the one before": Twins(
        lines(thread(0, "HERE", copy_word(4)), thread(32, copy_word(4))), copy_word(0), "", "data-race", TWO_WARPS
    ),
    "lanes that put different values in a tensor map": Twins(
        "and.b32 %r1, %tid_, HERE; add.u32 %r1, %r1, 8;"
        "tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%data], 0, %r1;",
        "1", "0", "data-race", {},
    ),
    "a race for an input on which other data would trap": Twins(
        lines(
            "ld.global.u32 %y, [%own];",
            repeat("%n", when("%y", "eq", 77, when("%i", "ge", 2, "trap;")), WRITE),
            race_if("%n", "eq", "HERE"),
        ),
        "3", "9", "data-race", TWO_WARPS,
    ),
    "a racing read between two polls": Twins(
        lines(
            CLEAR,
            thread(
                0,
                "poll: atom.acquire.cta.shared.cas.b32 %x, [%data], 1, 2; setp.eq.u32 %p1, %x, 1; @%p1 bra done;",
                "ld.shared.u32 %r1, [%data+HERE]; add.u32 %y, %y, %r1; bra poll; done:",
                KEEP,
            ),
            thread(32, "atom.release.cta.shared.exch.b32 %r1, [%data], 1; st.shared.u32 [%data+4], 5;"),
        ),
        "4", "8", "data-race", TWO_WARPS,
    ),
    "a lock whose expected value comes from the last attempt": Twins(
        lines(
            thread(0, "st.shared.u32 [%data], HERE;"),
            SYNC,
            thread(
                0,
                "retry: and.b32 %r1, %x, -2; or.b32 %r2, %x, 1;",
                "atom.acquire.cta.shared.cas.b32 %x, [%data], %r1, %r2; setp.ne.u32 %p1, %x, %r1; @%p1 bra retry;",
            ),
            SYNC,
        ),
        "1", "0", "deadlock", TWO_WARPS,
    ),
    "an early try of another barrier than its spin": Twins(
        lines(
            set_up(32, 32),
            first_warp(arrive(1)),
            second_warp(WRITE, arrive(0)),
            first_warp(
                "mov.u32 %r5, %bars; mov.u32 %r6, %r5; add.u32 %r5, %r5, HERE;",
                TRY.replace("%bars", "%r6"),
                "@%p1 bra done;",
                wait(0).replace("%bars+0", "%r5"),
                "done:",
                READ_OTHER,
            ),
        ),
        "8", "0", "data-race", TWO_WARPS,
    ),
    "a byte of a flag that a wider store changed": Twins(
        lines(
            CLEAR,
            thread(
                0,
                spin("ld.volatile.shared.u8 %x, [%data+1];", value=9),
                "st.volatile.shared.u32 [%data], HERE; ld.volatile.shared.u8 %y, [%data+1]; mul.lo.u32 %y, %y, 100;",
                INDEX_BY_Y,
            ),
        ),
        "0xff00", "0", "out-of-bounds", TWO_WARPS,
    ),
    "an arrival that must not complete the phase, but can come last": Twins(
        lines(
            set_up(2),
            thread(0, "mbarrier.arrive.noComplete.shared.b64 %token, [%bars], 1;"),
            "HERE",
            thread(32, DELAY, arrive(0)),
            wait(0),
        ),
        "", SYNC, "arrival-mismatch", TWO_WARPS,
    ),
    "a read of a barrier that is used later": Twins(
        lines(WRITE, set_up(1), thread(0, "ld.shared.u32 %y, [HERE];", KEEP), thread(32, DELAY, arrive(0), wait(0))),
        "%bars", "%mine", "barrier-init", TWO_WARPS,
    ),
    "a permit that can be given up before the allocation": Twins(
        lines(
            first_warp(ALLOCATE, SYNC_WARP, "ld.shared.u32 %r20, [%data];", FREE),
            "HERE",
            second_warp(DELAY, "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"),
        ),
        "", SYNC, "out-of-bounds", BLACKWELL | TWO_WARPS,
    ),
    "bulk stores of two lanes that overlap": Twins(
        lines(
            fill(128, 32),
            PROXY_FENCE,
            SYNC,
            "mad.wide.u32 %rd1, %tid_, HERE, %buffer;",
            when("%tid_", "lt", 2, bulk_store().replace("%buffer", "%rd1"), STORED),
        ),
        "16", "128", "data-race", {},
    ),
    "a bulk store over what was read as read-only": Twins(
        lines("HERE %y, [%own]; st.shared.u32 [%mine], %y;", PROXY_FENCE, SYNC, thread(0, bulk_store(), STORED)),
        "ld.global.nc.u32", "ld.global.u32", "data-race", {},
    ),
    "a shared offset used as a generic address": Twins(
        lines(WRITE, "cvt.u64.u32 %rd1, %mine; HERE st.u32 [%rd1], %tid_;"),
        "", "cvta.shared.u64 %rd1, %rd1;", "out-of-bounds", {},
    ),
    "a shared pointer converted to a global one": Twins(
        lines(WRITE, GENERIC, "HERE", KEEP),
        "cvta.to.global.u64 %rd2, %rd1; ld.global.u32 %y, [%rd2];", "ld.u32 %y, [%rd1];", "out-of-bounds", {},
    ),
    "two shuffles of different values from one unknown lane": Twins(
        lines(
            "mul.lo.u32 %r1, %tid_, HERE;",
            "shfl.sync.idx.b32 %r2, %tid_, %n, 31, -1; shfl.sync.idx.b32 %r3, %r1, %n, 31, -1;",
            thread(0, "sub.u32 %y, %r3, %r2; mul.lo.u32 %y, %y, 2048;", INDEX_BY_Y),
        ),
        "2", "1", "out-of-bounds", {},
    ),
    "a generic address that is off by a multiple of 2^32": Twins(
        lines(GENERIC, "mov.u32 %r1, HERE; mad.wide.u32 %rd1, %r1, 4, %rd1; st.u32 [%rd1+4], 1;"),
        "-1", "1", "out-of-bounds", {},
    ),
    "a rank that is 0 in its lowest byte": Twins(
        lines(
            WRITE,
            SYNC_CLUSTER,
            "mapa.shared::cluster.u32 %r1, %mine, HERE; ld.shared::cluster.u32 %y, [%r1];",
            SYNC_CLUSTER,
        ),
        "256", "1", "out-of-bounds", {"cluster": 2},
    ),
}  # fmt: skip

# The engine has no counterexample for these. The last field is a part of what it says instead.
UNPROVED = {
    "a semaphore that nobody frees": (
        thread(
            0,
            "HERE take: atom.global.add.u32 %x, [%flags], -1; setp.gt.s32 %p1, %x, 0; @%p1 bra done;",
            "red.global.add.u32 [%flags], 1; bra take; done:",
        ),
        "", "red.global.add.u32 [%flags], 1;", "bounded",
    ),
    "an order of the lanes of a reduction that is not the rising one": (
        lines(
            CLEAR,
            "xor.b32 %r1, %tid_, 1; mul.lo.u32 %r1, %r1, HERE;",
            when("%tid_", "lt", 2, "red.shared.inc.u32 [%data], %r1;"),
            SYNC,
            "ld.volatile.shared.u32 %y, [%data];",
            when("%y", "eq", 1, RACE),
        ),
        "5", "0", "but for 1 obligation",
    ),
    "shuffles from two lanes that take no part": (
        when(
            "%tid_", "lt", 16,
            "shfl.sync.down.b32 %r1, %n, 8, HERE, 0xffff; shfl.sync.down.b32 %r2, %n, 9, HERE, 0xffff;",
            thread(15, "sub.u32 %y, %r1, %r2;", INDEX_BY_Y),
        ),
        "31", "15", "but for 1 obligation",
    ),
    "lanes that come to a barrier in different iterations": (
        repeat(2, "and.b32 %r1, %tid_, HERE;", when("%r1", "eq", "%i", SYNC), WRITE), "1", "0", "divergence"
    ),
}  # fmt: skip

ASSUMED = {
    "indices into `.local`": (
        lines(
            ".local .align 4 .b8 table[16]; mov.u64 %rd1, table; mad.wide.u32 %rd2, %n, 4, %rd1;",
            WRITE,
            "st.local.u32 [%rd2+4], %tid_; ld.local.u32 %y, [%rd1];",
            KEEP,
        ),
        {},
    ),
    "meant for the allocation that it lands in": (with_tensor_memory(), BLACKWELL),
    "adds more than 0": (
        lines(
            CLEAR,
            "shr.u32 %r5, %n, 8;",
            thread(0, spin("st.shared.u32 [%data+8], 1; atom.shared.add.u32 %x, [%data], %r5;")),
        ),
        TWO_WARPS,
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_the_fault_is_found_and_its_twin_is_proved(name):
    TWINS[name].check()


@pytest.mark.parametrize("name", UNPROVED)
def test_a_fault_that_cannot_be_shown_still_prevents_the_proof(name):
    body, flawed, sound, said = UNPROVED[name]
    assert said in outcome(verify("fast", body.replace("HERE", flawed), **TWO_WARPS))
    assert outcome(verify("fast", body.replace("HERE", sound), **TWO_WARPS)) == "proved"


@pytest.mark.parametrize("text", ASSUMED)
def test_what_is_not_checked_is_printed(text):
    body, launch = ASSUMED[text]
    result = verify("fast", body, **launch)
    assert outcome(result) == "proved"
    assert any(text in assumption for assumption in result.assumptions)
    assert not any(text in assumption for assumption in verify("fast", WRITE).assumptions)
