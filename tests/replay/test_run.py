"""What a replay concludes from the runs that it sees."""

import pytest
from replay_examples import unfenced_store

from fenceproof.replay import describe, replay
from fenceproof.replay.arena import CannotRun
from fenceproof.replay.protocol import Difference, Tally

CLEAN = Tally(200)
WRONG = Tally(200, wrong=150, difference=Difference("parameter 1", 128, 64, 0x47004700, 5))
STEERED = "queued shared stores"


def run(script, with_control=True, **options):
    """`script(steering, is_control, job)` gives a batch's tally, or None for a clean one."""
    benches = []

    class ScriptedBench:
        device = "test GPU"

        def __init__(self, job):
            self.job, self.is_open = job, True
            benches.append(self)

        def run(self, batch):
            is_control = "\nfence.proxy.async" in batch.ptx
            return script(batch.steering.name, is_control, self.job) or CLEAN

        def close(self):
            self.is_open = False

    outcome = replay(unfenced_store(with_control), open_bench=ScriptedBench, **options)
    assert not any(bench.is_open for bench in benches)
    return outcome


def only_the_kernel_fails(steering, is_control, job):
    return WRONG if steering == STEERED and not is_control else None


def test_wrong_bytes_with_a_clean_control_are_reproduced():
    outcome = run(only_the_kernel_fails)
    assert (outcome.status, [trial.steering for trial in outcome.trials]) == ("reproduced", ["none", STEERED])
    assert "150 of 200 runs gave wrong bytes: 128 in parameter 1" in describe(outcome)
    assert "the repaired kernel failed 0 of 200" in describe(outcome)
    assert len(run(only_the_kernel_fails, exhaustive=True).trials) > 2


def test_a_steering_that_breaks_the_control_too_shows_nothing():
    outcome = run(lambda steering, *_: WRONG if steering == STEERED else None)
    assert outcome.status == "not reproduced" and "counts for nothing" in describe(outcome)


def test_clean_runs_do_not_clear_the_finding():
    outcome = run(lambda *_: None)
    assert outcome.status == "not reproduced" and "The finding stands" in describe(outcome)


def test_a_hang_says_where_the_threads_stood():
    hung = Tally(3, hung=3, stuck={12: tuple(range(32, 64)), 20: (0,)})
    text = describe(run(lambda steering, is_control, job: None if is_control else hung))
    assert "threads 32-63 waited at PTX line 12" in text and "thread 0 waited at PTX line 20" in text


def test_a_control_that_needs_zeros_gets_them():
    def script(steering, is_control, job):
        return Tally(1, trapped=1, error="X") if job.random_data else only_the_kernel_fails(steering, is_control, job)

    assert run(script).status == "reproduced"


def test_a_launch_that_breaks_the_control_cannot_run():
    outcome = run(lambda *_: Tally(1, trapped=1, error="CUDA_ERROR_MISALIGNED_ADDRESS"))
    assert outcome.status == "cannot run" and "repaired kernel traps (CUDA_ERROR_MISALIGNED" in outcome.refusal


@pytest.mark.parametrize(("error", "status"), [("MISALIGNED_ADDRESS", "reproduced"), ("ILLEGAL_ADDRESS", "cannot run")])
def test_without_a_control_a_wild_address_is_no_evidence(error, status):
    outcome = run(lambda *_: Tally(1, trapped=1, error=error), with_control=False)
    assert outcome.status == status
    assert ("there is no control" in describe(outcome)) == (status == "reproduced")


def test_a_steering_that_does_not_fit_is_skipped_with_a_note():
    def script(steering, is_control, job):
        if steering == "none":
            raise CannotRun("no room")
        return only_the_kernel_fails(steering, is_control, job)

    outcome = run(script)
    assert outcome.status == "reproduced" and "`none` could not be used: no room" in describe(outcome)
