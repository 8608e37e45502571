"""`cp.async`, bulk and tensor copies, and their groups."""

from __future__ import annotations

from fenceproof.isa.effects import BulkCopy, Commit, Effect, SmallCopy, Unit, WaitGroup
from fenceproof.isa.table import FLOAT, HINTS, INTEGER, SHARED, Decoded, NotUnderstood, instruction
from fenceproof.ptx.syntax import Address, Register

_BULK = (Unit.BULK_READ, Unit.BULK_WRITE)
_COMMON = {
    "target": f"global|{SHARED}",
    "source": f"global|{SHARED}",
    "completion": "mbarrier::complete_tx::bytes|bulk_group",
    "multicast": "multicast::cluster",
    "operation": "add|min|max|inc|dec|and|or|xor",
    "ignored": f"{HINTS}|noftz",
}


@instruction("cp.async", target="shared|shared::cta", source="global", policy="L2::cache_hint", ignored=HINTS)
def small_copy(op: Decoded) -> Effect:
    target, source, size, *optional = op.operands[: len(op.operands) - bool(op["policy"])]
    refs = op.address(target, "shared"), op.address(source, "global")
    op.payload += [refs[1].slot, *map(op.slot, optional[:1])]
    if not optional:
        return SmallCopy(*refs, op.constant(size))
    extra = op.read(optional[0])
    if isinstance(optional[0], Register) and op.slots.kernel.registers.get(optional[0].name) == 1:
        return SmallCopy(*refs, op.constant(size), ignore_source=extra)
    return SmallCopy(*refs, op.constant(size), source_size=extra)


@instruction("cp.async.commit_group", "cp.async.bulk.commit_group")
def commit(op: Decoded) -> Effect:
    return Commit(_BULK if "bulk" in op.name else (Unit.CP_ASYNC,))


@instruction("cp.async.wait_group", "cp.async.wait_all")
def wait_small(op: Decoded) -> Effect:
    return WaitGroup((Unit.CP_ASYNC,), op.constant(op.operands[0]) if op.operands else -1)


@instruction("cp.async.bulk.wait_group", reads="read")
def wait_bulk(op: Decoded) -> Effect:
    return WaitGroup((Unit.BULK_READ,) if op["reads"] else _BULK, op.constant(op.operands[0]))


@instruction("cp.async.bulk", "cp.reduce.async.bulk", type=f"{INTEGER}|{FLOAT}", **_COMMON)
def bulk_copy(op: Decoded) -> Effect:
    target, source, size, *rest = op.operands
    op.payload.append(op.slot(source.base or 0) if isinstance(source, Address) else 0)
    signals = op["completion"] != "bulk_group"
    return BulkCopy(
        op.address(target, op["target"]),
        op.address(source, op["source"]),
        op.read(size),
        op.address(rest[0], op["target"]) if signals else None,
        op.read(rest[1]) if op["multicast"] else None,
        reduces="reduce" in op.name,
        element=op.bits() // 8 if op["type"] else 0,
    )


@instruction(
    "cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor", rank="[1-5]d",
    mode="tile(::gather4|::scatter4)?|im2col(_no_offs|::w|::w::128)?", group="cta_group::[12]", **_COMMON,
)  # fmt: skip
def tensor_copy(op: Decoded) -> Effect:
    target, source, *rest = op.operands
    loads = op["source"] == "global"
    tensor = source if loads else target
    if not isinstance(tensor, Address) or not tensor.rest:
        raise NotUnderstood("no coordinates")
    coordinates = op.data(*tensor.rest)
    pair, im2col = op["group"].endswith("2"), op["mode"].startswith("im2col")
    return BulkCopy(
        op.address(target, op["target"] if loads else "generic"),
        op.address(source, "generic" if loads else op["source"]),
        None,
        op.address(rest[0], "shared::cluster" if pair else op["target"]) if loads else None,
        op.read(rest[1 + im2col]) if op["multicast"] else None,
        coordinates,
        rows=4 if op["mode"].endswith("4") else 0,
        reduces="reduce" in op.name,
        pair=pair,
        im2col=im2col,
        offsets=op.data(rest[1]) if im2col and loads else (),
    )
