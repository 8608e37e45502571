"""Faults that hide where a value is assumed, folded or traced: in passes, pure regions, memory and origins."""

import time

import pytest
import support
from kernels import SYNC, cta, lines, outcome, repeat, spin, thread, verify, when

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel
from fenceproof.reductions import Reduction

RARE, NO_TRIES = 12345, frozenset([Reduction.TRIES])
OUT = "st.global.u32 [%own], %y;"
STORE_AT_R5 = "add.u32 %r5, %r5, %mine; st.shared.u32 [%r5+128], 1;"
IS_RARE = f"ld.global.u32 %r3, [%buffer]; setp.eq.u32 %p1, %r3, {RARE};"


def decide(text, spec):
    loaded = support.load(text, spec)
    return verify_kernel(*loaded, load_model("default"), deadline=time.monotonic() + 60, without=NO_TRIES)


def run(*parts, **launch):
    """The spec does not name the buffer in %rd20."""
    return verify("fast", lines(*parts), without=NO_TRIES, **launch)


def patience(fixed):
    """A schedule for a fault in a late iteration takes long to find, and a wrong proof would come at once."""
    return 60 if fixed else 3


def is_rare_item(row):
    """%p1 says whether this thread's word in row %i is the rare one."""
    address = f"mad.wide.u32 %rd1, %i, {row}, %rd20; mad.wide.u32 %rd1, %tid_, 4, %rd1;"
    return f"{address} ld.global.u32 %x, [%rd1]; setp.eq.u32 %p1, %x, {RARE};"


def with_break(count, head, rest, found):
    """for (i = 0; i < count; i++) { head; if (%p2) { found; break; } rest; }"""
    again = f"add.u32 %i, %i, 1; setp.lt.u32 %p3, %i, {count}; @%p3 bra head; bra done;"
    return lines("mov.u32 %i, 0; head:", head, "@%p2 bra found;", rest, again, "found:", found, "done:")


def break_block_reads_before_the_pass_stores(fixed):
    """Iteration 100 stores a bad index. A break after it loads that index and uses it."""
    store = f"setp.eq.u32 %p4, %i, 100; @%p4 st.shared.u32 [%mine+{4096 * fixed}], 8192;"
    loop = with_break(500, is_rare_item(128) + "mov.pred %p2, %p1;", store, "ld.shared.u32 %r5, [%mine];" + STORE_AT_R5)
    return run("st.shared.u32 [%mine], 0;", loop, seconds=patience(fixed))


def break_block_shares_the_iteration(fixed):
    """Lane 0 writes word i + 1, and at a break lane 1 writes word i. Only a vote lies between them."""
    start = "shr.u32 %r2, %tid_, 5; mad.lo.u32 %r3, %r2, 4096, %data; mov.u32 %r4, %laneid;"
    lanes = "setp.eq.u32 %p6, %r4, 0; setp.eq.u32 %p7, %r4, 1;"
    head = lines("mad.lo.u32 %r6, %i, 4, %r3;", is_rare_item(256), "vote.sync.any.pred %p2, %p1, -1;")
    found = f"setp.gt.and.u32 %p9, %i, 100, %p7; @%p9 st.shared.u32 [%r6+{2048 * fixed}], 2;"
    loop = with_break(500, head, "@%p6 st.shared.u32 [%r6+4], 1;", found)
    return run(start, lanes, loop, threads=64, seconds=patience(fixed))


