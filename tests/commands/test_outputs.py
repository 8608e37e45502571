import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import kernel_text

GOOD = kernel_text("")
RACY = kernel_text(".shared .b32 word; mov.u32 %r1, %tid.x;\n.loc 1 1 1\nst.shared.u32 [word], %r1;") + '.file 1 "{}"'
needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")


@pytest.fixture(autouse=True)
def project(cli):
    Path("k.ptx").write_text(GOOD)
    Path("fenceproof.toml").write_text('[[kernel]]\npath = "k.ptx"')


def in_shell(arguments):
    return subprocess.run(f'"{sys.executable}" -m fenceproof {arguments}', shell=True, capture_output=True, text=True)


@needs_full_device
@pytest.mark.parametrize("arguments", ["verify k.ptx >/dev/full", "--version >/dev/full 2>/dev/full", "explain >&-"])
def test_standard_output_that_cannot_be_written(arguments):
    done = in_shell(arguments)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)


def test_the_report_may_take_the_name_of_metadata():
    assert in_shell("verify k.ptx --format json > k.json").returncode == 0


@needs_full_device
def test_one_file_that_cannot_be_written_loses_no_other(cli):
    result = cli("check", "--text", "/dev/full", "--junit", "out.xml")
    assert (result.exit_code, "k: proved" in result.stdout, Path("out.xml").exists()) == (2, True, True)


def test_no_report_of_an_earlier_run_is_left(cli):
    assert cli("verify", "k.ptx", "--html", "r.html").exit_code == 0
    assert cli("verify", "k.ptx", "--html", "r.html", "--model", "lax").exit_code == 2
    assert not Path("r.html").exists()


@pytest.mark.parametrize("output", ["k.toml", "k.json", "header.cuh", "link.html", "hard.html", "model.txt"])
@pytest.mark.parametrize("command", ["verify k.ptx --model model.txt --html", "fix k.ptx --model model.txt --output"])
def test_no_output_replaces_an_input(cli, command, output):
    for name, text in {"k.toml": "", "k.json": '{"num_warps": 1}', "header.cuh": "", "model.txt": "format = 1"}.items():
        Path(name).write_text(text)
    os.symlink("k.toml", "link.html")
    os.link("k.toml", "hard.html")
    before = Path(output).read_text()
    assert (cli(*command.split(), output).exit_code, Path(output).read_text()) == (2, before)


def test_two_reports_do_not_share_a_file(cli):
    assert "name the same file" in cli("check", "--text", "out", "--junit", "./out").stderr


@pytest.mark.parametrize(
    ("written", "is_quoted"), [("own.cu", True), ("../outer.cu", False), ("link.cu", False), ("env.cu", False)]
)
def test_only_the_sources_of_the_project_are_quoted(cli, written, is_quoted):
    Path("project/.git").mkdir(parents=True)
    os.chdir("project")
    for name in "own.cu", "../outer.cu", "notes.env":
        Path(name).write_text("made-up text")
    os.symlink("../outer.cu", "link.cu")
    os.symlink("notes.env", "env.cu")
    result = cli("verify", "-", "--no-advice", input=RACY.replace("{}", written))
    assert (result.exit_code, "made-up" in result.stdout) == (1, is_quoted)


@pytest.mark.parametrize("command", ["verify", "skeleton"])
def test_a_file_name_starts_no_line_and_no_command(cli, command):
    Path("a\n::warning::##[error]\x1b.ptx").write_text(".entry")
    (line,) = cli(command, ".").stderr.splitlines()
    assert line.startswith("error: a\\n::warning::## [error]\\x1b.ptx")


def test_shared_assumptions_are_stated_once(cli):
    others = "".join(f".entry k{n}() .maxntid {threads} {{ ret; }}\n" for n, threads in enumerate([32, 32, 64]))
    Path("k.ptx").write_text(kernel_text("", before=others))
    Path("k.toml").write_text("")
    text = cli("verify", "k.ptx").stdout
    assert text.count("the spec k.toml") == text.count("each verdict assumes the spec") == 1
    assert "assumption [1]: the block is [32, 1, 1], from the limit" in text
    assert text.count("  assumes [1]\n") == 2
    assert "  assumes the block is [64, 1, 1]" in text


def test_a_usage_error_keeps_an_argument_as_text(cli):
    assert "(a\\n::warning::b)" in cli("explain", "data-race", "a\n::warning::b").stderr
