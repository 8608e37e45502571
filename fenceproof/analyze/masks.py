"""Shuffles and votes to which, by the graph alone, just the lanes in their masks come. They cannot wait in vain."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import NamedTuple, cast

from fenceproof.analyze.flow import Block, Flow, Node
from fenceproof.analyze.warp_regions import is_of_whole_warp
from fenceproof.isa.bits import truth
from fenceproof.isa.effects import Access, ActiveMask, Barrier, Collective, Compute, Slot, Wait
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Value, atom


class _Place(NamedTuple):
    block: Block
    start: int = 0

    @staticmethod
    def after(node: Node) -> _Place:
        return _Place(node.block, node.block.nodes.index(node) + 1)

    def reaches(self, ends: Container[Node]) -> set[Node]:
        """All that can run from here, up to and with the first of `ends` on each path."""
        pending, entered, found = [self], set[Block](), set[Node]()
        for block, start in pending:
            for node in block.nodes[start:]:
                found.add(node)
                if node in ends:
                    break
            else:
                pending += (_Place(after) for after in block.successors if after not in entered)
                entered.update(block.successors)
        return found

    def bound_to_run(self, flow: Flow) -> Iterator[Node]:
        block = self.block
        yield from block.nodes[self.start :]
        while block is not flow.exit:
            yield from (block := flow.join[block]).nodes


def exchanges(flow: Flow) -> Iterator[tuple[Node, Slot]]:
    """The collectives that only exchange values, each with its mask."""
    for node in flow.nodes:
        if isinstance(effect := node.effect, Collective) and not (effect.elects or effect.orders_memory):
            yield from [(node, effect.members)] if effect.members is not None else ()


def among_active_lanes(flow: Flow) -> set[Node]:
    """Those among the lanes that `activemask` or `match` gives, or that voted for the branch to it."""
    masks = ((node, flow.writers.get(mask, ())) for node, mask in exchanges(flow))
    return {node for node, sources in masks if sources and all(_leads_to(flow, s, node, sources) for s in sources)}


def among_live_lanes(flow: Flow) -> set[Node]:
    """Those of a whole warp, if each lane that has met the others either comes here next or exits."""
    blocking = {node for node in flow.nodes if node.effect.blocks}
    found = {node for node, _ in exchanges(flow) if _gathers_warp(flow, node)}
    for last in (None, *blocking) if found else ():
        following = (_Place.after(last) if last else _Place(flow.entry)).reaches(blocking) & blocking
        if len(following) > 1 or (last and not _gathers_warp(flow, last)):
            found -= following
    return found


def _gathers_warp(flow: Flow, node: Node) -> bool:
    match node.effect:
        case Barrier() as barrier:
            return barrier.aligned
        case Collective() as collective:
            meets_elsewhere = collective.orders_memory
            return is_of_whole_warp(flow, collective) and not meets_elsewhere
    return False


def _leads_to(flow: Flow, source: Node, user: Node, sources: Container[Node]) -> bool:
    """Whether the lanes in a mask all come to its user once, by the same meetings, and no other lane does."""
    if (ways := _ways_of_lanes(source)) is None:
        return False
    inside, *outside = ways
    between, certain = inside.reaches({user, *flow.writers[source.writes[0]]}), set(inside.bound_to_run(flow))
    if user not in certain or any(n in sources or (n.effect.blocks and n not in certain) for n in between - {user}):
        return False
    if any(isinstance(node.effect, Wait) or _may_spin(node, source) for node in between):
        return False  # a lane may wait there for what another does after the user
    again = [] if user in sources else [_Place.after(user)]
    return not any(user in place.reaches(sources) for place in (_Place(flow.entry), *outside, *again))


def _may_spin(node: Node, source: Node) -> bool:
    is_strong_read = isinstance(node.effect, Access) and node.effect.order.scope and node.effect.results
    return bool(is_strong_read) and len(node.block.loops) > len(source.block.loops)


def _ways_of_lanes(source: Node) -> tuple[_Place, ...] | None:
    """Where the lanes of its result go on, if that is a mask, and where any others do."""
    block, opcode = source.block, source.instruction.opcode
    if source.guard is not None:
        return None
    if isinstance(source.effect, ActiveMask) or (source.name == "match" and ".any" in opcode):
        return (_Place.after(source),)
    if not (source.name == "vote.sync" and ".ballot" in opcode and block.branch and block.branch.guard is not None):
        return None
    if any(node.effect.blocks or source.writes[0] in node.writes for node in block.nodes[_Place.after(source).start :]):
        return None
    at_vote, at_end = _values_in(block, source)
    voted, tested = truth(at_vote(source.payload[0])), truth(at_end(block.branch.guard))
    if voted not in (tested, t.negate(tested)):
        return None
    sides = _Place(block.successors[0]), _Place(block.successors[-1])
    return sides if (voted == tested) != block.branch.negated else sides[::-1]


def _values_in(block: Block, last: Node) -> tuple[Callable[[Slot], Value], Callable[[Slot], Value]]:
    """What comparisons give before a node of a block and at its end, as terms over what they compare."""

    def held(end: int, slot: Slot) -> Value:
        at = max((at for at, node in enumerate(block.nodes[:end]) if slot in node.writes), default=-1)
        node = block.nodes[at]
        if at >= 0 and node.name == "setp" and node.guard is None and len(node.writes) == 1:
            assert isinstance(node.effect, Compute)
            return cast(Value, node.effect.function(*(held(at, source) for source in node.effect.inputs)))
        return atom("local", (), 0, (1 << 64) - 1, ("held", slot, at))

    return partial(held, block.nodes.index(last)), partial(held, len(block.nodes))
