"""Faults that lie just outside the condition of a shortcut: of rings, interest, ranks, tickets and lists."""

import pytest
from kernels import (
    PROXY_FENCE,
    SYNC,
    arrive,
    bulk_store,
    cta,
    fill,
    lines,
    repeat,
    set_up,
    thread,
    wait,
    when,
    without_tries,
)

OUT = "st.global.u32 [%own], %y;"
CURSOR = ".reg .b32 %stage, %parity, %bar, %slot, %lap; .reg .pred %wraps; mov.u32 %stage, 0; mov.u32 %parity, 0;"
START = lines(CURSOR, set_up(32, 32, 32, 32))
MEET = lines(
    "mad.lo.u32 %bar, %stage, 8, %bars; mbarrier.arrive.shared.b64 _, [%bar];",
    "meet: mbarrier.try_wait.parity.shared.b64 %ok, [%bar], %parity; @!%ok bra meet;",
)
STEP = lines(
    ".reg .b32 %next; add.u32 %next, %stage, 1; setp.eq.u32 %wraps, %next, 4; selp.u32 %lap, 1, 0, %wraps;",
    "selp.u32 %stage, 0, %next, %wraps; xor.b32 %parity, %parity, %lap;",
)
NESTED = repeat("%n", repeat("%n", SYNC, counter="%j"))  # only so that the kernel is scouted
OWN_ROW = "mad.lo.u32 %slot, %stage, 128, %mine; ld.shared.u32 %y, [%slot];"
DRAW = "atom.shared.add.u32 %r4, [%bars], 1;"


def ring(*body):
    """One warp goes round four barriers in two nested loops of n iterations."""
    again = "add.u32 {0}, {0}, 1; setp.lt.u32 %ok, {0}, %n; @%ok bra {1};"
    head = "mov.u32 %i, 0; outer: mov.u32 %j, 0; inner:"
    return lines(START, head, *body, MEET, STEP, again.format("%j", "inner"), again.format("%i", "outer"))


def values_of_an_access_to_the_whole_ring(fixed):
    """A table of offsets has a word for each stage. That of stage 2 is out of bounds."""
    table = f"mov.u32 %r1, 0; mov.u32 %r2, {0 if fixed else 8192}; st.shared.v4.u32 [%data], {{%r1, %r1, %r2, %r1}};"
    look_up = "mad.lo.u32 %slot, %stage, 4, %data; ld.shared.u32 %x, [%slot]; add.u32 %x, %x, %data;"
    return without_tries(ring(thread(0, table, look_up, "st.shared.u32 [%x+1024], 1;")), n=(1, 1000))


def guarded_load_into_its_own_address(fixed):
    """Thread 1 keeps data + 4 * stage, and at stage 3 stores behind the array."""
    load = "mad.lo.u32 %slot, %stage, 4, %data; setp.eq.u32 %p1, %tid_, 0; @%p1 ld.shared.u32 %slot, [%slot];"
    store = thread(1, f"st.shared.u32 [%slot+{8176 if fixed else 8180}], 1;")
    return without_tries("st.shared.u32 [%mine], %data;", SYNC, ring(load, store), n=(1, 1000))


def vague_address_that_seems_to_stand_still(fixed):
    """Thread 0 writes a word of its stage's row, and in step 50 thread 1 writes the first of row 2."""
    index = "ld.global.u32 %x, [%rd20]; and.b32 %x, %x, 1023; sub.u32 %x, %x, 512; setp.lt.u32 %p1, %x, 32;"
    store = "mad.lo.u32 %slot, %stage, 128, %data; mad.lo.u32 %slot, %x, 4, %slot; @%p1 st.shared.u32 [%slot], 1;"
    rival = when("%j", "eq", 50, thread(1, f"st.shared.u32 [%data+{512 if fixed else 256}], 2;"))
    return without_tries(ring(thread(0, index, store), rival), n=(1, 1000))


def ring_grows_after_a_turned_state_was_covered(fixed):
    """The loop runs while an outside word is set. Then the row of its last stage is read, but row 3 is unwritten."""
    goes_on = "ld.volatile.global.u32 %x, [%rd20]; setp.ne.u32 %p9, %x, 0; bar.red.or.pred %p2, 0, %p9; @!%p2 bra end;"
    not_first = "setp.eq.u32 %p1, %r3, 0; mov.u32 %r3, 1; @%p1 bra next;"
    loop = lines("mov.u32 %r3, 0; head:", goes_on, not_first, MEET, SYNC, STEP, "next: bra head; end:")
    delay = lines("add.u32 %r5, %n, 300;", repeat("%r5", SYNC))  # no tour comes past it
    rows = fill(512 if fixed else 384, 32)
    return without_tries(rows, START, loop, delay, OWN_ROW, OUT, NESTED, n=(0, 1000))


def fence_of_a_thread_that_never_knew(fixed):
    """Thread 0 writes, and thread 64 learns of it and copies. Only thread 32 fences, which knows nothing."""
    writer = thread(0, "st.shared.v4.u32 [%data], {%x, %x, %x, %x};", arrive(0), "ret;")
    delay = repeat("%n", repeat("%n", "bar.warp.sync 1;", counter="%j"))
    fencer = thread(32, wait(0) * fixed, delay, PROXY_FENCE, arrive(1), "ret;")
    issuer = thread(64, wait(0), wait(1), bulk_store(16), "cp.async.bulk.wait_group 0;")
    return without_tries(set_up(1, 1), writer, fencer, issuer, threads=96, n=(1, 1000))


