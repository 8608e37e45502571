"""Turns the `.param` variables of inlined calls into registers or, failing that, into local memory."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from fenceproof.ptx.operands import leaves
from fenceproof.ptx.syntax import Address, Function, Immediate, Instruction, Operand, Register, Sink, Symbol, Vector

_ACCESS = re.compile(r"(ld|st)\.param(?:::func)?(?:\.v[248])?\.([busf])(8|16|32|64|128)")


class _Piece(NamedTuple):
    """One scalar that an `ld.param` or `st.param` moves."""

    variable: str
    offset: int
    kind: str  # "b", "u", "s" or "f"
    bits: int
    is_store: bool
    operand: Register | Immediate


def to_local(opcode: str) -> str:
    return re.sub(r"^(ld|st)\.param(?:::func)?\b", r"\1.local", opcode)


def lower_call_params(kernel: Function) -> Function:
    params = {variable.name for variable in kernel.variables if variable.space == "param"}
    pieces: dict[Instruction, list[_Piece]] = {}
    addressed: set[str] = set()
    for instruction in kernel.instructions:
        names = {leaf.name for leaf in leaves(instruction.operands) if isinstance(leaf, Symbol)} & params
        if instruction.opcode.startswith("call"):
            params -= names  # what a remaining call takes stays as it is
        elif names and (found := _pieces(instruction)):
            pieces[instruction] = found
        else:
            addressed |= names

    by_variable = defaultdict(list)
    for piece in (piece for found in pieces.values() for piece in found):
        by_variable[piece.variable].append(piece)
    slots = {name: widths for name in params - addressed if (widths := _slots(by_variable[name])) is not None}

    registers, instructions, starts = dict(kernel.registers), list[Instruction](), []
    for instruction in kernel.instructions:
        starts.append(len(instructions))
        found = pieces.get(instruction, [])
        if found and found[0].variable in slots:
            instructions += _moves(instruction, found, slots[found[0].variable], registers)
        elif any(isinstance(leaf, Symbol) and leaf.name in params for leaf in leaves(instruction.operands)):
            instructions.append(replace(instruction, opcode=to_local(instruction.opcode)))
        else:
            instructions.append(instruction)
    starts.append(len(instructions))
    variables = [replace(v, space="local") if v.name in params else v for v in kernel.variables if v.name not in slots]
    labels = {label: starts[index] for label, index in kernel.labels.items()}
    return replace(
        kernel, instructions=tuple(instructions), labels=labels, registers=registers, variables=tuple(variables)
    )


def _pieces(instruction: Instruction) -> list[_Piece]:
    """Empty unless the instruction is a plain access at a constant offset."""
    access = _ACCESS.fullmatch(instruction.opcode)
    if not access or len(instruction.operands) != 2:
        return []
    is_store, kind, bits = access[1] == "st", access[2], int(access[3])
    address, data = instruction.operands if is_store else reversed(instruction.operands)
    if not isinstance(address, Address) or not isinstance(address.base, Symbol):
        return []
    pieces = []
    for index, item in enumerate(data.items if isinstance(data, Vector) else (data,)):
        if isinstance(item, Register | Immediate):
            pieces.append(_Piece(address.base.name, address.offset + index * bits // 8, kind, bits, is_store, item))
        elif not isinstance(item, Sink):
            return []
    return pieces


def _slots(pieces: list[_Piece]) -> dict[int, int] | None:
    """The bits at each offset, if every store fills one slot and every load takes the low bits of one."""
    widths: dict[int, int] = {}
    for piece in pieces:
        widths[piece.offset] = max(piece.bits, widths.get(piece.offset, 0))
    if any(piece.bits != widths[piece.offset] and (piece.is_store or widths[piece.offset] > 64) for piece in pieces):
        return None
    return None if any(a + widths[a] // 8 > b for a, b in pairwise(sorted(widths))) else widths


def _moves(
    instruction: Instruction, pieces: list[_Piece], widths: Mapping[int, int], registers: dict[str, int]
) -> Iterator[Instruction]:
    for piece in pieces:
        slot = Register(f"{piece.variable}+{piece.offset}")
        registers[slot.name] = slot_bits = max(16, widths[piece.offset])
        operand = piece.operand
        bits = registers.get(operand.name, piece.bits) if isinstance(operand, Register) else slot_bits
        operands: tuple[Operand, ...] = (slot, operand) if piece.is_store else (operand, slot)
        if bits == slot_bits and (piece.is_store or bits == piece.bits):
            opcode = f"mov.{'f' if piece.kind == 'f' and bits > 16 else 'b'}{bits}"
        elif piece.is_store:
            opcode = f"cvt.u{slot_bits}.u{bits}"
        else:
            sign = "s" if piece.kind == "s" else "u"
            opcode = f"cvt.{sign}{bits}.{sign}{piece.bits}"
        yield replace(instruction, opcode=opcode, operands=operands)
