"""Logic, shifts and bit fields."""

from __future__ import annotations

from collections.abc import Callable

from fenceproof.isa.effects import Effect
from fenceproof.isa.floats import uninterpreted
from fenceproof.isa.integer import reader
from fenceproof.isa.table import INTEGER, Decoded, instruction
from fenceproof.terms import algebra as t
from fenceproof.terms.counts import bits_set
from fenceproof.terms.term import Value, each_thread, is_concrete, span


def logic(name: str, bits: int) -> Callable[[Value, Value], Value]:
    """`and`, `or` or `xor`; the last two are sums less the common bits."""
    if bits == 1:
        return {"and": t.both, "or": t.either, "xor": lambda p, q: t.select(p, t.negate(q), q)}[name]
    if name == "and":
        return lambda a, b: t.congruent(t.bit_and(a, b, bits), bits)
    times = 1 if name == "or" else 2
    return lambda a, b: t.congruent(t.sub(t.add(a, b), t.scale(t.bit_and(a, b, bits), times)), bits)


@instruction("and", "or", "xor", type=f"{INTEGER}|pred")
def combine(op: Decoded) -> Effect:
    function = logic(op.name, op.bits())
    if op["type"] == "pred":
        return op.compute(lambda p, q: function(truth(p), truth(q)))
    return op.compute(function, adds=(0, 1))


def truth(p: Value) -> Value:
    """A predicate may be given as any constant."""
    return int(p != 0) if isinstance(p, int) else p


@instruction("not", "cnot", type=f"{INTEGER}|pred")
def invert(op: Decoded) -> Effect:
    bits = op.bits()
    if bits == 1 or op.name == "cnot":
        return op.compute(lambda a: t.equal(t.unsigned(a, bits)))
    return op.compute(lambda a: t.congruent(t.sub(-1, a), bits))


def by_cases(function: Callable[[Value, int], Value], a: Value, amount: Value, limit: int) -> Value:
    """`function(a, amount)`, where amounts above `limit` act as `limit`."""
    if isinstance(amount, int):
        return function(a, min(amount, limit))
    if is_concrete(a) and is_concrete(amount):
        return each_thread(lambda x, n: _number(function(x, min(n, limit))), a, amount)
    low, high = (min(bound, limit) for bound in span(amount))
    result = function(a, high)
    for case in range(high - 1, low - 1, -1):
        result = t.select(t.equal(amount, case), function(a, case), result)
    return result


def _number(value: Value) -> int:
    assert isinstance(value, int)
    return value


def _left(a: Value, amount: int) -> Value:
    return t.scale(a, 1 << amount)


def _right(a: Value, amount: int) -> Value:
    return t.div(a, 1 << amount)


@instruction("shl", "shr", type=INTEGER)
def shift(op: Decoded) -> Effect:
    bits = op.bits()
    number = reader(op["type"], bits)
    if op.name == "shl":
        return op.compute(lambda a, n: t.congruent(by_cases(_left, a, t.unsigned(n, 32), bits), bits))

    def right(a: Value, amount: Value) -> Value:
        if amount == bits - 1 and span(whole := t.signed(a, bits))[0] < 0:
            # As a comparison, the sign is known to a path that has tested it, and a signed division stays small.
            return t.scale(t.less(whole, 0), -1 if op["type"].startswith("s") else 1)
        return t.congruent(by_cases(_right, number(a), t.unsigned(amount, 32), bits), bits)

    return op.compute(right)


@instruction("shf", direction="l|r", mode="clamp|wrap", type="b32")
def funnel_shift(op: Decoded) -> Effect:
    def run(low: Value, high: Value, amount: Value) -> Value:
        whole = t.add(t.unsigned(low, 32), t.scale(t.unsigned(high, 32), 1 << 32))
        amount = t.unsigned(amount, 5 if op["mode"] == "wrap" else 32)
        return t.congruent(
            by_cases(lambda a, n: _right(a, 32 - n if op["direction"] == "l" else n), whole, amount, 32), 32
        )

    return op.compute(run)


