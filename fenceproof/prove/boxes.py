"""Infers the bytes of tensor maps that the spec leaves out.

A survey runs the kernel with copies that move nothing. A box then lies between what is read from its target and the
room up to the next buffer, and the boxes of each barrier add up to its `expect_tx`. If a free parameter gives that, it
is one more unknown of the sum.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from functools import reduce
from itertools import product
from operator import or_
from typing import NamedTuple

from msgspec import Struct, field

from fenceproof.analyze import Kernel
from fenceproof.errors import Undecided
from fenceproof.isa.effects import BulkCopy
from fenceproof.isa.layouts import CHUNK
from fenceproof.machine.run import Run, Survey
from fenceproof.machine.state.events import SurveyChanged
from fenceproof.prove.effort import Effort
from fenceproof.prove.search import Limits, Search
from fenceproof.prove.tries import Tries

_PATHS = 6  # that run to their end; the later ones have more iterations, so they show more stages
_ROUNDS, _STEPS = 80, 1500
_MOST_MAPS = 8  # on one barrier, whose candidates are all tried


class Equation(NamedTuple):
    copies: dict[Hashable, int]  # by map; a parameter that gives expected bytes counts negatively
    total: int  # the bytes that were expected for them
    weight: int  # a path that was cut may have stopped within a phase

    @property
    def is_whole(self) -> bool:
        return self.weight > 1


class Boxes(Struct):
    sizes: dict[Hashable, int] = field(default_factory=dict)
    guessed: set[Hashable] = field(default_factory=set)  # other sizes would fit as well


class Surveyor:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self.survey = kernel, Survey()
        self._equations: list[Equation] = []
        self._has_finished = self._has_failed = False
        self._obstacles: list[Undecided] = []  # that ended the tries, and would end any other path there

    def follow_tries(self, tries: Tries) -> None:
        effects = ((node, node.effect) for node in self._kernel.flow.nodes)
        unseen = {node for node, effect in effects if isinstance(effect, BulkCopy) and effect.coordinates}
        is_cut_short = False
        for search in tries.surveys(self._prepare):
            self._note(search)
            self._obstacles += (error for error, _ in search.undecided)
            unseen -= search.run.notes.visited
            if not unseen and search.finished and not self.solve().guessed:
                return
            is_cut_short |= bool(search.cut_at)
        for search in tries.longer_surveys(self._prepare) if unseen and is_cut_short else ():
            self._note(search)
            if unseen <= search.run.notes.visited or not search.cut_at:
                return

    def follow_paths(self, run: Run, deadline: float, effort: Effort) -> None:
        """For copies that no plausible launch reaches."""
        if self._obstacles and self.survey.lines and not self._equations:
            raise self._obstacles[0]
        self._prepare(run)
        known = len(self.survey.lines)
        while True:
            search = Search(run, Limits(deadline, _ROUNDS, _STEPS, effort=effort))
            with suppress(SurveyChanged):
                fruitful = 0
                for suspicion in search.suspicions():
                    fruitful += suspicion is None and len(self.survey.lines) > known
                    if fruitful >= _PATHS:
                        break
                self._note(search)
                return

    def _prepare(self, run: Run) -> None:
        run.survey = self.survey

    def _note(self, search: Search) -> None:
        self._has_finished |= bool(search.finished)
        self._has_failed |= bool(search.cut) and search.cut_at is None
        for states, weight in ((search.finished, 100), (search.cut, 1)):
            self._equations += (equation for state in states for equation in _equations(state.phases, weight))

    def solve(self) -> Boxes:
        survey = self.survey
        ends = survey.landmarks | {home.start + home.size for home in self._kernel.launch.shared}
        whole = {key for equation in self._equations if equation.is_whole for key in equation.copies}
        boxes = _solve([e for e in self._equations if e.is_whole or not whole.issuperset(e.copies)], survey, ends)
        stored = {start for offsets in survey.stores.values() for start in offsets}
        for key, written in survey.stores.items():
            if self._has_failed and not self._has_finished and len(written) == 1 and key not in boxes.sizes:
                boxes.guessed.add(key)  # the fault may have kept another store from showing where this one ends
            others = set(written) if len(written) > 1 else stored
            sizes = (_tile(survey, start, min(size, _gap(start, others | ends))) for start, size in written.items())
            boxes.sizes.setdefault(key, min(sizes))
        boxes.sizes = {key: size for key, size in boxes.sizes.items() if size > 0 and size % CHUNK == 0}
        return boxes


def cannot_infer(key: Hashable, line: int) -> Undecided:
    param = (f"{key[0]}+{key[1]}" if key[1] else str(key[0])) if isinstance(key, tuple) else "POSITION"
    remedy = (
        "say in the spec what the host encoded:\n"
        f'[[tensor_map]]\nparam = "{param}"\nbox = [64, 128]  # elements, innermost first\n'
        "element_bytes = 2\nswizzle = 128"
    )
    return Undecided("the box of this copy's tensor map cannot be inferred", line, remedy)


def _gap(start: int, marks: Iterable[int]) -> int:
    return min((mark - start for mark in marks if mark > start), default=0)


def _tile(survey: Survey, start: int, written: int) -> int:
    """Of the bytes that are written from there on. A short, ragged tail of other stores is the next buffer."""
    alike = _read(reduce(or_, (bits for bits in survey.by_opcode.values() if bits >> start & 1), 0), {start})
    return alike if alike < written < 2 * alike and alike & -alike > written & -written else written


def _room(survey: Survey, key: Hashable, among: Iterable[Hashable], ends: set[int]) -> int:
    marks = ends.union(*(survey.loads[other] for other in among))
    return min(_gap(start, marks) for start in survey.loads[key])


def _candidates(survey: Survey, key: Hashable, together: Iterable[Hashable], ends: set[int], boxes: Boxes) -> list[int]:
    """What is read of a map's boxes, and their room among all, their barrier's and their own; in rising order."""
    wanted = survey.wanted
    for other, size in boxes.sizes.items():  # where buffers share their bytes, a read may be of the other one
        for start in survey.loads.get(other, ()) if size > 0 else ():
            wanted &= ~((1 << size) - 1 << start)
    rooms = [_room(survey, key, among, ends) for among in (survey.loads, together, [key])]
    return sorted({min(_read(wanted, survey.loads[key]), rooms[0]), *rooms})


def _read(wanted: int, starts: set[int]) -> int:
    """The longest run of wanted bytes from one of the starts, in whole chunks."""
    unread = (~wanted >> start for start in starts)
    read = max((bits & -bits).bit_length() - 1 for bits in unread)
    return read + -read % CHUNK


def _equations(tallies: Mapping[Hashable, int], weight: int) -> list[Equation]:
    by_barrier: dict[Hashable, dict[Hashable, int]] = {}
    for key, amount in tallies.items():
        if isinstance(key, tuple) and key[0] == "tally":
            by_barrier.setdefault(key[1], {})[key[2]] = amount
    return [
        Equation({k: n for k, n in found.items() if k is not None}, found.get(None, 0), weight)
        for found in by_barrier.values()
        if found.keys() - {None}
    ]


def _solve(equations: list[Equation], survey: Survey, ends: set[int]) -> Boxes:
    boxes = Boxes()
    while True:
        votes: Counter[tuple[Hashable, int]] = Counter()
        shared = []
        for copies, total, weight in equations:
            unknown = {key: n for key, n in copies.items() if key not in boxes.sizes}
            left = total - sum(n * boxes.sizes.get(key, 0) for key, n in copies.items())
            if len(unknown) == 1:
                ((key, n),) = unknown.items()
                votes[key, left // n] += weight * (left % n == 0)
                boxes.guessed |= set() if boxes.guessed.isdisjoint(copies) else {key}
            elif unknown:
                shared.append(Equation(unknown, left, weight))
        if solved := +votes:
            # Where barriers disagree, the kernel is wrong, and the run will say so.
            boxes.sizes |= dict([solved.most_common(1)[0][0]])
        elif shared:
            equation = max(shared, key=lambda equation: equation.weight)
            (_share if min(equation.copies.values()) > 0 else _take_as_read)(equation, survey, ends, boxes)
        else:
            return boxes


def _take_as_read(equation: Equation, survey: Survey, ends: set[int], boxes: Boxes) -> None:
    """With no total to go by, a box is what is read of it. Several parameters on one barrier cannot be told apart."""
    maps = [key for key, count in equation.copies.items() if count > 0]
    for key in maps:
        room = _room(survey, key, maps, ends)
        boxes.sizes[key] = min(_read(survey.wanted, survey.loads[key]) or room, room)
    boxes.sizes |= dict.fromkeys(() if maps else equation.copies, 0)


def _share(equation: Equation, survey: Survey, ends: set[int], boxes: Boxes) -> None:
    """Divides a barrier's bytes among its maps. All but one get a candidate, and that one lies between its own."""
    copies, total, _ = equation
    candidates = {key: _candidates(survey, key, copies, ends, boxes) for key in copies}
    fits: Counter[frozenset[tuple[Hashable, int]]] = Counter()
    for free in copies if len(copies) <= _MOST_MAPS else ():
        others = [key for key in copies if key != free]
        for sizes in product(*(filter(None, candidates[key]) for key in others)):
            size, rest = divmod(
                total - sum(copies[key] * n for key, n in zip(others, sizes, strict=True)), copies[free]
            )
            if not (rest or size % CHUNK) and size and candidates[free][0] <= size <= candidates[free][-1]:
                fits[frozenset([*zip(others, sizes, strict=True), (free, size)])] += 1
    if not fits:
        boxes.sizes |= dict.fromkeys(copies, total // sum(copies.values()))
        boxes.guessed.update(copies)
        return
    # A barrier's boxes seldom overlap. A choice in which every map has a candidate is found once for each map.
    rooms = {key: _room(survey, key, copies, ends) for key in copies}
    merits = {fit: (all(size <= rooms[key] for key, size in fit), count) for fit, count in fits.items()}
    highest = max(merits.values())
    best = [fit for fit, merit in merits.items() if merit == highest]
    chosen = max(best, key=lambda fit: sum(size.bit_count() == 1 for _, size in fit))
    boxes.sizes |= dict(chosen)
    boxes.guessed.update(key for fit in best for key, _ in chosen - fit)
