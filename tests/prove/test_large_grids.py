"""Protocols in which a few CTAs do not stand for many."""

import time

import pytest
import support
from kernels import PARAMS, PRELUDE, PROXY_FENCE, SYNC, lines, outcome, repeat, spin, thread, when

from fenceproof.model import load_model
from fenceproof.prove import small_grids, verify_kernel
from fenceproof.prove.search import OutOfTime

FILLED = "[params]\n1 = { buffer = 4, fill = 0 }"
WRITE = "mad.lo.u32 %r2, %cta, 32, %tid_; mad.wide.u32 %rd2, %r2, 4, %buffer; st.global.u32 [%rd2], %tid_;"
READ_LAST = lines(
    "mov.u32 %r3, %nctaid.x; mad.wide.u32 %rd3, %r3, 128, %own;",
    "ld.global.u32 %y, [%rd3+-128]; st.shared.u32 [%mine+4], %y;",
)
ALL, ALL_BUT_ONE = "mov.u32 %j, %nctaid.x;", "mov.u32 %j, %nctaid.x; sub.u32 %j, %j, 1;"


def verify(body, spec=""):
    loaded = support.load(support.kernel_text(PRELUDE + body, params=PARAMS), spec)
    return verify_kernel(*loaded, load_model("default"), deadline=time.monotonic() + 600)


def grid(ctas):
    return f"[launch]\ngrid = [{ctas}, 1, 1]\n"


def meet(count=ALL):
    wait = spin("ld.acquire.gpu.global.u32 %x, [%flags];", "lt", "%j")
    return lines(SYNC, thread(0, count, "red.release.gpu.global.add.u32 [%flags], 1;", wait), SYNC)


def barrier(count=ALL):
    return lines(WRITE, meet(count), READ_LAST)


def last_block(ticket):
    draw = thread(0, "atom.acq_rel.gpu.global.add.u32 %x, [%flags], 1; st.shared.u32 [%data], %x;")
    return lines(WRITE, SYNC, draw, SYNC, "ld.shared.u32 %x, [%data];", ticket, when("%x", "eq", "%j", READ_LAST))


def lock_for_every(ctas, give):
    own = f"rem.u32 %j, %cta, {ctas}; mad.wide.u32 %flags, %j, 4, %flags; mad.wide.u32 %own, %j, 128, %own;"
    take = thread(0, spin("atom.acquire.gpu.global.cas.b32 %x, [%flags], 0, 1;", "ne"))
    update = "ld.global.u32 %y, [%own]; add.u32 %y, %y, 1; st.global.u32 [%own], %y;"
    return lines(own, take, SYNC, update, SYNC, thread(0, f"atom.release.gpu.global.exch.b32 %r1, [%flags], {give};"))


@pytest.mark.parametrize(
    ("body", "spec", "expected"),
    [
        (barrier(), FILLED, "proved"),
        (when("%cta", "lt", 16, barrier()), FILLED, "deadlock"),
        (when("%cta", "lt", 16, barrier()), grid(16) + FILLED, "proved"),
        (when("%cta", "lt", "%n", barrier()), FILLED, "deadlock"),
        (barrier(ALL + "min.u32 %j, %j, 20;"), "", "data-race"),
        (barrier("mov.u32 %j, 24;"), grid(24), "proved"),
        (barrier("mov.u32 %j, 20;"), grid(24), "data-race"),
        (barrier("mov.u32 %j, 25;"), grid(24), "bounded"),
        (last_block(ALL_BUT_ONE), "", "proved"),
        (last_block("mov.u32 %j, 19;"), "", "data-race"),
        (last_block("mov.u32 %j, 19;"), grid(20), "proved"),
        (last_block(ALL_BUT_ONE + "and.b32 %j, %j, 15; and.b32 %x, %x, 15;"), "", "data-race"),
        (lock_for_every(4096, give=0), "", "proved"),
        (lock_for_every(4096, give=1), "", "bounded"),
    ],
    ids=lambda value: value if value in ("proved", "bounded", "deadlock", "data-race") else "",
)
def test_what_only_a_larger_grid_shows(body, spec, expected):
    assert outcome(verify(body, spec)) == expected


def test_a_landmark_that_is_too_far_to_run_is_no_proof():
    result = verify(when("%cta", "lt", 5000, barrier()), FILLED)
    assert (result.verdict, "from 5001 CTAs on" in result.reasons[0].cause) == ("bounded", True)


def test_a_fault_in_a_grid_too_large_to_confirm_is_no_proof(monkeypatch):
    monkeypatch.setattr(small_grids, "_INTERPRETED", 0)
    result = verify(barrier("mov.u32 %j, 20;"), grid(24))
    assert (result.verdict, "24 CTAs shows an unconfirmed data-race" in result.reasons[0].cause) == ("bounded", True)


@pytest.mark.parametrize(("interruptions", "expected"), [(1, "proved"), (100, "unknown")])
def test_runs_that_the_clock_cut_short_are_made_up_for(monkeypatch, interruptions, expected):
    examine, left = small_grids.SmallGrids._examine, iter(range(interruptions))

    def slowly(grids, sample, order):
        if sample.grid[0] == 3 and next(left, None) is not None:
            raise OutOfTime
        examine(grids, sample, order)

    monkeypatch.setattr(small_grids.SmallGrids, "_examine", slowly)
    assert outcome(verify(barrier())).startswith(expected)