def _concrete_only(op: Decoded, function: Callable[..., Value], fixed: slice, bits: int) -> Effect:
    """For an operation that is linear only once the `fixed` operands are numbers."""
    unknown = uninterpreted(op.instruction.opcode, bits)

    def run(*operands: Value) -> Value:
        if all(isinstance(operand, int) for operand in operands[fixed]):
            return t.congruent(function(*operands), bits)
        if all(map(is_concrete, operands)):
            return each_thread(lambda *own: _number(t.congruent(function(*own), bits)), *operands)
        return unknown(*operands)

    return op.compute(run)


def _field(number: int, bits: int) -> int:
    """The manual takes the low byte of a position or length. For 64 bits the hardware saturates instead."""
    return min(number & 0xFFFFFFFF, 255) if bits == 64 else number & 255


@instruction("bfe", type=INTEGER)
def extract(op: Decoded) -> Effect:
    bits = op.bits()
    number = reader(op["type"], bits)

    def run(a: Value, position: int, length: int) -> Value:
        position, length = _field(position, bits), _field(length, bits)
        return reader(op["type"], length)(_right(number(a), position)) if length else 0

    return _concrete_only(op, run, slice(1, 3), bits)


@instruction("bfi", type=INTEGER)
def insert(op: Decoded) -> Effect:
    def run(field: Value, into: Value, position: int, length: int) -> Value:
        position, length = _field(position, op.bits()), _field(length, op.bits())
        change = t.sub(t.unsigned(field, length), t.unsigned(_right(into, position), length))
        return t.add(into, _left(change, position))

    return _concrete_only(op, run, slice(2, 4), op.bits())


@instruction("prmt", type="b32")
def permute(op: Decoded) -> Effect:
    def run(a: Value, b: Value, selector: int) -> Value:
        result: Value = 0
        for place in range(4):
            choice = selector >> 4 * place & 15
            byte = t.unsigned(_right(b if choice & 4 else a, 8 * (choice & 3)), 8)
            result = t.add(result, _left(t.scale(_right(byte, 7), 255) if choice & 8 else byte, 8 * place))
        return result

    return _concrete_only(op, run, slice(2, 3), 32)


@instruction("lop3", type="b32")
def three_way_logic(op: Decoded) -> Effect:
    def run(a: Value, b: Value, c: Value, table: int) -> Value:
        result: Value = 0
        for row in range(8):
            if table >> row & 1:
                x, y, z = (v if row & bit else t.sub(-1, v) for v, bit in ((a, 4), (b, 2), (c, 1)))
                result = t.add(result, t.bit_and(t.bit_and(x, y, 32), z, 32))
        return result

    return _concrete_only(op, run, slice(3, 4), 32)


@instruction("popc", "clz", "brev", "bfind", shift="shiftamt", type=INTEGER)
def count_bits(op: Decoded) -> Effect:
    bits = op.bits()

    def run(a: int) -> int:
        a &= (1 << bits) - 1
        if op.name == "bfind":
            length = (a ^ ((1 << bits) - 1) if op["type"][0] == "s" and a >> (bits - 1) else a).bit_length()
            return bits - length if op["shift"] and length else length - 1
        if op.name == "brev":
            return int(f"{a:0{bits}b}"[::-1], 2)
        return a.bit_count() if op.name == "popc" else bits - a.bit_length()

    if op.name in ("popc", "clz"):
        unknown = uninterpreted(op.instruction.opcode, bits, most=bits)

        def count(a: Value) -> Value:
            if is_concrete(a):
                return each_thread(run, a)
            votes = bits_set(a) if op.name == "popc" and bits == 32 else None
            return unknown(a) if votes is None else votes

        return op.compute(count)
    return _concrete_only(op, run, slice(0, 1), bits if op.name == "brev" else 32)


@instruction("bmsk", mode="clamp|wrap", type="b32")
def bit_mask(op: Decoded) -> Effect:
    def run(position: int, length: int) -> int:
        position, length = (n & 31 if op["mode"] == "wrap" else min(n & 0xFFFFFFFF, 32) for n in (position, length))
        return ((1 << length) - 1) << position

    return _concrete_only(op, run, slice(0, 2), 32)


@instruction("szext", mode="clamp|wrap", type="[su]32")
def extend(op: Decoded) -> Effect:
    def run(a: Value, length: int) -> Value:
        length = length & 31 if op["mode"] == "wrap" else min(length & 0xFFFFFFFF, 32)
        return reader(op["type"], length)(a) if length else 0

    return _concrete_only(op, run, slice(1, 2), 32)
