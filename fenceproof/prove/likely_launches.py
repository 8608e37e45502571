"""Made-up launches of a few CTAs. Strides are large and unrelated, so that no two rows meet by chance."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, product, repeat
from math import prod
from random import Random
from typing import NamedTuple

from fenceproof.analyze import Kernel
from fenceproof.analyze.parameter_roles import ParameterRoles, Role
from fenceproof.launch.samples import Sample
from fenceproof.launch.types import ParamKey
from fenceproof.prove.relations import fitted, is_allowed
from fenceproof.prove.sampling import Sampler
from fenceproof.ptx.syntax import Dim3
from fenceproof.terms.path import Solver

_DRAWS, _FITTED = 60, 3  # the second for each grid, since the solver is asked
_SIZES, _TRIPS = (
    (1296, 48, 208, 400, 80, 16, 3),
    (2, 5, 208, 48, 1),
)  # taken in order twice, then at random
_SCALES = (40, 2000)  # of the data. The second gives a sequence several tiles
_STRIDES = range(1 << 12, 1 << 14, 64)


class Meeting(NamedTuple):
    """A launch in which two clusters may touch the same bytes."""

    grid: Dim3  # in clusters
    clusters: tuple[Dim3, Dim3]
    values: tuple[tuple[ParamKey, int], ...]  # of the parameters that count something
    is_on_data: bool  # the addresses come from a table
    is_sure: bool  # they come from no flag, and from nothing else that was left unknown


def along(axis: int, value: int, others: int = 1) -> Dim3:
    return value if axis == 0 else others, value if axis == 1 else others, value if axis == 2 else others


def likely_launches(
    kernel: Kernel, solver: Solver, roles: ParameterRoles, grids: list[Dim3], few: list[Dim3] | None = None
) -> Iterator[Sample]:
    """Those that the spec allows. `grids` count clusters. All of them run, or else a `few`."""
    sampler, launch = Sampler(kernel), kernel.launch
    for number, grid in zip(range(_DRAWS), cycle(grids)):
        dice, turn = Random(number), number // len(grids)
        choices = {Role.COUNT: [prod(grid)], Role.TRIPS: _TRIPS, Role.SIZE: _SIZES, Role.STRIDE: _STRIDES}
        if roles.derives_counts:  # such as the tiles that the CTAs share out; as many as CTAs would keep them apart
            choices[Role.COUNT] = (prod(grid), prod(grid) + 1, 1, 2, 3)
        choices[Role.SHIFT] = choices[Role.RECIPROCAL] = (0,)
        choices[Role.ENTRY] = (0, 1)
        choices[Role.FILTER] = (0,) if turn % 2 else _SIZES  # a mask of 0 lets all data pass
        sample = sampler.draw(repeat(-1), "rising", _SCALES[turn == 1], dice, first=True)
        values = dict(sample.values)
        for key, (size, drawn) in values.items():
            role, given = roles.of(key), launch.params.get(key)
            in_order = choices[role][:2] if role is not Role.STRIDE else ()
            value = in_order[turn] if turn < len(in_order) else dice.choice(choices[role])
            if given:
                step = given.multiple_of
                values[key] = size, max(-(-given.low // step), min(given.high // step, -(-value // step))) * step
            elif drawn == -1:  # not a float or a truth value
                values[key] = size, value
        clusters = tuple(few or ((x, y, z) for z, y, x in product(*map(range, reversed(grid)))))
        sample = replace(sample, grid=grid, clusters=clusters, values=values)
        sample = fitted(kernel, solver, sample, keeps_grid=True) if turn < _FITTED else sample
        if is_allowed(kernel, sample):
            yield sample


def with_value(kernel: Kernel, sample: Sample, key: ParamKey, value: int) -> Sample | None:
    given = kernel.launch.params.get(key)
    if key not in sample.values or (given and (not given.low <= value <= given.high or value % given.multiple_of)):
        return None
    changed = replace(sample, values={**sample.values, key: (sample.values[key][0], value)})
    return changed if is_allowed(kernel, changed) else None
