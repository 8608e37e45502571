"""Decodes the operands of an instruction. Each scope caches them by their text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator

from fenceproof.ptx.constants import constant, integer_constant
from fenceproof.ptx.scopes import Scope
from fenceproof.ptx.syntax import Address, Immediate, Operand, Register, Symbol, Vector
from fenceproof.ptx.text import Malformed, excerpt
from fenceproof.ptx.tree import NAME

_NAMED = re.compile(rf"((?:{NAME}|_)(?:\.\w++)?)\s*+(.*)", re.ASCII | re.DOTALL)
_BRACKET = re.compile(r"[\[{(]")
_PUNCTUATION = re.compile(r"[\[\]{}(),]")
_VIDEO_SELECTOR = re.compile(r"\.[bh][0-7]{1,4}\b|-(?=\s*[%A-Za-z_$])")
_VIDEO = re.compile(r"v(?:add|sub|absdiff|min|max|shl|shr|mad|set|avrg)[24]?\.")
_MAX_DEPTH = 3  # a vector in an address is the deepest that PTX has


def decode_instruction(opcode: str, text: str, scope: Scope) -> tuple[str, tuple[Operand, ...]]:
    if opcode[0] == "v" and _VIDEO.match(opcode):
        # Byte selectors and signs belong to the operation, so two that differ in them stay apart.
        marks = ["".join(_VIDEO_SELECTOR.findall(part)).replace("-", "n").replace(".", "") for part in _split(text)]
        opcode += ".select_" + "_".join(marks) if any(marks) else ""
        text = _VIDEO_SELECTOR.sub("", text)
    elif opcode[0] == "c" and opcode.partition(".")[0] == "call":
        return opcode, tuple(_call_operand(part.strip(), scope) for part in _split(text))
    operands = _decode_all(text, scope, 0)
    if "[" in text and opcode.startswith(("mov.", "cvta.")):  # `array[3]` is an address there, and else an access
        operands = tuple(_address_of(operand) for operand in operands)
    return opcode, operands


def decode_guard(text: str, scope: Scope) -> Register:
    guard = scope.decoded.get(text) or _decode(text, scope, 0)
    if not isinstance(guard, Register) or scope.used_registers.get(guard.name, 1) != 1:
        raise Malformed(f"the guard {excerpt(text)} is not a predicate")
    return guard


def leaves(operands: Iterable[Operand]) -> Iterator[Operand]:
    """The operands, with vectors and addresses taken apart."""
    for operand in operands:
        if isinstance(operand, Vector):
            yield from leaves(operand.items)
        elif isinstance(operand, Address):
            yield from leaves((operand.base, *operand.rest) if operand.base else operand.rest)
        else:
            yield operand


def names(operands: Iterable[Operand | None]) -> Iterator[str]:
    return (leaf.name for leaf in leaves(o for o in operands if o is not None) if isinstance(leaf, Register | Symbol))


def registers(operands: Iterable[Operand | None]) -> Iterator[str]:
    return (leaf.name for leaf in leaves(o for o in operands if o is not None) if isinstance(leaf, Register))


def rename(operand: Operand, new_name: Callable[[str], str]) -> Operand:
    match operand:
        case Register() | Symbol():
            return _rename_leaf(operand, new_name)
        case Vector(items):
            return Vector(tuple(rename(item, new_name) for item in items))
        case Address(base, offset, rest):
            return Address(base and _rename_leaf(base, new_name), offset, tuple(rename(r, new_name) for r in rest))
    return operand


def _rename_leaf(leaf: Register | Symbol, new_name: Callable[[str], str]) -> Register | Symbol:
    name = new_name(leaf.name)
    return Register(name, leaf.negated) if isinstance(leaf, Register) else Symbol(name, leaf.offset)


def _address_of(operand: Operand) -> Operand:
    if isinstance(operand, Address) and isinstance(operand.base, Symbol):
        return Symbol(operand.base.name, operand.offset)
    return operand


def _call_operand(text: str, scope: Scope) -> Operand:
    return Vector(_decode_all(text[1:-1], scope, 1)) if text[:1] + text[-1:] == "()" else _decode(text, scope, 0)


def _split(text: str) -> list[str]:
    """At the commas outside all brackets."""
    if not _BRACKET.search(text):
        return text.split(",") if text.strip() else []
    parts, depth, start = [], 0, 0
    for mark in _PUNCTUATION.finditer(text):
        if mark[0] != ",":
            depth += 1 if mark[0] in "[{(" else -1
        elif depth == 0:
            parts.append(text[start : mark.start()])
            start = mark.end()
    return [*parts, text[start:]]


def _decode_all(text: str, scope: Scope, depth: int) -> tuple[Operand, ...]:
    decoded = scope.decoded
    return tuple([decoded.get(part.strip()) or _decode(part, scope, depth) for part in _split(text)])


def _decode(text: str, scope: Scope, depth: int) -> Operand:
    text = text.strip()
    if not text:
        raise Malformed("an operand is missing")
    if depth > _MAX_DEPTH:
        raise Malformed(f"the operand {excerpt(text)} nests too deeply")
    ends = text[0] + text[-1]
    operand: Operand
    if (named := _NAMED.match(text)) and named[1] != "WARP_SZ":
        operand = _named(scope.resolve(named[1]), named[2], scope, depth) if named[2] else scope.resolve(text)
    elif ends == "[]":
        operand = _address(text[1:-1], scope, depth + 1)
    elif ends == "{}":
        operand = Vector(_decode_all(text[1:-1], scope, depth + 1))
    elif text[0] == "{" and "|" in text:
        operand = Vector(tuple(_decode(part, scope, depth + 1) for part in text.rsplit("|", 1)))
    elif text[0] == "!" and (named := _NAMED.match(text[1:].lstrip())) and not named[2]:
        predicate = scope.resolve(named[1])
        if not isinstance(predicate, Register):
            raise Malformed(f"{excerpt(text)} negates what is not a predicate")
        operand = Register(predicate.name, negated=True)
    else:
        operand = constant(text)
    scope.decoded[text] = operand
    return operand


def _named(first: Operand, rest: str, scope: Scope, depth: int) -> Operand:
    """`a|b`, `variable+4` or `array[3]`."""
    if rest[0] == "|":
        return Vector((first, _decode(rest[1:], scope, depth + 1)))
    if isinstance(first, Symbol) and rest[0] in "+-":
        return Symbol(first.name, _offset(rest))
    if isinstance(first, Symbol) and rest[0] + rest[-1] == "[]" and first.name in scope.element_bytes:
        return Address(first, integer_constant(rest[1:-1]) * scope.element_bytes[first.name])
    raise Malformed(f"expected `,` or `;`, found {excerpt(rest)}")


def _offset(text: str) -> int:
    return integer_constant(text.removeprefix("+"))


def _address(text: str, scope: Scope, depth: int) -> Address:
    first, *others = _split(text) or [""]
    rest = tuple(_decode(part, scope, depth) for part in others)
    named = _NAMED.match(first.strip())
    base = scope.resolve(named[1]) if named else None
    if not named or isinstance(base, Immediate):
        return Address(None, integer_constant(first), rest)
    if not isinstance(base, Register | Symbol) or named[2][:1] not in ("", "+", "-"):
        raise Malformed(f"cannot read the address {excerpt(f'[{text}]')}")
    return Address(base, _offset(named[2]) if named[2] else 0, rest)
