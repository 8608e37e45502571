"""The rough floating point of tries."""

import struct

import pytest

from fenceproof.isa.approximate import approximated
from fenceproof.terms.term import atom, per_thread


def bits(number):
    return int.from_bytes(struct.pack("<f", number), "little")


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("fma.rn.ftz.f32", (bits(1.5), bits(2), bits(-1)), bits(2)),
        ("ex2.approx.ftz.f32", (bits(3),), bits(8)),
        ("div.full.f32", (bits(1), 0), bits(float("inf"))),
        ("cvt.rn.f32.s32", (-3,), bits(-3)),
        ("cvt.rmi.s32.f32", (bits(-2.5),), (1 << 32) - 3),
        ("cvt.f32.f16", (0x3E00,), bits(1.5)),
    ],
)
def test_values(opcode, operands, expected):
    assert approximated(opcode)(*operands) == expected


def test_each_thread_has_its_own_result_and_an_unknown_gives_zero():
    double = approximated("add.f32")
    assert double(*[per_thread([bits(1), bits(4)])] * 2) is per_thread([bits(2), bits(8)])
    assert double(atom("input", (), 0, 9, "x"), 0) == 0


@pytest.mark.parametrize("opcode", ["add.sat.f32", "fma.rn.f16x2", "prmt.b32", "sin.approx.f32"])
def test_other_forms_are_left_alone(opcode):
    assert approximated(opcode) is None
