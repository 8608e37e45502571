"""The launch that Triton records beside each kernel that it compiles."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod
from typing import Any

from fenceproof.launch.host import HostLaunch
from fenceproof.launch.names import NAME
from fenceproof.launch.params import TENSOR_MAP_BYTES
from fenceproof.launch.spec import MAX_CLUSTER, MAX_DYNAMIC_SHARED, MAX_THREADS
from fenceproof.launch.types import ParamKey, TensorMap
from fenceproof.ptx.syntax import Dim3, Function

_SWIZZLE_BYTES = {0: 0, 1: 32, 2: 64, 3: 128}  # by CUtensorMapSwizzle
ORIGIN = "Triton's metadata"


def parameter_names(ir: str) -> list[str]:
    """From the kernel's head in Triton's GPU IR, which has the PTX's parameters but for the last two. Since 3.5."""
    head = re.search(r"tt\.func public .*", ir)
    arguments = re.split(r"%[\w.$-]+: ", head[0])[1:] if head else []
    return [found[1] if (found := re.search(rf'loc\("({NAME})"\(', argument)) else "" for argument in arguments]


def triton_launch(kernel: Function, metadata: Mapping[str, Any] | None) -> HostLaunch:
    """Leaves out what is absent or has a form that we do not know: Triton changes its metadata between releases."""
    if not metadata or metadata.get("name", kernel.name) != kernel.name:
        return HostLaunch()
    warps, shared = metadata.get("num_warps"), metadata.get("shared")
    return HostLaunch(
        ORIGIN,
        block=(32 * warps, 1, 1) if isinstance(warps, int) and 0 < 32 * warps <= MAX_THREADS else None,
        cluster=_cluster(metadata),
        dynamic_shared=shared if isinstance(shared, int) and 0 <= shared <= MAX_DYNAMIC_SHARED else None,
        tensor_maps=_tensor_maps(kernel, metadata.get("tensordesc_meta")),
        names=tuple(map(str, names)) if isinstance(names := metadata.get("parameters"), list) else (),
    )


def _sizes(value: object) -> tuple[int, ...]:
    valid = isinstance(value, list | tuple) and all(isinstance(size, int) and 0 < size <= 1024 for size in value)
    return tuple(value) if isinstance(value, list | tuple) and valid else ()


def _cluster(metadata: Mapping[str, Any]) -> Dim3 | None:
    sizes = _sizes(metadata.get("cluster_dims") or [metadata.get("num_ctas"), 1, 1])
    return (sizes[0], sizes[1], sizes[2]) if len(sizes) == 3 and prod(sizes) <= MAX_CLUSTER else None


def _tensor_maps(kernel: Function, descriptors: object) -> dict[ParamKey, TensorMap]:
    positions = [position for position, param in enumerate(kernel.params) if param.size == TENSOR_MAP_BYTES]
    if not isinstance(descriptors, list | tuple) or len(descriptors) != len(positions):
        return {}
    maps = {}
    for position, descriptor in zip(positions, descriptors, strict=True):
        if not isinstance(descriptor, Mapping) or descriptor.get("is_im2col"):
            continue
        # `block_size` is already the box of one copy, cut to the swizzle's width, with the innermost size last.
        box, swizzle, size = (
            _sizes(descriptor.get("block_size")),
            descriptor.get("swizzle"),
            descriptor.get("elem_size"),
        )
        if box and isinstance(swizzle, int) and swizzle in _SWIZZLE_BYTES and size in (1, 2, 4, 8):
            padded_bits = 4 if descriptor.get("fp4_padded") else 0
            maps[position, 0] = TensorMap(box[::-1], int(size), _SWIZZLE_BYTES[swizzle], padded_bits=padded_bits)
    return maps
