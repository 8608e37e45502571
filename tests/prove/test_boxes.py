"""Boxes of several tensor maps whose copies complete on one barrier."""

import time

import support
from kernels import PRELUDE, PROXY_FENCE, SYNC, expect, lines, outcome, set_up, thread, wait

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

PARAMS = ".param .u64 buffer, .param .u64 flags, .param .u32 n, .param .u64 map, .param .u64 other"
COPY = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"


def answer(second, total, *rest, spec="", first=""):
    """Loads one box to the start of `data`, and one of another map to the offset `second`."""
    copies = f"{COPY} [%data], [%rd20, {{%x, %x}}], [%bars]; {COPY} [%data+{second}], [%rd21, {{%x, %x}}], [%bars];"
    body = lines("ld.param.u64 %rd21, [other];", first, set_up(1), thread(0, expect(0, total), copies), *rest)
    text = support.kernel_text(PRELUDE + body, params=PARAMS)
    return verify_kernel(*support.load(text, spec), load_model(), deadline=time.monotonic() + 60)


def read(start, end):
    loads = (f"ld.shared.u32 %r1, [%mine+{at}]; add.u32 %y, %y, %r1;" for at in range(start, end, 128))
    return lines(*loads, "st.global.u32 [%own], %y;")


def sizes(result):
    return sorted(
        text.removeprefix("the box of the tensor map ") for text in result.assumptions if "(inferred)" in text
    )


def test_the_bytes_are_shared_out_by_what_is_read():
    result = answer(2048, 1536, wait(0), read(0, 512), read(2048, 3072))
    assert outcome(result) == "proved"
    assert sizes(result) == ["in parameter 3 has 512 bytes (inferred)", "in parameter 4 has 1024 bytes (inferred)"]


def test_a_read_before_the_wait_races_with_such_a_box():
    assert outcome(answer(2048, 1536, read(2944, 3072), wait(0), read(0, 512), read(2048, 3072))) == "data-race"


def test_a_box_of_the_spec_leaves_the_rest_to_the_other():
    result = answer(2048, 1536, wait(0), spec='[[tensor_map]]\nparam = "3"\nbox = [32, 2]\nelement_bytes = 4')
    assert outcome(result) == "proved"
    assert sizes(result) == ["in parameter 4 has 1280 bytes (inferred)"]


def test_a_guessed_box_gives_no_error():
    """Nothing tells how the bytes are divided, so the write may lie inside the first box or beyond it."""
    poke = thread(1, "st.shared.u32 [%data+512], 0;")
    assert outcome(answer(2048, 1536, poke, wait(0))) == "unknown: the box of this copy's tensor map cannot be inferred"
    for rows, expected in ((4, "proved"), (8, "data-race")):
        spec = f'[[tensor_map]]\nparam = "3"\nbox = [32, {rows}]\nelement_bytes = 4'
        assert outcome(answer(2048, 1536, poke, wait(0), spec=spec)) == expected


def test_a_parameter_that_does_more_than_give_the_bytes_is_not_pinned():
    assert outcome(answer(2048, "%n", wait(0))) == "proved"
    assert answer(2048, "%n", wait(0), first="setp.gt.u32 %p1, %n, 3; @%p1 ret;").verdict == "unknown"


def test_those_bytes_may_come_from_the_spec():
    result = answer(2048, "%n", wait(0), read(0, 512), read(2048, 3072), spec='[params]\n"2" = 1536')
    assert outcome(result) == "proved"


def test_boxes_are_inferred_in_bytes_that_another_map_has_used_before():
    """A large box fills the buffer first, and all of it is read. That says nothing about the two that follow."""
    params = f"{PARAMS}, .param .u64 state"

    def result(offset):
        first = thread(0, expect(1, 4096), f"{COPY} [%data], [%rd22, {{%x, %x}}], [%bars+8];")
        boxes = [("%rd20", 0), ("%rd20", 256), ("%rd20", 512), ("%rd20", 768), ("%rd21", 1024)]
        copies = (f"{COPY} [%data+{at}], [{name}, {{%x, %x}}], [%bars];" for name, at in boxes)
        body = lines(
            "ld.param.u64 %rd21, [other]; ld.param.u64 %rd22, [state];",
            set_up(1, 1), first, wait(1), read(0, 4096), PROXY_FENCE, SYNC,
            thread(0, expect(0, 1024 + 16), *copies), thread(1, f"st.shared.u32 [%data+{offset}], 0;"), wait(0),
        )  # fmt: skip
        loaded = support.load(support.kernel_text(PRELUDE + body, params=params))
        return verify_kernel(*loaded, load_model(), deadline=time.monotonic() + 60)

    assert outcome(beyond := result(1040)) == "proved"
    assert sizes(beyond)[:2] == ["in parameter 3 has 256 bytes (inferred)", "in parameter 4 has 16 bytes (inferred)"]
    assert outcome(result(1036)) == "data-race"
