"""Faults that lie just outside the condition of a rule: of copies, fences, tensor maps, tensor memory and tries."""

import pytest
from kernels import (
    BLACKWELL,
    PROXY_FENCE,
    SYNC,
    SYNC_CLUSTER,
    arrive,
    cta,
    expect,
    fill,
    lines,
    set_up,
    thread,
    wait,
    when,
    with_tensor_memory,
    without_tries,
)  # fmt: skip

BOX = '[[tensor_map]]\nparam = "3"\nbox = [32]\nelement_bytes = 4\n'
COPY_OUT = lines(
    "cp.async.bulk.global.shared::cta.bulk_group [%buffer+4096], [%data], 128;",
    "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;",
)
RELEASE_MAP = "fence.proxy.tensormap::generic.release.gpu;"
WAIT_LOAD, WAIT_STORE = "tcgen05.wait::ld.sync.aligned;", "tcgen05.wait::st.sync.aligned;"


def tensor_load(at="%rd20", barrier="%bars", pair=""):
    opcode = f"cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes{pair}"
    return f"{opcode} [%data], [{at}, {{%x}}], [{barrier}];"


def acquire_map(at):
    return f"fence.proxy.tensormap::generic.acquire.gpu [{at}], 128;"


def tmem_load(register, at="%r20"):
    return f"tcgen05.ld.sync.aligned.32x32b.x1.b32 {{{register}}}, [{at}];"


def tmem_store(register):
    return f"tcgen05.st.sync.aligned.32x32b.x1.b32 [%r20], {{{register}}}; {WAIT_STORE} {WAIT_LOAD}"


def exit_under_a_copy_that_signals_the_peer(fixed):
    """CTA 1 loads a tile into its own memory, on the barrier of CTA 0, and exits before the tile has landed."""
    load = cta(1, "mapa.shared::cluster.u32 %r1, %bars, 0;", tensor_load(barrier="%r1", pair=".cta_group::2"))
    roles = thread(0, load, cta(0, expect(0, 128), wait(0)))
    return without_tries(set_up(1, sync=SYNC_CLUSTER), roles, SYNC_CLUSTER * fixed, cluster=2, spec=BOX, **BLACKWELL)


def fence_before_the_wait_for_a_guarded_copy(fixed):
    """The second `cp.async` is still in flight at its proxy fence. Only the first one has crossed it."""
    test = "ld.global.u32 %r1, [%own+1024]; setp.ne.u32 %p1, %r1, 0;"
    copy, done = "@%p1 cp.async.ca.shared.global [%mine], [%own], 4;", "cp.async.wait_all;"
    out, again = (lines(SYNC, thread(0, COPY_OUT), SYNC) for _ in range(2))
    second = lines(done, PROXY_FENCE) if fixed else lines(PROXY_FENCE, done)
    return without_tries(fill(128, 32), test, copy, done, PROXY_FENCE, out, copy, second, again)


def fence_before_the_wait_for_a_second_read(fixed):
    """A bulk store overwrites what a second `cp.async` has read. That was still in flight at the proxy fence."""
    done = "cp.async.wait_all;"
    copy = "cp.async.ca.shared.global [%mine+1024], [%own+4096], 4;"
    second = lines(done, PROXY_FENCE) if fixed else lines(PROXY_FENCE, done)
    return without_tries(fill(128, 32), copy, done, copy, second, SYNC, thread(0, COPY_OUT))


def fence_before_the_wait_for_a_second_reduction(fixed):
    """CTA 1 fences between two `red.async` of its peer, and not after the second. Then it copies the sums out."""
    add = "red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.add.u32 [%r2], %tid_, [%r3+{}];"
    peer = "mapa.shared::cluster.u32 %r2, %mine, 1; mapa.shared::cluster.u32 %r3, %bars, 1;"
    take = lines(expect(0, 128), wait(0), PROXY_FENCE, expect(1, 128), wait(1), PROXY_FENCE * fixed, COPY_OUT)
    roles = lines(cta(0, peer, add.format(0), add.format(8)), cta(1, thread(0, take)))
    return without_tries(fill(128, 32), set_up(1, 1, sync=SYNC_CLUSTER), roles, SYNC_CLUSTER, cluster=2)


def acquire_of_the_neighbouring_map(fixed):
    """One store of a warp writes two tensor maps. The first is acquired, and the second used."""
    write = "mad.wide.u32 %rd1, %tid_, 8, %rd20; ld.global.u64 %rd2, [%buffer]; st.global.u64 [%rd1], %rd2;"
    use = lines(acquire_map("%rd3" if fixed else "%rd20"), expect(0, 128), tensor_load("%rd3"), wait(0))
    return without_tries(write, RELEASE_MAP, set_up(1), "add.u64 %rd3, %rd20, 128;", thread(0, use), spec=BOX)


