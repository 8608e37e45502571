"""A value from unwritten bytes is a fault only in the lanes and bytes that it reaches."""

import pytest
from kernels import SYNC, SYNC_WARP, lines, outcome, verify, when

from fenceproof.reductions import Reduction

UNUSED, USED = "proved, uninitialized", "uninitialized"
FOUR_SUMS = lines(when("%tid_", "lt", 4, "st.shared.u32 [%mine], %tid_;"), SYNC, "ld.shared.u32 %y, [%mine];")
OUTPUT = "st.global.u32 [%own], %y;"


def combine(mode, *distances):
    limit = 0 if mode == "up" else 31
    return lines(*(f"shfl.sync.{mode}.b32 %r1, %y, {d}, {limit}, -1; add.u32 %y, %y, %r1;" for d in distances))


def check(*steps):
    results = {outcome(verify("fast", lines(FOUR_SUMS, *steps), without=off)) for off in ([], [Reduction.TRIES])}
    assert len(results) == 1
    return results.pop()


@pytest.mark.parametrize(
    ("steps", "lanes", "expected"),
    [
        (combine("down", 2, 1), 1, UNUSED),
        (combine("down", 2, 1), 2, USED),
        (combine("down", 4, 2, 1), 1, USED),
        (combine("bfly", 2, 1), 4, UNUSED),
        (combine("bfly", 2, 1), 5, USED),
        (combine("up", 1, 2, 4, 8, 16), 4, UNUSED),
        (combine("down", "%n"), 1, USED),
        ("redux.sync.add.u32 %y, %y, -1;", 1, USED),
    ],
)
def test_shuffles_carry_it_to_some_lanes(steps, lanes, expected):
    assert check(steps, when("%tid_", "lt", lanes, OUTPUT)) == expected


@pytest.mark.parametrize(("word", "expected"), [(3, UNUSED), (4, USED)])
def test_it_may_be_stored_to_bytes_that_nobody_reads(word, expected):
    put_back = lines(combine("up", 1, 2), "st.shared.u32 [%mine], %y;", SYNC_WARP)
    result = verify("fast", lines(FOUR_SUMS, put_back, f"ld.shared.u32 %y, [%data+{4 * word}];", OUTPUT))
    assert outcome(result) == expected


@pytest.mark.parametrize(("writer", "is_proved"), [("0", True), ("%n", False)])
def test_a_later_store_replaces_it_if_it_is_sure_to_happen(writer, is_proved):
    replace = when("%tid_", "eq", writer, "st.shared.u32 [%data+16], 0;")
    steps = ("st.shared.u32 [%mine], %y;", SYNC, replace, SYNC, "ld.shared.u32 %y, [%data+16];", OUTPUT)
    assert (verify("fast", lines(FOUR_SUMS, *steps), n=(0, 32)).verdict == "proved") == is_proved


@pytest.mark.parametrize("store", ["st.volatile.shared", "red.shared.add"])
def test_a_strong_store_may_be_read_at_any_time(store):
    read_first = lines("st.shared.u32 [%mine+128], 0;", SYNC, "ld.volatile.shared.u32 %r2, [%data+144];")
    assert check(read_first, f"{store}.u32 [%mine+128], %y;", SYNC, "ld.shared.u32 %y, [%data+144];", OUTPUT) == USED


@pytest.mark.parametrize(
    ("most", "after", "expected"), [(4, "", UNUSED), (5, "", USED), (4, "add.u32 %y, %y, %x;", USED)]
)
def test_a_prefetch_in_the_last_iteration_is_dropped(most, after, expected):
    written = lines(when("%tid_", "lt", 4, "st.shared.u32 [%mine], %tid_;"), SYNC, "ld.shared.u32 %x, [%data];")
    prefetch = "add.u32 %y, %y, %x; mad.lo.u32 %r1, %i, 4, %data; ld.shared.u32 %x, [%r1+4];"
    loop = f"mov.u32 %i, 0; again: {SYNC} {prefetch} add.u32 %i, %i, 1; setp.lt.u32 %p1, %i, %n; @%p1 bra again;"
    assert outcome(verify("fast", lines(written, loop, SYNC, after, OUTPUT), n=(1, most))) == expected


@pytest.mark.parametrize("choice", ["selp.b32 %r3, %y, 0, %p1;", "mov.u32 %r3, 0; @%p1 mov.u32 %r3, %y;"])
@pytest.mark.parametrize(("least", "expected"), [(512, UNUSED), (0, USED)])
def test_the_size_of_the_block_may_choose_against_it(choice, least, expected):
    assert (
        check(f"mov.u32 %r2, %ntid.x; setp.gt.u32 %p1, %r2, {least};", choice, "st.global.u32 [%own], %r3;") == expected
    )
