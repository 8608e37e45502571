"""Asynchronous writes to other CTAs: `st.async`, `red.async`, multicast, and `try_cancel`."""

import pytest
from kernels import BLACKWELL, PROXY_FENCE, SYNC, SYNC_CLUSTER, cta, expect, lines, set_up, thread, wait
from twins import Twins

PAIR = {"cluster": 2}
PEER = "xor.b32 %r1, %cta, 1; mapa.shared::cluster.u32 %r2, %mine, %r1; mapa.shared::cluster.u32 %r3, %bars, %r1;"
START = lines(PEER, set_up(1, sync=SYNC_CLUSTER))
READ = "ld.shared.u32 %y, [%mine]; st.shared.u32 [%mine+4096], %y;"
CLEAR = "st.shared.u32 [%mine], 0;"
STORE = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%r2], %tid_, [%r3];"
REDUCE = "red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.add.u32 [%r2], %tid_, [%r3];"
TO_PEER = "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%r2], [%data+1024], 128, [%r3];"
WAIT = wait(0, 0, ".acquire.cluster")
CANCEL = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [%data], [%bars];"
ANSWER = "ld.shared.u32 %y, [%data+12]; st.shared.u32 [%mine+4096], %y;"
ANY_GRID = {**BLACKWELL, "grid": None}


def exchange(send, size=128, before="", during="", end=SYNC_CLUSTER):
    return lines(before, START, thread(0, expect(0, size)), send, during, WAIT, READ, end)


def multicast(mask=3):
    opcode = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
    return cta(0, thread(0, f"mov.b16 %rs1, {mask}; {opcode} [%data], [%buffer], 128, [%bars], %rs1;"))


def cancelled(request=CANCEL, size=16, during=""):
    return lines(set_up(1, 1), thread(0, expect(0, size), request), during, wait(0), ANSWER)


BOUNDS, RACE = "out-of-bounds", "data-race"
TWINS = {
    "st.async: too many bytes expected": Twins(exchange(STORE, "HERE"), "132", "128", "tx-mismatch", PAIR),
    "st.async: the barrier of another CTA": Twins(exchange(STORE.replace("%r3", "HERE")), "%bars", "%r3", BOUNDS, PAIR),
    "st.async: misaligned": Twins(exchange(STORE.replace("%r2", "%r2+HERE")), "2", "0", "misaligned", PAIR),
    "st.async: over the receiver's own write": Twins(
        exchange(STORE, during="st.shared.u32 [%mine+HERE], 0;"), "0", "128", RACE, PAIR
    ),
    "st.async: the peer's barrier is not ready": Twins(
        exchange(STORE).replace(SYNC_CLUSTER, "HERE", 1),
        SYNC,
        SYNC_CLUSTER,
        "barrier-init or barrier-init, data-race",
        PAIR,
    ),
    "st.async: the receiver leaves": Twins(
        lines(START, cta(0, STORE), cta(1, thread(0, expect(0, 128)), "HERE")), "", WAIT, "early-exit", PAIR
    ),
    "st.async: publishes no other write": Twins(
        lines(
            START,
            cta(0, "st.shared::cluster.u32 [%r2+128], 1;", "HERE", STORE),
            cta(1, thread(0, expect(0, 128)), "HERE", WAIT, READ.replace("[%mine]", "[%mine+128]")),
            SYNC_CLUSTER,
        ),
        "",
        SYNC_CLUSTER,
        f"{RACE} or scope-race",
        PAIR,
    ),
    "red.async: read before the wait": Twins(exchange(REDUCE, before=CLEAR, during="HERE"), READ, "", RACE, PAIR),
    "red.async: all lanes on one word": Twins(
        exchange("mapa.shared::cluster.u32 %r2, %data, %r1; HERE", before=CLEAR), STORE, REDUCE, RACE, PAIR
    ),
    "a copy to the peer whose source is rewritten": Twins(
        exchange(
            lines("st.shared.u32 [%mine+1024], 1;", PROXY_FENCE, SYNC, thread(0, TO_PEER)),
            end=lines("HERE", "st.shared.u32 [%mine+1024], 2;", SYNC_CLUSTER),
        ),
        SYNC,
        SYNC_CLUSTER,
        RACE,
        PAIR,
    ),
    "multicast: a mask that leaves a CTA out": Twins(exchange(multicast("HERE")), "1", "3", "tx-mismatch", PAIR),
    "multicast: a mask beyond the cluster": Twins(exchange(multicast("HERE")), "7", "3", BOUNDS, PAIR),
    "multicast: the peer has not fenced": Twins(
        exchange(multicast(), before=lines(CLEAR, "HERE")),
        cta(0, PROXY_FENCE.replace(";", ".shared::cta;")),
        PROXY_FENCE,
        "proxy-race",
        PAIR,
    ),
    "multicast: the peer still writes": Twins(
        exchange(lines(CLEAR, PROXY_FENCE, "HERE", multicast())), SYNC, SYNC_CLUSTER, RACE, PAIR
    ),
    "try_cancel: read before the wait": Twins(cancelled(during="HERE"), ANSWER, "", RACE, ANY_GRID),
    "try_cancel: too many bytes expected": Twins(cancelled(size="HERE"), "32", "16", "tx-mismatch", ANY_GRID),
    "try_cancel: misaligned": Twins(cancelled(CANCEL.replace("%data", "%data+HERE")), "8", "0", "misaligned", ANY_GRID),
    "try_cancel: a slot that was written and not fenced": Twins(
        lines(CLEAR, "HERE", cancelled()), "", PROXY_FENCE, "proxy-race", ANY_GRID
    ),
    "try_cancel: the peer does not wait": Twins(
        lines(
            "mov.u32 %cta, %cluster_ctarank;",
            START,
            thread(0, expect(0, 16)),
            cta(0, thread(0, CANCEL.replace(".b128", ".multicast::cluster::all.b128"))),
            "HERE",
        ),
        cta(0, WAIT),
        WAIT,
        "early-exit",
        {**ANY_GRID, **PAIR},
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_only_the_flawed_twin_fails(name):
    TWINS[name].check()
