"""Indices and lengths that data, floats or a compiler's unrolling hide. Each fault must stop the proof itself."""

import pytest
from kernels import SYNC, lines, outcome, repeat, thread, verify, when

from fenceproof.analyze import Precision
from fenceproof.machine.memory import filling, lifetimes
from fenceproof.prove import engine, search
from fenceproof.reductions import Reduction
from fenceproof.terms.path import Path

ALONE = {"without": [Reduction.TRIES], "seconds": 20}
EXACT = Precision(unblurred=True)
ITEM = "mad.wide.u32 %rd1, %i, 128, %rd20; mad.wide.u32 %rd1, %tid_, 4, %rd1; ld.global.u32 %r6, [%rd1];"


def prove(body, **launch):
    return verify("fast", body, **ALONE | launch)


def is_stopped_by(kind, body, monkeypatch, **launch):
    monkeypatch.setattr(engine, "_STEPS_TO_CLOSE", 300)
    result = prove(body, **launch)
    return outcome(result) == kind or any(f'kind = "{kind}"' in reason.remedy for reason in result.reasons)


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


def threshold_bin(start=0, addend=1):
    """The one bin at which the sums from the top pass 5 writes its number."""
    count = f"and.b32 %r6, %r6, 124; add.u32 %r6, %r6, %data; red.shared.add.u32 [%r6], {addend};"
    step = "ld.shared.u32 %r1, [%mine]; ld.shared.u32 %r2, [%mine+{}]; add.u32 %r1, %r1, %r2;"
    scan = (
        lines(step.format(4 * distance), SYNC, "st.shared.u32 [%mine], %r1;", SYNC) for distance in (1, 2, 4, 8, 16)
    )
    test = "setp.gt.s32 %p1, %r1, 5; setp.le.and.s32 %p1, %r2, 5, %p1; @%p1 st.shared.u32 [%bars], %tid_;"
    return lines(
        f"st.shared.u32 [%mine], {start}; st.shared.u32 [%mine+128], 0;", SYNC, repeat("%n", ITEM, count), SYNC, *scan,
        "ld.shared.u32 %r1, [%mine]; ld.shared.u32 %r2, [%mine+4];", test,
    )  # fmt: skip


def test_the_sums_of_a_histogram_pass_a_limit_once():
    result = prove(threshold_bin(), n=(0, 1000))
    assert outcome(result) == "proved"
    assert any("histogram" in assumption for assumption in result.assumptions)


@pytest.mark.parametrize("flaw", [{"addend": -1}, {"start": -1}])
def test_sums_that_may_rise_pass_it_again(flaw, monkeypatch):
    assert is_stopped_by("data-race", threshold_bin(**flaw), monkeypatch, n=(0, 1000))


def listed(place="mov.u32 %r5, %r4;"):
    draw = f"atom.shared.add.u32 %r4, [%bars], 1; {place} mad.lo.u32 %r5, %r5, 4, %data;"
    store = "setp.lt.u32 %p1, %r4, 100; @%p1 st.shared.u32 [%r5], %tid_;"
    items = (lines(ITEM, when("%r6", "gt", least, draw, store)) for least in (1, 2))
    return lines(thread(0, "st.shared.u32 [%bars], 0;"), SYNC, repeat("%n", *items))


def test_the_places_of_tickets_are_not_compared_pair_by_pair(monkeypatch):
    questions = count_calls(monkeypatch, Path, "possible_together")
    assert outcome(prove(listed(), n=(0, 1000))) == "proved"
    assert len(questions) < 5


def test_a_place_that_wraps_round_is_not_a_tickets_own(monkeypatch):
    assert is_stopped_by("data-race", listed("and.b32 %r5, %r4, 63;"), monkeypatch, n=(0, 1000))


