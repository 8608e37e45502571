"""Writes terms as SMT-LIB: over the integers, or over bit-vectors that are wide enough for nothing to wrap."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from fenceproof.terms import algebra as t
from fenceproof.terms.term import COUNT, Atom, Term, Value, is_finite

_CONDITIONS = ("ge", "eq", "and")
NONLINEAR = ("mul", "ratio", "bits", "named")


class IntegerScript:
    """Unless `precise`, an operation that is not linear may give anything within its bounds."""

    sort, plus, times, at_least = "Int", "+", "*", ">="

    def __init__(self, precise: bool) -> None:
        self.precise, self.abstracted = precise, False
        self.lines: list[str] = []
        self._names: dict[Atom, str] = {}
        self._functions: dict[Hashable, str] = {}

    def constant(self, value: int) -> str:
        return str(value) if value >= 0 else f"(- {-value})"

    def decode(self, value: int) -> int:
        return value

    def number(self, value: Value) -> str:
        if isinstance(value, int):
            return self.constant(value)
        summands = [
            self._atom(part) if factor == 1 else f"({self.times} {self.constant(factor)} {self._atom(part)})"
            for part, factor in value.parts
        ]
        summands += [self.constant(value.const)] if value.const else []
        return summands[0] if len(summands) == 1 else f"({self.plus} {' '.join(summands)})"

    def truth(self, p: Value) -> str:
        if isinstance(p, int):
            return "true" if p else "false"
        part, holds = t.sole_atom(p) or (None, True)
        if part is None or part.op not in _CONDITIONS:
            return f"(= {self.number(p)} {self.constant(1)})"
        return self._name(part) if holds else f"(not {self._name(part)})"

    def _atom(self, part: Atom) -> str:
        name = self._name(part)
        return f"(ite {name} {self.constant(1)} {self.constant(0)})" if part.op in _CONDITIONS else name

    def _name(self, part: Atom) -> str:
        if part not in self._names:
            body, is_free = self._definition(part)
            name = self._names[part] = f"t{len(self._names)}"
            sort = "Bool" if part.op in _CONDITIONS else self.sort
            self.lines.append(f"(define-fun {name} () {sort} {body})" if body else f"(declare-const {name} {sort})")
            if is_free and is_finite(part.low):
                self.lines.append(f"(assert ({self.at_least} {name} {self.constant(part.low)}))")
            if is_free and is_finite(part.high):
                self.lines.append(f"(assert ({self.at_least} {self.constant(part.high)} {name}))")
        return self._names[part]

    def _definition(self, part: Atom) -> tuple[str, bool]:
        """Its text, if it has one, and whether only its bounds constrain it."""
        match part.op, part.args:
            case "ge" | "eq", (a,):
                return f"({self.at_least if part.op == 'ge' else '='} {self.number(a)} {self.constant(0)})", False
            case "and", (p, q):
                return f"(and {self.truth(p)} {self.truth(q)})", False
            case "when", (p, a):
                return f"(ite {self.truth(p)} {self.number(a)} {self.constant(0)})", False
            case "div" | "block", (a, int(divisor)):
                return self._quotient(self.number(a), divisor), False
            case _, ():
                return "", True
            case "opaque", _ if part.name[0] == COUNT:  # its lemmas say all that is known
                return "", True
        if (part.op in NONLINEAR or part.op == "loaded") and not self.precise:
            self.abstracted = True
            return "", True
        operands = [self.number(arg) for arg in part.args]
        if part.op == "named":
            return operands[0], False
        if part.op in NONLINEAR:
            return self._nonlinear(part.op, *operands), False
        key = (part.op, part.name, len(operands))
        if key not in self._functions:
            self._functions[key] = f"f{len(self._functions)}"
            self.lines.append(
                f"(declare-fun {self._functions[key]} ({' '.join([self.sort] * len(operands))}) {self.sort})"
            )
        return f"({self._functions[key]} {' '.join(operands)})", True

    def _quotient(self, a: str, divisor: int) -> str:
        return f"(div {a} {divisor})"

    def _nonlinear(self, op: str, a: str, b: str) -> str:
        if op == "bits":
            return f"(bv2nat (bvand ((_ int2bv 128) {a}) ((_ int2bv 128) {b})))"
        return f"(* {a} {b})" if op == "mul" else f"(ite (> {b} 0) (div {a} {b}) 0)"


class BitVectorScript(IntegerScript):
    plus, times, at_least = "bvadd", "bvmul", "bvsge"

    def __init__(self, width: int, precise: bool = True) -> None:
        super().__init__(precise)
        self.width, self.sort = width, f"(_ BitVec {width})"

    def constant(self, value: int) -> str:
        return f"(_ bv{value % (1 << self.width)} {self.width})"

    def decode(self, value: int) -> int:
        return value - (value >> self.width - 1 << self.width)

    def _quotient(self, a: str, divisor: int) -> str:
        if not divisor & divisor - 1:
            return f"(bvashr {a} {self.constant(divisor.bit_length() - 1)})"
        by = self.constant(divisor)
        return f"(ite (bvslt {a} {self.constant(0)}) (bvnot (bvudiv (bvnot {a}) {by})) (bvudiv {a} {by}))"

    def _nonlinear(self, op: str, a: str, b: str) -> str:
        zero = self.constant(0)
        if op == "ratio":
            return f"(ite (bvsgt {b} {zero}) (bvudiv {a} {b}) {zero})"
        return f"({'bvmul' if op == 'mul' else 'bvand'} {a} {b})"


def width_for(values: Iterable[Value], precise: bool = True) -> int | None:
    """The bits that hold every value and every operand in them; None if one has no bound."""
    pending, seen, largest = list(values), set[Atom](), 1
    for value in pending:
        if isinstance(value, Term):
            largest = max(
                largest, abs(value.const) + sum(abs(f) * max(-part.low, part.high) for part, f in value.parts)
            )
            for part in {part for part, _ in value.parts} - seen:
                seen.add(part)
                pending += part.args if precise or part.op not in (*NONLINEAR, "loaded") else ()
        else:
            largest = max(largest, abs(value))
    return largest.bit_length() + 2 if is_finite(largest) else None
