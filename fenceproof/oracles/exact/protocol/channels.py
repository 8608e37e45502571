"""One phase of an mbarrier or one round of the cluster barrier: what its arrivals release and its waits acquire."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fenceproof.oracles.exact.events import Event, Scope
from fenceproof.oracles.exact.formula import and_
from fenceproof.oracles.exact.order import Link, Node
from fenceproof.oracles.exact.program.operations import Operation
from fenceproof.oracles.exact.protocol.timelines import Encoding, Point

FencedInits = Mapping[Point[Operation], Sequence[tuple[Node, str]]]  # what `fence.mbarrier_init` hands to an arrival


class Channel:
    """`hub` follows every arrival in execution. Releases gather in further hubs, one for each reach of their scope."""

    def __init__(self, encoding: Encoding, hub: Node, ctas: Sequence[int], previous: Channel | None = None) -> None:
        self._graph, self._patterns, self.hub = encoding.graph, encoding.patterns, hub
        done = self._graph.reached[hub]
        self._within = {cta: self._graph.node(done) for cta in ctas}
        self._across = {link: self._graph.node(done) for link in (Link.CAUSE, Link.NARROW_ARRIVAL) if len(ctas) > 1}
        for node in self._within.values():
            self._graph.connect(node, hub, Link.WEAKENED)
        if previous:
            for earlier, later in zip(previous.nodes(), self.nodes(), strict=True):
                self._graph.connect(earlier, later)

    def nodes(self) -> list[Node]:
        return [self.hub, *self._within.values(), *self._across.values()]

    def deliver(self, node: Node, cta: int, condition: str) -> None:
        """The completion of a copy into `cta`, which needs no scope."""
        self._graph.connect(node, self._within[cta], Link.CAUSE, condition)

    def send(self, event: Event, condition: str, inits: Sequence[tuple[Node, str]], narrow: bool = False) -> None:
        connect, own = self._graph.connect, self._within[event.place.cta]
        outlet = self._patterns.outlet(event, Scope.CTA)
        if outlet != event.node:
            connect(event.node, self.hub, Link.WEAKENED, condition)
        for source, when in [(outlet, condition), *((init, and_(condition, fenced)) for init, fenced in inits)]:
            if source is not None:
                connect(source, own, Link.CAUSE, when)
                if self._across and narrow:
                    connect(source, self._across[Link.NARROW_ARRIVAL], Link.NARROW_ARRIVAL, when)
        if self._across and event.scope >= Scope.CLUSTER:
            if (outlet := self._patterns.outlet(event, Scope.CLUSTER)) is not None:
                connect(outlet, self._across[Link.CAUSE], Link.CAUSE, condition)
            for init, fenced in inits:
                connect(init, self._across[Link.CAUSE], Link.CAUSE, and_(condition, fenced))

    def receive(self, event: Event, condition: str) -> None:
        connect = self._graph.connect
        connect(self.hub, event.node, Link.WEAKENED, condition)
        if (inlet := self._patterns.inlet(event, Scope.CTA)) is not None:
            connect(self._within[event.place.cta], inlet, Link.CAUSE, condition)
            if self._across:
                connect(self._across[Link.NARROW_ARRIVAL], inlet, Link.NARROW_ARRIVAL, condition)
        if (
            self._across
            and event.scope >= Scope.CLUSTER
            and (inlet := self._patterns.inlet(event, Scope.CLUSTER)) is not None
        ):
            connect(self._across[Link.CAUSE], inlet, Link.CAUSE, condition)
