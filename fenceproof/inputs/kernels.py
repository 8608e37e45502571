"""Chooses the kernels of a source, and prepares each for an engine."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple

from fenceproof.errors import InputError, Undecided
from fenceproof.inputs.launches import plans_of
from fenceproof.inputs.source import Source
from fenceproof.launch.demangle import names_kernel, short_name
from fenceproof.launch.types import Launch
from fenceproof.ptx import kernel_of, parse
from fenceproof.ptx.forms import check_forms
from fenceproof.ptx.syntax import Function, Module
from fenceproof.ptx.text import excerpt
from fenceproof.report.wording import listed

KEEP_PTX = "build with `nvcc -ptx -lineinfo`, or embed PTX with `-gencode arch=compute_90a,code=compute_90a`"
_MAX_LISTED = 8


class Target(NamedTuple):
    module: Module
    entry: Function  # as it is written
    kernel: Function  # with its calls inlined
    launch: Launch


def targets_of(source: Source, patterns: Sequence[str] = ()) -> list[Target]:
    """One for each shape of launch. Raises `InputError` on bad input or if no kernel is chosen, or `Undecided`."""
    module = parse(source.text, source.file)
    names = [entry.name for entry in module.entries]
    if errors := unmatched(patterns, names, source.file):
        raise errors[0]
    chosen = choose_kernels(source, names, patterns)
    targets = []
    for entry in (entry for entry in module.entries if entry.name in chosen):
        kernel = checked_kernel(module, entry)
        for plan in plans_of(source, kernel):
            if isinstance(plan, Undecided):
                raise plan
            targets.append(Target(module, entry, kernel, plan.general))
    return targets


def checked_kernel(module: Module, entry: Function) -> Function:
    """With its calls inlined. Raises `InputError` on an instruction that is malformed."""
    kernel = kernel_of(module, entry)
    check_forms(kernel, module.file)
    return kernel


def choose_kernels(source: Source, names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Those that fit a pattern, which may be none; without patterns, those that the spec names; else all."""
    if not (names or source.optional):
        raise InputError(source.file, None, "this PTX has no kernel (no `.entry`); a template must be instantiated")
    chosen = fitting(source, names, patterns)
    if source.spec and source.spec.kernel and not (chosen or patterns or source.optional):
        (error,) = unmatched([source.spec.kernel], names, source.file)
        raise source.spec.document.error(("kernel",), f"in {source.file}, {error.cause}")
    return chosen


def without_ptx(source: Source, patterns: Sequence[str]) -> list[InputError]:
    """An error for the kernels of a binary that are asked for and have only machine code."""
    names = [f"`{short_name(name)}`" for name in fitting(source, source.machine_only, patterns)]
    cause = f"the binary has machine code but no PTX for {listed(names, _MAX_LISTED)}; {KEEP_PTX}"
    return [InputError(source.file, None, cause)] if names else []


def fitting(source: Source, names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    patterns = patterns or ([source.spec.kernel] if source.spec and source.spec.kernel else [])
    return [name for name in names if not patterns or any(names_kernel(pattern, name) for pattern in patterns)]


def unmatched(patterns: Sequence[str], names: Sequence[str], file: str) -> list[InputError]:
    """An error for each pattern that fits none of the kernels."""
    errors = []
    for pattern in patterns:
        if not any(names_kernel(pattern, name) for name in names):
            shown = list(dict.fromkeys(map(short_name, names)))
            close = get_close_matches(pattern[:200], shown, n=_MAX_LISTED, cutoff=0)
            more = f" and {len(shown) - len(close)} more" if len(shown) > len(close) else ""
            known = f"; found {', '.join(f'`{name}`' for name in close)}{more}" if close else ""
            errors.append(InputError(file, None, f"no kernel fits {excerpt(pattern)}{known}"))
    return errors
