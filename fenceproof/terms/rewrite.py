"""Rebuilds terms with some of their leaves replaced."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping
from functools import reduce
from itertools import compress, count
from typing import NamedTuple

from fenceproof.terms import algebra as t
from fenceproof.terms.term import (
    Atom,
    Lanes,
    Term,
    Value,
    assemble,
    atom,
    concrete_part,
    each_thread,
    is_concrete,
    memo,
    per_thread,
    span,
    within,
)

COMMUTATIVE = "commutative"  # ends the name of an opaque function whose two operands may be swapped
_WIDEST = 128
OPERATIONS: dict[str, Callable[..., int]] = {
    "ge": lambda a: int(a >= 0),
    "eq": lambda a: int(a == 0),
    "and": operator.and_,
    "when": operator.mul,
    "mul": operator.mul,
    "div": operator.floordiv,
    "block": operator.floordiv,
    "bits": operator.and_,
    "ratio": lambda a, b: a // b if b > 0 else 0,
    "named": lambda a: a,
}


def ratio(a: Value, b: Value) -> Value:
    """a / b rounded down, for a >= 0 and b > 0; 0 where b is 0."""
    if isinstance(b, int):
        return t.div(a, b) if b > 0 else 0
    if is_concrete(a) and is_concrete(b):
        return each_thread(lambda x, y: x // y if y else 0, a, b)
    return atom("ratio", (a, b), 0, max(span(a)[1], 0))


def picked(position: Value, lag: Value, choices: tuple[Value, ...]) -> Value:
    """The choice at `position` + `lag`, counted round. `position` is that of a ring, or a number."""
    if isinstance(position, int):
        index = t.mod(t.add(lag, position), len(choices))
        if isinstance(index, int):
            return choices[index]
        return reduce(t.add, (t.when(t.equal(index, k), choice) for k, choice in enumerate(choices)))
    lows, highs = zip(*map(span, choices), strict=True)
    if not isinstance(lag, int):
        return atom("pick", (position, lag, *choices), min(lows), max(highs))
    # The first choice is kept outside, so that equal tables are one term and a sum keeps its pointer.
    first = choices[lag % len(choices)]
    gaps = tuple(t.sub(choices[(lag + k) % len(choices)], first) for k in range(len(choices)))
    least, most = zip(*map(span, gaps), strict=True)
    return within(t.add(first, atom("pick", (position, 0, *gaps), min(least), max(most))), min(lows), max(highs))


def rebuild(old: Atom, args: tuple[Value, ...]) -> Value:
    if args == old.args:
        return old.term
    match old.op, args:
        case "div", (a, int(divisor)):
            return t.div(a, divisor)
        case "mul" | "when", (a, b):
            return t.when(a, b) if old.op == "when" else t.mul(a, b)
        case "ge", (a,):
            return t.at_least(a)
        case "eq", (a,):
            return t.equal(a)
        case "and", (a, b):
            return t.both(a, b)
        case "bits", (a, b):
            return t.bit_and(a, b, _WIDEST)
        case "ratio", (a, b):
            return ratio(a, b)
        case "block", (a, int(divisor)):
            return t.div(a, divisor)
        case "pick", _:
            return picked(args[0], args[1], args[2:])
        case "named", (a,):
            return a if is_concrete(a) else atom("named", (a,), *span(a))
        case "opaque", (a, b) if old.name[-1] == COMMUTATIVE:
            args = t.ordered(a, b)
    return atom(old.op, args, old.low, old.high, old.name)


def transform(
    value: Value,
    skip: Callable[[Term], bool],
    leaf: Callable[[Atom], Value | None] = lambda _: None,
    lanes: Callable[[Lanes], Value] | None = None,
) -> Value:
    """Replaces each atom for which `leaf` gives a value, and each table of lanes, but not inside skipped terms."""
    done: dict[Atom, Value] = {}

    def visit(term: Value) -> Value:
        if isinstance(term, int) or skip(term):
            return term
        summands = [t.add(lanes(term.lanes), term.const) if lanes and term.lanes else concrete_part(term)]
        for part, factor in term.parts:
            if part not in done:
                replaced = leaf(part)
                done[part] = rebuild(part, tuple(map(visit, part.args))) if replaced is None else replaced
            summands.append(t.scale(done[part], factor))
        return t.total(summands)

    return visit(value)


def substitute(value: Value, binding: Mapping[Atom, Value]) -> Value:
    if isinstance(value, int) or value.symbols.isdisjoint(binding):
        return value
    return transform(value, lambda term: term.symbols.isdisjoint(binding), binding.get)


def _uniform(term: Term) -> bool:
    return not term.varying


@memo
def at_thread(value: Value, thread: int) -> Value:
    return transform(value, _uniform, lanes=lambda table: table.values[thread])


@memo
def shuffled(value: Value, sources: tuple[int, ...]) -> Value:
    """Thread i gets the value of thread `sources[i]`."""
    return transform(value, _uniform, lanes=lambda table: per_thread([table.values[i] for i in sources]))


@memo
def members(mask: int) -> tuple[int, ...]:
    first = max((mask & -mask).bit_length() - 1, 0)
    return tuple(compress(count(first), map("1".__eq__, reversed(bin(mask >> first)))))


def restrict(value: Value, mask: int) -> Value:
    """The same value in the threads of `mask`; uniform if they all agree."""
    return value if isinstance(value, int) or not value.varying else _restricted(value, mask)


@memo
def _restricted(value: Term, mask: int) -> Value:
    return transform(value, _uniform, lanes=lambda table: _narrowed(table, mask))


@memo
def _narrowed(table: Lanes, mask: int) -> Value:
    inside = members(mask)
    if len(inside) == len(table.values):
        return assemble(0, (), table)
    values = [table.values[inside[0]]] * len(table.values)
    for thread in inside:
        values[thread] = table.values[thread]
    return per_thread(values)


@memo
def truth_of_mask(mask: int, threads: int) -> Value:
    return per_thread([mask >> thread & 1 for thread in range(threads)])


@memo
def partition(value: Value, mask: int) -> dict[Value, int]:
    """The threads of `mask` by their value."""
    value = restrict(value, mask)
    if isinstance(value, int) or not value.varying:
        return {value: mask}
    found: dict[Value, int] = {}
    for thread in members(mask):
        own = value.const + value.lanes.values[thread] if value.lanes and not value.parts else at_thread(value, thread)
        found[own] = found.get(own, 0) | 1 << thread
    return found


def runs_of(bits: int) -> list[tuple[int, int]]:
    """The start and the end of each stretch of set bits."""
    return [found.span() for found in re.finditer("1+", bin(bits)[:1:-1])]


def mask_of(p: Value, mask: int) -> int:
    """The threads of `mask` in which the concrete `p` holds."""
    return (mask if p else 0) if isinstance(p, int) or not mask else partition(p, mask).get(1, 0)


@memo
def support(p: Value, mask: int) -> int:
    """The threads of `mask` in which the concrete parts of a condition let it hold."""
    if is_concrete(p):
        return mask_of(p, mask)
    found = t.sole_atom(p)
    if found is None or found[0].op != "and" or not found[0].varying:
        return mask
    a, b = found[0].args
    return support(b, support(a, mask)) if found[1] else support(t.negate(a), mask) | support(t.negate(b), mask)


class Alternatives(NamedTuple):
    condition: Value
    chosen: Value
    otherwise: Value


def first_choice(value: Value, matters: Callable[[Value], bool]) -> Alternatives | None:
    """Splits a sum at a conditional summand that `matters`."""
    for part, factor in value.parts if isinstance(value, Term) else ():
        if part.op == "when" or t.is_truth(part.term):
            condition, amount = part.args if part.op == "when" else (part.term, 1)
            if matters(step := t.scale(amount, factor)):
                rest = t.sub(value, t.scale(part.term, factor))
                return Alternatives(condition, t.add(rest, step), rest)
    return None
