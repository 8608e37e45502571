import time
from dataclasses import replace

import pytest
import support
from interpreting import MODELS, launch_of, witness_for

from fenceproof.oracles.interpret import confirm, confirmation
from fenceproof.oracles.interpret.schedule import Run
from fenceproof.results import Finding, Loaded, Site, Step, Value

RACE = """@%p0 st.shared.u32 [tile], 1; // first
@%p1 st.shared.u32 [tile], 2; // second
@%p0 st.shared.u32 [slot], 1; // bystander"""
MESSAGE = """@%p4 bra read;
st.global.u32 [%rd0], 1; // data
st.release.gpu.u32 [%rd1], 1; // flag
ret;
read: ld.acquire.gpu.u32 %r4, [%rd1]; // look
ld.global.u32 %r5, [%rd0]; // use"""


class Claim:
    def __init__(self, body, **launch):
        self.text, spec = launch_of(body, **launch)
        _, self.kernel, self.launch = support.load(self.text, spec)

    def site(self, name):
        return Site(support.line_of(self.text, f"// {name}"))

    def step(self, name, cta, thread, **fields):
        return Step(self.site(name), cta, (thread,), **fields)

    def confirm(self, kind, *names, deadline=None, **witness):
        finding = Finding(kind, "error", "", tuple(map(self.site, names)))
        ctas = witness.pop("ctas", None)
        witness = witness_for(self.launch, **witness)
        finding = replace(finding, witness=replace(witness, ctas=ctas or witness.ctas))
        return confirm(self.kernel, self.launch, MODELS["default"], finding, deadline)


@pytest.mark.parametrize(
    ("kind", "sites", "confirmed"),
    [
        ("data-race", ["second", "first"], True),
        ("scope-race", ["bystander", "first"], True),
        ("data-race", ["bystander"], False),
        ("deadlock", ["second", "first"], False),
    ],
)
def test_claim_needs_its_family_and_one_of_its_sites(kind, sites, confirmed):
    assert Claim(RACE).confirm(kind, *sites).confirmed == confirmed


@pytest.mark.parametrize(("body", "is_repeated"), [(RACE, True), (RACE.replace("[tile], 2", "[tile+4], 2"), False)])
def test_a_guess_gets_more_schedules_only_if_its_run_shows_another_error(body, is_repeated, monkeypatch):
    policies, finish = [], Run.finish
    monkeypatch.setattr(confirmation, "RANDOM_STEPS", 9)
    monkeypatch.setattr(Run, "finish", lambda run, unblock: (policies.append(run.policy), finish(run, unblock)))
    claim = Claim(body)
    finding = Finding("data-race", "error", "", (claim.site("bystander"),), witness=witness_for(claim.launch))
    assert not confirm(claim.kernel, claim.launch, MODELS["default"], finding, thorough=False).confirmed
    assert (len(policies) > 1) == is_repeated


def test_refusal_says_what_the_run_shows():
    claim = Claim(RACE)
    assert f"data-race (error) at lines [{claim.site('second').ptx_line}" in claim.confirm("deadlock", "first").detail


def test_order_is_obeyed():
    claim = Claim(MESSAGE, ctas=2, threads=1)
    result = claim.confirm("data-race", "use", order=(claim.step("use", 1, 0), claim.step("data", 0, 0)))
    first, second = (claim.site(name).ptx_line for name in ("data", "use"))
    assert (
        result.detail
        == f"data-race: lines {first} and {second} conflict in the buffer of parameter 0: nothing orders them"
    )


def test_a_read_can_be_pinned_to_an_older_write():
    claim = Claim(MESSAGE, ctas=2, threads=1)
    for write, note in ((0, False), (1, True)):
        order = claim.step("flag", 0, 0), claim.step("look", 1, 0, reads_from=(write,))
        assert ("only without the witness's order" in claim.confirm("data-race", "use", order=order).detail) == note


@pytest.mark.parametrize(("fence", "confirmed"), [("acq_rel", True), ("sc", False)])
def test_fence_sc_keeps_two_reads_from_both_being_stale(fence, confirmed):
    claim = Claim(
        "mad.wide.u32 %rd2, %r3, 4, %rd1; xor.b64 %rd3, %rd2, 4; st.relaxed.gpu.u32 [%rd2], 1;\n"
        f"fence.{fence}.gpu;\nld.relaxed.gpu.u32 %r4, [%rd3]; // look\n"
        "setp.eq.u32 %p8, %r4, 0; @%p8 st.global.u32 [%rd0], %r3; // enter\n",
        ctas=2,
        threads=1,
    )
    order = tuple(claim.step("look", cta, 0, reads_from=(0,)) for cta in (0, 1))
    assert claim.confirm("data-race", "enter", order=order).confirmed == confirmed


