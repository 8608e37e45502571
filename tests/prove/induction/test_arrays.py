"""Shared arrays that the counter of a synchronizing loop indexes, for all of its lengths."""

from dataclasses import replace

import array_loops
import pytest
from array_loops import Access, Loop
from expressions import seeded
from kernels import SYNC, fill, lines, outcome, repeat, thread, verify, when

from fenceproof.prove import blame
from fenceproof.prove.driver import Driver
from fenceproof.prove.induction.marks import Induction
from fenceproof.reductions import Reduction

WRITE = thread(0, "st.shared.u32 [%r1], %i;")
READ = "ld.shared.u32 %r2, [%r1]; st.global.u32 [%own], %r2;"
LONGEST = 40


def sweep(access, count="%n"):
    return repeat(count, "mad.lo.u32 %r1, %i, 4, %data;", access, SYNC)


def answer(*parts, without=()):
    return outcome(verify("fast", lines(*parts), n=(1, LONGEST), without=[Reduction.TRIES, *without]))


def test_one_state_stands_for_all_lengths(monkeypatch):
    states, is_covered = [], Induction.is_covered

    def counted(self, lineage, *more):
        states.append(lineage.rounds)
        return is_covered(self, lineage, *more)

    monkeypatch.setattr(Induction, "is_covered", counted)
    loops = sweep(WRITE), sweep(READ)
    assert answer(*loops) == "proved"
    freed = len(states)
    states.clear()
    assert answer(*loops, without=[Reduction.ARRAYS]) == "proved"
    assert freed < 0.6 * len(states)


def longer_at(length):
    return f"setp.eq.u32 %p1, %n, {length}; selp.u32 %r5, 1, 0, %p1; add.u32 %r5, %r5, %n;"


@pytest.mark.parametrize(("at", "expected"), [(30, "uninitialized"), (LONGEST + 1, "proved")])
def test_a_read_past_the_end_is_found_at_one_length(at, expected):
    assert answer(sweep(WRITE), longer_at(at), sweep(READ, "%r5")) == expected


@pytest.mark.parametrize(("skipped", "expected"), [(30, "uninitialized"), (LONGEST, "proved")])
def test_an_element_that_is_skipped_is_not_taken_as_written(skipped, expected):
    assert answer(sweep(when("%i", "ne", skipped, WRITE)), sweep(READ)) == expected


@pytest.mark.parametrize(("at", "expected"), [(30, "data-race"), (LONGEST + 1, "proved")])
def test_a_race_at_one_length_is_found(at, expected):
    assert answer(sweep(WRITE), sweep(READ), when("%n", "eq", at, "st.shared.u32 [%data], %tid_;")) == expected


def write_then_read(store, **read):
    return [Loop((store,)), Loop((replace(store, stores=False, **read),))]


ROWS, COMB, DOWN = Access(True, 0, 32, 1), Access(True, 0, 1, 64), Access(True, 2016, -32, 1)
LAYOUTS = {
    "rows, read from the other end": (ROWS, {"word": 31, "per_thread": -1}, {"word": 32, "per_thread": -1}),
    "rows with padding": (replace(ROWS, per_round=33), {}, {"word": 1}),
    "a column for each thread": (COMB, {"word": 31 * 64, "per_thread": -64}, {"word": 31 * 64 + 1, "per_thread": -64}),
    "rows from the end": (DOWN, {"word": 2047, "per_thread": -1}, {"word": 2015}),
}


@pytest.fixture
def granted(monkeypatch):
    asked, grant = set(), Driver.grant
    monkeypatch.setattr(blame, "_FEW_VALUES", 0)
    monkeypatch.setattr(Driver, "grant", lambda self, more: (asked.update(more.parts()), grant(self, more)))
    return asked


def answer_for(loops, longest=60):
    return outcome(verify("fast", array_loops.text(loops), n=(1, longest), without=[Reduction.TRIES], seconds=10))


@pytest.mark.parametrize("name", LAYOUTS)
def test_written_rows_are_counted(name, granted):
    store, sound, flawed = LAYOUTS[name]
    assert answer_for(write_then_read(store, **sound)) == "proved"
    assert not granted & {"by_value", "pinned", "exact"}
    assert answer_for(write_then_read(store, **flawed)) == "uninitialized"


@pytest.mark.parametrize(("more", "expected"), [(-1, "proved"), (0, "uninitialized")])
def test_the_rows_before_a_ragged_one_are_whole(more, expected, granted):
    again = "add.u32 %i, %i, 1; setp.lt.u32 %p2, %i, %n; @%p2 bra fill;"
    store = lines("mov.u32 %i, 0; fill:", replace(ROWS, ragged=16).text(), again)
    read = lines(
        f"add.s32 %r5, %n, {more};", repeat("%r5", replace(ROWS, stores=False).text()), "st.global.u32 [%own], %y;"
    )
    assert outcome(verify("fast", lines(store, read), n=(1, 60), without=[Reduction.TRIES], seconds=10)) == expected
    assert expected != "proved" or not granted & {"by_value", "pinned", "exact"}


