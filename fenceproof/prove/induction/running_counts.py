"""What a persistent loop keeps from one piece of work to the next.

A count that runs on, and gives a stage as `count % 3`, keeps only its residue. Else it would be the sum of all the
lengths so far, and each order in which those can come would be a path.
"""

from __future__ import annotations

from enum import IntEnum
from functools import cached_property
from itertools import chain, count

from fenceproof.analyze import Precision
from fenceproof.analyze.periods import periods_of
from fenceproof.isa.effects import Slot, Wait
from fenceproof.machine.run import MOST_STEPS, Run
from fenceproof.machine.state.events import TooCoarse
from fenceproof.machine.state.tables import Group, State
from fenceproof.prove.induction.snapshots import fixed_locals, locals_of
from fenceproof.terms import algebra as t
from fenceproof.terms.facts import form_of
from fenceproof.terms.path import Path
from fenceproof.terms.rewrite import restrict
from fenceproof.terms.term import (
    Term,
    Value,
    atom,
    concrete_part,
    is_data,
    is_varying,
    leaves_of,
    span,
    symbolic_part,
    symbols_of,
)

SMALL_COUNTS = f"a count that gives a stage, and the number of a piece of work, lie within +-{MOST_STEPS:,}"
_PIECE = "the number of a piece of work"


class Forgotten(IntEnum):
    NOTHING = 0
    COUNTS = 1
    ALL_WORK = 2  # all roles start the same piece


def _counts_pieces(form: Term) -> bool:
    return all(part.op == "local" and part.name[0] == "loop" and part.name[1] > 0 for part, _ in form.parts)


