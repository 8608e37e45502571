"""A persistent kernel with two rings and a cluster, from specs/persistent. Each step of its protocol is needed."""

import re

import pytest
from support import SPECS, load

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

FOLDER = SPECS / "persistent"
RIGHT = (FOLDER / "fixed.ptx").read_text()
FENCE, WAIT = r"fence\.proxy\.async\.shared::cta;", r"mbarrier\.try_wait\.parity\S+ p, [^;]+;"
PASSES = "setp.eq.u32 p, 0, 0;"


def verified(text):
    return verify_kernel(*load(text, (FOLDER / "spec.toml").read_text()), load_model())


def test_it_is_proved_for_any_number_of_tiles_and_chunks():
    result = verified(RIGHT)
    assert (result.verdict, result.findings, result.coverage.unreached) == ("proved", (), ())


def test_a_stage_that_starts_again_with_each_tile_shows_only_in_a_second_tile():
    (finding,) = verified((FOLDER / "bug.ptx").read_text()).findings
    assert finding.kind == "phase-race" and finding.inputs["2"] > 132 // 2


@pytest.mark.parametrize(
    ("pattern", "which", "instead", "kinds"),
    [
        pytest.param(FENCE, 0, "", "proxy-race", id="no fence before a stage is released"),
        pytest.param(FENCE, 1, "", "proxy-race", id="no fence before a tile is stored"),
        pytest.param(r"bar\.warp\.sync\s+-1;", 0, "", "data-race", id="lanes are not waited for"),
        pytest.param(WAIT, 2, PASSES, "data-race arrival-mismatch", id="a slot is not waited for"),
        pytest.param(r"cp\.async\.bulk\.wait_group\.read 0;", 0, "", "data-race", id="a store is not waited for"),
        pytest.param(r"barrier\.cluster\.wait\.acquire;", 1, "", "early-exit", id="a CTA leaves before its peer"),
    ],
)
def test_each_step_is_needed(pattern, which, instead, kinds):
    start, end = list(re.finditer(pattern, RIGHT))[which].span()
    result = verified(RIGHT[:start] + instead + RIGHT[end:])
    assert result.verdict == "violated" and result.findings[0].kind in kinds.split()
