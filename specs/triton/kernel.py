"""A pipelined Triton matmul for Hopper. Running this file compiles it, with no GPU, to kernel.ptx and kernel.json."""

import json
import re
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def matmul(a, b, c, depth, TILE: tl.constexpr):
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(tl.cdiv(depth, TILE)):
        total = tl.dot(a.load([row, step * TILE]), b.load([step * TILE, column]), total)
    c.store([row, column], total.to(tl.float16))


def compile_matmul():
    signature = dict.fromkeys("abc", "tensordesc<fp16[64,64]>") | {"depth": "i32", "TILE": "constexpr"}
    source = triton.compiler.ASTSource(matmul, signature, {"TILE": 64})
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_stages": 3, "ptx_version": 88})


if __name__ == "__main__":
    compiled, here = compile_matmul(), Path(__file__).resolve()
    code = compiled.asm["ptx"]
    # Without the folders' names, and the debug sections that spell them out, the output is the same on any machine.
    sections = re.findall(r"(?s)\t\.section\t\.debug_(?:abbrev|info)\n.*?\n\t}\n", code)
    for text in *sections, f"{here.parent}/", f"{Path(triton.__file__).parent.parent}/":
        code = code.replace(text, "")
    here.with_suffix(".ptx").write_text(code)
    launch = ("name", "num_warps", "num_ctas", "shared", "tensordesc_meta")
    here.with_suffix(".json").write_text(json.dumps({key: getattr(compiled.metadata, key) for key in launch}) + "\n")
