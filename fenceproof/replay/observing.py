"""Records what a racing load gets, for kernels in which a wrong value does not reach an output."""

from __future__ import annotations

import re
from collections.abc import Sequence

from fenceproof.ptx.syntax import Function, Instruction, Module
from fenceproof.repair import opcodes
from fenceproof.repair.edits import Edit, before, spelling
from fenceproof.replay import snippets
from fenceproof.replay.parameters import registers_in

_PLAIN_LOAD = re.compile(r"ld(matrix)?\.(?!.*(relaxed|acquire|volatile|param))")


def loaded_registers(module: Module, entry: Function, load: Instruction) -> dict[str, int]:
    """With their bits. Empty for another instruction, and for a load whose registers cannot be read at the exit."""
    if not (_PLAIN_LOAD.match(load.opcode) and load in entry.instructions):
        return {}
    names = list(registers_in(load.operands[0]))
    is_outermost = names == re.findall(r"[%\w$]+", spelling(module, load).operands[0])
    return {n: entry.registers[n] for n in names if entry.registers[n] in (16, 32, 64)} if is_outermost else {}


def observe(module: Module, entry: Function, loads: Sequence[Instruction]) -> list[Edit]:
    """A value is added up just before the load runs again, or at the exit. Any earlier use would make the thread
    wait for the load, which is the very wait that the kernel lacks."""
    edits, last_values = [], []
    for load in loads:
        registers = loaded_registers(module, entry, load)
        clear = " ".join(f"mov.b{bits} {name}, 0;" for name, bits in registers.items())
        edits += [before(entry.instructions[0], clear), before(load, snippets.digest(registers))]
        last_values.append(snippets.digest(registers))
    publish = " ".join([*last_values, snippets.PUBLISH_DIGEST])
    for leaving in (instruction for instruction in entry.instructions if opcodes.EXIT.match(instruction.opcode)):
        guard = spelling(module, leaving).guard
        stays = f"@{guard[1:] if guard[0] == '!' else '!' + guard} bra fp_stays; " if guard else ""
        edits.append(before(leaving, f"{{ {stays}{publish} fp_stays: }}"))
    return [Edit(entry.body_start, entry.body_start, " .reg .b32 %fp_digest; mov.u32 %fp_digest, 0;"), *edits]
