"""The range of a parameter that is offered beside a fault, and proved."""

import json
import time

import pytest
from kernels import PARAMS, PRELUDE, SYNC, fill, lines, repeat, when
from support import kernel_text, load

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel
from fenceproof.repair import with_precondition

OUTPUT = "st.global.u32 [%own], %y;"
FIRST = "setp.lt.s32 %p1, %tid_, %n; @%p1 st.shared.u32 [%mine], 1;" + SYNC
OFFERS = {
    "min = 1, max = 40": lines(
        fill(8192, 32), SYNC, "mad.lo.u32 %r1, %n, 200, %mine; ld.shared.u32 %y, [%r1];", OUTPUT
    ),
    "min = 1": lines(FIRST, "ld.shared.u32 %y, [%data];", OUTPUT),
    "min = 4, multiple_of = 4": lines(
        FIRST, "or.b32 %r1, %mine, 12; @%p1 ld.shared.u32 %y, [%r1];", OUTPUT
    ),
}  # fmt: skip


@pytest.fixture
def verified(cli, tmp_path):
    def run(body, spec=""):
        (tmp_path / "k.ptx").write_text(kernel_text(PRELUDE + body, params=PARAMS))
        (tmp_path / "k.toml").write_text(spec)
        thorough = "--save-counterexamples", "saved"  # so that a slow machine has the time
        return json.loads(cli("verify", "k.ptx", "--format", "json", *thorough).stdout)["kernels"][0]

    return run


def offer(kernel):
    assert kernel["verdict"] == "violated"
    return "".join(kernel["findings"][0]["fix"].partition("[params]")[1:])


@pytest.mark.parametrize("entry", OFFERS)
def test_the_offer_is_the_widest_of_its_form_and_gives_a_proof(entry, verified):
    spec = offer(verified(OFFERS[entry]))
    assert spec == f'[params]\n"n" = {{ {entry} }}'
    assert verified(OFFERS[entry], spec)["verdict"] == "proved"


def test_no_range_is_offered_that_only_skips_the_fault(verified):
    assert not offer(verified(when("%n", "gt", 40, "ld.shared.u32 %y, [%mine];", OUTPUT)))


def test_no_limit_is_offered_for_a_race(verified):
    each = "setp.lt.u32 %p1, %i, 9; selp.u32 %r1, %mine, %data, %p1; st.shared.u32 [%r1], %tid_;"
    assert not offer(verified(repeat("%n", each, SYNC)))


@pytest.mark.parametrize(("proof_seconds", "is_offered"), [(0, True), (60, False)])
def test_no_range_is_tried_whose_proof_would_end_too_late(proof_seconds, is_offered):
    module, entry, launch = load(kernel_text(PRELUDE + OFFERS["min = 1"], params=PARAMS), "")
    arguments = module, entry, launch, load_model("default")
    result = verify_kernel(*arguments, deadline=time.monotonic() + 60)
    advised = with_precondition(*arguments, result, time.monotonic() + 60, proof_seconds)
    assert ("[params]" in advised.findings[0].fix) == is_offered
