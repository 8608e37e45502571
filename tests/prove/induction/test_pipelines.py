"""Pipelines whose length, first stage or next step come from memory."""

import pytest
from kernels import PROXY_FENCE, SYNC, lines, outcome, set_up, thread, verify, when

from fenceproof.reductions import Reduction

LENGTHS = "ld.global.u32 %r1, [%rd20]; ld.global.u32 %r2, [%rd20+4];"
ROWS = "mad.lo.u32 %r10, %tid_, 16, %data; xor.b32 %r11, %tid_, 32; mad.lo.u32 %r11, %r11, 16, %data;"
LOAD = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r20, %r21, %r22, %r23}, [%r11]; st.global.u32 [%own], %r20;"
COPY = "cp.async.cg.shared.global [%r10], [%rd20], 16; cp.async.commit_group;"
ARRIVED = lines("cp.async.wait_group 0;", SYNC)
CURSOR = ".reg .b32 %stage, %parity, %bar, %slot; .reg .pred %wraps; mov.u32 %stage, 0; mov.u32 %parity, 0;"
RING = lines(CURSOR, set_up(1, 1, 32, 32, sync=lines(PROXY_FENCE, SYNC)))
PLACES = "mad.lo.u32 %bar, %stage, 8, %bars; mad.lo.u32 %slot, %stage, 128, %data;"
NEXT = "setp.eq.u32 %wraps, %stage, 1; xor.b32 %stage, %stage, 1; @%wraps xor.b32 %parity, %parity, 1;"
FILL = lines(
    "mbarrier.arrive.expect_tx.shared.b64 _, [%bar], 128;",
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%slot], [%rd20], 128, [%bar];",
)
USE = "mad.lo.u32 %r5, %tid_, 4, %slot; ld.shared.u32 %y, [%r5]; st.global.u32 [%own], %y;"
RELEASE = lines(PROXY_FENCE, "mbarrier.arrive.shared.b64 _, [%bar+16];")


def proof(*parts, **launch):
    return verify("fast", lines(*parts), without=[Reduction.TRIES], threads=64, **launch)


def wait(offset, parity):
    return f"{{ again: mbarrier.try_wait.parity.shared.b64 %ok, [%bar+{offset}], {parity}; @!%ok bra again; }}"


AWAIT_EMPTY = lines(PLACES, "xor.b32 %x, %parity, 1;", wait(16, "%x"))
AWAIT_FULL = lines(PLACES, wait(0, "%parity"))
PRODUCE, CONSUME = lines(AWAIT_EMPTY, FILL, NEXT), lines(AWAIT_FULL, USE, RELEASE, NEXT)


def roles(producer, consumer):
    return lines(RING, thread(32, producer), when("%tid_", "lt", 32, consumer))


def counting_down(read_step):
    """As in FlashAttention's backward pass, the parity of the block's number gives the stage."""
    blocks = "sub.s32 %r3, %r2, %r1; add.s32 %r3, %r3, 63; div.s32 %r3, %r3, 64; add.s32 %r3, %r3, -1;"
    least = "div.s32 %r4, %r1, %n; max.s32 %r4, %r4, 0; setp.lt.s32 %p1, %r3, %r4; @%p1 ret;"
    first = "rem.s32 %r5, %r3, 2; setp.eq.s32 %p1, %r5, 1; selp.b32 %r5, 1024, 0, %p1;"
    start = "add.u32 %r10, %r10, %r5; add.u32 %r11, %r11, %r5;"
    step = "and.b32 %r6, %r3, 1; setp.eq.u32 %p2, %r6, 1; selp.b32 %r6, -1024, 1024, %p2;"
    prefetch = f"setp.gt.s32 %p3, %r3, %r4; @!%p3 bra last; add.s32 %r10, %r10, %r6; {COPY} last:"
    again = (
        f"selp.b32 %r7, {-read_step}, {read_step}, %p2; add.s32 %r11, %r11, %r7; add.s32 %r3, %r3, -1; @%p3 bra head;"
    )
    loop = "head:", ARRIVED, step, prefetch, LOAD, again
    return proof(LENGTHS, ROWS, blocks, least, first, start, COPY, *loop, n=(1, 1000))


@pytest.mark.parametrize(("read_step", "expected"), [(1024, "proved"), (0, "data-race")])
def test_a_pointer_that_a_counter_moves_between_two_stages(read_step, expected):
    assert outcome(counting_down(read_step)) == expected


