"""Buffers that the spec does not name, and that the kernel both reads and writes."""

from dataclasses import replace

import pytest
import support
from kernels import PARAMS, PRELUDE, SYNC, lines, outcome, when

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

ROW = "mad.lo.u32 %i, %cta, 64, %tid_; mad.wide.u32 %own, %i, 4, %buffer;"
STORE = "st.global.u32 [%own], %y;"


def read(index):
    """`index` computes %j from %i."""
    return f"{index} mad.wide.u32 %rd1, %j, 4, %buffer; ld.global.u32 %y, [%rd1]; add.u32 %y, %y, 1;"


OWN, MIRRORED = read("mov.u32 %j, %i;"), read("mad.lo.u32 %j, %tid_, -2, %i; add.u32 %j, %j, 63;")


def verify(*body, all_buffers=False):
    module, kernel, launch = support.load(support.kernel_text(PRELUDE + lines(ROW, *body), threads=64, params=PARAMS))
    return verify_kernel(module, kernel, replace(launch, all_buffers=all_buffers), load_model("default"))


TWINS = {
    "another thread's word": ([MIRRORED, STORE], [MIRRORED, SYNC, STORE]),
    "a scratch row": ([STORE, MIRRORED], [STORE, SYNC, MIRRORED]),
    "the next CTA's row": ([read("add.u32 %j, %i, 64;"), SYNC, STORE], [OWN, STORE]),
    "a far CTA's row": ([read("xor.b32 %j, %i, 512;"), SYNC, STORE], [OWN, SYNC, STORE]),
    "one value of a parameter": tuple([OWN, when("%n", "eq", 77, MIRRORED), sync, STORE] for sync in ("", SYNC)),
}


@pytest.mark.parametrize("name", TWINS)
def test_twins(name):
    flawed, sound = (verify(*body) for body in TWINS[name])
    assert (outcome(flawed), outcome(sound), sound.unchecked_buffers) == ("data-race", "proved", ())


def test_a_stride_that_may_be_zero_raises_no_alarm():
    result = verify("mad.lo.u32 %i, %cta, %n, %tid_; mad.wide.u32 %own, %i, 4, %buffer;", OWN, STORE)
    assert (outcome(result), result.unchecked_buffers) == ("proved", ())
    assert any("do not collide" in text for text in result.assumptions)


@pytest.mark.parametrize(
    "body",
    [
        [MIRRORED, "setp.lt.u32 %p1, %n, 100000; @%p1 bar.sync 0;", STORE],
        [
            "shr.u32 %r1, %tid_, 5; setp.gt.u32 %p1, %n, 100000; selp.u32 %r1, %r1, 0, %p1;",
            "st.shared.u32 [%mine], %r1; ld.shared.u32 %x, [%mine];",
            when("%x", "eq", 1, SYNC, MIRRORED, "st.shared.u32 [%mine], %y; exit;"),
            SYNC,
            STORE,
        ],
    ],
    ids=["skipped", "paired with another"],
)
def test_a_barrier_that_large_inputs_undo_settles_nothing(body):
    result = verify(*body)
    assert result.verdict != "proved" or result.unchecked_buffers


def test_a_race_that_no_launch_shows_leaves_its_buffer_named():
    body = read("xor.b32 %j, %i, 65536;"), SYNC, STORE
    result = verify(*body)
    assert (result.verdict, result.unchecked_buffers) == ("proved", ("parameter 0's buffer",))
    assert any("parameter 0's buffer" in text and "not checked" in text for text in result.assumptions)
    assert [verify(*each, all_buffers=True).verdict for each in (body, (OWN, SYNC, STORE))] == ["unknown", "proved"]


@pytest.mark.parametrize(("use", "expected"), [("", "proved"), ("st.shared.u32 [%mine], %y;", "data-race")])
def test_a_race_of_threads_that_drop_their_value_is_said_beside_the_proof(use, expected):
    word = "mad.wide.u32 %rd1, %cta, 4, %buffer; setp.eq.u32 %p1, %tid_, 0;"
    result = verify(word, "ld.global.u32 %y, [%rd1]; add.u32 %y, %y, 1; @%p1 st.global.u32 [%rd1], %y;", use)
    assert (outcome(result), result.unchecked_buffers) == (expected, ())
    assert any("threads that drop its value" in text for text in result.assumptions) == (expected == "proved")
