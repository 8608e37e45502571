"""Finds the instructions that may touch a register while a `wgmma` owns it, on any path of the graph.

Most kernels have none. Each that is found gets a check, and a few predicates that say whether the `wgmma` is in flight
there. Those are ordinary computations, so the search follows them with no state of its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, reduce
from typing import NamedTuple

from fenceproof.analyze.flow import Block, Flow, Node
from fenceproof.analyze.probes import Probes
from fenceproof.isa.effects import Compute, RegisterCheck, Slot, Unit, WarpWait, Wgmma, WgmmaCommit
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Value

Holders = frozenset[tuple[Slot, Slot]]  # each slot, with the register of the `wgmma` whose value it has


class Hazard(NamedTuple):
    earlier: Node  # the `wgmma`; or, if a fence is missing, the write
    later: Node
    use: str  # "reads" or "writes" an accumulator, "reloads" a register of A, or "unfenced"


class _Owned(NamedTuple):
    """While one `wgmma` is in flight."""

    results: Holders  # that may hold
    operands: Holders  # that must hold

    def merged(self, other: _Owned) -> _Owned:
        return _Owned(self.results | other.results, self.operands & other.operands)


def _is_move(node: Node) -> bool:
    return node.name == "mov" and isinstance(node.effect, Compute)


def _moves(node: Node) -> Iterator[tuple[Slot, Slot]]:
    """Target and source. A pack or an unpack moves every piece."""
    if len(node.writes) == len(node.reads):
        return zip(node.writes, node.reads, strict=True)
    return ((target, source) for target in node.writes for source in node.reads)


def _effect(wgmma: Node) -> Wgmma:
    assert isinstance(wgmma.effect, Wgmma)
    return wgmma.effect


def _shape(node: Node) -> str:
    return next(word for word in node.instruction.opcode.split(".") if word.startswith("m64n"))


def _completes(node: Node, age: int) -> bool:
    return isinstance(wait := node.effect, WarpWait) and wait.unit == Unit.WGMMA and age > wait.pending


class _Finder:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        waits = (n.effect for n in flow.nodes if isinstance(n.effect, WarpWait) and n.effect.unit == Unit.WGMMA)
        self.oldest = 1 + max((wait.pending for wait in waits), default=0)
        self.operands = cache(flow.operands)

    def uses_in_flight(self, wgmma: Node) -> Iterator[Hazard]:
        """On each path, up to the first that has no guard."""
        effect = _effect(wgmma)
        own = _Owned(*(frozenset(zip(slots, slots, strict=True)) for slots in (effect.results, effect.a_registers)))
        pending = [(wgmma.block, wgmma.block.nodes.index(wgmma) + 1, 0, own)]
        entered: dict[tuple[Block, int], _Owned] = {}
        for block, start, age, owned in pending:
            watched = {*effect.a_registers, *(slot for holders in owned for slot, _ in holders)}
            for node in block.nodes[start:]:
                age = min(age + isinstance(node.effect, WgmmaCommit), self.oldest)
                if _completes(node, age) or not watched:
                    break
                if watched.isdisjoint(node.writes) and watched.isdisjoint(self.operands(node)):
                    continue
                if isinstance(after := self._step(wgmma, node, owned), str):
                    yield Hazard(wgmma, node, after)
                    if node.guard is None:
                        break
                elif after is not owned:
                    owned, watched = after, {*effect.a_registers, *(slot for holders in after for slot, _ in holders)}
            else:
                for successor in block.successors:
                    known = entered.get((successor, age))
                    if (merged := owned.merged(known) if known else owned) != known:
                        entered[successor, age] = merged
                        pending.append((successor, 0, age, merged))

    def _step(self, wgmma: Node, node: Node, owned: _Owned) -> _Owned | str:
        """What is owned after a node, or else its misuse."""
        effect = _effect(wgmma)
        written, holding = set(node.writes), {slot for slot, _ in owned.results}
        is_chained = isinstance(node.effect, Wgmma) and _shape(node) == _shape(wgmma) and written <= holding
        if is_chained and holding.isdisjoint(_effect(node).a_registers):
            return _Owned(frozenset(), owned.operands)  # it ends no sooner, so it answers for the accumulators now
        if not _is_move(node) and not holding.isdisjoint(self.operands(node)):
            return "reads"
        moves = list(_moves(node)) if _is_move(node) else []
        results, operands = (_moved(holders, written, moves) for holders in owned)
        if {register for _, register in owned.results} - {register for _, register in results}:
            return "writes"
        reloaded = (slot for slot in written.intersection(effect.a_registers) if (slot, slot) not in operands)
        if not all(self._is_steady(slot, wgmma) for slot in reloaded):
            return "reloads"
        after = _Owned(results, operands)
        return after if node.guard is None else after.merged(owned)

    def _is_steady(self, register: Slot, wgmma: Node) -> bool:
        """Whether all writes of a register only move one value there, which no loop around the `wgmma` changes."""
        slots, sources = [register], set[tuple[Node | None, Slot | None]]()
        for slot in slots:
            for writer in self.flow.writers.get(slot, ()):
                if _is_move(writer):
                    slots += (source for target, source in _moves(writer) if target == slot and source not in slots)
                else:
                    is_piece = self.flow.slots.bits(slot) < self.flow.slots.bits(register)  # packed into one value
                    sources.add((writer, None if is_piece else slot))
            sources.update(() if slot in self.flow.writers else [(None, slot)])
        loops = set(wgmma.block.loops)
        return len(sources) == 1 and all(not node or loops.isdisjoint(node.block.loops) for node, _ in sources)

    def unfenced_writes(self, wgmma: Node) -> Iterator[Hazard]:
        """On each path, back to the last that has no guard.

        A `mov` writes when its source was written; that of a constant, at the start.
        """
        effect = _effect(wgmma)
        pending = list[tuple[Block, int, set[Slot], Node | None]]()
        pending.append((wgmma.block, wgmma.block.nodes.index(wgmma), {*effect.results, *effect.a_registers}, None))
        entered = dict[tuple[Block, Node | None], set[Slot]]()
        for block, end, needed, first in pending:
            for node in reversed(block.nodes[:end]):
                if node.name == "wgmma.fence" or not needed:
                    break
                if needed.isdisjoint(node.writes):
                    continue
                if not (_is_move(node) or isinstance(node.effect, Wgmma)):
                    yield Hazard(node, wgmma, "unfenced")
                    if node.guard is None:
                        break
                    continue
                sources = {source for target, source in _moves(node) if target in needed} if _is_move(node) else set()
                needed = needed.difference(node.writes if node.guard is None else ()) | sources
                first = node if node.guard is None else first or node
            else:
                if block is self.flow.entry and first and needed:
                    yield Hazard(first, wgmma, "unfenced")
                for before in block.predecessors:
                    if new := needed - entered.setdefault((before, first), set()):
                        entered[before, first] |= new
                        pending.append((before, len(before.nodes), new, first))


def _moved(holders: Holders, written: set[Slot], moves: list[tuple[Slot, Slot]]) -> Holders:
    copies = ((target, register) for target, source in moves for slot, register in holders if slot == source)
    return frozenset(pair for pair in holders if pair[0] not in written).union(copies)


def _committed(*ages: Value) -> tuple[Value, ...]:
    return 0, *ages[:-2], t.either(*ages[-2:])


def _watch_flight(probes: Probes, wgmma: Node, hazards: list[Hazard], oldest: int) -> None:
    flow = probes.flow
    ages, in_flight = tuple(flow.slots.flag() for _ in range(oldest + 1)), flow.slots.flag()
    for hazard in hazards:
        probes.compute(hazard.later, lambda *held: reduce(t.either, held), ages, (in_flight,))
        probes.check(hazard.later, RegisterCheck(wgmma.instruction, hazard.use), in_flight)
    probes.set(wgmma, ages[0], 1)
    for node in flow.nodes:
        if isinstance(node.effect, WgmmaCommit):
            probes.compute(node, _committed, ages, ages)
        for slot in (slot for age, slot in enumerate(ages) if _completes(node, age)):
            probes.set(node, slot, 0)


def _watch_fence(probes: Probes, hazard: Hazard) -> None:
    unfenced = probes.flow.slots.flag()
    probes.set(hazard.earlier, unfenced, 1)
    for fence in (node for node in probes.flow.nodes if node.name == "wgmma.fence"):
        probes.set(fence, unfenced, 0)
    probes.check(hazard.later, RegisterCheck(hazard.earlier.instruction, hazard.use), unfenced)


def watch_registers(probes: Probes) -> None:
    finder = _Finder(probes.flow)
    for wgmma in (node for node in probes.flow.nodes if isinstance(node.effect, Wgmma)):
        if hazards := list(dict.fromkeys(finder.uses_in_flight(wgmma))):
            _watch_flight(probes, wgmma, hazards, finder.oldest)
        for hazard in dict.fromkeys(finder.unfenced_writes(wgmma)):
            _watch_fence(probes, hazard)
