"""What a `try_wait` is for follows from what the code does when it fails."""

import pytest
from kernels import SYNC, arrive, lines, load, set_up, thread, wait
from twins import Twins

from fenceproof.analyze import Kernel
from fenceproof.isa.effects import Wait

TRY = "mbarrier.try_wait.parity.shared.b64 %p1, [%bars], 0;"
SHAPES = {
    "a loop back": (wait(0), ["spin"]),
    "a jump out": (f"again: {TRY} @%p1 bra ready; bra again; ready:", ["spin"]),
    "through a number": (f"again: {TRY} selp.u32 %r1, 1, 0, %p1; setp.eq.u32 %p2, %r1, 0; @%p2 bra again;", ["spin"]),
    "with a sleep": (f"again: {TRY} @%p1 bra ready; nanosleep.u32 20; bra again; ready:", ["spin"]),
    "until a trap": (
        f"again: {TRY} @%p1 bra ready; add.u32 %i, %i, 1; setp.lt.u32 %p2, %i, 99; @%p2 bra again; trap; ready:",
        ["spin"],
    ),
    "a try that lets a spin be skipped": (
        lines(TRY, "st.shared.u32 [%mine+4096], 0; @%p1 bra ready;", wait(0), "ready:"),
        ["early", "spin"],
    ),
    "a try that gives up": (
        f"again: {TRY} @%p1 bra ready; add.u32 %i, %i, 1; setp.lt.u32 %p2, %i, 3; @%p2 bra again; ready:",
        ["poll"],
    ),
    "a try that is ignored": (TRY, ["early"]),
    "a loop while it succeeds": (f"again: {TRY} @%p1 bra again;", ["poll"]),
}


def handed_over(waiting):
    send = thread(32, "st.shared.u32 [%data], 1;", arrive(0))
    return lines(
        "mov.u32 %i, 0;", set_up(1), send, waiting, "ld.shared.u32 %y, [%data]; st.global.u32 [%own], %y;", SYNC
    )


@pytest.mark.parametrize("name", SHAPES)
def test_the_purpose_of_a_wait(name):
    code, expected = SHAPES[name]
    kernel = Kernel(*load(handed_over(code), threads=64)[1:])
    waits = [node for node in kernel.flow.nodes if isinstance(node.effect, Wait)]
    assert [
        "spin" if w in kernel.waits.spins else "early" if w in kernel.waits.early else "poll" for w in waits
    ] == expected


SPINS = [code for code, purposes in SHAPES.values() if "spin" in purposes]
POLLS = [SHAPES[name][0] for name in ("a try that gives up", "a try that is ignored")]


@pytest.mark.parametrize("index", range(len(SPINS)))
def test_a_spin_orders_what_follows_and_a_poll_does_not(index):
    Twins(handed_over("HERE"), POLLS[index % 2], SPINS[index], "data-race", {"threads": 64}).check()


def test_a_poll_orders_the_branch_in_which_it_succeeds():
    body = handed_over(f"{TRY} @HERE bra skipped;").removesuffix(SYNC) + "skipped:"
    Twins(body, "%p1", "!%p1", "data-race", {"threads": 64}).check()


@pytest.mark.parametrize(("store", "spaces"), [("st", set()), ("st.volatile", {"shared"})])
def test_a_volatile_read_of_shared_memory_is_no_flag_if_all_writes_are_weak(store, spaces):
    read = "ld.volatile.shared.u32 %x, [%data]; setp.eq.u32 %p1, %x, 1; @%p1 bar.sync 1;"
    body = lines(thread(0, f"{store}.shared.u32 [%data], 1;"), SYNC, read)
    assert Kernel(*load(body)[1:]).read_strongly == spaces
