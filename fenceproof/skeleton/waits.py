"""Tells what each `try_wait` is for, from what the code does when it fails.

A *spin* is tried again until it succeeds, so it is one blocking event. An *early try* only lets a later spin be
skipped, so the spin stands for both. Any other is a *poll*, of which both outcomes are followed.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from fenceproof.isa.effects import Collective, Compute, Effect, Fence, ProxyFence, Slot, Unknown, Wait
from fenceproof.skeleton.flow import Block, Flow, Node

_LONGEST_WALK = 2000


@dataclass
class Waits:
    spins: dict[Node, set[Slot]] = field(default_factory=dict)  # with the slots that count its failures
    early: dict[Node, set[Node]] = field(default_factory=dict)  # with the branches that test it
    retries: dict[Node, int] = field(default_factory=dict)  # a branch, and its successor that holds the spin
    repeats: set[Node] = field(default_factory=set)  # spins that another one leads into when it fails


@dataclass
class _Walk:
    ends: set[Node | Block] = field(default_factory=set)  # where something else happens
    waits: set[Node] = field(default_factory=set)
    passed: set[Node] = field(default_factory=set)


def _is_pure(effect: Effect) -> bool:
    return isinstance(effect, Compute | Unknown) or type(effect) is Effect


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
            if not _is_pure(node.effect) and (outcome or not isinstance(node.effect, Collective | Fence | ProxyFence)):
                found.ends.add(node)
                break
            found.passed.add(node)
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


def _same_operands(flow: Flow, a: Wait, b: Wait) -> bool:
    def source(slot: Slot) -> object:
        writers = flow.writers.get(slot, ())
        return source(writers[0].reads[0]) if len(writers) == 1 and _is_copy(writers[0]) else slot

    def operands(wait: Wait) -> object:
        return source(wait.barrier.slot), wait.barrier[1:], source(wait.parity), wait.order

    return operands(a) == operands(b)


def _is_copy(node: Node) -> bool:
    plain = node.name == "mov" and node.guard is None and len(node.reads) == len(node.writes) == 1
    return plain and node.reads[0] < node.writes[0]  # the earlier slot first, so that no chain is a cycle


def _spin(flow: Flow, node: Node, wait: Wait) -> set[Slot] | None:
    failed = _walk(flow, node, 0)
    if failed.ends or not failed.waits:
        return None
    changing = _changing(failed.passed | failed.waits, flow)
    if wait.barrier.slot in changing or wait.parity in changing:
        return None
    if others := failed.waits - {node}:
        goal = _walk(flow, node, 1)
        for other in others:
            assert isinstance(other.effect, Wait)
            reached = _walk(flow, other, 1)
            if not _same_operands(flow, wait, other.effect) or reached.ends != goal.ends:
                return None
            changing |= {slot for n in reached.passed - goal.passed for slot in n.writes}
    # What merely follows from the outcome is computed again once the wait succeeds.
    return changing - set(node.writes) - _follows(flow, node)


def _follows(flow: Flow, wait: Node) -> set[Slot]:
    known = set(wait.writes)
    for node in wait.block.nodes[wait.block.nodes.index(wait) + 1 :]:
        if node.guard is None and all(slot in known or isinstance(flow.slots.holds[slot], int) for slot in node.inputs):
            known.update(node.writes)
    return known


def _retry_side(flow: Flow, branch: Node, spins: dict[Node, set[Slot]]) -> int | None:
    """The side of a branch that does nothing but spin, if the other does nothing at all."""
    block, region = branch.block, flow.region(branch.block)
    nodes = [node for inner in region for node in inner.nodes]
    if branch.guard is None or block in region or not all(_is_pure(node.effect) or node in spins for node in nodes):
        return None
    for side, start in enumerate(block.successors):
        bypassed = _straight(block.successors[1 - side], flow.join[block])
        if bypassed is not None and not any(n in spins for n in bypassed) and _straight(start, None, spins) is not None:
            # What only the bypass computes would be lost, unless the other side computes it too.
            written = {slot for node in bypassed for slot in node.writes}
            used_later = any(r.block not in region for slot in written for r in flow.readers.get(slot, ()))
            return None if used_later else side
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
    found.spins = {node: slots for node, wait in waits if (slots := _spin(flow, node, wait)) is not None}
    found.repeats = {other for node in found.spins for other in _walk(flow, node, 0).waits - {node}}
    for node, _ in waits:
        if node in found.spins:
            continue
        users, derived = set[Node](), list(node.writes)
        for slot in derived:
            for user in set(flow.readers.get(slot, ())) - users:
                users.add(user)
                derived += user.writes if isinstance(user.effect, Compute) else ()
        tests = {user for user in users if not isinstance(user.effect, Compute)}
        sides = {test: _retry_side(flow, test, found.spins) if test is test.block.branch else None for test in tests}
        if None not in sides.values():
            found.early[node] = tests
            found.retries |= {test: side for test, side in sides.items() if side is not None}
    return found
