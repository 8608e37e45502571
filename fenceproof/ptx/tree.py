"""What the grammar gives: the statements of a module, with no name resolved yet."""

from __future__ import annotations

import re
from typing import NamedTuple

NAME = r"(?:[A-Za-z][\w$]*+|[_$%][\w$]++)"

# The statements that make up nearly all of a body. `match.lastgroup` tells which one matched.
STATEMENT = re.compile(
    rf"""\s*+(?:
      \.loc\s++(?P<loc>\d++\s++\d++\s++\d++
        (?:\s*+,\s*+function_name\s++[^\s,]++(?:\s*+\+\s*+\d++)?\s*+,\s*+inlined_at\s++\d++\s++\d++\s++\d++)?)
    | (?P<label>{NAME})\s*+:(?!\s*+\.(?:branchtargets|calltargets|callprototype))
    | (?P<instruction>
        (?:@\s*+(?P<guard>!?\s*+{NAME})\s*+)?
        (?P<opcode>[a-z][a-z0-9_]*+(?>(?:\s*+\.\w++(?>(?:::\w++)*))*))
        (?P<operands>[^;:?]*+(?:\?[^;]*+)?);)
    | (?P<registers>\.reg\b[^;]*+);
    )""",
    re.VERBOSE | re.ASCII,
)


class Run(NamedTuple):
    """Consecutive matches of `STATEMENT`."""

    start: int
    end: int


class Declaration(NamedTuple):
    offset: int
    text: str


class Targets(NamedTuple):
    """A labelled `.branchtargets`, `.calltargets` or `.callprototype`; only the first has `labels`."""

    offset: int
    name: str
    labels: tuple[str, ...]


class Block(NamedTuple):
    offset: int
    items: tuple[Run | Declaration | Targets | Block, ...]


class Directive(NamedTuple):
    offset: int
    name: str
    arguments: tuple[str, ...]


class Definition(NamedTuple):
    """An `.entry` or `.func`; a prototype has no body."""

    offset: int
    is_entry: bool
    name: str
    returns: tuple[Declaration, ...]
    params: tuple[Declaration, ...]
    directives: tuple[Directive, ...]
    body: Block | None


TopLevel = Directive | Declaration | Definition