def in_mode(*body):
    return lines("and.b32 %r5, %n, 2;", when("%r5", "eq", 2, *body))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (in_mode(barrier()), "proved"),
        (in_mode(barrier(ALL_BUT_ONE)), "data-race"),
        (when("%n", "gt", 100_000, barrier()), "proved"),
        (lines("ld.global.u32 %r5, [%rd20];", when("%r5", "eq", 123_456, barrier())), "bounded"),
    ],
    ids=["sound", "flawed", "a large size", "behind rare data"],
)
def test_a_launch_that_skips_the_protocol_says_nothing_of_it(body, expected):
    assert outcome(verify(body)) == expected


def test_a_launch_comes_to_a_wait_that_each_iteration_skips_alike():
    """Only a CTA of a later row waits, so the length of a row must be 1."""
    flag = "mad.lo.u32 %r6, %cta, 2, %i; mad.wide.u32 %rd4, %r6, 4, %flags;"
    wait = when("%r5", "gt", 0, spin("ld.acquire.gpu.global.u32 %x, [%rd4+-8];"))
    twice = repeat(2, flag, thread(0, wait, "st.release.gpu.global.u32 [%rd4], 1;"))
    assert outcome(verify(lines("div.u32 %r5, %cta, %n;", twice, "st.shared.u32 [%mine], 0;"))) == "proved"


AWAIT_PEER = lines(
    "mov.u64 %rd6, %clock64; poll: ld.acquire.sys.global.u32 %x, [%rd20]; setp.ne.u32 %p2, %x, 0; @%p2 bra arrived;",
    "mov.u64 %rd7, %clock64; sub.u64 %rd7, %rd7, %rd6; setp.le.u64 %p3, %rd7, 1000000; @%p3 bra poll; arrived:",
    "setp.eq.u32 %p4, %x, 0; @%p4 trap;",
)
SEND = when("%n", "eq", 77, thread(0, "st.release.sys.global.u32 [%rd20], 1;"))
RECEIVER = "[params]\n2 = { min = 0, max = 9 }"


@pytest.mark.parametrize("spec", [RECEIVER, grid(2) + RECEIVER], ids=["any grid", "small grid"])
@pytest.mark.parametrize("send", ["", SEND], ids=["only read", "written in another mode"])
def test_a_wait_for_a_peer_with_a_timeout_comes_before_a_barrier(send, spec):
    result = verify(lines(send, thread(0, AWAIT_PEER), barrier()), spec)
    assert (outcome(result), any("something outside" in text for text in result.assumptions)) == ("proved", True)


@pytest.mark.parametrize(("fence", "expected"), [("", "proxy-race"), (PROXY_FENCE, "proved")])
def test_a_fault_behind_a_peers_flag_and_a_barrier_of_the_grid(fence, expected):
    store = "cp.async.bulk.global.shared::cta.bulk_group [%rd2], [%data], 128; cp.async.bulk.commit_group;"
    row = "mad.wide.u32 %rd2, %cta, 128, %buffer;"
    flush = lines("st.shared.u32 [%mine], %cta;", fence, SYNC, thread(0, row, store, "cp.async.bulk.wait_group 0;"))
    assert outcome(verify(lines(SEND, in_mode(thread(0, AWAIT_PEER), meet(), flush)), RECEIVER)) == expected


def gather(awaited, reads=True):
    """For a grid of 132 that is compiled in. Each but the last adds its successor's row to its own."""
    flag = "mad.wide.u32 %rd4, %cta, 4, %flags;"
    signal = thread(0, "st.release.gpu.global.u32 [%rd4], 1;")
    wait = thread(0, spin(f"ld.acquire.gpu.global.u32 %x, [%rd4+{4 * awaited}];"))
    use = "ld.global.u32 %y, [%rd2+128]; st.shared.u32 [%mine], %y;"
    return lines(WRITE, flag, SYNC, signal, when("%cta", "lt", 131, wait, SYNC, use * reads))


@pytest.mark.parametrize(("awaited", "expected"), [(1, "proved"), (2, "data-race")])
def test_a_race_counts_although_the_last_ctas_wait_for_some_that_are_not_run(awaited, expected):
    assert outcome(verify(gather(awaited))) == expected


def test_a_flag_that_more_ctas_do_not_write_either_is_left_to_nobody_outside():
    assert [outcome(verify(gather(awaited, reads=False))) for awaited in (1, -1)] == ["proved", "deadlock"]


def sum_of_all():
    """The last CTA reads the volatile word of each, 1,024 at a time."""
    put = "mad.wide.u32 %rd2, %cta, 4, %buffer; st.volatile.global.u32 [%rd2], %cta;"
    draw = thread(0, put, "atom.acq_rel.gpu.global.add.u32 %x, [%flags], 1; st.shared.u32 [%data], %x;")
    get = "mad.wide.u32 %rd3, %r3, 4, %buffer; ld.volatile.global.u32 %y, [%rd3]; st.shared.u32 [%mine+4], %y;"
    each = lines("again: setp.gt.u32 %p1, %r3, %j; @%p1 bra end;", get, "add.u32 %r3, %r3, 1024; bra again; end:")
    ticket = lines(draw, SYNC, "ld.shared.u32 %x, [%data];", ALL_BUT_ONE)
    return lines(ticket, when("%x", "eq", "%j", "mov.u32 %r3, %tid_;", each))


def test_volatile_words_give_a_landmark_only_if_they_decide_something():
    assert outcome(verify(sum_of_all())) == "proved"
    volatile_barrier = meet().replace("ld.acquire.gpu", "ld.volatile")
    assert outcome(verify(when("%cta", "lt", 16, volatile_barrier), FILLED)) == "deadlock"
