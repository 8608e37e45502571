"""Says in a spec what a recorded launch was."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fenceproof.capture.driver.trace import Launched
from fenceproof.launch.fields import FIELD_BYTES, FieldName
from fenceproof.launch.host import HostLaunch
from fenceproof.launch.params import TENSOR_MAP_BYTES
from fenceproof.launch.types import ParamKey
from fenceproof.launch.writing import spec_text
from fenceproof.ptx.syntax import Address, Function, Immediate, Register, Symbol, Vector

_LOAD = re.compile(r"ld\.param(?:::entry)?(?:\.v\d)?\.([busf])(\d+)")
_BUFFER_ALIGNMENT = 256  # that a spec promises


@dataclass(frozen=True, slots=True)
class Specs:
    """For one launch, each saying less than the one before."""

    bounded: str  # with the sizes of its buffers
    sized: str  # with its grid and its integers
    general: str  # with its block, cluster, shared memory and boxes
    aliased: tuple[str, ...]  # parameters that hold the same pointer


def integer_fields(kernel: Function) -> list[FieldName]:
    """Those that it loads as integers or pointers. One that is missed stays free, so a proof only covers more."""
    fields, ends = [], dict[int, int]()
    for position, offset, size in sorted(set(_loads(kernel)), key=lambda load: (load[:2], -load[2])):
        whole = kernel.params[position]
        if ends.get(position, 0) <= offset and offset + size <= (whole.size or 0) and whole.type[0] != "f":
            ends[position] = offset + size
            fields.append(FieldName(position, offset, None if size == whole.size else f"s{8 * size}"))
    return fields


def _loads(kernel: Function) -> Iterator[tuple[int, int, int]]:
    places = {param.name: (position, 0) for position, param in enumerate(kernel.params)}  # also registers, later
    for instruction in kernel.instructions:
        load = _LOAD.fullmatch(instruction.opcode)
        match instruction.opcode.partition(".")[0], instruction.operands:
            case "ld", (result, Address(Symbol(base) | Register(base), offset)) if load and base in places:
                (position, start), size = places[base], int(load[2]) // 8
                count = len(result.items) if isinstance(result, Vector) else 1
                if load[1] != "f" and size <= 8:
                    yield from ((position, start + offset + index * size, size) for index in range(count))
            case "mov", (Register(target), Symbol(base, offset)) if base in places:
                places[target] = places[base][0], offset
            case "add", (Register(target), Register(base), Immediate(offset)) if base in places:
                places[target] = places[base][0], places[base][1] + offset


def specs_of(launch: Launched, kernel: Function, fields: Sequence[FieldName], names: tuple[str, ...]) -> Specs:
    def key(field: FieldName) -> str:
        name = names[field.position] if field.position < len(names) else ""
        return name if name and not field.type and names.count(name) == 1 else str(field)

    values = {field: _value(launch, field) for field in fields if _is_own(launch, field)}
    pointers = {
        field: value for field, value in values.items() if field.key in launch.extents and field.type in (None, "s64")
    }
    holders = Counter(pointers.values())
    numbers = {key(field): value for field, value in values.items() if not _within(field, launch.extents, 8)}
    buffers = {
        key(field): {"buffer": launch.extents[field.key]}
        for field, address in pointers.items()
        if holders[address] == 1 and address % _BUFFER_ALIGNMENT == 0
    }
    maps = {at: tensor_map for at, tensor_map in launch.tensor_maps.items() if tensor_map}
    cluster = kernel.reqnctapercluster or launch.cluster or (1, 1, 1)
    exact = HostLaunch("", launch.block, cluster, launch.grid, launch.dynamic_shared, maps, names)
    free = replace(exact, grid=None, tensor_maps={at: replace(found, shape=None) for at, found in maps.items()})
    return Specs(
        spec_text(launch.name, exact, {**buffers, **numbers}),
        spec_text(launch.name, exact, numbers),
        spec_text(launch.name, free),
        tuple(key(field) for field, address in pointers.items() if holders[address] > 1),
    )


def _within(field: FieldName, starts: Iterable[ParamKey], size: int) -> bool:
    return any(position == field.position and 0 <= field.offset - offset < size for position, offset in starts)


def _is_own(launch: Launched, field: FieldName) -> bool:
    """Whether it was recorded, and is no part of a tensor map."""
    return field.position < len(launch.parameters) and not _within(field, launch.tensor_maps, TENSOR_MAP_BYTES)


def _value(launch: Launched, field: FieldName) -> int:
    data = launch.parameters[field.position][field.offset :]
    return int.from_bytes(data[: FIELD_BYTES[field.type]] if field.type else data, "little", signed=True)
