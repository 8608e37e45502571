"""The bytes of `wmma`, `im2col` and the rarer forms of `tcgen05.mma`, and values that the hardware chooses."""

import pytest
from faults import RACE, WRITE, race_if
from kernels import (
    BLACKWELL,
    COMMIT,
    PROXY_FENCE,
    SYNC,
    SYNC_WARP,
    descriptor,
    expect,
    fill,
    lines,
    outcome,
    set_up,
    thread,
    verify,
    wait,
    when,
    with_tensor_memory,
)
from twins import Twins

TWO_WARPS = {"threads": 64}
FRAGMENT = "{%f0, %f1, %f2, %f3, %f4, %f5, %f6, %f7}"
KEEP = "st.global.u32 [%own], %y;"
PIXELS = {"spec": '[[tensor_map]]\nparam = "3"\nbox = [32, 8]\nelement_bytes = 4'}
IM2COL = (
    "mov.u16 %rs1, 0; cp.async.bulk.tensor.3d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
    " [%data], [%rd20, {%x, %x, %x}], [%bars], {%rs1};"
)
PADDED = {"spec": '[[tensor_map]]\nparam = "3"\nbox = [128, 8]\nelement_bytes = 1\npadded_bits = 4'}
TILE = (
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%data], [%rd20, {%x, %x}], [%bars];"
)
SHAPE = 1 << 17 | 8 << 24  # N = 8 and M = 128
SPARSE, NEGATE_A = 1 << 2, 13
DENSE_MMA = "tcgen05.mma.cta_group::1.kind::f16 [%r20], %rd9, %rd9, %r8, %p8;"
SPARSE_MMA = "tcgen05.mma.sp.cta_group::1.kind::f16 [%r20], %rd9, %rd9, [%r20+16], %r8, %p8;"
SCALED_MMA = (
    "tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale.scale_vec::1X"
    " [%r20], %rd9, %rd9, %r8, [%r20+16], [%r20+24], %p8;"
)
WRITE_COLUMN = "tcgen05.st.sync.aligned.32x32b.x1.b32 [%r20+HERE], {%x}; tcgen05.wait::st.sync.aligned;"


def store_tile(address, space="shared", stride=16):
    return f"wmma.store.d.sync.aligned.row.m16n16k16.{space}.f32 [{address}], {FRAGMENT}, {stride};"


def load_tile(address, space="shared", stride=16):
    return f"wmma.load.c.sync.aligned.row.m16n16k16.{space}.f32 {FRAGMENT}, [{address}], {stride};"


def during(multiply, bits, *body):
    """Runs `body` while a `tcgen05.mma` is in flight. `bits` puts its instruction descriptor in %r8."""
    issue = thread(0, descriptor(blackwell=True), bits, "setp.ne.u32 %p8, %n, %n;", multiply, COMMIT)
    return with_tensor_memory(fill(4096, 32), PROXY_FENCE, SYNC, issue, *body, wait(0))


