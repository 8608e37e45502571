"""What a proof takes for granted of sums that may overflow, and of sizes that the host chooses."""

import time

import pytest
import support
from kernels import SYNC, fill, lines, outcome, verify, when

from fenceproof.analyze import Kernel
from fenceproof.machine.run import NO_OVERFLOW
from fenceproof.machine.state.inputs import Inputs
from fenceproof.model import load_model
from fenceproof.prove import verify_kernel
from fenceproof.reductions import Reduction
from fenceproof.terms.term import span

PARAMS = ".param .u32 m, .param .u32 n, .param .u64 out"
START = "ld.param.u32 %r1, [m]; ld.param.u32 %r2, [n]; ld.param.u64 %rd1, [out]; mov.u32 %r3, %tid.x;"
ANY_SIZE = "[params]\n0 = { min = 0, max = 2147483647 }"
NO_TRIES = [Reduction.TRIES]
STUCK = "bar.sync 1, 64;"


def with_free_parameters(body, spec="", before="", **options):
    text = support.kernel_text(START + body, params=PARAMS, before=before)
    return verify_kernel(*support.load(text, spec), load_model(), deadline=time.monotonic() + 10, **options)


def window(width):
    """Each thread sums its neighbours within the CTA's 32 elements, which start at any index."""
    start = "mov.u32 %r4, tile; mad.lo.u32 %r5, %r3, 4, %r4; st.shared.u32 [%r5], %r3; bar.sync 0; mov.u32 %r6, 0;"
    index = f"add.s32 %r7, %r6, %r3; sub.s32 %r7, %r7, %r2; add.s32 %r8, %r7, %r1; add.s32 %r9, %r1, {width};"
    outside = "setp.lt.s32 %p1, %r8, %r1; setp.ge.or.s32 %p1, %r8, %r9, %p1; @%p1 bra next;"
    read = "mad.lo.u32 %r5, %r7, 4, %r4; ld.shared.u32 %r10, [%r5]; add.u32 %r11, %r11, %r10;"
    again = "next: add.s32 %r6, %r6, 1; setp.lt.s32 %p1, %r6, %r2; @%p1 bra again; st.global.u32 [%rd1], %r11;"
    return lines(".shared .align 4 .b8 tile[1024];", start, "again:", index, outside, read, again)


@pytest.mark.parametrize(("width", "expected"), [(32, "proved"), (33, "uninitialized")])
def test_a_read_whose_guard_keeps_it_to_written_bytes(width, expected):
    assert outcome(with_free_parameters(window(width))) == expected


def lookup(factor, after=""):
    """At a sum of two loaded numbers that are not negative, if that is under 64."""
    parts = "ld.global.nc.u32 %r1, [%own]; ld.global.nc.u32 %r2, [%own+256]; min.s32 %r3, %r1, %r2;"
    total = f"mad.lo.s32 %r1, %r1, {factor}, %r2; setp.lt.s32 %p1, %r3, 0; setp.ge.or.s32 %p1, %r1, 64, %p1;"
    read = "@%p1 bra end; mad.lo.s32 %r1, %r1, 4, %data; ld.shared.u32 %y, [%r1]; end: st.global.u32 [%own+4096], %y;"
    return verify(
        "fast", lines(fill(256, 64), SYNC, parts, total, read, after), threads=64, seconds=2, without=NO_TRIES
    )


def test_an_obligation_is_closed_where_no_signed_sum_overflows():
    assert (outcome(result := lookup(3)), NO_OVERFLOW in result.assumptions) == ("proved", True)


def test_a_hash_is_meant_to_overflow():
    assert lookup(40_499_999).verdict != "proved"


@pytest.mark.parametrize("shift", [0, 16])
@pytest.mark.parametrize(("barrier", "is_proved"), [(SYNC, True), ("bar.sync 1, 96;", False)])
def test_a_wide_number_that_is_narrowed_may_be_negative_without_an_overflow(shift, barrier, is_proved):
    narrowed = f"ld.global.nc.u64 %rd1, [%rd20+8192]; shr.u64 %rd1, %rd1, {shift}; cvt.u32.u64 %r1, %rd1;"
    sentinel = lines(narrowed, "setp.ge.s32 %p3, %r1, 0; @%p3 bra out;")
    assert (lookup(3, lines(sentinel, barrier, "out:")).verdict == "proved") == is_proved


def looking_ahead(limit):
    """Meets the others in each step but the last four, and is stuck if it takes one of those for an earlier one."""
    length = "ld.global.nc.u32 %r1, [%buffer]; mov.u32 %r2, 0; setp.lt.s32 %p1, %r1, 1; @%p1 bra end; again:"
    ahead = "add.s32 %r3, %r2, 4; setp.ge.s32 %p1, %r3, %r1; @%p1 bra next;"
    check = lines("sub.s32 %r4, %r1, %r2;", when("%r4", "le", limit, STUCK))
    return lines(
        length, SYNC, ahead, check, "next: add.s32 %r2, %r2, 1; setp.lt.s32 %p1, %r2, %r1; @%p1 bra again; end:"
    )


def test_a_loaded_length_is_taken_to_be_moderate_and_the_proof_says_so():
    result = verify("fast", looking_ahead(4), seconds=5)
    assert result.verdict == "proved"
    assert any("32-bit words of" in line for line in result.assumptions)
    assert verify("fast", looking_ahead(5)).verdict == "violated"


