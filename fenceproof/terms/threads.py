"""One unknown thread, for questions about all of them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import members, runs_of, transform
from fenceproof.terms.term import Atom, Lanes, Value, atom, memo


class _Name(NamedTuple):
    mask: int
    name: str


class ThreadAt:
    """The thread of a set whose index is a term. What is said of it holds only if that term is one of theirs."""

    def __init__(self, mask: int, index: Value, bits: tuple[Value, ...] | None = None) -> None:
        self.mask, self.index = mask, index
        self.bits = tuple(t.mod(t.div(index, 1 << bit), 2) for bit in range(_width(mask))) if bits is None else bits

    def is_in(self, threads: int) -> Value:
        runs = (t.both(t.at_least(self.index, start), t.less(self.index, end)) for start, end in runs_of(threads))
        return reduce(t.either, runs, 0)

    def value(self, value: Value, among: int = -1) -> Value:
        """It is simpler if it need be right only `among` some threads."""

        def entry(table: Lanes) -> Value:
            return _table(self.index, self.bits, table.values, self.mask & among or self.mask)

        return transform(value, lambda term: not term.varying, lanes=entry)


class AnyThread(ThreadAt):
    """One unknown thread of a set, as a symbol for each bit of its index."""

    def __init__(self, mask: int, name: str) -> None:
        bits = tuple(atom("local", (), 0, 1, (_Name(mask, name), bit)) for bit in range(_width(mask)))
        super().__init__(mask, _affine(bits, 0, tuple(1 << bit for bit in range(len(bits)))), bits)
        self.is_member = self.is_in(mask)

    def is_in(self, threads: int) -> Value:
        return _by_cases(self.bits, tuple(threads >> thread & 1 for thread in range(1 << len(self.bits))))


def _width(mask: int) -> int:
    return (mask.bit_length() - 1).bit_length()


def unknown_threads(symbols: Iterable[Atom]) -> list[AnyThread]:
    names = (symbol.name[0] for symbol in symbols if symbol.op == "local")
    return [AnyThread(*name) for name in dict.fromkeys(names) if isinstance(name, _Name)]


def _affine(bits: tuple[Value, ...], start: int, steps: tuple[int, ...]) -> Value:
    total: Value = start
    for bit, step in zip(bits, steps, strict=True):
        total = t.add(total, t.scale(bit, step))
    return total


def _in_rows(index: Value, values: tuple[int, ...], threads: tuple[int, ...]) -> Value | None:
    """For a table that rises evenly but for a jump after each row, as `tid / 3` and `tid % 48` do."""
    steps = {b: values[b] - values[a] for a, b in pairwise(threads) if b == a + 1}
    for step in dict.fromkeys(steps.values()) if len(set(steps.values())) == 2 else ():
        first, second, *_ = *(thread for thread in steps if steps[thread] != step), len(values) + threads[-1]
        jump, length = steps[first] - step, second - first
        starts = {values[i] - step * i - jump * ((i - first) // length) for i in threads}
        if len(starts) == 1:
            return t.total([starts.pop(), t.scale(index, step), t.scale(t.div(t.sub(index, first), length), jump)])
    return None


@memo
def _table(index: Value, bits: tuple[Value, ...], values: tuple[int, ...], mask: int) -> Value:
    threads = members(mask)
    steps = tuple(
        next((values[i | 1 << bit] - values[i] for i in threads if not i >> bit & 1 and mask >> (i | 1 << bit) & 1), 0)
        for bit in range(len(bits))
    )
    starts = {values[i] - sum(step for bit, step in enumerate(steps) if i >> bit & 1) for i in threads}
    if len(starts) == 1 and all(step == steps[0] << bit for bit, step in enumerate(steps)):
        return t.add(t.scale(index, steps[0] if steps else 0), starts.pop())
    if len(starts) == 1:
        return _affine(bits, starts.pop(), steps)
    if (rows := _in_rows(index, values, threads)) is not None:
        return rows
    return _by_cases(bits, (*values, *(values[-1],) * (1 << len(bits)))[: 1 << len(bits)])


@memo
def _by_cases(bits: tuple[Value, ...], values: tuple[int, ...]) -> Value:
    if min(values) == max(values):
        return values[0]
    half = len(values) // 2
    return t.select(bits[-1], _by_cases(bits[:-1], values[half:]), _by_cases(bits[:-1], values[:half]))
