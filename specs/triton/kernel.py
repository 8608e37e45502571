"""A pipelined Triton matmul for Hopper. Running this file compiles it, with no GPU, to kernel.ptx and kernel.json."""

import json
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def matmul(a, b, c, depth, TILE: tl.constexpr):
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(0, depth, TILE):
        total = tl.dot(a.load([row, step]), b.load([step, column]), total)
    c.store([row, column], total.to(tl.float16))


def compile_matmul():
    signature = dict.fromkeys("abc", "tensordesc<fp16[64,64]>") | {"depth": "i32", "TILE": "constexpr"}
    source = triton.compiler.ASTSource(matmul, signature, {"TILE": 64})
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_stages": 3, "ptx_version": 88})


if __name__ == "__main__":
    compiled, here = compile_matmul(), Path(__file__).resolve()
    # Without the debug sections and the folder's name, the output is the same on every machine.
    code = compiled.asm["ptx"].partition("\t.section\t.debug_abbrev")[0].replace(f"{here.parent}/", "")
    here.with_suffix(".ptx").write_text(code)
    launch = ("name", "num_warps", "num_ctas", "shared", "tensordesc_meta")
    here.with_suffix(".json").write_text(json.dumps({key: getattr(compiled.metadata, key) for key in launch}) + "\n")
