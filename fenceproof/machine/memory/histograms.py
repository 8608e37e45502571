"""Words of shared memory that threads count up, each at a place that its data choose.

A bin is followed as one thread's share of a count. So a scan of the bins gives sums that never fall.
"""

from __future__ import annotations

from fenceproof.isa.effects import Access
from fenceproof.machine.memory import cells
from fenceproof.machine.memory.places import Place
from fenceproof.machine.state.tables import Location
from fenceproof.machine.turn import Turn
from fenceproof.terms.blur import roots_of
from fenceproof.terms.counts import Summand
from fenceproof.terms.rewrite import restrict
from fenceproof.terms.term import Term, Value, span

_BIN = 4  # bytes


def bins_after(turn: Turn, effect: Access, place: Place) -> dict[Location, tuple[int, Value]]:
    """Asked before an atomic. However often it runs, a bin that held a count still holds one."""
    run, first = turn.run, place.offsets
    if not (run.precision.counts and turn.node in run.precision.stored and cells.fills_bins(run, turn.node)):
        return {}
    if not (isinstance(first, int) and place.slack.step == _BIN and first % _BIN == 0):
        return {}
    most = (1 << 31 - (run.threads - 1).bit_length()) - 1  # so that the sum of all has its sign

    def is_within(value: Value | None, limit: int) -> bool:
        return value is not None and span(value)[0] >= 0 and span(value)[1] <= limit

    if not is_within(restrict(turn.values[effect.values[0]], place.lanes), 1):
        return {}
    starts = enumerate(first + distance for distance in place.slack[: run.threads])
    bins = {index: at for index, at in starts if is_within(cells.read(turn.state, place.region, at, _BIN), most)}
    if not (bins and isinstance(share := turn.fresh(8 * _BIN, run.thread_ids, most), Term) and share.varying):
        return {}
    run.assume(f"no bin of a histogram in shared memory counts beyond {most:,}")
    counts = Summand(share, tuple(roots_of([share])))
    return {(place.region, at): (_BIN, counts.between(index, index + 1)) for index, at in bins.items()}
