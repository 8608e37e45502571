"""A kernel's decoded instructions, its control-flow graph and its loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from fenceproof import graphs
from fenceproof.isa import Slots, decode
from fenceproof.isa.effects import Compute, Effect, Exit, Jump, Slot, Trap, Wgmma
from fenceproof.isa.table import negation
from fenceproof.ptx import control
from fenceproof.ptx.operands import registers
from fenceproof.ptx.syntax import Function, Instruction, Symbol


@dataclass(eq=False, slots=True)
class Node:
    instruction: Instruction
    effect: Effect
    name: str = ""  # of its entry in the table
    reads: Sequence[Slot] = ()
    writes: Sequence[Slot] = ()
    payload: Sequence[Slot] = ()
    guard: Slot | None = None
    negated: bool = False
    block: Block = field(init=False)

    @property
    def inputs(self) -> list[Slot]:
        return [*self.reads, *self.payload] if self.guard is None else [*self.reads, *self.payload, self.guard]

    @property
    def is_float(self) -> bool:
        return ".f" in self.instruction.opcode or ".bf" in self.instruction.opcode

    def beside(self, block: Block, effect: Effect | None = None, guard: Slot | None = None) -> Node:
        """For a step that is no instruction."""
        step = Node(self.instruction, effect or Effect(), guard=guard, negated=self.negated and guard is not None)
        step.block = block
        return step


@dataclass(eq=False, slots=True)
class Block:
    index: int
    nodes: list[Node] = field(default_factory=list)
    branch: Node | None = None  # with a guard, the first successor is where it jumps and the last where it does not
    successors: list[Block] = field(default_factory=list)
    predecessors: list[Block] = field(default_factory=list)  # those that can run
    loops: tuple[Loop, ...] = ()  # outermost first
    traps: bool = False  # nothing follows but a trap


@dataclass(eq=False)
class Loop:
    head: Block
    blocks: set[Block]
    inner: list[Loop]

    @cached_property
    def nodes(self) -> frozenset[Node]:
        return frozenset(node for block in self.blocks for node in (*block.nodes, block.branch) if node)

    @property
    def has_one_entry(self) -> bool:
        return all(self.blocks.issuperset(block.predecessors) for block in self.blocks - {self.head})

    @cached_property
    def exits(self) -> list[Node]:
        """The branches that can end it, other than by a trap."""
        leaves = (b for b in self.blocks if any(s not in self.blocks and not s.traps for s in b.successors))
        return [block.branch for block in leaves if block.branch]


def bit_set(slots: Iterable[Slot]) -> int:
    bits = 0
    for slot in slots:
        bits |= 1 << slot
    return bits


def edges_from(blocks: Iterable[Block]) -> list[tuple[Block, Block]]:
    return [(block, successor) for block in blocks for successor in block.successors]


def _loops_among(order: Sequence[Block | graphs.Cycle[Block]]) -> list[Loop]:
    loops = []
    for cycle in (item for item in reversed(order) if isinstance(item, graphs.Cycle)):
        loops.append(loop := Loop(cycle.head, set(cycle.members), []))
        for block in cycle.members:
            block.loops += (loop,)
        loop.inner = _loops_among(cycle.body)
    return loops


def _reach(order: Sequence[Block | graphs.Cycle[Block]]) -> dict[Block, int]:
    """What each block leads to, as a bit set in which the exit comes first."""
    after: dict[Block, int] = {}
    for item in reversed(order):
        component = item.members if isinstance(item, graphs.Cycle) else (item,)
        bits = sum(1 << block.index + 1 for block in component)
        for _, successor in edges_from(component):
            bits |= after.get(successor, 0)
        after |= dict.fromkeys(component, bits)
    return after


class Flow:
    def __init__(self, function: Function) -> None:
        self.slots = Slots(function)
        self.exit = Block(-1)
        self.all_nodes: list[Node] = []  # in the order of the text, with those that no branch leads to
        self.entry = self._split(function)
        self._link()

    def _link(self) -> None:
        pending = [self.entry]
        for block in pending:
            for successor in dict.fromkeys(block.successors):
                if not successor.predecessors and successor is not self.exit:
                    pending.append(successor)
                successor.predecessors.append(block)
        self.blocks = sorted(pending, key=lambda block: block.index)
        self.nodes = [node for block in self.blocks for node in (*block.nodes, block.branch) if node]
        self.edges = edges_from(pending)
        self._mark_traps()
        self._copy_constants(pending)
        order = graphs.nest(self.edges, self.entry)
        self.loops = _loops_among(order)
        self._after = _reach(order)
        self.join = self._find_joins()
        self._regions: dict[Block, list[Block]] = {}

    def relink(self, blocks: Iterable[Block]) -> None:
        """After some were added, each with the index of the one that it follows. Nothing may be cached yet."""
        self.exit.predecessors = []
        for index, block in enumerate(sorted(blocks, key=lambda block: block.index)):
            block.index, block.predecessors, block.loops = index, [], ()
        self._link()

    def _split(self, function: Function) -> Block:
        count = len(function.instructions)
        jumps = [control.targets(function, instruction) for instruction in function.instructions]
        labelled = {index: Block(0) for index in sorted({0}.union(*filter(None, jumps))) if index < count}
        order = [first := Block(0)]

        def begin(block: Block, reached: bool = True) -> None:
            if reached:
                order[-1].successors.append(block)
            block.index = len(order)
            order.append(block)

        def end(node: Node, targets: list[Block]) -> None:
            indexed = isinstance(node.effect, Jump) and node.effect.index is not None
            order[-1].branch, order[-1].successors = node if indexed or node.guard is not None else None, targets
            node.block = order[-1]
            begin(Block(0), reached=node.guard is not None)

        def append(node: Node) -> None:
            node.block = order[-1]
            order[-1].nodes.append(node)

        for index, instruction in enumerate(function.instructions):
            if index in labelled:
                begin(labelled[index])
            op = decode(instruction, self.slots)
            for target, source in op.prelude:
                append(Node(instruction, negation(target, source), "not", (source,), (target,)))
            node = Node(instruction, op.effect, op.name, op.reads, op.writes, op.payload)
            self.all_nodes.append(node)
            if instruction.guard:
                node.guard, node.negated = self.slots.of(instruction.guard.name), instruction.guard.negated
            effect, rest = op.effect, None
            if node.guard is not None and (
                effect.blocks or isinstance(effect, Trap) or (op.reads and op.name == "brx.idx")
            ):
                # Threads that skip such an instruction must be free to go on, so its guard becomes a branch.
                rest = Block(0)
                end(Node(instruction, Jump(), guard=node.guard, negated=not node.negated), [rest])
                node.guard = None
            if isinstance(effect, (Jump, Exit)):
                end(node, [labelled.get(target, self.exit) for target in jumps[index] or ()])
            else:
                append(node)
                if isinstance(effect, Trap):
                    order[-1].traps = True
                    begin(Block(0), reached=False)
            if rest is not None:
                begin(rest)
        order[-1].successors.append(self.exit)
        return first

    def _mark_traps(self) -> None:
        for block in graphs.postorder(self.edges, self.entry):
            if block.successors and not any(node.effect.synchronizes for node in block.nodes):
                block.traps = all(successor.traps for successor in block.successors)

    def _copy_constants(self, nearest_first: list[Block]) -> None:
        """A register often borrows its first value from one that it has nothing else to do with."""
        after: dict[Block, dict[Slot, Slot]] = {}
        for block in nearest_first:
            known = after[block] = after[block.predecessors[0]].copy() if len(block.predecessors) == 1 else {}
            for node in block.nodes:
                effect, source = node.effect, None
                if node.name == "mov" and isinstance(effect, Compute) and len(node.reads) == len(effect.adds) == 1:
                    source = known.get(node.reads[0], node.reads[0])
                    node.reads, node.effect = [source], replace(effect, inputs=(source,), adds=(source,))
                for slot in node.writes if known else ():
                    known.pop(slot, None)
                if source is not None and node.guard is None and isinstance(self.slots.holds[source], int):
                    known[node.writes[0]] = source

    def _find_joins(self) -> dict[Block, Block]:
        """Where the sides of each branch meet again. Paths that trap do not count."""
        backward = [(b, a) for a, b in self.edges if not b.traps]
        leaves = set(graphs.preorder(backward, self.exit))
        backward += [(self.exit, block) for block in self.blocks if block not in leaves]
        return graphs.dominators(backward, self.exit)

    @cached_property
    def dominators(self) -> dict[Block, Block]:
        """For each block, the last one that every path to it passes."""
        return graphs.dominators(self.edges, self.entry)

    def dominates(self, earlier: Block, block: Block) -> bool:
        """Whether every path to `block` passes `earlier`, or ends there."""
        while block not in (earlier, self.entry):
            block = self.dominators[block]
        return block is earlier

    def precedes(self, earlier: Node, node: Node) -> bool:
        """Whether every path to `node` has run `earlier`, which is no branch."""
        if (block := node.block) is earlier.block:
            return node is block.branch or block.nodes.index(earlier) < block.nodes.index(node)
        return self.dominates(earlier.block, block)

    def reaches(self, source: Block, target: Block) -> bool:
        return source is target or bool(self._after[source] >> target.index + 1 & 1)

    def region(self, block: Block) -> list[Block]:
        """The blocks that run or not, depending on the branch that ends `block`."""
        if block not in self._regions:
            seen, found = {self.join[block], self.exit}, [block]
            for current in found:
                for successor in current.successors:
                    if successor not in seen and not successor.traps:
                        seen.add(successor)
                        found.append(successor)
            self._regions[block] = found[1:]
        return self._regions[block]

    def read_from(self, place: Node | Block, slots: set[Slot]) -> set[Slot]:
        """Those of `slots` that may be read from `place` on, before they are written again."""
        first = place.block if isinstance(place, Node) else place
        pending = [(first, first.nodes.index(place) if isinstance(place, Node) else 0, slots - {Slots.DISCARD})]
        found, entered = set[Slot](), dict[Block, set[Slot]]()
        for block, start, alive in pending:
            for node in filter(None, (*block.nodes[start:], block.branch)):
                found |= alive.intersection(node.inputs)
                if node.guard is None and not alive.isdisjoint(node.writes):
                    alive = alive.difference(node.writes)
            for after in block.successors:
                if new := alive - entered.setdefault(after, set()):
                    entered[after] |= new
                    pending.append((after, 0, new))
        return found

    def writers_before(self, slot: Slot, user: Node) -> list[Node]:
        """Those whose result an operand may be."""
        return [node for node in self.writers.get(slot, ()) if self.reaches(node.block, user.block)]

    def constant(
        self,
        slot: Slot,
        symbol: Callable[[Symbol], int | None] | None = None,
        special: Mapping[str, int] | None = None,
        depth: int = 0,
    ) -> int | None:
        """The value of a slot that is computed from numbers alone, and from the symbols and registers that have one."""
        content = self.slots.holds[slot]
        if not isinstance(content, str):
            return content if isinstance(content, int) else symbol and symbol(content)
        if special and content in special:
            return special[content]
        writers = self.writers.get(slot, ())
        if len(writers) != 1 or depth > 16 or not isinstance(effect := writers[0].effect, Compute):
            return None
        inputs = []
        for source in effect.inputs:
            if (known := self.constant(source, symbol, special, depth + 1)) is None:
                return None
            inputs.append(known)
        value = effect.function(*inputs)
        return value if isinstance(value, int) else None

    def increment(self, slot: Slot, place: Block) -> int:
        """The constant that a loop around that place adds to it, if one instruction does. Else 0."""
        adds = (node for node in self.writers.get(slot, ()) if node.name == "add" and slot in node.reads)
        own = [node for node in adds if node.block.loops and node.block.loops[-1] in place.loops]
        return (self.constant(own[0].reads[1]) or 0) if len(own) == 1 else 0

    @cached_property
    def deciders(self) -> dict[Block, list[Node]]:
        """The branches on which it depends whether a block runs."""
        found: dict[Block, list[Node]] = {}
        for block in self.blocks:
            if block.branch is not None:
                for inner in self.region(block):
                    found.setdefault(inner, []).append(block.branch)
        return found

    @cached_property
    def writers(self) -> dict[Slot, list[Node]]:
        found: dict[Slot, list[Node]] = {}
        for node in self.nodes:
            for slot in node.writes:
                if slot != Slots.DISCARD:
                    found.setdefault(slot, []).append(node)
        return found

    def operands(self, node: Node) -> set[Slot]:
        """Every register that it may read, also those that no slice needs, such as the factors of a product."""
        read = node.instruction.operands[bool(node.writes) and not isinstance(node.effect, Wgmma) :]
        return {*node.inputs, *map(self.slots.of, registers(read))}

    @cached_property
    def used(self) -> set[Slot]:
        others = (node for node in self.nodes if not isinstance(node.effect, Compute))
        return set(self.readers).union(*map(self.operands, others))

    @cached_property
    def readers(self) -> dict[Slot, list[Node]]:
        found: dict[Slot, list[Node]] = {}
        for node in self.nodes:
            for slot in node.inputs:
                found.setdefault(slot, []).append(node)
        return found
