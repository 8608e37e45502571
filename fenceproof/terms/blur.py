"""Replaces a large term by an unknown that keeps its identity, its range, its stride, and which threads agree on it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial

from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import transform
from fenceproof.terms.term import (
    BLURRED,
    Atom,
    Lanes,
    Term,
    Value,
    atom,
    concrete_part,
    is_concrete,
    is_data,
    is_varying,
    memo,
    per_thread,
    spacing,
    span,
    stride,
    symbolic_part,
    symbols_of,
    thread_values,
    threads_in,
)
from fenceproof.terms.turns import turns_in
from fenceproof.terms.wraps import is_wrap

_WIDE = 1 << 20  # no shared address, stage or parity has so many values
_FOR_WRAPS = 3  # the patience up to which a value far wider than its register gets a name
_DEEPEST, _LARGEST, _LARGEST_DATA = 3, 24, 10


def blur_if_large(value: Value, bits: int, patience: int) -> Value:
    """A higher `patience` keeps larger terms."""
    if isinstance(value, int) or turns_in(value):
        return value
    if bits == 32 and patience <= _FOR_WRAPS and value.high - value.low >> 48 and not (value.varying or _counts(value)):
        return blur(value, bits)
    if patience <= _FOR_WRAPS and _divides_wrapped_data(value):
        return blur(value, bits)
    if value.size <= _DEEPEST * patience:
        return value
    is_large = value.size > _LARGEST * patience
    if not (is_large or value.varying) and [leaf.op for leaf in value.leaves] == ["named"]:
        return value  # such as the stage at which a loop of that length ends
    if value.varying and any(symbol.op in ("loaded", "opaque") for symbol in value.symbols):
        is_large = value.size > _LARGEST_DATA * patience
    elif value.high - value.low >= _WIDE:
        is_large |= value.depth > _DEEPEST * patience
    elif value.varying or value.size <= 4 * _LARGEST * patience:
        is_large = False
    return blur(value, bits) if is_large else value


def _divides_wrapped_data(value: Term) -> bool:
    """Such as a trip count from two loaded ends. As two atoms it would have no residue."""
    if len(value.parts) != 2 or value.varying or value.high - value.low < _WIDE:
        return False
    (a, _), (b, _) = value.parts
    return a.op == b.op == "div" and a.args[0] is b.args[0] and is_wrap(a) != is_wrap(b) and is_data(value)


@memo
def is_linear(value: Value) -> bool:
    """In its symbols and named terms."""
    parts = (part for part, _ in value.parts if part.op != "named") if isinstance(value, Term) else ()
    return all(part.op not in ("mul", "ratio", "bits") and all(map(is_linear, part.args)) for part in parts)


def opened(value: Value, keeps: Callable[[Atom], bool]) -> Value:
    """With the definitions of its named terms, but for the atoms that it `keeps` whole."""

    @cache
    def leaf(part: Atom) -> Value | None:
        return part.term if keeps(part) else visit(part.args[0]) if part.op == "named" else None

    visit = partial(transform, skip=lambda term: not term.parts, leaf=leaf)
    return visit(value)


def _counts(value: Term) -> bool:
    return any(symbol.op == "local" for symbol in value.symbols)


@memo
def blur(value: Term, bits: int) -> Value:
    if bits == 1:
        part, holds = t.sole_atom(value) or (None, True)
        if part is None:
            return _unknown(value, 0, 1)
        if not holds:
            return t.negate(blur(part.term, 1))
        if part.op == "and" and any(map(is_concrete, part.args)):  # a role's own test keeps what other roles test too
            return t.both(*(blur(side, 1) if isinstance(side, Term) and side.parts else side for side in part.args))
        return _unknown(value, 0, 1)
    half = 1 << bits - 1
    if value.high - value.low >= 2 * half:
        if value.lanes and isinstance(common := symbolic_part(value), Term) and not common.varying:
            return t.add(concrete_part(value), blur(common, bits))
        step = min(stride(value) & -stride(value), half)
        return t.scale(_unknown(t.div(t.signed(value, bits), step), -half // step, half // step - 1), step)
    concrete, step = concrete_part(value), spacing(symbolic_part(value))
    rest = t.div(t.sub(value, concrete), step)
    return t.add(concrete, t.scale(_unknown(rest, *span(rest)), step))


def _unknown(value: Value, low: int, high: int) -> Value:
    if isinstance(value, int) or (value.size == 1 and not value.lanes):
        return value
    if not value.varying:
        return atom("named", (value,), low, high)
    form, classes = _factored(value)
    return _applied(form, roots_of([value]), classes, low, high)


def _applied(form: Hashable, roots: Sequence[Value], classes: Value, low: int, high: int) -> Value:
    return atom("opaque", (classes, *roots), low, high, (BLURRED, form))


def function_of(form: Hashable, values: Sequence[Value], low: int, high: int) -> Value:
    """An unknown that all threads agree on. `form` must determine it, given the symbols of `values`."""
    return _applied(form, roots_of(values), 0, low, high)


def roots_of(values: Sequence[Value]) -> list[Value]:
    """The symbols that may be renamed or given values, so they must stay in sight."""
    return [s.term for s in sorted(symbols_of(values), key=lambda symbol: symbol.index) if not s.args]


@memo
def _numbering() -> dict[Hashable, int]:
    return {}


def _classes(rows: Sequence[Hashable]) -> Value:
    numbers = _numbering()
    return per_thread([numbers.setdefault(row, len(numbers)) for row in rows])


@memo
def _factored(value: Term) -> tuple[Value, Value]:
    """The term with a placeholder for each table of lanes, and a number for each thread's row of those tables."""
    tables: dict[Lanes, Value] = {}

    def placeholder(table: Lanes) -> Value:
        return tables.setdefault(table, atom("input", (), -(1 << 130), 1 << 130, ("table", len(tables))))

    if (known := _as_blurred(value)) and not any(map(is_varying, known.args[1:])):
        return atom(known.op, (-1, *known.args[1:]), known.low, known.high, known.name), known.args[0]
    form = transform(value, lambda term: not term.varying, lanes=placeholder)
    return form, _classes_of_tables(tuple(tables))


