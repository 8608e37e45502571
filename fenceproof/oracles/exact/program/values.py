"""Bit-vector terms. They share nothing with the fast engine's terms, so that one mistake cannot fool both engines.

A value is an unsigned `int` wherever it can be. A predicate has one bit and is a decision diagram, so that the two
sides of a branch join to the guard that they started from. One of a few constants stays a table of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, reduce
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

MAX_CASES = 32
_memo = lru_cache(maxsize=1 << 15)
_serials = count()


class Term:
    __slots__ = ("__weakref__", "args", "bits", "high", "low", "op", "serial")

    def __init__(self, op: str, args: tuple[Any, ...], bits: int, low: int, high: int) -> None:
        self.op, self.args, self.bits, self.low, self.high = op, args, bits, low, high
        self.serial = serial()


Value = int | Term
_terms: WeakValueDictionary[tuple[object, ...], Term] = WeakValueDictionary()


def _term(op: str, args: tuple[Any, ...], bits: int, low: int = 0, high: int | None = None) -> Value:
    if high is None or low < 0 or high >> bits:
        low, high = 0, (1 << bits) - 1
    if low == high:
        return low
    if (term := _terms.get((op, args, bits))) is None:
        term = _terms[op, args, bits] = Term(op, args, bits, low, high)
    return term


def symbol(bits: int, low: int = 0, high: int | None = None) -> Term:
    return Term("symbol", (), bits, low, (1 << bits) - 1 if high is None else high)


def serial() -> int:
    """Terms that are made later have a larger one."""
    return next(_serials)


def holds(atom: Value) -> Value:
    """The predicate of a one-bit symbol or of a comparison."""
    return atom if isinstance(atom, int) else _term("if", (atom, 1, 0), 1)


def bounds(value: Value) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value.low, value.high)


def signed(value: int, bits: int) -> int:
    return value - (value >> (bits - 1) << bits)


def branch(test: Value, then: Value, otherwise: Value) -> Value:
    """If-then-else on predicates."""
    if isinstance(test, int):
        return then if test else otherwise
    return then if then == otherwise else test if (then, otherwise) == (1, 0) else _branch(test, then, otherwise)


@_memo
def _branch(*predicates: Value) -> Value:
    atom = min((p.args[0] for p in predicates if isinstance(p, Term)), key=lambda atom: atom.serial)
    high, low = (
        branch(*(p.args[side] if isinstance(p, Term) and p.args[0] is atom else p for p in predicates))
        for side in (1, 2)
    )
    return high if high == low else _term("if", (atom, high, low), 1)


def both(first: Value, second: Value) -> Value:
    return branch(first, second, 0)


def either(first: Value, second: Value) -> Value:
    return branch(first, 1, second)


def negate(predicate: Value) -> Value:
    return branch(predicate, 0, 1)


def some(predicates: Iterable[Value]) -> Value:
    nothing: Value = 0
    return reduce(either, predicates, nothing)


def for_all(predicate: Value, symbols: set[Term]) -> Value:
    """Where it holds however the comparisons that use `symbols` come out."""
    known: dict[Value, Value] = {0: 0, 1: 1}

    def visit(part: Value) -> Value:
        if isinstance(part, Term) and part not in known:
            atom, high, low = part.args[0], visit(part.args[1]), visit(part.args[2])
            known[part] = branch(holds(atom), high, low) if symbols.isdisjoint(symbols_of([atom])) else both(high, low)
        return known[part]

    return visit(predicate) if symbols else predicate


def cases(value: Value) -> tuple[tuple[int, Value], ...] | None:
    """The constants that `value` can be, each with its condition, or None if it is no table."""
    return ((value, 1),) if isinstance(value, int) else value.args if value.op == "cases" else None


def table(entries: Iterable[tuple[int, Value]], bits: int) -> Value:
    """The conditions must exclude each other, and one of them must hold."""
    merged: dict[int, Value] = {}
    for constant, condition in entries:
        if condition != 0:
            merged[constant] = either(merged.get(constant, 0), condition)
    return (
        merged.get(1, 0) if bits == 1 else _term("cases", tuple(sorted(merged.items())), bits, min(merged), max(merged))
    )


def select(test: Value, then: Value, otherwise: Value, bits: int) -> Value:
    if bits == 1 or isinstance(test, int) or then == otherwise:
        return branch(test, then, otherwise)
    first, second = cases(then), cases(otherwise)
    if first and second and len(first) + len(second) <= MAX_CASES:
        sides = ((first, test), (second, negate(test)))
        return table(((constant, both(side, when)) for entries, side in sides for constant, when in entries), bits)
    limits = (*bounds(then), *bounds(otherwise))
    return _term("ite", (test, then, otherwise), bits, min(limits), max(limits))


def given(value: Value, guard: Value) -> Value:
    """A sum without the choices that `guard` rules out."""
    if isinstance(value, int):
        return value
    if value.op == "cases":
        (first, _), *others = (entry for entry in value.args if both(entry[1], guard) != 0)
        return value if others else first
    if value.op == "ite" and (taken := both(value.args[0], guard)) in (0, guard):
        return given(value.args[1 if taken == guard else 2], guard)
    if value.op == "bvadd" and isinstance(value.args[1], int):
        return apply("bvadd", given(value.args[0], guard), value.args[1], value.bits)
    return value


def _quotient(a: int, b: int, bits: int) -> int:
    a, b = signed(a, bits), signed(b, bits)
    return (1 if a < 0 else -1) if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# By their names in SMT-LIB, whose meaning they have.
_FOLD: Mapping[str, Callable[[int, int, int], int]] = {
    "bvadd": lambda a, b, _: a + b,
    "bvsub": lambda a, b, _: a - b,
    "bvmul": lambda a, b, _: a * b,
    "bvand": lambda a, b, _: a & b,
    "bvor": lambda a, b, _: a | b,
    "bvxor": lambda a, b, _: a ^ b,
    "bvudiv": lambda a, b, _: a // b if b else -1,
    "bvurem": lambda a, b, _: a % b if b else a,
    "bvsdiv": _quotient,
    "bvsrem": lambda a, b, bits: a - b * _quotient(a, b, bits),
    "bvshl": lambda a, b, bits: a << min(b, bits),
    "bvlshr": lambda a, b, bits: a >> min(b, bits),
    "bvashr": lambda a, b, bits: signed(a, bits) >> min(b, bits),
    "=": lambda a, b, _: a == b,
    "bvult": lambda a, b, _: a < b,
    "bvslt": lambda a, b, bits: signed(a, bits) < signed(b, bits),
}
COMPARISONS = ("=", "bvult", "bvslt")
_COMMUTATIVE = ("bvadd", "bvmul", "bvand", "bvor", "bvxor", "=")


def apply(op: str, a: Value, b: Value, bits: int) -> Value:
    """`bits` is the width of the operands."""
    if isinstance(a, int) and isinstance(b, int):
        return _FOLD[op](a, b, bits) & ((1 << bits) - 1)
    if op in _COMMUTATIVE and (isinstance(a, int) or (isinstance(b, Term) and b.serial < a.serial)):
        a, b = b, a
    return _apply(op, a, b, bits)


@_memo
def _apply(op: str, a: Value, b: Value, bits: int) -> Value:
    if bits == 1:
        zero, one = (branch(b, apply(op, own, 1, 1), apply(op, own, 0, 1)) for own in (0, 1))
        return branch(a, one, zero)
    left, right = cases(a), cases(b)
    if left and right and len(left) * len(right) <= 8 * MAX_CASES:
        entries = ((_FOLD[op](x, y, bits) & ((1 << bits) - 1), both(p, q)) for x, p in left for y, q in right)
        return table(entries, 1 if op in COMPARISONS else bits)
    if op in COMPARISONS:
        return _compare(op, a, b, bits)
    if op == "bvsub" and isinstance(b, int):
        return apply("bvadd", a, -b % (1 << bits), bits)
    if op == "bvsub" and split_constant(a)[0] == split_constant(b)[0]:
        return (split_constant(a)[1] - split_constant(b)[1]) % (1 << bits)
    if b == 0 and op in ("bvadd", "bvor", "bvxor", "bvshl", "bvlshr", "bvashr"):
        return a
    if op == "bvadd":
        # The constant goes last, where the buffer of an address can be read off.
        (x, first), (y, second) = split_constant(a), split_constant(b)
        if first or (second and y != 0):
            return apply(op, apply(op, x, y, bits), (first + second) % (1 << bits), bits)
    return _term(op, (a, b), bits, *_range(op, a, b, bits))


def split_constant(value: Value) -> tuple[Value, int]:
    if isinstance(value, int):
        return 0, value
    return (value.args[0], value.args[1]) if value.op == "bvadd" and isinstance(value.args[1], int) else (value, 0)


def _range(op: str, a: Value, b: Value, bits: int) -> tuple[int, int]:
    """Bounds that leave the width stand for no bounds."""
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    if op == "bvadd":
        wrapped = (a_low + b_low) >> bits << bits
        return a_low + b_low - wrapped, a_high + b_high - wrapped
    if op in ("bvmul", "bvshl") and b_high < (bits if op == "bvshl" else 1 << bits):
        return _FOLD[op](a_low, b_low, bits), _FOLD[op](a_high, b_high, bits)
    if op == "bvlshr" or (op == "bvudiv" and b_low):
        return _FOLD[op](a_low, b_high, bits), _FOLD[op](a_high, b_low, bits)
    if op == "bvand" or (op == "bvurem" and b_low):
        return 0, min(a_high, b_high - (op == "bvurem"))
    if op in ("bvor", "bvxor"):
        return 0, (1 << max(a_high, b_high).bit_length()) - 1
    return (a_low - b_high, a_high - b_low) if op == "bvsub" else (-1, 0)


def _compare(op: str, a: Value, b: Value, bits: int) -> Value:
    if a == b:
        return int(op == "=")
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    if op == "bvslt" and not (a_high | b_high) >> (bits - 1):
        op = "bvult"
    if op != "bvslt" and (a_high < b_low or b_high < a_low + (op == "bvult")):
        return int(op == "bvult" and a_high < b_low)
    for own, other in ((a, b), (b, a)):
        # Whether a compare-and-swap wrote what it read.
        if op == "=" and isinstance(own, Term) and own.op == "ite" and other in own.args[1:]:
            return branch(own.args[0], *(apply(op, side, other, bits) for side in own.args[1:]))
    return holds(_term(op, (a, b, bits), 1))


def resize(value: Value, bits: int, to: int, extend_sign: bool = False) -> Value:
    """Neither width may be 1."""
    if isinstance(value, int):
        return (signed(value, bits) if extend_sign else value) & ((1 << to) - 1)
    if bits == to:
        return value
    if entries := cases(value):
        return table((((signed(x, bits) if extend_sign else x) % (1 << to), when) for x, when in entries), to)
    if to > bits and extend_sign and value.high >> (bits - 1):
        return _term("sign_extend", (value,), to)
    inner, constant = split_constant(value)
    if to > bits and constant and not (bounds(inner)[1] + constant) >> bits:
        return apply("bvadd", resize(inner, bits, to), constant, to)
    if to < bits and value.op == "zero_extend":
        return resize(value.args[0], value.args[0].bits, to)
    return _term("zero_extend" if to > bits else "extract", (value,), to, value.low, value.high)


def parts(term: Term) -> list[Term]:
    arguments = (condition for _, condition in term.args) if term.op == "cases" else term.args
    return [argument for argument in arguments if isinstance(argument, Term)]


def bottom_up(value: Value, known: Mapping[Term, object]) -> Iterable[Term]:
    """The terms under `value` that are not in `known`, each after its parts. The caller adds each to `known`."""
    stack = [value] if isinstance(value, Term) else []
    while stack:
        term = stack.pop()
        if term not in known:
            if missing := [part for part in parts(term) if part not in known]:
                stack += [term, *missing]
            else:
                yield term


def symbols_of(values: Iterable[Value]) -> list[Term]:
    seen: dict[Term, None] = {}
    for value in values:
        for term in bottom_up(value, seen):
            seen[term] = None
    return [term for term in seen if term.op == "symbol"]


def evaluate(value: Value, known: dict[Term, int]) -> int:
    """A symbol that `known` lacks takes its least value."""
    for term in bottom_up(value, known):
        args = [known[argument] if isinstance(argument, Term) else argument for argument in term.args]
        if term.op == "symbol":
            known[term] = term.low
        elif term.op == "cases":
            known[term] = next(constant for constant, when in term.args if evaluate(when, known))
        elif term.op in ("if", "ite"):
            known[term] = args[1] if args[0] else args[2]
        elif term.op in _FOLD:
            bits = args[2] if term.op in COMPARISONS else term.bits
            known[term] = _FOLD[term.op](args[0], args[1], bits) & ((1 << bits) - 1)
        else:
            whole = signed(args[0], term.args[0].bits) if term.op == "sign_extend" else args[0]
            known[term] = whole % (1 << term.bits)
    return value if isinstance(value, int) else known[value]
