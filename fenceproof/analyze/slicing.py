"""The backward slice from synchronization and addresses. What it leaves out cannot change either."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse

from fenceproof.analyze.assertions import Assertion, assertions_before
from fenceproof.analyze.flow import Block, Node
from fenceproof.analyze.kernel import Kernel
from fenceproof.analyze.origins import LOST, refs_of
from fenceproof.analyze.precision import Precision
from fenceproof.analyze.stains import Stains, is_in_warp
from fenceproof.isa.approximate import approximated
from fenceproof.isa.effects import (
    Access,
    Arrive,
    Barrier,
    BulkCopy,
    Collective,
    Compute,
    Fence,
    MapReplace,
    Ref,
    Slot,
    SmallCopy,
    Trap,
)
from fenceproof.terms.term import Value

_AGREES = re.compile(r"redux|vote|shfl\S*\.(bfly|idx)")  # after which lanes may hold the same


@dataclass
class Slice:
    kernel: Kernel
    precision: Precision
    nodes: set[Node] = field(default_factory=set)
    slots: set[Slot] = field(default_factory=set)
    uses: dict[Node, list[Slot]] = field(default_factory=dict)
    untracked: set[tuple[Node, Ref]] = field(default_factory=set)  # global operands that are not checked
    cut: set[Node] = field(default_factory=set)  # computations that stand as unknown values
    flags: set[Node] = field(default_factory=set)
    outlets: dict[Node, set[Node]] = field(default_factory=dict)  # of each read in `Precision.unwritten`
    assertions: dict[Node, list[Assertion]] = field(default_factory=dict)
    _deciders: dict[Block, list[Node]] = field(default_factory=dict)
    _pending: list[tuple[Slot, Node]] = field(default_factory=list)
    _needed: set[Node] = field(default_factory=set)  # for their results
    _local_stores: list[Node] = field(default_factory=list)

    def __post_init__(self) -> None:
        flow = self.kernel.flow
        self._deciders = flow.deciders.copy()
        if not self.precision.guesses:
            self.assertions = assertions_before(self.kernel)
        else:
            inexact = {node for node in flow.nodes if isinstance(node.effect, Compute) and not node.effect.exact}
            self.cut = set(filterfalse(self.approximation, inexact - self.kernel.of_thread_indices))
        roots = [node for node in flow.nodes if self._is_root(node)]
        for node in roots:
            self._keep(node)
        self.outlets = {read: self.kernel.outlets(read) for read in self.precision.unwritten}
        for node in set[Node]().union(*self.outlets.values()):
            self._keep(node)
        self.stains = Stains(self.kernel, self.precision.stained)
        for node in self.stains.nodes:
            (self._keep if is_in_warp(node) else self._keep_deciders)(node)
            self._pending += [(slot, node) for slot in self.stains.needed(node)]
        for block in flow.blocks:
            # Inside a wait, a trap only limits its length.
            waiting = block.loops and (
                block.loops[-1] in self.kernel.flag_waits.loops.values()
                or any(n in self.kernel.waits.spins for n in self._loop(block))
            )
            if block.branch and any(side.traps for side in block.successors) and not waiting and not block.traps:
                self._keep(block.branch)
        self._close()
        self._add_values()

    def approximation(self, node: Node) -> Callable[..., Value] | None:
        """Every try computes the floats that come from sizes, such as `fminf(n, 64)`. Those of data cost more."""
        if not (self.precision.guesses and isinstance(node.effect, Compute)) or node.effect.exact:
            return None
        is_wanted = self.precision.floats or node not in self.kernel.of_data
        return approximated(node.instruction.opcode) if is_wanted else None

    def _loop(self, block: Block) -> list[Node]:
        loop = block.loops[-1]
        return [] if loop.inner else [node for inner in loop.blocks for node in inner.nodes]

    def _is_root(self, node: Node) -> bool:
        kernel, effect = self.kernel, node.effect
        tracked = False
        for ref, _ in kernel.global_refs(node):
            origins = kernel.origins.of(ref)
            if (
                self.precision.all_global
                or not kernel.tracked.isdisjoint(origins)
                or {o.space for o in origins} == {"shared"}
            ):
                tracked = True
            elif kernel.origins.spaces(ref) == {"global"} and not isinstance(effect, MapReplace):
                self.untracked.add((node, ref))
        if not isinstance(effect, Access):
            return effect.synchronizes or isinstance(effect, SmallCopy | Trap)
        spaces = kernel.origins.spaces(effect.ref)
        is_interleaved = effect.order.scope and not spaces.isdisjoint(self.precision.flags)
        if is_interleaved and not (self.is_foreign(node) or self._only_accumulates(node, effect)):
            self.flags.add(node)
        if "local" in spaces and effect.writes:
            self._local_stores.append(node)
        return (
            tracked or effect.blocks or "shared" in spaces or node in kernel.flag_waits.loops
        ) and not node.block.traps

    def _only_accumulates(self, update: Node, access: Access) -> bool:
        """A try does not interleave updates that no strong read looks at. A workspace may hold sums beside flags."""
        origins = self.kernel.origins
        if not (self.precision.guesses and access.update and origins.spaces(access.ref) == {"global"}):
            return False
        reads = (node for node in self.kernel.global_flag_reads if node.is_float or not update.is_float)
        read = {o for node in reads for ref in refs_of(node.effect) for o in origins.of(ref)}
        return LOST not in read | origins.of(access.ref) and read.isdisjoint(origins.of(access.ref))

    @property
    def only_for_values(self) -> set[Node]:
        return {node for node, _ in self.untracked}

    @cached_property
    def behind_floats(self) -> set[Node]:
        """What reaches shared memory or synchronizes only if a comparison of floats says so."""
        kernel = self.kernel
        tests = (n for n in self.nodes if n.name == "setp" and n.instruction.opcode.endswith(("f32", "f64")))
        predicates = kernel.dependents(tests, self.nodes)
        decided = {node for node in self.nodes if node.guard in predicates}
        regions = (kernel.flow.region(node.block) for node in decided if node is node.block.branch)
        behind = decided.union(node for region in regions for block in region for node in block.nodes) & self.nodes
        return {node for node in behind if node.effect.synchronizes or kernel.touches_shared(node)}

    def needs_its_threads(self, node: Node) -> bool:
        """Whether it must be known which threads run it. A fence that only other CTAs rely on may be left out."""
        kernel, effect = self.kernel, node.effect
        if isinstance(effect, Fence) and not (effect.only or effect.to_async):
            return not kernel.is_alone or kernel.has_relaxed_barrier or bool(self.precision.flags)
        is_followed = node in self.precision.unrolled or node in self.precision.exact
        may_stay_open = node in kernel.among_chosen_lanes and not is_followed
        return effect.synchronizes and not (may_stay_open or self.waits_for_nobody(node))

    def waits_for_nobody(self, node: Node) -> bool:
        """Of a shuffle or a vote. One that nothing needs the result of is not worth a case for each set of exits."""
        if not isinstance(node.effect, Collective):
            return False
        is_unused = self.slots.isdisjoint(node.writes) and bool(node.block.loops)
        return node in self.kernel.among_active_lanes or (is_unused and node in self.kernel.among_live_lanes)

    def is_foreign(self, node: Node) -> bool:
        return node in self.kernel.foreign_reads or node in self.precision.foreign

    def _keep(self, node: Node) -> None:
        if node in self.nodes:
            return
        self.nodes.add(node)
        reads, effect = list(node.reads), node.effect
        if isinstance(effect, SmallCopy | BulkCopy):
            for ref in (effect.target, effect.source):
                if (node, ref) in self.untracked:
                    reads = self._target_only(effect) if isinstance(effect, SmallCopy) else _without(reads, ref.slot)
        elif type(effect) is Access and (node, effect.ref) in self.untracked and effect.writes and not effect.update:
            reads = []  # it is here only for its guard
        if self.precision.tensors and (isinstance(effect, BulkCopy) and effect.coordinates):
            reads += node.payload
        elif node in self.precision.coordinates:
            reads += node.payload[:1]
        reads += (assertion.predicate for assertion in self.assertions.get(node, ()))
        self._use(node, reads if node.guard is None else [*reads, node.guard])
        self._keep_deciders(node)

    def _keep_deciders(self, node: Node) -> None:
        if not node.block.traps:
            for branch in self._deciders.pop(node.block, ()):
                self._keep(branch)

    def _target_only(self, copy: SmallCopy) -> list[Slot]:
        """The source's size is still checked, unless it is a choice between constants that fit."""
        if copy.source_size is None:
            return [copy.target.slot]
        writers = self.kernel.flow.writers.get(copy.source_size, ())
        sizes = [
            self.kernel.origins.constant(slot) if n.name == "selp" or (n.name == "mov" and len(n.reads) == 1) else None
            for n in writers
            for slot in n.reads[:2]
        ]
        fits = sizes and all(size is not None and 0 <= size <= copy.size for size in sizes)
        return [copy.target.slot] if fits else [copy.target.slot, copy.source_size]

    def _use(self, node: Node, slots: list[Slot]) -> None:
        self.uses.setdefault(node, []).extend(slots)
        self._pending += [(slot, node) for slot in slots]

    def _close(self) -> None:
        while self._pending:
            slot, user = self._pending.pop()
            self.slots.add(slot)
            for node in self.kernel.flow.writers.get(slot, ()):
                if node in self._needed or not self.kernel.flow.reaches(node.block, user.block):
                    continue
                self._needed.add(node)
                if node in self.cut:
                    self._keep_deciders(node)
                    continue
                self._keep(node)
                if isinstance(node.effect, Collective | Barrier | Arrive):
                    self._use(node, list(node.payload))
                elif isinstance(node.effect, Access) and "local" in self.kernel.origins.spaces(node.effect.ref):
                    for store in self._local_stores:
                        self._keep(store)
                        self._use(store, list(store.payload))

    def _add_values(self) -> None:
        coarse = self.precision.stored if self.precision.patience == 1 else frozenset()
        for node in self.precision.stored - coarse:
            self._use(node, list(node.payload))
        while True:
            self._close()
            before = len(self.slots)
            accesses = [(node, node.effect) for node in self.flags if isinstance(node.effect, Access)]
            read = {(a.elements, i) for _, a in accesses for i, slot in enumerate(a.results) if slot in self.slots}
            for node, access in accesses:
                # A value that travels beside its flag decides nothing, so it stays out.
                alike = all(elements == access.elements for elements, _ in read) and not access.update
                self._use(node, [s for i, s in enumerate(access.values) if not alike or (access.elements, i) in read])
            self._close()
            if len(self.slots) == before:
                break
        for node in self.precision.compared | coarse:
            if not self.precision.floats:
                self._cut_floats(node, node in self.precision.compared - coarse)
            self._use(node, list(node.payload))
        self._close()
        self.cut &= self._needed

    def _cut_floats(self, store: Node, loops_too: bool) -> None:
        """Lanes agree on a float because they shuffled it; how each got its own input does not matter."""
        kernel, nearby = self.kernel, set(store.block.nodes)
        exchanges = [node for node in nearby if _AGREES.match(node.instruction.opcode)]
        received = {slot for node in exchanges for slot in node.writes}
        # A reduction starts afresh even if its inputs come from an earlier one, as a softmax's sum does.
        sent = (writer for node in exchanges for slot in node.inputs for writer in kernel.flow.writers.get(slot, ()))
        shuffled = kernel.users(exchanges, nearby) - {node for node in sent if received.isdisjoint(node.inputs)}
        sources = kernel.producers((slot, store) for slot in store.payload) - shuffled - self._needed
        computed = {node for node in sources if isinstance(node.effect, Compute)}
        self.cut |= kernel.users(filter(_is_not_computed, computed), computed)
        self.cut |= {node for node in sources - computed if loops_too and node.block.loops and node.payload}


def _is_not_computed(node: Node) -> bool:
    effect = node.effect
    return isinstance(effect, Compute) and (not effect.exact or (node.name == "setp" and not effect.compares))


def _without(slots: list[Slot], slot: Slot) -> list[Slot]:
    index = slots.index(slot)
    return slots[:index] + slots[index + 1 :]
