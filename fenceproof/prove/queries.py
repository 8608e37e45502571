"""Turns questions about terms into SMT-LIB over the integers, and remembers the answers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from fenceproof.prove.smt import Z3Session
from fenceproof.terms import algebra as t
from fenceproof.terms.path import Example, NoAnswer
from fenceproof.terms.rewrite import members, transform
from fenceproof.terms.term import Atom, Term, Value, atom, is_finite, is_varying, memo

_QUICK, _PATIENT = 1.0, 10.0  # seconds for a question that only prunes, and for one that decides
_NONLINEAR = {"mul": "(* {} {})", "ratio": "(ite (> {1} 0) (div {0} {1}) 0)", "bits": "(bv2nat (bvand ((_ int2bv 64) {}) ((_ int2bv 64) {})))"}


class AnyThread:
    """One unknown thread of a set, as a symbol for each bit of its index."""

    def __init__(self, mask: int, name: str) -> None:
        self.mask = mask
        self.bits = tuple(atom("local", (), 0, 1, (name, bit)) for bit in range((mask.bit_length() - 1).bit_length()))
        self.index = _affine(self.bits, 0, tuple(1 << bit for bit in range(len(self.bits))))
        self.is_member = _by_cases(self.bits, tuple(mask >> thread & 1 for thread in range(1 << len(self.bits))))

    def value(self, value: Value) -> Value:
        return transform(value, lambda term: not term.varying, lanes=lambda table: _table(self.bits, table.values, self.mask))


def _affine(bits: tuple[Value, ...], start: int, steps: tuple[int, ...]) -> Value:
    total: Value = start
    for bit, step in zip(bits, steps, strict=True):
        total = t.add(total, t.scale(bit, step))
    return total


@memo
def _table(bits: tuple[Value, ...], values: tuple[int, ...], mask: int) -> Value:
    threads = members(mask)
    steps = tuple(
        next((values[i | 1 << bit] - values[i] for i in threads if not i >> bit & 1 and mask >> (i | 1 << bit) & 1), 0)
        for bit in range(len(bits))
    )
    starts = {values[i] - sum(step for bit, step in enumerate(steps) if i >> bit & 1) for i in threads}
    if len(starts) == 1:
        return _affine(bits, starts.pop(), steps)
    return _by_cases(bits, (*values, *(values[-1],) * (1 << len(bits)))[: 1 << len(bits)])


@memo
def _by_cases(bits: tuple[Value, ...], values: tuple[int, ...]) -> Value:
    if min(values) == max(values):
        return values[0]
    half = len(values) // 2
    return t.select(bits[-1], _by_cases(bits[:-1], values[half:]), _by_cases(bits[:-1], values[:half]))


def _number(value: int) -> str:
    return str(value) if value >= 0 else f"(- {-value})"


class _Script:
    def __init__(self, precise: bool) -> None:
        self.precise, self.abstracted = precise, False
        self.lines: list[str] = []
        self._names: dict[Atom, str] = {}
        self._functions: dict[Hashable, str] = {}

    def number(self, value: Value) -> str:
        if isinstance(value, int):
            return _number(value)
        summands = [self._atom(part) if factor == 1 else f"(* {_number(factor)} {self._atom(part)})" for part, factor in value.parts]
        summands += [_number(value.const)] if value.const else []
        return summands[0] if len(summands) == 1 else f"(+ {' '.join(summands)})"

    def truth(self, p: Value) -> str:
        if isinstance(p, int):
            return "true" if p else "false"
        part, holds = t.sole_atom(p) or (None, True)
        if part is None or part.op not in ("ge", "eq", "and"):
            return f"(= {self.number(p)} 1)"
        return self._name(part) if holds else f"(not {self._name(part)})"

    def _atom(self, part: Atom) -> str:
        return f"(ite {self._name(part)} 1 0)" if part.op in ("ge", "eq", "and") else self._name(part)

    def _name(self, part: Atom) -> str:
        if part not in self._names:
            sort, body = self._definition(part)
            name = self._names[part] = f"t{len(self._names)}"
            self.lines.append(f"(define-fun {name} () {sort} {body})" if body else f"(declare-const {name} Int)")
            if not body or body.startswith("(f"):
                self.lines += [f"(assert (>= {name} {_number(part.low)}))"] if is_finite(part.low) else []
                self.lines += [f"(assert (<= {name} {_number(part.high)}))"] if is_finite(part.high) else []
        return self._names[part]

    def _definition(self, part: Atom) -> tuple[str, str]:
        match part.op, part.args:
            case "ge" | "eq", (a,):
                return "Bool", f"({'>=' if part.op == 'ge' else '='} {self.number(a)} 0)"
            case "and", (p, q):
                return "Bool", f"(and {self.truth(p)} {self.truth(q)})"
            case "when", (p, a):
                return "Int", f"(ite {self.truth(p)} {self.number(a)} 0)"
            case "div" | "block", (a, b):
                return "Int", f"(div {self.number(a)} {b})"
            case _, ():
                return "Int", ""
        operands = [self.number(arg) for arg in part.args]
        if part.op in _NONLINEAR and self.precise:
            return "Int", _NONLINEAR[part.op].format(*operands)
        self.abstracted |= part.op in _NONLINEAR
        key = (part.op, part.name, len(operands))
        if key not in self._functions:
            self._functions[key] = f"f{len(self._functions)}"
            self.lines.append(f"(declare-fun {self._functions[key]} ({' '.join(['Int'] * len(operands))}) Int)")
        return "Int", f"({self._functions[key]} {' '.join(operands)})"


class TermSolver:
    def __init__(self, session: Z3Session) -> None:
        self.session = session
        self._answers: dict[Hashable, Example | NoAnswer | None] = {}

    def example(self, conditions: Sequence[Value], wanted: Sequence[Value] = (), threads: int = 1, precise: bool = False) -> Example | None:
        key = (frozenset(conditions), tuple(wanted), threads, precise)
        if key not in self._answers:
            try:
                self._answers[key] = self._solve(list(dict.fromkeys(conditions)), wanted, threads, precise)
            except NoAnswer as error:
                self._answers[key] = error
        if isinstance(answer := self._answers[key], NoAnswer):
            raise answer
        return answer

    def _solve(self, conditions: list[Value], wanted: Sequence[Value], threads: int, precise: bool) -> Example | None:
        thread: Value = members(threads)[0]
        if any(map(is_varying, conditions)):
            one = AnyThread(threads, "thread")
            conditions, thread = [one.is_member, *map(one.value, conditions)], one.index
        if 0 in conditions:
            return None
        asked = [value for value in dict.fromkeys((thread, *wanted)) if isinstance(value, Term)]
        names = [f"w{index}" for index in range(len(asked))]
        for exactly in (False, True):
            script = _Script(exactly)
            claims = [script.truth(condition) for condition in conditions]
            claims += [f"(= {name} {script.number(value)})" for name, value in zip(names, asked, strict=True)]
            lines = [*(f"(declare-const {name} Int)" for name in names), *script.lines, *(f"(assert {claim})" for claim in claims)]
            answer = self.session.check("\n".join(lines), names, _QUICK, fresh=exactly)
            if answer.status == "unknown" and precise:
                answer = self.session.check("\n".join(lines), names, _PATIENT, fresh=not exactly)
            if answer.status == "unsat":
                return None
            if answer.status == "unknown":
                raise NoAnswer
            if not (precise and script.abstracted):
                break
        values: dict[Value, int] = {value: value for value in (thread, *wanted) if isinstance(value, int)}
        values |= {value: answer.values[name] for name, value in zip(names, asked, strict=True)}
        return Example(values[thread], values)
