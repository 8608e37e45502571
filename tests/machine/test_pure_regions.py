"""Roles and warps that each search a table for their work agree on the result, if their searches are the same."""

import pytest
from kernels import SYNC, arrive, lines, outcome, repeat, set_up, thread, verify, wait, when

from fenceproof.reductions import Reduction

TABLE = "ld.param.u64 %rd1, [map];"  # a buffer that the spec does not name, and that nothing writes
HANGS = ("deadlock", "arrival-mismatch", "phase-race", "divergence")
ANY_SIZE = {"grid": None, "n": (0, 1 << 20)}


def entry(index, result):
    return f"mad.wide.s32 %rd2, {index}, 4, %rd1; ld.global.u32 {result}, [%rd2];"


def by_lanes(label, at="%r1", total="%r2", first=0, step=32, operands="{0}, %r4"):
    """Adds up 32 entries at a time until the sum passes the CTA's number. %y gets a count from where that was."""
    scan = (f"shfl.sync.up.b32 %r4, %r3, {d}, 0, -1; add.s32 %r3, %r3, %r4;" for d in (1, 2, 4))
    return lines(
        f"mov.u32 {at}, {first}; mov.u32 {total}, 0; mov.u32 %r5, %laneid;",
        f"{label}: add.s32 %r6, {at}, %r5;",
        entry("%r6", "%r3"),
        "and.b32 %r3, %r3, 7;",
        *scan,
        f"shfl.sync.idx.b32 %r4, %r3, 31, 31, -1; add.s32 {total}, {operands.format(total)};",
        f"add.s32 {at}, {at}, {step}; setp.le.s32 %p1, {total}, %cta; setp.lt.and.s32 %p1, {at}, %n, %p1;",
        f"@%p1 bra {label}; and.b32 %y, {total}, 3;",
    )


def one_by_one(label, at="%r1", first=0, step=1):
    return lines(
        f"mov.u32 {at}, {first}; {label}:",
        entry(at, "%r3"),
        f"add.s32 {at}, {at}, {step}; setp.le.s32 %p1, %r3, %cta; setp.lt.and.s32 %p1, {at}, %n, %p1;",
        f"@%p1 bra {label}; add.s32 %y, %r3, {at}; and.b32 %y, %y, 3;",
    )


def two_roles(search, other):
    """Each hands the other as many turns as its own search says."""
    turn = "and.b32 %j, %i, 1;"
    leader = when("%tid_", "lt", 32, search, repeat("%y", turn, arrive(0), wait(1, "%j")))
    follower = when("%tid_", "ge", 32, other, repeat("%y", turn, wait(0, "%j"), arrive(1)))
    return lines(TABLE, set_up(32, 64), leader, follower)


def check(body, threads=96, **options):
    return outcome(verify("fast", body, threads=threads, **ANY_SIZE, seconds=20, **options))


@pytest.mark.parametrize(
    ("search", "other"),
    [
        (by_lanes("a"), by_lanes("b")),
        (by_lanes("a"), by_lanes("b", at="%r11", total="%r10", operands="%r4, {0}")),
        (one_by_one("a"), one_by_one("b", at="%r11")),
    ],
)
def test_roles_agree_on_the_same_search(search, other):
    assert check(two_roles(search, other)) == "proved"


@pytest.mark.parametrize("search", [by_lanes, one_by_one])
@pytest.mark.parametrize("change", [{"first": 1}, {"step": 2}])
def test_another_start_or_step_is_another_search(search, change):
    body = two_roles(search("a"), search("b", **change))
    assert outcome(verify("fast", body, threads=96, **ANY_SIZE, seconds=2, without=[Reduction.TRIES])) != "proved"


def test_a_try_shows_roles_that_disagree():
    assert check(two_roles(by_lanes("a"), by_lanes("b", first=1))) in HANGS


@pytest.mark.parametrize(("first", "is_proved"), [(0, True), ("%r7", False)])
def test_warps_agree_unless_they_start_apart(first, is_proved):
    body = lines(TABLE, "shr.u32 %r7, %tid_, 5;", by_lanes("a", first=first), repeat("%y", "bar.sync 1, 96;"), SYNC)
    result = verify("fast", body, threads=96, **ANY_SIZE, seconds=10 if is_proved else 2)
    assert (result.verdict == "proved") == is_proved


