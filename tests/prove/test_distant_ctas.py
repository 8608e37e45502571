"""CTAs that meet only far apart, with unlikely counts or data, or in a grid along several axes."""

import time

import pytest
import support
from kernels import PARAMS, PRELUDE, SYNC, lines, outcome, spin, thread, when

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

UPDATE = "ld.global.u32 %y, [%own]; add.u32 %y, %y, 1; st.global.u32 [%own], %y;"
ROW_J = "mad.wide.u32 %own, %j, 128, %own;"
FLAG_J = "mad.wide.u32 %flags, %j, 4, %flags;"
KEY = "mad.wide.u32 %rd4, %cta, 4, %rd20; ld.global.u32 %j, [%rd4]; and.b32 %j, %j, 255;"


def verify(body, spec=""):
    loaded = support.load(support.kernel_text(PRELUDE + body, params=PARAMS), spec)
    return outcome(verify_kernel(*loaded, load_model("default"), deadline=time.monotonic() + 600))


def every(ctas):
    return f"rem.u32 %j, %cta, {ctas};"


def locked(row, lock, order):
    take = thread(0, spin("atom.acquire.gpu.global.cas.b32 %x, [%flags], 0, 1;", "ne"))
    give = thread(0, f"atom.{order}.gpu.global.exch.b32 %r1, [%flags], 0;")
    return lines(row, ROW_J, lock, FLAG_J, take, SYNC, UPDATE, SYNC, give)


@pytest.mark.parametrize(("order", "expected"), [("release", "proved"), ("relaxed", "scope-race")])
@pytest.mark.parametrize(
    ("row", "lock"),
    [(every(64), ""), (every(4096), ""), (every(100), "mov.u32 %j, 0;"), (KEY, "")],
    ids=["a lock for every 64", "for every 4096", "one lock for all rows", "a lock that a table chooses"],
)
def test_a_lock_of_distant_ctas_must_release(row, lock, order, expected):
    assert verify(locked(row, lock, order)) == expected


@pytest.mark.parametrize(("ctas", "expected"), [(100, "proved"), (101, "scope-race")])
def test_they_meet_only_within_the_grid_of_the_spec(ctas, expected):
    assert verify(locked(every(100), "mov.u32 %j, 0;", "relaxed"), f"[launch]\ngrid = [{ctas}, 1, 1]") == expected


@pytest.mark.parametrize(("locks", "expected"), [(32, "proved"), (128, "data-race")])
def test_ctas_with_one_row_must_take_one_lock(locks, expected):
    assert verify(locked(every(64), every(locks), "release")) == expected


def in_turn(turn, order="acquire"):
    wait = thread(0, spin(f"ld.{order}.gpu.global.u32 %x, [%flags];", "ne", turn))
    give = thread(0, f"add.u32 %r2, {turn}, 1; st.release.gpu.global.u32 [%flags], %r2;")
    return lines(wait, SYNC, UPDATE, SYNC, give)


@pytest.mark.parametrize(("order", "expected"), [("acquire", "proved"), ("relaxed", "scope-race")])
def test_splits_of_a_tile_meet_only_with_fewer_tiles_than_ctas(order, expected):
    assert verify(lines(every("%n"), "div.u32 %i, %cta, %n;", ROW_J, FLAG_J, in_turn("%i", order))) == expected


@pytest.mark.parametrize(("order", "expected"), [("acquire", "proved"), ("relaxed", "scope-race")])
def test_a_cta_reads_the_row_of_one_far_before_it(order, expected):
    wait = thread(0, spin(f"ld.{order}.gpu.global.u32 %x, [%flags+-256];"))
    read = when("%cta", "ge", 64, wait, SYNC, "ld.global.u32 %y, [%own+-8192];")
    write = lines("st.global.u32 [%own], %y;", SYNC, thread(0, "st.release.gpu.global.u32 [%flags], 1;"))
    assert verify(lines("mov.u32 %j, %cta;", ROW_J, FLAG_J, read, write)) == expected


@pytest.mark.parametrize(("order", "expected"), [("acq_rel", "proved"), ("release", "scope-race")])
def test_the_last_of_a_group_that_no_small_grid_fills(order, expected):
    own = "mad.wide.u32 %rd2, %cta, 128, %own; st.global.u32 [%rd2], %tid_;"
    group = lines("div.u32 %j, %cta, 20;", FLAG_J, "mad.wide.u32 %own, %j, 2560, %own;")
    draw = thread(0, f"atom.{order}.gpu.global.add.u32 %x, [%flags], 1; st.shared.u32 [%data], %x;")
    read = when("%x", "eq", 19, "ld.global.u32 %y, [%own]; st.shared.u32 [%mine+4], %y;")
    assert verify(lines(own, group, SYNC, draw, SYNC, "ld.shared.u32 %x, [%data];", read)) == expected


TILE = "mov.u32 %r3, %ctaid.y; mov.u32 %r4, %nctaid.x; mad.lo.u32 %j, %r3, %r4, %cta;"


