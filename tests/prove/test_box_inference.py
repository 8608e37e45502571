"""The bytes of a tensor map's box are inferred when the spec leaves the map out."""

import pytest
import support
from kernels import (
    BLACKWELL,
    PRELUDE,
    PROXY_FENCE,
    SYNC,
    SYNC_WARP,
    arrive,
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
)

from fenceproof.analyze import Kernel
from fenceproof.launch import parse_spec
from fenceproof.model import load_model
from fenceproof.prove import verify_kernel
from fenceproof.prove.boxes import Equation, Surveyor

STORE = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd20, {%x, %x}], [%data]; cp.async.bulk.commit_group;"
DONE = "cp.async.bulk.wait_group 0;"


def load(offset=0, barrier=0):
    opcode = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    return f"{opcode} [%data+{offset}], [%rd20, {{%x, %x}}], [%bars+{8 * barrier}];"


def poke(offset):
    return thread(1, f"st.shared.u32 [%data+{offset}], 0;")


def inferred(result):
    return [assumption for assumption in result.assumptions if "(inferred)" in assumption]


@pytest.mark.parametrize(("copies", "size"), [(1, 512), (1, 4096), (2, 1024)])
def test_a_load_has_its_share_of_the_expected_bytes(copies, size):
    def answer(offset):
        issue = thread(0, expect(0, copies * size), *(load(i * size) for i in range(copies)))
        return verify("fast", lines(set_up(1), issue, poke(offset), wait(0)))

    beyond = answer(copies * size)
    assert outcome(beyond) == "proved"
    assert inferred(beyond) == [f"the box of the tensor map in parameter 3 has {size} bytes (inferred)"]
    assert outcome(answer(copies * size - 4)) == "data-race"


def test_the_answer_of_a_try_cancel_is_no_box():
    opcode = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128"

    def answer(size):
        issue = thread(0, expect(1, size), f"{opcode} [%data+4096], [%bars+8];", expect(0, 512), load())
        return verify("fast", lines(set_up(1, 1), issue, wait(1), wait(0)), **BLACKWELL, grid=None)

    assert outcome(answer(16)) == "proved"
    assert inferred(answer(16)) == ["the box of the tensor map in parameter 3 has 512 bytes (inferred)"]
    assert answer(32).verdict != "proved"


def test_barriers_that_disagree_about_one_map_are_a_fault():
    def answer(second):
        issue = thread(0, expect(0, 512), load(), expect(1, second), load(2048, 1))
        return outcome(verify("fast", lines(set_up(1, 1), issue, wait(0), wait(1))))

    assert answer(512) == "proved"
    assert answer(1024) == "tx-mismatch"


def test_a_store_has_the_bytes_that_were_written_for_it():
    def answer(offset):
        return verify("fast", lines(fill(1024, 32), PROXY_FENCE, SYNC, thread(0, STORE, DONE), poke(offset)))

    assert outcome(answer(1020)) == "data-race"
    assert outcome(beyond := answer(4096)) == "proved"
    assert "1024 bytes" in inferred(beyond)[0]


@pytest.mark.parametrize("body", [thread(0, STORE, DONE), lines(set_up(1), thread(0, load()))], ids=["store", "load"])
def test_a_box_with_no_clue_asks_for_the_spec(body):
    result = verify("fast", body)
    assert outcome(result) == "unknown: the box of this copy's tensor map cannot be inferred"
    (reason,) = result.reasons
    table = reason.remedy.partition("\n")[2]
    assert reason.ptx_line and parse_spec(table).tensor_maps
    assert "inferred" not in outcome(verify("fast", body, spec=table))


def expecting_a_parameter(*after, spec=""):
    announce = "ld.param.u32 %r1, [bytes]; mbarrier.arrive.expect_tx.shared.b64 _, [%bars], %r1;"
    body = lines(set_up(1), thread(0, announce, load(), load(1024)), *after)
    params = ".param .u64 buffer, .param .u64 flags, .param .u32 n, .param .u64 map, .param .u32 bytes"
    text = support.kernel_text(PRELUDE + body, threads=32, params=params)
    return verify_kernel(*support.load(text, spec), load_model())


READ_BOTH = "ld.shared.u32 %x, [%mine]; ld.shared.u32 %y, [%mine+1024]; st.global.v2.u32 [%flags], {%x, %y};"


def test_a_parameter_that_gives_the_expected_bytes_is_inferred_with_the_boxes():
    result = expecting_a_parameter(wait(0), READ_BOTH)
    assert outcome(result) == "proved"
    assert "parameter 4 is 256, the bytes of the copies that it announces (inferred)" in inferred(result)
    assert outcome(expecting_a_parameter(READ_BOTH, wait(0))) == "data-race"


