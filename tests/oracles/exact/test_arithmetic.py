"""The exact engine's integer instructions against the interpreter's, which were written apart."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.arithmetic import computation
from fenceproof.oracles.interpret.integers import integer_function

NUMERIC = ["add", "sub", "mul.lo", "mul.hi", "mad.lo", "mad.hi", "div", "rem", "min", "max", "shr"]
OPCODES = [
    *(f"{name}.{kind}" for name in NUMERIC for kind in ("u16", "s32", "u32", "s64")),
    *(f"{name}.{kind}" for name in ("and", "or", "xor", "not", "cnot", "shl", "bfi") for kind in ("b32", "b64")),
    *("mul.wide.s32", "mul.wide.u16", "mad.wide.u32", "mad.wide.s32", "neg.s32", "abs.s32", "bfe.u32", "bfe.u64"),
]
numbers = st.integers(-70, 70) | st.integers(0, 2**64 - 1) | st.sampled_from([2**15, 2**31, 2**63, 256])


@pytest.mark.parametrize("opcode", OPCODES)
@settings(max_examples=25)
@given(st.lists(numbers, min_size=4, max_size=4))
def test_folded_and_symbolic_results(opcode, drawn):
    known, (name, *modifiers) = computation(opcode), opcode.split(".")
    operands = [number % (1 << bits) for number, bits in zip(drawn, known.inputs, strict=False)]
    if name in ("div", "rem"):
        operands[1] = operands[1] or 1  # PTX leaves a division by zero open
    expected = integer_function(name, tuple(modifiers), int(modifiers[-1][1:]), modifiers[-1][0] == "s")(*operands)
    symbols = [v.symbol(bits) for bits in known.inputs]
    assert known.function(*operands) == expected
    assert v.evaluate(known.function(*symbols), dict(zip(symbols, operands, strict=True))) == expected
