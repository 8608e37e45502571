"""A loop in which every thread looks back over the flags of earlier CTAs, until one is set or none is left."""

import pytest
from kernels import SYNC, lines, outcome, thread, verify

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
