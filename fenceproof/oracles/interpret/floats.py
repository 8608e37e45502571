"""Enough floating point for comparisons and simple arithmetic. Results round to nearest, whatever the mode."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence

from fenceproof.oracles.interpret.integers import COMPARISONS, Function, ones

FORMATS = {"f16": ("<e", 2), "f32": ("<f", 4), "f64": ("<d", 8)}
FLOAT_TYPES = (*FORMATS, "bf16")
TO_INTEGER: dict[str, Callable[[float], int]] = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}


def decode(bits: int, type: str) -> float:
    if type == "bf16":
        return decode((bits & 0xFFFF) << 16, "f32")
    form, size = FORMATS[type]
    return float(struct.unpack(form, (bits & ones(8 * size)).to_bytes(size, "little"))[0])


def encode(number: float, type: str) -> int:
    if type == "bf16":
        single = encode(number, "f32")
        return 0x7FFF if math.isnan(number) else (single + 0x7FFF + (single >> 16 & 1)) >> 16
    form, size = FORMATS[type]
    if math.isnan(number):
        return ones(8 * size - 1)
    try:
        return int.from_bytes(struct.pack(form, number), "little")
    except OverflowError:
        return encode(math.copysign(math.inf, number), type)


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _extreme(pick: Callable[[list[float]], float]) -> Callable[..., float]:
    return lambda *numbers: pick([x for x in numbers if not math.isnan(x)] or [math.nan])


ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "fma": lambda a, b, c: a * b + c,
    "mad": lambda a, b, c: a * b + c,
    "neg": operator.neg,
    "abs": abs,
    "min": _extreme(min),
    "max": _extreme(max),
    "copysign": lambda a, b: math.copysign(b, a),
    "rcp": lambda a: _divide(1.0, a),
    "sqrt": math.sqrt,
    "rsqrt": lambda a: _divide(1.0, math.sqrt(a)),
    "ex2": lambda a: math.pow(2.0, a),
    "lg2": lambda a: math.log2(a) if a else -math.inf,
    "sin": math.sin,
    "cos": math.cos,
    "tanh": math.tanh,
}


def float_function(name: str, type: str) -> Function | None:
    arithmetic = ARITHMETIC.get(name)
    if arithmetic is None:
        return None

    def compute(*operands: int) -> int:
        try:
            return encode(arithmetic(*(decode(operand, type) for operand in operands)), type)
        except OverflowError:
            return encode(math.inf, type)
        except ValueError:
            return encode(math.nan, type)

    return compute


def float_comparison(modifiers: Sequence[str], type: str) -> Function:
    test = modifiers[0]
    if_unordered = test == "nan" or (len(test) == 3 and test.endswith("u"))
    ordered = COMPARISONS.get(test[:2], lambda a, b: test == "num")
    smallest = 2.0**-126 if "ftz" in modifiers and type == "f32" else 0.0

    def compare(*operands: int) -> int:
        a, b = (0.0 if abs(x) < smallest else x for x in (decode(operand, type) for operand in operands))
        return int(if_unordered if math.isnan(a) or math.isnan(b) else ordered(a, b))

    return compare
