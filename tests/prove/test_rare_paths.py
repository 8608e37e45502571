"""Faults between CTAs on a path that no likely launch takes, so that only the graph can show them."""

import pytest
from kernels import (
    PROXY_FENCE,
    SYNC,
    SYNC_WARP,
    bulk_load,
    bulk_store,
    cta,
    expect,
    lines,
    set_up,
    spin,
    thread,
    verify,
    wait,
    when,
)

WRITE, READ = "st.global.u32 [%buffer], %tid_;", "ld.global.u32 %y, [%buffer]; st.shared.u32 [%mine], %y;"
SIGNAL = "st.release.gpu.global.u32 [%flags], 1;"
AWAIT = spin("ld.acquire.gpu.global.u32 %x, [%flags];")
FIRST = "setp.eq.u32 %p1, %tid_, 0;"
COMMIT, DRAIN = "cp.async.bulk.commit_group;", "cp.async.bulk.wait_group 0;"


def rarely(*body):
    return lines("ld.global.u32 %r9, [%rd20]; mul.lo.u32 %r9, %r9, %r9;", when("%r9", "eq", 1111**2, *body))


def handover(giver, taker=AWAIT + READ):
    return lines(cta(0, giver), when("%cta", "ne", 0, taker))


def stored(before_signal):
    store = rarely(bulk_store().removesuffix(COMMIT))
    steps = thread(0, store, before_signal, PROXY_FENCE, SIGNAL, COMMIT, DRAIN)
    return handover(lines("st.shared.u32 [%mine], 0;", PROXY_FENCE, SYNC, FIRST, steps))


def written_by(writer):
    return handover(lines(thread(writer, rarely(WRITE)), thread(0, SIGNAL)))


def fenced(guard):
    poll = spin("mov.u32 %x, 1; @%p1 ld.relaxed.gpu.global.u32 %x, [%flags];")
    return handover(thread(0, WRITE, SIGNAL), lines(FIRST, poll, guard + " fence.acq_rel.gpu;", rarely("@%p1 " + READ)))


def copied(fence):
    copy = rarely(expect(0, 128), bulk_load(), wait(0))
    return handover(thread(0, WRITE, SIGNAL), lines(set_up(1), thread(0, AWAIT, fence, copy)))


def given_back(*steps):
    copy = rarely(expect(0, 128), bulk_load(), *steps, "exit;")
    return handover(lines(set_up(1), thread(0, copy, SIGNAL)), cta(1, thread(0, AWAIT, PROXY_FENCE, WRITE)))


def read_by(opcode):
    return handover(thread(0, WRITE, SIGNAL), lines(AWAIT, rarely(READ.replace("ld.global", opcode))))


def published(*steps):
    """Thread 32 writes at HERE."""
    return handover(lines(*steps).replace("HERE", thread(32, rarely(WRITE))))


def by_ticket(barrier):
    draw = "atom.relaxed.cta.shared.add.u32 %r5, [%data+4096], 1;"
    return published(
        thread(0, "st.shared.u32 [%data+4096], 0;"), SYNC, "HERE", barrier, draw, when("%r5", "eq", 63, SIGNAL)
    )


def by_choice(barrier):
    return published("HERE", barrier, "mov.u32 %r5, 0;", thread(0, "mov.u32 %r5, 1;"), when("%r5", "eq", 1, SIGNAL))


def led(lanes, *steps):
    return lines(f"and.b32 %r5, %tid_, {lanes - 1};", when("%r5", "eq", 0, *steps))


def signalled_by_one_of(lanes):
    """Each warp has a flag of its own."""
    own = "shr.u32 %r6, %tid_, 5; mad.wide.u32 %flags, %r6, 4, %flags;"
    both = AWAIT + AWAIT_OTHER.replace("[%flags]", f"[%flags+{4 * (lanes == 32)}]")
    return handover(lines(own, thread(33, rarely(WRITE)), SYNC_WARP, led(lanes, SIGNAL)), both + READ)


def awaited_by_one_of(lanes):
    return handover(thread(0, WRITE, SIGNAL), lines(led(lanes, AWAIT), SYNC_WARP, rarely(READ)))


def read_again(read):
    return handover(thread(0, WRITE, SIGNAL), lines(AWAIT.replace("acquire", "relaxed"), read, rarely(READ)))


