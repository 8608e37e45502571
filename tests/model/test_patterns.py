"""Each contested pattern, as a kernel that both models judge by their ruling, and a near twin that both prove."""

from typing import NamedTuple

import pytest
from kernels import (
    AFTER,
    BLACKWELL,
    COMMIT,
    INIT_FENCE,
    MMA,
    PROXY_FENCE,
    SYNC,
    SYNC_CLUSTER,
    SYNC_WARP,
    arrive,
    bulk_load,
    bulk_store,
    cta,
    expect,
    fill,
    init,
    lines,
    outcome,
    set_up,
    spin,
    thread,
    verify,
    wait,
    wgmma,
    when,
    with_tensor_memory,
)

from fenceproof.model import load_model


class Pattern(NamedTuple):
    kind: str
    body: str  # the twin has the second of `change` in place of HERE, the pattern the first
    change: tuple[str, str]
    launch: dict
    exact: bool = True  # the exact engine knows its instructions


READ = "ld.shared.u32 %y, [%mine]; st.global.u32 [%own+4096], %y;"
CP_ASYNC = "cp.async.ca.shared.global [%mine], [%own], 4;"
WGMMA_WAIT = "wgmma.wait_group.sync.aligned 0;"
FROM_OUTSIDE = lines(spin("ld.HERE.global.u32 %x, [%rd20];"), "ld.global.u32 %y, [%own]; st.shared.u32 [%mine], %y;")
TO_PEERS = lines(
    "ld.global.nc.v2.u64 {%rd1, %rd2}, [%buffer]; mad.wide.u32 %rd3, %tid_, 4, %rd1; st.global.u32 [%rd3], %tid_;",
    SYNC,
    thread(0, "st.HERE.global.u32 [%rd2], 1;", spin("ld.acquire.sys.global.u32 %x, [%rd2+4];")),
    SYNC,
    "ld.global.u32 %y, [%rd3+4096]; st.shared.u32 [%mine], %y;",
)
PUBLISH = "st.release.gpu.global.u32 [%flags], 1;"
AWAIT = spin("ld.acquire.gpu.global.u32 %x, [%flags];")


def loaded(barrier=0, size=128, **options):
    return lines(expect(barrier, size), bulk_load(barrier, size, **options), wait(barrier))


def refill(size, *consumer):
    """Thread 128 overwrites the start of `data` once barrier 0 lets it."""
    return lines(when("%tid_", "lt", 128, *consumer), thread(128, wait(0), loaded(1, size)))