def test_a_spin_goes_on_after_a_stale_read():
    claim = Claim(MESSAGE.replace("// look", "setp.eq.u32 %p8, %r4, 0; @%p8 bra read; // look"), ctas=2, threads=1)
    order = claim.step("flag", 0, 0), claim.step("look", 1, 0, reads_from=(0,))
    assert not claim.confirm("deadlock", "look", order=order).confirmed


def test_impossible_order_is_reported_and_the_clocks_decide():
    for fence, confirmed in (("", True), ("fence.proxy.async;", False)):
        claim = Claim(
            f"@%p1 st.shared.v2.u64 [tile], {{%rd0, %rd0}}; // write\n{fence} bar.sync 0;\n"
            "@%p0 cp.async.bulk.global.shared::cta.bulk_group [%rd0], [tile], 16; // copy\n"
        )
        result = claim.confirm("proxy-race", "copy", order=(claim.step("copy", 0, 0), claim.step("write", 0, 32)))
        assert result.confirmed == confirmed
        assert f"the order is impossible from line {claim.site('copy').ptx_line}" in result.detail


def test_a_completion_waits_for_its_turn():
    claim = Claim(
        "@%p0 cp.async.ca.shared.global [tile], [%rd0], 4; // copy\ncp.async.wait_all; bar.sync 0;\n"
        "ld.shared.u32 %r4, [tile]; // read\n"
    )
    copy, read = claim.step("copy", 0, 0, completion=True), claim.step("read", 0, 32)
    assert "impossible" in claim.confirm("data-race", "read", order=(read, copy)).detail
    assert claim.confirm("data-race", "read", order=(copy, read)).detail == "the run shows no violation"


def test_a_wait_outside_a_spin_may_fail():
    for retry, confirmed in (("", True), ("@!%p8 bra again;", False)):
        claim = Claim(
            "@!%p0 ret; mbarrier.init.shared.b64 [bar], 1; mbarrier.arrive.shared.b64 _, [bar];\n"
            f"again: mbarrier.try_wait.parity.shared.b64 %p8, [bar], 0; {retry}\n"
            "@!%p8 st.shared.u32 [tile+1], 0; // store\n"
        )
        assert claim.confirm("misaligned", "store").confirmed == confirmed


def test_inputs_come_from_the_witness():
    claim = Claim("ld.global.u32 %r4, [%rd0+8]; add.u32 %r4, %r4, %r1;\nst.shared.u32 [%r4], 0; // store\n")
    assert claim.confirm("misaligned", "store", memory=(Loaded((0, 0), 8, 4, 2),)).confirmed
    assert not claim.confirm("misaligned", "store", memory=(Loaded((0, 0), 8, 4, 4),)).confirmed


def test_equal_data_does_not_hide_a_race_but_equal_constants_do():
    for value, confirmed in (("%r4", True), ("5", False)):
        claim = Claim(
            f"mad.wide.u32 %rd2, %r0, 4, %rd0; ld.u32 %r4, [%rd2];\nst.shared.u32 [tile], {value}; // store\n"
        )
        assert claim.confirm("data-race", "store").confirmed == confirmed


def test_witness_must_fit_the_spec():
    claim = Claim(RACE, spec='"2+0:s32" = { min = -4, max = 8, multiple_of = 2 }', ctas=2, cluster=2)
    for value, confirmed in ((2**32 - 4, True), (8, True), (3, False), (10, False)):
        assert claim.confirm("data-race", "first", values=(Value((2, 0), 4, value),)).confirmed == confirmed
    assert "whole clusters" in claim.confirm("data-race", "first", ctas=((1, 0, 0),)).detail


def test_deadline_ends_an_endless_run():
    claim = Claim("again: add.u32 %r4, %r4, 1; bra again; // loop\n")
    assert "out of time" in claim.confirm("deadlock", "loop", deadline=time.monotonic() + 0.05).detail


def test_unknown_instruction_matters_only_where_it_runs():
    for guard, confirmed in (("@%p4", True), ("", False)):
        result = Claim(f"{guard} sust.b.1d.b32.trap [%rd0, {{%r0}}], {{%r0}};\n{RACE}").confirm("data-race", "first")
        assert result.confirmed == confirmed
        assert ("does not know `sust" in result.detail) != confirmed
