"""From text to a `Module`, in two steps, so that a worker decodes only its own entry of a large file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from fenceproof.errors import InputError
from fenceproof.ptx.body import FunctionBuilder, declare_variables
from fenceproof.ptx.constants import integer_constant
from fenceproof.ptx.locations import Locations, unquote
from fenceproof.ptx.scopes import Scope
from fenceproof.ptx.syntax import Function, Module, Symbol, Variable
from fenceproof.ptx.text import MAX_BYTES, Lines, Malformed, blank_comments, check_nesting, normalize, read_text
from fenceproof.ptx.tree import Declaration, Definition, Directive, TopLevel


class Outline(NamedTuple):
    """A file whose grammar, header and variables are read, but none of whose functions is decoded."""

    header: Module  # with no functions
    code: str  # the text, with its comments blanked
    definitions: tuple[Definition, ...]
    scope: Scope
    files: dict[int, str]

    @property
    def entry_names(self) -> list[str]:
        return [definition.name for definition in self.definitions if definition.is_entry]

    def module(self, only_entry: str | None = None) -> Module:
        """With `only_entry` of several, also the functions are only those that it can reach."""
        header = self.header
        lines, locations = Lines(header.text), Locations(self.files)
        is_part = only_entry is not None and len(self.entry_names) > 1
        waiting = {d.name: d for d in self.definitions if only_entry in (None, d.name) or not d.is_entry}
        pending = [name for name in waiting if name == only_entry or not is_part]
        functions = []
        with _reported(header.file, header.text):
            for name in pending:
                if (definition := waiting.pop(name, None)) and definition.body:
                    function = FunctionBuilder(self.code, lines, locations, self.scope).build(
                        definition, definition.body
                    )
                    functions.append(function)
                    pending += _callees(function) if is_part else ()
        functions.sort(key=lambda function: function.body_start)
        return Module(header.file, header.text, header.version, header.target, tuple(functions), header.variables)


def _callees(function: Function) -> list[str]:
    calls = (instruction for instruction in function.instructions if instruction.opcode.startswith("call"))
    return [operand.name for call in calls for operand in call.operands if isinstance(operand, Symbol)]


def read_module(path: str | PathLike[str]) -> Module:
    return parse(read_text(Path(path)), str(path))


def parse(text: str, file: str = "<ptx>") -> Module:
    """Raises `InputError` on broken PTX."""
    return outline(text, file).module()


def outline(text: str, file: str) -> Outline:
    from fenceproof.ptx.grammar import parse_statements  # commands that read no PTX need not load pyparsing

    if len(text) > MAX_BYTES:
        raise InputError(file, None, f"the PTX is larger than the limit of {MAX_BYTES >> 20} MiB")
    text = normalize(text)
    with _reported(file, text):
        code = blank_comments(text)
        check_nesting(code)
        return _outline(file, text, code, parse_statements(code))


@contextmanager
def _reported(file: str, text: str) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise InputError(file, Lines(text).line(error.offset or 0), error.cause) from None


def _outline(file: str, text: str, code: str, items: list[TopLevel]) -> Outline:
    lines, scope = Lines(text), Scope(None, "", {})
    header: dict[str, Directive] = {}
    files: dict[int, str] = {}
    variables: dict[str, Variable] = {}
    defined: dict[str, Definition] = {}
    for item in items:
        try:
            if isinstance(item, Declaration):
                # An `.extern` declaration may be repeated, or be followed by the definition.
                declared = declare_variables(item, scope, lines, may_repeat=True)
                variables |= {variable.name: variable for variable in declared}
            elif isinstance(item, Definition):
                scope.symbols.setdefault(item.name, item.name)
                if item.body and defined.setdefault(item.name, item) is not item:
                    raise Malformed(f"`{item.name}` is defined twice")
            elif item.name == ".file":
                files[integer_constant(item.arguments[0])] = unquote(item.arguments[1])
            elif item.name == ".alias":
                scope.symbols[item.arguments[0]] = item.arguments[1]
            else:
                header.setdefault(item.name, item)
        except Malformed as error:
            raise Malformed(error.cause, item.offset) from None
    if ".target" not in header:
        raise Malformed("`.target` must follow `.version`", items[0].offset)
    if (size := header.get(".address_size")) and size.arguments[0] != "64":
        raise Malformed("only `.address_size 64` is supported", size.offset)
    major, minor = map(int, header[".version"].arguments[0].split("."))
    module = Module(file, text, (major, minor), header[".target"].arguments[0], (), tuple(variables.values()))
    return Outline(module, code, tuple(defined.values()), scope, files)