PATTERNS = {
    "read-feeds-wgmma": Pattern(
        "proxy-race",
        lines(
            when("%tid_", "lt", 128, fill(512, 128), fill(512, 128, 1024), PROXY_FENCE),
            set_up(128, 1),
            refill(
                512, "ld.shared.u32 %r0, [%mine];", wgmma("{%r0, %r0, %r0, %r0}", 1024), WGMMA_WAIT, "HERE", arrive(0)
            ),
        ),
        ("", PROXY_FENCE),
        {"threads": 160},
        exact=False,
    ),
    "readers-met-before-release": Pattern(
        "proxy-race",
        lines(
            fill(512, 160),
            PROXY_FENCE,
            set_up(1, 1),
            refill(512, READ, "HERE", "bar.sync 1, 128;", thread(0, arrive(0))),
        ),
        ("", PROXY_FENCE),
        {"threads": 160},
    ),
    "copy-over-control-slot": Pattern(
        "proxy-race",
        with_tensor_memory("HERE", SYNC, thread(0, loaded(offset=4096))),
        ("", PROXY_FENCE),
        BLACKWELL,
        exact=False,
    ),
    "cp-async-mbarrier-unfenced": Pattern(
        "proxy-race",
        lines(
            set_up(128),
            CP_ASYNC,
            "cp.async.mbarrier.arrive.noinc.shared.b64 [%bars];",
            wait(0),
            "HERE",
            wgmma("{%r0, %r0, %r0, %r0}"),
            WGMMA_WAIT,
        ),
        ("", PROXY_FENCE),
        {"threads": 128},
        exact=False,
    ),
    "init-unfenced-cluster-copy": Pattern(
        "barrier-init", thread(0, init(0, 1), "HERE", loaded()), ("", INIT_FENCE), {}
    ),
    "init-unfenced-cta-copy": Pattern(
        "barrier-init", thread(0, init(0, 1), "HERE", loaded(space="cta")), ("", PROXY_FENCE), {}
    ),
    "init-behind-relaxed-cluster-barrier": Pattern(
        "barrier-init",
        lines(
            thread(0, init(0, 1), "HERE"),
            "barrier.cluster.arrive.relaxed; barrier.cluster.wait;",
            thread(1, arrive(0), wait(0)),
        ),
        ("", INIT_FENCE),
        {"cluster": 2},
    ),
    "wgmma-wait-covers-warpgroup": Pattern(
        "data-race",
        lines(
            when("%tid_", "lt", 128, fill(2048, 128), PROXY_FENCE),
            set_up(1, 1),
            refill(2048, wgmma(), WGMMA_WAIT, "HERE", thread(0, arrive(0))),
        ),
        ("", "bar.sync 1, 128;"),
        {"threads": 160},
        exact=False,
    ),
    "remote-arrive-at-cta-scope": Pattern(
        "scope-race",
        lines(
            set_up(1, sync=""),
            "st.shared.u32 [%data], 1;",
            SYNC_CLUSTER,
            "mapa.shared::cluster.u32 %r1, %bars, 0;",
            "mapa.shared::cluster.u32 %r2, %data, 0;",
            cta(1, "ld.shared::cluster.u32 %y, [%r2];", "mbarrier.arrive.release.HERE.shared::cluster.b64 _, [%r1];"),
            cta(0, wait(0, modifiers=".acquire.cluster"), "st.shared.u32 [%data], 2;"),
            SYNC_CLUSTER,
        ),
        ("cta", "cluster"),
        {"threads": 1, "cluster": 2},
    ),
    "cas-spin-without-acquire": Pattern(
        "scope-race",
        lines(
            cta(0, "st.global.u32 [%buffer], 1;", PUBLISH),
            cta(1, spin("atom.HERE.gpu.global.cas.b32 %x, [%flags], 1, 0;"), "st.global.u32 [%buffer], 2;"),
        ),
        ("relaxed", "acquire"),
        {"threads": 1, "grid": 2},
    ),
    "flag-and-value-in-one-vector": Pattern(
        "data-race",
        "mov.u32 %x, 1; mov.b64 %rd1, {%x, %n}; HERE",
        (
            lines(
                cta(0, "st.relaxed.gpu.global.v2.u32 [%flags], {%x, %n};"),
                cta(1, spin("ld.relaxed.gpu.global.v2.u32 {%x, %y}, [%flags];"), "st.global.u32 [%buffer], %y;"),
            ),
            lines(
                cta(0, "st.relaxed.gpu.global.b64 [%flags], %rd1;"),
                cta(
                    1,
                    spin("ld.relaxed.gpu.global.b64 %rd1, [%flags]; mov.b64 {%x, %y}, %rd1;"),
                    "st.global.u32 [%buffer], %y;",
                ),
            ),
        ),
        {"threads": 1, "grid": 2},
    ),
    "same-value-writes": Pattern("data-race", "st.shared.u32 [HERE], %n;", ("%data", "%mine"), {}),
    "maybe-same-value-writes": Pattern(
        "data-race",
        "ld.global.f32 %f0, [%own]; sin.approx.f32 %f0, %f0; st.shared.f32 [HERE], %f0;",
        ("%data", "%mine"),
        {},
    ),
    "exit-with-copy-in-flight": Pattern(
        "early-exit",
        lines(fill(128, 32), PROXY_FENCE, SYNC, thread(0, bulk_store(), "HERE")),
        ("", "cp.async.bulk.wait_group.read 0;"),
        {},
    ),
    "volatile-lane-exchange": Pattern(
        "data-race",
        lines(
            fill(128, 32),
            SYNC,
            "st.volatile.shared.u32 [%mine], %n;",
            "HERE",
            "xor.b32 %r1, %mine, 4; ld.volatile.shared.u32 %y, [%r1]; st.global.u32 [%own], %y;",
        ),
        ("", SYNC_WARP),
        {},
    ),
    "tcgen05-fence-missing": Pattern(
        "data-race",
        with_tensor_memory(
            fill(4096, 32),
            PROXY_FENCE,
            SYNC,
            thread(0, MMA, COMMIT),
            wait(0),
            "HERE",
            SYNC_WARP,
            "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%y}, [%r20]; tcgen05.wait::ld.sync.aligned;",
        ),
        ("", AFTER),
        BLACKWELL,
        exact=False,
    ),
    "overwrite-after-tcgen05-read": Pattern(
        "proxy-race",
        with_tensor_memory(
            fill(4096, 32), PROXY_FENCE, SYNC, thread(0, MMA, COMMIT), wait(0), AFTER, "HERE", fill(128, 32)
        ),
        ("", PROXY_FENCE),
        BLACKWELL,
        exact=False,
    ),
    "tcgen05-issue-order": Pattern(
        "data-race",
        with_tensor_memory(
            fill(4096, 32),
            PROXY_FENCE,
            SYNC,
            thread(0, MMA, "HERE", "tcgen05.cp.cta_group::1.128x256b [%r20], %rd9;", COMMIT, wait(0), AFTER),
        ),
        ("", lines(COMMIT.replace("%bars", "%bars+8"), wait(1), AFTER)),
        BLACKWELL,
        exact=False,
    ),
    "phase-never-observed": Pattern(
        "phase-race", lines(set_up(1), thread(0, arrive(0), "HERE", arrive(0))), ("", wait(0)), {}
    ),
    "idle-barrier-reused": Pattern(
        "barrier-init",
        lines(set_up(1), thread(0, arrive(0), wait(0), "HERE", init(0, 1), arrive(0), wait(0))),
        ("", "mbarrier.inval.shared.b64 [%bars];"),
        {},
    ),
    "read-of-skipped-cp-async": Pattern(
        "uninitialized",
        lines("setp.lt.u32 %p1, %tid_, HERE;", f"@%p1 {CP_ASYNC}", "cp.async.wait_all;", READ),
        ("16", "32"),
        {},
    ),
    "global-fence-in-other-cta": Pattern(
        "proxy-race",
        lines(set_up(1), cta(0, "st.global.u32 [%buffer], 1;", PROXY_FENCE, PUBLISH), cta(1, AWAIT, "HERE", loaded())),
        ("", "fence.proxy.async.global;"),
        {"threads": 1, "grid": 2},
    ),
    "async-to-async-across-ctas": Pattern(
        "proxy-race",
        lines(
            set_up(1),
            cta(0, fill(16, 1), PROXY_FENCE, bulk_store(16), "cp.async.bulk.wait_group 0;", PUBLISH),
            cta(1, AWAIT, "HERE", loaded()),
        ),
        ("", "fence.proxy.async.global;"),
        {"threads": 1, "grid": 2},
    ),
    "host-map-without-acquire": Pattern(
        "proxy-race",
        lines(
            set_up(1),
            "HERE",
            expect(0, 128),
            "cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes"
            " [%data], [%rd20, {%x}], [%bars];",
            wait(0),
        ),
        ("", "fence.proxy.tensormap::generic.acquire.sys [%rd20], 128;"),
        {"threads": 1, "spec": '[[tensor_map]]\nparam = "3"\nbox = [32]\nelement_bytes = 4\nshape = [64]'},
        exact=False,
    ),
    "arrive-then-sync": Pattern(
        "arrival-mismatch",
        "HERE",
        (
            lines(when("%tid_", "lt", 32, "bar.arrive 1, 96;"), "bar.sync 1, 96;"),
            "bar.sync 1, 64;",
        ),
        {"threads": 64},
        exact=False,
    ),
    "access-before-launch-wait": Pattern(
        "launch-race",
        lines(thread(0, "griddepcontrol.wait;"), "HERE", "st.global.u32 [%own], 0;"),
        ("", SYNC),
        {},
        exact=False,
    ),
    "outside-flag-unacquired": Pattern("scope-race", FROM_OUTSIDE, ("relaxed.sys", "acquire.sys"), {}, exact=False),
    "outside-flag-is-payload": Pattern(
        "scope-race",
        lines(
            "mad.wide.u32 %rd1, %tid_, 4, %rd20;",
            spin("ld.HERE.global.u32 %x, [%rd1];"),
            "ld.global.u32 %y, [%own]; add.u32 %y, %y, %x; st.global.u32 [%own], %y;",
        ),
        ("relaxed.sys", "acquire.sys"),
        {},
        exact=False,
    ),
    "outside-flag-below-sys": Pattern("scope-race", FROM_OUTSIDE, ("acquire.gpu", "acquire.sys"), {}, exact=False),
    "outside-flag-of-peer-below-sys": Pattern(
        "scope-race",
        FROM_OUTSIDE,
        ("acquire.gpu", "acquire.sys"),
        {"spec": '[params.3]\nwritten_by = "another-gpu"'},
        exact=False,
    ),
    "outside-signal-unreleased": Pattern("scope-race", TO_PEERS, ("relaxed.sys", "release.sys"), {}, exact=False),
    "outside-signal-below-sys": Pattern("scope-race", TO_PEERS, ("release.gpu", "release.sys"), {}, exact=False),
    "outside-signal-to-peer-below-sys": Pattern(
        "scope-race",
        TO_PEERS.replace("[%rd2", "[%rd20"),
        ("release.gpu", "release.sys"),
        {"spec": '[params.3]\nwritten_by = "another-gpu"'},
        exact=False,
    ),
    "elected-lane-releases": Pattern(
        "data-race",
        lines(
            fill(256, 64),
            set_up(1),
            when("%tid_", "lt", 32, READ, "HERE", "elect.sync %r1|%p1, -1;", f"@%p1 {arrive(0)}"),
            thread(32, wait(0), "st.shared.u32 [%data+8], 0;"),
        ),
        ("", SYNC_WARP),
        {"threads": 64},
        exact=False,
    ),
    "matrix-store-after-load": Pattern(
        "data-race",
        lines(
            fill(512, 32),
            SYNC,
            "mad.lo.u32 %r1, %tid_, 16, %data; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%y}, [%r1];",
            "HERE",
            "stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%r1], {%y};",
        ),
        ("", SYNC_WARP),
        {},
        exact=False,
    ),
    "commit-releases": Pattern(
        "scope-race",
        with_tensor_memory(
            when("%tid_", "lt", 32, fill(4096, 32), PROXY_FENCE),
            SYNC,
            thread(0, "st.shared.u32 [%data+5000], 1;", MMA, COMMIT, "HERE"),
            thread(32, wait(0), AFTER, wait(1), "ld.shared.u32 %y, [%data+5000]; st.global.u32 [%own], %y;"),
        ),
        (arrive(1, ".relaxed.cta"), arrive(1)),
        {**BLACKWELL, "threads": 64},
        exact=False,
    ),
    "tensor-memory-lane-zero": Pattern(
        "out-of-bounds",
        with_tensor_memory(
            "shr.u32 %r1, %tid_, 5; mad.lo.u32 %r21, %r1, 2097152, %r20;",
            "tcgen05.st.sync.aligned.32x32b.x1.b32 [HERE], {%x}; tcgen05.wait::st.sync.aligned;",
        ),
        ("%r20", "%r21"),
        {**BLACKWELL, "threads": 64},
        exact=False,
    ),
    "st-async-refill-at-cta-scope": Pattern(
        "scope-race",
        lines(
            set_up(1, 1, 1, sync=SYNC_CLUSTER),
            "mapa.shared::cluster.u32 %r1, %data, 1; mapa.shared::cluster.u32 %r2, %bars, 1;",
            "mapa.shared::cluster.u32 %r3, %bars, 0;",
            cta(
                0,
                "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%r1], %n, [%r2];",
                wait(1, modifiers=".acquire.cluster"),
                "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%r1], %tid_, [%r2+16];",
            ),
            cta(
                1,
                expect(0, 4),
                wait(0, modifiers=".acquire.cluster"),
                "mbarrier.arrive.release.HERE.shared::cluster.b64 _, [%r3+8];",
                expect(2, 4),
                wait(2, modifiers=".acquire.cluster"),
            ),
            SYNC_CLUSTER,
        ),
        ("cta", "cluster"),
        {"threads": 1, "cluster": 2},
        exact=False,
    ),
    "unwritten-read-unused": Pattern(
        "uninitialized",
        lines("HERE", "ld.shared.u32 %y, [%mine];", when("%n", "gt", 3, "st.global.u32 [%own], %y;")),
        ("", fill(128, 32)),
        {},
        exact=False,
    ),
    "commit-to-bare-address": Pattern(
        "out-of-bounds",
        with_tensor_memory(
            "cvt.u64.u32 %rd1, %bars; HERE",
            thread(0, "tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [%rd1];", wait(0)),
        ),
        ("", "cvta.shared.u64 %rd1, %rd1;"),
        BLACKWELL,
        exact=False,
    ),
}
RUNS = [(name, engine) for name, pattern in PATTERNS.items() for engine in ("fast", "exact")[: 1 + pattern.exact]]


def test_every_pattern_has_a_kernel():
    assert PATTERNS.keys() == load_model("strict").rulings.keys()


@pytest.mark.parametrize("model", ["default", "strict"])
@pytest.mark.parametrize(("name", "engine"), RUNS)
def test_the_ruling_decides(name, engine, model):
    pattern, rules = PATTERNS[name], load_model(model)
    result = verify(engine, pattern.body.replace("HERE", pattern.change[0]), model, **pattern.launch)
    ruling = rules.rulings[name]
    assert outcome(result) == {"error": pattern.kind, "warning": f"proved, {pattern.kind}", "fine": "proved"}[ruling]
    if ruling == "warning":
        assert {finding.rule for finding in result.findings} == {name}
    if ruling == "fine":
        assert any(rules.summaries[name] in assumption for assumption in result.assumptions)


@pytest.mark.parametrize("model", ["default", "strict"])
@pytest.mark.parametrize(("name", "engine"), RUNS)
def test_the_twin_is_proved(name, engine, model):
    pattern = PATTERNS[name]
    assert outcome(verify(engine, pattern.body.replace("HERE", pattern.change[1]), model, **pattern.launch)) == "proved"
