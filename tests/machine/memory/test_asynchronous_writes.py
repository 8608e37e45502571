"""Faults of copies and tensor cores that look like accepted habits. None may be proved, and each twin must be."""

import pytest
from faults import WRITE, Fault
from kernels import (
    AFTER,
    BEFORE,
    BLACKWELL,
    COMMIT,
    MMA,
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
    repeat,
    set_up,
    thread,
    wait,
    wgmma,
    when,
    with_tensor_memory,
)

MULTICAST = bulk_load().replace("::bytes", "::bytes.multicast::cluster").replace("];", "], 3;")

TILE_LOAD = (
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%data], [%rd20, {0, %r1}], [%bars];"
)
TILE_STORE = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd20, {0, %r2}], [%data];"

FAULTS = {
    "a tile that another CTA loads before the first store": Fault(
        lines(
            set_up(1),
            "shl.b32 %r1, %cta, 2; xor.b32 %r2, %r1, HERE;",
            expect(0, 512),
            TILE_LOAD,
            wait(0),
            TILE_STORE,
            "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;",
        ),
        "4",
        "0",
        {"threads": 1, "grid": 8, "spec": '[[tensor_map]]\nparam = "3"\nbox = [32, 4]\nelement_bytes = 4\n'},
    ),
    "a wgmma that is one group too young": Fault(
        lines(
            fill(4096, 128),
            PROXY_FENCE,
            SYNC,
            wgmma(),
            wgmma(offset=2048),
            "wgmma.wait_group.sync.aligned HERE;",
            SYNC,
            fill(512, 128, 2048),
            "wgmma.wait_group.sync.aligned 0;",
        ),
        "1",
        "0",
        {"threads": 128},
    ),
    "another warpgroup's wgmma": Fault(
        lines(
            fill(2048, 256), PROXY_FENCE, SYNC, wgmma(), "wgmma.wait_group.sync.aligned 0;", "HERE", thread(0, WRITE)
        ),
        "",
        SYNC,
        {"threads": 256},
    ),
    "two lanes copy different bytes to one place": Fault(
        lines(
            set_up(1),
            thread(0, expect(0, 256)),
            SYNC,
            "mad.wide.u32 %buffer, %tid_, HERE, %buffer;",
            bulk_load(),
            wait(0),
        ),
        "128",
        "0",
        {"threads": 2},
    ),
    "the source of a multicast that only one receiver has": Fault(
        lines(
            set_up(1, sync=SYNC_CLUSTER),
            expect(0, 128),
            cta(0, MULTICAST),
            wait(0),
            "HERE",
            cta(1, "st.global.u32 [%buffer], 1;"),
            SYNC_CLUSTER,
        ),
        "",
        SYNC_CLUSTER,
        {"threads": 1, "cluster": 2},
    ),
    "a receiver of a multicast that does not wait": Fault(
        lines(set_up(1, sync=SYNC_CLUSTER), expect(0, 128), cta(0, MULTICAST), when("%cta", "lt", "HERE", wait(0))),
        "1",
        "2",
        {"threads": 1, "cluster": 2},
    ),
    "a global write and the thread's own bulk load": Fault(
        lines(set_up(1), "st.global.u32 [%buffer], 1;", "HERE", expect(0, 128), bulk_load(), wait(0)),
        "fence.proxy.async.shared::cta;",
        PROXY_FENCE,
        {"threads": 1},
    ),
    "bulk stores to one place in a loop": Fault(
        lines(
            fill(16, 1),
            PROXY_FENCE,
            repeat(
                "%n", bulk_store(16), "cp.async.bulk.wait_groupHERE 0;", fill(16, 1).replace("%tid_", "%i"), PROXY_FENCE
            ),
        ),
        ".read",
        "",
        {"threads": 1, "n": (0, 1 << 20)},
    ),
    "a second write by the same instruction after the fence": Fault(
        lines(
            repeat(2, WRITE, when("%i", "le", "HERE", PROXY_FENCE)),
            SYNC,
            thread(0, bulk_store(), "cp.async.bulk.wait_group 0;"),
        ),
        "0",
        "1",
        {},
    ),
    "a fence by the lanes that did not write": Fault(
        lines(
            WRITE,
            when("%tid_", "lt", "HERE", PROXY_FENCE),
            SYNC,
            thread(0, bulk_store(), "cp.async.bulk.wait_group 0;"),
        ),
        "31",
        "32",
        {},
    ),
    "one warp's operand for the whole wgmma": Fault(
        lines(
            when("%tid_", "lt", 32, fill(2048, 32)), PROXY_FENCE, "HERE", wgmma(), "wgmma.wait_group.sync.aligned 0;"
        ),
        SYNC_WARP,
        SYNC,
        {"threads": 128},
    ),
    "every lane issues tcgen05.mma": Fault(
        with_tensor_memory(
            fill(4096, 32),
            PROXY_FENCE,
            SYNC,
            when("%tid_", "lt", "HERE", MMA),
            SYNC_WARP,
            thread(0, COMMIT),
            wait(0),
            AFTER,
        ),
        "32",
        "1",
        BLACKWELL,
    ),
    "two lanes issue and commit one tcgen05.mma": Fault(
        with_tensor_memory(
            fill(4096, 32),
            PROXY_FENCE,
            SYNC,
            when(
                "%tid_",
                "lt",
                "HERE",
                MMA,
                COMMIT.replace("[%bars]", "[%r1]").replace("tcgen05", "mad.lo.u32 %r1, %tid_, 8, %bars; tcgen05"),
                "mine: mbarrier.try_wait.parity.shared.b64 %ok, [%r1], 0; @!%ok bra mine;",
            ),
            AFTER,
        ),
        "2",
        "1",
        BLACKWELL,
    ),
    "a commit by another lane": Fault(
        with_tensor_memory(
            fill(4096, 32), PROXY_FENCE, SYNC, thread(0, MMA), SYNC_WARP, thread("HERE", COMMIT), wait(0), AFTER
        ),
        "1",
        "0",
        BLACKWELL,
    ),
    "tcgen05.ld not waited for": Fault(
        with_tensor_memory(
            fill(4096, 32),
            PROXY_FENCE,
            SYNC,
            "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%y}, [%r20]; tcgen05.wait::HERE.sync.aligned;",
            BEFORE,
            SYNC,
            AFTER,
            thread(0, MMA, COMMIT),
            wait(0),
            AFTER,
        ),
        "st",
        "ld",
        BLACKWELL,
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_found(name):
    FAULTS[name].check_fault()


@pytest.mark.parametrize("name", FAULTS)
def test_the_twin_is_proved(name):
    FAULTS[name].check_twin()
