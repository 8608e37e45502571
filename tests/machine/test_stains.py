"""Random kernels that read past their data, beside a plain simulation of where such values go."""

from itertools import product
from random import Random

from expressions import seeded
from kernels import SYNC, lines, repeat, verify, when

from fenceproof.reductions import Reduction

THREADS, REGISTERS = 32, ("%x", "%y", "%r20")
LANES = range(THREADS)
TRIPS = "ld.global.u32 %r9, [%rd20]; and.b32 %r9, %r9, 1023; add.u32 %r9, %r9, 100;"


def random_step(random, kinds):
    """What it does, its two registers, the row and partner of its access, and the partner that its test asks about."""
    partner, test = random.choice([0, 1]), random.choice([None, 0, 0, 1, 1])
    return random.choice(kinds), *random.choices(REGISTERS, k=2), random.choice([0, 0, 1]), partner, test


def random_kernel(seed):
    random, plain = Random(seed), ["choose", "add", "branch", "shuffle"]
    steps = [random_step(random, ["load"]), *(random_step(random, [*plain, "load", "store"]) for _ in range(4))]
    loop = [random_step(random, random.choice([plain[:3], [*plain, "load"]])) for _ in range(random.choice([0, 0, 2]))]
    return steps, loop, random_step(random, ["output"])


def text(kind, a, b, row, partner, test):
    holds = "setp.eq.u32 %p1, 0, 0;" if test is None else f"xor.b32 %r1, %tid_, {test}; setp.lt.u32 %p1, %r1, %n;"
    place = f"xor.b32 %r2, %tid_, {partner}; mad.lo.u32 %r2, %r2, 4, %data;"
    step = {
        "load": f"{place} @%p1 ld.shared.u32 {a}, [%r2+{128 * row}]; {SYNC}",
        "store": f"{place} @%p1 st.shared.u32 [%r2+{128 * row}], {a}; {SYNC}",
        "choose": f"selp.b32 {a}, {b}, 0, %p1;",
        "add": f"@%p1 add.u32 {a}, {a}, {b};",
        "branch": f"{{ @%p1 bra skip; mov.u32 {a}, {b}; skip: }}",
        "shuffle": f"shfl.sync.bfly.b32 {a}, {b}, 1, 31, -1;",
        "output": f"@%p1 st.global.u32 [%own], {a};",
    }
    return lines(holds, step[kind])


def is_output_stained(steps, n):
    held = {register: [False] * THREADS for register in REGISTERS}
    rows = [[lane >= n for lane in LANES], [True] * THREADS]
    for kind, a, b, row, partner, test in steps:
        old, other = held[a].copy(), held[b].copy()
        for lane in LANES:
            holds = test is None or lane ^ test < n
            if kind == "output" and holds and old[lane]:
                return True
            if kind == "store" and holds:
                rows[row][lane ^ partner] = old[lane]
            held[a][lane] = {
                "load": rows[row][lane ^ partner] if holds else old[lane],
                "choose": holds and other[lane],
                "add": old[lane] or (holds and other[lane]),
                "branch": old[lane] if holds else other[lane],
                "shuffle": other[lane ^ 1],
            }.get(kind, old[lane])
    return False


def judge(seed):
    """Whether some size has a fault, and the verdict."""
    steps, loop, output = random_kernel(seed)
    start = lines("mov.u32 %r20, 0;", when("%tid_", "lt", "%n", "st.shared.u32 [%mine], 1;"), SYNC)
    repeated = lines(TRIPS, repeat("%r9", *(text(*step) for step in loop)))
    body = lines(start, *(text(*step) for step in steps), repeated, text(*output))
    verdict = verify("fast", body, n=(0, 5000), without=[Reduction.TRIES], seconds=3).verdict
    runs = product(range(THREADS + 1), (8, 9))
    return any(is_output_stained([*steps, *loop * trips, output], n) for n, trips in runs), verdict


@seeded(25)
def test_no_proof_lets_such_a_value_out(seed):
    assert judge(seed) not in ((True, "proved"), (False, "violated"))
