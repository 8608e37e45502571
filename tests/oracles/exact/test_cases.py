"""Compiler output: the protocols between CTAs among the shared cases."""

import tomllib

import pytest
import support
from kernels import outcome

from fenceproof.model import load_model
from fenceproof.oracles.exact import verify_kernel

CASES = ["last-block-without-acquire", "lookback-fence-missing", "lookback-fence-too-narrow", "stream-k-released-early"]


@pytest.mark.parametrize("name", CASES)
def test_the_bug_is_found_and_the_fix_is_proved(name):
    folder = support.shared(f"cases/{name}")
    spec = (folder / "spec.toml").read_text()
    bug, fixed = (
        outcome(verify_kernel(*support.load((folder / file).read_text(), spec), load_model()))
        for file in ("bug.ptx", "fixed.ptx")
    )
    assert bug in tomllib.loads((folder / "case.toml").read_text())["kinds"]
    assert fixed == "proved"
