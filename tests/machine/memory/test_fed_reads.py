"""A read whose results a `wgmma` takes is part of it, so one thread may release the bytes for its warpgroup."""

import pytest
from kernels import (
    PROXY_FENCE,
    arrive,
    bulk_load,
    descriptor,
    expect,
    fill,
    lines,
    outcome,
    set_up,
    thread,
    verify,
    wait,
    wgmma,
    when,
)

READ, WAIT = "ld.shared.u32 %r0, [%mine];", "wgmma.wait_group.sync.aligned 0;"
SPARSE = lines(
    descriptor(1024),
    "wgmma.fence.sync.aligned;",
    "wgmma.mma_async.sp.sync.aligned.m64n8k32.f32.f16.f16 {%f0, %f1, %f2, %f3}, %rd9, %rd9, %r0, 0, 1, 1, 1, 0, 0;",
    "wgmma.commit_group.sync.aligned;",
)
DENSE = wgmma("{%r0, %r0, %r0, %r0}", 1024)


def check(*consumer, model="default"):
    filled = when("%tid_", "lt", 128, fill(4096, 128), PROXY_FENCE)
    refill = thread(128, wait(0), expect(1, 512), bulk_load(1, 512), wait(1))
    body = lines(filled, set_up(1, 1), when("%tid_", "lt", 128, *consumer), refill)
    return outcome(verify("fast", body, model, threads=160))


@pytest.mark.parametrize("product", [DENSE, SPARSE])
def test_one_release_after_the_wait_is_a_warning(product):
    steps = READ, product, WAIT, thread(0, arrive(0))
    assert check(*steps) == "proved, proxy-race"
    assert check(*steps, model="strict") == "data-race"


@pytest.mark.parametrize("product", [DENSE, SPARSE])
def test_it_covers_no_read_whose_product_is_still_in_flight(product):
    assert check(READ, product, thread(0, arrive(0)), WAIT) == "data-race"


def test_it_covers_no_read_that_feeds_nothing():
    unrelated = "ld.shared.u32 %r1, [%mine]; st.global.u32 [%own], %r1; mov.u32 %r0, 0;"
    assert check(unrelated, DENSE, WAIT, thread(0, arrive(0))) == "data-race"
