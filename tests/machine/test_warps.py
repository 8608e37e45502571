"""`wgmma`, `ldmatrix` and `stmatrix`, divergence, local memory, and initialization under a guard."""

import pytest
from kernels import PROXY_FENCE, SYNC, SYNC_WARP, descriptor, fill, lines, outcome, thread, verify, wgmma, when
from twins import Twins

GROUP, FEW = {"threads": 128}, {"threads": 64}
DONE = "wgmma.wait_group.sync.aligned 0;"
READY = lines(fill(2048, 128), PROXY_FENCE, SYNC)
IN_REGISTERS = "{%r1, %r2, %r3, %r4}"
ROWS = "mad.lo.u32 %r1, %tid_, 16, %data;"
LOAD = "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r2}, [%r1]; st.global.u32 [%own], %r2;"
LOAD_TWO = "ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r2, %r3}, [%r1]; st.global.u32 [%own], %r3;"
STORE = "stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r1], {%tid_};"
WRITE, USE = "st.shared.u32 [%mine], %tid_;", "ld.shared.u32 %y, [%mine]; st.global.u32 [%own], %y;"
DEPOT = ".local .align 8 .b8 depot[16]; mov.u64 %rd1, depot;"
AT_INDEX = "mad.lo.u32 %r2, %r1, 4, %data; st.shared.u32 [%r2], %tid_;"


def poke(offset):
    return thread(0, f"st.shared.u32 [%data+{offset}], 0;")


