"""Accesses before `griddepcontrol.wait`, each with a near twin."""

import pytest
import support
from kernels import PARAMS, PRELUDE, SYNC, arrive, bulk_load, expect, lines, outcome, set_up, thread, wait, when

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel
from fenceproof.repair import repair_kernel

WAIT, READ, WRITE = "griddepcontrol.wait;", "ld.global.u32 %y, [%own];", "st.global.u32 [%own], 0;"
TENSOR_LOAD = (
    "cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [%data], [%rd20, {%x}], [%bars];"
)
MAP = '[[tensor_map]]\nparam = "3"\nbox = [32]\nelement_bytes = 4\n'


def load(body, writer="earlier-launch", key=0):
    spec = MAP + (f'[params]\n{key} = {{ written_by = "{writer}" }}' if writer else "")
    return support.load(support.kernel_text(PRELUDE + body, threads=64, params=PARAMS), spec)


def verify(body, *given):
    return verify_kernel(*load(body, *given), load_model("default"))


def handed_on(signal):
    return lines(set_up(1), thread(0, WAIT, signal), thread(32, wait(0), READ))


TWINS = {
    "order": (lines(READ, WAIT), lines(WAIT, READ)),
    "one role": (lines(thread(0, WAIT), thread(32, READ)), lines(thread(32, WAIT), thread(32, READ))),
    "barrier": (lines(thread(0, WAIT), READ), lines(thread(0, WAIT), SYNC, READ)),
    "mbarrier": (handed_on(arrive(0, ".relaxed.cta")), handed_on(arrive(0))),
    "some inputs": tuple(lines(when("%n", "gt", least, WAIT), when("%n", "gt", 4, READ)) for least in (5, 4)),
    "prefetch": tuple(lines(early, WAIT, READ) for early in (READ, "prefetch.global.L2 [%own];")),
    "copy": tuple(
        lines(set_up(1), thread(0, early, expect(0, 128), bulk_load(), wait(0)), WAIT) for early in ("", WAIT)
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_twins(name):
    assert [outcome(verify(body)) for body in TWINS[name]] == ["launch-race", "proved"]


def test_a_tensor_goes_by_its_map():
    body = lines(set_up(1), thread(0, expect(0, 128), TENSOR_LOAD, wait(0)), WAIT)
    assert [outcome(verify(body, writer, 3)) for writer in ("earlier-launch", "nobody")] == ["launch-race", "proved"]


@pytest.mark.parametrize(("access", "writer", "warnings"), [(READ, "", 1), (READ, "nobody", 0), (WRITE, "nobody", 1)])
def test_without_a_known_writer_there_is_at_most_one_warning(access, writer, warnings):
    result = verify(lines(access, SYNC, when("%n", "gt", 1, access), WAIT), writer)
    assert (result.verdict, [finding.kind for finding in result.findings]) == ("proved", ["launch-race"] * warnings)


def test_a_kernel_without_the_wait_does_not_start_early():
    assert outcome(verify(READ)) == "proved"


def test_repair():
    loaded, model = load(TWINS["one role"][0]), load_model("default")
    repair = repair_kernel(*loaded, model, verify_kernel(*loaded, model))
    assert (repair.result.verdict, [part.code for c in repair.changes for part in c.parts]) == ("proved", [WAIT])
