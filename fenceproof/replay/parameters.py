"""What a kernel's instructions say about parameters that neither the spec nor the witness gives."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from fenceproof.launch.types import ParamKey
from fenceproof.ptx.syntax import Address, Function, Immediate, Operand, Register, Symbol, Vector

_INTEGER_TEST, _FLOAT = re.compile(r"setp\..*\.[sub](32|64)$"), re.compile(r"\.b?f(16|32|64)")
# A 64-bit value that is only compared or added may be a pointer.
_SIZE_USES = {
    32: re.compile(r"(setp\.[lg][te]|mul\.\w+|mad\.\w+|add|div|rem|shl|min|max|cvt\.[su]64)\.[sub]32"),
    64: re.compile(r"(mul\.lo|mad\.lo|div|rem)\.[su]64"),
}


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


def sizes_of(kernel: Function) -> dict[ParamKey, int]:
    """The integers that are compared or multiplied, as extents and strides are, with their bytes."""
    return {
        key: bits // 8
        for (key, bits), opcodes in _uses(kernel).items()
        if any(_SIZE_USES[bits].fullmatch(opcode) for opcode in opcodes if bits in _SIZE_USES)
    }


def index_buffers(kernel: Function) -> set[ParamKey]:
    """The pointers to what the kernel compares as an integer or adds to an address. Made-up values derail it."""
    position = {param.name: index for index, param in enumerate(kernel.params)}
    points_into: dict[str, set[ParamKey]] = defaultdict(set)
    read_from: dict[str, set[ParamKey]] = defaultdict(set)
    found: set[ParamKey] = set()
    for instruction in (each for each in kernel.instructions if len(each.operands) > 1):
        opcode, (first, *rest) = instruction.opcode, instruction.operands
        addresses = [operand for operand in instruction.operands if isinstance(operand, Address)]
        bases = [address.base for address in addresses if address.base is not None]
        sources = [base.name for base in bases] or [name for operand in rest for name in registers_in(operand)]
        if addresses or _INTEGER_TEST.match(opcode):
            found.update(*(read_from[name] for name in sources))
        for index, target in enumerate(() if isinstance(first, Address) else registers_in(first)):
            if opcode.startswith("ld.param") and sources and sources[0] in position:
                points_into[target].add((position[sources[0]], addresses[0].offset + 8 * index))
            elif addresses:
                read_from[target].update(*(points_into[name] for name in sources))
            elif not _FLOAT.search(opcode):
                read_from[target].update(*(read_from[name] for name in sources))
                points_into[target].update(*(points_into[n] for n in sources if kernel.registers.get(n) == 64))
    return found


def float_factors(kernel: Function) -> set[ParamKey]:
    """The f32 parameters that are multiplied and never compared, so that their value decides no path."""
    return {
        key
        for (key, bits), opcodes in _uses(kernel).items()
        if bits == 32
        and any(opcode.startswith(("mul.", "fma.")) and opcode.endswith(".f32") for opcode in opcodes)
        and not any(opcode.startswith("set") for opcode in opcodes)
    }
