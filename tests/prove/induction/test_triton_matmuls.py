"""Persistent matmuls as Triton compiles them: each form leans on another part of the induction."""

import time

import pytest
import support

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

triton = pytest.importorskip("triton")
tl = triton.language

DEPTH = '[params]\n"15" = { min = 16, max = 65536, multiple_of = 16 }\n'


@triton.jit
def tiles(a, b, c, depth, FLAT: tl.constexpr, ROLES: tl.constexpr):
    for tile in tl.range(tl.program_id(0), 1024, 132, flatten=FLAT, warp_specialize=ROLES):
        row, column = tile % 32 * 128, tile // 32 * 128
        total = tl.zeros((128, 128), tl.float32)
        for step in range(tl.cdiv(depth, 64)):
            total = tl.dot(a.load([row, step * 64]), b.load([column, step * 64]).T, total)
        c.store([row, column], total.to(tl.float16))


def compiled(arch, stages, flat, roles):
    signature = dict.fromkeys("ab", "tensordesc<fp16[128,64]>") | {"c": "tensordesc<fp16[128,128]>", "depth": "i32"}
    constants = {"FLAT": flat, "ROLES": roles}
    source = triton.compiler.ASTSource(tiles, signature | dict.fromkeys(constants, "constexpr"), constants)
    target = triton.backends.compiler.GPUTarget("cuda", arch, 32)
    kernel = triton.compile(source, target=target, options={"num_stages": stages})
    return kernel.asm["ptx"], f"[launch]\ngrid = [132, 1, 1]\ndynamic_shared = {kernel.metadata.shared}\n{DEPTH}"


def verdict(ptx, spec):
    return verify_kernel(*support.load(ptx, spec), load_model(), deadline=time.monotonic() + 120).verdict


@pytest.mark.parametrize(
    ("arch", "stages", "flat", "roles"),
    [
        pytest.param(90, 5, True, False, id="a pipeline that drains"),
        pytest.param(100, 3, False, False, id="an mma whose issue all threads know of"),
        pytest.param(100, 3, True, False, id="a count up to a parameter that picks the accumulator"),
        pytest.param(100, 3, False, True, id="an outer barrier that leans on the ring"),
    ],
)
def test_it_is_proved_but_not_without_its_proxy_fences(arch, stages, flat, roles, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    ptx, spec = compiled(arch, stages, flat, roles)
    assert verdict(ptx, spec) == "proved"
    assert verdict(ptx.replace("fence.proxy.async.shared::cta;", ""), spec) == "violated"
