"""Places that a scan, a ballot or an atomic add gives. Each fault must stop the proof itself, with no try to help."""

import pytest
from kernels import SYNC, SYNC_WARP, lines, outcome, repeat, thread, verify, when
from twins import Twins

from fenceproof.prove import engine
from fenceproof.reductions import Reduction

BLOCK = {"threads": 128, "without": [Reduction.TRIES], "seconds": 20}
LANE, WARP, FLAG, RANK, TOTAL = "%r1", "%r2", "%r3", "%r4", "%r5"
SUMS, COUNTER = 4096, "[%bars]"


def flag(item=0, register=FLAG):
    test = f"ld.global.u32 %r9, [%own+{512 * item}]; and.b32 %r9, %r9, 3; setp.ne.u32 %p1, %r9, 0;"
    return f"{test} selp.u32 {register}, 1, 0, %p1;"


START = lines(f"and.b32 {LANE}, %tid_, 31; shr.u32 {WARP}, %tid_, 5;", flag())


def place(rank=RANK, offset=0):
    return f"mad.lo.u32 %r10, {rank}, 4, %data; st.shared.u32 [%r10+{offset}], %tid_;"


def if_flag(*body, register=FLAG):
    return when(register, "ne", 0, *body)


def copy_out(relation="lt", limit=TOTAL, index="%tid_"):
    return when(index, relation, limit, "ld.shared.u32 %y, [%mine]; st.global.u32 [%own+4096], %y;")


def ballot(below="%lanemask_lt"):
    votes = f"setp.ne.u32 %p1, {FLAG}, 0; vote.sync.ballot.b32 %r11, %p1, -1; popc.b32 {TOTAL}, %r11;"
    return f"{votes} mov.u32 %r12, {below}; and.b32 %r12, %r11, %r12; popc.b32 {RANK}, %r12;"


def warp_scan(steps="1 2 4 8 16", share=FLAG):
    """Leaves the warp's sum in its last lane."""
    step = "shfl.sync.up.b32 %r11|%p2, {0}, {1}, 0, -1; @%p2 add.u32 {0}, {0}, %r11;"
    scan = (step.format(TOTAL, distance) for distance in steps.split())
    return lines(f"mov.u32 {TOTAL}, {share};", *scan, f"sub.u32 {RANK}, {TOTAL}, {share};")


def across_warps(relation="lt"):
    post = when(LANE, "eq", 31, f"mad.lo.u32 %r11, {WARP}, 4, %data; st.shared.u32 [%r11+{SUMS}], {TOTAL};")
    add = "ld.shared.u32 %r11, [%data+{0}]; add.u32 {1}, {1}, %r11;"
    add += "setp.{2}.u32 %p2, {3}, {4}; @%p2 add.u32 {5}, {5}, %r11;"
    sums = (add.format(SUMS + 4 * warp, TOTAL, relation, warp, WARP, RANK) for warp in range(4))
    return lines(post, SYNC, f"mov.u32 {TOTAL}, 0;", *sums)


def scan_in_memory():
    step = "mov.u32 %r11, 0; setp.ge.u32 %p2, %tid_, {0}; @%p2 ld.shared.u32 %r11, [%mine+{1}];"
    post = f"st.shared.u32 [%mine+{SUMS}], {RANK};"
    steps = (
        lines(step.format(1 << k, SUMS - (4 << k)), SYNC, f"add.u32 {RANK}, {RANK}, %r11;", post, SYNC)
        for k in range(7)
    )
    return lines(f"mov.u32 {RANK}, {FLAG};", post, SYNC, *steps, f"ld.shared.u32 {TOTAL}, [%data+{SUMS + 508}];")


def reset(start=0):
    return lines(thread(0, f"st.shared.u32 {COUNTER}, {start};"), SYNC)


def draw(size=1):
    return f"atom.shared.add.u32 {RANK}, {COUNTER}, {size};"


