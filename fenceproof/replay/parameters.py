"""What a kernel's instructions say about parameters that neither the spec nor the witness gives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from fenceproof.launch.types import ParamKey
from fenceproof.ptx.syntax import Address, Function, Immediate, Operand, Register, Symbol, Vector


def registers_in(operand: Operand) -> Iterator[str]:
    if isinstance(operand, Register):
        yield operand.name
    elif isinstance(operand, Vector):
        for item in operand.items:
            yield from registers_in(item)
    elif isinstance(operand, Address) and isinstance(operand.base, Register):
        yield operand.base.name


def _uses(kernel: Function) -> dict[tuple[ParamKey, int], set[str]]:
    """For each loaded parameter and its bits, the opcodes that take it, directly or through moves and selections."""
    position = {param.name: index for index, param in enumerate(kernel.params)}
    places = {name: (index, 0) for name, index in position.items()}  # also registers that point into a parameter
    holds: dict[str, set[tuple[ParamKey, int]]] = defaultdict(set)
    uses: dict[tuple[ParamKey, int], set[str]] = defaultdict(set)
    for instruction in kernel.instructions:
        if len(instruction.operands) < 2:
            continue
        targets, source = list(registers_in(instruction.operands[0])), instruction.operands[1]
        if instruction.opcode.startswith("ld.param"):
            if isinstance(source, Address) and source.base is not None and source.base.name in places:
                index, start = places[source.base.name]
                for i, target in enumerate(targets):
                    bits = kernel.registers.get(target, 0)
                    holds[target].add(((index, start + source.offset + i * bits // 8), bits))
        elif targets and isinstance(source, Symbol) and source.name in position:
            places[targets[0]] = (position[source.name], source.offset)
        elif targets and isinstance(source, Register) and source.name in places:
            step = instruction.operands[-1]
            if instruction.opcode.startswith("mov.") or (
                instruction.opcode[:4] == "add." and isinstance(step, Immediate)
            ):
                index, start = places[source.name]
                places[targets[0]] = (index, start + (step.value if isinstance(step, Immediate) else 0))
        else:
            taken = {p for operand in instruction.operands[1:] for name in registers_in(operand) for p in holds[name]}
            for parameter in taken:
                uses[parameter].add(instruction.opcode)
            if instruction.opcode.startswith(("mov.", "selp.")) and len(targets) == 1:
                holds[targets[0]] |= taken
    return uses


def pointers_of(kernel: Function) -> set[ParamKey]:
    """Whole parameters that are declared or converted as global pointers. A field of a struct may be optional."""
    converted = {key for (key, _), opcodes in _uses(kernel).items() if "cvta.to.global.u64" in opcodes}
    return {
        (index, 0)
        for index, param in enumerate(kernel.params)
        if param.size == 8 and (param.is_pointer or (index, 0) in converted)
    }


def float_factors(kernel: Function) -> set[ParamKey]:
    """The f32 parameters that are multiplied and never compared, so that their value decides no path."""
    return {
        key
        for (key, bits), opcodes in _uses(kernel).items()
        if bits == 32
        and any(opcode.startswith(("mul.", "fma.")) and opcode.endswith(".f32") for opcode in opcodes)
        and not any(opcode.startswith("set") for opcode in opcodes)
    }
