"""The names of parameters, from the CUDA source at which a kernel's line information points."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fenceproof.errors import InputError
from fenceproof.launch.demangle import full_name
from fenceproof.launch.names import NAME
from fenceproof.ptx.text import read_bytes

if TYPE_CHECKING:
    from tree_sitter import Node

_FILE = re.compile(r'(?m)^\s*\.file\s+(\d+)\s+"([^"\n]*)"')
_HEAD = re.compile(r"\s+([\w$]+)\s*\(([^()]*)\)")
_FIRST_LINE = re.compile(r"\.loc\s+(\d+)\s+(\d{1,9})")
_DECLARATIONS = ("parameter_declaration", "optional_parameter_declaration")


def parameter_names(ptx: str) -> dict[str, tuple[str, ...]]:
    """By kernel. One is left out unless its source lists as many parameters as the PTX, one by one."""
    files, found = dict(_FILE.findall(ptx)), {}
    lists: dict[str, list[tuple[range, str, tuple[str, ...]]]] = {}
    for text in ptx.split(".entry")[1:]:
        if (head := _HEAD.match(text)) and (place := _FIRST_LINE.search(text)) and (file := files.get(place[1])):
            if file not in lists:
                lists[file] = list(_parameter_lists(Path(file)))
            own = full_name(head[1]).partition("<")[0].rpartition("::")[2]
            fits = [names for lines, name, names in lists[file] if name == own and int(place[2]) in lines]
            if len(fits) == 1 and len(fits[0]) == head[2].count(".param"):
                found[head[1]] = fits[0]
    return found


def _parameter_lists(file: Path) -> Iterator[tuple[range, str, tuple[str, ...]]]:
    """Of each function: the lines of its head, its name, and those of its parameters."""
    import tree_sitter_cuda
    from tree_sitter import Language, Parser, Query, QueryCursor

    try:
        source = read_bytes(file) if file.is_file() else b""
    except InputError:
        return
    language = Language(tree_sitter_cuda.language())
    heads = QueryCursor(Query(language, "(function_declarator declarator: (_) @name parameters: (_) @list)"))
    for _, head in heads.matches(Parser(language).parse(source).root_node):
        (name,), (listed,) = head["name"], head["list"]
        parameters = [child for child in listed.named_children if child.type != "comment"]
        if not listed.has_error and all(parameter.type in _DECLARATIONS for parameter in parameters):
            whole = listed.parent and listed.parent.parent
            lines = range((whole or name).start_point.row + 1, listed.end_point.row + 2)
            yield lines, _identifier(name), tuple(_identifier(p.child_by_field_name("declarator")) for p in parameters)


def _identifier(declarator: Node | None) -> str:
    """`x` of `*const x[4]` or `ops::x<2>`; empty if it has no name."""
    while declarator and declarator.type != "identifier":
        inner = declarator.child_by_field_name("declarator") or declarator.child_by_field_name("name")
        declarator = inner or next(iter(declarator.named_children), None)
    name = (declarator.text or b"").decode(errors="replace") if declarator else ""
    return name if re.fullmatch(NAME, name) else ""
