"""A fault that ends the search must not hide an earlier one that only some data reach."""

import pytest
from kernels import PROXY_FENCE, SYNC, bulk_store, lines, thread, verify


@pytest.mark.parametrize(("fence", "kinds"), [("", ["proxy-race", "data-race"]), (PROXY_FENCE, ["data-race"])])
def test_the_plausible_launches_run_before_a_fatal_fault_is_reported(fence, kinds):
    store = thread(0, bulk_store(), "cp.async.bulk.wait_group 0;")
    work = lines("st.shared.u32 [%mine], 1;", fence, SYNC, store, SYNC)
    body = lines(
        "ld.global.s32 %y, [%buffer+4096]; setp.lt.s32 %ok, %y, 1; @%ok bra past;",
        work, "past:",
        "st.shared.u32 [%mine+1024], %tid_; ld.shared.u32 %x, [%data+1024]; st.global.u32 [%own+1024], %x;",
    )  # fmt: skip
    assert [finding.kind for finding in verify("fast", body).findings] == kinds
