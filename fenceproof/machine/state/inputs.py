"""The values that a launch gives a kernel: parameters, indices, and the addresses of variables."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Hashable, Mapping
from math import prod

from msgspec import Struct
from msgspec.structs import replace

from fenceproof.analyze.kernel import Kernel
from fenceproof.analyze.origins import GRID_WORKSPACE, PARAM_STRIDE, WORKSPACE_HALVES, Origin
from fenceproof.analyze.precision import MODERATE_BITS, SUMMAND_BITS, Words
from fenceproof.analyze.program import local_layout
from fenceproof.errors import Undecided
from fenceproof.isa.moves import RANK, WINDOWS
from fenceproof.launch.samples import Data, Sample
from fenceproof.launch.types import GRID, Buffer, Expression, Field, Param, ParamKey
from fenceproof.machine.state.promises import Promised
from fenceproof.ptx.syntax import Dim3, Symbol
from fenceproof.terms import algebra as t
from fenceproof.terms.facts import Facts
from fenceproof.terms.term import Atom, Term, Value, atom, each_thread, is_concrete, per_thread, symbols_of

BUFFER_ALIGNMENT = 256
MODERATE, MODERATE_GRID = 1 << MODERATE_BITS, 1 << 16  # sizes that no sum of a kernel makes overflow
GRID_IS_MODERATE = f"the grid has at most {MODERATE_GRID} CTAs along x, so that no index overflows"
_DRAWN = 4096  # elements; the others are 0, so that a witness stays small
_LARGEST_GRID = ((1 << 31) - 1, 65535, 65535)
_OPERATORS: dict[str, Callable[..., Value]] = {
    "+": t.add,
    "-": lambda a, b=None: t.scale(a, -1) if b is None else t.sub(a, b),
    "*": t.mul,
    "//": t.div,
    "%": t.mod,
    "==": t.equal,
    "!=": lambda a, b: t.negate(t.equal(a, b)),
    "<": t.less,
    "<=": lambda a, b: t.at_least(b, a),
    ">": lambda a, b: t.less(b, a),
    ">=": t.at_least,
    "and": t.both,
    "or": t.either,
    "not": t.negate,
}


class Memory(Struct, frozen=True, eq=False):
    """Global or constant memory behind one pointer parameter or variable."""

    key: Hashable  # a `ParamKey`, a variable's name, or a tensor
    label: str
    start: Value
    size: int | None = None
    contents: Buffer | bytes | None = None

    @property
    def origin(self) -> Origin:
        return Origin("pointer", self.key) if isinstance(self.key, tuple) else Origin("global", str(self.key))


class InputField(Struct, frozen=True):
    key: ParamKey
    size: int
    name: str  # as a spec writes it
    value: Value
    in_spec: bool


def moderate_bits(of_word: int, size: int) -> int:
    """A 64-bit number stays as far from its overflow as a 32-bit one."""
    return of_word + (32 if size == 8 else 0)


class Inputs:
    """`pinned` gives numbers for some symbols, by their names. With `clusters`, those run, and not just any one.

    With a `sample`, nothing is left open.
    """

    def __init__(
        self,
        kernel: Kernel,
        pinned: Mapping[Hashable, int] | None = None,
        clusters: tuple[Dim3, ...] = (),
        moderate: Mapping[object, int] | None = None,
        sample: Sample | None = None,
    ) -> None:
        self.kernel, self.launch, self.pinned = kernel, kernel.launch, pinned or {}
        self.moderate, self.sample = moderate or {}, sample
        self.drawn: dict[tuple[ParamKey, int, int], int] = {}  # what was read of its data, by buffer, offset and size
        self.draws: set[tuple[Hashable, Value]] = set()  # the same reads, with each thread's offset
        self.has_drawn = False
        if sample and not clusters:
            self.pinned, clusters = {("clusters", axis): n for axis, n in enumerate(sample.grid)}, sample.clusters
        self.floats: set[ParamKey] = set()
        self.fields: dict[ParamKey, InputField] = {}
        self.memories: dict[Atom, Memory] = {}
        self.cluster_size = prod(self.launch.cluster)
        grid = self.launch.grid
        self.cluster_counts = tuple(
            grid[axis] // size
            if grid
            else self._symbol(
                ("clusters", axis),
                1,
                min(_LARGEST_GRID[axis], MODERATE_GRID if ("cluster", axis) in self.moderate else 1 << 31) // size,
            )
            for axis, size in enumerate(self.launch.cluster)
        )
        highest = [count if isinstance(count, int) else count.high for count in self.cluster_counts]
        self.clusters: tuple[tuple[Value, ...], ...] = clusters or (
            tuple(self._symbol(("cluster", axis), 0, highest[axis] - 1) for axis in range(3)),
        )
        self.ctas = len(self.clusters) * self.cluster_size
        for key, param in self.launch.params.items():
            self.fields[key] = InputField(key, param.size, param.name, self._given(key, param), in_spec=True)
        self._ranges: list[Value] = []
        for relation in () if sample else self.launch.relations:
            self._share_value(relation)

    def _share_value(self, relation: Expression) -> None:
        """Fields that the spec calls equal get one term, so that the roles which read them agree without a query."""
        if isinstance(relation, int | Field) or relation.operator != "==":
            return
        keys = [operand.key for operand in relation.operands if isinstance(operand, Field)]
        if len(keys) == 2 and not any(self.launch.params[key].buffer for key in keys):
            kept, replaced = (self.fields[key].value for key in keys)
            param = self.launch.params[keys[1]]
            if isinstance(kept, Term) and isinstance(replaced, Term):
                within = t.both(t.at_least(kept, param.low), t.at_least(param.high, kept))
                self._ranges += [within, t.equal(t.mod(kept, param.multiple_of))]
                self.fields |= {k: replace(f, value=kept) for k, f in self.fields.items() if f.value is replaced}

    def binding(self, values: Mapping[ParamKey, int]) -> dict[Atom, Value]:
        """The symbols of those parameters that were read, at these values."""
        steps = {key: param.multiple_of for key, param in self.launch.params.items()}
        read = (field for field in self.fields.values() if field.key in values)
        return {s: values[field.key] // steps.get(field.key, 1) for field in read for s in symbols_of([field.value])}

    def _symbol(self, name: Hashable, low: int, high: int) -> Value:
        return self.pinned[name] if name in self.pinned else atom("input", (), low, high, name)

    def _given(self, key: ParamKey, param: Param) -> Value:
        if param.buffer:
            return self._memory(key, self._buffer_label(key, param.name), param.buffer.size, param.buffer)
        if self.sample:
            return self.sample.values[key][1]
        low, high, step = param.low, param.high, param.multiple_of
        if key in self.moderate:
            low, high = max(low, -1 << self.moderate[key]), min(high, 1 << self.moderate[key])
        return t.scale(self._symbol(key, -(-low // step), high // step), step)

    def _buffer_label(self, key: ParamKey, written: str) -> str:
        names, declared = self.launch.names, self.kernel.function.params[key[0]]
        is_named = key[0] < len(names) and names[key[0]] and declared.size == 8
        return f"the buffer `{names[key[0]]}`" if is_named else f"parameter {written}'s buffer"

    def _memory(
        self, key: Hashable, label: str, size: int | None, contents: Buffer | bytes | None, window: int = 0
    ) -> Value:
        base = atom("base", (), 1 << 24, 1 << 40, key)
        assert isinstance(base, Term)
        start = t.add(t.scale(base, BUFFER_ALIGNMENT), window)
        self.memories.setdefault(base.parts[0][0], Memory(key, label, start, size, contents))
        return start

    def launch_facts(self) -> Facts:
        facts = Facts()
        for index, count in zip(self.clusters[0], self.cluster_counts, strict=True):
            facts.assume(t.less(index, count))
        for condition in (*self._ranges, *map(self._evaluate, (*self.launch.relations, *self.launch.grid_relations))):
            facts.assume(condition)
        return facts

    def _evaluate(self, expression: Expression) -> Value:
        if isinstance(expression, int):
            return expression
        if isinstance(expression, Field):
            return self.fields[expression.key].value
        if expression.operator == GRID and isinstance(axis := expression.operands[0], int):
            return t.scale(self.cluster_counts[axis], self.launch.cluster[axis])
        return _OPERATORS[expression.operator](*map(self._evaluate, expression.operands))

    def parameter(self, position: int, offset: int, size: int) -> Value:
        """Bytes of a parameter. Those that no field has yet become a new one, which may hold anything."""
        total: Value = 0
        at, end = offset, offset + size
        while at < end:
            near = (self.fields.get((position, start)) for start in range(at, at - 16, -1))
            found = next((f for f in near if f and f.key[1] + f.size > at), None) or self._new_field(position, at, end)
            if (found.key[1], found.size) == (offset, size):
                return found.value
            taken = min(end, found.key[1] + found.size) - at
            piece = t.unsigned(t.div(found.value, 1 << 8 * (at - found.key[1])), 8 * taken)
            total, at = t.add(total, t.scale(piece, 1 << 8 * (at - offset))), at + taken
        return total

    def _new_field(self, position: int, at: int, end: int) -> InputField:
        free = next((start for start in range(at, end) if (position, start) in self.fields), end) - at
        key, size = (position, at), min(8, 1 << free.bit_length() - 1)
        declared = self.kernel.function.params[position]
        name = str(position) if declared.size == size and not declared.is_array else f"{position}+{at}:s{8 * size}"
        half = 1 << 8 * size - 1
        if self.sample:
            is_pointer = size == 8 and key in self.kernel.pointers and key not in self.sample.values
            number = self.sample.values.get(key, (0, 0))[1]
            value = self._memory(key, self._buffer_label(key, name), None, None) if is_pointer else number % (2 * half)
        elif size == 8 and key in self.kernel.pointers and (pointer := atom("input", (), 0, 2 * half - 1, key)):
            assert isinstance(pointer, Term)
            self.memories[pointer.parts[0][0]] = Memory(key, self._buffer_label(key, name), pointer)
            value = pointer
        elif key in self.moderate:
            bits = moderate_bits(self.moderate[key], size)
            value = self._symbol(key, 0 if key in self.kernel.unsigned_sizes else -1 << bits, 1 << bits)
        else:
            value = self._symbol(key, -half, half - 1)
        self.fields[key] = InputField(key, size, name, value, in_spec=False)
        return self.fields[key]

    def _promised(self, key: Hashable, size: int) -> Promised | None:
        promise = self.launch.promises.get(key) if isinstance(key, tuple) else None
        return Promised(promise, self._evaluate) if promise and promise.size == size else None

    def loaded(self, memory: Memory | None, address: Value, size: int) -> Value:
        """Bytes whose contents the spec does not give."""
        if memory and (promised := self._promised(memory.key, size)):
            return promised.loaded(memory.start, address)
        if memory and size == 4 and (bits := self.moderate.get(Words(memory.key, memory.label))):
            return t.unsigned(atom("loaded", (address,), -1 << bits, (1 << bits) - 1, size), 32)
        return atom("loaded", (address,), 0, (1 << 8 * size) - 1, size)

    def free_words(self, symbol: Atom) -> Words | None:
        """Those among which it is, if it is a 32-bit word of a buffer, and nothing bounds it."""
        is_free = symbol.op == "loaded" and (symbol.low, symbol.high) == (0, (1 << 32) - 1)
        memory = self.memory_of(symbol.args[0]) if is_free else None
        return Words(memory.key, memory.label) if memory else None

    def draw(self, memory: Memory | None, address: Value, size: int) -> Value:
        """What the sample has there."""
        assert self.sample
        self.has_drawn = True
        key, offsets = memory and memory.key, t.sub(address, memory.start if memory else 0)
        if not (isinstance(key, tuple) and is_concrete(offsets)):
            return 0
        data, promised = self.sample.data.get(key), self._promised(key, size)
        if promised and (not data or (self.launch.promises[key].rises and data.style != "same")):
            data = Data("rising", size, max(data.scale, 1), data.seed) if data else Data("same", size, 0, 0)
        if not data:
            return 0

        def read(offset: int) -> int:
            if len(self.drawn) < _DRAWN and offset >= 0 and (key, offset, size) not in self.drawn:
                value = promised.bounded(data.read(offset, size)) if promised else data.read(offset, size)
                assert isinstance(value, int)
                self.drawn[key, offset, size] = value
            return self.drawn.get((key, offset, size), 0)

        self.draws.add((key, offsets))
        return each_thread(read, offsets)

    def may_overflow(self, symbol: Atom) -> bool:
        """Whether it is a 32-bit integer or a CTA index that nothing bounds from above."""
        if symbol.op != "input" or symbol.name in self.moderate:
            return False
        if symbol.name == ("cluster", 0):
            return self.launch.grid is None
        field, given = self.fields.get(symbol.name), self.launch.params.get(symbol.name)
        is_open = given is None or (given.is_open and given.low + given.multiple_of < 1 << SUMMAND_BITS)
        return field is not None and is_open and field.size == 4 and field.key not in self.floats

    def narrowed(self, symbol: Atom, bits: int = MODERATE_BITS) -> Value:
        """As a run would have it in which its input is moderate."""
        given = self.launch.params.get(symbol.name)
        most = MODERATE_GRID if symbol.name[0] == "cluster" else (1 << bits) // (given.multiple_of if given else 1)
        return atom("input", (), max(symbol.low, -most), min(symbol.high, most), symbol.name)

    def is_free_number(self, symbol: Atom) -> bool:
        return symbol.op == "input" and symbol.name in self.fields and not self.fields[symbol.name].in_spec

    def is_free_and_wide(self, symbol: Atom) -> bool:
        """Whether it is a 64-bit integer of which the spec says nothing."""
        field = self.fields.get(symbol.name) if symbol.op == "input" and symbol.low < 0 else None
        if field is None or field.in_spec or field.size != 8:
            return False
        return field.key not in self.moderate and field.key not in self.floats

    def memory_of(self, address: Value) -> Memory | None:
        if isinstance(address, int):
            return None
        found = [self.memories[part] for part, _ in address.parts if part in self.memories]
        found = [m for m in found if isinstance(m.start, Term) and m.start.parts[0] in address.parts]
        return max(found, key=lambda memory: memory.size is not None, default=None)

    def initial(self, content: str | int | Symbol, cta: int) -> Value:
        """What a slot holds at the start. An undefined register holds 0."""
        if isinstance(content, int):
            return content
        if isinstance(content, Symbol):
            return t.add(self._address(content.name, cta), content.offset)
        return (
            0
            if content in self.kernel.function.registers or not content.startswith("%")
            else self._special(content, cta)
        )

    def _address(self, name: str, cta: int) -> Value:
        function = self.kernel.function
        for region in self.launch.shared:
            if region.name == name:
                return cta % self.cluster_size * RANK + region.start
        for position, param in enumerate(function.params):
            if param.name == name:
                return (position + 1) * PARAM_STRIDE
        variable = next((v for v in function.variables if v.name == name), None)
        if variable is not None and variable.space == "local":
            return local_layout(self.kernel)[0][name]
        if variable is not None and variable.space in ("global", "const"):
            # The host may have written over an initializer, so the contents are not known.
            return self._memory(name, f"`{name}`", variable.size, None, WINDOWS["global"])
        return atom("opaque", (), 0, (1 << 64) - 1, (f"the address of {name}", 0))

    def index_in_cluster(self, cta: int) -> Dim3:
        (x, y, _), rank = self.launch.cluster, cta % self.cluster_size
        return rank % x, rank // x % y, rank // (x * y)

    def linear_index(self, cta: int) -> Value:
        index: Value = 0
        for axis in "zyx":
            index = t.add(t.mul(index, self._special(f"%nctaid.{axis}", cta)), self._special(f"%ctaid.{axis}", cta))
        return index

    def _special(self, register: str, cta: int) -> Value:
        launch, (name, _, component) = self.launch, register[1:].partition(".")
        threads = range(launch.threads)
        if component in ("x", "y", "z"):
            axis = "xyz".index(component)
            cluster, size, inside = (
                self.clusters[cta // self.cluster_size][axis],
                launch.cluster[axis],
                self.index_in_cluster(cta)[axis],
            )
            indexed: dict[str, Value] = {
                "tid": per_thread([i // prod(launch.block[:axis]) % launch.block[axis] for i in threads]),
                "ntid": launch.block[axis],
                "ctaid": t.add(t.scale(cluster, size), inside),
                "nctaid": t.scale(self.cluster_counts[axis], size),
                "clusterid": cluster,
                "nclusterid": self.cluster_counts[axis],
                "cluster_ctaid": inside,
                "cluster_nctaid": size,
            }
            if name in indexed:
                return indexed[name]
        if found := re.fullmatch("lanemask_(eq|lt|le|gt|ge)", name):
            test = getattr(operator, found[1])
            return per_thread([sum(test(lane, i % 32) << lane for lane in range(32)) for i in threads])
        known: dict[str, Value] = {
            "laneid": per_thread([i % 32 for i in threads]),
            "cluster_ctarank": cta % self.cluster_size,
            "cluster_nctarank": self.cluster_size,
        }
        if launch.dynamic_shared is not None:
            known["dynamic_smem_size"] = launch.dynamic_shared
        if name in known:
            return known[name]
        if register in WORKSPACE_HALVES:
            start = self._memory(GRID_WORKSPACE.name, "the workspace of `grid.sync()`", 8, Buffer(8, fill=0))
            return t.div(start, 1 << 32) if WORKSPACE_HALVES.index(register) else t.mod(start, 1 << 32)
        if re.fullmatch(r"envreg\d+|nsmid|nwarpid|gridid|\w+_smem_size|is_explicit_cluster|current_graph_exec", name):
            return atom("opaque", (), 0, 1 if name.startswith("is_") else (1 << 64) - 1, (register, 0))
        reader = self.kernel.flow.readers[self.kernel.flow.slots.of(register)][0]
        raise Undecided(f"the special register `{register}` is not supported", reader.instruction.line)
