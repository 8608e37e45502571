"""Takes apart a declaration of variables, parameters or registers."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from itertools import repeat
from math import prod
from typing import NamedTuple

from fenceproof.ptx.constants import as_float, constant, integer_constant
from fenceproof.ptx.syntax import Variable
from fenceproof.ptx.text import Malformed, excerpt
from fenceproof.ptx.tree import NAME

TYPE_BITS = {
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    "b128": 128, "pred": 1, "f16": 16, "bf16": 16, "f16x2": 32, "bf16x2": 32, "tf32": 32, "f32": 32, "f32x2": 64,
    "f64": 64, "texref": 64, "samplerref": 64, "surfref": 64,
}  # fmt: skip
_SPACES = {"reg", "shared", "global", "const", "local", "param", "tex"}
_LINKAGES = {"extern", "visible", "weak", "common"}
_MAX_COPIES = 4096  # of a variable `name<N>`; registers are not expanded and have no limit
_MAX_INITIALIZER = 16 << 20  # bytes; a larger variable has unknown contents

_QUALIFIER = re.compile(
    r"\s*+\.(?:align\s++(\w++)|attribute\s*+\((?>(?:[^()]|\([^()]*+\))*)\)|(\w++)(?:::\w++)?)", re.ASCII
)
_DECLARATOR = re.compile(
    rf"\s*+({NAME}|_)\s*+(?:<\s*+(\d{{1,10}})\s*+>)?((?>(?:\s*+\[[^\]]*+\])*))\s*+(?:=\s*+(\{{.*\}}|[^,]++))?\s*+(,|\Z)",
    re.ASCII | re.DOTALL,
)
_SYMBOL = re.compile(r"(?<![\w.])[A-Za-z_$%]", re.ASCII)


class Qualifiers(NamedTuple):
    space: str
    type: str
    lanes: int  # of a vector type, else 1
    align: int | None
    is_pointer: bool


class Declarator(NamedTuple):
    name: str
    copies: int | None  # of `name<N>`
    dimensions: tuple[int | None, ...]
    initializer: str | None


@lru_cache(maxsize=1024)
def split_declaration(text: str) -> tuple[Qualifiers, tuple[Declarator, ...]]:
    qualifiers, at = _qualifiers(text)
    declarators = []
    while match := _DECLARATOR.match(text, at):
        name, copies, dimensions, initializer, comma = match.groups()
        sizes = tuple(integer_constant(size) if size.strip() else None for size in re.findall(r"\[(.*?)\]", dimensions))
        if None in sizes[1:] or any(size and not 0 < size < 1 << 48 for size in sizes) or len(sizes) > 16:
            raise Malformed(f"`{name}` has an impossible size")
        declarators.append(Declarator(name, int(copies) if copies else None, sizes, initializer))
        if not comma:
            return qualifiers, tuple(declarators)
        at = match.end()
    raise Malformed(f"cannot read the declaration {excerpt(text)}; is a `;` missing?")


def _qualifiers(text: str) -> tuple[Qualifiers, int]:
    space, element, lanes, align, is_pointer, at = "", "", 1, None, False, 0
    while match := _QUALIFIER.match(text, at):
        at, (alignment, word) = match.end(), match.groups()
        if alignment and not is_pointer:  # after `.ptr` it describes what is pointed to
            align = integer_constant(alignment)
            if align <= 0 or align & (align - 1):
                raise Malformed(f"the alignment {align} is not a power of two")
        elif word in _SPACES:
            space = space or word
        elif word in TYPE_BITS:
            element = word
        elif word in ("v2", "v4", "v8"):
            lanes = int(word[1])
        elif word == "ptr":
            is_pointer = True
        elif word and word not in _LINKAGES:
            raise Malformed(f"unknown qualifier {excerpt('.' + word)} in a declaration")
    if not element:
        raise Malformed(f"the declaration {excerpt(text)} has no type")
    return Qualifiers("global" if space == "tex" else space, element, lanes, align, is_pointer), at


def variables_of(text: str, line: int) -> Iterator[Variable]:
    qualifiers, declarators = split_declaration(text)
    element_bytes = max(1, TYPE_BITS[qualifiers.type] // 8)
    item_bytes = element_bytes * qualifiers.lanes
    for name, copies, dimensions, initializer in declarators:
        shape = dimensions + ((qualifiers.lanes,) if qualifiers.lanes > 1 else ())
        if initializer and shape and shape[0] is None:
            shape = (len(_items(initializer)), *shape[1:])
        known = tuple(size for size in shape if size is not None)
        size = element_bytes * prod(known) if known == shape else None
        contents, addresses = None, bool(initializer and _SYMBOL.search(initializer))
        if initializer and size is not None and size <= _MAX_INITIALIZER and not addresses:
            contents = _initial_bytes(initializer, known, qualifiers.type)
        if copies and copies > _MAX_COPIES:
            raise Malformed(f"`{name}<{copies}>` declares more than the limit of {_MAX_COPIES} variables")
        for each in [name] if copies is None else [f"{name}{index}" for index in range(copies)]:
            align, space = qualifiers.align or item_bytes, qualifiers.space
            yield Variable(
                each, space, size, align, qualifiers.type, line, bool(shape), qualifiers.is_pointer, contents, addresses
            )


def _items(initializer: str) -> list[str]:
    """The members of `{a, b}`, which are lists in turn or else scalars."""
    inner = initializer.strip().removeprefix("{").removesuffix("}")
    if "{" not in inner:
        return inner.split(",") if inner.strip() else []
    items, depth, start = [], 0, 0
    for brace in re.finditer("[{}]", inner):
        if brace[0] == "{" and depth == 0:
            start = brace.start()
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            items.append(inner[start : brace.end()])
    return items


def _initial_bytes(initializer: str, shape: tuple[int, ...], element: str) -> bytes:
    if not shape:
        return _scalar_bytes(initializer, element)
    items = _items(initializer)
    if len(items) > shape[0]:
        raise Malformed(f"the initializer has {len(items)} values for {shape[0]} elements")
    if rest := shape[1:]:
        given = b"".join(_initial_bytes(item, rest, element) for item in items)
    else:
        given = b"".join(map(_scalar_bytes, items, repeat(element)))
    return given.ljust(prod(shape) * max(1, TYPE_BITS[element] // 8), b"\0")


@lru_cache(maxsize=1024)
def _scalar_bytes(text: str, element: str) -> bytes:
    value, size = constant(text.strip()), max(1, TYPE_BITS[element] // 8)
    if element in ("f32", "f64") and value.float_bits != 8 * size:
        number = as_float(value.value, value.float_bits) if value.float_bits else float(value.value)
        try:
            return struct.pack("<f" if size == 4 else "<d", number)
        except OverflowError:
            raise Malformed(f"{excerpt(text)} does not fit `.{element}`") from None
    return (value.value % (1 << 8 * size)).to_bytes(size, "little")
