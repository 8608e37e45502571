"""What is known of a kernel before it runs: its graph, its waits, and how it uses global memory."""

from __future__ import annotations

import re
from collections.abc import Container, Hashable, Iterable, Iterator
from copy import copy
from functools import cache, cached_property

from fenceproof import graphs
from fenceproof.analyze.early_accesses import EARLY_ACCESS, watch_early_accesses
from fenceproof.analyze.flag_waits import FlagWaits, draws_tickets, find_flag_waits
from fenceproof.analyze.flow import Flow, Loop, Node
from fenceproof.analyze.invariants import hoist_invariants
from fenceproof.analyze.last_arrivals import Arrival, last_arrivals
from fenceproof.analyze.map_copies import copied_maps
from fenceproof.analyze.masks import among_active_lanes, among_live_lanes, exchanges
from fenceproof.analyze.origins import GRID_WORKSPACE, LOADED, LOST, Origin, Origins, param_key, refs_of
from fenceproof.analyze.owned_registers import watch_registers
from fenceproof.analyze.probes import Probes, drop_cached
from fenceproof.analyze.single_exits import join_exits_of_searches
from fenceproof.analyze.step_counts import count_steps
from fenceproof.analyze.taint import Taint
from fenceproof.analyze.waits import classify_waits
from fenceproof.analyze.warp_regions import last_warp_barriers
from fenceproof.isa.effects import (
    Access,
    Arrive,
    BarrierInit,
    BulkCopy,
    ClusterBarrier,
    Collective,
    Compute,
    Effect,
    Fence,
    LaunchWait,
    MapCopy,
    MapReplace,
    MatrixAccess,
    Ref,
    Scope,
    Slot,
    SmallCopy,
    TmemAccess,
    TmemCopy,
    TmemMma,
    Unit,
    Unknown,
    Wait,
    WaitGroup,
    WarpWait,
    Wgmma,
)
from fenceproof.launch.types import ANOTHER_GPU, Launch, ParamKey, TensorMap
from fenceproof.model import Model
from fenceproof.ptx.syntax import Function, Register

_BY_SIZE = re.compile(r"setp\.(?!eq|ne)\S+\.(?P<sign>[su])(32|64)")
_THREAD_INDEX = re.compile(r"%n?tid\.")
_COUNTING = ("add", "sub", "mov", "cvt", "mad")
_SCALING = ("mul", "mad", "mul24", "mad24", "shl", "shf")


