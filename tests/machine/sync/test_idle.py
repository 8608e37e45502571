"""Threads that exit before a barrier, as their data say. With a path for each set of them, no proof here would end."""

import pytest
from kernels import SYNC, SYNC_WARP, lines, outcome, repeat, thread, verify, when
from twins import Twins

from fenceproof.reductions import Reduction

MANY = {"threads": 256, "without": [Reduction.TRIES]}
FEW, FOUR_WARPS = {**MANY, "threads": 4}, {**MANY, "threads": 128}
WRITE = "st.shared.u32 [%mine], %tid_;"


def read(partner):
    return f"xor.b32 %r3, %mine, {4 * partner}; ld.shared.u32 %y, [%r3]; st.global.u32 [%own], %y;"


def exit_on_data(team=1):
    address = f"div.u32 %r1, %tid_, {team}; mad.wide.u32 %rd1, %r1, 4, %buffer;"
    return lines(address, "ld.global.u32 %r2, [%rd1+4096]; setp.ne.u32 %p1, %r2, 0; @%p1 exit;")


def index_by(*collective):
    """Reads the only word that has been written, if the collective gives 0."""
    use = "mad.lo.u32 %r5, %r4, 4, %data; ld.shared.u32 %y, [%r5]; st.global.u32 [%own], %y;"
    return lines("setp.eq.u32 %p2, 0, 0;", *collective, use)


ONE_WORD = lines(thread(0, WRITE), SYNC)
FILLED = lines(WRITE, SYNC)


@pytest.mark.parametrize("team", [1, 32])
def test_a_loop_with_barriers_is_proved_whoever_has_left(team):
    body = lines(FILLED, exit_on_data(team), repeat("%n", read(33), SYNC, WRITE, SYNC))
    assert outcome(verify("fast", body, **MANY, n=(0, 1000), seconds=20)) == "proved"


TWINS = {
    "an exit behind two tests": Twins(
        lines(FILLED, "ld.global.u32 %r6, [%own+2048];", when("%r6", "ne", 0, exit_on_data()), SYNC, "HERE"),
        lines(WRITE, read(1)), lines(WRITE, SYNC, read(1)), "data-race", {**MANY, "seconds": 20},
    ),
    "a missing barrier": Twins(lines(FILLED, exit_on_data(), WRITE, "HERE", read(1), SYNC), "", SYNC, "data-race", FEW),
    "a write that a thread takes with it": Twins(
        lines(WRITE, "HERE", exit_on_data(), SYNC, read(1)), "", SYNC, "data-race", FEW
    ),
    "a write that only its warp knows of": Twins(
        lines(WRITE, "HERE", exit_on_data(32), SYNC, read(32)), SYNC_WARP, SYNC, "data-race", FOUR_WARPS
    ),
    "bytes that a thread would have written": Twins(
        lines(exit_on_data(), WRITE, SYNC, "HERE"), read(1), read(0), "uninitialized", FEW
    ),
    "a barrier that counts them": Twins(
        lines(exit_on_data(32), "HERE"), "bar.sync 0, 128;", SYNC, "deadlock or arrival-mismatch", FOUR_WARPS
    ),
    "a vote that misses them": Twins(
        lines(ONE_WORD, "HERE", index_by("vote.sync.ballot.b32 %r4, %p2, -1; xor.b32 %r4, %r4, 15;")),
        exit_on_data(), "", "uninitialized", FEW,
    ),
    "a count at a barrier": Twins(
        lines(ONE_WORD, "HERE", index_by("bar.red.popc.u32 %r4, 0, %p2; sub.u32 %r4, 4, %r4;")),
        exit_on_data(), "", "uninitialized", FEW,
    ),
    "an assertion that they never come to": Twins(
        lines(FILLED, exit_on_data(), thread(1, "trap;"), SYNC, WRITE, "HERE", read(2)), "", SYNC, "data-race", FEW
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TWINS)
def test_the_fault_is_found_and_its_twin_is_proved(name):
    TWINS[name].check()