def fenced_by_all(writers, readers):
    giver = lines(thread(32, WRITE), f"fence.{writers}.gpu;", SYNC, thread(0, SIGNAL.replace("release", "relaxed")))
    giver = giver if writers == "sc" else giver.replace("relaxed", "release")
    poll = thread(0, AWAIT.replace("acquire", "relaxed"))
    return handover(giver, lines(poll, SYNC, f"fence.{readers}.gpu;", rarely(thread(32, READ))))


AGAIN = "ld.acquire.gpu.global.u32 %r7, [%flags];"
AWAIT_OTHER = spin("ld.acquire.gpu.global.u32 %x, [%flags];")
ARRIVE, MEET = "barrier.cluster.arrive;", lines("barrier.cluster.wait;", thread(0, SIGNAL))
TWINS = {
    "a fence of the readers that is not sequential": (fenced_by_all("sc", "acq_rel"), fenced_by_all("sc", "sc")),
    "a fence of the writers that is not": (fenced_by_all("acq_rel", "sc"), fenced_by_all("sc", "sc")),
    "an acquire of another word": (read_again(AGAIN.replace("flags", "flags+4")), read_again(AGAIN)),
    "an acquire of one thread": (read_again(f"{FIRST} @%p1 {AGAIN}"), read_again(f"{FIRST} @%p1 {AGAIN} {SYNC}")),
    "a warp with no lane that signals": (signalled_by_one_of(64), signalled_by_one_of(32)),
    "a warp with no lane that waits": (awaited_by_one_of(64), awaited_by_one_of(32)),
    "a write after the arrival": (published(ARRIVE, "HERE", MEET), published("HERE", ARRIVE, MEET)),
    "a relaxed arrival": (published("HERE", ARRIVE.replace(";", ".relaxed;"), MEET), published("HERE", ARRIVE, MEET)),
    "a signal of the last ticket": (by_ticket(""), by_ticket(SYNC)),
    "a signal of the thread that a branch has chosen": (by_choice(""), by_choice(SYNC)),
    "a predicate that is set anew": (written_by(32), written_by(0)),
    "a fence of the other threads": (fenced("@!%p1"), fenced("@%p1")),
    "a wait that leaves the store's group": (stored(COMMIT + DRAIN.replace("0", "1")), stored(COMMIT + DRAIN)),
    "a wait of the other threads": (stored(f"{COMMIT} @!%p1 {DRAIN}"), stored(f"{COMMIT} {COMMIT} {DRAIN}")),
    "a store that is not committed": (stored(DRAIN), stored(COMMIT + COMMIT + DRAIN.replace("0", "1"))),
    "a bulk load with no proxy fence": (copied(""), copied(PROXY_FENCE)),
    "a bulk load in flight": (given_back(SIGNAL, wait(0)), given_back(wait(0), SIGNAL)),
    "a load that is not coherent": (read_by("ld.global.nc"), read_by("ld.global")),
}


@pytest.mark.parametrize("name", TWINS)
def test_twins(name):
    flawed, sound = (verify("fast", body, threads=64, grid=None).verdict for body in TWINS[name])
    assert flawed in ("violated", "bounded")
    assert sound == "proved"


@pytest.mark.parametrize("barrier", ["bar.sync 1, 64;", SYNC])
def test_a_proof_says_that_it_trusts_a_barrier_with_a_count(barrier):
    result = verify("fast", handover(lines(thread(32, WRITE), barrier, thread(0, SIGNAL))), threads=64, grid=None)
    assert result.verdict == "proved"
    assert ("a barrier with a count" in " ".join(result.assumptions)) == (barrier != SYNC)


@pytest.mark.parametrize(("guard", "expected"), [("@!%p1", "violated"), ("@%p1", "proved")])
def test_a_signal_of_the_other_thread_publishes_nothing(guard, expected):
    body = handover(lines(FIRST, rarely(f"@%p1 {WRITE}"), f"{guard} {SIGNAL}"))
    assert verify("fast", body, threads=2, grid=None).verdict == expected


@pytest.mark.parametrize("ending", ["bra go_on;", "trap;"])
def test_a_proof_says_that_no_wait_gives_up(ending):
    late = f"mov.u32 %r5, %clock; setp.gt.u32 %p5, %r5, 1000000; @%p5 {ending}"
    poll = lines(spin(f"{late} ld.acquire.gpu.global.u32 %x, [%flags];"), "go_on:")
    result = verify("fast", handover(thread(0, WRITE, SIGNAL), poll + READ), grid=None)
    assert result.verdict == "proved"
    assert ("give up by the clock" in " ".join(result.assumptions)) == (ending != "trap;")
