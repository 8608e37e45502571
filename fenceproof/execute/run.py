"""What all paths of one run share, and the view that a step has of its path."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple, NoReturn

from fenceproof.errors import Undecided
from fenceproof.execute.events import Choice, Event, Fault, Refine, Violation
from fenceproof.execute.footprints import Region, Token, Tokens
from fenceproof.execute.inputs import Inputs, Memory
from fenceproof.execute.interest import Interest
from fenceproof.execute.state import Group, State
from fenceproof.isa.effects import Scope, Slot, Unit
from fenceproof.launch.types import ParamKey, TensorMap
from fenceproof.model import Model
from fenceproof.reductions import Reduction
from fenceproof.skeleton import Program
from fenceproof.skeleton.flow import Loop, Node
from fenceproof.skeleton.program import ANY_ITERATION, NO_GHOST, Step
from fenceproof.terms import algebra as t
from fenceproof.terms.blur import blur_if_large
from fenceproof.terms.facts import Facts
from fenceproof.terms.path import Path, Solver
from fenceproof.terms.rewrite import mask_of, partition, restrict
from fenceproof.terms.term import Term, Value, atom, is_concrete, memo, per_thread

_SINGLE_HOLDERS = 192  # in a CTA; four for each mbarrier
_FOR_SUMS = 3  # a sum or a choice is blurred later than a product, which keeps more of its relations
MOST_STEPS = 1 << 26  # a few such counters, times a ring's period, still fit a register


@dataclass(frozen=True, slots=True)
class Logged:
    """An access to global memory, for the check that no other thread or CTA can touch the same bytes."""

    memory: Memory
    offset: Value  # without its constant, which is in the pieces that are logged for it
    lanes: int
    guard: Value
    rank: int
    writes: bool
    strength: tuple[Scope, int, str]  # scope, size and proxy
    instance: Value | None  # of an asynchronous access: tells one execution from another in the same thread
    conditions: tuple[Value, ...]
    shadowed: bool


@dataclass(slots=True)
class Seen:
    """What an instruction did, over all paths."""

    verb: str = ""
    unit: Unit = Unit.NONE
    lanes: int = 0
    targets: dict[Any, None] = field(default_factory=dict)


@dataclass(slots=True)
class Survey:
    """What a run that skips tensor copies of unknown size saw of them."""

    loads: dict[Hashable, set[int]] = field(default_factory=dict)  # by map, the shared offsets
    stores: dict[Hashable, dict[int, int]] = field(default_factory=dict)  # and how many bytes were written there
    lines: dict[Hashable, int] = field(default_factory=dict)
    counted: set[tuple[int, int]] = field(default_factory=set)  # barriers that no tensor copy completes on
    landmarks: set[int] = field(default_factory=set)  # offsets at which something else starts
    wanted: int = 0  # a bit for each shared byte that was read although nothing else had written it


class Obligation(NamedTuple):
    claim: str  # that is not proved
    blamed: frozenset[Node]  # accesses whose exact guards and addresses would decide it


class Outcome(Enum):
    """Of a step that did not simply complete."""

    BLOCKED = auto()
    MOVED = auto()  # it has set the position of its group itself


class Run:
    """With `tracing`, guards and addresses are exact and events are kept. With `strengthened`, every scope is wide."""

    def __init__(
        self,
        program: Program,
        model: Model,
        inputs: Inputs,
        solver: Solver,
        tracing: bool = False,
        strengthened: bool = False,
        boxes: Mapping[Hashable, int] | None = None,
    ) -> None:
        self.program, self.kernel, self.detail = program, program.kernel, program.slice.detail
        self.model, self.inputs, self.solver, self.launch = model, inputs, solver, inputs.launch
        self.tracing, self.strengthened = tracing, strengthened
        self.patience = None if tracing else self.detail.patience
        self.threads = self.launch.threads
        self.width = -(-self.threads // 32) * 32  # each CTA has this many bits in a set of threads
        self.full = (1 << self.threads) - 1
        self.tokens = Tokens(self.width)
        self.thread_ids = per_thread(range(self.threads))
        # Planes come last, so that a set without one is a short number.
        self._next_single = self.width * inputs.ctas
        self._planes_start = self._next_holder = self._next_single + _SINGLE_HOLDERS * inputs.cluster_size
        self._holders: dict[Hashable, int] = {}
        self.cache: dict[Hashable, Any] = {}

        self.assumptions: dict[str, None] = {}
        self.limits: dict[str, int] = {}  # behaviour that was not explored, with its PTX line
        self.warnings: dict[tuple[str, Node], Violation] = {}
        self.errors: list[tuple[Violation, State]] = []  # after which the run goes on
        self.open: dict[tuple[str, Node], Obligation] = {}  # by kind and instruction
        self.accepted: dict[tuple[str, Node], str] = {}  # claims that the user takes for granted
        self.unwritten: dict[Node, tuple[Violation, set[Node]]] = {}  # by read, its fault and what that is vague about
        self.reported: set[tuple[str, Node]] = set()
        self.log: dict[Logged, dict[tuple[int, int], Node]] = {}  # start and size
        self.stays_in_loops = False  # otherwise the exit is followed first, which finds the shortest fault
        self.keeps_to_small_inputs = not tracing  # a fault that needs a huge free input asks to assume it away
        self.interest: Interest | None = None
        self.guessed: set[Hashable] = set()  # buffers from which a read got any value, since they were not followed
        self.logged: set[Node] = set()
        self.seen: dict[Node, Seen] = {}
        self.visited: set[Node] = set()  # instructions that some thread has come to
        self.unchecked: set[Node] = set()  # accesses that have reached global memory that is not checked
        self.sides: set[tuple[Node, int]] = set()  # that were taken, of branches that are not `Branch.is_plain`
        self.partly_published = 0  # tokens of which a completion would publish some bytes, had they been divided
        self.zeroed_flags: set[Node] = set()  # accesses to flags that were taken to hold 0 at launch
        self.work = 0  # steps that were performed; unlike time, it is the same on every machine
        self.watched = 0  # the work at the watchdog's last call
        self.watchdog: Callable[[], None] = lambda: None  # called now and then; it raises to end a long round
        self.has_blurred = False
        self.wishes: dict[str, set[Node]] = {}  # more `Detail`, which is granted all at once
        self.needs: dict[str, set[Node]] = {}  # those without which it proves nothing; the rest wait for an alarm
        self.summarized: set[Loop] = set()
        self.leans_on_layout = False  # an access was aligned although its variable is not
        self.barrier_counts: dict[str, int | None] = {}
        self.boxes = boxes  # the bytes of tensor maps that the spec leaves out; None until they are inferred
        self.inferred: dict[int, Hashable] = {}  # the map of each PTX line that has used one of those
        self.survey: Survey | None = None
        self.maps_used: dict[ParamKey, TensorMap] = {}
        self.offers: dict[Group, int] = {}  # steps that wait to be interleaved, with their numbers of outcomes

    def start(self) -> State:
        inputs, program = self.inputs, self.program
        holds, groups = self.kernel.flow.slots.holds, []
        for cta in range(inputs.ctas):
            values: list[Value] = [0] * program.size
            for slot in program.slice.slots:
                values[slot] = inputs.initial(holds[slot], cta)
            for slot in program.ghosts:
                values[slot] = NO_GHOST
            values[program.guard] = 1
            groups.append(Group(cta, self.full, 0, values))
        state = State(
            groups, inputs.launch_facts(), sum(map(self.cta_threads, range(inputs.ctas))), issued=[0] * inputs.ctas
        )
        for cta in range(inputs.ctas) if inputs.cluster_size > 1 else ():
            state.order.add(self.tokens.marker(("started", cta)), self.cta_threads(cta), 0, self.cta_threads(cta))
        return state

    def cta_threads(self, cta: int) -> int:
        return self.full << cta * self.width

    def cluster_ctas(self, cta: int) -> range:
        first = cta - cta % self.inputs.cluster_size
        return range(first, first + self.inputs.cluster_size)

    def distance(self, a: int, b: int) -> Scope:
        """The narrowest scope that holds two CTAs."""
        return Scope.CTA if a == b else Scope.CLUSTER if b in self.cluster_ctas(a) else Scope.GPU

    def holder(self, *key: Hashable) -> int:
        return 1 << self._allocate(key, 1)

    def plane(self, *key: Hashable) -> int:
        """The first of a block of holders, one for each thread."""
        return self._allocate(key, self.width * self.inputs.ctas)

    def _allocate(self, key: Hashable, count: int) -> int:
        if key not in self._holders and count == 1 and self._next_single < self._planes_start:
            self._holders[key], self._next_single = self._next_single, self._next_single + 1
        elif key not in self._holders:
            self._holders[key], self._next_holder = self._next_holder, self._next_holder + count
        return self._holders[key]

    def everyone(self, state: State) -> int:
        """The holders that can still learn anything, or must have."""
        gone = [cta for cta in range(self.inputs.ctas) if not state.live & self.cta_threads(cta)]
        return state.live | sum(self.holder("exit", cta) for cta in gone)

    def lasting(self) -> tuple[int, int]:
        """The tokens of each table that matter even once all know of them, since a fence may still be missing."""
        tokens, rulings = self.tokens, self.model.rulings
        settled = tokens["async"] & tokens["shared"] & tokens["read"] if self.survey is None else 0
        if rulings["overwrite-after-tcgen05-read"] != "fine":
            settled &= ~tokens[Unit.TC_PIPE]
        return ~settled, tokens["tmem"] if self.interest is None or rulings["tcgen05-fence-missing"] != "fine" else 0

    def blurred(self, slot: Slot, value: Value, tolerance: int = _FOR_SUMS) -> Value:
        """A pointer is never blurred, since it would lose its buffer."""
        if (
            isinstance(value, int)
            or self.patience is None
            or not value.parts
            or self.kernel.origins.may_be_pointer(slot)
        ):
            return value
        blurred = blur_if_large(value, self.program.bits(slot), self.patience * tolerance)
        self.has_blurred |= blurred is not value
        return blurred

    def wish(self, detail: str, nodes: Collection[Node], insists: bool = True) -> None:
        self.wishes.setdefault(detail, set()).update(nodes)
        if insists or self.tracing:
            self.needs.setdefault(detail, set()).update(nodes)

    def uses(self, reduction: Reduction) -> bool:
        return reduction not in self.detail.without

    def assume(self, text: str) -> None:
        self.assumptions[text] = None

    def allows(self, rule: str) -> bool:
        """Whether the model accepts a pattern silently; the proof then rests on it."""
        if self.model.rulings[rule] != "fine":
            return False
        self.assume(f"{self.model.summaries[rule]} (`{rule}`)")
        return True

    def name_bytes(self, region: Region, low: int, high: int) -> str:
        if region.space == "tmem":
            return f"columns {low % 512}..{(high - 1) % 512 + 1} of tensor memory"
        if region.space == "global":
            label = next((m.label for m in self.inputs.memories.values() if m.key == region.owner), "a tensor")
            return (
                f"bytes {low}..{high} of {label}" if label != "a tensor" and region.shift == 0 else f"part of {label}"
            )
        home = next((r for r in reversed(self.launch.shared) if r.start <= low), None)
        text = (
            f"bytes {low - home.start}..{high - home.start} of `{home.label}`"
            if home
            else f"shared bytes {low}..{high}"
        )
        return text + self.in_cta(region.owner)

    def name_variable(self, token: Token, byte: int | None = None) -> str:
        text = self.name_bytes(token.region, token.low if byte is None else byte, token.high)
        return text.partition(" of ")[2].partition(" in CTA")[0] or "shared memory"

    def name_barrier(self, cta: int, offset: int) -> str:
        home = next((r for r in reversed(self.launch.shared) if r.start <= offset), None)
        if home is None:
            return f"shared+{offset}"
        at = offset - home.start
        where = "" if home.size == 8 else f"[{at // 8}]" if home.size <= 256 else f"+{at}"
        return f"{home.label}{where}" + (f"@{cta}" if self.inputs.ctas > 1 else "")

    def in_cta(self, cta: Hashable) -> str:
        return f" in CTA {cta}" if self.inputs.ctas > 1 else ""


@memo
def _counter_may_wrap(value: Value) -> bool:
    """Whether it depends on the overflow of a loop's counter, as `count % 3` does and `count % 4` does not."""
    for part, _ in value.parts if isinstance(value, Term) else ():
        wraps = part.op == "div" and isinstance(divisor := part.args[1], int) and divisor >= 1 << 31
        if wraps and any(s.op == "local" and s.name[0] == "loop" and s.high > MOST_STEPS for s in part.symbols):
            return True
        if any(map(_counter_may_wrap, part.args)):
            return True
    return False


