"""Reads the relations of `assume`. They have Python's syntax, and are parsed but never run."""

from __future__ import annotations

import ast
import re
import warnings
from typing import NamedTuple

from msgspec import Struct, field

from fenceproof.launch.fields import FIELD_BYTES, FieldName
from fenceproof.launch.names import NAME, Positions
from fenceproof.launch.types import GRID, Expression, Field, Operation, Promise
from fenceproof.ptx.syntax import Dim3
from fenceproof.ptx.text import excerpt

_MAX_LENGTH = 500
_ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%"}
_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_GRAMMAR = "use parameters such as n, p2 or p0[12:s32], grid.x, integers, + - * // %, comparisons, and, or and not"
_CONTENTS = "of a buffer's contents, say bounds such as `0 <= ids[i] < 64`, or an order: `starts[i] <= starts[i + 1]`"


class Relation(NamedTuple):
    text: str
    expression: Expression
    fields: tuple[FieldName, ...]
    promise: tuple[FieldName, Promise] | None = None  # with the pointer to its buffer; `expression` is then 1


def parse_relation(text: str, names: Positions) -> Relation:
    """Raises `ValueError` with the cause."""
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"{excerpt(text)} is longer than the limit of {_MAX_LENGTH} characters")
    reader = _Reader(names)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval")
        if any(_index(node) is not None for node in ast.walk(tree)):
            promise = reader.promise(tree.body)
            return Relation(" ".join(text.split()), 1, tuple(reader.fields), promise)
        return Relation(" ".join(text.split()), reader.condition(tree.body), tuple(reader.fields))
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"cannot read {excerpt(text)}; {_GRAMMAR}") from None
    except ValueError as error:
        raise ValueError(f"in {excerpt(text)}: {error}") from None


def on_grid(expression: Expression, grid: Dim3) -> Expression:
    """With numbers for the sizes of the grid."""
    match expression:
        case Operation(operator, (int(axis),)) if operator == GRID:
            return grid[axis]
        case Operation(operator, operands):
            return Operation(operator, tuple(on_grid(operand, grid) for operand in operands))
    return expression


def _index(node: ast.AST) -> tuple[int, str] | None:
    """Of an element such as `ids[i + 1:s64]`: how far it is past `i`, and its type."""
    index, kind = node.slice if isinstance(node, ast.Subscript) else None, "s32"
    if isinstance(index, ast.Slice) and isinstance(named := index.upper, ast.Name) and not index.step:
        index, kind = index.lower, named.id
    past = {"i": 0, "i + 1": 1}.get(ast.unparse(index) if index else "")
    return None if past is None else (past, kind)


def _join(operator: str, operands: list[Expression]) -> Expression:
    return operands[0] if len(operands) == 1 else Operation(operator, (operands[0], _join(operator, operands[1:])))


class _Reader(Struct, frozen=True):
    names: Positions
    fields: list[FieldName] = field(default_factory=list)

    def condition(self, node: ast.expr) -> Expression:
        match node:
            case ast.BoolOp(operator, values):
                return _join("and" if isinstance(operator, ast.And) else "or", [self.condition(v) for v in values])
            case ast.UnaryOp(ast.Not(), operand):
                return Operation("not", (self.condition(operand),))
            case ast.Compare(left, operators, rights) if all(type(operator) in _COMPARISONS for operator in operators):
                terms = [self._integer(side) for side in (left, *rights)]
                symbols = [_COMPARISONS[type(operator)] for operator in operators]
                return _join("and", [Operation(symbol, (terms[i], terms[i + 1])) for i, symbol in enumerate(symbols)])
        raise ValueError(f"{excerpt(ast.unparse(node))} is not a comparison")

    def promise(self, node: ast.expr) -> tuple[FieldName, Promise]:
        if not isinstance(node, ast.Compare):
            raise ValueError(_CONTENTS)
        sides, symbols = [node.left, *node.comparators], [_COMPARISONS.get(type(operator)) for operator in node.ops]
        if set(symbols) <= {">", ">="}:
            sides, symbols = sides[::-1], ["<" if symbol == ">" else "<=" for symbol in reversed(symbols)]
        found = [
            (at, side, index)
            for at, side in enumerate(sides)
            if isinstance(side, ast.Subscript) and (index := _index(side))
        ]
        buffers = {(self._name(side.value), index[1]) for _, side, index in found}
        if len(buffers) != 1 or not set(symbols) <= {"<", "<="}:
            raise ValueError(_CONTENTS)
        (pointer, kind), first, last = buffers.pop(), found[0][0], found[-1][0]
        steps = [index[0] for *_, index in found]
        if first > 1 or last < len(sides) - 2 or steps not in ([0], [0, 1]) or symbols[first:last] not in ([], ["<="]):
            raise ValueError(_CONTENTS)
        if kind not in FIELD_BYTES or kind[0] == "f":
            raise ValueError("an element's type is one of u8, u16, u32, u64, s8, s16, s32, s64")
        lows = [Operation("+", (self._integer(side), int(symbols[0] == "<"))) for side in sides[:first]]
        highs = [Operation("-", (self._integer(side), int(symbols[-1] == "<"))) for side in sides[last + 1 :]]
        if any(on_grid(bound, (1, 1, 1)) != bound for bound in (*lows, *highs)):
            raise ValueError("a buffer's bounds may use parameters, but not the grid")
        return pointer, Promise(FIELD_BYTES[kind], kind[0] == "s", tuple(lows), tuple(highs), rises=last > first)

    def _integer(self, node: ast.expr) -> Expression:
        match node:
            case ast.Constant(int(value)) if not isinstance(value, bool):
                return value
            case ast.UnaryOp(ast.USub(), operand):
                inner = self._integer(operand)
                return -inner if isinstance(inner, int) else Operation("-", (0, inner))
            case ast.BinOp(left, operator, right) if type(operator) in _ARITHMETIC:
                symbol, operands = _ARITHMETIC[type(operator)], (self._integer(left), self._integer(right))
                if symbol in ("//", "%") and not (isinstance(operands[1], int) and operands[1] > 0):
                    raise ValueError(f"`{symbol}` needs a positive number on its right")
                return Operation(symbol, operands)
            case ast.Attribute(ast.Name("grid"), "x" | "y" | "z" as axis):
                return Operation(GRID, ("xyz".index(axis),))
            case ast.Name() | ast.Attribute() | ast.Subscript():
                self.fields.append(self._name(node))
                return Field(self.fields[-1].key)
        raise ValueError(f"cannot use {excerpt(ast.unparse(node))}; {_GRAMMAR}")

    def _name(self, node: ast.expr) -> FieldName:
        match node:
            case ast.Subscript(whole, ast.Constant(int(offset))):
                return FieldName(self._position(whole), offset)
            case ast.Subscript(whole, ast.Slice(ast.Constant(int(offset)), ast.Name(kind), None)):
                if kind not in FIELD_BYTES:
                    raise ValueError(f"a field's type is one of {', '.join(FIELD_BYTES)}")
                return FieldName(self._position(whole), offset, kind)
        return FieldName(self._position(node))

    def _position(self, node: ast.expr) -> int:
        if not re.fullmatch(NAME, name := ast.unparse(node)):
            raise ValueError(f"cannot use {excerpt(name)}; {_GRAMMAR}")
        return int(name[1:]) if re.fullmatch(r"p[0-9]{1,4}", name) else self.names.position(name)
