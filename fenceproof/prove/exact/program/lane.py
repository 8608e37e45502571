"""One thread at one instruction: its operands, its addresses and the operations that it emits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fenceproof.errors import Undecided
from fenceproof.launch.types import ParamKey
from fenceproof.model import Model
from fenceproof.prove.exact.program import values as v
from fenceproof.prove.exact.program.inputs import Inputs
from fenceproof.prove.exact.program.layout import RANK_SHIFT, Layout
from fenceproof.prove.exact.program.operations import Cta, Fault, Operation, Span, Thread
from fenceproof.prove.exact.program.undefined import Undefined
from fenceproof.prove.exact.program.values import Term, Value
from fenceproof.ptx.syntax import Address, Immediate, Instruction, Operand, Register, Symbol

_GRID_REGISTERS = ("%ctaid", "%nctaid", "%clusterid", "%nclusterid")


@dataclass(slots=True)
class Context:
    layout: Layout
    inputs: Inputs
    model: Model
    widths: Mapping[str, int]
    read_registers: frozenset[str]
    undefined: Undefined
    visits: int = 0
    tensors_stored: dict[ParamKey, bool] = field(default_factory=dict)  # else loaded
    assumptions: dict[str, None] = field(default_factory=dict)
    tokens: dict[Term, tuple[int, ...]] = field(default_factory=dict)  # to the positions of their arrivals


@dataclass(slots=True)
class Lane:
    context: Context
    thread: Thread
    instruction: Instruction
    guard: Value  # of the path, and of the instruction's predicate
    predicate: Value
    registers: dict[str, Value]

    @property
    def cta(self) -> Cta:
        return self.context.layout.ctas[self.thread.place.cta]

    def refuse(self, what: str) -> Undecided:
        return Undecided(f"the exact engine cannot follow {what}", self.instruction.line, "use the default engine")

    def emit(self, operation: Operation) -> None:
        if operation.guard != 0:
            operation.visit = self.context.visits
            self.thread.operations.append(operation)

    def fault(self, when: Value, kind: str, message: str) -> None:
        self.emit(Fault(self.instruction, when, kind, message))

    def unknown(self, bits: int, key: object = None) -> Value:
        return self.context.inputs.opaque(key, bits, self.instruction.line)

    def read(self, operand: Operand | None, bits: int) -> Value:
        if isinstance(operand, Register):
            width = self.context.widths.get(operand.name)
            if width is None:
                return self._special(operand.name, bits)
            value = self.context.undefined.read(self.thread, operand.name, self.registers.get(operand.name), self.guard)
            if operand.negated:
                return v.negate(value)
            if width != bits and 1 in (width, bits):
                raise self.refuse("a predicate that is used as a number")
            return value if width == bits else v.resize(value, width, bits)
        if isinstance(operand, Immediate):
            return int(operand.value != 0) if bits == 1 else operand.value % (1 << bits)
        if isinstance(operand, Symbol) and operand.name in self.context.layout.addresses:
            address = self.context.layout.addresses[operand.name] + operand.offset
            is_shared = address < 1 << RANK_SHIFT
            return (address + (self.cta.rank << RANK_SHIFT) * is_shared) % (1 << bits)
        if isinstance(operand, Symbol):
            raise self.refuse(f"the address of `{operand.name}`")
        raise self.refuse(f"the operands of `{self.instruction.opcode}`")

    def _special(self, name: str, bits: int) -> Value:
        layout = self.context.layout
        if layout.launch.grid is None and name.startswith(_GRID_REGISTERS):
            raise Undecided("the exact engine needs a fixed grid", self.instruction.line, "give `grid` in the spec")
        value = layout.special(name, self.cta, self.thread.place.thread)
        return self.unknown(bits) if value is None else value % (1 << bits)

    def write(self, operand: Operand, value: Value, bits: int, signed: bool = False) -> None:
        if isinstance(operand, Register):
            width = self.context.widths[operand.name]
            if width != bits:
                if 1 in (width, bits):
                    raise self.refuse("a predicate that is used as a number")
                value = v.resize(value, bits, width, signed)
            if self.predicate != 1:
                held = self.registers.get(operand.name)
                value = self.context.undefined.select(self.thread, operand.name, self.predicate, value, held)
            self.registers[operand.name] = value

    def constants(self, operand: Operand, guard: Value, what: str, bits: int = 32) -> Iterator[tuple[int, Value]]:
        """The values that an operand can have, each with the guard under which it has it."""
        entries = v.cases(self.read(operand, bits))
        if entries is None:
            raise self.refuse(f"{what} that can have many values")
        for constant, condition in entries:
            if (narrowed := v.both(guard, condition)) != 0:
                yield constant, narrowed

    def spans(
        self, operand: Operand, space: str, size: int, guard: Value, align: int = 0
    ) -> Iterator[tuple[Span, Value]]:
        """The bytes that an address can name, each with its guard. Emits the faults of the address."""
        if not isinstance(operand, Address):
            raise self.refuse(f"the operands of `{self.instruction.opcode}`")
        bits = self.context.widths.get(operand.base.name, 64) if isinstance(operand.base, Register) else 64
        base = self.read(operand.base, bits) if operand.base else 0
        address = v.resize(v.apply("bvadd", base, operand.offset % (1 << bits), bits), bits, 64)
        for value, condition in v.cases(address) or ((address, 1),):
            if (narrowed := v.both(guard, condition)) == 0:
                continue
            span, outside = self._locate(operand, value, space, size)
            loose = v.negate(v.apply("=", v.apply("bvand", value, (align or size) - 1, 64), 0, 64))
            if loose != 0:
                self.fault(v.both(narrowed, loose), "misaligned", f"an address is no multiple of {align or size}")
            if outside != 0:
                self.fault(v.both(narrowed, outside), "out-of-bounds", f"an access leaves {self._home(operand, span)}")
            if outside != 1:
                yield span, narrowed

    def _home(self, operand: Address, span: Span) -> str:
        variable = None if span.region.cta is None else self.context.layout.variable_of(operand, span.offset)
        return f"`{variable.label}` of its CTA or cluster" if variable else span.region.label

    def _locate(self, operand: Address, address: Value, space: str, size: int) -> tuple[Span, Value]:
        layout = self.context.layout
        names_shared = isinstance(operand.base, Symbol) and layout.addresses[operand.base.name] < 1 << RANK_SHIFT
        if not space.startswith("shared") and not names_shared:
            place = layout.global_place(address)
            if place is None or (place[0] is None and space != "generic"):
                raise self.refuse("an address that comes from no parameter or variable")
            region, address = place
            if region is not None:
                return Span(region, address, size), _outside(
                    address, size, 0, region.buffer.size
                ) if region.buffer else 0
        low, high = (bound >> RANK_SHIFT for bound in v.bounds(address))
        local = space in ("shared", "shared::cta") or layout.cluster_size == 1
        if not local and low != high:
            raise self.refuse("an address that can lie in several CTAs")
        rank = self.cta.rank if local or low >= layout.cluster_size else low
        offset = v.apply("bvsub", address, rank << RANK_SHIFT, 64)
        variable = layout.variable_of(operand, offset)
        span = Span(layout.shared[self.thread.place.cta - self.cta.rank + rank], offset, size)
        return span, _outside(offset, size, variable.start, variable.size) if variable else 1


def _outside(offset: Value, size: int, start: int, length: int) -> Value:
    return 1 if size > length else v.apply("bvult", length - size, v.apply("bvsub", offset, start, 64), 64)
