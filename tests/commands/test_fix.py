import os
import shutil
from pathlib import Path

import pytest
from repair_examples import EXCHANGE, STORE, assert_assembles, kernel
from support import SPECS

from fenceproof.repair.trial import Prover
from fenceproof.results import KernelResult


@pytest.mark.parametrize("name", ["ring", "wgmma", "cluster", "scan"])
def test_each_example_is_repaired(cli, name, tmp_path):
    shutil.copytree(SPECS / name, "k")
    done = cli("fix", "k/bug.ptx", "--output", "k/new.ptx")
    assert done.exit_code == 0 and "kernel.cu:" in done.stdout
    assert cli("verify", "k/new.ptx", "--accept", "bounded").exit_code == 0
    if shutil.which("ptxas"):
        assert_assembles(Path("k/new.ptx").read_text(), tmp_path)


def test_every_kernel_of_a_file_is_repaired(cli):
    first = kernel(EXCHANGE)
    Path("k.ptx").write_text(first + first[first.index(".visible") :].replace(".entry k(", ".entry other("))
    assert cli("fix", "k.ptx").exit_code == 0
    assert Path("k.fixed.ptx").read_text().count("bar.sync") == 2


def test_a_correct_kernel_is_copied(cli):
    Path("k.ptx").write_text(kernel(EXCHANGE, barrier="bar.sync 0;"))
    done = cli("fix", "k.ptx", "-o", "new.ptx")
    assert done.exit_code == 0 and "nothing to repair" in done.stdout
    assert Path("new.ptx").read_text() == Path("k.ptx").read_text()


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [("st.shared.u32 [%r2+2], 0;", 1, "left: misaligned"), ("frob.shared [%r2];", 3, "not decided")],
)
def test_what_is_not_repaired_is_said(cli, body, code, words):
    Path("k.ptx").write_text(kernel(body))
    done = cli("fix", "k.ptx", "-o", "new.ptx")
    assert done.exit_code == code and words in done.stdout


@pytest.mark.parametrize("options", [["--output", "./k.ptx"], []])
def test_neither_the_input_nor_a_file_that_was_not_named_is_overwritten(cli, options):
    for name in ("k.ptx", "k.fixed.ptx"):
        Path(name).write_text(kernel(EXCHANGE))
    assert cli("fix", "k.ptx", *options).exit_code == 2
    assert Path("k.ptx").read_text() == Path("k.fixed.ptx").read_text() == kernel(EXCHANGE)


@pytest.mark.parametrize(
    ("seconds", "code", "words"), [(1e6, 3, "repaired, but not proved"), (0, 1, "not repaired")], ids=["late", "early"]
)
def test_a_trial_that_is_killed_counts_if_it_has_long_shown_no_error(cli, monkeypatch, seconds, code, words):
    def killed(module, kernel, launch, model, deadline, is_enough, confirm):
        is_enough(KernelResult(module.file, kernel.name, "unknown", seconds=seconds))
        os._exit(0)

    monkeypatch.setattr("fenceproof.repair.trial.verify_until", killed)
    Path("k.ptx").write_text(kernel(EXCHANGE))
    done = cli("fix", "k.ptx")
    assert done.exit_code == code and words in done.stdout
    assert (Path("k.fixed.ptx").read_text() == kernel(EXCHANGE)) == (code == 1)


def test_a_repair_stands_if_a_later_trial_is_killed(cli, monkeypatch):
    monkeypatch.setattr("fenceproof.repair.trial.Prover.attempt", dying_after_a_proof(Prover.attempt))
    Path("k.ptx").write_text(kernel(STORE))
    assert cli("fix", "k.ptx").exit_code == 0
    assert cli("verify", "k.fixed.ptx").exit_code == 0


def dying_after_a_proof(attempt):
    trials = []

    def dying(*arguments, **options):
        if any(trial and trial.is_clean for trial in trials):
            os._exit(0)
        trials.append(attempt(*arguments, **options))
        return trials[-1]

    return dying


def test_a_repair_with_no_proof_says_so(cli):
    Path("k.ptx").write_text(kernel(EXCHANGE + "bar.sync 0; unheard.of %r4;"))
    done = cli("fix", "k.ptx")
    assert done.exit_code == 3 and "repaired, but not proved" in done.stdout and "unheard" in done.stdout


def test_a_fault_that_needs_an_overflow_asks_for_a_range(cli):
    body = "setp.lt.s32 %p1, %r9, 1; @%p1 ret; add.s32 %r4, %r9, 63; setp.gt.s32 %p1, %r4, 0; @%p1 ret;"
    Path("k.ptx").write_text(kernel(body + EXCHANGE))
    Path("k.toml").write_text("[params]\n2 = { min = 0, max = 2147483647 }")
    done = cli("fix", "k.ptx")
    assert done.exit_code == 1 and "2 = 2147483585, where a sum may overflow" in done.stdout
