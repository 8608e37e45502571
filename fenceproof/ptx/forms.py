"""The syntax of opcodes, which all engines share: which operand is written, and what `ptxas` would refuse.

Arithmetic and moves with a wrong number of operands, or without a mode or type, are errors of the input. The modifiers
of other instructions each engine checks itself, and answers `unknown`.
"""

from __future__ import annotations

import re
from functools import cache

from fenceproof.errors import InputError
from fenceproof.ptx.syntax import Address, Function, Immediate, Instruction, Register, Vector

_BY_COUNT = {
    (2,): "abs bfind brev clz cnot cos cvta ex2 getctarank isspacep lg2 mov neg not popc rcp rsqrt sin sqrt tanh testp",
    (3,): "add addc and bmsk copysign div mapa mul mul24 or rem shl shr sub subc szext xor",
    (4,): "bfe dp2a dp4a fma fns mad mad24 madc prmt sad selp shf slct",
    (5,): "bfi",
    (3, 4): "max min set setp",
    (2, 3, 4, 5): "cvt",
    (5, 6): "lop3",
}
_COUNTS = {name: counts for counts, names in _BY_COUNT.items() for name in names.split()}
_WITH_RESULT = frozenset((*_COUNTS, "ld", "ldu", "atom", "shfl", "vote", "redux", "match", "activemask"))
_ONLY_READ = ("bra", "brx", "bar.", "barrier.", "nanosleep", "stackrestore", "tcgen05.dealloc")  # their first register
_MEMORY_COUNTS = {"ld": (2, 3), "st": (2, 3), "red": (2, 3), "atom": (3, 4), "tcgen05.dealloc": (2,)}
_TAKE_VECTORS = ("mov", "cvt", "setp", "lop3")
_TYPE = r"[bsu]\d+(x\d)?|pred|[bt]?f\d+(x2)?|u?e\dm\d\w*|s2f6x2"
_COMPARISON = (r"(eq|ne|lt|le|gt|ge)u?|lo|ls|hi|hs|num|nan", "a comparison such as `.eq`")
_ADDRESS_SIZE = ("u32|u64", "`.u32` or `.u64`")
_SPACE = (r"(const|global|local|shared|param)(::\w+)?", "a state space such as `.global`")
_HALF = ("lo|hi|wide", "`.lo`, `.hi` or `.wide`")
_NEEDS = {
    "setp": (_COMPARISON,),
    "set": (_COMPARISON,),
    "cvta": (_SPACE, _ADDRESS_SIZE),
    "isspacep": (_SPACE,),
    "mapa": (_ADDRESS_SIZE,),
    "getctarank": (_ADDRESS_SIZE,),
    "shf": (("l|r", "`.l` or `.r`"), ("clamp|wrap", "`.clamp` or `.wrap`")),
}


def has_result(instruction: Instruction) -> bool:
    """Whether it writes its first operand."""
    if not instruction.operands or isinstance(instruction.operands[0], Address | Immediate):
        return False
    return not instruction.opcode.startswith(_ONLY_READ) or ".red" in instruction.opcode


def check_forms(function: Function, file: str) -> None:
    for instruction in function.instructions:
        kinds = tuple(map(type, instruction.operands))
        if fault := _fault(instruction.opcode, kinds) or _bad_result(instruction, function):
            raise InputError(file, instruction.line, f"`{instruction.opcode}` {fault}")


def _bad_result(instruction: Instruction, function: Function) -> str:
    result = instruction.operands[0] if instruction.operands else None
    is_special = isinstance(result, Register) and result.name not in function.registers
    writes = (is_special or isinstance(result, Immediate)) and instruction.opcode.partition(".")[0] in _WITH_RESULT
    return "needs a register for its result" if writes else ""


@cache
def _fault(opcode: str, operands: tuple[type, ...]) -> str:
    name, *modifiers = opcode.split(".")
    if name not in _COUNTS:
        return _memory_fault(name, modifiers, operands)

    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, modifier)) for modifier in modifiers)

    needs = list(_NEEDS.get(name, ()))
    if name in ("mul", "mad", "mul24", "mad24") and count(r"[su]\d+"):
        needs.append(_HALF)
    if name != "isspacep":
        needs.append((_TYPE, "a type"))
    for pattern, wanted in needs:
        if not count(pattern):
            return f"needs {wanted}"
    if name in ("cvt", "set", "slct") and count(_TYPE) < 2:
        return "needs two types"
    counts: tuple[int, ...] = _COUNTS[name]
    if name in ("set", "setp", "lop3"):
        counts = (counts[bool(count("and|or|xor"))],)
    elif name in ("cvt", "min", "max") and not count(r"pack|\w*f\d+\w*|u?e\dm\d\w*"):
        counts = counts[:1]
    if len(operands) not in counts:
        return f"takes {' or '.join(map(str, counts))} operands, not {len(operands)}"
    if Vector in operands and name not in _TAKE_VECTORS:
        return "takes no vector"
    return "takes no address in brackets" if Address in operands and name not in ("mov", "cvta") else ""


def _memory_fault(name: str, modifiers: list[str], operands: tuple[type, ...]) -> str:
    counts = _MEMORY_COUNTS.get(name) or _MEMORY_COUNTS.get(".".join((name, *modifiers[:1])))
    if counts and len(operands) not in counts:
        return f"takes {' or '.join(map(str, counts))} operands, not {len(operands)}"
    is_vector = any(re.fullmatch(r"v\d+", modifier) for modifier in modifiers)
    return "takes no vector" if name in ("atom", "red") and Vector in operands and not is_vector else ""
