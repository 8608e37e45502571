"""Moves, integer conversions, and conversions between address spaces."""

from __future__ import annotations

from fenceproof.isa.bits import truth
from fenceproof.isa.effects import Effect
from fenceproof.isa.integer import clamp, reader
from fenceproof.isa.table import FLOAT, INTEGER, SHARED, Decoded, instruction, items
from fenceproof.ptx.syntax import Register
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import first_choice
from fenceproof.terms.term import Atom, Term, Value, atom, concrete_part, each_thread, memo, span

# A generic address is its space's window plus its address there. Global memory starts at 0.
WINDOW = 1 << 56
WINDOWS = {"global": 0, "shared": 0x71 * WINDOW, "local": 0x72 * WINDOW, "param": 0x73 * WINDOW, "const": 0x74 * WINDOW}
RANK = 1 << 24  # a shared address is the rank of its CTA times this, plus its offset


def space_of(address: int) -> str:
    return next((name for name, start in WINDOWS.items() if abs(address - start) < WINDOW // 2), "global")


def changes_space(step: Value) -> bool:
    """Whether adding it to a generic address may lead into another window."""
    if isinstance(step, Term) and (is_unknown_pointer(step) or first_choice(step, changes_space)):
        return True
    return max(map(abs, span(concrete_part(step)))) >= WINDOW // 2


def is_unknown_pointer(address: Value) -> bool:
    """Whether it holds 64 bits that the kernel made, and whose window its concrete part does not show."""
    parts = address.parts if isinstance(address, Term) else ()
    return any(max(-part.low, part.high) * abs(factor) >= WINDOW and _may_hide_window(part) for part, factor in parts)


@memo
def _may_hide_window(part: Atom) -> bool:
    """Rounding a pointer can take its window into a quotient or a mask."""
    if part.op in ("local", "opaque", "loaded"):
        return part.op != "loaded"
    starts = (start for operand in part.args for start in span(concrete_part(operand)))
    return any(space_of(start) != "global" for start in starts) or any(map(is_unknown_pointer, part.args))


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

    def holds(known: int) -> int:
        return int(space_of(known) == space or (space_of(known), space) == ("param", "global"))

    def inside(address: Value) -> Value:
        if choice := first_choice(address, changes_space):
            return t.select(choice.condition, inside(choice.chosen), inside(choice.otherwise))
        if is_unknown_pointer(address):
            return atom("opaque", (address,), 0, 1, (op.instruction.opcode, 0))
        return each_thread(holds, concrete_part(address))  # a pointer that the launch passes is global

    def run(address: Value, rank: Value) -> Value:
        here = t.equal(t.div(t.unsigned(address, 32), RANK), rank) if own_only else 1
        return t.both(inside(address), here)

    return op.compute(run)
