import shutil
from pathlib import Path

import pytest
from repair_examples import EXCHANGE, assert_assembles, kernel
from support import SPECS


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


def test_a_repair_with_no_proof_says_so(cli):
    Path("k.ptx").write_text(kernel(EXCHANGE + "bar.sync 0; unheard.of %r4;"))
    done = cli("fix", "k.ptx")
    assert done.exit_code == 3 and "repaired, but not proved" in done.stdout and "unheard" in done.stdout


def test_a_fault_that_needs_an_overflow_asks_for_a_range(cli):
    body = "setp.lt.s32 %p1, %r9, 1; @%p1 ret; add.s32 %r4, %r9, 63; setp.gt.s32 %p1, %r4, 0; @%p1 ret;"
    Path("k.ptx").write_text(kernel(body + EXCHANGE))
    done = cli("fix", "k.ptx")
    assert done.exit_code == 1 and "2 = 2147483585, where a sum may overflow" in done.stdout