def sweep_gives_two_threads_one_unknown(fixed):
    """A thread with rare data writes its neighbour's word instead of its own. Word 5 is then read, unwritten."""
    start = "ld.global.u32 %x, [%own]; st.shared.u32 [%mine+4096], %x;"
    row = "ld.global.u32 %r9, [%rd20]; and.b32 %r9, %r9, 3; mad.lo.u32 %r10, %r9, 256, %mine;"
    body = lines(
        f"ld.shared.u32 %x, [%mine+4096]; setp.eq.u32 %p1, %x, {RARE};",
        f"@!%p1 st.relaxed.cta.shared.u32 [%r10], 1; @%p1 st.relaxed.cta.shared.u32 [%r10+{0 if fixed else 4}], 1;",
        "setp.eq.u32 %p2, %tid_, 0; mad.lo.u32 %r6, %i, 4, %data; @%p2 st.shared.u32 [%r6+5120], 1;",
    )
    read = "setp.eq.u32 %p4, %tid_, 5; setp.gt.and.u32 %p4, %n, 100, %p4; @%p4 ld.shared.u32 %y, [%r10];"
    return run(start, row, repeat("%n", body), SYNC, read, OUT, n=(0, 500), seconds=patience(fixed))


SMALL = """.shared .align 4 .b8 data[128];
ld.param.u32 %r1, [n]; mov.u32 %r2, 0; mov.u32 %r3, %tid.x; mov.u32 %r4, data; mad.lo.u32 %r4, %r3, 4, %r4;
"""


def folded_local_index_narrows_the_launch(fixed):
    """`if (n < 2) x = table[n]` is in bounds. With n = 777, a later store is not."""
    body = lines(
        ".local .align 4 .b32 table[2]; st.local.u32 [table], 0; st.local.u32 [table+4], 0;",
        "setp.ge.u32 %p1, %r1, 2; @%p1 bra skip;",
        "mov.u64 %rd1, table; mad.wide.u32 %rd1, %r1, 4, %rd1; ld.local.u32 %r2, [%rd1];",
        "skip: add.u32 %r4, %r4, %r2; st.shared.u32 [%r4], 1;",
        f"setp.eq.u32 %p2, %r1, 777; @%p2 st.shared.u32 [%r4+{0 if fixed else 128}], 1;",
    )
    text = support.kernel_text(SMALL + body, params=".param .u32 n")
    return decide(text, "[launch]\ngrid = [1, 1, 1]")


def folded_parameter_index_ends_the_path(fixed):
    """`if (n >= 0) x = table[n]` is in bounds. With n = -1, a later store is not."""
    body = lines(
        "setp.lt.s32 %p1, %r1, 0; @%p1 bra skip;",
        "mov.u64 %rd1, table; mad.wide.s32 %rd1, %r1, 4, %rd1; ld.param.u32 %r2, [%rd1];",
        "skip: setp.eq.u32 %p3, %r2, 5; @%p3 st.shared.u32 [%r4], 1;",
        f"setp.eq.s32 %p2, %r1, -1; @%p2 st.shared.u32 [%r4+{0 if fixed else 128}], 1;",
    )
    text = support.kernel_text(SMALL + body, params=".param .align 4 .b8 table[16], .param .u32 n")
    spec = "[launch]\ngrid = [1, 1, 1]\n[params]\n1 = { min = -1, max = 3 }"
    return decide(text, spec)


def pure_region_drops_its_break_block(fixed):
    """A warp searches a table. Only the block at its break sets the result, which is out of bounds."""
    head = is_rare_item(128) + "vote.sync.any.pred %p2, %p1, -1;"
    loop = with_break("%n", head, "", f"mov.u32 %r5, {128 if fixed else 8192};")
    return run("mov.u32 %r5, 0;", loop, STORE_AT_R5, n=(1, 1000))


def pure_region_counts_idle_lanes(fixed):
    """With n = 31, lane 31 has exited, so the ballot lacks its bit."""
    votes = "setp.eq.u32 %p1, %tid_, 31; vote.sync.ballot.b32 %r11, %p1, -1;"
    loop = lines("mov.u32 %i, 0; head:", votes, "add.u32 %i, %i, 1; setp.lt.u32 %p3, %i, 4; @%p3 bra head;")
    pick = f"setp.eq.u32 %p5, %r11, 0; selp.u32 %r5, {128 if fixed else 8192}, 0, %p5;"
    return run("setp.ge.u32 %p4, %tid_, %n; @%p4 ret;", SYNC, loop, pick, STORE_AT_R5, n=(31, 1000))


