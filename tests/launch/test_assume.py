"""What `assume` and names change in a verdict."""

import pytest
from kernels import outcome, verify

# Each CTA writes its own 32 words of a buffer of 2048.
OWN_ROW = "mad.wide.u32 %own, %cta, 128, %own; st.global.u32 [%own], %tid_;"


@pytest.mark.parametrize(
    ("relation", "most", "expected"),
    [
        ("grid.x == (n + 31) // 32", 2048, "proved"),
        ("grid.x == (n + 31) // 32", 2049, "out-of-bounds"),
        ("grid.x >= (n + 31) // 32", 2048, "out-of-bounds"),
    ],
)
def test_grid_follows_a_parameter(relation, most, expected):
    spec = f"assume = ['{relation}', 'grid.y == grid.z == 1']"
    result = verify("fast", OWN_ROW, grid=None, n=(1, most), spec=spec)
    assert outcome(result) == expected
    for finding in result.findings:
        (n,) = [value.value for value in finding.witness.values if value.key == (2, 0)]
        assert finding.witness.grid[0] >= (n + 31) // 32
        assert "the buffer `buffer`" in finding.message


def test_grid_counts_ctas_and_not_clusters():
    for most, expected in (64, "proved"), (66, "out-of-bounds"):
        spec = f"assume = ['grid.x <= {most}', 'grid.y == grid.z == 1']"
        assert outcome(verify("fast", OWN_ROW, grid=None, cluster=2, spec=spec)) == expected


@pytest.mark.parametrize("engine", ["fast", "exact"])
def test_fixed_grid_bounds_a_parameter(engine):
    body = "mad.lo.u32 %mine, %n, 2048, %mine; st.shared.u32 [%mine], %tid_;"
    assert outcome(verify(engine, body, threads=1, grid=2, n=(0, 4), spec="assume = ['n <= grid.x + 1']")) == "proved"
    assert outcome(verify(engine, body, threads=1, grid=2, n=(0, 4), spec="assume = ['n <= grid.x + 2']")) != "proved"


def test_grid_that_no_launch_has_is_no_proof():
    assert "no launch satisfies" in outcome(verify("fast", OWN_ROW, grid=None, spec="assume = ['grid.x < n - 3']"))
