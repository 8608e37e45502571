"""Branches, exits, and instructions that change nothing that we check."""

from __future__ import annotations

from fenceproof.isa.effects import Effect, Exit, Jump, LaunchWait, Trap, Unknown
from fenceproof.isa.table import Decoded, NotUnderstood, instruction
from fenceproof.ptx.syntax import Symbol, Vector

_ABORTS = ("__assertfail", "__assert_fail")


@instruction("bra", ignored="uni")
def branch(op: Decoded) -> Effect:
    return Jump()


@instruction("brx.idx", ignored="uni")
def indexed_branch(op: Decoded) -> Effect:
    return Jump(op.read(op.operands[0]))


@instruction("ret", "exit", ignored="uni")
def leave(op: Decoded) -> Effect:
    return Exit()


@instruction("trap", "brkpt")
def trap(op: Decoded) -> Effect:
    return Trap()


@instruction("call", ignored="uni")
def call(op: Decoded) -> Effect:
    """Only what could not be inlined is still a call."""
    name = next((operand.name for operand in op.operands if isinstance(operand, Symbol)), "")
    if name in _ABORTS:
        return Trap()
    if name != "vprintf":
        raise NotUnderstood("a function that is external, recursive or called through a pointer")
    returned = op.operands[0]
    registers = op.slots.kernel.registers
    if isinstance(returned, Vector) and all(getattr(item, "name", "") in registers for item in returned.items):
        return Unknown(op.write(returned))
    return Effect()


@instruction("griddepcontrol.wait")
def wait_for_earlier_launch(op: Decoded) -> Effect:
    return LaunchWait()


@instruction(
    "nanosleep", "prefetch", "prefetchu", "applypriority", "pmevent", "cp.async.bulk.prefetch",
    "griddepcontrol.launch_dependents", ignored=r"[\w:]+",
)  # fmt: skip
def hint(op: Decoded) -> Effect:
    return Effect()
