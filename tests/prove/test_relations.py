"""The launches that are tried meet the relations of the spec."""

from itertools import repeat
from random import Random

import pytest
import support

from fenceproof.analyze import Kernel
from fenceproof.analyze.parameter_roles import ParameterRoles
from fenceproof.prove.likely_launches import likely_launches
from fenceproof.prove.queries import TermSolver
from fenceproof.prove.relations import is_allowed
from fenceproof.prove.sampling import Sampler
from fenceproof.smt import Z3Session

BODY = "ld.param.u32 %r1, [m]; ld.param.u32 %r2, [n]; mov.u32 %r3, %ctaid.x;"
M, N = (0, 0), (1, 0)


def kernel_with(*relations):
    text = support.kernel_text(BODY, params=".param .u32 m, .param .u32 n")
    spec = f"assume = {list(relations)}\n[params]\n0 = {{ min = 1 }}\n1 = {{ min = 1 }}"
    _, entry, launch = support.load(text, spec)
    return Kernel(entry, launch)


@pytest.mark.parametrize(
    ("relations", "m", "n", "grid"),
    [
        (["p0 <= p1"], 256, 256, 2),
        (["p1 == (p0 + 127) // 128"], 256, 2, 2),
        (["p1 == p0 + 1", "grid.x == 132"], 256, 257, 132),
        (["grid.x == p0"], 256, 256, 256),
    ],
)
def test_a_try_changes_only_what_it_must(relations, m, n, grid):
    kernel = kernel_with(*relations)
    sample = Sampler(kernel, TermSolver(Z3Session())).draw(repeat(256), None, 0, Random(0), first=True)
    assert (sample.values[M][1], sample.values[N][1], sample.grid[0]) == (m, n, grid)
    assert is_allowed(kernel, sample)


def test_a_small_grid_keeps_its_size_and_changes_the_parameters():
    kernel = kernel_with("grid.x * 7 == p0")
    sample = next(likely_launches(kernel, TermSolver(Z3Session()), ParameterRoles(kernel), [(3, 1, 1)]))
    assert (sample.values[M][1], sample.grid) == (21, (3, 1, 1))