INDEX_FROM_DATA = f"ld.global.u32 %x, [%rd20]; setp.eq.u32 %p1, %x, {RARE}; selp.u32 %x, 8192, 0, %p1;"


def masked(fixed):
    return "and.b32 %r5, %r5, 4;" * fixed + STORE_AT_R5


def guarded_buffer_keeps_its_fill(fixed):
    """CTA 0 hands CTA 1 an index, with a proper release and acquire. It is out of bounds."""
    put = INDEX_FROM_DATA, "st.global.u32 [%flags+128], %x; st.release.gpu.global.u32 [%flags], 1;"
    get = spin("ld.acquire.gpu.global.u32 %x, [%flags];"), "ld.global.u32 %r5, [%flags+128];", masked(fixed)
    return run(thread(0, cta(0, *put), cta(1, *get)), grid=8)


def guarded_buffer_keeps_its_own_store(fixed):
    """CTA 0 stores the index 0 and hands the word to CTA 1, which hands back one that is out of bounds."""
    ask = "st.global.u32 [%buffer], 0; st.release.gpu.global.u32 [%flags], 1;"
    get = spin("ld.acquire.gpu.global.u32 %x, [%flags+4];"), "ld.global.u32 %r5, [%buffer];", masked(fixed)
    put = INDEX_FROM_DATA, "st.global.u32 [%buffer], %x; st.release.gpu.global.u32 [%flags+4], 1;"
    other = cta(1, spin("ld.acquire.gpu.global.u32 %x, [%flags];"), *put)
    return run(thread(0, cta(0, ask, *get), other), grid=8)


def read_only_load_of_an_updated_word(fixed):
    """The second `ld.global.nc` may get what the thread has just stored."""
    again = f"st.global.u32 [{'%flags' if fixed else '%rd20'}], 8192; ld.global.nc.u32 %r5, [%rd20];"
    body = thread(0, "ld.global.nc.u32 %r1, [%rd20];", when("%r1", "eq", 1024, again, STORE_AT_R5))
    return run(body)


def store_of_another_path_owns_the_read(fixed):
    """Every CTA reads 32 words, and only CTA 777 stores them."""
    own = "mad.wide.u32 %rd1, %tid_, 4, %rd20;" + "mad.wide.u32 %rd1, %cta, 128, %rd1;" * fixed
    update = cta(777, SYNC, "add.u32 %x, %x, 1; st.global.u32 [%rd1], %x;")
    return run(own, "ld.global.u32 %x, [%rd1]; st.shared.u32 [%mine], %x;", update, grid=800)


def two_roles(choice, fixed):
    """They meet at two `barrier.sync` instructions. Then one reads a word that the other writes."""
    first = "first: barrier.sync 0; ld.global.u32 %x, [%rd20]; st.shared.u32 [%mine], %x; ret;"
    store = f"setp.eq.and.u32 %p3, %tid_, 32, %p1; @%p3 st.global.u32 [%rd20+{4 * fixed}], 1;"
    return run(IS_RARE, choice, first, "second: barrier.sync 0;", store, threads=64)


def roles_by_indexed_branch(fixed):
    return two_roles("shr.u32 %r1, %tid_, 5; roles: .branchtargets first, second; brx.idx %r1, roles;", fixed)


def roles_by_lane_mask(fixed):
    return two_roles("mov.u32 %r5, %lanemask_lt; setp.eq.u32 %p2, %r5, 0; @%p2 bra second;", fixed)


def roles_by_local_memory(fixed):
    spill = ".local .align 4 .b32 slot; st.local.u32 [slot], %tid_; ld.local.u32 %r5, [slot];"
    return two_roles(spill + "setp.ge.u32 %p2, %r5, 32; @%p2 bra second;", fixed)


