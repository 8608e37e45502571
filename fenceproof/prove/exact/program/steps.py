"""Decodes each instruction once, into a step that runs it for all the threads that have come to it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

from fenceproof.errors import Undecided
from fenceproof.prove.exact.program import asynchronous
from fenceproof.prove.exact.program import values as v
from fenceproof.prove.exact.program.arithmetic import (
    REGISTER_ONLY,
    computation,
    field,
    pack,
    shuffle_source,
    type_bits,
    vote_result,
)
from fenceproof.prove.exact.program.effects import find_effect, items, nothing
from fenceproof.prove.exact.program.lane import Lane
from fenceproof.prove.exact.program.layout import registers_of
from fenceproof.prove.exact.program.operations import WARP, WarpMeeting
from fenceproof.prove.exact.program.values import Value
from fenceproof.ptx.syntax import Instruction, Register, Vector

JUMPS = ("bra", "bra.uni", "ret", "ret.uni", "exit")
_COLLECTIVE = re.compile(
    r"(?P<family>bar)\.warp\.sync|(?P<elect>elect)\.sync|shfl\.sync\.(?P<shuffle>up|down|bfly|idx)\.b32"
    r"|vote\.sync\.(?P<vote>all|any|uni|ballot)\.(?:pred|b32)"
)


@dataclass(frozen=True, slots=True)
class Step:
    run: Callable[[Sequence[Lane]], None]
    reads: frozenset[str]
    writes: frozenset[str]
    pure: bool = False  # it can be left out if nothing needs what it writes
    when_skipped: Callable[[Lane], None] | None = None


def decode(instruction: Instruction) -> Step:
    """A jump gets a step that does nothing."""
    run, has_result, pure, skipped = _behaviour(instruction.opcode)
    if run is None:
        cause = f"the exact engine does not know `{instruction.opcode}`"
        raise Undecided(cause, instruction.line, "use the default engine")
    results, sources = instruction.operands[:has_result], instruction.operands[has_result:]
    return Step(
        run, frozenset(registers_of((*sources, instruction.guard))), frozenset(registers_of(results)), pure, skipped
    )


@cache
def _behaviour(
    opcode: str,
) -> tuple[Callable[[Sequence[Lane]], None] | None, bool, bool, Callable[[Lane], None] | None]:
    if opcode in JUMPS:
        return partial(_each, lambda lane: None), False, False, None
    if opcode.split(".")[0] in REGISTER_ONLY:
        return _compute, True, True, None
    if match := _COLLECTIVE.fullmatch(opcode):
        return partial(_collective, match.groupdict()), not match["family"], False, None
    if found := find_effect(opcode):
        function, modifiers, has_result = found
        pure = function is nothing or opcode.startswith(("cvta", "mapa", "ld.param"))
        skipped = asynchronous.skip_copy if function is asynchronous.copy else None
        return partial(_each, lambda lane: function(lane, modifiers)), has_result, pure, skipped
    return None, False, False, None


def _each(function: Callable[[Lane], None], lanes: Sequence[Lane]) -> None:
    for lane in lanes:
        function(lane)


def _compute(lanes: Sequence[Lane]) -> None:
    instruction = lanes[0].instruction
    result, *sources = instruction.operands
    if instruction.opcode.startswith("mov.") and any(isinstance(operand, Vector) for operand in instruction.operands):
        return _each(_move_vector, lanes)
    known = computation(instruction.opcode)
    if known is None or len(known.inputs) != len(sources):
        return _each(_approximate, lanes)
    seen: dict[tuple[Value, ...], Value | Sequence[Value]] = {}
    for lane in lanes:
        arguments = tuple(map(lane.read, sources, known.inputs))
        if arguments not in seen:
            seen[arguments] = known.function(*arguments)
        values = seen[arguments]
        for item, value in zip(items(result), values if isinstance(values, Sequence) else (values,), strict=False):
            lane.write(item, value, known.bits, known.signed)
    return None


def _move_vector(lane: Lane) -> None:
    result, source = lane.instruction.operands
    bits = type_bits(lane.instruction.opcode.split(".")[1])
    if bits is None:
        raise lane.refuse(f"`{lane.instruction.opcode}`")
    part, piece = bits // len(items(source)), bits // len(items(result))
    whole = pack([lane.read(item, part) for item in items(source)], part)
    for index, item in enumerate(items(result)):
        lane.write(item, field(whole, bits, index * piece, piece), piece)


def _approximate(lane: Lane) -> None:
    """The same operation on the same values gives the same unknown, unless it takes the hidden carry."""
    instruction, widths = lane.instruction, lane.context.widths
    sources = [item for operand in instruction.operands[1:] for item in items(operand)]
    arguments = tuple(
        lane.read(item, widths.get(item.name, 32)) if isinstance(item, Register) else item for item in sources
    )
    carries = instruction.opcode.startswith(("addc", "subc", "madc"))
    for index, item in enumerate(items(instruction.operands[0])):
        if isinstance(item, Register):
            key = None if carries else (instruction.opcode, arguments, index, widths[item.name])
            lane.write(item, lane.unknown(widths[item.name], key), widths[item.name])


def _collective(form: Mapping[str, str | None], lanes: Sequence[Lane]) -> None:
    warps: dict[tuple[int, int], dict[int, Lane]] = {}
    for lane in lanes:
        warps.setdefault(lane.thread.warp, {})[lane.thread.place.thread % WARP] = lane
    for warp in warps.values():
        masks = {number: _meet(lane, number) for number, lane in warp.items()}
        if form["shuffle"]:
            _shuffle(form["shuffle"], warp, masks)
        elif form["vote"] or form["elect"]:
            _poll(form["vote"], warp, masks)


def _meet(lane: Lane, number: int) -> int:
    instruction = lane.instruction
    (mask, _), *others = lane.constants(instruction.operands[-1], lane.guard, "a lane mask")
    if others:
        raise lane.refuse("a lane mask that can have several values")
    if mask >> number & 1:
        lane.emit(WarpMeeting(instruction, lane.guard, instruction.opcode.split(".")[0], mask))
    else:
        lane.fault(lane.guard, "divergence", "a lane runs a collective whose mask leaves it out")
    return mask


def _given(condition: Value, guard: Value) -> Value:
    return 1 if v.both(guard, condition) == guard else condition


def _shuffle(mode: str, warp: Mapping[int, Lane], masks: Mapping[int, int]) -> None:
    result, source, offset, limits, _ = next(iter(warp.values())).instruction.operands
    offered = {number: lane.read(source, 32) for number, lane in warp.items()}
    for number, lane in warp.items():
        distance, limit = lane.read(offset, 32), lane.read(limits, 32)
        if isinstance(distance, int) and isinstance(limit, int):
            other, in_range = shuffle_source(mode, number, distance, limit)
            present = _given(warp[other].guard, lane.guard) if other in warp and masks[number] >> other & 1 else 0
            value = offered[other] if present == 1 else v.select(present, offered.get(other, 0), lane.unknown(32), 32)
            results: tuple[Value, Value] = value, int(in_range)
        else:
            results = lane.unknown(32), lane.unknown(1)
        for item, value, bits in zip(items(result), results, (32, 1), strict=False):
            lane.write(item, value, bits)


def _poll(mode: str | None, warp: Mapping[int, Lane], masks: Mapping[int, int]) -> None:
    """A vote, or without a mode an election."""
    first = next(iter(warp.values()))
    operands, threads = first.instruction.operands, first.context.layout.launch.threads
    offered = {number: lane.read(operands[1], 1) if mode else 1 for number, lane in warp.items()}
    existing = (1 << min(WARP, threads - first.thread.warp[1] * WARP)) - 1
    outcomes: dict[tuple[int, Value], Value] = {}
    for number, lane in warp.items():
        mask = masks[number] & existing
        if (mask, lane.guard) not in outcomes:
            votes = [(n, _given(warp[n].guard, lane.guard), offered[n]) for n in warp if mask >> n & 1]
            if sum(1 << n for n, present, _ in votes if present == 1) == mask:
                outcome = vote_result(mode, votes) if mode else (mask & -mask).bit_length() - 1
            else:
                # The missing lanes may have exited, or may take part from another instruction.
                outcome = lane.unknown(32 if mode in ("ballot", None) else 1)
            outcomes[mask, lane.guard] = outcome
        outcome = outcomes[mask, lane.guard]
        if mode:
            lane.write(operands[0], outcome, 32 if mode == "ballot" else 1)
        else:
            lane.context.assumptions["`elect.sync` picks the lowest lane"] = None
            leader, elected = items(operands[0])
            lane.write(leader, outcome, 32)
            lane.write(elected, v.apply("=", outcome, number, 32), 1)
