"""The footprints of matrix instructions and tensor copies against what a GPU touched."""

import gzip
import json
from math import prod

import pytest
import support

from fenceproof.isa import Slots, decode
from fenceproof.isa.layouts import descriptor, matrix_pieces
from fenceproof.machine.memory.tensorcore import operand_pieces, wgmma_shape
from fenceproof.machine.memory.tensormaps import _box_pieces
from fenceproof.ptx import parse

ANSWERS = json.loads(gzip.decompress((support.ROOT / "tests/data/hardware.json.gz").read_bytes()))
ELSEWHERE = 1 << 17  # where the operand lies that a probe did not measure


def effect_of(code):
    kernel = parse(support.kernel_text(f".reg .b32 %d, %v; .reg .b64 %sought, %other;\n{code}"), "k.ptx").entries[0]
    return next(
        decode(i, Slots(kernel)).effect for i in kernel.instructions if "matrix" in i.opcode or "mma_async" in i.opcode
    )


def units(spans, size):
    return {unit for start, end in spans for unit in range(start, end, size)}


@pytest.mark.parametrize("probe", ANSWERS["matrices"], ids=lambda probe: probe["opcode"])
def test_each_lane_holds_its_elements(probe):
    registers = "{" + ", ".join(["%d"] * (len(probe["elements"][0]) // 2)) + "}"
    operands = f"{registers}, [%v]" if probe["opcode"].startswith("ld") else f"[%v], {registers}"
    effect = effect_of(f"{probe['opcode']} {operands};")
    holders, givers, offsets, size = matrix_pieces(effect.rows, effect.layout)
    for lane, elements in enumerate(probe["elements"]):
        starts = [
            probe["rows"][giver] + offset
            for giver, offset in zip(givers[holders == lane], offsets[holders == lane], strict=True)
        ]
        assert units([(start, start + size) for start in starts], 2) == set(elements)


def test_each_warp_reads_its_part_of_a_wgmma_operand():
    def operand(bits, blackwell, *extent):
        return operand_pieces(descriptor(bits, blackwell), *extent)

    assert ANSWERS["wgmma"]
    other = ELSEWHERE >> 4 | 8 << 16 | 32 << 32
    for probe in ANSWERS["wgmma"]:
        descriptors = (probe["descriptor"], other) if probe["operand"] == "A" else (other, probe["descriptor"])
        shape = wgmma_shape(effect_of(probe["instruction"]), 2**128 - 1, *descriptors, operand)
        for warp, spans in enumerate(probe["warps"]):
            own = (shape.owners == 32 * warp) & (shape.starts < ELSEWHERE)
            assert units(zip(shape.starts[own], shape.ends[own], strict=True), 16) == units(spans, 16), probe[
                "instruction"
            ]


def test_a_box_fills_its_bytes_of_shared_memory():
    assert ANSWERS["tensors"]
    for probe in ANSWERS["tensors"]:
        box = [-(-size // step) for size, step in zip(probe["box"], [1, *probe["steps"][1:]], strict=True)]
        size, address = probe["element"] * prod(box), probe["address"]
        pieces = _box_pieces(address % 1024, size, probe["element"] * box[0], probe["swizzle"])
        ours = units([(address + start, address + start + length) for start, length in pieces], 4)
        clipped = probe["store"] and sum(end - start for start, end in probe["global"]) < size
        assert ours >= units(probe["shared"], 4) if clipped else ours == units(probe["shared"], 4), probe
