"""What states pool, and that reductions of nested loops change no verdict."""

from types import SimpleNamespace

import pytest
from differential.answers import faults, undecided
from differential.compare import ask_all
from differential.generator import long_loops

from fenceproof.isa.effects import Unit
from fenceproof.machine.state.footprints import How, Region, Tokens, thread_shape
from fenceproof.machine.state.knowledge import AGES, EVERYONE, LANE, Knowledge
from fenceproof.machine.state.tables import State
from fenceproof.model import load_model
from fenceproof.prove.induction.pooling import Pools, beyond
from fenceproof.terms.facts import Facts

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


@pytest.mark.parametrize(("other_stage", "is_pooled"), [(0, True), (1, False)])
def test_states_pool_a_tensor_cores_reads_only_if_the_same_are_in_flight(other_stage, is_pooled):
    tokens, how = Tokens(32), How(False, "async", Unit.TC_PIPE)
    reads = [tokens.access(Region("shared", 0), thread_shape(0, 1, ((0, 128),)), at, how, 0) for at in (0, 128)]
    pools = Pools(SimpleNamespace(tokens=tokens, model=load_model(), inputs=SimpleNamespace(ctas=1)))

    def pool(stage, seen):
        state = State([], Facts(), 1)
        state.cause.add(reads[stage].bit, 1, 0, seen, Unit.TC_PIPE * AGES)
        return pools.join(state, "the same place", (stage, seen))

    assert (pool(0, seen=2) is pool(other_stage, seen=4)) == is_pooled


@pytest.mark.parametrize(("crossed_for", "is_kept"), [(EVERYONE, False), (0b01, True)])
def test_a_read_is_let_go_only_once_all_know_that_it_has_crossed(crossed_for, is_kept):
    table = Knowledge([(EVERYONE, 0b11, 0, None, 0, 0b1), (crossed_for, 0b11, 0, "async", 0, 0b1)])
    table.drop_crossed("async", 0b1)
    assert bool(table.tokens()) == is_kept
