"""Faults of waits, flags and fences that one schedule would not show. None may be proved, and each twin must be."""

import pytest
from faults import FEW, READ_OTHER, TRY, WRITE, Fault, race_if
from kernels import (
    PROXY_FENCE,
    SYNC,
    SYNC_WARP,
    arrive,
    bulk_load,
    bulk_store,
    cta,
    expect,
    fill,
    lines,
    repeat,
    set_up,
    spin,
    thread,
    wait,
    when,
)


def handed_over(*waiting):
    return lines(
        set_up(32, 32), when("%tid_", "lt", 32, WRITE, arrive(0)), when("%tid_", "ge", 32, *waiting, READ_OTHER)
    )


FAULTS = {
    "a wait that gives up": Fault(
        handed_over(
            "mov.u32 %j, 0; again:",
            TRY,
            "@%p1 bra done; add.u32 %j, %j, 1; setp.lt.u32 %p2, %j, 3; @%p2 bra again; HERE done:",
        ),
        "",
        "trap;",
        FEW,
    ),
    "an early try of another barrier": Fault(
        handed_over(TRY.replace("[%bars], 0", "HERE"), "@%p1 bra done;", wait(0), "done:"),
        "[%bars+8], 1",
        "[%bars], 0",
        FEW,
    ),
    "an early try of another parity": Fault(
        handed_over(TRY.replace("0;", "HERE;"), "@%p1 bra done;", wait(0), "done:"), "1", "0", FEW
    ),
    "an early try that is relaxed": Fault(
        handed_over(TRY.replace("parity", "parity.HERE.cta"), "@%p1 bra done;", wait(0), "done:"),
        "relaxed",
        "acquire",
        FEW,
    ),
    "an early try used twice": Fault(
        lines(
            set_up(1),
            TRY.replace("0;", "1;"),
            SYNC,
            "@%p1 bra first;",
            wait(0, 1),
            "first:",
            SYNC,
            thread(0, WRITE, arrive(0)),
            "HERE",
            wait(0, 0),
            "second:",
            "ld.shared.u32 %y, [%data];",
        ),
        "@%p1 bra second;",
        "",
        FEW,
    ),
    "lanes that see a flag at different times": Fault(
        lines(
            cta(0, thread(0, "st.relaxed.gpu.global.u32 [%flags], 1;")),
            "ld.relaxed.gpu.global.u32 %y, [%flags]; HERE",
            when("%y", "eq", 0, SYNC, "ret;"),
            SYNC,
        ),
        "",
        "shfl.sync.idx.b32 %y, %y, 0, 31, -1;",
        {"threads": 32, "grid": 2},
    ),
    "warps that see a flag at different times": Fault(
        lines(
            cta(0, thread(0, "st.relaxed.gpu.global.u32 [%flags+HERE], 1;")),
            "ld.relaxed.gpu.global.u32 %y, [%flags]; shfl.sync.idx.b32 %y, %y, 0, 31, -1;",
            when("%y", "eq", 0, "bar.sync 1, 64;"),
        ),
        "0",
        "4",
        {"threads": 64, "grid": 2},
    ),
    "a store that ends a release sequence": Fault(
        lines(
            cta(0, "st.global.u32 [%buffer], 1; st.release.gpu.global.u32 [%flags], 1;"),
            cta(
                1, spin("ld.relaxed.gpu.global.u32 %x, [%flags];"), "red.relaxed.gpu.global.add.u32 [%flags], 1; HERE;"
            ),
            cta(2, spin("ld.acquire.gpu.global.u32 %x, [%flags];", "ne", 7), "st.global.u32 [%buffer], 2;"),
        ),
        "st.relaxed.gpu.global.u32 [%flags], 7",
        "red.relaxed.gpu.global.add.u32 [%flags], 5",
        {"threads": 1, "grid": 3},
    ),
    "a release that comes too early for the second write": Fault(
        lines(
            cta(
                0,
                lines(
                    "st.release.gpu.global.u32 [%flags], 1; st.global.u32 [%buffer], 1;",
                    "st.HERE.gpu.global.u32 [%flags], 2;",
                ),
            ),
            cta(1, spin("ld.acquire.gpu.global.u32 %x, [%flags];", "ne", 2), "st.global.u32 [%buffer], 2;"),
        ),
        "relaxed",
        "release",
        {"threads": 1, "grid": 2},
    ),
    "red acquires nothing": Fault(
        lines(
            cta(
                0,
                lines(
                    "st.global.u32 [%buffer], 1; st.release.gpu.global.u32 [%flags], 1;",
                    "st.relaxed.gpu.global.u32 [%flags+4], 1;",
                ),
            ),
            cta(1, spin("ld.relaxed.gpu.global.u32 %x, [%flags];"), "HERE [%flags], 1;", "st.global.u32 [%buffer], 2;"),
        ),
        "red.release.gpu.global.add.u32",
        "atom.acquire.gpu.global.add.u32 %y,",
        {"threads": 1, "grid": 2},
    ),
    "one lane's fence serves no other": Fault(
        lines(
            cta(0, "st.global.u32 [%own], 1; HERE", thread(0, "membar.gl; st.relaxed.gpu.global.u32 [%flags], 1;")),
            cta(1, spin("ld.acquire.gpu.global.u32 %x, [%flags];"), "st.global.u32 [%own], 2;"),
        ),
        "membar.gl;",
        "bar.warp.sync -1;",
        {"threads": 2, "grid": 2},
    ),
    "atomics of CTA scope in two CTAs": Fault(
        "red.relaxed.HERE.global.add.u32 [%flags], 1;", "cta", "gpu", {"grid": None}
    ),
    "a poll of a barrier that is being invalidated": Fault(
        lines(set_up(1), thread(32, TRY, "@%p1 " + WRITE), "HERE", thread(0, "mbarrier.inval.shared.b64 [%bars];")),
        "",
        SYNC,
        FEW,
    ),
    "a token that a loop keeps too long": Fault(
        lines(
            set_up(1),
            "mbarrier.arrive.shared.b64 %token, [%bars];",
            repeat(
                "%n",
                "again: mbarrier.try_wait.shared.b64 %ok, [%bars], %token; @!%ok bra again;",
                "mbarrier.arrive.shared.b64 %rd1, [%bars];",
                "setp.HERE.u32 %p1, %i, 0; selp.b64 %token, %rd1, %token, %p1;",
                "once: mbarrier.try_wait.shared.b64 %ok, [%bars], %rd1; @!%ok bra once;",
                "mbarrier.arrive.shared.b64 %rd1, [%bars]; selp.b64 %token, %rd1, %token, %p1;",
            ),
        ),
        "lo",
        "hs",
        {"threads": 1, "n": (0, 1 << 20)},
    ),
    "an expect_tx that only its own copy follows": Fault(
        lines(
            set_up(1),
            thread(0, "mbarrier.expect_tx.shared.b64 [%bars], 128;", bulk_load()),
            "HERE",
            thread(32, arrive(0)),
            thread(0, wait(0)),
        ),
        "",
        SYNC,
        FEW,
    ),
    "an expect_tx after the last arrival": Fault(
        lines(set_up(1), expect(0, 128), "HERE", bulk_load(offset=128), wait(0)),
        lines(bulk_load(), "mbarrier.expect_tx.shared.b64 [%bars], 128;"),
        lines("mbarrier.expect_tx.shared.b64 [%bars], 128;", bulk_load()),
        {"threads": 1},
    ),
    "an expect_tx that another thread's copy can overtake": Fault(
        lines(
            set_up(1),
            thread(0, expect(0, 128)),
            SYNC,
            thread(0, "mbarrier.expect_tx.shared.b64 [%bars], 128;", bulk_load()),
            "HERE",
            thread(32, bulk_load(offset=128)),
            wait(0),
        ),
        "",
        SYNC,
        FEW,
    ),
    "two loads of different sources to the same bytes": Fault(
        lines(set_up(1), expect(0, 256), bulk_load(), bulk_load().replace("[%buffer]", "[%buffer+HERE]"), wait(0)),
        "128",
        "0",
        {"threads": 1},
    ),
    "two stores of a source that changed between them": Fault(
        lines(
            fill(128, 1),
            PROXY_FENCE,
            bulk_store(),
            "HERE",
            bulk_store(),
            "cp.async.bulk.wait_group 0;",
        ),
        lines("cp.async.bulk.wait_group.read 0; st.shared.u32 [%data], 7;", PROXY_FENCE),
        "",
        {"threads": 1},
    ),
    "two fence.sc with only relaxed flags between them": Fault(
        lines(
            cta(0, "st.global.u32 [%buffer], 1; fence.sc.gpu; st.relaxed.gpu.global.u32 [%flags], 1;"),
            cta(1, spin("ld.HERE.gpu.global.u32 %x, [%flags];"), "st.relaxed.gpu.global.u32 [%flags+4], 1;"),
            cta(2, spin("ld.relaxed.gpu.global.u32 %x, [%flags+4];"), "fence.sc.gpu; st.global.u32 [%buffer], 2;"),
        ),
        "relaxed",
        "acquire",
        {"threads": 1, "grid": 3},
        shown=False,
    ),
    "a volatile read that can overtake the first write": Fault(
        lines(
            thread(0, "st.volatile.shared.u32 [%data], 7;"),
            "HERE ld.volatile.shared.u32 %y, [%data]; st.global.u32 [%own], %y;",
        ),
        SYNC_WARP,
        SYNC,
        FEW,
    ),
    "a count that can start before it is cleared": Fault(
        lines(
            when("%tid_", "HERE", 0, "st.relaxed.cta.shared.u32 [%data], 0;"),
            "red.relaxed.cta.shared.add.u32 [%data], 1;",
        ),
        "eq",
        "ge",
        FEW,
    ),
    "a token three phases old": Fault(
        lines(
            set_up(1),
            "mbarrier.arrive.shared.b64 %token, [%bars];",
            wait(0),
            "HERE",
            "stale: mbarrier.try_wait.shared.b64 %ok, [%bars], %token; @!%ok bra stale;",
        ),
        lines(arrive(0), wait(0, 1), arrive(0), wait(0)),
        "",
        {"threads": 1},
    ),
    "a restricted fence and global memory": Fault(
        lines(
            cta(0, "st.global.u32 [%buffer], 1;"),
            "HERE barrier.cluster.arrive.relaxed; barrier.cluster.wait;",
            cta(1, "st.global.u32 [%buffer], 2;"),
        ),
        "fence.release.sync_restrict::shared::cta.cluster;",
        "fence.release.cluster;",
        {"threads": 1, "cluster": 2},
    ),
    "an init fence and data": Fault(
        lines(
            WRITE,
            "HERE barrier.cluster.arrive.relaxed; barrier.cluster.wait;",
            READ_OTHER.replace("st.global.u32 [%own], %y;", ""),
        ),
        "fence.mbarrier_init.release.cluster;",
        "fence.acq_rel.cluster;",
        {"threads": 64, "cluster": 2},
    ),
    "a write between a fence and a relaxed arrival": Fault(
        lines(
            set_up(32),
            when("%tid_", "lt", 32, WRITE, "fence.acq_rel.cta;", "HERE", arrive(0, ".relaxed.cta")),
            when("%tid_", "ge", 32, wait(0), READ_OTHER),
        ),
        WRITE,
        "",
        FEW,
    ),
    "a round of arrivals only": Fault(lines("bar.arrive 1, 64;", "HERE", "bar.arrive 1, 64;"), "", SYNC, FEW),
    "a lock in shared memory": Fault(
        lines(
            thread(0, "st.shared.u32 [%data], 0; st.shared.u32 [%data+4], 0;"),
            SYNC,
            "and.b32 %j, %tid_, 31;",
            when(
                "%j",
                "eq",
                0,
                repeat(
                    "%n",
                    spin("atom.acquire.cta.shared.cas.b32 %x, [%data], 0, 1;", "ne"),
                    "st.shared.u32 [%data+4], %tid_; st.HERE.cta.shared.u32 [%data], 0;",
                ),
            ),
        ),
        "relaxed",
        "release",
        {"threads": 64, "n": (0, 2)},
    ),
    "a grid barrier whose counter is reset too soon": Fault(
        lines(
            "red.release.gpu.global.add.u32 [%flags], 1;",
            spin("ld.acquire.gpu.global.u32 %x, [%flags];", "lt", 2),
            cta(0, "st.relaxed.gpu.global.u32 [%flags+HERE], 0;"),
        ),
        "0",
        "4",
        {"threads": 1, "grid": 2},
    ),
    "two flags that are read in the wrong order": Fault(
        lines(
            cta(0, thread(0, "st.relaxed.gpu.global.u32 [%flags], 1; st.HERE.gpu.global.u32 [%flags+4], 1;")),
            cta(
                1,
                spin("ld.acquire.gpu.global.u32 %x, [%flags+4];"),
                "ld.relaxed.gpu.global.u32 %y, [%flags];",
                race_if("%y", "eq", 0),
            ),
        ),
        "relaxed",
        "release",
        {"threads": 2, "grid": 2},
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_found(name):
    FAULTS[name].check_fault()


@pytest.mark.parametrize("name", FAULTS)
def test_the_twin_is_proved(name):
    FAULTS[name].check_twin()
