"""A barrier that counts: the solver puts each arrival and each delivery of bytes into a phase."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

from fenceproof.oracles.exact.formula import FALSE, TRUE, and_, any_of, equal, integer, not_, or_, total
from fenceproof.oracles.exact.limits import TooLarge
from fenceproof.oracles.exact.order import EXECUTION, Link, Node
from fenceproof.oracles.exact.protocol.suspects import Actor, Rank, gap
from fenceproof.oracles.exact.protocol.timelines import Encoding

MAX_PARTS = 100  # of one barrier


@dataclass(frozen=True, slots=True, eq=False)
class Part:
    actor: Actor
    node: Node
    ready: str
    ran: str
    count: int
    bytes: int = 0  # expected if positive, delivered if negative


class Phases:
    """The caller connects each part to the hub of its phase."""

    def __init__(self, encoding: Encoding, name: str, parts: Sequence[Part], expected: str, least: int) -> None:
        if len(parts) > MAX_PARTS:
            raise TooLarge(f"{MAX_PARTS} arrivals on one barrier", parts[-1].actor.operation.instruction.line)
        self._encoding, self._formula, self._graph = encoding, encoding.formula, encoding.graph
        self._name, self.parts, self.expected = name, parts, expected
        most = sum(part.count for part in parts) // least
        self.members = {part: self._choose(part, least) for part in parts}
        self.arrived = [self._sum(k, "count") for k in range(most + 1)]
        self.owed = [self._sum(k, "bytes") for k in range(most + 1)]
        self.hubs: list[Node] = []
        self._last_moments: dict[int, Node] = {}
        for k in range(most + 1):
            self._formula.require(f"(<= {self.arrived[k]} {expected})")
            if k < most:
                complete = and_(self.done(k - 1), equal(self.arrived[k], expected), equal(self.owed[k], "0"))
                self.hubs.append(self._graph.node(complete))
        for part, member in self.members.items():
            encoding.can_proceed(part.ready, part.ran)
            for k in range(1, len(member)):
                self._formula.require(self.done(k - 1), member[k])
                self._graph.connect(self.hubs[k - 1], part.node, Link.TIMING, member[k])
            if not part.count:
                self._keep_open(part)
        self._suspect()

    def done(self, k: int) -> str:
        return TRUE if k < 0 else self._graph.reached[self.hubs[k]] if k < len(self.hubs) else FALSE

    def current(self, k: int) -> str:
        """Whether the execution ends in phase `k`."""
        return and_(self.done(k - 1), not_(self.done(k)))

    def member(self, part: Part, k: int) -> str:
        return self.members[part][k] if 0 <= k < len(self.members[part]) else FALSE

    def together(self, first: Part, second: Part, distance: int = 0) -> str:
        """Whether `second` falls `distance` phases after `first`."""
        return any_of(and_(flag, self.member(second, k + distance)) for k, flag in enumerate(self.members[first]))

    def last_moment(self, k: int) -> Node:
        """What sees phase `k` open comes before this node. A phase ends in the very step of its last part."""
        if k not in self._last_moments:
            moment = self._last_moments[k] = self._graph.node(self.done(k))
            members = {part: member for part in self.parts if (member := self.member(part, k)) != FALSE}
            flags = self._formula.one_of("last", len(members), self.done(k))
            for (part, member), is_last in zip(members.items(), flags, strict=True):
                self._formula.require(member, is_last)
                self._graph.connect(moment, part.node, Link.TIMING, is_last)
        return self._last_moments[k]

    def _choose(self, part: Part, least: int) -> list[str]:
        """The may set: only the arrivals that can come first can complete phases before this part."""
        later = self._graph.descendants(part.node, EXECUTION, surely=True)
        before = sum(other.count for other in self.parts if other is not part and other.node not in later)
        return self._formula.one_of("phase", before // least + 1, part.ran)

    def _sum(self, k: int, amount: str) -> str:
        counted = (part for part in self.parts if getattr(part, amount))
        return self._formula.name(total((self.member(p, k), integer(getattr(p, amount))) for p in counted), "Int")

    def _keep_open(self, part: Part) -> None:
        """Bytes count in a phase only if it was not complete already."""
        others = [(other, self._formula.name(self.together(part, other))) for other in self.parts if other is not part]
        earlier = {other: self._graph.earlier(other.node, part.node) for other, shares in others if shares != FALSE}
        arrival_follows = any_of(and_(shares, not_(earlier[o])) for o, shares in others if o.count and o in earlier)
        owed = total((and_(shares, earlier[o]), integer(o.bytes)) for o, shares in others if o.bytes and o in earlier)
        never_full = any_of(
            and_(flag, f"(< {self.arrived[k]} {self.expected})") for k, flag in enumerate(self.members[part])
        )
        self._formula.require(or_(arrival_follows, not_(equal(owed, "0")), never_full), part.ran)

    def _suspect(self) -> None:
        suspect, name = self._encoding.suspect, self._name
        for part in (part for part in self.parts if part.count):
            exceeds = (
                and_(self.current(k), f"(> (+ {arrived} {part.count}) {self.expected})")
                for k, arrived in enumerate(self.arrived)
            )
            when = and_(part.ready, not_(part.ran), any_of(exceeds))
            suspect(
                Rank.ARRIVALS, "arrival-mismatch", f"{name} can get more arrivals than it expects", when, part.actor
            )
        for early, late in permutations(self.parts, 2):
            if early.node not in self._graph.descendants(late.node, EXECUTION, surely=True):
                rank, kind, what = (
                    (Rank.ARRIVALS, "arrival-mismatch", "an arrival")
                    if late.count
                    else (Rank.BYTES, "tx-mismatch", "bytes")
                )
                message, missing = (
                    f"{what} can fall into either of two phases of {name}",
                    gap(EXECUTION, early.node, late.node),
                )
                suspect(rank, kind, message, self.together(early, late, 1), late.actor, early.actor, gaps=[missing])
