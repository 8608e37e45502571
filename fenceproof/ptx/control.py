"""Where control can go from each instruction. Instructions go by their index, and one past the last is the exit."""

from __future__ import annotations

from collections.abc import Sequence

from fenceproof import graphs
from fenceproof.ptx.syntax import Function, Instruction, Symbol

Successors = Sequence[Sequence[int]]


def targets(function: Function, instruction: Instruction) -> list[int] | None:
    """Where it leads if its guard holds. None if that is just the next instruction."""
    name = instruction.opcode.partition(".")[0]
    if name in ("bra", "brx") and isinstance(place := instruction.operands[-1], Symbol):
        return [function.labels[label] for label in function.branch_targets.get(place.name, (place.name,))]
    return [len(function.instructions)] if name in ("ret", "exit") else [] if name == "trap" else None


def successors(function: Function) -> list[list[int]]:
    """The way on for a false guard comes last."""
    found = []
    for index, instruction in enumerate(function.instructions):
        jumps = targets(function, instruction)
        found.append([index + 1] if jumps is None else [*jumps, index + 1] if instruction.guard else jumps)
    return found


def in_order(after: Successors) -> tuple[int | graphs.Cycle[int], ...]:
    """The instructions that can run, so arranged that only loops jump back."""
    edges = [(source, target) for source, ways in enumerate(after) for target in ways if target < len(after)]
    return tuple(range(len(after))) if all(source < target for source, target in edges) else graphs.nest(edges, 0)


def in_loops(order: Sequence[int | graphs.Cycle[int]]) -> set[int]:
    return {index for item in order if isinstance(item, graphs.Cycle) for index in item.members}
