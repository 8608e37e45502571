"""The choices that a family makes."""

from random import Random


class Dice(Random):
    """`right` gives its first argument, except at the calls whose numbers are in `faults`."""

    def __init__(self, seed, faults=()):
        super().__init__(seed)
        self.faults, self.calls = faults, 0

    def right(self, correct, *wrong):
        other, self.calls = self.choice(wrong), self.calls + 1
        return other if self.calls - 1 in self.faults else correct

    def flip(self, chance=0.5):
        return self.random() < chance

    def trips(self, most):
        top = self.randint(1, most)
        return (self.randint(0, 1), top) if top <= 3 and self.flip(0.3) else (top, top)
