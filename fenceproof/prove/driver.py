"""The one place where precision grows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from msgspec import Struct

from fenceproof.analyze import Precision
from fenceproof.errors import Undecided
from fenceproof.machine.state.events import TooCoarse


class Driver(Struct):
    precision: Precision
    follows_all_global: bool = True  # once flags in global memory are interleaved

    @contextmanager
    def attempt(self) -> Iterator[Precision]:
        """A block that proves too coarse ends quietly, and the next one gets all that it asked for."""
        try:
            yield self.precision
        except TooCoarse as alarm:
            self.grant(alarm.needed)

    def grant(self, more: Precision) -> None:
        if (finer := self.precision | more) == self.precision:
            raise Undecided("internal error: a refinement of the search changed nothing") from None
        all_global = self.follows_all_global and (finer.all_global or "global" in finer.flags)
        self.precision = replace(finer, unrolled=finer.unrolled | finer.exact, all_global=all_global)
