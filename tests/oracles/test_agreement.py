"""Both engines and the interpreter on seeded random programs. benchmarks/differential.py runs more."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import support
from differential import statements as s
from differential.answers import Answer, faults, undecided
from differential.compare import JUDGES, ask, ask_all, minimize
from differential.dice import Dice
from differential.families.rings import soup
from differential.generator import FAMILIES, build, generate
from differential.programs import Program, Role, Saved
from differential.renaming import with_fresh_registers

from fenceproof.model import load_model

MODEL = load_model()
BATCH = 50
RARE = sorted((Path(__file__).parent / "rare").glob("*.ptx"))


@pytest.mark.parametrize("first", range(0, 200, BATCH))
def test_judges_agree(first):
    answers = {seed: ask_all(generate(seed), MODEL) for seed in range(first, first + BATCH)}
    assert {seed: wrong for seed, given in answers.items() if (wrong := faults(given) + undecided(given))} == {}
    assert 0.25 * BATCH < sum(given["interpreter"].error for given in answers.values()) < 0.75 * BATCH


@pytest.mark.parametrize("path", RARE, ids=lambda path: path.stem)
def test_rare_programs(path):
    """Shapes that once split the judges, and that few seeds give."""
    answers = ask_all(Saved.read(path), MODEL)
    assert not faults(answers) + undecided(answers), answers


@pytest.mark.parametrize("family", [f for f in FAMILIES if f is not soup], ids=lambda family: family.__name__)
def test_unchanged_protocols_are_correct(family):
    assert [ask("interpreter", build(family, Dice(seed)), MODEL).error for seed in range(5)] == [False] * 5


def test_a_seed_gives_one_program():
    assert generate(7).ptx == generate(7).ptx != generate(8).ptx


def test_each_scratch_value_gets_a_register():
    _, line = with_fresh_registers(["mov.u32 %a, %buf; add.u32 %a, %a, 4; setp.eq.u32 %p, %a, 0; @%p st.u32 [%a], %i;"])
    assert line == "mov.u32 %a0, %buf; add.u32 %a1, %a0, 4; setp.eq.u32 %p2, %a1, 0; @%p2 st.u32 [%a1], %i;"


def test_what_counts_as_a_fault():
    yes, no, silent = (Answer(error, "") for error in (True, False, None))
    assert faults({"a": yes, "b": no, "c": yes}) == ["error only for a, c"]
    assert faults({"a": yes, "b": replace(yes, unconfirmed="why")}) == ["b is not confirmed"]
    assert faults({"a": yes, "b": silent}) == []
    assert faults({"a": yes, "b": replace(no, sampled=True)}) == []
    assert faults({"a": replace(yes, sampled=True), "b": no}) == ["error only for a"]
    assert faults({"a": replace(yes, assumed_away=True), "b": no}) == []


def test_only_the_exact_engine_may_stop_at_a_bound():
    assert undecided(dict.fromkeys(JUDGES[1:], Answer(None, "bounded"))) == ["fast is undecided"]
    assert undecided({"exact": Answer(None, "unknown; time limit")}) == ["exact is undecided"]


def test_the_interpreter_says_when_it_sampled(monkeypatch):
    program = Program("test", [Role(loop=[s.CTA_BARRIER], copies=2)], trips=(3, 3))
    assert not ask("interpreter", program, MODEL).sampled
    monkeypatch.setattr("differential.interleaving.STATE_LIMIT", 2)
    assert ask("interpreter", program, MODEL).sampled


@pytest.mark.parametrize(("ticket", "binds"), [("atom.global.add.u32 %z, [%flags], 1;", True), ("", False)])
def test_in_an_unnamed_buffer_only_a_race_behind_a_flag_binds(ticket, binds):
    write, read = "@%p st.global.u32 [%sink], 1;", "@!%p ld.global.u32 %x, [%sink];"
    code = f"setp.eq.u32 %p, %role, 0; {write} mov.u32 %z, 1; {ticket} setp.eq.or.u32 %p, %z, 0, %p; {read}"
    answer = ask("interpreter", Program("test", [Role(1, [code], copies=2)], ctas=2, named=False), MODEL)
    assert (answer.error, answer.binds) == (True, binds)


def test_minimize_keeps_the_disagreement(monkeypatch):
    def biased(judge, program, model):
        return Answer(judge == "fast" and "bar.sync" in program.ptx, "")

    monkeypatch.setattr("differential.compare.ask", biased)
    program = Program("test", [Role(1, [s.load(0), s.only("%first", s.store(0), s.CTA_BARRIER)])], [s.init(0, 1)])
    assert [line for block in minimize(program, MODEL, JUDGES).blocks() for line in block] == [s.CTA_BARRIER]


@support.needs_ptxas
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_programs_assemble(family, tmp_path):
    for seed in range(4):
        (tmp_path / "k.ptx").write_text(generate(seed, [family]).ptx)
        subprocess.run(["ptxas", "-arch=sm_90a", "k.ptx", "-o", "k.cubin"], cwd=tmp_path, check=True)
