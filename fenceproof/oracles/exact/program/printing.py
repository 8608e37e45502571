"""Writes values into a formula, each term once."""

from __future__ import annotations

from fenceproof.oracles.exact.formula import FALSE, TRUE, Formula, and_, ite, not_, or_
from fenceproof.oracles.exact.program.values import COMPARISONS, Term, Value, bottom_up


def _sort(bits: int) -> str:
    return "Bool" if bits == 1 else f"(_ BitVec {bits})"


class Printer:
    def __init__(self, formula: Formula) -> None:
        self._formula = formula
        self._names: dict[Term, str] = {}
        self.symbols: dict[Term, str] = {}

    def __call__(self, value: Value, bits: int = 1) -> str:
        if isinstance(value, int):
            return (TRUE if value else FALSE) if bits == 1 else f"(_ bv{value} {bits})"
        for term in bottom_up(value, self._names):
            self._names[term] = self._formula.name(self._text(term), _sort(term.bits))
        return self._names[value]

    def _text(self, term: Term) -> str:
        op, args, bits = term.op, term.args, term.bits
        if op == "symbol":
            name = self.symbols[term] = self._formula.fresh("value", _sort(bits))
            if (term.low, term.high) != (0, (1 << bits) - 1):
                self._formula.require(
                    f"(and (bvule {self(term.low, bits)} {name}) (bvule {name} {self(term.high, bits)}))"
                )
            return name
        if op == "if":
            test, then, otherwise = map(self, args)
            return or_(and_(test, then), and_(not_(test), otherwise))
        if op == "ite":
            return ite(self(args[0]), self(args[1], bits), self(args[2], bits))
        if op == "cases":
            text = self(args[0][0], bits)
            for constant, condition in args[1:]:
                text = ite(self(condition), self(constant, bits), text)
            return text
        if op == "extract":
            return f"((_ extract {bits - 1} 0) {self(args[0])})"
        if op in ("zero_extend", "sign_extend"):
            return f"((_ {op} {bits - args[0].bits}) {self(args[0])})"
        width = args[2] if op in COMPARISONS else bits
        return f"({op} {self(args[0], width)} {self(args[1], width)})"
