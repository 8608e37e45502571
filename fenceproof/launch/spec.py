"""Reads a spec. What needs the kernel's parameters is checked later, in `params`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from fenceproof.launch.assume import Relation, parse_relation
from fenceproof.launch.demangle import names_kernel
from fenceproof.launch.fields import FIELD_BYTES, FieldName
from fenceproof.launch.names import NAME, Names, Positions, StandIns
from fenceproof.launch.tables import Document, Table, parse_toml
from fenceproof.launch.types import ACCEPTABLE, WRITERS, Accepted, Buffer, ParamKey, SharedPart, TensorMap
from fenceproof.ptx.syntax import Dim3
from fenceproof.ptx.text import decode, excerpt, read_bytes

FORMAT = 1
MAX_BYTES = 1 << 20
MAX_THREADS = 1024
MAX_CLUSTER = 16
MAX_DYNAMIC_SHARED = 1 << 20

_KERNEL_KEYS = ("assume", "names", "launch", "params", "shared", "tensor_map", "accept")
_TOP_KEYS = ("format", "kernel", *_KERNEL_KEYS)
_LAUNCH_KEYS = ("block", "cluster", "grid", "dynamic_shared")
_HOMES = dict.fromkeys(_TOP_KEYS[:4], "above the first table") | dict.fromkeys(_LAUNCH_KEYS, "under `[launch]`")
_KEY = re.compile(rf"(\d{{1,4}}|{NAME})(?:\s*\+\s*(\d{{1,6}}))?(?:\s*:\s*(\w+))?", re.ASCII)


class Domain(NamedTuple):
    """One entry of `[params]`."""

    key: str
    name: FieldName
    low: int | float | None = None
    high: int | float | None = None
    multiple_of: int = 1
    buffer: Buffer | None = None
    written_by: str | None = None


@dataclass(frozen=True, slots=True)
class Spec:
    document: Document
    kernel: str | None = None
    block: Dim3 | None = None
    cluster: Dim3 | None = None
    grid: Dim3 | None = None
    dynamic_shared: int | None = None
    domains: tuple[Domain, ...] = ()
    tensor_maps: Mapping[ParamKey, TensorMap] = field(default_factory=dict)  # in the order of the file
    relations: tuple[Relation, ...] = ()
    accepted: tuple[Accepted, ...] = ()
    names: tuple[str, ...] = ()  # of the first parameters
    shared_parts: tuple[SharedPart, ...] = ()
    parts: tuple[Spec, ...] = ()  # the tables `[[kernel]]`
    unbound: Table | None = None  # its text, while stand-ins take the place of the parameters that it names

    def for_kernel(self, name: str) -> Spec:
        """The first `[[kernel]]` that fits the PTX name, else the top level."""
        return next((part for part in self.parts if part.kernel and names_kernel(part.kernel, name)), self)

    def bound(self, names: Sequence[str]) -> Spec:
        """With a position for each parameter that it names."""
        return _with_parameters(self, self.unbound, Names(names)) if self.unbound else self


def find_spec(input_file: Path) -> Path | None:
    """`FILE.toml` beside the input, else `spec.toml` in its folder."""
    return next((p for p in (input_file.with_suffix(".toml"), input_file.with_name("spec.toml")) if p.is_file()), None)


def read_spec(path: str | PathLike[str]) -> Spec:
    return parse_spec(decode(read_bytes(Path(path), MAX_BYTES), str(path)), str(path))


def parse_spec(text: str, file: str = "<spec>") -> Spec:
    top = parse_toml(text, file)
    if (top.integer("format", 1, 9999) or FORMAT) > FORMAT:
        raise top.error("format", f"this release reads specs of `format = {FORMAT}`; a later one needs a later release")
    top.allow(_TOP_KEYS, _HOMES)
    kernel = top.entries.get("kernel")
    if isinstance(kernel, list | dict):
        return replace(_spec(top, None), parts=_parts(top))
    if not isinstance(kernel, str | None) or kernel == "":
        raise top.error("kernel", "`kernel` must be a name in quotes")
    return _spec(top, kernel)


def _parts(top: Table) -> tuple[Spec, ...]:
    parts: dict[str, Spec] = {}
    for table in top.tables("kernel"):
        table.allow(("name", *_KERNEL_KEYS), dict.fromkeys(_LAUNCH_KEYS, "under `[kernel.launch]`"))
        name = table.entries.get("name")
        if not (isinstance(name, str) and name):
            raise top.document.error(table.path, "each `[[kernel]]` needs a `name` in quotes")
        if name in parts:
            raise table.error("name", f"{excerpt(name)} has two tables; give each launch of a kernel its own spec")
        parts[name] = _spec(Table(replace(top.document, root=table.path), (), table.entries), name)
    return tuple(parts.values())


def _spec(top: Table, kernel: str | None) -> Spec:
    launch = top.table("launch")
    launch.allow((*_LAUNCH_KEYS, "assume"), _HOMES)
    names = top.entries.get("names", [])
    if not isinstance(names, list) or not all(isinstance(n, str) and re.fullmatch(f"(?:{NAME})?", n) for n in names):
        raise top.error("names", '`names` must list the parameters in order, such as ["out", "", "rows"]')
    spec = Spec(
        top.document,
        kernel,
        block=_shape(launch, "block", MAX_THREADS, "threads"),
        cluster=_shape(launch, "cluster", MAX_CLUSTER, "CTAs"),
        grid=_shape(launch, "grid", 1 << 63, "CTAs"),
        dynamic_shared=launch.integer("dynamic_shared", 0, MAX_DYNAMIC_SHARED),
        accepted=tuple(map(_accepted, top.tables("accept"))),
        names=tuple(names),
        shared_parts=tuple(_shared_part(top.table("shared"), name) for name in top.table("shared").entries),
    )
    spec = _with_parameters(spec, top, stand_ins := StandIns())
    return replace(spec, unbound=top) if stand_ins.used else spec


def _shared_part(shared: Table, name: str) -> SharedPart:
    if not re.fullmatch(NAME, name):
        raise shared.error(name, f"{excerpt(name)} is not a name")
    part = shared.table(name)
    part.allow(("offset", "bytes"))
    start, size = part.integer("offset", 0, MAX_DYNAMIC_SHARED), part.integer("bytes", 1, MAX_DYNAMIC_SHARED)
    if start is None or size is None:
        raise shared.error(name, f"`{name}` needs `offset` and `bytes`")
    return SharedPart(name, start, size)


def _with_parameters(spec: Spec, top: Table, names: Positions) -> Spec:
    params = top.table("params")
    return replace(
        spec,
        domains=tuple(_domain(params, key, names) for key in params.entries if key != "assume"),
        tensor_maps=_tensor_maps(top, names),
        # A line appended to a spec lands in its last table, so `assume` is taken there too.
        relations=tuple(found for table in (top, top.table("launch"), params) for found in _relations(table, names)),
        unbound=None,
    )


def _position(table: Table, key: str, written: str, names: Positions) -> int:
    try:
        return int(written) if written.isdigit() else names.position(written)
    except ValueError as error:
        raise table.error(key, f"`{key}` belongs {_HOMES[key]}" if key in _HOMES else str(error)) from None


def _shape(launch: Table, key: str, most: int, unit: str) -> Dim3 | None:
    sizes = launch.sizes(key, 3, min(most, (1 << 31) - 1))
    if sizes is None:
        return None
    if math.prod(sizes) > most:
        raise launch.error(key, f"a {key} has at most {most} {unit}, and this one has {math.prod(sizes)}")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def _relations(table: Table, names: Positions) -> list[Relation]:
    texts = table.entries.get("assume", [])
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise table.error("assume", '`assume` must be a list of strings, such as ["p2 <= p3"]')
    try:
        return [parse_relation(text, names) for text in texts]
    except ValueError as error:
        raise table.error("assume", str(error)) from None


def _domain(params: Table, key: str, names: Positions) -> Domain:
    match = _KEY.fullmatch(key)
    if not match or (key in _HOMES and isinstance(params.entries[key], list | str)):
        hint = f"it belongs {_HOMES[key]}" if match else 'write a name, a position, or a field such as "0+16:s32"'
        raise params.error(key, f"{excerpt(key)} does not name a parameter; {hint}")
    if (match[2] or match[3]) and match[3] not in FIELD_BYTES:
        raise params.error(key, f"{excerpt(key)} must end in `:` and one of the types {', '.join(FIELD_BYTES)}")
    name, value = FieldName(_position(params, key, match[1], names), int(match[2] or 0), match[3]), params.entries[key]
    if not isinstance(value, dict):
        return Domain(key, name, _number(params, key), _number(params, key))
    entry = params.table(key)
    entry.allow(("min", "max", "multiple_of", "buffer", "fill", "words", "written_by"))
    if entry.entries.keys() & {"buffer", "fill", "words"}:
        return Domain(key, name, buffer=_buffer(entry), written_by=_writer(entry))
    if writer := _writer(entry):
        if extra := entry.entries.keys() - {"written_by"}:
            raise entry.error(min(extra), f"`written_by` describes a pointer, which takes no `{min(extra)}`")
        return Domain(key, name, written_by=writer)
    multiple_of = entry.integer("multiple_of", 1, 1 << 63) or 1
    return Domain(key, name, _number(entry, "min"), _number(entry, "max"), multiple_of)


def _number(table: Table, key: str) -> int | float | None:
    value = table.entries.get(key)
    if isinstance(value, float | None) or (isinstance(value, int) and value.bit_length() <= 64):
        return int(value) if isinstance(value, bool) else value
    raise table.error(
        key, f"{excerpt(key)} must be a number of up to 64 bits, or a table such as {{ min = 0, max = 64 }}"
    )


def _writer(entry: Table) -> str | None:
    writer = entry.entries.get("written_by")
    if writer is not None and writer not in WRITERS:
        raise entry.error("written_by", f"`written_by` must be one of: {', '.join(WRITERS)}")
    return writer and str(writer)


def _buffer(entry: Table) -> Buffer:
    size = entry.integer("buffer", 0, 1 << 48)
    if size is None:
        raise entry.error("fill", "`fill` and `words` need `buffer`, its size in bytes")
    if extra := entry.entries.keys() - {"buffer", "fill", "words", "written_by"}:
        raise entry.error(min(extra), f"a buffer takes `fill` and `words`, but no `{min(extra)}`")
    table, words = entry.table("words"), {}
    for key in table.entries:
        if not re.fullmatch(r"[0-9]{1,15}", key) or int(key) % 4 or int(key) + 4 > size:
            raise table.error(key, f"the word offset {excerpt(key)} must be a multiple of 4 inside the buffer")
        words[int(key)] = (table.integer(key, -(1 << 31), (1 << 32) - 1) or 0) % (1 << 32)
    return Buffer(size, entry.integer("fill", 0, 255), words)


def _accepted(entry: Table) -> Accepted:
    entry.allow(("kind", "at", "reason"), _HOMES)
    kind, at, reason = (entry.entries.get(key) for key in ("kind", "at", "reason"))
    if kind not in ACCEPTABLE:
        raise entry.error("kind", f"`kind` must be one of: {', '.join(ACCEPTABLE)}")
    place = re.fullmatch(r"(?:(.+):)?([0-9]{1,9})", str(at))
    if not place:
        raise entry.error("at", '`at` must be a source line such as "sort.cuh:212", or the number of a PTX line')
    if not (isinstance(reason, str) and reason.strip()):
        raise entry.error("reason", "`reason` must say why the obligation holds")
    return Accepted(kind, place[1] or "", int(place[2]), reason)


def _tensor_maps(top: Table, names: Positions) -> dict[ParamKey, TensorMap]:
    maps = {}
    for entry in top.tables("tensor_map"):
        entry.allow(("param", "box", "element_bytes", "swizzle", "shape", "padded_bits"), _HOMES)
        box, element_bytes = entry.sizes("box", 5, 1024), entry.one_of("element_bytes", (1, 2, 4, 8))
        if box is None or element_bytes is None or "param" not in entry.entries:
            raise top.document.error(entry.path, "a tensor map needs `param`, `box` and `element_bytes`")
        param = entry.entries["param"]
        match = _KEY.fullmatch(str(param)) if isinstance(param, str) or (type(param) is int and param < 9999) else None
        if not match or match[3]:
            raise entry.error("param", '`param` must be a name, a position such as "5", or "5+128" inside a struct')
        key = _position(entry, "param", match[1], names), int(match[2] or 0)
        shape = entry.sizes("shape", 5, 1 << 32)
        if key in maps:
            raise entry.error("param", f"parameter {param} has two tensor maps")
        if shape and len(shape) != len(box):
            raise entry.error("shape", f"`shape` has {len(shape)} dimensions, but `box` has {len(box)}")
        if (padded_bits := entry.one_of("padded_bits", (4, 6))) and element_bytes != 1:
            raise entry.error("padded_bits", "padded elements take one byte each, so `element_bytes` must be 1")
        swizzle = entry.one_of("swizzle", (0, 32, 64, 128))
        maps[key] = TensorMap(box, element_bytes, swizzle or 0, shape, padded_bits or 0)
    return maps
