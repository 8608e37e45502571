"""Tells a deadlock from a wait for the host or another device."""

from __future__ import annotations

from collections.abc import Iterator

from fenceproof.analyze import Precision
from fenceproof.analyze.flow import Loop, Node
from fenceproof.isa.effects import Access
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import TooCoarse
from fenceproof.prove.search import Suspicion


def with_foreign_waits_last(run: Run, suspicions: Iterator[Suspicion | None]) -> Iterator[Suspicion | None]:
    """A wait that the launch never ends is left to others, unless the spec says what its flag holds."""
    held: list[Suspicion] = []
    for suspicion in suspicions:
        if suspicion and _unended_waits(run, suspicion):
            held.append(suspicion)
        else:
            yield suspicion
        if held and not _unended_waits(run, held[0]):
            yield held.pop(0)
    if foreign := {node for early in held for node in _unended_waits(run, early)} | _unwritten_waits(run):
        raise TooCoarse(Precision(foreign=foreign))
    yield from held


def is_written(run: Run, read: Access) -> bool:
    """Whether some path may have written the buffer of a flag."""
    origins = run.kernel.origins.of(read.ref)
    return any(not isinstance(origin.name, tuple) or run.tokens[origin.name, "written"] for origin in origins)


def _was_left(run: Run, loop: Loop) -> bool:
    exits = loop.exits
    return any(branch.block.successors[side] not in loop.blocks for branch, side in run.notes.sides if branch in exits)


def _unwritten_waits(run: Run) -> set[Node]:
    """If they have a timeout, no thread is stuck in them."""
    reads = ((node, node.effect) for node in run.kernel.spins & run.program.slice.flags & run.notes.visited)
    return {n for n, a in reads if isinstance(a, Access) and not (run.kernel.is_filled(a.ref) or is_written(run, a))}


def _unended_waits(run: Run, suspicion: Suspicion) -> set[Node]:
    """The reads of loops in which the suspicion's threads are stuck, and that no path has left so far."""
    loops, found = run.kernel.flag_waits.loops, set[Node]()
    for group in suspicion.state.groups if suspicion.stalled else ():
        loop = loops.get(run.program.steps[group.pc].node)
        if loop and not _was_left(run, loop):
            reads = ((read, read.effect) for read in run.program.slice.flags if loops.get(read) is loop)
            found |= {read for read, a in reads if isinstance(a, Access) and not run.kernel.is_filled(a.ref)}
    return found
