"""Tells a deadlock from a wait for the host or another device."""

from __future__ import annotations

from collections.abc import Iterator

from fenceproof.analyze.flow import Node
from fenceproof.isa.effects import Access
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import Refine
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
        raise Refine(foreign=foreign)
    yield from held


def _unwritten_waits(run: Run) -> set[Node]:
    """Those on a buffer that no path has written. If they have a timeout, no thread is stuck in them."""
    kernel = run.kernel
    waits = ((node, node.effect) for node in kernel.spins & run.program.slice.flags & run.notes.visited)
    return {
        node
        for node, read in waits
        if isinstance(read, Access) and not kernel.is_filled(read.ref)
        if all(isinstance(o.name, tuple) and not run.tokens[o.name, "written"] for o in kernel.origins.of(read.ref))
    }


def _unended_waits(run: Run, suspicion: Suspicion) -> set[Node]:
    """The reads of loops in which the suspicion's threads are stuck, and that no path has left so far."""
    loops, found = run.kernel.flag_waits.loops, set[Node]()
    for group in suspicion.state.groups if suspicion.stalled else ():
        loop = loops.get(run.program.steps[group.pc].node)
        exits = loop.exits if loop else ()
        if loop and not any(b.block.successors[side] not in loop.blocks for b, side in run.notes.sides if b in exits):
            reads = ((read, read.effect) for read in run.program.slice.flags if loops.get(read) is loop)
            found |= {read for read, a in reads if isinstance(a, Access) and not run.kernel.is_filled(a.ref)}
    return found
