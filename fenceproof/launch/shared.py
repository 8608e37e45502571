"""Lays out a CTA's shared memory, so that a kernel can lean on no luck in the order that ptxas chooses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import gcd

from fenceproof.errors import Undecided
from fenceproof.launch.demangle import variable_label
from fenceproof.launch.types import SharedRegion
from fenceproof.ptx.operands import names
from fenceproof.ptx.syntax import Function, Variable

FIRST_OFFSET = 1024  # the hardware reserves the first KiB
LARGEST_SHARED = 227 << 10  # that a CTA can have, on any GPU so far
_DESCRIPTOR_REACH = 1 << 18
_WIDEST_GAP = 32 << 10
_MAX_OFFSET = 1 << 22


def shared_layout(kernel: Function, dynamic_bytes: int | None, aligned: bool = False) -> tuple[SharedRegion, ...]:
    """Static variables, then the dynamic region. They lie far apart, so that an overflow reaches no neighbour.

    Each has the least alignment that some order gives it, or with `aligned` the greatest.
    """
    variables = sorted((v for v in kernel.variables if v.space == "shared"), key=lambda v: (v.size is None, v.line))
    static, dynamic = [v for v in variables if v.size is not None], [v for v in variables if v.size is None]
    used = sum(v.size or 0 for v in static)
    if dynamic_bytes is None:
        dynamic_bytes = max(0, LARGEST_SHARED - used)
    spare = _DESCRIPTOR_REACH - FIRST_OFFSET - used - dynamic_bytes * bool(dynamic)
    gap = max(1, min(_WIDEST_GAP, spare // max(len(static), 1) - FIRST_OFFSET))
    regions, free, seen = [], FIRST_OFFSET, Counter[str]()
    for variable in variables:
        label = variable_label(variable.name)
        seen[label] += 1
        if variable.size is None:
            align = max(*(v.align for v in dynamic), _alignment_behind(kernel, static))
        else:
            align = max(variable.align, gcd(FIRST_OFFSET, *(v.size or 0 for v in static if v is not variable)))
        start = free + ((0 if aligned else align) - free) % max(align, FIRST_OFFSET)
        size = dynamic_bytes if variable.size is None else variable.size
        if start + size > _MAX_OFFSET:
            raise Undecided(f"`{label}` does not fit the shared memory of any GPU", variable.line)
        free = free if variable.size is None else start + size + gap
        regions.append(
            SharedRegion(variable.name, label if seen[label] == 1 else f"{label}#{seen[label]}", start, size)
        )
    return tuple(regions)


def _alignment_behind(kernel: Function, static: Sequence[Variable]) -> int:
    """ptxas may drop the variables that no instruction names."""
    named = set(names(operand for each in kernel.instructions for operand in each.operands)) if static else ()
    return min(_alignment_behind_all(static), _alignment_behind_all([v for v in static if v.name in named]))


def _alignment_behind_all(static: Sequence[Variable]) -> int:
    sizes = [variable.size or 0 for variable in static]
    pads = len(static) > 1 and any(size % variable.align for size in sizes for variable in static)
    return gcd(FIRST_OFFSET, *sizes) if pads else gcd(FIRST_OFFSET, sum(sizes))
