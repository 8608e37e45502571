import pytest
import support
from interpreting import MODELS, launch_of, witness_for

from fenceproof.errors import Undecided
from fenceproof.oracles.interpret.explore import explore

ARRIVE = "mbarrier.arrive.shared.b64 _, [bar];"


def explored(first, second, count=1, limit=1000):
    """Threads 0 and 32 run `first` and `second`."""
    setup = f"or.pred %p8, %p0, %p1; @!%p8 ret; @%p0 mbarrier.init.shared.b64 [bar], {count};"
    setup += "fence.proxy.async; bar.sync 0;"
    _, kernel, launch = support.load(*launch_of(f"{setup}\n@%p1 bra second; {first} ret;\nsecond: {second}"))
    return explore(kernel, launch, MODELS["default"], witness_for(launch), limit)


def test_an_arrival_in_either_of_two_phases():
    assert explored(ARRIVE, ARRIVE).error.kind == "arrival-mismatch"
    assert explored(ARRIVE, ARRIVE, count=2).error is None


def test_a_wait_that_can_be_lapped():
    assert explored(f"{ARRIVE} WAIT(0) {ARRIVE}", "WAIT(0)").error.kind == "deadlock"
    assert explored(f"{ARRIVE} bar.sync 0; {ARRIVE}", "WAIT(0) bar.sync 0;").error is None


def test_completions_are_steps():
    copy = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [tile], [%rd0], 16, [bar];"
    expect = "mbarrier.expect_tx.shared.b64 [bar], 16;"
    assert explored(f"{copy} {ARRIVE}", "WAIT(0)").error.kind in ("tx-mismatch", "early-exit")
    assert explored(f"{copy} {expect} {ARRIVE}", "WAIT(0)").error is None


def test_a_race_behind_one_outcome_of_a_flag():
    writer = "st.global.u32 [%rd0], 1; st.release.cta.u32 [%rd1], 1;"
    reader = "ld.acquire.cta.u32 %r4, [%rd1]; setp.eq.u32 %p8, %r4, {}; @%p8 ld.global.u32 %r5, [%rd0];"
    assert explored(writer, reader.format(0)).error.kind == "data-race"
    assert explored(writer, reader.format(1)).error is None


def test_equal_states_are_visited_once():
    # Of the 12,870 interleavings only the number of arrivals of each thread remains.
    assert 81 <= explored(ARRIVE * 8, ARRIVE * 8, count=16).states < 90


def test_limit():
    with pytest.raises(Undecided, match="more than 20 states"):
        explored(ARRIVE * 8, ARRIVE * 8, count=16, limit=20)


def test_an_endless_loop_of_fences_is_given_up():
    with pytest.raises(Undecided, match="a loop does not end"):
        explored("again: fence.sc.gpu; bra again;", "")
