"""Faults in code that fits no idiom, and that must not drop out of a proof for that."""

import pytest
import support
from faults import READ_OTHER, WRITE
from kernels import (
    PROXY_FENCE,
    SYNC,
    SYNC_WARP,
    arrive,
    bulk_load,
    expect,
    fill,
    lines,
    load,
    outcome,
    repeat,
    set_up,
    spin,
    thread,
    verify,
    wait,
    wgmma,
    when,
)
from twins import Twins

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

TWO_WARPS, GROUP = {"threads": 64}, {"threads": 128}
RACE, STUCK, BOUNDS = "data-race", "deadlock or arrival-mismatch", "out-of-bounds"
TRY = "mbarrier.try_wait.parity.shared.b64 %p1, [%bars], 0;"
USE = "ld.shared.u32 %y, [%data]; st.global.u32 [%own], %y;"
GENERIC = "cvt.u64.u32 %rd1, %mine; cvta.shared.u64 %rd1, %rd1;"
THROUGH_RD1 = "st.u32 [%rd1], %tid_; HERE xor.b64 %rd2, %rd1, 128; ld.u32 %y, [%rd2]; st.global.u32 [%own+4096], %y;"
MMA = "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%f0,%f1,%f2,%f3}, {%r0,%r1}, {%r2}, {%f0,%f1,%f2,%f3};"
TENSOR_LOAD = (
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%data], [MAP, {%x, %y}], [%bars];"
)


def mapped(box):
    return {"spec": f'[[tensor_map]]\nparam = "3"\nbox = [{box}]\nelement_bytes = 4'}


def tensor_load(*before, address="%rd20"):
    return lines(set_up(1), thread(0, *before, expect(0, 1024), TENSOR_LOAD.replace("MAP", address)), wait(0))


def raised(*offsets):
    return thread(32, *(f"st.release.gpu.global.u32 [%flags+{offset}], 1;" for offset in offsets))


