"""Literals and constant expressions. Integers have 64 bits and are signed unless marked or too large."""

from __future__ import annotations

import operator
import re
import struct
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from fenceproof.ptx.syntax import Immediate
from fenceproof.ptx.text import Malformed, excerpt

if TYPE_CHECKING:
    import pyparsing as pp

_INTEGER = r"(?:0[xX][0-9a-fA-F]{1,32}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9][0-9]{0,19})U?"
_FLOAT_BITS = r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}"
_DECIMAL_FLOAT = r"(?:[0-9]++\.[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?|[0-9]++[eE][-+]?[0-9]++"
_LITERAL = re.compile(rf"(-?)(?:({_INTEGER})|({_FLOAT_BITS}))")
_MAX_PARENTHESES = 32
_MAX_EXPRESSION = 1000  # characters
_MASK = (1 << 64) - 1

_PRECEDENCE = {
    symbol: level
    for level, symbols in enumerate(["||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %"])
    for symbol in symbols.split()
}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "&": operator.and_, "|": operator.or_, "^": operator.xor,
}  # fmt: skip
_TESTS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq, "!=": operator.ne, "<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge,
    "&&": lambda a, b: bool(a and b), "||": lambda a, b: bool(a or b),
}  # fmt: skip


class _Number(NamedTuple):
    value: Any  # an int or a float
    unsigned: bool = False


@lru_cache(maxsize=1 << 14)
def constant(text: str) -> Immediate:
    if match := _LITERAL.fullmatch(text):
        sign, integer, bits = match.groups()
        if integer:
            return Immediate(-_integer(integer) if sign else _integer(integer))
        width = 4 * (len(bits) - 2)
        return Immediate(int(bits[2:], 16) ^ (bool(sign) << width - 1), width)
    value = float(text) if re.fullmatch(f"-?(?:{_DECIMAL_FLOAT})", text) else _evaluate(text)  # which loads pyparsing
    return (
        Immediate(struct.unpack("<Q", struct.pack("<d", value))[0], 64)
        if isinstance(value, float)
        else Immediate(value)
    )


def integer_constant(text: str) -> int:
    found = constant(text.strip())
    if found.float_bits:
        raise Malformed(f"expected an integer, found {excerpt(text)}")
    return found.value


def as_float(bits: int, width: int) -> float:
    return float(struct.unpack("<f" if width == 32 else "<d", bits.to_bytes(width // 8, "little"))[0])


def _integer(literal: str) -> int:
    digits = literal.removesuffix("U")
    return int(digits, 8) if digits[0] == "0" and digits.isdigit() else int(digits, 0)


def _wrap(value: int, unsigned: bool) -> _Number:
    value &= _MASK
    return _Number(value if unsigned or value < 1 << 63 else value - (1 << 64), unsigned)


def _unary(symbol: str, a: _Number) -> _Number:
    if symbol in "+-":
        value = -a.value if symbol == "-" else a.value
        return _Number(value) if isinstance(value, float) else _wrap(value, a.unsigned)
    if symbol == "!":
        return _Number(int(not a.value))
    return _wrap(~a.value, True) if symbol == "~" else _wrap(a.value, "u" in symbol)


def _binary(symbol: str, a: _Number, b: _Number) -> _Number:
    if symbol in ("<<", ">>"):
        amount = min(b.value & _MASK, 64)
        return _wrap(a.value << amount if symbol == "<<" else a.value >> amount, a.unsigned)
    if isinstance(a.value, float) or isinstance(b.value, float):
        result = (_ARITHMETIC | _TESTS | {"/": operator.truediv})[symbol](a.value, b.value)
        return _Number(int(result) if symbol in _TESTS else result)
    unsigned = a.unsigned or b.unsigned or symbol == "%"
    x, y = _wrap(a.value, unsigned).value, _wrap(b.value, unsigned).value
    if symbol in _TESTS:
        return _Number(int(_TESTS[symbol](x, y)))
    if symbol == "%":
        return _wrap(x % y, False)
    if symbol == "/":
        return _wrap(abs(x) // abs(y) * (-1 if (x < 0) != (y < 0) else 1), unsigned)
    return _wrap(_ARITHMETIC[symbol](x, y), unsigned)


def _fold_unary(found: pp.ParseResults) -> list[_Number]:
    *symbols, value = found
    for symbol in reversed(symbols):
        value = _unary(symbol, value)
    return [value]


def _fold_binary(found: pp.ParseResults) -> list[_Number]:
    items = list(found)
    while len(items) > 1:
        at = max(range(1, len(items), 2), key=lambda index: _PRECEDENCE[items[index]])
        items[at - 1 : at + 2] = [_binary(items[at], items[at - 1], items[at + 1])]
    return items


def _choose(found: pp.ParseResults) -> list[_Number]:
    return [found[0] if len(found) == 1 else found[1 if found[0].value else 2]]


@cache
def _expression() -> pp.ParserElement:
    import pyparsing as pp

    def token(pattern: str, value: Callable[[str], _Number]) -> pp.ParserElement:
        return pp.Regex(pattern).set_parse_action(lambda found: [value(found[0])])

    expression = pp.Forward()
    atom = (
        token(_FLOAT_BITS, lambda text: _Number(as_float(int(text[2:], 16), 4 * (len(text) - 2))))
        | token(_DECIMAL_FLOAT, lambda text: _Number(float(text)))
        | token(_INTEGER, lambda text: _wrap(_integer(text), text.endswith("U") or _integer(text) >= 1 << 63))
        | token("WARP_SZ", lambda _: _Number(32))
        | pp.Suppress("(") - expression - pp.Suppress(")")
    )
    term = (pp.ZeroOrMore(pp.Regex(r"[-+!~]|\(\s*\.[su]64\s*\)")) + atom).set_parse_action(_fold_unary)
    chain = (term + pp.ZeroOrMore(pp.one_of(list(_PRECEDENCE)) - term)).set_parse_action(_fold_binary)
    expression <<= (chain + pp.Opt(pp.Suppress("?") - expression - pp.Suppress(":") - expression)).set_parse_action(
        _choose
    )
    return expression


def _evaluate(text: str) -> Any:
    import pyparsing as pp

    if len(text) > _MAX_EXPRESSION:
        raise Malformed(f"the constant {excerpt(text)} is longer than the limit of {_MAX_EXPRESSION} characters")
    if max(accumulate((char == "(") - (char == ")") for char in text), default=0) > _MAX_PARENTHESES:
        raise Malformed(f"the constant {excerpt(text)} nests too deeply")
    try:
        return _expression().parse_string(text, parse_all=True)[0].value
    except ZeroDivisionError:
        raise Malformed(f"the constant {excerpt(text)} divides by zero") from None
    except RecursionError:
        raise Malformed(f"the constant {excerpt(text)} nests too deeply") from None
    except (pp.ParseBaseException, TypeError, KeyError):
        raise Malformed(f"cannot read the operand {excerpt(text)}") from None
