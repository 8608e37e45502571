"""Builds one function from its statements."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import count

from fenceproof.ptx.constants import integer_constant
from fenceproof.ptx.declarations import TYPE_BITS, variables_of
from fenceproof.ptx.locations import Locations
from fenceproof.ptx.operands import decode_guard, decode_instruction
from fenceproof.ptx.scopes import Scope, written_name
from fenceproof.ptx.syntax import Dim3, Function, Instruction, Symbol, Variable
from fenceproof.ptx.text import Lines, Malformed
from fenceproof.ptx.tree import STATEMENT, Block, Declaration, Definition, Run, Targets

_LATE_SYNC = re.compile(r"^(vote|shfl|redux)(\.\w+)\.sync")  # ptxas takes it on either side of the mode
_Item = re.Match[str] | Declaration | Targets | Block


@cache
def _spelled(opcode: str) -> str:
    return _LATE_SYNC.sub(r"\1.sync\2", "".join(opcode.split()))


def declare_variables(declaration: Declaration, scope: Scope, lines: Lines, may_repeat: bool = False) -> list[Variable]:
    variables, declared = [], list(variables_of(declaration.text, lines.line(declaration.offset)))
    for variable in declared if may_repeat else ():
        scope.symbols.pop(variable.name, None)
    for variable in declared:
        name = scope.declare_symbol(variable.name)
        scope.element_bytes[name] = max(1, TYPE_BITS[variable.type] // 8)
        variables.append(variable if name == variable.name else replace(variable, name=name))
    return variables


_SHAPES = (".reqntid", ".maxntid", ".reqnctapercluster", ".minnctapersm", ".maxnreg")


class FunctionBuilder:
    def __init__(self, code: str, lines: Lines, locations: Locations, module_scope: Scope) -> None:
        self._code, self._lines, self._locations = code, lines, locations
        self._scope = module_scope.nested("")
        self._scope.used_registers = {}
        self._scope_numbers = count(1)
        self._instructions: list[Instruction] = []
        self._labels: dict[str, int] = {}
        self._variables: list[Variable] = []
        self._branch_targets: dict[str, tuple[str, ...]] = {}
        self._at = 0  # the statement in hand, for errors

    def build(self, definition: Definition, body: Block) -> Function:
        self._locations.current = None
        try:
            returns, params = self._parameters(definition.returns), self._parameters(definition.params)
            shapes = {name: self._shape(definition, name) for name in _SHAPES}
            self._block(body, self._scope)
            self._check_branches()
        except Malformed as error:
            raise Malformed(error.cause, self._at) from None
        return Function(
            definition.name,
            definition.is_entry,
            self._lines.line(definition.offset),
            params,
            returns,
            tuple(self._instructions),
            self._labels,
            self._scope.used_registers,
            tuple(self._variables),
            self._branch_targets,
            reqntid=shapes[".reqntid"],
            maxntid=shapes[".maxntid"],
            reqnctapercluster=shapes[".reqnctapercluster"],
            minnctapersm=next(iter(shapes[".minnctapersm"] or ()), None),
            maxnreg=next(iter(shapes[".maxnreg"] or ()), None),
            blocks_are_clusters=any(directive.name == ".blocksareclusters" for directive in definition.directives),
            body_start=body.offset + 1,
        )

    def _parameters(self, declarations: tuple[Declaration, ...]) -> tuple[Variable, ...]:
        parameters: list[Variable] = []
        for declaration in declarations:
            self._at = declaration.offset
            if declaration.text.startswith(".reg"):
                self._scope.declare_registers(declaration.text)
                parameters += variables_of(declaration.text, self._lines.line(declaration.offset))
            else:
                parameters += declare_variables(declaration, self._scope, self._lines)
        return tuple(parameters)

    def _shape(self, definition: Definition, name: str) -> Dim3 | None:
        for directive in definition.directives:
            if directive.name == name:
                self._at = directive.offset
                sizes = [integer_constant(argument) for argument in directive.arguments]
                if not 1 <= len(sizes) <= 3 or 0 in sizes:
                    raise Malformed(f"`{name}` takes one to three positive numbers")
                x, y, z = [*sizes, 1, 1][:3]
                return x, y, z
        return None

    def _items(self, block: Block) -> Iterator[_Item]:
        for item in block.items:
            if isinstance(item, Run):
                yield from STATEMENT.finditer(self._code, item.start, item.end)
            else:
                yield item

    def _block(self, block: Block, scope: Scope) -> None:
        items = list(self._items(block))
        for item in items:  # a label holds in its whole scope, also before its line
            if isinstance(item, Targets):
                self._at = item.offset
                scope.declare_symbol(item.name)
            elif isinstance(item, re.Match) and item.lastgroup == "label":
                self._at = item.start("label")
                scope.declare_symbol(item["label"])
        for item in items:
            if isinstance(item, re.Match):
                self._statement(item, scope)
            elif isinstance(item, Block):
                self._block(item, scope.nested(f"#{next(self._scope_numbers)}"))
            elif isinstance(item, Declaration):
                self._at = item.offset
                self._variables += declare_variables(item, scope, self._lines)
            elif item.labels:
                self._at = item.offset
                self._branch_targets[scope.symbols[item.name]] = tuple(_labels_of(item, scope))

    def _statement(self, match: re.Match[str], scope: Scope) -> None:
        kind = match.lastgroup or ""
        self._at = start = match.start(kind)
        if kind == "instruction":
            guard, opcode, text = match.group("guard", "opcode", "operands")
            opcode, operands = decode_instruction(_spelled(opcode), text, scope)
            self._instructions.append(
                Instruction(
                    opcode,
                    operands,
                    decode_guard(guard, scope) if guard else None,
                    self._lines.line(start),
                    self._lines.column(start),
                    (start, match.end()),
                    self._locations.current,
                )
            )
        elif kind == "loc":
            self._locations.advance(match[kind])
        elif kind == "label":
            self._labels[scope.symbols[match[kind]]] = len(self._instructions)
        else:
            scope.declare_registers(match[kind])

    def _check_branches(self) -> None:
        for instruction in self._instructions:
            if instruction.opcode.startswith(("bra", "brx")):
                self._check_branch(instruction)

    def _check_branch(self, instruction: Instruction) -> None:
        self._at = instruction.span[0]
        family, operands = instruction.opcode.partition(".")[0], instruction.operands
        target = operands[-1].name if operands and isinstance(operands[-1], Symbol) else ""
        if family == "bra" and (len(operands) != 1 or target not in self._labels):
            raise Malformed("`bra` takes one label")
        if family == "brx":
            if len(operands) != 2 or target not in self._branch_targets:
                raise Malformed("`brx.idx` takes an index and a `.branchtargets` list")
            if wrong := [name for name in self._branch_targets[target] if name not in self._labels]:
                raise Malformed(f"`{written_name(wrong[0])}` in `{written_name(target)}` is not a label")


def _labels_of(targets: Targets, scope: Scope) -> Iterator[str]:
    for written in targets.labels:
        stem, _, copies = written.removesuffix(">").partition("<")
        for name in [f"{stem}{index}" for index in range(int(copies))] if copies else [stem]:
            label = scope.resolve(name)
            if not isinstance(label, Symbol):
                raise Malformed(f"`{name}` is not a label")
            yield label.name
