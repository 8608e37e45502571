"""Barriers in shared memory."""

from __future__ import annotations

from fenceproof.isa.effects import Arrive, ArriveWhenDone, BarrierInit, Effect, Scope, Unit, Wait
from fenceproof.isa.memory import order_of
from fenceproof.isa.table import SHARED, Decoded, instruction
from fenceproof.ptx.syntax import Address
from fenceproof.terms import algebra as t

_COMMON = {"space": SHARED, "type": "b64"}
_SCOPE = "cta|cluster"
TOKEN_COUNT_BITS = 20  # a token holds the parity of its phase, and above that the pending count


@instruction("mbarrier.init", "mbarrier.inval", **_COMMON, ignored="layout::v0")
def initialize(op: Decoded) -> Effect:
    count = op.read(op.operands[1]) if op.name == "mbarrier.init" else None
    return BarrierInit(op.address(op.operands[0], op["space"]), count)


@instruction(
    "mbarrier.arrive", "mbarrier.arrive_drop", form="expect_tx|noComplete", sem="release|relaxed", scope=_SCOPE,
    **_COMMON,
)  # fmt: skip
def arrive(op: Decoded) -> Effect:
    has_token = not isinstance(op.operands[0], Address)
    address, *amount = op.operands[has_token:]
    count, expects = op.read(amount[0] if amount else 1), None
    if op["form"] == "expect_tx":
        count, expects = op.read(1), count
    return Arrive(
        op.address(address, op["space"]),
        order_of(op, "release", Scope.CTA),
        count,
        expects,
        drops=op.name.endswith("drop"),
        must_not_complete=op["form"] == "noComplete",
        token=op.write(op.operands[0])[0] if has_token else op.slots.DISCARD,
    )


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx", sem="relaxed", scope=_SCOPE, **_COMMON)
def transaction(op: Decoded) -> Effect:
    barrier, size = op.address(op.operands[0], op["space"]), op.read(op.operands[1])
    order = order_of(op, "relaxed", Scope.CTA)
    return Arrive(barrier, order, expects=size) if "expect" in op.name else Arrive(barrier, order, delivers=size)


@instruction("mbarrier.test_wait", "mbarrier.try_wait", parity="parity", sem="acquire|relaxed", scope=_SCOPE, **_COMMON)
def wait(op: Decoded) -> Effect:
    result, address, phase = op.operands[:3]
    barrier, order = op.address(address, op["space"]), order_of(op, "acquire", Scope.CTA)
    return Wait(barrier, op.read(phase), order, op.write(result)[0], by_token=not op["parity"])


@instruction("mbarrier.pending_count", type="b64")
def pending_count(op: Decoded) -> Effect:
    return op.compute(lambda token: t.mod(t.div(token, 2), 1 << TOKEN_COUNT_BITS))


@instruction("cp.async.mbarrier.arrive", counted="noinc", **_COMMON)
def arrive_after_copies(op: Decoded) -> Effect:
    return ArriveWhenDone(op.address(op.operands[0], op["space"]), Unit.CP_ASYNC, counted=bool(op["counted"]))