READ_COUNTER = lines(SYNC, f"ld.shared.u32 {TOTAL}, {COUNTER};")
IN_OWN_ROW = f"mad.lo.u32 {RANK}, {WARP}, 32, {RANK};"
SECOND = lines(flag(1, "%r6"), f"add.u32 %r7, {FLAG}, %r6;")
OTHER_SIDE = (
    f"add.u32 %r12, %tid_, HERE; sub.u32 %r12, %r12, {RANK}; setp.eq.u32 %p2, {FLAG}, 0; @%p2 mov.u32 {RANK}, %r12;"
)
EACH_ITEM = "mad.wide.u32 %rd1, %i, 512, %own; ld.global.u32 %r6, [%rd1];"

FOR_ITS_WARP = lines(
    ballot(), "mov.u32 %r13, 0;", when(LANE, "eq", 0, f"atom.shared.add.u32 %r13, {COUNTER}, {TOTAL};"),
    f"shfl.sync.idx.b32 %r13, %r13, HERE, 31, -1; add.u32 {RANK}, {RANK}, %r13;",
)  # fmt: skip
NEXT_ITEM = "mad.wide.u32 %rd1, %i, 512, %rd20; mad.wide.u32 %rd1, %tid_, 4, %rd1; ld.global.u32 %r6, [%rd1];"
NEXT_FLAG = lines(NEXT_ITEM, f"and.b32 %r6, %r6, 3; setp.ne.u32 %p1, %r6, 0; selp.u32 {FLAG}, 1, 0, %p1;")


def appended(gap):
    """One warp adds the items of each round to the end of a list, whose length is in %r14."""
    each = NEXT_FLAG, ballot(), f"add.u32 {RANK}, {RANK}, %r14;", if_flag(place()), f"add.u32 %r14, %r14, {TOTAL};"
    return lines("mov.u32 %r14, 0;", repeat("%n", *each, f"add.u32 %r14, %r14, {gap};", SYNC), copy_out(limit="%r14"))


def twins(kind, flawed, sound, *body, **launch):
    return Twins(lines(START, *body), flawed, sound, kind, BLOCK | launch)


