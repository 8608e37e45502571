"""Single orders of the flags, for runs in which there are too many to try them all."""

from __future__ import annotations

from random import Random

from fenceproof.machine.rings.ring import Ring
from fenceproof.machine.scheduler import Pause, Scheduler
from fenceproof.machine.state.tables import State
from fenceproof.prove.search import Option, Order


def newest_values(options: list[Option], spinning: set[int]) -> list[Option]:
    """The cheapest: a spin is asked only when nothing else can move."""
    return sorted((option for option in options if not option[1]), key=lambda option: option[0] in spinning)


def oldest_values(options: list[Option], spinning: set[int]) -> list[Option]:
    """The first CTA runs ahead, and each wait learns as little as it can."""
    return sorted(options, key=lambda option: (option[0], -option[1]))


def shuffled_order(seed: int) -> Order:
    """It depends on nothing but its arguments, so that a run can be repeated."""

    def order(options: list[Option], spinning: set[int]) -> list[Option]:
        return Random(f"{seed} {options} {sorted(spinning)}").sample(options, len(options))

    return order


class SchedulerInTurn(Scheduler):
    """For a `RunInTurn`. The clusters rest until each has had its first turn."""

    _cluster = 0

    def advance(self, state: State, turning: tuple[Ring, ...] = ()) -> Pause:
        size = self.run.inputs.cluster_size
        while self._cluster < len(self.run.inputs.clusters) - 1:
            # One resting group keeps the scheduler from judging the state.
            *others, last = (group for group in state.groups if group.cta // size != self._cluster)
            state.groups[:] = [*(group for group in state.groups if group.cta // size == self._cluster), last]
            last.resting, state.turn = True, 0
            try:
                super().advance(state, turning)
            finally:
                last.resting = False
                state.groups += others
            self._cluster += not any(group.resting for group in state.groups)
            for group in state.groups:
                group.resting = False
        return super().advance(state, turning)
