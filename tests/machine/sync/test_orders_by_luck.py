"""Faults that the engine's one schedule does not run into, so that only what threads know can show them."""

import pytest
from kernels import (
    AFTER,
    BEFORE,
    BLACKWELL,
    COMMIT,
    INIT_FENCE,
    PROXY_FENCE,
    SYNC,
    SYNC_CLUSTER,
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
)
from twins import Twins

TWO_WARPS, WARPGROUP = {"threads": 64}, {"threads": 128}
INVALIDATE = "mbarrier.inval.shared.b64 [%bars];"
EXIT_FROM_N = "setp.ge.u32 %p1, %tid_, %n; @%p1 ret;"
REMOTE = cta(1, "mapa.shared::cluster.u32 %r1, %mine, 0; st.shared::cluster.u32 [%r1], %x;")
SHUFFLE = "shfl.sync.idx.b32 %r5, %r5, 1, 31, %r1;"
ASYNC_FENCES = (
    "fence.proxy.async::generic.release.sync_restrict::shared::cta.cluster;"
    "fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;"
)


def warp(number, *body):
    return lines("shr.u32 %r30, %tid_, 5;", when("%r30", "eq", number, *body))


def in_either_order(before, first, second, after, kind, launch):
    """The order that is given is the faulty one."""
    return Twins(lines(before, "HERE", after), lines(first, second), lines(second, first), kind, launch)


def registers(direction, count):
    return f"setmaxnreg.{direction}.sync.aligned.u32 {count};"


def allocate(count, slot=4096):
    return f"tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%data+{slot}], {count};"


def free(count, slot=4096):
    return f"ld.shared.u32 %r20, [%data+{slot}]; tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r20, {count};"


