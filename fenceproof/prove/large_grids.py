"""One order of the grid that the spec gives, and of those at the landmarks of a protocol, as far as that is cheap."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from math import prod

from fenceproof.analyze import Kernel
from fenceproof.analyze.flow import Node
from fenceproof.machine.state.inputs import MODERATE_GRID
from fenceproof.prove.engine import Engine, is_small_grid
from fenceproof.prove.landmarks import Landmark, Landmarks
from fenceproof.prove.likely_launches import along
from fenceproof.prove.orders import newest_values
from fenceproof.prove.small_grids import SmallGrids, is_interpretable
from fenceproof.ptx.syntax import Dim3

_EFFORT = 150_000_000  # the steps of all CTAs times all threads, since each step looks at what every thread knows
_FEWEST_THREADS = 128  # fewer cost as much


def _slices(grid: Dim3) -> list[Dim3]:
    """With one axis whole, whose size may be compiled in, and two clusters along the others."""
    x, y, z = (min(count, 2) for count in grid)
    return sorted({(grid[0], y, z), (x, grid[1], z), (x, y, grid[2])} - {grid, (x, y, z)}, key=lambda g: (prod(g), g))


class LargeGrids:
    def __init__(self, kernel: Kernel, engine: Engine, small: SmallGrids, has_lapse: Callable[[Node], bool]) -> None:
        self._small, self._tally, self._launch = small, engine.tally, kernel.launch
        self._runner = SmallGrids(kernel, engine, has_lapse, stands_beside=small)
        self._effort, self._has_lapse = 0, any(map(has_lapse, kernel.flow.nodes))

    def search(self, landmarks: Landmarks) -> Landmark | None:
        """Gives a landmark that no run has come to."""
        launch, searched, size = self._launch, self._small.searched, prod(self._launch.cluster)
        if is_small_grid(launch):
            return None
        most = {grid.index(max(grid)): MODERATE_GRID // size for grid in self._small.grids}
        if launch.grid:
            x, y, z = given = [n // each for n, each in zip(launch.grid, launch.cluster, strict=True)]
            most, fits_no_other = {axis: given[axis] for axis in most}, not searched.widest
            is_whole = self._run((x, y, z))
            if fits_no_other and (is_whole or any(map(self._run, _slices((x, y, z))))):
                searched.hung, searched.unanswered = set(), set()
            if is_whole:
                return None
        done: set[tuple[int, int]] = set()
        for landmark in landmarks.beyond(max(searched.widest // size, 3), most) if searched.widest else ():
            count, axis = min(landmark.clusters + 1, most[landmark.axis]), landmark.axis
            if (count, axis) not in done and not self._tally.errors:
                grid = (x, y, z) if launch.grid else along(axis, count)
                few = [along(axis, index, 0) for index in (0, 1, count - 2, count - 1)]
                if not (launch.grid is None and self._run(grid)) and (landmark.counts or not self._run(grid, few)):
                    return landmark
                done.add((count, axis))
        return None

    def _run(self, grid: Dim3, few: list[Dim3] | None = None) -> bool:
        """Whether it came to its end."""
        threads = max(self._launch.threads, _FEWEST_THREADS) * prod(self._launch.cluster)
        effort = self._small.work_of_cluster * len(few or range(prod(grid))) ** 2 * threads
        if self._tally.errors or self._small.searched.unconfirmed or self._effort + effort > _EFFORT:
            return False
        self._effort += effort
        samples = list(islice(self._runner.launches([grid], few), 1))
        ends = any(map(self._runner.run_in_turn, samples))
        if ends and self._has_lapse and not (few or self._tally.errors) and is_interpretable(self._launch, prod(grid)):
            self._small.search_races(samples[0], newest_values)  # a run in turn takes every release as given
        return ends
