"""The slice keeps what decides an address or who synchronizes, and nothing else."""

import pytest
from kernels import SYNC, lines, load, repeat, when

from fenceproof.analyze import Kernel, Precision, build_program

MARKED = "mul.hi.u32 %r1, %tid_, %n;"
USES = {
    "a shared address": ("add.u32 %r2, %r1, %data; st.shared.u32 [%r2], 0;", True),
    "an address in a buffer": ("mad.wide.u32 %rd1, %r1, 4, %buffer; st.global.u32 [%rd1], 0;", True),
    "the guard of an access": ("setp.eq.u32 %p1, %r1, 0; @%p1 st.shared.u32 [%mine], 0;", True),
    "a branch around a barrier": (when("%r1", "eq", 0, SYNC), True),
    "the count of a loop with a barrier": (repeat("%r1", SYNC), True),
    "an exit before a barrier": (f"setp.eq.u32 %p1, %r1, 0; @%p1 exit; {SYNC}", True),
    "the number of a barrier": ("bar.sync %r1;", True),
    "an address that is shuffled": ("shfl.sync.idx.b32 %r2, %r1, 0, 31, -1; st.shared.u32 [%r2], 0;", True),
    "an address kept in local memory": (
        ".local .align 4 .b8 depot[4]; st.local.u32 [depot], %r1; ld.local.u32 %r2, [depot]; st.shared.u32 [%r2], 0;",
        True,
    ),
    "nothing": ("", False),
    "stored data": ("st.shared.u32 [%mine], %r1;", False),
    "shuffled data": ("shfl.sync.idx.b32 %r2, %r1, 0, 31, -1; st.shared.u32 [%mine], %r2;", False),
    "a branch around arithmetic": (
        lines(when("%r1", "eq", 0, "add.u32 %y, %y, 1;"), "st.shared.u32 [%mine], %y;"),
        False,
    ),
    "the count of a loop of arithmetic": (
        lines(repeat("%r1", "add.u32 %y, %y, %y;"), "st.shared.u32 [%mine], %y;"),
        False,
    ),
}


@pytest.mark.parametrize("name", USES)
def test_a_value_is_kept_if_it_decides(name):
    use, kept = USES[name]
    program = build_program(Kernel(*load(lines(MARKED, use, SYNC))[1:]), Precision())
    assert any(node.instruction.opcode == "mul.hi.u32" for node in program.slice.nodes) == kept