def test_given_boxes_give_that_parameter_and_a_given_parameter_is_checked():
    box = '[[tensor_map]]\nparam = "3"\nbox = [32, 4]\nelement_bytes = 4\n'
    assert inferred(expecting_a_parameter(wait(0), READ_BOTH, spec=box)) == [
        "parameter 4 is 1024, the bytes of the copies that it announces (inferred)"
    ]
    assert outcome(expecting_a_parameter(wait(0), READ_BOTH, spec=box + "[params]\n4 = 2048")) == "tx-mismatch"


@pytest.mark.parametrize(
    ("between", "expected"), [("barrier.sync 1, 96;", ("unknown", "deadlock", "divergence")), ("", "proved")]
)
def test_a_store_is_not_blamed_for_bytes_of_one_that_a_hang_keeps_from_showing(between, expected):
    def half(first, offset, *before):
        store = thread(first, *before, STORE.replace("[%data]", f"[%data+{offset}]"), DONE)
        return when("%tid_", "lt" if first == 0 else "ge", 32, fill(128, 32), PROXY_FENCE, SYNC_WARP, store)

    body = lines(fill(256, 64), PROXY_FENCE, SYNC, half(0, 0), half(32, 128, between))
    assert outcome(verify("fast", body, threads=64)).startswith(expected)


def in_place(*after, shift=0):
    """Loads the box of its CTA, and stores the one that lies `shift` further."""
    start = lines(set_up(1), "shl.b32 %x, %cta, 5;", thread(0, expect(0, 128), load()), wait(0))
    change = "ld.shared.u32 %y, [%mine]; add.u32 %y, %y, 1; st.shared.u32 [%mine], %y;"
    store = thread(0, f"add.u32 %x, %x, {shift};", STORE, *after, DONE)
    return verify("fast", lines(start, change, PROXY_FENCE, SYNC, store, wait(0, parity=int(bool(after)))), grid=None)


def test_a_box_that_is_updated_in_place_needs_no_shape_and_the_proof_says_so():
    assert outcome(result := in_place()) == "proved"
    assert any("updated in place" in assumption for assumption in result.assumptions)


def test_it_still_races_with_a_later_load_of_itself():
    assert outcome(in_place(DONE, expect(0, 128), load(1024))) == "proved"
    assert in_place(expect(0, 128), load(1024)).verdict != "proved"


def test_a_box_that_is_loaded_but_not_stored_needs_its_shape():
    assert outcome(in_place(shift=16)) == "unknown: a tensor is both loaded and stored, so its box must be known"


def test_a_path_that_stops_within_a_phase_does_not_outvote_one_that_ends():
    surveyor = Surveyor(Kernel(*support.load(support.kernel_text(""))[1:]))
    surveyor.survey.loads = {"a": {0}, "b": {512}}
    surveyor.survey.landmarks = {1024}
    surveyor._equations = [Equation({"a": 1}, 0, weight=1), Equation({"a": 1, "b": 1}, 1024, weight=100)]
    assert surveyor.solve().sizes == {"a": 512, "b": 512}


def test_a_small_buffer_behind_a_stored_tile_is_no_part_of_its_box():
    def answer(offset):
        neighbour = "mad.lo.u32 %r1, %tid_, 2, %data; st.shared.u16 [%r1+1024], 0;"
        return verify("fast", lines(fill(1024, 32), PROXY_FENCE, neighbour, SYNC, thread(0, STORE, DONE), poke(offset)))

    assert outcome(answer(1020)) == "data-race"
    assert outcome(beyond := answer(4096)) == "proved"
    assert "1024 bytes" in inferred(beyond)[0]


def test_a_store_may_lie_behind_a_long_loop():
    result = verify("fast", lines(repeat(300, SYNC), fill(1024, 32), PROXY_FENCE, SYNC, thread(0, STORE, DONE)))
    assert outcome(result) == "proved"


def test_a_fault_is_confirmed_although_a_warp_meets_a_box_that_is_not_known():
    body = lines(
        when("%tid_", "ge", 32, "bar.sync 1, 64;", thread(32, STORE)),
        "bar.arrive 1, 64; st.shared.u32 [%data+8192], 0;",
    )
    assert outcome(verify("fast", body, threads=64)) == "out-of-bounds"


def test_a_run_that_meets_a_box_that_is_not_known_is_not_the_last():
    body = lines(set_up(1), thread(0, wait(0, 1)), thread(32, arrive(0), STORE))
    assert outcome(verify("fast", body, threads=64)) == "phase-race"
