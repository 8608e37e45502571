"""The interpreter against a GPU's answers. HARDWARE_ANSWERS may name the full output of benchmarks/hardware."""

import gzip
import json
import os
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import support
from interpreting import finish

from fenceproof.launch.types import TensorMap
from fenceproof.oracles.interpret.footprints import Map, box_in_shared, spans_of
from fenceproof.results import Loaded

FIXTURE = os.environ.get("HARDWARE_ANSWERS", support.ROOT / "tests/data/hardware.json.gz")
ANSWERS = json.loads(gzip.decompress(Path(FIXTURE).read_bytes()))
INTEGERS = runpy.run_path(str(support.ROOT / "benchmarks/hardware/integer_probes.py"))
FOOTPRINTS = runpy.run_path(str(support.ROOT / "benchmarks/hardware/footprint_probes.py"))
POOL = ".extern .shared .align 1024 .b8 pool[];\n"
HEADER = f".version 8.8\n.target sm_90a\n.address_size 64\n{POOL}"
BASE = 1024


def spec(threads, ctas=1):
    buffers = "0 = { buffer = 65536 }\n1 = { buffer = 65536 }"
    return f"[launch]\nblock = [{threads}, 1, 1]\ngrid = [{ctas}, 1, 1]\n[params]\n{buffers}"


def output(machine, size, count):
    (results,) = (buffer for buffer in machine.world.buffers if buffer.name.endswith("parameter 1"))
    return [machine.contents.read(results, size * i, size) for i in range(count)]


def test_integer_instructions():
    wrong = {}
    for probe in ANSWERS["integers"]:
        rows = probe["rows"]
        memory = [Loaded((0, 0), 32 * i + 8 * j, 8, x) for i, row in enumerate(rows) for j, x in enumerate(row[:-1])]
        text = HEADER + INTEGERS["kernel"]("k", probe["code"], probe["result"], probe["operands"])
        threads = min(len(rows), 1024)
        results = output(finish(text, spec(threads, len(rows) // threads), memory=tuple(memory)), 8, len(rows))
        if misses := [(*row, ours) for row, ours in zip(rows, results, strict=True) if row[-1] != ours]:
            wrong[probe["code"]] = len(misses), [hex(x) for x in misses[0]]
    assert not wrong


@pytest.mark.parametrize("probe", ANSWERS["matrices"], ids=lambda probe: probe["opcode"])
def test_matrix_fragments(probe):
    memory = tuple(Loaded((0, 0), 4 * lane, 4, row) for lane, row in enumerate(probe["rows"]))
    got = output(finish(HEADER + FOOTPRINTS["matrix_kernel"]("k", probe), spec(32), memory=memory), 2, 1024)
    for lane, offsets in enumerate(probe["elements"]):
        if probe["opcode"].startswith("ld"):
            assert got[8 * lane : 8 * lane + len(offsets)] == offsets
        else:
            assert [got[offset // 2] for offset in offsets] == [8 * lane + i for i in range(len(offsets))]


def test_wgmma_operands():
    other = BASE + FOOTPRINTS["OPERAND"]
    for probe in ANSWERS["wgmma"]:
        descriptors = probe["descriptor"] + (BASE >> 4), other >> 4 | 8 << 16 | 32 << 32
        body = ".reg .b32 %d, %v; .reg .b64 %sought, %other; mov.u32 %v, pool;\n"
        body += "mov.b64 %sought, {}; mov.b64 %other, {};\n".format(*descriptors) + probe["instruction"]
        slots = [s for s in finish(support.kernel_text(body, threads=128, before=POOL)).stamps if s.shape.low < other]
        read = {slot.warp: [[start - BASE, end - BASE] for _, start, end in slot.pieces] for slot in slots}
        assert [read[warp] for warp in range(4)] == probe["warps"], probe["instruction"]


def test_tensor_boxes():
    for probe in ANSWERS["tensors"]:
        given = TensorMap(tuple(probe["box"]), probe["element"], probe["swizzle"], tuple(probe["shape"]))
        tensor = replace(Map.from_spec(given, 0), steps=(*probe["steps"], 1, 1, 1)[:5])
        assert [list(span) for span in tensor.box_in_global(probe["corner"])] == probe["global"], probe
        spans = box_in_shared(probe["address"], tensor.box_bytes, tensor.swizzle, tensor.row_bytes)
        words = {word for start, end in spans for word in range(start, end, 4)}
        measured = {word for start, end in probe["shared"] for word in range(start, end, 4)}
        if probe["store"] and sum(end - start for start, end in probe["global"]) < tensor.box_bytes:
            assert measured <= words, probe  # what is clipped cannot show that it was read
        else:
            assert [list(span) for span in spans_of(words, 4)] == probe["shared"], probe
        assert probe["store"] or (probe["completed"] and probe["bytes"] == tensor.box_bytes)
