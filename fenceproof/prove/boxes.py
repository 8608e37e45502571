"""Infers the bytes of tensor maps that the spec leaves out, from `expect_tx` and the layout of shared memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from contextlib import suppress

from fenceproof.errors import Undecided
from fenceproof.execute.events import SurveyChanged
from fenceproof.execute.run import Run, Survey
from fenceproof.isa.effects import BulkCopy
from fenceproof.prove.search import Limits, Search

_PATHS = 6  # that run to their end; the later ones have more iterations, so they show more stages
_ROUNDS, _STEPS = 24, 1500

Equation = tuple[dict[Hashable, int], int]  # copies by map, and the bytes that were expected for them


def infer_boxes(run: Run, deadline: float) -> dict[Hashable, int]:
    survey = run.survey = Survey()
    search = _take_survey(run, survey, deadline)
    equations = [equation for state in search.finished for equation in _equations(state.phases)]
    starts = {start for offsets in (*survey.loads.values(), *survey.stores.values()) for start in offsets}
    ends = survey.landmarks | {home.start + home.size for home in run.launch.shared}
    loaded = {start for offsets in survey.loads.values() for start in offsets}
    room = {key: min(_gap(start, loaded | ends) for start in offsets) for key, offsets in survey.loads.items()}
    sizes = _solve(equations, room, survey)
    for key, written in survey.stores.items():
        others = set(written) if len(written) > 1 else starts - loaded
        sizes.setdefault(key, min(min(size, _gap(start, others | ends)) for start, size in written.items()))
    for key, line in survey.lines.items():
        if sizes.get(key, 0) <= 0 or sizes[key] % 16:
            raise cannot_infer(key, line)
    return sizes


def _take_survey(run: Run, survey: Survey, deadline: float) -> Search:
    effects = [node.effect for node in run.kernel.flow.nodes]
    loads = any(isinstance(effect, BulkCopy) and effect.coordinates and effect.barrier for effect in effects)
    while True:
        search = Search(run, Limits(deadline, _ROUNDS, _STEPS))
        with suppress(SurveyChanged):
            for _ in search.suspicions():
                if sum(bool(_equations(s.phases) if loads else survey.stores) for s in search.finished) >= _PATHS:
                    break
            return search


def cannot_infer(key: Hashable, line: int | None) -> Undecided:
    param = (f"{key[0]}+{key[1]}" if key[1] else str(key[0])) if isinstance(key, tuple) else "POSITION"
    remedy = (
        "say in the spec what the host encoded:\n"
        f'[[tensor_map]]\nparam = "{param}"\nbox = [64, 128]  # elements, innermost first\n'
        "element_bytes = 2\nswizzle = 128"
    )
    return Undecided("the box of this copy's tensor map cannot be inferred", line, remedy)


def _gap(start: int, marks: set[int]) -> int:
    return min((mark - start for mark in marks if mark > start), default=0)


def _equations(tallies: dict[Hashable, int]) -> list[Equation]:
    by_barrier: dict[Hashable, dict[Hashable, int]] = {}
    for key, amount in tallies.items():
        if isinstance(key, tuple) and key[0] == "tally":
            by_barrier.setdefault(key[1], {})[key[2]] = amount
    return [
        ({k: n for k, n in found.items() if k is not None}, found.get(None, 0))
        for found in by_barrier.values()
        if found.keys() - {None}
    ]


def _solve(equations: list[Equation], room: dict[Hashable, int], survey: Survey) -> dict[Hashable, int]:
    """A map that has a barrier to itself is solved. Of those that share one, all but one must fill their room."""
    sizes: dict[Hashable, int] = {}
    while True:
        votes: Counter[tuple[Hashable, int]] = Counter()
        open_equations = []
        for copies, total in equations:
            unknown = {key: n for key, n in copies.items() if key not in sizes}
            left = total - sum(n * sizes.get(key, 0) for key, n in copies.items())
            if len(unknown) == 1:
                ((key, n),) = unknown.items()
                votes[key, left // n] += left % n == 0
            elif unknown:
                open_equations.append((unknown, left))
        if solved := +votes:
            # Where barriers disagree, the kernel is wrong, and the run will say so.
            key, size = solved.most_common(1)[0][0]
        elif open_equations:
            unknown, left = open_equations[0]
            key = min(unknown, key=lambda k: (len(survey.loads[k]) == 1, max(survey.loads[k])))
            size = room[key] if room[key] * unknown[key] < left else left // sum(unknown.values())
        else:
            return sizes
        sizes[key] = size
