"""What one path knows: bounds and excluded values of linear forms, and the residues of atoms."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import gcd

from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import transform
from fenceproof.terms.term import (
    UNBOUNDED,
    Atom,
    Term,
    Value,
    assemble,
    atom,
    concrete_part,
    is_finite,
    leaves_of,
    memo,
    span,
    symbols_of,
)
from fenceproof.terms.wraps import is_signed_wrap, is_wrap

_ANY = (-UNBOUNDED, UNBOUNDED)


class Contradiction(Exception):
    """No input takes this path."""


@memo
def form_of(term: Term) -> tuple[Term, int]:
    """The symbolic part as a multiple of a form, whose factors are coprime and start positive."""
    times = gcd(*(factor for _, factor in term.parts)) * (1 if term.parts[0][1] > 0 else -1)
    form = assemble(0, tuple((part, factor // times) for part, factor in term.parts))
    assert isinstance(form, Term)
    return form, times


@memo
def _wraps(value: Value) -> bool:
    parts = value.parts if isinstance(value, Term) else ()
    return any(is_wrap(part) or (part.op != "named" and any(map(_wraps, part.args))) for part, _ in parts)


class Facts:
    __slots__ = ("_bounds", "_settled", "holes", "ranges", "residues")

    def __init__(self) -> None:
        self.ranges: dict[Term, tuple[int, int]] = {}
        self.holes: dict[Term, frozenset[int]] = {}
        self.residues: dict[Atom, tuple[int, int]] = {}  # modulus, remainder
        self._changed()

    def _changed(self) -> None:
        self._bounds: dict[Term, tuple[int, int]] = {}
        self._settled: dict[Term, Value] = {}

    def copy(self) -> Facts:
        other = Facts()
        other.ranges, other.holes, other.residues = self.ranges.copy(), self.holes.copy(), self.residues.copy()
        other._bounds, other._settled = self._bounds, self._settled
        return other

    def bounds(self, value: Value) -> tuple[int, int]:
        if isinstance(value, int) or not value.parts:
            return span(value)
        found = self._bounds.get(value)
        if found is None:
            form, times = form_of(value)
            low, high = self._bounds.get(form) or self._form_bounds(form)
            low, high = (low * times, high * times) if times > 0 else (high * times, low * times)
            least, most = span(concrete_part(value))
            found = self._bounds[value] = max(low + least, value.low), min(high + most, value.high)
        return found

    def _form_bounds(self, form: Term) -> tuple[int, int]:
        if len(form.parts) == 1:
            low, high = self._atom_bounds(form.parts[0][0])
        else:
            low = high = 0
            for part, factor in form.parts:
                least, most = self.bounds(part.term)
                low += factor * (least if factor > 0 else most)
                high += factor * (most if factor > 0 else least)
        least, most = self.ranges.get(form, _ANY)
        low, high = max(low, least, form.low), min(high, most, form.high)
        step, remainder = self.residue(form) if self.residues else (1, 0)
        low, high = low + (remainder - low) % step, high - (high - remainder) % step
        holes = self.holes.get(form, ())
        while low in holes:
            low += step
        while high in holes:
            high -= step
        self._bounds[form] = low, high
        return low, high

    def _atom_bounds(self, part: Atom) -> tuple[int, int]:
        match part.op, part.args:
            case "div" | "block", (a, int(divisor)):
                low, high = self.bounds(a)
                return low // divisor, high // divisor
            case "ge", (a,):
                low, high = self.bounds(a)
                return int(low >= 0), int(high >= 0)
            case "eq", (Term() as a,):
                low, high = self.bounds(a)
                if low > 0 or high < 0 or self._never_zero(a):
                    return 0, 0
                return int(low == high), 1
            case "and", (p, q):
                (p_low, p_high), (q_low, q_high) = self.bounds(p), self.bounds(q)
                return min(p_low, q_low), min(p_high, q_high)
            case "when", (p, a):
                (surely, maybe), (low, high) = self.bounds(p), self.bounds(a)
                return (low, high) if surely else (min(low, 0), max(high, 0)) if maybe else (0, 0)
            case "mul", (a, b):
                corners = [x * y for x in self.bounds(a) for y in self.bounds(b)]
                return min(corners), max(corners)
        return part.low, part.high

    def _never_zero(self, a: Term) -> bool:
        if a.lanes:
            return False
        form, times = form_of(a)
        return self.residue(a)[1] != 0 or -a.const // times in self.holes.get(form, ())

    def residue(self, value: Term) -> tuple[int, int]:
        """A modulus, and the remainder that `value` always leaves."""
        modulus, remainder = value.lanes.stride if value.lanes else 0, value.const
        for part, factor in value.parts:
            own, left = self.residues.get(part, (1, 0))
            modulus, remainder = gcd(modulus, factor * own), remainder + factor * left
        return modulus, remainder % modulus

    def truth(self, p: Value) -> bool | None:
        low, high = self.bounds(p)
        if low != high and self.residues:
            low, high = self.bounds(self.settle(p))
        return bool(low) if low == high else None

    def settle(self, value: Value) -> Value:
        """An equal term without the atoms whose value or residue is known."""
        if isinstance(value, int) or not value.parts:
            return value
        found = self._settled.get(value)
        if found is None:
            low, high = self.bounds(value)
            found = low if low == high else transform(value, lambda term: not term.parts, self._settle_atom)
            self._settled[value] = found
        return found

    def without_wraps(self, value: Value) -> Value:
        """An equal term without the overflows that this path rules out."""

        def leaf(part: Atom) -> Value | None:
            low, high = self._count_of_wraps(part) if is_wrap(part) else _ANY
            return low if low == high else part.term if part.op == "named" else None

        return transform(value, lambda term: not _wraps(term), leaf)

    def _count_of_wraps(self, wrap: Atom) -> tuple[int, int]:
        """A counter is bounded by the limit that it has been compared with."""
        size, whole = wrap.args
        if isinstance(size, int) or isinstance(whole, Term) or size.lanes or [f for _, f in size.parts] != [1]:
            return self.bounds(wrap.term)
        (low, high), (least, most) = self.tight_bounds(size.parts[0][0]), self.bounds(wrap.term)
        return max(least, (low + size.const) // whole), min(most, (high + size.const) // whole)

    def of_only(self, symbols: frozenset[Atom]) -> Facts:
        """What is known of these symbols alone. Paths that agree on it share one object, and so its results."""
        ranges = frozenset(entry for entry in self.ranges.items() if entry[0].symbols <= symbols)
        return _shared(ranges, frozenset(entry for entry in self.residues.items() if entry[0].symbols <= symbols))

    def _settle_atom(self, part: Atom) -> Value | None:
        low, high = self.bounds(part.term)
        if low == high:
            return low
        if part in self.residues:
            modulus, remainder = self.residues[part]
            # A `block` is a quotient that is never rewritten, or its dividend would be replaced without end.
            block = atom("block", (part.term, modulus), part.low // modulus, part.high // modulus)
            return t.add(t.scale(block, modulus), remainder)
        return part.term if part.op in ("block", "named") else None

    def assume(self, p: Value) -> None:
        """Adds a truth value that is the same in all threads."""
        if isinstance(p, int):
            if not p:
                raise Contradiction
            return
        part, holds = t.sole_atom(p) or (None, True)
        if part is not None and part.op == "and" and holds:
            for side in part.args:
                self.assume(side)
        elif (limit := t.threshold(p)) is not None:
            self.confine(limit, 0, UNBOUNDED)
        elif part is not None and part.op == "eq" and holds:
            self.confine(part.args[0], 0, 0)
        elif part is not None and part.op == "eq":
            self._exclude(part.args[0])
        elif part is not None and part.op == "and" and (sure := [q for q in part.args if self.truth(q)]):
            self.assume(t.negate(part.args[part.args[0] is sure[0]]))
        else:
            self.confine(p, 1, 1)

    def confine(self, value: Value, low: int, high: int) -> None:
        least, most = self.bounds(value)
        if least > high or most < low:
            raise Contradiction
        if isinstance(value, int) or (low <= least and most <= high):
            return
        form, times = form_of(value)
        low, high = (low - value.const, high - value.const) if times > 0 else (value.const - high, value.const - low)
        low, high = -(-low // abs(times)), high // abs(times)
        only = form.parts[0][0] if len(form.parts) == 1 else None
        if only is not None and only.op in ("div", "block") and isinstance(divisor := only.args[1], int):
            self.confine(only.args[0], low * divisor, high * divisor + divisor - 1)
            return
        if only is None and (found := self._unwrapped(form, low, high)):
            self.confine(*found)
            return
        least, most = self.ranges.get(form, _ANY)
        least = max(least, low) if is_finite(low) else least
        most = min(most, high) if is_finite(high) else most
        self.ranges[form] = least, most
        self._changed()
        low, high = self.bounds(form)
        if low > high:
            raise Contradiction
        if low == high and only is None:
            self._learn_residues(form, low)

    def _unwrapped(self, form: Term, low: int, high: int) -> tuple[Value, int, int] | None:
        """The same range of a number itself. Compilers test both ends of one with a single unsigned comparison."""
        (number, unit), (wrap, factor), *others = form.parts
        if others or unit != 1 or not is_wrap(wrap) or -factor != wrap.args[1]:
            return None
        if is_signed_wrap(wrap):  # it must stay in sight, since a path that needs it may be assumed away
            return None
        (first, last), offset = self.bounds(wrap.term), t.sub(wrap.args[0], number.term)
        if last - first > 2 or not isinstance(offset, int):
            return None
        (least, most), low, high = self.bounds(number.term), max(low, -offset), min(high, -factor - offset - 1)
        pieces = ((max(low - factor * k, least), min(high - factor * k, most)) for k in range(first, last + 1))
        left = [piece for piece in pieces if piece[0] <= piece[1]]
        return (number.term, *left[0]) if len(left) == 1 else None

    def _exclude(self, value: Value) -> None:
        low, high = self.bounds(value)
        if isinstance(value, int) or low >= 0:
            self.confine(value, 1, UNBOUNDED)
        elif high <= 0:
            self.confine(value, -UNBOUNDED, -1)
        else:
            form, times = form_of(value)
            self.holes[form] = self.holes.get(form, frozenset()) | {-value.const // times}
            self._changed()

    def _learn_residues(self, form: Term, total: int) -> None:
        learned = False
        known = {part: low for part, _ in form.parts for low, high in [self.bounds(part.term)] if low == high}
        total -= sum(factor * known.get(part, 0) for part, factor in form.parts)
        parts = [(part, factor) for part, factor in form.parts if part not in known]
        for part, factor in parts if len(parts) > 1 else ():
            others = assemble(-total, tuple(p for p in parts if p[0] is not part))
            assert isinstance(others, Term)
            modulus, remainder = self.residue(others)
            common = gcd(factor, modulus)
            if modulus > common and remainder % common == 0:
                modulus //= common
                learned |= self.add_residue(part, modulus, -remainder // common * pow(factor // common, -1, modulus))
        if learned:
            # What the residues now imply need not be kept, so equal knowledge has one form.
            bare = Facts()
            bare.residues = self.residues
            for old in [*self.ranges, *self.holes]:
                if isinstance(value := bare.settle(old), int):
                    low, high = self.ranges.pop(old, _ANY)
                    if value in self.holes.pop(old, ()) or not low <= value <= high:
                        raise Contradiction
            self._changed()

    def add_residue(self, part: Atom, modulus: int, remainder: int) -> bool:
        if part.op == "block" and isinstance(dividend := part.args[0], Term) and isinstance(size := part.args[1], int):
            whole = dividend.parts[0][0]
            known, left = self.residues.get(whole, (1, 0))
            return known % size == 0 and self.add_residue(whole, modulus * size, remainder * size + left % size)
        known, left = self.residues.get(part, (1, 0))
        common = gcd(known, modulus)
        if (remainder - left) % common:
            raise Contradiction
        if common == modulus:
            return False
        steps = (remainder - left) // common * pow(known // common, -1, modulus // common)
        combined = known * modulus // common
        self.residues = {**self.residues, part: (combined, (left + known * steps) % combined)}
        self._changed()
        return True

    def without_laps(self, value: Value) -> Value:
        """An equal term, without the counters of loops whose exit has tied them to other values."""
        for form, (low, high) in self.ranges.items():
            laps = [(part, factor) for part, factor in form.parts if part.op == "local" and part.name[0] == "loop"]
            if low == high and laps and isinstance(value, Term):
                lap, factor = min(laps, key=lambda found: found[0].name[1])
                if (own := dict(value.parts).get(lap)) and own % factor == 0:
                    value = t.sub(value, t.scale(t.sub(form, low), own // factor))
        return value

    def tight_bounds(self, part: Atom) -> tuple[int, int]:
        """Also uses the forms in which the atom is one of several."""
        low, high = self.bounds(part.term)
        for form, (least, most) in self.ranges.items():
            if len(form.parts) > 1 and (factor := dict(form.parts).get(part)):
                rest_low, rest_high = self.bounds(t.sub(form, t.scale(part.term, factor)))
                least, most = (
                    (least - rest_high, most - rest_low) if factor > 0 else (rest_low - most, rest_high - least)
                )
                low, high = max(low, -(-least // abs(factor))), min(high, most // abs(factor))
        return low, high

    def conditions(self, about: Iterable[Value] | None = None, deeply: bool = True) -> list[Value]:
        """All that is known as truth values, or only what bears on `about`; `deeply`, also through named terms."""
        forms = [*dict.fromkeys([*self.ranges, *self.holes, *(part.term for part in self.residues)])]
        if about is not None:
            unknowns = symbols_of if deeply else leaves_of
            reached, chosen = unknowns(about), []
            while linked := [form for form in forms if not reached.isdisjoint(form.symbols if deeply else form.leaves)]:
                forms = [form for form in forms if form not in linked]
                reached |= unknowns(linked)
                chosen += linked
            forms = chosen
        found: list[Value] = []
        for form in forms:
            residue = self.residues.get(form.parts[0][0]) if len(form.parts) == 1 else None
            found += _conditions(form, self.ranges.get(form, _ANY), self.holes.get(form, frozenset()), residue)
        return found

    def drop(self, gone: Callable[[Term], bool], thoroughly: bool = False) -> None:
        """Forgets the forms that are `gone`, and `thoroughly` also the bounds that follow for the rest of them."""
        doomed = [form for form in {**self.ranges, **self.holes} if gone(form)]
        implied = []
        for form in () if thoroughly else doomed:
            lost = assemble(0, tuple(part for part in form.parts if gone(part[0].term)))
            if (rest := t.sub(form, lost)) != 0:
                (low, high), (least, most) = self.bounds(form), self.bounds(lost)
                implied.append((rest, low - most, high - least))
        for form in doomed:
            self.ranges.pop(form, None)
            self.holes.pop(form, None)
        residues = {part: residue for part, residue in self.residues.items() if not gone(part.term)}
        if doomed or len(residues) < len(self.residues):
            self.residues = residues
            self._changed()
        for rest, low, high in implied:
            self.confine(rest, low, high)


@memo
def _shared(
    ranges: frozenset[tuple[Term, tuple[int, int]]], residues: frozenset[tuple[Atom, tuple[int, int]]]
) -> Facts:
    facts = Facts()
    facts.ranges, facts.residues = dict(ranges), dict(residues)
    return facts


@memo
def _conditions(
    form: Term, limits: tuple[int, int], holes: frozenset[int], residue: tuple[int, int] | None
) -> list[Value]:
    low, high = limits
    found = [t.at_least(form, low)] if is_finite(low) else []
    found += [t.at_least(high, form)] if is_finite(high) else []
    found += [t.negate(t.equal(form, hole)) for hole in sorted(holes) if low <= hole <= high]
    found += [t.equal(t.mod(form, residue[0]), residue[1])] if residue else []
    return [condition for condition in found if condition != 1]
