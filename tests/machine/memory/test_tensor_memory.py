"""The rules of `tcgen05`: allocation, bounds, lanes, completion and pairs of CTAs."""

from dataclasses import replace

import pytest
from kernels import (
    AFTER,
    BEFORE,
    BLACKWELL,
    COMMIT,
    MMA,
    PROXY_FENCE,
    SYNC,
    SYNC_CLUSTER,
    cta,
    descriptor,
    fill,
    lines,
    outcome,
    repeat,
    set_up,
    thread,
    wait,
    when,
    with_tensor_memory,
)
from kernels import load as load_kernel
from twins import Twins

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

TWO_WARPS, PAIR = {**BLACKWELL, "threads": 64}, {**BLACKWELL, "cluster": 2}
WAIT_LD, WAIT_ST = "tcgen05.wait::ld.sync.aligned;", "tcgen05.wait::st.sync.aligned;"
OPERANDS = lines(fill(4096, 32), PROXY_FENCE, SYNC)
COPY = lines(descriptor(blackwell=True), "tcgen05.cp.cta_group::1.128x256b [%r20], %rd9;")
RELINQUISH = "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
OWN_LANES = "shr.u32 %r1, %tid_, 5; mad.lo.u32 %r21, %r1, 2097152, %r20;"
MEET = lines(BEFORE, SYNC, AFTER)


def alloc(columns, register="%r20", slot=4096, group=1):
    instruction = f"tcgen05.alloc.cta_group::{group}.sync.aligned.shared::cta.b32 [%data+{slot}], {columns};"
    return lines(instruction, SYNC, f"ld.shared.u32 {register}, [%data+{slot}];")


def free(columns, register="%r20", group=1):
    return f"tcgen05.dealloc.cta_group::{group}.sync.aligned.b32 {register}, {columns};"


def load(address="%r20", shape="32x32b.x1", registers="%r2"):
    return f"tcgen05.ld.sync.aligned.{shape}.b32 {{{registers}}}, [{address}];"


def store(address="%r20"):
    return f"tcgen05.st.sync.aligned.32x32b.x1.b32 [{address}], {{%tid_}};"


def multiplied(*after, issue=MMA):
    return with_tensor_memory(OPERANDS, thread(0, issue, COMMIT), *after)


def paired(ready=SYNC_CLUSTER, mask=3, done=SYNC_CLUSTER):
    multiply = MMA.replace("::1", "::2").replace(str(1 << 4 | 1 << 17 | 8 << 24), str(1 << 4 | 4 << 17 | 16 << 24))
    commit = "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%bars], %rs1;"
    start = lines(alloc(32, group=2), set_up(1, sync=SYNC_CLUSTER), fill(4096, 32), PROXY_FENCE, ready)
    issue = cta(0, thread(0, multiply, f"mov.b16 %rs1, {mask};", commit))
    return lines(start, issue, wait(0), AFTER, load(), WAIT_LD, BEFORE, done, AFTER, free(32, group=2))


