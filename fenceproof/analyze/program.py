"""The slice as a flat list of steps, with what the executor needs to know about each branch and register."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from msgspec import Struct, field

from fenceproof import graphs
from fenceproof.analyze.arrays import array_accesses
from fenceproof.analyze.assertions import Assertion
from fenceproof.analyze.early_exits import may_stay_idle
from fenceproof.analyze.flow import Block, Loop, Node, bit_set, edges_from
from fenceproof.analyze.kernel import Kernel
from fenceproof.analyze.origins import refs_of
from fenceproof.analyze.precision import Precision
from fenceproof.analyze.pure_regions import pure_regions
from fenceproof.analyze.runners import Runners
from fenceproof.analyze.slicing import Slice
from fenceproof.analyze.stains import Inspect, Stain
from fenceproof.analyze.summaries import Summary, can_summarize, is_short, summarize
from fenceproof.analyze.warp_regions import followed_accesses, may_be_in_tiles, stays_in_warp
from fenceproof.isa import effects
from fenceproof.isa.effects import (
    Access,
    BulkCopy,
    Compute,
    Effect,
    Exit,
    Jump,
    MapReplace,
    MatrixAccess,
    Slot,
    SmallCopy,
    TmemMma,
    Trap,
    Unknown,
    Wait,
    Wgmma,
)
from fenceproof.reductions import Reduction
from fenceproof.terms.rewrite import members

_SYNCHRONOUS = (
    Access, Compute, Jump, Exit, MatrixAccess, Trap, Unknown, effects.ActiveMask, effects.Barrier,
    effects.ClusterBarrier, effects.Collective, effects.Fence, effects.LaunchCheck, effects.LaunchWait,
)  # fmt: skip
_IN_GENERIC_PROXY = (*_SYNCHRONOUS, SmallCopy, effects.Commit, effects.WaitGroup)
_KEEP_LOWEST_BIT = ("xor", "and", "or", "not", "add", "sub", "selp")
NO_LOOP = -1
ANY_ITERATION = -1  # as `Enter.count`: this pass stands for all that are left
NO_GHOST = 1 << 70  # in a ghost whose comparison has not run


class Edge(NamedTuple):
    pc: int
    repeats: int = NO_LOOP  # the height of the loop whose next iteration it starts; an innermost one has 0
    feeds: bool = False  # that loop starts copies for others, so it need not run until they wait
    leaves: int = NO_LOOP  # the height of the outermost loop that it ends


class Goto(Effect, frozen=True):
    edge: Edge


class Branch(Effect, frozen=True):
    edges: tuple[Edge, ...]  # as `Block.successors`
    index: Slot | None
    to_join: Edge  # where the sides meet
    rejoins: bool  # False if threads only exit there
    guardable: bool  # nothing between here and the join synchronizes
    skips: bool  # nor has a loop that needs induction
    only_reads: bool  # nor writes shared memory
    foldable: bool  # nor touches it
    skips_in_warps: bool  # as `skips`, but for what synchronizes only within warps
    has_tiles: bool  # each of those may be among a part of a warp
    warp_loops: frozenset[Node]  # the exits of the loops whose summaries would make it so
    stays: int | None  # the side that remains in the loop, if the other leaves it
    survivor: int | None  # the side that does not trap, if the other does
    goes_on: int | None  # the side that does not exit, if those who take the other may as well stay idle
    is_second_test: bool  # of such an exit, so that it may come under a guard
    retry: int | None  # the side that spins, if that is all that an early try lets it skip
    waits: tuple[bool, ...]  # if it tests a flag in a loop that waits for it: whether each side remains there
    is_summarized: bool  # it lies in a loop that has a summary
    copying: tuple[tuple[Node, ...], ...]  # the nodes of each side whose `cp.async` may be left out for a ragged tile
    is_plain: bool  # nobody asks which of its sides were taken

    @property
    def join(self) -> int:
        return self.to_join.pc


class Enter(Effect, frozen=True):
    """Stands before a loop that has a summary."""

    count: Slot  # of its iterations. The next slot keeps the guard from before it, and in a pass its first symbol


class Repeat(Effect, frozen=True):
    """Stands on the way back to the head of that loop."""

    edge: Edge
    count: Slot
    summary: Summary


class Clamp(Effect, frozen=True):
    """A minimum or maximum that limits a loop. Each of its cases is a path, so that the limit is linear."""

    compute: Compute


class PickStage(Effect, frozen=True):
    """A choice between tiles of shared memory. Each is a path, so that all addresses in the tile are numbers."""

    compute: Compute


class Step(Struct, eq=False):
    node: Node
    effect: Effect
    guard: Slot | None = None
    uses: int = 0  # as bit sets of slots
    kills: int = 0
    ghost: Slot | None = None  # keeps the difference that a comparison last tested
    assertions: Sequence[Assertion] = ()  # that the threads which take it have passed


class Program(Struct, eq=False, dict=True):
    kernel: Kernel
    slice: Slice
    steps: list[Step]
    size: int  # of a group's list of values
    guard: Slot  # holds the condition under which the group's threads are here at all
    presence: Slot  # and that under which they have not exited, and only stay idle
    local: range  # the words of local memory
    ghosts: dict[Slot, int]  # with the height of the loop that they are in
    few_valued: set[Slot]  # stages, parities and predicates: states that differ in them are never merged
    steering: set[Slot]  # all from which stages or parities are computed
    steering_counters: set[Slot]  # the counters among them
    irregular: set[Slot]  # carried by a loop, but neither of those: such as a counter that wraps at a parameter
    summaries: dict[Loop, Summary]
    counts: dict[Loop, Slot]  # `Enter.count` of each of those
    followed: dict[Node, set[Node]]  # behind a branch that `skips_in_warps`: the accesses that each step must follow
    starts: dict[Block, int]
    stains: dict[Slot, Slot]  # by register
    carried_stains: dict[Loop, dict[Slot, Slot]]  # of each summary, with slots for them as a pass starts
    _live: list[int] = field(default_factory=list)
    _live_lists: dict[int, list[Slot]] = field(default_factory=dict)
    _written: dict[int, set[Slot]] = field(default_factory=dict)
    _split_lists: dict[int, tuple[list[Slot], list[Slot]]] = field(default_factory=dict)

    @property
    def nested(self) -> bool:
        return bool(self.outer_loops)

    @cached_property
    def outer_loops(self) -> set[Loop]:
        return self._repeated(1)

    def _repeated(self, least_height: int) -> set[Loop]:
        edges = [s.effect.edge for s in self.steps if isinstance(s.effect, Goto | Repeat)]
        edges += [edge for s in self.steps if isinstance(s.effect, Branch) for edge in s.effect.edges]
        return {self.steps[edge.pc].node.block.loops[-1] for edge in edges if edge.repeats >= least_height}

    @cached_property
    def has_uneven_work(self) -> bool:
        """Whether the length of a loop that waits depends on the iteration of the loop around it."""
        kept, counters = self.slice.nodes, self.kernel.cycles(self.slice.nodes)[1] - self.steering

        def varies(node: Node) -> bool:
            if isinstance(node.effect, Access):
                return node.effect.ref.space != "param"
            return node.name != "mov" and not counters.isdisjoint(node.inputs)

        for outer in self.outer_loops:
            waiting = (loop for loop in outer.inner if any(isinstance(node.effect, Wait) for node in loop.nodes))
            for exit in (exit for loop in waiting for exit in loop.exits if exit in kept):
                sources = self.kernel.producers((slot, exit) for slot in exit.inputs)
                is_retry = any(isinstance(node.effect, Wait) for node in sources)
                if not is_retry and any(varies(node) for node in sources if outer in node.block.loops[-1:]):
                    return True
        return False

    @cached_property
    def runners(self) -> Runners:
        return Runners(self.kernel)

    @cached_property
    def exact_deciders(self) -> set[Node]:
        deciders = self.kernel.flow.deciders
        return {branch for node in self.slice.precision.exact for branch in deciders.get(node.block, ())}

    @cached_property
    def tests_before_meetings(self) -> set[Node]:
        """The comparisons that decide whether threads come to something that synchronizes."""
        tests = {s.node for s in self.steps if isinstance(s.effect, Compute) and s.effect.compares}
        branches = (s for s in self.steps if isinstance(s.effect, Branch) and not s.effect.guardable)
        return tests & self.kernel.producers(((s.guard, s.node) for s in branches if s.guard is not None), tests)

    @cached_property
    def agreed_on(self) -> set[Slot]:
        """What roles may have to agree on: all that goes into their synchronization, or that they hand each other."""

        def is_heeded(step: Step) -> bool:
            is_fork = isinstance(step.effect, Branch) and not step.effect.guardable
            return is_fork or step.effect.synchronizes or step.node in self.slice.precision.stored

        operands = ((slot, step.node) for step in filter(is_heeded, self.steps) for slot in members(step.uses))
        return {slot for node in self.kernel.producers(operands) for slot in node.writes}

    @cached_property
    def comparisons(self) -> dict[Slot, Compute]:
        """By their ghosts."""
        return {s.ghost: s.effect for s in self.steps if s.ghost is not None and isinstance(s.effect, Compute)}

    @cached_property
    def irregular_limits(self) -> set[Slot]:
        return self._limits_of(self.irregular)

    @cached_property
    def swapped(self) -> set[Slot]:
        """The registers that loops only exchange with each other."""
        moves = {node for node in self.slice.nodes if node.name == "mov"}
        cyclic = self.kernel.cycles(moves)[0]
        others = (node for node in self.slice.nodes - moves if node.block.loops)
        return cyclic.difference(*(node.writes for node in others))

    @cached_property
    def stage_counts(self) -> set[Slot]:
        """The counters by which a stage is picked, and their limits."""
        picks = (step.node for step in self.steps if isinstance(step.effect, PickStage))
        sources = self.kernel.producers((pick.reads[2], pick) for pick in picks)
        counters = self.steering_counters.intersection(slot for node in sources for slot in node.writes)
        return counters | self._limits_of(counters)

    def _limits_of(self, counters: set[Slot]) -> set[Slot]:
        tests = (test.inputs[:2] for test in self.comparisons.values())
        return {slot for sides in tests if not counters.isdisjoint(sides) for slot in sides} - counters

    @cached_property
    def followed_accesses(self) -> set[Node]:
        return set[Node]().union(*self.followed.values())

    @cached_property
    def array_loops(self) -> dict[Loop, set[Node]]:
        """Those of many rounds whose counters index shared arrays, unless that is to be followed value by value."""
        precision = self.slice.precision
        if precision.by_value or precision.congruent or not self.has_one_proxy:
            return {}
        found = array_accesses(self.slice, self._repeated(0))
        return {loop: nodes for loop, nodes in found.items() if loop not in self.summaries}

    @cached_property
    def array_accesses(self) -> set[Node]:
        return set[Node]().union(*self.array_loops.values())

    @cached_property
    def is_synchronous(self) -> bool:
        return all(isinstance(node.effect, _SYNCHRONOUS) for node in self.slice.nodes)

    @cached_property
    def has_one_proxy(self) -> bool:
        return all(isinstance(node.effect, _IN_GENERIC_PROXY) for node in self.slice.nodes)

    @cached_property
    def _whole(self) -> list[int]:
        return _liveness(self.steps, -1, _whole_uses) if self.kernel.has(Wait) else [-1] * len(self.steps)

    def starts_outer_loop(self, pc: int) -> bool:
        """For a step at the head of a loop."""
        return not self.outer_loops.isdisjoint(self.steps[pc].node.block.loops[-1:])

    def is_parity(self, pc: int, slot: Slot) -> bool:
        """Whether no step from this one on looks at more than its lowest bit."""
        return self.bits(slot) > 1 and not self._whole[pc] >> slot & 1 and slot < len(self.kernel.flow.slots.holds)

    @property
    def may_read_unwritten(self) -> bool:
        holds, registers = self.kernel.flow.slots.holds, self.kernel.function.registers
        return any(holds[slot] in registers for slot in members(self._live[0]) if slot < len(holds))

    def live(self, pc: int) -> list[Slot]:
        if pc not in self._live_lists:
            self._live_lists[pc] = [*members(self._live[pc]), self.guard, self.presence, *self.local]
        return self._live_lists[pc]

    def written_in_loop(self, pc: int) -> set[Slot]:
        """The slots that the innermost loop around a step changes."""
        if pc not in self._written:
            nodes = (node for loop in self.steps[pc].node.block.loops[-1:] for node in loop.nodes)
            self._written[pc] = {slot for node in nodes for slot in node.writes}
        return self._written[pc]

    @cached_property
    def _exit_tests(self) -> list[Step]:
        compared = (step for step in self.steps if step.ghost is not None)
        return [s for s in compared if any(exit.guard in s.node.writes for exit in s.node.block.loops[-1].exits)]

    def loop_tests(self, pc: int) -> dict[Slot, Compute]:
        """The comparisons that end the loops around a step, by their ghosts, if their operands are at hand there."""
        loops, holds = self.steps[pc].node.block.loops, self.kernel.flow.slots.holds
        return {
            step.ghost: self.comparisons[step.ghost]
            for step in self._exit_tests
            if step.ghost is not None and step.node.block.loops[-1] in loops
            if all(self._live[pc] >> slot & 1 or isinstance(holds[slot], int) for slot in step.node.reads[:2])
        }

    def work_counters(self, pc: int) -> set[Slot]:
        """The slots that the loop around a step changes, and that give no stage or parity."""
        return self.written_in_loop(pc) - self.few_valued - self.steering

    def live_tries(self, pc: int) -> list[Slot]:
        """The live slots that may hold the answer of an early try."""
        return [slot for slot in self.kernel.try_answers if self._live[pc] >> slot & 1]

    def split_live(self, pc: int) -> tuple[list[Slot], list[Slot]]:
        """The live slots that are `few_valued`, and the others."""
        if pc not in self._split_lists:
            live = self.live(pc)
            self._split_lists[pc] = (
                [s for s in live if s in self.few_valued],
                [s for s in live if s not in self.few_valued],
            )
        return self._split_lists[pc]

    def bits(self, slot: Slot) -> int:
        slots = self.kernel.flow.slots
        if slot < len(slots.holds):
            return slots.bits(slot)
        return 1 if slot in (self.guard, self.presence) or slot < len(slots.holds) + len(self.stains) else 64


def build_program(kernel: Kernel, precision: Precision) -> Program:
    return _Builder(kernel, Slice(kernel, precision)).build()


class _Builder:
    def __init__(self, kernel: Kernel, kept: Slice) -> None:
        self.kernel, self.flow, self.kept = kernel, kernel.flow, kept
        self.stains = {slot: len(self.flow.slots.holds) + index for index, slot in enumerate(kept.stains.slots)}
        self.height, self.body, self.is_feeder = cache(self._height), cache(self._find_body), cache(self._is_feeder)
        exits = [
            b.branch
            for b in self.flow.blocks
            if b.branch and b.loops and not b.loops[-1].blocks.issuperset(b.successors)
        ]
        # No case makes a product of two unknowns linear.
        products = {n for n in kept.nodes if n.name == "mul" and all(self.flow.constant(s) is None for s in n.reads)}
        limits = kernel.producers(((s, exit) for exit in exits if exit in kept.nodes for s in exit.inputs), products)
        exchanged = kernel.users(node for node in limits if ".bfly" in node.instruction.opcode)
        self.clamps = {node for node in limits - exchanged if node.name in ("min", "max")}
        tiles = () if kernel.has(Wait) else (n for n in kept.nodes if isinstance(n.effect, MatrixAccess | SmallCopy))
        steers = kernel.producers((slot, node) for node in tiles for slot in self._steering_inputs(node))
        self.stage_picks = {node for node in steers - kernel.of_thread_indices if node.name == "selp"}
        self.wait_exits = [loop.exits for loop in kernel.flag_waits.loops.values()]
        blocking = (kernel.waits.spins.keys() | kernel.waits.early.keys()) - kept.precision.polls
        # A loop that polls never blocks, so it would starve one that runs only when no other can.
        self.polls_in_loops = bool(self.wait_exits) or any(
            isinstance(node.effect, Wait) and node.block.loops and node not in blocking for node in self.flow.nodes
        )
        self.changing, self.few_valued, self.steering, self.steering_counters, self.irregular = self._classify()
        self.starts: dict[Block, int] = {}
        self.idling: set[Block] = set()
        self.followed: dict[Node, set[Node]] = {}
        loops = dict.fromkeys(loop for block in self.flow.blocks for loop in block.loops)
        followed = [loop for loop in loops if not kept.nodes.isdisjoint(loop.exits)]
        self.summaries = {loop.head: summarize(kept, loop) for loop in followed if can_summarize(kept, loop)}
        others = [loop for loop in followed if loop.head not in self.summaries]
        unrolls = Reduction.UNROLLING not in kept.precision.without
        self.short = {loop for loop in others if unrolls and is_short(kept, loop)}

    @cached_property
    def is_flattened(self) -> bool:
        """Whether an innermost loop counts the steps of a tile itself."""
        loops = {loop for block in self.flow.blocks for loop in block.loops if self.height(loop) == 0}
        return any(not self.irregular.isdisjoint(node.writes) for loop in loops for node in loop.nodes)

    def _find_body(self, block: Block) -> list[Node]:
        nodes = [node for node in block.nodes if node in self.kept.nodes or node in self.kept.cut]
        return list(self.kept.stains.in_block(block, nodes)) if self.stains else nodes

    def _next(self, block: Block) -> list[Block]:
        if block.branch is None or block.branch in self.kept.nodes or block.traps:
            return [] if block.traps else block.successors
        return [self.flow.join[block]]

    def _height(self, loop: Loop) -> int:
        """Spins, and loops that the slice skips, do not count."""
        effects = [node for block in loop.blocks for node in self.body(block) if not isinstance(node.effect, Compute)]
        if all(node in self.kernel.waits.spins or isinstance(node.effect, Unknown) for node in effects) and (
            effects or not any(block.branch in self.kept.nodes for block in loop.blocks)
        ):
            return NO_LOOP
        return (loop not in self.short) + max(map(self.height, loop.inner), default=NO_LOOP)

    def _is_feeder(self, loop: Loop) -> bool:
        """Whether it only starts copies for others."""
        effects = [node.effect for node in loop.nodes]
        if Reduction.LAZY_PRODUCERS in self.kept.precision.without or not any(map(_hands_over_copy, effects)):
            return False
        # The roles of a flattened loop agree on where a tile ends only while they keep in step.
        consumes = any(isinstance(effect, Wgmma | TmemMma | MatrixAccess) for effect in effects)
        return not (consumes or self.is_flattened or self.polls_in_loops)

    def _goes_on_feeding(self, loop: Loop) -> bool:
        """As one does after a prologue. Without a pause between the two, it would gain a step on other producers."""
        outside, before = loop.head.loops[:-1], [b for b in loop.head.predecessors if b not in loop.blocks]
        if not (outside and self.is_feeder(loop)):
            return False
        for block in before:
            if block is not outside[-1].head:
                before += [b for b in block.predecessors if b not in before]
        return any(self.is_feeder(other) for block in before for other in block.loops[len(outside) :][:1])

    def _edge(self, source: Block, target: Block) -> Edge:
        heads = (loop for loop in target.loops if loop.head is target and loop not in self.short)
        again = [loop for loop in heads if loop in source.loops or self._goes_on_feeding(loop)]
        repeated = [max(self.height(loop), 0) for loop in again]
        left = [self.height(loop) for loop in source.loops if loop not in target.loops]
        feeds = any(map(self.is_feeder, again))
        if target in self.summaries:  # its `Repeat` and its `Enter` stand before it
            return Edge(self.starts[target] - 1 - bool(repeated), leaves=max(left, default=NO_LOOP))
        return Edge(self.starts[target], max(repeated, default=NO_LOOP), feeds, max(left, default=NO_LOOP))

    def _loop_steps(self, summary: Summary, count: Slot) -> list[Step]:
        loop = summary.loop
        node = loop.exits[0].beside(loop.head)
        repeat = Repeat(Edge(self.starts[loop.head], max(self.height(loop), 0)), count, summary)
        return [Step(node, repeat), Step(node, Enter(count))]

    def build(self) -> Program:
        flow, kept = self.flow, self.kept
        order = [flow.entry]
        seen = {flow.entry, flow.exit}
        for block in order:
            order += (new := [after for after in dict.fromkeys(self._next(block)) if after not in seen])
            seen.update(new)
        count, pure = 0, {} if self.stains else pure_regions(kept)
        for block in order:
            count += 2 * (block in self.summaries)
            self.starts[block], count = count, count + len(self.body(block)) + (block in pure) + 1
        self.starts[flow.exit] = count

        size, ghosts, steps = len(flow.slots.holds) + len(self.stains), dict[Slot, int](), list[Step]()
        counts = {summary.loop: size + 2 * index for index, summary in enumerate(self.summaries.values())}
        size += 2 * len(counts)
        carried = dict[Loop, dict[Slot, Slot]]()
        for loop in counts if self.stains else ():
            written = kept.stains.with_bytes(slot for node in loop.nodes for slot in node.writes)
            carried[loop] = {self.stains[slot]: size + index for index, slot in enumerate(sorted(written))}
            size += len(written)
        last = Node(self.kernel.function.instructions[-1], Exit())
        last.block = flow.exit
        for block in order:
            if summary := self.summaries.get(block):
                steps += self._loop_steps(summary, counts[summary.loop])
            for node in self.body(block):
                steps.append(step := self._step(node))
                effect = step.effect
                if (
                    isinstance(effect, Compute)
                    and effect.compares
                    and block.loops
                    and (self.changing - self.few_valued) & set(node.reads)
                ):
                    step.ghost = size + len(ghosts)
                    ghosts[step.ghost] = self.height(block.loops[-1])
            if region := pure.get(block):
                inside = sum(node in region.nodes for node in self.body(block))
                steps.insert(
                    len(steps) - inside, Step((block.branch or (block.nodes or [last])[-1]).beside(block), region)
                )
            steps.append(self._ending(block, last))
        steps.append(Step(last, last.effect))
        size += len(ghosts)

        uses_local = any(
            isinstance(node.effect, Access) and "local" in self.kernel.origins.spaces(node.effect.ref)
            for node in kept.nodes
        )
        words = -(-local_layout(self.kernel)[1] // 4) if uses_local else 0
        local = range(size + 2, size + 2 + words)
        classes = self.few_valued, self.steering, self.steering_counters, self.irregular
        program = Program(
            self.kernel, kept, steps, local.stop, size, size + 1, local, ghosts, *classes,
            {summary.loop: summary for summary in self.summaries.values()}, counts, self.followed, self.starts,
            self.stains, carried,
        )  # fmt: skip
        program._live = _liveness(steps, self._variable_slots() | self._stains_of(self.stains))
        return program

    def _classify(self) -> tuple[set[Slot], ...]:
        """The slots that loops change, and those of `Program.few_valued` to `irregular`."""
        kernel, kept, writers = self.kernel, self.kept, self.flow.writers

        def in_loops(slots: Iterable[Slot]) -> list[Node]:
            return [node for slot in slots for node in writers.get(slot, ()) if node.block.loops and node in kept.nodes]

        carried, counters, toggles = kernel.cycles(kept.nodes)
        operands = ((slot, node) for node in kept.nodes for slot in self._steering_inputs(node))
        steers = kernel.producers(operands, ends=set(filter(self._compares_with_limit, kept.nodes)))
        # A register whose first value is only borrowed as a constant does not steer.
        steering = {slot for node in steers for slot in node.writes if steers.issuperset(in_loops([slot]))}
        # A stage that is reset at a constant has few values, even if a counter gave it its first.
        wrapping = (n for n in in_loops(steering & carried) if self._resets_at_constant(n) or kernel.steps_both_ways(n))
        stages = {slot for node in wrapping for slot in node.writes}
        few_valued = (steering | toggles) - kernel.dependents(in_loops(counters), kept.nodes - {*in_loops(stages)})
        few_valued |= {slot for slot in kept.slots if self.flow.slots.bits(slot) == 1} | kernel.try_answers
        irregular = kernel.dependents(in_loops(carried - counters - few_valued), kept.nodes) - few_valued - steering
        return kernel.dependents(in_loops(carried), kept.nodes), few_valued, steering, steering & counters, irregular

    def _resets_at_constant(self, node: Node) -> bool:
        def has_constant(node: Node) -> bool:
            return any(self.flow.constant(slot) is not None for slot in node.reads[:2])

        tests = self.flow.writers.get(node.reads[2], ()) if node.name == "selp" and has_constant(node) else ()
        return any(test.name == "setp" and has_constant(test) for test in tests)

    def _compares_with_limit(self, node: Node) -> bool:
        """A counter that runs up to a parameter has many values, even if its end decides a stage."""
        if not (isinstance(node.effect, Compute) and node.effect.compares and node.block.loops):
            return False
        sides = (self.kernel.producers([(slot, node)]) for slot in node.reads[:2])
        return any(
            any(isinstance(n.effect, Access) and n.effect.ref.space == "param" for n in side)
            and not any(node.block.loops[-1] in n.block.loops for n in side)
            for side in sides
        )

    def _steering_inputs(self, node: Node) -> list[Slot]:
        effect = node.effect
        if isinstance(effect, Compute | Jump | Exit | MapReplace):
            return []
        elsewhere = [
            ref.slot for ref in refs_of(effect) if self.kernel.origins.spaces(ref).isdisjoint(("shared", "tmem"))
        ]
        inputs = [effect.target.slot] if isinstance(effect, SmallCopy) else node.reads
        return [slot for slot in inputs if slot not in elsewhere]

    def _variable_slots(self) -> int:
        holds = self.flow.slots.holds
        return sum(1 << slot for slot in self.kept.slots if slot and isinstance(holds[slot], str))

    def _stains_of(self, slots: Iterable[Slot]) -> int:
        return bit_set(self.stains[slot] for slot in slots if slot in self.stains)

    def _step(self, node: Node) -> Step:
        if isinstance(own := node.effect, Stain | Inspect):
            results, asked = (own.results, (own.choice, *own.lanes)) if isinstance(own, Stain) else ((), ())
            uses = self._stains_of(own.sources) | bit_set(slot for slot in (*asked, node.guard) if slot is not None)
            return Step(node, own, node.guard, uses, self._stains_of(results) if node.guard is None else 0)
        if node in self.kept.cut and node not in self.kept.nodes:
            return Step(node, Unknown(tuple(node.writes)), kills=bit_set(node.writes))
        kills = bit_set(node.writes) if node.guard is None else 0
        effect = Clamp(node.effect) if node in self.clamps and isinstance(node.effect, Compute) else node.effect
        effect = PickStage(effect) if node in self.stage_picks and isinstance(effect, Compute) else effect
        uses, assertions = bit_set(self.kept.uses[node]), self.kept.assertions.get(node, ())
        if node in self.kept.stains.nodes and not isinstance(effect, Compute):
            uses |= self._stains_of(self.kept.stains.touched_by(node))
        return Step(node, effect, node.guard, uses, kills, assertions=assertions)

    def _ending(self, block: Block, last: Node) -> Step:
        following, branch = self._next(block), block.branch
        if not following:
            return Step(block.nodes[-1] if block.nodes else last, Trap())
        if branch is None or branch not in self.kept.nodes:
            node = (branch or (block.nodes or [last])[-1]).beside(block)
            return Step(node, Goto(self._edge(block, following[0])))
        join, region = self.flow.join[block], self.flow.region(block)
        if around_exits := self._around_exits(block):
            join, region = around_exits
            self.idling.add(region[-1])
        inside = [node for inner in region for node in self.body(inner)]
        obstacles = [node for node in inside if self.kept.needs_its_threads(node) or node in self.kept.flags]
        guardable = not obstacles
        loops = {loop for inner in region for loop in inner.loops if loop.head in region}
        acyclic = all(loop.head in self.summaries or self.height(loop) == NO_LOOP for loop in loops)
        acyclic &= loops.isdisjoint(self.short)
        only_warps = not guardable and self.kept.precision.exact.isdisjoint(inside)
        only_warps = only_warps and all(stays_in_warp(node) for node in obstacles)
        rounds = [loop for loop in loops if only_warps and loop.head not in self.summaries]
        rounds = rounds if all(can_summarize(self.kept, loop, in_warps=True) for loop in rounds) else []
        if in_warps := acyclic and only_warps:
            for access, follower in followed_accesses(self.flow, region):
                self.followed.setdefault(follower, set()).add(access)
        stays = [bool(block.loops) and block.loops[-1] in side.loops for side in following]
        alive = [not side.traps for side in following]
        retry = self.kernel.waits.retries.get(branch)
        wait = self.kernel.flag_waits.tests.get(branch)
        ends_wait = any(branch in exits for exits in self.wait_exits)
        fills_tiles = guardable and acyclic and _has_copy(inside)
        fills_tiles = fills_tiles and (self.kernel.has(MatrixAccess) or self.kernel.has(BulkCopy))
        copying = tuple(self._copying(side, region) for side in following) if fills_tiles else ()
        effect = Branch(
            tuple(self._edge(block, side) for side in following),
            branch.effect.index if isinstance(branch.effect, Jump) else None,
            self._edge(block, join) if join in self.starts else Edge(self.starts[self.flow.exit]),
            rejoins=not self._only_exits(join),
            guardable=guardable,
            skips=guardable and acyclic,
            only_reads=guardable and acyclic and not (around_exits or any(map(self.kernel.stores_to_shared, inside))),
            foldable=guardable and acyclic and not (around_exits or any(map(self.kernel.touches_shared, inside))),
            skips_in_warps=in_warps,
            has_tiles=only_warps and all(may_be_in_tiles(self.flow, node) for node in obstacles),
            warp_loops=frozenset(exit for loop in rounds for exit in loop.exits) - self.kept.precision.in_warps,
            stays=stays.index(True) if sorted(stays) == [False, True] else None,
            survivor=alive.index(True) if sorted(alive) == [False, True] else None,
            goes_on=None if guardable else self._side_that_goes_on(branch, region),
            is_second_test=block in self.idling,
            retry=retry.side if retry and retry.differs.isdisjoint(self.kept.slots) else None,
            waits=tuple(side in wait.blocks for side in following) if wait else (),
            is_summarized=any(loop.head in self.summaries for loop in block.loops),
            copying=copying,
            is_plain=branch.guard is not None and all(alive) and not ends_wait,
        )
        return Step(branch, effect, branch.guard, bit_set(self.kept.uses[branch]))

    def _side_that_goes_on(self, branch: Node, region: list[Block]) -> int | None:
        exits, precision = [self._only_exits(side) for side in branch.block.successors], self.kept.precision
        if sorted(exits) != [False, True] or branch in precision.exact or Reduction.IDLE_THREADS in precision.without:
            return None
        ending = self.short.union(summary.loop for summary in self.summaries.values())
        return exits.index(False) if may_stay_idle(self.kept, region, ending) else None

    def _around_exits(self, block: Block) -> tuple[Block, list[Block]] | None:
        """In `if (a && b) return`, where the sides meet if those who exit stay idle, and the blocks on the way."""
        if len(block.successors) != 2 or block.loops or not self._only_exits(self.flow.join[block]):
            return None
        sides = [self._first_step(side) for side in block.successors]
        for skipping, testing in (sides, sides[::-1]):
            branch = testing.branch
            if branch is None or branch not in self.kept.nodes or testing.loops or len(testing.predecessors) > 1:
                continue
            if not all(isinstance(node.effect, Compute | Access) for node in self.body(testing)):
                continue
            if (further := self._around_exits(testing)) and further[0] is skipping:
                return skipping, [testing, *further[1]]
            rest = self.flow.region(testing)
            meets = any(self.kept.needs_its_threads(node) for later in rest for node in self.body(later))
            side = self._side_that_goes_on(branch, rest) if meets else None
            if side is not None and self._first_step(testing.successors[side]) is skipping:
                return skipping, [testing]
        return None

    def _first_step(self, block: Block) -> Block:
        """The first from there on that does anything but jump."""
        while not (block.loops or self.body(block)) and len(following := self._next(block)) == 1:
            block = following[0]
        return block

    def _copying(self, side: Block, region: list[Block]) -> tuple[Node, ...]:
        blocks = graphs.preorder(edges_from(region), side) if side in region else []
        nodes = tuple(node for block in blocks if block in region for node in self.body(block))
        return nodes if _has_copy(nodes) else ()

    def _only_exits(self, block: Block) -> bool:
        for _ in self.flow.blocks:
            if block is self.flow.exit:
                return True
            if len(following := self._next(block)) != 1 or self.body(block):
                return False
            block = following[0]
        return False


def _hands_over_copy(effect: Effect) -> bool:
    if isinstance(effect, effects.ArriveWhenDone):
        return effect.unit is effects.Unit.CP_ASYNC
    return isinstance(effect, BulkCopy) and bool(effect.barrier)


def _has_copy(nodes: Iterable[Node]) -> bool:
    return any(isinstance(node.effect, SmallCopy) for node in nodes)


def local_layout(kernel: Kernel) -> tuple[dict[str, int], int]:
    """The address of each local variable, and their total size."""
    starts, end = {}, 0
    for variable in kernel.function.variables:
        if variable.space == "local":
            starts[variable.name] = end + -end % max(variable.align, 4)
            end = starts[variable.name] + (variable.size or 0)
    return starts, end


def successors(steps: list[Step]) -> list[list[int]]:
    return [
        [step.effect.edge.pc] if isinstance(step.effect, Goto | Repeat)
        else [edge.pc for edge in step.effect.edges] if isinstance(step.effect, Branch)
        else [] if isinstance(step.effect, Exit | Trap)
        else [pc + 1]
        for pc, step in enumerate(steps)
    ]  # fmt: skip


def _whole_uses(step: Step, wanted: int) -> int:
    """The operands of which it needs more than the lowest bit, if later steps need that of the `wanted` slots."""
    node, effect = step.node, step.effect
    if isinstance(effect, Wait) and not effect.by_token and node.inputs.count(effect.parity) == 1:
        return step.uses & ~(1 << effect.parity)
    is_copy = node.name == "mov" and len(node.reads) == len(node.writes) == 1
    is_bitwise = (is_copy or node.name in _KEEP_LOWEST_BIT) and ".sat" not in node.instruction.opcode
    is_exact = isinstance(effect, Compute) and effect.exact
    return 0 if is_bitwise and is_exact and not wanted & bit_set(node.writes) else step.uses


def _liveness(steps: list[Step], variable: int, uses: Callable[[Step, int], int] | None = None) -> list[int]:
    live, following = [0] * len(steps), successors(steps)
    changed = True
    while changed:
        changed = False
        for pc in reversed(range(len(steps))):
            after = 0
            for target in following[pc]:
                after |= live[target]
            used = uses(steps[pc], after) if uses else steps[pc].uses
            if (before := after & ~steps[pc].kills | used & variable) != live[pc]:
                live[pc], changed = before, True
    return live
