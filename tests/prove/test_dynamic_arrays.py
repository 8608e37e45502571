"""Arrays whose length is a free parameter, in dynamic shared memory of a size that no spec gives."""

import re
import time

import pytest
import support
from kernels import SYNC, lines, outcome

from fenceproof.machine.memory import obligations
from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

START = """.reg .b32 %t, %n, %i, %a, %x, %y; .reg .b64 %wide, %left;
ld.param.u32 %n, [n]; ld.param.u64 %wide, [wide]; ld.param.u64 %rd1, [out]; mov.u32 %t, %tid.x; mov.u32 %r1, row;"""
KEEP = "add.u32 %y, %y, %x;"


def verify(*steps, seconds=10):
    params, row = ".param .u32 n, .param .u64 wide, .param .u64 out", ".extern .shared .align 16 .b8 row[];"
    text = support.kernel_text(lines(START, *steps, "st.global.u32 [%rd1], %y;"), threads=64, params=params, before=row)
    return verify_kernel(*support.load(text), load_model(), deadline=time.monotonic() + seconds)


def strided(name, *body, first="%t", step=64):
    """`for (i = first; i < n; i += step)`, with the address of `row[i]` in %a."""
    start = f"mov.u32 %i, {first}; setp.ge.s32 %p1, %i, %n; @%p1 bra {name}_end; {name}: mad.lo.s32 %a, %i, 4, %r1;"
    return lines(start, *body, f"add.s32 %i, %i, {step}; setp.lt.s32 %p1, %i, %n; @%p1 bra {name}; {name}_end:")


FILL = strided("fill", "st.shared.u32 [%a], %t;")


def test_threads_with_a_column_each_are_told_apart_without_the_solver(monkeypatch):
    monkeypatch.setattr(obligations, "AnyThread", None)
    assert outcome(verify(FILL, strided("read", "ld.shared.u32 %x, [%a];", KEEP))) == "proved"


def test_a_read_of_the_next_column_races():
    assert "data-race" in outcome(verify(FILL, strided("read", "ld.shared.u32 %x, [%a+4];", KEEP)))


@pytest.mark.parametrize(("offset", "expected"), [(0, "proved"), (16, "uninitialized")])
def test_each_thread_may_read_the_whole_array(offset, expected):
    is_inside = "mov.u32 %r2, %ctaid.x; mad.lo.s32 %r2, %r2, 64, %t; setp.ge.s32 %p2, %r2, %r3; @%p2 bra outside;"
    start = f"and.b32 %i, %n, -4; setp.lt.s32 %p1, %n, 4; @%p1 bra outside; add.s32 %a, %r1, {offset}; read:"
    read = "ld.shared.v4.u32 {%r4, %r5, %r6, %x}, [%a]; add.s32 %a, %a, 16; add.s32 %i, %i, -4;"
    again = "setp.ne.s32 %p1, %i, 0; @%p1 bra read; outside:"
    assert outcome(verify(FILL, SYNC, "cvt.u32.u64 %r3, %wide;", is_inside, start, read, KEEP, again)) == expected


@pytest.mark.parametrize(("least", "expected"), [(4, "proved"), (3, "uninitialized")])
def test_a_vector_is_read_from_the_stores_of_several_threads(least, expected):
    store = "setp.lt.s32 %p1, %t, %n; mad.lo.s32 %a, %t, 4, %r1; @%p1 st.shared.u32 [%a], %t;"
    read = f"setp.ge.s32 %p2, %n, {least}; @%p2 ld.shared.v4.u32 {{%r2, %r3, %r4, %x}}, [row];"
    result = verify(store, SYNC, read, "add.u32 %y, %r2, %r3; add.u32 %y, %y, %r4;", KEEP)
    assert outcome(result) == expected


@pytest.mark.parametrize(("gap", "expected"), [(0, "proved"), (-4, "data-race")])
def test_a_second_array_starts_where_the_first_ends(gap, expected):
    both = f"st.shared.u32 [%a], %t; mad.lo.s32 %a, %n, 4, %a; st.shared.u32 [%a+{gap}], %i;"
    assert outcome(verify(strided("fill", both))) == expected


