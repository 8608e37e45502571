"""Looks for small values that meet some conditions by trying them out. It can only ever find an example.

A product or a fast division can stall the solver for minutes, although nearly any plausible input is an answer.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from random import Random

from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import OPERATIONS
from fenceproof.terms.term import Atom, Term, Value

_MOST_TRIES = 800
_STARTS = (1, 4096)  # the second is a multiple of any tile
_SMALL = (0, 1, 1, 2, 2, 3, 4, 5, 8)
Numbers = dict[Atom, int]


def guess(conditions: Sequence[Value], wanted: Sequence[Term], work: int) -> dict[Value, int] | None:
    """The values of `wanted` where all conditions hold. No term may vary by thread.

    `work` limits how many atoms are evaluated in all.
    """
    atoms, dice = _in_order([*conditions, *wanted]), Random(0)
    constants = (abs(arg if isinstance(arg, int) else arg.const) for part in atoms for arg in part.args)
    sizes = sorted({1, *(n for n in constants if 0 < n < 1 << 16)})
    starts = ({part: _clamped(part, n) for part in atoms if part.op not in OPERATIONS} for n in _STARTS)
    chosen = min(starts, key=lambda start: len(_misses(conditions, _evaluate(atoms, start))))
    numbers = _evaluate(atoms, chosen)
    misses = _misses(conditions, numbers)
    for _ in range(min(_MOST_TRIES, work // (len(atoms) + 1))):
        if not misses or not isinstance(failing := dice.choice(list(misses)), Term):
            break
        symbols, changed = sorted(failing.symbols, key=lambda symbol: symbol.index), chosen.copy()
        for symbol in dice.choices(symbols, k=dice.choice((1, 1, 2))):
            changed[symbol] = _clamped(symbol, _mutated(chosen[symbol], sizes, _gap(failing, numbers), dice))
        tried = _evaluate(atoms, changed)
        if sum((new := _misses(conditions, tried)).values()) <= sum(misses.values()) or dice.random() < 0.03:
            chosen, numbers, misses = changed, tried, new
    if misses or not all(part.low <= numbers[part] <= part.high for part in chosen):
        return None
    return {value: _number(value, numbers) for value in wanted}


def _in_order(values: Sequence[Value]) -> list[Atom]:
    """An atom is made after its operands, so its index is higher."""
    pending, seen = list(values), set[Atom]()
    for value in pending:
        for part in {part for part, _ in value.parts} - seen if isinstance(value, Term) else ():
            seen.add(part)
            pending += part.args
    return sorted(seen, key=lambda part: part.index)


def _clamped(symbol: Atom, value: int) -> int:
    return max(symbol.low, min(symbol.high, value))


def _mutated(value: int, sizes: list[int], gap: int, dice: Random) -> int:
    size, small, sign = dice.choice(sizes), dice.choice(_SMALL), dice.choice((-1, 1))
    return dice.choice(
        (small, size, size * small, size * small + 1, value + sign, value + sign * size, value + sign * gap, 2 * value)
    )


def _number(value: Value, numbers: Numbers) -> int:
    return value if isinstance(value, int) else value.const + sum([f * numbers[part] for part, f in value.parts])


def _evaluate(atoms: list[Atom], chosen: Numbers) -> Numbers:
    numbers: Numbers = {}
    results: dict[Hashable, int] = {}  # an unknown function gives one result for equal operands
    for part in atoms:
        operands = [_number(arg, numbers) for arg in part.args]
        if part.op in OPERATIONS:
            numbers[part] = OPERATIONS[part.op](*operands)
        else:
            numbers[part] = results.setdefault((part.op, part.name, *operands) if operands else part, chosen[part])
    return numbers


def _gap(condition: Value, numbers: Numbers) -> int:
    """How far a comparison that fails is from holding."""
    found = t.sole_atom(condition)
    if found is None or found[0].op not in ("ge", "eq"):
        return 1
    return abs(_number(found[0].args[0], numbers)) + (not found[1])


def _misses(conditions: Sequence[Value], numbers: Numbers) -> dict[Value, int]:
    """What each condition that fails costs."""
    return {p: 32 + _gap(p, numbers).bit_length() for p in conditions if _number(p, numbers) != 1}
