"""Integer instructions, as functions of Python integers. Operands may carry stray high bits; results carry none."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cache

Function = Callable[..., int]
WORD = 0xFFFFFFFF
COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge,
    "lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge,
}  # fmt: skip
LOGIC: dict[str, Function] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def ones(bits: int) -> int:
    return (1 << bits) - 1


def reader(bits: int, signed: bool) -> Callable[[int], int]:
    """From the bits of a register to the number that they stand for."""
    mask, sign = ones(bits), 1 << bits - 1
    return (lambda x: ((x & mask) ^ sign) - sign) if signed else (lambda x: x & mask)


def clamp(number: int, bits: int, signed: bool) -> int:
    low, high = (-(1 << bits - 1), ones(bits - 1)) if signed else (0, ones(bits))
    return max(low, min(high, number))


def unwrapped(name: str, modifiers: Sequence[str], bits: int, signed: bool) -> Function | None:
    """The additive instructions before they wrap, so that the carry can be read. `addc` and its kin take it last."""
    mask, number = ones(bits), reader(bits, signed)
    shift = bits if "hi" in modifiers else 0
    if name in ("add", "addc"):
        return lambda a, b, carry=0: (a & mask) + (b & mask) + carry
    if name in ("sub", "subc"):
        return lambda a, b, carry=1: (a & mask) + (~b & mask) + carry  # the flag is set if nothing was borrowed
    if name in ("mad", "madc"):
        return lambda a, b, c, carry=0: (number(a) * number(b) >> shift & mask) + (c & mask) + carry
    return None


@cache
def integer_function(name: str, modifiers: Sequence[str], bits: int, signed: bool) -> Function | None:
    """None for an instruction that we do not compute."""
    mask, number = ones(bits), reader(bits, signed)
    if name in ("mul", "mad", "mul24", "mad24"):
        return _product(name, modifiers, bits, signed)
    if name in ("add", "sub") and "sat" in modifiers:
        sign = 1 if name == "add" else -1
        return lambda a, b: clamp(number(a) + sign * number(b), bits, signed) & mask
    if name in ("min", "max"):
        pick, floor = min if name == "min" else max, 0 if "relu" in modifiers else -mask
        return lambda a, b: max(pick(number(a), number(b)), floor) & mask
    if name in ("div", "rem"):
        return lambda a, b: _divide(number(a), number(b))[name == "rem"] & mask
    limit = _clamped if "clamp" in modifiers else _wrapped
    if name == "shf":
        if "l" in modifiers:
            return lambda a, b, n: (b << 32 | a & WORD) << limit(n) >> 32 & WORD
        return lambda a, b, n: (b << 32 | a & WORD) >> limit(n) & WORD
    if name == "bmsk":
        return lambda start, count: ones(limit(count)) << limit(start) & WORD
    if name == "szext":
        return lambda a, n: reader(limit(n), signed)(a) & WORD if limit(n) else 0
    if name == "prmt":
        mode = next((PERMUTE_MODES[m] for m in modifiers if m in PERMUTE_MODES), None)
        return lambda a, b, c: _permute(b << 32 | a & WORD, mode[c & 3] if mode else c)
    if name == "bfind":
        return lambda a: _find_top(number(a), bits, "shiftamt" in modifiers)

    def field(operand: int) -> int:
        """PTX restricts a field's position and length to 0..255. Hopper masks larger ones only for 32-bit types."""
        return min(operand & WORD, 0xFF) if bits == 64 else operand & 0xFF

    plain: dict[str, Function] = {
        "mov": lambda a: a & mask,
        "add": lambda a, b: (a + b) & mask,
        "sub": lambda a, b: (a - b) & mask,
        "and": lambda a, b: a & b & mask,
        "or": lambda a, b: (a | b) & mask,
        "xor": lambda a, b: (a ^ b) & mask,
        "not": lambda a: ~a & mask,
        "cnot": lambda a: int(not a & mask),
        "neg": lambda a: -a & mask,
        "abs": lambda a: abs(number(a)) & mask,
        "shl": lambda a, n: a << min(n & WORD, bits) & mask,
        "shr": lambda a, n: number(a) >> min(n & WORD, bits) & mask,
        "selp": lambda a, b, p: (a if p & 1 else b) & mask,
        "sad": lambda a, b, c: (abs(number(a) - number(b)) + c) & mask,
        "popc": lambda a: (a & mask).bit_count(),
        "clz": lambda a: bits - (a & mask).bit_length(),
        "brev": lambda a: int(f"{a & mask:0{bits}b}"[::-1], 2),
        "bfe": lambda a, start, count: _extract(number(a), field(start), field(count), signed) & mask,
        "bfi": lambda a, b, start, count: _insert(a, b, field(start), field(count)) & mask,
        "lop3": lambda a, b, c, table: _look_up(a, b, c, table) & mask,
    }
    return plain.get(name)


def _clamped(amount: int) -> int:
    return min(amount & WORD, 32)


def _wrapped(amount: int) -> int:
    return amount & 31


def _product(name: str, modifiers: Sequence[str], bits: int, signed: bool) -> Function:
    narrow = name.endswith("24")
    number, mask = reader(24 if narrow else bits, signed), ones(2 * bits if "wide" in modifiers else bits)
    shift = (16 if narrow else bits) if "hi" in modifiers else 0
    if "sat" in modifiers:
        word = reader(32, True)
        return lambda a, b, c: clamp(word(number(a) * number(b) >> shift) + word(c), 32, True) & mask
    if "lo" in modifiers and not narrow:
        return lambda a, b, c=0: (a * b + c) & mask
    return lambda a, b, c=0: ((number(a) * number(b) >> shift) + c) & mask


def _divide(a: int, b: int) -> tuple[int, int]:
    if b == 0:
        return -1, -1  # PTX leaves this open
    quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return quotient, a - quotient * b


def _extract(number: int, start: int, count: int, signed: bool) -> int:
    return reader(count, signed)(number >> start) if count else 0


def _insert(field: int, into: int, start: int, count: int) -> int:
    hole = ones(count) << start
    return into & ~hole | field << start & hole


def _find_top(number: int, bits: int, as_shift: bool) -> int:
    top = (~number if number < 0 else number).bit_length() - 1
    return WORD if top < 0 else bits - 1 - top if as_shift else top


def _permute(eight_bytes: int, selectors: int) -> int:
    result = 0
    for position in range(4):
        selector = selectors >> 4 * position
        byte = eight_bytes >> 8 * (selector & 7) & 0xFF
        result |= (0xFF * (byte >> 7) if selector & 8 else byte) << 8 * position
    return result


def _look_up(a: int, b: int, c: int, table: int) -> int:
    result = 0
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result