def chosen_word(index):
    """One thread chooses a word from its data, and that word decides whether all meet."""
    choose = thread(0, "ld.global.u32 %r1, [%buffer]; and.b32 %r1, %r1, 1020; st.shared.u32 [%bars], %r1;")
    words = lines(*(f"ld.global.u32 %r2, [%own+{at}]; st.shared.u32 [%mine+{at}], %r2;" for at in range(0, 2048, 256)))
    read = f"ld.shared.u32 %r3, [%bars]; and.b32 %r3, %r3, 1020; add.u32 %r3, %r3, {index}; ld.shared.u32 %r4, [%r3];"
    meet = when("%r4", "ne", 0, "st.shared.u32 [%mine+4096], 1;", SYNC, "ld.shared.u32 %y, [%data+4096];")
    return lines(choose, words, SYNC, read, meet)


def test_a_word_that_data_choose_is_one_case(monkeypatch):
    forks = count_calls(monkeypatch, search.Search, "_fork")
    assert outcome(prove(chosen_word("%data"), threads=64)) == "proved"
    assert len(forks) < 10


def test_words_that_differ_by_thread_may_disagree():
    assert prove(chosen_word("%mine"), threads=64, seconds=2).verdict != "proved"


def tile_with_size_from_floats(limit, choice="min"):
    size = f"cvt.rn.f32.s32 %f1, %n; {choice}.f32 %f2, %f1, {limit}; cvt.rzi.s32.f32 %r1, %f2;"
    read = "mad.lo.u32 %r2, %i, 4, %data; ld.shared.u32 %y, [%r2]; add.u32 %x, %x, %y;"
    store = when("%tid_", "lt", "%r1", "st.shared.u32 [%mine], %tid_;")
    return lines(size, store, SYNC, repeat("%r1", read), "st.global.u32 [%own], %x;")


def test_a_size_that_went_through_floats():
    assert outcome(prove(tile_with_size_from_floats("0f42000000"), n=(0, 1 << 30))) == "proved"


@pytest.mark.parametrize("flaw", [("0f42040000",), ("0f42000000", "max")], ids=["one more", "the greater"])
def test_a_larger_size_from_floats(flaw):
    assert outcome(verify("fast", tile_with_size_from_floats(*flaw), n=(0, 40))) == "uninitialized"
    assert prove(tile_with_size_from_floats(*flaw), n=(0, 40)).verdict != "proved"


def unrolled_reads(last):
    """Eight words at a time, of the 8 * n that have been written."""
    loads = (f"ld.shared.u32 %y, [%r2+{at}]; add.u32 %x, %x, %y;" for at in (*range(0, 28, 4), last))
    store = "shl.b32 %r1, %n, 3;", when("%tid_", "lt", "%r1", "st.shared.u32 [%mine], %tid_;")
    return lines(*store, SYNC, repeat("%n", "mad.lo.u32 %r2, %i, 32, %data;", *loads), "st.global.u32 [%own], %x;")


def test_adjacent_loads_share_one_question(monkeypatch):
    questions = count_calls(monkeypatch, filling, "_stores_under")
    vague = count_calls(monkeypatch, filling, "adjacent_loads")
    assert outcome(prove(unrolled_reads(28), threads=256, n=(0, 32))) == "proved"
    assert len(questions) < len(vague)


def test_the_last_of_them_may_lack_its_bytes(monkeypatch):
    assert is_stopped_by("uninitialized", unrolled_reads(32), monkeypatch, threads=256, n=(0, 31))


