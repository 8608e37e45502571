"""Changing a tensor map on the device, and the fences of its proxy."""

from __future__ import annotations

from fenceproof.isa.effects import Effect, MapCopy, MapFence, MapReplace, Scope
from fenceproof.isa.table import SCOPE, Decoded, instruction

_FIELDS = (
    "global_address|rank|box_dim|global_dim|global_stride|element_stride|elemtype|interleave_layout|swizzle_mode|"
    "swizzle_atomicity|fill_mode"
)
# These change where a box lies in global memory or how it is ordered, but not which shared bytes it covers.
_PLACEMENT = ("global_address", "global_dim", "global_stride", "fill_mode", "swizzle_atomicity")


@instruction("tensormap.replace", field=_FIELDS, space="global|shared::cta", ignored="tile|b1024|b32|b64")
def replace(op: Decoded) -> Effect:
    address, *index, value = op.operands
    slot = op.data(value)[0] if op["field"] in _PLACEMENT else op.read(value)
    return MapReplace(op.address(address, op["space"]), op["field"], op.constant(index[0]) if index else 0, slot)


@instruction(
    "tensormap.cp_fenceproxy", scope=SCOPE, ignored="global|shared::cta|tensormap::generic|release|sync|aligned"
)
def publish(op: Decoded) -> Effect:
    return MapCopy(op.address(op.operands[0], "global"), op.address(op.operands[1], "shared"), op.scope(Scope.GPU))


@instruction("fence.proxy.tensormap::generic", sem="release|acquire", scope=SCOPE)
def fence(op: Decoded) -> Effect:
    return MapFence(op.scope(Scope.GPU), op.address(op.operands[0], "") if op["sem"] == "acquire" else None)
