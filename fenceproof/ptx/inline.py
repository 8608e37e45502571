"""Makes an entry self-contained: direct calls are replaced by copies of the callee."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import count

from fenceproof.ptx.call_params import lower_call_params, to_local
from fenceproof.ptx.operands import leaves, rename
from fenceproof.ptx.syntax import (
    Address,
    Function,
    Instruction,
    Module,
    Operand,
    Register,
    SourceLocation,
    Symbol,
    Variable,
    Vector,
)

# Past these limits a call stays a `call`, which makes the verdict `unknown`.
MAX_INSTRUCTIONS = 500_000
MAX_CALL_DEPTH = 64


def kernel_of(module: Module, entry: Function) -> Function:
    """`entry` with its direct calls inlined, and with the module's variables that it names.

    Copies of an instruction keep its line, column and span. Recursive, indirect and external calls remain.
    """
    if any(instruction.opcode.startswith("call") for instruction in entry.instructions):
        entry = lower_call_params(_Inliner(module, entry).kernel())
    operands = {id(operand): operand for instruction in entry.instructions for operand in instruction.operands}
    named = {leaf.name for leaf in leaves(operands.values()) if isinstance(leaf, Symbol)}
    return replace(entry, variables=entry.variables + tuple(v for v in module.variables if v.name in named))


class _Inliner:
    def __init__(self, module: Module, entry: Function) -> None:
        self._entry = entry
        self._callees = {function.name: function for function in module.functions if not function.is_entry}
        self._copies = count(1)
        self._instructions: list[Instruction] = []
        self._labels: dict[str, int] = {}
        self._registers = dict(entry.registers)
        self._variables = {variable.name: variable for variable in entry.variables}
        self._branch_targets = dict(entry.branch_targets)

    def kernel(self) -> Function:
        self._emit(self._entry.instructions, self._entry.labels, ())
        return replace(
            self._entry,
            instructions=tuple(self._instructions),
            labels=self._labels,
            registers=self._registers,
            variables=tuple(self._variables.values()),
            branch_targets=self._branch_targets,
        )

    def _emit(self, instructions: Iterable[Instruction], labels: Mapping[str, int], stack: tuple[str, ...]) -> None:
        starts = []
        for instruction in instructions:
            starts.append(len(self._instructions))
            if not (instruction.opcode.partition(".")[0] == "call" and self._inline(instruction, stack)):
                self._instructions.append(instruction)
        starts.append(len(self._instructions))
        self._labels |= {label: starts[index] for label, index in labels.items()}

    def _inline(self, call: Instruction, stack: tuple[str, ...]) -> bool:
        match call.operands:
            case (Vector(results), Symbol(name), *rest):
                pass
            case (Symbol(name), *rest):
                results = ()
            case _:
                return False
        arguments = rest[0].items if rest and isinstance(rest[0], Vector) else ()
        callee = self._callees.get(name)
        if callee is None or name in stack or len(stack) >= MAX_CALL_DEPTH:
            return False
        if not _can_bind(callee, results, arguments):
            return False
        number = next(self._copies)
        if max(number, len(self._instructions) + len(callee.instructions)) > MAX_INSTRUCTIONS:
            return False

        suffix = f"#call{number}"
        names = self._declare_copy(callee, suffix)
        returned, skipped = f"$return{suffix}", f"$skip{suffix}"
        if call.guard:
            unless = Register(call.guard.name, not call.guard.negated)
            self._instructions.append(replace(call, opcode="bra", operands=(Symbol(skipped),), guard=unless))
        for formal, actual in zip(callee.params, arguments, strict=True):
            self._instructions += self._bind(call, formal, actual, names, suffix, is_result=False)
        epilogue = [
            move
            for formal, actual in zip(callee.returns, results, strict=True)
            for move in self._bind(call, formal, actual, names, suffix, is_result=True)
        ]
        body = (_copy(instruction, names, call.source, returned) for instruction in callee.instructions)
        self._emit(body, {names[label]: index for label, index in callee.labels.items()}, (*stack, name))
        self._labels[returned] = len(self._instructions)
        self._instructions += epilogue
        if call.guard:
            self._labels[skipped] = len(self._instructions)
        return True

    def _declare_copy(self, callee: Function, suffix: str) -> dict[str, str]:
        names = {name: name + suffix for name in (*callee.registers, *callee.labels, *callee.branch_targets)}
        self._registers |= {names[name]: bits for name, bits in callee.registers.items()}
        for table, labels in callee.branch_targets.items():
            self._branch_targets[names[table]] = tuple(names.get(label, label) for label in labels)
        for variable in callee.variables:
            # A function's shared and global variables are static: all its calls see the same bytes.
            private = variable.space in ("local", "param")
            names[variable.name] = name = variable.name + (suffix if private else f"#{callee.name}")
            self._variables[name] = replace(variable, name=name)
        return names

    def _bind(
        self, call: Instruction, formal: Variable, actual: Operand, names: dict[str, str], suffix: str, is_result: bool
    ) -> list[Instruction]:
        """Names `formal` in the copy, and gives the instruction that passes its value, if one is needed."""
        in_memory = isinstance(actual, Symbol) and actual.name in self._variables
        if formal.space == "param" and isinstance(actual, Symbol) and in_memory:
            names[formal.name] = actual.name
            return []
        names[formal.name] = name = formal.name + suffix
        inner: Operand
        if formal.space == "param":
            self._variables[name] = replace(formal, name=name)
            inner = Address(Symbol(name))
        else:
            self._registers[name] = 1 if formal.type == "pred" else 8 * (formal.size or 0)
            inner = Register(name)
        outer = Address(actual) if isinstance(actual, Symbol) and in_memory else actual
        to, source = (outer, inner) if is_result else (inner, outer)
        opcode = "st.param" if isinstance(to, Address) else "ld.param" if isinstance(source, Address) else "mov"
        return [replace(call, opcode=f"{opcode}.{formal.type}", operands=(to, source), guard=None)]


def _can_bind(callee: Function, results: tuple[Operand, ...], arguments: tuple[Operand, ...]) -> bool:
    """A copy works on the caller's variables in place, and passes a register with one `mov`."""
    return (
        (len(results), len(arguments)) == (len(callee.returns), len(callee.params))
        and not any(isinstance(result, Symbol) and result in arguments for result in results)
        and not any(isinstance(actual, Vector) for actual in (*results, *arguments))
    )


def _copy(instruction: Instruction, names: Mapping[str, str], site: SourceLocation | None, end: str) -> Instruction:
    opcode = instruction.opcode
    operands = tuple(rename(operand, lambda name: names.get(name, name)) for operand in instruction.operands)
    if opcode.partition(".")[0] == "ret":
        opcode, operands = "bra", (Symbol(end),)
    elif any(isinstance(operand, Address) and isinstance(operand.base, Register) for operand in operands):
        opcode = to_local(opcode)  # the address of a function's parameter lies in local memory
    guard = instruction.guard
    guard = guard and Register(names.get(guard.name, guard.name), guard.negated)
    source = instruction.source
    if source and site:
        frames = (*source.inlined_at, replace(site, inlined_at=()), *site.inlined_at)
        source = replace(source, inlined_at=frames)
    return replace(instruction, opcode=opcode, operands=operands, guard=guard, source=source or site)
