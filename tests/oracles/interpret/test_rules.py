"""Each rule of the interpreter, on a few lines of PTX and their near twin. `<<wrong|right>>` marks the difference."""

import re

import pytest
from interpreting import seen

INIT = "@%p0 mbarrier.init.shared.b64 [bar], 1; fence.mbarrier_init.release.cluster; bar.sync 0;\n"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;\n"
PEER = "xor.b32 %r4, %r3, 1; mapa.shared::cluster.u32 %r5, %r1, %r4; mapa.shared::cluster.u32 %r6, %r2, %r4;\n"
LOAD = "@%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%rd0], 16, [bar];\n"
EXPECT = "@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [bar], 16;\n"
STORE = "@%p0 cp.async.bulk.global.shared::cta.bulk_group [%rd0], [tile], 16; cp.async.bulk.commit_group;\n"
WRITE = "@%p1 st.shared.v2.u64 [tile], {%rd0, %rd0};\n"
FILL = "mad.lo.u32 %r4, %r0, 64, %r1; st.bulk.shared::cta [%r4], 64, 0;\n"
COPY = "@%p0 cp.async.cg.shared.global [tile], [%rd0], 16;\n"
DESCRIPTOR = f"shr.u32 %r5, %r1, 4; cvt.u64.u32 %rd2, %r5; or.b64 %rd2, %rd2, {8 << 16 | 16 << 32};\n"
WGMMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%f0, %f1, %f2, %f3}, %rd2, %rd2, 0, 1, 1, 0, 0;\n"
WGMMA += "wgmma.commit_group.sync.aligned;\n"
ALLOC = (
    "@%p2 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [slot], 32;bar.sync 0; ld.shared.u32 %r7, [slot];\n"
)
FREE = "@%p2 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r7, 32;\n"
TMEM_STORE = "@%p2 tcgen05.st.sync.aligned.32x32b.x1.b32 [%r7], {%r0};\n"
MMA = f"@%p3 tcgen05.mma.cta_group::1.kind::f16 [%r7], %rd2, %rd2, {8 << 24 | 2 << 17}, %p0;\n"
COMMIT = "@%p3 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [bar];\n"
MAP = {"spec": '[[tensor_map]]\nparam = "2"\nbox = [8, 1]\nelement_bytes = 2\nswizzle = 0'}
PAIR, GRID, GROUP = {"ctas": 2, "cluster": 2}, {"ctas": 2, "threads": 1}, {"threads": 128}


def message(release, acquire):
    spin = "again: ld.relaxed.gpu.u32 %r9, [%rd1]; setp.eq.u32 %p8, %r9, 0; @%p8 bra again;"
    writer = f"@%p4 bra read; st.global.u32 [%rd0], 1;\n{release} st.relaxed.gpu.u32 [%rd1], 1; ret;\n"
    return f"{writer}read: {spin}\n{acquire} ld.global.u32 %r8, [%rd0];"


LOCK = """again: atom.<<relaxed|acquire>>.gpu.cas.b32 %r9, [%rd1], 0, 1; setp.ne.u32 %p8, %r9, 0; @%p8 bra again;
st.global.u32 [%rd0], %r3; atom.release.gpu.exch.b32 %r9, [%rd1], 0;"""

