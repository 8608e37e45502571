"""Readable forms of C++ names, from LLVM's demangler. A name that is not mangled stays as it is."""

from __future__ import annotations

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from zlib import crc32

from fenceproof.launch.released_names import released_forms
from fenceproof.ptx.scopes import written_name

# nvcc names these namespaces after the file's path or contents.
_HIDDEN_NAMESPACE = re.compile(r"(?:\(anonymous namespace\)|_INTERNAL_\w+)::")
_STATIC_PREFIX = re.compile(r"__nv_static_(\d{1,4})_")  # in relocatable code, with the length of the file's name
_COPY_SUFFIX = re.compile(r"_?\$_?\d+$")
_NUMBER_SUFFIX = re.compile(r"(?<=[<, -])(\d+)u?l{0,2}\b")
_SCOPE_OR_CAST = re.compile(r"\b\w++::|\([\w: ]++\)(?=-?\d)")
_MARK = re.compile(r"->|[<>(){}\[\] ]|::")
_MAX_NAME = 80  # characters
_MAX_MANGLED = 1 << 15


@lru_cache(4096)
def signature(mangled: str) -> str:
    """`void ops::gemm<128, ops::Relu>(float*)`: what tells a kernel from every other, wherever it is built."""
    prefix = _STATIC_PREFIX.match(mangled)
    plain = mangled[prefix.end() + int(prefix[1]) + 1 :] if prefix else mangled
    if not plain.startswith("_Z") or len(plain) > _MAX_MANGLED:
        return mangled
    from pycxxfilt import itanium_demangle  # Triton's and the DSLs' names need none

    try:
        return _HIDDEN_NAMESPACE.sub("", itanium_demangle(plain) or mangled)
    except ValueError:
        return mangled


def full_name(mangled: str) -> str:
    """`ops::gemm<128, ops::Relu>`"""
    return name_in(signature(mangled))


def name_in(signature: str) -> str:
    """Without the result and the parameters."""
    start = 0
    for mark in _outer_marks(signature):
        if mark[0] == " ":
            start = mark.end()
        elif mark[0] == "(":
            return signature[start : mark.start()]
    return signature[start:]


@lru_cache(4096)
def short_name(mangled: str) -> str:
    """With the outermost namespace and the template arguments. A name that is cut ends in a digest of the whole."""
    whole = _NUMBER_SUFFIX.sub(r"\1", full_name(mangled))
    path = _path(whole)
    name = "::".join(path if len(path) <= 2 else [path[0], path[-1]])
    if len(name) <= _MAX_NAME:
        return name
    head, bracket, arguments = name.partition("<")
    name = head + bracket + _SCOPE_OR_CAST.sub("", arguments)
    if len(name) > _MAX_NAME - 7:
        name = f"{name[: _MAX_NAME - 11]}...{'>' * bool(bracket)}"
    return f"{name}#{crc32(whole.encode(errors='replace')) >> 8:06x}"


def variable_label(name: str) -> str:
    """`ring` for `_ZZ4foldE4ring`, and `smem` for `_ZN7cutlass4smemE`."""
    name = written_name(name)
    if not name.startswith("_Z"):
        return name
    return _path(signature(_COPY_SUFFIX.sub("", name)))[-1].partition("<")[0]


def names_kernel(pattern: str, mangled: str) -> bool:
    """Whether a name or shell pattern fits the PTX name, or the C++ name with any of its namespaces.

    Template arguments and parameters may be left out, and spaces do not count.
    """
    pattern, forms = pattern.replace(" ", ""), _forms(mangled)
    return pattern in forms or any(fnmatchcase(form, pattern) for form in forms)


@lru_cache(4096)
def _forms(mangled: str) -> frozenset[str]:
    whole = full_name(mangled)
    parameters, path = signature(mangled).partition(whole)[2], _path(whole)
    forms = {mangled, signature(mangled), short_name(mangled), *released_forms(mangled)}
    for *scopes, last in (*(path[start:] for start in range(len(path))), path[:1] + path[1:][-1:]):
        tails = (last.partition("<")[0], last, _NUMBER_SUFFIX.sub(r"\1", last), last + parameters)
        forms |= {"::".join([*scopes, tail]) for tail in tails}
    return frozenset(form.replace(" ", "") for form in forms)


def _path(name: str) -> list[str]:
    cuts = [mark.span() for mark in _outer_marks(name) if mark[0] == "::"]
    return [name[start:end] for (_, start), (end, _) in zip([(0, 0), *cuts], [*cuts, (len(name), 0)], strict=True)]


def _outer_marks(text: str) -> Iterator[re.Match[str]]:
    """Those outside all brackets. Between parentheses, `<` and `>` may be operators."""
    angles = others = 0
    for mark in _MARK.finditer(text):
        if not (angles or others):
            yield mark
        others += (mark[0] in "({[") - (mark[0] in ")}]")
        if not others:
            angles += (mark[0] == "<") - (mark[0] == ">")
