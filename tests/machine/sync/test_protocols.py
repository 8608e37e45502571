"""Protocols between CTAs, each right and with one flaw at a time. Both engines must agree."""

import pytest
from kernels import ENGINES, SYNC, check, cta, lines, repeat, spin, thread, when

WRITE, READ = "st.global.u32 [%buffer], %cta;", "ld.global.u32 %y, [%buffer]; st.global.u32 [%buffer+64], %y;"
UPDATE = "ld.global.u32 %y, [%buffer]; add.u32 %y, %y, 1; st.global.u32 [%buffer], %y;"
UPDATE_OWN = UPDATE.replace("%buffer", "%own")
RELEASE, ACQUIRE = "st.release.gpu.global.u32 [%flags], 1;", spin("ld.acquire.gpu.global.u32 %x, [%flags];")
SET = "st.relaxed.gpu.global.u32 [%flags], 1;"


def poll(semantics="relaxed.gpu", offset=0, relation="eq", value=0):
    return spin(f"ld.{semantics}.global.u32 %x, [%flags+{offset}];", relation, value)


def message(sender, receiver):
    return lines(cta(0, WRITE, sender), cta(1, receiver, READ)), {"threads": 1, "grid": 2}


def relayed(relay):
    body = lines(cta(0, WRITE, RELEASE), cta(1, poll(), relay), cta(2, poll("acquire.gpu", 0, "ne", 2), READ))
    return body, {"threads": 1, "grid": 3}


def chained(middle):
    last = cta(2, poll("acquire.gpu", 4), READ)
    return lines(cta(0, WRITE, RELEASE), cta(1, middle, "st.release.gpu.global.u32 [%flags+4], 1;"), last), {
        "threads": 1,
        "grid": 3,
    }


def relaxed_relay():
    first, last = cta(0, WRITE, "fence.sc.gpu;", SET), cta(2, poll(offset=4), "fence.sc.gpu;", READ)
    return lines(first, cta(1, poll(), SET.replace("flags", "flags+4")), last), {"threads": 1, "grid": 3}


def lock(take, give, grid=3, section=UPDATE):
    return lines(take, section, give), {"threads": 1, "grid": grid}


def cas(semantics):
    return spin(f"atom.{semantics}.global.cas.b32 %x, [%flags], 0, 1;", "ne")


def unlock(semantics="release.gpu"):
    return f"st.{semantics}.global.u32 [%flags], 0;"


def ticket(semantics):
    return lines("atom.relaxed.gpu.global.add.u32 %j, [%flags], 1;", poll(semantics, 4, "ne", "%j"))


def dekker(fence):
    def side(me):
        test = f"ld.relaxed.gpu.global.u32 %x, [%flags+{4 - 4 * me}];"
        return cta(me, f"st.relaxed.gpu.global.u32 [%flags+{4 * me}], 1;", fence, test, when("%x", "eq", 0, WRITE))

    return lines(side(0), side(1)), {"threads": 1, "grid": 2}


def grid_barrier(before=SYNC, add="red.release.gpu", semantics="acquire.gpu", count=2, after=SYNC):
    own = "mad.wide.u32 %rd1, %cta, 256, %own; st.global.u32 [%rd1], %cta;"
    others = "xor.b32 %j, %cta, 1; mad.wide.u32 %rd1, %j, 256, %own; ld.global.u32 %y, [%rd1];"
    meet = thread(0, f"{add}.global.add.u32 [%flags], 1;", poll(semantics, 0, "lt", count))
    return lines(own, before, meet, after, others), {"threads": 64, "grid": 2}


def semaphore(first=SYNC, second=SYNC, turn="%cta", step=1):
    hand_on = thread(0, f"add.u32 %j, %cta, {step}; st.release.gpu.global.u32 [%flags], %j;")
    return lines(thread(0, poll("acquire.gpu", 0, "ne", turn)), first, UPDATE_OWN, second, hand_on), {
        "threads": 64,
        "grid": 3,
    }


