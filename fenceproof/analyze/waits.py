"""Tells what each `try_wait` is for, from what the code does when it fails.

A *spin* is tried again until it succeeds, so it is one blocking event. An *early try* only lets a later spin be
skipped, so the spin stands for both. Any other is a *poll*, of which both outcomes are followed.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct, field

from fenceproof.analyze.flow import Block, Flow, Node
from fenceproof.isa.effects import Collective, Compute, Effect, Fence, ProxyFence, Slot, Unknown, Wait

_LONGEST_WALK = 2000
_WARP = 0xFFFFFFFF


class Spin(NamedTuple):
    counters: frozenset[Slot]  # what its failures change
    on_failure: frozenset[Node]  # all that runs between two tries

    @property
    def needs_warp(self) -> bool:
        """A failure leads to a collective, which is harmless only if the whole warp fails together."""
        return any(isinstance(node.effect, Collective) for node in self.on_failure)


class Retry(NamedTuple):
    """A branch on an early try."""

    side: int  # the successor that holds the spin
    differs: frozenset[Slot]  # what the two sides may leave different for the code after them


class Waits(Struct):
    spins: dict[Node, Spin] = field(default_factory=dict)
    early: dict[Node, set[Node]] = field(default_factory=dict)  # with the branches that test it
    retries: dict[Node, Retry] = field(default_factory=dict)


class _Walk(Struct):
    ends: set[Node | Block] = field(default_factory=set)  # where something else happens
    waits: set[Node] = field(default_factory=set)
    passed: dict[Node, None] = field(default_factory=dict)  # in order


def _is_pure(effect: Effect) -> bool:
    return isinstance(effect, Compute | Unknown) or type(effect) is Effect


def _may_repeat(flow: Flow, effect: Effect) -> bool:
    """Whether running it between two tries can only add order."""
    if isinstance(effect, Collective):
        mask = -1 if effect.members is None else flow.constant(effect.members)
        return not effect.team and mask is not None and mask & _WARP == _WARP
    return isinstance(effect, Fence | ProxyFence)


def _walk(flow: Flow, start: Node, outcome: int) -> _Walk:
    """Follows the code after a wait with that outcome, as far as it only computes or fails further waits."""
    found, seen = _Walk(), set()
    pending = [(start.block, start.block.nodes.index(start) + 1, dict.fromkeys(start.writes, outcome))]

    def value(slot: Slot) -> int | None:
        content = flow.slots.holds[slot]
        return content if isinstance(content, int) else known.get(slot)

    while pending and len(found.passed) < _LONGEST_WALK:
        block, first, known = pending.pop()
        if block.traps or (key := (block, first, frozenset(known.items()))) in seen:
            continue
        seen.add(key)
        if block is flow.exit or len(seen) > _LONGEST_WALK:
            found.ends.add(block)
            continue
        for node in block.nodes[first:]:
            if isinstance(node.effect, Wait) and not outcome:
                found.waits.add(node)
                known = dict.fromkeys(node.writes, 0)
                continue
            if not _is_pure(node.effect) and (outcome or not _may_repeat(flow, node.effect)):
                found.ends.add(node)
                break
            found.passed[node] = None
            guard = 1 if node.guard is None else value(node.guard)
            if guard is not None and bool(guard) == node.negated and node.guard is not None:
                continue
            inputs = [value(slot) for slot in node.reads]
            from_wait = node.guard in known or any(slot in known for slot in node.reads)
            voted = (
                known.get(node.payload[0])
                if node.instruction.opcode.startswith(("vote.sync.all", "vote.sync.any"))
                else None
            )
            known = {slot: number for slot, number in known.items() if slot not in node.writes}
            known |= {} if voted is None else {node.writes[0]: voted}
            if isinstance(node.effect, Compute) and from_wait and guard is not None and None not in inputs:
                result = node.effect.function(*inputs)
                results = result if isinstance(result, tuple) else (result,)
                known |= {slot: r for slot, r in zip(node.writes, results, strict=False) if isinstance(r, int)}
        else:
            branch, sides = block.branch, block.successors
            if branch is not None and branch.guard is not None and (taken := value(branch.guard)) is not None:
                sides = [sides[0 if bool(taken) != branch.negated else -1]]
            elif outcome and len(sides) > 1:
                found.ends.add(block)
                continue
            pending += [(side, 0, known) for side in sides]
    if pending:
        found.ends.add(flow.exit)
    return found


def _changing(nodes: Iterable[Node], flow: Flow) -> set[Slot]:
    """The slots that can differ from one failure to the next."""
    cycle = set(nodes)
    changing = {slot for node in cycle for slot in node.writes}
    while steady := {
        slot
        for slot in changing
        if len(writers := flow.writers.get(slot, [])) == 1
        and isinstance(writers[0].effect, Compute)
        and changing.isdisjoint(writers[0].inputs)
    }:
        changing -= steady
    return changing


def _operands(flow: Flow, node: Node) -> tuple[tuple[Slot, Slot], object]:
    """The registers or constants that a wait's barrier and parity are copied from, and the rest of what it asks."""
    wait = node.effect
    assert isinstance(wait, Wait)

    def source(slot: Slot) -> Slot:
        writers = flow.writers.get(slot, ())
        if len(writers) != 1 or not _is_copy(flow, copy := writers[0]):
            return slot
        rewrites = [writer for writer in flow.writers.get(copy.reads[0], ()) if flow.reaches(copy.block, writer.block)]
        return slot if any(slot in flow.read_from(writer, {slot}) for writer in rewrites) else source(copy.reads[0])

    return (source(wait.barrier.slot), source(wait.parity)), (wait.barrier[1:], wait.by_token, wait.order)


