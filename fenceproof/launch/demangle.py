"""Short, readable forms of C++ names. Only the head of a mangled name is read; what is not understood stays as is."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase

from fenceproof.ptx.scopes import written_name

_LENGTH = re.compile(r"L?([1-9]\d{0,3})")
_NUMBER = re.compile(r"L([a-z])(n?)(\d+)E")
_HIDDEN_NAMESPACE = re.compile(r"_GLOBAL__N_|_INTERNAL_")
_BUILTIN = {
    "b": "bool", "c": "char", "a": "int8", "h": "uint8", "s": "short", "t": "ushort", "i": "int", "j": "unsigned",
    "l": "long", "m": "ulong", "x": "long long", "y": "ulong long", "f": "float", "d": "double", "v": "void",
}  # fmt: skip
_MAX_ARGUMENTS = 40  # characters
_MAX_PLAIN_NAME = 80


def short_name(mangled: str) -> str:
    """A kernel's name with its outermost namespace, and its template arguments if they are simple."""
    path, rest = _path(mangled)
    if not path:  # CuTe DSL spells out the types of all arguments
        return mangled if len(mangled) <= _MAX_PLAIN_NAME else f"{mangled[: _MAX_PLAIN_NAME - 3]}..."
    name = "::".join(path if len(path) <= 2 else [path[0], path[-1]])
    return f"{name}<{_template_arguments(rest[1:])}>" if rest.startswith("I") else name


def variable_label(name: str) -> str:
    """`ring` for `_ZZ4foldE4ring`, and `smem` for `_ZN7cutlass4smemE`."""
    name = written_name(name)
    if name.startswith("_ZZ"):
        for match in re.finditer(r"E([1-9]\d{0,3})", name):
            end = match.end() + int(match[1])
            if end <= len(name) and re.fullmatch(r"(_\d|__\d+_)?(_\$_\d+|\$\d+)?", name[end:]):
                return name[match.end() : end]
    path, _ = _path(name)
    return path[-1] if path else name


def names_kernel(pattern: str, mangled: str) -> bool:
    """Whether a name or shell pattern fits the PTX name, the short name, or the C++ name with any of its namespaces."""
    path, _ = _path(mangled)
    short = short_name(mangled)
    forms = {mangled, short, short.partition("<")[0], *("::".join(path[start:]) for start in range(len(path)))}
    return pattern in forms or any(fnmatchcase(form, pattern) for form in forms)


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
