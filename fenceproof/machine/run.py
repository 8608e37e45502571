"""What all paths of one run share."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial

from msgspec import Struct, field

from fenceproof.analyze import Precision, Program
from fenceproof.analyze.counters import adds_beside
from fenceproof.analyze.flow import Node
from fenceproof.analyze.program import NO_GHOST
from fenceproof.isa.effects import LaunchCheck, Scope, Slot, Unit, Wait
from fenceproof.launch.types import ParamKey
from fenceproof.machine.state.events import TooCoarse
from fenceproof.machine.state.footprints import Tokens
from fenceproof.machine.state.inputs import Inputs
from fenceproof.machine.state.interest import Interest
from fenceproof.machine.state.memo import Memo, Met
from fenceproof.machine.state.notes import Blame, GlobalRaces, Notes
from fenceproof.machine.state.tables import Group, State
from fenceproof.model import Model
from fenceproof.reductions import Reduction
from fenceproof.terms.blur import blur, blur_if_large
from fenceproof.terms.counts import counted, gathered, is_countable, is_incidental, is_tally
from fenceproof.terms.path import Solver
from fenceproof.terms.synonyms import synonyms_for
from fenceproof.terms.term import Term, Value, memo, per_thread
from fenceproof.terms.wraps import is_wrap, without_overflow

NO_OVERFLOW = "no signed 32-bit sum overflows, and no loop without synchronization counts on by more than 2^26"
_READS_SIGNED = re.compile(r"(setp|shr|min|max|abs|div|rem|cvt|(mul|mad)\.(wide|hi))\b.*\.s32")
_SINGLE_HOLDERS = 192  # in a CTA; four for each mbarrier
_FOR_SUMS = 3  # a sum or a choice is blurred later than a product, which keeps more of its relations
MOST_STEPS = 1 << 26  # a few such counters, times a ring's period, still fit a register


class Survey(Struct):
    """What a run that skips tensor copies of unknown size saw of them."""

    loads: dict[Hashable, set[int]] = field(default_factory=dict)  # by map, the shared offsets
    stores: dict[Hashable, dict[int, int]] = field(default_factory=dict)  # and how many bytes were written there
    by_opcode: dict[str, int] = field(default_factory=dict)  # a bit for each shared byte that it has written
    lines: dict[Hashable, int] = field(default_factory=dict)
    counted: set[tuple[int, int]] = field(default_factory=set)  # barriers that no tensor copy completes on
    landmarks: set[int] = field(default_factory=set)  # offsets at which something else starts
    parameters: dict[Node, ParamKey] = field(default_factory=dict)  # that give the bytes which these arrivals expect
    wanted: int = 0  # a bit for each shared byte that was read although nothing else had written it


@memo
def _counter_may_wrap(value: Value) -> bool:
    """Whether it depends on the overflow of a loop's counter, as `count % 3` does and `count % 4` does not."""
    for part, _ in value.parts if isinstance(value, Term) else ():
        if is_wrap(part) and any(s.op == "local" and s.name[0] == "loop" and s.high > MOST_STEPS for s in part.symbols):
            return True
        if any(map(_counter_may_wrap, part.args)):
            return True
    return False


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
        self.program, self.kernel, self.precision = program, program.kernel, program.slice.precision
        self.model, self.inputs, self.solver, self.launch = model, inputs, solver, inputs.launch
        self.tracing, self.strengthened = tracing, strengthened
        self.patience = None if tracing else self.precision.patience
        self.threads = self.launch.threads
        self.width = -(-self.threads // 32) * 32  # each CTA has this many bits in a set of threads
        self.full = (1 << self.threads) - 1
        self.tokens = Tokens(self.width)
        self.thread_ids = per_thread(range(self.threads))
        # Planes come last, so that a set without one is a short number.
        self._next_single = self.width * inputs.ctas
        self._planes_start = self._next_holder = self._next_single + _SINGLE_HOLDERS * inputs.cluster_size
        self._holders: dict[Hashable, int] = {}
        self.notes, self.blame, self.met, self.memo = Notes(), Blame(), Met(), Memo()
        self._synonyms = synonyms_for(solver) if self.kernel.has(Wait) and self.uses(Reduction.SYNONYMS) else None
        self.stores_constants = cache(self.kernel.stores_constants)
        self.adds_beside = cache(partial(adds_beside, self.kernel))
        self.stays_in_loops = False  # otherwise the exit is followed first, which finds the shortest fault
        self.keeps_to_small_inputs = not tracing  # a fault that needs a huge free input asks to assume it away
        self.interest: Interest | None = None
        self.partly_published = 0  # tokens of which a completion would publish some bytes, had they been divided
        self.work = 0  # steps that were performed; unlike time, it is the same on every machine
        self.watched = 0  # the work at the watchdog's last call
        self.watchdog: Callable[[], None] = lambda: None  # called now and then; it raises to end a long round
        self.boxes = boxes  # the bytes of tensor maps that the spec leaves out; None until they are inferred
        self.of_data: Sequence[Value] = ()  # conditions to which a concrete run keeps, so that it comes to a suspicion
        self.survey: Survey | None = None
        self.global_races: GlobalRaces | None = None  # if they are noted, and do not end a path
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
            values[program.guard] = values[program.presence] = 1
            groups.append(Group(cta, self.full, 0, values))
        state = State(
            groups, inputs.launch_facts(), sum(map(self.cta_threads, range(inputs.ctas))), issued=[0] * inputs.ctas
        )
        for condition in self.of_data:
            state.facts.assume(condition)
        for cta in range(inputs.ctas) if inputs.cluster_size > 1 else ():
            state.order.add(self.tokens.marker(("started", cta)), self.cta_threads(cta), 0, self.cta_threads(cta))
        if self.kernel.has(LaunchCheck):
            state.cause.add(self.earlier_launch, state.live, 0, self.holder("earlier launch"))
        return state

    @property
    def stays_first(self) -> bool:
        """Where facts are pooled, a loop's last exit covers the earlier ones. Else the first has the shortest fault."""
        return self.stays_in_loops or (self.interest is not None and self.interest.projects)

    @property
    def earlier_launch(self) -> int:
        """The token of its end."""
        return self.tokens.marker("earlier launch")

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
        # A store stays, since it tells a later read whose value to follow. Reads tell the indices of an array apart.
        if self.program.has_one_proxy and not (self.program.is_synchronous or self.program.array_loops):
            settled = tokens["shared"] & (tokens["read"] | tokens[Unit.CP_ASYNC])
        return ~settled, tokens["tmem"] if self.interest is None or rulings["tcgen05-fence-missing"] != "fine" else 0

    def blurred(self, slot: Slot, value: Value, tolerance: int = _FOR_SUMS) -> Value:
        """A pointer is never blurred, since it would lose its buffer."""
        if self.keeps_count(value):
            return gathered(value, self.threads)
        is_dull = self.precision.counts and not self.tracing and is_incidental(value)
        if isinstance(value, int) or not (is_dull or self.patience) or not value.parts:
            return value
        if self.kernel.origins.may_be_pointer(slot):
            return value
        bits = self.program.bits(slot)
        blurred = blur(value, bits) if is_dull else blur_if_large(value, bits, (self.patience or 0) * tolerance)
        self.blame.has_blurred |= blurred is not value and self.patience is not None  # else no run would be sharper
        return self._synonyms.first(blurred, bits) if self._synonyms and slot in self.program.agreed_on else blurred

    def keeps_count(self, value: Value) -> bool:
        return self.precision.counts and not self.tracing and is_tally(value)

    def exchanged(self, value: Value) -> Value:
        """As other threads get it."""
        if self.tracing or not (self.precision.counts or is_countable(value)):
            return value
        self.blame.could_count = True
        return counted(value, self.threads) if self.precision.counts else value

    def as_meant(self, node: Node, result: Value, inputs: Sequence[Value]) -> Value:
        """What an instruction gives if its signed operands have not overflowed, where this run takes that as given."""
        if not (self.precision.no_overflow and not self.tracing and _READS_SIGNED.fullmatch(node.instruction.opcode)):
            return result
        if (simpler := without_overflow(result, inputs[:2])) is not result:
            self.assume(NO_OVERFLOW)
        return simpler

    def rule_out_overflow(self, stage: Value) -> None:
        if not self.precision.short_loops and _counter_may_wrap(stage) and self.program.nested:
            raise TooCoarse(Precision(short_loops=True))

    def wish(self, more: Precision, insists: bool = True) -> None:
        self.blame.wishes |= more
        if insists or self.tracing:
            self.blame.needs |= more
        if not insists:
            self.blame.spare.update(more.stored)

    def uses(self, reduction: Reduction) -> bool:
        return reduction not in self.precision.without

    def assume(self, text: str) -> None:
        self.notes.assumptions[text] = None

    def allows(self, rule: str) -> bool:
        """Whether the model accepts a pattern silently; the proof then rests on it."""
        if self.model.rulings[rule] != "fine":
            return False
        self.assume(self.model.as_assumption(rule))
        return True
