"""Integers that pass through floating point and come back, as in `int size = fminf(n - start, 64)`.

Rounding never reverses an order, and leaves small integers as they are. So a small result is that of the integers.
"""

from __future__ import annotations

import re

from fenceproof.isa.rational import as_integer
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Term, Value

_EXACT = 1 << 24  # up to which both formats hold every integer
_TO_INTEGER = re.compile(r"cvt\.r[nzmp]i(?:\.ftz)?\.([su])32\.(f32|f64)")
_FROM_INTEGER = re.compile(r"cvt\.r[nzmp](?:\.ftz)?\.(f32|f64)\.([su])(32|64)")
_CHOICE = re.compile(r"(min|max)(?:\.ftz)?\.(f32|f64)")


def _before_rounding(value: Value, type_name: str) -> Value | None:
    """The integer of which it is a rounding."""
    if isinstance(value, int):
        return as_integer(value, type_name)
    part, factor = value.parts[0] if len(value.parts) == 1 and not (value.const or value.lanes) else (None, 0)
    if part is None or factor != 1 or part.op != "opaque" or not isinstance(opcode := part.name[0], str):
        return None
    if (conversion := _FROM_INTEGER.fullmatch(opcode)) and conversion[1] == type_name:
        return (t.signed if conversion[2] == "s" else t.unsigned)(part.args[0], int(conversion[3]))
    if (choice := _CHOICE.fullmatch(opcode)) and choice[2] == type_name and len(part.args) == 2:
        a, b = (_before_rounding(operand, type_name) for operand in part.args)
        if a is not None and b is not None:
            return t.select(t.less(a, b), *((a, b) if choice[1] == "min" else (b, a)))
    return None


def through_floats(opcode: str, operand: Value, unknown: Value) -> Value:
    """The result of a conversion, which is `unknown` where it may have been rounded."""
    conversion = _TO_INTEGER.fullmatch(opcode)
    if not (conversion and isinstance(operand, Term)) or (whole := _before_rounding(operand, conversion[2])) is None:
        return unknown
    is_exact = t.both(t.at_least(whole, -_EXACT if conversion[1] == "s" else 0), t.at_least(_EXACT, whole))
    return t.select(is_exact, whole, unknown)
