"""Chooses the kernels of a source, and prepares each for an engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

from fenceproof.errors import InputError
from fenceproof.inputs.sources import Source
from fenceproof.launch import resolve_launch
from fenceproof.launch.demangle import names_kernel, short_name
from fenceproof.launch.types import Launch
from fenceproof.ptx import kernel_of, parse
from fenceproof.ptx.syntax import Function, Module
from fenceproof.ptx.text import excerpt

_MAX_LISTED = 8


@dataclass(frozen=True, slots=True)
class Target:
    module: Module
    entry: Function  # as it is written
    kernel: Function  # with its calls inlined
    launch: Launch


def targets_of(source: Source, patterns: Sequence[str] = ()) -> list[Target]:
    """Raises `InputError` on bad input or if no kernel is chosen, and `Undecided` if a launch is not known."""
    module = parse(source.text, source.file)
    names = [entry.name for entry in module.entries]
    if errors := unmatched(patterns, names, source.file):
        raise errors[0]
    chosen = choose_kernels(source, names, patterns)
    return [target_of(source, module, entry) for entry in module.entries if entry.name in chosen]


def target_of(source: Source, module: Module, entry: Function) -> Target:
    kernel, spec, assumptions = kernel_of(module, entry), source.spec, source.assumptions
    if spec and spec.kernel and not names_kernel(spec.kernel, entry.name):
        assumptions += (f"{spec.document.file} describes another kernel, and is not used",)
        spec = None
    launch = resolve_launch(kernel, spec, source.metadata)
    return Target(module, entry, kernel, replace(launch, assumptions=assumptions + launch.assumptions))


def choose_kernels(source: Source, names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Those that fit a pattern, which may be none; without patterns, those that the spec names; else all."""
    if not names:
        raise InputError(source.file, None, "this PTX has no kernel (no `.entry`); a template must be instantiated")
    if patterns:
        return [name for name in names if any(names_kernel(pattern, name) for pattern in patterns)]
    if not (source.spec and source.spec.kernel):
        return list(names)
    if errors := unmatched([source.spec.kernel], names, source.file):
        raise source.spec.document.error(("kernel",), f"in {source.file}, {errors[0].cause}")
    return [name for name in names if names_kernel(source.spec.kernel, name)]


def unmatched(patterns: Sequence[str], names: Sequence[str], file: str) -> list[InputError]:
    """An error for each pattern that fits none of the kernels."""
    errors = []
    for pattern in patterns:
        if not any(names_kernel(pattern, name) for name in names):
            shown = list(dict.fromkeys(map(short_name, names)))
            listed = get_close_matches(pattern[:200], shown, n=_MAX_LISTED, cutoff=0)
            more = f" and {len(shown) - len(listed)} more" if len(shown) > len(listed) else ""
            known = f"; found {', '.join(f'`{name}`' for name in listed)}{more}" if listed else ""
            errors.append(InputError(file, None, f"no kernel fits {excerpt(pattern)}{known}"))
    return errors
