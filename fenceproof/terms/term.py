"""Hash-consed terms: a constant, plus a concrete value for each thread, plus multiples of atoms.

Terms are unbounded integers; a register holds its term modulo two to its width. A truth value is 0 or 1.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache, reduce
from math import gcd
from typing import Any, TypeVar, cast

UNBOUNDED = 1 << 240
_FINITE = 1 << 140  # no bound that stems from UNBOUNDED shrinks this far

F = TypeVar("F", bound=Callable[..., Any])
_resets: list[Callable[[], None]] = []


def memo(function: F) -> F:
    """Caches a function of terms until `forget`."""
    cached = cache(function)
    _resets.append(cached.cache_clear)
    return cast(F, cached)


def forget() -> None:
    """Frees every term. Those made earlier must not be used again."""
    for reset in _resets:
        reset()


def terms_made() -> int:
    """A measure of work that is the same on every machine."""
    return len(_terms)


def is_finite(bound: int) -> bool:
    return -_FINITE < bound < _FINITE


class Lanes:
    """A value for each thread of the CTA. That of thread 0 is 0, so that equal terms have one form."""

    __slots__ = ("high", "low", "stride", "values")

    def __init__(self, values: tuple[int, ...]) -> None:
        self.values = values
        self.low, self.high, self.stride = min(values), max(values), gcd(*values)


class Atom:
    """A symbol, or an operation that is not linear. `name` tells symbols and uninterpreted functions apart."""

    __slots__ = ("args", "depth", "high", "index", "leaves", "low", "name", "op", "size", "symbols", "term", "varying")

    def __init__(self, op: str, name: Any, args: tuple[Value, ...], low: int, high: int) -> None:
        self.op, self.name, self.args, self.low, self.high = op, name, args, low, high
        self.index = len(_atoms)
        terms = [arg for arg in args if isinstance(arg, Term)]
        self.varying: bool = any(term.varying for term in terms)
        kind = name[0] if op == "opaque" else None
        inner = [] if (op in _FOLDED and not self.varying) or kind in (BLURRED, COUNT, BALLOT, TICKET) else terms
        self.size: int = 1 + sum(term.size for term in inner)  # as a tree
        self.depth: int = max((term.depth for term in inner), default=0) + bool(inner)
        # What a quick query takes as its unknowns.
        self.leaves: frozenset[Atom] = (
            frozenset((self,))
            if op in _LEAVES or op in _FOLDED
            else reduce(_joined, [term.leaves for term in terms], frozenset())
        )
        if kind in (COUNT, TICKET):  # lemmas tie it to others
            self.leaves = self.leaves.union(*(term.leaves for term in terms))
        own = frozenset((self,)) if op in _LEAVES else frozenset()
        self.symbols: frozenset[Atom] = reduce(_joined, [term.symbols for term in terms], own)
        self.term = _term(0, ((self, 1),), None)

    def __repr__(self) -> str:
        name = "" if self.name is None else f"[{self.name}]"
        return f"{self.op}{name}" + (f"({', '.join(map(repr, self.args))})" if self.args else "")


# input: a parameter or CTA index. base: a buffer's address / 256. local: exists only on one path, and a state
# stands for all its values. loaded: memory at launch. opaque: an operation that we do not compute. turn: the position
# of a ring, of which no path knows anything.
_LEAVES = frozenset(("input", "base", "local", "loaded", "opaque", "turn"))
# named: equal to its operand, which only a precise query looks at.
_FOLDED = ("named", "loaded")
BLURRED = "a value that depends on data"  # starts the name of an opaque atom that stands for a large term
COUNT, BALLOT, TICKET = "a sum over threads", "the votes of a warp", "a ticket"  # and of those that give ranks
ITERATION = "an iteration"  # ends the name of one that is no data, but counts a loop in each thread


def _joined(a: frozenset[Atom], b: frozenset[Atom]) -> frozenset[Atom]:
    """One of the two if it can be, since most terms of a long sum have the same."""
    return a if a is b or b <= a else b if a <= b else a | b


class Term:
    __slots__ = ("const", "depth", "high", "lanes", "leaves", "low", "magnitude", "parts", "size", "symbols", "varying")

    def __init__(self, const: int, parts: tuple[tuple[Atom, int], ...], lanes: Lanes | None) -> None:
        self.const, self.parts, self.lanes = const, parts, lanes
        low, high = (const + lanes.low, const + lanes.high) if lanes else (const, const)
        magnitude, varying = max(-low, high), lanes is not None
        symbols: frozenset[Atom] = frozenset()
        leaves, size, depth = symbols, 0, 0
        for atom, factor in parts:
            size, depth = size + atom.size, max(depth, atom.depth)
            leaves = _joined(leaves, atom.leaves) if leaves else atom.leaves
            low += factor * (atom.low if factor > 0 else atom.high)
            high += factor * (atom.high if factor > 0 else atom.low)
            magnitude = max(magnitude, abs(factor))
            varying = varying or atom.varying
            symbols = _joined(symbols, atom.symbols) if symbols else atom.symbols
        self.low: int = low
        self.high: int = high
        self.magnitude: int = magnitude
        self.varying: bool = varying
        self.symbols: frozenset[Atom] = symbols
        self.leaves: frozenset[Atom] = leaves
        self.size: int = size
        self.depth: int = depth

    def __repr__(self) -> str:
        pieces = [repr(atom) if factor == 1 else f"{factor}*{atom!r}" for atom, factor in self.parts]
        pieces += [f"lanes({self.lanes.low}..{self.lanes.high})"] if self.lanes else []
        return " + ".join(pieces + ([str(self.const)] if self.const else []))


Value = int | Term

_atoms: dict[Hashable, Atom] = {}
_terms: dict[Hashable, Term] = {}
_lanes: dict[tuple[int, ...], Lanes] = {}
_resets += [_atoms.clear, _terms.clear, _lanes.clear]


def _term(const: int, parts: tuple[tuple[Atom, int], ...], lanes: Lanes | None) -> Term:
    key = (const, parts, lanes)
    term = _terms.get(key)
    if term is None:
        term = _terms[key] = Term(const, parts, lanes)
    return term


def assemble(const: int, parts: tuple[tuple[Atom, int], ...], lanes: Lanes | None = None) -> Value:
    """`parts` must be in the order of the atoms' indices, with no zero factor."""
    return _term(const, parts, lanes) if parts or lanes else const


