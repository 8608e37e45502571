"""One unknown thread, for questions about all of them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial, reduce
from itertools import pairwise, starmap
from typing import NamedTuple

from fenceproof.terms import algebra as t
from fenceproof.terms.products import Product
from fenceproof.terms.rewrite import mask_of, members, runs_of, transform
from fenceproof.terms.term import COUNT, Atom, Lanes, Value, atom, is_concrete, memo, span, symbols_of, within

_FEW_RUNS = 2


class _Name(NamedTuple):
    mask: int
    name: str


class ThreadAt:
    """The thread of a set whose index is a term. What is said of it holds only if that term is one of theirs."""

    def __init__(self, mask: int, index: Value) -> None:
        self.mask, self.index = mask, index
        self.products: dict[Product, None] = {}

    @property
    def is_member(self) -> Value:
        return self.is_in(self.mask)

    def is_in(self, threads: int) -> Value:
        if len(runs := runs_of(threads)) <= _FEW_RUNS:
            return reduce(t.either, starmap(self._is_between, runs)) if runs else 0
        end = threads.bit_length()
        table = tuple(threads >> thread & 1 for thread in range(end))
        return t.both(self._is_between(0, end), _table(self.index, table, (1 << end) - 1))

    def _is_between(self, start: int, end: int) -> Value:
        return t.both(t.at_least(self.index, start), t.less(self.index, end))

    def value(self, value: Value, among: int = -1) -> Value:
        """It is simpler if it need be right only `among` some threads."""
        mask, index = self.mask & among or self.mask, self.index
        has_counts = any(symbol.op == "opaque" and symbol.name[0] == COUNT for symbol in symbols_of([value]))
        if has_counts and not (isinstance(self, AnyThread) and mask == self.mask):
            index = t.select(self.is_in(mask), index, members(mask)[0])  # a count's bounds hold only for real threads

        def with_table(part: Atom) -> Value | None:
            """A conjunction matters only where its table holds, and a product is linear in the table's bits."""
            if part.op not in ("and", "mul") or not any(map(is_concrete, part.args)):
                return None
            table, other = sorted(part.args, key=is_concrete, reverse=True)
            if part.op == "and":
                return t.both(visit(table), self.value(other, mask_of(table, mask)))
            (low, high), own = span(table), visit(other)
            bits = (_bit(visit(t.sub(table, low)), place) for place in range((high - low).bit_length()))
            total = t.total([t.scale(own, low), *(t.when(bit, t.scale(own, 1 << k)) for k, bit in enumerate(bits))])
            self.products[Product(visit(table), own, total, self.is_in(mask))] = None
            return total

        def entry(table: Lanes) -> Value:
            return _table(index, table.values, mask)

        visit = partial(transform, skip=lambda term: not term.varying, leaf=with_table, lanes=entry)
        return visit(value)


class AnyThread(ThreadAt):
    def __init__(self, mask: int, name: str) -> None:
        super().__init__(mask, atom("local", (), 0, mask.bit_length() - 1, (_Name(mask, name), 0)))


def unknown_threads(symbols: Iterable[Atom]) -> list[AnyThread]:
    names = (symbol.name[0] for symbol in symbols if symbol.op == "local")
    return [AnyThread(*name) for name in dict.fromkeys(names) if isinstance(name, _Name)]


def _bit(index: Value, place: int) -> Value:
    return within(t.sub(t.div(index, 1 << place), t.scale(t.div(index, 2 << place), 2)), 0, 1)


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
def _by_quotients(values: tuple[int, ...], mask: int) -> tuple[int, list[int]] | None:
    """If each bit of the index adds its own step: the start, and the factor of its quotient by each power of two."""
    threads, width = members(mask), (mask.bit_length() - 1).bit_length()
    steps = [
        next((values[i | 1 << bit] - values[i] for i in threads if not i >> bit & 1 and mask >> (i | 1 << bit) & 1), 0)
        for bit in range(width)
    ]
    starts = {values[i] - sum(step for bit, step in enumerate(steps) if i >> bit & 1) for i in threads}
    # Each quotient adds what its bit weighs beyond twice the one below, so an even rise needs none.
    return (starts.pop(), [step - 2 * below for below, step in pairwise([0, *steps])]) if len(starts) == 1 else None


@memo
def _table(index: Value, values: tuple[int, ...], mask: int) -> Value:
    if found := _by_quotients(values, mask):
        return t.total([found[0], *(t.scale(t.div(index, 1 << bit), w) for bit, w in enumerate(found[1]))])
    if (rows := _in_rows(index, values, members(mask))) is not None:
        return rows
    width = (mask.bit_length() - 1).bit_length()
    bits = tuple(_bit(index, place) for place in range(width))
    return _by_cases(bits, (*values, *(values[-1],) * (1 << width))[: 1 << width])


@memo
def _by_cases(bits: tuple[Value, ...], values: tuple[int, ...]) -> Value:
    if min(values) == max(values):
        return values[0]
    half = len(values) // 2
    return t.select(bits[-1], _by_cases(bits[:-1], values[half:]), _by_cases(bits[:-1], values[:half]))
