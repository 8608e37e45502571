"""The token that an arrival returns. It holds how many phases have completed since, and ages in its register."""

from __future__ import annotations

from fenceproof.isa.mbarrier import TOKEN_COUNT_BITS
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Value

_AGE = 2 << TOKEN_COUNT_BITS
_BARRIER = 4 * _AGE
STALE = 2  # the age from which on a wait is undefined


def new_token(offset: int, parity: int, pending: Value) -> Value:
    return t.add(t.scale(pending, 2), offset * _BARRIER + parity)


def age_of(token: Value) -> Value:
    return t.mod(t.div(token, _AGE), _BARRIER // _AGE)


def age_tokens(turn: Turn, cta: int, offset: int) -> None:
    """A phase of that barrier has completed."""
    slots = turn.run.kernel.token_slots
    turn.entangled |= bool(slots)
    for group in turn.state.groups if slots else ():
        sides = [side for fold in group.folds for side in (fold.merged, *(values for _, values in fold.waiting))]
        for values in filter(None, (group.values, *sides)) if group.cta == cta else ():
            for slot in slots:
                token = values[slot]
                ages = t.both(t.equal(t.div(token, _BARRIER), offset), t.less(age_of(token), STALE))
                values[slot] = t.add(token, t.scale(ages, _AGE))
