"""Faults that lie just outside the condition of a shortcut: of meetings, waits, recall, passes and interest."""

import pytest
from kernels import (
    PROXY_FENCE,
    SYNC,
    SYNC_WARP,
    cta,
    fill,
    lines,
    repeat,
    set_up,
    spin,
    thread,
    when,
    without_tries,
)

OUT = "st.global.u32 [%own], %y;"
NEIGHBOUR = "xor.b32 %r1, %tid_, 1; mad.lo.u32 %r1, %r1, 4, %data;"
PUT, GET = "st.shared.u32 [%mine], %tid_;", "ld.shared.u32 %y, [%r1];"
WORD_OF_WARP = "shr.u32 %r2, %tid_, 5; mad.wide.u32 %rd1, %r2, 4, %rd20; ld.global.u32 %r3, [%rd1];"


def copy_out(offset):
    copy = f"cp.async.bulk.global.shared::cta.bulk_group [%buffer], [%data+{offset}], 16;"
    return lines(copy, "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;")


def round_covered_by_its_own_meeting(fixed):
    """With n = 775, the store after the loop is behind the array."""
    start = "and.b32 %r2, %n, 7; mov.u32 %i, 0; setp.eq.u32 %p1, %n, 0;"
    loop = "head: @%p1 bra end; bar.sync 0; add.u32 %i, %i, 1; setp.ge.u32 %p1, %i, %n; bra head; end:"
    store = f"mad.lo.u32 %r3, %r2, 128, %mine; st.shared.u32 [%r3+{7168 if fixed else 7296}], 1;"
    return without_tries(start, loop, when("%n", "eq", 775, store), n=(0, 1000))


def wait_that_hangs_in_a_late_iteration(fixed):
    """Iteration i waits until a counter has come to i, but it stops at 500. So n = 502 hangs."""
    stop = 1000 if fixed else 500
    signal = thread(32, f"st.release.cta.shared.u32 [%data], {stop};")
    waits = thread(0, repeat("%n", spin("ld.acquire.cta.shared.u32 %x, [%data];", "lt", "%i")))
    return without_tries(thread(0, "st.shared.u32 [%data], 0;"), SYNC, signal, waits, threads=64, n=(0, 1000))


def early_exit_after_a_recalled_store(fixed):
    """With n = 777 and a limit of 33, thread 33 stores and exits. Thread 32 reads that word after the barrier."""
    limit = lines(
        "setp.ne.u32 %p1, %n, 777; @%p1 bra all; ld.global.u32 %r2, [%rd20]; bar.sync 0; bra go;",
        "all: mov.u32 %r2, 64; bar.sync 0; go:",
    )
    leave = "setp.ge.u32 %p2, %tid_, %r2; @%p2 ret;"
    return without_tries(NEIGHBOUR, limit, PUT, SYNC * fixed, leave, SYNC, GET, OUT, threads=64, n=(0, 1000))


def recalled_excuse_of_a_warp_barrier(fixed):
    """With n = 777, the warp barrier comes before the store, and not between it and the neighbour's read."""
    data = "setp.ne.u32 %p1, %r3, 12345; ld.global.u32 %r6, [%own+4096]; setp.eq.u32 %p4, %r6, 5;"
    wrong = lines(SYNC, SYNC_WARP, PUT, SYNC_WARP * fixed, "@%p1 bra end; bra get;")
    right = lines(SYNC, PUT, "@%p1 bra end;", SYNC_WARP)
    code = lines("setp.ne.u32 %p2, %n, 777; @%p2 bra right;", wrong, "right:", right, f"get: @%p4 {GET} end:")
    return without_tries(NEIGHBOUR, WORD_OF_WARP, data, code, OUT, threads=64, n=(0, 1000), seconds=60 if fixed else 3)


def matrix_load_after_the_last_iterations_store(fixed):
    """A warp whose word is 102 transposes a tile in place twice. Nothing orders the first store and the second load."""
    rows = "mad.lo.u32 %r4, %tid_, 16, %data; st.shared.v4.u32 [%r4], {%x, %x, %x, %x};"
    load = "ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r5}, [%r4];"
    store = "stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r4], {%r5};"
    loop = repeat("%r3", when("%i", "ge", 100, load, store, SYNC_WARP * fixed))
    return without_tries(rows, SYNC, WORD_OF_WARP, loop, threads=64)


def search(found, value, fixed):
    """Thread 0 keeps words until it finds 12345. If that is in the second half, it copies four with no fence."""
    loop = lines(
        "mov.u32 %i, 0; head: mad.wide.u32 %rd1, %i, 4, %rd20; ld.global.u32 %x, [%rd1];",
        "setp.eq.u32 %p1, %x, 12345; @%p1 bra found; mad.lo.u32 %r1, %i, 4, %data; st.shared.u32 [%r1], %x;",
        "add.u32 %i, %i, 1; setp.lt.u32 %p2, %i, 256; @%p2 bra head; mov.u32 %r2, 0; bra end;",
        f"found: {found} end: cp.async.wait_all;",
    )
    copy = when("%r2", "eq", value, PROXY_FENCE * fixed, copy_out(320))
    return without_tries(fill(1024, 32), PROXY_FENCE, SYNC, thread(0, loop, copy))


