"""Instructions at which the lanes of a warp meet. Only `bar.warp.sync` orders memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import cast

from fenceproof.isa.bits import logic, truth
from fenceproof.isa.effects import ActiveMask, Collective, Effect, Partly, SetRegisters
from fenceproof.isa.integer import greatest, least, reader
from fenceproof.isa.table import Decoded, instruction
from fenceproof.terms import algebra as t
from fenceproof.terms.blur import of_teams, whole
from fenceproof.terms.counts import ballot_of, has_counts
from fenceproof.terms.rewrite import at_thread, members, partition, shuffled, truth_of_mask
from fenceproof.terms.term import (
    Value,
    concrete_part,
    is_concrete,
    is_varying,
    memo,
    per_thread,
    span,
    symbolic_part,
    symbols_of,
    thread_values,
)
from fenceproof.terms.turns import lagging, pointwise

WARP, WARPGROUP = 32, 128
EVERY_LANE = (1 << WARP) - 1
_MODES = "up|down|bfly|idx"  # of a shuffle
Teams = tuple[int, ...]  # the sets of threads that meet, as masks; each lies within a warp


def warps_of(mask: int) -> Iterator[int]:
    """The threads of `mask`, warp by warp."""
    while mask:
        whole = (1 << WARP) - 1 << ((mask & -mask).bit_length() - 1) // WARP * WARP
        yield mask & whole
        mask &= ~whole


def _by_team(teams: Teams, threads: int, function: Callable[[Sequence[int]], Value]) -> Value:
    result = function(members(teams[0]))
    for team in teams[1:]:
        result = t.select(truth_of_mask(team, threads), function(members(team)), result)
    return result


@instruction("bar.warp.sync")
def warp_barrier(op: Decoded) -> Effect:
    return Collective(op.read(op.operands[0]), orders_memory=True)


@memo
def _elected(teams: Teams, threads: int) -> tuple[Value, Value]:
    leaders = sum(team & -team for team in teams)
    return _by_team(teams, threads, lambda team: team[0] % WARP), truth_of_mask(leaders, threads)


@instruction("elect.sync")
def elect(op: Decoded) -> Effect:
    return Collective(op.read(op.operands[1]), _elected, (), op.write(op.operands[0]), elects=True)


@memo
def _sources(mode: str, teams: Teams, threads: int, b: Value, c: Value) -> tuple[tuple[int, ...], int, int]:
    """Whom each thread reads, the threads whose source is in range, and those whose source takes no part."""
    sources, in_range, undefined = list(range(threads)), 0, 0
    offsets, limits = thread_values(b, threads), thread_values(c, threads)
    for team in teams:
        for thread in members(team):
            lane, offset, segment = thread % WARP, offsets[thread] & 31, limits[thread] >> 8 & 31
            last = lane & segment | limits[thread] & 31 & ~segment
            by_mode = {"up": lane - offset, "down": lane + offset, "bfly": lane ^ offset}
            source = by_mode.get(mode, lane & segment | offset & ~segment)
            if source >= last if mode == "up" else source <= last:
                in_range |= 1 << thread
                if team >> (thread - lane + source) & 1:
                    sources[thread] = thread - lane + source
                else:
                    undefined |= 1 << thread
    return tuple(sources), in_range, undefined


def lanes_read(opcode: str, b: int, c: int) -> tuple[int, ...]:
    """Whose value each lane gets from a shuffle with these operands."""
    (mode,) = set(opcode.split(".")).intersection(_MODES.split("|"))
    return _sources(mode, ((1 << WARP) - 1,), WARP, b, c)[0]


@instruction("shfl.sync", mode=_MODES, type="b32")
def shuffle(op: Decoded) -> Effect:
    result, *operands, mask = op.operands

    def run(teams: Teams, threads: int, a: Value, b: Value, c: Value) -> tuple[Value | Partly | None, ...]:
        if not (is_concrete(b) and is_concrete(c)):
            if any(team.bit_count() < WARP for team in teams):
                return None, None
            if lagging(b) and is_concrete(c):  # the lanes hold a table, in which a ring's stage looks up
                return cast("tuple[Value, ...]", pointwise(partial(run, teams, threads), a, b, c))
            lane = 0 if op["mode"] == "idx" and c == WARP - 1 else per_thread([i % WARP for i in range(threads)])
            anywhere = of_teams(op.instruction.opcode, a, list(map(members, teams)), threads, *span(a), b, c, lane)
            return anywhere if is_varying(a) else a, None
        sources, in_range, undefined = _sources(op["mode"], teams, threads, b, c)
        moved = shuffled(whole(a, 32) if op["mode"] == "bfly" and not has_counts(a) else a, sources)
        return Partly(moved, undefined) if undefined else moved, truth_of_mask(in_range, threads)

    return Collective(op.read(mask), run, op.data(*operands), op.write(result))


@instruction("vote.sync", mode="all|any|uni|ballot", type="pred|b32")
def vote(op: Decoded) -> Effect:
    def tally(votes: list[Value], team: Sequence[int]) -> Value:
        if op["mode"] == "ballot":
            return t.congruent(reduce(t.add, (t.scale(v, 1 << i % WARP) for v, i in zip(votes, team, strict=True))), 32)
        every, some = reduce(t.both, votes), reduce(t.either, votes)
        return {"all": every, "any": some}.get(op["mode"], t.either(every, t.negate(some)))

    def run(teams: Teams, threads: int, p: Value) -> tuple[Value, ...]:
        if op["mode"] == "ballot" and all(team.bit_count() == WARP for team in teams):
            firsts = per_thread([thread - thread % WARP for thread in range(threads)])
            if (ballot := ballot_of(p, firsts)) is not None:
                return (ballot,)
        if is_varying(p) and not is_concrete(p) and any(s.op in ("loaded", "opaque") for s in symbols_of([p])):
            most = (1 << WARP) - 1 if op["mode"] == "ballot" else 1
            return (of_teams(op.instruction.opcode, p, list(map(members, teams)), threads, 0, most),)
        return (_by_team(teams, threads, lambda team: tally([at_thread(truth(p), i) for i in team], team)),)

    return Collective(op.read(op.operands[2]), run, op.data(op.operands[1]), op.write(op.operands[0]))


@instruction("redux.sync", operation="add|min|max|and|or|xor", type="[bsu]32")
def reduce_lanes(op: Decoded) -> Effect:
    number, name = reader(op["type"], 32), op["operation"]
    combine = {"add": t.add, "min": least, "max": greatest}.get(name) or logic(name, 32)

    def run(teams: Teams, threads: int, a: Value) -> tuple[Value, ...]:
        if not (is_concrete(a) or (name == "add" and has_counts(a))):
            return (of_teams(op.instruction.opcode, a, list(map(members, teams)), threads, 0, (1 << 32) - 1),)
        total = _by_team(teams, threads, lambda team: reduce(combine, (number(at_thread(a, i)) for i in team)))
        return (t.congruent(total, 32),)

    return Collective(op.read(op.operands[2]), run, op.data(op.operands[1]), op.write(op.operands[0]))


@instruction("match", mode="any|all", type="b32|b64", ignored="sync")
def match(op: Decoded) -> Effect:
    def run(teams: Teams, threads: int, a: Value) -> tuple[Value | None, ...]:
        a = t.unsigned(a, op.bits())
        if is_varying(symbolic_part(a)):
            return of_teams(op.instruction.opcode, a, list(map(members, teams)), threads, 0, (1 << 32) - 1, a), None
        masks, agreed = [0] * threads, 0
        for team in teams:
            for alike in (classes := partition(concrete_part(a), team)).values():
                for thread in members(alike):
                    masks[thread] = alike >> thread - thread % WARP if op["mode"] == "any" or len(classes) == 1 else 0
            agreed |= team * (len(classes) == 1)
        return t.congruent(per_thread(masks), 32), truth_of_mask(agreed, threads)

    return Collective(op.read(op.operands[2]), run, op.data(op.operands[1]), op.write(op.operands[0]))


@instruction("activemask", ignored="b32")
def active_mask(op: Decoded) -> Effect:
    return ActiveMask(op.write(op.operands[0])[0])


@instruction("redux.sync", ignored=r"\w+")
def reduce_floats(op: Decoded) -> Effect:
    def run(teams: Teams, threads: int, a: Value) -> tuple[Value, ...]:
        return (of_teams(op.instruction.opcode, a, list(map(members, teams)), threads, 0, (1 << 32) - 1),)

    return Collective(op.read(op.operands[2]), run, op.data(op.operands[1]), op.write(op.operands[0]))


@instruction("setmaxnreg", action="inc|dec", ignored="sync|aligned|u32")
def set_registers(op: Decoded) -> Effect:
    return SetRegisters(op.constant(op.operands[0]), grows=op["action"] == "inc")


@instruction("wgmma.fence", ignored="sync|aligned")
def register_fence(op: Decoded) -> Effect:
    return Collective(None, team=WARPGROUP)


@instruction("mma", "wmma.mma", "movmatrix", ignored=r"[\w:]+")
def register_matrix(op: Decoded) -> Effect:
    return Collective(None, results=op.write(op.operands[0]), team=WARP)
