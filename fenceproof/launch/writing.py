"""Writes a launch as the text of a spec."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

from fenceproof.launch.fields import FieldName
from fenceproof.launch.host import HostLaunch
from fenceproof.launch.spec import FORMAT

Params = Mapping[str, int | Mapping[str, int]]  # as under `[params]`


def spec_text(kernel: str, launch: HostLaunch, params: Params | None = None) -> str:
    return "\n".join([f"format = {FORMAT}", f"kernel = {json.dumps(kernel)}", *_lines(launch, params or {}, ""), ""])


def spec_text_of_several(launches: Mapping[str, HostLaunch]) -> str:
    lines = [f"format = {FORMAT}"]
    for kernel, launch in launches.items():
        lines += ["", "[[kernel]]", f"name = {json.dumps(kernel)}", *_lines(launch, {}, "kernel.")]
    return "\n".join([*lines, ""])


def _lines(launch: HostLaunch, params: Params, within: str) -> Iterator[str]:
    if any(launch.names):
        yield f"names = {json.dumps(launch.names)}"
    yield from ("", f"[{within}launch]")
    yield from _entries(launch, "block", "cluster", "grid", "dynamic_shared")
    if params:
        yield from ("", f"[{within}params]")
    for key, value in params.items():
        text = value if isinstance(value, int) else f"{{ {', '.join(f'{k} = {n}' for k, n in value.items())} }}"
        yield f"{key if key.isascii() and key.replace('_', '').isalnum() else json.dumps(key)} = {text}"
    if launch.shared_parts:
        yield from ("", f"[{within}shared]")
    for part in launch.shared_parts:
        yield f"{json.dumps(part.label)} = {{ offset = {part.start}, bytes = {part.size} }}"
    for (position, offset), tensor_map in launch.tensor_maps.items():
        yield from ("", f"[[{within}tensor_map]]", f'param = "{FieldName(position, offset)}"')
        yield from _entries(tensor_map, "box", "element_bytes", "swizzle", "shape")
        yield from [f"padded_bits = {tensor_map.padded_bits}"] if tensor_map.padded_bits else []


def _entries(owner: object, *keys: str) -> Iterator[str]:
    return (f"{key} = {json.dumps(value)}" for key in keys if (value := getattr(owner, key)) is not None)
