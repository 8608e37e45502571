"""What a run learns over all its paths, for the report and for the next run."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from msgspec import Struct, field

from fenceproof.analyze import Precision
from fenceproof.analyze.flow import Loop, Node
from fenceproof.isa.effects import Scope, Unit
from fenceproof.launch.types import ParamKey, TensorMap
from fenceproof.machine.state.events import Violation
from fenceproof.machine.state.inputs import Memory
from fenceproof.machine.state.tables import State
from fenceproof.terms.term import Atom, Value


class Logged(Struct, frozen=True):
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


class Seen(Struct):
    """What an instruction did, over all paths."""

    verb: str = ""
    unit: Unit = Unit.NONE
    lanes: int = 0
    targets: dict[Any, None] = field(default_factory=dict)


class GlobalRaces(Struct):
    """Those that a run went past."""

    nodes: set[Node] = field(default_factory=set)
    statement_collides: bool = False  # plain stores of one statement in one CTA, in an unnamed buffer
    colliding: dict[Node, bool] = field(default_factory=dict)  # those of two CTAs, and whether a flag was read before


class Obligation(NamedTuple):
    claim: str  # that is not proved
    blamed: frozenset[Node]  # accesses whose exact guards and addresses would decide it


class Notes:
    def __init__(self) -> None:
        self.assumptions: dict[str, None] = {}
        self.limits: dict[str, int] = {}  # behaviour that was not explored, with its PTX line
        self.warnings: dict[tuple[str, Node], Violation] = {}
        self.errors: list[tuple[Violation, State]] = []  # after which the run goes on
        self.reported: set[tuple[str, Node]] = set()
        self.open: dict[tuple[str, Node], Obligation] = {}  # by kind and instruction
        self.accepted: dict[tuple[str, Node], str] = {}  # claims that the user takes for granted
        self.log: dict[Logged, dict[tuple[int, int], Node]] = {}  # start and size
        self.logged: set[Node] = set()
        # Of each piece in a trusted buffer, with all the conditions of each path to it.
        self.loggers: dict[tuple[Logged, tuple[int, int], Node], list[list[Value]]] = {}
        self.seen: dict[Node, Seen] = {}
        self.visited: set[Node] = set()  # instructions that some thread has come to
        self.unchecked: set[Node] = set()  # accesses that have reached global memory that is not checked
        self.unchecked_tensors: dict[Hashable, Node] = {}  # with a copy that reaches each
        self.sides: set[tuple[Node, int]] = set()  # that were taken, of branches that are not `Branch.is_plain`
        self.zeroed_flags: set[Node] = set()  # accesses to flags that were taken to hold 0 at launch
        self.leans_on_layout = False  # an access was aligned although its variable is not
        self.barrier_counts: dict[str, int | None] = {}
        self.inferred: dict[int, Hashable] = {}  # the map of each PTX line that has used an inferred box
        self.maps_used: dict[ParamKey, TensorMap] = {}


class Blame:
    """The approximations that a run has used, and the `Precision` that it asks for."""

    def __init__(self) -> None:
        self.has_blurred = self.has_forgotten_numbers = self.has_widened_index = False
        self.could_count = False  # threads have exchanged what may be their shares of a count
        self.splits: set[Value] = set()  # the conditions on which it has forked
        self.bounded_by: dict[Node, set[Atom]] = {}  # the unknowns in the guard and address of each inexact access
        self.summarized: set[Loop] = set()
        self.lengths: set[Value] = set()  # the conditions under which their iterations run
        self.searches: dict[Atom, Loop] = {}  # those that all threads run alike, by the iteration of a pass
        self.has_endless_store = False  # one of them stores, and initializes nothing since its counter may overflow
        self.optional: set[Node] = set()  # instructions of a warp that were run under a guard, and so ordered less
        self.guessed: set[Hashable] = set()  # buffers from which a read got any value, since they were not followed
        self.wishes = Precision()  # which are granted all at once
        self.needs = Precision()  # those without which it proves nothing; the rest wait for an alarm
        self.spare: set[Node] = set()  # stores whose values a concrete run needs, and a proof may do without