# name: (what the wrong form shows, PTX, launch)
RULES = {
    "barrier orders": ("data-race", WRITE + "<<|bar.sync 0;>> @%p0 st.shared.u32 [tile], 1;", {}),
    "shuffle orders nothing": (
        "data-race",
        "@%p0 st.shared.u32 [tile], 1; <<shfl.sync.idx.b32 %r4, %r0, 0, 31, -1|bar.warp.sync -1>>;\n"
        "@%p5 ld.shared.u32 %r5, [tile];",
        {},
    ),
    "arrive does not acquire": (
        "data-race",
        "@%p2 bra first; st.shared.u32 [tile], 2; bar.arrive 1, 64; ret;\n"
        "first: bar.<<arrive|sync>> 1, 64; st.shared.u32 [tile], 1;",
        {},
    ),
    "equal writes": ("data-race", "st.shared.u32 [tile], <<%r0|7>>;", {}),
    "generic address": (
        "data-race",
        "cvta.shared.u64 %rd2, tile; " + WRITE + "<<|bar.sync 0;>> @%p0 st.u8 [%rd2], 9;",
        {},
    ),
    "local memory keeps an address": (
        "misaligned",
        ".local .align 8 .b8 frame[8]; st.local.u32 [frame+4], <<2|4>>; cvta.local.u64 %rd2, frame;\n"
        "ld.u32 %r4, [%rd2+4]; add.u32 %r4, %r4, %r1; st.shared.u32 [%r4], 0;",
        {},
    ),
    "a float decides": (
        "misaligned",
        "cvt.rn.f32.u32 %f0, %r0; fma.rn.f32 %f0, %f0, 0f3F000000, 0f3F800000;\n"
        "setp.gt.f32 %p8, %f0, <<32.0|32.5>>; @%p8 st.shared.u32 [tile+1], 0;",
        {},
    ),
    "stays in its variable": ("out-of-bounds", "st.shared.u32 [%r1+<<8192|8188>>], 0;", {}),
    "stays in its buffer": ("out-of-bounds", "ld.global.u32 %r4, [%rd0+<<1024|1020>>];", {}),
    "unwritten bytes": (
        "uninitialized",
        "st.shared.u32 [tile], 0; bar.sync 0; ld.shared.<<u64|u32>> %rd2, [tile]; @%p0 st.global.u64 [%rd0], %rd2;",
        {},
    ),
    "unused element": (
        "uninitialized",
        "st.shared.u32 [tile], 0; bar.sync 0; ld.shared.v2.u32 {%r4, %r5}, [tile];"
        "@%p0 st.global.u32 [%rd0], <<%r5|%r4>>;",
        {},
    ),
    "non-coherent load": (
        "data-race",
        "@%p0 st.global.u32 [%rd0], 1; bar.sync 0; ld.global<<.nc|>>.u32 %r4, [%rd0];",
        {},
    ),
    "release fence": ("scope-race", message("fence.acq_rel.<<cta|gpu>>;", "fence.acq_rel.gpu;"), GRID),
    "acquire fence": ("scope-race", message("membar.gl;", "fence.<<release|acquire>>.gpu;"), GRID),
    "order of two fence.sc": (
        "scope-race",
        "@%p3 st.global.u32 [%rd0], 1; @%p3 fence.sc.gpu; @%p3 bra pass; mad.wide.u32 %rd1, %r3, 4, %rd1;"
        "setp.eq.u32 %p7, %r3, 2; again: @%p7 ld.relaxed.gpu.u32 %r9, [%rd1+-4];"
        "@!%p7 ld.<<relaxed|acquire>>.gpu.u32 %r9, [%rd1+-4]; setp.eq.u32 %p8, %r9, 0; @%p8 bra again;"
        "@%p7 fence.sc.gpu; @%p7 ld.global.u32 %r8, [%rd0]; pass: st.relaxed.gpu.u32 [%rd1], 1;",
        {"ctas": 3, "threads": 1},
    ),
    "only atomics continue another's release": (
        "scope-race",
        "@%p3 st.global.u32 [%rd0], 1; @%p3 st.release.gpu.u32 [%rd1], 1; @%p3 ret; setp.eq.u32 %p7, %r3, 1;"
        "selp.u32 %r4, 1, 7, %p7; again: ld.relaxed.gpu.u32 %r9, [%rd1]; setp.ne.u32 %p8, %r9, %r4; @%p8 bra again;"
        "@%p7 red.gpu.add.u32 [%rd1], 1; @%p7 <<st.relaxed.gpu|red.gpu.max>>.u32 [%rd1], 7; @%p7 ret;"
        "fence.acquire.gpu; ld.global.u32 %r8, [%rd0];",
        {"ctas": 3, "threads": 1},
    ),
    "a store continues its own release": (
        "scope-race",
        message("st.release.gpu.u32 [%rd1+<<4|0>>], 0;", "fence.acquire.gpu;"),
        GRID,
    ),
    "two stores of one source": (
        "data-race",
        WRITE + "fence.proxy.async; bar.sync 0;" + STORE + "cp.async.bulk.wait_group.read 0;"
        "<<@%p0 st.shared.u32 [tile], 3; fence.proxy.async;|>>" + STORE + "cp.async.bulk.wait_group 0;",
        {},
    ),
    "observed through atomics": (
        "scope-race",
        "atom.<<cta|gpu>>.inc.u32 %r4, [%rd1], 9; setp.eq.u32 %p8, %r4, 2; @%p8 st.global.u32 [%rd1], 0;",
        {"ctas": 3, "threads": 1},
    ),
    "scopes hold each other": ("scope-race", "red.<<cta|gpu>>.global.add.u32 [%rd1], 1;", GRID),
    "observed write": (
        "scope-race",
        "@%p4 bra read; st.relaxed.<<cta|gpu>>.u32 [%rd1], 1; ret;\nread: ld.relaxed.gpu.u32 %r9, [%rd1];"
        "setp.eq.u32 %p8, %r9, 0; @%p8 bra read; st.global.u32 [%rd1], 2;",
        GRID,
    ),
    "spin that never ends": ("deadlock", message("<<ret|membar.gl>>;", "membar.gl;"), GRID),
    "lock": ("cas-spin-without-acquire", LOCK, GRID),
    "volatile exchange": (
        "volatile-lane-exchange",
        "@%p0 st.volatile.shared.u32 [tile], 1; <<|bar.warp.sync -1;>> @%p5 ld.volatile.shared.u32 %r4, [tile];",
        {},
    ),
    "proxy fence's space": (
        "proxy-race",
        WRITE + "fence.proxy.async<<.global|>>; bar.sync 0;" + STORE + "cp.async.bulk.wait_group 0;",
        {},
    ),
    "proxy fence for global": (
        "proxy-race",
        "@%p0 st.global.u32 [%rd0], 1; fence.proxy.async.<<shared::cta|global>>;" + INIT + EXPECT + LOAD + "WAIT(0)",
        {},
    ),
    "wait for reads only": (
        "data-race",
        WRITE
        + "fence.proxy.async; bar.sync 0;"
        + STORE
        + "cp.async.bulk.wait_group<<.read|>> 0; @%p0 ld.u32 %r4, [%rd0];",
        {},
    ),
    "exit during a store": (
        "exit-with-copy-in-flight",
        WRITE + "fence.proxy.async; bar.sync 0;" + STORE + "cp.async.bulk.wait_group.read <<1|0>>;",
        {},
    ),
    "exit during a load": ("early-exit", INIT + EXPECT + LOAD + "<<|WAIT(0)>>", {}),
    "completion publishes its own accesses": (
        "data-race",
        INIT + EXPECT + "@%p0 st.shared.u32 [slot], 1;" + LOAD + "WAIT(0) ld.shared.u32 %r4, [<<slot|tile>>];",
        {},
    ),
    "uncommitted copy": (
        "data-race",
        COPY + "cp.async.<<wait_group 0|wait_all>>; @%p0 ld.shared.u32 %r4, [tile]; cp.async.wait_all;",
        {},
    ),
    "copy arrives": (
        "deadlock",
        INIT + COPY + "@%p0 cp.async.mbarrier.arrive<<|.noinc>>.shared.b64 [bar]; WAIT(0) ld.shared.u32 %r4, [tile];",
        {},
    ),
    "source size": (
        "out-of-bounds",
        "@%p0 cp.async.ca.shared.global [tile], [%rd0], 4, <<8|2>>; cp.async.wait_all;",
        {},
    ),
    "skipped copy": (
        "read-of-skipped-cp-async",
        "@<<%p4|%p0>> cp.async.ca.shared.global [tile], [%rd0], 4; cp.async.wait_all; @%p0 ld.shared.u32 %r4, [tile];",
        {},
    ),
    "relaxed wait": (
        "scope-race",
        INIT + WRITE + "@%p1 mbarrier.arrive.shared.b64 _, [bar]; WAIT(0, .relaxed.cta) <<|fence.acquire.cta;>>"
        "ld.shared.u32 %r4, [tile];",
        {},
    ),
    "expect before the arrival": (
        "tx-mismatch",
        INIT
        + "@%p0 mbarrier.expect_tx.shared.b64 [bar], 16; <<|bar.sync 0;>>"
        + LOAD
        + "@%p1 mbarrier.arrive.shared.b64 _, [bar]; WAIT(0)",
        {},
    ),
    "token": (
        "phase-race",
        INIT + "@!%p0 ret; mbarrier.arrive.shared.b64 %rd2, [bar]; WAIT(0) mbarrier.arrive.shared.b64 %rd3, [bar];"
        "mbarrier.test_wait.shared.b64 %p8, [bar], <<%rd2|%rd3>>;",
        {},
    ),
    "dropped arrival": (
        "arrival-mismatch",
        "@!%p0 ret; mbarrier.init.shared.b64 [bar], 2; mbarrier.arrive<<|_drop>>.shared.b64 _, [bar];"
        "mbarrier.arrive.shared.b64 _, [bar]; WAIT(0) mbarrier.arrive.shared.b64 _, [bar]; WAIT(1)",
        {},
    ),
    "unobserved phase": (
        "phase-never-observed",
        INIT + "@!%p0 ret; mbarrier.arrive.shared.b64 _, [bar]; <<|WAIT(0)>> mbarrier.arrive.shared.b64 _, [bar];",
        {},
    ),
    "spin that counts": (
        "deadlock",
        INIT
        + "<<|@%p1 mbarrier.arrive.shared.b64 _, [bar];>> again: mbarrier.try_wait.parity.shared.b64 %p8, [bar], 0;"
        "@%p8 ret; add.u32 %r9, %r9, 1; setp.lt.u32 %p8, %r9, 10; @%p8 bra again; trap;",
        {},
    ),
    "inval while in use": (
        "barrier-init",
        INIT + "@%p1 mbarrier.arrive.shared.b64 _, [bar]; <<|bar.sync 0;>> @%p0 mbarrier.inval.shared.b64 [bar];",
        {},
    ),
    "idle barrier": (
        "idle-barrier-reused",
        INIT + "<<|@%p0 mbarrier.inval.shared.b64 [bar];>> @%p0 st.shared.u64 [bar], 0;",
        {},
    ),
    "barrier's number": ("out-of-bounds", "bar.sync <<16|15>>;", {}),
    "barrier's count": ("arrival-mismatch", "bar.sync 1, <<48|64>>;", {}),
    "barrier reduces": (
        "misaligned",
        "bar.red.popc.u32 %r4, 0, <<%p1|%p2>>; add.u32 %r4, %r4, %r1; st.shared.u32 [%r4], 0;",
        {},
    ),
    "aligned barrier": (
        "divergence",
        "@%p0 bra other; <<bar|barrier>>.sync 0; ret; other: <<bar|barrier>>.sync 0;",
        {},
    ),
    "masks differ": ("divergence", "selp.b32 %r4, <<3|-1>>, -1, %p0; bar.warp.sync %r4;", {}),
    "peer has started": (
        "data-race",
        PEER + f"<<|{CLUSTER_SYNC}>> @%p0 st.shared::cluster.u32 [%r5], 1;" + CLUSTER_SYNC,
        PAIR,
    ),
    "peer's window": (
        "out-of-bounds",
        PEER + CLUSTER_SYNC + "st.shared<<|::cluster>>.u32 [%r5], 1;" + CLUSTER_SYNC,
        PAIR,
    ),
    "remote write needs cluster scope": (
        "scope-race",
        INIT + PEER + CLUSTER_SYNC + "@%p0 st.shared::cluster.u32 [%r5], 1;"
        "@%p0 mbarrier.arrive.release.<<cta|cluster>>.shared::cluster.b64 _, [%r6];"
        "WAIT(0, .acquire.cluster) ld.shared.u32 %r8, [tile];" + CLUSTER_SYNC,
        PAIR,
    ),
    "restricted release": (
        "scope-race",
        PEER + CLUSTER_SYNC + "@%p0 st.shared::cluster.u32 [<<%r5|%r1>>], 1;"
        "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
        "ld.shared.u32 %r8, [tile];",
        PAIR,
    ),
    "st.async": (
        "tx-mismatch",
        INIT + PEER + CLUSTER_SYNC + EXPECT + "@%p0 st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
        "<<.b64 [%r5], %rd0|.v2.b64 [%r5], {%rd0, %rd0}>>, [%r6]; WAIT(0) ld.shared.u32 %r8, [tile];",
        PAIR,
    ),
    "multicast": (
        "tx-mismatch",
        INIT + CLUSTER_SYNC + EXPECT + "@%p3 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [tile], [%rd0], 16, [bar], <<1|3>>; WAIT(0)",
        PAIR,
    ),
    "try_cancel": (
        "early-exit",
        INIT + CLUSTER_SYNC + EXPECT + "@%p3 clusterlaunchcontrol.try_cancel.async.shared::cta"
        ".mbarrier::complete_tx::bytes.multicast::cluster::all.b128 [slot], [bar]; <<@!%p3 ret;|>> WAIT(0)",
        PAIR,
    ),
    "negative coordinate": (
        "out-of-bounds",
        WRITE + "fence.proxy.async; bar.sync 0; mov.u64 %rd2, map; cvta.param.u64 %rd2, %rd2; mov.u32 %r4, <<-1|1>>;"
        "@%p0 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd2, {%r3, %r4}], [tile];"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;",
        MAP,
    ),
    "wgmma reads until its wait": (
        "data-race",
        FILL + "fence.proxy.async; bar.sync 0;" + DESCRIPTOR + WGMMA + "wgmma.wait_group.sync.aligned <<1|0>>;"
        "bar.sync 0;" + WRITE + "wgmma.wait_group.sync.aligned 0;",
        GROUP,
    ),
    "wgmma needs four warps": (
        "divergence",
        FILL
        + "fence.proxy.async; bar.sync 0; <<@%p2 ret;|>>"
        + DESCRIPTOR
        + WGMMA
        + "wgmma.wait_group.sync.aligned 0;",
        GROUP,
    ),
    "tensor memory is freed": ("early-exit", ALLOC + f"<<|{FREE}>>", {}),
    "tensor memory's lanes": (
        "tensor-memory-lane-zero",
        ALLOC + TMEM_STORE.replace("@%p2", "@<<!|>>%p2") + "tcgen05.wait::st.sync.aligned; bar.sync 0;" + FREE,
        {},
    ),
    "tcgen05.st completes": ("data-race", ALLOC + TMEM_STORE + "tcgen05.wait::<<ld|st>>.sync.aligned;" + FREE, {}),
    "a pair reads both tiles": (
        "proxy-race",
        (INIT + ALLOC + FILL + "<<@%p3 |>>fence.proxy.async;" + CLUSTER_SYNC + DESCRIPTOR + MMA).replace(
            "group::1", "group::2"
        )
        + "@%p3 tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [bar], 3;"
        + "WAIT(0)"
        + FREE.replace("group::1", "group::2"),
        {**PAIR, **GROUP},
    ),
}

