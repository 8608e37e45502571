"""Lays out a CTA's shared memory."""

from __future__ import annotations

from collections import Counter

from fenceproof.errors import Undecided
from fenceproof.launch.demangle import variable_label
from fenceproof.launch.types import SharedRegion
from fenceproof.ptx.syntax import Function

FIRST_OFFSET = 1024  # the hardware reserves the first KiB
LARGEST_SHARED = 227 << 10  # that a CTA can have, on any GPU so far
_MAX_OFFSET = 1 << 22


def shared_layout(kernel: Function, dynamic_bytes: int | None) -> tuple[SharedRegion, ...]:
    """Static variables in the order of their declarations, then the dynamic region."""
    variables = sorted((v for v in kernel.variables if v.space == "shared"), key=lambda v: (v.size is None, v.line))
    dynamic_align = max((v.align for v in variables if v.size is None), default=1)
    regions, end, seen = [], FIRST_OFFSET, Counter[str]()
    for variable in variables:
        label = variable_label(variable.name)
        seen[label] += 1
        start = end + -end % (dynamic_align if variable.size is None else variable.align)
        if variable.size is not None:
            size, end = variable.size, start + variable.size
        else:
            size = max(0, FIRST_OFFSET + LARGEST_SHARED - start) if dynamic_bytes is None else dynamic_bytes
        if start + size > _MAX_OFFSET:
            raise Undecided(f"`{label}` does not fit the shared memory of any GPU", variable.line)
        regions.append(
            SharedRegion(variable.name, label if seen[label] == 1 else f"{label}#{seen[label]}", start, size)
        )
    return tuple(regions)