def stage_picked_where_a_pass_breaks_off(fixed):
    pick = "setp.ge.u32 %p3, %i, 128; selp.u32 %r2, 16, 0, %p3; add.u32 %r3, %r2, %data;"
    return search(pick + "cp.async.ca.shared.global [%r3+4096], [%rd20], 4;", 16, fixed)


def address_decided_where_a_pass_breaks_off(fixed):
    return search("shr.u32 %r2, %i, 7; mad.lo.u32 %r3, %r2, 4, %data; st.shared.u32 [%r3+4096], 1;", 1, fixed)


def fence_over_a_write_that_a_ring_has_cut(fixed):
    """Warp 0 writes, and thread 64 learns of it and copies. Only thread 32 has a proxy fence, and it knows nothing."""

    def arrive(at):
        return f"mbarrier.arrive.shared.b64 _, [%data+{at}];"

    def wait(at, label):
        return f"{label}: mbarrier.try_wait.parity.shared.b64 %ok, [%data+{at}], 0; @!%ok bra {label};"

    inits = thread(0, "mbarrier.init.shared.b64 [%data+4096], 32; mbarrier.init.shared.b64 [%data+4104], 1;")
    start = lines(
        ".reg .b32 %stage, %parity, %bar, %slot, %lap, %next; .reg .pred %wraps;", inits, set_up(32, 32, 32, 32)
    )
    write = lines(
        "mad.lo.u32 %r1, %tid_, 16, %data; st.shared.v4.u32 [%r1], {%x, %x, %x, %x};", arrive(4096), wait(4096, "w")
    )
    step = lines(
        "mad.lo.u32 %slot, %stage, 64, %data; ld.shared.u32 %y, [%slot];",
        "mad.lo.u32 %bar, %stage, 8, %bars; mbarrier.arrive.shared.b64 _, [%bar];",
        "meet: mbarrier.try_wait.parity.shared.b64 %ok, [%bar], %parity; @!%ok bra meet;",
        "add.u32 %next, %stage, 1; setp.eq.u32 %wraps, %next, 4; selp.u32 %lap, 1, 0, %wraps;",
        "selp.u32 %stage, 0, %next, %wraps; xor.b32 %parity, %parity, %lap;",
    )
    ring = lines("mov.u32 %stage, 0; mov.u32 %parity, 0;", repeat("%n", step))
    writer = when("%tid_", "lt", 32, write, repeat(10, SYNC_WARP), ring, "ret;")
    fencer = thread(32, wait(4096, "f") * fixed, repeat("%n", "bar.warp.sync 1;"), PROXY_FENCE, arrive(4104), "ret;")
    issuer = thread(64, wait(4096, "a"), wait(4104, "b"), copy_out(256))
    nested = cta(1, repeat("%n", repeat("%n", SYNC, counter="%j")))  # only so that the kernel is scouted
    return without_tries(start, nested, writer, fencer, issuer, threads=96, n=(300, 1000))


def racy_value_used_in_the_next_iteration(fixed):
    """With n = 2, thread 0 overwrites a word that all load. Each stores what it loaded one iteration later."""
    body = "mov.u32 %r2, %r1; ld.global.u32 %r1, [%rd20];"
    body = lines(body, "st.global.u32 [%own], %r2;", SYNC * fixed, thread(0, "st.global.u32 [%rd20], %i;"), SYNC)
    return without_tries(
        "cvta.to.global.u64 %rd20, %rd20; mov.u32 %r1, 0;", repeat("%n", body), threads=64, n=(0, 1000)
    )


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        (round_covered_by_its_own_meeting, "out-of-bounds"),
        (wait_that_hangs_in_a_late_iteration, "deadlock"),
        (early_exit_after_a_recalled_store, "data-race"),
        (matrix_load_after_the_last_iterations_store, "data-race"),
        (stage_picked_where_a_pass_breaks_off, "proxy-race"),
        (address_decided_where_a_pass_breaks_off, "proxy-race"),
        (fence_over_a_write_that_a_ring_has_cut, "proxy-race"),
        (racy_value_used_in_the_next_iteration, "data-race"),
    ],
)
def test_the_fault_is_found_and_its_twin_is_proved(kernel, kind):
    assert kernel(fixed=False) == kind
    assert kernel(fixed=True) == "proved"


def test_the_excuse_of_a_warp_barrier_is_not_recalled_for_another_store():
    assert recalled_excuse_of_a_warp_barrier(fixed=False) != "proved"
    assert recalled_excuse_of_a_warp_barrier(fixed=True) == "proved"