@pytest.mark.parametrize(("lock", "expected"), [("", "proved"), ("mov.u32 %j, %cta;", "data-race")])
def test_a_semaphore_must_tell_tiles_apart_along_each_axis(lock, expected):
    wait = thread(0, spin("ld.acquire.gpu.global.u32 %x, [%flags];", "lt", "%i"))
    give = thread(0, "add.u32 %r2, %i, 1; atom.release.gpu.global.max.u32 %r2, [%flags], %r2;")
    assert verify(lines(TILE, ROW_J, lock, FLAG_J, "mov.u32 %i, %ctaid.z;", wait, SYNC, UPDATE, SYNC, give)) == expected


@pytest.mark.parametrize(("target", "expected"), [("%r3, %n, %cta", "proved"), ("%cta, %n, %r3", "data-race")])
def test_tiles_cannot_be_transposed_in_place(target, expected):
    read = "mov.u32 %r3, %ctaid.y; mad.lo.u32 %j, %r3, %n, %cta; mad.wide.u32 %rd2, %j, 128, %own;"
    write = f"ld.global.u32 %y, [%rd2]; mad.lo.u32 %j, {target}; {ROW_J} st.global.u32 [%own], %y;"
    assert verify(read + write) == expected


@pytest.mark.parametrize(("order", "expected"), [("acquire", "proved"), ("relaxed", "scope-race")])
def test_a_ticket_lock_may_keep_its_ticket_in_shared_memory(order, expected):
    draw = "atom.relaxed.gpu.global.add.u32 %i, [%flags+4], 1; st.shared.u32 [%data], %i;"
    wait = spin(f"ld.{order}.gpu.global.u32 %x, [%flags]; ld.shared.u32 %i, [%data];", "ne", "%i")
    give = thread(0, "add.u32 %i, %i, 1; st.release.gpu.global.u32 [%flags], %i;")
    assert verify(lines(thread(0, draw, wait), SYNC, UPDATE, SYNC, give)) == expected


@pytest.mark.parametrize(("arrivals", "expected"), [(4, "bounded"), (0, "data-race")])
def test_a_wait_for_more_ctas_than_were_run_is_not_taken_to_end_early(arrivals, expected):
    own = "mad.wide.u32 %rd2, %cta, 128, %own; st.global.u32 [%rd2], %tid_;"
    produce = lines(own, SYNC, thread(0, "red.release.gpu.global.add.u32 [%flags], 1;"))
    wait = thread(0, spin("ld.acquire.gpu.global.u32 %x, [%flags];", "lt", arrivals))
    consume = lines(wait, SYNC, "ld.global.u32 %y, [%own]; st.shared.u32 [%mine], %y;")
    assert verify(lines(when("%cta", "lt", "%n", produce), when("%cta", "ge", "%n", consume))) == expected


@pytest.mark.parametrize(
    ("order", "width", "expected"), [("release", 8, "proved"), ("relaxed", 8, "scope-race"), ("release", 7, "bounded")]
)
def test_each_row_of_a_large_grid_meets_by_a_count_that_is_compiled_in(order, width, expected):
    row = lines("mov.u32 %j, %ctaid.y;", FLAG_J, "mad.wide.u32 %own, %j, 1024, %own;")
    write = "mad.wide.u32 %rd2, %cta, 128, %own; st.global.u32 [%rd2], %tid_;"
    wait = spin("ld.acquire.gpu.global.u32 %x, [%flags];", "lt", 8)
    meet = lines(SYNC, thread(0, f"red.{order}.gpu.global.add.u32 [%flags], 1;", wait), SYNC)
    read = "ld.global.u32 %y, [%own]; st.shared.u32 [%mine], %y;"
    assert verify(lines(row, write, meet, read), f"[launch]\ngrid = [{width}, 4096, 1]") == expected


@pytest.mark.parametrize(("fence", "expected"), [("fence.sc.gpu;", "proved"), ("", "scope-race")])
def test_sums_beside_their_ticket_are_not_interleaved(fence, expected):
    add = lines(*(f"red.global.add.f32 [%own+{128 * row}], 0f3F800000;" for row in range(40)))
    draw = thread(0, "atom.global.add.u32 %x, [%buffer+8000], 1; fence.sc.gpu; st.shared.u32 [%data], %x;")
    read = when("%x", "eq", "%j", "ld.global.u32 %y, [%own]; st.shared.u32 [%mine+4], %y;")
    last = lines(SYNC, "ld.shared.u32 %x, [%data]; mov.u32 %j, %nctaid.x; sub.u32 %j, %j, 1;", read)
    assert verify(lines(add, fence, SYNC, draw, last)) == expected


@pytest.mark.parametrize(("barrier", "expected"), [(SYNC, "proved"), ("", "data-race")])
def test_pointers_to_peers_may_pass_through_local_memory(barrier, expected):
    table = ".local .align 8 .b64 table[2]; st.local.u64 [table], %rd20; st.local.u64 [table+8], %flags;"
    pick = "mov.u64 %rd2, table; and.b32 %j, %n, 1; mad.wide.u32 %rd2, %j, 8, %rd2; ld.local.u64 %rd3, [%rd2];"
    wait = thread(0, "st.release.sys.global.u32 [%rd3+4], 1;", spin("ld.acquire.sys.global.u32 %x, [%rd3];"))
    read = "ld.global.u32 %y, [%rd3+128]; st.shared.u32 [%mine], %y;"
    assert verify(lines(table, pick, wait, barrier, read)) == expected
