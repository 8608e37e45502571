"""The instructions, a file for each family. Importing them registers them with `program`."""

from fenceproof.oracles.interpret.steps import (
    accesses,
    arithmetic,
    barriers,
    bulk,
    collectives,
    control,
    copies,
    deliveries,
    fences,
    matrices,
    mbarriers,
    tcgen05,
    tensormaps,
)

__all__ = [
    "accesses", "arithmetic", "barriers", "bulk", "collectives", "control", "copies", "deliveries", "fences",
    "matrices", "mbarriers", "tcgen05", "tensormaps",
]  # fmt: skip