def store_that_depends_on_an_earlier_load(fixed):
    """The store's data come from the first load of these cells. A second one is still in flight."""
    loads = lines(tmem_load("%r1"), WAIT_LOAD, tmem_load("%r2"), WAIT_LOAD * fixed)
    return without_tries(with_tensor_memory(loads, tmem_store("%r1"), "st.global.u32 [%own], %r2;"), **BLACKWELL)


def store_that_depends_on_the_load_on_another_path(fixed):
    """With n = 2 the warp stores zeros, which do not wait for the load of the same cells."""
    data = lines("mov.u32 %r2, 0;", when("%n", "ne", 2, "add.u32 %r2, %r1, 1;"))
    body = lines(tmem_load("%r1"), WAIT_LOAD * fixed, data, tmem_store("%r2"), "st.global.u32 [%own], %r1;")
    return without_tries(with_tensor_memory(body), **BLACKWELL)


def store_that_depends_on_a_later_iterations_load(fixed):
    """A loop loads columns 0 and 1. The store to column 0 depends only on the load of column 1."""
    loop = lines(
        "mov.u32 %i, 0; head: add.u32 %r3, %r20, %i;",
        tmem_load("%r1", "%r3"),
        "add.u32 %i, %i, 1; setp.lt.u32 %p1, %i, 2; @%p1 bra head;",
    )
    return without_tries(with_tensor_memory(loop, WAIT_LOAD * fixed, tmem_store("%r1")), **BLACKWELL)


def matrix_store_that_depends_on_the_load_on_another_path(fixed):
    """With n = 2 the warp stores zeros over the tile, which do not wait for the other lanes' transposed load."""
    rows = "mad.lo.u32 %r4, %tid_, 16, %data; st.shared.v4.u32 [%r4], {%x, %x, %x, %x};"
    load = "ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r1}, [%r4];"
    data = lines("mov.u32 %r2, 0;", when("%n", "ne", 2, "add.u32 %r2, %r1, 1;"))
    store = "stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r4], {%r2};"
    return without_tries(rows, SYNC, load, SYNC * fixed, data, store, "st.global.u32 [%own], %r1;")


def relaxed_early_try_of_a_narrower_scope(fixed):
    """If the try at `.cta` scope succeeds, the fence acquires nothing of the peer's store to global memory."""
    signal = "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r1];"
    give = lines("st.global.u32 [%buffer], 1; mapa.shared::cluster.u32 %r1, %bars, 1;", signal)
    early = f"mbarrier.try_wait.parity.relaxed.{'cluster' if fixed else 'cta'}.shared.b64 %p1, [%bars], 0;"
    take = lines(early, "@%p1 bra ready;", wait(0, 0, ".relaxed.cluster"), "ready: fence.acq_rel.cluster;")
    read = "ld.global.u32 %y, [%buffer]; st.global.u32 [%buffer+4], %y;"
    return without_tries(
        set_up(1, sync=SYNC_CLUSTER), thread(0, cta(0, give), cta(1, take, read)), SYNC_CLUSTER, cluster=2
    )


def stale_try_kept_as_a_mask(fixed):
    """The wait for phase 2 is skipped by the answer for phase 0, which was kept as 0 or -1."""
    ask = "mbarrier.try_wait.parity.shared.b64 {}, [%bars], 0;".format
    first = lines(ask("%p1"), "selp.b32 %r1, -1, 0, %p1;", wait(0, 0), arrive(1), wait(0, 1), arrive(1))
    test = "" if fixed else "setp.ne.u32 %p3, %r1, 0; @%p3 bra read;"
    third = lines(ask("%p2"), test, wait(0, 0), "read: ld.shared.u32 %y, [%data]; st.global.u32 [%own], %y;")
    again = lines("@%p2 bra end;", wait(0, 0), "end:")
    give = lines(arrive(0), wait(1, 0), arrive(0), wait(1, 1), "st.shared.u32 [%data], 1;", arrive(0))
    return without_tries(set_up(1, 1), thread(0, first, third, again), thread(32, give), threads=64)


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        (exit_under_a_copy_that_signals_the_peer, "early-exit"),
        (fence_before_the_wait_for_a_guarded_copy, "proxy-race"),
        (fence_before_the_wait_for_a_second_read, "proxy-race"),
        (fence_before_the_wait_for_a_second_reduction, "proxy-race"),
        (acquire_of_the_neighbouring_map, "proxy-race"),
        (relaxed_early_try_of_a_narrower_scope, "scope-race"),
        (stale_try_kept_as_a_mask, "data-race"),
    ],
)
def test_the_fault_is_found_and_its_twin_is_proved(kernel, kind):
    assert kernel(fixed=False) == kind
    assert kernel(fixed=True) == "proved"


@pytest.mark.parametrize(
    "kernel",
    [
        store_that_depends_on_an_earlier_load,
        store_that_depends_on_the_load_on_another_path,
        store_that_depends_on_a_later_iterations_load,
        matrix_store_that_depends_on_the_load_on_another_path,
    ],
)
def test_only_a_store_that_must_depend_on_a_load_completes_it(kernel):
    assert not kernel(fixed=False).startswith("proved")
    assert kernel(fixed=True) == "proved"
