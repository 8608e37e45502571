"""Floating point on known operands, as in `threadIdx.x < blockDim.x / 32.f`, where nothing has to be rounded.

Such a result is the same in every rounding mode, and whether or not ptxas fuses the instruction with the next.
"""

from __future__ import annotations

import math
import operator
import re
import struct
from collections.abc import Callable
from fractions import Fraction
from functools import cache

_FORMATS = {"f32": ("<f", 4), "f64": ("<d", 8)}
_LEAST, _MOST = Fraction(1, 1 << 100), 1 << 100  # far from where `.ftz` or an overflow could matter
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_TO_INTEGER: dict[str, Callable[[Fraction], int]] = {
    "rni": round,
    "rzi": math.trunc,
    "rmi": math.floor,
    "rpi": math.ceil,
}
_NUMBER = r"(f32|f64|[su]32|[su]64)"
_OPERATION = re.compile(r"(add|sub|mul|div)(?:\.r[nzmp])?(?:\.ftz)?\.(f32|f64)")
_CONVERSION = re.compile(rf"cvt(?:\.(r[nzmp]i?))?(?:\.ftz)?\.{_NUMBER}\.{_NUMBER}")


def _read(bits: int, type_name: str) -> Fraction | None:
    width = int(type_name[1:])
    bits %= 1 << width
    if type_name not in _FORMATS:
        return Fraction(bits - (bits >> width - 1 << width) * (type_name[0] == "s"))
    form, size = _FORMATS[type_name]
    (number,) = struct.unpack(form, bits.to_bytes(size, "little"))
    return Fraction(number) if not bits or _LEAST < abs(number) < _MOST else None


def _write(number: Fraction, type_name: str) -> int | None:
    if type_name not in _FORMATS:
        bits = int(number) % (1 << int(type_name[1:]))
    elif abs(number) < _MOST:
        bits = int.from_bytes(struct.pack(_FORMATS[type_name][0], number), "little")
    else:
        return None
    return bits if _read(bits, type_name) == number else None


def as_integer(bits: int, type_name: str) -> int | None:
    number = _read(bits, type_name)
    return int(number) if number is not None and number.denominator == 1 else None


@cache
def on_numbers(opcode: str) -> Callable[..., int | None] | None:
    """From the bits of the operands to those of the result, or to None if that is not exact."""
    if operation := _OPERATION.fullmatch(opcode):
        name, type_name = operation.groups()

        def calculate(a: int, b: int) -> int | None:
            x, y = _read(a, type_name), _read(b, type_name)
            if x is None or y is None or (name == "div" and not y):
                return None
            result = _ARITHMETIC[name](x, y)
            has_plain_sign = result or (name in ("mul", "div") and min(x, y) >= 0)  # a zero may be negative
            return _write(result, type_name) if has_plain_sign else None

        return cache(calculate)
    if conversion := _CONVERSION.fullmatch(opcode):
        mode, target, source = conversion.groups()

        def convert(a: int) -> int | None:
            if (x := _read(a, source)) is None:
                return None
            result = Fraction(_TO_INTEGER[mode](x)) if mode in _TO_INTEGER else x
            return _write(result, target) if result or x >= 0 or target not in _FORMATS else None

        return cache(convert)
    return None
