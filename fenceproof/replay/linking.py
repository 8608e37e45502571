"""Makes a module load on its own, and quickly: what it only declares gets a definition, and other kernels no code."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from fenceproof.ptx.declarations import variables_of
from fenceproof.ptx.grammar import parse_statements
from fenceproof.ptx.text import blank_comments
from fenceproof.ptx.tree import Declaration, Definition
from fenceproof.repair.edits import Edit
from fenceproof.replay import snippets

_OF_THE_DRIVER = re.compile(r"vprintf|malloc|free|__assertfail|__cuda_syscall\w*")
_EXTERN = re.compile(r"\.extern\b")
_UNSIZED_ELEMENTS = 4096


@dataclass(frozen=True, slots=True)
class Linking:
    edits: tuple[Edit, ...]  # for a module with the replay's settings
    plain_edits: tuple[Edit, ...]  # for one without
    stubs: tuple[str, ...]  # by their numbers, from 1


def link(text: str, kernel: str) -> Linking:
    code = blank_comments(text)
    items = parse_statements(code)
    functions = [item for item in items if isinstance(item, Definition)]
    defined = {function.name for function in functions if function.body}
    missing = [f for f in functions if not (f.is_entry or f.name in defined or _OF_THE_DRIVER.fullmatch(f.name))]
    edits = [Edit(*found.span(), "") for f in missing if (found := _EXTERN.match(code, f.offset))]
    last = {function.name: code.index(";", function.offset) for function in missing}
    edits += _variables([item for item in items if isinstance(item, Declaration)])
    if ".debug_info" not in code:  # which names labels in every kernel
        others = (f.body.offset for f in functions if f.is_entry and f.body and f.name != kernel)
        edits += [Edit(start + 1, _closing_brace(code, start), " ret; ") for start in others]
    stubs = [Edit(end, end + 1, f" {{ {snippets.stub(n)} }}") for n, end in enumerate(last.values(), 1)]
    return Linking((*edits, *stubs), (*edits, *(replace(stub, text=" { trap; }") for stub in stubs)), tuple(last))


def _variables(declarations: list[Declaration]) -> list[Edit]:
    """Those of another module hold zeros."""
    named = [(each, next(variables_of(each.text, 0))) for each in declarations]
    defined = {variable.name for each, variable in named if not _EXTERN.match(each.text)}
    edits = []
    for each, variable in named:
        if variable.name not in defined and variable.space in ("global", "const"):
            defined.add(variable.name)
            definition = re.sub(r"\[\s*\]", f"[{_UNSIZED_ELEMENTS}]", _EXTERN.sub(".visible", each.text, count=1))
            edits.append(Edit(each.offset, each.offset + len(each.text), definition))
    return edits


def _closing_brace(code: str, opening: int) -> int:
    depth = 0
    for brace in re.compile(r"[{}]").finditer(code, opening):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    return len(code)
