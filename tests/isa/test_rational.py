"""Floats are computed only where no rounding mode could give another result."""

import struct

import pytest

from fenceproof.isa.rational import on_numbers


def single(number):
    return int.from_bytes(struct.pack("<f", number), "little")


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("cvt.rn.f32.u32", [200], single(200)),
        ("cvt.rn.f32.s32", [-3], single(-3)),
        ("cvt.rn.f32.u32", [(1 << 24) + 1], None),
        ("mul.f32", [single(200), single(1 / 32)], single(6.25)),
        ("mul.ftz.f32", [single(0), single(-1)], None),
        ("div.rn.f32", [single(1), single(3)], None),
        ("div.rn.f32", [single(1), single(0)], None),
        ("sub.rm.f32", [single(2), single(2)], None),
        ("add.f32", [single(float("inf")), single(1)], None),
        ("cvt.rpi.f32.f32", [single(6.25)], single(7)),
        ("cvt.rpi.f32.f32", [single(-0.5)], None),
        ("cvt.rzi.s32.f32", [single(-6.25)], (1 << 32) - 6),
        ("cvt.rzi.u32.f32", [single(-6.25)], None),
    ],
)
def test_exact_results_only(opcode, operands, expected):
    assert on_numbers(opcode)(*operands) == expected


@pytest.mark.parametrize("opcode", ["div.approx.f32", "mul.sat.f32", "cvt.rn.sat.f32.s32", "add.f16"])
def test_other_forms_are_not_computed(opcode):
    assert on_numbers(opcode) is None
