"""What happens to PTX text before the grammar sees it: decoding, limits and comments."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import webencodings

from fenceproof.errors import InputError

MAX_BYTES = 256 << 20
MAX_NESTING = 32

_BINARY_MAGIC = {
    b"\x7fELF": "a cubin or another ELF file",
    b"\x50\xed\x55\xba": "a fatbin",
    b"!<arch>\n": "a static library",
    b"MZ\x90\x00": "a Windows binary",
}
# Strings are matched so that a `//` in a path is not taken for a comment.
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|"(?>(?:[^"\\\n]|\\.)*)"?|#(?:line)?[ \t]+\d[^\n]*')
_BRACE_OR_STRING = re.compile(r'[{}]|"(?>(?:[^"\\\n]|\\.)*)"?')


class Malformed(Exception):
    """A fault in the PTX. Whoever knows the statement fills in `offset`."""

    def __init__(self, cause: str, offset: int | None = None) -> None:
        super().__init__(cause)
        self.cause, self.offset = cause, offset


def excerpt(text: str) -> str:
    """The user's text, made short and printable for a message."""
    shown = "".join(c if c.isprintable() else "?" for c in " ".join(text[:200].split()))
    return f"`{shown[:57]}...`" if len(shown) > 60 else f"`{shown}`"


def binary_kind(head: bytes) -> str | None:
    return next((kind for magic, kind in _BINARY_MAGIC.items() if head.startswith(magic)), None)


def unreadable(file: object, error: Exception) -> InputError:
    return InputError(str(file), None, f"cannot read it: {getattr(error, 'strerror', None) or error}")


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    try:
        with path.open("rb") as stream:
            data = stream.read(limit + 1) if path.stat().st_size <= limit else None
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
    if data is None or len(data) > limit:
        size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise InputError(str(path), None, f"the file is larger than the limit of {size}")
    return data


def decode(data: bytes, file: str) -> str:
    """UTF-8, or what a byte-order mark says: Windows PowerShell redirects output as UTF-16."""
    if kind := binary_kind(data):
        raise InputError(file, None, f"this is {kind}, not text; for PTX, build with `nvcc -ptx -lineinfo`")
    return str(webencodings.decode(data, "utf-8")[0])


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    return decode(read_bytes(path, limit), str(path))


def read_json(path: Path, limit: int = MAX_BYTES) -> Any:
    try:
        return json.loads(read_text(path, limit))
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it nests too deeply or holds too long a number")
        raise InputError(str(path), getattr(error, "lineno", None), f"this is not valid JSON: {cause}") from None


def normalize(text: str) -> str:
    """Drops a byte-order mark, carriage returns, and the NUL that ends NVRTC's output."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\0")


def blank_comments(text: str) -> str:
    """Replaces comments by spaces, so that every offset still holds in `text`."""

    def blank(match: re.Match[str]) -> str:
        found = match[0]
        if found[0] == '"':
            return found
        if found[1] == "*" and not (len(found) >= 4 and found.endswith("*/")):
            raise Malformed("this comment is never closed", match.start())
        return " " * len(found)

    return _COMMENT_OR_STRING.sub(blank, text)


def check_nesting(code: str) -> None:
    depth = 0
    for match in _BRACE_OR_STRING.finditer(code):
        depth += (match[0] == "{") - (match[0] == "}")
        if depth > MAX_NESTING:
            raise Malformed(f"braces nest deeper than the limit of {MAX_NESTING}", match.start())


class Lines:
    """Line numbers of offsets; cheap when each is near the one before."""

    def __init__(self, text: str) -> None:
        self._text, self._offset, self._line = text, 0, 1

    def line(self, offset: int) -> int:
        if offset >= self._offset:
            self._line += self._text.count("\n", self._offset, offset)
        else:
            self._line -= self._text.count("\n", offset, self._offset)
        self._offset = offset
        return self._line

    def column(self, offset: int) -> int:
        return offset - self._text.rfind("\n", 0, offset) - 1