def short_column(rows):
    """As nvcc unrolls `for (i = warp; i < n; i += 2)` twice, with a first trip peeled off if their number is odd."""

    def column(name, address, step, access):
        return lines(
            f"setp.ge.s32 %p1, %r1, %r3; @%p1 bra {name}; setp.ge.s32 %p1, %r2, %r3; @%p1 bra {name}; {address}",
            "not.b32 %r5, %r1; add.s32 %r5, %r3, %r5; shr.u32 %r6, %r5, 1; add.s32 %r6, %r6, 1; and.b32 %r6, %r6, 1;",
            f"setp.eq.s32 %p1, %r6, 0; @%p1 bra {name}_pairs; {access.format(0)} add.s32 %r4, %r4, {step};",
            f"{name}_pairs: setp.lt.u32 %p1, %r5, 2; @%p1 bra {name};",
            access.format(0), access.format(step), f"{name}:",
        )  # fmt: skip

    start = "shr.u32 %r1, %tid_, 2; and.b32 %r2, %tid_, 3; mov.u32 %r3, {};"
    by_rows, by_columns = (f"mad.lo.s32 %r4, {a}, 20, %data; mad.lo.s32 %r4, {b}, 4, %r4;" for a, b in PAIRS)
    read = "ld.shared.u32 %y, [%r4+{}]; st.global.u32 [%own], %y;"
    stores = column("stored", by_rows, 40, "st.shared.u32 [%r4+{}], %tid_;")
    return lines(
        f"min.s32 %r9, %n, {rows};",
        start.format("%r9"),
        stores,
        SYNC,
        start.format("%n"),
        column("loaded", by_columns, 8, read),
    )


PAIRS = ("%r1", "%r2"), ("%r2", "%r1")


def test_an_address_with_one_value_under_its_guard_is_exact(monkeypatch):
    stores = count_calls(monkeypatch, lifetimes, "note_store")
    monkeypatch.setattr(Precision, "least", staticmethod(lambda *given, least=Precision.least: least(*given) | EXACT))
    assert outcome(prove(short_column(4), threads=8, n=(1, 4))) == "proved"
    assert not stores


def test_a_row_that_such_a_loop_leaves_out(monkeypatch):
    assert is_stopped_by("uninitialized", short_column(3), monkeypatch, threads=8, n=(1, 4))


def ragged_tiles(relation):
    """Each round fills a tile of n words in an inner loop, and then reads it."""
    start = "mov.u32 %r1, %mine; mov.u32 %j, %tid_; setp.ge.u32 %p1, %j, %n; @%p1 bra filled;"
    step = "add.u32 %r1, %r1, 128; add.u32 %j, %j, 32; setp.lt.u32 %p1, %j, %n; @%p1 bra word; filled:"
    read = when("%tid_", relation, "%n", "ld.shared.u32 %y, [%mine]; st.global.u32 [%own], %y;")
    return repeat(20, start, "word: st.shared.u32 [%r1], %i;", step, SYNC, read, SYNC)


def test_the_rows_of_an_inner_loop_are_no_cases(monkeypatch):
    forks = count_calls(monkeypatch, search.Search, "_fork")
    assert outcome(prove(ragged_tiles("lt"), n=(0, 90))) == "proved"
    assert len(forks) < 5


def test_a_read_past_such_rows(monkeypatch):
    assert is_stopped_by("uninitialized", ragged_tiles("le"), monkeypatch, n=(0, 90))


def optional_row(offset):
    """The row is copied if its pointer is not null, and used if the base is not."""
    row = f"setp.eq.u64 %p1, %rd20, 0; mul.wide.s32 %rd1, %n, 4; {offset} selp.b64 %rd2, 0, %rd2, %p1;"
    copy = "setp.eq.u64 %p2, %rd2, 0; @%p2 bra copied; ld.global.u32 %y, [%rd2]; st.shared.u32 [%mine], %y; copied:"
    return lines(row, copy, SYNC, "@%p1 bra done; ld.shared.u32 %y, [%data]; st.global.u32 [%own], %y; done:")


def test_an_offset_does_not_make_a_pointer_null():
    result = prove(optional_row("add.s64 %rd2, %rd20, %rd1;"), n=(-100, 100))
    assert outcome(result) == "proved"
    assert any("null" in assumption for assumption in result.assumptions)


def test_a_pointer_that_is_rounded_down_may_be_null():
    assert prove(optional_row("and.b64 %rd2, %rd20, -256;"), seconds=2).verdict != "proved"
