"""Faults that need a value, or a pointer, that one run would not give. None may be proved, and each twin must be."""

import pytest
from faults import FEW, RACE, READ_OTHER, READ_OWN, WIDE, WRITE, Fault, race_if
from kernels import (
    SYNC,
    cta,
    fill,
    lines,
    repeat,
    spin,
    thread,
    when,
)


def after_two_stores(first, second, test):
    """Threads 0 and 32 store these values, with HERE between them."""
    store = "st.relaxed.cta.shared.u32 [%data], {};"
    stores = lines(thread(0, store.format(first)), "HERE", thread(32, store.format(second)))
    return lines(stores, SYNC, "ld.shared.u32 %y, [%data];", test)


FAULTS = {
    "a write that depends on data": Fault(
        lines("ld.global.u8 %r2, [%own+4096];", when("%r2", "ne", "HERE", WRITE), READ_OWN), "77", "256", {"threads": 2}
    ),
    "the first of two strong stores wins": Fault(after_two_stores(1, 2, race_if("%y", "eq", 1)), "", SYNC, FEW),
    "the second of two strong stores wins": Fault(after_two_stores(2, 1, race_if("%y", "eq", 2)), "", SYNC, FEW),
    "any lane's strong store wins": Fault(
        lines("st.relaxed.cta.shared.u32 [%data], HERE;", SYNC, "ld.shared.u32 %y, [%data];", race_if("%y", "eq", 5)),
        "%tid_",
        "4",
        {"threads": 8},
        shown=False,
    ),
    "a global word written before a loop": Fault(
        lines(
            thread(0, "st.global.u32 [%flags], HERE;"),
            SYNC,
            repeat(3, SYNC),
            "ld.global.u32 %y, [%flags];",
            race_if("%y", "eq", 1),
        ),
        "1",
        "2",
        FEW,
    ),
    "a global word written before a loop, among flags": Fault(
        lines(
            thread(0, "st.global.u32 [%flags], HERE; st.release.gpu.global.u32 [%flags+4], 1;"),
            thread(32, spin("ld.acquire.gpu.global.u32 %x, [%flags+4];")),
            SYNC,
            repeat(3, SYNC),
            "ld.global.u32 %y, [%flags];",
            race_if("%y", "eq", 1),
        ),
        "1",
        "2",
        FEW,
    ),
    "a global word updated by atomics": Fault(
        lines(
            "red.global.add.u32 [%flags+HERE], 1;",
            SYNC,
            repeat(3, SYNC),
            "ld.global.u32 %y, [%flags];",
            race_if("%y", "eq", 2),
        ),
        "0",
        "4",
        {"threads": 2},
    ),
    "a word overwritten in part": Fault(
        lines(
            thread(0, "st.shared.u32 [%data], 0; st.shared.u8 [%data+HERE], 1;"),
            SYNC,
            "ld.shared.u32 %y, [%data];",
            race_if("%y", "ne", 0),
        ),
        "3",
        "4",
        FEW,
    ),
    "a word overwritten by a copy": Fault(
        lines(
            thread(
                0,
                lines(
                    "st.shared.u32 [%data], 0; cp.async.ca.shared.global [%data+HERE], [%buffer], 4;",
                    "cp.async.wait_all;",
                ),
            ),
            SYNC,
            "ld.shared.u32 %y, [%data];",
            race_if("%y", "ne", 0),
        ),
        "0",
        "4",
        FEW,
        shown=False,
    ),
    "a word overwritten for one input": Fault(
        lines(
            thread(0, "st.shared.u32 [%data], 0; setp.eq.u32 %p1, %n, HERE; @%p1 st.shared.u32 [%data], 1;"),
            SYNC,
            "ld.shared.u32 %y, [%data];",
            race_if("%y", "ne", 0),
        ),
        "4321",
        "-1",
        WIDE,
    ),
    "the last of many CTAs": Fault(
        thread(0, lines("rem.u32 %j, %cta, HERE; mad.wide.u32 %rd1, %j, 4, %buffer;", "st.global.u32 [%rd1], %cta;")),
        "1999",
        "2000",
        {"grid": 2000},
    ),
    "a pointer that can be shared or global": Fault(
        lines(
            "cvt.u64.u32 %rd1, HERE; cvta.shared.u64 %rd1, %rd1; setp.eq.u32 %p1, %n, 2;",
            "selp.b64 %rd1, %rd1, %own, %p1; st.u32 [%rd1], %tid_;",
        ),
        "%data",
        "%mine",
        FEW,
    ),
    "a pointer passed through shared memory": Fault(
        lines(
            thread(0, "st.shared.u64 [%data], %buffer;"),
            SYNC,
            lines("ld.shared.u64 %rd1, [%data]; mad.wide.u32 %rd1, %tid_, HERE, %rd1;", "st.global.u32 [%rd1], %tid_;"),
        ),
        "0",
        "4",
        FEW,
    ),
    "a pointer passed through local memory": Fault(
        lines(
            ".local .align 8 .b64 slot[1]; st.local.u64 [slot], %buffer;",
            "ld.local.u64 %rd1, [slot]; mad.wide.u32 %rd1, %tid_, HERE, %rd1;",
            "st.global.u32 [%rd1], %tid_;",
        ),
        "0",
        "4",
        FEW,
    ),
    "a pointer shuffled in halves": Fault(
        lines(
            lines(
                "mov.b64 {%r1, %r2}, %buffer; shfl.sync.idx.b32 %r1, %r1, 0, 31, -1;",
                "shfl.sync.idx.b32 %r2, %r2, 0, 31, -1;",
            ),
            lines("mov.b64 %rd1, {%r1, %r2}; mad.wide.u32 %rd1, %tid_, HERE, %rd1;", "st.global.u32 [%rd1], %tid_;"),
        ),
        "0",
        "4",
        FEW,
    ),
    "a pointer rounded down": Fault("and.b64 %rd1, %own, HERE; st.global.u32 [%rd1], %tid_;", "-16", "-4", FEW),
    "a pointer with a flipped bit": Fault(
        "st.global.u32 [%own], 1; HERE xor.b64 %rd1, %own, 4; st.global.u32 [%rd1], 2;", "", SYNC, FEW
    ),
    "a pointer as a difference": Fault(
        lines(
            "sub.u64 %rd1, %buffer, %flags; add.u64 %rd1, %rd1, %flags;",
            "mad.wide.u32 %rd1, %tid_, HERE, %rd1; st.global.u32 [%rd1], %tid_;",
        ),
        "0",
        "4",
        FEW,
    ),
    "a barrier that depends on the clock": Fault(
        lines("mov.u32 %y, HERE; and.b32 %y, %y, 1;", when("%y", "eq", 0, "bar.sync 1, 64;")),
        "%clock",
        "%n",
        FEW,
        shown=False,
    ),
    "floats that are neither less nor more": Fault(
        lines(
            "ld.global.f32 %f0, [%buffer+4096];",
            WRITE,
            "setp.lt.f32 %p1, %f0, 0f00000000; @%p1 bar.sync 0;",
            "HERE",
            READ_OTHER,
        ),
        "setp.ge.f32 %p1, %f0, 0f00000000; @%p1 bar.sync 0;",
        "@!%p1 bar.sync 0;",
        FEW,
    ),
    "a carry": Fault(
        lines("add.cc.u32 %x, %tid_, HERE; addc.u32 %y, 0, 0;", when("%y", "eq", 1, RACE)), "-60", "-63", FEW
    ),
    "a barrier that depends on ldmatrix": Fault(
        lines(
            fill(256, 64),
            SYNC,
            lines(
                "and.b32 %r1, %tid_, 7; mad.lo.u32 %r1, %r1, 16, %data;",
                "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%y}, [%r1];",
            ),
            when("HERE", "lt", 7, SYNC, "ret;"),
            SYNC,
        ),
        "%y",
        "%n",
        FEW,
    ),
    "a counter cleared by one CTA while others add": Fault(
        lines(cta("HERE", thread(0, "st.global.u32 [%flags], 0;")), SYNC, "red.global.add.u32 [%flags], 1;"),
        "2",
        "3",
        {"grid": 3},
        shown=False,
    ),
    "a read of the next CTA's result": Fault(
        lines("mad.wide.u32 %rd1, %cta, 8, %buffer; st.global.u32 [%rd1], 1;", "ld.global.u32 %y, [%rd1+HERE];"),
        "800",
        "804",
        {"threads": 1, "grid": 200},
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_found(name):
    FAULTS[name].check_fault()


@pytest.mark.parametrize("name", FAULTS)
def test_the_twin_is_proved(name):
    FAULTS[name].check_twin()
