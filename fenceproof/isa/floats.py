"""Instructions that only compute registers, and that we leave uninterpreted: equal inputs give equal results."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from fenceproof.isa.effects import Effect, Unknown
from fenceproof.isa.integer import CARRY
from fenceproof.isa.rational import on_numbers
from fenceproof.isa.table import Decoded, instruction, items
from fenceproof.isa.whole_floats import through_floats
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import COMMUTATIVE
from fenceproof.terms.term import Value, atom, is_concrete, per_thread, thread_values, threads_in

_SYMMETRIC = ("add", "mul", "min", "max")


@cache
def uninterpreted(opcode: str, bits: int, result: int = 0, most: int | None = None) -> Callable[..., Value]:
    high = (1 << bits) - 1 if most is None else most
    symmetric = opcode.partition(".")[0] in _SYMMETRIC
    exactly = on_numbers(opcode)

    def apply(*operands: Value) -> Value:
        if exactly and all(map(is_concrete, operands)):
            threads = threads_in(operands)
            results = list(map(exactly, *(thread_values(operand, threads) for operand in operands)))
            if len(known := [result for result in results if result is not None]) == threads:
                # A conversion extends its sign into a wider register.
                return t.signed(per_thread(known), 32) if ".s32." in opcode else per_thread(known)
        if symmetric and len(operands) == 2:
            return atom("opaque", t.ordered(*operands), 0, high, (opcode, result, COMMUTATIVE))
        unknown = atom("opaque", operands, 0, high, (opcode, result))
        return through_floats(opcode, operands[0], unknown) if opcode.startswith("cvt") else unknown

    return apply


def opaque(op: Decoded) -> Effect:
    functions = [
        uninterpreted(op.instruction.opcode, op.slots.bits(op.slots.of(getattr(item, "name", "_"))), index)
        for index, item in enumerate(items(op.operands[0]))
    ]
    if len(functions) == 1:
        return op.compute(functions[0], exact=False)
    return op.compute(lambda *operands: tuple(function(*operands) for function in functions), exact=False)


# These entries come after the exact ones of the same name, and take the forms that those do not list.
def register_fallbacks() -> None:
    instruction(
        "add", "sub", "mul", "mad", "fma", "div", "rem", "rcp", "sqrt", "rsqrt", "sin", "cos", "tanh", "ex2", "lg2",
        "abs", "neg", "min", "max", "copysign", "testp", "cvt", "set", "setp", "slct", "prmt", "lop3", "fns",
        "dp4a", "dp2a", "mad24", "vadd", "vsub", "vabsdiff", "vmin", "vmax", "vshl", "vshr", "vmad", "vset",
        "vadd2", "vsub2", "vavrg2", "vabsdiff2", "vmin2", "vmax2", "vset2",
        "vadd4", "vsub4", "vavrg4", "vabsdiff4", "vmin4", "vmax4", "vset4",
        ignored=r"(?!cc$)[\w:]+",
    )(opaque)  # fmt: skip


@instruction("mad.lo.cc", "mad.hi.cc", "madc", ignored=r"\w+")
def multiply_with_carry(op: Decoded) -> Effect:
    op.writes.append(op.slots.of(CARRY))
    return Unknown((*op.write(op.operands[0]), op.slots.of(CARRY)))


@instruction("createpolicy", ignored=r"[\w:]+")
def any_value(op: Decoded) -> Effect:
    return Unknown(op.write(op.operands[0]))
