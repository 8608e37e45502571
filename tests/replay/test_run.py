"""What a replay concludes from the runs that it sees."""

from dataclasses import replace

import pytest
from replay_examples import BODY, example, ptx, step, unfenced_store

from fenceproof.replay import describe, replay
from fenceproof.replay.errors import CannotRun, MachineFailed
from fenceproof.replay.protocol import Difference, Tally
from fenceproof.results import Loaded, Value

CLEAN = Tally(200)
WRONG = Tally(200, wrong=150, difference=Difference("parameter 1", 128, 64, 0x47004700, 5))
STEERED = "queued shared stores"


def run(script, with_control=True, counterexample=None, whole=False, search=0, patient=None, **options):
    """`script(steering, is_control, job)` gives a batch's tally, or None for a clean one. It gets the steering's name
    unless it wants the `whole`. `patient` is the tally of a batch with a longer watchdog."""
    benches = []

    class ScriptedBench:
        device, capability = "test GPU", 90

        def __init__(self, job, assembler):
            self.job, self.is_open = job, True
            benches.append(self)

        def prepare(self, batches):
            pass

        def run(self, batch):
            if batch.leniency > 1 and patient:
                return patient
            is_control = "\nfence.proxy.async" in batch.ptx
            return script(batch.steering if whole else batch.steering.name, is_control, self.job) or CLEAN

        def close(self):
            self.is_open = False

    outcome = replay(counterexample or unfenced_store(with_control), search=search, open_bench=ScriptedBench, **options)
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
    assert outcome.status == "not reproduced" and "for nothing" in describe(outcome)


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


def test_a_machine_that_fails_half_way_gives_no_verdict():
    def script(steering, is_control, job):
        if steering == STEERED:
            raise MachineFailed("out of memory")

    outcome = run(script)
    assert (outcome.status, outcome.refusal, len(outcome.trials)) == ("cannot run", "out of memory", 1)


def needs_a_long_queue_in_warp_1(steering, is_control, job):
    queues = (n for n in steering.nudges if n.action == "shared stores" and n.amount >= 128 and n.who.warps & 2)
    return WRONG if any(queues) and not is_control else None


def test_the_search_finds_what_no_plan_does_and_shrinks_it():
    assert run(needs_a_long_queue_in_warp_1, whole=True).status == "not reproduced"
    (nudge,) = run(needs_a_long_queue_in_warp_1, whole=True, search=60).best.nudges
    assert nudge.endswith("queue 128 shared stores, in threads 32-63")


def sized(spec=""):
    """The kernel compares a size, which the witness leaves at 0."""
    body = BODY + "ld.param.u32 %r5, [n]; setp.lt.s32 %p1, %r0, %r5;"
    params = ".param .u64 source, .param .u64 target, .param .u32 n"
    text, control = (ptx(body, fence, params=params) for fence in ("", "fence.proxy.async;"))
    order = step(text, "st.shared"), step(text, "ld.global")
    return example(text, "data-race", *order, control=control, spec=spec, values=(Value((2, 0), 4, 0),))


@pytest.mark.parametrize(("spec", "status"), [("", "reproduced"), ("[params]\n2 = { max = 9 }", "not reproduced")])
def test_a_free_size_is_made_larger_than_the_witnesss(spec, status):
    def script(steering, is_control, job):
        return WRONG if any(job.arena.values[2, 0]) and not is_control else None

    assert run(script, counterexample=sized(spec)).status == status


def test_a_racing_load_is_observed_if_no_output_shows_the_fault():
    def script(steering, is_control, job):
        return WRONG if job.arena.digests and not is_control else None

    assert run(script, counterexample=sized()).best.steering == "none (the load observed)"


def test_ctas_whose_outputs_overlap_are_left_out():
    def script(steering, is_control, job):
        if job.grid[0] > 1:
            return Tally(8, unstable=("parameter 1",))
        return only_the_kernel_fails(steering, is_control, job)

    assert run(script, counterexample=unfenced_store(ctas=((0, 0, 0),), spec="")).status == "reproduced"
    assert run(script, counterexample=unfenced_store(ctas=((0, 0, 0),))).status == "not reproduced"  # a fixed grid


def test_the_kernel_runs_with_its_other_errors_repaired():
    other_repaired = replace(unfenced_store(), isolated=ptx(fence="fence.proxy.async;"))
    assert run(only_the_kernel_fails, counterexample=other_repaired).status == "not reproduced"


def test_a_witnesss_indices_that_leave_their_buffer_are_dropped():
    def script(steering, is_control, job):
        if job.arena.regions[0].known:
            return Tally(1, trapped=1, error="CUDA_ERROR_ILLEGAL_ADDRESS")
        return only_the_kernel_fails(steering, is_control, job)

    assert run(script, counterexample=unfenced_store(memory=(Loaded((0, 0), 0, 4, 9999),))).status == "reproduced"


@pytest.mark.parametrize(("spec", "status"), [("", "reproduced"), ("[launch]\ngrid = 2", "not reproduced")])
def test_a_free_grid_is_made_to_fill_the_gpu(spec, status):
    def script(steering, is_control, job):
        return WRONG if job.grid[0] > 1000 and not is_control else None

    assert run(script, counterexample=unfenced_store(spec=spec)).status == status


@pytest.mark.parametrize(("patient", "status"), [(CLEAN, "not reproduced"), (Tally(200, hung=2), "reproduced")])
def test_a_rare_hang_counts_only_if_a_longer_watchdog_sees_it_too(patient, status):
    def script(steering, is_control, job):
        return Tally(200, hung=1) if steering == STEERED and not is_control else None

    assert run(script, patient=patient).status == status


@pytest.mark.parametrize(("harm", "status"), [(WRONG, "not reproduced"), (Tally(3, hung=3), "reproduced")])
def test_wrong_bytes_are_no_evidence_in_a_launch_whose_control_gives_some(harm, status):
    def script(steering, is_control, job):
        return WRONG if steering == STEERED else harm if steering == "random delays" and not is_control else None

    assert run(script).status == status
