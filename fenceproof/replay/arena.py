"""The global memory and the parameters of a replay. All buffers lie in one allocation, so one copy resets them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fenceproof.launch.types import EARLIER_LAUNCH, NOBODY, Buffer, Launch, ParamKey, TensorMap
from fenceproof.ptx.syntax import Function
from fenceproof.replay.errors import CannotRun
from fenceproof.replay.parameters import float_factors, pointers_of
from fenceproof.replay.tensors import UNSIZED, encodable, shape_and_strides, span
from fenceproof.results import Finding, Witness

MAP_BYTES = 128
MAX_BYTES = 2 << 30
_ALIGN = 512


@dataclass(frozen=True, slots=True)
class Region:
    label: str
    offset: int
    size: int
    fill: int | None = None
    known: Mapping[int, bytes] = field(default_factory=dict)  # by offset into the region
    is_late: bool = False  # an earlier launch, which this one overlaps, may still write it


@dataclass(frozen=True, slots=True)
class Tensor:
    key: ParamKey
    layout: TensorMap
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    data: Region
    home: Region | None  # where the encoded map lies, if it is not passed by value


Encoder = Callable[[Tensor, int], bytes]  # a tensor and the address of its data give the map's 128 bytes


@dataclass(frozen=True, slots=True)
class Arena:
    regions: tuple[Region, ...]
    parameter_sizes: tuple[int, ...]
    values: Mapping[ParamKey, bytes]
    pointers: Mapping[ParamKey, Region]
    tensors: tuple[Tensor, ...]
    digests: Region | None = None  # of what an observed load got, a word for each thread of a CTA

    @property
    def size(self) -> int:
        return max((_end(region) for region in self.regions), default=_ALIGN)

    def parameters(self, base: int, encode: Encoder) -> list[bytes]:
        fields = dict(self.values)
        fields |= {key: (base + region.offset).to_bytes(8, "little") for key, region in self.pointers.items()}
        fields |= {t.key: encode(t, base + t.data.offset) for t in self.tensors if t.home is None}
        blobs = [bytearray(size) for size in self.parameter_sizes]
        for (position, offset), data in fields.items():
            if position >= len(blobs) or offset + len(data) > len(blobs[position]):
                raise CannotRun(f"the kernel has no {len(data)} bytes at parameter {_name((position, offset))}")
            blobs[position][offset : offset + len(data)] = data
        return [bytes(blob) for blob in blobs]

    def contents(self, base: int, encode: Encoder, seed: int | None) -> NDArray[np.uint8]:
        """Bytes that nobody gives are random, so that a wrong one shows; without a seed they are 0."""
        memory = np.zeros(self.size, np.uint8) if seed is None else _random_bytes(self.size, seed)
        for region in self.regions:
            if region.fill is not None:
                memory[region.offset : region.offset + region.size] = region.fill
            for offset, data in region.known.items():
                if 0 <= offset <= region.size - len(data):
                    memory[region.offset + offset :][: len(data)] = list(data)
        for tensor in self.tensors:
            if tensor.home is not None:
                memory[tensor.home.offset :][:MAP_BYTES] = list(encode(tensor, base + tensor.data.offset))
        return memory

    def sectors(self, count: int) -> list[int]:
        """Offsets of the first 32-byte sectors of each buffer, repeated until there are `count`."""
        offsets = [r.offset + at for at in range(0, 32 * count, 32) for r in self.regions if at < r.size] or [0]
        return [offsets[i % len(offsets)] for i in range(count)]


def _random_bytes(size: int, seed: int) -> NDArray[np.uint8]:
    # Moderate as f16, bf16 and f32, so that no infinity swallows a difference. No tile is as long as the period.
    period = np.random.default_rng(seed).integers(0, 1 << 16, min(size // 2, 1_000_003), np.uint16) & 0x8FFF | 0x3000
    return np.resize(period.astype(np.uint16), size // 2).view(np.uint8)


def _end(region: Region) -> int:
    return (region.offset + region.size) // _ALIGN * _ALIGN + 2 * _ALIGN


def _name(key: ParamKey) -> str:
    return f"{key[0]}+{key[1]}" if key[1] else str(key[0])


def _little(value: int, size: int) -> bytes:
    return (value % (1 << 8 * size)).to_bytes(size, "little")


def _is_late(launch: Launch, key: ParamKey) -> bool:
    """Where the spec names such buffers, the others may be read early on purpose."""
    writer = launch.written_by.get(key)
    return writer == EARLIER_LAUNCH if EARLIER_LAUNCH in launch.written_by.values() else writer != NOBODY


def _values(kernel: Function, launch: Launch, finding: Finding, witness: Witness) -> Iterator[tuple[ParamKey, bytes]]:
    for key, param in launch.params.items():
        if param.buffer is None:
            nearest_zero = min(max(0, -(-param.low // param.multiple_of) * param.multiple_of), param.high)
            yield key, _little(nearest_zero, param.size)
    given = {value.key: value for value in witness.values}
    yield from ((key, _little(value.value, value.size)) for key, value in given.items())
    # A free factor of 0, such as a GEMM's alpha, would make right and wrong results equal.
    named = {name.split(":")[0] for name in finding.inputs}
    for key in float_factors(kernel) - launch.params.keys():
        if _name(key) not in named and (key not in given or given[key].value == 0):
            yield key, np.float32(1).tobytes()


def lay_out(
    kernel: Function,
    launch: Launch,
    finding: Finding,
    witness: Witness,
    observed: str = "",
    zeroed: Collection[ParamKey] = (),
) -> Arena:
    """`observed` names the loads whose values are to be compared too. `zeroed` buffers get no random bytes."""
    regions: list[Region] = []

    def allocate(label: str, buffer: Buffer, pointer: ParamKey | None = None) -> Region:
        is_late = pointer is not None and _is_late(launch, pointer)
        fill = 0 if buffer.fill is None and pointer in zeroed else buffer.fill
        known = {offset: _little(word, 4) for offset, word in buffer.words.items()}
        known |= {m.offset: _little(m.value, m.size) for m in witness.memory if m.pointer == pointer}
        regions.append(Region(label, _end(regions[-1]) if regions else 0, buffer.size, fill, known, is_late))
        return regions[-1]

    sizes = tuple(param.size or 0 for param in kernel.params)
    values = dict(_values(kernel, launch, finding, witness))
    maps = {key: encodable(inferred) for key, inferred in witness.tensor_maps.items()} | {**launch.tensor_maps}
    buffers = {key: Buffer(UNSIZED) for key in (*witness.pointers, *(pointers_of(kernel) - values.keys()))}
    buffers |= {key: param.buffer for key, param in launch.params.items() if param.buffer is not None}
    pointers = {
        key: allocate(f"parameter {_name(key)}", buffers[key], key) for key in sorted(buffers.keys() - maps.keys())
    }
    tensors = []
    for key, layout in sorted(maps.items()):
        if layout.padded_bits:
            raise CannotRun(f"the tensor map of parameter {_name(key)} has padded elements")
        shape, strides = shape_and_strides(layout)
        data = allocate(f"the tensor of parameter {_name(key)}", Buffer(span(shape, strides)), key)
        by_value = key[0] < len(sizes) and sizes[key[0]] >= key[1] + MAP_BYTES and key not in pointers_of(kernel)
        if not by_value:
            pointers[key] = allocate(f"the tensor map of parameter {_name(key)}", Buffer(MAP_BYTES))
        tensors.append(Tensor(key, layout, shape, strides, data, pointers.get(key)))
    digests = allocate(observed, Buffer(4 * launch.threads, fill=0)) if observed else None
    arena = Arena(tuple(regions), sizes, values, pointers, tuple(tensors), digests)
    if arena.size > MAX_BYTES:
        raise CannotRun(f"its buffers take {arena.size >> 20} MiB, and the limit is {MAX_BYTES >> 20} MiB")
    return arena
