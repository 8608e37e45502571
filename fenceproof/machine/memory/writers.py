"""What the threads that made some stores knew, as the threads that read those bytes see it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fenceproof.isa.layouts import Ints
from fenceproof.machine.state.footprints import Token
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import members, restrict, shuffled, truth_of_mask
from fenceproof.terms.term import Value, thread_values


class Wanted(NamedTuple):
    """One run of bytes for each reader."""

    threads: int  # of the CTA
    readers: Ints
    starts: Ints
    ends: Ints

    @staticmethod
    def byte(threads: int, lanes: int, offsets: Value) -> Wanted:
        readers = np.array(members(lanes))
        starts = np.array(thread_values(offsets, threads))[readers]
        return Wanted(threads, readers, starts, starts + 1)

    def touch(self, bits: int) -> Value:
        runs = zip(self.readers.tolist(), self.starts.tolist(), self.ends.tolist(), strict=True)
        return truth_of_mask(sum(1 << reader for reader, a, b in runs if bits >> a & (1 << b - a) - 1), self.threads)

    def of_writers(self, stores: Iterable[tuple[Token, Value]]) -> Iterator[tuple[Value, Value]]:
        """For each store with a condition: whether one of its threads wrote the whole run, and that one's condition."""
        for store, condition in stores:
            shape, order = store.shape, np.argsort(store.shape.starts)
            found = order[np.searchsorted(shape.starts[order] + store.base, self.starts, "right") - 1]
            inside = (shape.starts[found] + store.base <= self.starts) & (self.ends <= shape.ends[found] + store.base)
            sources = np.arange(self.threads)
            sources[self.readers[inside]] = shape.owners[found[inside]]
            if served := sum(1 << reader for reader in self.readers[inside].tolist()):
                yield (
                    truth_of_mask(served, self.threads),
                    restrict(shuffled(condition, tuple(sources.tolist())), served),
                )

    def are_written(self, missing: int, stores: Iterable[tuple[Token, Value]]) -> Value:
        covered = t.negate(self.touch(missing))
        for is_served, guard in self.of_writers(stores):
            covered = t.either(covered, t.both(is_served, guard))
        return covered
