"""Which phase a wait can see."""

import pytest
from kernels import arrive, bulk_load, expect, lines, outcome, set_up, thread, verify, wait


def test_a_wait_after_the_last_arrival_cannot_see_the_phase_open():
    body = lines(thread(0, arrive(0), wait(0, 1)), thread(1, wait(0, 0), arrive(0)))
    assert outcome(verify("exact", lines(set_up(1), body), threads=2)) == "proved"


def test_a_wait_after_an_earlier_arrival_can():
    body = lines(thread(0, arrive(0), wait(0, 1)), thread(1, arrive(0)))
    assert outcome(verify("exact", lines(set_up(2), body), threads=2)) == "phase-race"


def test_a_wait_after_the_last_arrival_can_while_bytes_are_owed():
    body = lines(set_up(1), expect(0, 128), bulk_load(), wait(0, 1), wait(0, 0))
    assert outcome(verify("exact", body, threads=1)) == "phase-race"


@pytest.mark.parametrize(("threads", "expected"), [(1, "deadlock"), (2, "phase-race"), (32, "phase-race")])
def test_a_lane_can_wait_before_the_others_arrive(threads, expected):
    assert outcome(verify("exact", lines(set_up(threads), arrive(0), wait(0, 1)), threads=threads)) == expected


@pytest.mark.parametrize(("relation", "verb"), [(0, "fails"), (1, "passes")])
def test_a_schedule_says_how_a_single_try_ended(relation, verb):
    attempt = "mbarrier.try_wait.parity.shared.b64 %p1, [%bars], 1; selp.u32 %x, 1, 0, %p1;"
    overflow = f"setp.eq.u32 %p2, %x, {relation}; @%p2 mbarrier.arrive.shared.b64 _, [%bars], 3;"
    (finding,) = verify("exact", lines(set_up(2), attempt, overflow), threads=1).findings
    assert finding.witness.order[0].site.label == f"{verb} a wait on `bars[0]`"


@pytest.mark.parametrize(("store", "expected"), [("[%data]", "data-race"), ("[%mine]", "proved")])
def test_one_try_can_fail_after_another_has_passed(store, expected):
    first, second = (f"mbarrier.try_wait.parity.shared.b64 {result}, [%bars], 1;" for result in ("%p1", "%p2"))
    body = lines(set_up(1), first, "@!%p1 ret;", second, "@%p2 ret;", f"st.shared.u32 {store}, %tid_;")
    assert outcome(verify("exact", body, threads=2)) == expected
