from dataclasses import replace

import pytest
from replay_examples import example, ptx
from support import needs_ptxas

from fenceproof.replay.assembler import assemble
from fenceproof.replay.launches import job_of
from fenceproof.replay.program import programs
from fenceproof.replay.steering import Steering

ELSEWHERE = """
.extern .func (.param .b32 result) vprintf(.param .b64 format, .param .b64 values);
.extern .func (.param .b32 result) quiet(.param .b32 peer);
.extern .const .align 8 .b8 state[776];
.extern .global .align 4 .b8 table[];
.visible .entry other() { { trap; } }
"""
BODY = """
ld.const.u32 %r0, [state+8]; ld.global.u32 %r1, [table]; st.shared.u32 [tile], %r1;
{ .param .b32 a; .param .b32 b; st.param.b32 [a], %r0; call (b), quiet, (a); }
"""


def program(body=BODY):
    text = ptx().replace(".shared .align 128", f"{ELSEWHERE}.shared .align 128", 1)

    return programs(replace(example(ptx(), "deadlock"), ptx=text.replace("bar.sync 0;", body)))[0]


@needs_ptxas
def test_a_module_with_unresolved_names_assembles():
    subject = program()
    assert "Unresolved" in assemble(subject.module.text, 90).log
    for text in (subject.batch(Steering("none"), 1).ptx, subject.plain_text):
        assert assemble(text, 90).cubin and ".extern .const" not in text


def test_only_what_the_driver_lacks_gets_a_stub():
    assert job_of(program()).stubs == ("quiet",)


def test_other_kernels_lose_their_code_and_no_line_moves():
    subject = program()
    assert "other() { ret; }" in subject.plain_text
    assert subject.plain_text.count("\n") == subject.module.text.count("\n")


@pytest.mark.parametrize(("source", "is_cooperative"), [("%envreg1", True), ("%smid", False)])
def test_a_kernel_that_synchronizes_its_grid_is_launched_so(source, is_cooperative):
    assert job_of(program(f"mov.u32 %r7, {source};")).is_cooperative == is_cooperative