def idle_read_under_a_reused_predicate(fixed):
    """Thread 5 does not drop the word that thread 0 overwrites: %p1 has a new value by then."""
    first = "setp.eq.u32 %p1, %tid_, 0; ld.global.u32 %x, [%rd20]; add.u32 %x, %x, 1; @%p1 st.global.u32 [%rd20], %x;"
    test = f"ld.global.u32 %r3, [%buffer]; setp.eq.u32 %p2, %r3, {RARE};"
    test += "" if fixed else "setp.eq.and.u32 %p1, %tid_, 5, %p2;"
    return run(first, test, "@%p1 st.global.u32 [%flags], %x;")


SHARE_POINTER = lines(thread(0, "st.shared.u64 [%data], %buffer;"), SYNC, "cvta.to.global.u64 %rd5, %rd20;")
READ_FIRST = thread(0, "ld.global.u32 %y, [%buffer]; st.global.u32 [%flags], %y;")


def distance_of_pointers_taken_for_the_base(fixed):
    """Thread 1 stores to `buffer + (it - begin)`, where `buffer` came through shared memory. Thread 0 reads there."""
    distance = "mad.wide.u32 %rd6, %n, 4, %rd5; sub.u64 %rd7, %rd6, %rd5;"
    store = thread(1, f"ld.shared.u64 %rd1, [%data]; add.u64 %rd3, %rd1, %rd7; st.global.u32 [%rd3+{4 * fixed}], 1;")
    return run(SHARE_POINTER, distance, store, READ_FIRST)


def choice_with_a_pointer_of_no_origin(fixed):
    """With n = 777, thread 1 stores through `buffer`, rebuilt from its halves. Thread 0 reads there."""
    halves = "ld.shared.v2.u32 {%r1, %r2}, [%data]; cvt.u64.u32 %rd1, %r1; cvt.u64.u32 %rd2, %r2;"
    pick = "shl.b64 %rd2, %rd2, 32; or.b64 %rd1, %rd1, %rd2; setp.eq.u32 %p1, %n, 777; selp.b64 %rd3, %rd1, %rd5, %p1;"
    store = thread(1, f"st.global.u32 [%rd3+{4 * fixed}], 1;")
    return run(SHARE_POINTER, halves, pick, store, READ_FIRST, n=(0, 1000))


def unnamed_pointer_through_shared_memory(fixed):
    """Thread 1 stores through a copy of a pointer, and all read through the parameter itself."""
    store = thread(1, f"ld.shared.u64 %rd1, [%data]; st.global.u32 [%rd1+{4 * fixed}], 1;")
    return run(thread(0, "st.shared.u64 [%data], %rd20;"), SYNC, store, "ld.global.u32 %y, [%rd20];", OUT)


def is_wholly_proved(result):
    return outcome(result) == "proved" and not result.unchecked_buffers


@pytest.mark.parametrize(
    "kernel",
    [
        break_block_reads_before_the_pass_stores,
        break_block_shares_the_iteration,
        sweep_gives_two_threads_one_unknown,
        folded_local_index_narrows_the_launch,
        folded_parameter_index_ends_the_path,
        pure_region_drops_its_break_block,
        pure_region_counts_idle_lanes,
        guarded_buffer_keeps_its_fill,
        guarded_buffer_keeps_its_own_store,
        read_only_load_of_an_updated_word,
        store_of_another_path_owns_the_read,
        roles_by_indexed_branch,
        roles_by_lane_mask,
        roles_by_local_memory,
        idle_read_under_a_reused_predicate,
        distance_of_pointers_taken_for_the_base,
        choice_with_a_pointer_of_no_origin,
        unnamed_pointer_through_shared_memory,
    ],
)
def test_the_fault_keeps_the_proof_open_and_its_twin_is_proved(kernel):
    assert not is_wholly_proved(kernel(fixed=False))
    assert is_wholly_proved(kernel(fixed=True))
