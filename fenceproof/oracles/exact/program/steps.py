"""Decodes each instruction once, into a step that runs it for all the threads that have come to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import cast

from fenceproof.errors import Undecided
from fenceproof.oracles.exact.program import asynchronous
from fenceproof.oracles.exact.program.arithmetic import (
    computation,
    field,
    only_computes,
    pack,
    type_bits,
)
from fenceproof.oracles.exact.program.collectives import find_collective
from fenceproof.oracles.exact.program.effects import find_effect, items, nothing
from fenceproof.oracles.exact.program.flow import JUMPS
from fenceproof.oracles.exact.program.lane import Lane
from fenceproof.oracles.exact.program.layout import DYNAMIC_ALIGN
from fenceproof.oracles.exact.program.origins import NO_ORIGIN, ORIGIN_BITS, are_comparable, derive
from fenceproof.oracles.exact.program.values import Value, apply, select
from fenceproof.ptx.forms import has_result
from fenceproof.ptx.operands import registers
from fenceproof.ptx.syntax import Immediate, Instruction, Register, Vector

ONE_PLACEMENT = "tests of addresses come out as in one placement, where no pointer is null and each is well aligned"


@dataclass(frozen=True, slots=True)
class Step:
    run: Callable[[Sequence[Lane]], None]
    reads: frozenset[str]
    writes: frozenset[str]
    pure: bool = False  # it can be left out if nothing needs what it writes
    when_skipped: Callable[[Lane], None] | None = None


def decode(instruction: Instruction) -> Step:
    """A jump gets a step that does nothing."""
    run, pure, skipped = _behaviour(instruction.opcode)
    if run is None:
        cause = f"the exact engine does not know `{instruction.opcode}`"
        raise Undecided(cause, instruction.line, "use the default engine")
    written = has_result(instruction)
    results, sources = instruction.operands[:written], instruction.operands[written:]
    return Step(run, frozenset(registers((*sources, instruction.guard))), frozenset(registers(results)), pure, skipped)


@cache
def _behaviour(
    opcode: str,
) -> tuple[Callable[[Sequence[Lane]], None] | None, bool, Callable[[Lane], None] | None]:
    if opcode in JUMPS:
        return partial(_each, lambda lane: None), False, None
    if only_computes(opcode):
        return _compute, True, None
    if collective := find_collective(opcode):
        return collective, False, None
    if found := find_effect(opcode):
        function, modifiers = found
        pure = function is nothing or opcode.startswith(("cvta", "mapa", "ld.param"))
        skipped = asynchronous.skip_copy if function is asynchronous.copy else None
        return partial(_each, lambda lane: function(lane, modifiers)), pure, skipped
    return None, False, None


def _each(function: Callable[[Lane], None], lanes: Sequence[Lane]) -> None:
    for lane in lanes:
        function(lane)


def _compute(lanes: Sequence[Lane]) -> None:
    instruction = lanes[0].instruction
    result, *sources = instruction.operands
    _carry_origins(lanes)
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
            if known.divides and (by_zero := apply("=", arguments[1], 0, known.bits)) != 0:
                unspecified = lanes[0].unknown(known.bits, (instruction.opcode, arguments))
                seen[arguments] = select(by_zero, unspecified, cast(Value, seen[arguments]), known.bits)
        values = seen[arguments]
        for item, value in zip(items(result), values if isinstance(values, Sequence) else (values,), strict=False):
            lane.write(item, value, known.bits, known.signed)
    return None


def _carry_origins(lanes: Sequence[Lane]) -> None:
    instruction = lanes[0].instruction
    name = instruction.opcode.split(".")[0]
    sources = [item for operand in instruction.operands[1:] for item in items(operand)]
    mask = next((source.value for source in sources if isinstance(source, Immediate) and name == "and"), None)
    keeps_low_bits = name == "rem" or (mask is not None and 0 <= mask < DYNAMIC_ALIGN)
    if mask is not None and mask % 2:
        name = "xor"  # it changes some bits, and does not round
    for lane in lanes:
        found = [lane.origin_of(source) for source in sources]
        if all(origin == NO_ORIGIN for origin in found):
            continue
        if name == "selp":
            lane.origin = select(lane.read(sources[2], 1), found[0], found[1], ORIGIN_BITS)
        elif name not in ("set", "setp"):
            lane.origin = derive(name, found, keeps_low_bits)
        elif not are_comparable(found[0], found[1]):
            lane.context.assumptions[ONE_PLACEMENT] = None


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
