"""The child process, through the real bindings: with a driver that runs nothing, and with a GPU if there is one."""

import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
from replay_examples import example, ptx, step, unfenced_store
from support import needs_ptxas

from fenceproof.launch.types import TensorMap
from fenceproof.replay import read_counterexample, replay
from fenceproof.replay.assembler import Assembler
from fenceproof.replay.bench import Bench
from fenceproof.replay.errors import CannotRun
from fenceproof.replay.launches import job_of
from fenceproof.replay.program import REFERENCE, programs
from fenceproof.replay.protocol import Tally
from fenceproof.replay.steering import Nudge, Steering

HERE = Path(__file__).parent
NONE = Steering("none")


@pytest.fixture(scope="module")
def driver_folder(tmp_path_factory):
    if not (shutil.which("cc") and find_spec("cuda") and find_spec("cuda.bindings")):
        pytest.skip("it needs a C compiler and cuda-bindings")
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "fake_driver.c", "-o", folder / "libcuda.so.1"], check=True)
    return folder


@pytest.fixture
def fake_driver(driver_folder, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver_folder))
    return monkeypatch


def quick(counterexample):
    return replay(counterexample, runs=3, search=0)


def test_a_launch_with_a_tensor_map_goes_through_the_bindings(fake_driver):
    outcome = quick(read_counterexample(HERE / "version-1.json"))
    assert (outcome.status, outcome.device) == ("not reproduced", "Fake GPU")
    assert {trial.kernel.runs for trial in outcome.trials} == {3} and outcome.trials[0].control.runs == 3
    assert not any("could not be used" in note for note in outcome.notes)


def test_the_wrong_architecture_cannot_run(fake_driver):
    fake_driver.setenv("FAKE_MAJOR", "10")
    assert replay(unfenced_store()).refusal == "the kernel is for sm_90a, and the Fake GPU is sm_100"


def tallies(counterexample, *batches):
    """Of (steering, runs), after the reference."""
    subject, _ = programs(counterexample)
    with closing(Bench(job_of(subject), Assembler())) as bench:
        bench.run(subject.batch(REFERENCE, 2))
        return [bench.run(subject.batch(steering, runs)) for steering, runs in batches]


def test_a_trap_ends_only_the_child(fake_driver):
    fake_driver.setenv("FAKE_FAIL", "wait 40 719")
    trapped, after = tallies(unfenced_store(), (NONE, 100), (NONE, 2))
    assert (trapped.trapped, trapped.error) == (1, "CUDA_ERROR_LAUNCH_FAILED") and trapped.runs < 100
    assert (after.runs, after.failures) == (2, 0)


@pytest.mark.parametrize(
    ("failure", "name"),
    [("launch 60 2", "OUT_OF_MEMORY"), ("wait 40 214", "ECC_UNCORRECTABLE"), ("load 4 700", "ILLEGAL_ADDRESS")],
)
def test_a_failure_that_is_not_the_kernels_is_no_verdict(fake_driver, failure, name):
    fake_driver.setenv("FAKE_FAIL", failure)
    outcome = replay(unfenced_store(), search=0)
    assert outcome.status == "cannot run" and name in outcome.refusal


def test_after_a_sticky_error_while_loading_a_new_process_goes_on(fake_driver, tmp_path):
    fake_driver.setenv("FAKE_FAIL", "load 4 700")
    fake_driver.setenv("FAKE_ONCE", str(tmp_path / "failed"))
    assert tallies(unfenced_store(), (NONE, 3), (NONE, 3)) == [Tally(3), Tally(3)] and (tmp_path / "failed").exists()


def test_the_ptx_is_loaded_where_the_cubin_is_refused(fake_driver):
    fake_driver.setenv("FAKE_NO_CUBIN", "1")
    assert tallies(unfenced_store(), (NONE, 3)) == [Tally(3)]


@needs_ptxas
def test_a_kernel_that_nothing_assembles_shows_both_logs(fake_driver):
    fake_driver.setenv("FAKE_NO_PTX", "1")
    refusal = quick(replace(unfenced_store(), control=ptx(fence="fence.proxy.unheard.of;"))).refusal
    assert "ptxas kernel.ptx, line" in refusal and "the driver's compiler: line 9; error : too new" in refusal


def test_stores_are_queued_in_a_kernel_that_fills_shared_memory(fake_driver):
    full = unfenced_store()
    full = replace(full, launch=replace(full.launch, dynamic_shared=1 << 16))
    site = full.finding.sites[1]
    queued = Steering("queued", (Nudge((site.ptx_line, site.ptx_column), "shared stores", 32),))
    assert tallies(full, (queued, 3)) == [Tally(3)]


def test_the_driver_takes_a_ragged_tensor_and_a_large_inferred_box(fake_driver):
    text = ptx("", params=".param .align 64 .b8 given[128], .param .align 64 .b8 inferred[128]")
    spec = "[[tensor_map]]\nparam = '0'\nbox = [8, 8]\nelement_bytes = 2\nshape = [77, 9]"
    inferred = {(1, 0): TensorMap((128, 512, 1), 1)}
    assert tallies(example(text, "deadlock", spec=spec, tensor_maps=inferred), (NONE, 1)) == [Tally(1)]


def test_a_child_that_dies_gives_its_last_words():
    subject, _ = programs(unfenced_store())
    bench = Bench(job_of(subject), Assembler(), [sys.executable, "-c", "exit('out of luck')"])
    with pytest.raises(CannotRun, match=r"gave no answer\. out of luck"):
        bench.run(subject.batch(REFERENCE, 1))


def test_replay_needs_no_solver():
    code = "import sys, fenceproof.commands.replay; exit('z3' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def on_gpu(counterexample):
    outcome = replay(counterexample, runs=50)
    if outcome.status == "cannot run" and not outcome.device:
        pytest.skip(f"it needs an sm_90 GPU: {outcome.refusal}")
    return outcome


def test_on_a_gpu_a_missing_proxy_fence_gives_wrong_bytes():
    best = on_gpu(unfenced_store()).best
    assert best.kernel.wrong and not best.control.failures


def test_on_a_gpu_a_barrier_that_never_fills_is_ended():
    text, control = (ptx(f"barrier.sync 1, {count};") for count in (96, 64))
    wait = step(text, "barrier.sync")
    best = on_gpu(example(text, "deadlock", wait, control=control)).best
    assert best.kernel.stuck == {wait.site.ptx_line: tuple(range(64))}
