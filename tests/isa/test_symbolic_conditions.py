"""Faults that hide behind the value of one instruction, literal, name or call. Each has a correct twin."""

import time

import pytest
import support
from kernels import lines, outcome, thread, without_tries

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel
from fenceproof.reductions import Reduction

GENERIC = "cvt.u64.u32 %rd1, %data; cvta.shared.u64 %rd1, %rd1;"
OWN_WORD = "st.shared.u32 [%mine], 1;"
RACE_IF_P1 = "@%p1 st.shared.u32 [%data+4096], %tid_;"


def races_if(register, value):
    return lines(OWN_WORD, f"setp.eq.u32 %p1, {register}, {value};", RACE_IF_P1)


def space_of_a_rounded_pointer_from_memory(fixed):
    pointer = "mov.u64 %rd1, %buffer;" if fixed else GENERIC
    spill = "mad.wide.u32 %rd4, %tid_, 8, %rd20; st.global.u64 [%rd4], %rd1;"
    reload = "" if fixed else "ld.global.u64 %rd1, [%rd4];"
    return without_tries(
        pointer, spill, reload, "and.b64 %rd1, %rd1, -16; isspacep.shared %p1, %rd1;", OWN_WORD, RACE_IF_P1
    )


def space_of_a_pointer_rounded_by_a_parameter(fixed):
    pointer = "mov.u64 %rd1, %buffer;" if fixed else GENERIC
    rounding = "mad.wide.u32 %rd2, %n, 16, 16; div.u64 %rd1, %rd1, %rd2; mul.lo.u64 %rd1, %rd1, %rd2;"
    return without_tries(pointer, rounding, "isspacep.shared %p1, %rd1;", OWN_WORD, RACE_IF_P1)


def store_through_a_pointer_rounded_by_a_parameter(fixed):
    """All threads store to one word, whose space the mask hides."""
    size = "mov.u64 %rd3, 4; shl.b64 %rd2, %rd3, %n;"
    rounded = "add.s64 %rd1, %rd1, %rd2; add.s64 %rd1, %rd1, -1; neg.s64 %rd2, %rd2; and.b64 %rd1, %rd1, %rd2;"
    other = "mad.wide.u32 %rd1, %tid_, 4, %rd20;" * fixed
    return without_tries(GENERIC, size, rounded, other, OWN_WORD, "st.u32 [%rd1], %tid_;")


def carry_of_a_subtraction(fixed):
    """The flag is set if nothing was borrowed."""
    return without_tries("sub.cc.u32 %r1, %n, 9; addc.u32 %r2, 0, 0;", races_if("%r2", int(fixed)))


def borrow_of_an_addition(fixed):
    return without_tries("add.cc.u32 %r1, %n, 9; subc.u32 %r2, 1, 0;", races_if("%r2", int(fixed)))


def register_named_carry(fixed):
    named = ".reg .b32 %carry; mov.u32 %carry, 7; add.cc.u32 %r1, %n, 1;"
    return without_tries(named, races_if("%carry", 7 + fixed))


def register_with_a_leading_zero(fixed):
    return without_tries("mov.u32 %r3, 5; mov.u32 %r03, 9;", races_if("%r3", 9 + fixed))


def store_that_skips_an_element(fixed):
    vector = f"{{%x, {'%x' if fixed else '_'}, %x, %x, %x, %x, %x, %x}}"
    stores = f"st.global.u32 [%buffer+4], 8192; st.global.v8.u32 [%buffer], {vector};"
    use = "ld.global.u32 %y, [%buffer+4]; add.u32 %y, %y, %data; st.shared.u32 [%y], 1;"
    return without_tries(thread(0, stores, use), target="sm_100a")


def decimal_literal_before_a_modifier(fixed):
    test = f"mov.f32 %f1, {2.0 if fixed else 1.0}; setp.lt.f32.ftz %p1, %f1, 1.5;"
    return without_tries(test, OWN_WORD, RACE_IF_P1)


def decimal_literal_in_a_selection(fixed):
    return without_tries("slct.f32.s32 %r1, 1.0, 2.0, %n;", races_if("%r1", 0x3F800000 + fixed))


def negative_float_into_a_wider_register(fixed):
    convert = "mov.f32 %f1, 0fBF800000; cvt.rzi.s32.f32 %rd1, %f1; mov.b64 {%r1, %r2}, %rd1;"
    return without_tries(convert, races_if("%r2", -1 - fixed))


def decide(body, before, threads=32):
    loaded = support.load(support.kernel_text(body, before=before, threads=threads))
    deadline, without = time.monotonic() + 60, frozenset([Reduction.TRIES])
    return outcome(verify_kernel(*loaded, load_model("default"), deadline=deadline, without=without))


def alignment_behind_an_unused_variable(fixed):
    """ptxas drops it, so that the dynamic region starts on an odd multiple of 64."""
    static = ".shared .align 16 .b8 spare[64], data[64];" + "st.shared.u32 [spare], 1;" * fixed
    store = "mov.u32 %r1, dynamic; and.b32 %r1, %r1, 64; mov.u32 %r2, data; add.u32 %r2, %r2, %r1;"
    return decide(lines(static, store, "st.shared.u32 [%r2], 1;"), ".extern .shared .align 16 .b8 dynamic[];", 1)


def after_call(function, call):
    """Races if the call leaves 5 in %r1."""
    start = ".shared .b32 data[32]; mov.u32 %r2, %tid.x; mov.u32 %r3, data; mad.lo.u32 %r4, %r2, 4, %r3;"
    end = "setp.eq.u32 %p1, %r1, 5; selp.u32 %r4, %r3, %r4, %p1; st.shared.u32 [%r4], %r2;"
    return decide(lines(start, call, end), function)


def vector_register_as_an_argument(fixed):
    parameter, read, argument = (".b32 %a", "%a", "%v.x") if fixed else (".v2 .b32 %a", "%a.y", "%v")
    function = f".func (.reg .b32 %o) f(.reg {parameter}) {{ mov.b32 %o, {read}; ret; }}"
    return after_call(function, f".reg .v2 .b32 %v; mov.v2.b32 %v, {{4, 5}}; call (%r1), f, ({argument});")


def one_variable_as_argument_and_result(fixed):
    body = ".reg .b32 %x; st.param.b32 [o], 1; ld.param.b32 %x, [a]; st.param.b32 [o], %x; ret;"
    result = "r" if fixed else "q"
    call = f".param .b32 q, r; st.param.b32 [q], {5 + fixed}; call ({result}), f, (q); ld.param.b32 %r1, [{result}];"
    return after_call(f".func (.param .b32 o) f(.param .b32 a) {{ {body} }}", call)


PAIRS = [
    space_of_a_rounded_pointer_from_memory,
    space_of_a_pointer_rounded_by_a_parameter,
    store_through_a_pointer_rounded_by_a_parameter,
    carry_of_a_subtraction,
    borrow_of_an_addition,
    register_named_carry,
    register_with_a_leading_zero,
    store_that_skips_an_element,
    decimal_literal_before_a_modifier,
    decimal_literal_in_a_selection,
    negative_float_into_a_wider_register,
    alignment_behind_an_unused_variable,
    vector_register_as_an_argument,
    one_variable_as_argument_and_result,
]


@pytest.mark.parametrize("kernel", PAIRS)
def test_the_fault_is_not_proved(kernel):
    assert not kernel(fixed=False).startswith("proved")


@pytest.mark.parametrize("kernel", PAIRS)
def test_its_twin_is_proved(kernel):
    assert kernel(fixed=True) == "proved"
