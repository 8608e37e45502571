import os
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fenceproof.errors import InputError
from fenceproof.project.baseline import Ledger, read_baseline
from fenceproof.ptx.syntax import SourceLocation
from fenceproof.report import Entry, Report
from fenceproof.results import Action, Coverage, Finding, KernelResult, Role, Site

STORED = Path(__file__).with_name("baseline-format-1.json")
PTX = """\
.entry other() { ld.shared.u32 x, [a]; }
.entry k() {
  st.shared.u32 [tile], 7;
  ld.shared.u32 x, [tile+4];  // ld.shared.u32
  @p ld.shared.u32 x, [tile];
}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("k.cu").write_text("tile[0] = 7;\ntile[1] = 7;\n")


def race(load=5, store=1, shift=0, **changes):
    sites = (Site(load + shift, 2), Site(3 + shift, 2, SourceLocation("k.cu", store + shift)))
    return replace(Finding("data-race", "error", "any wording", sites), **changes)


def judge(*findings, ptx=PTX, path="k.ptx", name="k", exhaustive=True, accept_bounded=False, sites=None):
    coverage = Coverage((Role("warp 0", tuple(map(Action, sites or race().sites))),))
    result = KernelResult(path, name, "violated", findings=findings, coverage=coverage, exhaustive=exhaustive)
    entry = Ledger(read_baseline(STORED)).excuse(path, Entry(result, ptx, accept_bounded=accept_bounded))
    return entry.outcome, Report([entry]).exit_status


def test_a_baseline_of_format_1_accepts_its_finding():
    assert judge(race()) == ("accepted", 0)
    assert judge(race(sites=race().sites[::-1])) == ("accepted", 0)


def test_it_survives_shifted_and_indented_lines():
    Path("k.cu").write_text("\n\n\n    tile[0]  = 7;\n")
    assert judge(race(shift=3), ptx="\n\n\n" + PTX, sites=race(shift=3).sites) == ("accepted", 0)


@pytest.mark.parametrize(
    "finding", [race(load=4), race(store=2), race(kind="proxy-race")], ids=["other load", "other store", "other kind"]
)
def test_it_hides_no_other_finding(finding):
    assert judge(finding) == ("violated", 1)
    assert judge(race(), finding) == ("violated", 1)


def test_it_lapses_when_the_protocol_changes():
    assert judge(race(), sites=(*race().sites, *race(store=2).sites)) == ("violated", 1)


def test_it_holds_for_one_kernel_of_one_input():
    assert judge(race(), name="twin") == ("violated", 1)
    assert judge(race(), path="twin.ptx") == ("violated", 1)


def test_an_item_excuses_one_finding_only():
    Path("k.cu").write_text("tile[0] = 7;\ntile[0] = 7;\n")
    assert judge(race(), race(store=2)) == ("violated", 1)


def test_an_accepted_warning_does_not_excuse_the_error_that_it_becomes():
    (item,) = read_baseline(STORED)
    ledger = Ledger([replace(item, key=replace(item.key, severity="warning"))])
    assert not ledger.excuse("k.ptx", Entry(KernelResult("k.ptx", "k", "violated", findings=(race(),)), PTX)).accepted


def test_without_the_source_nothing_is_taken_on_trust():
    os.remove("k.cu")
    assert judge(race()) == ("violated", 1)


def test_an_unfinished_search_is_no_pass():
    assert judge(race(), exhaustive=False) == ("bounded", 3)
    assert judge(race(), exhaustive=False, accept_bounded=True) == ("bounded", 0)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "`format` must be 1"),
        ("reported upstream", " ", "accepted finding 1 needs `reason`"),
        ('"ld.shared.u32 #2"', "2", "needs `sites`"),
        ('"accepted"', "<<<<<<< HEAD", "b.json:3: this is not valid JSON"),
    ],
)
def test_a_bad_baseline_is_refused(old, new, cause):
    Path("b.json").write_text(STORED.read_text().replace(old, new))
    with pytest.raises(InputError) as caught:
        read_baseline(Path("b.json"))
    assert cause in str(caught.value)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.integers(0, 300), st.integers(0, 30), st.binary(max_size=8))
def test_a_damaged_baseline_opens_or_is_refused(start, length, junk):
    data = STORED.read_bytes()
    Path("b.json").write_bytes(data[:start] + junk + data[start + length :])
    try:
        assert all(item.reason for item in read_baseline(Path("b.json")))
    except InputError as error:
        assert error.file == "b.json"
