"""Reads TOML strictly: every error names its line, and a wrong key gets a suggestion."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, NamedTuple

from fenceproof.errors import InputError
from fenceproof.ptx.text import excerpt, normalize

KeyPath = tuple[str | int, ...]
_MAX_DOTS = 200  # in a line: tomllib takes quadratic time over the parts of a dotted key
_MAX_NESTING = 32  # tomllib recurses, so without this the limit would be whatever the caller's stack allows
_TEXTS = (
    r'"""(?:\\.?|[^\\])*?(?:"{3,5}|\Z)',
    r'"(?>(?:\\.|[^"\\\n])*)"?',
    r"'''.*?(?:'{3,5}|\Z)",
    r"'[^'\n]*+'?",
    r"#[^\n]*+",
)
_BRACKET_OR_TEXT = re.compile("|".join([r"[][{}]", *_TEXTS]), re.DOTALL)


@dataclass(frozen=True, slots=True)
class Document:
    file: str
    text: str = ""
    root: KeyPath = ()  # of the table that paths start from

    def error(self, path: KeyPath, cause: str) -> InputError:
        return InputError(self.file, self.line_of(path), cause)

    def line_of(self, path: KeyPath) -> int | None:
        """tomllib keeps no positions, so each key is looked for after the one before it."""
        code, at, key = re.sub(r"#[^\n]*", "", self.text), None, ""
        for part in (*self.root, *path):
            if isinstance(part, int):
                header = re.compile(rf"\[\[[ \t]*(?:\w+\.)?{key}[ \t]*\]\]")
                headers = list(header.finditer(code, code.rfind("\n", 0, at or 0) + 1))
                at = headers[part].start() if part < len(headers) else at
                continue
            key = re.escape(part)
            pattern = re.compile(rf"""(?m)(?:^[ \t]*+\[*+|[{{,.])[ \t]*+["']?({key})["']?[ \t]*+(?:[=.]|\]+[ \t]*$)""")
            if found := pattern.search(code, at or 0):
                at = found.start(1)
        return None if at is None else code.count("\n", 0, at) + 1


class Table(NamedTuple):
    document: Document
    path: KeyPath
    entries: Mapping[str, Any]

    def error(self, key: str, cause: str) -> InputError:
        return self.document.error((*self.path, key), cause)

    def allow(self, keys: Collection[str], elsewhere: Mapping[str, str] | None = None) -> None:
        for key in self.entries:
            if key not in keys:
                close = get_close_matches(key[:100], keys, n=1)
                hint = f"did you mean `{close[0]}`?" if close else "the keys here are " + ", ".join(keys)
                if elsewhere and key in elsewhere:
                    hint = f"it belongs {elsewhere[key]}"
                raise self.error(key, f"unknown key {excerpt(key)}; {hint}")

    def table(self, key: str) -> Table:
        value = self.entries.get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, f"`{key}` must be a table")
        return Table(self.document, (*self.path, key), value)

    def tables(self, key: str) -> list[Table]:
        values = self.entries.get(key, [])
        if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
            raise self.error(key, f"write each `{key}` as a table `[[{key}]]`")
        return [Table(self.document, (*self.path, key, index), value) for index, value in enumerate(values)]

    def integer(self, key: str, low: int, high: int) -> int | None:
        value = self.entries.get(key)
        if value is not None and (type(value) is not int or not low <= value <= high):
            raise self.error(key, f"{excerpt(key)} must be an integer from {low} to {high}")
        return value

    def one_of(self, key: str, choices: Collection[int]) -> int | None:
        value = self.entries.get(key)
        if value is not None and (type(value) is not int or value not in choices):
            raise self.error(key, f"`{key}` must be one of {', '.join(map(str, choices))}")
        return value

    def sizes(self, key: str, most: int, high: int) -> tuple[int, ...] | None:
        """A list of one to `most` positive integers; a single one needs no brackets."""
        if key not in self.entries:
            return None
        values = self.entries[key] if isinstance(self.entries[key], list) else [self.entries[key]]
        if not 1 <= len(values) <= most or not all(type(value) is int and 0 < value <= high for value in values):
            raise self.error(key, f"`{key}` must be a list of up to {most} integers from 1 to {high}")
        return tuple(values)


def _check_nesting(text: str, file: str) -> None:
    depth = 0
    for found in _BRACKET_OR_TEXT.finditer(text):
        depth += (found[0] in "[{") - (found[0] in "]}")
        if depth > _MAX_NESTING:
            line = text.count("\n", 0, found.start()) + 1
            raise InputError(file, line, f"brackets nest deeper than the limit of {_MAX_NESTING}")


def parse_toml(text: str, file: str) -> Table:
    text = normalize(text)
    for line, content in enumerate(text.split("\n"), 1):
        if content.count(".") > _MAX_DOTS and not content.lstrip().startswith("#"):
            raise InputError(file, line, f"this line has more than the limit of {_MAX_DOTS} dots")
    _check_nesting(text, file)
    try:
        return Table(Document(file, text), (), tomllib.loads(text))
    except ValueError as error:
        cause, _, place = str(error).partition(" (at ")
        line = int(found[1]) if (found := re.match(r"line (\d+)", place)) else text.rstrip().count("\n") + 1
        raise InputError(file, line, f"this is not valid TOML: {cause[:200]}") from None
