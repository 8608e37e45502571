"""The quick part of benchmarks/cross_examine.py."""

import pytest
import support
from cross_examination import examine
from faults import TRY
from kernels import SYNC, arrive, lines, load, set_up, when

from fenceproof.inputs import collect, targets_of
from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

MODEL = load_model()
EXCHANGE = (
    "st.shared.u32 [%mine], %tid_; HERE xor.b32 %r1, %mine, 128; ld.shared.u32 %y, [%r1]; st.global.u32 [%own], %y;"
)


def errors_of_proof(path):
    (target,) = targets_of(collect(path)[0])
    result = verify_kernel(target.module, target.kernel, target.launch, MODEL)
    examined = examine(target.kernel, target.launch, MODEL, result.coverage.tensor_maps, range(3))
    assert result.verdict == "proved" and examined.finished
    return examined.errors


@pytest.mark.parametrize("path", sorted(support.SPECS.glob("*/fixed.ptx")), ids=lambda path: path.parent.name)
def test_the_examples_stand(path):
    assert errors_of_proof(path) == []


@pytest.mark.parametrize(
    "condition",
    ["mov.u32 %x, %n;", "ld.global.u32 %x, [%buffer+4096];"],
    ids=["a parameter", "data"],
)
def test_it_finds_a_race_that_needs_some_input(condition):
    def errors(barrier):
        body = lines("st.shared.u32 [%mine], 0;", SYNC, condition, EXCHANGE.replace("HERE", barrier))
        return examine(*load(body, threads=64, n=(0, 1000))[1:], MODEL, (), range(8)).errors

    assert "data-race" in errors(when("%x", "eq", 0, SYNC))[0]
    assert errors(SYNC) == []


@pytest.mark.parametrize(("pointer", "is_excused"), [("%rd1", True), ("%buffer", False)], ids=["unnamed", "named"])
def test_only_a_printed_assumption_excuses_a_fault(pointer, is_excused):
    kernel = load(f"cvta.to.global.u64 %rd1, %rd20; ld.global.u32 %y, [{pointer}+2]; st.global.u32 [%own], %y;")[1:]
    said = ["accesses through pointers that the spec does not name are aligned and in bounds"]
    assert "misaligned" in examine(*kernel, MODEL, (), range(1)).errors[0]
    examined = examine(*kernel, MODEL, (), range(1), assumptions=said)
    assert (bool(examined.outside), not examined.errors) == (is_excused, is_excused)


def test_a_pointer_that_the_spec_makes_null_stays_null():
    body = "ld.param.u64 %rd1, [bias]; setp.ne.u64 %p1, %rd1, 0; @%p1 ld.global.u32 %r1, [%rd1];"
    kernel = support.load(support.kernel_text(body, params=".param .u64 bias"), "[params]\n0 = 0")[1:]
    assert examine(*kernel, MODEL, (), range(2)).finished == 2


def test_a_try_that_fails_for_no_reason_does_not_do_so_for_ever():
    poll = f"again: {TRY} @%p1 bra done; add.u32 %y, %y, 1; st.shared.u32 [%mine], %y; bra again; done:"
    examined = examine(*load(lines(set_up(32), arrive(0), poll))[1:], MODEL, (), range(4))
    assert (examined.finished, examined.errors) == (4, [])
