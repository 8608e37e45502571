"""Integer arithmetic. Results are right modulo two to their width; an operand is wrapped only where it matters."""

from __future__ import annotations

from collections.abc import Callable

from fenceproof.isa.effects import Compute, Effect
from fenceproof.isa.table import INTEGER, Decoded, instruction
from fenceproof.terms import algebra as t
from fenceproof.terms.ceilings import as_ceiling
from fenceproof.terms.rewrite import ratio
from fenceproof.terms.term import Value, atom, span, within

CARRY = "?carry"  # a flag that no register of the kernel can be named like
_NEAR = 1 << 16


def reader(type_name: str, bits: int) -> Callable[[Value], Value]:
    """The number that a register stands for in that type."""
    if type_name.startswith("s"):
        return lambda a: t.signed(a, bits)
    return lambda a: t.unsigned(a, bits)


def least(a: Value, b: Value) -> Value:
    return within(t.select(t.less(a, b), a, b), *map(min, span(a), span(b)))


def greatest(a: Value, b: Value) -> Value:
    """If it cannot lie far from `b`, it starts from there. The overflows of `a` then stay within the choice."""
    low, high = map(max, span(a), span(b))
    is_near = high - low < _NEAR and span(a)[0] < low - _NEAR
    return within(t.select(t.at_least(a, b), a, b) if is_near else t.select(t.less(a, b), b, a), low, high)


def clamp(a: Value, type_name: str, bits: int) -> Value:
    low = -(1 << (bits - 1)) if type_name.startswith("s") else 0
    return greatest(least(a, low + (1 << bits) - 1), low)


def magnitude(a: Value) -> Value:
    return t.select(t.less(a, 0), t.scale(a, -1), a)


@instruction("add", "sub", saturate="sat", type=INTEGER)
def add(op: Decoded) -> Effect:
    bits, combine = op.bits(), t.add if op.name == "add" else t.sub
    if op["saturate"]:
        number = reader(op["type"], bits)
        return op.compute(lambda a, b: t.congruent(clamp(combine(number(a), number(b)), op["type"], bits), bits))
    return op.compute(
        lambda a, b: t.congruent(as_ceiling(combine(a, b)), bits), adds=(0, 1) if op.name == "add" else (0,)
    )


@instruction("add.cc", "sub.cc", "addc", "subc", "addc.cc", "subc.cc", type=INTEGER)
def add_with_carry(op: Decoded) -> Effect:
    """The hardware subtracts by adding the complement, so its flag is then the opposite of the manual's borrow."""
    bits, subtracts = op.bits(), op.name.startswith("sub")
    carry = op.slots.of(CARRY)
    inputs = (*op.read_all(*op.operands[1:]), carry if op.name[3] == "c" else op.slots.of(int(subtracts)))
    results = (*op.write(op.operands[0]), carry if op.name.endswith(".cc") else op.slots.DISCARD)
    op.reads, op.writes = list(inputs), list(results)

    def run(a: Value, b: Value, carried: Value) -> tuple[Value, Value]:
        addend = t.sub((1 << bits) - 1, t.unsigned(b, bits)) if subtracts else t.unsigned(b, bits)
        total = t.add(t.unsigned(a, bits), t.add(addend, carried))
        return t.congruent(total, bits), t.mod(t.div(total, 1 << bits), 2)

    return Compute(run, inputs, results)


@instruction("mul", "mad", part="lo|hi|wide", type=INTEGER)
def multiply(op: Decoded) -> Effect:
    bits, part = op.bits(), op["part"]
    number = reader(op["type"], bits)

    def run(a: Value, b: Value, c: Value = 0) -> Value:
        if part == "wide":
            return t.congruent(t.add(t.mul(number(a), number(b)), c), 2 * bits)
        product = t.div(t.mul(number(a), number(b)), 1 << bits) if part == "hi" else t.mul(a, b)
        return t.congruent(t.add(product, c), bits)

    return op.compute(run, adds=(2,) if op.name == "mad" else ())


@instruction("mul24", "mad24", part="lo|hi", type="[su]32")
def multiply_24(op: Decoded) -> Effect:
    number, dropped = reader(op["type"], 24), 1 << 16 if op["part"] == "hi" else 1
    return op.compute(lambda a, b, c=0: t.congruent(t.add(t.div(t.mul(number(a), number(b)), dropped), c), 32))


@instruction("div", "rem", type=INTEGER)
def divide(op: Decoded) -> Effect:
    bits, name = op.bits(), (op.instruction.opcode, "by zero")
    number = reader(op["type"], bits)

    def run(dividend: Value, divisor: Value) -> Value:
        a, b = number(dividend), number(divisor)
        size = ratio(magnitude(a), magnitude(b))
        quotient = t.select(t.equal(t.less(a, 0), t.less(b, 0)), size, t.scale(size, -1))
        result = quotient if op.name == "div" else t.sub(a, t.mul(quotient, b))
        if (by_zero := t.equal(b)) != 0:
            result = t.select(by_zero, atom("opaque", (a,), 0, (1 << bits) - 1, name), result)
        return t.congruent(result, bits)

    return op.compute(run)


@instruction("neg", "abs", type=INTEGER)
def sign(op: Decoded) -> Effect:
    bits = op.bits()
    if op.name == "neg":
        return op.compute(lambda a: t.congruent(t.scale(a, -1), bits))
    return op.compute(lambda a: t.congruent(magnitude(t.signed(a, bits)), bits))


@instruction("min", "max", relu="relu", type=INTEGER)
def extreme(op: Decoded) -> Effect:
    bits, pick = op.bits(), least if op.name == "min" else greatest
    number = reader(op["type"], bits)
    if op["relu"]:
        return op.compute(lambda a, b: greatest(pick(number(a), number(b)), 0))
    return op.compute(lambda a, b: t.congruent(pick(number(a), number(b)), bits), adds=(0, 1))


@instruction("sad", type=INTEGER)
def absolute_difference(op: Decoded) -> Effect:
    bits = op.bits()
    number = reader(op["type"], bits)
    return op.compute(lambda a, b, c: t.congruent(t.add(magnitude(t.sub(number(a), number(b))), c), bits))
