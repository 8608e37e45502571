"""No shortcut of the engine changes a verdict."""

from functools import cache

import pytest
import support
from differential.generator import generate, long_loops

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel
from fenceproof.reductions import Reduction

MODEL = load_model()
FOR_NESTED_LOOPS = (
    Reduction.SCOUTING,
    Reduction.ROTATION,
    Reduction.INTEREST,
    Reduction.PROJECTION,
    Reduction.POOLING,
    Reduction.LOOSENING,
)


@cache
def verdict(draw, seed, without=frozenset()):
    program = draw(seed)
    return verify_kernel(*support.load(program.ptx, program.spec), MODEL, confirm=False, without=without).verdict


@pytest.mark.parametrize("reduction", Reduction, ids=lambda reduction: reduction.name.lower())
def test_verdicts_are_the_same_without_it(reduction):
    draw, seeds = (long_loops, range(1, 9)) if reduction in FOR_NESTED_LOOPS else (generate, range(1000, 1040))
    pairs = {seed: (verdict(draw, seed), verdict(draw, seed, frozenset([reduction]))) for seed in seeds}
    assert {seed: pair for seed, pair in pairs.items() if pair[0] != pair[1]} == {}
    assert {on for on, _ in pairs.values()} >= {"proved", "violated"}
