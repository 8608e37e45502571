"""How closely a run follows a kernel."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fenceproof.analyze.flow import Node
from fenceproof.analyze.kernel import Kernel
from fenceproof.isa.effects import TryCancel
from fenceproof.reductions import Reduction

MODERATE_BITS, SUMMAND_BITS = 30, 26
MOST_VALUES = 1100  # of the parameters that are pinned, all together


class Words(NamedTuple):
    """The 32-bit words of a buffer, as an input that can be moderate."""

    key: Hashable
    label: str


@dataclass(frozen=True)
class Precision:
    """What a run tracks beyond the least. An alarm is blamed on a value of this type too, and `|` joins the two."""

    stored: Set[Node] = frozenset()  # writes whose values are kept in memory
    compared: Set[Node] = frozenset()  # writes in which threads collide, so their values are compared
    exact: Set[Node] = frozenset()  # accesses whose guards and addresses are split into cases
    polls: Set[Node] = frozenset()  # early tries and spins of which both outcomes must be followed after all
    flags: Set[str] = frozenset()  # spaces whose strong accesses are interleaved in every way
    foreign: Set[Node] = frozenset()  # reads of flags whose wait only something outside the launch can end
    warps_apart: bool = False  # each warp of a spin reads its flag at its own time
    repeated: Set[Node] = frozenset()  # writes that an unordered one may repeat, so they stand for no others
    divided: Set[Node] = frozenset()  # accesses that are cut where a completion publishes some of their bytes
    elected: Set[Node] = frozenset()  # reads that `elect.sync` hands to its lane, with a warning
    unwritten: Set[Node] = frozenset()  # reads of unwritten bytes, whose values are followed to their uses
    stained: Set[Node] = frozenset()  # those of them that are followed register by register
    commits: bool = False  # `tcgen05.commit` releases for its thread, which is needed for few kernels and costs states
    landings: bool = False  # a CTA must outlive the copies into it that signal the other CTA of its pair
    unrolled: Set[Node] = frozenset()  # the loops around these are followed iteration by iteration
    sharpness: int = 0  # how often an alarm was put down to blurred values
    shadowed: Set[object] = frozenset()  # global buffers whose accesses are ordered one by one
    all_global: bool = False
    tensors: bool = False  # the global side of tensor copies is followed
    coordinates: Set[Node] = frozenset()  # tensor copies whose innermost coordinate is followed
    both_ways: Set[object] = frozenset()  # tensors that are both loaded and stored
    given_up: Set[object] = frozenset()  # those of them that are too slow to follow, and are named as unchecked
    numbers: bool = False  # a round hands on all its values, also those that give no address
    counts: bool = False  # small numbers that threads exchange are followed as sums over ranges of threads
    uncapped: Set[Node] = frozenset()  # atomic adds that give more tickets than the first of them suggests
    uncounted: Set[Node] = frozenset()  # and those that may add anything, so that their results are no tickets
    small_tickets: bool = False  # the numbers of pieces of work that a global counter hands out are moderate
    unordered: Set[Node] = frozenset()  # exits of loops that have turned out to be no binary searches
    pinned: Set[object] = frozenset()  # parameters of which each value is a case
    by_value: bool = False  # the counters that index shared arrays are followed value by value
    congruent: bool = False  # counters keep their residue modulo a loop's period
    relays: bool = False  # the barriers of inner loops pass on the events of outer loops' barriers
    scouted: bool = False  # rings are looked for although no loop is nested
    short_loops: bool = False  # counters that run through nested loops are taken not to overflow
    no_overflow: bool = False  # and so are signed sums, and the counters of loops that have a summary
    unblurred: bool = False  # no term is blurred, until accesses are split into cases
    racy_values: bool = False  # a strong read that is no flag may return anything
    ordered_fences: bool = False  # `fence.sc` is interleaved too
    ordered_stores: bool = False  # and so are plain strong stores
    moderate: Set[object] = frozenset()  # inputs that the spec leaves free, and that are taken not to overflow
    summed: Set[object] = frozenset()  # those of them whose sums are taken not to overflow either
    in_warps: Set[Node] = frozenset()  # exits of loops that have a summary although they synchronize warps
    guesses: bool = False  # what is not computed exactly is not followed either
    floats: bool = False  # but for floating point, which is computed roughly
    without: frozenset[Reduction] = frozenset()

    @property
    def patience(self) -> int | None:
        """How large a term may grow before it is blurred. None if none is."""
        is_precise = self.sharpness > 1 or (self.unblurred and not self.exact)
        return None if is_precise or Reduction.BLURRING in self.without else 4**self.sharpness

    @property
    def input_bits(self) -> dict[object, int]:
        """Each moderate input lies within plus or minus that power of two. Words that were once so stay signed."""
        signed: dict[object, int] = {key: 31 for key in self.summed if isinstance(key, Words)}
        return signed | {key: SUMMAND_BITS if key in self.summed else MODERATE_BITS for key in self.moderate}

    def parts(self) -> dict[str, Any]:
        """The fields that ask for anything."""
        return {name: value for name, value in vars(self).items() if value}

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __or__(self, other: Precision) -> Precision:
        mine = vars(self)
        joined: dict[str, Any] = {
            k: max(mine[k], v) if isinstance(v, int) else mine[k] | v for k, v in other.parts().items()
        }
        return replace(self, **joined)

    def sharper(self) -> Precision:
        """What to ask for if blurred values are to blame."""
        return Precision(sharpness=self.sharpness + 1)

    def concrete(self, kernel: Kernel) -> Precision:
        return replace(self, unrolled=frozenset(kernel.flow.nodes), by_value=True)

    @staticmethod
    def least(kernel: Kernel, without: frozenset[Reduction]) -> Precision:
        def unless(reduction: Reduction, nodes: Iterable[Node]) -> frozenset[Node]:
            return frozenset(nodes if reduction in without else ())

        return Precision(
            exact=unless(Reduction.GUARDS, kernel.flow.nodes),
            polls=unless(Reduction.SPINS, kernel.waits.spins) | unless(Reduction.EARLY_TRIES, kernel.waits.early),
            warps_apart=Reduction.WARPS_TOGETHER in without,
            stored=kernel.signal_stores,
            repeated=unless(Reduction.REPLACING_WRITES, kernel.flow.nodes),
            unrolled=unless(Reduction.SUMMARIES, kernel.flow.nodes),
            by_value=Reduction.ARRAYS in without,
            flags=kernel.spun_on,
            short_loops=kernel.has(TryCancel),  # its loop takes each tile of the grid once at most
            all_global="global" in kernel.spun_on,
            shadowed=kernel.map_buffers,
            ordered_stores=Reduction.EAGER_STORES in without,
            without=without,
        )