BOUNDS, RACE = "out-of-bounds", "data-race"
TWINS = {
    "columns that are no power of two": Twins(lines(alloc("HERE"), free("HERE")), "48", "64", BOUNDS, BLACKWELL),
    "a fixed address that another warp may use before its allocation": Twins(
        lines(
            when("%tid_", "lt", 32, "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%data], 512;"),
            "HERE mov.u32 %r20, 0; mov.u32 %r21, 0x200000;",
            when("%tid_", "ge", 32, store("%r21"), WAIT_ST),
            SYNC,
            when("%tid_", "lt", 32, free(512)),
        ),
        "",
        SYNC,
        BOUNDS,
        TWO_WARPS,
    ),
    "too few columns": Twins(lines(alloc("HERE"), free("HERE")), "16", "32", BOUNDS, BLACKWELL),
    "an allocation larger than the last": Twins(
        lines(alloc(64), alloc("HERE", "%r21", 4100), free("HERE", "%r21"), free(64)), "128", "32", BOUNDS, BLACKWELL
    ),
    "more than all columns": Twins(
        lines(alloc("HERE"), alloc(256, "%r21", 4100), free(256, "%r21"), free("HERE")),
        "512",
        "256",
        "deadlock",
        BLACKWELL,
    ),
    "an allocation without a permit": Twins(
        lines("HERE", alloc(32), RELINQUISH, free(32)), RELINQUISH, "", BOUNDS, BLACKWELL
    ),
    "exit with an allocation": Twins(lines(alloc(32), "HERE"), "", free(32), "early-exit", BLACKWELL),
    "freed for some inputs only": Twins(
        lines(alloc(32), when("%n", "lt", "HERE", free(32))), "3", "4", "early-exit", BLACKWELL
    ),
    "freed twice": Twins(lines(alloc(32), free(32), "HERE"), free(32), "", BOUNDS, BLACKWELL),
    "more freed than allocated": Twins(lines(alloc(32), free("HERE")), "64", "32", BOUNDS, BLACKWELL),
    "freed by one lane": Twins(
        lines(alloc(32), when("%tid_", "lt", "HERE", free(32))), "1", "32", "divergence", BLACKWELL
    ),
    "a load after the free": Twins(lines(alloc(32), free(32), "HERE"), load() + WAIT_LD, "", BOUNDS, BLACKWELL),
    "a store past the last column": Twins(
        with_tensor_memory(store("%r20+HERE"), WAIT_ST), "32", "31", BOUNDS, BLACKWELL
    ),
    "a wide load past the last column": Twins(
        with_tensor_memory(load("%r20+HERE", "16x256b.x1", "%r2, %r3, %r4, %r5"), WAIT_LD),
        "25",
        "24",
        BOUNDS,
        BLACKWELL,
    ),
    "the lanes of another warp": Twins(
        with_tensor_memory(OWN_LANES, "add.u32 %r22, %r20, 2097152;", store("HERE"), WAIT_ST),
        "%r22",
        "%r21",
        BOUNDS,
        TWO_WARPS,
    ),
    "an address for each lane": Twins(
        with_tensor_memory("add.u32 %r21, %r20, HERE;", store("%r21"), WAIT_ST), "%tid_", "1", "divergence", BLACKWELL
    ),
    "a load of a store in flight": Twins(
        with_tensor_memory(store(), "HERE", load(), WAIT_LD, WAIT_ST), WAIT_LD, WAIT_ST, RACE, BLACKWELL
    ),
    "a store over a load in flight": Twins(
        with_tensor_memory(load(), "HERE", store(), WAIT_LD, WAIT_ST), WAIT_ST, WAIT_LD, RACE, BLACKWELL
    ),
    "freed under a store in flight": Twins(with_tensor_memory(store(), "HERE"), "", WAIT_ST, RACE, BLACKWELL),
    "a result loaded before the commit arrives": Twins(
        multiplied("HERE", AFTER, load(), WAIT_LD, wait(0)), SYNC, wait(0), RACE, BLACKWELL
    ),
    "other columns need no commit": Twins(multiplied(load("%r20+HERE"), WAIT_LD, wait(0)), "7", "8", RACE, BLACKWELL),
    "an operand rewritten before the commit arrives": Twins(
        multiplied("HERE", "st.shared.u32 [%mine], 0;", wait(0)), SYNC, wait(0), RACE, BLACKWELL
    ),
    "an operand with no proxy fence": Twins(
        multiplied(wait(0)).replace(PROXY_FENCE, "HERE"), "", PROXY_FENCE, "proxy-race", BLACKWELL
    ),
    "an mma after the commit": Twins(
        with_tensor_memory(OPERANDS, thread(0, "HERE"), wait(0)), COMMIT + MMA, MMA + COMMIT, RACE, BLACKWELL
    ),
    "an accumulator wider than the allocation": Twins(
        multiplied(wait(0), issue=MMA.replace(str(1 << 4 | 1 << 17 | 8 << 24), "HERE")),
        str(1 << 4 | 5 << 17 | 8 << 24),
        str(1 << 4 | 4 << 17 | 8 << 24),
        BOUNDS,
        BLACKWELL,
    ),
    "a copy loaded before the commit arrives": Twins(
        multiplied("HERE", AFTER, load("%r20+7"), WAIT_LD, wait(0), issue=COPY), SYNC, wait(0), RACE, BLACKWELL
    ),
    "the last row of a copy rewritten": Twins(
        multiplied(thread(0, "st.shared.u32 [%data+HERE], 0;"), wait(0), issue=COPY), "4092", "4100", RACE, BLACKWELL
    ),
    "the next mma overtakes a load": Twins(
        with_tensor_memory(
            OPERANDS.replace(fill(4096, 32), fill(4096, 64)),
            OWN_LANES,
            repeat(
                "%n",
                thread(0, MMA, COMMIT),
                "and.b32 %r5, %i, 1;",
                wait(0, "%r5"),
                AFTER,
                load("%r21"),
                "HERE",
                MEET,
                WAIT_LD,
            ),
        ),
        "",
        WAIT_LD,
        RACE,
        {**TWO_WARPS, "n": (0, 1 << 20)},
    ),
    "the peer's operand is not ready": Twins(paired(ready="HERE"), SYNC, SYNC_CLUSTER, RACE, PAIR),
    "a commit that leaves out the peer": Twins(paired(mask="HERE"), "1", "3", "deadlock", PAIR),
    "a commit to a CTA outside the cluster": Twins(paired(mask="HERE"), "7", "3", BOUNDS, PAIR),
    "freed while the peer loads": Twins(
        paired(done="HERE"), SYNC, SYNC_CLUSTER, f"{RACE} or early-exit or {RACE}, early-exit", PAIR
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_only_the_flawed_twin_fails(name):
    TWINS[name].check()


@pytest.mark.parametrize(("dynamic", "expected"), [(1 << 10, BOUNDS), (120 << 10, "proved")])
def test_a_cta_that_has_its_sm_to_itself_gets_column_0(dynamic, expected):
    body = lines(alloc(32), "mov.u32 %r21, 0;", store("%r21"), WAIT_ST, free(32))
    module, kernel, launch = load_kernel(body, **BLACKWELL)
    result = verify_kernel(module, kernel, replace(launch, dynamic_shared=dynamic), load_model())
    assert outcome(result) == expected
    assert any("from column 0" in assumption for assumption in result.assumptions) == (expected == "proved")