def test_a_fault_at_a_large_loaded_value_is_still_found():
    sentinel = "ld.global.nc.u32 %r5, [%buffer+4];" + when("%r5", "eq", (1 << 31) - 1, STUCK)
    assert verify("fast", sentinel + looking_ahead(4)).verdict == "violated"


@pytest.mark.parametrize(("spec", "expected"), [("", "proved"), (ANY_SIZE, "violated")])
def test_only_a_range_in_the_spec_makes_an_overflow_a_fault(spec, expected):
    body = "setp.lt.s32 %p1, %r1, 1; @%p1 ret; add.s32 %r4, %r1, 63; setp.gt.s32 %p1, %r4, 0;"
    assert with_free_parameters(body + "selp.u32 %r5, 32, 64, %p1; bar.sync 1, %r5;", spec).verdict == expected


def cached_row(first):
    place = f"mov.u32 %r4, row; mad.lo.u32 %r5, %r3, 4, %r4; add.s32 %r5, %r5, {4 * first};"
    loop = "setp.ge.s32 %p1, %r3, %r1; @%p1 bra end; again: st.shared.u32 [%r5], %r3; add.s32 %r5, %r5, 128;"
    return place + loop + "add.s32 %r3, %r3, 32; setp.lt.s32 %p1, %r3, %r1; @%p1 bra again; end: bar.sync 0;"


@pytest.mark.parametrize(
    ("first", "spec", "expected"),
    [(0, "", "proved"), (-1, "", "out-of-bounds"), (0, "[launch]\ndynamic_shared = 4096", "out-of-bounds")],
)
def test_the_host_sizes_dynamic_shared_memory_unless_the_spec_does(first, spec, expected):
    result = with_free_parameters(cached_row(first), spec, before=".extern .shared .align 4 .b8 row[];")
    assert outcome(result) == expected
    assert expected != "proved" or any("past the end of dynamic" in line for line in result.assumptions)


def test_the_tries_use_rounder_sizes_where_the_kernel_asserts_them():
    asserted = "and.b32 %r4, %r1, 2047; setp.ne.u32 %p1, %r4, 0; @%p1 trap; setp.eq.u32 %p1, %r1, 0; @%p1 trap;"
    result = with_free_parameters(asserted + "setp.gt.s32 %p1, %r2, 0; @%p1 " + STUCK)
    assert set(result.findings[0].inputs.values()) == {2048}


ROUNDS_UP = "add.s32 %r4, %r1, 63; setp.gt.s32 %p1, %r4, 0; selp.u32 %r5, 32, 64, %p1; bar.sync 1, %r5;"


def test_a_range_without_a_max_does_not_ask_for_the_largest_value():
    result = with_free_parameters(ROUNDS_UP, "[params]\n0 = { min = 1 }")
    assert result.verdict == "proved"
    assert any("parameter 0 lies within" in text for text in result.assumptions)


@pytest.mark.parametrize("spec", [ANY_SIZE, "[params]\n0 = { min = 2000000000 }"])
def test_a_range_that_names_large_values_has_their_faults(spec):
    assert with_free_parameters(ROUNDS_UP, spec).verdict == "violated"


def test_no_proof_rests_on_moderate_sizes_that_the_spec_rules_out():
    assert (
        with_free_parameters(ROUNDS_UP, 'assume = ["p0 > 2000000000"]\n[params]\n0 = { min = 1 }').verdict != "proved"
    )


@pytest.mark.parametrize(("step", "most"), [(1, 1 << 30), (16, 1 << 26)])
def test_a_multiple_is_narrowed_by_its_own_scale(step, most):
    spec = f"[params]\n0 = {{ min = {step}, multiple_of = {step} }}"
    _, entry, launch = support.load(support.kernel_text(START, params=PARAMS), spec)
    kernel = Kernel(entry, launch)
    inputs = Inputs(kernel)
    (symbol,) = inputs.fields[0, 0].value.symbols
    assert span(inputs.narrowed(symbol)) == (1, most)
    assert Inputs(kernel, moderate={(0, 0): 30}).fields[0, 0].value.symbols == inputs.narrowed(symbol).symbols


def staged_tiles(beyond):
    """The last tile is ragged, and the compiler has turned its length into a count that runs down."""
    length = "ld.global.u32 %r12, [%rd20]; ld.global.u32 %r13, [%rd20+4]; sub.s32 %r12, %r13, %r12; mov.u32 %i, 0;"
    head = "tile: setp.ge.s32 %p1, %i, %r12; @%p1 ret; sub.s32 %r1, %i, %r12; max.s32 %r1, %r1, -32; neg.s32 %r1, %r1;"
    store = "setp.lt.s32 %p1, %tid_, %r1; @%p1 st.shared.u32 [%mine], %tid_;"
    start = f"add.s32 %r2, %r1, {beyond}; mov.u32 %r3, %data;"
    read = "next: ld.shared.u32 %x, [%r3]; add.u32 %y, %y, %x; add.u32 %r3, %r3, 4;"
    again = "add.s32 %r2, %r2, -1; setp.ne.s32 %p1, %r2, 0; @%p1 bra next; st.global.u32 [%own], %y;"
    return lines(length, head, store, SYNC, start, read, again, SYNC, "add.s32 %i, %i, 32; bra tile;")


@pytest.mark.parametrize(("beyond", "expected"), [(0, "proved"), (1, "uninitialized")])
def test_a_tile_whose_length_is_a_difference_of_loaded_words(beyond, expected):
    assert outcome(verify("fast", staged_tiles(beyond))) == expected
