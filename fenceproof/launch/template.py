"""Writes a spec for a user to complete: what was inferred as keys, and all else as comments."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from fenceproof.errors import Undecided
from fenceproof.launch.demangle import short_name
from fenceproof.launch.fields import FIELD_BYTES
from fenceproof.launch.resolve import resolve_launch
from fenceproof.launch.spec import FORMAT, parse_spec
from fenceproof.launch.types import Launch
from fenceproof.ptx.syntax import Address, Function, Instruction, Register, Symbol, Variable, Vector

_LOAD = re.compile(r"ld\.param(?:::entry)?(?:\.v\d)?\.([busf])(\d+)")


def spec_template(kernel: Function, metadata: Mapping[str, Any] | None, *, name_kernel: bool) -> str:
    lines = [
        f"# The launch of `{short_name(kernel.name)}`. Every key is optional; remove a `#` to use its line.",
        f"format = {FORMAT}",
        f"{'' if name_kernel else '# '}kernel = {json.dumps(kernel.name)}",
        '# assume = ["p2 <= p3"]  # relations between integer parameters; p0[12:s32] is a field of a struct',
        "",
    ]
    try:
        launch, block_known = resolve_launch(kernel, None, metadata), True
    except Undecided:
        stand_in = parse_spec(f"launch.block = {min(128, prod(kernel.maxntid or (128,)))}")
        launch, block_known = resolve_launch(kernel, stand_in, metadata), False
    lines += [*_launch(kernel, launch, block_known), "", "[params]  # one that is not named may hold any value"]
    for position, param in enumerate(kernel.params):
        if (position, 0) not in launch.tensor_maps:
            lines += _parameter(kernel, position, param)
    return "\n".join([*lines, *_tensor_maps(kernel, launch), ""])


def _launch(kernel: Function, launch: Launch, block_known: bool) -> Iterator[str]:
    def origin(start: str) -> str:
        return next(note.rpartition(", ")[2] for note in launch.assumptions if note.startswith(start))

    yield "[launch]"
    if block_known:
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


def _parameter(kernel: Function, position: int, param: Variable) -> Iterator[str]:
    converted = {i.operands[-1] for i in kernel.instructions if i.opcode.startswith("cvta.to.global") and i.operands}
    fields: dict[int, tuple[str, bool]] = {}
    for instruction in kernel.instructions:
        for offset, kind, register in _loads(instruction, param):
            fields[offset] = kind, register in converted
    if not param.is_array:
        kind, is_pointer = fields.get(0, (param.type, False))
        unused = "" if fields else ", never read"
        yield f"# {position} = {_example(kind, is_pointer or param.is_pointer)}  # {param.type}{unused}"
        return
    yield f"# parameter {position} is a struct of {param.size} bytes" + ("; the kernel reads:" if fields else "")
    for offset, (kind, is_pointer) in sorted(fields.items()):
        yield f'# "{position}+{offset}:{kind}" = {_example(kind, is_pointer)}'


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


def _tensor_maps(kernel: Function, launch: Launch) -> Iterator[str]:
    for (position, _), tensor_map in launch.tensor_maps.items():
        yield from ("", "[[tensor_map]]  # from Triton's metadata", f'param = "{position}"')
        yield f"box = {list(tensor_map.box)}  # elements, innermost first"
        yield from (f"element_bytes = {tensor_map.element_bytes}", f"swizzle = {tensor_map.swizzle}")
        yield from [f"padded_bits = {tensor_map.padded_bits}"] if tensor_map.padded_bits else []
    if not launch.tensor_maps and any(".bulk.tensor" in instruction.opcode for instruction in kernel.instructions):
        yield from (
            "",
            "# One table for each tensor map that the host encodes. Without it, the box is inferred from `expect_tx`,",
            "# and so cannot check that count.",
            "# [[tensor_map]]",
            '# param = "0"  # or "0+128" inside a struct',
            "# box = [64, 128]  # elements, innermost first",
            "# element_bytes = 2",
            "# swizzle = 128  # 0, 32, 64 or 128",
        )
