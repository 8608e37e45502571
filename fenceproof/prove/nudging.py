"""Shows that conditions can hold together by values that met earlier ones, moved until they meet these.

Most questions of a search are whether a branch can be taken, and most answers are yes. Each adds one condition to those
of an earlier question. So most need no solver, and many kernels never load it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import filterfalse, islice
from typing import NamedTuple

from fenceproof.prove.smtlib import NONLINEAR
from fenceproof.terms.rewrite import OPERATIONS
from fenceproof.terms.term import Atom, Term, Value

_POINTS_KEPT = 6
_MOST_MOVES, _CHOICES = 8, 4  # for one question, and for one move
_LINEAR = OPERATIONS.keys() - NONLINEAR
_WRAP = 1 << 31  # a quotient by this much only tells an overflow

Opens = Callable[[Value], bool]


class Move(NamedTuple):
    unknown: Atom
    value: int


class Point:
    """A value for every unknown. As in the solver's first glance, what is not linear is one.

    A named term is one too, unless it `opens`.
    """

    def __init__(self, opens: Opens, chosen: dict[Hashable, int]) -> None:
        self._opens, self._chosen = opens, chosen
        self._numbers: dict[Term | Atom, int] = {}

    def number(self, value: Value) -> int:
        if isinstance(value, int):
            return value
        if (found := self._numbers.get(value)) is None:
            found = value.const
            for part, factor in value.parts:
                found += factor * self._of_atom(part)
            self._numbers[value] = found
        return found

    def _of_atom(self, part: Atom) -> int:
        if (found := self._numbers.get(part)) is None:
            if self._computes(part):
                found = OPERATIONS[part.op](*map(self.number, part.args))
            else:
                found = max(part.low, min(part.high, self._chosen.get(self._name(part), 1)))
            self._numbers[part] = found
        return found

    def _computes(self, part: Atom) -> bool:
        return part.op in _LINEAR or (part.op == "named" and self._opens(part.args[0]))

    def _name(self, unknown: Atom) -> Hashable:
        """A function gives one result for equal operands."""
        return (unknown.name, *map(self.number, unknown.args)) if unknown.op == "opaque" else unknown

    def misses(self, conditions: Sequence[Value]) -> list[Value]:
        return [condition for condition in conditions if self.number(condition) != 1]

    def after(self, move: Move) -> Point:
        return Point(self._opens, self._chosen | {self._name(move.unknown): move.value})

    def moves(self, value: Value, change: int, seen: set[tuple[Atom, bool]]) -> Iterator[Move]:
        """Each may change `value` by as much, or a little more."""
        for part, factor in value.parts if isinstance(value, Term) and change else ():
            now = self._of_atom(part)
            wanted = max(part.low, min(part.high, now + _share(change, factor)))
            if wanted != now and (part, wanted > now) not in seen:
                seen.add((part, wanted > now))
                if not self._computes(part):
                    yield Move(part, wanted)
                    continue
                for operand, needed in self._operands_for(part, now, wanted):
                    yield from self.moves(operand, needed - self.number(operand), seen)

    def _operands_for(self, part: Atom, now: int, wanted: int) -> list[tuple[Value, int]]:
        """Operands, each with a value at which the atom would come to what is wanted, or nearer."""
        a, b = part.args[0], part.args[-1]
        match part.op:
            case "ge":
                return [(a, wanted - 1)]
            case "eq":
                return [(a, 0)] if wanted else [(a, 1), (a, -1)]
            case "and":
                return [(a, wanted), (b, wanted)]
            case "when":
                return [(b, wanted), (a, 0)] if self.number(a) else [(a, 1)]
            case "named":
                return [(a, wanted)]
        divisor = self.number(b)
        return [(a, wanted * divisor + (divisor - 1) * (wanted < now))] if divisor < _WRAP else []


def _share(change: int, factor: int) -> int:
    """The quotient, rounded away from 0."""
    return -(-change // factor) if (change > 0) == (factor > 0) else change // factor


class Points:
    """Those that have answered the last questions."""

    def __init__(self, opens: Opens = lambda _: False) -> None:
        self._points = deque([Point(opens, {})], maxlen=_POINTS_KEPT)

    def meeting(self, conditions: Sequence[Value]) -> Point | None:
        """One at which all hold. None says nothing. No term may vary by thread."""
        point = min(self._points, key=lambda point: len(point.misses(conditions)))
        misses, tried = point.misses(conditions), set[Move]()
        for _ in range(_MOST_MOVES):
            if not misses:
                break
            options = []
            for move in islice(filterfalse(tried.__contains__, point.moves(misses[0], 1, set())), _CHOICES):
                moved = point.after(move)
                options.append((moved.misses(conditions), moved, move))
                if not options[-1][0]:
                    break
            if not options:
                return None
            misses, moved, move = min(options, key=lambda option: len(option[0]))
            tried |= {move, Move(move.unknown, point.number(move.unknown.term))}
            point = moved
        if misses:
            return None
        if point not in self._points:
            self._points.appendleft(point)
        return point