class Kernel:
    def __init__(self, function: Function, launch: Launch, model: Model | None = None) -> None:
        self.function, self.launch = function, launch
        self.flow = Flow(function)
        join_exits_of_searches(self.flow)
        hoist_invariants(self.flow)
        count_steps(self.flow)
        self._kinds = {type(node.effect) for node in self.flow.nodes}
        self.origins = Origins(function, self.flow, launch)
        self.global_refs = self.origins.global_refs
        self._add_probes(model)
        self.taint = Taint(self.flow, self.origins, launch.block)
        self.waits = classify_waits(self.flow)
        self.is_alone = False  # its global flags may hold anything, so one CTA stands for any
        self.guarded = frozenset[Origin]()  # buffers that flags keep CTAs apart in
        self.trusted = frozenset[Origin]()  # unnamed buffers that are checked, if their plain stores do not collide
        self.outlets = cache(self._find_outlets)
        self._find_global_uses()

    def viewed(
        self, *, launch: Launch | None = None, alone: bool = False, guarded: Iterable[Origin] = (),
        trusted: Iterable[Origin] = (),
    ) -> Kernel:  # fmt: skip
        """The same graph, for another pass."""
        other = copy(self)
        drop_cached(other)
        other.launch, other.is_alone = launch or self.launch, alone
        other.guarded, other.trusted = frozenset(guarded), frozenset(trusted)
        other._find_global_uses()
        return other

    def _add_probes(self, model: Model | None) -> None:
        probes = Probes(self.flow)
        if self.has(Wgmma):
            watch_registers(probes)
        if self.has(LaunchWait):
            is_strict = model is not None and model.rulings[EARLY_ACCESS] == "error"
            watch_early_accesses(probes, self.origins, self.launch, is_strict)
        probes.insert()
        self._kinds = {type(node.effect) for node in self.flow.nodes}

    def has(self, *kinds: type[Effect]) -> bool:
        return not self._kinds.isdisjoint(kinds)

    @cached_property
    def copied_maps(self) -> dict[Hashable, TensorMap]:
        return copied_maps(self)

    @property
    def uses_unsized_memory(self) -> bool:
        """Whether some access may reach global memory that is neither a variable nor a buffer of the spec."""
        reached = {o for node in self.flow.nodes for ref, _ in self.global_refs(node) for o in self.origins.of(ref)}
        return any(origin.space in ("pointer", "loaded", "lost") for origin in reached - self.origins.named_buffers)

    def _find_global_uses(self) -> None:
        generic, bulk, weak, read, maps = (set[Origin]() for _ in range(5))
        self.written = set[Origin]()  # global memory that the kernel may change
        stored = {origin for origin in self.origins.stored if origin.space == "pointer"}
        self.pointers = self.origins.table_entries - self.launch.params.keys()
        for node in self.flow.nodes:
            for ref, writes in self.global_refs(node):
                origins = self.origins.of(ref)
                self.pointers |= {origin.name for origin in origins if isinstance(origin.name, tuple)}
                (bulk if isinstance(node.effect, BulkCopy) else generic).update(origins)
                maps.update(origins if isinstance(node.effect, MapCopy | MapReplace) else ())
                origins |= stored if LOST in origins else set()
                (self.written if writes else read).update(origins)
                weak.update(() if isinstance(node.effect, Access) and node.effect.order.scope else origins)
                read.update(origins if writes and node.writes else ())
            if isinstance(node.effect, MapReplace) and node.effect.field == "global_address":
                origins = self.origins.of(Ref(node.effect.value, 0, "global"))
                self.pointers |= {origin.name for origin in origins if isinstance(origin.name, tuple)}
        for descriptor in self._map_refs():
            self.pointers |= {o.name for o in self.origins.of(descriptor) if isinstance(o.name, tuple)}
            maps |= self.origins.of(descriptor) & self.written
        self.map_buffers = frozenset(origin.name for origin in maps)
        self.generic_data = generic - maps
        self.tracked = set(self.origins.named_buffers)
        self.tracked |= {Origin("global", v.name) for v in self.function.variables if v.space == "global"}
        self.tracked |= maps | (generic & bulk & self.written)
        if not {LOADED, LOST}.isdisjoint(generic | bulk):  # a pointer that it stores may come back
            self.tracked.update(*map(self.origins.of, self.origins.leaks))
        self.tracked |= {GRID_WORKSPACE} & generic
        self.updated = weak & read & self.written  # with a weak access among those that read and write it
        self.unchecked = self.updated - self.tracked
        if "global" in self.read_strongly:
            self.tracked |= self.updated  # the data that a flag or a ticket may be meant to guard
        self.tracked |= self.trusted
        if self.tracked:
            self.tracked.add(LOST)  # it may be one of those, passed through memory

    def _map_refs(self) -> Iterator[Ref]:
        for node in self.flow.nodes:
            if isinstance(copy := node.effect, BulkCopy) and copy.coordinates:
                descriptor = copy.source if copy.barrier else copy.target
                if "global" in self.origins.spaces(descriptor):
                    yield descriptor

    def reads_index(self, axis: int) -> bool:
        return any(f"%{name}.{'xyz'[axis]}" in self.flow.slots.holds for name in ("ctaid", "clusterid"))

    def may_write(self, ref: Ref) -> bool:
        """Whether the kernel may change the global memory that an operand points into."""
        origins = self.origins.of(ref)
        return bool(self.written) and (LOST in self.written | origins or not origins.isdisjoint(self.written))

    def is_filled(self, ref: Ref) -> bool:
        """Whether an operand may point where nothing outside the launch writes: the spec says what is there."""
        origins = self.origins.of(ref)
        given = (self.launch.params.get(o.name) for o in origins if isinstance(o.name, tuple))
        return (
            self.origins.spaces(ref) != {"global"}
            or GRID_WORKSPACE in origins
            or any(p and p.buffer and p.buffer.fill is not None for p in given)
        )

    def is_written_by(self, ref: Ref, writer: str) -> bool:
        return any(
            self.launch.written_by.get(o.name) == writer for o in self.origins.of(ref) if isinstance(o.name, tuple)
        )

    @cached_property
    def _used_strong_reads(self) -> dict[Node, Access]:
        accesses = ((node, node.effect) for node in self.flow.nodes if isinstance(node.effect, Access))
        return {
            node: access
            for node, access in accesses
            if access.order.scope and self._is_used(access)
            if not (self.is_alone and self.origins.spaces(access.ref) == {"global"})
        }

    @cached_property
    def global_flag_reads(self) -> list[Node]:
        return [node for node, read in self._used_strong_reads.items() if "global" in self.origins.spaces(read.ref)]

    @property
    def flag_buffers(self) -> set[Origin]:
        refs = (self._used_strong_reads[node].ref for node in self.global_flag_reads if node not in self.foreign_reads)
        return {origin for ref in refs for origin in self.origins.of(ref)} - self.origins.named_buffers

    @cached_property
    def peer_reads(self) -> set[Node]:
        """Strong reads of what other GPUs write too: the spec says so, or waits or signals use a table of pointers."""
        signals = self._strong_writes
        to_peers = [each for each in signals if each.order.system and self.origins.is_from_memory(each.ref)]
        signalled = {origin for each in signals if each not in to_peers for origin in self.origins.of(each.ref)}

        def is_left_to_peers(read: Access) -> bool:
            is_signalled = LOST in signalled or not signalled.isdisjoint(self.origins.of(read.ref))
            is_global = "shared" not in self.origins.spaces(read.ref)
            return bool(to_peers) and is_global and not (is_signalled or self.is_filled(read.ref))

        def is_shared_with_peers(node: Node, read: Access) -> bool:
            is_wait = read.order.system and node in self.flag_waits.loops
            from_table = is_wait and (self.origins.is_from_memory(read.ref) or is_left_to_peers(read))
            return from_table or read.multicast or self.is_written_by(read.ref, ANOTHER_GPU)

        return {node for node, read in self._used_strong_reads.items() if is_shared_with_peers(node, read)}

    @cached_property
    def foreign_reads(self) -> set[Node]:
        """Strong reads of what the host or another device writes. Each may give any value."""
        reads = self._used_strong_reads.items()
        return self.peer_reads | {n for n, read in reads if not (self.is_filled(read.ref) or self.may_write(read.ref))}

    @cached_property
    def settled_reads(self) -> set[Node]:
        """Those that are volatile only so that a compiler does not move them: no loop polls their memory."""
        once = (n for n in self.foreign_reads - self.peer_reads if not n.block.loops)
        polled = {origin for node in self.flag_waits.loops for origin in self.origins.of_operands(node)}
        return {
            n for n in once if self._used_strong_reads[n].volatile and polled.isdisjoint(self.origins.of_operands(n))
        }

    @cached_property
    def _strong_writes(self) -> list[Access]:
        accesses = (node.effect for node in self.flow.nodes if isinstance(node.effect, Access))
        return [access for access in accesses if access.writes and access.order.scope]

    def _strong_reads(self) -> Iterator[tuple[Node, Access]]:
        return (entry for entry in self._used_strong_reads.items() if entry[0] not in self.foreign_reads)

    def _is_used(self, access: Access) -> bool:
        return any(slot in self.flow.used for slot in access.results)

    @cached_property
    def flag_waits(self) -> FlagWaits:
        return find_flag_waits(self.flow, self.origins, self._used_strong_reads)

    @cached_property
    def work_tickets(self) -> set[Node]:
        """Atomics that count up a word of global memory, once for each piece of work."""
        counting = {
            node: self.origins.of(access.ref)
            for node, access in self._used_strong_reads.items()
            if node.instruction.opcode.endswith((".add.u32", ".add.s32", ".inc.u32")) and access.update
            if self.origins.spaces(access.ref) == {"global"} and (self.flow.constant(access.values[0]) or 0) > 0
        }
        counters = {origins for node, origins in counting.items() if draws_tickets(self.flow, self.origins, node)}
        return {node for node, origins in counting.items() if origins in counters}  # the first may precede the loop

    @cached_property
    def unsure_tickets(self) -> list[Node]:
        """Atomics that would be waits if they added 0."""
        reads = (
            node
            for node, access in self._used_strong_reads.items()
            if draws_tickets(self.flow, self.origins, node) and self.flow.constant(access.values[0]) is None
        )
        return [
            node
            for node in reads
            if not self.users([node]).isdisjoint(
                self.producers((slot, exit) for exit in node.block.loops[-1].exits for slot in exit.inputs)
            )
        ]

    @cached_property
    def spins(self) -> set[Node]:
        """Strong reads that a loop repeats until it likes what the launch has written."""
        return self.flag_waits.loops.keys() - self.foreign_reads

    @cached_property
    def lone_spins(self) -> set[Node]:
        """Those in which a warp that goes round once more than another waits for nothing else."""
        return {node for node in self.spins if not any(n.effect.blocks for n in self.flag_waits.loops[node].nodes)}

    @cached_property
    def signals(self) -> set[str]:
        """The spaces in which a strong read may tell a thread that it can go on."""
        fenced = any(isinstance(n.effect, Fence) and n.effect.order.acquire for n in self.flow.nodes)
        reads = [
            access
            for node, access in self._strong_reads()
            if (fenced and not self._is_shared_data(node, access)) or access.order.acquire or node in self.spins
        ]
        return {space for access in reads for space in self.origins.spaces(access.ref)} & {"shared", "global"}

    def _is_shared_data(self, node: Node, read: Access) -> bool:
        """A volatile read of a sum: its value is only computed with and stored."""
        if not (read.volatile and self.origins.spaces(read.ref) == {"shared"}):
            return False
        users = self.taint.users(node, False)
        values = {slot for user in (node, *users) for slot in user.writes}
        return all(isinstance(u.effect, Compute) or values.isdisjoint((*u.reads, u.guard)) for u in users)

    @cached_property
    def read_strongly(self) -> frozenset[str]:
        """The spaces in which a race may be ruled out by the values that strong reads can get."""
        written = {space for write in self._strong_writes for space in self.origins.spaces(write.ref)}
        is_signalled = "shared" in written | self.spun_on
        # With only weak writes, a read is ordered or it races. Kernels read their tensor-memory address so.
        spaces = {"global", "shared"} if is_signalled else {"global"}
        return frozenset(space for _, a in self._strong_reads() for space in self.origins.spaces(a.ref)) & spaces

    @cached_property
    def spun_on(self) -> frozenset[str]:
        refs = (node.effect.ref for node in self.spins if isinstance(node.effect, Access))
        return frozenset(space for ref in refs for space in self.origins.spaces(ref)) & {"shared", "global"}

    def may_time_out(self, wait: Node) -> bool:
        """Whether a clock can end its loop, and let the threads go on. In a concrete run, none ever does."""
        exits = (e for e in self.flag_waits.loops[wait].exits if not any(side.traps for side in e.block.successors))
        return any(isinstance(n.effect, Unknown) for n in self.producers((s, e) for e in exits for s in e.inputs))

    def is_followed_by_acquire(self, node: Node) -> bool:
        """Whether an acquiring fence comes before any other access or barrier, once the loop around `node` ends."""
        inside = self.flag_waits.loops[node].blocks
        pending = [after for block in inside for after in block.successors if after not in inside]
        for block in pending:
            for effect in (other.effect for other in block.nodes):
                if isinstance(effect, Fence) and effect.order.acquire and effect.order.scope > Scope.NONE:
                    return True
                if effect.synchronizes or isinstance(effect, Access):
                    break
            else:
                pending += [after for after in block.successors if after not in pending]
        return False

    def users(self, nodes: Iterable[Node], among: Container[Node] | None = None) -> set[Node]:
        """The nodes given, and those that compute their results from them."""
        found = list(nodes)
        seen = set(found)
        for node in found:
            for user in (user for slot in node.writes if slot for user in self.flow.readers.get(slot, ())):
                computes = user.payload or isinstance(user.effect, Compute)
                if (
                    computes
                    and user not in seen
                    and (among is None or user in among)
                    and self.flow.reaches(node.block, user.block)
                ):
                    seen.add(user)
                    found.append(user)
        return seen

    @cached_property
    def of_thread_indices(self) -> set[Node]:
        """The computations that depend on nothing but constants, the thread's index and the size of the block."""
        holds, found = self.flow.slots.holds, set[Node]()
        known = {slot for slot, held in enumerate(holds) if isinstance(held, int) or _THREAD_INDEX.match(str(held))}
        for node in self.flow.nodes:
            if isinstance(node.effect, Compute) and known.issuperset(node.inputs):
                found.add(node)
                known.update(slot for slot in node.writes if len(self.flow.writers.get(slot, ())) == 1)
        return found

    @cached_property
    def of_data(self) -> set[Node]:
        """What is computed from the contents of memory, as opposed to parameters and indices."""
        reads = (node for node in self.flow.nodes if node.writes and not isinstance(node.effect, Compute | Collective))
        return self.users(node for node in reads if not node.instruction.opcode.startswith("ld.param"))

    def loaded_parameters(self) -> Iterator[tuple[Node, Slot, ParamKey]]:
        """Each result of a load from a fixed place in the parameters."""
        for node in self.flow.nodes:
            if not (isinstance(read := node.effect, Access) and read.ref.space == "param"):
                continue
            if start := self.origins.constant(read.ref.slot):
                for index, slot in enumerate(read.results):
                    yield node, slot, param_key(start + read.ref.offset + index * read.element)

    @cached_property
    def unsigned_sizes(self) -> set[ParamKey]:
        """The parameters that are compared only as unsigned numbers. A negative one is huge."""

        def signs(slot: Slot) -> set[str]:
            tests = (_BY_SIZE.fullmatch(user.instruction.opcode) for user in self.flow.readers.get(slot, ()))
            return {test["sign"] for test in tests if test}

        return {key for _, slot, key in self.loaded_parameters() if signs(slot) == {"u"}}

    def touches_shared(self, node: Node) -> bool:
        return any("shared" in self.origins.spaces(ref) for ref in refs_of(node.effect))

    def dependents(self, nodes: Iterable[Node], among: Container[Node] | None = None) -> set[Slot]:
        return {slot for node in self.users(nodes, among) for slot in node.writes if slot}

    def producers(self, uses: Iterable[tuple[Slot, Node]], ends: Container[Node] = ()) -> set[Node]:
        """The nodes from whose results some operands are computed, up to those of `ends`."""
        pending, found = list(uses), set[Node]()
        for slot, user in pending:
            for node in self.flow.writers_before(slot, user):
                if node not in found:
                    found.add(node)
                    if isinstance(node.effect, (Compute, Collective)) and node not in ends:
                        pending += [(source, node) for source in node.inputs]
        return found

    def _cycles(self, nodes: Iterable[Node]) -> Iterator[tuple[set[Slot], list[Node]]]:
        """Slots that are computed from each other in a loop, and the instructions that do it."""
        computed = [n for n in nodes if n.block.loops and isinstance(n.effect, Compute | Unknown)]
        edges = ((a, b) for node in computed for a in node.inputs for b in node.writes if b)
        for cycle in graphs.strong_components(edges):
            writers = (n for slot in cycle for n in self.flow.writers.get(slot, ()) if n.block.loops)
            if steps := [n for n in writers if not cycle.isdisjoint(n.inputs)]:
                yield cycle, steps

    def cycles(self, nodes: Iterable[Node]) -> tuple[set[Slot], set[Slot], set[Slot]]:
        """The slots that a loop carries, those of them that it only ever adds to, and those that it flips."""
        carried, counters, toggles = set[Slot](), set[Slot](), set[Slot]()
        for cycle, steps in self._cycles(nodes):
            carried |= cycle
            adds = all(n.name in _COUNTING and n.guard not in cycle and not self.steps_both_ways(n) for n in steps)
            if adds and any(n.name != "mov" for n in steps):
                counters |= cycle
            if all(n.name in ("xor", "not", "mov") for n in steps):
                toggles |= cycle
        return carried, counters, toggles

    def steps_both_ways(self, node: Node) -> bool:
        """As a pointer does that goes on to the next stage, or else back to the first."""
        choices = (n for slot in node.reads for n in self.flow.writers.get(slot, ()) if n.name == "selp")
        steps = ([self.flow.constant(slot) or 0 for slot in choice.reads[:2]] for choice in choices)
        return node.name == "add" and any(a * b < 0 for a, b in steps)

    @cached_property
    def multiplied(self) -> set[Slot]:
        """The slots that a loop may multiply, so that a few iterations make them overflow."""

        def multiplies(node: Node, cycle: set[Slot]) -> bool:
            carried = [slot in cycle for slot in node.reads[:2]]
            return all(carried) if node.name == "add" else node.name in _SCALING and any(carried)

        found = (cycle for cycle, steps in self._cycles(self.flow.nodes) if any(multiplies(n, cycle) for n in steps))
        return set[Slot]().union(*found)

    def carriers_of_token(self, wait: Node) -> set[Node] | None:
        """The instructions that bring a token to a wait; None if it may pass through memory or arithmetic."""
        assert isinstance(wait.effect, Wait)
        pending, found = [wait.effect.parity], set[Node]()
        for slot in pending:
            for node in set(self.flow.writers.get(slot, ())) - found:
                found.add(node)
                if (
                    node.name in ("mov", "selp")
                    and len(node.writes) == 1
                    and len(node.reads) == 1 + 2 * (node.name == "selp")
                ):
                    pending += node.reads[:2]
                elif not isinstance(node.effect, Arrive):
                    return None
        return found

    @cached_property
    def token_slots(self) -> set[Slot]:
        waits = [node for node in self.flow.nodes if isinstance(node.effect, Wait) and node.effect.by_token]
        return {slot for wait in waits for node in self.carriers_of_token(wait) or () for slot in node.writes}

    def _reads_shared_data(self, branches: Iterable[Node]) -> bool:
        effects = (node.effect for node in self.producers((slot, test) for test in branches for slot in test.inputs))
        return any(
            isinstance(e, Access) and not e.order.scope and "shared" in self.origins.spaces(e.ref) for e in effects
        )

    @cached_property
    def traps_on_shared_data(self) -> bool:
        blocks = self.flow.blocks
        return self._reads_shared_data(
            b.branch for b in blocks if b.branch and any(side.traps for side in b.successors)
        )

    @cached_property
    def loops_on_shared_data(self) -> set[Loop]:
        """Those that plain reads of shared memory end, so that they may be waits."""
        loops = {loop for block in self.flow.blocks for loop in block.loops}
        return {loop for loop in loops if self._reads_shared_data(loop.exits)}

    @cached_property
    def reads_in_waits(self) -> set[Node]:
        """Loads that may decide whether a wait ends. An unknown in their place would let it end."""
        loops = {*self.flag_waits.loops.values(), *self.loops_on_shared_data}
        tests = {loop: self.producers((slot, exit) for exit in loop.exits for slot in exit.inputs) for loop in loops}
        return {node for loop in loops for node in tests[loop] & loop.nodes if isinstance(node.effect, Access)}

    @cached_property
    def searching_reads(self) -> set[Node]:
        """Loads of shared memory that get their address from such loads, and give others theirs."""
        effects = ((node, node.effect) for node in self.flow.nodes)
        loads = {
            n: e.ref
            for n, e in effects
            if type(e) is Access and not e.writes and "shared" in self.origins.spaces(e.ref)
        }
        deciding = self.producers((ref.slot, node) for node, ref in loads.items()).intersection(loads)
        decided = self.dependents(deciding)
        return {node for node in deciding if loads[node].slot in decided}

    @cached_property
    def signal_stores(self) -> frozenset[Node]:
        """Constants that go to a fixed word of shared memory. To follow them costs less than to find out if we must."""
        return frozenset(
            node
            for node in self.flow.nodes
            if type(store := node.effect) is Access
            and store.values
            and not store.update
            and store.ref.space.startswith("shared")
            if self.flow.constant(store.ref.slot, lambda symbol: 0) is not None and self.stores_constants(node)
        )

    def stores_to_shared(self, node: Node) -> bool:
        return isinstance(store := node.effect, Access) and store.writes and "shared" in self.origins.spaces(store.ref)

    def stores_constants(self, node: Node) -> bool:
        return all(self.flow.constant(slot) is not None for slot in node.payload)

    @cached_property
    def try_answers(self) -> set[Slot]:
        return self.dependents(self.waits.early)

    @cached_property
    def indexes_private_memory(self) -> bool:
        refs = (node.effect.ref for node in self.flow.nodes if isinstance(node.effect, Access))
        private = (ref for ref in refs if self.origins.spaces(ref) <= {"local", "const", "param"})
        return any(ref.space != "param" or self.flow.constant(ref.slot, lambda symbol: 0) is None for ref in private)

    @cached_property
    def workspace_indices(self) -> set[Node]:
        """Reads of `%smid` that choose a CTA's part of a checked buffer."""
        refs = ((ref, node) for node in self.flow.nodes for ref in refs_of(node.effect))
        sources = self.producers((ref.slot, node) for ref, node in refs if self.tracked & self.origins.of(ref) - {LOST})
        return {node for node in sources if Register("%smid") in node.instruction.operands}

    @cached_property
    def skips_copies_by_data(self) -> bool:
        """Whether a word of global memory can make a loop go round without its bulk copy."""
        for node in (node for node in self.flow.nodes if isinstance(node.effect, BulkCopy) and node.block.loops):
            loop = node.block.loops[-1]
            skips = loop.nodes.intersection(self.flow.deciders.get(node.block, ())).difference(loop.exits)
            sources = self.producers((slot, branch) for branch in skips for slot in branch.inputs)
            if any(map(self.global_refs, sources & loop.nodes)):
                return True
        return False

    @cached_property
    def has_ragged_copies(self) -> bool:
        copies = (node.effect for node in self.flow.nodes if isinstance(node.effect, BulkCopy))
        return any(copy.size and self.flow.constant(copy.size) is None for copy in copies)

    @cached_property
    def stores_matrices(self) -> bool:
        return any(node.name == "stmatrix" for node in self.flow.nodes)

    @cached_property
    def elections(self) -> list[Node]:
        return [node for node in self.flow.nodes if isinstance(node.effect, Collective) and node.effect.elects]

    @cached_property
    def invalidates_barriers(self) -> bool:
        return any(isinstance(node.effect, BarrierInit) and node.effect.count is None for node in self.flow.nodes)

    def _find_outlets(self, read: Node) -> set[Node]:
        """The instructions by which the value of a read may leave the CTA, or choose what does."""
        reached = self.taint.users(read, True, detours=True)
        found = {
            node
            for node in reached
            if isinstance(node.effect, TmemMma | TmemCopy | TmemAccess)
            or (isinstance(node.effect, BulkCopy) and node.effect.barrier is None)
            or (isinstance(node.effect, SmallCopy | BulkCopy) and not node.effect.source.space.startswith("shared"))
            or any(writes for _, writes in self.global_refs(node))
        }
        shared = [
            (node, node.effect) for node in reached if isinstance(node.effect, Access) and self.touches_shared(node)
        ]
        # A strong read that has come earlier in our schedule may see a strong write.
        strong = {node for node, access in shared if found and access.writes and access.order.scope}
        return found | strong | {node for node, access in shared if access.results and self.taint.steers(node)}

    def is_masked_unseen(self, read: Node) -> bool:
        """Whether it cannot be told which of its values are stored: the rows of a matrix, or those inside a tensor."""
        if isinstance(read.effect, MatrixAccess):
            return True
        return any(isinstance(node.effect, BulkCopy) and node.effect.coordinates for node in self.outlets(read))

    @cached_property
    def wgmma_feeders(self) -> set[Node]:
        """Loads whose results become the A operand of a `wgmma`, or its metadata."""
        return self.producers(
            (slot, n) for n in self.flow.nodes if isinstance(n.effect, Wgmma) for slot in n.effect.fed
        )

    @cached_property
    def has_sequential_fences(self) -> bool:
        return any(isinstance(node.effect, Fence) and node.effect.sequential for node in self.flow.nodes)

    @cached_property
    def has_relaxed(self) -> bool:
        """Whether a fence can matter, because some signal does not order memory by itself."""
        return self.has_relaxed_barrier or bool(self.read_strongly)

    @cached_property
    def has_relaxed_barrier(self) -> bool:
        for effect in (node.effect for node in self.flow.nodes):
            if isinstance(effect, Arrive | Wait) and not (effect.order.release or effect.order.acquire):
                if isinstance(effect, Wait) or effect.count is not None or effect.delivers is not None:
                    return True
            elif isinstance(effect, ClusterBarrier) and not effect.ordered:
                return True
        return False

    @cached_property
    def among_chosen_lanes(self) -> set[Node]:
        """Shuffles and votes whose members an earlier vote or `match` has chosen."""

        def is_chosen(node: Node, mask: Slot) -> bool:
            sources = self.producers([(mask, node)], ends=voted)
            return not voted.isdisjoint(sources)

        voted = {node for node in self.flow.nodes if node.name in ("vote.sync", "match")}
        return {node for node, mask in exchanges(self.flow) if is_chosen(node, mask)}

    @cached_property
    def last_warp_barriers(self) -> dict[Node, frozenset[Node | None]]:
        return last_warp_barriers(self.flow)

    @cached_property
    def last_arrivals(self) -> dict[Node, Arrival]:
        return last_arrivals(self.flow)

    @cached_property
    def among_active_lanes(self) -> set[Node]:
        return among_active_lanes(self.flow)

    @cached_property
    def among_live_lanes(self) -> set[Node]:
        return set() if self.flag_waits.loops else among_live_lanes(self.flow)

    @cached_property
    def oldest_groups(self) -> dict[Unit, int]:
        """For each unit, the age from which on every wait of the kernel completes a group."""
        oldest = dict.fromkeys(Unit, 1)
        for effect in (node.effect for node in self.flow.nodes):
            if isinstance(effect, WaitGroup | WarpWait):
                for unit in effect.units if isinstance(effect, WaitGroup) else (effect.unit,):
                    oldest[unit] = max(oldest[unit], effect.pending + 1)
        return oldest

    @cached_property
    def inner_waits(self) -> set[Node]:
        """Waits in a loop within a loop, where a loop that only waits does not count."""
        working = {
            loop
            for node in self.flow.nodes
            if node.effect.synchronizes and not isinstance(node.effect, Wait)
            for loop in node.block.loops
        }
        return {
            node
            for node in self.flow.nodes
            if isinstance(node.effect, Wait) and len(working.intersection(node.block.loops)) > 1
        }
