"""Short searches before the proof of nested loops. They learn its rings, its paces, and who asks about which facts."""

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

_SCOUTING_STEPS, _SCOUTING_TURNS = 80, 40  # without anything new: before rings turn, and after
_STEPS_TO_THE_END = 30


def scout(run: Run, limits: Limits) -> Scouted:
    """Stays in each loop until its rings and its pace are known. Else every short trip count would be a case."""
    run.interest, reported = Interest(run.tokens), run.notes.reported.copy()
    _visit_the_end(run, limits)
    run.stays_in_loops = True
    rotates = run.uses(Reduction.ROTATION) and not (run.detail.congruent or run.kernel.token_slots)
    scouted = Scouted(sightings=Sightings(run) if rotates else None)
    is_small = _learn(run, limits, scouted)
    if not is_small and scouted.sightings and (rings := Rings(run, scouted.sightings)).all:
        scouted = Scouted(rings=rings)
        _learn(run, limits, scouted)
    run.stays_in_loops, run.notes.reported, run.notes.errors = False, reported, []
    run.interest.binds, run.interest.projects = True, not run.detail.congruent and run.uses(Reduction.PROJECTION)
    run.interest = run.interest if run.uses(Reduction.INTEREST) else None
    return Scouted(scouted.paces if run.uses(Reduction.SCOUTING) else {}, rings=scouted.rings)


def _visit_the_end(run: Run, limits: Limits) -> None:
    """The code after the loops asks about facts too, which the search would find out only at its deepest."""
    search = Search(run, replace(limits, steps=_STEPS_TO_THE_END))
    with suppress(StartOver):
        for _ in search.suspicions():
            if search.finishes:
                return


def _learn(run: Run, limits: Limits, scouted: Scouted) -> bool:
    """Gives whether it has followed every path."""
    while True:
        search, known, learned_at = Search(run, limits, scouted=scouted), 0, 0
        with suppress(StartOver):
            for _ in search.suspicions():
                if (learnt := scouted.amount) > known:
                    known, learned_at = learnt, search.steps
                if search.steps - learned_at > (_SCOUTING_TURNS if scouted.rings else _SCOUTING_STEPS):
                    return False
            return True
