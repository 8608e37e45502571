"""The registers that are live, for unrolling."""

from __future__ import annotations

from collections.abc import Callable

from fenceproof.ptx.control import Successors


def liveness(
    successors: Successors, needs: Callable[[int, frozenset[str]], frozenset[str]], at_exit: frozenset[str]
) -> list[frozenset[str]]:
    """The registers that are live before each instruction. `needs` takes those that are live after it."""
    live = [frozenset[str]()] * len(successors) + [at_exit]
    changed = True
    while changed:
        changed = False
        for index in reversed(range(len(successors))):
            before = needs(index, frozenset[str]().union(*(live[target] for target in successors[index])))
            changed |= before != live[index]
            live[index] = before
    return live
