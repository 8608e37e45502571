"""What states pool, and that reductions of nested loops change no verdict."""

from types import SimpleNamespace

import pytest
from differential.answers import faults, undecided
from differential.compare import ask_all
from differential.generator import long_loops
from msgspec.structs import replace

from fenceproof.isa.effects import Unit
from fenceproof.machine.rings.ring import Ring
from fenceproof.machine.state.footprints import How, Region, Tokens, thread_shape
from fenceproof.machine.state.knowledge import AGES, EVERYONE, LANE, Fact, Knowledge
from fenceproof.machine.state.memo import Memo
from fenceproof.machine.state.tables import Mbarrier, State
from fenceproof.model import load_model
from fenceproof.prove.induction.pooling import Pools, beyond
from fenceproof.terms.facts import Facts
from fenceproof.terms.turns import turn_symbol

FACT = Fact(seen=0b0110, lanes=0b11, own=LANE, variant=None, flight=0, tokens=0b1)


@pytest.mark.parametrize(
    ("other", "stands_for_it"),
    [
        (FACT, True),
        (replace(FACT, seen=0b0010, lanes=0b111, own=0, tokens=0b11), True),
        (replace(FACT, seen=0b1110), False),  # known to more
        (replace(FACT, lanes=0b01), False),  # of fewer threads
        (replace(FACT, own=3), False),  # known to its whole warp
        (replace(FACT, flight=1), False),  # in another group
        (FACT.of(0b10), False),
    ],
)
def test_a_fact_is_dropped_only_for_one_that_is_known_to_no_more(other, stands_for_it):
    assert beyond([FACT], [other]) == ([] if stands_for_it else [FACT])


def test_the_interpreter_agrees_on_long_nested_loops():
    answers = {seed: ask_all(long_loops(seed), load_model()) for seed in range(1, 21)}  # seed 0 is slow
    assert {seed: wrong for seed, given in answers.items() if (wrong := faults(given) + undecided(given))} == {}
    assert {given["fast"].error for given in answers.values()} == {True, False}


def pools_for(tokens):
    run = SimpleNamespace(tokens=tokens, model=load_model(), inputs=SimpleNamespace(ctas=1), memo=Memo())
    run.program = SimpleNamespace(slice=SimpleNamespace(nodes=()))
    return Pools(run)


def pool_of(pools, *facts, rings=(), **tables):
    state = State([], Facts(), 1, cause=Knowledge(list(facts)), **tables)
    return pools.join(state, "the same place", object(), rings)


def given_by(pool):
    pool.give(state := State([], Facts(), 1))
    return state


def read_at(tokens, offset, how):
    return tokens.access(Region("shared", 0), thread_shape(0, 1, ((0, 128),)), offset, how, 0).bit


@pytest.mark.parametrize(("commits", "other_stage", "is_pooled"), [(0, 0, True), (0, 1, False), (1, 1, True)])
def test_a_state_gets_no_read_of_a_tensor_core_whose_operands_a_commit_would_publish(commits, other_stage, is_pooled):
    pools = pools_for(tokens := Tokens(32))
    reads = [read_at(tokens, offset, How(False, "async", Unit.TC_PIPE)) for offset in (0, 128)]

    def pool(stage, seen):
        return pool_of(pools, Fact(seen, 1, 0, None, Unit.TC_PIPE * AGES + commits, reads[stage]))

    assert (pool(0, seen=2) is pool(other_stage, seen=4)) == is_pooled


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ((0b110, 0b110), (0b110, 0b010), (0b110, 0b010)),
        ((0b010, 0b010), (0b110, 0b110), (0b010, 0b010)),
        ((EVERYONE, EVERYONE), (0b110, 0b010), (0b110, 0b010)),
        ((0b010, 0b110), (0b110, 0b010), None),  # neither knows less
        ((0b110, 0b110), (0b010, None), None),  # the fence of one would excuse the other
    ],
)
def test_a_pool_holds_an_access_and_its_fence_as_the_state_has_them_that_knows_least(first, second, kept):
    pools = pools_for(tokens := Tokens(32))
    read = read_at(tokens, 0, How(False))

    def facts(seen, crossed):
        return {Fact(seen, 1, 0, None, 0, read), *([Fact(crossed, 1, 0, "async", 0, read)] if crossed else [])}

    pool, other = (pool_of(pools, *facts(*known)) for known in (first, second))
    assert (set(given_by(pool).cause.facts) if pool is other else None) == (kept and facts(*kept))


@pytest.mark.parametrize("is_in_ring", [True, False])
def test_a_pool_takes_a_rings_bytes_as_written_only_if_they_are_in_all_its_states(is_in_ring):
    pools = pools_for(Tokens(32))
    numbering = pools._run.memo.written
    ring = Ring(turn_symbol(0, 2), set(), {Region("shared", 0): {1: 0b10 if is_in_ring else 0b100}})
    full, filling = (pool_of(pools, rings=[ring], written={0: numbering.number(bits)}) for bits in (0b11, 0b01))
    assert (full is filling) == is_in_ring
    assert numbering.sets[given_by(full).written[0]] == (0b01 if is_in_ring else 0b11)


def test_a_pool_keeps_no_early_try_and_no_observed_phase_that_one_state_lacks():
    pools, worse = pools_for(Tokens(32)), Mbarrier(1, 1, observed=False, tried=(0b01, 0))
    pool = pool_of(pools, mbarriers={(0, 8): Mbarrier(1, 1, tried=(0b11, 0b1))})
    assert pool_of(pools, mbarriers={(0, 8): worse}) is pool
    assert pool_of(pools, mbarriers={(0, 8): worse._replace(parity=1)}) is not pool
    assert given_by(pool).mbarriers == {(0, 8): worse}


def test_all_who_know_of_some_fence_behind_an_access_share_one_fact():
    plain = Fact(0b1110, 1, 0, None, 0, 0b11)
    table = Knowledge([plain, Fact(0b0010, 1, 0, "async", 0, 0b11), Fact(0b0100, 1, 0, "async", 0, 0b01)])
    assert table.compact(0b1111) == {plain, Fact(0b0110, 1, 0, "async", 0, 0b01), Fact(0b0010, 1, 0, "async", 0, 0b10)}


@pytest.mark.parametrize(("crossed_for", "is_kept"), [(EVERYONE, False), (0b01, True)])
def test_a_read_is_let_go_only_once_all_know_that_it_has_crossed(crossed_for, is_kept):
    table = Knowledge([Fact(EVERYONE, 0b11, 0, None, 0, 0b1), Fact(crossed_for, 0b11, 0, "async", 0, 0b1)])
    table.drop_crossed("async", 0b1)
    assert bool(table.tokens()) == is_kept
