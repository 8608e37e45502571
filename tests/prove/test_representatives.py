"""Faults that hide where one thing stands for others: a lane for its warp, a pass for its loop, a CTA for its grid."""

import pytest
from faults import WRITE
from kernels import (
    BLACKWELL,
    PROXY_FENCE,
    SYNC,
    SYNC_WARP,
    bulk_load,
    bulk_store,
    expect,
    fill,
    lines,
    outcome,
    repeat,
    set_up,
    thread,
    verify,
    wait,
    when,
    with_tensor_memory,
)
from twins import Twins

from fenceproof.reductions import Reduction

TWO_WARPS = {"threads": 64}
NO_TRIES = {"without": [Reduction.TRIES]}  # which would come upon the fault by luck
KEEP = "st.global.u32 [%own], %y;"
DATUM = "ld.global.u32 %r5, [%own+4096];"
FRAGMENT = "{%f0, %f1, %f2, %f3, %f4, %f5, %f6, %f7}"
ROWS = "mad.lo.u32 %r1, %tid_, 16, %data;"
BOX = {"spec": '[[tensor_map]]\nparam = "3"\nbox = [32, 8]\nelement_bytes = 4'}
CANCEL = lines(
    set_up(1, 1),
    thread(
        0,
        expect(0, 16),
        "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [%data+4096], [%bars];",
    ),
    wait(0),
    ".reg .b128 %answer; ld.shared.b128 %answer, [%data+4096];",
    "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p1, %answer;",
)
FIRST_CTA = "clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %r2, %answer;"
BOX_STORE = (
    "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd20, {%x, %y}], [%data]; cp.async.bulk.commit_group;"
)
BOX_LOAD = (
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    " [%data+1024], [%rd20, {%x, %y}], [%bars+8];"
)
STORED, READ_OUT = "cp.async.bulk.wait_group 0;", "cp.async.bulk.wait_group.read 0;"


def store_at(index):
    return f"mad.lo.u32 %r30, {index}, 4, %data; st.shared.u32 [%r30], 1;"


def store_tile(address, space="shared", stride=16):
    return f"wmma.store.d.sync.aligned.row.m16n16k16.{space}.f32 [{address}], {FRAGMENT}, {stride};"


def im2col(offset):
    opcode = "cp.async.bulk.tensor.3d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
    return f"mov.u16 %rs1, {offset}; {opcode} [%data], [%rd20, {{%x, %x, %x}}], [%bars], {{%rs1}};"


def two_lanes_store(store, *then):
    """The first lane waits until its store is done. HERE is the wait of the second."""
    waits = lines(when("%tid_", "lt", 2, store), thread(0, STORED), thread(1, "HERE"))
    return lines(set_up(1, 1), fill(1024, 32), PROXY_FENCE, SYNC, waits, SYNC, *then)


