import time

import pytest
from repair_examples import EXCHANGE, FLAG, LOAD, RIGHT_LOAD, STORE, assert_assembles, kernel, verified
from support import load, needs_ptxas

from fenceproof.repair import with_redundant
from fenceproof.repair.changes import Editor
from fenceproof.repair.edits import apply_edits
from fenceproof.repair.flow import Flow
from fenceproof.repair.weaken import weakenings

READ_WAIT = "cp.async.bulk.wait_group.read 0;"


def listed(text, ctas=1):
    result = with_redundant(*verified(text, ctas))
    assert result.verdict == "proved"
    return [finding.message for finding in result.findings if finding.kind == "redundant"]


def test_what_is_needed_is_not_listed():
    assert listed(kernel(STORE, fence="fence.proxy.async.shared::cta;", wait=READ_WAIT)) == []


def test_of_two_barriers_that_each_suffice_only_one_is_listed():
    assert listed(kernel(EXCHANGE, barrier="bar.sync 0;\nbar.sync 0;")) == ["`bar.sync` can be removed"]


def test_a_full_proxy_fence_is_narrowed():
    messages = listed(kernel(STORE, fence="fence.proxy.async;", wait=READ_WAIT))
    assert messages == ["`fence.proxy.async` can be `fence.proxy.async.shared::cta`"]


def test_a_scope_is_narrowed_no_further_than_the_proof_allows():
    messages = listed(kernel(FLAG, release="membar.sys;", acquire="fence.acq_rel.gpu;"), ctas=2)
    assert messages == ["`membar.sys` can be `fence.acq_rel.gpu`"]


def test_the_halves_of_a_cluster_barrier_go_together():
    text = kernel("barrier.cluster.arrive;\nbarrier.cluster.wait;", ".reqnctapercluster 2")
    (finding,) = with_redundant(*verified(text, 2)).findings
    assert len(finding.sites) == 2


def test_a_fence_whose_absence_is_only_tolerated_is_not_listed():
    assert listed(kernel(LOAD.replace("shared::cluster", "shared::cta"), **RIGHT_LOAD)) == []


def test_a_violated_kernel_gets_no_list():
    arguments = verified(kernel(EXCHANGE + "membar.gl;"))
    assert with_redundant(*arguments) == arguments[-1]


def test_running_out_of_time_is_said():
    result = with_redundant(*verified(kernel(EXCHANGE, barrier="bar.sync 0;")), deadline=time.monotonic())
    assert result.verdict == "proved" and "after 0 of 1" in result.reasons[-1].cause


@needs_ptxas
@pytest.mark.parametrize(
    ("instruction", "count"),
    [
        ("@%p0 bar.sync 1, 64;", 2),
        ("fence.sc.gpu;", 6),
        ("fence.proxy.async;", 4),
        ("cp.async.bulk.wait_group 0;", 3),
        ("mbarrier.try_wait.parity.shared::cta.b64 %p1, [bar], 0;", 2),
        ("mbarrier.arrive.expect_tx.release.cluster.shared::cta.b64 _, [bar], 16;", 1),
        ("ld.acquire.gpu.global.u32 %r4, [%rd0];", 1),
        ("bar.red.popc.u32 %r4, 0, %p0;", 0),
    ],
)
def test_each_weaker_form_assembles(instruction, count, tmp_path):
    module, inlined, _ = load(kernel(instruction))
    changes = list(weakenings(Editor(module, Flow(inlined)), inlined.instructions[-2]))
    assert len(changes) == count
    for change in changes:
        assert_assembles(apply_edits(module.text, change.edits), tmp_path)
