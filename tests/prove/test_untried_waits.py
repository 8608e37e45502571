"""A protocol is not proved if no small grid has come to any of its waits."""

import pytest
from kernels import load, spin, thread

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
