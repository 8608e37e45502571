"""Moves a concrete launch to one that meets the relations of the spec, such as `grid.x == p2`."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import starmap
from typing import cast

from fenceproof.analyze import Kernel
from fenceproof.launch.samples import Sample
from fenceproof.machine.state.inputs import Inputs
from fenceproof.prove.reproduce import smallest
from fenceproof.terms import algebra as t
from fenceproof.terms.facts import Contradiction
from fenceproof.terms.path import NoAnswer, Solver
from fenceproof.terms.rewrite import substitute
from fenceproof.terms.term import Atom, stride, symbols_of


def is_allowed(kernel: Kernel, sample: Sample) -> bool:
    try:
        Inputs(kernel, sample=sample).launch_facts()
    except Contradiction:
        return False
    return True


def fitted(kernel: Kernel, solver: Solver, sample: Sample, keeps_grid: bool = False) -> Sample:
    """Each number stays as it is if the earlier ones allow that. Without a solution, nothing changes."""
    if not (kernel.launch.relations or kernel.launch.grid_relations) or is_allowed(kernel, sample):
        return sample
    inputs = Inputs(kernel)
    known = inputs.launch_facts().conditions()
    related = symbols_of(known)
    terms = {key: field.value for key, field in sorted(inputs.fields.items()) if key in sample.values}
    terms = {key: term for key, term in terms.items() if not related.isdisjoint(symbols_of([term]))}
    sizes = [(term, sample.values[key][1]) for key, term in terms.items()]
    grid = list(zip(inputs.cluster_counts, sample.grid, strict=True))
    known += starmap(t.equal, grid if keeps_grid else ())
    solver.ask_about("a launch meets the relations of the spec")
    with suppress(NoAnswer):
        chosen: dict[Atom, int] = {}
        for term, wanted in (*sizes, *grid):
            if solver.example([*known, t.equal(term, wanted)], precise=True, quick=True):
                known.append(t.equal(term, wanted))
                chosen |= {symbol: wanted // stride(term) for symbol in symbols_of([term])}
        others = smallest(solver, known, sorted(related - chosen.keys(), key=lambda symbol: symbol.index))
        if others is not None and solver.example(known, precise=True, quick=True):
            chosen |= others
            x, y, z = (cast(int, substitute(count, chosen)) for count in inputs.cluster_counts)
            values = {key: (sample.values[key][0], cast(int, substitute(term, chosen))) for key, term in terms.items()}
            return replace(sample, grid=(x, y, z), values={**sample.values, **values})
    return sample
