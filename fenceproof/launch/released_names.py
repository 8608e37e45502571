"""The short name that the first release gave a kernel, which stored baselines, specs and patterns hold.

This is a stored format and no demangler: it must give these same names for ever, `<...>` included.
"""

from __future__ import annotations

import re

_LENGTH = re.compile(r"L?([1-9]\d{0,3})")
_NUMBER = re.compile(r"L([a-z])(n?)(\d+)E")
_HIDDEN_NAMESPACE = re.compile(r"_GLOBAL__N_|_INTERNAL_")
_BUILTIN = {
    "b": "bool", "c": "char", "a": "int8", "h": "uint8", "s": "short", "t": "ushort", "i": "int", "j": "unsigned",
    "l": "long", "m": "ulong", "x": "long long", "y": "ulong long", "f": "float", "d": "double", "v": "void",
}  # fmt: skip
_MAX_ARGUMENTS = 40  # characters
_MAX_PLAIN_NAME = 80


def released_name(mangled: str) -> str:
    path, rest = _path(mangled)
    if not path:
        return mangled if len(mangled) <= _MAX_PLAIN_NAME else f"{mangled[: _MAX_PLAIN_NAME - 3]}..."
    name = "::".join(path if len(path) <= 2 else [path[0], path[-1]])
    return f"{name}<{_template_arguments(rest[1:])}>" if rest.startswith("I") else name


def released_forms(mangled: str) -> set[str]:
    """All that a pattern could fit."""
    path, name = _path(mangled)[0], released_name(mangled)
    return {name, name.partition("<")[0], *("::".join(path[start:]) for start in range(len(path)))}


def _identifier(text: str) -> tuple[str, str]:
    match = _LENGTH.match(text)
    if not match or (end := match.end() + int(match[1])) > len(text):
        return "", text
    return text[match.end() : end], text[end:]


def _path(mangled: str) -> tuple[list[str], str]:
    """The namespaces and the name, and what follows them."""
    if not mangled.startswith("_Z"):
        return [], mangled
    nested = mangled.startswith("_ZN")
    path, rest = [], mangled[3 if nested else 2 :]
    while True:
        name, rest = _identifier(rest)
        if name and not _HIDDEN_NAMESPACE.match(name):
            path.append(name)
        if not (name and nested):
            return path, rest


def _template_arguments(text: str) -> str:
    arguments = []
    while not text.startswith("E"):
        if number := _NUMBER.match(text):
            kind, negative, digits = number.groups()
            argument = str(digits != "0").lower() if kind == "b" else "-" * bool(negative) + digits
            text = text[number.end() :]
        elif text[:1] in _BUILTIN:
            argument, text = _BUILTIN[text[0]], text[1:]
        else:
            argument, text = _identifier(text)
        if not argument:
            return "..."
        arguments.append(argument)
    listed = ", ".join(arguments)
    return listed if len(listed) <= _MAX_ARGUMENTS else "..."
