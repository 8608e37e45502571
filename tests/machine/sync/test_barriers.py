"""Barriers, copies and clusters, each right and with one flaw at a time. Both engines must agree."""

import pytest
from kernels import (
    ENGINES,
    PROXY_FENCE,
    SYNC,
    SYNC_CLUSTER,
    SYNC_WARP,
    arrive,
    bulk_load,
    bulk_store,
    check,
    cta,
    expect,
    fill,
    init,
    lines,
    repeat,
    set_up,
    thread,
    wait,
    when,
)

WRITE = "st.shared.u32 [%mine], %tid_;"
READ_OWN = "ld.shared.u32 %y, [%mine]; st.global.u32 [%own+4096], %y;"
CP_ASYNC = "cp.async.ca.shared.global [%mine], [%own], 4;"
COMMIT, PARITY = "cp.async.commit_group;", "and.b32 %j, %i, 1;"
EXPECT_ONLY = "mbarrier.expect_tx.shared.b64 [%bars], 128;"
PEER = "xor.b32 %r1, %cta, 1; mapa.shared::cluster.u32 %r2, %mine, %r1; mapa.shared::cluster.u32 %r3, %bars, %r1;"
READ_PEER = "ld.shared::cluster.u32 %y, [%r2];"
TWO_WARPS, PAIR = {"threads": 64}, {"cluster": 2}


def read(flip):
    return f"xor.b32 %r1, %mine, {4 * flip}; ld.shared.u32 %y, [%r1]; st.global.u32 [%own+4096], %y;"


def warp(number, *body):
    return lines("shr.u32 %r10, %tid_, 5;", when("%r10", "eq", number, *body))


def hand_over(count, signal=None, waiting=None):
    return lines(set_up(count), warp(0, WRITE, signal or arrive(0)), warp(1, waiting or wait(0), read(32))), TWO_WARPS


def ring(release=PROXY_FENCE, flip=1):
    producer = repeat("%n", PARITY, f"xor.b32 %j, %j, {flip};", wait(1, "%j"), expect(0, 128), bulk_load())
    consumer = repeat("%n", PARITY, wait(0, "%j"), READ_OWN, release, arrive(1))
    return lines(set_up(1, 32), thread(32, producer), warp(0, consumer)), TWO_WARPS


def tile_load(*issue):
    return lines(set_up(1), thread(0, *issue), wait(0), READ_OWN), {}


def second_life(between):
    again = thread(0, "mbarrier.inval.shared.b64 [%bars];", init(0, 32))
    return lines(set_up(32), arrive(0), wait(0), between, again, SYNC, WRITE, arrive(0), wait(0), read(1)), {}


def stored_twice(between):
    store = lines(bulk_store(16), "cp.async.bulk.wait_group.read 0;")
    return lines(fill(16, 1), PROXY_FENCE, store, between, store), {"threads": 1}


def matrix(verb, modifiers=""):
    operands = "{%y}, [%r4]" if verb == "ld" else "[%r4], {%tid_}"
    rows = "and.b32 %r4, %tid_, 7; mad.lo.u32 %r4, %r4, 16, %data;"
    return f"{rows} {verb}matrix.sync.aligned.m8n8.x1{modifiers}.shared.b16 {operands};"


def votes(count):
    tally = f"setp.lt.u32 %p1, %tid_, {count}; bar.red.popc.u32 %y, 0, %p1;"
    return lines(tally, when("%y", "eq", 8, "st.shared.u32 [%data], %tid_;")), TWO_WARPS


def async_store(*receive):
    send = "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%r2], %tid_, [%r3];"
    start = lines(PEER, "mad.wide.u32 %own, %cta, 8, %own;", set_up(1, sync=SYNC_CLUSTER), thread(0, expect(0, 8)))
    return lines(start, send, *receive, SYNC_CLUSTER), {"threads": 2, "cluster": 2}


def token_wait():
    test = "token_spin: mbarrier.try_wait.shared.b64 %ok, [%bars], %token; @!%ok bra token_spin;"
    return "mbarrier.arrive.shared.b64 %token, [%bars];", test


