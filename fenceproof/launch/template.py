"""Writes a spec for a user to complete: what was inferred as keys, and all else as comments."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from fenceproof.errors import Undecided
from fenceproof.launch.demangle import short_name
from fenceproof.launch.fields import FIELD_BYTES
from fenceproof.launch.params import TENSOR_MAP_BYTES
from fenceproof.launch.resolve import resolve_launch
from fenceproof.launch.spec import FORMAT, parse_spec
from fenceproof.launch.types import Launch, ParamKey
from fenceproof.ptx.syntax import Address, Function, Instruction, Register, Symbol, Variable, Vector
from fenceproof.ptx.text import excerpt

_USAGE = "Every key is optional; remove a `#` to use its line."
_LOAD = re.compile(r"ld\.param(?:::entry)?(?:\.v\d)?\.([busf])(\d+)")


@dataclass(frozen=True, slots=True)
class Described:
    kernel: Function
    find_maps: Callable[[Function, Launch], Sequence[ParamKey]]
    metadata: Mapping[str, Any] | None = None
    launched_at: str = ""  # where the source gives its block
    names: tuple[str, ...] = ()  # of the parameters, in its source


def spec_template(described: Described, *, name_kernel: bool) -> str:
    name = described.kernel.name
    lines = [
        f"# The launch of `{short_name(name)}`. {_USAGE}",
        f"format = {FORMAT}",
        f"{'' if name_kernel else '# '}kernel = {json.dumps(name)}",
    ]
    return "\n".join([*lines, *_keys(described, ""), ""])


def spec_template_of_several(all_described: Sequence[Described]) -> str:
    lines = [f"# The launches of {len(all_described)} kernels. {_USAGE}", f"format = {FORMAT}"]
    for described in all_described:
        name = described.kernel.name
        lines += ["", f"[[kernel]]  # {short_name(name)}", f"name = {json.dumps(name)}", *_keys(described, "kernel.")]
    return "\n".join([*lines, ""])


def _keys(described: Described, within: str) -> Iterator[str]:
    kernel, metadata = described.kernel, described.metadata
    try:
        launch, block_known = resolve_launch(kernel, None, metadata), True
    except Undecided:
        stand_in = parse_spec(f"launch.block = {min(128, prod(kernel.maxntid or (128,)))}")
        launch, block_known = resolve_launch(kernel, stand_in, metadata), False
    yield '# assume = ["p2 <= p3"]  # relations between integer parameters; p0[12:s32] is a field of a struct'
    yield from ("", f"[{within}launch]")
    yield from _launch(described, launch, block_known)
    yield from ("", f"[{within}params]  # one that is not named may hold any value")
    maps, names = described.find_maps(kernel, launch), described.names or launch.names
    keys = [name if name and names.count(name) == 1 and "." not in name else str(at) for at, name in enumerate(names)]
    for position, param in enumerate(kernel.params):
        if (position, 0) in launch.tensor_maps:
            continue
        if (position, 0) in maps and param.size in (8, TENSOR_MAP_BYTES):
            yield f"# parameter {keys[position]} {'points to' if param.size == 8 else 'is'} a tensor map"
        else:
            yield from _parameter(kernel, keys[position], param)
    places = [keys[position] + f"+{offset}" * bool(offset) for position, offset in maps]
    yield from _tensor_maps(kernel, launch, places, within)


def _launch(described: Described, launch: Launch, block_known: bool) -> Iterator[str]:
    def origin(start: str) -> str:
        return next(note.rpartition(", ")[2] for note in launch.assumptions if note.startswith(start))

    kernel = described.kernel
    if described.launched_at:
        yield f"# block = [128, 1, 1]  # default: as launched at {excerpt(described.launched_at)}"
    elif block_known:
        yield f"block = {list(launch.block)}  # {origin('the block')}"
    else:
        yield "# block = [128, 1, 1]  # NEEDED: the PTX does not show it"
    if launch.cluster != (1, 1, 1):
        yield f"cluster = {list(launch.cluster)}  # {origin('the cluster')}"
    else:
        yield "# cluster = [2, 1, 1]  # default: one CTA"
    yield "# grid = [8, 1, 1]  # default: any grid; flags between CTAs need a fixed one"
    if launch.dynamic_shared is not None:
        yield f"dynamic_shared = {launch.dynamic_shared}  # bytes, from Triton's metadata"
    elif any(variable.space == "shared" and variable.size is None for variable in kernel.variables):
        yield "# dynamic_shared = 65536  # bytes; default: as many as the hardware allows"


def _parameter(kernel: Function, key: str, param: Variable) -> Iterator[str]:
    converted = {i.operands[-1] for i in kernel.instructions if i.opcode.startswith("cvta.to.global") and i.operands}
    fields: dict[int, tuple[str, bool]] = {}
    for instruction in kernel.instructions:
        for offset, kind, register in _loads(instruction, param):
            fields[offset] = kind, register in converted
    if not param.is_array:
        kind, is_pointer = fields.get(0, (param.type, False))
        unused = "" if fields else ", never read"
        yield f"# {key} = {_example(kind, is_pointer or param.is_pointer)}  # {param.type}{unused}"
        return
    yield f"# parameter {key} is a struct of {param.size} bytes" + ("; the kernel reads:" if fields else "")
    for offset, (kind, is_pointer) in sorted(fields.items()):
        yield f'# "{key}+{offset}:{kind}" = {_example(kind, is_pointer)}'


def _loads(instruction: Instruction, param: Variable) -> Iterator[tuple[int, str, Register]]:
    load = _LOAD.fullmatch(instruction.opcode)
    match instruction.operands:
        case (result, Address(Symbol(param.name), offset)) if load:
            kind = load[1].replace("b", "u") + load[2]
            for index, item in enumerate(result.items if isinstance(result, Vector) else (result,)):
                if kind in FIELD_BYTES and isinstance(item, Register):
                    yield offset + index * FIELD_BYTES[kind], kind, item


def _example(kind: str, is_pointer: bool) -> str:
    return "{ buffer = 4096 }" if is_pointer else "1.0" if kind[0] == "f" else "{ min = 0, max = 64 }"


def _copies_tensors(kernel: Function) -> bool:
    return any(".bulk.tensor" in instruction.opcode for instruction in kernel.instructions)


def _tensor_maps(kernel: Function, launch: Launch, places: Sequence[str], within: str) -> Iterator[str]:
    for (position, _), tensor_map in launch.tensor_maps.items():
        yield from ("", f"[[{within}tensor_map]]  # from Triton's metadata", f'param = "{position}"')
        yield f"box = {list(tensor_map.box)}  # elements, innermost first"
        yield from (f"element_bytes = {tensor_map.element_bytes}", f"swizzle = {tensor_map.swizzle}")
        yield from [f"padded_bits = {tensor_map.padded_bits}"] if tensor_map.padded_bits else []
    if launch.tensor_maps or not _copies_tensors(kernel):
        return
    yield ""
    yield "# One table for each tensor map that the host encodes. Without it, the box is inferred from `expect_tx`,"
    yield "# and so cannot check that count."
    for place in places or ["0"]:
        yield f"# [[{within}tensor_map]]"
        yield f'# param = "{place}"' + ("" if places else '  # or "0+128" inside a struct')
        yield from ("# box = [64, 128]  # elements, innermost first", "# element_bytes = 2")
        yield "# swizzle = 128  # 0, 32, 64 or 128"
