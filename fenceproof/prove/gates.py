"""Changes a made-up launch so that it passes the kernel's tests of its parameters, and comes to its flags."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from fenceproof.analyze import Kernel
from fenceproof.analyze.flow import Node
from fenceproof.launch.samples import Sample
from fenceproof.prove.graph_terms import GraphTerms
from fenceproof.prove.likely_launches import with_value
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import substitute
from fenceproof.terms.term import Term, Value, atoms_in, symbols_of

_VALUES = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256, 1024, 0)


class Gates:
    def __init__(self, kernel: Kernel, terms: GraphTerms) -> None:
        self._kernel, self._terms = kernel, terms
        reads = kernel.global_flag_reads
        targets = [read for read in reads if read in kernel.spins] or reads
        self._gates = [list(self._conditions(target)) for target in reversed(targets)]

    def _conditions(self, target: Node) -> Iterator[Value]:
        """Of the branches that can skip it, and of those that can trap before or after it."""
        flow = self._kernel.flow
        skipping = set(flow.deciders.get(target.block, ()))
        for block in flow.blocks:
            if (branch := block.branch) is None or branch.guard is None or block.traps:
                continue
            sides = block.successors[0], block.successors[-1]
            # From its join, only a later iteration comes to the target.
            leads = [side is not flow.join[block] and flow.reaches(side, target.block) for side in sides]
            good = [not side.traps and (branch not in skipping or it) for side, it in zip(sides, leads, strict=True)]
            is_on_the_way = flow.reaches(block, target.block) or flow.reaches(target.block, block)
            if good[0] != good[1] and is_on_the_way and len(held := self._terms.held(branch.guard, branch)) == 1:
                yield held[0] if good[0] != branch.negated else t.negate(held[0])

    def _closed(self, conditions: list[Value], sample: Sample) -> list[Value]:
        """Those on parameters that no thread of the first and the last cluster meets."""
        given = self._terms.inputs.binding({key: value for key, (_, value) in sample.values.items()})
        axis = sample.grid.index(count := max(sample.grid))
        ends = [given | self._terms.along(axis, index, count) for index in (0, count - 1)]
        tests = (p for p in conditions if not symbols_of([p]).isdisjoint(given))
        return [p for p in tests if all(substitute(p, end) == 0 for end in ends)]

    def steered(self, sample: Sample, turn: int) -> Sample:
        """Each turn makes for another flag, from the last. In the first, a launch that comes to any stays as it is."""
        if not (turn or all(self._closed(conditions, sample) for conditions in self._gates)):
            return sample
        return self._through(self._gates[max(turn - 1, 0) % len(self._gates)], sample)

    def _through(self, conditions: list[Value], sample: Sample) -> Sample:
        """One parameter at a time gets a small value, or one that it is compared with, that opens more gates."""
        while closed := self._closed(conditions, sample):
            keys = sorted({symbol.name for symbol in symbols_of(closed)} & sample.values.keys())
            tested = (part.args[0] for part in atoms_in(closed) if part.op in ("ge", "eq"))
            values = (*_VALUES, *(abs(term.const) for term in tested if isinstance(term, Term)))
            divisors = {s.name for s in symbols_of(part.args[1] for part in atoms_in(closed) if part.op == "ratio")}
            pairs = ((key, value) for key, value in product(keys, values) if value or key not in divisors)
            changed = (with_value(self._kernel, sample, key, value) for key, value in pairs)
            better = next((new for new in changed if new and len(self._closed(conditions, new)) < len(closed)), None)
            if better is None:
                break
            sample = better
        return sample
