"""The passes of the fast engine, in their order: one cluster's proof, and the checks of what lies beyond it."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path

from fenceproof.analyze import Kernel
from fenceproof.analyze.flow import Node
from fenceproof.analyze.origins import Origin
from fenceproof.analyze.protocols import Lapse, Protocols
from fenceproof.errors import Undecided
from fenceproof.isa.effects import Access, is_counted_barrier
from fenceproof.launch.shared import shared_layout
from fenceproof.launch.types import Launch
from fenceproof.model import Model
from fenceproof.prove.engine import Engine, is_small_grid
from fenceproof.prove.expected_bytes import with_expected_bytes
from fenceproof.prove.in_place import InPlace
from fenceproof.prove.landmarks import Landmark, Landmarks
from fenceproof.prove.large_grids import LargeGrids
from fenceproof.prove.outside_waits import check_outside_waits
from fenceproof.prove.search import OutOfTime
from fenceproof.prove.small_grids import Searched, SmallGrids
from fenceproof.prove.verdict import Tally
from fenceproof.ptx.syntax import Function, Module
from fenceproof.reductions import Reduction
from fenceproof.results import KernelResult, Reason
from fenceproof.smt import Z3Session
from fenceproof.terms.term import forget

_NO_DEADLINE = 3600.0
_DEEPEST_TERM = 20_000
_WHOLE_GRID_EFFORT, _LAST_EFFORT = 3000, 600  # steps and queries for running CTAs together with unknown inputs
_LONGEST_GRID = 8000  # instructions of all CTAs; with more, one CTA alone is tried first
_LEAST_SECONDS = 5.0
_SMALL_GRID = "give a small grid in the spec, to prove that one:\n[launch]\ngrid = [4, 1, 1]"


@contextmanager
def _room_to_search() -> Iterator[None]:
    """Terms nest deeply. And the search keeps millions of tuples but makes no cycles, so collecting only costs time."""
    depth, collects = sys.getrecursionlimit(), gc.isenabled()
    sys.setrecursionlimit(max(depth, _DEEPEST_TERM))
    gc.disable()
    try:
        yield
    finally:
        sys.setrecursionlimit(depth)
        if collects:
            gc.enable()


@contextmanager
def _giving_reasons(tally: Tally) -> Iterator[None]:
    try:
        yield
    except Undecided as error:
        tally.give_up(Reason(error.cause, error.line, error.remedy))
    except OutOfTime:
        tally.give_up(tally.effort.at_time_limit())
    except RecursionError:
        tally.give_up(Reason("an address or condition is computed by too long a chain of unknown values"))


@_room_to_search()
def verify_kernel(
    module: Module, kernel: Function, launch: Launch, model: Model, *, deadline: float | None = None,
    emit_smt: Path | None = None, confirm: bool = True, on_partial: Callable[[KernelResult], None] | None = None,
    without: frozenset[Reduction] = frozenset(),
) -> KernelResult:  # fmt: skip
    forget()
    deadline = deadline or time.monotonic() + _NO_DEADLINE
    tally = Tally(module, kernel, launch, model, Z3Session(deadline, emit_smt), confirm, on_partial)
    tally.exhaustive = not kernel.instructions
    if kernel.instructions:
        with _giving_reasons(tally):
            with tally.timing("skeleton"):
                passes = _Passes(Kernel(kernel, launch, model), tally, deadline, without)
            tally = passes.run()
    return tally.result()


class _Passes:
    def __init__(self, kernel: Kernel, tally: Tally, deadline: float, without: frozenset[Reduction]) -> None:
        self.kernel, self.first_tally, self.deadline, self.without = kernel, tally, deadline, without

    def run(self) -> Tally:
        self.kernel = kernel = with_expected_bytes(self.kernel, partial(self._engine, tally=self.first_tally))
        self.first_tally.start_over(kernel.launch)
        has_protocol = "global" in kernel.signals or ("global" in kernel.read_strongly and kernel.updated)
        engine = self._with_protocol() if has_protocol or kernel.peer_reads else self._without_protocol()
        return engine.tally

    def _engine(self, kernel: Kernel, budget: int = 0, tally: Tally | None = None) -> Engine:
        return Engine(kernel, tally or self.first_tally.fresh(), self.deadline, self.without, budget)

    def _prove(self, engine: Engine) -> None:
        tally, kernel = engine.tally, engine.kernel
        engine.decide()
        if tally.exhaustive and engine.leans_on_layout:
            aligned = shared_layout(kernel.function, kernel.launch.dynamic_shared, aligned=True)
            tally.start_over(replace(kernel.launch, shared=aligned))
            other = kernel.viewed(launch=tally.launch, alone=kernel.is_alone, guarded=kernel.guarded)
            self._engine(other, engine.budget, tally).decide()

    def _without_protocol(self) -> Engine:
        engine = self._engine(self.kernel)
        with _giving_reasons(tally := engine.tally):
            if grids := self.kernel.unchecked and SmallGrids(self.kernel, engine):
                with tally.timing("small grids"):
                    grids.search()
            if not tally.errors:
                self._prove(engine)
                self._check_outside(engine)
            if tally.is_proved and grids:
                with tally.timing("global memory"):
                    left = self._check_in_place(engine, InPlace(engine, engine.kernel.unchecked))
                if left:
                    with tally.timing("small grids"):
                        grids.search_further()
        return engine

    def _together(self, budget: int) -> Engine:
        """All the CTAs of a small grid, or three of a large one, with their flags in every order."""
        engine = self._engine(self.kernel, budget)
        with _giving_reasons(engine.tally):
            self._prove(engine)
            self._check_outside(engine)
        return engine

    def _with_protocol(self) -> Engine:
        is_small = is_small_grid(self.kernel.launch) and not self.kernel.peer_reads
        is_short = prod(self.kernel.launch.grid or ()) * len(self.kernel.flow.nodes) < _LONGEST_GRID
        first = self._together(_WHOLE_GRID_EFFORT) if is_small and is_short else None
        if first and (first.tally.errors or not first.tally.has_given_up):
            return first
        alone = self._alone()
        if alone.tally.errors or alone.tally.is_proved or time.monotonic() > self.deadline or self.kernel.peer_reads:
            return alone
        if first and not first.is_over_budget:
            return first
        if not is_small:  # it can then only find a fault, which is worth no more time than all else has taken
            now = time.monotonic()
            self.deadline = min(self.deadline, now + max(_LEAST_SECONDS, now - self.first_tally.started))
        last = self._together(0 if is_small else _LAST_EFFORT)
        if not is_small and last.precision.foreign - self.kernel.foreign_reads:
            return alone  # the CTAs that did not run may be the ones that end those waits
        return last if last.tally.errors or last.tally.is_proved else alone

    def _alone(self) -> Engine:
        """One cluster, whatever the others do to its flags."""
        kernel = self.kernel
        protocols = Protocols(kernel, self.first_tally.model)
        lapses = {buffer: protocols.lapse(buffer) for buffer in sorted(kernel.updated, key=str)}
        broken = {buffer: lapse for buffer, lapse in lapses.items() if lapse}
        related = {buffer for buffer, lapse in broken.items() if lapse.is_related}
        suspects = {node for buffer in related for node, _ in protocols.touching(buffer)}
        # One cluster cannot tell when others come to a named buffer, so the lapse stands for all collisions there.
        excused = related - kernel.unchecked
        engine = self._engine(kernel.viewed(alone=True, guarded=lapses.keys() - broken.keys() | excused))
        with _giving_reasons(tally := engine.tally):
            with tally.timing("small grids"):
                grids = SmallGrids(kernel, engine, suspects.__contains__)
                searched = grids.search()
                if not all(fault.fatal for fault in searched.others):  # a fence is missing, whatever the launch
                    grids.add_others()
            self._check_outside(engine, searched)
            if not tally.errors:
                engine.add_reserve = grids.add_others
                with _giving_reasons(tally):
                    self._prove(engine)
            with tally.timing("small grids"):
                unseen = self._search_further(engine, grids, suspects) if tally.is_proved else None
            for warning in searched.warnings:
                tally.warn(warning)
            if tally.is_proved:
                self._conclude_protocol(engine, grids, broken, protocols, unseen)
            elif not tally.errors:
                grids.add_others()
        return engine

    def _search_further(self, engine: Engine, grids: SmallGrids, suspects: set[Node]) -> Landmark | None:
        """The runs that only a proof needs. Gives a landmark that none has come to."""
        landmarks = Landmarks(grids.kernel, grids.terms, engine.solver)
        if grids.searched.is_cut_short:  # a slow machine must not prove more than a fast one
            grids.searched.is_cut_short = False
            grids.search(share=1.0)
        grids.search_further(1.0, landmarks.parting_values)
        return LargeGrids(self.kernel, engine, grids, suspects.__contains__).search(landmarks)

    def _conclude_protocol(
        self, engine: Engine, grids: SmallGrids, broken: dict[Origin, Lapse], protocols: Protocols,
        unseen: Landmark | None,
    ) -> None:  # fmt: skip
        tally, kernel, searched = engine.tally, self.kernel, grids.searched
        related = {buffer for buffer, lapse in broken.items() if lapse.is_related}
        with tally.timing("global memory"):
            in_place = InPlace(engine, engine.kernel.unchecked | related)
            # A CTA needs no acquire for its own part of a buffer.
            mended = {b for b in sorted(related, key=str) if not protocols.lapse(b, in_place.private_reads(b))}
            guarded, broken = engine.kernel.guarded | mended, {b: broken[b] for b in broken if b not in mended}
            left = self._check_in_place(engine, in_place, guarded)
        with tally.timing("small grids"):
            shared = sorted((related | guarded) - mended, key=str)
            met = [buffer for buffer in shared if _may_collide(grids, in_place, buffer, buffer in related)]
        open_across = guarded.union(met, (buffer for buffer, across in left.items() if across))
        # That proof assumes that stores do not collide, which a protocol is there to let them do.
        open_across |= {origin for node in searched.colliding for origin, _ in kernel.origins.buffers(node)}
        lapses = (lapse for buffer, lapse in broken.items() if buffer in open_across or not searched.widest)
        lapse = next((lapse for lapse in lapses if lapse.is_related), None)
        never_ended = searched.hung - searched.unanswered - (searched.ended if grids.roles.has_counts else set())
        if not tally.is_proved:
            return
        if lapse:
            flag = f" at line {lapse.flag.instruction.line}" if lapse.flag else ""
            doubt = f"this access {lapse.what}{flag}", lapse.access.instruction.line
        elif narrow := protocols.narrow_flag():
            doubt = "the scope of this flag does not hold the other CTAs", narrow.instruction.line
        elif searched.unconfirmed:
            ctas, fault = searched.unconfirmed[0]
            doubt = f"a run of {ctas} CTAs shows an unconfirmed {fault.kind}: {fault.message}", fault.sites[0].ptx_line
        elif never_ended:
            doubt = "in some launch, no order that was run ends this wait", _first_line(never_ended)
        elif untried := _untried(kernel, searched, tally):
            doubt = "no grid was run to this wait", _first_line(untried)
        elif searched.is_cut_short:
            raise OutOfTime
        elif unseen:
            count = unseen.clusters * kernel.launch.cluster[unseen.axis]
            doubt = f"the protocol changes here from {count} CTAs on, which were not run", unseen.node.instruction.line
        else:
            tally.assume(*_protocol_assumptions(guarded, kernel, searched))
            return
        cause = f"each CTA is proved alone, and no small grid shows a fault, but {doubt[0]}"
        tally.fall_short(Reason(cause, doubt[1], _SMALL_GRID))

    def _check_in_place(
        self, engine: Engine, in_place: InPlace, guarded: Collection[Origin] = ()
    ) -> dict[Origin, bool]:
        left = in_place.undecided(engine.kernel.unchecked, guarded)
        engine.tally.note_in_place(engine.kernel, left)
        return left

    def _check_outside(self, engine: Engine, searched: Searched | None = None) -> None:
        kernel = self.kernel
        silent = searched.unanswered - searched.ended if searched else set()
        wide = {node for node in silent if isinstance(node.effect, Access) and node.effect.order.system}
        if waits := (kernel.foreign_reads | engine.precision.foreign | wide) & kernel.flag_waits.loops.keys():
            with engine.tally.timing("other GPUs"):
                check_outside_waits(kernel, engine.solver, waits, engine.tally, self.deadline)


def _may_collide(grids: SmallGrids, in_place: InPlace, buffer: Origin, has_lapse: bool) -> bool:
    """Runs CTAs that share its bytes, however far apart they lie. Gives whether some may, after all that."""
    meetings = in_place.meetings(buffer, grids.likely_values(), with_reads=has_lapse)
    ended = [grids.search_meeting(meeting, has_lapse) for meeting in meetings]
    return not all(ended) or any(meeting.is_sure for meeting in meetings)


def _untried(kernel: Kernel, searched: Searched, tally: Tally) -> set[Node]:
    """The waits of a protocol to which no run came, although some launch does."""
    if searched.ended or (searched.has_waited and not searched.hung):
        return set()
    unreached = {(site.ptx_line, site.ptx_column) for site in tally.result().coverage.unreached}
    waits = kernel.spins - searched.hung
    return {wait for wait in waits if (wait.instruction.line, wait.instruction.column) not in unreached}


def _first_line(nodes: Iterable[Node]) -> int:
    return min(node.instruction.line for node in nodes)


def _what_was_run(searched: Searched) -> str:
    if not searched.ctas:
        return f"only some orders of up to {searched.widest} CTAs were run" if searched.widest else "no grid was run"
    every = f"every order was tried only in grids of {' and '.join(map(str, sorted(searched.ctas)))} CTAs"
    return every + f", and one order with {searched.widest} CTAs" * (searched.widest > max(searched.ctas))


def _protocol_assumptions(guarded: frozenset[Origin], kernel: Kernel, searched: Searched) -> Iterator[str]:
    tried = _what_was_run(searched)
    if guarded:
        names = ", ".join(kernel.origins.labels(guarded))
        yield (
            f"the values of the flags admit CTAs to {names} one after another. Releases and acquires are checked for "
            f"any grid, but {tried}"
        )
        if any(is_counted_barrier(node.effect) for node in kernel.flow.nodes):
            yield "where no run shows it, a barrier with a count joins the threads that share a flag"
    for wait in sorted(kernel.foreign_reads | searched.unanswered, key=lambda node: node.instruction.line):
        if wait in kernel.flag_waits.loops and wait not in searched.ended:
            yield f"something outside the CTAs that were run ends the wait at line {wait.instruction.line}"
    for wait in sorted(filter(kernel.may_time_out, kernel.spins), key=lambda node: node.instruction.line):
        yield f"the wait at line {wait.instruction.line} does not give up by the clock"
    if kernel.spins:
        yield f"the CTAs that wait for each other run at the same time, and their waits end: {tried}"
