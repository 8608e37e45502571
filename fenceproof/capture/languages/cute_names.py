"""The names in a CuTe DSL kernel. They are gone once it is lowered, so they are taken while it is traced."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fenceproof.launch.params import TENSOR_MAP_BYTES
from fenceproof.launch.types import SharedPart

_PARAMETER = re.compile(r"\.param\b[^,]*?\.([a-z]\d+)\b[^,\[]*(?:\[(\d+)\])?")
_STATIC_LAYOUT = re.compile(r"!cute\.(?:composed_)?layout<[^?]*")
_FIELD = re.compile(r'"([A-Za-z_][\w.]*):(\d+):(\d+)"')


class Operand(NamedTuple):
    name: str  # of the Python argument that it is part of
    type: str  # in MLIR


@dataclass(slots=True)
class Traced:
    """One kernel."""

    function: str
    operands: list[Operand] = field(default_factory=list)
    constants: dict[str, str] = field(default_factory=dict)
    shared: tuple[SharedPart, ...] = ()


def constants_of(name: str, argument: object) -> dict[str, str]:
    """Of an argument that the kernel is specialized for: its value, or the settings of an object such as `self`."""
    settings = {name: argument} if _is_plain(argument) else getattr(argument, "__dict__", {})
    return {key: getattr(value, "__name__", str(value))[:40] for key, value in settings.items() if _is_plain(value)}


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, int | float | str | type | None)


def parameter_names(ptx: str, kernel: str, operands: Sequence[Operand]) -> tuple[str, ...]:
    """Lowering keeps the order, but drops what is constant or unused. A parameter is named if only one name can fit."""
    head = re.search(rf"\.entry\s+{re.escape(kernel)}\s*\(([^)]*)\)", ptx)
    parameters = _PARAMETER.findall(head[1]) if head else []
    kept = [operand for operand in operands if not _STATIC_LAYOUT.fullmatch(operand.type)]
    earliest = _first_fits(parameters, kept, range(len(kept)))
    latest = _first_fits(parameters[::-1], kept, reversed(range(len(kept))))[::-1]
    if not len(earliest) == len(latest) == len(parameters):
        return ()
    choices = (
        {operand.name for operand in kept[first : last + 1]} for first, last in zip(earliest, latest, strict=True)
    )
    return tuple(names.pop() if len(names) == 1 else "" for names in choices)


def _first_fits(parameters: Sequence[tuple[str, str]], operands: Sequence[Operand], order: Iterable[int]) -> list[int]:
    left = iter(order)
    found = (next((at for at in left if _fits(operands[at].type, *parameter)), None) for parameter in parameters)
    return [at for at in found if at is not None]


def _fits(operand: str, declared: str, count: str) -> bool:
    if scalar := re.fullmatch(r"([if])(32|64)", operand):
        return not count and declared[1:] == scalar[2] and (declared[0] != "f" or scalar[1] == "f")
    if re.match(r"!cute_nvgpu\.atom\.non_exec_\w*tma", operand):
        return int(count or 0) >= TENSOR_MAP_BYTES
    return declared[0] != "f"


def shared_parts(ir: str, kernel: str) -> tuple[SharedPart, ...]:
    """The fields of the struct that a kernel allocates first. Where its other allocations lie is decided later."""
    body = re.split(r"\.func ", ir.partition(f"@{kernel}(")[2])[0]
    allocations = [line for line in body.splitlines() if "smem.partition_id" in line]
    if len({re.findall(r"smem\.partition_id = (\d+)", line)[0] for line in allocations}) != 1:
        return ()
    fields = _FIELD.findall(allocations[0])
    return tuple(SharedPart(name, int(offset), int(size)) for name, size, offset in fields if int(size))
