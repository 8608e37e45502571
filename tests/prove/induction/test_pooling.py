"""What states pool, and that reductions of nested loops change no verdict."""

import pytest
from differential.answers import faults, undecided
from differential.compare import ask_all
from differential.generator import long_loops

from fenceproof.machine.state.knowledge import LANE
from fenceproof.model import load_model
from fenceproof.prove.induction.pooling import beyond

FACT = (0b0110, 0b11, LANE, None, 0, 0b1)


@pytest.mark.parametrize(
    ("other", "stands_for_it"),
    [
        (FACT, True),
        ((0b0010, 0b111, 0, None, 0, 0b11), True),
        ((0b1110, *FACT[1:]), False),  # known to more
        ((0b0110, 0b01, *FACT[2:]), False),  # of fewer threads
        ((0b0110, 0b11, 3, *FACT[3:]), False),  # known to its whole warp
        ((*FACT[:4], 1, 0b1), False),  # in another group
        ((*FACT[:5], 0b10), False),
    ],
)
def test_a_fact_is_dropped_only_for_one_that_is_known_to_no_more(other, stands_for_it):
    assert beyond([FACT], [other]) == ([] if stands_for_it else [FACT])


def test_the_interpreter_agrees_on_long_nested_loops():
    answers = {seed: ask_all(long_loops(seed), load_model()) for seed in range(1, 21)}  # seed 0 is slow
    assert {seed: wrong for seed, given in answers.items() if (wrong := faults(given) + undecided(given))} == {}
    assert {given["fast"].error for given in answers.values()} == {True, False}
