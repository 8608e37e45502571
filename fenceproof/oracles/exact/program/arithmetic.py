"""Instructions that only compute registers. Integer ones are exact; the others give a value that we do not know."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from fenceproof.oracles.exact.program.values import Value, apply, both, either, negate, resize, select

_REGISTER_ONLY = frozenset((
    "abs", "add", "addc", "and", "bfe", "bfi", "bfind", "bmsk", "brev", "clz", "cnot", "copysign", "cos",
    "createpolicy", "cvt", "div", "dp2a", "dp4a", "ex2", "fma", "fns", "lg2", "lop3", "mad", "mad24", "madc", "max",
    "min", "mov", "mul", "mul24", "neg", "not", "or", "popc", "prmt", "rcp", "rem", "rsqrt", "sad", "selp", "set",
    "setp", "shf", "shl", "shr", "sin", "slct", "sqrt", "sub", "subc", "szext", "tanh", "testp", "xor",
))  # fmt: skip
_MODIFIER = re.compile(
    r"(?:[bsuf]|bf|tf)(?:8|16|32|64|128)(?:x2)?|pred|[su][24]|u?e\dm\d(?:x[24])?"
    r"|r[nzmp]i?|rna|rs|ftz|sat|satfinite|relu|approx|full|oob|NaN|xorsign|abs|pack|lo|hi|wide|cc"
    r"|(?:eq|ne|lt|le|gt|ge)u?|ls|hs|num|nan|and|or|xor|finite|infinite|number|notanumber|normal|subnormal"
    r"|l|r|clamp|wrap|shiftamt|f4e|b4e|rc8|ecl|ecr|rc16|fractional|range|cvt|L2|L2::evict_\w+"
)
_LOGIC = {"and": "bvand", "or": "bvor", "xor": "bvxor"}
_PLAIN = {"add": "bvadd", "sub": "bvsub", **_LOGIC}


@dataclass(frozen=True, slots=True)
class Computation:
    inputs: tuple[int, ...]  # the width of each source operand
    bits: int
    function: Callable[..., Value | Sequence[Value]]
    signed: bool = False  # how the result fills a wider register
    divides: bool = False  # the result is unspecified if the second source is 0


def only_computes(opcode: str) -> bool:
    name, *modifiers = opcode.split(".")
    return name in _REGISTER_ONLY and all(map(_MODIFIER.fullmatch, modifiers))


@cache
def type_bits(name: str) -> int | None:
    match = re.fullmatch(r"(?:[bsuf]|bf|tf)(8|16|32|64|128)(x2)?", name)
    return 1 if name == "pred" else int(match[1]) * (2 if match[2] else 1) if match else None


def less(a: Value, b: Value, bits: int, is_signed: bool) -> Value:
    return apply("bvslt" if is_signed else "bvult", a, b, bits)


def extreme(name: str, a: Value, b: Value, bits: int, is_signed: bool) -> Value:
    return select(less(a, b, bits, is_signed), *((a, b) if name == "min" else (b, a)), bits)


def field(value: Value, bits: int, start: int, width: int) -> Value:
    return resize(apply("bvlshr", value, start, bits), bits, width)


def pack(items: Sequence[Value], width: int) -> Value:
    bits = width * len(items)
    whole: Value = 0
    for index, item in enumerate(items):
        whole = apply("bvor", whole, apply("bvshl", resize(item, width, bits), index * width, bits), bits)
    return whole


@cache
def computation(opcode: str) -> Computation | None:
    """None if the result is not computed."""
    name, *modifiers = opcode.split(".")
    types = [modifier for modifier in modifiers if re.fullmatch(r"[bsu](8|16|32|64)|pred", modifier)]
    flags = [modifier for modifier in modifiers if modifier not in types]
    if name in ("mov", "selp") and len(modifiers) == 1 and (bits := type_bits(modifiers[0])):
        if name == "mov":
            return Computation((bits,), bits, lambda a: a)
        return Computation((bits, bits, 1), bits, lambda a, b, test: select(test, a, b, bits))
    if not types:
        return None
    width, is_signed = type_bits(types[-1]) or 0, types[-1][0] == "s"
    if name == "cvt" and len(types) == 2 and not flags:
        to = type_bits(types[0]) or 0
        return Computation((width,), to, lambda a: resize(a, width, to, is_signed), types[0][0] == "s")
    if len(types) != 1:
        return None
    if name == "setp" and flags:
        return _comparison(flags, width, is_signed)
    if name in ("mul", "mad") and flags in (["lo"], ["hi"], ["wide"]):
        return _product(name, flags[0], width, is_signed)
    if name in ("add", "sub") and flags == ["sat"] and types[0][0] in "su":
        return _saturating(name, width, is_signed)
    return None if flags not in ([], ["cc"]) else _simple(name, width, is_signed)


def _simple(name: str, bits: int, is_signed: bool) -> Computation | None:
    ones = (1 << bits) - 1

    def shift(op: str, a: Value, amount: Value) -> Value:
        return apply(op, a, resize(extreme("min", amount, bits, 32, False), 32, bits), bits)

    def position(operand: Value) -> Value:
        """PTX allows 0 to 255. Beyond that, high bits are dropped for 32-bit fields, as in the interpreter."""
        return apply("bvand", operand, 255, 32) if bits == 32 else operand

    def extract(a: Value, start: Value, length: Value) -> Value:
        kept = apply("bvxor", shift("bvshl", ones, position(length)), ones, bits)
        return apply("bvand", shift("bvlshr", a, position(start)), kept, bits)

    def insert(a: Value, into: Value, start: Value, length: Value) -> Value:
        start = position(start)
        changed = apply(
            "bvand",
            apply("bvxor", shift("bvshl", a, start), into, bits),
            shift("bvshl", extract(ones, 0, length), start),
            bits,
        )
        return apply("bvxor", into, changed, bits)

    binary = {**_PLAIN, "div": "bvsdiv" if is_signed else "bvudiv", "rem": "bvsrem" if is_signed else "bvurem"}
    if name in binary:
        return Computation((bits, bits), bits, lambda a, b: apply(binary[name], a, b, bits), divides=name not in _PLAIN)
    known: dict[str, tuple[tuple[int, ...], Callable[..., Value]]] = {
        "min": ((bits, bits), lambda a, b: extreme(name, a, b, bits, is_signed)),
        "max": ((bits, bits), lambda a, b: extreme(name, a, b, bits, is_signed)),
        "not": ((bits,), lambda a: apply("bvxor", a, ones, bits)),
        "cnot": ((bits,), lambda a: select(apply("=", a, 0, bits), 1, 0, bits)),
        "neg": ((bits,), lambda a: apply("bvsub", 0, a, bits)),
        "abs": ((bits,), lambda a: select(less(a, 0, bits, True), apply("bvsub", 0, a, bits), a, bits)),
        "shl": ((bits, 32), lambda a, amount: shift("bvshl", a, amount)),
        "shr": ((bits, 32), lambda a, amount: shift("bvashr" if is_signed else "bvlshr", a, amount)),
        "bfi": ((bits, bits, 32, 32), insert),
    }
    if not is_signed:
        known["bfe"] = ((bits, 32, 32), extract)
    return Computation(known[name][0], bits, known[name][1]) if name in known else None


def _saturating(name: str, bits: int, is_signed: bool) -> Computation:
    wide = 2 * bits
    least, most = (-(1 << bits - 1) % (1 << wide), (1 << bits - 1) - 1) if is_signed else (0, (1 << bits) - 1)

    def clamp(a: Value, b: Value) -> Value:
        exact = apply(_PLAIN[name], resize(a, bits, wide, is_signed), resize(b, bits, wide, is_signed), wide)
        return resize(extreme("min", extreme("max", exact, least, wide, True), most, wide, True), wide, bits)

    return Computation((bits, bits), bits, clamp)


def _product(name: str, part: str, bits: int, is_signed: bool) -> Computation:
    width = 2 * bits if part == "wide" else bits

    def multiply(a: Value, b: Value, addend: Value = 0) -> Value:
        if part == "lo":
            product = apply("bvmul", a, b, bits)
        else:
            product = apply(
                "bvmul", resize(a, bits, 2 * bits, is_signed), resize(b, bits, 2 * bits, is_signed), 2 * bits
            )
        return apply("bvadd", field(product, 2 * bits, bits, bits) if part == "hi" else product, addend, width)

    return Computation((bits, bits, width) if name == "mad" else (bits, bits), width, multiply)


def _comparison(flags: Sequence[str], bits: int, is_signed: bool) -> Computation | None:
    relation = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(flags[0], flags[0])
    if relation not in ("eq", "ne", "lt", "le", "gt", "ge") or any(flag not in _LOGIC for flag in flags[1:]):
        return None

    def compare(a: Value, b: Value, *other: Value) -> list[Value]:
        if relation in ("eq", "ne"):
            truth = apply("=", a, b, bits)
        else:
            truth = less(*((a, b) if relation in ("lt", "ge") else (b, a)), bits, is_signed and relation == flags[0])
        results = [negate(truth), truth] if relation in ("ne", "ge", "le") else [truth, negate(truth)]
        return [apply(_LOGIC[flags[1]], result, other[0], 1) for result in results] if other else results

    return Computation((bits, bits, 1)[: len(flags) + 1], 1, compare)


def atomic_result(name: str, type_name: str, old: Value, operands: Sequence[Value], bits: int) -> Value | None:
    """What an atomic operation stores, or None if that is not computed."""
    first = operands[0]
    if name == "exch":
        return first
    if name == "cas":
        return old if first == operands[1] else select(apply("=", old, first, bits), operands[1], old, bits)
    if type_name[0] not in "bsu" or type_name.startswith("bf"):
        return None
    if name == "inc":
        return select(less(old, first, bits, False), apply("bvadd", old, 1, bits), 0, bits)
    if name == "dec":
        restarts = either(apply("=", old, 0, bits), less(first, old, bits, False))
        return select(restarts, first, apply("bvsub", old, 1, bits), bits)
    if name in ("min", "max"):
        return extreme(name, old, first, bits, type_name[0] == "s")
    return apply(_PLAIN[name], old, first, bits)


def shuffle_source(mode: str, lane: int, offset: int, limits: int) -> tuple[int, bool]:
    """The lane that `shfl` reads, and whether it was in range."""
    offset, segment = offset & 31, limits >> 8 & 31
    last = lane & segment | limits & 31 & ~segment
    source = {"up": lane - offset, "down": lane + offset, "bfly": lane ^ offset}.get(
        mode, lane & segment | offset & ~segment
    )
    in_range = source >= last if mode == "up" else source <= last
    return source if in_range else lane, in_range


def vote_result(mode: str, votes: Sequence[tuple[int, Value, Value]]) -> Value:
    """`votes` has, for each lane, its number, whether it takes part, and its predicate."""
    ballot: Value = 0
    anyone: Value = 0
    everyone: Value = 1
    for lane, present, vote in votes:
        if mode == "ballot":
            ballot = apply("bvor", ballot, select(both(present, vote), 1 << lane, 0, 32), 32)
        else:
            anyone, everyone = either(anyone, both(present, vote)), both(everyone, either(negate(present), vote))
    return {"ballot": ballot, "any": anyone, "all": everyone}.get(mode, either(everyone, negate(anyone)))
