"""Turns one thread of a litmus test into guarded events."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fenceproof.errors import Undecided
from fenceproof.graphs import Cycle
from fenceproof.model import Model
from fenceproof.oracles.exact.events import Fence, ProxyFence, Read, Strand, Write
from fenceproof.oracles.exact.formula import FALSE, TRUE, and_, any_of, equal, ite, not_, or_
from fenceproof.oracles.exact.liveness import liveness
from fenceproof.oracles.exact.order import Graph, Node
from fenceproof.oracles.litmus.syntax import Instruction, Operand, Test, Thread
from fenceproof.ptx.control import in_order

LOOP_BOUND = 4
MAX_EVENTS = 100  # of one thread
WORD = "(_ BitVec 64)"
_OPERATORS = {
    "add": "bvadd", "sub": "bvsub", "mul": "bvmul", "div": "bvsdiv", "and": "bvand", "or": "bvor", "xor": "bvxor",
    "beq": "=", "==": "=", "=": "=", "bne": "distinct", "!=": "distinct", "blt": "bvslt", "<": "bvslt",
    "ble": "bvsle", "<=": "bvsle", "bgt": "bvsgt", ">": "bvsgt", "bge": "bvsge", ">=": "bvsge",
}  # fmt: skip


def word(value: int) -> str:
    return f"(_ bv{value % 2**64} 64)"


def apply(operator: str, left: str, right: str) -> str:
    if operator in ("min", "max"):
        return ite(apply("<" if operator == "min" else ">", left, right), left, right)
    return right if operator == "exch" else f"({_OPERATORS[operator]} {left} {right})"


Dependencies = Mapping[Read, str]  # the reads that something depends on, and on which paths


@dataclass(frozen=True, slots=True)
class Value:
    term: str
    dependencies: Dependencies


@dataclass(frozen=True, slots=True)
class Barrier:
    strand: Strand
    guard: str
    arrival: Node
    departure: Node | None  # None for `arrive`
    instance: int
    identifier: str | None
    quorum: str | None


@dataclass(frozen=True, slots=True)
class _Path:
    guard: str
    registers: Mapping[str, Value]
    control: Dependencies


class Unrolled:
    """`finished` says that the thread ends; `cut` that it is stopped at the loop bound."""

    def __init__(self, test: Test, thread: Thread, model: Model, graph: Graph, wanted: frozenset[str]) -> None:
        self._test, self._thread, self._model, self._graph, self._formula = test, thread, model, graph, graph.formula
        self.strand = Strand(thread.place)
        self.barriers: list[Barrier] = []
        self.dependencies: dict[Write, Dependencies] = {}
        self.cut = FALSE
        self._last = graph.node()
        self._successors = [self._targets(index, step) for index, step in enumerate(thread.instructions)]
        self._live = liveness(self._successors, self._needs, wanted)
        initial = {name: Value(word(value), {}) for name, value in thread.registers.items()}
        self._pending = {0: [_Path(TRUE, initial, {})]}
        self._run(in_order(self._successors))
        self._end = self._take(len(thread.instructions)) or _Path(FALSE, {}, {})
        self.finished = self._end.guard

    def final(self, register: str) -> str:
        return _read(self._end, register).term

    def _targets(self, index: int, instruction: Instruction) -> list[int]:
        jump = [self._thread.labels[instruction.target]] if instruction.kind == "branch" else []
        return jump if instruction.operator == "goto" else [*jump, index + 1]

    def _needs(self, index: int, live: frozenset[str]) -> frozenset[str]:
        instruction = self._thread.instructions[index]
        return live - {instruction.result} | {name for name in instruction.operands if isinstance(name, str)}

    def _take(self, index: int) -> _Path | None:
        """Merges the paths that have come to an instruction."""
        paths = self._pending.pop(index, [])
        if len(paths) <= 1:
            return paths[0] if paths else None
        registers = {}
        for name in sorted(self._live[index]):
            values = [_read(path, name) for path in paths]
            term = values[0].term
            for path, value in zip(paths[1:], values[1:], strict=True):
                term = ite(path.guard, value.term, term)
            dependencies = self._either(paths, [value.dependencies for value in values])
            registers[name] = Value(self._formula.name(term, WORD), dependencies)
        guard = self._formula.name(any_of(path.guard for path in paths))
        return _Path(guard, registers, self._either(paths, [path.control for path in paths]))

    def _either(self, paths: Sequence[_Path], parts: Sequence[Dependencies]) -> Dependencies:
        guarded = ({r: and_(path.guard, c) for r, c in part.items()} for path, part in zip(paths, parts, strict=True))
        return {read: self._formula.name(condition) for read, condition in _union(*guarded).items()}

    def _run(self, items: Sequence[int | Cycle[int]]) -> None:
        for item in items:
            if isinstance(item, Cycle):
                self._loop(item)
            elif path := self._take(item):
                self._step(item, path)

    def _loop(self, loop: Cycle[int]) -> None:
        """An iteration that changes nothing could be left out of its execution, so only the others go round."""
        for _ in range(LOOP_BOUND):
            start, events, barriers = self._take(loop.head), len(self.strand.events), len(self.barriers)
            self._pending[loop.head] = [start] if start else []
            self._run(loop.body)
            again = self._take(loop.head)
            if again is None:
                return
            changes = [barrier.guard for barrier in self.barriers[barriers:]]
            for event in self.strand.events[events:]:
                if isinstance(event, Write):
                    kept = equal(event.value, event.updates.value) if event.updates else FALSE
                    changes.append(and_(event.guard, not_(kept)))
            for name in sorted(self._live[loop.head]):
                changes.append(not_(equal(_read(start, name).term, _read(again, name).term)) if start else TRUE)
            # A jump into the middle of the loop is no iteration of it.
            changes.append(not_(start.guard) if start else TRUE)
            guard = self._formula.name(and_(again.guard, any_of(changes)))
            if any_of(changes[:-1]) == FALSE and self._has_one_entry(loop):
                return
            self._pending[loop.head] = [replace(again, guard=guard)]
        self.cut = or_(self.cut, self._pending.pop(loop.head)[0].guard)

    def _has_one_entry(self, loop: Cycle[int]) -> bool:
        outside = (targets for index, targets in enumerate(self._successors) if index not in loop.members)
        return all(target == loop.head or target not in loop.members for targets in outside for target in targets)

    def _step(self, index: int, path: _Path) -> None:
        instruction = self._thread.instructions[index]
        if len(self.strand.events) + len(self.barriers) > MAX_EVENTS:
            raise Undecided(f"a thread has more than {MAX_EVENTS} events", instruction.line)
        values = [_read(path, operand) for operand in instruction.operands]
        if instruction.kind == "branch":
            taken = apply(instruction.operator, values[0].term, values[1].term) if values else TRUE
            control = _union(path.control, *(value.dependencies for value in values))
            for target, condition in zip(self._successors[index], (taken, not_(taken)), strict=False):
                guard = self._formula.name(and_(path.guard, condition))
                self._pending.setdefault(target, []).append(_Path(guard, path.registers, control))
            return
        result = self._perform(instruction, path, values)
        if result and instruction.result:
            path = replace(path, registers={**path.registers, instruction.result: result})
        self._pending.setdefault(index + 1, []).append(path)

    def _next_node(self) -> Node:
        previous, self._last = self._last, self._graph.node()
        self._graph.connect(previous, self._last)
        return self._last

    def _perform(self, instruction: Instruction, path: _Path, values: Sequence[Value]) -> Value | None:
        kind, terms = instruction.kind, [value.term for value in values]
        inputs = _union(*(value.dependencies for value in values))
        acquire = instruction.semantics in ("acquire", "acq_rel", "sc")
        release = instruction.semantics in ("release", "acq_rel", "sc")
        common: dict[str, Any] = {
            "strand": self.strand,
            "guard": path.guard,
            "ran": path.guard,
            "scope": instruction.scope,
        }
        if kind == "compute":
            term = terms[0] if instruction.operator == "mov" else apply(instruction.operator, *terms)
            return Value(self._formula.name(term, WORD), inputs)
        if kind == "fence":
            sequential = instruction.semantics == "sc"
            Fence(node=self._next_node(), acquire=acquire, release=release, sequential=sequential, **common)
        elif kind == "proxy-fence":
            bridges = [b for b in self._model.bridges if b.fence == instruction.operator and "global" in b.spaces]
            ProxyFence(node=self._next_node(), proxies=frozenset(p for b in bridges for p in b.proxies), **common)
        elif kind in ("sync", "arrive"):
            arrival = self._next_node()
            departure = self._next_node() if kind == "sync" else None
            identifier, quorum = (*terms[1:], None, None)[:2]
            instance = int(instruction.operands[0])
            self.barriers.append(Barrier(self.strand, path.guard, arrival, departure, instance, identifier, quorum))
        else:
            name = self._test.resolve(instruction.target)
            common |= {"location": name.location, "address": name.address, "proxy": instruction.proxy}
            read = None
            if kind != "store":
                read = Read(node=self._next_node(), value=self._formula.fresh("value", WORD), acquire=acquire, **common)
            if kind != "load":
                stored = _stored(instruction.operator, read, terms)
                write = Write(node=self._next_node(), value=stored, updates=read, release=release, **common)
                own = {read: TRUE} if read and instruction.operator != "exch" else {}
                self.dependencies[write] = _union(inputs, path.control, own)
            return Value(read.value, {read: TRUE}) if read else None
        return None


def _stored(operator: str, read: Read | None, operands: Sequence[str]) -> str:
    if read is None:
        return operands[0]
    if operator == "cas":
        return ite(equal(read.value, operands[0]), operands[1], read.value)
    return apply(operator, read.value, operands[0])


def _read(path: _Path, operand: Operand) -> Value:
    return Value(word(operand), {}) if isinstance(operand, int) else path.registers.get(operand, Value(word(0), {}))


def _union(*parts: Dependencies) -> Dependencies:
    merged: dict[Read, str] = {}
    for part in parts:
        for read, condition in part.items():
            merged[read] = or_(merged.get(read, FALSE), condition)
    return merged
