import json

import pytest
from support import kernel_text, line_of, needs_ptxas

from fenceproof.errors import InputError
from fenceproof.inputs import Source, targets_of
from fenceproof.run import worker


@pytest.mark.parametrize(
    ("wrong", "right", "cause"),
    [
        ("and.b32 %r1, %r2, 1, 1", "and.b32 %r1, %r2, 1", "takes 3 operands, not 4"),
        ("setp.u32 %p1, %r1, 0", "setp.lo.u32 %p1|%p2, %r1, 0", "needs a comparison"),
        ("setp.eq.u32 %p1, %r1, 0, %p2", "setp.eq.and.u32 %p1, %r1, 0, %p2", "takes 3 operands"),
        ("cvta.to.global.b8 %rd1, %rd1", "cvta.to.global.u64 %rd1, %rd1", "needs `.u32` or `.u64`"),
        ("cvta.u64 %rd1, %rd1", "cvta.shared::cta.u64 %rd1, %rd1", "needs a state space"),
        ("mul.s32 %r1, %r1, 2", "mul.f32 %f1, %f1, %f1", "needs `.lo`"),
        ("cvt.u32 %r1, %rd1", "cvt.u32.u64 %r1, %rd1", "needs two types"),
        ("cvt.u32.u64 %r1, %rd1, 0", "cvt.rn.bf16x2.f32 %r1, %f1, %f2", "takes 2 operands"),
        ("add %r1, %r1, 1", "add.u32 %r1, %r1, 1", "needs a type"),
        ("not.b64 %rd1, {%r1, %r2}", "mov.b64 %rd1, {%r1, %r2}", "takes no vector"),
        ("neg.s32 %r1, [%r2]", "ld.shared.s32 %r1, [%r2]", "takes no address"),
        ("mov.u32 %tid.x, 0", "mov.u32 %r1, %tid.x", "needs a register for its result"),
        ("ld.global.u32 1, [%rd1]", "st.global.u32 [%rd1], 1", "needs a register for its result"),
        ("atom.global.add.u32 %r1, [%rd1]", "red.global.add.u32 [%rd1], 1", "takes 3 or 4 operands"),
        ("red.global.add.f32 [%rd1], {%f1, %f2}", "red.global.add.v2.f32 [%rd1], {%f1, %f2}", "takes no vector"),
    ],
)
def test_a_malformed_instruction_is_an_error_at_its_line(wrong, right, cause):
    assert targets_of(Source("k.ptx", kernel_text(f"{right};")))
    with pytest.raises(InputError, match=cause) as caught:
        targets_of(Source("k.ptx", text := kernel_text(f"{wrong};")))
    assert caught.value.line == line_of(text, wrong)


@needs_ptxas
def test_after_a_crash_ptxas_says_whose_fault_it_is(cli, monkeypatch):
    monkeypatch.setattr(worker, "load_engine", lambda _: None)
    invalid, valid = (kernel_text(f"add.u32 %r1, {operand}, 1;") for operand in ("%p1", "%r1"))
    (error,) = json.loads(cli("verify", "-", "--format", "json", input=invalid).stdout)["errors"]
    assert (error["line"], "ptxas rejects" in error["cause"]) == (line_of(invalid, "add.u32"), True)
    assert "internal error" in cli("verify", "-", input=valid).stdout
