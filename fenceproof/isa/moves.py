"""Moves, integer conversions, and conversions between address spaces."""

from __future__ import annotations

from fenceproof.isa.bits import truth
from fenceproof.isa.effects import Effect
from fenceproof.isa.integer import clamp, reader
from fenceproof.isa.table import FLOAT, INTEGER, SHARED, Decoded, instruction, items
from fenceproof.ptx.syntax import Register
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Value

# A generic address is its space's window plus its address there. Global memory starts at 0.
WINDOW = 1 << 56
WINDOWS = {"global": 0, "shared": 0x71 * WINDOW, "local": 0x72 * WINDOW, "param": 0x73 * WINDOW, "const": 0x74 * WINDOW}
RANK = 1 << 24  # a shared address is the rank of its CTA times this, plus its offset


@instruction("mov", vector="v[248]", type=f"{INTEGER}|{FLOAT}|b128|pred")
def move(op: Decoded) -> Effect:
    bits = op.bits()
    results, inputs = (len(items(operand)) for operand in op.operands)
    if results > 1 and inputs > 1:
        return op.compute(lambda *values: values)
    if results > 1:
        width = bits // results
        return op.compute(lambda a: tuple(t.congruent(t.div(a, 1 << i * width), width) for i in range(results)))
    if inputs > 1:
        return op.compute(lambda *pieces: t.congruent(packed(pieces, bits // inputs), bits))
    return op.compute(truth if bits == 1 else lambda a: t.congruent(a, bits), adds=(0,))


def packed(pieces: tuple[Value, ...], width: int) -> Value:
    whole: Value = 0
    for index, piece in enumerate(pieces):
        whole = t.add(whole, t.scale(t.unsigned(piece, width), 1 << index * width))
    return whole


@instruction("cvt", saturate="sat", result=INTEGER, type=INTEGER)
def convert(op: Decoded) -> Effect:
    bits, target = op.bits("result"), op.operands[0]
    held = op.slots.bits(op.slot(target)) if isinstance(target, Register) else bits
    source, result = reader(op["type"], op.bits()), reader(op["result"], bits)
    if op["saturate"]:
        return op.compute(lambda a: t.congruent(clamp(source(a), op["result"], bits), held))
    if held == bits <= op.bits():
        return op.compute(lambda a: t.congruent(a, bits), adds=(0,))
    return op.compute(lambda a: t.congruent(source(a) if held == bits else result(source(a)), held), adds=(0,))


@instruction("cvta", to="to", space=f"global|local|const|param|param::entry|{SHARED}", type="u32|u64")
def convert_address(op: Decoded) -> Effect:
    window = WINDOWS[op["space"].partition(":")[0]] * (-1 if op["to"] else 1)
    return op.compute(lambda a: t.add(a, window), adds=(0,))


@instruction("isspacep", space=f"global|local|const|param|param::entry|{SHARED}")
def is_in_space(op: Decoded) -> Effect:
    space = op["space"].partition(":")[0]
    own_only = op["space"] in ("shared", "shared::cta")
    op.operands = (*op.operands, Register("%cluster_ctarank"))

    def run(address: Value, rank: Value) -> Value:
        # A pointer that the launch passes is global, whatever its bits.
        known = address if isinstance(address, int) else address.const
        found = next((name for name, start in WINDOWS.items() if abs(known - start) < WINDOW // 2), "global")
        inside = int(found == space or (found, space) == ("param", "global"))
        return t.both(inside, t.equal(t.div(t.unsigned(address, 32), RANK), rank)) if own_only else inside

    return op.compute(run)
