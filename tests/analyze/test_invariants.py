"""A step that a compiler computes anew in each iteration is still a counter's step."""

import pytest
from kernels import SYNC, lines, load, outcome, verify

from fenceproof.analyze import Kernel

BEFORE_ITS_WRITER = "add.u32 %i, %i, %r1; mov.u32 %r1, %ntid.x;"
STEPS = {
    "mov.u32 %r1, %ntid.x; add.u32 %i, %i, %r1;": 1,
    "ld.param.u32 %r2, [n]; shl.b32 %r1, %r2, 1; add.u32 %i, %i, %r1;": 2,
    "mov.u32 %r1, %clock; add.u32 %i, %i, %r1;": 0,
    "ld.global.u32 %r1, [%flags]; add.u32 %i, %i, %r1;": 0,
    "add.u32 %j, %j, 1; shl.b32 %r1, %j, 1; add.u32 %i, %i, %r1;": 0,
    "@%p2 mov.u32 %r1, %ntid.x; add.u32 %i, %i, %r1;": 0,
    BEFORE_ITS_WRITER: 0,
}


def loop(*body):
    return lines("mov.u32 %i, %tid_; mov.u32 %j, 0; again:", *body, "setp.lt.u32 %p1, %i, %n; @%p1 bra again;")


@pytest.mark.parametrize(("step", "moved"), STEPS.items())
def test_only_what_never_changes_leaves_the_loop(step, moved):
    module, function, launch = load(loop(step))
    line = module.text.splitlines().index(step) + 1
    nodes = Kernel(function, launch).flow.nodes
    assert sum(node.instruction.line == line and not node.block.loops for node in nodes) == moved


@pytest.mark.parametrize(("beyond", "expected"), [(0, "proved"), (4, "uninitialized")])
def test_such_a_loop_fills_its_array(beyond, expected):
    fill = loop("mad.lo.u32 %r3, %i, 4, %data; st.shared.u32 [%r3], %i;", next(iter(STEPS)))
    last = f"mad.lo.u32 %r4, %n, 4, %data; ld.shared.u32 %y, [%r4+{beyond - 4}]; st.global.u32 [%own], %y;"
    assert outcome(verify("fast", lines(fill, SYNC, last), n=(1, 2000), seconds=10)) == expected


def test_a_computation_may_drop_a_part_of_its_result():
    _, function, launch = load("cvt.u64.u32 %rd1, %tid_; mov.b64 {%r1, _}, %rd1;")
    assert "mov.b64" in {node.instruction.opcode for node in Kernel(function, launch).of_thread_indices}
