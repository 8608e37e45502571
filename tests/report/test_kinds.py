import subprocess

import pytest
import support
from click.testing import CliRunner

from fenceproof.cli import main
from fenceproof.model import load_model
from fenceproof.prove import verify_kernel
from fenceproof.report.kinds import lessons
from fenceproof.results import KINDS


def run(*arguments, input=None):
    return CliRunner().invoke(main, arguments, input=input)


def verdict_of(kind, variant):
    result = verify_kernel(*support.load(lessons()[kind].kernel(variant)), load_model("default"))
    return result.verdict, {finding.kind for finding in result.findings}


@pytest.mark.parametrize("kind", KINDS)
def test_the_wrong_example_gives_its_kind_and_the_right_one_is_proved(kind):
    assert verdict_of(kind, "wrong") == ("proved" if kind == "launch-race" else "violated", {kind})
    assert verdict_of(kind, "right") == ("proved", set())


@support.needs_ptxas
@pytest.mark.parametrize("variant", ["wrong", "right"])
def test_the_examples_assemble(tmp_path, variant):
    for kind in KINDS:
        (tmp_path / "k.ptx").write_text(lessons()[kind].kernel(variant))
        done = subprocess.run(["ptxas", "-arch=sm_90a", "k.ptx"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, f"{kind}: {done.stderr}"


def test_explain_shows_both_examples():
    wrong, right = run("explain", "misaligned").stdout.split("Right:")
    assert "- st.shared.v4.u32 [tile+8]" in wrong and "tile+16" not in wrong
    assert "+ st.shared.v4.u32 [tile+16]" in right and "tile+8" not in right


def test_every_kind_is_listed_and_documented():
    listed, manual = run("explain").stdout, (support.ROOT / "docs/findings.md").read_text()
    assert [kind for kind in lessons() if kind not in listed or f"| `{kind}` |" not in manual] == []


@pytest.mark.parametrize("arguments", [["proxy"], ["--ptx", "wrong"], ["redundant", "--ptx", "wrong"]])
def test_explain_refuses_what_it_cannot_show(arguments):
    assert run("explain", *arguments).exit_code == 2


def test_the_suggested_pipe_works():
    result = run("verify", "-", "--no-advice", input=run("explain", "data-race", "--ptx", "wrong").stdout)
    assert (result.exit_code, result.stdout.split(":")[0]) == (1, "error[data-race]")


def test_skeleton_shows_a_real_kernel():
    result = run("skeleton", "-", input=lessons()["tx-mismatch"].kernel("right"))
    assert result.exit_code == 0
    assert all(word in result.stdout for word in ("barriers\n  full", "thread 0\n", "tile", "bulk copy uses"))


def test_skeleton_refuses_a_bad_file():
    result = run("skeleton", "-", input="not PTX")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "<stdin>" in result.stderr