BOUNDS, RACE = "out-of-bounds", "data-race"
TWINS = {
    "wgmma: no proxy fence": Twins(
        lines(fill(2048, 128), "HERE", SYNC, wgmma(), DONE), "", PROXY_FENCE, "proxy-race", GROUP
    ),
    "wgmma: the last word of A rewritten": Twins(
        lines(READY, wgmma(), poke("HERE"), DONE), "2044", "2048", RACE, GROUP
    ),
    "wgmma: A in registers": Twins(lines(READY, wgmma(IN_REGISTERS), poke("HERE"), DONE), "252", "256", RACE, GROUP),
    "wgmma: a barrier completes nothing": Twins(
        lines(READY, wgmma(), "HERE", SYNC, poke(0), DONE), "", DONE, RACE, GROUP
    ),
    "wgmma: never committed": Twins(
        lines(
            READY,
            wgmma().replace("wgmma.commit_group.sync.aligned;", "HERE"),
            DONE,
            SYNC,
            poke(0),
            "wgmma.commit_group.sync.aligned;",
            DONE,
        ),
        "",
        "wgmma.commit_group.sync.aligned;",
        RACE,
        GROUP,
    ),
    "wgmma: exit in flight": Twins(lines(READY, wgmma(), "HERE"), "", DONE, "early-exit", GROUP),
    "wgmma: an operand outside shared memory": Twins(
        lines(fill(2048, 128, 6144), PROXY_FENCE, SYNC, wgmma(offset="HERE"), DONE), "7168", "6144", BOUNDS, GROUP
    ),
    "wgmma: an operand that nobody wrote": Twins(
        lines(READY, wgmma(offset="HERE"), DONE), "256", "0", "uninitialized", GROUP
    ),
    "wgmma: three warps": Twins(
        lines(READY, when("%tid_", "lt", "HERE", wgmma(), DONE), SYNC), "96", "128", "divergence", GROUP
    ),
    "wgmma: a descriptor for each warp": Twins(
        lines(READY, "and.b32 %r5, %tid_, HERE;", wgmma(IN_REGISTERS).replace(descriptor(), descriptor("%r5")), DONE),
        "96",
        "0",
        "divergence",
        GROUP,
    ),
    "ldmatrix: a misaligned row": Twins(
        lines(fill(256, 32), SYNC, ROWS, LOAD.replace("%r1", "%r1+HERE")), "8", "16", "misaligned", {}
    ),
    "ldmatrix: only the first lanes give addresses": Twins(
        lines(fill(128, 32, 8064), SYNC, ROWS, "add.u32 %r1, %r1, 8064; HERE"), LOAD_TWO, LOAD, BOUNDS, {}
    ),
    "ldmatrix: a row that nobody wrote": Twins(lines(WRITE, SYNC, ROWS, "HERE"), LOAD_TWO, LOAD, "uninitialized", {}),
    "stmatrix: two warps on one tile": Twins(
        lines("and.b32 %r1, %tid_, HERE; mad.lo.u32 %r1, %r1, 16, %data;", STORE), "31", "63", RACE, FEW
    ),
    "stmatrix: two rows at one address": Twins(
        lines("and.b32 %r1, %tid_, HERE; mad.lo.u32 %r1, %r1, 16, %data;", STORE), "3", "7", RACE, {}
    ),
    "a shuffle that a lane of its mask skips": Twins(
        lines(when("%tid_", "lt", 16, "shfl.sync.idx.b32 %r1, %tid_, 0, 31, HERE;"), SYNC),
        "-1",
        "65535",
        "divergence or deadlock",
        {},
    ),
    "a barrier that an input splits": Twins(
        lines("mul.lo.u32 %r1, %n, HERE;", when("%tid_", "lt", "%r1", "bar.sync 1, 32;"), SYNC_WARP),
        "16",
        "32",
        "divergence",
        {},
    ),
    "an index kept in local memory": Twins(
        lines(DEPOT, "st.local.u32 [%rd1], %tid_; st.local.u32 [%rd1+4], %n; ld.local.u32 %r1, [%rd1+HERE];", AT_INDEX),
        "4",
        "0",
        RACE,
        {},
    ),
    "a local word overwritten in part": Twins(
        lines(DEPOT, "st.local.u32 [%rd1], %tid_; st.local.u8 [%rd1+HERE], 0; ld.local.u32 %r1, [%rd1];", AT_INDEX),
        "0",
        "1",
        RACE,
        {},
    ),
    "a local word overwritten by some lanes": Twins(
        lines(
            DEPOT,
            "st.local.u32 [%rd1], %tid_;",
            thread(5, "st.local.u32 [%rd1], HERE;"),
            "ld.local.u32 %r1, [%rd1];",
            AT_INDEX,
        ),
        "6",
        "32",
        RACE,
        {},
    ),
    "a local array indexed by an input": Twins(
        lines(
            DEPOT,
            "st.local.v2.u32 [%rd1], {%tid_, %tid_}; st.local.v2.u32 [%rd1+8], {%tid_, HERE};",
            "mad.wide.u32 %rd2, %n, 4, %rd1; ld.local.u32 %r1, [%rd2];",
            AT_INDEX,
        ),
        "%x",
        "%tid_",
        RACE,
        {},
    ),
    "read under a wider guard than written": Twins(
        lines(when("%tid_", "lt", "%n", WRITE), SYNC, "add.u32 %r5, %n, HERE;", when("%tid_", "lt", "%r5", USE)),
        "1",
        "0",
        "uninitialized",
        {"n": (0, 40)},
    ),
    "written on one side of a branch": Twins(
        lines(when("%tid_", "lt", "%n", WRITE), when("%tid_", "HERE", "%n", WRITE), SYNC, USE),
        "gt",
        "ge",
        "uninitialized",
        {"n": (0, 40)},
    ),
    "written under a predicate": Twins(
        lines(f"setp.lt.u32 %p1, %n, HERE; @%p1 {WRITE}", SYNC, USE), "3", "4", "uninitialized", {}
    ),
}


@pytest.mark.parametrize(("last_step", "expected"), [(1, "proved"), (2, "proved, data-race")])
def test_lanes_agree_on_a_reduction_that_follows_another(last_step, expected):
    """As in a softmax, where every lane stores the warp's maximum, and later its sum."""

    def reduction(steps, offset):
        exchanges = (f"shfl.sync.bfly.b32 %f2, %f1, {step}, 31, -1; add.f32 %f1, %f1, %f2;" for step in steps)
        return lines(*exchanges, f"st.shared.f32 [%data+{offset}], %f1;")

    start = "ld.global.f32 %f3, [%own]; mul.f32 %f1, %f3, %f3;"
    between = "sub.f32 %f4, %f3, %f1; ex2.approx.f32 %f5, %f4; add.f32 %f6, %f5, %f5;"
    second = reduction((16, 8, 4, 2, last_step), 4).replace("%f2", "%f7").replace("%f1", "%f6")
    assert outcome(verify("fast", lines(start, reduction((16, 8, 4, 2, 1), 0), between, second))) == expected


@pytest.mark.parametrize("name", TWINS)
def test_only_the_flawed_twin_fails(name):
    TWINS[name].check()
