"""What the steps of a run keep outside its states."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

from fenceproof.analyze.flow import Loop, Node
from fenceproof.isa.effects import Ref, Slot
from fenceproof.launch.types import SharedRegion
from fenceproof.machine.state.events import Event, Violation
from fenceproof.machine.state.footprints import How, Shape, Token
from fenceproof.machine.state.inputs import Memory
from fenceproof.machine.state.tables import Location
from fenceproof.terms.rankings import Ranking
from fenceproof.terms.term import Value

if TYPE_CHECKING:
    from fenceproof.machine.memory.places import Pieces
    from fenceproof.machine.memory.tensormaps import MapUse
    from fenceproof.machine.sync.phases import Site


class Interval(NamedTuple):
    """The slots that hold the ends of a binary search, and where those began."""

    low: Slot
    high: Slot
    gap: int  # the least between them while it goes on
    first: Value
    last: Value


class Memo:
    """Results that depend on no path."""

    def __init__(self) -> None:
        self.accesses: dict[Node, tuple[list[int], Pieces, How]] = {}  # the used results, their bytes, its kind
        self.rankings: dict[Ranking, int] = {}  # the distance that the first access with each had
        self.homes: dict[Ref | None, list[SharedRegion]] = {}
        self.spots: dict[Hashable, tuple[int, int]] = {}  # the CTA and offset of a shared address
        self.maps: dict[tuple[Node, int, int], MapUse] = {}
        self.factors: dict[Slot, int] = {}
        self.operands: dict[Hashable, Shape] = {}
        self.tensors: dict[Hashable, Memory] = {}
        self.sites: dict[tuple[int, int], Site] = {}
        self.pure_results: dict[Hashable, dict[Slot, Value] | None] = {}  # by region and inputs
        self.filled: dict[Hashable, bool] = {}  # whether some bytes hold data, by all that the answer rests on
        self.written = WrittenBytes()


class WrittenBytes:
    """Numbers the sets of shared bytes that hold data, so that a state holds only a small integer."""

    def __init__(self) -> None:
        self.sets = [0]
        self._numbers = {0: 0}
        self._grown: dict[tuple[int, Shape, int], int] = {}
        self._missing: dict[tuple[int, Shape, int], int] = {}

    def number(self, bits: int) -> int:
        if bits not in self._numbers:
            self._numbers[bits] = len(self.sets)
            self.sets.append(bits)
        return self._numbers[bits]

    def after(self, number: int, write: Token) -> int:
        if (key := (number, write.shape, write.base)) not in self._grown:
            self._grown[key] = self.number(self.sets[number] | write.bytes_from(0))
        return self._grown[key]

    def missing(self, number: int, read: Token) -> int:
        if (key := (number, read.shape, read.base)) not in self._missing:
            self._missing[key] = read.bytes_from(0) & ~self.sets[number]
        return self._missing[key]


class Met:
    """What some path has met. It words a finding, tells an error from a warning, or finds a mix that is refused."""

    def __init__(self) -> None:
        self.marked: dict[int, Token | Site] = {}  # what each marker stands for
        self.allocations: dict[int, Event] = {}  # the last one of each CTA
        self.inits: dict[tuple[int, int], int] = {}  # the tokens of each mbarrier's `init`
        self.init_events: dict[tuple[int, int], Event] = {}
        self.kept_terms: dict[Hashable, set[Hashable]] = {}  # of each inexact access, that have outlived a round
        self.relays: set[Node] = set()  # loads of what was stored from unwritten bytes
        self.unwritten: dict[Node, tuple[Violation, set[Node]]] = {}  # by read, its fault and what that is vague about
        self.forking_accesses: set[Node] = set()  # whose guards are decided, although no alarm has asked for it
        self.unsure_writes: dict[Token, None] = {}
        self.skipped_copies = Counter[int]()  # by CTA, a bit for each shared byte whose `cp.async` was predicated off
        self.bypassed_copies = Counter[int]()  # or lay behind a branch that was not taken
        self.common_in_teams: dict[Loop, set[tuple[int, int]]] = {}  # slots that a summary took to agree, in what tiles
        self.intervals: dict[tuple[Loop, int], Interval | None] = {}  # of the latest pass of those threads
        self.shares: dict[frozenset[Node], tuple[int, int]] = {}  # the lanes and the most of a counter's first add
        self.flag_sizes: dict[Location, int] = {}
        self.directions: dict[Hashable, set[bool]] = {}  # by tensor, whether a copy loads
        self.corners: dict[tuple[Hashable, ...], Node] = {}  # of boxes of unknown shape: tensor, is stored, coordinates
        self.pairs: set[bool] = set()  # whether a `tcgen05` instruction has `cta_group::2`
