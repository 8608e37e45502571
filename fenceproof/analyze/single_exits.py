"""Gives a search one way out. A compiler lets the one for the next piece of work leave the loop around it too.

Only then is its result a function of its inputs, on which roles can agree.
"""

from __future__ import annotations

from collections.abc import Iterator

from fenceproof.analyze.flow import Block, Flow, Loop, Node
from fenceproof.isa.effects import Access, Collective, Compute, Jump, Wait


def join_exits_of_searches(flow: Flow) -> None:
    if not any(isinstance(node.effect, Wait) for node in flow.nodes):
        return
    for _ in range(len(flow.blocks)):
        if (loop := next(_searches_that_break_out(flow.loops), None)) is None:
            return
        _join_exits(flow, loop)


def _only_computes(loop: Loop) -> bool:
    def is_pure(node: Node) -> bool:
        if isinstance(read := node.effect, Access):
            return not (read.writes or read.order.scope or read.ref.space.startswith("shared"))
        return isinstance(node.effect, Compute | Collective | Jump)

    return all(map(is_pure, loop.nodes))


def _ways_out(loop: Loop) -> list[tuple[Block, Block]]:
    blocks = sorted(loop.blocks, key=lambda block: block.index)
    return [(b, after) for b in blocks for after in b.successors if after not in loop.blocks and not after.traps]


def _searches_that_break_out(outer_loops: list[Loop]) -> Iterator[Loop]:
    for outer in outer_loops:
        if not _only_computes(outer):
            for loop in outer.inner:
                targets = {after for _, after in _ways_out(loop)}
                if len(targets) == 2 and len(targets & outer.blocks) == 1 and _only_computes(loop):
                    yield loop
            yield from _searches_that_break_out(outer.inner)


def _join_exits(flow: Flow, loop: Loop) -> None:
    """Each sets a flag, on which one branch behind the loop then chooses."""
    ways, flag, instruction = _ways_out(loop), flow.slots.flag(), loop.exits[0].instruction
    place = max(block.index for block in loop.blocks)
    choice = Block(place, successors=list(dict.fromkeys(after for _, after in ways)))
    choice.branch = Node(instruction, Jump(), guard=flag)
    choice.branch.block, added = choice, []
    for block, after in ways:
        is_first = (flow.slots.of(int(after is choice.successors[0])),)
        setting = Node(instruction, Compute(lambda same: same, is_first, (flag,)), "probe", is_first, (flag,))
        setting.block = Block(place, [setting], successors=[choice])
        block.successors = [setting.block if other is after else other for other in block.successors]
        added.append(setting.block)
    flow.relink([*flow.blocks, *added, choice])
