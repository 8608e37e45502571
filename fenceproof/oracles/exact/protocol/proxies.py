"""Which proxy fences cover which memory."""

from __future__ import annotations

from fenceproof.oracles.exact.program.operations import ProxyFence, Region
from fenceproof.oracles.exact.protocol.suspects import Guarded
from fenceproof.oracles.exact.protocol.timelines import Encoding


class Proxies:
    def __init__(self, encoding: Encoding) -> None:
        self._ctas, self._fences = encoding.program.layout.ctas, list(encoding.points(ProxyFence))
        self._covering: dict[tuple[Region, int | None], Guarded] = {}

    def covering(self, region: Region, only_in: int | None = None) -> Guarded:
        """The fences, of any CTA or of one, that join the generic and async proxies for `region`."""
        if (region, only_in) not in self._covering:
            self._covering[region, only_in] = tuple(
                (fence.node, fence.guard)
                for fence in self._fences
                if only_in in (None, cta := fence.agent.thread.place.cta)
                and self._space(region, cta) in fence.operation.spaces
            )
        return self._covering[region, only_in]

    def _space(self, region: Region, cta: int) -> str | None:
        if region.cta is None or region.cta == cta:
            return "global" if region.cta is None else "shared::cta"
        return "shared::cluster" if self._ctas[region.cta].cluster == self._ctas[cta].cluster else None
