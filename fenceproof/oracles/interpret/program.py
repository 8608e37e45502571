"""A kernel decoded into steps. Each file of `steps/` registers the instructions of one family."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeVar

from fenceproof.errors import Undecided
from fenceproof.oracles.interpret import floats
from fenceproof.oracles.interpret.clocks import SCOPES
from fenceproof.oracles.interpret.flow import Flow
from fenceproof.oracles.interpret.integers import ones
from fenceproof.oracles.interpret.lanes import Value, apply, where
from fenceproof.oracles.interpret.state import Machine, Warp
from fenceproof.oracles.interpret.world import World
from fenceproof.ptx.operands import names
from fenceproof.ptx.syntax import Address, Function, Immediate, Instruction, Operand, Register, Symbol, Vector

Run = Callable[[Machine, Warp, int], int]  # gives the lanes that are done; it changes nothing if there are none
SPACES = (
    "shared",
    "shared::cta",
    "shared::cluster",
    "global",
    "local",
    "param",
    "param::entry",
    "param::func",
    "const",
)
DISCARD, CARRY = 0, 1  # registers


@dataclass(slots=True, eq=False)
class Op:
    """One of `compute`, `jump` and `run` says what it does. An instruction that arrives and then waits makes two."""

    compute: Callable[[Warp, int], None] | None = None  # it touches registers only
    jump: Callable[[Warp, int], list[tuple[int, int]]] | None = None  # lanes and their target
    run: Run | None = None
    gathers: Callable[[Warp, int], int] | None = None  # a collective: the lanes that these have to wait for
    shared: bool = False  # its place among the steps of other threads can matter
    polls: Callable[[Warp], Value] | None = None  # the address that it watches, if a loop may spin on it
    asks: Callable[[Warp], Value] | None = None  # the same, whatever else a loop around it does
    stuck: Callable[[Machine, Warp, int], tuple[str, list[Instruction]]] | None = None  # why it never ends
    skipped: Callable[[Machine, Warp, int], None] | None = None  # told of lanes whose guard is false
    passed: Callable[[Warp, int], int] | None = None  # for a wait that may return false: the lanes where it did not
    spins: dict[tuple[int, int], bool] | None = None  # by warp and lane: whether a false result only leads back here
    traps: bool = False
    guard: int | None = None
    negated: bool = False
    follows: bool = False  # the second op of its instruction
    instruction: Instruction = Instruction("ret", (), None, 0, 0, (0, 0))  # noqa: RUF009

    def enabled(self, warp: Warp, lanes: int) -> int:
        if self.guard is None:
            return lanes
        holds = where(warp.registers[self.guard])
        return lanes & ~holds if self.negated else lanes & holds


class Pointer(NamedTuple):
    register: int
    offset: int
    mask: int
    space: str  # "generic" if the instruction names none
    variables: frozenset[str]  # the shared variables that it may point into; empty if that is not known
    is_shared: bool  # it comes from one of those, and from nothing that was loaded
    instruction: Instruction

    def read(self, warp: Warp) -> Value:
        base, offset, mask = warp.registers[self.register], self.offset, self.mask
        return (base + offset) & mask if isinstance(base, int) else tuple([(b + offset) & mask for b in base])


class Text:
    """An instruction that is being decoded."""

    def __init__(self, program: Program, instruction: Instruction) -> None:
        self.program, self.instruction, self.operands = program, instruction, instruction.operands
        self.name, self.modifiers, self.types, self.spaces = _words(instruction.opcode)
        self.position = len(program.ops)

    def has(self, *modifiers: str) -> bool:
        return any(map(self.modifiers.__contains__, modifiers))

    def bits(self, which: int = -1) -> int:
        return _type_bits(self.types[which]) or 1

    def scope(self, default: int) -> int:
        return next((SCOPES[m] for m in self.modifiers if m in SCOPES), default)

    def register(self, operand: Operand, type: str = "") -> int:
        """Constants, addresses of variables and special registers are kept in registers too."""
        if isinstance(operand, Immediate):
            value = operand.value
            if type in floats.FLOAT_TYPES and operand.float_bits != _type_bits(type):
                number = floats.decode(value, f"f{operand.float_bits}") if operand.float_bits else value
                value = floats.encode(number, type)
            return self.program.register(int(value != 0) if type == "pred" else value & ones(64))
        if isinstance(operand, Symbol):
            return self.program.register((operand.name, operand.offset))
        return self.program.register((operand.name, 0)) if isinstance(operand, Register) else DISCARD

    def registers(self, operand: Operand, type: str = "") -> list[int]:
        return [self.register(item, type) for item in (operand.items if isinstance(operand, Vector) else [operand])]

    def predicate(self, operand: Operand) -> Callable[[Warp], int]:
        """The lanes in which it holds."""
        register, flip = self.register(operand, "pred"), -(isinstance(operand, Register) and operand.negated)
        return lambda warp: where(warp.registers[register]) ^ flip

    def width(self, operand: Operand) -> int:
        return self.program.kernel.registers.get(operand.name, 0) if isinstance(operand, Register) else 0

    def pointer(self, position: int, space: str | None = None) -> Pointer:
        operand = self.operands[position]
        if not isinstance(operand, Address):
            raise self.unknown()
        space = space or next(iter(self.spaces), "generic")
        bits = 32 if space.startswith("shared") or space == "tensor" else 64
        origins = self.program.flow.points_into.get(operand.base.name, ()) if operand.base else ()
        base = self.register(operand.base or Immediate(0))
        is_shared = bool(origins) and self.program.flow.loaded_pointers.isdisjoint(names([operand.base]))
        return Pointer(base, operand.offset, ones(bits), space, frozenset(origins), is_shared, self.instruction)

    def unknown(self) -> Undecided:
        return Undecided(f"the interpreter does not know `{self.instruction.opcode}`", self.instruction.line)


@cache
def _words(opcode: str) -> tuple[str, tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """Its name and modifiers, and those of them that are types and spaces."""
    name, *modifiers = opcode.removeprefix("multimem.").replace("ld_reduce", "ld").split(".")
    types = tuple(m for m in modifiers if m == "pred" or _type_bits(m))
    return name, tuple(modifiers), types, tuple(m for m in modifiers if m in SPACES)


@cache
def _type_bits(modifier: str) -> int:
    digits, _, count = modifier.lstrip("bfsut").partition("x")
    is_type = digits.isdigit() and modifier[0] in "bfsut" and count in ("", "2")
    return int(digits) * int(count or 1) if is_type else 0


Decoder = Callable[[Text], Op | Sequence[Op]]
D = TypeVar("D", bound=Decoder)
DECODERS: dict[str, Decoder] = {}


def decodes(*prefixes: str) -> Callable[[D], D]:
    """The longest prefix of an opcode decides. The empty one takes all that is left."""

    def register(decoder: D) -> D:
        DECODERS.update(dict.fromkeys(prefixes, decoder))
        return decoder

    return register


@cache
def _decoder(*words: str) -> Decoder:
    prefixes = (".".join(words[:length]) for length in range(len(words), -1, -1))
    return next(DECODERS[prefix] for prefix in prefixes if prefix in DECODERS)


def assign(results: Sequence[tuple[int, Callable[..., int]]], sources: Sequence[int]) -> Op:
    """Each result register gets a function of the source registers."""

    def compute(warp: Warp, lanes: int) -> None:
        registers = warp.registers
        operands = [registers[source] for source in sources]
        for register, function in results:
            warp.set(register, apply(function, operands, lanes), lanes)

    return Op(compute=compute)


class Program:
    def __init__(self, kernel: Function, watch: Callable[[Text], Run | None] = lambda text: None) -> None:
        """`watch` may give a step that comes before an instruction."""
        self.kernel, self.flow = kernel, Flow(kernel)
        self._registers: dict[int | tuple[str, int], int] = {("_", 0): DISCARD, ("?carry", 0): CARRY}
        self.ops: list[Op] = []
        self.starts: list[int] = []  # the first op of each instruction
        self.meetings: dict[int, tuple[Text, int]] = {}  # collectives with a mask, and the register that holds it
        last_line = kernel.instructions[-1].line if kernel.instructions else kernel.line
        for instruction in (*kernel.instructions, Instruction("ret", (), None, last_line, -1, (0, 0))):
            self.starts.append(len(self.ops))
            if run := watch(text := Text(self, instruction)):
                self.ops.append(_guarded(Op(run=run, follows=True), text))
                text = Text(self, instruction)
            self.ops += self._decode(text)

    def _decode(self, text: Text) -> Sequence[Op]:
        try:
            decoded = _decoder(text.name, *text.modifiers)(text)
        except (Undecided, LookupError, ValueError):
            decoded = Op(run=lambda *_: _refuse(text))  # it matters only if some thread gets here
        ops = [decoded] if isinstance(decoded, Op) else decoded
        for op in ops:
            _guarded(op, text).follows = op is not ops[0]
        return ops

    def register(self, name: int | tuple[str, int]) -> int:
        return self._registers.setdefault(name, len(self._registers))

    def target(self, label: str) -> int:
        return self.starts[self.kernel.labels[label]]

    def registers_of(self, world: World, cta: int, warp: int) -> list[Value]:
        def initial(name: int | tuple[str, int]) -> Value:
            if isinstance(name, int):
                return name
            value = 0 if name[0] in self.kernel.registers else world.initial(name[0], cta, warp)
            return value + name[1] if isinstance(value, int) else value

        return [initial(name) for name in self._registers]

    def integer_registers(self) -> list[int]:
        bits = self.kernel.registers
        return [i for name, i in self._registers.items() if isinstance(name, tuple) and bits.get(name[0], 0) > 1]


def _guarded(op: Op, text: Text) -> Op:
    op.instruction = text.instruction
    if guard := text.instruction.guard:
        op.guard, op.negated = text.register(guard), guard.negated
    return op


def _refuse(text: Text) -> int:
    raise text.unknown()