class Turn:
    """One step of one group. It asks its questions first, since a fork runs it again from the start."""

    __slots__ = (
        "contested",
        "entangled",
        "group",
        "guard",
        "lanes",
        "node",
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
        self.vague_address: tuple[Value, int] | None = None  # with its size, if its bytes are only bounded
        self.contested = False  # its write may not be the last one to its bytes
        self.guard: Value = group.values[run.program.guard]  # under which `lanes` take the step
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
        self.run.solver.ask_about(claim, self.node.instruction.line)
        return Path(self.facts, self.run.solver)

    def predicate(self) -> Value:
        if self.step.guard is None:
            return 1
        value = self.values[self.step.guard]
        return t.negate(value) if self.node.negated else value

    def decide_guard(self) -> None:
        if self.guard != 1:
            self.lanes, self.guard = mask_of(self.concrete(self.guard), self.lanes), 1

    @property
    def stands_for_many(self) -> bool:
        """Whether the step is part of a pass that stands for many iterations. It must not fork then."""
        counts = self.run.program.counts
        return bool(counts) and any(
            self.values[counts[loop]] == ANY_ITERATION for loop in self.node.block.loops if loop in counts
        )

    def concrete(self, value: Value) -> Value:
        if isinstance(value, int) or is_concrete(value := restrict(value, self.lanes)):
            return value
        if self.stands_for_many:
            raise Refine(unrolled={self.node})
        if not self.run.detail.short_loops and _counter_may_wrap(value) and self.run.program.nested:
            raise Refine(short_loops=True)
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

    def fresh(self, bits: int, index: Value, most: int | None = None) -> Value:
        """Any value; the same in threads that have the same `index`."""
        if self.run.inputs.sample:
            return 0
        self.state.symbols += 1
        name = f"the result of `{self.node.instruction.opcode}` at line {self.node.instruction.line}"
        high = (1 << bits) - 1 if most is None else most
        if isinstance(index, int):
            return atom("local", (), 0, high, (self.state.symbols, name))
        return atom("opaque", (atom("local", (), 0, 1 << 64, (self.state.symbols, name)), index), 0, high, (name, 0))

    def write_unknown(self, slots: Iterable[Slot]) -> None:
        index = restrict(self.run.thread_ids, self.group.mask)
        for slot in slots:
            if self.is_used(slot):
                self.write(slot, self.fresh(self.run.program.bits(slot), index))

    def event(self, text: str, lanes: int | None = None, **fields: Any) -> Event:
        return Event(
            self.node, self.group.cta, self.lanes if lanes is None else lanes, text, previous=self.state.trace, **fields
        )

    def record(self, text: str, lanes: int | None = None, **fields: Any) -> None:
        if self.run.tracing:
            self.state.trace = self.event(text, lanes, **fields)

    def cover(self, verb: str, target: Hashable = None, unit: Unit = Unit.NONE) -> None:
        seen = self.run.seen.get(self.node) or self.run.seen.setdefault(self.node, Seen())
        seen.verb, seen.unit = verb, unit
        seen.lanes |= self.lanes
        if target is not None:
            seen.targets[target] = None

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
            run.warnings.setdefault((violation.rule, key[1]), violation)
        elif (ruling == "error" or not run.allows(violation.rule)) and key not in run.reported:
            run.reported.add(key)
            run.errors.append((violation, self.state.copy()))

    def is_settled(self, kind: str, rule: str = "") -> bool:
        """Whether `report` would add nothing, so that its message need not be built."""
        run = self.run
        ruling = run.model.rulings[rule] if rule else "error"
        return (
            (kind, self.node) in run.reported
            if ruling == "error"
            else (rule, self.node) in run.warnings or run.allows(rule)
        )

    def undecided(self, cause: str, remedy: str = "") -> NoReturn:
        raise Undecided(cause, self.node.instruction.line, remedy)
