"""Clusters: their barrier, peers' shared memory, and launch control."""

from __future__ import annotations

from fenceproof.isa.effects import AsyncStore, ClusterBarrier, Effect, TryCancel
from fenceproof.isa.integer import least
from fenceproof.isa.moves import RANK
from fenceproof.isa.table import FLOAT, INTEGER, Decoded, instruction, items
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Value

_COMPLETES = "mbarrier::complete_tx::bytes"


@instruction("barrier.cluster", action="arrive|wait", sem="release|relaxed|acquire", aligned="aligned")
def barrier(op: Decoded) -> Effect:
    return ClusterBarrier(op["action"] == "wait", op["sem"] != "relaxed", bool(op["aligned"]))


@instruction("mapa", space="shared::cluster", type="u32|u64")
def map_address(op: Decoded) -> Effect:
    def run(address: Value, rank: Value) -> Value:
        old = t.mod(t.div(address, RANK), 256)
        return t.add(address, t.scale(t.sub(least(t.unsigned(rank, 32), 255), old), RANK))

    return op.compute(run, adds=(0,))


@instruction("getctarank", space="shared::cluster", type="u32|u64")
def rank_of_address(op: Decoded) -> Effect:
    return op.compute(lambda address: t.mod(t.div(address, RANK), 256))


@instruction(
    "st.async", "red.async", space="shared::cluster", operation="add|min|max|inc|dec|and|or|xor", vector="v[24]",
    type=f"{INTEGER}|{FLOAT}|b128", ignored=f"weak|relaxed|cluster|{_COMPLETES}",
)  # fmt: skip
def store_async(op: Decoded) -> Effect:
    target, value, barrier = op.operands
    refs = op.address(target, op["space"]), op.address(barrier, op["space"])
    return AsyncStore(*refs, op.bits() // 8, op.data(value), reduces=op.name == "red.async")


@instruction(
    "clusterlaunchcontrol.try_cancel", space="shared::cta", multicast="multicast::cluster::all",
    ignored=f"async|b128|{_COMPLETES}",
)  # fmt: skip
def try_cancel(op: Decoded) -> Effect:
    response, barrier = (op.address(operand, op["space"]) for operand in op.operands)
    return TryCancel(response, barrier, bool(op["multicast"]))


@instruction(
    "clusterlaunchcontrol.query_cancel", query="is_canceled|get_first_ctaid(::[xyz])?", ignored="pred|v4|b32|b128"
)
def query_cancel(op: Decoded) -> Effect:
    """Our response has four words: whether it succeeded, and the three indices of the CTA."""

    def word(response: Value, index: int) -> Value:
        return t.unsigned(t.div(response, 1 << 32 * index), 32)

    if op["query"] == "is_canceled":
        return op.compute(lambda response: t.mod(response, 2))
    if "::" in op["query"]:
        return op.compute(lambda response: word(response, 1 + "xyz".index(op["query"][-1])))
    count = len(items(op.operands[0]))
    return op.compute(lambda response: tuple(word(response, 1 + index % 3) for index in range(count)))
