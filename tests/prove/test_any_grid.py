"""Protocols between the CTAs of a grid that the spec leaves open."""

import pytest
import support
from kernels import PARAMS, PRELUDE, SYNC, lines, outcome, repeat, spin, thread, when

from fenceproof.analyze import Kernel
from fenceproof.model import load_model
from fenceproof.prove import verify_kernel
from fenceproof.repair import repair_kernel

UPDATE = "ld.global.u32 %y, [%own]; add.u32 %y, %y, 1; st.global.u32 [%own], %y;"
FENCE, SC = "fence.acq_rel.gpu;", "fence.sc.gpu;"


def load(body, spec=""):
    return support.load(support.kernel_text(PRELUDE + body, threads=64, params=PARAMS), spec)


def verify(body, spec=""):
    return verify_kernel(*load(body, spec), load_model("default"))


def lock(take="acquire.gpu", give="release.gpu", before=SYNC, after=SYNC, inside=UPDATE, outside=""):
    taken = thread(0, spin(f"atom.{take}.global.cas.b32 %x, [%flags], 0, 1;", "ne"))
    return lines(taken, before, inside, after, thread(0, f"atom.{give}.global.exch.b32 %r1, [%flags], 0;"), outside)


def lock_of_four(apart):
    return f"shr.u32 %j, %cta, 2; mad.wide.u32 %flags, %j, 4, %flags; mad.wide.u32 %own, %j, {apart}, %own; {lock()}"


def row(index):
    return f"mad.lo.u32 %r2, {index}, 64, %tid_; mad.wide.u32 %rd2, %r2, 4, %buffer;"


def last_block(early="", late=FENCE, acquire=FENCE, short_by=1):
    ticket = lines(late, "atom.relaxed.gpu.global.add.u32 %x, [%flags], 1;", acquire, "st.shared.u32 [%data], %x;")
    return lines(
        row("%cta"), "st.global.u32 [%rd2], %tid_;", early, SYNC, thread(0, ticket), SYNC,
        f"ld.shared.u32 %x, [%data]; mov.u32 %j, %nctaid.x; sub.u32 %j, %j, {short_by};",
        when("%x", "eq", "%j", "ld.global.u32 %y, [%own]; st.shared.u32 [%mine+4], %y;"),
    )  # fmt: skip


def chain(awaited="sub.u32 %j, %cta, 1;"):
    wait = lines(awaited, "mad.wide.u32 %rd3, %j, 4, %flags;", spin("ld.acquire.gpu.global.u32 %x, [%rd3];"))
    signal = "mad.wide.u32 %rd4, %cta, 4, %flags; st.release.gpu.global.u32 [%rd4], 1;"
    first = when("%cta", "gt", 0, thread(0, wait), SYNC, "ld.global.u32 %y, [%rd2+-256];")
    return lines(row("%cta"), first, "st.global.u32 [%rd2], %y;", SYNC, thread(0, signal))


def sweeps(target):
    """Each reads its neighbour's row in one half of the buffer, and writes its own in the other half."""
    half = "and.b32 %r3, %i, 1; mad.wide.u32 %rd5, %r3, 65536, %rd2; xor.b32 %r3, %r3, 1;"
    work = "ld.global.u32 %y, [%rd5+256]; mad.wide.u32 %rd5, %r3, 65536, %rd2; st.global.u32 [%rd5], %y;"
    count = f"mov.u32 %j, %nctaid.x; {target} red.release.gpu.global.add.u32 [%flags], 1;"
    meet = thread(0, count, spin("ld.acquire.gpu.global.u32 %x, [%flags];", "lt", "%j"))
    return lines(row("%cta"), repeat("%n", half, work, SYNC, meet, SYNC))


TWINS = {
    "a barrier that holds only once": (sweeps(""), sweeps("mad.lo.u32 %j, %j, %i, %j;"), "data-race"),
    "a relaxed unlock": (lock(give="relaxed.gpu"), lock(), "scope-race"),
    "a lock of one CTA's scope": (lock("acquire.cta", "release.cta"), lock(), "scope-race"),
    "no barrier after the lock": (lock(before=""), lock(), "data-race"),
    "no barrier before the unlock": (lock(after=""), lock(), "data-race"),
    "an update after the unlock": (lock(inside="", outside=UPDATE), lock(), "data-race"),
    "a lock for every four CTAs": (lock_of_four(0), lock_of_four(256), "data-race"),
    "a ticket without a release": (last_block(late=""), last_block(), "scope-race"),
    "a ticket without an acquire": (last_block(acquire=""), last_block(), "scope-race"),
    "the last but one": (last_block(short_by=2), last_block(), "data-race"),
    "a fence before the barrier": (last_block(FENCE, "", FENCE), last_block(SC, "", SC), "scope-race"),
    "a late CTA awaits the wrong one": (chain("sub.u32 %j, %cta, 1; min.u32 %j, %j, 6;"), chain(), "data-race"),
}  # fmt: skip


@pytest.mark.parametrize("name", TWINS)
def test_twins(name):
    flawed, sound, kind = TWINS[name]
    assert (outcome(verify(flawed)), outcome(verify(sound))) == (kind, "proved")


