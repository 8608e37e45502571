"""The shortcuts of the fast engine. None may change a verdict, and each can be switched off to test that."""

from enum import Enum, auto


class Reduction(Enum):
    TRIES = auto()  # plausible launches are run before a long search
    BRIEF_SEARCH = auto()  # once an error is known, others are sought only briefly
    BLURRING = auto()  # a large term becomes an unknown
    SYNONYMS = auto()  # terms that are shown to be always equal become one
    SUMMARIES = auto()  # one pass stands for all iterations of a loop without synchronization
    UNROLLING = auto()  # a loop of a few iterations makes no rounds
    SPINS = auto()  # a `try_wait` that is repeated until it succeeds is one step
    EARLY_TRIES = auto()  # one that only lets such a spin be skipped is covered by it
    GUARDS = auto()  # an access under a condition on data is taken to happen, without a fork
    IDLE_THREADS = auto()  # threads that may exit early stay, and make no access
    IDLE_LOOPS = auto()  # threads leave at once an outer loop in which they only compute
    REPLACING_WRITES = auto()  # a write stands for the accesses that it follows
    WARPS_TOGETHER = auto()  # the warps of a spin read the last write of a flag in one step
    EAGER_STORES = auto()  # a strong store that nothing competes with is not interleaved
    LAST_ARRIVALS = auto()  # of the orders of adds to a counter, only who comes last is tried
    FUTILE_READS = auto()  # a read that only leads back to itself is not followed
    LAZY_PRODUCERS = auto()  # a loop that starts copies runs only when no other can
    RECALL = auto()  # a step that comes again is looked up
    SCOUTING = auto()  # where no ring turns, an inner loop is widened at its start, at the pace that it had before
    ROTATION = auto()  # states are equal if they differ by a turn of a ring
    INTEREST = auto()  # a fact is let go once all who ask about it know it
    PROJECTION = auto()  # and is forgotten by those who never ask
    POOLING = auto()  # states that stand alike share their pending facts, and keep only the good news that all have
    LOOSENING = auto()  # a counter that wraps at a parameter becomes unknown
    ARRAYS = auto()  # a counter that indexes an array is widened, with the number of rows that have been written
    CONTROL_ONLY = auto()  # a CTA that runs as one keeps only the values that give addresses
    COMMON_REFUSAL = auto()  # a refused `try_cancel` is known to all
