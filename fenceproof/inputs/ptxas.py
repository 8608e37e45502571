"""Asks `ptxas`, where there is one, whether a module is valid."""

from __future__ import annotations

import re
from contextlib import suppress

from fenceproof.errors import InputError
from fenceproof.inputs import toolkit
from fenceproof.inputs.source import Source


def rejection(source: Source, timeout: float) -> InputError | None:
    """Its first error. One that is older than the PTX stops with `fatal`, which says nothing about the input."""
    ptxas, target = toolkit.find_tool("ptxas"), re.search(r"\.target\s+sm_(\w+)", source.text)
    if not (ptxas and target):
        return None
    with suppress(InputError, OSError), toolkit.scratch(source.file, timeout) as scratch:
        (scratch.folder / "k.ptx").write_text(source.text, encoding="ascii", errors="replace")
        output = scratch.run([ptxas, f"-arch=compute_{target[1]}", "k.ptx"], scratch.folder).output
        if found := re.search(r"line (\d+); error\s*: (.*)", output):
            return InputError(source.file, int(found[1]), f"ptxas rejects this: {found[2]}")
    return None
