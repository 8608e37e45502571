"""One proof: induction first, a bounded search if that fails, and a concrete run behind every finding."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import islice, product
from math import inf, prod

from fenceproof.analyze import Kernel, Precision, build_program
from fenceproof.analyze.flow import Node
from fenceproof.errors import Undecided
from fenceproof.isa.effects import BulkCopy, Wait
from fenceproof.launch.samples import Sample
from fenceproof.launch.types import Launch
from fenceproof.machine.memory.tensormaps import check_updates_in_place
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import StartOver, TooCoarse, UnknownBox
from fenceproof.machine.state.inputs import Inputs
from fenceproof.prove.blame import (
    Doubts,
    for_failed_search,
    for_open_claims,
    for_slow_search,
    is_of_sizes,
    may_end_stores,
)
from fenceproof.prove.boxes import Boxes, Surveyor, cannot_infer
from fenceproof.prove.collisions import collisions
from fenceproof.prove.divisions import DividingSolver
from fenceproof.prove.driver import Driver
from fenceproof.prove.foreign_waits import with_foreign_waits_last
from fenceproof.prove.reproduce import Reproduced, reproduce
from fenceproof.prove.sampling import Sampler
from fenceproof.prove.scouting import scout
from fenceproof.prove.search import Limits, OutOfTime, Search, Suspicion
from fenceproof.prove.small_inputs import overflowing_lengths
from fenceproof.prove.tries import Tries
from fenceproof.prove.verdict import Tally
from fenceproof.ptx.syntax import Dim3
from fenceproof.reductions import Reduction
from fenceproof.results import Reason
from fenceproof.terms.facts import Contradiction
from fenceproof.terms.path import NoAnswer
from fenceproof.terms.term import Value, is_approximate, is_data, symbols_of, terms_made

_INDUCTION = (6000, 60_000)  # rounds on a path, and steps in all
_INDUCTION_SHARE = 0.95  # of the time; the rest is for a bounded search
_SURVEY_SHARE = 0.4  # of the time left; a proof would need the rest, and the user can give the box
_BOUNDS = ((4, 2000), (16, 4000), (64, 6000), (256, 8000))
_FIRST_TILES = (3, 40)  # of the search that follows tensor stores into global memory
_BEYOND_RANGES, _LOAD_BEYOND_RANGES = (3, 60), 250
WHOLE_GRID, _PART_OF_GRID = 6, 3  # clusters that are run together for a flag protocol
_MOST_DOUBTS = _MOST_SURVEYS = 3
_QUICK_PROOF, _COST_OF_RESTART = 300, 20  # steps and queries; a proof that takes fewer is not held up by tries
_TRIES_IN_A_STEP = 3  # their work, while a proof goes well
_WITHOUT_DATA = 4  # times as long may a proof take before random tries, if only their sizes can differ
_WORK_FOR_VALUES = 2500  # of random tries after a proof; each kind of data gets its turn in a small kernel
_SLOW_PROOF, _TERMS_IN_A_STEP, _SOLVER_STEPS_IN_A_STEP = 1000, 200, 4000
_EFFORT_FOR_MORE_ERRORS, _STEPS_TO_CLOSE = 700, 1500
_STEPS_WITHOUT_RINGS = 800
_HANGS = ("deadlock", "divergence", "arrival-mismatch", "tx-mismatch", "phase-race")
_UNFINISHED = Reason("the search for further faults did not come to an end")


class _StaysOpen(Exception):
    """The search has had its share, or that for a proof of the open obligations has."""


def is_small_grid(launch: Launch) -> bool:
    return launch.grid is not None and prod(launch.grid) <= WHOLE_GRID * prod(launch.cluster)


def _has_rings(run: Run) -> bool:
    """Those of a single loop are cheaper to enumerate than to find, unless several loops follow each other."""
    return run.kernel.has(Wait) and bool(run.program.nested or run.program.irregular or run.precision.scouted)


class Engine:
    """With a `budget`, it gives up after so many steps and queries."""

    def __init__(
        self, kernel: Kernel, tally: Tally, deadline: float, without: frozenset[Reduction], budget: int = 0
    ) -> None:
        self.kernel, self.launch, self.model, self.tally = kernel, kernel.launch, tally.model, tally
        self.deadline, self.budget, self.is_over_budget = deadline, budget, False
        self.solver = DividingSolver(tally.session)
        self._driver = Driver(Precision.least(self.kernel, without))
        self.boxes, self.surveyor, self._surveys = Boxes(), Surveyor(self.kernel), 0
        self._build = cache(partial(build_program, self.kernel))
        self._series: dict[bool, Iterator[None]] = {}  # of the tries that are left, by `at_random`
        if Reduction.TRIES not in without:
            self._series = {at_random: self._tried(at_random) for at_random in (False, True)}
        self._steps = self._steps_with_error = self._last_step = self._watches = self._spent_at_error = 0
        self._attempt_began = self._next_review = 0
        self.doubts = Doubts()
        self._last_doubt: list[Reason] = []  # of an earlier attempt. It is why the later ones are so slow.
        self.leans_on_layout = False
        self.add_reserve: Callable[[], None] = lambda: None  # the faults that an earlier pass has met count as tries

    @property
    def precision(self) -> Precision:
        return self._driver.precision

    @cached_property
    def tries(self) -> Tries:
        def new_run(precision: Precision, sample: Sample, strengthened: bool) -> Run:
            inputs = Inputs(self.kernel, *self._grid(precision)[:2], sample=sample)
            return Run(
                self._build(precision.concrete(self.kernel)),
                self.model,
                inputs,
                self.solver,
                True,
                strengthened,
                self.boxes.sizes,
            )

        return Tries(Sampler(self.kernel, self.solver), self.precision, new_run, self.deadline, self._has_seen_enough)

    def decide(self) -> None:
        self._steps -= self._effort  # what earlier passes have spent does not count
        self._watches -= self._load
        while not self.tally.stopped:
            if not self._has_launch():
                which = "launch of moderate sizes" if self.precision.moderate else "launch"
                cause = f"no {which} satisfies the spec, so a proof would say nothing"
                raise Undecided(cause, remedy="check the ranges and `assume`")
            try:
                with self._driver.attempt():
                    self._attempt()
                    if self.tally.unconfirmed:
                        self._try(at_random=True)
                    return
                self._steps += _COST_OF_RESTART
            except _StaysOpen:
                self.tally.has_given_up = self.is_over_budget
                return
            except UnknownBox as unknown:
                self.infer_boxes(unknown)
            except Undecided:
                self._try(at_random=True)
                raise

    def infer_boxes(self, unknown: UnknownBox) -> None:
        with self.tally.timing("boxes"):
            while unknown.key not in self.boxes.sizes:
                self._surveys += 1
                if self._surveys > _MOST_SURVEYS:
                    raise cannot_infer(unknown.key, unknown.line) from None
                if self._surveys == 1:
                    self.surveyor.follow_tries(self.tries)
                else:
                    try:
                        self._survey_paths(_SURVEY_SHARE * (self.deadline - time.monotonic()))
                    except OutOfTime:
                        raise cannot_infer(unknown.key, unknown.line) from None
                self.boxes = self.surveyor.solve()
        expected = self.surveyor.survey.parameters.values()
        self.tally.note_boxes({key: size for key, size in self.boxes.sizes.items() if key not in expected})

    def _survey_paths(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            with self._driver.attempt() as precision:
                return self.surveyor.follow_paths(self._run(precision), deadline, self.tally.effort)

    def _try(self, at_random: bool = False, work: float = inf) -> None:
        """Goes on with the plausible launches, and `at_random` with some more, until they have had so much `work`."""
        self.add_reserve()
        for is_random in (False, True)[: 1 + at_random]:
            while is_random in self._series and self.tries.spent < work:
                series = self._series.pop(is_random)  # its solver may ask for tries too
                with self.tally.timing("tries"):
                    for _ in islice(series, 1):
                        self._series[is_random] = series
                work = inf if self.tally.errors else work

    def _tried(self, at_random: bool) -> Iterator[None]:
        if at_random and self.tally.errors:
            return
        is_described = False
        for run, found in self.tries.faults(self.infer_boxes, at_random):
            for fault in found:
                # Its data may be some that the spec accepts never to occur.
                is_accepted = self.launch.excuses(fault.finding.kind, fault.node.instruction)
                if not (is_accepted or self._rests_on_guessed_box(run, fault)):
                    self.tally.add(fault, self.deadline, guessed=True)
            if self.tally.errors and (found or not is_described):
                self.tally.describe(run, None)
                is_described = True
            if self._has_seen_enough():
                return
            yield

    def _has_seen_enough(self) -> bool:
        """Asked at each step. The first error settles the verdict, so more are worth only a short search."""
        if not self.tally.errors:
            return False
        if Reduction.BRIEF_SEARCH in self.precision.without:
            return self.tally.stopped
        self._steps_with_error += 1
        spent = self._steps_with_error + self.solver.session.questions + self._load
        self._spent_at_error = self._spent_at_error or spent
        return self.tally.stopped or spent - self._spent_at_error > _EFFORT_FOR_MORE_ERRORS

    @property
    def _effort(self) -> int:
        return self._steps + self.solver.session.questions + terms_made() // _TERMS_IN_A_STEP

    @property
    def _load(self) -> int:
        """Work within steps and queries, in about the same unit as `_effort`."""
        return self._watches + self.solver.session.steps // _SOLVER_STEPS_IN_A_STEP

    def _on_step(self) -> bool:
        """Whether to stop."""
        self._steps += 1
        self._on_work()
        return self._has_seen_enough()

    def _on_hard_question(self) -> bool:
        """Such a proof is not quick either. Whether the question still matters after the tries."""
        self._try()
        return not self.tally.stopped

    def _on_work_of(self, run: Run) -> None:
        """Once the open claims have been listed, only the last run that may close them is worth its end."""
        is_slow = self._effort + self._load > self._attempt_began + _QUICK_PROOF
        if run.notes.open and not run.precision.unblurred and (self._last_step or (is_slow and is_of_sizes(run))):
            raise TooCoarse(for_open_claims(run, self.solver.has_lemmas))
        if run.notes.open and (shorter := overflowing_lengths(run)):
            raise TooCoarse(shorter)
        if self._effort + self._load > self._next_review:
            self._next_review += _SLOW_PROOF
            if less := for_slow_search(run):
                raise TooCoarse(less)
        is_long = self._effort > self._attempt_began + _STEPS_WITHOUT_RINGS
        if is_long and run.kernel.has(Wait) and not (run.precision.flags or _has_rings(run)):
            raise TooCoarse(Precision(scouted=True))
        if self._last_step and not (run.notes.open or run.precision.exact or run.precision.by_value or self.doubts):
            self._last_step = self._effort + self._load + _STEPS_TO_CLOSE  # it is no longer than the one before
        self._on_work()

    def _on_work(self) -> None:
        self._watches += 1
        self.tally.publish_bottleneck(self.deadline)
        if (spent := self._effort + self._load) > _QUICK_PROOF:
            at_random = self._effort > _SLOW_PROOF * (1 if self.tries.read_data else _WITHOUT_DATA)
            self._try(at_random, _TRIES_IN_A_STEP * spent)
            if not self.tally.errors and (lessons := self.tries.new_lessons(self.precision)):
                raise TooCoarse(lessons)
        if 0 < self._last_step < self._effort + self._load:
            raise _StaysOpen
        if 0 < self.budget < self._effort and not self.tally.errors:
            self.is_over_budget = True
            raise _StaysOpen

    def _rests_on_guessed_box(self, run: Run, found: Reproduced) -> bool:
        finding, guessed = found.finding, self.boxes.guessed
        at_copy = any(run.notes.inferred.get(site.ptx_line) in guessed for site in finding.sites)
        is_about_bytes = finding.kind in ("uninitialized", "tx-mismatch")
        may_be_padded = finding.kind == "uninitialized" and "f8f6f4" in found.node.instruction.opcode
        if is_about_bytes and any(may_be_padded or key in guessed for key in run.notes.inferred.values()):
            return True
        return at_copy and not finding.rule.startswith("init-unfenced")

    def _has_launch(self) -> bool:
        try:
            conditions = Inputs(self.kernel, moderate=self.precision.input_bits).launch_facts().conditions()
            return not self.launch.relations or self.solver.example(conditions, precise=True) is not None
        except Contradiction:
            return False
        except NoAnswer:
            return True

    def _grid(self, precision: Precision | None = None) -> tuple[dict[Hashable, int], tuple[Dim3, ...], bool]:
        """For a flag protocol: the pinned size of the grid, the clusters that run, and whether that is all."""
        if "global" not in (self.precision if precision is None else precision).flags:
            return {}, (), True
        launch = self.launch
        counts = (
            [n // size for n, size in zip(launch.grid, launch.cluster, strict=True)]
            if launch.grid
            else [_PART_OF_GRID, 1, 1]
        )
        whole = prod(counts) <= WHOLE_GRID
        indices = islice(
            product(*(range(min(n, WHOLE_GRID)) for n in reversed(counts))), WHOLE_GRID if whole else _PART_OF_GRID
        )
        return {("clusters", axis): n for axis, n in enumerate(counts)}, tuple((x, y, z) for z, y, x in indices), whole

    def _run(self, precision: Precision) -> Run:
        pinned, clusters, _ = self._grid()
        with self.tally.timing("skeleton"):
            program = self._build(precision)
        return Run(
            program,
            self.model,
            Inputs(self.kernel, pinned, clusters, precision.input_bits),
            self.solver,
            boxes=self.boxes.sizes,
        )

    def _attempt(self) -> None:
        self._last_doubt = self.doubts.reasons[:1] or self._last_doubt
        tally, self.doubts.reasons = self.tally, []
        self._attempt_began = self._effort + self._load
        self._next_review = self._attempt_began + _SLOW_PROOF
        tally.forget_bound()
        tally.effort.obstacle = None
        now = time.monotonic()
        run = self._run(self.precision)
        deadline = now + _INDUCTION_SHARE * (self.deadline - now)
        self.solver.is_worth_more = self._on_hard_question
        try:
            on_work = partial(self._on_work_of, run)
            limits = Limits(deadline, *_INDUCTION, True, self._on_step, on_work=on_work, effort=tally.effort)
            search = self._search(run, limits)
        except OutOfTime:
            search, self.doubts.reasons = None, [tally.effort.at_time_limit()]
        finally:
            self.solver.is_worth_more = lambda: True
        if not (tally.stopped and search and search.exhausted):
            tally.describe(run, search)
        if tally.stopped:
            return
        if search and run.notes.open and (search.complete or self.doubts or search.undecided):
            is_last_resort = not (run.blame.wishes or run.blame.has_forgotten_numbers)
            if is_last_resort:
                self._try(at_random=True)
            if search.complete and not (self.doubts or self._last_step or run.notes.limits or self._grid()[1]):
                tally.hold_open(run)
                self._last_step = self._effort + self._load + _STEPS_TO_CLOSE if is_last_resort else 0
            raise TooCoarse(for_open_claims(run, self.solver.has_lemmas))
        if search and search.complete and not self.doubts:
            self._check_first_tiles()
            self._conclude(run, search)
            return
        self._try(at_random=self.doubts.of_data and not run.blame.has_blurred)
        if self._has_seen_enough():
            tally.reasons.append(_UNFINISHED)
            return
        if search and (more := for_failed_search(search, self.doubts)):
            raise TooCoarse(more)
        if search and (real := [error for error, generalized in search.undecided if not generalized]):
            raise real[0]
        if tally.errors:
            tally.reasons.append(_UNFINISHED)
            return
        why = [
            *(() if search else self._last_doubt),
            *self.doubts.reasons[:1],
            *(Reason(e.cause, e.line, e.remedy) for e, _ in (search.undecided[:1] if search else ())),
        ]
        self._search_bounded(
            why or [Reason("the induction found no fixed point for this loop", search.cut_at if search else None)]
        )

    def _conclude(self, run: Run, search: Search) -> None:
        check_updates_in_place(run)
        if self.precision.short_loops:
            self._try()  # an assumption is no excuse for a fault that a plausible launch shows
        if any(rule == "maybe-same-value-writes" for rule, _ in run.notes.warnings):
            self._try()  # nor is a warning, if some data make those values differ
            self._try(at_random=True, work=self.tries.spent + _WORK_FOR_VALUES)
        beyond = self._look_beyond_ranges() if self.precision.moderate else ()
        self.leans_on_layout = run.notes.leans_on_layout
        self.tally.describe(run, search, beyond)
        self.tally.conclude(run, self._grid()[1], self._grid()[2])

    def _look_beyond_ranges(self) -> set[Node]:
        """A proof may keep to moderate inputs only if no fault is found without them. Gives what those reach."""
        run = self._run(replace(self.precision, moderate=frozenset()))
        run.keeps_to_small_inputs = False
        last = self._load + _LOAD_BEYOND_RANGES
        with suppress(TooCoarse, UnknownBox):
            self._search(run, Limits(self.deadline, *_BEYOND_RANGES, on_step=lambda: self._load > last))
        return run.notes.visited

    def _search_bounded(self, why: list[Reason]) -> None:
        tally = self.tally
        tally.reasons += why
        for rounds, steps in _BOUNDS:
            self.doubts.reasons = []
            search = self._search(run := self._run(self.precision), Limits(self.deadline, rounds, steps))
            if tally.stopped or search.exhausted or search.undecided or self.doubts:
                tally.reasons += [doubt for doubt in self.doubts.reasons[:1] if doubt not in why]
                return
            if run.notes.open:
                raise TooCoarse(for_open_claims(run, self.solver.has_lemmas))
            if search.complete:
                tally.reasons.clear()
                self._conclude(run, search)
                return
            tally.bound(Reason(f"no violation in the first {rounds} loop iterations", search.cut_at))

    def _check_first_tiles(self) -> None:
        """Looks for tensor stores that collide or leave their tensor. The proof only assumes that none does."""
        stores = any(
            isinstance(n.effect, BulkCopy) and n.effect.coordinates and not n.effect.barrier
            for n in self.kernel.flow.nodes
        )
        if stores and not self.precision.tensors and any(given.shape for given in self.launch.tensor_maps.values()):
            try:
                self._search(self._run(replace(self.precision, tensors=True)), Limits(self.deadline, *_FIRST_TILES))
            except (TooCoarse, OutOfTime):
                return

    def _search(self, run: Run, limits: Limits) -> Search:
        run.notes.reported |= self.tally.explained
        with self.tally.timing("search"):
            scouts = limits.induction and _has_rings(run) and not run.precision.flags
            scouted = scout(run, limits) if scouts else None
            while True:
                search = Search(run, limits, self._grid()[2], scouted)
                with suppress(StartOver):
                    for suspicion in with_foreign_waits_last(run, search.suspicions()):
                        if suspicion is not None:
                            self._examine(search, suspicion)
                        elif self._last_step and search.finishes and not (run.notes.open or self.doubts):
                            self._last_step = self._effort + self._load + _STEPS_TO_CLOSE  # a case has closed
                        is_refined = (
                            limits.induction
                            and (self.doubts or search.undecided)
                            and for_failed_search(search, self.doubts)
                        )
                        if self.tally.stopped or is_refined or len(self.doubts.reasons) >= _MOST_DOUBTS:
                            return search
                    break
        if run.notes.log and not self.doubts:
            with self.tally.timing("global memory"):
                self._check_log(run, search.induction.widened)
        return search

    def _examine(self, search: Search, suspicion: Suspicion) -> None:
        run, violation, signals = search.run, suspicion.violation, self.kernel.read_strongly
        if (violation.kind, violation.events[0].node) in self.tally.explained:
            return
        free = (not field.in_spec and field.key not in self.kernel.pointers for field in run.inputs.fields.values())
        if any(free) or self.kernel.foreign_reads:  # a witness's run forks on each word that comes from outside
            self._try(
                at_random=any(map(is_data, suspicion.state.facts.conditions()))
            )  # the least value of a free parameter is seldom one that a launch has
            if self.tally.stopped or (violation.kind, violation.events[0].node) in self.tally.explained:
                return
        guessed = any(symbol.op in ("local", "opaque") for symbol in symbols_of(suspicion.state.facts.conditions()))
        if guessed and self.kernel.work_tickets and not self.precision.small_tickets:
            raise TooCoarse(Precision(small_tickets=True))
        if (guessed or (violation.kind == "data-race" and self.kernel.signals)) and not signals <= self.precision.flags:
            raise TooCoarse(Precision(flags=signals))
        sequential = self.kernel.has_sequential_fences
        if violation.kind == "data-race" and self.precision.flags and sequential and not self.precision.ordered_fences:
            raise TooCoarse(Precision(ordered_fences=True))
        if suspicion.fatal and any(map(is_data, suspicion.state.facts.conditions())):
            self._try()  # the least data skip the most code, and this fault would hide those that lie there
            if self.tally.stopped:
                return
        is_widened = search.induction.widened and not run.precision.congruent
        in_doubt = search.limits.induction and (run.blame.has_blurred or is_widened or may_end_stores(run))
        if not self._reproduce(run, suspicion.state.facts.conditions(), run.inputs.clusters, suspicion.fatal, in_doubt):
            self.doubts.of_data = any(map(is_approximate, suspicion.state.facts.conditions()))
            if violation.reverse and run.interest is not None and run.interest.bypasses:
                raise TooCoarse(Precision(relays=True))
            if violation.kind == "early-exit" and run.interest is not None and run.interest.projects:
                raise TooCoarse(Precision(without=frozenset([Reduction.PROJECTION])))  # any thread may tell the exit
            symbols = symbols_of(suspicion.state.facts.conditions())
            self.doubts.unbounded |= {symbol.name for symbol in symbols if run.inputs.may_overflow(symbol)}
            self.doubts.searches |= {loop for iteration, loop in run.blame.searches.items() if iteration in symbols}
            cause = f"a possible {violation.kind} could be neither shown nor ruled out: {violation.message}"
            self.doubts.reasons.append(
                Reason(cause, violation.events[0].node.instruction.line, "narrow the parameters in the spec")
            )

    def _reproduce(
        self,
        run: Run,
        conditions: Sequence[Value],
        clusters: Sequence[Sequence[Value]],
        fatal: bool,
        in_doubt: bool = False,
    ) -> bool:
        def new_run(pinned: dict[Hashable, int], running: tuple[Dim3, ...], strengthened: bool) -> Run:
            return Run(
                self._build(run.precision.concrete(self.kernel)),
                self.model,
                Inputs(self.kernel, pinned, running, run.inputs.moderate),
                self.solver,
                True,
                strengthened,
                self.boxes.sizes,
            )

        with self.tally.timing("counterexample"):
            with self.solver.hurried(in_doubt and any(map(is_approximate, conditions))):
                found = reproduce(run, conditions, clusters, new_run, self.deadline, self._grid()[2], fatal, in_doubt)
            if self.kernel.is_alone:
                # The interpreter would confirm any hang, since the CTAs that could end a wait do not run.
                found = [result for result in found if not (result.approximated and result.finding.kind in _HANGS)]
            for result in found:
                if self._rests_on_guessed_box(run, result):
                    doubtful = min(self.boxes.guessed or self.boxes.sizes, key=str)
                    raise cannot_infer(doubtful, result.finding.sites[0].ptx_line)
                self.tally.add(result, self.deadline)
        run.notes.reported |= self.tally.explained
        return any(result.fatal for result in found) if fatal else bool(found)

    def _check_log(self, run: Run, widened: bool) -> None:
        is_assumed = run.precision.tensors != self.precision.tensors  # the proof assumes what that search asks
        try:
            with self.solver.hurried(is_assumed):
                collision = next(collisions(run), None)
        except NoAnswer:
            self.doubts.reasons.append(
                Reason("the solver could not decide whether two accesses to global memory overlap")
            )
            return
        if collision is None:
            return
        if run.blame.wishes:
            raise TooCoarse(run.blame.wishes)
        key, signals = collision.first.memory.key, self.kernel.read_strongly
        # The values of strong reads may keep the two apart, which only a run of all interleavings can tell.
        if not signals <= self.precision.flags and (
            is_small_grid(self.launch) or (len(collision.clusters) == 2 and "global" in self.kernel.signals)
        ):
            raise TooCoarse(Precision(flags=signals))
        is_unshadowed = len(collision.clusters) == 1 and key not in self.precision.shadowed
        if self._reproduce(run, collision.conditions, collision.clusters, True, in_doubt=is_unshadowed):
            return
        if widened and not self.precision.congruent:
            raise TooCoarse(Precision(congruent=True))
        if len(collision.clusters) == 1:
            raise TooCoarse(Precision(shadowed={(key, "concrete") if key in self.precision.shadowed else key}))
        name = collision.first.memory.label
        cause = f"two CTAs may touch the same bytes of {name}, which could be neither shown nor ruled out"
        self.doubts.reasons.append(Reason(cause, collision.node.instruction.line))