def linear(factors: Mapping[Atom, int], concrete: Value = 0) -> Value:
    parts = tuple(sorted(((a, f) for a, f in factors.items() if f), key=lambda part: part[0].index))
    return assemble(concrete, parts) if isinstance(concrete, int) else assemble(concrete.const, parts, concrete.lanes)


def atom(op: str, args: tuple[Value, ...], low: int, high: int, name: Any = None) -> Value:
    if low == high:
        return low
    key = (op, name, args, low, high) if op in _LEAVES else (op, args)
    found = _atoms.get(key)
    if found is None:
        found = _atoms[key] = Atom(op, name, args, low, high)
    return found.term


def per_thread(values: Sequence[int]) -> Value:
    first = values[0]
    offsets = tuple([value - first for value in values] if first else values)
    lanes = _lanes.get(offsets)
    if lanes is None:
        if not any(offsets):
            return first
        lanes = _lanes[offsets] = Lanes(offsets)
    return _term(first, (), lanes)


def is_concrete(value: Value) -> bool:
    return isinstance(value, int) or not value.parts


def concrete_part(value: Value) -> Value:
    return value if isinstance(value, int) else assemble(value.const, (), value.lanes)


def symbolic_part(value: Value) -> Value:
    return 0 if isinstance(value, int) else assemble(0, value.parts)


def thread_values(value: Value, threads: int) -> Sequence[int]:
    """The concrete part of `value`, for each thread."""
    if isinstance(value, int):
        return [value] * threads
    const = value.const
    return [const + offset for offset in value.lanes.values] if value.lanes else [const] * threads


def threads_in(values: Iterable[Value]) -> int:
    """How many entries their tables of lanes have; 1 if they have none."""
    return max((len(v.lanes.values) for v in values if isinstance(v, Term) and v.lanes), default=1)


def each_thread(function: Callable[..., int], *values: Value) -> Value:
    """Applies `function` to concrete values."""
    threads = threads_in(values)
    return per_thread(list(map(function, *(thread_values(value, threads) for value in values))))


def span(value: Value) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value.low, value.high)


def within(value: Value, low: int, high: int) -> Value:
    """Records bounds that hold for `value` on every path."""
    if isinstance(value, Term):
        if low > value.low:
            value.low = low
        if high < value.high:
            value.high = high
        if value.low == value.high:
            return value.low
    return value


def stride(value: Value) -> int:
    """A number that divides every value that `value` can take; 0 for the constant 0."""
    if isinstance(value, int):
        return abs(value)
    return gcd(value.const, value.lanes.stride if value.lanes else 0, *(factor for _, factor in value.parts))


def is_varying(value: Value) -> bool:
    return isinstance(value, Term) and value.varying


def size_of(value: Value) -> int:
    return 0 if isinstance(value, int) else value.size


@memo
def spacing(value: Value) -> int:
    """As `stride`, but it looks into the choices that a remainder loop leaves behind."""
    parts = value.parts if isinstance(value, Term) else ()
    steps = (factor * (spacing(part.args[1]) if part.op == "when" else 1) for part, factor in parts)
    return gcd(stride(concrete_part(value)), *steps)


def atoms_in(values: Iterable[Value]) -> list[Atom]:
    """At any depth, the outermost first."""
    found, pending = dict[Atom, None](), list(values)
    for value in pending:
        new = [part for part, _ in value.parts if part not in found] if isinstance(value, Term) else []
        found |= dict.fromkeys(new)
        pending += (argument for part in new for argument in part.args)
    return list(found)


def symbols_of(values: Iterable[Value]) -> set[Atom]:
    return {symbol for value in values if isinstance(value, Term) for symbol in value.symbols}


def leaves_of(values: Iterable[Value]) -> set[Atom]:
    return {leaf for value in values if isinstance(value, Term) for leaf in value.leaves}


def is_approximate(value: Value) -> bool:
    """Whether it rests on a result that was not computed, so that not all its values may be possible."""
    return isinstance(value, Term) and any(
        symbol.op == "opaque" or (symbol.op == "local" and symbol.name[0] != "loop") for symbol in value.symbols
    )


def is_data(value: Value) -> bool:
    return is_approximate(value) or any(symbol.op == "loaded" for symbol in symbols_of([value]))