def test_a_small_grid_follows_sequential_fences_through_a_chain_of_tickets():
    assert outcome(verify(last_block(SC, "", SC), "[launch]\ngrid = [3, 1, 1]")) == "proved"


def test_the_report_names_the_grids_that_were_run():
    result = verify(lock(), "[launch]\ngrid = [32, 1, 1]")
    assert result.verdict == "proved"
    assert any("grids of 2 and 3 CTAs, and one order with 32 CTAs" in text for text in result.assumptions)


def test_a_fence_that_only_a_far_cta_skips_is_no_proof():
    fence = "setp.ne.u32 %p1, %cta, 100; @%p1 fence.acq_rel.gpu;"
    result = verify(last_block(late=fence))
    assert (result.verdict, "is not released" in result.reasons[0].cause) == ("bounded", True)


def test_a_lock_that_a_late_cta_keeps_is_a_deadlock():
    kept = lock(after=lines(SYNC, when("%cta", "eq", 7, "exit;")))
    assert outcome(verify(kept, "[params]\n1 = { buffer = 4, fill = 0 }")) == "deadlock"


@pytest.mark.parametrize(("order", "expected"), [("relaxed", "scope-race"), ("acquire", "proved")])
def test_a_wait_on_multimem_is_one_for_other_gpus(order, expected):
    arrive = "multimem.red.release.sys.global.add.u32 [%flags], 1;"
    wait = spin(f"multimem.ld_reduce.{order}.sys.global.add.u32 %x, [%flags];", "lt", 8)
    body = lines(thread(0, arrive, wait), SYNC, "ld.global.u32 %y, [%own]; st.shared.u32 [%mine], %y;")
    assert outcome(verify(body)) == expected


@pytest.mark.parametrize(("sync", "expected"), [("", "data-race"), (SYNC, "proved")])
def test_the_threads_that_read_a_peers_data_must_meet_those_that_wait(sync, expected):
    wait = thread(0, spin("ld.acquire.sys.global.u32 %x, [%flags];"))
    body = lines(wait, sync, "ld.global.u32 %y, [%own]; st.shared.u32 [%mine], %y;")
    assert outcome(verify(body, '[params]\n0 = { written_by = "another-gpu" }')) == expected


def exchange(sync=SYNC, signal="release.sys", wait="acquire.sys"):
    meet = thread(0, f"st.{signal}.global.u32 [%flags], 1;", spin(f"ld.{wait}.global.u32 %x, [%flags+4];"))
    use = "ld.global.u32 %y, [%own+256]; st.shared.u32 [%mine], %y;"
    return lines("st.global.u32 [%own], 1;", sync, meet, SYNC, use)


PEERS = '[launch]\ngrid = [1, 1, 1]\n[params]\n0 = { written_by = "another-gpu" }\n1 = { written_by = "another-gpu" }'


def test_the_threads_that_write_for_a_peer_must_meet_those_that_signal():
    assert [outcome(verify(exchange(sync), PEERS)) for sync in ("", SYNC)] == ["data-race", "proved"]


def test_a_repair_orders_both_sides_for_the_whole_system():
    loaded, model = load(exchange(signal="volatile", wait="volatile"), PEERS), load_model("default")
    repair = repair_kernel(*loaded, model, verify_kernel(*loaded, model))
    opcodes = sorted(part.code.split()[0] for change in repair.changes for part in change.parts)
    assert (repair.result.verdict, opcodes) == ("proved", ["ld.acquire.sys.global.u32", "st.release.sys.global.u32"])


def test_a_count_that_the_spec_fixes_shrinks_with_the_grid():
    spec = "[launch]\ngrid = [1320, 1, 1]\n[params]\n2 = 1320"
    bodies = (last_block(late=late).replace("%nctaid.x", "%n") for late in ("", FENCE))
    assert [outcome(verify(body, spec)) for body in bodies] == ["scope-race", "proved"]


@pytest.mark.parametrize(("short_by", "expected"), [(1, "proved"), (2, "data-race")])
def test_the_last_ticket_may_reset_its_counter_without_an_acquire(short_by, expected):
    share = "mad.wide.u32 %rd2, %cta, 4, %buffer; st.volatile.global.u32 [%rd2], %cta; fence.sc.gpu;"
    ticket = f"atom.relaxed.gpu.global.add.u32 %x, [%flags], 1; mov.u32 %j, %nctaid.x; sub.u32 %j, %j, {short_by};"
    total = "ld.volatile.global.u32 %y, [%buffer+4]; st.volatile.global.u32 [%buffer], %y; st.global.u32 [%flags], 0;"
    body = lines(SYNC, thread(0, share, ticket, when("%x", "eq", "%j", total)))
    assert outcome(verify(body, "[params]\n1 = { buffer = 4, fill = 0 }")) == expected


@pytest.mark.parametrize(
    ("use", "spaces"), [("add.u32 %y, %y, 1;", {"global"}), (when("%y", "eq", 0, SYNC), {"global", "shared"})]
)
def test_a_volatile_shared_value_that_decides_nothing_is_no_signal(use, spaces):
    read = lines("ld.volatile.shared.u32 %y, [%mine];", use, "st.volatile.shared.u32 [%mine], %y;")
    assert Kernel(*load(read + last_block())[1:]).signals == spaces
