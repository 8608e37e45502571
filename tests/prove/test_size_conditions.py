"""Faults that lie just outside the condition of a shortcut: of counted steps, null tests, overflows and own stores."""

import pytest
import support
from kernels import PARAMS, PRELUDE, SYNC, arrive, lines, outcome, repeat, set_up, thread, when, without_tries

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel
from fenceproof.reductions import Reduction


def without_spec(*body):
    prelude = PRELUDE.replace("cvta.to.global.u64 %flags, %flags;", "")
    text = support.kernel_text(prelude + lines(*body), threads=32, params=PARAMS)
    text += '\n.file 1 "kernel.cu"'
    return verify_kernel(*support.load(text), load_model("default"), without=frozenset([Reduction.TRIES]))


def first_piece_from_a_sum_of_lanes(fixed):
    """The sum is even, so `piece * steps` picks the first barrier."""
    start = "mov.u32 %r1, 1; or.b32 %r2, %n, 1;"
    place = "mul.lo.u32 %r4, %r3, %r2; and.b32 %r4, %r4, 1; mad.lo.u32 %r4, %r4, 8, %bars;"
    step = f"{place} again: mbarrier.try_wait.parity.shared.b64 %p1, [%r4], 0; @!%p1 bra again; add.u32 %r3, %r3, 2;"
    first = "redux.sync.add.u32 %r3, %r1, -1;"
    return without_tries(start, set_up(32, 32), arrive(0 if fixed else 1), first, repeat("%n", step))


def length_that_is_added_to_a_pointer(fixed):
    """Nothing shows which of the two parameters is the pointer. The rest of the length may be 0."""
    rest = "add.u64 %rd2, %rd20, -4096; setp.eq.u64 %p1, %rd2, 0; @%p1 bra none;"
    read = "add.u64 %rd1, %flags, %rd2; ld.global.u32 %y, [%rd1+-4]; ret;"
    return outcome(without_spec(rest, read, f"none: st.shared.u32 [{'%mine' if fixed else '%data'}], %tid_;"))


def barrier_behind_a_rounded_quotient(fixed, shift=20):
    index = f"add.u32 %r1, %n, {0 if fixed else '%tid_'};"
    rounded = f"add.u32 %r1, %r1, {1 << shift - 1}; shr.u32 %r1, %r1, {shift};"
    return without_tries(index, rounded, when("%r1", "eq", 1, SYNC), SYNC, n=(0, 1 << shift))


def barrier_behind_a_wider_one(fixed):
    return barrier_behind_a_rounded_quotient(fixed, 26)


def side_for_a_rounded_size(fixed):
    """Only a size of about three million comes there, which is far from any overflow."""
    rounded = f"add.s32 %r1, %n, {1 << 19}; shr.s32 %r1, %r1, 20;"
    write = f"st.shared.u32 [{'%mine' if fixed else '%data'}], %tid_;"
    return outcome(without_spec(rounded, when("%r1", "eq", 3, SYNC, write)))


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (first_piece_from_a_sum_of_lanes, "deadlock"),
        (barrier_behind_a_rounded_quotient, "divergence"),
        (barrier_behind_a_wider_one, "divergence"),
        (side_for_a_rounded_size, "data-race"),
    ],
)
def test_twins(kernel, fault):
    assert (kernel(False), kernel(True)) == (fault, "proved")


def test_a_length_may_run_out_although_it_is_added_to_a_pointer():
    assert length_that_is_added_to_a_pointer(False) != "proved"
    assert length_that_is_added_to_a_pointer(True) == "proved"


def store(offset):
    return f"st.global.u32 [%own+{offset}], %y;"


def store_chosen_by(choice, fixed):
    """One side updates the word that was read. The other writes a word that a far CTA reads."""
    read = "mad.wide.u32 %own, %cta, 128, %own; ld.global.u32 %y, [%own+4096]; add.u32 %y, %y, 1;"
    sides = when("%x", "eq", 77, SYNC, store(4096 if fixed else 0), "ret;"), SYNC, store(4096)
    return without_spec(read, choice, *sides)


def store_chosen_by_a_parameter(fixed):
    return store_chosen_by("mov.u32 %x, %n;", fixed)


def store_chosen_by_a_word(fixed):
    return store_chosen_by("ld.global.u32 %x, [%flags];", fixed)


def store_of_one_cta_that_a_shared_word_names(fixed):
    """All CTAs read the row that this one updates."""
    row = "mad.wide.u32 %own, %cta, 128, %own;" * fixed
    name = lines(thread(0, "st.shared.u32 [%data], %cta;"), SYNC, "ld.shared.u32 %x, [%data];")
    return without_spec(row, "ld.global.u32 %y, [%own];", name, when("%x", "eq", 100, SYNC, store(0)))


def one_statement_on_both_sides(fixed):
    """A compiler has split `x[mode ? i : i + 1] = v`. Each CTA has a row of its own, with room at its end."""
    read = "mad.wide.u32 %own, %cta, 256, %own; ld.global.u32 %y, [%own+4]; ld.global.u32 %x, [%flags];"
    first, second = (lines(".loc 1 7 3", store(offset), "bar.warp.sync -1;") for offset in (4 if fixed else 0, 4))
    return without_spec(read, when("%x", "eq", 77, first, "ret;"), second)


@pytest.mark.parametrize(
    "kernel",
    [
        store_chosen_by_a_parameter,
        store_chosen_by_a_word,
        store_of_one_cta_that_a_shared_word_names,
        one_statement_on_both_sides,
    ],
)
def test_a_store_that_may_not_run_answers_for_no_read(kernel):
    flawed, sound = kernel(False), kernel(True)
    assert flawed.verdict != "proved" or flawed.unchecked_buffers
    assert (outcome(sound), sound.unchecked_buffers) == ("proved", ())