TWINS = {
    "a ballot's lanes": twins(
        "data-race", "%lanemask_eq", "%lanemask_lt", ballot("HERE"), IN_OWN_ROW, if_flag(place())
    ),
    "a lane that has not voted": twins("data-race", place(), if_flag(place()), ballot(), IN_OWN_ROW, "HERE"),
    "a read past a warp's list": twins(
        "uninitialized", "le", "lt", ballot(), IN_OWN_ROW, if_flag(place()), SYNC_WARP, copy_out("HERE", index=LANE)
    ),
    "ballots of several warps": twins(
        "data-race", "eq", "lt", ballot(), across_warps("HERE"), if_flag(place()), SYNC, copy_out()
    ),
    "a step of a scan": twins(
        "data-race", warp_scan("1 2 4 16"), warp_scan(), "HERE", across_warps(), if_flag(place())
    ),
    "a read past a block's list": twins(
        "uninitialized", "le", "lt", warp_scan(), across_warps(), if_flag(place()), SYNC, copy_out("HERE")
    ),
    "a list that is one too short": twins(
        "out-of-bounds", "7684", "7680", warp_scan(), across_warps(), place(offset="HERE").replace("st.", "@%p1 st.")
    ),
    "two items of a thread": twins(
        "data-race", "1", FLAG, SECOND, warp_scan(share="%r7"), across_warps(), if_flag(place()),
        f"add.u32 {RANK}, {RANK}, HERE;", if_flag(place(), register="%r6"),
    ),
    "both sides of a partition": twins(
        "data-race", "64", TOTAL, warp_scan(), across_warps(), OTHER_SIDE, place(), SYNC, copy_out(limit=128)
    ),
    "a scan in shared memory": twins(
        "uninitialized", "0", "-4", scan_in_memory(), if_flag(place(offset="HERE")), SYNC, copy_out()
    ),
    "a sum of a warp": twins(
        "uninitialized", "add", "max", ballot(), IN_OWN_ROW, if_flag(place()), SYNC_WARP,
        f"redux.sync.add.u32 {TOTAL}, {FLAG}, -1; HERE.u32 {TOTAL}, {TOTAL}, {TOTAL};", copy_out(index=LANE),
    ),
    "tickets of no size": twins("data-race", "0", "1", reset(), if_flag(draw("HERE"), place())),
    "a ticket for two places": twins("data-race", "1", "2", reset(), if_flag(draw("HERE"), place(), place(offset=4))),
    "a read past the last ticket": twins(
        "uninitialized", "le", "lt", reset(), if_flag(draw(), place()), READ_COUNTER, copy_out("HERE")
    ),
    "a ticket that is not used": twins(
        "uninitialized", draw(), draw() + place(), reset(), SECOND, if_flag(draw(), place()),
        if_flag("HERE", register="%r6"), READ_COUNTER, copy_out(),
    ),
    "a counter that does not start at 0": twins(
        "uninitialized", "1", "0", reset("HERE"), if_flag(draw(), place()), READ_COUNTER, copy_out()
    ),
    "a counter that goes back": twins(
        "data-race", "-1", "1", reset(256), draw(), place(), f"red.shared.add.u32 {COUNTER}, HERE;"
    ),
    "a counter that is set again": twins(
        "data-race", "0", "256", reset(), draw(), f"mov.u32 %r13, {RANK};", SYNC,
        reset("HERE"), draw(), place(), place("%r13")
    ),
    "a second draw": twins(
        "out-of-bounds", draw(), "", reset(), "HERE", draw(), place(offset=7680)
    ),
    "a later draw of more": twins(
        "out-of-bounds", "2", "1", reset(), draw(), place(offset=7168), f"red.shared.add.u32 {COUNTER}, HERE;"
    ),
    "a list that overflows": twins(
        "out-of-bounds", "130", "128", reset(),
        repeat("%n", EACH_ITEM, if_flag(draw(), when(RANK, "lt", "HERE", place(offset=7680)), register="%r6")),
        n=(0, 12),
    ),
    "a list that is cut short": twins(
        "uninitialized", "100", "128", reset(),
        repeat("%n", EACH_ITEM, if_flag(draw(), when(RANK, "lt", "HERE", place()), register="%r6")),
        READ_COUNTER, copy_out(), n=(0, 12),
    ),
    "a ticket that one lane draws for its warp": twins(
        "data-race", "1", "0", reset(), FOR_ITS_WARP, if_flag(place()), READ_COUNTER, copy_out()
    ),
    "a read past the tickets of warps": twins(
        "uninitialized", "le", "lt", reset(), FOR_ITS_WARP.replace("HERE", "0"), if_flag(place()), READ_COUNTER,
        copy_out("HERE"),
    ),
    "a counter that each round sets again": twins(
        "out-of-bounds", "", reset(), reset(),
        repeat("%n", NEXT_FLAG, if_flag(draw(), place(offset=7680)), READ_COUNTER, SYNC, "HERE"), n=(0, 1 << 20),
    ),
    "a list that each round appends to": twins("uninitialized", "1", "0", appended("HERE"), threads=32, n=(0, 60)),
    "a list that outgrows its array": twins(
        "out-of-bounds", "", "min.u32 %n, %n, 64;", "HERE", appended(0), threads=32, n=(0, 65)
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TWINS)
def test_the_twin_is_proved_and_the_fault_is_not(name, monkeypatch):
    body, flawed, sound, kind, launch = TWINS[name]
    assert outcome(verify("fast", body.replace("HERE", sound), **launch)) == "proved"
    monkeypatch.setattr(engine, "_STEPS_TO_CLOSE", 300)  # or each would fork until the time limit
    result = verify("fast", body.replace("HERE", flawed), **launch)
    is_open = any(f'kind = "{kind}"' in reason.remedy for reason in result.reasons)
    assert is_open or outcome(result) == kind