# Habits that only `strict` refuses, and their twins that it accepts.
PRODUCT = INIT + ALLOC + FILL + "fence.proxy.async; bar.sync 0;" + DESCRIPTOR + MMA + COMMIT + "WAIT(0)"
AFTER = "tcgen05.fence::after_thread_sync;"
HABITS = {
    "tcgen05 fences": ("data-race", PRODUCT + f"<<|{AFTER}>>" + FREE, GROUP),
    "overwrite after tcgen05": ("proxy-race", PRODUCT + AFTER + "<<|fence.proxy.async;>>" + WRITE + FREE, GROUP),
    "one wait for the warpgroup": (
        "data-race",
        FILL
        + "fence.proxy.async; bar.sync 0;"
        + DESCRIPTOR
        + WGMMA
        + "wgmma.wait_group.sync.aligned 0; <<|bar.sync 0;>>"
        + WRITE,
        GROUP,
    ),
    "remote arrival": (
        "scope-race",
        INIT + PEER + CLUSTER_SYNC + "@%p0 st.shared.u32 [tile], 1;"
        "@%p0 mbarrier.arrive.release.<<cta|cluster>>.shared::cluster.b64 _, [%r6];"
        "WAIT(0, .acquire.cluster) ld.shared::cluster.u32 %r8, [%r5];" + CLUSTER_SYNC,
        PAIR,
    ),
    "equal writes": ("data-race", "<<|@%p0>> st.shared.u32 [tile], 7;", {}),
}


def variants(body):
    return [re.sub(r"<<(.*?)\|(.*?)>>", rf"\{side}", body, flags=re.S) for side in (1, 2)]


@pytest.mark.parametrize("name", RULES)
def test_rule(name):
    expected, body, launch = RULES[name]
    wrong, right = variants(body)
    assert expected in seen(wrong, **launch)
    assert seen(right, **launch) == set()


@pytest.mark.parametrize("name", HABITS)
def test_habit(name):
    expected, body, launch = HABITS[name]
    habit, careful = variants(body)
    assert seen(habit, **launch) == set()
    assert seen(habit, "strict", **launch) == {expected}
    assert seen(careful, "strict", **launch) == set()
