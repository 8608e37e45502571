"""Proves that an unnamed buffer which the kernel both reads and writes has no race, if its plain stores do not collide.

The kernel's own proof is run again with those accesses logged. A read of just the bytes that its own thread stores
needs no query. The pass has a small budget, and a buffer that it does not decide is named beside the verdict.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial, reduce
from itertools import chain, combinations_with_replacement, islice, product
from typing import NamedTuple, cast

from msgspec.structs import replace

from fenceproof.analyze import Kernel, build_program
from fenceproof.analyze.flow import Node
from fenceproof.analyze.origins import LOADED, LOST, Origin
from fenceproof.analyze.protocols import Protocols
from fenceproof.errors import Undecided
from fenceproof.isa.effects import Access, Compute, TryCancel
from fenceproof.launch.types import ParamKey
from fenceproof.machine.memory.trusted import statement_of
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import UnknownBox
from fenceproof.machine.state.inputs import GRID_IS_MODERATE, MODERATE_GRID, Inputs
from fenceproof.machine.state.notes import Logged
from fenceproof.prove.collisions import GRID_IS_FLAT, Comparison, merged_runs
from fenceproof.prove.driver import Driver
from fenceproof.prove.engine import Engine
from fenceproof.prove.likely_launches import Meeting
from fenceproof.prove.search import Limits, OutOfTime, Search
from fenceproof.prove.smtlib import IntegerScript
from fenceproof.terms import algebra as t
from fenceproof.terms.blur import opened
from fenceproof.terms.disjunctions import any_of
from fenceproof.terms.path import NoAnswer
from fenceproof.terms.rewrite import at_thread, members, substitute
from fenceproof.terms.term import Term, Value, is_approximate, is_varying, symbols_of

_ROUNDS, _STEPS, _WORK = 200, 300, 6000
_RESTARTS, _QUERIES, _QUERIES_OF_SEARCH = 4, 80, 200
_EFFORT = 60_000  # Z3's steps for one query
_PAIRS_FOR_MEETING, _MOST_MEETINGS, _GRID_SIZES = 3, 2, (MODERATE_GRID, 1024, 128, 3)
_IDLE = "the load at line {} races with the store at line {} only in threads that drop its value, which is harmless"

_Paths = tuple[tuple[Value, ...], ...]  # the conditions of each


class _Use(NamedTuple):
    entry: Logged
    node: Node
    pieces: frozenset[tuple[int, int]]
    paths: _Paths

    @property
    def is_plain_store(self) -> bool:
        return self.entry.writes and not self.entry.strength[0] and self.entry.instance is None


def _logged(kernel: Kernel, engine: Engine) -> Run | None:
    """A run that has followed every path."""
    driver, session = Driver(engine.precision), engine.solver.session
    last_query = session.questions + _QUERIES_OF_SEARCH
    limits = Limits(engine.deadline, _ROUNDS, _STEPS, True, lambda: session.questions > last_query, _WORK)
    for _ in range(_RESTARTS):
        with driver.attempt() as precision:
            inputs = Inputs(kernel, moderate=precision.input_bits)
            run = Run(build_program(kernel, precision), engine.model, inputs, engine.solver, boxes=engine.boxes.sizes)
            search = Search(run, limits)
            return run if not any(search.suspicions()) and search.complete else None
        if (driver.precision.unrolled, driver.precision.exact) != (precision.unrolled, precision.exact):
            break  # it would go iteration by iteration, or lane by lane
    return None


def _owns(store: _Use, read: _Use) -> bool:
    a, b = store.entry, read.entry
    same_threads = a.rank == b.rank and not b.lanes & ~a.lanes and a.guard in (1, b.guard)
    same_bytes = a.offset == b.offset and read.pieces <= store.pieces
    return store.is_plain_store and same_threads and same_bytes and {*a.conditions} <= {*b.conditions}


def _is_choice(condition: Value) -> bool:
    """Of a whole CTA. A loop is taken to end, so its laps choose nothing."""
    return not (is_varying(condition) or any(s.op == "local" and s.name[0] == "loop" for s in symbols_of([condition])))


def _only(is_kept: Callable[[Value], bool], paths: Iterable[Sequence[Value]]) -> _Paths:
    return tuple(dict.fromkeys(tuple(filter(is_kept, path)) for path in paths))


def _on_any(paths: _Paths) -> Value:
    return any_of(reduce(t.both, path, cast(Value, 1)) for path in paths)


class _Proof:
    def __init__(self, run: Run, engine: Engine) -> None:
        self.run, self.compare, self.session = run, Comparison(run), engine.solver.session
        self.last_barriers = cache(Protocols(run.kernel).last_barriers)
        self.is_impossible, self.queries, self.leads_to = cache(self._ask), 0, cache(self._leads_to)
        indices = () if run.launch.grid else (self.compare.cluster[0], self.compare.other[0])
        self.moderate = [t.less(t.scale(index, run.launch.cluster[0]), MODERATE_GRID) for index in indices]
        self.assumptions: dict[str, None] = {}
        # CTAs that the kernel cannot tell apart would make the same stores, which is assumed not to happen.
        draws_work = run.kernel.is_alone or run.kernel.read_strongly or run.kernel.has(TryCancel)
        self.in_line = [] if draws_work else self.compare.in_line

    def uses(self, buffer: Origin) -> list[_Use]:
        found: dict[tuple[Logged, Node], _Use] = {}
        for (entry, piece, node), paths in self.run.notes.loggers.items():
            if entry.memory.origin == buffer:
                known = found.get((entry, node)) or _Use(entry, node, frozenset(), ())
                choices = _only(_is_choice, [*known.paths, *paths])
                found[entry, node] = _Use(entry, node, known.pieces | {piece}, choices)
        return list(found.values())

    def _ask(self, conditions: tuple[Value, ...]) -> bool:
        self.queries += 1
        if 0 in conditions or self.queries > _QUERIES:
            return 0 in conditions
        script = IntegerScript(precise=True)
        claims = " ".join(script.truth(condition) for condition in conditions)
        text = "\n".join([*script.lines, f"(assert (and true {claims}))"])
        return self.session.check(text, effort=_EFFORT).status == "unsat"

    def _leads_to(self, read: _Paths, stores: _Paths, rival: _Paths, in_one_cta: bool) -> bool:
        """Whether a CTA that makes the read makes one of the stores too, wherever the rival access happens."""
        own = symbols_of(self.compare.cluster)

        def is_shared(condition: Value) -> bool:
            return in_one_cta or not any(symbol.op == "local" or symbol in own for symbol in symbols_of([condition]))

        rival = _only(is_shared, rival)
        if any(all(any({*store} <= {*path} for store in stores) for path in paths) for paths in (read, rival)):
            return True
        return self.is_impossible((_on_any(read), _on_any(rival), t.negate(_on_any(stores))))

    def _open_pairs(self, uses: list[_Use], across: bool) -> Iterator[tuple[_Use, _Use]]:
        """Those that neither the assumption nor a barrier keeps apart."""
        stores = {use: [store for store in uses if _owns(store, use)] for use in uses}
        owners = {use: {statement_of(store.node) for store in stores[use]} for use in uses}
        stored_on = {use: tuple(dict.fromkeys(path for store in stores[use] for path in store.paths)) for use in uses}
        for a, b in combinations_with_replacement(uses, 2):
            are_plain = a.entry.instance is b.entry.instance is None
            in_one_cta = not across and a.entry.rank == b.entry.rank
            if not (a.entry.writes or b.entry.writes):
                continue
            if in_one_cta and are_plain and self.last_barriers(a.node).isdisjoint(self.last_barriers(b.node)):
                continue
            are_owned = owners[a] & owners[b] if in_one_cta else owners[a] and owners[b]
            are_stored = (self.leads_to(x.paths, stored_on[x], y.paths, in_one_cta) for x, y in ((a, b), (b, a)))
            if not (are_plain and (a.is_plain_store or b.is_plain_store) and are_owned and all(are_stored)):
                yield a, b

    def _is_followed(self, buffer: Origin) -> bool:
        return self.run.notes.unchecked.isdisjoint(node for node, _ in Protocols(self.run.kernel).touching(buffer))

    def _never_meet(self, a: _Use, b: _Use, across: bool, also: Sequence[Value] = ()) -> bool:
        self.session.subject = "no other thread touches these bytes of global memory", b.node.instruction.line
        a_runs, b_runs = merged_runs(list(a.pieces)), merged_runs(list(b.pieces))
        conditions = self.compare.meeting(a.entry, a_runs, b.entry, b_runs, across)
        if not conditions or self.is_impossible((*conditions, *also)):
            return True
        if across and self.moderate and self.is_impossible((*conditions, *also, *self.moderate)):
            self.assumptions[GRID_IS_MODERATE] = None
            return True
        return False

    def _is_idle(self, read: _Use, store: _Use) -> bool:
        """Whether only the threads that store have a use for what they read, and those alone do not race."""
        if read.entry.writes or not store.is_plain_store:
            return False
        users = (user for user in self.run.kernel.taint.users(read.node, False) if not isinstance(user.effect, Compute))
        block, is_guarded = store.node.block, partial(self.run.program.runners.has_guard_of, store.node)
        if not all(isinstance(user.effect, Access) and user.block is block and is_guarded(user) for user in users):
            return False
        entries = {entry for entry, _, node in self.run.notes.loggers if node is store.node}
        storers = {thread for e in entries for thread in members(e.lanes) if at_thread(e.guard, thread) != 0}
        lanes = read.entry.lanes & sum(1 << thread for thread in storers)
        if not (lanes and self._never_meet(read._replace(entry=replace(read.entry, lanes=lanes)), store, False)):
            return False
        lines = read.node.instruction.line, store.node.instruction.line
        self.assumptions[_IDLE.format(*lines)] = None
        return True

    def has_no_race(self, buffer: Origin, across: bool) -> bool:
        return self._is_followed(buffer) and all(
            self._never_meet(a, b, across, self.in_line if across and (a.is_plain_store or b.is_plain_store) else ())
            or (not across and (self._is_idle(a, b) or self._is_idle(b, a)))
            for a, b in self._open_pairs(self.uses(buffer), across)
        )

    def private_reads(self, buffer: Origin) -> set[Node]:
        """Those that meet no write of another cluster. Stores may collide here: a protocol is there to let them."""
        uses = self.uses(buffer) if self._is_followed(buffer) else []
        writes = [use for use in uses if use.entry.writes]
        shared, flat = {use.node for use in writes}, self.compare.in_line if self.compare.is_flat else []
        for use in uses:
            if use.node not in shared and not all(self._never_meet(use, write, True, flat) for write in writes):
                shared.add(use.node)
        if (private := {use.node for use in uses} - shared) and flat:
            self.assumptions[GRID_IS_FLAT] = None
        return private

    def meetings(self, buffer: Origin, values: Mapping[ParamKey, int], with_reads: bool) -> Iterator[Meeting]:
        """Of two clusters at the same bytes, if some parameters have these values."""
        inputs, compare, uses = self.run.inputs, self.compare, self.uses(buffer)
        given, stores = inputs.binding(values), [use for use in uses if use.is_plain_store]
        reads = [use for use in uses if with_reads and not (use.entry.writes or use.entry.strength[0])]
        pairs = combinations_with_replacement(stores, 2), product(stores, reads)
        for a, b in chain.from_iterable(islice(each, _PAIRS_FOR_MEETING) for each in pairs):
            runs = merged_runs(list(a.pieces)), merged_runs(list(b.pieces))
            if not (conditions := compare.meeting(a.entry, runs[0], b.entry, runs[1], across=True)):
                continue
            conditions = [opened(substitute(p, given), lambda _: False) for p in (*conditions, *compare.in_line)]
            symbols = symbols_of(conditions) - symbols_of(memory.start for memory in inputs.memories.values())
            free = {field.key: field.value for field in inputs.fields.values() if symbols & symbols_of([field.value])}
            conditions += (t.both(t.less(0, value), t.less(value, MODERATE_GRID)) for value in free.values())
            places = inputs.cluster_counts, compare.cluster, compare.other
            if found := self._in_small_grid(conditions, [*chain(*places), *free.values()]):
                grid, one, other = ((found[x], found[y], found[z]) for x, y, z in places)
                chosen = tuple((key, found[value]) for key, value in free.items())
                on_data = any(symbol.op == "loaded" for symbol in symbols_of([a.entry.offset, b.entry.offset]))
                is_sure = not any(is_approximate(use.entry.offset) for use in (a, b))
                yield Meeting(grid, (min(one, other), max(one, other)), chosen, on_data, is_sure)

    def _in_small_grid(self, conditions: list[Value], wanted: list[Value]) -> Mapping[Value, int] | None:
        """And with the first cluster, if it can be one of the two: the others may wait for it."""
        run, found = self.run, None
        counts = {axis: count for axis, count in enumerate(run.inputs.cluster_counts) if isinstance(count, Term)}
        flat = [t.equal(count, 1) for axis, count in counts.items() if not run.kernel.reads_index(axis)]
        for first in ([t.equal(index) for index in self.compare.cluster], []):
            with suppress(NoAnswer):
                for most in _GRID_SIZES:
                    claims = [*conditions, *flat, *first, *(t.at_least(most, count) for count in counts.values())]
                    if not (example := run.solver.example(claims, wanted, precise=True, quick=True)):
                        break
                    found = example.values
            if found:
                break
        return found


class InPlace:
    def __init__(self, engine: Engine, buffers: set[Origin]) -> None:
        self._tally, self._followed, self._proof = engine.tally, buffers - {LOADED, LOST}, None
        kernel = engine.kernel
        kernel = kernel.viewed(alone=kernel.is_alone, guarded=kernel.guarded, trusted=self._followed)
        with suppress(Undecided, UnknownBox, OutOfTime):
            if self._followed and (run := _logged(kernel, engine)):
                self._proof = _Proof(run, engine)

    def private_reads(self, buffer: Origin) -> set[Node]:
        if not (self._proof and buffer in self._followed):
            return set()
        found = self._proof.private_reads(buffer)
        self._tally.assume(*self._proof.assumptions)
        return found

    def meetings(self, buffer: Origin, values: Mapping[ParamKey, int], with_reads: bool) -> list[Meeting]:
        """A few, which differ in more than their parameters."""
        found = self._proof.meetings(buffer, values, with_reads) if self._proof and buffer in self._followed else ()
        return list({meeting.clusters: meeting for meeting in found}.values())[:_MOST_MEETINGS]

    def undecided(self, buffers: set[Origin], guarded: Collection[Origin]) -> dict[Origin, bool]:
        """Each buffer that may have a race, with whether that can be one between CTAs."""
        left, proof = {buffer: buffer not in guarded for buffer in buffers}, self._proof
        for buffer in sorted(buffers & self._followed, key=str) if proof else ():
            assert proof
            left[buffer] = left[buffer] and not proof.has_no_race(buffer, across=True)
            if not left[buffer] and proof.has_no_race(buffer, across=False):
                del left[buffer]
            self._tally.assume(*proof.assumptions)
        return left
