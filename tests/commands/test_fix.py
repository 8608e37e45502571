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