@pytest.mark.parametrize(("gap", "expected"), [(0, "proved"), (-1, "data-race")])
def test_each_half_warp_has_a_slice_of_a_free_length(gap, expected):
    start = f"shr.u32 %r2, %t, 4; and.b32 %r4, %t, 15; add.s32 %r3, %n, {gap};"
    start += "mul.lo.s32 %r2, %r2, %r3; mad.lo.s32 %r1, %r2, 4, %r1;"
    fill = strided("fill", "st.shared.u32 [%a], %t;", first="%r4", step=16)
    assert outcome(verify(start, fill)) == expected


def counted_down(length):
    """Each thread reads its column, in a loop that counts a 64-bit length down to 0."""
    fill = (f"st.shared.u32 [%a+{256 * row}], %t;" for row in range(32))
    again = "add.s32 %a, %a, 256; add.s64 %left, %left, -1; setp.ne.s64 %p1, %left, 0; @%p1 bra again; none:"
    return lines("mad.lo.s32 %a, %t, 4, %r1;", *fill, length, "again: ld.shared.u32 %x, [%a];", KEEP, again)


@pytest.mark.parametrize(("most", "expected"), [(32, "proved"), (33, "uninitialized")])
def test_a_wide_length_is_counted_down(most, expected):
    share = "cvt.u64.u32 %rd2, %t; sub.s64 %left, %wide, %rd2;"
    length = f"{share} setp.lt.s64 %p1, %left, 1; setp.gt.or.s64 %p1, %left, {most}, %p1; @%p1 bra none;"
    assert outcome(verify(counted_down(length))) == expected


@pytest.mark.parametrize(("beyond", "is_proved"), [(0, True), (1, False)])
def test_tiles_of_a_wide_length(beyond, is_proved):
    """As nvcc writes it: the inner loop's count comes from a counter of its own."""
    count = "not.b64 %rd4, %wide; add.s64 %rd4, %rd4, %rd3; max.s64 %rd4, %rd4, -65; not.b64 %left, %rd4;"
    store = "sub.s64 %rd5, %wide, %rd3; cvt.u64.u32 %rd6, %t; setp.lt.s64 %p1, %rd6, %rd5; @%p1 st.shared.u32 [%r2], 1;"
    again = f"add.s32 %a, %a, 4; add.s64 %left, %left, -1; setp.ne.s64 %p1, %left, {-beyond}; @%p1 bra again;"
    read = lines("mov.u32 %a, row; again: ld.shared.u32 %x, [%a];", KEEP, again)
    start = "mad.lo.s32 %r2, %t, 4, %r1; mov.u64 %rd3, 0; setp.lt.s64 %p1, %wide, 1; @%p1 bra none; tile:"
    step = "add.s64 %rd3, %rd3, 64; setp.lt.s64 %p1, %rd3, %wide; @%p1 bra tile; none:"
    assert (verify(start, count, store, SYNC, read, SYNC, step).verdict == "proved") == is_proved


@pytest.mark.parametrize(("least", "expected"), [(65, "proved"), (64, "uninitialized")])
def test_a_neighbour_may_come_from_a_later_iteration(least, expected):
    read = f"setp.ge.s32 %p2, %n, {least}; mad.lo.s32 %a, %t, 4, %r1; @%p2 ld.shared.u32 %x, [%a+4];"
    assert outcome(verify(FILL, SYNC, read, KEEP)) == expected


def test_an_unsigned_length_is_taken_to_be_moderate_and_the_proof_says_so():
    def reversed_row(last):
        read = f"sub.s32 %a, %n, %i; mad.lo.s32 %a, %a, 4, %r1; ld.shared.u32 %x, [%a+{4 * last}];"
        return verify(re.sub(r"(setp\.\w+)\.s32", r"\1.u32", lines(FILL, SYNC, strided("read", read, KEEP))))

    assert outcome(result := reversed_row(-1)) == "proved"
    assert any("within 0..2^30" in line for line in result.assumptions)
    assert outcome(reversed_row(0)) == "uninitialized"


