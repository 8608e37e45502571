"""What a persistent loop keeps from one piece of work to the next.

A count that runs on, and gives a stage as `count % 3`, keeps only its residue. Else it would be the sum of all the
lengths so far, and each order in which those can come would be a path.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from fenceproof.analyze import Precision
from fenceproof.isa.effects import Slot, Wait
from fenceproof.machine.run import MOST_STEPS, Run
from fenceproof.machine.state.events import TooCoarse
from fenceproof.machine.state.tables import Group, State
from fenceproof.prove.induction.snapshots import locals_of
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


def _counts_pieces(form: Term) -> bool:
    return all(part.op == "local" and part.name[0] == "loop" and part.name[1] > 0 for part, _ in form.parts)


def _as_index(value: Value) -> tuple[Value, int] | None:
    """The index of which it is a multiple, and that factor. A compiler keeps a counter for each multiple."""
    if isinstance(value, int):
        return value, 1
    is_index = value.parts and all(part.op in ("input", "local") for part, _ in value.parts)
    return form_of(value) if is_index else None


class RunningCounts:
    def __init__(self, run: Run) -> None:
        self._run, self._program = run, run.program
        self._periods: dict[Slot, int] = {}  # by which each count has grown in the laps of an inner loop
        self._workers = 0  # the threads that have been seen in a loop

    def restart(self, state: State) -> bool:
        """At the start of an outer iteration. Whether the state now stands for more than it did."""
        run, program = self._run, self._program
        if not run.kernel.has(Wait):
            return False
        starting = [
            group
            for group in state.groups
            if (group.resting or group.lazy) and not group.folds and program.starts_outer_loop(group.pc)
        ]
        self._workers |= self._threads([g for g in state.groups if program.steps[g.pc].node.block.loops])
        has_counts = self._keep_residues(state, starting)
        is_afresh = (has_counts or program.has_uneven_work) and self._threads(starting) == self._workers
        return (is_afresh and self._forget_work(state, starting)) or has_counts

    def _threads(self, groups: list[Group]) -> int:
        return sum(group.mask << group.cta * self._run.width for group in groups)

    def _free_names(self, state: State) -> Iterator[tuple[str, int, int]]:
        held = (group.values[slot] for group in state.groups for slot in self._program.live(group.pc))
        taken = {symbol.name for symbol in locals_of([*held, *state.facts.conditions()])}
        yield from (name for k in count() if (name := ("loop", state.repeats, k)) not in taken)

    def _keep_residues(self, state: State, groups: list[Group]) -> bool:
        run, names = self._run, self._free_names(state)
        laps: dict[Value, Value] = {}  # counts that are multiples of one form stay so
        for group in groups:
            residues = []
            for slot in sorted(self._program.steering_counters.intersection(self._program.live(group.pc))):
                value = state.facts.settle(restrict(group.values[slot], group.mask))
                form = self._form(slot, value)
                if form is None or not (period := self._periods.get(slot)) or self._program.is_parity(group.pc, slot):
                    continue
                whole = span(concrete_part(value))[0] // period
                if (key := form or whole) not in laps:
                    if not Path(state.facts, run.solver).implies(t.at_least(t.add(form, whole))):
                        continue
                    if not run.precision.short_loops:
                        raise TooCoarse(Precision(short_loops=True))
                    run.assume(SMALL_COUNTS)
                    laps[key] = t.sub(atom("local", (), 0, MOST_STEPS // abs(period), next(names)), whole)
                group.values[slot] = t.add(t.scale(laps[key], period), concrete_part(value))
                residues.append(concrete_part(group.values[slot]))
            group.stage = tuple(residues)
        return bool(laps)

    def _form(self, slot: Slot, value: Value) -> Value | None:
        """How often its period goes into its symbolic part. The laps of an inner loop show what that period is."""
        if is_varying(rest := symbolic_part(value)) or isinstance(rest, int):
            return None if is_varying(rest) else 0
        form, times = form_of(rest)
        if slot in self._periods or not _counts_pieces(form):
            self._periods[slot] = times
        return form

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
