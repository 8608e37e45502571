"""Instructions that touch registers only. One that we do not compute gives 0."""

from __future__ import annotations

import math
from functools import partial

from fenceproof.oracles.interpret import floats, integers
from fenceproof.oracles.interpret.integers import Function, ones, reader
from fenceproof.oracles.interpret.memory import RANK_SHIFT, WINDOW_BITS, WINDOWS
from fenceproof.oracles.interpret.program import CARRY, Op, Text, assign, decodes
from fenceproof.oracles.interpret.state import Warp
from fenceproof.ptx.forms import has_result
from fenceproof.ptx.syntax import Address, Register, Vector

IGNORED = ("nanosleep", "prefetch", "prefetchu", "pmevent", "applypriority", "fence.proxy.alias")


def zeroes(text: Text) -> Op:
    results = text.registers(text.operands[0]) if has_result(text.instruction) else []

    def compute(warp: Warp, lanes: int) -> None:
        for register in results:
            warp.set(register, 0, lanes)

    return Op(compute=compute)


def _sources(text: Text, type: str = "") -> list[int]:
    return [text.register(operand, type) for operand in text.operands[1:]]


def _simple(text: Text, function: Function, type: str = "") -> Op:
    return assign([(text.register(text.operands[0]), function)], _sources(text, type))


@decodes(*IGNORED, "griddepcontrol", "cp.async.bulk.prefetch", "cp.async.bulk.prefetch.tensor")
def nothing(text: Text) -> Op:
    return assign([], [])


@decodes("tex", "tld4", "txq")
def texture(text: Text) -> Op:
    return zeroes(text)


@decodes("")
def arithmetic(text: Text) -> Op:
    if any(isinstance(operand, Address) for operand in text.operands) or text.has("sync"):
        raise text.unknown()
    if not text.types or any(isinstance(operand, Vector) for operand in text.operands):
        return zeroes(text)
    type, bits = text.types[-1], text.bits()
    signed, function = type[0] == "s", None
    if text.has("cc") or text.name in ("addc", "subc", "madc"):
        return _with_carry(text, bits, signed)
    if "f" in type and text.name not in ("mov", "selp"):
        function = floats.float_function(text.name, type) if type in floats.FLOAT_TYPES else None
    elif "x" not in type or text.name in ("mov", "selp"):
        function = integers.integer_function(text.name, text.modifiers, bits, signed)
    if function and type == "pred":
        function = _negating(text, function)
    return _simple(text, function, type) if function else zeroes(text)


def _negating(text: Text, function: Function) -> Function:
    flips = [int(isinstance(operand, Register) and operand.negated) for operand in text.operands[1:]]
    return (lambda *values: function(*(v ^ f for v, f in zip(values, flips, strict=True)))) if any(flips) else function


def _with_carry(text: Text, bits: int, signed: bool) -> Op:
    total = integers.unwrapped(text.name, text.modifiers, bits, signed)
    if total is None:
        raise text.unknown()
    results: list[tuple[int, Function]] = [(text.register(text.operands[0]), lambda *x: total(*x) & ones(bits))]
    if text.has("cc"):
        results.append((CARRY, lambda *x: total(*x) >> bits & 1))
    return assign(results, _sources(text) + [CARRY] * text.name.endswith("c"))


@decodes("mov")
def move(text: Text) -> Op:
    result, source = text.operands
    if not isinstance(result, Vector) and not isinstance(source, Vector):
        return arithmetic(text)
    results, sources = text.registers(result), text.registers(source)
    if len(results) == len(sources):
        return assign([(r, partial(lambda i, *x: x[i], i)) for i, r in enumerate(results)], sources)
    width = text.bits() // max(len(results), len(sources))
    if isinstance(source, Vector):
        return assign([(results[0], lambda *x: sum((v & ones(width)) << width * i for i, v in enumerate(x)))], sources)
    return assign([(r, partial(_field, width * i, width)) for i, r in enumerate(results)], sources)


def _field(start: int, width: int, value: int) -> int:
    return value >> start & ones(width)