def search(shorter="%r4", test="lt"):
    """For the thread's index, between 0 and n. `shorter` is the new upper end, from the middle in %r4."""
    start = "mov.u32 %r2, 0; mov.u32 %r3, %n; setp.lt.s32 %p1, %n, 1; @%p1 bra found; again:"
    middle = "add.s32 %r4, %r2, %r3; shr.s32 %r4, %r4, 1; mad.lo.s32 %a, %r4, 4, %r1; ld.shared.u32 %x, [%a];"
    stray = "setp.eq.s32 %p3, %r2, 777; add.s32 %r6, %r3, 900; selp.b32 %r6, %r6, %r4, %p3; add.s32 %r7, %r4, -1;"
    halve = "setp.lt.s32 %p2, %x, %t; add.s32 %r5, %r4, 1; selp.b32 %r2, %r5, %r2, %p2;"
    halve += f"selp.b32 %r3, %r3, {shorter}, %p2;"
    fill = strided("fill", "mad.wide.s32 %rd2, %i, 4, %rd1; ld.global.nc.u32 %x, [%rd2+4]; st.shared.u32 [%a], %x;")
    again = f"setp.{test}.s32 %p1, %r2, %r3; @%p1 bra again; found: mov.u32 %y, %r2;"
    return verify(fill, SYNC, start, middle, stray, halve, again, seconds=10 if shorter == "%r4" else 3)


def test_a_binary_search_stays_between_its_ends():
    assert outcome(search()) == "proved"


@pytest.mark.parametrize("fault", [("%r6", "lt"), ("%r7", "le")], ids=["an end moves outwards", "the end is read"])
def test_a_search_that_may_leave_its_array_is_not_proved(fault):
    assert search(*fault).verdict != "proved"


@pytest.mark.parametrize(("beyond", "is_proved"), [(0, True), (1, False)])
def test_each_thread_reads_the_rest_of_its_ctas_tile(beyond, is_proved):
    """As nvcc writes it: the loop counts up to 0 from a limit of its own."""
    size = "mov.u32 %r2, %ctaid.x; shl.b32 %r2, %r2, 6; sub.s32 %r3, %n, %r2; min.s32 %r3, %r3, 64;"
    store = "setp.ge.s32 %p2, %t, %r3; mad.lo.s32 %a, %t, 4, %r1; @!%p2 st.shared.u32 [%a], %t;"
    first = "mov.u32 %r6, %ctaid.y; setp.eq.u32 %p3, %r6, 5; selp.b32 %i, %t, 0, %p3; mad.lo.s32 %a, %i, 4, %r1;"
    count = "not.b32 %r4, %n; add.s32 %r4, %r4, %r2; max.s32 %r4, %r4, -65; not.b32 %r5, %r4; sub.s32 %r5, %r5, %i;"
    count += "add.s32 %r6, %r5, -1; setp.lt.u32 %p1, %r6, 3; setp.ge.or.s32 %p1, %i, %r3, %p1; @%p1 bra none;"
    limit = "and.b32 %r5, %r5, 3; add.s32 %r4, %r4, %r5; add.s32 %r4, %r4, 1;"
    step = "add.s32 %a, %a, 16; add.s32 %i, %i, 4; add.s32 %r5, %r4, %i; setp.ne.s32 %p1, %r5, 0; @%p1 bra again; none:"
    read = lines(f"again: ld.shared.u32 %x, [%a+{12 + 4 * beyond}];", KEEP, step)
    result = verify(size, store, SYNC, "@%p2 bra none;", first, count, limit, read, seconds=3)
    assert (result.verdict == "proved" and result.coverage.states < 10) == is_proved


def unrolled(*body, step=64):
    """A strided loop as nvcc writes it: up to three iterations, and then four at a time."""
    each = lines("mad.lo.s32 %a, %i, 4, %r1;", *body, f"add.s32 %i, %i, {step};")
    start = f"setp.ge.s32 %p1, %i, %n; @%p1 bra end; not.b32 %r8, %i; add.s32 %r8, %r8, %n; div.u32 %r8, %r8, {step};"
    odd = "add.s32 %r9, %r8, 1; and.b32 %r9, %r9, 3; setp.eq.s32 %p1, %r9, 0; @%p1 bra fours; odd:"
    again = "add.s32 %r9, %r9, -1; setp.ne.s32 %p1, %r9, 0; @%p1 bra odd; fours: setp.lt.u32 %p1, %r8, 3; @%p1 bra end;"
    fours = lines("four:", *[each] * 4, "setp.lt.s32 %p1, %i, %n; @%p1 bra four; end:")
    return lines("{", start, odd, each, again, fours, "}")


