"""Persistent loops whose pieces of work differ in length, and counters that only some threads move."""

import pytest
from counted_ring import Ring
from kernels import PROXY_FENCE, SYNC, lines, outcome, repeat, set_up, thread, verify, when
from twins import Twins

from fenceproof.prove.induction.running_counts import SMALL_COUNTS

LONG = {"threads": 64, "n": (0, 1 << 20), "seconds": 20}
LENGTH = "and.b32 %r11, %i, 63; mad.wide.u32 %rd1, %r11, 4, %buffer; ld.global.nc.u32 %r11, [%rd1+1024];"
NEXT = "add.u32 %r13, %r13, 1;"


def uneven(name, adjust=""):
    """Each piece has as many steps as a table says, which may be none."""

    def loops(step):
        head = f"mov.u32 %j, 0; setp.lt.s32 %p2, %r11, 1; @%p2 bra {name}_end; {name}:"
        inner = lines(head, step, f"add.s32 %j, %j, 1; setp.lt.s32 %p2, %j, %r11; @%p2 bra {name}; {name}_end:")
        return repeat("%n", LENGTH, "and.b32 %r11, %r11, 1023;", adjust, inner)

    return loops


def prefetching(depth, ahead):
    """One role copies `ahead` steps before it reads, so the last steps of a piece copy nothing."""

    def place(count):
        stage = f"rem.u32 %r1, {count}, {depth}; div.u32 %r2, {count}, {depth}; and.b32 %r2, %r2, 1;"
        return stage + f"mad.lo.u32 %r3, %r1, 128, %data; mad.lo.u32 %r4, %r1, 8, %bars; add.u32 {count}, {count}, 1;"

    copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%r3], [%buffer], 128, [%r4];"

    def fetch():
        return lines(place("%r10"), thread(0, "mbarrier.arrive.expect_tx.shared.b64 _, [%r4], 128;", copy))

    wait = "full: mbarrier.try_wait.parity.shared.b64 %p1, [%r4], %r2; @!%p1 bra full;"
    read = lines(place("%r11"), wait, "ld.shared.u32 %y, [%r3]; st.shared.u32 [%mine+2048], %y;", PROXY_FENCE, SYNC)
    first = (when("%n", "gt", step, fetch()) for step in range(ahead))
    steps = repeat("%n", f"add.u32 %r5, %j, {ahead};", when("%r5", "lt", "%n", fetch()), read, counter="%j")
    return lines(set_up(*[1] * depth), "mov.u32 %r10, 0; mov.u32 %r11, 0;", repeat("%nctaid.x", *first, steps))


def counting_in_one_warp(bound):
    """As the head and the tail of a `cuda::pipeline` do, if only some threads use it."""
    pending = "add.u32 %r1, %r1, 1; sub.u32 %r3, %r1, %r2; add.u32 %r2, %r2, 1;"
    copy = "cp.async.ca.shared.global [%mine], [%own], 4;"
    producer = when("%tid_", "lt", 32, copy, pending, when("%r3", "eq", bound, "cp.async.wait_all;"))
    read = "ld.shared.u32 %y, [%data]; st.shared.u32 [%mine+2048], %y;"
    return lines("mov.u32 %r1, 0; mov.u32 %r2, 0;", repeat("%n", producer, SYNC, read, SYNC))


def by_product(steps):
    """The count is computed anew in each step, from the number of the piece."""
    count = f"mad.lo.u32 %r10, %r13, {steps}, %j;"
    return lambda step: lines("mov.u32 %r13, 0;", repeat("%nctaid.x", repeat("%n", count, step, counter="%j"), NEXT))


def taking_turns(skipped):
    """Warps 0 and 1 take every other piece, and each adds to its count the steps of those that it leaves out."""
    place = "and.b32 %r1, %x, 1; mad.lo.u32 %r1, %r1, 8, %bars; bfe.u32 %r2, %x, 1, 1; add.u32 %x, %x, 1;"

    def step(name, wait_at, arrive_at, flip):
        wait = f"{name}: mbarrier.try_wait.parity.shared.b64 %p1, [%r1+{wait_at}], %r2; @!%p1 bra {name};"
        return lines(place, f"xor.b32 %r2, %r2, {flip};", wait, f"mbarrier.arrive.shared.b64 _, [%r1+{arrive_at}];")

    pieces = "ld.global.u32 %r9, [%rd20]; and.b32 %r9, %r9, 1023; add.u32 %r8, %r9, %r9;"
    producer = thread(64, repeat("%r8", repeat("%n", step("empty", 16, 0, 1), counter="%j")))
    turns = "shr.u32 %r3, %tid_, 5; mul.lo.u32 %x, %r3, %n; add.u32 %r4, %r3, 1; sub.u32 %r5, 2, %r3;"
    steps = repeat("%n", step("full", 0, 16, 0), counter="%j")
    piece = lines("bar.sync %r4, 64;", steps, f"add.u32 %x, %x, {skipped};", "bar.arrive %r5, 64;")
    first, last = when("%r3", "eq", 1, "bar.arrive 1, 64;"), when("%r3", "eq", 0, "bar.sync 1, 64;")
    return lines(
        set_up(1, 1, 32, 32), pieces, producer, when("%tid_", "lt", 64, turns, first, repeat("%r9", piece), last)
    )


