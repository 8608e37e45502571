"""Says what a run left out, so that nothing unchecked looks like a pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fenceproof.inputs.kernels import fitting
from fenceproof.inputs.source import Source
from fenceproof.launch.demangle import names_kernel, short_name
from fenceproof.ptx.text import excerpt
from fenceproof.report.wording import listed, plural

_MAX_LISTED = 8


class Choice(NamedTuple):
    source: Source
    names: Sequence[str] | None  # of all its kernels; None if it could not be read
    patterns: Sequence[str]


def omissions(choices: Sequence[Choice]) -> list[str]:
    notices = [notice for choice in choices for notice in choice.source.notices]
    if empty := [choice.source.file for choice in choices if choice.names is not None and not choice.names]:
        notices.append(f"there is no kernel in {listed(list(dict.fromkeys(empty)), _MAX_LISTED)}")
    return list(dict.fromkeys([*notices, *_unchosen(choices), *_unused_tables(choices)]))


def _unchosen(choices: Sequence[Choice]) -> list[str]:
    """A project may list one file twice, for other kernels each time."""
    choosers: dict[tuple[str, str], str] = {}  # by file and kernel
    chosen: set[tuple[str, str]] = set()
    for choice in choices:
        source, names = choice.source, [*(choice.names or ()), *choice.source.machine_only]
        chooser = ", ".join(map(excerpt, choice.patterns)) or (source.spec.document.file if source.spec else "")
        choosers |= {(source.file, name): chooser for name in names}
        chosen |= {(source.file, name) for name in fitting(source, names, choice.patterns)}
    several_files = len({choice.source.file for choice in choices}) > 1
    left: dict[str, list[str]] = {}
    for (file, name), chooser in choosers.items():
        if (file, name) not in chosen:
            left.setdefault(chooser, []).append(f"`{short_name(name)}`" + f" in {file}" * several_files)
    return [
        f"{len(names)} of {plural(len(choosers), 'kernel')} not verified, since {chooser} names others: "
        + listed(names, _MAX_LISTED)
        for chooser, names in left.items()
    ]


def _unused_tables(choices: Sequence[Choice]) -> list[str]:
    used: dict[tuple[str, str], bool] = {}
    for choice in choices:
        if spec := choice.source.spec:
            for pattern in filter(None, (part.kernel for part in spec.parts)):
                fits = choice.names is None or any(names_kernel(pattern, name) for name in choice.names)
                used[spec.document.file, pattern] = fits or used.get((spec.document.file, pattern), False)
    return [f"{file}: no kernel fits the table for {excerpt(name)}" for (file, name), fits in used.items() if not fits]
