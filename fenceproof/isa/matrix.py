"""`ldmatrix`, `stmatrix`, the loads and stores of `wmma`, and `wgmma`."""

from __future__ import annotations

import re

from fenceproof.isa.effects import Effect, MatrixAccess, Order, TileAccess, Unit, WarpWait, Wgmma, WgmmaCommit
from fenceproof.isa.table import Decoded, instruction
from fenceproof.ptx.syntax import Vector


@instruction(
    "ldmatrix", "stmatrix", shape="m8n8|m8n16|m16n8|m16n16", count="x[124]", transposed="trans",
    space="shared|shared::cta", ignored=r"sync|aligned|b16|b8|b8x16|b6x16_p32|b4x16_p64",
)  # fmt: skip
def matrix_access(op: Decoded) -> Effect:
    rows = int(op["count"][1:]) * (16 if op["shape"] == "m16n16" else 8)
    layout = "shared" if op["shape"] != "m8n8" else "transposed" if op["transposed"] else "plain"
    if op.name == "stmatrix":
        return MatrixAccess(op.address(op.operands[0], op["space"]), rows, layout, values=op.data(op.operands[1]))
    return MatrixAccess(op.address(op.operands[1], op["space"]), rows, layout, op.write(op.operands[0]))


@instruction(
    "wmma.load", "wmma.store", matrix="[abcd]", layout="row|col", shape=r"m\d+n\d+k\d+",
    space="global|shared|shared::cta", type=r"b?f16|tf32|f32|f64|[su](4|8|32)|b1", ignored="sync|aligned",
)  # fmt: skip
def tile_access(op: Decoded) -> Effect:
    m, n, k = map(int, re.findall(r"\d+", op["shape"]))
    rows, columns = {"a": (m, k), "b": (k, n)}.get(op["matrix"], (m, n))[:: 1 if op["layout"] == "row" else -1]
    loads, (first, second, *stride) = op.name == "wmma.load", op.operands
    return TileAccess(
        op.address(second if loads else first, op["space"]),
        columns * op.bits() // 8,
        1,
        Order(),
        results=op.write(first) if loads else (),
        values=() if loads else op.data(second),
        rows=rows,
        bits=op.bits(),
        stride=op.read(stride[0] if stride else columns),
    )


@instruction(
    "wgmma.mma_async", sparse="sp", shape=r"m64n\d+k\d+", result="f16|f32|s32", a=r"b?f16|tf32|e\dm\d|[su]8|b1",
    b=r"b?f16|tf32|e\dm\d|[su]8|b1", ignored="sync|aligned|satfinite|and|popc",
)  # fmt: skip
def multiply(op: Decoded) -> Effect:
    d, a, b = op.operands[:3]
    in_registers, half = isinstance(a, Vector), op["a"].endswith("f16")
    transposed = (False, False)
    if half:
        transposed = (not in_registers and op.constant(op.operands[-2]) != 0, op.constant(op.operands[-1]) != 0)
    return Wgmma(
        None if in_registers else op.read(a),
        op.read(b),
        int(re.split("[nk]", op["shape"])[1]),
        element=2 if half else 1,
        b_chunks=4 if op["sparse"] else 2,
        transposed=transposed,
        results=op.write(d),
        a_registers=tuple(map(op.slot, a.items)) if isinstance(a, Vector) else (),
        metadata=(op.slot(op.operands[3]),) if op["sparse"] else (),
    )


@instruction("wgmma.commit_group", ignored="sync|aligned")
def commit(op: Decoded) -> Effect:
    return WgmmaCommit()


@instruction("wgmma.wait_group", ignored="sync|aligned")
def wait(op: Decoded) -> Effect:
    return WarpWait(Unit.WGMMA, op.constant(op.operands[0]))
