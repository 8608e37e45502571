"""Comparisons and selections. Floats are compared exactly, by their bits, since they can decide who synchronizes."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from fenceproof.isa.bits import logic, truth
from fenceproof.isa.effects import Compute, Effect
from fenceproof.isa.integer import reader
from fenceproof.isa.table import FLOAT, INTEGER, Decoded, instruction, items
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Value, span

Test = Callable[[Value, Value], Value]

_TESTS: dict[str, Test] = {
    "eq": t.equal,
    "ne": lambda a, b: t.negate(t.equal(a, b)),
    "lt": t.less,
    "le": lambda a, b: t.at_least(b, a),
    "gt": lambda a, b: t.less(b, a),
    "ge": t.at_least,
}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_FRACTION_BITS = {"f16": 10, "bf16": 7, "f32": 23, "f64": 52}
_INTEGER_TESTS = "eq|ne|lt|le|gt|ge|lo|ls|hi|hs"


def _difference(name: str, type_name: str, bits: int) -> Test:
    number = reader("u" if name in _UNSIGNED else type_name, bits)
    if name not in ("eq", "ne"):
        return lambda a, b: t.sub(number(a), number(b))

    def modular(a: Value, b: Value) -> Value:
        plain = t.sub(a, b)
        low, high = span(plain)
        return plain if -(1 << bits) < low and high < 1 << bits else t.sub(t.signed(a, bits), t.signed(b, bits))

    return modular


def _float_test(name: str, type_name: str, bits: int, flush: bool) -> Test:
    fraction, sign = 1 << _FRACTION_BITS[type_name], 1 << (bits - 1)

    def rank(a: Value) -> tuple[Value, Value]:
        size = t.mod(a, sign)
        kept = t.when(t.at_least(size, fraction), size) if flush else size
        return t.select(t.less(t.signed(a, bits), 0), t.scale(kept, -1), kept), t.less(sign - fraction, size)

    def test(a: Value, b: Value) -> Value:
        if name in ("eq", "neu") and b == 0:
            # The usual case gets the simplest term.
            is_zero = t.less(t.mod(a, sign), fraction if flush else 1)
            return is_zero if name == "eq" else t.negate(is_zero)
        (x, x_is_nan), (y, y_is_nan) = rank(a), rank(b)
        unordered = t.either(x_is_nan, y_is_nan)
        if name in ("nan", "num"):
            return unordered if name == "nan" else t.negate(unordered)
        holds = _TESTS[name[:2]](x, y)
        return t.either(unordered, holds) if name.endswith("u") else t.both(t.negate(unordered), holds)

    return test


def _set_predicates(op: Decoded, test: Test) -> Effect:
    join, paired = logic(op["join"] or "and", 1), len(items(op.operands[0])) == 2
    if not op["join"] and not paired:
        return op.compute(test)

    def run(a: Value, b: Value, c: Value = 1) -> Value | tuple[Value, ...]:
        holds = test(a, b)
        return (join(holds, truth(c)), join(t.negate(holds), truth(c))) if paired else join(holds, truth(c))

    return op.compute(run)


@instruction("setp", test=_INTEGER_TESTS, join="and|or|xor", type=INTEGER)
def compare_integers(op: Decoded) -> Effect:
    difference = _difference(op["test"], op["type"], op.bits())
    test = _TESTS[_UNSIGNED.get(op["test"], op["test"])]
    effect = _set_predicates(op, lambda a, b: test(difference(a, b), 0))
    return replace(effect, compares=difference) if isinstance(effect, Compute) else effect


@instruction("setp", test="(eq|ne|lt|le|gt|ge)u?|num|nan", join="and|or|xor", flush="ftz", type="b?f16|f32|f64")
def compare_floats(op: Decoded) -> Effect:
    return _set_predicates(op, _float_test(op["test"], op["type"], op.bits(), bool(op["flush"])))


@instruction("set", test=_INTEGER_TESTS, join="and|or|xor", result="[su]32|f32", type=INTEGER)
def set_register(op: Decoded) -> Effect:
    difference = _difference(op["test"], op["type"], op.bits())
    test, join = _TESTS[_UNSIGNED.get(op["test"], op["test"])], logic(op["join"] or "and", 1)
    true = 0x3F800000 if op["result"] == "f32" else -1
    return op.compute(lambda a, b, c=1: t.scale(join(test(difference(a, b), 0), truth(c)), true))


@instruction("selp", type=f"{INTEGER}|{FLOAT}")
def select(op: Decoded) -> Effect:
    bits = op.bits()
    return op.compute(lambda a, b, p: t.congruent(t.select(truth(p), a, b), bits), adds=(0, 1))


@instruction("slct", type=f"{INTEGER}|f32|f64", chooser="s32")
def select_by_sign(op: Decoded) -> Effect:
    bits = op.bits()
    return op.compute(lambda a, b, c: t.congruent(t.select(t.at_least(t.signed(c, 32)), a, b), bits), adds=(0, 1))