def test_a_read_may_be_pending_while_the_next_row_is_written(granted):
    def each_round(word):
        return [Loop((replace(ROWS, word=32), Access(False, word, 32, -1, syncs=False)))]

    assert answer_for(each_round(63)) == "proved"
    assert not granted & {"by_value", "pinned", "exact"}
    assert answer_for([Loop((ROWS,), extra=2), *each_round(65)]) == "data-race"


@seeded(12)
def test_a_proof_holds_for_each_length(seed):
    loops, longest = array_loops.random_kernel(seed)
    is_faulty = any(array_loops.has_fault(loops, n) for n in range(1, longest + 1))
    result = verify("fast", array_loops.text(loops), n=(1, longest), without=[Reduction.TRIES], seconds=3)
    assert result.verdict != ("proved" if is_faulty else "violated")


def from_the_end(beyond):
    """The threads that are left out would lie 4 GiB away."""
    place = f"sub.u32 %r1, %n, %tid_; mad.lo.u32 %r1, %r1, 4, %data; add.u32 %r1, %r1, {beyond - 4};"
    return place + "sub.u32 %r2, %n, %tid_; setp.lt.u32 %p1, %tid_, %n; setp.ne.and.u32 %p1, %r2, 7, %p1;"


@pytest.mark.parametrize(("beyond", "expected"), [(0, "proved"), (-4, "out-of-bounds")])
def test_the_address_of_a_thread_that_is_left_out_does_not_count(beyond, expected):
    each_length = thread(0, "mad.lo.u32 %r3, %n, 4, %data; st.shared.u32 [%r3+4096], 1;")
    body = each_length + from_the_end(beyond) + "@%p1 st.shared.u32 [%r1], 1;"
    assert outcome(verify("fast", body, threads=64, n=(2, 70), without=[Reduction.TRIES])) == expected


def test_a_read_beside_small_copies_is_not_split_by_its_index():
    read = "mad.lo.u32 %r1, %n, 4, %mine; ld.shared.u32 %y, [%r1];"
    body = lines("cp.async.commit_group;", fill(8192, 32), SYNC, read)
    result = verify("fast", lines(body, repeat(100, SYNC), "st.global.u32 [%own], %y;"), n=(2, 200), seconds=10)
    assert (result.verdict, result.coverage.states < 20) == ("proved", True)


@pytest.mark.parametrize(("word", "expected"), [(0, "proved"), (4, "uninitialized")])
def test_a_tile_is_stored_backwards_from_its_length(word, expected):
    tile = (
        "mad.lo.s32 %r4, %i, -256, %n; min.s32 %r4, %r4, 256; sub.s32 %r1, %r4, %tid_; mad.lo.s32 %r1, %r1, 4, %data;"
    )
    tile += "setp.lt.s32 %p1, %tid_, %r4; @%p1 st.shared.u32 [%r1+-4], 1;"
    count, read = "add.u32 %r5, %n, 255; shr.u32 %r5, %r5, 8;", f"ld.shared.u32 %y, [%data+{word}];"
    body = lines(count, repeat("%r5", tile, SYNC, read, "st.global.u32 [%own], %y;", SYNC))
    result = verify("fast", body, threads=256, n=(0, 1 << 20), seconds=20)
    assert outcome(result) == expected
    assert result.coverage.states < 40


def double_buffered(back):
    """An outer loop counts down. Each pass fills one of two arrays, reads the other, and adds to a third."""

    def index(ahead, r):
        return f"add.u32 %r{r}, %j, {ahead}; and.b32 %r{r + 1}, %r{r}, 1; mad.lo.u32 %r{r + 2}, %r{r + 1}, 256, %i;"

    choose = "add.u32 %r3, %tid_, 512; setp.eq.u32 %p1, %tid_, 0; selp.u32 %r4, %r12, %r3, %p1;"
    store = lines(index(0, 10), choose, "mad.lo.u32 %r5, %r4, 4, %data; st.shared.u32 [%r5], 1;")
    read = "mad.lo.u32 %r6, %r16, 4, %data; ld.shared.u32 %x, [%r6]; st.global.u32 [%own], %x;"
    add = when("%j", "ne", "%r9", "ld.shared.u32 %y, [%r7+4096];") + "st.shared.u32 [%r7+4096], %y;"
    later = when("%j", "ne", "%r9", thread(31, index(back, 14), read))
    inner = lines(store, SYNC, later, SYNC, thread(0, "mad.lo.u32 %r7, %i, 4, %data;", add))
    again = "add.u32 %i, %i, 1; setp.lt.s32 %p2, %i, %n; @%p2 bra inner;"
    again += "add.s32 %j, %j, -1; setp.gt.s32 %p3, %j, 0; @%p3 bra outer;"
    return lines("cvt.u32.u64 %r9, %rd20; mov.u32 %j, %r9; outer:", SYNC, "mov.u32 %i, 0; inner:", inner, again)


def test_the_arrays_of_nested_loops_come_to_rest():
    assert outcome(verify("fast", double_buffered(1), n=(1, 256), seconds=20)) == "proved"
    beyond = double_buffered(1).replace("ld.shared.u32 %x, [%r6]", "ld.shared.u32 %x, [%r6+4]")
    assert outcome(verify("fast", beyond, n=(1, 256), seconds=20)) == "uninitialized"
