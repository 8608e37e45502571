"""Finds the loops that wait for a flag, whatever else they do and however its value reaches their test."""

from __future__ import annotations

from collections.abc import Iterable, Set

from msgspec import Struct, field

from fenceproof.analyze.flow import Flow, Loop, Node
from fenceproof.analyze.origins import LOST, Origins
from fenceproof.isa.effects import Access, AsyncStore, Compute, Fence, Ref


class FlagWaits(Struct):
    loops: dict[Node, Loop] = field(default_factory=dict)  # each strong read, with the loop that it can end
    tests: dict[Node, Loop] = field(default_factory=dict)  # branches on those reads and on no counter


def find_flag_waits(flow: Flow, origins: Origins, reads: Iterable[Node]) -> FlagWaits:
    found = FlagWaits()
    for read in reads:
        for loop in reversed(read.block.loops) if _can_wait(flow, origins, read) else ():
            inside = loop.nodes
            decided = _influenced(flow, origins, read, inside)
            if not decided.isdisjoint(loop.exits):
                found.loops[read] = loop
                counted = _computed_from(flow, _counters(flow, inside), inside)
                found.tests |= {node: loop for node in decided - counted if node is node.block.branch}
                break
    return found


def _can_wait(flow: Flow, origins: Origins, read: Node) -> bool:
    access = read.effect
    if not (isinstance(access, Access) and read.block.loops):
        return False
    inside = read.block.loops[-1].nodes
    if access.conditional:
        if probes_table(flow, read):
            return False
        # One that retries with just what it read is an atomic update, which waits for nobody.
        copies = {node for node in inside if node.name == "mov" and len(node.reads) == len(node.writes) == 1}
        writers = inside.intersection(flow.writers.get(access.values[0], ()))
        tests = [node for node in _computed_from(flow, [read], inside) if node.name == "setp"]
        awaits_constant = all(any(flow.constant(slot) is not None for slot in test.reads[:2]) for test in tests)
        return bool(tests and awaits_constant) or not (writers and writers <= _computed_from(flow, [read], copies))
    return not draws_tickets(flow, origins, read)


def probes_table(flow: Flow, read: Node) -> bool:
    """A `cas` that tries the next word each time. Nothing acquires, so it is no search for a free lock."""
    if not (isinstance(access := read.effect, Access) and access.conditional and read.block.loops):
        return False
    inside, exits = read.block.loops[-1].nodes, read.block.loops[-1].exits
    adds = (node for node in _counters(flow, inside) if node.guard is None and node.name == "add")
    steps = [add for add in adds if inside.intersection(flow.deciders.get(add.block, ())) <= {*exits}]
    counted = _computed_from(flow, (step for step in steps if flow.constant(step.reads[1])), inside)
    moves = any(access.ref.slot in node.writes for node in counted if isinstance(node.effect, Compute))
    return moves and not (access.order.acquire or any(isinstance(node.effect, Fence) for node in flow.nodes))


def draws_tickets(flow: Flow, origins: Origins, read: Node) -> bool:
    """One for each piece of work, and it never gives one back. So it ends its loop by itself."""
    access = read.effect
    if not (isinstance(access, Access) and read.block.loops):
        return False
    inside = read.block.loops[-1].nodes
    counts = access.update and read.instruction.opcode.count(".add") + read.instruction.opcode.count(".inc")
    works = [e.ref for node in inside - {read} if isinstance(e := node.effect, Access) and e.writes]
    updates = [e.ref for node in inside - {read} if isinstance(e := node.effect, Access) and e.update]
    gives_back = any(_may_alias(origins, access.ref, ref) and ref.offset == access.ref.offset for ref in updates)
    return bool(counts and works and not gives_back and flow.constant(access.values[0]) != 0)


def _computed_from(flow: Flow, nodes: Iterable[Node], inside: Set[Node]) -> set[Node]:
    found = list(nodes)
    seen = set(found)
    for node in found:
        users = {user for slot in node.writes if slot for user in flow.readers.get(slot, ())} & inside - seen
        seen |= users
        found += (user for user in users if not isinstance(user.effect, Access))
    return seen


def _counters(flow: Flow, inside: Set[Node]) -> list[Node]:
    """Computations that start from their own result of the iteration before."""
    sums = [node for node in inside if isinstance(node.effect, Compute) and node.name in ("add", "sub", "mad", "shl")]
    return [n for n in sums if any(set(u.writes) & set(n.inputs) for u in _computed_from(flow, [n], inside))]


def _influenced(flow: Flow, origins: Origins, read: Node, inside: Set[Node]) -> set[Node]:
    """Through registers, branches and memory."""
    loads = [(node, node.effect.ref) for node in inside if isinstance(node.effect, Access) and node.effect.results]
    found, seen = [read], {read}
    for node in found:
        reached = {user for slot in node.writes if slot for user in flow.readers.get(slot, ())}
        if node is node.block.branch:
            reached.update(n for block in flow.region(node.block) for n in (*block.nodes, block.branch) if n)
        if node is not read and isinstance(effect := node.effect, Access | AsyncStore) and effect.values:
            target = effect.ref if isinstance(effect, Access) else effect.target
            reached.update(load for load, ref in loads if _may_alias(origins, target, ref))
        found += reached & inside - seen
        seen |= reached & inside
    return seen


def _may_alias(origins: Origins, a: Ref, b: Ref) -> bool:
    first, second = origins.of(a), origins.of(b)
    return bool(origins.spaces(a) & origins.spaces(b)) and (LOST in first | second or not first.isdisjoint(second))
