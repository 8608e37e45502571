"""A loop in which every thread looks back over the flags of earlier CTAs, until one is set or none is left."""

import pytest
import support
from kernels import PARAMS, PRELUDE, SYNC, lines, outcome, thread, verify

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

FENCE = "fence.acq_rel.gpu;"


@pytest.mark.parametrize(("acquire", "expected"), [(FENCE, "proved"), ("", "scope-race")])
def test_a_fence_behind_a_flag_of_another_cta_splits_no_search(acquire, expected):
    body = lines(
        "mov.u32 %i, %cta;",
        "back: setp.eq.u32 %ok, %i, 0; @%ok bra done; sub.u32 %i, %i, 1;",
        "mad.wide.u32 %rd1, %i, 4, %flags; ld.relaxed.gpu.global.u32 %x, [%rd1];",
        "setp.eq.u32 %ok, %x, 0; @%ok bra back;",
        f"{acquire} mad.wide.u32 %rd2, %i, 4, %buffer; ld.global.u32 %y, [%rd2];",
        "done:",
        SYNC,
        "mad.wide.u32 %rd1, %cta, 4, %flags; mad.wide.u32 %rd2, %cta, 4, %buffer;",
        thread(0, "st.global.u32 [%rd2], %y; st.release.gpu.global.u32 [%rd1], 1;"),
    )
    assert outcome(verify("fast", body, grid=None, spec="assume = ['grid.x <= 64']")) == expected


def scan(acquire=FENCE, tile="mov.u32 %j, %cta;"):
    """Each adds the last element of the nearest finished tile to its own, which it reads behind no acquire."""
    return lines(
        "mov.u32 %i, %cta;",
        "back: setp.eq.u32 %ok, %i, 0; @%ok bra done; sub.u32 %i, %i, 1;",
        "mad.wide.u32 %rd1, %i, 4, %flags; ld.relaxed.gpu.global.u32 %x, [%rd1];",
        "setp.eq.u32 %ok, %x, 0; @%ok bra back;",
        f"{acquire} mad.wide.u32 %rd2, %i, 128, %buffer; ld.global.u32 %y, [%rd2+124];",
        f"done: {tile} mad.wide.u32 %rd2, %j, 128, %own; ld.global.u32 %x, [%rd2]; add.u32 %x, %x, %y;",
        "mad.wide.u32 %rd2, %cta, 128, %own; st.global.u32 [%rd2], %x;",
        SYNC,
        thread(0, "mad.wide.u32 %rd1, %cta, 4, %flags; st.release.gpu.global.u32 [%rd1], 1;"),
    )


@pytest.mark.parametrize(
    ("body", "expected"),
    [(scan(), "proved"), (scan(acquire=""), "scope-race"), (scan(tile="min.u32 %j, %cta, 100;"), "bounded")],
    ids=["its own tile", "no acquire", "a far CTA reads another's tile"],
)
def test_a_cta_needs_no_acquire_for_its_own_tile(body, expected):
    loaded = support.load(support.kernel_text(PRELUDE + body, params=PARAMS))
    assert outcome(verify_kernel(*loaded, load_model("default"))) == expected
