"""A protocol is not proved if no small grid has come to any of its waits."""

import pytest
from kernels import cta, load, outcome, spin, thread, verify

from fenceproof.analyze import Kernel
from fenceproof.model import load_model
from fenceproof.prove.passes import _untried
from fenceproof.prove.small_grids import Searched
from fenceproof.prove.verdict import Tally
from fenceproof.smt import Z3Session


@pytest.mark.parametrize("has_waited", [True, False])
def test_a_wait_is_untried_unless_some_run_has_come_to_one(has_waited):
    module, entry, launch = load(thread(0, spin("ld.acquire.gpu.global.u32 %x, [%flags];")), grid=None)
    tally = Tally(module, entry, launch, load_model(), Z3Session(), True, None)
    kernel = Kernel(entry, launch, tally.model)
    assert len(_untried(kernel, Searched(has_waited=has_waited), tally)) == (0 if has_waited else 1)


def test_a_run_passes_a_generic_pointer_that_it_has_loaded():
    optional = "ld.global.u64 %rd1, [%rd20]; setp.eq.u64 %p1, %rd1, 0; @!%p1 ld.u32 %y, [%rd1];"
    signal = cta(0, "st.global.u32 [%buffer], %y; st.release.gpu.global.u32 [%flags], 1;")
    wait = cta(1, spin("ld.acquire.gpu.global.u32 %x, [%flags];"), "ld.global.u32 %y, [%buffer];")
    assert outcome(verify("fast", thread(0, optional, signal, wait), grid=None)) == "proved"
