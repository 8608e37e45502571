"""Instructions whose result for one thread depends on the operands of others."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from itertools import combinations, product
from typing import NamedTuple

from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.arithmetic import field, pack, shuffle_source, vote_result
from fenceproof.oracles.exact.program.effects import items
from fenceproof.oracles.exact.program.lane import Lane
from fenceproof.oracles.exact.program.operations import WARP, Access, CtaBarrier, Span, WarpMeeting
from fenceproof.oracles.exact.program.origins import NO_ORIGIN
from fenceproof.oracles.exact.program.values import Value
from fenceproof.ptx.syntax import Register

_WHOLE_WARP = (1 << WARP) - 1
_COLLECTIVE = re.compile(
    r"(?P<barrier>bar)\.warp\.sync|(?P<elect>elect)\.sync|shfl\.sync\.(?P<shuffle>up|down|bfly|idx)\.b32"
    r"|vote\.sync\.(?P<vote>all|any|uni|ballot)\.(?:pred|b32)"
)
_MATRIX = re.compile(r"(ld|st)matrix\.sync\.aligned(?:\.(?:m8n8|x[124]|trans))+(?:\.shared(?:::cta)?)?\.b16")
_MULTIPLY = re.compile(
    r"mma\.sync\.aligned\.m\d+n\d+k\d+(?:\.(?:row|col|satfinite|[bsuf]\d+|bf16|tf32|e\dm\d|xor|and|popc))+"
)
_REDUCTION = re.compile(r"bar(?:rier)?(?:\.cta)?\.red\.(popc|and|or)(?:\.aligned)?\.(?:u32|pred)")


class _Meeting(NamedTuple):
    """Lanes exchange values only if these are equal: one that is a round ahead meets the others elsewhere."""

    mask: int
    round: Value


def find_collective(opcode: str) -> Callable[[Sequence[Lane]], None] | None:
    if match := _COLLECTIVE.fullmatch(opcode):
        return partial(_collective, match.groupdict())
    if (match := _MATRIX.fullmatch(opcode)) and ".m8n8" in opcode:
        return partial(_matrices, match[1] == "ld")
    if _MULTIPLY.fullmatch(opcode):
        return _multiply
    return partial(_reduce, match[1]) if (match := _REDUCTION.fullmatch(opcode)) else None


def _warps(lanes: Sequence[Lane]) -> Iterable[dict[int, Lane]]:
    warps: dict[tuple[int, int], dict[int, Lane]] = {}
    for lane in lanes:
        warps.setdefault(lane.thread.warp, {})[lane.thread.place.thread % WARP] = lane
    return warps.values()


def _reduce(mode: str, lanes: Sequence[Lane]) -> None:
    for cta in dict.fromkeys(lane.cta for lane in lanes):
        first, *_ = own = [lane for lane in lanes if lane.cta == cta]
        result, number, *rest = first.instruction.operands
        whole = len(own) == first.context.layout.launch.threads and len(rest) == 1
        (barrier, _), *others = {(lane.read(number, 32), lane.guard) for lane in own}
        if others or not whole or not isinstance(barrier, int) or barrier >= 16:
            raise first.refuse("a reduction at a barrier that not all threads of the CTA run together")
        votes = [lane.read(rest[0], 1) for lane in own]
        if mode == "popc":
            outcome = reduce(lambda a, b: v.apply("bvadd", a, b, 32), (v.select(vote, 1, 0, 32) for vote in votes))
        else:
            outcome = reduce(v.both if mode == "and" else v.either, votes)
        for lane in own:
            lane.emit(CtaBarrier(lane.instruction, lane.guard, barrier, None, waits=True, aligned=True))
            lane.write(result, outcome, 32 if mode == "popc" else 1)


def _multiply(lanes: Sequence[Lane]) -> None:
    for warp in _warps(lanes):
        everyone = reduce(v.both, (lane.guard for lane in warp.values())) if len(warp) == WARP else 0
        for lane in warp.values():
            lane.fault(v.both(lane.guard, v.negate(everyone)), "divergence", "only a part of a warp runs `mma`")
            lane.emit(WarpMeeting(lane.instruction, everyone, "matrix", _WHOLE_WARP))
            for result in items(lane.instruction.operands[0]):
                bits = lane.context.widths[result.name] if isinstance(result, Register) else 32
                lane.write(result, lane.unknown(bits), bits)


def _matrices(loads: bool, lanes: Sequence[Lane]) -> None:
    """Lane 8m + r gives the address of row r of matrix m. An access belongs to the lane that holds its data."""
    for warp in _warps(lanes):
        first = next(iter(warp.values()))
        if len({lane.guard for lane in warp.values()}) > 1:
            raise first.refuse("a matrix access under a condition that can differ between lanes")
        if len(warp) < WARP:
            first.fault(first.guard, "divergence", "only a part of a warp runs a matrix access")
            continue
        instruction = first.instruction
        registers, address = instruction.operands if loads else reversed(instruction.operands)
        space = "shared" if ".shared" in instruction.opcode else "generic"
        rows = [list(warp[giver].spans(address, space, 16, first.guard)) for giver in range(8 * len(items(registers)))]
        if not loads:
            first.give_up(_collide(rows, 2 if ".trans" in instruction.opcode else 1), "a `stmatrix` whose rows collide")
        for number, lane in warp.items():
            lane.emit(WarpMeeting(instruction, lane.guard, "matrix", _WHOLE_WARP))
            pieces = [(number // 4, 4 * (number % 4), 4)]
            if ".trans" in instruction.opcode:
                pieces = [(2 * (number % 4) + half, 2 * (number // 4), 2) for half in (0, 1)]
            for matrix, register in enumerate(items(registers)):
                parts = []
                for index, (row, start, size) in enumerate(pieces):
                    stored = None if loads else field(lane.read(register, 32), 32, 16 * index, 8 * size)
                    parts.append(_piece(lane, rows[8 * matrix + row], start, size, stored))
                if loads:
                    lane.write(register, pack(parts, 32 // len(parts)), 32)


def _collide(rows: Sequence[Sequence[tuple[Span, Value]]], rows_of_a_lane: int) -> Value:
    """Whether one lane can write the same bytes twice. Program order does not settle that, and no race shows it."""
    return v.some(
        v.both(v.both(p, q), v.apply("=", a.offset, b.offset, 64))
        for (i, first), (j, second) in combinations(enumerate(rows), 2)
        if i % 8 // rows_of_a_lane == j % 8 // rows_of_a_lane
        for (a, p), (b, q) in product(first, second)
    )


def _piece(lane: Lane, rows: Sequence[tuple[Span, Value]], start: int, size: int, stored: Value | None) -> Value:
    value: Value = 0
    for row, guard in rows:
        if row.region.cta is None:
            raise lane.refuse("a matrix access outside shared memory")
        span = Span(row.region, v.apply("bvadd", row.offset, start, 64), size)
        loaded = v.symbol(8 * size) if stored is None else None
        lane.emit(Access(lane.instruction, guard, span, loaded, stored, used=(span,) if loaded else ()))
        value = v.select(guard, loaded or 0, value, 8 * size) if len(rows) > 1 else loaded or 0
    return value


def _collective(form: Mapping[str, str | None], lanes: Sequence[Lane]) -> None:
    for warp in _warps(lanes):
        meetings = {number: _meet(lane, number) for number, lane in warp.items()}
        if form["shuffle"]:
            _shuffle(form["shuffle"], warp, meetings)
        elif form["vote"] or form["elect"]:
            _poll(form["vote"], warp, meetings)


def _meet(lane: Lane, number: int) -> _Meeting:
    instruction = lane.instruction
    (mask, _), *others = lane.constants(instruction.operands[-1], lane.guard, "a lane mask")
    if others:
        raise lane.refuse("a lane mask that can have several values")
    if mask >> number & 1:
        lane.emit(WarpMeeting(instruction, lane.guard, instruction.opcode, mask))
    else:
        lane.fault(lane.guard, "divergence", "a lane runs a collective whose mask leaves it out")
    key = lane.thread, instruction.opcode, mask
    earlier = lane.context.meetings.get(key, 0)
    lane.context.meetings[key] = v.apply("bvadd", earlier, v.select(lane.guard, 1, 0, 32), 32)
    return _Meeting(mask, v.given(earlier, lane.guard))


def _given(condition: Value, guard: Value) -> Value:
    return 1 if v.both(guard, condition) == guard else condition


def _shuffle(mode: str, warp: Mapping[int, Lane], meetings: Mapping[int, _Meeting]) -> None:
    result, source, offset, limits, _ = next(iter(warp.values())).instruction.operands
    offered = {number: lane.read(source, 32) for number, lane in warp.items()}
    origins = {number: lane.origin_of(source) for number, lane in warp.items()}
    for number, lane in warp.items():
        distance, limit = lane.read(offset, 32), lane.read(limits, 32)
        if isinstance(distance, int) and isinstance(limit, int):
            other, in_range = shuffle_source(mode, number, distance, limit)
            meets = meetings.get(other) == meetings[number] and meetings[number].mask >> other & 1
            present = _given(warp[other].guard, lane.guard) if meets else 0
            value = offered[other] if present == 1 else v.select(present, offered.get(other, 0), lane.unknown(32), 32)
            results: tuple[Value, Value] = value, int(in_range)
            lane.origin = origins[other] if present == 1 else NO_ORIGIN
        else:
            results = lane.unknown(32), lane.unknown(1)
        for item, value, bits in zip(items(result), results, (32, 1), strict=False):
            lane.write(item, value, bits)


def _poll(mode: str | None, warp: Mapping[int, Lane], meetings: Mapping[int, _Meeting]) -> None:
    """A vote, or without a mode an election."""
    first = next(iter(warp.values()))
    operands, threads = first.instruction.operands, first.context.layout.launch.threads
    offered = {number: lane.read(operands[1], 1) if mode else 1 for number, lane in warp.items()}
    existing = (1 << min(WARP, threads - first.thread.warp[1] * WARP)) - 1
    outcomes: dict[tuple[_Meeting, Value], Value] = {}
    for number, lane in warp.items():
        meeting = meetings[number]
        if (meeting, lane.guard) not in outcomes:
            mask = meeting.mask & existing
            voters = (n for n in warp if mask >> n & 1 and meetings[n] == meeting)
            votes = [(n, _given(warp[n].guard, lane.guard), offered[n]) for n in voters]
            if sum(1 << n for n, present, _ in votes if present == 1) == mask:
                outcome = vote_result(mode, votes) if mode else (mask & -mask).bit_length() - 1
            else:
                # The missing lanes may have exited, or may take part from another instruction.
                outcome = lane.unknown(32 if mode in ("ballot", None) else 1)
            outcomes[meeting, lane.guard] = outcome
        outcome = outcomes[meeting, lane.guard]
        if mode:
            lane.write(operands[0], outcome, 32 if mode == "ballot" else 1)
        else:
            lane.context.assumptions["`elect.sync` picks the lowest lane"] = None
            leader, elected = items(operands[0])
            lane.write(leader, outcome, 32)
            lane.write(elected, v.apply("=", outcome, number, 32), 1)