TWINS = {
    "an early try skips a second wait": Twins(
        lines(
            set_up(1, 1),
            thread(32, arrive(0), "st.shared.u32 [%data], 1;", arrive(1)),
            thread(0, TRY, "@%p1 bra ready;", wait(0), "HERE", USE),
        ),
        lines(wait(1), "ready:"),
        lines("ready:", wait(1)),
        RACE,
        TWO_WARPS,
    ),
    "a poll that counts its failures never ends": Twins(
        lines(
            set_up("HERE"),
            thread(32, arrive(0)),
            thread(0, f"again: {TRY} @%p1 bra done; st.shared.u32 [%data], 1; bra again; done:"),
        ),
        "2",
        "1",
        STUCK,
        TWO_WARPS,
    ),
    "a poll does not starve the producer that it waits for": Twins(
        lines(
            set_up(1),
            thread(32, repeat(2, when("%i", "eq", 1, "HERE", bulk_load()))),
            thread(0, f"again: {TRY} @%p1 bra done; st.shared.u32 [%data+4096], 1; bra again; done:"),
        ),
        expect(0, 256),
        expect(0, 128),
        "tx-mismatch",
        TWO_WARPS,
    ),
    "a lone lane meets its warp when a try fails": Twins(
        lines(set_up(1), thread(32, arrive(0)), thread(0, f"again: {TRY} @%p1 bra done; HERE bra again; done:"), SYNC),
        SYNC_WARP,
        "bar.warp.sync 1;",
        "divergence or deadlock",
        TWO_WARPS,
    ),
    "a spin needs two flags": Twins(
        lines(
            "HERE",
            thread(0, spin("ld.acquire.gpu.u32 %x, [%flags]; ld.acquire.gpu.u32 %y, [%flags+4]; and.b32 %x, %x, %y;")),
        ),
        raised(0, 0),
        raised(0, 4),
        STUCK,
        TWO_WARPS,
    ),
    "a spin's value passes through shared memory": Twins(
        lines(
            thread(0, "red.release.gpu.global.add.u32 [%flags], 1;"),
            spin(
                lines(
                    thread(0, "ld.acquire.gpu.u32 %y, [%flags]; st.shared.u32 [%data], %y;"),
                    f"{SYNC} ld.shared.u32 %x, [%data]; {SYNC}",
                ),
                "lt",
                "HERE",
            ),
        ),
        "3",
        "2",
        STUCK,
        {"threads": 64, "grid": 2},
    ),
    "warps see a flag at different times": Twins(
        lines(
            thread(64, "st.relaxed.cta.global.u32 [%flags], 1;"),
            when("%tid_", "lt", 64, spin("bar.sync 1, 64; HERE")),
        ),
        "ld.relaxed.cta.global.u32 %x, [%flags];",
        "ld.relaxed.cta.global.u32 %x, [%flags]; setp.ne.u32 %p1, %x, 0; bar.red.popc.u32 %x, 2, 64, %p1;",
        STUCK,
        {"threads": 96},
    ),
    "a repeated write does not order an earlier read": Twins(
        lines(
            thread(0, "st.shared.u32 [%data], 7;"),
            SYNC,
            thread(0, USE),
            "HERE",
            thread(0, "st.shared.u32 [%data], 0;"),
            thread(32, "st.shared.u32 [%data], 0;"),
        ),
        "",
        SYNC,
        RACE,
        TWO_WARPS,
    ),
    "a completion publishes only its own bytes": Twins(
        lines(
            set_up(1),
            thread(0, "HERE", PROXY_FENCE, bulk_load(size=16)),
            wait(0),
            "ld.shared.u32 %y, [%data+16]; st.global.u32 [%own+4096], %y;",
        ),
        lines(expect(0, 16), "st.bulk.weak.shared::cta [%data], 32, 0;"),
        lines("st.bulk.weak.shared::cta [%data], 32, 0;", expect(0, 16)),
        RACE,
        {"target": "sm_100a"},
    ),
    "data behind a ticket, in a buffer with no name": Twins(
        lines(
            "cvta.to.global.u64 %rd1, %rd20; mad.wide.u32 %rd2, %cta, 4, %rd1;",
            "st.global.u32 [%rd2], %cta; atom.HERE.gpu.global.add.u32 %x, [%flags], 1;",
            when("%x", "eq", 1, "ld.global.v2.u32 {%x, %y}, [%rd1]; add.u32 %y, %x, %y; st.global.u32 [%own], %y;"),
        ),
        "relaxed",
        "acq_rel",
        "scope-race or data-race",
        {"threads": 1, "grid": 2},
    ),
    "a strong vector is strong in each element": Twins(
        lines(
            thread(0, "st.HERE.global.v2.u32 [%buffer+4096], {%n, %n};"),
            thread(32, "ld.volatile.global.u32 %y, [%buffer+4100]; st.global.u32 [%own], %y;"),
        ),
        "weak",
        "volatile",
        "data-race or scope-race",
        TWO_WARPS,
    ),
    "a shared pointer passes through global memory": Twins(
        lines(GENERIC, "mad.wide.u32 %rd3, %tid_, 8, %buffer; st.global.u64 [%rd3], %rd1; ld.global.u64 %rd1, [%rd3];")
        + THROUGH_RD1,
        "",
        SYNC,
        RACE,
        TWO_WARPS,
    ),
    "a pointer passes through a minimum": Twins(
        "add.u64 %rd2, %buffer, HERE; min.u64 %rd1, %own, %rd2; st.global.u32 [%rd1], %tid_;", "64", "128", RACE, {}
    ),
    "isspacep of a chosen pointer": Twins(
        lines(
            GENERIC, "setp.eq.u32 %p1, %n, 0; selp.b64 %rd1, %rd1, %own, %p1; isspacep.global %p2, %rd1;", THROUGH_RD1
        ),
        f"@%p2 {SYNC}",
        SYNC,
        RACE,
        TWO_WARPS,
    ),
    "an index leaves one chosen array for the other": Twins(
        "setp.eq.u32 %p1, %n, 0; selp.b32 %r1, %data, %bars, %p1;" + thread(0, "st.shared.u32 [%r1+HERE], 0;"),
        "32",
        "28",
        BOUNDS,
        {},
    ),
    "a read gets its own thread's write": Twins(
        lines(
            "mad.wide.u32 %rd1, %n, 4, %flags; st.global.u32 [%rd1], HERE; ld.global.u32 %x, [%flags];",
            "mad.lo.u32 %r1, %x, 4, %data; st.shared.u32 [%r1], 0;",
        ),
        "2048",
        "2047",
        BOUNDS,
        {"threads": 1},
    ),
    "a fault needs a huge parameter": Twins(
        lines("cvt.u32.u64 %r2, %rd20;", WRITE, "HERE", READ_OTHER),
        when("%r2", "ne", 0x7FFFFFFF, SYNC),
        SYNC,
        RACE,
        TWO_WARPS,
    ),
    "a variable is aligned only by luck": Twins(
        ".shared .align HERE .b8 tile[64]; .shared .align 4 .b8 word[4]; mov.u32 %r2, word; mov.u32 %r1, tile;"
        + thread(0, "st.shared.u32 [%r2], 0; st.shared.v4.u32 [%r1], {%n, %n, %n, %n};"),
        "4",
        "16",
        "misaligned",
        {},
    ),
    "mma with exited lanes": Twins(
        lines(when("%tid_", "ge", "HERE", "ret;"), MMA), "48", "32", "divergence", TWO_WARPS
    ),
    "setmaxnreg by one warp": Twins(
        when("%tid_", "lt", "HERE", "setmaxnreg.dec.sync.aligned.u32 40;"), "32", "128", "divergence", GROUP
    ),
    "setmaxnreg beyond the pool": Twins(
        lines(
            when("%tid_", "lt", 128, "setmaxnreg.dec.sync.aligned.u32 HERE;"),
            when("%tid_", "ge", 128, "setmaxnreg.inc.sync.aligned.u32 240;"),
            SYNC,
        ),
        "56",
        "24",
        "deadlock",
        {"threads": 384},
    ),
    "wgmma.fence by one warp": Twins(
        when("%tid_", "lt", "HERE", "wgmma.fence.sync.aligned;"), "32", "128", "divergence", GROUP
    ),
    "a descriptor runs out of its variable": Twins(
        lines(fill(8192, 128), PROXY_FENCE, SYNC, wgmma(offset="HERE"), "wgmma.wait_group.sync.aligned 0;"),
        "6272",
        "6144",
        BOUNDS,
        GROUP,
    ),
    "st.bulk of a size that is no multiple of 8": Twins(
        thread(0, "st.bulk.weak.shared::cta [%data], HERE, 0;"), "20", "24", "misaligned", {"target": "sm_100a"}
    ),
    "the rows of one stmatrix.m16n8 collide": Twins(
        "mad.lo.u32 %r1, %tid_, HERE, %data; stmatrix.sync.aligned.m16n8.x1.trans.shared.b8 [%r1], {%tid_};",
        "0",
        "16",
        RACE,
        {"target": "sm_100a"},
    ),
    "add.sat.u32 is unsigned": Twins(
        lines("add.sat.u32 %r2, 0x7FFFFFFF, HERE;", WRITE, when("%r2", "le", 0x7FFFFFFF, SYNC), READ_OTHER),
        "1",
        "0",
        RACE,
        TWO_WARPS,
    ),
    "a box starts between two 16-byte chunks": Twins(
        tensor_load("mov.u32 %x, HERE;"), "1", "4", "misaligned", mapped("32, 8")
    ),
    "a tensor map in shared memory": Twins(
        tensor_load(GENERIC, "add.u64 %rd1, %rd1, 4096;", address="HERE"), "%rd1", "%rd20", BOUNDS, mapped("32, 8")
    ),
    "a misaligned tensor map": Twins(tensor_load(address="%rd20+HERE"), "8", "0", "misaligned", mapped("32, 8")),
}