def _is_copy(flow: Flow, node: Node) -> bool:
    if node.name != "mov" or node.guard is not None or not len(node.reads) == len(node.writes) == 1:
        return False
    # The earlier slot first, so that no chain is a cycle.
    return node.reads[0] < node.writes[0] or node.reads[0] not in flow.writers


def _spin(flow: Flow, node: Node, wait: Wait) -> Spin | None:
    failed = _walk(flow, node, 0)
    if failed.ends or not failed.waits:
        return None
    on_failure = frozenset({*failed.passed, *failed.waits})
    changing, operands = _changing(on_failure, flow), _operands(flow, node)
    if not changing.isdisjoint((wait.barrier.slot, wait.parity, *operands[0])):
        return None
    for other in failed.waits - {node}:
        if _operands(flow, other) != operands or not _ends_alike(flow, node, other):
            return None
    # What each failure leaves the same may still tell that there was one.
    late = {slot for other in on_failure if not flow.precedes(other, node) for slot in other.writes}
    return Spin(frozenset(flow.read_from(node, (changing | late) - set(node.writes))), on_failure)


def _ends_alike(flow: Flow, first: Node, second: Node) -> bool:
    """Whether the code goes on in the same way, whichever of two waits succeeded."""
    one, other = _walk(flow, first, 1), _walk(flow, second, 1)
    if one.ends != other.ends:
        return False
    apart = {first, second, *(one.passed.keys() ^ other.passed.keys())}
    differs = {slot for node in apart for slot in node.writes}
    common = [node for node in one.passed if node in other.passed]
    return not any(flow.read_from(place, differs) for place in common[:1] or one.ends)


def _retry(flow: Flow, branch: Node, spins: dict[Node, Spin]) -> Retry | None:
    """Holds if one side of a branch runs a single spin and nothing else, and the other nothing at all."""
    block, region, join = branch.block, flow.region(branch.block), flow.join[branch.block]
    nodes = [node for inner in region for node in inner.nodes]
    if branch.guard is None or block in region or not all(_is_pure(node.effect) or node in spins for node in nodes):
        return None
    waits = {node for node in nodes if node in spins}
    # A spin that succeeds must lead straight out: a second wait would be skipped with the first.
    if any((isinstance(end, Node) and end in waits) or end in region for w in waits for end in _walk(flow, w, 1).ends):
        return None
    for side, start in enumerate(block.successors):
        bypassed = _straight(block.successors[1 - side], join)
        if bypassed is not None and waits.isdisjoint(bypassed) and _straight(start, None, spins) is not None:
            return Retry(side, frozenset(flow.read_from(join, {slot for node in nodes for slot in node.writes})))
    return None


def _straight(block: Block, goal: Block | None, until: Iterable[Node] = ()) -> list[Node] | None:
    """The nodes on the way to `goal`, or to one of `until`, if no branch comes first."""
    nodes: list[Node] = []
    for _ in range(16):
        if block is goal or any(node in until for node in block.nodes):
            return nodes
        if len(block.successors) != 1:
            return None
        nodes += block.nodes
        block = block.successors[0]
    return None


def classify_waits(flow: Flow) -> Waits:
    found = Waits()
    waits = [(node, node.effect) for node in flow.nodes if isinstance(node.effect, Wait)]
    found.spins = {node: spin for node, wait in waits if (spin := _spin(flow, node, wait)) is not None}
    for node, _ in waits:
        if node in found.spins:
            continue
        users, derived = set[Node](), list(node.writes)
        for slot in derived:
            for user in set(flow.readers.get(slot, ())) - users:
                users.add(user)
                derived += user.writes if isinstance(user.effect, Compute) else ()
        tests = {user for user in users if not isinstance(user.effect, Compute)}
        sides = {test: _retry(flow, test, found.spins) if test is test.block.branch else None for test in tests}
        if None not in sides.values():
            found.early[node] = tests
            found.retries |= {test: side for test, side in sides.items() if side is not None}
    return found
