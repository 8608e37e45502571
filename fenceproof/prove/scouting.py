"""Short searches before the proof of nested loops. They learn its rings, and who asks about which facts."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from fenceproof.machine.run import Run
from fenceproof.machine.state.events import StartOver
from fenceproof.machine.state.interest import Interest
from fenceproof.prove.induction.marks import Scouted
from fenceproof.prove.induction.rings import Rings
from fenceproof.prove.induction.sightings import Sightings
from fenceproof.prove.search import Limits, Search
from fenceproof.reductions import Reduction

_DRY_SEARCH = 80  # steps without anything new
_LAPS = 3  # of each loop, on a tour
_LONGEST_TOUR, _STEPS_TO_THE_END = 150, 30


def scout(run: Run, limits: Limits) -> Scouted:
    run.interest, reported = Interest(run.tokens), run.notes.reported.copy()
    _visit_the_end(run, limits)
    run.stays_in_loops, scouted = True, Scouted()
    if run.uses(Reduction.ROTATION) and not (
        run.precision.congruent or run.precision.stained or run.kernel.token_slots
    ):
        sightings = Sightings(run)
        scouted.cursors = sightings.cursors.slots
        _tour(run, limits, replace(scouted, sightings=sightings))
        if (rings := Rings(run, sightings)).all:
            _tour(run, limits, scouted := replace(scouted, rings=rings))
            rings.take_as_grown()
    if not (scouted.rings and scouted.rings.all_hold) and run.uses(Reduction.SCOUTING):
        _learn_paces(run, limits, scouted)
    run.stays_in_loops, run.notes.reported, run.notes.errors = False, reported, []
    run.interest.binds, run.interest.projects = True, not run.precision.congruent and run.uses(Reduction.PROJECTION)
    run.interest = run.interest if run.uses(Reduction.INTEREST) else None
    return scouted


def _visit_the_end(run: Run, limits: Limits) -> None:
    """The code after the loops asks about facts too, which the search would find out only at its deepest."""
    search = Search(run, replace(limits, steps=_STEPS_TO_THE_END))
    with suppress(StartOver):
        for _ in search.suspicions():
            if search.finishes:
                return


def _tour(run: Run, limits: Limits, scouted: Scouted) -> None:
    """One path that goes a few times round each loop."""
    while True:
        search = Search(run, replace(limits, steps=_LONGEST_TOUR, induction=False, laps=_LAPS), scouted=scouted)
        with suppress(StartOver):
            for _ in search.suspicions():
                if search.cut_at or (search.finishes and search.steps > _STEPS_TO_THE_END):
                    break
            return


def _learn_paces(run: Run, limits: Limits, scouted: Scouted) -> None:
    """Where no ring turns, a key comes again only after many laps, and each shorter trip count would be a case."""
    while True:
        search, known, learned_at = Search(run, limits, scouted=scouted), 0, 0
        with suppress(StartOver):
            for _ in search.suspicions():
                if len(scouted.paces) > known:
                    known, learned_at = len(scouted.paces), search.steps
                if search.steps - learned_at > _DRY_SEARCH:
                    break
            return
