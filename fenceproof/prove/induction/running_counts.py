"""A count that runs on through pieces of work, and gives a stage as `count % 3`, keeps only its residue between them.

Else it would be the sum of all their lengths, and each order in which those can come would be a path.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from fenceproof.analyze.flow import Loop
from fenceproof.isa.effects import Slot, Wait
from fenceproof.machine.run import MOST_STEPS, Run
from fenceproof.machine.state.events import Refine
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

_SMALL_COUNTS = f"a count that gives a stage, and the number of a piece of work beside it, lie within +-{MOST_STEPS:,}"
_PIECE = "the number of a piece of work"


def _is_index(value: Value) -> bool:
    return isinstance(value, int) or all(part.op in ("input", "local") for part, _ in value.parts)


def _counts_pieces(form: Term) -> bool:
    return all(part.op == "local" and part.name[0] == "loop" and part.name[1] > 0 for part, _ in form.parts)


class RunningCounts:
    def __init__(self, run: Run) -> None:
        self._run, self._program = run, run.program
        self._periods: dict[Slot, int] = {}  # by which each count has grown in the laps of a loop

    def restart(self, state: State) -> bool:
        """Whether the state now stands for more than it did."""
        program = self._program
        if not self._run.kernel.has(Wait):
            return False
        starting = list(filter(self._starts_work, state.groups))
        counts = [(g, slot) for g in starting for slot in sorted(program.steering_counters & {*program.live(g.pc)})]
        laps: dict[Value, tuple[Value, int]] = {}  # for each form, its symbol and how much that has taken in
        names = self._free_names(state)
        for group in starting:
            group.stage = ()
        for group, slot in counts:
            value = state.facts.settle(restrict(group.values[slot], group.mask))
            if is_varying(symbolic_part(value)):
                continue
            form: Value = 0
            if isinstance(value, Term) and value.parts:
                form, times = form_of(value)
                if slot in self._periods or not _counts_pieces(form):
                    self._periods[slot] = times
            if not (period := self._periods.get(slot)):
                continue
            whole = span(concrete_part(value))[0] // period
            if (key := form or whole) not in laps:
                if not Path(state.facts, self._run.solver).implies(t.at_least(t.add(form, whole))):
                    continue
                if not self._run.detail.short_loops:
                    raise Refine(short_loops=True)
                self._run.assume(_SMALL_COUNTS)
                laps[key] = atom("local", (), 0, MOST_STEPS // abs(period), next(names)), whole
            symbol, whole = laps[key]
            group.values[slot] = t.add(t.scale(t.sub(symbol, whole), period), concrete_part(value))
            group.stage = (group.stage, concrete_part(group.values[slot]))
        is_afresh = bool(starting) and all(group in starting or not self._loops(group) for group in state.groups)
        if is_afresh := is_afresh and bool(laps or program.has_uneven_work):
            self._forget_work(state, starting)
        return is_afresh or bool(laps)

    def _loops(self, group: Group) -> tuple[Loop, ...]:
        return self._program.steps[group.pc].node.block.loops

    def _starts_work(self, group: Group) -> bool:
        return (group.resting or group.lazy) and not group.folds and self._program.starts_outer_loop(group.pc)

    def _free_names(self, state: State) -> Iterator[tuple[str, int, int]]:
        held = (group.values[slot] for group in state.groups for slot in self._program.live(group.pc))
        taken = {symbol.name for symbol in locals_of([*held, *state.facts.conditions()])}
        yield from (name for k in count() if (name := ("loop", state.repeats, k)) not in taken)

    def _forget_work(self, state: State, groups: list[Group]) -> None:
        """All roles start a piece of work, so it does not matter which, nor what the earlier ones were."""
        program, unknowns = self._program, dict[Value, Value]()
        for group in groups:
            for slot in sorted(program.work_counters(group.pc).intersection(program.live(group.pc))):
                value = restrict(group.values[slot], group.mask)
                if (
                    is_varying(symbolic_part(value))
                    or not _is_index(value)
                    or self._run.kernel.origins.may_be_pointer(slot)
                ):
                    continue
                # Multiples of one index stay so, since a compiler keeps a counter for each that it needs.
                form, times = form_of(value) if isinstance(value, Term) and value.parts else (value, 1)
                if form not in unknowns and not is_varying(form):
                    state.symbols += 1
                    self._run.assume(_SMALL_COUNTS)
                    unknowns[form] = atom("local", (), -MOST_STEPS, MOST_STEPS, (state.symbols, _PIECE))
                if form in unknowns:
                    group.values[slot] = t.add(t.scale(unknowns[form], times), t.sub(value, t.scale(form, times)))
        live = leaves_of(group.values[slot] for group in state.groups for slot in program.live(group.pc))
        live |= leaves_of(value for _, value in state.cells.values())
        first = symbols_of(self._run.inputs.clusters[0]) - symbols_of(leaf.term for leaf in live)
        state.facts.drop(lambda form: (is_data(form) and not form.leaves <= live) or bool(first & form.symbols), True)
