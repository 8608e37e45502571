"""Loaded values that keep what `assume` promises of a buffer.

Facts cannot speak of every element, so each value is forced into line instead. Contents that keep the promise come
through unchanged, and so none of them is lost to the proof.
"""

from __future__ import annotations

from collections.abc import Callable

from fenceproof.launch.types import Expression, Promise
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Term, Value, atom

_NEIGHBOURS = 8  # elements that are ordered with the one at an index


def _larger(a: Value, b: Value) -> Value:
    return t.select(t.less(a, b), b, a)


def _smaller(a: Value, b: Value) -> Value:
    return t.select(t.less(a, b), a, b)


class Promised:
    def __init__(self, promise: Promise, evaluate: Callable[[Expression], Value]) -> None:
        self._promise, self._bits = promise, 8 * promise.size
        self._lows, self._highs = list(map(evaluate, promise.lows)), list(map(evaluate, promise.highs))

    def bounded(self, bits: Value) -> Value:
        """As an unsigned number."""
        return t.unsigned(self._within(self._number(bits)), self._bits)

    def loaded(self, start: Value, address: Value) -> Value:
        """The element at `i + 2` is no less than those at `i` and `i + 1`, and the one at `i - 1` no more."""
        size, offset = self._promise.size, t.sub(address, start)
        steps = (offset.const if isinstance(offset, Term) else offset) // size
        steps = steps if self._promise.rises and abs(steps) <= _NEIGHBOURS else 0
        value, further = self._element(address), _larger if steps > 0 else _smaller
        for back in range(1, abs(steps) + 1):
            value = further(value, self._element(t.sub(address, size * (back if steps > 0 else -back))))
        return t.unsigned(self._within(value), self._bits)

    def _element(self, address: Value) -> Value:
        """Constant bounds go into the symbol where they can, so that a witness keeps them."""
        low = max((bound for bound in self._lows if isinstance(bound, int)), default=-1)
        most = (1 << self._bits - self._promise.is_signed) - 1
        high = min([most, *(bound for bound in self._highs if isinstance(bound, int))])
        if not 0 <= low <= high:
            low, high = 0, (1 << self._bits) - 1
        return self._number(atom("loaded", (address,), low, high, self._promise.size))

    def _number(self, bits: Value) -> Value:
        return t.signed(bits, self._bits) if self._promise.is_signed else bits

    def _within(self, value: Value) -> Value:
        for low in self._lows:
            value = _larger(value, low)
        for high in self._highs:
            value = _smaller(value, high)
        return value
