"""One order of a large grid, at little cost: each cluster runs as far as it can before the next one starts."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property

from fenceproof.machine.run import Run


class RunInTurn(Run):
    """Each access to a flag happens at once and sees the last write. Only a spin that has seen that one waits."""

    @cached_property
    def polled(self) -> set[Hashable]:
        return set()

    def is_new(self, poll: Hashable) -> bool:
        is_new = poll not in self.polled
        self.polled.add(poll)
        return is_new
