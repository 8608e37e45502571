"""Follows docs/tutorial.md, with the edit and the spec taken from the page itself."""

import re

from support import ROOT, SPECS, needs_nvcc

import fenceproof

BLOCKS = dict(re.findall(r"(?s)```(cuda|diff|toml)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text()))


@needs_nvcc
def test_tutorial(tmp_path):
    def errors(source, spec=None):
        (tmp_path / "scale.cu").write_text(source)
        result = fenceproof.verify(tmp_path / "scale.cu", spec, advice=False)
        return result.verdict, sorted(finding.kind for finding in result.findings if finding.severity == "error")

    source = (SPECS / "tutorial/scale.cu").read_text()
    before, after = (
        re.sub(r"(?m)^.", "", diff) for diff in (re.sub(r"(?m)^\+.*\n", "", BLOCKS["diff"]), BLOCKS["diff"])
    )
    fixed = source.replace(before, after)
    assert BLOCKS["cuda"] in source
    assert errors(source) == ("violated", ["data-race", "proxy-race"])
    assert errors(fixed) == errors(fixed, BLOCKS["toml"]) == ("proved", [])
    assert errors(fixed, BLOCKS["toml"].replace("grid = [1", "grid = [2")) == ("violated", ["data-race"])