TWINS = {
    "an exit test that is linear for two iterations only": Twins(
        thread(
            0,
            "mov.u32 %i, 0; again: mul.lo.u32 %r2, %i, 64;", store_at("%r2"),
            "add.u32 %i, %i, 1; shr.u32 %r1, %i, HERE; shl.b32 %r1, %r1, 2;",
            "sub.u32 %r1, %i, %r1; setp.ne.u32 %p1, %r1, %n; @%p1 bra again;",
        ),
        "3", "31", "out-of-bounds", NO_TRIES | {"n": (1, 30)},
    ),
    "a way back to the head that skips the exit test": Twins(
        thread(
            0,
            "mov.u32 %i, 0; again: add.u32 %i, %i, 1; setp.le.u32 %p1, %i, %n; @%p1 bra again;",
            "sub.u32 %r1, %i, %n; mul.lo.u32 %r1, %r1, 512;", store_at("%r1"),
            "setp.lt.u32 %p1, %i, HERE; @%p1 bra again;",
        ),
        "4", "3", "out-of-bounds", NO_TRIES | {"n": (0, 1)},
    ),
    "an unfenced write of an earlier round under another guard": Twins(
        lines(
            fill(128, 32), PROXY_FENCE, SYNC, "ld.global.u32 %r5, [%rd20];",
            repeat(
                2,
                "mul.lo.u32 %r6, %i, 1000; add.u32 %r6, %r6, %tid_; and.b32 %r7, %r5, 31;",
                "setp.eq.u32 %p1, %r7, %r6; @%p1", WRITE, "HERE", SYNC,
                when("%i", "eq", 1, thread(0, bulk_store(), STORED)),
            ),
        ),
        "", PROXY_FENCE, "proxy-race", NO_TRIES,
    ),
    "a bulk store that two lanes start, and one awaits": Twins(
        two_lanes_store(bulk_store(), "st.global.u32 [%own], 1;"), READ_OUT, STORED, "data-race", NO_TRIES
    ),
    "a tensor store that two lanes start, and one awaits": Twins(
        two_lanes_store(BOX_STORE, thread(0, expect(1, 1024), BOX_LOAD), wait(1)),
        READ_OUT, STORED, "data-race", BOX | NO_TRIES,
    ),
    "a copy whose source and target both depend on data": Twins(
        lines(
            "st.global.u32 [%own], 0;", SYNC, "xor.b32 %r1, %tid_, 1; mad.wide.u32 %rd1, %r1, 4, %buffer;",
            "ld.global.u32 %y, [%rd1]; st.shared.u32 [%mine+4096], %y;",
            "mad.wide.u32 %rd2, %tid_, 4, %rd20; ld.global.u32 %r5, [%rd2]; and.b32 %r5, %r5, 1;",
            "mad.lo.u32 %r1, %tid_, HERE, %r5; mad.lo.u32 %r1, %r1, 4, %data;",
            "mad.lo.u32 %r2, %tid_, 2, %r5; mad.wide.u32 %rd1, %r2, 4, %buffer;",
            "cp.async.ca.shared.global [%r1], [%rd1], 4; cp.async.wait_all;",
        ),
        "1", "2", "data-race", NO_TRIES,
    ),
    "a tile in global memory that the first lane reads back": Twins(
        lines(store_tile("%buffer", "global"), "HERE", thread(0, "ld.global.u32 %y, [%buffer+512];")),
        "", SYNC_WARP, "data-race", {},
    ),
    "the rows of a tile after the first": Twins(store_tile("%data", stride="HERE"), "17", "20", "misaligned", {}),
    "rows of a tile that overlap": Twins(store_tile("%data", stride="HERE"), "8", "16", "data-race", {}),
    "two im2col copies that differ in their offsets": Twins(
        lines(set_up(1), thread(0, expect(0, 2048), im2col(0), im2col("HERE")), wait(0)), "1", "0", "data-race", BOX
    ),
    "a matrix store that depends on one of two loads": Twins(
        lines(
            fill(512, 32), SYNC, ROWS,
            "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r2}, [%r1];",
            "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%y}, [%r1];",
            "add.u32 %r2, %r2, HERE; stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%r1], {%r2};", KEEP,
        ),
        "1", "%y", "data-race", {},
    ),
    "rows of two matrices at one address": Twins(
        lines(
            "shr.u32 %r2, %tid_, 3; and.b32 %r2, %r2, 1; xor.b32 %r1, %tid_, %r2; and.b32 %r1, %r1, 7;",
            "mad.lo.u32 %r1, %r1, 16, %data; mov.u32 %r3, 1; mov.u32 %r4, HERE;",
            "stmatrix.sync.aligned.m8n8.x2.shared.b16 [%r1], {%r3, %r4};",
        ),
        "2", "1", "data-race", {},
    ),
    "a read of more than the slot of an allocation": Twins(
        with_tensor_memory(
            thread(0, "st.shared.u32 [%data+4100], 0;", PROXY_FENCE, "HERE", "add.u32 %y, %y, %r1;", KEEP),
            SYNC, thread(0, expect(0, 128), bulk_load(offset=4096).replace("%buffer", "%flags")), wait(0),
        ),
        "ld.shared.v2.u32 {%y, %r1}, [%data+4096];", "ld.shared.u32 %y, [%data+4096];", "proxy-race", BLACKWELL,
    ),
    "a first write, and a known write of the bytes beside it": Twins(
        lines(
            thread(0, "st.volatile.shared.u32 [%data+HERE], 0;"), "st.volatile.shared.u32 [%mine+512], 0;", SYNC,
            thread(1, "st.volatile.shared.u32 [%data], 1;"),
            thread(2, "st.volatile.shared.u32 [%data+4], 1;"),
            when("%tid_", "ge", 32, "st.shared.u32 [%mine+1024], 1; and.b32 %r1, %tid_, 1;",
                 "mad.lo.u32 %r1, %r1, 4, %data; ld.volatile.shared.u32 %y, [%r1];", KEEP),
        ).replace("st.volatile.shared.u32 [%mine+512], 0;", thread(0, "st.volatile.shared.u32 [%data], 0;")),
        "8", "4", "uninitialized", TWO_WARPS,
    ),
    "a fault that only a cancelled tile reaches, beside a tensor that is loaded and stored": Twins(
        lines(
            CANCEL, fill(1024, 32), PROXY_FENCE, SYNC, "mul.lo.u32 %y, %cta, 8;",
            thread(0, BOX_STORE, STORED, expect(1, 1024), BOX_LOAD), wait(1), "@%p1 st.shared.u32 [HERE+6000], %tid_;",
        ),
        "%data", "%mine", "data-race", BLACKWELL | BOX | NO_TRIES | {"grid": 4},
    ),
}  # fmt: skip

