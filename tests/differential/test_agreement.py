"""Both engines and exhaustive interleaving on seeded random programs. benchmarks/differential.py runs more."""

import subprocess

import pytest
import support

from differential.compare import JUDGES, Answer, ask, faults, minimize
from differential.generator import FAMILIES, Dice, generate, soup
from fenceproof.model import load_model

MODEL = load_model()
BATCH = 50


@pytest.mark.parametrize("first", range(0, 250, BATCH))
def test_judges_agree(first):
    errors = 0
    for seed in range(first, first + BATCH):
        program = generate(seed)
        answers = {judge: ask(judge, program, MODEL) for judge in JUDGES}
        assert not faults(answers), f"seed {seed}: {answers}"
        assert None not in [answer.error for answer in answers.values()], f"seed {seed}: {answers}"
        errors += answers["interleaving"].error
    assert 0.3 * BATCH < errors < 0.7 * BATCH


@pytest.mark.parametrize("seed", [1191, 1698, 1710, 2180, 3565, 4446, 14515])
def test_rare_programs(seed):
    """A late `expect_tx`, a copy made twice, two `fence.sc` in causality order, and polls that must succeed."""
    assert not faults({judge: ask(judge, generate(seed), MODEL) for judge in JUDGES})


@pytest.mark.parametrize("family", [f for f in FAMILIES if f is not soup], ids=lambda family: family.__name__)
def test_unchanged_protocols_are_correct(family):
    assert [ask("interleaving", family(Dice(seed)), MODEL).error for seed in range(8)] == [False] * 8


def test_a_seed_gives_one_program():
    assert generate(7).ptx == generate(7).ptx != generate(8).ptx


def test_what_counts_as_a_fault():
    yes, no, undecided = (Answer(error, "", 0) for error in (True, False, None))
    assert faults({"a": yes, "b": no, "c": yes}) == ["error only for a, c"]
    assert faults({"a": yes, "b": Answer(True, "", 0, unconfirmed="why")}) == ["b is not confirmed"]
    assert faults({"a": yes, "b": undecided}) == []


def test_minimize_keeps_the_disagreement(monkeypatch):
    def biased(judge, program, model):
        return Answer(judge == "fast" and "bar.sync" in program.ptx, "", 0)

    monkeypatch.setattr("differential.compare.ask", biased)
    small = minimize(soup(Dice(0)), MODEL, JUDGES)
    assert [line for block in small.blocks() for line in block] == ["bar.sync 0;"]


@support.needs_ptxas
def test_programs_assemble(tmp_path):
    for seed in range(40):
        (tmp_path / "k.ptx").write_text(generate(seed).ptx)
        subprocess.run(["ptxas", "-arch=sm_90a", "k.ptx", "-o", "k.cubin"], cwd=tmp_path, check=True)
