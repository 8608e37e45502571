"""Faults that the first rounds of a loop would not show. None may be proved, and each twin must be."""

import pytest
from faults import RACE, READ_OTHER, WIDE, WRITE, Fault, race_if
from kernels import (
    PROXY_FENCE,
    SYNC,
    arrive,
    bulk_load,
    expect,
    lines,
    repeat,
    set_up,
    thread,
    wait,
    when,
)


def counting(start, step, test):
    """%r5 starts as `start`, and changes by `step` in every round."""
    return lines(f"mov.u32 %r5, {start};", repeat("%n", SYNC, step, test))


def exchange(second_barrier):
    return repeat("%n", WRITE, SYNC, READ_OTHER, second_barrier)


def ring(parity="and.b32 %j, %i, 1;", size="128", rounds="%n", release=None):
    producer = repeat(
        "%n",
        "and.b32 %j, %i, 1; xor.b32 %j, %j, 1;",
        wait(1, "%j"),
        f"mov.u32 %r6, 128; {size}",
        expect(0, "%r6"),
        bulk_load(),
    )
    consumer = repeat(rounds, parity, wait(0, "%j"), "ld.shared.u32 %y, [%mine];", release or PROXY_FENCE, arrive(1))
    return lines(set_up(1, 32), thread(32, producer), when("%tid_", "lt", 32, consumer))