KERNELS = {
    "CTA barrier": ((lines(WRITE, SYNC, read(32)), TWO_WARPS), "proved"),
    "warp barrier between warps": ((lines(WRITE, SYNC_WARP, read(32)), TWO_WARPS), "data-race"),
    "warp barrier": ((lines(WRITE, SYNC_WARP, read(1)), {}), "proved"),
    "shuffle in place of a warp barrier": (
        (lines(WRITE, "shfl.sync.idx.b32 %y, %y, 0, 31, -1;", read(1)), {}),
        "data-race",
    ),
    "half warps meet apart": (
        (
            lines(
                WRITE, "setp.lt.u32 %p1, %tid_, 16; selp.b32 %r2, 0xffff, 0xffff0000, %p1; bar.warp.sync %r2;", read(16)
            ),
            {},
        ),
        "data-race",
    ),
    "lane outside its mask": (("bar.warp.sync 0xffff;", {}), "divergence"),
    "barrier that a warp leaves by exit": ((lines(warp(1, "ret;"), WRITE, SYNC, read(1)), TWO_WARPS), "proved"),
    "exit publishes nothing": ((lines(WRITE, warp(1, "ret;"), SYNC, read(32)), TWO_WARPS), "data-race"),
    "aligned barrier in two branches": ((lines(when("%tid_", "lt", 16, SYNC, "ret;"), SYNC), {}), "divergence"),
    "unaligned barrier in two branches": (
        (lines(when("%tid_", "lt", 16, "barrier.sync 0;", "ret;"), "barrier.sync 0;"), {}),
        "proved",
    ),
    "barrier 16": (("bar.sync 16;", {}), "out-of-bounds"),
    "arrive and sync": (
        (lines(warp(0, WRITE, "bar.arrive 1, 64;"), warp(1, "bar.sync 1, 64;", read(32))), TWO_WARPS),
        "proved",
    ),
    "arrive does not acquire": (
        (lines(warp(0, WRITE, "bar.sync 1, 64;"), warp(1, "bar.arrive 1, 64;", read(32))), TWO_WARPS),
        "data-race",
    ),
    "two of three warps": (("bar.sync 1, 64;", {"threads": 96}), "arrival-mismatch"),
    "a warp arrives twice": ((lines(warp(0, "bar.arrive 1, 64;", "bar.arrive 1, 64;")), TWO_WARPS), "arrival-mismatch"),
    "crossed barriers": (
        (lines(warp(0, "bar.sync 1, 64; bar.sync 2, 64;"), warp(1, "bar.sync 2, 64; bar.sync 1, 64;")), TWO_WARPS),
        "deadlock",
    ),
    "mbarrier": (hand_over(32), "proved"),
    "too few arrivals": (hand_over(33), "arrival-mismatch"),
    "too many arrivals": (hand_over(31), "arrival-mismatch"),
    "one lane arrives for all, unsynchronized": (hand_over(1, thread(0, arrive(0))), "data-race"),
    "one lane arrives for all": (hand_over(1, lines(SYNC_WARP, thread(0, arrive(0)))), "proved"),
    "relaxed arrival": (hand_over(32, arrive(0, ".relaxed.cta")), "scope-race"),
    "fence and relaxed arrival": (hand_over(32, "fence.acq_rel.cta;" + arrive(0, ".relaxed.cta")), "proved"),
    "relaxed wait": (hand_over(32, None, wait(0, 0, ".relaxed.cta")), "scope-race"),
    "relaxed wait and fence": (hand_over(32, None, wait(0, 0, ".relaxed.cta") + "fence.acq_rel.cta;"), "proved"),
    "wrong parity": (hand_over(32, None, wait(0, 1)), "phase-race"),
    "one try, result ignored": (
        hand_over(32, None, "mbarrier.try_wait.parity.shared.b64 %ok, [%bars], 0;"),
        "data-race",
    ),
    "token": ((lines(set_up(64), WRITE, *token_wait(), read(32)), TWO_WARPS), "proved"),
    "write after the token's arrival": (
        (lines(set_up(64), token_wait()[0], WRITE, token_wait()[1], read(32)), TWO_WARPS),
        "data-race",
    ),
    "no barrier after init": ((lines(set_up(32, sync=""), arrive(0), wait(0)), {}), "barrier-init"),
    "no init": ((thread(0, arrive(0)), {}), "barrier-init"),
    "inval after all waits": (
        (lines(set_up(32), arrive(0), wait(0), SYNC, thread(0, "mbarrier.inval.shared.b64 [%bars];")), {}),
        "proved",
    ),
    "inval before all waits": (
        (lines(set_up(32), arrive(0), wait(0), thread(0, "mbarrier.inval.shared.b64 [%bars];")), {}),
        "barrier-init",
    ),
    "init again after all waits": (second_life(SYNC), "proved"),
    "init again before all waits": (second_life(""), "barrier-init"),
    "all lanes init, then use with no barrier": ((lines(init(0, 32), arrive(0), wait(0)), {}), "barrier-init"),
    "all lanes init with different counts": (
        (lines("add.u32 %y, %tid_, 1;", init(0, "%y"), SYNC), {"threads": 2}),
        "barrier-init or data-race",
    ),
    "ring": (ring(), "proved"),
    "ring with no proxy fence": (ring(release=""), "proxy-race"),
    "ring whose fence covers global memory": (ring(release="fence.proxy.async.global;"), "proxy-race"),
    "ring with the wrong first parity": (ring(flip=0), "deadlock"),
    "bulk load": (tile_load(expect(0, 128), bulk_load()), "proved"),
    "bytes expected after the copy": (tile_load(bulk_load(), expect(0, 128)), "proved"),
    "expect, copy, arrive": (tile_load(EXPECT_ONLY, bulk_load(), arrive(0)), "proved"),
    "too many bytes expected": (tile_load(expect(0, 256), bulk_load()), "tx-mismatch"),
    "one of two copies expected": (tile_load(expect(0, 128), bulk_load(), bulk_load(offset=128)), "tx-mismatch"),
    "misaligned bulk load": (tile_load(expect(0, 128), bulk_load(offset=8)), "misaligned"),
    "bulk load past the end": (tile_load(expect(0, 128), bulk_load(offset=8128)), "out-of-bounds"),
    "exit during a bulk load": ((lines(set_up(1), thread(0, expect(0, 128), bulk_load())), {}), "early-exit"),
    "bulk store": (
        (lines(WRITE, PROXY_FENCE, SYNC, thread(0, bulk_store(), "cp.async.bulk.wait_group 0;")), {}),
        "proved",
    ),
    "issuer fences after the barrier": (
        (lines(WRITE, SYNC, thread(0, PROXY_FENCE, bulk_store(), "cp.async.bulk.wait_group 0;")), {}),
        "proved",
    ),
    "issuer fences before the barrier": (
        (lines(WRITE, thread(0, PROXY_FENCE), SYNC, thread(0, bulk_store(), "cp.async.bulk.wait_group 0;")), {}),
        "proxy-race",
    ),
    "target read after wait_group.read": (
        (
            lines(
                fill(16, 1),
                PROXY_FENCE,
                bulk_store(16),
                "cp.async.bulk.wait_group.read 0;",
                "ld.global.u32 %y, [%buffer];",
            ),
            {"threads": 1},
        ),
        "data-race",
    ),
    "one source stored twice": (stored_twice(""), "proved"),
    "source rewritten between two stores": (stored_twice(lines("st.shared.u32 [%data], 7;", PROXY_FENCE)), "data-race"),
    "cp.async": ((lines(CP_ASYNC, COMMIT, COMMIT, "cp.async.wait_group 1;", READ_OWN), {}), "proved"),
    "cp.async in the newest group": (
        (lines(COMMIT, CP_ASYNC, COMMIT, "cp.async.wait_group 1;", READ_OWN), {}),
        "data-race",
    ),
    "cp.async never committed": ((lines(CP_ASYNC, "cp.async.wait_group 0;", READ_OWN), {}), "data-race"),
    "a barrier completes no cp.async": (
        (lines(CP_ASYNC, COMMIT, SYNC, "cp.async.wait_all;", read(1)), {}),
        "data-race",
    ),
    "cp.async arrives": (
        (lines(set_up(32), CP_ASYNC, "cp.async.mbarrier.arrive.noinc.shared.b64 [%bars];", wait(0), read(1)), {}),
        "proved",
    ),
    "cp.async holds a phase open": (
        (
            lines(set_up(2), CP_ASYNC, "cp.async.mbarrier.arrive.shared.b64 [%bars];", arrive(0), wait(0), read(1)),
            {"threads": 2},
        ),
        "proved",
    ),
    "a copy's arrival publishes nothing else": (
        (lines(set_up(32), WRITE, "cp.async.mbarrier.arrive.noinc.shared.b64 [%bars];", wait(0), read(1)), {}),
        "data-race",
    ),
    "written for some counts only": ((lines(when("%n", "ne", 2, WRITE), READ_OWN), {}), "uninitialized"),
    "peer read": ((lines(PEER, WRITE, SYNC_CLUSTER, READ_PEER, SYNC_CLUSTER), PAIR), "proved"),
    "peer exits": ((lines(PEER, WRITE, SYNC_CLUSTER, READ_PEER), PAIR), "early-exit"),
    "peer has not started": ((lines(PEER, "st.shared::cluster.u32 [%r2], 1;", SYNC_CLUSTER), PAIR), "data-race"),
    "relaxed cluster barrier": (
        (lines(PEER, WRITE, SYNC_CLUSTER.replace("arrive", "arrive.relaxed"), READ_PEER, SYNC_CLUSTER), PAIR),
        "scope-race",
    ),
    "cluster wait with no arrival": (("barrier.cluster.wait;", PAIR), "deadlock"),
    "peer through the CTA's window": (
        (lines(PEER, WRITE, SYNC_CLUSTER, "ld.shared.u32 %y, [%r2];", SYNC_CLUSTER), PAIR),
        "out-of-bounds",
    ),
    "remote arrival at CTA scope publishes no global write": (
        (
            lines(
                PEER,
                set_up(1, sync=SYNC_CLUSTER),
                cta(1, "st.global.u32 [%buffer], 1;", "mbarrier.arrive.shared::cluster.b64 _, [%r3];"),
                cta(0, wait(0), "ld.global.u32 %y, [%buffer];"),
            ),
            {"threads": 1, "cluster": 2},
        ),
        "scope-race",
    ),
    "matrix load of other lanes' rows": ((lines(fill(128, 32), SYNC_WARP, matrix("ld")), {}), "proved"),
    "matrix load of each lane's own word": ((lines(fill(128, 32), matrix("ld")), {}), "proved"),
    "transposed matrix load with no barrier": ((lines(fill(128, 32), matrix("ld", ".trans")), {}), "data-race"),
    "matrix store, read by the same lane": ((lines(matrix("st"), READ_OWN), {}), "proved"),
    "matrix store, read by another": ((lines(matrix("st"), read(1)), {}), "data-race"),
    "matrix load by half a warp": (
        (lines(fill(128, 32), SYNC, when("%tid_", "lt", 16, matrix("ld"))), {}),
        "divergence",
    ),
    "barrier that counts votes": (votes(8), "data-race"),
    "barrier that counts other votes": (votes(9), "proved"),
    "st.async": (async_store(wait(0, modifiers=".acquire.cluster"), READ_OWN), "proved"),
    "st.async read before its wait": (async_store(READ_OWN, wait(0)), "data-race"),
    "non-coherent load of written bytes": (("st.global.u32 [%own], 1; ld.global.nc.u32 %y, [%own];", {}), "data-race"),
}
BEYOND_THE_FAST_ENGINE = {"one source stored twice"}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", KERNELS)
def test_kernel(engine, name):
    (body, launch), expected = KERNELS[name]
    check(engine, body, launch, expected, may_be_unknown=engine == "fast" and name in BEYOND_THE_FAST_ENGINE)
