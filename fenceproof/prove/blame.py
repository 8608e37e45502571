"""Which approximations an unconfirmed alarm or an open claim rests on. The cheapest to undo come first."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from math import prod

from msgspec import Struct, field

from fenceproof.analyze import Precision
from fenceproof.analyze.flow import Loop, Node
from fenceproof.analyze.precision import MOST_VALUES
from fenceproof.isa.effects import Wait
from fenceproof.machine.run import Run
from fenceproof.prove.search import Search
from fenceproof.prove.small_inputs import limits_that_overflow, overflowing_lengths, smaller_summands
from fenceproof.reductions import Reduction
from fenceproof.results import Reason
from fenceproof.terms.term import Atom, symbols_of
from fenceproof.terms.wraps import turns_on_overflow

_SMALL_SLICE = 400  # instructions, whose terms may as well be exact at once
_FEW_VALUES = 64  # of parameters, whose cases then cost less than another symbolic run


class Doubts(Struct):
    """The alarms of an attempt that no concrete run has shown."""

    reasons: list[Reason] = field(default_factory=list)
    unbounded: set[Hashable] = field(default_factory=set)  # free inputs on their paths, and on those of earlier ones
    searches: set[Loop] = field(default_factory=set)  # summarized loops on whose ends their paths turn
    of_data: bool = False  # the path of the last one depends on values that are not computed

    def __bool__(self) -> bool:
        return bool(self.reasons)


def _blamed(run: Run) -> frozenset[Node]:
    return frozenset[Node]().union(*(blamed for _, blamed in run.notes.open.values()))


def is_of_sizes(run: Run) -> bool:
    """Whether the open claims are of a small kernel's sizes alone. Its exact terms then cost less than blurred ones."""
    if len(run.program.slice.nodes) > _SMALL_SLICE:
        return False
    sources = run.kernel.producers((slot, node) for node in _blamed(run) for slot in run.program.slice.uses[node])
    return sources.isdisjoint(run.kernel.of_data)


def may_end_stores(run: Run) -> bool:
    """Whether a loop's stores would initialize, if its counter were taken not to overflow."""
    return run.blame.has_endless_store and not run.precision.unblurred


def for_open_claims(run: Run, has_lemmas: bool) -> Precision:
    if run.blame.wishes:
        return run.blame.wishes
    if run.blame.has_forgotten_numbers:
        return Precision(numbers=True)
    if unbounded := Precision(moderate=limits_that_overflow(run)) | overflowing_lengths(run):
        return unbounded
    blamed = _blamed(run)
    if not run.precision.counts and (pinned := _small_parameters(run, blamed, _FEW_VALUES)):
        return pinned
    is_large = len(run.program.slice.nodes) > _SMALL_SLICE and not has_lemmas  # lemmas need the names
    if run.blame.has_blurred and is_large and not run.precision.sharpness:
        return run.precision.sharper()
    if not run.precision.unblurred:
        return Precision(no_overflow=True, unblurred=True)
    if pinned := _small_parameters(run, blamed, MOST_VALUES):
        return pinned
    if run.blame.has_widened_index and not blamed.isdisjoint(run.program.array_accesses):
        return Precision(by_value=True)
    return Precision(exact=blamed)


def for_slow_search(run: Run) -> Precision:
    """What a proof can do without, if it says so."""
    if unnamed := run.precision.both_ways - run.precision.given_up - run.launch.tensor_maps.keys():
        return Precision(given_up=unnamed)
    if run.precision.no_overflow or not run.kernel.has(Wait):
        return Precision()
    wrapping = sum(map(turns_on_overflow, run.blame.splits))
    return Precision(no_overflow=True, short_loops=True) if 3 * wrapping > len(run.blame.splits) else Precision()


def for_failed_search(search: Search, doubts: Doubts) -> Precision:
    """Empty if nothing is left to blame."""
    run, blame = search.run, search.run.blame
    if blame.has_forgotten_numbers:
        return Precision(numbers=True)
    if doubts and not doubts.of_data and (pinned := _small_parameters(run, blame.bounded_by, _FEW_VALUES)):
        return pinned
    if (doubts or blame.has_blurred) and (narrower := smaller_summands(run)):
        return narrower
    if blame.has_widened_index and not blame.has_blurred:
        return Precision(by_value=True)
    if doubts and (exits := {exit for loop in doubts.searches for exit in loop.exits} - run.precision.unrolled):
        return Precision(unrolled=exits)
    congruent = Precision(congruent=bool(doubts and search.induction.widened and not run.precision.congruent))
    if congruent and not run.program.nested and not doubts.of_data:
        return congruent
    more = run.precision.sharper() if blame.has_blurred else Precision()
    if not more and may_end_stores(run):
        return Precision(no_overflow=True, unblurred=True)
    if doubts:
        forks = set() if may_end_stores(run) else blame.optional
        more |= Precision(moderate=doubts.unbounded - run.precision.moderate, exact=forks)
    more = more or Precision(unrolled={node for loop in blame.summarized for node in loop.exits})
    if not more and search.undecided and search.has_rings:  # lanes of one warp may hold cursors of different roles
        return Precision(without=frozenset([Reduction.ROTATION]))
    return more or (_unfollowed(run) if doubts or search.undecided else Precision()) or congruent


def _small_parameters(run: Run, accesses: Iterable[Node], most: int) -> Precision:
    """Those that the accesses depend on, if they have so few values that each can be a case with exact bytes."""
    unknowns = set[Atom]().union(*(run.blame.bounded_by.get(node, ()) for node in accesses))
    unknowns |= symbols_of(test for test in run.blame.splits if not unknowns.isdisjoint(symbols_of([test])))
    sizes = [symbol for symbol in unknowns if symbol.op == "input" and symbol.name in run.inputs.fields]
    small = [symbol for symbol in sizes if symbol.high - symbol.low < MOST_VALUES]
    is_few = prod(symbol.high - symbol.low + 1 for symbol in small) <= most
    return Precision(pinned={symbol.name for symbol in small}) if is_few and not run.precision.pinned else Precision()


def _unfollowed(run: Run) -> Precision:
    """The contents of checked buffers from which a read got any value."""
    guessed, shadowed = run.blame.guessed & {origin.name for origin in run.kernel.tracked}, run.precision.shadowed
    return Precision(shadowed=guessed - shadowed or {(key, "concrete") for key in guessed} - shadowed)
