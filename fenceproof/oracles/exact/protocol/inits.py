"""The lives of an mbarrier: each runs from an init to an invalidation or to the next init."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, product

from fenceproof.oracles.exact.events import Scope
from fenceproof.oracles.exact.formula import and_, any_of, not_
from fenceproof.oracles.exact.order import EXECUTION, FULL_STRENGTH, Link, Node
from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.operations import Operation, Span
from fenceproof.oracles.exact.protocol.proxies import Proxies
from fenceproof.oracles.exact.protocol.suspects import Gap, Guarded, Rank, Suspect, gap
from fenceproof.oracles.exact.protocol.timelines import Encoding, Point

_SAME = "same-value-writes"
_NARROW, _RELAXED = "remote-arrive-at-cta-scope", "init-behind-relaxed-cluster-barrier"


@dataclass(slots=True)
class Life:
    inits: list[Point[ops.Init]] = field(default_factory=list)  # on paths that exclude each other, or twins
    uses: list[Point[Operation]] = field(default_factory=list)


class Inits:
    def __init__(self, encoding: Encoding, proxies: Proxies) -> None:
        self._encoding, self._proxies = encoding, proxies
        # Paths from an init start at a node of its own, so that `fence.mbarrier_init` can release it alone.
        self._origins: dict[Point[Operation], Node] = {}
        self.fenced: dict[Point[Operation], list[tuple[Node, str]]] = {}  # what that fence hands to each arrival
        for timeline in encoding.timelines.values():
            fences: dict[Point[Operation], list[str]] = {}
            for point in timeline.points:
                if isinstance(point.operation, ops.Init):
                    self._origins[point], fences[point] = encoding.graph.node(point.ran), []
                    encoding.graph.connect(self._origins[point], point.node)
                elif isinstance(point.operation, ops.InitFence):
                    fences = {init: [*guards, point.guard] for init, guards in fences.items()}
                elif isinstance(point.operation, ops.Signal | ops.ClusterBarrier):
                    self.fenced[point] = [(self._origins[i], and_(i.guard, any_of(f))) for i, f in fences.items() if f]

    def lives(self, barrier: Span, points: Sequence[Point[Operation]]) -> list[Life]:
        """Gives each use to the last init that may precede it. That is a guess, which `suspect` checks."""
        inits = [init for init in self._encoding.points(ops.Init) if init.operation.barrier == barrier]
        later = {init: self._encoding.graph.descendants(init.node, EXECUTION, surely=False) for init in inits}
        lives = [Life()]
        for init in sorted(inits, key=lambda init: sum(init.node in nodes for nodes in later.values())):
            rivals = (other for other in lives[-1].inits if not self._are_twins(init, other))
            if any(v.both(init.operation.guard, other.operation.guard) != 0 for other in rivals):
                lives.append(Life())
            lives[-1].inits.append(init)
        for use in (point for point in points if not isinstance(point.operation, ops.Init)):
            follows = (
                life
                for life in reversed(lives)
                for init in life.inits
                if use.node in later[init] and v.both(init.operation.guard, use.operation.guard) != 0
            )
            next(follows, lives[0]).uses.append(use)
        return lives

    def _are_twins(self, first: Point[ops.Init], second: Point[ops.Init]) -> bool:
        """Whether two threads run one init with the same count, which writes the same value."""
        a, b, positions = first.operation, second.operation, self._encoding.folding.positions
        alike = (a.instruction, a.count, positions[a]) == (b.instruction, b.count, positions[b])
        return alike and first.agent is not second.agent and self._encoding.model.rulings[_SAME] != "error"

    def _suspect_twins(self, name: str, life: Life) -> None:
        twins = [init for init in life.inits if any(self._are_twins(init, other) for other in life.inits)]
        for init, use in product(twins, life.uses):
            actors, late = (
                (use.actor(f"uses {name}"), init.actor("initializes it")),
                gap(Link.CAUSE, init.node, use.before),
            )
            message = f"{name} can be in use while a thread still initializes it"
            self._encoding.suspect(
                Rank.LIFETIME, "barrier-init", message, and_(use.ready, init.guard), *actors, gaps=[late]
            )
        if twins:
            actors = twins[1].actor(f"initializes {name}"), twins[0].actor(f"initializes {name}")
            both = and_(twins[0].ran, twins[1].ran)
            self._encoding.add(
                Suspect(Rank.PATTERN, "data-race", f"several threads initialize {name}", both, actors, rule=_SAME)
            )

    def suspect(self, barrier: Span, name: str, lives: Sequence[Life], ends: Mapping[Point[Operation], Node]) -> None:
        """`ends` has the node at which a use is over, where that is not its own."""

        def suspect_late_uses(life: Life, end: Point[Operation], verb: str, noun: str) -> None:
            for use in (use for use in life.uses if use is not end):
                unfinished = [gap(EXECUTION, ends.get(use, use.node), end.node)]
                actors, message = (use.actor(f"uses {name}"), end.actor(verb)), f"{name} can be in use at its {noun}"
                self._encoding.suspect(
                    Rank.LIFETIME, "barrier-init", message, and_(use.ready, end.ran), *actors, gaps=unfinished
                )

        for life in lives:
            self._suspect_twins(name, life)
            for use in life.uses:
                self._suspect_early_use(barrier, name, life.inits, use)
                if isinstance(use.operation, ops.Invalidate):
                    suspect_late_uses(life, use, "invalidates it", "invalidation")
        for earlier, later in combinations(lives, 2):
            for second in later.inits:
                suspect_late_uses(earlier, second, "initializes it again", "next init")
            invalidated = any_of(use.ran for use in earlier.uses if isinstance(use.operation, ops.Invalidate))
            for first, second in product(earlier.inits, later.inits):
                self._suspect_second_init(name, first, second, invalidated)

    def _suspect_second_init(
        self, name: str, first: Point[ops.Init], second: Point[ops.Init], invalidated: str
    ) -> None:
        actors, both = tuple(init.actor(f"initializes {name}") for init in (second, first)), and_(first.ran, second.ran)
        unordered = (gap(Link.CAUSE, first.node, second.node),)
        self._encoding.add(
            Suspect(Rank.DOUBLE_INIT, "barrier-init", f"two threads initialize {name} at once", both, actors, unordered)
        )
        message = f"{name} is initialized again without `mbarrier.inval`"
        reused = Suspect(Rank.PATTERN, "barrier-init", message, and_(both, not_(invalidated)), actors)
        self._encoding.add_with_excuses(reused, ["idle-barrier-reused"], lambda accepted: None if accepted else [])

    def _suspect_early_use(
        self, barrier: Span, name: str, inits: Sequence[Point[ops.Init]], use: Point[Operation]
    ) -> None:
        encoding = self._encoding
        origins = tuple((self._origins[init], init.guard) for init in inits)
        sites = tuple((init.guard, init.actor(f"initializes {name}")) for init in inits)
        message = f"{name} can be used before its init is visible"
        suspect = Suspect(Rank.LIFETIME, "barrier-init", message, use.ready, (use.actor(f"uses {name}"),), (), sites)
        cluster_waits = tuple((p.node, p.guard) for p in encoding.points(ops.ClusterBarrier) if p.operation.waits)

        def unseen(accepted: Collection[str]) -> list[Gap]:
            order = Link.CAUSE | Link.NARROW_ARRIVAL if _NARROW in accepted else Link.CAUSE
            relaxed = [Gap(FULL_STRENGTH, origins, use.before, cluster_waits)] if _RELAXED in accepted else []
            return [Gap(order, origins, use.before), *relaxed]

        is_copy, in_cluster = isinstance(use.operation, ops.Copy), encoding.program.layout.cluster_size > 1
        encoding.add_with_excuses(
            suspect, [_NARROW] * in_cluster + [_RELAXED] * (bool(cluster_waits) and not is_copy), unseen
        )
        if isinstance(use.operation, ops.Copy) and use.operation.bulk:
            own = ".shared::cta.global" in use.operation.instruction.opcode
            rule = "init-unfenced-cta-copy" if own else "init-unfenced-cluster-copy"
            unfenced = [Gap(FULL_STRENGTH, origins, use.before, self._fences(barrier, inits))]
            message = f"a bulk copy completes on {name}, whose init no fence follows"
            suspect = replace(suspect, message=message, fix="put `fence.mbarrier_init.release.cluster` after the init")
            encoding.add_with_excuses(suspect, [rule], lambda accepted: None if accepted else unfenced)

    def _fences(self, barrier: Span, inits: Sequence[Point[ops.Init]]) -> Guarded:
        releases = (
            (point.node, point.guard)
            for agent in dict.fromkeys(init.agent for init in inits)
            for point in self._encoding.timelines[agent].points
            if isinstance(point.operation, ops.InitFence)
            or any(e.release and e.scope >= Scope.CLUSTER for e in point.events)
        )
        return (*releases, *self._proxies.covering(barrier.region))
