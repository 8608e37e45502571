"""Whether two CTAs can touch the same bytes."""

import pytest
import support

from fenceproof.machine.state.inputs import GRID_IS_MODERATE
from fenceproof.model import load_model
from fenceproof.prove import verify_kernel
from fenceproof.prove.collisions import GRID_IS_FLAT


def own_slot(row_length):
    """Each CTA of a free grid copies 16 bytes to its own slot of a scratch buffer, and reads them back."""
    return f"""
.reg .b32 %a<5>; .reg .b64 %w<4>, %scratch; .shared .align 16 .b8 tile[16]; .reg .b32 %tile;
ld.param.u64 %scratch, [scratch]; mov.u32 %tile, tile; st.shared.v4.u32 [%tile], {{1, 1, 1, 1}};
mov.u32 %a0, %ctaid.x; mov.u32 %a1, %ctaid.y; mov.u32 %a2, %ctaid.z; mov.u32 %a3, {row_length}; mov.u32 %a4, %nctaid.y;
cvt.u64.u32 %w0, %a0; cvt.u64.u32 %w1, %a1; cvt.u64.u32 %w2, %a3; mad.wide.u32 %w1, %a2, %a4, %w1;
mad.lo.s64 %w3, %w1, %w2, %w0; shl.b64 %w3, %w3, 8; add.s64 %scratch, %scratch, %w3; fence.proxy.async;
cp.async.bulk.global.shared::cta.bulk_group [%scratch], [%tile], 16; cp.async.bulk.commit_group;
cp.async.bulk.wait_group 0; ld.global.u32 %a0, [%scratch]; st.shared.u32 [%tile], %a0;
"""


@pytest.mark.parametrize(("row_length", "verdict"), [("%nctaid.x", "proved"), ("%nctaid.y", "violated")])
def test_ctas_that_number_themselves_through_a_free_grid_do_not_collide(row_length, verdict):
    text = support.kernel_text(own_slot(row_length), threads=1, params=".param .u64 scratch")
    result = verify_kernel(*support.load(text), load_model())
    assert result.verdict == verdict
    assert (GRID_IS_MODERATE in result.assumptions) == (verdict == "proved")


@pytest.mark.parametrize(("axis", "verdict"), [("x", "proved"), ("y", "violated")])
def test_a_free_stride_is_taken_to_keep_the_parts_of_ctas_apart_only_if_some_stride_would(axis, verdict):
    number = "mad.lo.s64 %w3, %w1, %w2, %w0; shl.b64 %w3, %w3, 8;"
    strided = (
        "mad.lo.s64 %w3, %w1, %w2, %w0; ld.param.u64 %w2, [stride]; mul.lo.s64 %w3, %w3, %w2; shl.b64 %w3, %w3, 4;"
    )
    body = (
        own_slot(f"%nctaid.{axis}")
        .replace(number, strided)
        .replace("ld.global.u32 %a0, [%scratch]", "ld.global.u32 %a0, [%scratch+4]")
    )
    text = support.kernel_text(body, threads=1, params=".param .u64 scratch, .param .u64 stride")
    result = verify_kernel(*support.load(text), load_model())
    assert result.verdict == verdict
    assert any("the stride in parameter" in text for text in result.assumptions) == (verdict == "proved")


@pytest.mark.parametrize(("more", "verdict"), [("", "proved"), ("mov.u32 %r2, %ctaid.y;", "violated")])
def test_a_free_grid_extends_only_along_the_axes_that_the_kernel_reads(more, verdict):
    store = "mov.u32 %r1, %ctaid.x; ld.param.u64 %rd1, [out]; mad.wide.u32 %rd1, %r1, 4, %rd1;"
    body = f"{more} {store} setp.lt.u32 %p1, %r1, 64; @%p1 st.global.u32 [%rd1], %r2;"
    text = support.kernel_text(body, threads=1, params=".param .u64 out")
    result = verify_kernel(*support.load(text, "[params]\n0 = { buffer = 256 }"), load_model())
    assert result.verdict == verdict
    assert GRID_IS_FLAT in result.assumptions or verdict != "proved"
