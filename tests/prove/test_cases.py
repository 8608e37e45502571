"""The bugs of ../shared/cases are found, by kind and source line, and their fixes proved. `score` runs SLOW too."""

import time
import tomllib
from pathlib import Path

import pytest
import support

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

CASES = support.cases("basics", "soundness")
SLOW = {("sequence-number-wraps", "bug"), ("lookback-fence-too-narrow", "bug"), ("phase-reset-each-tile", "fixed")}


def cases(variant):
    quick = [folder for folder in CASES if (folder.name, variant) not in SLOW]
    return pytest.mark.parametrize("folder", quick, ids=lambda folder: folder.name)


def verify(folder, variant):
    loaded = support.load((folder / f"{variant}.ptx").read_text(), (folder / "spec.toml").read_text())
    result = verify_kernel(*loaded, load_model("default"), deadline=time.monotonic() + 120)
    return result, tomllib.loads((folder / "case.toml").read_text())


@cases("bug")
def test_the_bug_is_found(folder):
    result, about = verify(folder, "bug")
    assert result.verdict == "violated", result.reasons
    right = [finding for finding in result.findings if finding.severity == "error" and finding.kind in about["kinds"]]
    assert any(finding.schedule for finding in right), [finding.kind for finding in result.findings]
    sources = [site.source for finding in right for site in finding.sites if site.source]
    frames = [
        frame for source in sources for frame in (source, *source.inlined_at) if Path(frame.file).name == "kernel.cu"
    ]
    lines = (folder / "kernel.cu").read_text().splitlines()
    assert any("// FAULT" in lines[frame.line - 1] for frame in frames)


@cases("fixed")
def test_the_fix_is_proved(folder):
    result, about = verify(folder, "fixed")
    allowed = ("proved", "bounded") if "grid-protocol" in about["needs"] else ("proved",)
    assert result.verdict in allowed, (result.reasons, [finding.message for finding in result.findings])
