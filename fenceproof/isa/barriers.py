"""The sixteen barriers of a CTA."""

from __future__ import annotations

from fenceproof.isa.effects import Barrier, Effect
from fenceproof.isa.table import Decoded, instruction


@instruction("bar", "barrier", action="sync|arrive", aligned="aligned", ignored="cta")
def barrier(op: Decoded) -> Effect:
    number, *count = op.read_all(*op.operands)
    aligned = op.name == "bar" or bool(op["aligned"])
    return Barrier(number, count[0] if count else None, waits=op["action"] != "arrive", aligned=aligned)


@instruction(
    "bar.red", "barrier.red", "bar.cta.red", "barrier.cta.red", operation="popc|and|or", aligned="aligned",
    type="u32|pred",
)  # fmt: skip
def reducing_barrier(op: Decoded) -> Effect:
    result, *operands, vote = op.operands
    number, *count = op.read_all(*operands)
    aligned = op.name.startswith("bar.") or bool(op["aligned"])
    (voted,), (written,) = op.data(vote), op.write(result)
    return Barrier(number, count[0] if count else None, True, aligned, op["operation"], voted, written)