def _test(text: Text) -> Function:
    """The comparison of `set` and `setp`, before it is combined with a predicate."""
    type = text.types[-1]
    if type in floats.FLOAT_TYPES:
        return floats.float_comparison(text.modifiers, type)
    if "x" in type:
        return lambda a, b: 0
    holds = integers.COMPARISONS[text.modifiers[0]]
    number = reader(text.bits(), type[0] == "s" and text.modifiers[0] not in ("lo", "ls", "hi", "hs"))
    return lambda a, b: int(holds(number(a), number(b)))


@decodes("setp", "set")
def compare(text: Text) -> Op:
    test, last = _test(text), text.operands[-1]
    combine = next((integers.LOGIC[m] for m in text.modifiers if m in integers.LOGIC), None)
    flip = int(isinstance(last, Register) and last.negated)
    true = 1
    if text.name == "set":
        true = floats.encode(1.0, text.types[0]) if text.types[0] in floats.FLOAT_TYPES else ones(text.bits(0))

    def outcome(inverted: int, a: int, b: int, c: int = 0) -> int:
        return true * (combine(test(a, b) ^ inverted, c & 1 ^ flip) if combine else test(a, b) ^ inverted)

    results = text.registers(text.operands[0])
    functions = [test] if true == 1 and not combine and len(results) == 1 else [partial(outcome, i) for i in (0, 1)]
    sources = [text.register(operand, text.types[-1] if i < 2 else "") for i, operand in enumerate(text.operands[1:])]
    return assign(list(zip(results, functions, strict=False)), sources)


@decodes("slct")
def select(text: Text) -> Op:
    number = partial(floats.decode, type="f32") if text.types[-1] == "f32" else reader(32, True)
    return _simple(text, lambda a, b, c: (a if number(c) >= 0 else b) & ones(text.bits(0)))


@decodes("cvt")
def convert(text: Text) -> Op:
    if len(text.types) != 2 or len(text.operands) != 2 or any("x" in t or t[0] == "t" for t in text.types):
        return zeroes(text)
    (to, source), signed = text.types, text.types[0][0] == "s"
    from_float = source in floats.FLOAT_TYPES
    number = partial(floats.decode, type=source) if from_float else reader(text.bits(1), source[0] == "s")
    whole = next((floats.TO_INTEGER[m] for m in text.modifiers if m in floats.TO_INTEGER), None)
    bits, saturates = text.bits(0), from_float or text.has("sat")
    narrow, register = reader(bits, signed), ones(max(bits, text.width(text.operands[0])))

    def function(operand: int) -> int:
        value = number(operand)
        if whole and math.isfinite(value):
            value = whole(value)
        if to in floats.FLOAT_TYPES:
            return floats.encode(min(max(0.0, value), 1.0) if text.has("sat") else value, to)
        if saturates:
            value = 0 if value != value else integers.clamp(int(max(-(2**64), min(2**64, value))), bits, signed)
        return narrow(int(value)) & register

    return _simple(text, function, source)


def _window(text: Text) -> int:
    return WINDOWS.get(text.spaces[0].partition("::")[0], 0)


@decodes("cvta")
def convert_address(text: Text) -> Op:
    window, mask = _window(text), ones(text.bits())
    if not window:
        return _simple(text, lambda a: a & mask)
    base = 0 if text.has("to") else window << WINDOW_BITS
    return _simple(text, lambda a: (base | a & ones(32)) & mask)


@decodes("isspacep")
def is_in_space(text: Text) -> Op:
    window = _window(text)
    return _simple(text, lambda a: int(a >> WINDOW_BITS == window if window else a >> WINDOW_BITS > len(WINDOWS)))


@decodes("mapa")
def map_address(text: Text) -> Op:
    field = 0xFF << RANK_SHIFT
    return _simple(text, lambda a, rank: a & ~field | min(rank & ones(32), 0xFF) << RANK_SHIFT)


@decodes("getctarank")
def rank_of(text: Text) -> Op:
    return _simple(text, lambda a: a >> RANK_SHIFT & 0xFF)


@decodes("activemask")
def active_mask(text: Text) -> Op:
    result = text.register(text.operands[0])
    return Op(compute=lambda warp, lanes: warp.set(result, lanes, lanes))