TWINS = {
    "a count that is a product": Twins(
        lines("add.u32 %r14, %n, 1; bra start; start:", Ring(3).kernel(by_product("%n"), by_product("HERE"))),
        "%r14",
        "%n",
        "deadlock or phase-race or data-race",
        LONG | {"grid": None, "seconds": 8},
    ),
    "roles that take turns": Twins(taking_turns("HERE"), "1", "%n", "deadlock", LONG | {"threads": 96}),
    "lengths from a table": Twins(
        Ring(3).kernel(uneven("fill"), uneven("read"), "HERE"), "", PROXY_FENCE, "proxy-race", LONG
    ),
    "a role that gives an empty piece one step": Twins(
        Ring(2).kernel(uneven("fill"), uneven("read", "max.s32 %r11, %r11, HERE;")), "1", "0", "deadlock", LONG
    ),
    "counters that only one warp moves": Twins(counting_in_one_warp("HERE"), "2", "1", "data-race", LONG),
}


@pytest.mark.parametrize("name", TWINS)
def test_only_the_flawed_twin_fails(name):
    TWINS[name].check()


def test_the_proof_says_that_it_needs_small_counts():
    assert SMALL_COUNTS in verify("fast", Ring(3).kernel(uneven("fill"), uneven("read")), **LONG).assumptions


def test_a_fault_in_a_late_piece_of_work_is_not_forgotten():
    late = when("%i", "eq", 70_000, "add.u32 %r10, %r10, 1;")
    result = verify("fast", Ring(3).kernel(uneven("fill"), uneven("read", late)), **{**LONG, "seconds": 3})
    assert result.verdict != "proved"


@pytest.mark.parametrize(("ahead", "is_sound"), [(2, True), (3, False)])
def test_a_ring_that_drains_in_each_piece_keeps_its_stage(ahead, is_sound):
    result = verify("fast", prefetching(3, ahead), grid=None, **LONG)
    assert result.verdict == ("proved" if is_sound else "violated"), outcome(result)


BLOCKS = lines(
    "and.b32 %r11, %i, 63; mad.wide.u32 %rd1, %r11, 8, %buffer; ld.global.nc.v2.u32 {%r11, %r12}, [%rd1+1024];",
    "sub.u32 %r11, %r12, %r11; add.u32 %r11, %r11, 255; shr.u32 %r11, %r11, 8;",
)


def rotated(name, count, *body):
    head = f"mov.u32 %j, 0; setp.eq.u32 %p2, {count}, 0; @%p2 bra {name}_end; {name}:"
    return lines(head, *body, f"add.u32 %j, %j, 1; setp.ne.u32 %p2, %j, {count}; @%p2 bra {name}; {name}_end:")


def in_fours(remainders):
    """As a compiler unrolls a loop whose length is a difference of loaded ends, which may wrap."""

    def loops(step):
        steps = [step.replace("empty", f"empty{k}") for k in range(7)]
        rest = (when("%r13", "gt", k, steps[4 + k]) for k in range(remainders))
        fours = rotated("fill", "%r13", *steps[:4])
        return repeat("%n", BLOCKS, "shr.u32 %r13, %r11, 2;", fours, "and.b32 %r13, %r11, 3;", *rest)

    return loops


def one_by_one(step):
    return repeat("%n", BLOCKS, rotated("read", "%r11", step))


@pytest.mark.parametrize(("remainders", "is_sound"), [(3, True), (2, False)])
def test_the_period_of_a_count_is_that_of_its_ring_however_a_role_is_unrolled(remainders, is_sound):
    result = verify("fast", Ring(3).kernel(in_fours(remainders), one_by_one), **{**LONG, "seconds": 40})
    assert result.verdict == ("proved" if is_sound else "violated"), outcome(result)