def oversight_before_a_superseded_last_task(fixed):
    """With n = 777, thread 1 reads what thread 0 wrote after their last meeting."""
    loop = repeat("%n", MEET, OWN_ROW, thread(0, "st.shared.u32 [%data+4096], 1;"), STEP, counter="%j")
    read = when("%n", "eq", 777, thread(1, "ld.shared.u32 %y, [%data+4096];", OUT))
    return without_tries(fill(1024, 32), START, cta(1, NESTED), loop, SYNC * fixed, read, n=(300, 1000))


def rank_of_a_thread_that_does_not_exist(fixed):
    """If all 32 flags are set, word 32 is read, which nothing writes."""
    flag = "ld.global.u32 %r9, [%own]; setp.eq.u32 %p1, %r9, 12345;"
    votes = "vote.sync.ballot.b32 %r11, %p1, -1; popc.b32 %r5, %r11;"
    rank = "mov.u32 %r12, %lanemask_lt; and.b32 %r12, %r11, %r12; popc.b32 %r4, %r12;"
    store = "setp.lt.u32 %p2, %r4, 31; @%p2 st.shared.u32 [%mine], 1;"
    read = f"setp.eq.u32 %p3, %r5, 32; mad.lo.u32 %r6, %r5, 4, %data; @%p3 ld.shared.u32 %y, [%r6+{-128 * fixed}];"
    return without_tries(flag, votes, rank, store, SYNC, read, "st.global.u32 [%own+4096], %y;")


def more_draws_than_instructions(fixed):
    """Two atomics draw 96 tickets, and the list has room for 64."""
    store = f"mad.lo.u32 %r5, %r4, 4, %data; st.shared.u32 [%r5+{8192 - 4 * 64}], 1;"
    draws = lines(DRAW, SYNC) if fixed else repeat(2, DRAW, SYNC), DRAW, when("%n", "eq", 777, store)
    return without_tries(thread(0, "st.shared.u32 [%bars], 0;"), SYNC, *draws, n=(0, 1000))


def counter_reset_by_an_outer_loop(fixed):
    """Tickets start at 100. Iteration 77 sets the counter to 0, so that the next store is before the array."""
    store = when("%r4", "lt", 200, "mad.lo.u32 %r5, %r4, 4, %data; st.shared.u32 [%r5+-400], 1;")
    reset = when("%i", "eq", 77, "st.shared.u32 [%bars], 0;")
    loops = repeat("%n", repeat(2, DRAW, store, counter="%j"), "" if fixed else reset)
    return without_tries(thread(0, "st.shared.u32 [%bars], 100;", loops), n=(1, 100))


def list_that_starts_again(fixed):
    """Lanes 0..15 append to a list, and start it anew in round 1. Lane 31, which they never meet, writes at its end."""
    item = "mad.wide.u32 %rd1, %i, 512, %rd20; mad.wide.u32 %rd1, %tid_, 4, %rd1; ld.global.u32 %r6, [%rd1];"
    votes = "setp.eq.u32 %p1, %r6, 12345; vote.sync.ballot.b32 %r11, %p1, -1;"
    rank = "mov.u32 %r12, %lanemask_lt; and.b32 %r12, %r11, %r12; popc.b32 %r4, %r12;"
    rank += "shfl.sync.idx.b32 %r5, %r4, 16, 31, -1;"
    put = (
        "add.u32 %r7, %r4, %r14; mad.lo.u32 %r10, %r7, 4, %data; @%p1 st.shared.u32 [%r10], %tid_; bar.warp.sync 65535;"
    )
    anew = f"setp.eq.u32 %p2, %i, {9 if fixed else 1}; @%p2 mov.u32 %r14, 0;"
    loop = repeat("%n", anew, item, votes, rank, when("%tid_", "lt", 16, put), "add.u32 %r14, %r14, %r5;")
    end = thread(31, "mad.lo.u32 %r15, %r14, 4, %data; st.shared.u32 [%r15], 7;")
    return without_tries("mov.u32 %r14, 0;", loop, end, n=(2, 2))


FOUND = {
    values_of_an_access_to_the_whole_ring: "out-of-bounds",
    guarded_load_into_its_own_address: "out-of-bounds",
    fence_of_a_thread_that_never_knew: "proxy-race",
    oversight_before_a_superseded_last_task: "data-race",
    list_that_starts_again: "data-race",
}


@pytest.mark.parametrize("kernel", FOUND)
def test_the_fault_is_found_and_its_twin_is_proved(kernel):
    assert (kernel(fixed=False), kernel(fixed=True)) == (FOUND[kernel], "proved")


@pytest.mark.parametrize(
    "kernel",
    [
        vague_address_that_seems_to_stand_still,
        ring_grows_after_a_turned_state_was_covered,
        rank_of_a_thread_that_does_not_exist,
    ],
)
def test_the_fault_keeps_the_proof_open_and_its_twin_is_proved(kernel):
    assert not kernel(fixed=False).startswith("proved")
    assert kernel(fixed=True) == "proved"


def test_tickets_are_capped_only_if_no_add_is_in_a_loop():
    assert more_draws_than_instructions(fixed=False) == "out-of-bounds"
    assert more_draws_than_instructions(fixed=True) == "proved"


def test_tickets_are_not_followed_where_an_outer_loop_resets_the_counter():
    assert not counter_reset_by_an_outer_loop(fixed=False).startswith("proved")
    assert counter_reset_by_an_outer_loop(fixed=True) == "proved"
