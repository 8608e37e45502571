"""The quotients that count how often a value has overflowed its register."""

from __future__ import annotations

from fenceproof.terms.rewrite import at_thread, transform
from fenceproof.terms.term import Atom, Term, Value, is_varying, symbolic_part

_CLOSE = 1 << 20


def is_wrap(part: Atom) -> bool:
    """Whether it counts overflows. A factor of the value that overflows makes the divisor smaller."""
    return part.op == "div" and isinstance(divisor := part.args[1], int) and divisor >= 1 << 26


def is_signed_wrap(part: Atom) -> bool:
    """Such a one is offset by about half its divisor, and so is 0 for values near 0."""
    if not (is_wrap(part) and isinstance(size := part.args[0], Term) and isinstance(whole := part.args[1], int)):
        return False
    return abs(2 * size.const - whole) < whole // 2


def wrapped_alike(condition: Term) -> Value:
    """As it is if signed values that lie close together overflow in all threads or in none."""

    def leaf(part: Atom) -> Value | None:
        if not (is_signed_wrap(part) and isinstance(size := part.args[0], Term) and size.lanes):
            return None
        is_close = size.lanes.high - size.lanes.low < _CLOSE and not is_varying(symbolic_part(size))
        return at_thread(part.term, 0) if is_close else None

    return transform(condition, lambda term: not term.varying, leaf)