MULTIPLY, GROUP = wgmma().rsplit("\n", 1)
TWO_WARPS_OF_BLACKWELL = BLACKWELL | TWO_WARPS
TWINS = {
    "a remote store between an arrival and an exit": in_either_order(
        SYNC_CLUSTER, "barrier.cluster.arrive;", REMOTE, cta(0, "barrier.cluster.wait;"), "early-exit", {"cluster": 2}
    ),
    "the fence of an init in another thread": in_either_order(
        thread(0, init(0, 1)),
        SYNC,
        INIT_FENCE,
        thread(32, expect(0, 128), bulk_load(), wait(0)),
        "barrier-init",
        TWO_WARPS,
    ),
    "an early try beside an invalidation": Twins(
        lines(
            set_up(1),
            thread(
                0, "mbarrier.try_wait.parity.shared.b64 %p1, [%bars], 0;", when("%n", "gt", 5, "@%p1 ret;", wait(0))
            ),
            "HERE",
            thread(32, INVALIDATE),
        ),
        "",
        SYNC,
        "barrier-init",
        TWO_WARPS,
    ),
    "an acquire of a thread that has exited": Twins(
        lines(
            set_up(1),
            thread(32, "st.shared.u32 [%data], %x;", arrive(0)),
            thread("HERE", wait(0, 0, ".relaxed.cta")),
            warp(1, "ret;"),
            EXIT_FROM_N,
            "fence.acq_rel.cta;",
            SYNC,
            "ld.shared.u32 %x, [%data]; st.global.u32 [%own], %x;",
        ),
        "20",
        "0",
        "data-race",
        TWO_WARPS | {"n": (1, 32)},
    ),
    "a warp that has exited, at a barrier that counts it": Twins(
        lines(warp(1, "bar.sync 0, 64; ret;"), "max.u32 %n, %n, HERE;", EXIT_FROM_N, SYNC),
        "0",
        "1",
        "deadlock",
        TWO_WARPS | {"n": (0, 32)},
    ),
    "a count that only a later arrival gives": Twins(
        lines(warp(0, SYNC), warp(1, "HERE")), "bar.sync 0, 96;", SYNC, "deadlock", {"threads": 96}
    ),
    "a release of tensor memory before its allocation": Twins(
        lines(warp(0, allocate(512)), "HERE", warp(1, "tcgen05.dealloc.cta_group::1.sync.aligned.b32 %x, 512;")),
        "",
        SYNC,
        "out-of-bounds",
        TWO_WARPS_OF_BLACKWELL,
    ),
    "allocations of two sizes in no order": Twins(
        lines(warp(0, allocate(64)), "HERE", warp(1, allocate(32, 4100)), SYNC, warp(0, free(64), free(32, 4100))),
        "",
        SYNC,
        "out-of-bounds",
        TWO_WARPS_OF_BLACKWELL,
    ),
    "a count of registers after some lanes have exited": in_either_order(
        "",
        "and.b32 %r1, %tid_, 16; setp.ne.u32 %p1, %r1, 0; @%p1 ret;",
        registers("dec", 40),
        "",
        "divergence",
        WARPGROUP,
    ),
    "an arrival between a wgmma and its commit": in_either_order(
        lines(fill(2048, 128), PROXY_FENCE, set_up(1)),
        MULTIPLY,
        thread(32, arrive(0)),
        lines(GROUP, "wgmma.wait_group.sync.aligned 0;", thread(0, INVALIDATE)),
        "barrier-init",
        WARPGROUP,
    ),
    "lanes that come to a shuffle without its mask": Twins(
        "ld.global.u32 %y, [%own]; HERE",
        when("%y", "eq", 1, "activemask.b32 %r1;") + SHUFFLE,
        when("%y", "eq", 1, "activemask.b32 %r1;", SHUFFLE),
        "divergence",
        {},
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_twins(name):
    TWINS[name].check()


@pytest.mark.parametrize(("least", "expected"), [(0, "proxy-race"), (1, "proved")])
def test_a_thread_that_has_exited_runs_no_proxy_fence(least, expected):
    issuer = warp(1, SYNC, thread(32, bulk_store(), "cp.async.bulk.wait_group 0;"), "ret;")
    body = lines("st.shared.u32 [%mine], %x;", SYNC, issuer, EXIT_FROM_N, ASYNC_FENCES, SYNC)
    assert outcome(verify("fast", body, threads=64, n=(least, 32))) == expected


@pytest.mark.parametrize(("between", "expected"), [("", "unknown"), (SYNC, "proved")])
def test_an_allocation_must_follow_the_release_that_it_needs(between, expected):
    first, second = warp(0, allocate(512), free(512)), warp(1, allocate(512, 4100))
    body = lines(first, between, second, SYNC, warp(1, free(512, 4100)))
    assert verify("fast", body, **TWO_WARPS_OF_BLACKWELL).verdict == expected


def test_a_commit_keeps_to_the_group_of_its_kernel():
    def verdict(commit):
        body = lines(set_up(1), allocate(32), thread(0, commit, wait(0)), SYNC, free(32))
        return verify("fast", body, cluster=2, **BLACKWELL).verdict

    assert verdict(COMMIT) == "proved"
    assert verdict(COMMIT.replace("group::1", "group::2")) == "unknown"


def test_a_shuffle_may_wait_for_a_lane_that_waits_for_it():
    waits = "setp.ne.u32 %p1, %tid_, 0; selp.u32 %r2, 1, 0, %p1; mad.lo.u32 %r3, %r2, 8, %bars;"
    waits += "again: mbarrier.try_wait.parity.shared.b64 %ok, [%r3], %r2; @!%ok bra again;"
    match = lines(set_up(1, 1), "ld.global.u32 %y, [%own]; match.any.sync.b32 %r1, %y, -1;")
    assert verify("fast", lines(match, waits, SHUFFLE, thread(1, arrive(0))), seconds=2).verdict != "proved"
    assert verify("fast", lines(match, SHUFFLE, thread(1, arrive(0)), waits)).verdict == "proved"


@pytest.mark.parametrize(
    ("signal", "expected"), [("", "violated"), ("st.release.gpu.global.u32 [%flags], 1;", "proved")]
)
def test_a_cas_that_retries_until_it_reads_a_constant_is_a_wait(signal, expected):
    poll = spin("mov.u32 %r1, %x; atom.acquire.gpu.global.cas.b32 %x, [%flags], %r1, %r1;", "ne", 1)
    assert verify("fast", lines(thread(0, poll), thread(32, signal)), threads=64).verdict == expected


def test_a_proof_says_that_registers_which_are_given_back_came_in_time():
    def assumptions(*steps):
        shrink = when("%tid_", "ge", 256, registers("dec", 104))
        return " ".join(verify("fast", lines(shrink, SYNC, when("%tid_", "lt", 128, *steps)), threads=384).assumptions)

    assert "compete" in assumptions(registers("inc", 232), registers("dec", 168))
    assert "compete" not in assumptions(registers("inc", 232))


@pytest.mark.parametrize("count", [24, 40])
def test_a_proof_says_if_the_warps_of_a_warpgroup_give_different_counts(count):
    body = when("%tid_", "lt", 64, registers("dec", 40)) + when("%tid_", "ge", 64, registers("dec", count))
    assert ("different counts" in " ".join(verify("fast", body, threads=128).assumptions)) == (count != 40)


@pytest.mark.parametrize("group", [1, 2])
def test_a_proof_says_that_a_pair_allocates_together(group):
    allocate = f"tcgen05.alloc.cta_group::{group}.sync.aligned.shared::cta.b32 [%data], 32;"
    free = f"ld.shared.u32 %r1, [%data]; tcgen05.dealloc.cta_group::{group}.sync.aligned.b32 %r1, 32;"
    result = verify("fast", lines(allocate, SYNC_CLUSTER, free, SYNC_CLUSTER), cluster=2, **BLACKWELL)
    assert result.verdict == "proved"
    assert ("so has its peer" in " ".join(result.assumptions)) == (group == 2)


@pytest.mark.parametrize("store", ["", "st.global.u32 [%rd20], %x;"])
def test_a_proof_says_that_a_plain_store_does_not_change_a_map(store):
    fences = "fence.proxy.tensormap::generic.release.gpu; fence.proxy.tensormap::generic.acquire.gpu [%rd20], 128;"
    load = "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [%data], [%rd20, {0, 0}], [%bars];"
    body = lines(set_up(1), thread(0, store, fences, expect(0, 1024), load, wait(0)))
    result = verify("fast", body, spec='[[tensor_map]]\nparam = "3"\nbox = [32, 8]\nelement_bytes = 4')
    assert result.verdict == "proved"
    assert ("leave a tensor map" in " ".join(result.assumptions)) == bool(store)


@pytest.mark.parametrize(("between", "expected"), [("", "out-of-bounds"), (thread(0, COMMIT), "proved")])
def test_a_commit_tells_of_an_allocation(between, expected):
    early = "" if between else thread(0, COMMIT)
    read = "mov.u32 %r1, 2097152; tcgen05.st.sync.aligned.32x32b.x1.b32 [%r1], {%x}; tcgen05.wait::st.sync.aligned;"
    body = lines(set_up(1), warp(0, early, allocate(512), between), warp(1, wait(0), AFTER, read), BEFORE, SYNC, AFTER)
    assert outcome(verify("fast", lines(body, warp(0, free(512))), **TWO_WARPS_OF_BLACKWELL)) == expected


@pytest.mark.parametrize("is_told", [True, False])
def test_a_warp_may_learn_of_a_pair_s_allocation_from_the_peer(is_told):
    take, give = (step.replace("group::1", "group::2") for step in (allocate(512), free(512)))
    remote = "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r2];"
    tell = thread(0, "mapa.shared::cluster.u32 %r2, %bars, 1;", remote)
    steps = (take, cta(0, tell)) if is_told else (cta(0, tell), take)
    write = "mov.u32 %r1, 2097152; tcgen05.st.sync.aligned.32x32b.x1.b32 [%r1], {%x}; tcgen05.wait::st.sync.aligned;"
    use = cta(1, warp(1, wait(0, modifiers=".acquire.cluster"), AFTER, write))
    body = lines(set_up(1, sync=SYNC_CLUSTER), warp(0, *steps), use, BEFORE, SYNC_CLUSTER, AFTER, warp(0, give))
    result = verify("fast", lines(body, SYNC_CLUSTER), cluster=2, grid=2, **TWO_WARPS_OF_BLACKWELL)
    assert outcome(result) == ("proved" if is_told else "out-of-bounds")
