"""Splitting and joining groups of threads."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from fenceproof.isa.effects import Slot, Wait
from fenceproof.machine.run import Run
from fenceproof.machine.state.tables import Group, State
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import restrict, truth_of_mask
from fenceproof.terms.term import Term, Value, is_varying, memo


def live_lanes(run: Run, state: State, cta: int) -> int:
    return state.live >> cta * run.width & run.full


def split(run: Run, state: State, group: Group, lanes: int) -> Group:
    """Moves `lanes` into a group of their own, and returns it."""
    if lanes == group.mask:
        return group
    part = group.copy()
    part.mask, group.mask = lanes, group.mask ^ lanes
    for side in (part, group):
        for slot in run.program.live(group.pc):
            value = side.values[slot]
            if isinstance(value, Term) and value.varying and not is_varying(narrow := restrict(value, side.mask)):
                side.values[slot] = narrow
    state.groups.append(part)
    return part


def merge(run: Run, state: State, group: Group, others: Iterable[Group]) -> None:
    """`others` stand at the same step as `group`, and become part of it."""
    for other in others:
        for slot in run.program.live(group.pc):
            mine, theirs = group.values[slot], other.values[slot]
            if mine == theirs or restrict(mine, other.mask) == restrict(theirs, other.mask):
                continue
            if _are_equal_here(run, state, slot, restrict(mine, group.mask), restrict(theirs, other.mask)):
                group.values[slot] = restrict(mine, group.mask)
                continue
            if restrict(theirs, group.mask) != restrict(mine, group.mask):
                theirs = t.select(truth_of_mask(other.mask, run.threads), theirs, mine)
            group.values[slot] = theirs
        for join in set(group.joins) ^ set(other.joins):
            abandon(state, group.cta, join)
        group.mask, other.mask, group.skipped = group.mask | other.mask, 0, None


def _are_equal_here(run: Run, state: State, slot: Slot, a: Value, b: Value) -> bool:
    """As a counter is, when one lane has run a loop and the others have added its length."""
    if is_varying(a) or is_varying(b) or run.program.bits(slot) == 1:
        return False
    return state.facts.settle(t.congruent(t.sub(a, b), run.program.bits(slot))) == 0


def abandon(state: State, cta: int, join: tuple[int, int]) -> None:
    """Nobody waits at this join any more."""
    for group in state.groups:
        if group.cta == cta and join in group.joins:
            group.joins = tuple(other for other in group.joins if other != join)


def leave_behind(run: Run, state: State, cta: int, join: tuple[int, int]) -> None:
    """The threads at a join go on without the others."""
    sides = [group for group in state.groups if group.cta == cta and join in group.joins]
    stuck = [g for g in sides if g.pc != join[0] and not (g.held or isinstance(run.program.steps[g.pc].effect, Wait))]
    for group in (group for group in sides if group.pc == join[0]):
        group.skipped = next((other.pc for other in stuck if run.program.steps[other.pc].effect.blocks), None)
    abandon(state, cta, join)


def beside(state: State, group: Group, lanes: int) -> list[Group]:
    """The other groups that hold some of `lanes` and stand at the same step."""
    return [
        other for other in state.groups
        if other.pc == group.pc and other.cta == group.cta and other.mask & lanes and other is not group
        and not (other.folds or other.held)
    ]  # fmt: skip


def rejoin(run: Run, state: State, group: Group) -> bool:
    """Merges the sides of a branch, if all have come to its join."""
    join = group.joins[-1]
    others = beside(state, group, join[1])
    if join[1] & live_lanes(run, state, group.cta) & ~(group.mask | sum(other.mask for other in others)):
        return False
    abandon(state, group.cta, join)
    merge(run, state, group, others)
    return True


def gather(turn: Turn, teams: Iterable[int]) -> bool:
    """Leaves in the group the teams whose live threads are all here. False if there is none."""
    run, state, group = turn.run, turn.state, turn.group
    live = live_lanes(run, state, group.cta)
    teams = [team & live for team in teams]
    needed = sum(set(teams))
    if needed != group.mask:
        turn.entangled = True
        merge(run, state, group, beside(state, group, needed))
        ready = sum({team for team in teams if not team & ~group.mask})
        if not ready:
            return False
        if ready != group.mask:
            split(run, state, group, group.mask ^ ready)
    turn.lanes = group.mask
    return True


@lru_cache(maxsize=1024)
def is_whole(mask: int, size: int) -> bool:
    team = (1 << size) - 1
    return all(mask >> first & team in (0, team) for first in range(0, mask.bit_length(), size))


def gather_warps(turn: Turn, size: int = 32, whole: bool = False) -> bool:
    """For an `.aligned` instruction. With `whole`, no lane of a team may have exited or be missing from the CTA."""
    mask = turn.group.mask
    if is_whole(mask, size):
        return True
    teams = [team for first in range(0, turn.run.width, size) if (team := (1 << size) - 1 << first) & mask]
    present = [turn.group, *beside(turn.state, turn.group, sum(teams))]
    late = sum(group.mask for group in present if group.skipped == turn.group.pc)
    early = sum(group.mask for group in present) ^ late
    if any(team & late and team & early for team in teams):
        message = f"threads that must run `{turn.node.name}` together come to it in different iterations"
        turn.fail("divergence", message, turn.event("comes later", late), fix="move it out of the branch")
    if not gather(turn, teams):
        return False
    if whole and any(team & turn.lanes not in (0, team) for team in teams):
        name, unit = turn.node.instruction.opcode.partition(".sync")[0], "warp" if size == 32 else "warpgroup"
        turn.fail(
            "divergence",
            f"`{name}` needs all {size} threads of a {unit}, but some have exited or do not exist",
            turn.event(f"runs `{name}` without the rest of the {unit}"),
            fix=f"let every thread of the {unit} reach this instruction",
        )
    return True


@memo
def teams_in(lanes: int, size: int) -> tuple[int, ...]:
    return tuple(team for first in range(0, lanes.bit_length(), size) if (team := lanes & (1 << size) - 1 << first))


def uniform_cases(turn: Turn, size: int, *values: Value) -> list[tuple[int, tuple[int, ...]]]:
    """The operands of each warp or warpgroup, whose threads must agree on them."""
    found = []
    for lanes, numbers in turn.cases(*values):
        for team in teams_in(lanes, size):
            if team.bit_count() != size:
                message = f"the threads that run one `{turn.node.name}` give it different operands"
                turn.fail(
                    "divergence",
                    message,
                    turn.event("disagrees with the others", team),
                    fix="compute the operand from values that they share",
                )
            found.append((team, numbers))
    return found
