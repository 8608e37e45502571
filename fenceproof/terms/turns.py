"""Values that depend on how far a ring has turned: a table with one entry for each position of the ring."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fenceproof.terms import algebra as t
from fenceproof.terms.facts import Facts
from fenceproof.terms.rewrite import picked, substitute
from fenceproof.terms.term import Atom, Term, Value, atom, concrete_part, is_concrete, memo, symbolic_part


def turn_symbol(ring: int, period: int) -> Atom:
    symbol = atom("turn", (), 0, period - 1, ring)
    assert isinstance(symbol, Term)
    return symbol.parts[0][0]


@memo
def turns_in(value: Value) -> tuple[Atom, ...]:
    found = () if isinstance(value, int) else (symbol for symbol in value.symbols if symbol.op == "turn")
    return tuple(sorted(found, key=lambda symbol: symbol.index))


@memo
def entries(value: Value, turn: Atom) -> tuple[Value, ...]:
    return tuple(substitute(value, {turn: position}) for position in range(turn.high + 1))


def table(turn: Atom, values: Sequence[Value]) -> Value:
    return picked(turn.term, 0, tuple(values))


class Lagging(NamedTuple):
    """A table as the least of its rotations, and how far it is from that."""

    turn: Atom
    choices: tuple[Value, ...]
    lag: Value

    @property
    def period(self) -> int:
        return _period(self.choices)

    def at(self, lag: Value) -> Value:
        return picked(self.turn.term, lag, self.choices)


@memo
def _period(choices: tuple[Value, ...]) -> int:
    return next(k for k in range(1, len(choices) + 1) if choices[k:] + choices[:k] == choices)


@memo
def lagging(value: Value) -> Lagging | None:
    """None unless it is a table of numbers for one ring."""
    if len(turns := turns_in(value)) != 1:
        return None
    shift, value = unshifted(value, turns[0])
    values = entries(value, turns[0])
    if not (all(map(is_concrete, values)) and is_evenly_turned(value, turns[0])):
        return None
    numbers = [each if isinstance(each, int) else each.const for each in values]
    start = min(range(len(numbers)), key=lambda k: numbers[k:] + numbers[:k])
    choices = values[start:] + values[:start]
    return Lagging(turns[0], choices, t.add(shift, -start % _period(choices)))


@memo
def unshifted(value: Value, turn: Atom) -> tuple[Value, Value]:
    """The unknown part of a table's lag, and the table without it."""
    parts = [(part, factor) for part, factor in value.parts if turn in part.symbols] if isinstance(value, Term) else []
    shifts = {
        symbolic_part(part.args[1]) if part.op == "pick" and part.args[0] is turn.term else 0 for part, _ in parts
    }
    if len(shifts) != 1 or (shift := shifts.pop()) == 0:
        return 0, value
    for part, factor in parts:
        plain = picked(turn.term, concrete_part(part.args[1]), part.args[2:])
        value = t.add(value, t.scale(t.sub(plain, part.term), factor))
    return shift, value


@memo
def shifted(value: Value, turn: Atom, shift: Value) -> Value:
    """The table that starts `shift` entries later."""
    if shift == 0 or turn not in turns_in(value):
        return value
    if found := lagging(value):
        return found.at(t.add(found.lag, shift))
    own, value = unshifted(value, turn)
    return picked(turn.term, t.add(own, shift), entries(value, turn))


def nearest(number: int, period: int) -> int:
    """The number of that residue that is nearest to 0."""
    return (number + period // 2) % period - period // 2


@memo
def at_rest(value: Value) -> Value:
    """The first entry, for each ring."""
    return substitute(value, dict.fromkeys(turns_in(value), 0))


@memo
def is_evenly_turned(value: Value, turn: Atom) -> bool:
    """Whether the entries differ only by constants."""
    values = entries(value, turn)
    return all(isinstance(t.sub(other, values[0]), int) for other in values)


def settled(facts: Facts, value: Value) -> Value:
    """`Facts.settle` for each entry."""
    return _settled(facts.of_only(value.symbols), value) if isinstance(value, Term) else value


@memo
def _settled(facts: Facts, value: Value) -> Any:
    return pointwise(facts.settle, value)


def pointwise(function: Callable[..., Any], *inputs: Value) -> Any:
    """Applies a function of values, with one result or a tuple of them, to each entry."""
    turn = next((found[0] for value in inputs if (found := turns_in(value))), None)
    if turn is None:
        return function(*inputs)
    shifts, tables = zip(*(unshifted(value, turn) for value in inputs), strict=True)
    own = {shift for shift, value in zip(shifts, inputs, strict=True) if turn in turns_in(value)}
    if len(own) == 1 and (shift := own.pop()) != 0:
        result = pointwise(function, *tables)
        is_many = isinstance(result, tuple)
        return tuple(shifted(each, turn, shift) for each in result) if is_many else shifted(result, turn, shift)
    results = [pointwise(function, *row) for row in zip(*(entries(value, turn) for value in inputs), strict=True)]
    if isinstance(results[0], tuple):
        return tuple(table(turn, column) for column in zip(*results, strict=True))
    return table(turn, results)
