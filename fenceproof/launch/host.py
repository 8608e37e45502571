"""What the program that compiled a kernel knows of its launch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from fenceproof.launch.types import ParamKey, SharedPart, TensorMap
from fenceproof.ptx.syntax import Dim3


@dataclass(frozen=True, slots=True)
class HostLaunch:
    origin: str = ""  # "Triton's metadata"
    block: Dim3 | None = None
    cluster: Dim3 | None = None
    grid: Dim3 | None = None
    dynamic_shared: int | None = None
    tensor_maps: Mapping[ParamKey, TensorMap] = field(default_factory=dict)
    names: tuple[str, ...] = ()  # of the first parameters
    shared_parts: tuple[SharedPart, ...] = ()
