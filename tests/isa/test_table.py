"""Comparisons of floats, and the refusal of what the table does not list."""

import operator
from itertools import product

import numpy as np
import pytest
import support

from fenceproof.isa import Slots, catalogue, decode
from fenceproof.isa.effects import Unsupported
from fenceproof.ptx import parse
from fenceproof.terms.rewrite import substitute
from fenceproof.terms.term import atom

RELATIONS = ["eq", "ne", "lt", "le", "gt", "ge"]


def effect_of(code):
    kernel = parse(support.kernel_text(code), "k.ptx").entries[0]
    return decode(kernel.instructions[0], Slots(kernel)).effect


@pytest.mark.parametrize("type_name", ["f16", "f32", "ftz.f32", "f64"])
@pytest.mark.parametrize("test", [*RELATIONS, *(f"{name}u" for name in RELATIONS), "num", "nan"])
def test_floats_compare_as_in_numpy(test, type_name):
    bits = int(type_name[-2:])
    limits = np.finfo(f"float{bits}")
    sizes = np.array([0, limits.smallest_subnormal, limits.tiny, limits.max, np.inf, np.nan], limits.dtype)
    floats = np.concatenate([sizes, -sizes])
    patterns = floats.view(f"uint{bits}").tolist()
    numbers = [0.0 if "ftz" in type_name and abs(x) < limits.tiny else float(x) for x in floats]
    register = {16: "%rs1", 32: "%f1", 64: "%rd1"}[bits]
    function = effect_of(f"setp.{test}.{type_name} %p1, {register}, {register};").function
    symbol = atom("input", (), 0, 2**bits - 1, "x")
    for (a, x), (b, y) in product(zip(patterns, numbers, strict=True), repeat=2):
        unordered = bool(np.isnan(x) or np.isnan(y))
        if test in ("num", "nan"):
            expected = unordered == (test == "nan")
        else:
            expected = test.endswith("u") if unordered else getattr(operator, test[:2])(x, y)
        assert function(a, b) == expected, (x, y)
        assert b % 2 or substitute(function(symbol, b), {symbol.parts[0][0]: a}) == expected, (x, y)


@pytest.mark.parametrize(
    "code",
    [
        "ld{}.shared.u32 %r1, [%r2];",
        "st{}.global.u32 [%rd1], %r1;",
        "atom{}.shared.add.u32 %r1, [%r2], 1;",
        "bar.sync{} 0;",
        "barrier.cluster.arrive{};",
        "fence.proxy.async{};",
        "fence{}.sc.gpu;",
        "mbarrier.init{}.shared.b64 [%r1], 1;",
        "mbarrier.arrive{}.shared.b64 _, [%r1];",
        "mbarrier.try_wait.parity{}.shared.b64 %p1, [%r1], 0;",
        "cp.async.ca{}.shared.global [%r1], [%rd1], 16;",
        "cp.async.bulk.global.shared::cta{}.bulk_group [%rd1], [%r1], 16;",
        "cp.async.bulk.wait_group{} 0;",
        "ldmatrix.sync.aligned.m8n8.x1{}.shared.b16 {{%r1}}, [%r2];",
        "wgmma.wait_group{}.sync.aligned 0;",
        "tcgen05.ld.sync.aligned.32x32b.x1{}.b32 {{%r1}}, [%r2];",
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one{}.b64 [%rd1];",
        "shfl.sync.idx{}.b32 %r1, %r2, 0, 31, -1;",
    ],
)
def test_an_unknown_modifier_is_refused(code):
    assert not isinstance(effect_of(code.format("")), Unsupported)
    refused = effect_of(code.format(".novel"))
    assert isinstance(refused, Unsupported) and ".novel" in refused.cause


def test_an_unknown_opcode_is_refused():
    assert "sust" not in {name for _, name, _ in catalogue()}
    assert isinstance(effect_of("sust.b.1d.b32.trap [%rd1, {%r2}], {%r1};"), Unsupported)


@pytest.mark.parametrize("code", ["add{}.s32 %r1, %r2, %r3;", "setp.lt{}.s32 %p1, %r2, %r3;"])
def test_arithmetic_with_an_unknown_modifier_may_give_anything(code):
    assert effect_of(code.format("")).exact
    assert not effect_of(code.format(".novel")).exact
