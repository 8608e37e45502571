"""Races in buffers that the spec does not name. They count only in a launch whose plain stores do not collide."""

from __future__ import annotations

from collections.abc import Hashable

from fenceproof.analyze.flow import Node
from fenceproof.analyze.origins import Origin
from fenceproof.isa.effects import Access, Compute
from fenceproof.machine.state.footprints import Pairs, Token
from fenceproof.machine.turn import Turn


def statement_of(node: Node) -> Hashable:
    """Equal for the instructions that one statement of the source has become."""
    return node.instruction.source or (node.block, node.instruction.opcode)


def is_trusted(turn: Turn, token: Token) -> bool:
    owner = token.region.owner
    return isinstance(owner, tuple) and Origin("pointer", owner) in turn.run.kernel.trusted


def _is_idle_read(turn: Turn, read: Token, write: Token, pairs: Pairs) -> bool:
    """Compilers let every thread load a value that only one of them goes on to store."""
    if read.how.writes or read.cta != write.cta or not is_trusted(turn, read):
        return False
    runners = turn.run.program.runners

    def goes_with_write(user: Node) -> bool:
        is_guarded = (node.guard is not None and runners.has_guard_of(node, user) for node in write.nodes)
        return isinstance(user.effect, Access) and all(is_guarded)

    users = (user for node in read.nodes for user in turn.run.kernel.taint.users(node, False))
    return not any(xs & write.lanes and ys & write.lanes for xs, ys in pairs) and all(
        isinstance(user.effect, Compute) or goes_with_write(user) for user in users
    )


def _has_read_a_flag(turn: Turn) -> bool:
    events = turn.state.trace.history() if turn.state.trace else ()
    return any(event.cta == turn.group.cta and event.node in turn.run.kernel.global_flag_reads for event in events)


def is_only_noted(turn: Turn, new: Token, old: Token, pairs: Pairs) -> bool:
    """Whether the run goes on past a race in global memory."""
    if new.region.space != "global":
        return False
    if _is_idle_read(turn, new, old, pairs) or _is_idle_read(turn, old, new, pairs):
        return True
    if (races := turn.run.global_races) is None:
        return False
    races.nodes.add(turn.node)
    if is_trusted(turn, new) and all(token.how.writes and not token.how.scope for token in (new, old)):
        if new.cta == old.cta:
            races.statement_collides |= statement_of(turn.node) in map(statement_of, old.nodes)
        elif turn.node not in races.colliding:
            races.colliding[turn.node] = _has_read_a_flag(turn)
    return True
