"""Loops over pieces of work: what the search keeps from one to the next, and how their producers keep in step."""

from kernels import SYNC, lines, outcome, repeat, verify

from fenceproof.reductions import Reduction

ANY_SIZE = {"grid": None, "n": (1, 1 << 20)}
ROWS = "mad.lo.u32 %r10, %tid_, 16, %data; xor.b32 %r11, %tid_, 32; mad.lo.u32 %r11, %r11, 16, %data;"


def proof(*parts, threads=64, **launch):
    return verify("fast", lines(*parts), without=[Reduction.TRIES], threads=threads, seconds=20, **ANY_SIZE, **launch)


def multistage(stages=3, barrier=SYNC):
    """Each tile takes as many steps as its entry in a table says, and starts at the first stage again."""
    copy = "add.u32 %r1, %r10, %r3; cp.async.cg.shared.global [%r1], [%rd20], 16; cp.async.commit_group;"
    use = "add.u32 %r2, %r11, %r3; ld.shared.u32 %y, [%r2];"
    turn = f"add.u32 %r3, %r3, 1024; setp.eq.u32 %p1, %r3, {1024 * stages}; selp.b32 %r3, 0, %r3, %p1;"
    steps = repeat("%r4", copy, "cp.async.wait_group 0;", SYNC, use, turn, counter="%j")
    first = (f"cp.async.cg.shared.global [%r10+{1024 * stage}], [%rd20], 16;" for stage in range(stages))
    fill = lines(*first, "cp.async.wait_all;")
    return lines(fill, "mov.u32 %r3, 0; mad.wide.u32 %rd1, %i, 4, %rd20; ld.global.u32 %r4, [%rd1];", steps, barrier)


def tiles(body, advance="add.u32 %i, %i, 1; bra tile;"):
    return lines(ROWS, "mov.u32 %i, 0; tile:", body, "setp.ge.u32 %p2, %i, %n; @%p2 ret;", advance)


def test_sides_that_meet_at_the_head_of_a_loop_make_one_round(steps_of):
    test = "setp.lt.u32 %p3, %r4, 7; add.u32 %i, %i, 1;"
    apart = tiles(multistage(), f"{test} @%p3 bra tile; add.u32 %i, %i, 5; bra tile;")
    joined = tiles(multistage(), f"{test} @%p3 bra on; add.u32 %i, %i, 5; on: mov.u32 %x, 0; bra tile;")
    assert steps_of(lambda: proof(apart)) == steps_of(lambda: proof(joined))


def test_a_race_across_such_a_meeting_is_found():
    advance = "setp.lt.u32 %p3, %r4, 7; add.u32 %i, %i, 1; @%p3 bra tile; add.u32 %i, %i, 5; bra tile;"
    assert outcome(proof(tiles(multistage(barrier=""), advance))) == "data-race"


def test_copies_and_reads_that_all_know_of_do_not_tell_tiles_apart(steps_of):
    few, many = (steps_of(lambda stages=stages: proof(tiles(multistage(stages)))) for stages in (3, 7))
    assert many < 2 * few
