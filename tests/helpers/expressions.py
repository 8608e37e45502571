"""Random terms, each beside the values that Python's integers give for it: `import expressions`."""

import operator
import os
from dataclasses import dataclass
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import ratio
from fenceproof.terms.term import Value, atom, forget, per_thread

EFFORT = int(os.environ.get("TERM_EFFORT", "1"))  # multiplies the number of examples
RANGES = [
    (0, 1),
    (0, 3),
    (0, 9),
    (-6, 6),
    (-9, -2),
    (1, 40),
    (0, 255),
    (0, 65535),
    (0, 2**32 - 1),
    (-(2**31), 2**31 - 1),
]
CONSTANTS = [0, 1, -1, 2, -2, 3, 4, 5, 6, 7, 8, -8, 12, 16, 31, 32, 127, 128, 255, 256, 2**16, 2**31, 2**32 - 1]
DIVISORS = [1, 2, 2, 3, 4, 4, 5, 6, 8, 12, 16, 32, 256, 2**16, 2**32]


def seeded(examples):
    return lambda test: settings(max_examples=examples * EFFORT)(given(seed=st.integers(0, 2**32))(test))


@dataclass
class Sample:
    term: Value
    values: list[int]  # by point, then by thread
    text: str


def to_signed(x, bits):
    return (x + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


class Pool:
    """Samples over three symbols. A point gives each symbol a value."""

    def __init__(self, seed, threads=4, points=6, ranges=RANGES):
        forget()
        self.random, self.threads = Random(seed), threads
        self.symbols = [atom("input", (), *self.random.choice(ranges), name).parts[0][0] for name in "xyz"]
        self.points = [{s: self._within(s.low, s.high) for s in self.symbols} for _ in range(points)]
        self.cells = [(point, thread) for point in self.points for thread in range(threads)]
        self.samples = [
            Sample(s.term, [p[s] for p, _ in self.cells], f"{s.name}<{s.low},{s.high}>") for s in self.symbols
        ]
        for _ in range(2 if threads > 1 else 0):
            step = self.random.choice([1, 1, 2, 4, 32, -1])
            table = [step * self.random.choice([i, i, 0, 1, 5]) for i in range(threads)]
            self.samples.append(Sample(per_thread(table), table * points, str(table)))

    def _within(self, low, high):
        near = self.random.choice([low, high, 0, self.random.choice(CONSTANTS), self.random.randint(low, high)])
        value = near + self.random.randint(-2, 2)
        return value if low <= value <= high else self.random.choice([low, high, self.random.randint(low, high)])

    def constant(self, choices=CONSTANTS):
        value = self.random.choice(choices)
        return Sample(value, [value] * len(self.cells), str(value))

    def number(self):
        return self.random.choice(self.samples[-3:] if self.random.random() < 0.4 else self.samples)

    def operand(self):
        """Often a value that some sample takes, so that comparisons fall on their edges."""
        return self.random.choice([self.number, self.constant, lambda: self.constant(self.number().values)])()

    def truth(self):
        known = [sample for sample in self.samples if t.is_truth(sample.term) and not isinstance(sample.term, int)]
        return self.random.choice(known) if known and self.random.random() < 0.5 else self.comparison()

    def comparison(self):
        symbolic, concrete = self.random.choice(
            [(t.at_least, operator.ge), (t.less, operator.lt), (t.equal, operator.eq)]
        )
        a = self.number()
        return self.apply(
            symbolic, concrete, a, self.constant(a.values) if self.random.random() < 0.6 else self.operand()
        )

    def apply(self, symbolic, concrete, *operands):
        values = [int(concrete(*row)) for row in zip(*(operand.values for operand in operands), strict=True)]
        text = f"{symbolic.__name__}({', '.join(operand.text for operand in operands)})"
        self.samples.append(Sample(symbolic(*(operand.term for operand in operands)), values, text))
        return self.samples[-1]

    def wrapped(self, a, bits):
        return self.apply(t.unsigned, lambda x, n: x % (1 << n), a, bits)

    def magic_quotient(self):
        """As compilers divide, with a multiplier that is sometimes off, or exact only for small dividends."""
        shift, divisor = self.random.choice([8, 9, 16, 17, 32, 33, 34]), self.random.choice([3, 5, 6, 7, 12, 100])
        magic = -(-(1 << shift) // divisor) + self.random.choice([0, 0, 0, 1, -1])
        a = self.wrapped(self.number(), self.constant([8, 16, 32])) if self.random.random() < 0.7 else self.number()
        product, first = (
            self.apply(t.mul, operator.mul, a, self.constant([magic])),
            self.random.choice([shift, min(shift, 16)]),
        )
        high = self.apply(t.div, operator.floordiv, product, self.constant([1 << first]))
        if self.random.random() < 0.3:
            high = self.apply(t.add, operator.add, high, a)
        return self.apply(t.div, operator.floordiv, high, self.constant([1 << shift - first]))

    def grow(self, steps):
        apply, number, operand, truth = self.apply, self.number, self.operand, self.truth

        def congruent(a, bits):
            return t.unsigned(t.congruent(a, bits), bits)

        def bit_and(a, b, bits):
            return t.unsigned(t.bit_and(a, b, bits), bits)

        def bits():
            return self.constant([3, 8, 16, 32])

        moves = [
            lambda: apply(t.add, operator.add, number(), operand()),
            lambda: apply(t.add, operator.add, number(), number()),
            lambda: apply(t.sub, operator.sub, operand(), number()),
            lambda: apply(t.scale, operator.mul, number(), self.constant()),
            lambda: apply(t.mul, operator.mul, number(), operand()),
            lambda: apply(t.div, operator.floordiv, number(), self.constant(DIVISORS)),
            lambda: apply(t.mod, operator.mod, number(), self.constant(DIVISORS)),
            lambda: self.wrapped(number(), bits()),
            lambda: apply(t.signed, to_signed, number(), bits()),
            lambda: apply(congruent, lambda x, n: x % (1 << n), number(), bits()),
            lambda: apply(bit_and, lambda x, y, n: (x & y) % (1 << n), number(), operand(), bits()),
            lambda: apply(ratio, lambda x, y: x // y if y else 0, *(self.wrapped(number(), bits()) for _ in "ab")),
            lambda: apply(t.negate, operator.not_, truth()),
            lambda: apply(t.both, operator.and_, truth(), truth()),
            lambda: apply(t.either, operator.or_, truth(), truth()),
            lambda: apply(t.when, operator.mul, truth(), number()),
            lambda: apply(t.select, lambda p, x, y: x if p else y, truth(), operand(), operand()),
            self.comparison,
            self.magic_quotient,
        ]
        for _ in range(steps):
            self.random.choice(moves)()
            # Terms promise nothing for magnitudes that no register can produce.
            self.samples = [s for s in self.samples if isinstance(s.term, int) or max(-s.term.low, s.term.high) < 2**72]
        return self


def evaluate(value, point, thread=0):
    """Reads a term as it stands, and checks the bounds of all its parts."""
    if isinstance(value, int):
        return value
    total = value.const + (value.lanes.values[thread] if value.lanes else 0)
    for part, factor in value.parts:
        own = point[part] if part in point else _MEANINGS[part.op](*(evaluate(a, point, thread) for a in part.args))
        assert part.low <= own <= part.high, (part, own)
        total += factor * own
    assert value.low <= total <= value.high, (value, total)
    return total


_MEANINGS = {
    "div": operator.floordiv,
    "block": operator.floordiv,
    "mul": operator.mul,
    "when": lambda p, a: a if p else 0,
    "ge": lambda a: int(a >= 0),
    "eq": lambda a: int(a == 0),
    "and": lambda p, q: int(bool(p and q)),
    "bits": operator.and_,
    "ratio": lambda a, b: a // b if b > 0 else 0,
}
