"""A value from unwritten bytes chooses what a copy brings into shared memory, and that then leaves the CTA."""

import pytest
from kernels import expect, lines, set_up, thread, wait, when, without_tries

LOAD = "ld.shared.u32 %x, [%mine];"
SEND_ON = "ld.shared.u32 %y, [%mine+1024]; st.global.u32 [%own], %y;"


def run(*parts):
    return without_tries(*parts, n=(1, 1))


def written(fixed):
    return "st.shared.u32 [%mine], 0;" * fixed


def unwritten_gives_a_tensor_coordinate(fixed):
    """The number of the tile that a tensor copy loads comes from a word that nothing wrote."""
    opcode = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    copy = f"shl.b32 %x, %x, 4; {opcode} [%data+1024], [%rd20, {{0, %x}}], [%bars];"
    return run(written(fixed), set_up(1), thread(0, LOAD, expect(0, 1024), copy), wait(0), SEND_ON)


def unwritten_gives_the_size_of_a_source(fixed):
    """An unwritten word decides whether `cp.async` brings data or zeros."""
    size = "setp.eq.u32 %p1, %x, 0; selp.u32 %r1, 4, 0, %p1;"
    copy = "cp.async.ca.shared.global [%mine+1024], [%rd20], 4, %r1; cp.async.wait_all;"
    return run(written(fixed), LOAD, size, copy, SEND_ON)


def unwritten_picks_a_source_by_a_branch(fixed):
    """An unwritten word decides a branch that moves the source of a `cp.async`."""
    source = lines("mov.u64 %rd1, %rd20;", when("%x", "ne", 0, "add.u64 %rd1, %rd1, 4;"))
    copy = "cp.async.ca.shared.global [%mine+1024], [%rd1], 4; cp.async.wait_all;"
    return run(written(fixed), LOAD, source, copy, SEND_ON)


@pytest.mark.parametrize(
    "kernel",
    [unwritten_gives_a_tensor_coordinate, unwritten_gives_the_size_of_a_source, unwritten_picks_a_source_by_a_branch],
)
def test_the_read_is_an_error_and_its_twin_is_proved(kernel):
    assert kernel(fixed=False) == "uninitialized"
    assert kernel(fixed=True) == "proved"