def test_lanes_that_leave_a_search_apart_may_not_meet_in_it():
    search = by_lanes("a").replace("%p1, %r2, %cta", "%p1, %r3, %cta")
    result = verify("fast", lines(TABLE, search, repeat("%y", SYNC)), **ANY_SIZE, seconds=2)
    assert result.verdict != "proved"


@pytest.mark.parametrize(("step", "is_proved"), [(1, True), (-1, False)])
def test_an_index_that_counts_up_is_never_minus_one(step, is_proved):
    body = lines(TABLE, set_up(1), one_by_one("a", step=step), when("%r1", "eq", (1 << 32) - 3, wait(0)))
    result = verify("fast", body, **ANY_SIZE, seconds=10 if is_proved else 2)
    assert (result.verdict == "proved") == is_proved


@pytest.mark.parametrize(("first", "expected"), [("griddepcontrol.wait;", "proved"), ("", "proved, launch-race")])
def test_a_search_is_checked_against_the_earlier_launch(first, expected):
    body = lines(first, two_roles(by_lanes("a"), by_lanes("b")), "griddepcontrol.wait;")
    assert check(body) == expected


def clears_its_tail(test):
    """Finds its tile among sequences of any length, and writes the row after that tile's last."""
    tiles = "add.s32 %r4, %r3, 15; shr.s32 %r4, %r4, 4; add.s32 %r5, %r2, %r4; add.s32 %r1, %r1, 1;"
    search = lines("mov.u32 %r1, 0; mov.u32 %r5, 0; a: mov.u32 %r2, %r5;", entry("%r1", "%r3"), tiles, test)
    rows = "sub.s32 %r6, %cta, %r2; setp.ge.s32 %p2, %r6, 64; @%p2 bra end;"
    store = thread(0, "mad.lo.s32 %r7, %r6, 4, %data; st.shared.u32 [%r7], 0;", arrive(0))
    return lines(
        TABLE, set_up(1), search, "setp.lt.and.s32 %p1, %r1, %n, %p1; @%p1 bra a;", rows, store, wait(0), "end:"
    )


def test_a_sum_stays_below_the_limit_that_ends_its_search():
    assert check(clears_its_tail("setp.le.s32 %p1, %r5, %cta;")) == "proved"


def test_a_sum_may_pass_a_limit_that_is_tested_too_late():
    assert verify("fast", clears_its_tail("setp.le.s32 %p1, %r2, %cta;"), **ANY_SIZE, seconds=3).verdict != "proved"


def until_no_work(label, step, stride=1):
    """Takes one piece of work after another, and quits once the search has come to the end of the table."""
    found = f"add.u32 %r5, %r2, %r3; setp.lt.u32 %p1, %r4, %r5; @%p1 bra {label}_found;"
    further = f"add.u32 %r1, %r1, {stride}; mov.u32 %r2, %r5; setp.ge.u32 %p1, %r1, %n; @%p1 bra {label}_end;"
    return lines(
        f"mov.u32 %r1, 0; mov.u32 %r2, 0; mov.u32 %i, 0; {label}: mad.lo.u32 %r4, %i, 132, %cta;",
        f"{label}_search: {entry('%r1', '%r3')} {found} {further} bra {label}_search;",
        f"{label}_found: and.b32 %j, %i, 1; {step} add.u32 %i, %i, 1; bra {label}; {label}_end:",
    )


@pytest.mark.parametrize(("stride", "is_proved"), [(1, True), (2, False)])
def test_roles_quit_together_if_the_same_search_finds_no_work(stride, is_proved):
    leader = when("%tid_", "lt", 32, until_no_work("a", lines(arrive(0), wait(1, "%j"))))
    follower = when("%tid_", "ge", 32, until_no_work("b", lines(wait(0, "%j"), arrive(1)), stride))
    body, seconds = lines(TABLE, set_up(32, 64), leader, follower), 10 if is_proved else 2
    result = verify("fast", body, threads=96, **ANY_SIZE, seconds=seconds, without=[Reduction.TRIES])
    assert (result.verdict == "proved") == is_proved