TWINS = {
    "a tile that is loaded before another warp has written it": Twins(
        lines(fill(1024, 64), "HERE", load_tile("%data"), when("%tid_", "lt", 32, store_tile("%buffer", "global"))),
        SYNC_WARP, SYNC, "data-race", TWO_WARPS,
    ),
    "a lane that reads what its warp stored as a tile": Twins(
        lines(store_tile("%data"), "HERE ld.shared.u32 %y, [%mine];", KEEP), "", SYNC_WARP, "data-race", {}
    ),
    "tiles of two warps side by side": Twins(
        lines("shr.u32 %r1, %tid_, 5; mad.lo.u32 %r1, %r1, HERE, %data;", store_tile("%r1", stride=32)),
        "32", "64", "data-race", TWO_WARPS,
    ),
    "tiles of two CTAs side by side": Twins(
        lines("mad.wide.u32 %rd1, %cta, HERE, %buffer;", store_tile("%rd1", "global", 32)),
        "32", "64", "data-race", {"grid": 2},
    ),
    "the last row of a tile": Twins(
        lines(load_tile("%buffer+HERE", "global", 32), WRITE), "6240", "6208", "out-of-bounds", {}
    ),
    "the last pixel of an im2col box": Twins(
        lines(set_up(1), thread(0, expect(0, 1024), IM2COL), thread(1, "st.shared.u32 [%data+HERE], 0;"), wait(0)),
        "1020", "1024", "data-race", PIXELS,
    ),
    "the bytes that an im2col box signals": Twins(
        lines(set_up(1), thread(0, expect(0, "HERE"), IM2COL), wait(0)), "512", "1024", "tx-mismatch", PIXELS
    ),
    "the last byte of a padded box": Twins(
        lines(set_up(1), thread(0, expect(0, 512), TILE), thread(1, "st.shared.u32 [%data+HERE], 0;"), wait(0)),
        "1020", "1024", "data-race", PADDED,
    ),
    "the bytes that a padded box signals": Twins(
        lines(set_up(1), thread(0, expect(0, "HERE"), TILE), wait(0)), "1024", "512", "tx-mismatch", PADDED
    ),
    "the last column of the scales of A": Twins(
        during(SCALED_MMA, f"mov.u32 %r8, {SHAPE};", WRITE_COLUMN), "19", "20", "data-race", BLACKWELL
    ),
    "the column of the scales of B": Twins(
        during(SCALED_MMA, f"mov.u32 %r8, {SHAPE};", WRITE_COLUMN), "24", "25", "data-race", BLACKWELL
    ),
    "the last column of sparse metadata": Twins(
        during(SPARSE_MMA, f"mov.u32 %r8, {SHAPE | SPARSE};", WRITE_COLUMN), "17", "18", "data-race", BLACKWELL
    ),
    "a parameter that chooses N, or only a sign": Twins(
        during(
            DENSE_MMA, f"and.b32 %r8, %n, 1; shl.b32 %r8, %r8, HERE; or.b32 %r8, %r8, {SHAPE};",
            WRITE_COLUMN.replace("HERE", "8"),
        ),
        "18", str(NEGATE_A), "data-race", BLACKWELL,
    ),
    "one leader for each value that lanes match on": Twins(
        lines(
            "and.b32 %r1, %tid_, 3; match.any.sync.b32 %r2, %r1, -1;",
            "mov.u32 %r3, %lanemask_lt; and.b32 %r2, %r2, %r3;",
            when("%r2", "eq", 0, "and.b32 %r1, %r1, HERE; mad.lo.u32 %r1, %r1, 4, %data; st.shared.u32 [%r1], %tid_;"),
        ),
        "1", "3", "data-race", {},
    ),
    "whether all lanes match": Twins(
        lines(
            WRITE, "shr.u32 %r1, %tid_, HERE; add.u32 %r1, %r1, %n;",
            "match.all.sync.b32 %r2|%p1, %r1, -1; @%p1 ret;", RACE
        ),
        "4", "5", "data-race", {},
    ),
    "a warp barrier for the lanes that happen to be active": Twins(
        lines(WRITE, "activemask.b32 %r1; bar.warp.sync HERE; xor.b32 %r2, %mine, 4; ld.shared.u32 %y, [%r2];", KEEP),
        "%r1", "-1", "data-race", {},
    ),
    "the active lanes of a branch": Twins(
        lines(WRITE, when("%tid_", "lt", 16, "activemask.b32 %r1;", race_if("%r1", "eq", "HERE"))),
        "0xffff", "0xffffffff", "data-race", {},
    ),
    "a workspace for each SM that is too short": Twins(
        "mov.u32 %r1, %smid; mad.wide.u32 %rd1, %r1, HERE, %own; st.global.u32 [%rd1], %tid_;",
        "64", "128", "data-race", {"grid": 2},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TWINS)
def test_the_fault_is_found_and_its_twin_is_proved(name):
    TWINS[name].check()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("the column of the scales of B", "scales take a column for every 32 rows"),
        ("the active lanes of a branch", "`activemask` gives all the lanes that came the same way"),
        ("a workspace for each SM that is too short", "`%smid` gives each CTA a part of the buffer of its own"),
    ],
)
def test_the_proof_prints_what_it_assumes(name, text):
    twins = TWINS[name]
    result = verify("fast", twins.body.replace("HERE", twins.sound), **twins.launch)
    assert any(text in assumption for assumption in result.assumptions)


def test_a_sparse_descriptor_in_a_dense_instruction_is_not_passed_over():
    assert outcome(verify("fast", during(DENSE_MMA, f"mov.u32 %r8, {SHAPE | SPARSE};"), **BLACKWELL)).startswith(
        "unknown"
    )


def test_an_operand_beyond_an_inferred_box_may_be_its_padding():
    def answer(kind):
        operands = lines(descriptor(blackwell=True), f"mov.u32 %r8, {SHAPE}; setp.ne.u32 %p8, %n, %n;")
        multiply = thread(0, operands, DENSE_MMA.replace("f16", kind), COMMIT)
        load = thread(0, expect(1, 2048), TILE.replace("%bars", "%bars+8"))
        return outcome(verify("fast", with_tensor_memory(load, wait(1), multiply, wait(0)), **BLACKWELL))

    assert answer("f16") == "uninitialized"
    assert answer("f8f6f4") == "unknown: the box of this copy's tensor map cannot be inferred"


def test_sync_may_follow_the_mode_of_a_collective():
    body = "shfl.idx.sync.b32 %r1, %tid_, HERE, 31, -1; mad.lo.u32 %r1, %r1, 512, %mine; st.shared.u32 [%r1], 0;"
    Twins(body, "16", "15", "out-of-bounds", {}).check()
