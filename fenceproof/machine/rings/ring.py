"""A ring, and what one turn of it does to memory: where each byte goes, and which barriers change their parity."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import or_

from msgspec import Struct, field

from fenceproof.analyze.flow import Loop, Node
from fenceproof.machine.state.events import StartOver
from fenceproof.machine.state.footprints import Region, Token
from fenceproof.machine.state.tables import Group
from fenceproof.machine.sync.phases import Site
from fenceproof.terms.term import Atom

BarrierKey = tuple[int, int]


class Asymmetric(Exception):
    """A step does not do the same at every position of a ring."""


class Ring(Struct, eq=False):
    turn: Atom  # how far it has turned
    loops: set[Loop]  # in which its cursors move on
    moves: dict[Region, dict[int, int]] = field(default_factory=dict)  # by distance, a bit for each byte
    flips: set[BarrierKey] = field(default_factory=set)  # barriers whose successor has the other parity
    starts_after: set[Node] = field(default_factory=set)  # instructions before its loops that name one position
    ends_at: set[Node] = field(default_factory=set)  # instructions after its loops at which each position is a case
    is_dropped: bool = False
    growths: int = 0
    probed: dict[Hashable, list[Token | Site]] = field(default_factory=dict)  # what a step reaches, by its operands

    # Of the search that is running.
    successors: dict[Token, Token] = field(default_factory=dict)
    still: dict[Region, int] = field(default_factory=dict)
    unflipped: set[BarrierKey] = field(default_factory=set)
    is_relied_on: Callable[[Ring], bool] = lambda ring: False  # a state that is still to be followed has been turned
    lies_ahead: Callable[[Group], bool] = lambda group: False  # these threads have yet to run one of its loops
    quiet_rounds: int = 0  # since it last grew

    @property
    def period(self) -> int:
        return self.turn.high + 1

    def start_search(self, is_relied_on: Callable[[Ring], bool]) -> None:
        self.successors, self.still, self.unflipped, self.is_relied_on = {}, {}, set(), is_relied_on

    def _grow(self) -> bool:
        self.growths, self.quiet_rounds = self.growths + 1, 0
        return self.is_relied_on(self)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Only the claims for all positions of a step together leave a turn a permutation."""
        before = {region: moves.copy() for region, moves in self.moves.items()}, self.flips.copy()
        try:
            yield
        except Exception:
            self.moves, self.flips = before
            raise

    def moving(self, region: Region) -> int:
        return reduce(or_, self.moves.get(region, {}).values(), 0)

    def distance(self, region: Region, offset: int, size: int) -> int | None:
        """How far some bytes move; None if they part."""
        wanted = (1 << size) - 1 << offset
        found = ((far, part) for far, bits in self.moves.get(region, {}).items() if (part := bits & wanted))
        far, part = next(found, (0, wanted))
        return far if part == wanted else None

    def moved(self, region: Region, bits: int) -> int:
        """Where some bytes are after one turn."""
        moves = self.moves.get(region, {})
        parts = ((bits & own) << far if far > 0 else (bits & own) >> -far for far, own in moves.items())
        return sum(parts) | bits & ~self.moving(region)

    def claim_move(self, region: Region, bits: int, distance: int) -> bool:
        """Notes that a step needs these bytes to move so far. Gives whether that was relied on not to happen."""
        if not distance:
            if bits & self.moving(region):
                raise Asymmetric
            self.still[region] = self.still.get(region, 0) | bits
            return False
        moves = self.moves.setdefault(region, {})
        if not (new := bits & ~moves.get(distance, 0)):
            return False
        if new & self.moving(region) or region.space == "global":
            raise Asymmetric
        moves[distance] = moves.get(distance, 0) | new
        return self._grow() or bool(new & self.still.get(region, 0))

    def claim_flip(self, key: BarrierKey, flips: int) -> bool:
        """The same for the parity of a barrier."""
        if not flips:
            if key in self.flips:
                raise Asymmetric
            self.unflipped.add(key)
        elif key not in self.flips:
            self.flips.add(key)
            return self._grow() or key in self.unflipped
        return False

    def refuse(self, node: Node, group: Group) -> StartOver:
        """Gives up the symmetry up to an instruction or from it on, or altogether if it lies in the ring's loops."""
        if node in self.starts_after | self.ends_at or not self.loops.isdisjoint(node.block.loops):
            self.is_dropped = True
        (self.starts_after if self.lies_ahead(group) else self.ends_at).add(node)
        return StartOver()


class Unturn(Exception):
    """The running step needs to know the position of a ring."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