def _as_index(value: Value) -> tuple[Value, int] | None:
    """The index of which it is a multiple, and that factor. A compiler keeps a counter for each multiple."""
    if isinstance(value, int):
        return value, 1
    if not (value.parts and all(part.op in ("input", "local") for part, _ in value.parts)):
        return None
    form, times = form_of(value)
    return t.add(form, value.const // times), times


class RunningCounts:
    def __init__(self, run: Run) -> None:
        self._run, self._program = run, run.program
        self._has_run_on = False
        self._workers = 0  # the threads that have been seen in a loop

    @cached_property
    def _periods(self) -> dict[Slot, int]:
        return periods_of(self._program)

    def restart(self, state: State) -> Forgotten:
        """At the start of an outer iteration."""
        run, program = self._run, self._program
        if not run.kernel.has(Wait):
            return Forgotten.NOTHING
        starting = [
            group
            for group in state.groups
            if (group.resting or group.lazy) and not group.folds and program.starts_outer_loop(group.pc)
        ]
        self._workers |= self._threads([g for g in state.groups if program.steps[g.pc].node.block.loops])
        has_counts = self._keep_residues(state, starting)
        is_afresh = (has_counts or program.has_uneven_work) and self._threads(starting) == self._workers
        if is_afresh and self._forget_work(state, starting):
            return Forgotten.ALL_WORK
        return Forgotten.COUNTS if has_counts else Forgotten.NOTHING

    def reduce_waiting(self, state: State) -> bool:
        """A role that waits for its turn has a place in the ring that no barrier shows. Widening must not lose it."""
        program, has_changed = self._program, False
        for group in (group for group in state.groups if not group.resting):
            is_between = not group.folds and program.starts_outer_loop(group.pc)
            slots = sorted(self._periods.keys() & program.live(group.pc)) if is_between else ()
            if any(symbol.op == "input" for symbol in symbols_of(group.values[slot] for slot in slots)):
                has_changed |= self._keep_residues(state, [group])
            held = ((restrict(group.values[slot], group.mask), self._periods[slot]) for slot in slots)
            group.stage = tuple(r if type(r := t.mod(value, period)) is int else None for value, period in held)
        return has_changed

    def _threads(self, groups: list[Group]) -> int:
        return sum(group.mask << group.cta * self._run.width for group in groups)

    def _any_laps(self, state: State, group: Group, slot: Slot) -> Value:
        """It has the same name for each piece of work if it can, so that their states are alike."""
        others = ((g, s) for g in state.groups for s in self._program.live(g.pc) if g is not group or s != slot)
        held = [*(g.values[s] for g, s in others), *(value for _, value in state.cells.values())]
        folds = [fold for g in state.groups for fold in g.folds]
        held += chain.from_iterable([*fold.outer, *(fold.merged or ())] for fold in folds)
        held += chain.from_iterable(values for fold in folds for _, values in fold.waiting)
        taken = {symbol.name for symbol in locals_of(held) | fixed_locals(state)}
        name = next(
            n for k in count() if (n := ("loop", max(state.repeats, 1), (group.cta, group.mask, slot, k))) not in taken
        )
        state.facts.drop(lambda form: any(symbol.name == name for symbol in form.symbols), thoroughly=True)
        return atom("local", (), 0, MOST_STEPS // self._periods[slot], name)

    def _keep_residues(self, state: State, groups: list[Group]) -> bool:
        run, has_counts = self._run, False
        for group in groups:
            residues = []
            for slot in sorted(self._periods.keys() & self._program.live(group.pc)):
                value, period = state.facts.settle(restrict(group.values[slot], group.mask)), self._periods[slot]
                if not self._runs_on(symbolic_part(value)) or self._program.is_parity(group.pc, slot):
                    continue
                path = Path(state.facts, run.solver)
                if not path.implies(t.at_least(t.add(symbolic_part(value), span(concrete_part(value))[0]))):
                    continue
                if not run.precision.short_loops:
                    raise TooCoarse(Precision(short_loops=True))
                run.assume(SMALL_COUNTS)
                residue = t.mod(t.add(concrete_part(value), path.value(t.mod(symbolic_part(value), period))), period)
                laps = self._any_laps(state, group, slot)
                group.values[slot], has_counts = t.add(t.scale(laps, period), residue), True
                residues.append(residue)
            group.stage = tuple(residues)
        return has_counts

    def _runs_on(self, symbolic: Value) -> bool:
        """Once an inner loop has been seen to move some count. Until then, widening deals with them."""
        self._has_run_on |= isinstance(symbolic, Term) and not symbolic.varying and not _counts_pieces(symbolic)
        return self._has_run_on and not is_varying(symbolic)

    def _forget_work(self, state: State, groups: list[Group]) -> bool:
        """If all roles start the same piece of work, it does not matter which, nor what the earlier ones were."""
        run, program = self._run, self._program
        indices = {
            (group, slot): index
            for group in groups
            for slot in sorted(program.work_counters(group.pc).intersection(program.live(group.pc)))
            if not run.kernel.origins.may_be_pointer(slot)
            and (index := _as_index(restrict(group.values[slot], group.mask)))
        }
        forms = [{form for (owner, _), (form, _) in indices.items() if owner is group} for group in groups]
        if any(own != forms[0] for own in forms):
            return False
        unknowns: dict[Value, Value] = {}
        for (group, slot), (form, times) in indices.items():
            if form not in unknowns:
                state.symbols += 1
                run.assume(SMALL_COUNTS)
                unknowns[form] = atom("local", (), -MOST_STEPS, MOST_STEPS, (state.symbols, _PIECE))
            change = t.scale(t.sub(unknowns[form], form), times)
            group.values[slot] = t.add(restrict(group.values[slot], group.mask), change)
        live = leaves_of(group.values[slot] for group in state.groups for slot in program.live(group.pc))
        live |= leaves_of(value for _, value in state.cells.values())
        first = symbols_of(run.inputs.clusters[0]) - symbols_of(leaf.term for leaf in live)
        state.facts.drop(lambda form: (is_data(form) and not form.leaves <= live) or bool(first & form.symbols), True)
        return True