def searching(barrier):
    """The search for the next block that is not masked also says whether to fetch one."""
    search = lines(
        "seek: add.s32 %i, %i, 1; setp.ge.s32 %p1, %i, %n; mov.pred %p2, 0; @%p1 bra found;",
        "mad.wide.s32 %rd1, %i, 4, %rd20; ld.global.u32 %x, [%rd1]; setp.eq.u32 %p1, %x, 0;",
        "mov.pred %p2, -1; @%p1 bra seek; found:",
    )
    stages = "add.u32 %r11, %r13, %r6; xor.b32 %r6, %r6, 1024; add.u32 %r10, %r12, %r6;"
    prefetch, again = f"{stages} @!%p2 bra last; {COPY} last:", "setp.lt.s32 %p1, %i, %n; @%p1 bra head;"
    loop = "head:", search, "cp.async.wait_group 0;", barrier, prefetch, LOAD, again
    return proof(
        ROWS, COPY, "mov.u32 %i, 0; mov.u32 %r6, 0; mov.u32 %r12, %r10; mov.u32 %r13, %r11;", *loop, n=(1, 1 << 20)
    )


@pytest.mark.parametrize(("barrier", "expected"), [(SYNC, "proved"), ("", "data-race")])
def test_a_search_is_followed_once_an_alarm_turns_on_its_end(barrier, expected):
    assert outcome(searching(barrier)) == expected


def up_to(limit, label, *body):
    test = f"{label}: setp.ge.s32 %p1, %i, {limit}; @%p1 bra {label}_end;"
    return lines(test, *body, f"add.s32 %i, %i, 1; bra {label}; {label}_end:")


def skipping(label, step, relation):
    entry = (
        f"mad.wide.s32 %rd1, %i, 1, %rd20; ld.global.u8 %r1, [%rd1]; setp.{relation} %p2, %r1, 0; @%p2 bra {label}_on;"
    )
    return up_to("%n", label, entry, step, f"{label}_on:")


@pytest.mark.parametrize(("relation", "is_proved"), [("eq.u32", True), ("ne.u32", False)])
def test_roles_that_skip_the_same_steps_keep_together(relation, is_proved):
    body = "mov.u32 %i, 0;", roles(skipping("fill", PRODUCE, "eq.u32"), skipping("use", CONSUME, relation))
    assert (proof(*body, n=(0, 1 << 20)).verdict == "proved") == is_proved


def by_fours(label, step):
    """As a compiler unrolls a loop: both parts count down to 0."""
    start = "and.b32 %r6, %r1, 3; sub.s32 %r7, %r1, %r6; setp.lt.s32 %p1, %r1, 4; @%p1 bra rest;"
    whole = f"{label}:", *[step] * 4, f"add.s32 %r7, %r7, -4; setp.ne.s32 %p1, %r7, 0; @%p1 bra {label};"
    rest = "rest: setp.eq.s32 %p1, %r6, 0; @%p1 bra done; one:", step
    return lines(start, *whole, *rest, "add.s32 %r6, %r6, -1; setp.ne.s32 %p1, %r6, 0; @%p1 bra one; done:")


@pytest.mark.parametrize(("end", "is_proved"), [("%r1", True), ("%r2", False)])
def test_an_unrolled_producer_feeds_two_loops_in_a_row(end, is_proved):
    start = LENGTHS, "setp.lt.s32 %p1, %r1, 1; @%p1 ret; max.s32 %r3, %r2, 0; min.s32 %r3, %r3, %r1; mov.u32 %i, 0;"
    consumer = lines(up_to("%r3", "masked", CONSUME), up_to(end, "plain", CONSUME))
    assert (proof(*start, roles(by_fours("fill", PRODUCE), consumer)).verdict == "proved") == is_proved


def work_queue(is_over):
    """The producer hands on each number that it draws, and -1 after the last."""
    draw = "atom.global.add.u32 %r1, [%rd20], 1; setp.lt.s32 %p2, %r1, %n; selp.b32 %r2, %r1, -1, %p2;"
    announce = "st.shared.u32 [%slot+1024], %r2; @%p2 bra fetch; mbarrier.arrive.shared.b64 _, [%bar]; ret; fetch:"
    fill = FILL.replace("%rd20", "%buffer")
    producer = lines("draw:", draw, AWAIT_EMPTY, announce, fill, NEXT, "bra draw;")
    told = f"ld.shared.u32 %r1, [%slot+1024]; setp.{is_over}.s32 %p2, %r1, 0; @%p2 ret;"
    return proof(roles(producer, lines("take:", AWAIT_FULL, told, RELEASE, NEXT, "bra take;")), n=(0, 1000), grid=None)


def test_the_numbers_of_a_work_queue_are_taken_not_to_be_negative():
    result = work_queue("lt")
    assert outcome(result) == "proved"
    assert any("draw their work" in assumption for assumption in result.assumptions)
    assert work_queue("le").verdict == "violated"