@pytest.mark.parametrize(("gap", "expected"), [(0, "proved"), (-1, "data-race")])
def test_each_warp_fills_its_slice_in_an_unrolled_loop(gap, expected):
    start = f"shr.u32 %r2, %t, 5; and.b32 %i, %t, 31; add.s32 %r3, %n, {gap};"
    start += "mul.lo.s32 %r2, %r2, %r3; mad.lo.s32 %r1, %r2, 4, %r1;"
    assert outcome(verify(start, unrolled("st.shared.u32 [%a], %t;", step=32))) == expected


@pytest.mark.parametrize(("last", "expected"), [(-1, "proved"), (0, "uninitialized")])
def test_an_array_is_read_as_a_matrix_of_free_sides(last, expected):
    sides = "mov.u32 %r4, %n; cvt.u32.u64 %r5, %wide; setp.lt.s32 %p2, %r4, 1; setp.lt.or.s32 %p2, %r5, 1, %p2;"
    sides += "setp.gt.or.s32 %p2, %r4, 5000, %p2; setp.gt.or.s32 %p2, %r5, 5000, %p2; @%p2 bra none;"
    ends = "setp.lt.s32 %p2, %t, %r4; mad.lo.s32 %a, %t, %r5, %r5; mad.lo.s32 %a, %a, 4, %r1;"
    ends += f"@%p2 ld.shared.u32 %x, [%a+{4 * last}];"
    assert outcome(verify(sides, "mul.lo.s32 %n, %r4, %r5;", FILL, SYNC, ends, KEEP, "none:")) == expected


@pytest.mark.parametrize(("offset", "expected"), [(28, "proved"), (32, "uninitialized")])
def test_the_writer_of_a_padded_tile_is_found_along_two_axes(offset, expected):
    place = "shr.u32 %r2, %t, 3; and.b32 %r3, %t, 7; mad.lo.s32 %r4, %r2, 9, %r3; mad.lo.s32 %r4, %r4, 4, %r1;"
    fill = strided(
        "fill", "sub.s32 %a, %i, %r2; mad.lo.s32 %a, %a, 36, %r4; st.shared.u32 [%a], %t;", first="%r2", step=8
    )
    read = strided("read", f"mad.lo.s32 %a, %i, 36, %r1; ld.shared.u32 %x, [%a+{offset}];", KEEP)
    assert outcome(verify(place, fill, SYNC, read)) == expected


@pytest.mark.parametrize(("relation", "expected"), [("lt", "proved, uninitialized"), ("le", "uninitialized")])
def test_a_store_whose_guard_moves_with_the_grid_lets_its_loop_come_to_rest(relation, expected):
    start = "mad.lo.u32 %a, %t, 4, %r1; mov.u32 %r2, %ctaid.x; shl.b32 %r2, %r2, 6; cvt.u32.u64 %r4, %wide; rows:"
    row = "add.s32 %r3, %r2, %t; setp.lt.s32 %p1, %r3, %n; mov.u32 %i, 0; columns:"
    step = lines(SYNC, "@%p1 st.shared.u32 [%a], 1;", SYNC, "ld.shared.u32 %r9, [%a]; add.u32 %i, %i, 1;")
    read = f"setp.{relation}.s32 %p3, %r3, %n; @%p3 ld.shared.u32 %x, [%a]; @%p3 st.global.u32 [%rd1], %x;"
    end = "mov.u32 %r5, %nctaid.x; mad.lo.s32 %r2, %r5, 64, %r2; setp.lt.s32 %p2, %r2, %n; @%p2 bra rows;"
    assert outcome(verify(start, row, step, "setp.lt.s32 %p2, %i, %r4; @%p2 bra columns;", read, end)) == expected


@pytest.mark.parametrize(("gap", "expected"), [(0, "proved"), (-4, "data-race")])
def test_the_terms_of_an_access_outlive_its_round(gap, expected):
    second = strided("second", f"mad.lo.s32 %a, %n, 4, %a; st.shared.u32 [%a+{gap}], %t;")
    again = "add.s64 %wide, %wide, -1; setp.gt.s64 %p2, %wide, 0; @%p2 bra round;"
    assert outcome(verify("round:", FILL, SYNC, second, again)) == expected