@memo
def _classes_of_tables(tables: tuple[Lanes, ...]) -> Value:
    return _classes(list(zip(*(table.values for table in tables), strict=True)))


def blurred_result(name: str, inputs: Sequence[Value], low: int, high: int) -> Value:
    """What blurring would make of an operation that we do not compute, without the cost of building its term."""
    parts = [_factored(value) if isinstance(value, Term) and value.varying else (value, 0) for value in inputs]
    forms, tables = zip(*parts, strict=True)
    return _applied((name, forms), roots_of(inputs), _joint_classes(tables), low, high)


@memo
def _joint_classes(tables: tuple[Value, ...]) -> Value:
    threads = threads_in(tables)
    return _classes(list(zip(*(thread_values(table, threads) for table in tables), strict=True)))


def agreeing_threads(*values: Value) -> Value:
    """For each thread, the first one that holds the same terms."""
    classes = (_factored(value)[1] for value in values if isinstance(value, Term) and value.varying)
    tables, firsts = [c.lanes.values for c in classes if isinstance(c, Term) and c.lanes], dict[Hashable, int]()
    return per_thread([firsts.setdefault(row, thread) for thread, row in enumerate(zip(*tables, strict=True))] or [0])


def _as_blurred(value: Value) -> Atom | None:
    found = t.sole_atom(value)
    return found[0] if found and found[1] and found[0].op == "opaque" and found[0].name[0] == BLURRED else None


def whole(value: Value, bits: int) -> Value:
    """One unknown for all of a value that differs by thread, so that it is the same function in every lane."""
    if isinstance(value, int) or not value.varying or is_concrete(value) or _as_blurred(value):
        return value
    half = 1 << bits - 1
    fits = -half <= value.low and value.high < 2 * half and value.high - value.low < 2 * half
    return _unknown(value, value.low, value.high) if fits else _unknown(t.signed(value, bits), -half, half - 1)


def commuted(name: str, a: Value, b: Value, bits: int, low: int, high: int) -> Value | None:
    """A commutative operation on one function of two lanes. Both lanes then hold one value, as in a butterfly."""
    if not (_as_blurred(a) or _as_blurred(b)):
        return None
    x, y = _as_blurred(whole(a, bits)), _as_blurred(whole(b, bits))
    if not (x and y and x.name == y.name and x.args[1:] == y.args[1:]):
        return None
    threads = threads_in((x.args[0], y.args[0]))
    pairs = zip(thread_values(x.args[0], threads), thread_values(y.args[0], threads), strict=True)
    return _applied((name, x.name), x.args[1:], _classes([frozenset(pair) for pair in pairs]), low, high)


def of_teams(
    name: str, value: Value, teams: Sequence[Sequence[int]], threads: int, low: int, high: int, *more: Value
) -> Value:
    """An unknown function of what all the lanes of a team hold, and of each lane's own `more`."""
    form: Hashable = value
    rows = [-1] * threads
    if isinstance(value, Term) and value.varying:
        form, classes = _factored(value)
        own = thread_values(classes, threads)
    else:
        own = [0] * threads
    numbers = _numbering()
    for team in teams:
        row = numbers.setdefault(tuple((thread % 32, own[thread]) for thread in team), len(numbers))
        for thread in team:
            rows[thread] = row
    return _applied((name, form), [*roots_of([value]), *more], per_thread(rows), low, high)
