"""The view that one step has of its path."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec.structs import replace

from fenceproof.analyze import Precision
from fenceproof.analyze.flow import Loop
from fenceproof.analyze.program import ANY_ITERATION, Step
from fenceproof.errors import Undecided
from fenceproof.isa.effects import Access, Slot, SmallCopy, Unit
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import Choice, Event, Fault, TooCoarse, Violation
from fenceproof.machine.state.footprints import Token
from fenceproof.machine.state.knowledge import PLAIN, Knowledge
from fenceproof.machine.state.notes import Seen
from fenceproof.machine.state.tables import Group, State
from fenceproof.terms import algebra as t
from fenceproof.terms.facts import Facts
from fenceproof.terms.path import Path
from fenceproof.terms.rewrite import mask_of, partition, restrict
from fenceproof.terms.term import Atom, Term, Value, atom, is_concrete, is_data, is_varying

if TYPE_CHECKING:
    from fenceproof.machine.sync.phases import Site


class Outcome(Enum):
    """Of a step that did not simply complete."""

    BLOCKED = auto()
    MOVED = auto()  # it has set the position of its group itself


def number_of(symbol: Atom) -> int:
    """Of an unknown that `Turn.fresh` has made; 0 for any other atom."""
    if symbol.op == "opaque" and symbol.args and isinstance(inner := symbol.args[0], Term) and len(inner.parts) == 1:
        symbol = inner.parts[0][0]
        return number_of(symbol) if symbol.op == "local" and symbol.high == 1 << 64 else 0
    return symbol.name[0] if symbol.op == "local" and isinstance(symbol.name[0], int) else 0


class Turn:
    """One step of one group. It asks its questions first, since a fork runs it again from the start."""

    __slots__ = (
        "contested",
        "entangled",
        "group",
        "guard",
        "lanes",
        "node",
        "reached",
        "run",
        "state",
        "step",
        "vague_address",
        "values",
        "written",
    )

    def __init__(self, run: Run, state: State, group: Group, step: Step) -> None:
        self.run, self.state, self.group, self.step, self.node = run, state, group, step, step.node
        self.values, self.lanes = group.values, group.mask
        self.entangled = False  # it depends on the path, a choice, or other groups, so it cannot be recalled
        self.written: list[tuple[Slot, Value]] = []
        self.reached: dict[Token | Site, None] = {}  # its accesses and mbarriers, in order
        self.vague_address: tuple[Value, int] | None = None  # with its size, if its bytes are only bounded
        self.contested = False  # its write may not be the last one to its bytes
        self.guard: Value = group.values[run.program.guard]  # under which `lanes` take the step
        if (presence := group.values[run.program.presence]) != 1 and type(step.effect) in (Access, SmallCopy):
            self.guard = t.both(self.guard, presence)
        for slot, holds in step.assertions:
            if is_data(passed := group.values[slot]) and is_varying(passed):  # the path knows the others
                self.guard = t.both(self.guard, passed if holds else t.negate(passed))
        if step.guard is not None or self.guard != 1:
            guard = restrict(t.both(self.guard, self.predicate()), self.lanes)
            if isinstance(guard, int) or not guard.parts:
                self.lanes, guard = mask_of(guard, self.lanes), 1
            self.guard = guard

    @property
    def threads(self) -> int:
        return self.lanes << self.group.cta * self.run.width

    def threads_of(self, event: Event) -> int:
        return event.lanes << event.cta * self.run.width

    @property
    def facts(self) -> Facts:
        self.entangled = True
        return self.state.facts

    @property
    def path(self) -> Path:
        return self.path_for("a case of this instruction can occur")

    def path_for(self, claim: str) -> Path:
        run = self.run
        run.solver.ask_about(claim, self.node.instruction.line)
        # A run that has left one claim open proves nothing, and a more exact one will follow.
        return Path(self.facts, run.solver, bool(run.notes.open) and not run.precision.unblurred)

    def predicate(self) -> Value:
        if self.step.guard is None:
            return 1
        value = self.values[self.step.guard]
        return t.negate(value) if self.node.negated else value

    def decide_guard(self) -> None:
        if self.guard != 1:
            self.lanes, self.guard = mask_of(self.concrete(self.guard), self.lanes), 1

    @property
    def summarized_loops(self) -> list[Loop]:
        """Those of which this step is part of a pass that stands for many iterations."""
        counts = self.run.program.counts
        return [loop for loop in self.node.block.loops if loop in counts and self.values[counts[loop]] == ANY_ITERATION]

    @property
    def stands_for_many(self) -> bool:
        """It must not fork then."""
        return bool(self.run.program.counts and self.summarized_loops)

    def concrete(self, value: Value) -> Value:
        if isinstance(value, int) or is_concrete(value := restrict(value, self.lanes)):
            return value
        if self.stands_for_many:
            raise TooCoarse(Precision(unrolled={self.node}))
        self.run.rule_out_overflow(value)
        return self.path.concrete(value, self.lanes, self.run.threads)

    def cases(self, *values: Value) -> list[tuple[int, tuple[int, ...]]]:
        """The lanes, split by the numbers that they hold."""
        found: list[tuple[int, tuple[Any, ...]]] = [(self.lanes, ())]
        for value in values:
            if isinstance(value := self.concrete(value), int):
                found = [(lanes, (*known, value)) for lanes, known in found]
            else:
                found = [
                    (part, (*known, own)) for lanes, known in found for own, part in partition(value, lanes).items()
                ]
        return found

    def unsigned(self, slot: Slot | None, bits: int = 32, default: int = 0) -> Value:
        return default if slot is None else t.unsigned(self.values[slot], bits)

    def choose(self, outcomes: int) -> int:
        self.entangled = True
        if self.group.granted is None:
            raise Choice(outcomes)
        return self.group.granted

    def interleave(self, outcomes: int) -> int | None:
        """The chosen outcome of a step whose place among its kind matters; None until it is its turn."""
        self.entangled = True
        if self.group.granted is None:
            self.run.offers[self.group] = outcomes
        return self.group.granted

    def is_used(self, slot: Slot) -> bool:
        return slot != 0 and slot in self.run.program.slice.slots

    def write(self, slot: Slot, value: Value) -> None:
        value = self.run.blurred(slot, value)
        self.values[slot] = value if self.step.guard is None else t.select(self.predicate(), value, self.values[slot])
        self.written.append((slot, self.values[slot]))

    def fresh(self, bits: int, index: Value, most: int | None = None, role: str = "") -> Value:
        """Any value; the same in threads that have the same `index`."""
        if self.run.inputs.sample:
            return 0
        self.state.symbols += 1
        name = f"the result of `{self.node.instruction.opcode}` at line {self.node.instruction.line}"
        high = (1 << bits) - 1 if most is None else most
        if isinstance(index, int):
            return atom("local", (), 0, high, (self.state.symbols, name))
        return atom("opaque", (atom("local", (), 0, 1 << 64, (self.state.symbols, name)), index), 0, high, (name, role))

    def write_unknown(self, slots: Iterable[Slot]) -> None:
        index = restrict(self.run.thread_ids, self.group.mask)
        for slot in slots:
            if self.is_used(slot):
                self.write(slot, self.fresh(self.run.program.bits(slot), index))

    def cross(self, table: Knowledge, variant: Hashable, tokens: int, threads: int, source: Hashable = PLAIN) -> None:
        """What some threads know crosses a fence. A fact that was let go is not known to all that it seems to be."""
        interest, known = self.run.interest, self.run.tokens
        # Of several `st.async` or `red.async` with one token, an earlier one must not cross for a later one.
        for token in known.each(tokens & known["generic"] & known[Unit.BULK_WRITE] if source is PLAIN else 0):
            tokens, informed = tokens ^ token.bit, threads
            for fact in table.facts:
                informed &= fact.seen if fact.tokens & token.bit and fact.variant is PLAIN else -1
            if informed:
                table.derive(variant, token.bit, informed)
        common = tokens & table.common(source) if interest is not None and interest.binds else 0
        table.derive(variant, tokens & ~common, threads, source)
        for chosen, knowers in interest.among_askers(common, threads) if interest is not None and common else ():
            if chosen and knowers:
                table.derive(variant, chosen, knowers, source)

    def event(self, text: str, lanes: int | None = None, **fields: Any) -> Event:
        return Event(
            self.node, self.group.cta, self.lanes if lanes is None else lanes, text, previous=self.state.trace, **fields
        )

    def record(self, text: str, lanes: int | None = None, **fields: Any) -> None:
        if self.run.tracing:
            self.state.trace = self.event(text, lanes, **fields)

    def cover(self, verb: str, target: Hashable = None, unit: Unit = Unit.NONE) -> None:
        seen = self.run.notes.seen.get(self.node) or self.run.notes.seen.setdefault(self.node, Seen())
        seen.verb, seen.unit = verb, unit
        seen.lanes |= self.lanes
        if target is not None:
            seen.targets[target] = None
        if type(target) is Token:
            self.reached[target] = None

    def earlier(self, threads: int, matches: Callable[[Event], bool]) -> Event | None:
        """The last matching event of one of `threads`, narrowed to them."""
        for event in self.state.trace.history() if self.state.trace else ():
            if not event.counts and (lanes := threads >> event.cta * self.run.width & event.lanes) and matches(event):
                return replace(event, lanes=lanes)
        return None

    def fail(
        self,
        kind: str,
        message: str,
        *events: Event | None,
        fix: str = "",
        notes: tuple[str, ...] = (),
        reverse: bool = False,
    ) -> NoReturn:
        raise Fault(Violation(kind, message, tuple(filter(None, events)), notes, fix, reverse=reverse))

    def report(self, violation: Violation) -> None:
        """An error, or a pattern that the model judges, that does not stop the run."""
        run, key = self.run, (violation.kind, violation.events[0].node)
        ruling = run.model.rulings[violation.rule] if violation.rule else "error"
        if violation.kind in run.launch.unchecked:
            return
        if ruling == "warning":
            run.notes.warnings.setdefault((violation.rule, key[1]), violation)
        elif (ruling == "error" or not run.allows(violation.rule)) and key not in run.notes.reported:
            run.notes.reported.add(key)
            run.notes.errors.append((violation, self.state.copy()))

    def is_settled(self, kind: str, rule: str = "") -> bool:
        """Whether `report` would add nothing, so that its message need not be built."""
        run = self.run
        ruling = run.model.rulings[rule] if rule else "error"
        return (
            (kind, self.node) in run.notes.reported
            if ruling == "error"
            else (rule, self.node) in run.notes.warnings or run.allows(rule)
        )

    def undecided(self, cause: str, remedy: str = "") -> NoReturn:
        raise Undecided(cause, self.node.instruction.line, remedy)
