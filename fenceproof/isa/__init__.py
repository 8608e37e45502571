"""What each instruction computes and which effect it has. Importing a family registers its entries."""

from fenceproof.isa import (
    barriers,
    bits,
    cluster,
    compare,
    control,
    copies,
    fences,
    floats,
    integer,
    matrix,
    mbarrier,
    memory,
    moves,
    tcgen05,
    tensormap,
    warp,
)
from fenceproof.isa.table import Decoded, Slots, catalogue, decode

FAMILIES = (
    barriers, bits, cluster, compare, control, copies, fences, floats, integer, matrix, mbarrier, memory, moves,
    tcgen05, tensormap, warp,
)  # fmt: skip

floats.register_fallbacks()

__all__ = ["Decoded", "Slots", "catalogue", "decode"]
