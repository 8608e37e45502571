"""What is particular to the exact engine: its bounds, its refusals, its folding and its counterexamples."""

import pytest
import support
from kernels import SYNC, arrive, cta, lines, load, outcome, repeat, set_up, spin, thread, verify, wait, wgmma, when

from fenceproof.model import load_model
from fenceproof.oracles import interpret
from fenceproof.oracles.exact import verify_kernel
from fenceproof.oracles.exact.protocol.folding import Folding

RACE = "st.shared.u32 [%data], %tid_;"


def test_a_loop_with_few_counts_is_unrolled_in_full():
    body = repeat("%n", SYNC, when("%i", "eq", 7, RACE))
    assert outcome(verify("exact", body, threads=2, n=(0, 7))) == "proved"
    assert verify("exact", body, threads=2, n=(0, 8)).findings[0].inputs == {"2": 8}


def test_a_fault_past_the_bound_is_never_proved():
    result = verify("exact", repeat("%n", SYNC, when("%i", "eq", 100, RACE)), threads=2, n=(0, 1000))
    assert result.verdict == "bounded" and "4 rounds" in result.reasons[0].cause


def test_a_cut_that_no_input_reaches_is_proved():
    body = lines("and.b32 %j, %n, 1;", repeat("%j", SYNC))
    assert outcome(verify("exact", body, threads=2, n=(0, 1000))) == "proved"


def test_a_wide_parameter_stays_symbolic():
    finding = verify("exact", when("%n", "eq", 123456, RACE), threads=2, n=(0, 1 << 30)).findings[0]
    assert finding.inputs == {"2": 123456}


def test_loaded_data_is_part_of_the_witness():
    (finding,) = verify(
        "exact", lines("ld.global.u32 %y, [%buffer+8];", when("%y", "eq", 77, RACE)), threads=2
    ).findings
    assert [(loaded.pointer, loaded.offset, loaded.value) for loaded in finding.witness.memory] == [((0, 0), 8, 77)]


def test_symbolic_addresses():
    body = "mad.lo.u32 %r1, %n, %tid_, 0; mad.lo.u32 %r1, %r1, 4, %data; st.shared.u32 [%r1], %tid_;"
    answers = [outcome(verify("exact", body, threads=2, n=n)) for n in ((1, 2047), (0, 2047), (1, 2048))]
    assert answers == ["proved", "data-race", "out-of-bounds"]


def test_relations_narrow_the_inputs():
    body = when("%n", "eq", 50, RACE)
    assert outcome(verify("exact", body, threads=2, n=(0, 99), spec='assume = ["p2 % 7 == 0"]')) == "proved"
    assert outcome(verify("exact", body, threads=2, n=(0, 99), spec='assume = ["p2 % 7 == 1"]')) == "data-race"
    assert "no launch" in outcome(verify("exact", body, threads=2, n=(0, 99), spec='assume = ["p2 * p2 == 2"]'))


def test_a_proof_names_its_grid():
    assert "the grid is 3 x 1 x 1" in verify("exact", SYNC, grid=3).assumptions


@pytest.mark.parametrize(
    ("body", "launch", "cause"),
    [
        (wgmma(), {"threads": 128}, "does not know `wgmma.fence"),
        (cta(1, RACE), {"grid": None}, "needs a fixed grid"),
        (SYNC, {"threads": 1024, "grid": 2}, "at most 1024 threads"),
        (repeat(3000, SYNC), {"threads": 2}, "synchronizing events"),
        (lines(set_up(1), "st.shared.u32 [%bars], 0;", arrive(0)), {"threads": 1}, "ordinary access"),
    ],
)
def test_what_it_cannot_do_is_unknown_with_a_line(body, launch, cause):
    result = verify("exact", body, **launch)
    assert result.verdict == "unknown" and cause in result.reasons[0].cause and result.reasons[0].ptx_line


def test_a_passed_deadline_is_unknown():
    assert "time limit" in outcome(verify_kernel(*load(RACE), load_model(), deadline=1e-9))


def test_a_fault_that_rests_on_an_uncomputed_value_is_not_reported():
    body = lines("popc.b32 %y, %n;", when("%y", "eq", 33, RACE))
    assert "does not compute" in outcome(verify("exact", body, threads=2))


def test_a_finding_that_the_interpreter_rejects_is_unknown(monkeypatch):
    monkeypatch.setattr(interpret, "confirm", lambda *_: interpret.Confirmation(False, "it saw nothing"))
    result = verify("exact", RACE, threads=2)
    assert "internal error" in outcome(result) and not result.findings


def test_a_race_names_both_accesses_and_pins_the_flag():
    write, read = "st.global.u32 [%buffer], 1;", "ld.global.u32 %y, [%buffer];"
    flag, poll = "st.relaxed.gpu.global.u32 [%flags], 1;", spin("ld.relaxed.gpu.global.u32 %x, [%flags];")
    module, kernel, launch = load(lines(cta(0, write, flag), cta(1, poll, read)), threads=1, grid=2)
    (finding,) = verify_kernel(module, kernel, launch, load_model()).findings
    line = {text: support.line_of(module.text, text) for text in (write, flag, poll, read)}
    assert [site.ptx_line for site in finding.sites] == [line[read], line[write]]
    assert [step.site.ptx_line for step in finding.witness.order] == list(line.values())
    assert finding.sites[0].label == "thread 0 of CTA 1 reads bytes 0..4 of the buffer of parameter 0"


@pytest.mark.parametrize("count", [3, 4, 5, 6])
@pytest.mark.parametrize("waiters", [1, 5])
def test_folding_changes_no_verdict(count, waiters, monkeypatch):
    meet = lines(arrive(0), "and.b32 %j, %i, 1;", when("%tid_", "lt", waiters, wait(0, "%j")))
    body = lines(set_up(count), thread(4, RACE), repeat(2, meet), thread(0, RACE))
    folded = verify("exact", body, threads=5).verdict
    monkeypatch.setattr(Folding, "_signature", lambda self, thread, operation: operation)
    assert folded == verify("exact", body, threads=5).verdict == ("proved" if count == waiters else "violated")
