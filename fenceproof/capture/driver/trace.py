"""Reads what `recorder.c` wrote: each launch, with the code that it ran and the tensor maps among its parameters."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fenceproof.capture.tensor_maps import encoded
from fenceproof.errors import InputError
from fenceproof.launch.params import TENSOR_MAP_BYTES
from fenceproof.launch.types import ParamKey, TensorMap
from fenceproof.ptx.syntax import Dim3

_MAP_ALIGNMENT = 8  # 64 among the parameters as a whole, but a struct that holds one may be packed
_LARGE_TENSOR = 1 << 8 * 10 + 5  # a bit of a map that CUTLASS and Triton may clear once it is encoded


@dataclass(frozen=True, slots=True)
class Image:
    """PTX, a cubin or a fatbin that the program gave the driver."""

    path: Path
    triton_cache: str = ""


@dataclass(frozen=True, slots=True)
class Launched:
    name: str
    images: tuple[Image, ...]
    capability: int
    grid: Dim3
    block: Dim3
    cluster: Dim3 | None
    dynamic_shared: int
    parameters: tuple[bytes, ...]
    extents: Mapping[ParamKey, int]  # of each pointer: the bytes up to the end of its allocation
    has_inner_pointer: bool  # one that is past the start of its allocation
    tensor_maps: Mapping[ParamKey, TensorMap | None]


@dataclass(slots=True)
class Trace:
    launches: list[Launched] = field(default_factory=list)
    incomplete: list[str] = field(default_factory=list)  # kernels with more distinct launches than are recorded
    failures: list[InputError] = field(default_factory=list)


def read_traces(folder: Path) -> Trace:
    """Each process has a folder of its own within it."""
    trace = Trace()
    for path in sorted(folder.glob("*/trace.jsonl"), key=os.path.getmtime):
        process = _Process(path.parent, trace)
        with path.open() as lines:
            for line in lines:
                if line.endswith("\n"):  # else the process was killed as it wrote
                    process.read(json.loads(line))
    return trace


def _text(hexadecimal: str) -> str:
    return os.fsdecode(bytes.fromhex(hexadecimal))


def _without_address(tensor_map: bytes) -> int:
    return (int.from_bytes(tensor_map, "little") & ~_LARGE_TENSOR) >> 64


class _Process:
    def __init__(self, folder: Path, trace: Trace) -> None:
        self._folder, self._trace = folder, trace
        self._images: dict[int, tuple[Image, ...]] = {}  # by the handle of a module, library, link or kernel
        self._linked: dict[bytes, tuple[Image, ...]] = {}  # what went into each cubin that the driver linked
        self._maps: dict[int, TensorMap | None] = {}

    def read(self, event: Mapping[str, Any]) -> None:
        handle = event["handle"]
        held = self._images.get(handle, ())
        match event["event"]:
            case "new":
                self._images[handle] = ()
            case "image":
                image = Image(self._folder / f"{event['number']}.bin", _text(event["triton_cache"]))
                inputs = self._linked.get(image.path.read_bytes()) if self._linked and image.path.is_file() else None
                self._images[handle] = (*held, *(inputs or ()), image)
            case "file":
                self._images[handle] = (Image(Path(_text(event["path"]))),)
            case "linked":
                self._linked[held[-1].path.read_bytes()] = held[:-1]
            case "derived":
                self._images[handle] = self._images.get(event["from"], ())
            case "map":
                described = encoded(*(event[key] for key in ("type", "box", "steps", "interleave", "swizzle", "shape")))
                self._maps[_without_address(bytes.fromhex(event["bytes"]))] = described
            case "launch":
                self._trace.launches.append(self._launch(event, held))
            case "dropped":
                self._trace.incomplete.append(_text(event["name"]))
            case "fault":
                cause = f"a process could not be recorded: {_text(event['cause'])}"
                self._trace.failures.append(InputError("fenceproof run", None, cause))

    def _launch(self, event: Mapping[str, Any], images: tuple[Image, ...]) -> Launched:
        parameters = tuple(map(bytes.fromhex, event["parameters"]))
        return Launched(
            _text(event["name"]),
            images,
            event["capability"],
            tuple(event["grid"]),
            tuple(event["block"]),
            tuple(event["cluster"]) if all(event["cluster"]) else None,
            event["shared"],
            parameters,
            {(position, offset): after for position, offset, _, after in event["pointers"]},
            any(before for _, _, before, _ in event["pointers"]),
            dict(self._maps_in(parameters)),
        )

    def _maps_in(self, parameters: Sequence[bytes]) -> Iterator[tuple[ParamKey, TensorMap | None]]:
        for position, data in enumerate(parameters if self._maps else ()):
            for offset in range(0, len(data) - TENSOR_MAP_BYTES + 1, _MAP_ALIGNMENT):
                if (bits := _without_address(data[offset : offset + TENSOR_MAP_BYTES])) in self._maps:
                    yield (position, offset), self._maps[bits]
