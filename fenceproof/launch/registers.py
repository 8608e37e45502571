"""How many registers a thread has before any `setmaxnreg`."""

from __future__ import annotations

from math import prod

from fenceproof.ptx.syntax import Function

_IN_ONE_SM, _MOST, _STEP = 65536, 256, 8


def registers_at_launch(kernel: Function, threads: int) -> int:
    """The most that ptxas can give it within the kernel's bounds."""
    largest_block = prod(kernel.reqntid or kernel.maxntid or (threads,))
    resident = -(-largest_block // 32) * 32 * (kernel.minnctapersm or 1)
    return min(_IN_ONE_SM // resident, kernel.maxnreg or _MOST, _MOST) // _STEP * _STEP
