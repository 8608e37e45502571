"""Whether a kernel can tell the shape of its block from a single row of as many threads."""

from __future__ import annotations

from fenceproof.ptx.operands import leaves
from fenceproof.ptx.syntax import Function, Register

# Far apart, so that no other sum of their products equals the rank.
_STAND_INS = {"%tid.x": 1, "%tid.y": 1 << 8, "%tid.z": 1 << 16, "%ntid.x": 1 << 64, "%ntid.y": 1 << 128}
_RANK = 1 + (1 << 64) * ((1 << 8) + (1 << 128) * (1 << 16))


def needs_shape(kernel: Function) -> bool:
    """True unless `threadIdx.y` and `.z` only go into the thread's rank, as in cooperative groups."""
    values, partial = dict(_STAND_INS), {"%tid.y", "%tid.z"}
    for instruction in kernel.instructions:
        name, operands = instruction.opcode.partition(".")[0], instruction.operands
        registers = [operand.name for operand in leaves(operands) if isinstance(operand, Register)]
        known = [values[register] for register in registers[1:] if register in values]
        if name in ("mov", "cvt", "add", "mul", "mad") and len(known) == len(operands) - 1 > 0:
            values[registers[0]] = known[0] * known[1] + sum(known[2:]) if name in ("mul", "mad") else sum(known)
            if not partial.isdisjoint(registers[1:]) and values[registers[0]] != _RANK:
                partial.add(registers[0])
            else:
                partial.discard(registers[0])
        elif not partial.isdisjoint(registers):
            return True
        elif registers:
            values.pop(registers[0], None)
    return False
