"""A step that is looked up has the effect that running it would have."""

import pytest
import support
from differential.generator import long_loops
from kernels import SYNC, lines, outcome, repeat, verify, when

from fenceproof.machine import recall
from fenceproof.machine.turn import Turn
from fenceproof.model import load_model
from fenceproof.prove import verify_kernel


def effects(state, group):
    tables = recall._contents(state)
    return tables, state.changes, state.symbols, len(state.groups), group.pc, group.mask, group.held, group.expects


@pytest.fixture
def recalled(monkeypatch):
    """Runs each step that is looked up on a copy as well. Gives the names of those that were compared."""
    names, take = set(), recall.Recall.take

    def audited(self, state, group, step):
        self.catch_up(state)
        twin, performed, perform = state.copy(), [], self._perform
        other = twin.groups[state.groups.index(group)]
        self._perform = lambda turn: performed.append(turn) or perform(turn)
        try:
            result = take(self, state, group, step)
        finally:
            self._perform = perform
        if not performed:
            self.catch_up(state)
            assert perform(Turn(self._run, twin, other, step)) is result
            assert effects(twin, other) == effects(state, group), step.node.instruction
            assert all(other.values[slot] == group.values[slot] for slot in self._run.program.live(group.pc))
            names.add(type(step.effect).__name__)
        return result

    monkeypatch.setattr(recall.Recall, "take", audited)
    return names


def test_random_programs(recalled):
    for program in map(long_loops, range(1, 21)):
        verify_kernel(*support.load(program.ptx, program.spec), load_model())
    assert recalled >= {"Access", "Arrive", "Barrier", "ProxyFence", "SmallCopy", "Wait", "WaitGroup"}


@pytest.mark.parametrize(
    ("name", "expected"), [("triton_sm90_persistent_matmul", "Wgmma"), ("triton_sm100_matmul", "TmemMma")]
)
def test_production_kernels(recalled, name, expected):
    folder = support.shared("production") / name
    loaded = support.load((folder / "kernel.ptx").read_text(), (folder / "spec.toml").read_text())
    assert verify_kernel(*loaded, load_model()).verdict == "proved"
    assert {expected, "BulkCopy"} <= recalled


@pytest.mark.parametrize(("limit", "expected"), [(2047, "proved"), (2048, "out-of-bounds")])
def test_a_step_that_asked_its_path_is_run_again(limit, expected):
    """Both sides of the branch come to the store with the same tables and the same address term."""
    fork = when("%n", "ge", 100, "bar.warp.sync -1;")
    store = "mad.lo.u32 %r1, %n, 4, %data; st.shared.u32 [%r1], 0;"
    assert outcome(verify("fast", lines(fork, store), threads=1, n=(0, limit))) == expected


def test_a_full_memory_starts_over(monkeypatch):
    monkeypatch.setattr(recall, "_MOST_ENTRIES", 10)
    exchange = "st.shared.u32 [%mine], %i;", SYNC, "xor.b32 %r1, %mine, 128; ld.shared.u32 %y, [%r1];"
    for barrier, expected in ((SYNC, "proved"), ("", "data-race")):
        body = repeat("%n", *exchange, barrier)
        assert outcome(verify("fast", body, threads=64, n=(0, 1000))) == expected
