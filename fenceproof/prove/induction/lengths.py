"""Frees the length of a loop again after its exit has fixed it.

A counter that indexes shared memory is followed value by value, so each length leaves the loop as a case of its own,
and a later loop of that length would be run once for each. One state stands for them all if it says of each array
that it is written up to an end which grows with the length.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from operator import is_
from typing import NamedTuple

from fenceproof.analyze.program import NO_LOOP
from fenceproof.machine.run import Run
from fenceproof.machine.state.tables import State
from fenceproof.prove.induction.forgetting import forget_settled_accesses
from fenceproof.terms import algebra as t
from fenceproof.terms.facts import Facts
from fenceproof.terms.rewrite import runs_of
from fenceproof.terms.term import Term

_LONG = 16  # no ring of `cp.async` has so many stages
_SHORTEST = 9  # that is freed. The next loop may have taken a few unrolled steps, which shorter ones would not allow.


class _Array(NamedTuple):
    cta: int
    origin: int
    size: int  # of an element

    def end(self, length: int) -> int:
        return self.origin + self.size * length

    def bytes_beyond_shortest(self, length: int) -> int:
        return (1 << self.end(length)) - (1 << self.end(_SHORTEST))


class Lengths:
    def __init__(self, run: Run) -> None:
        self._run, self._numbering = run, run.memo.written
        self._last_exits: dict[Hashable, tuple[int, dict[int, int]]] = {}
        self._arrays: dict[Term, list[_Array]] = {}

    def free(self, state: State, before: Facts) -> bool:
        """Gives whether it has made the state more general. `before` is what was known a round ago."""
        if self._arrays:
            forget_settled_accesses(self._run, state)
        for form, (length, most) in list(state.facts.ranges.items()) if state.leaves != NO_LOOP else ():
            low, high = before.bounds(form)
            if _SHORTEST <= length == most and low < high and all(symbol.op == "input" for symbol in form.symbols):
                written = self._written(state)
                if form not in self._arrays and length > _LONG:
                    self._learn(state, form, length, written)
                if form in self._arrays and self._open_ends(state, form, length, written):
                    state.facts.drop(partial(is_, form), thoroughly=True)
                    state.facts.confine(form, _SHORTEST, high)
                    return True
        return False

    def _written(self, state: State) -> dict[int, int]:
        written = {cta: self._numbering.sets[number] for cta, number in state.written.items()}
        for (cta, start), end in state.filled.items():
            written[cta] |= (1 << max(start, state.facts.bounds(end)[0])) - (1 << start)
        return written

    def _learn(self, state: State, form: Term, length: int, written: dict[int, int]) -> None:
        """The bytes by which the exits at two neighbouring lengths differ are taken for one element of each array."""
        place = form, tuple((group.cta, group.mask, group.pc) for group in state.groups)
        other, theirs = self._last_exits.get(place, (0, {}))
        self._last_exits[place] = length, written
        if abs(other - length) == 1:
            differences = ((cta, bits ^ theirs.get(cta, 0)) for cta, bits in written.items())
            runs = ((cta, end, end - start) for cta, bits in differences for start, end in runs_of(bits))
            arrays = (_Array(cta, end - size * max(other, length), size) for cta, end, size in runs)
            # A loop that writes no more for being longer has a ring, and widening deals with that.
            if growing := [array for array in arrays if array.end(_SHORTEST) >= 0]:
                self._arrays[form] = growing

    def _open_ends(self, state: State, form: Term, length: int, written: dict[int, int]) -> bool:
        """Only if the state really has those bytes, for then it is the case of its own length."""
        arrays = self._arrays[form]
        if any(array.bytes_beyond_shortest(length) & ~written.get(array.cta, 0) for array in arrays):
            return False
        for array in arrays:
            bits = self._numbering.sets[state.written.get(array.cta, 0)] & ~array.bytes_beyond_shortest(length)
            state.written[array.cta] = self._numbering.number(bits)
            state.filled[array.cta, array.end(_SHORTEST)] = t.add(t.scale(form, array.size), array.origin)
        return True
