"""Memory fences and proxy fences."""

from __future__ import annotations

from fenceproof.isa.effects import Effect, Fence, Order, ProxyFence, Scope
from fenceproof.isa.memory import order_of
from fenceproof.isa.table import SCOPE, Decoded, instruction

_RESTRICT = "sync_restrict::shared::(cta|cluster)"


@instruction("fence", "fence.proxy.async::generic", sem="sc|acq_rel|acquire|release", only=_RESTRICT, scope=SCOPE)
def fence(op: Decoded) -> Effect:
    order, only = order_of(op, "acq_rel", Scope.GPU), op["only"].removeprefix("sync_restrict::")
    return Fence(order, sequential=op["sem"] == "sc", only=only, to_async=op.name != "fence")


@instruction("membar", scope="cta|gl|sys")
def old_fence(op: Decoded) -> Effect:
    return Fence(Order(op.scope(Scope.GPU), acquire=True, release=True, system=op["scope"] == "sys"), sequential=True)


@instruction("fence.mbarrier_init", ignored="release|cluster")
def init_fence(op: Decoded) -> Effect:
    return Fence(Order(Scope.CLUSTER, release=True), only="init")


@instruction("fence.proxy.async", space="global|shared::cta|shared::cluster")
@instruction("fence.proxy.alias", "membar.proxy.alias")
def proxy_fence(op: Decoded) -> Effect:
    return ProxyFence(op.instruction.opcode)
