"""Blackwell's tensor memory and the operations on it."""

from __future__ import annotations

import re

from fenceproof.isa.effects import (
    ArriveWhenDone,
    Effect,
    Ref,
    TmemAccess,
    TmemAllocation,
    TmemCopy,
    TmemFence,
    TmemMma,
    Unit,
    WarpWait,
)
from fenceproof.isa.table import Decoded, instruction
from fenceproof.ptx.syntax import Address

_GROUP = "cta_group::[12]"
_COLUMNS = {"32x32b": 1, "16x32bx2": 1, "16x64b": 2, "16x128b": 4, "16x256b": 8}


def _is_pair(op: Decoded) -> bool:
    return op["group"].endswith("2")


@instruction(
    "tcgen05.alloc", "tcgen05.dealloc", "tcgen05.relinquish_alloc_permit", group=_GROUP, space="shared::cta",
    ignored="sync|aligned|b32",
)  # fmt: skip
def allocation(op: Decoded) -> Effect:
    action = op.name.removeprefix("tcgen05.")
    if not op.operands:
        return TmemAllocation(action, _is_pair(op))
    where, columns = op.operands
    ref = op.address(where, op["space"]) if action == "alloc" else Ref(op.read(where), 0, "tmem")
    return TmemAllocation(action, _is_pair(op), ref, op.read(columns))


@instruction(
    "tcgen05.ld", "tcgen05.st", shape="|".join(_COLUMNS), count=r"x\d+", packing="(un)?pack::16b",
    ignored="sync|aligned|b32",
)  # fmt: skip
def access(op: Decoded) -> Effect:
    loads = op.name == "tcgen05.ld"
    width = _COLUMNS.get(op["shape"], 0) * int(op["count"][1:]) * (2 if op["packing"] else 1)
    columns = [(0, width)]
    if op["shape"] == "16x32bx2":
        columns.append((op.constant(op.operands[2 if loads else 1]), width))
    ref = op.address(op.operands[loads], "tmem")
    return TmemAccess(ref, int(op["shape"][:2]), tuple(columns), op.write(op.operands[0]) if loads else ())


@instruction("tcgen05.wait::ld", "tcgen05.wait::st", ignored="sync|aligned")
def wait(op: Decoded) -> Effect:
    return WarpWait(Unit.TC_LOAD if op.name.endswith("ld") else Unit.TC_STORE, -1)


@instruction(
    "tcgen05.mma", stationary="ws", sparse="sp", group=_GROUP, kind="kind::(f16|tf32|f8f6f4|i8|mxf8f6f4|mxf4|mxf4nvf4)",
    scaled="block_scale", ignored=r"collector::.+|scale_vec::[124]X|block16|block32",
)  # fmt: skip
def multiply(op: Decoded) -> Effect:
    d, a, b, *rest = op.operands
    sparsity = op.address(rest.pop(0), "tmem") if op["sparse"] else None
    return TmemMma(
        op.address(d, "tmem"),
        op.address(a, "tmem") if isinstance(a, Address) else op.read(a),
        op.read(b),
        op.read(rest[0]),
        op["kind"].removeprefix("kind::"),
        _is_pair(op),
        bool(op["stationary"]),
        sparsity,
        tuple(op.address(scales, "tmem") for scales in rest[1:3] if op["scaled"]),
    )


@instruction(
    "tcgen05.cp", group=_GROUP, shape="128x256b|4x256b|128x128b|64x128b|32x128b",
    ignored="warpx2::02_13|warpx2::01_23|warpx4|b8x16|b6x16_p32|b4x16_p64",
)  # fmt: skip
def copy(op: Decoded) -> Effect:
    rows, bits = map(int, re.findall(r"\d+", op["shape"]))
    return TmemCopy(op.address(op.operands[0], "tmem"), op.read(op.operands[1]), rows, bits // 8, _is_pair(op))


@instruction(
    "tcgen05.commit", group=_GROUP, space="shared::cluster", multicast="multicast::cluster",
    ignored="mbarrier::arrive::one|b64",
)  # fmt: skip
def commit(op: Decoded) -> Effect:
    multicast = op.read(op.operands[1]) if op["multicast"] else None
    return ArriveWhenDone(op.address(op.operands[0], op["space"]), Unit.TC_PIPE, multicast=multicast, pair=_is_pair(op))


@instruction("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")
def fence(op: Decoded) -> Effect:
    return TmemFence(before="before" in op.name)
