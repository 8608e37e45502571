"""Which threads of two accesses share a byte."""

from random import Random

from expressions import seeded

from fenceproof.machine.state.footprints import overlapping_threads, thread_shape
from fenceproof.terms.rewrite import members
from fenceproof.terms.term import per_thread

THREADS = 6


def random_access(random):
    """With many short pieces or a long one; and the bytes of each thread."""
    starts = [random.randrange(200) for _ in range(THREADS)]
    pieces = random.choice([((0, random.randrange(1, 150)),), tuple((at, 2) for at in range(0, 300, 7))])
    own = [{start + at + byte for at, size in pieces for byte in range(size)} for start in starts]
    return thread_shape(per_thread(starts), (1 << THREADS) - 1, pieces), own


@seeded(60)
def test_they_are_those_of_a_plain_count(seed):
    random = Random(seed)
    (earlier, xs), (later, ys), distance = random_access(random), random_access(random), random.randrange(-150, 150)
    found = {(x, y) for a, b in overlapping_threads(earlier, later, distance) for x in members(a) for y in members(b)}
    moved = [{byte + distance for byte in own} for own in ys]
    assert found == {(x, y) for x in range(THREADS) for y in range(THREADS) if xs[x] & moved[y]}
