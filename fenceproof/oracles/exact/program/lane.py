"""One thread at one instruction: its operands, its addresses and the operations that it emits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fenceproof.errors import Undecided
from fenceproof.launch.types import ParamKey
from fenceproof.model import Model
from fenceproof.oracles.exact.limits import CannotFollow
from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.inputs import Inputs
from fenceproof.oracles.exact.program.layout import RANK_SHIFT, SHARED_WINDOW, Layout
from fenceproof.oracles.exact.program.operations import Cta, Fault, Operation, Region, Span, Thread, Unfollowed
from fenceproof.oracles.exact.program.origins import NO_ORIGIN, ORIGIN_BITS, bases, origin_at
from fenceproof.oracles.exact.program.undefined import Undefined
from fenceproof.oracles.exact.program.values import Term, Value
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
    boxes: dict[tuple[ParamKey, tuple[Value, ...]], Region] = field(default_factory=dict)  # by map and coordinates
    clocks: set[Term] = field(default_factory=set)  # the times that were read
    meetings: dict[tuple[Thread, str, int], Value] = field(default_factory=dict)  # so far, by opcode and mask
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
    origins: dict[str, Value]  # of the registers that have one
    origin: Value = NO_ORIGIN  # of what it writes next

    @property
    def cta(self) -> Cta:
        return self.context.layout.ctas[self.thread.place.cta]

    def refuse(self, what: str) -> Undecided:
        return CannotFollow(what, self.instruction.line)

    def give_up(self, when: Value, what: str) -> None:
        """Refuses only if some execution gets here."""
        self.emit(Unfollowed(self.instruction, when, what))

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
            if operand.float_bits not in (0, bits):
                return self.unknown(bits, (operand, bits))  # it is rounded to this type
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
        if value is not None:
            return value % (1 << bits)
        reading = self.unknown(bits)
        if name.startswith(("%clock", "%globaltimer")):
            self.context.clocks.update(v.symbols_of([reading]))
        return reading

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
            if width > 1 and (self.origin != NO_ORIGIN or operand.name in self.origins):
                self.origins[operand.name] = v.select(self.predicate, self.origin, self.origin_of(operand), ORIGIN_BITS)

    def origin_of(self, operand: Operand | None) -> Value:
        if isinstance(operand, Symbol):
            return origin_at(self.context.layout.addresses.get(operand.name, 0))
        return self.origins.get(operand.name, NO_ORIGIN) if isinstance(operand, Register) else NO_ORIGIN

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
        for start, computed, outer in bases(self.origin_of(operand.base), guard):
            if start is None or not self._can_reach(space, start):
                self.give_up(outer, "an address that does not come from just one buffer or variable of its space")
                continue
            chosen = v.given(address, outer)
            for value, condition in v.cases(chosen) or ((chosen, 1),):
                if (narrowed := v.both(outer, condition)) != 0:
                    self._check_alignment(value, align or size, None if computed else start, narrowed)
                    span, outside, home = self._locate(operand, value, space, size, start)
                    if outside != 0:
                        self.fault(v.both(narrowed, outside), "out-of-bounds", f"an access leaves {home}")
                    if outside != 1:
                        yield span, narrowed

    def _can_reach(self, space: str, start: int) -> bool:
        if start < 1 << RANK_SHIFT:
            return space == "generic" or space.startswith("shared")
        layout = self.context.layout
        own = "const" if start in layout.constants else "global"
        return space in ("generic", own) and layout.global_region(start) is not None

    def _check_alignment(self, address: Value, align: int, start: int | None, guard: Value) -> None:
        """`start` is that of the variable, unless the address was rounded."""
        loose = v.negate(v.apply("=", v.apply("bvand", address, align - 1, 64), 0, 64))
        if loose != 0:
            self.fault(v.both(guard, loose), "misaligned", f"an address is no multiple of {align}")
        if start is not None and self.context.layout.alignments.get(start, align) < align:
            self.give_up(guard, f"an access that needs an alignment of {align}, more than its variable declares")

    def _locate(self, operand: Address, address: Value, space: str, size: int, start: int) -> tuple[Span, Value, str]:
        """The bytes, whether they leave the buffer or variable at `start`, and its name."""
        layout = self.context.layout
        if region := layout.global_region(start):
            offset = v.apply("bvsub", address, start, 64)
            outside = _outside(offset, size, 0, region.buffer.size) if region.buffer else 0
            return Span(region, offset, size), outside, region.label
        if space == "generic" and not isinstance(operand.base, Symbol):
            address = v.apply("bvsub", address, SHARED_WINDOW, 64)
        low, high = (bound >> RANK_SHIFT for bound in v.bounds(address))
        local = space in ("shared", "shared::cta") or layout.cluster_size == 1
        if not local and low != high:
            raise self.refuse("an address that can lie in several CTAs")
        rank = self.cta.rank if local or low >= layout.cluster_size else low
        offset, variable = v.apply("bvsub", address, rank << RANK_SHIFT, 64), layout.variable_at(start)
        span = Span(layout.shared[self.thread.place.cta - self.cta.rank + rank], offset, size)
        return span, _outside(offset, size, variable.start, variable.size), f"`{variable.label}` of its CTA or cluster"


def _outside(offset: Value, size: int, start: int, length: int) -> Value:
    return 1 if size > length else v.apply("bvult", length - size, v.apply("bvsub", offset, start, 64), 64)