FAULTS = {
    "round 1000": Fault(repeat("%n", SYNC, race_if("%i", "eq", "HERE")), "1000", "2000000", WIDE),
    "the last round but one": Fault(
        repeat("%n", SYNC, "sub.u32 %j, %n, %i;", when("%i", "gt", 50, race_if("%j", "eq", "HERE"))), "2", "0", WIDE
    ),
    "a large count, after the loop": Fault(lines(repeat("%n", SYNC), race_if("%i", "gt", "HERE")), "70", "%n", WIDE),
    "odd counts": Fault(lines(counting(0, "xor.b32 %r5, %r5, 1;", ""), race_if("%r5", "eq", "HERE")), "1", "2", WIDE),
    "odd counts above 100": Fault(
        lines(counting(0, "xor.b32 %r5, %r5, 1;", ""), when("%n", "gt", 100, race_if("%r5", "eq", "HERE"))),
        "1",
        "2",
        WIDE,
    ),
    "a barrier skipped in every 256th round": Fault(
        exchange(lines("and.b32 %j, %i, 255;", when("%j", "ne", "HERE", SYNC))), "255", "256", WIDE
    ),
    "a counter of 7 bits": Fault(
        counting(0, "add.u32 %r5, %r5, 1; and.b32 %r5, %r5, HERE;", race_if("%r5", "le", "%i")),
        "0x7f",
        "0xffffffff",
        WIDE,
    ),
    "a counter that wraps": Fault(
        counting(0, "add.u32 %r5, %r5, HERE;", race_if("%r5", "eq", 0)), "0x4000000", "0x400", WIDE
    ),
    "a counter that turns negative": Fault(
        counting(0, "add.u32 %r5, %r5, HERE;", "setp.lt.s32 %p1, %r5, 0; @%p1 " + RACE), "0x2000000", "0x200", WIDE
    ),
    "a counter that doubles": Fault(
        counting(1, "shl.b32 %r5, %r5, 1; or.b32 %r5, %r5, HERE;", race_if("%r5", "eq", 0)), "0", "1", WIDE
    ),
    "a counter that stalls": Fault(
        counting(0, "setp.ne.u32 %p1, %i, HERE; @%p1 add.u32 %r5, %r5, 1;", race_if("%r5", "eq", "%i")),
        "90",
        "-1",
        WIDE,
    ),
    "a counter in shared memory": Fault(
        lines(
            thread(0, "st.shared.u32 [%data], 0;"),
            repeat(
                "%n",
                SYNC,
                "ld.shared.u32 %y, [%data];",
                SYNC,
                thread(0, "add.u32 %j, %y, 1; st.shared.u32 [%data], %j;"),
                race_if("%y", "eq", "HERE"),
            ),
        ),
        "70",
        "-1",
        WIDE,
    ),
    "a counter in local memory": Fault(
        lines(
            ".local .align 4 .b32 slot[1]; st.local.u32 [slot], 0;",
            repeat(
                "%n",
                SYNC,
                "ld.local.u32 %y, [slot]; add.u32 %j, %y, 1; st.local.u32 [slot], %j;",
                race_if("%y", "eq", "HERE"),
            ),
        ),
        "70",
        "-1",
        WIDE,
    ),
    "a counter for each thread": Fault(
        lines(
            "mov.u32 %r5, 0;",
            repeat("%n", SYNC, "add.u32 %r5, %r5, %tid_;", when("%r5", "HERE", 0, when("%r5", "gt", 600, RACE))),
        ),
        "ge",
        "lt",
        WIDE,
    ),
    "an inner loop in a late round": Fault(
        repeat("%n", repeat("%i", SYNC, race_if("%j", "eq", "HERE"), counter="%j")), "20", "%i", WIDE
    ),
    "a pointer that walks out of its buffer": Fault(
        repeat(
            "%n", "and.b32 %j, %i, HERE; mad.wide.u32 %rd1, %j, 128, %buffer;", thread(0, "st.global.u32 [%rd1], 0;")
        ),
        "127",
        "63",
        WIDE,
    ),
    "a pointer that walks into another CTA's bytes": Fault(
        lines(
            "min.u32 %n, %n, HERE; mad.wide.u32 %rd1, %cta, 256, %buffer;",
            repeat("%n", "st.global.u32 [%rd1], %cta; add.u64 %rd1, %rd1, 4;"),
        ),
        "65",
        "64",
        {"threads": 1, "grid": 2, "n": (0, 1 << 20)},
        shown=False,
    ),
    "a pointer that walks into another thread's bytes": Fault(
        lines(
            "min.u32 %n, %n, HERE; mad.wide.u32 %rd1, %tid_, 256, %buffer;",
            repeat("%n", "st.global.u32 [%rd1], %tid_; add.u64 %rd1, %rd1, 4;"),
        ),
        "65",
        "64",
        {"threads": 2, "n": (0, 1 << 20)},
    ),
    "misaligned in a late round": Fault(
        repeat(
            "%n",
            SYNC,
            lines(
                "setp.eq.u32 %p1, %i, 77; selp.u32 %j, HERE, 0, %p1; add.u32 %r1, %mine, %j;", "st.shared.u32 [%r1], 0;"
            ),
        ),
        "2",
        "256",
        WIDE,
    ),
    "a parity that slips": Fault(
        ring(
            parity=lines(
                "setp.ge.u32 %p1, %i, HERE; selp.u32 %j, 1, 0, %p1; add.u32 %j, %j, %i;", "and.b32 %j, %j, 1;"
            ),
            size="",
        ),
        "41",
        "%n",
        WIDE,
    ),
    "bytes that are wrong once": Fault(
        ring(size="setp.eq.u32 %p1, %i, HERE; @%p1 mov.u32 %r6, 256;"), "41", "%n", WIDE
    ),
    "a consumer that stops early": Fault(
        lines("min.u32 %r7, %n, HERE;", ring(size="", rounds="%r7")), "41", "%n", WIDE
    ),
    "a fence that is skipped once": Fault(
        ring(size="", release=when("%i", "ne", "HERE", PROXY_FENCE)), "41", "%n", WIDE
    ),
    "data that ends a round early": Fault(
        exchange(
            lines(
                lines("and.b32 %j, %i, 1023; mad.wide.u32 %rd1, %j, 4, %buffer;", "ld.global.u8 %r2, [%rd1+4096];"),
                when("%r2", "ne", "HERE", SYNC),
            )
        ),
        "77",
        "256",
        WIDE,
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_found(name):
    FAULTS[name].check_fault()


@pytest.mark.parametrize("name", FAULTS)
def test_the_twin_is_proved(name):
    FAULTS[name].check_twin()