def last_block(before="membar.gl;", after="membar.gl;", last=2, then=""):
    own = "mad.wide.u32 %rd1, %cta, 4, %buffer; st.global.u32 [%rd1], %cta;"
    total = repeat(3, "mad.wide.u32 %rd1, %i, 4, %buffer; ld.global.u32 %y, [%rd1];")
    return lines(own, before, "atom.global.inc.u32 %x, [%flags], 2;", after, when("%x", "eq", last, total, then)), {
        "threads": 1,
        "grid": 3,
    }


def ping_pong(give_back):
    step = "add.u32 %j, %i, 1;"
    producer = repeat("%n", step, poll("acquire.gpu", 4, "ne", "%i"), WRITE, "st.release.gpu.global.u32 [%flags], %j;")
    consumer = repeat(
        "%n", step, poll("acquire.gpu", 0, "ne", "%j"), READ, f"st.{give_back}.global.u32 [%flags+4], %j;"
    )
    return lines(cta(0, producer), cta(1, consumer)), {"threads": 1, "grid": 2}


PROTOCOLS = {
    "release and acquire": (message(RELEASE, ACQUIRE), "proved"),
    "relaxed store": (message(SET, ACQUIRE), "scope-race"),
    "relaxed load": (message(RELEASE, poll()), "scope-race"),
    "release within the CTA": (message(RELEASE.replace("gpu", "cta"), ACQUIRE), "scope-race"),
    "acquire within the cluster": (message(RELEASE, poll("acquire.cluster")), "scope-race"),
    "fences": (message("fence.acq_rel.gpu;" + SET, poll() + "fence.acq_rel.gpu;"), "proved"),
    "one-way fences": (message("fence.release.gpu;" + SET, poll() + "fence.acquire.gpu;"), "proved"),
    "one-way fences swapped": (message("fence.acquire.gpu;" + SET, poll() + "fence.release.gpu;"), "scope-race"),
    "fence after the flag": (message(SET + "fence.acq_rel.gpu;", ACQUIRE), "scope-race"),
    "fence before the poll": (message(RELEASE, "fence.acq_rel.gpu;" + poll()), "scope-race"),
    "narrow flag between wide fences": (
        message("membar.gl;" + SET.replace("gpu", "cta"), poll() + "membar.gl;"),
        "scope-race",
    ),
    "volatile flag": (
        message("membar.gl; st.volatile.global.u32 [%flags], 1;", poll("volatile") + "membar.gl;"),
        "proved",
    ),
    "volatile flag, narrow fence": (
        message("membar.cta; st.volatile.global.u32 [%flags], 1;", poll("volatile") + "membar.gl;"),
        "scope-race",
    ),
    "weak flag": (message("membar.gl; st.global.u32 [%flags], 1;", poll() + "membar.gl;"), "data-race"),
    "write after the release": (message(RELEASE + WRITE, ACQUIRE), "data-race"),
    "release, then a store of the same flag": (
        message(RELEASE + SET.replace("1;", "2;"), poll("acquire.gpu", 0, "ne", 2)),
        "proved",
    ),
    "release of another flag": (message(RELEASE.replace("flags", "flags+4") + SET, ACQUIRE), "scope-race"),
    "poll, then an acquire of the same flag": (
        message(RELEASE, poll() + "ld.acquire.gpu.global.u32 %x, [%flags];"),
        "proved",
    ),
    "acquire of another flag": (message(RELEASE, poll() + "ld.acquire.gpu.global.u32 %x, [%flags+4];"), "scope-race"),
    "one look, not tested": (message(RELEASE, "ld.acquire.gpu.global.u32 %x, [%flags];"), "data-race"),
    "flag never set": (message("", ACQUIRE), "deadlock"),
    "flag set and taken back": (message(RELEASE + unlock(), ACQUIRE), "deadlock"),
    "release sequence through an atomic": (relayed("red.relaxed.gpu.global.add.u32 [%flags], 1;"), "proved"),
    "release sequence broken by a store": (relayed("st.relaxed.gpu.global.u32 [%flags], 2;"), "scope-race"),
    "cumulativity": (chained(ACQUIRE), "proved"),
    "no cumulativity through a relaxed load": (chained(poll()), "scope-race"),
    "no cumulativity from fence.sc at both ends": (relaxed_relay(), "scope-race"),
    "lock": (lock(cas("acquire.gpu"), unlock()), "proved"),
    "lock by exchange": (lock(spin("atom.acquire.gpu.global.exch.b32 %x, [%flags], 1;", "ne"), unlock()), "proved"),
    "lock by fences": (
        lock(cas("relaxed.gpu") + "membar.gl;", "membar.gl; atom.global.exch.b32 %x, [%flags], 0;"),
        "proved",
    ),
    "lock with a relaxed unlock": (lock(cas("acquire.gpu"), unlock("relaxed.gpu")), "scope-race"),
    "lock within the CTA": (lock(cas("acquire.cta"), unlock("release.cta")), "scope-race"),
    "lock never given back": (lock(cas("acquire.gpu"), ""), "deadlock"),
    "lock given back early": (lock(cas("acquire.gpu"), UPDATE, section=unlock()), "data-race"),
    "lock by test, then set": (lock(poll("acquire.gpu", 0, "ne") + SET, unlock(), grid=2), "data-race"),
    "ticket lock": (lock(ticket("acquire.gpu"), "red.release.gpu.global.add.u32 [%flags+4], 1;"), "proved"),
    "ticket lock with a relaxed poll": (
        lock(ticket("relaxed.gpu"), "red.release.gpu.global.add.u32 [%flags+4], 1;"),
        "scope-race",
    ),
    "Dekker": (dekker("fence.sc.gpu;"), "proved"),
    "Dekker with no fence": (dekker(""), "data-race"),
    "Dekker with fence.acq_rel": (dekker("fence.acq_rel.gpu;"), "data-race"),
    "Dekker with a narrow fence.sc": (dekker("fence.sc.cta;"), "data-race or scope-race"),
    "grid barrier": (grid_barrier(), "proved"),
    "grid barrier entered early": (grid_barrier(before=""), "data-race"),
    "grid barrier left early": (grid_barrier(after=""), "data-race"),
    "grid barrier with a relaxed add": (grid_barrier(add="red.relaxed.gpu"), "scope-race"),
    "grid barrier with a relaxed poll": (grid_barrier(semantics="relaxed.gpu"), "scope-race"),
    "grid barrier that counts too few": (grid_barrier(count=1), "data-race"),
    "grid barrier that counts too many": (grid_barrier(count=3), "deadlock"),
    "split-K semaphore": (semaphore(), "proved"),
    "semaphore whose turn one thread keeps to itself": (semaphore(first=""), "data-race"),
    "semaphore handed on early": (semaphore(second=""), "data-race"),
    "semaphore that skips a turn": (semaphore(step=2), "deadlock"),
    "last block": (last_block(), "proved"),
    "last block resets the ticket": (last_block(then="st.global.u32 [%flags], 0;"), "proved"),
    "last block with no release": (last_block(before=""), "scope-race"),
    "last block with no acquire": (last_block(after=""), "scope-race"),
    "last block but one": (last_block(last=1), "data-race"),
    "ping-pong": (ping_pong("release.gpu"), "proved"),
    "ping-pong with a relaxed return": (ping_pong("relaxed.gpu"), "scope-race"),
}
BEYOND_THE_FAST_ENGINE = {"Dekker with no fence"}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", PROTOCOLS)
def test_protocol(engine, name):
    (body, launch), expected = PROTOCOLS[name]
    check(engine, body, launch, expected, may_be_unknown=engine == "fast" and name in BEYOND_THE_FAST_ENGINE)
