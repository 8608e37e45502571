"""When a loop may be taken for one round, and what can end it."""

import pytest
from kernels import (
    PROXY_FENCE,
    SYNC,
    SYNC_WARP,
    arrive,
    bulk_load,
    expect,
    lines,
    outcome,
    repeat,
    set_up,
    spin,
    thread,
    verify,
    wait,
    when,
)

RACE = "st.shared.u32 [%data], %tid_;"
TRY = "mbarrier.try_wait.parity.shared.b64 %p1, [%bars], 0;"
OUTSIDE = "ld.acquire.sys.global.u32 %x, [%buffer];"  # nothing writes it, and the spec does not fill it
OWN = "ld.acquire.sys.global.u32 %x, [%flags];"
LATE = "mov.u32 %y, %clock; setp.gt.u32 %p2, %y, 1000;"


def judge(*body, threads=2):
    return outcome(verify("exact", lines(*body), threads=threads))


@pytest.mark.parametrize(("fence", "expected"), [("", "proxy-race"), (PROXY_FENCE, "proved")])
def test_a_read_on_the_failing_path_can_race_with_what_follows_the_spin(fence, expected):
    poll = f"again: {TRY} @%p1 bra done; ld.shared.u32 %y, [%data]; bra again; done:"
    refill = lines(poll, fence, expect(1, 128), bulk_load(1), wait(1))
    assert judge(set_up(1, 1), thread(0, RACE, PROXY_FENCE), SYNC, thread(1, arrive(0)), thread(0, refill)) == expected


@pytest.mark.parametrize(("others", "expected"), [(SYNC_WARP, "divergence"), ("ret;", "proved")])
def test_a_collective_in_a_spin_needs_its_lanes_in_every_round(others, expected):
    poll = thread(0, f"again: {SYNC_WARP} {TRY} @!%p1 bra again; bra done;")
    body = set_up(1), thread(32, arrive(0), "bra done;"), poll, others, "done: barrier.sync 1;"
    assert judge(*body, threads=33) == expected


@pytest.mark.parametrize(("poll", "expected"), [(OUTSIDE, "proved"), (OWN, "deadlock")])
def test_only_an_unfilled_flag_is_raised_from_outside(poll, expected):
    result = verify("exact", lines(spin(poll), SYNC), threads=2)
    assert outcome(result) == expected
    assert any("outside the launch" in assumption for assumption in result.assumptions) == (expected == "proved")


def test_an_error_behind_an_outside_flag_has_a_witness():
    (finding,) = verify("exact", lines(spin(OUTSIDE, "ne", 7), RACE), threads=2).findings
    assert [loaded.value for loaded in finding.witness.memory] == [7]


@pytest.mark.parametrize(("count", "is_proved"), [(1, False), (3, True)])
def test_an_outside_flag_can_change_between_two_tries(count, is_proved):
    tries = repeat(2, OUTSIDE, "setp.ne.u32 %p1, %x, 0; @%p1 add.u32 %y, %y, 1;")
    assert (judge(tries, when("%y", "eq", count, RACE)) == "proved") == is_proved


@pytest.mark.parametrize(("value", "expected"), [(0, "deadlock"), (1, "proved")])
def test_an_outside_flag_does_not_end_a_wait_for_another(value, expected):
    both = f"again: {OUTSIDE} setp.eq.u32 %p1, %x, 0; @%p1 bra again; {OWN} setp.eq.u32 %p1, %x, 0; @%p1 bra again;"
    assert judge(thread(1, f"st.relaxed.sys.global.u32 [%flags], {value};"), thread(0, both)) == expected


def test_data_behind_an_outside_flag_needs_an_acquire():
    poll, read = spin("ld.volatile.global.u32 %x, [%buffer];"), "ld.global.u32 %y, [%buffer+64];"
    assert "with no acquire" in judge(poll, read)
    assert judge(poll, "fence.acq_rel.sys;", read) == "proved"


@pytest.mark.parametrize(("timeout", "expected"), [("done", "proved"), ("fail", "deadlock")])
def test_a_time_limit_ends_a_wait_unless_it_traps(timeout, expected):
    poll = f"again: {OWN} setp.ne.u32 %p1, %x, 0; @%p1 bra done; {LATE} @%p2 bra {timeout}; bra again; fail: trap;"
    assert judge(poll, "done:", SYNC) == expected


def test_a_watchdog_on_an_outside_flag_is_no_deadlock():
    poll = f"again: {OUTSIDE} setp.ne.u32 %p1, %x, 0; @%p1 bra done; {LATE} @!%p2 bra again; trap;"
    assert judge(poll, "done:", SYNC) == "proved"


@pytest.mark.parametrize(("fence", "expected"), [("", "proxy-race"), (PROXY_FENCE, "proved")])
def test_a_lane_whose_loop_becomes_a_spin_a_round_later(fence, expected):
    start = (
        set_up(1, 1),
        thread(0, RACE, "st.shared.u32 [%data+512], 1;", PROXY_FENCE),
        SYNC,
        thread(2, arrive(0), "ret;"),
    )
    addresses = "add.u32 %r1, %data, 512; mov.u32 %r2, %r1;", thread(1, "mov.u32 %r2, %data;")
    poll = f"again: {TRY} @%p1 bra done; ld.shared.u32 %y, [%r1]; mov.u32 %r1, %r2; bra again; done:"
    assert (
        judge(*start, *addresses, poll, thread(1, fence, expect(1, 128), bulk_load(1), wait(1)), threads=3) == expected
    )


@pytest.mark.parametrize("atomic", ["add.u32 %x, [{}], 0", "cas.b32 %x, [{}], 1, 1"])
@pytest.mark.parametrize(("flag", "expected"), [("%buffer", "proved"), ("%flags", "deadlock")])
def test_an_atomic_that_changes_nothing_is_a_poll(atomic, flag, expected):
    assert judge(thread(0, spin(f"atom.acquire.sys.global.{atomic.format(flag)};"))) == expected


def test_a_flag_that_is_only_reset_may_be_raised_from_outside():
    store = "st.relaxed.sys.global.u32 [%buffer], {};"
    assert "no `fill`" in judge(thread(0, spin(OUTSIDE), store.format(0)), SYNC)
    assert judge(thread(0, spin(OUTSIDE)), thread(1, store.format(1)), SYNC) == "proved"
    assert judge(thread(0, spin(OUTSIDE)), thread(1, store.format(0)), SYNC) == "deadlock"