# The engine has no counterexample for these, and must only withhold its proof.
UNPROVED = {
    "a strong read of what another CTA stores": (
        lines(
            "mad.wide.u32 %rd5, %cta, 4, %buffer;", thread(0, "st.global.u32 [%rd5+4096], 0;"), SYNC,
            thread(1, "ld.global.u32 %y, [%rd5+4096]; st.shared.u32 [%mine], %y;"),
            thread(
                0, "st.relaxed.gpu.global.u32 [%buffer], %cta;", "ld.relaxed.gpu.global.u32 %r2, [%buffer];",
                "sub.u32 %r2, %r2, %cta; and.b32 %r2, %r2, 1; mul.lo.u32 %r2, %r2, HERE;", store_at("%r2"),
            ),
        ),
        "4096", "64", NO_TRIES | {"grid": 100},
    ),
    "the index in an answer that failed": (
        lines(CANCEL, "mov.u32 %r2, 0; HERE", FIRST_CTA, thread(0, store_at("%r2"))),
        "", "@%p1", BLACKWELL | {"grid": 4}
    ),
    "a plain spin under a guard on data": (
        lines(
            thread(0, "st.shared.u32 [%data], HERE;"), SYNC, DATUM,
            when("%r5", "ne", 0, "again: ld.shared.u32 %x, [%data]; setp.eq.u32 %p1, %x, 0; @%p1 bra again;"), SYNC,
        ),
        "0", "1", {},
    ),
    "one value in a narrow and a wide register": (
        lines(
            "mov.u32 %r3, 0; mov.u16 %rs2, 0;",
            repeat(
                3,
                repeat(2, SYNC, counter="%j"),
                when("%r3", "eq", "HERE", "bar.sync 1, 64;"), "setp.eq.u16 %p1, %rs2, 7; @%p1", SYNC,
                "mad.wide.u32 %rd1, %i, 4, %rd20; ld.global.u32 %r1, [%rd1]; ",
                "mul.lo.u32 %r1, %r1, %r1; brev.b32 %r1, %r1;",
                "mul.lo.u32 %r1, %r1, %r1; and.b32 %r3, %r1, 0xffff; cvt.u16.u32 %rs2, %r3;",
            ),
        ),
        "0x8101", "0x10000", NO_TRIES,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TWINS)
def test_the_fault_is_found_and_its_twin_is_proved(name):
    TWINS[name].check()


@pytest.mark.parametrize("name", UNPROVED)
def test_a_fault_that_cannot_be_shown_still_prevents_the_proof(name):
    body, flawed, sound, launch = UNPROVED[name]
    result = verify("fast", body.replace("HERE", flawed), **launch)
    assert result.verdict != "proved"
    assert not any(" time" in reason.cause for reason in result.reasons)
    assert outcome(verify("fast", body.replace("HERE", sound), **launch)) == "proved"


def test_a_read_that_no_thread_makes_needs_no_value():
    never = "add.u32 %r1, %tid_, 2; setp.lt.u32 %p1, %r1, %n; @%p1 ld.shared.u32 %y, [%mine];"
    assert (
        outcome(verify("fast", lines(WRITE, when("%n", "lt", 2, never, SYNC, thread(0, store_at("%y")))))) == "proved"
    )


def test_a_constant_index_into_local_memory_is_assumed_too():
    result = verify("fast", lines(".local .align 4 .b8 table[16]; st.local.u32 [table+16], %tid_;", WRITE))
    assert any("indices into `.local`" in assumption for assumption in result.assumptions)
