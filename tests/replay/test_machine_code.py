import shutil

import pytest
from replay_examples import example, ptx, step

from fenceproof.replay.machine_code import is_used_before_any_signal, read_listing, why_hidden
from fenceproof.replay.program import programs

needs_tools = pytest.mark.skipif(
    not (shutil.which("ptxas") and shutil.which("nvdisasm")), reason="it needs ptxas and nvdisasm"
)
USE, SIGNAL = "IADD3 R9, R5, R1, RZ", "BAR.SYNC.DEFER_BLOCKING 0x0"


def listing(*rows):
    lines = (row if row.endswith(":") else f"  /*0010*/  {row} ;" for row in rows)
    return read_listing('//## File ".nv_debug_ptx_txt", line 7\n' + "\n".join(lines))


@pytest.mark.parametrize(
    ("rows", "is_used"),
    [
        (["LDS.64 R4, [R0]", USE, SIGNAL], True),
        (["LDS.64 R4, [R0]", SIGNAL, USE], False),
        (["LDS R4, [R0]", USE, SIGNAL], False),  # another register
        (["LDS.64 R4, [R0]", "@P0 BRA `(.L_x_1)", USE, ".L_x_1:", SIGNAL], False),
        (["LDS.64 R4, [R0]", "BRA `(.L_x_1)", SIGNAL, ".L_x_1:", USE], True),
        (["LDS.64 R4, [R0]", "SYNCS.ARRIVE.TRANS64.A1T0 RZ, [UR4], RZ", USE], False),
        (["STS [R0], R4", USE], False),
    ],
)
def test_a_load_is_done_only_if_every_path_uses_it_before_a_signal(rows, is_used):
    assert is_used_before_any_signal(listing(*rows), [7]) == is_used


def test_code_is_compared_without_padding():
    plain = listing("BRA `(.L_x_1)", USE, ".L_x_1:", SIGNAL).code
    assert plain == listing("BRA `(.L_x_2)", "NOP", USE, ".L_x_2:", SIGNAL).code
    assert plain != listing("BRA `(.L_x_1)", ".L_x_1:", USE, SIGNAL).code


@needs_tools
@pytest.mark.parametrize(("use", "said"), [("st.global.u32 [%rd0], %r1;\nbar.sync 0;", 1), ("bar.sync 0;", 0)])
def test_the_user_is_told_of_a_load_that_ptxas_has_waited_for(use, said):
    body = f"""ld.param.u64 %rd0, [source]; mov.u32 %r0, %tid.x; st.shared.u32 [%r0], 1; bar.sync 0;
    ld.shared.u32 %r1, [tile];
    {use}
    cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%rd0], 256, [bar];
    st.global.u32 [%rd0+4], %r1;"""
    text = ptx(body)
    found = example(text, "proxy-race", step(text, "cp.async.bulk"), step(text, "ld.shared"))
    assert len(list(why_hidden(*programs(found), 90))) == said
