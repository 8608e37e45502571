"""Bulk copies whose size has too many values to try each."""

import pytest
from kernels import PROXY_FENCE, SYNC, arrive, expect, lines, set_up, thread, wait, when, without_tries

ANY_LENGTH = {"threads": 128, "n": (1, 1 << 20), "seconds": 20}
OWN_CHUNK = "mad.lo.u32 %r2, %tid_, 16, %data;"
USE = "st.global.u32 [%own], %y;"


def load(size="%r1", at="%data", barrier="%bars"):
    opcode = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    return f"{opcode} [{at}], [%rd20], {size}, [{barrier}];"


def one_tile(*body, most=128):
    """%j chunks of 16 bytes, which are %r1 bytes."""
    size = f"min.u32 %j, %n, {most}; shl.b32 %r1, %j, 4;"
    return without_tries(set_up(1), size, OWN_CHUNK, *body, **ANY_LENGTH)


def except_at_77(register, change):
    return f"setp.eq.u32 %p1, %n, 77; add.u32 %r3, {register}, 0; @%p1 add.u32 %r3, {register}, {change};"


def read_past_the_copy(fixed):
    read = when("%tid_", "lt", "%r3", "ld.shared.u32 %y, [%r2];", USE)
    return one_tile(thread(0, expect(0, "%r1"), load()), wait(0), except_at_77("%j", int(not fixed)), read)


def padding_under_the_copy(fixed):
    pad = lines(except_at_77("%j", 0 if fixed else -1), when("%tid_", "ge", "%r3", "st.shared.u32 [%r2], 0;"))
    return one_tile(thread(0, expect(0, "%r1"), load()), pad, wait(0))


def too_many_bytes_expected(fixed):
    return one_tile(except_at_77("%r1", 0 if fixed else 16), thread(0, expect(0, "%r3"), load()), wait(0))


def too_few_bytes_expected(fixed):
    return one_tile(except_at_77("%r1", 0 if fixed else -16), thread(0, expect(0, "%r3"), load()), wait(0))


def copy_past_the_array(fixed):
    return one_tile(thread(0, expect(0, "%r1"), load()), wait(0), most=512 if fixed else 513)


def bytes_announced_too_late(fixed):
    announce = "mbarrier.expect_tx.shared.b64 [%bars], %r1;"
    return one_tile(thread(0, announce, load()), thread(0 if fixed else 32, arrive(0)), wait(0))


def write_behind_the_copy_taken_as_published(fixed):
    """The copy's completion hands on its issuer's write only if it covers that, which a short one does not."""
    first = thread(0, "st.shared.u32 [%data+1024], 1;", PROXY_FENCE)
    start = thread(0, "mbarrier.arrive.expect_tx.relaxed.cta.shared.b64 _, [%bars], %r1;", load())
    return one_tile(first, SYNC * fixed, start, wait(0), "ld.shared.u32 %y, [%data+1024];", USE)


def store_of_more_than_was_written(fixed):
    write = lines(except_at_77("%j", 0 if fixed else -1), when("%tid_", "lt", "%r3", "st.shared.v2.u64 [%r2], {1, 1};"))
    store = "cp.async.bulk.global.shared::cta.bulk_group [%rd20], [%data], %r1; cp.async.bulk.commit_group;"
    return one_tile(write, PROXY_FENCE, SYNC, thread(0, store, "cp.async.bulk.wait_group 0;"))


def second_buffer_over_the_first(fixed):
    second = lines(except_at_77("%r1", 0 if fixed else -16), "add.u32 %r3, %r3, %data; shl.b32 %r4, %r1, 1;")
    return one_tile(second, thread(0, expect(0, "%r4"), load(), load(at="%r3")), wait(0))


def ring_with_a_ragged_end(fixed):
    """Two stages of 128 chunks. Each round starts the copy that the next one reads."""
    stage = "and.b32 %r5, {0}, 1; mad.lo.u32 %r6, %r5, 2048, %data; mad.lo.u32 %r7, %r5, 8, %bars;"
    size = "mad.lo.s32 %r1, %j, -128, %n; min.s32 %r1, %r1, 128; shl.b32 %r1, %r1, 4;"
    announce = "mbarrier.arrive.expect_tx.shared.b64 _, [%r7], %r1;"
    start = lines("shl.b32 %r8, %j, 7;", when("%r8", "lt", "%n", thread(0, stage.format("%j"), size, announce, "{}")))
    ready = "shr.u32 %r8, %i, 1; and.b32 %r8, %r8, 1; try: mbarrier.try_wait.parity.shared.b64 %ok, [%r7], %r8;"
    index = "@!%ok bra try; mad.lo.u32 %r9, %i, 128, %tid_; mad.lo.u32 %r2, %tid_, 16, %r6;"
    read = when("%r9", "lt" if fixed else "le", "%n", "ld.shared.u32 %y, [%r2];", USE)
    first, later = (start.format(load(at="%r6", barrier="%r7")).replace("skip", name) for name in ("first", "later"))
    again = "add.u32 %i, %i, 1; shl.b32 %r8, %i, 7; setp.lt.u32 %p2, %r8, %n; @%p2 bra head;"
    body = lines("head: add.u32 %j, %i, 1;", later, stage.format("%i"), ready, index, read, PROXY_FENCE, SYNC, again)
    return without_tries(set_up(1, 1), "mov.u32 %i, 0; mov.u32 %j, 0;", first, body, **ANY_LENGTH)


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        (read_past_the_copy, "uninitialized"),
        (padding_under_the_copy, "data-race"),
        (too_many_bytes_expected, "tx-mismatch"),
        (too_few_bytes_expected, "tx-mismatch"),
        (copy_past_the_array, "out-of-bounds"),
        (bytes_announced_too_late, "tx-mismatch"),
        (write_behind_the_copy_taken_as_published, "scope-race"),
        (store_of_more_than_was_written, "uninitialized"),
        (second_buffer_over_the_first, "data-race"),
        (ring_with_a_ragged_end, "uninitialized"),
    ],
)
def test_the_fault_is_found_and_its_twin_is_proved(kernel, kind):
    assert kernel(fixed=False) == kind
    assert kernel(fixed=True) == "proved"
