"""The child process, through the real bindings: with a driver that runs nothing, and with a GPU if there is one."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from replay_examples import example, ptx, step, unfenced_store

from fenceproof.replay import read_counterexample, replay
from fenceproof.replay.arena import CannotRun
from fenceproof.replay.bench import Bench
from fenceproof.replay.run import REFERENCE, job_of, programs
from fenceproof.replay.steering import Steering

HERE = Path(__file__).parent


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


def test_a_launch_with_a_tensor_map_goes_through_the_bindings(fake_driver):
    outcome = replay(read_counterexample(HERE / "version-1.json"), runs=3)
    assert (outcome.status, outcome.device, outcome.notes) == ("not reproduced", "Fake GPU", ())
    assert {(trial.kernel.runs, trial.control.runs) for trial in outcome.trials} == {(3, 3)}


def test_the_wrong_architecture_cannot_run(fake_driver):
    fake_driver.setenv("FAKE_MAJOR", "10")
    assert replay(unfenced_store()).refusal == "the kernel is for sm_90a, and the Fake GPU is sm_100"


def test_a_trap_ends_only_the_child(fake_driver):
    fake_driver.setenv("FAKE_TRAP", "60")
    subject, _ = programs(unfenced_store())
    bench = Bench(job_of(subject))
    bench.run(subject.batch(REFERENCE, 2))
    trapped, after = (bench.run(subject.batch(Steering("none"), runs)) for runs in (100, 2))
    bench.close()
    assert (trapped.trapped, trapped.error) == (1, "CUDA_ERROR_LAUNCH_FAILED") and trapped.runs < 100
    assert (after.runs, after.failures) == (2, 0)


def test_a_child_that_dies_gives_its_last_words():
    subject, _ = programs(unfenced_store())
    with pytest.raises(CannotRun, match=r"gave no answer\. out of luck"):
        Bench(job_of(subject), [sys.executable, "-c", "exit('out of luck')"]).run(subject.batch(REFERENCE, 1))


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
