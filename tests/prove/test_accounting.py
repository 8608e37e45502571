"""Every instruction on memory or barriers is checked, unreachable or open, and a hollow proof is none."""

import json

import pytest
import support
from kernels import SYNC, lines, outcome, spin, verify, when

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

STORE = "st.shared.u32 [%mine], %tid_;"
UNNAMED = "cvta.to.global.u64 %rd1, %rd20; st.global.u32 [%rd1], %tid_;"


def statuses(result):
    return [(account.site.label, account.status) for account in result.coverage.instructions]


def test_each_instruction_gets_a_status():
    result = verify("fast", lines(STORE, when("%n", "gt", 3, SYNC), UNNAMED, "ret; membar.gl;"))
    assert result.verdict == "proved"
    assert statuses(result) == [
        ("st.shared.u32", "checked"),
        ("bar.sync", "unreachable"),
        ("st.global.u32", "open"),
        ("membar.gl", "unreachable"),
    ]


def test_nothing_counts_as_checked_after_a_fault_that_stops_the_search():
    result = verify("fast", lines("st.shared.u32 [%data], %tid_;", SYNC))
    assert {status for _, status in statuses(result)} == {"open"}


def test_both_reports_say_what_is_open(cli):
    text = support.kernel_text(
        f"ld.param.u64 %rd20, [p]; {SYNC} mov.u32 %r1, 0;" + UNNAMED.replace("%tid_", "%r1"), params=".param .u64 p"
    )
    with open("k.ptx", "w") as file:
        file.write(text)
    assert "1 checked, 0 unreachable, 1 open" in cli("verify", "k.ptx").stdout
    (kernel,) = json.loads(cli("verify", "k.ptx", "--format", "json").stdout)["kernels"]
    assert [entry["status"] for entry in kernel["coverage"]["instructions"]] == ["checked", "open"]


@pytest.mark.parametrize(
    ("hollow", "sound", "cause"),
    [
        (UNNAMED, lines(UNNAMED, STORE), "nothing was checked"),
        (when("%n", "gt", 3, SYNC), when("%n", "gt", 2, SYNC), "no allowed input reaches"),
        (lines(STORE, when("%n", "lt", 4, "trap;"), SYNC), lines(STORE, when("%n", "lt", 3, "trap;"), SYNC), "trap"),
    ],
)
def test_a_hollow_proof_is_unknown(hollow, sound, cause):
    assert cause in outcome(verify("fast", hollow))
    assert outcome(verify("fast", sound)) == "proved"


@pytest.mark.parametrize("failure", ["trap;", "ret;"])
def test_a_guessed_block_may_not_cut_off_the_kernel(failure):
    def verdict(spec):
        body = f"bar.warp.sync -1; mov.u32 %r1, %ntid.x; setp.ne.u32 %p1, %r1, 128; @%p1 {failure} {SYNC}"
        text = support.kernel_text(body, threads=None, directives=".maxntid 256")
        return verify_kernel(*support.load(text, spec), load_model()).verdict

    assert (verdict(""), verdict("launch.block = 128")) == ("unknown", "proved")


@pytest.mark.parametrize(("pointer", "is_assumed"), [("%rd1", True), ("%buffer", False)], ids=["unnamed", "named"])
def test_a_proof_says_where_it_leaves_out_alignment_and_bounds(pointer, is_assumed):
    result = verify("fast", lines(STORE, f"cvta.to.global.u64 %rd1, %rd20; ld.global.u32 %y, [{pointer}];"))
    assert result.verdict == "proved"
    assert any("aligned and in bounds" in text for text in result.assumptions) == is_assumed


def test_a_wait_for_another_device_is_assumed_to_end():
    waits = spin("cvta.to.global.u64 %rd1, %rd20; ld.acquire.sys.global.u32 %x, [%rd1];")
    assert outcome(verify("fast", lines(waits, "st.shared.u32 [%data], %tid_;"))) == "data-race"
    result = verify("fast", lines(waits, STORE))
    assert result.verdict == "proved" and any("outside the launch" in text for text in result.assumptions)