@pytest.mark.parametrize("name", TWINS)
def test_only_the_flawed_twin_fails(name):
    TWINS[name].check()


def test_a_copy_has_as_many_coordinates_as_its_map():
    answers = [outcome(verify("fast", tensor_load(), **mapped(box))) for box in ("32, 8, 1", "32, 8")]
    assert answers == [BOUNDS, "proved"]


def test_a_reserved_bit_of_a_descriptor_is_not_passed_over():
    def answer(bit):
        multiply = wgmma().replace("wgmma.fence", f"or.b64 %rd9, %rd9, {bit}; wgmma.fence")
        body = lines(fill(2048, 128), PROXY_FENCE, SYNC, multiply, "wgmma.wait_group.sync.aligned 0;")
        return verify("fast", body, **GROUP).verdict

    assert (answer(1 << 53), answer(0)) == ("unknown", "proved")


def test_a_grid_may_count_clusters():
    def answer(directives):
        body = (
            "mov.u32 %r1, %ctaid.x; ld.param.u64 %rd1, [p]; mad.wide.u32 %rd1, %r1, 4, %rd1; st.global.u32 [%rd1], 0;"
        )
        text = support.kernel_text(
            body, threads=1, params=".param .u64 p", directives=f".reqnctapercluster 2 {directives}"
        )
        return outcome(verify_kernel(*support.load(text, "launch.grid = 2\nparams.0 = { buffer = 8 }"), load_model()))

    assert (answer(".blocksareclusters"), answer("")) == (BOUNDS, "proved")


@pytest.mark.parametrize(("sync", "expected"), [(SYNC, "proved"), ("", "data-race")])
def test_a_texture_gives_data_and_the_proof_says_what_it_assumes(sync, expected):
    fetch = "tex.1d.v4.u32.s32 {%r1, %r2, %r3, %r4}, [%rd20, {%tid_}]; st.shared.u32 [%mine], %r1;"
    result = verify("fast", lines(fetch, sync, "ld.shared.u32 %y, [%data];"))
    assert outcome(result) == expected
    assert "the launch writes nothing that it reads as a texture" in result.assumptions


def test_reserved_shared_memory_is_refused_at_its_line():
    body = "mov.u32 %r1, %reserved_smem_offset_1; red.shared.add.u32 [%r1], 1;"
    (reason,) = verify("fast", body).reasons
    assert "`%reserved_smem_offset_1` is not supported" in reason.cause
    assert load(body)[0].text.splitlines()[reason.ptx_line - 1].strip() == body
