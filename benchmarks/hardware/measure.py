"""Asks a Hopper GPU what the probes do, and writes its answers. Needs ptxas, CuPy and cuda-bindings.

python benchmarks/hardware/measure.py answers.json.gz
"""

import ctypes
import gzip
import json
import subprocess
import sys
import tempfile
from itertools import accumulate
from math import prod
from operator import mul
from pathlib import Path

import footprint_probes as footprints
import integer_probes as integers
import numpy as np

HEADER = ".version 8.8\n.target sm_90a\n.address_size 64\n.extern .shared .align 16 .b8 pool[];\n"
ROWS = 2048  # for each integer instruction
WGMMA_SHAPE = ("type", "n", "sparse", "operand", "mn_major")


def wgmma_name(probe):
    return "wgmma_" + "_".join(str(probe[key]) for key in WGMMA_SHAPE)


def assemble(folder):
    kernels = {}
    for i, (code, result, kinds) in enumerate(integers.probes()):
        kernels[f"integer{i}"] = integers.kernel(f"integer{i}", code, result, [*map(integers.width, kinds)])
    for i, probe in enumerate(footprints.matrix_probes()):
        kernels[f"matrix{i}"] = footprints.matrix_kernel(f"matrix{i}", probe)
    for probe in footprints.wgmma_probes():
        kernels[wgmma_name(probe)] = footprints.wgmma_kernel(wgmma_name(probe), probe)
    for name, store, rank in ((f"tensor{s}{r}", s, r) for s in (False, True) for r in (2, 3)):
        kernels[name] = footprints.tensor_kernel(name, store, rank)
    source, binary = folder / "probes.ptx", folder / "probes.cubin"
    source.write_text(HEADER + "".join(kernels.values()))
    subprocess.run(["ptxas", "-arch=sm_90a", source, "-o", binary], check=True)
    return binary


class Gpu:
    def __init__(self, binary):
        import cupy

        self.cupy, self.module = cupy, cupy.RawModule(path=str(binary))
        self.name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()

    def launch(self, name, ctas, threads, shared, *arguments):
        function = self.module.get_function(name)
        function.max_dynamic_shared_size_bytes = shared + 2048
        function((ctas,), (threads,), arguments, shared_mem=shared + 2048)
        self.cupy.cuda.runtime.deviceSynchronize()

    def integers(self):
        for i, (code, result, kinds) in enumerate(integers.probes()):
            rows = integers.operands(code, kinds, ROWS)
            padded = np.array([row + [0] * (4 - len(row)) for row in rows], dtype=np.uint64)
            results = self.cupy.zeros(ROWS, np.uint64)
            self.launch(f"integer{i}", ROWS // 32, 32, 0, self.cupy.asarray(padded), results)
            rows = [[*row, answer] for row, answer in zip(rows, results.get().tolist(), strict=True)]
            yield {"code": code, "operands": [*map(integers.width, kinds)], "result": result, "rows": rows}

    def matrices(self):
        for i, probe in enumerate(footprints.matrix_probes()):
            out, count = self.cupy.zeros(1024, np.uint16), 2 * probe["registers"]
            self.launch(f"matrix{i}", 1, 32, 2048, self.cupy.asarray(probe["rows"], np.uint32), out)
            got = out.get().tolist()
            if probe["opcode"].startswith("st"):
                assert len(got) - got.count(0xFFFF) == 32 * count
                got = [2 * got.index(tag) if tag % 8 < count else 0 for tag in range(256)]
            yield {**probe, "elements": [got[8 * lane : 8 * lane + count] for lane in range(32)]}

    def wgmma(self):
        for probe in footprints.wgmma_probes():
            out, shared = self.cupy.zeros(footprints.OPERAND // 16, np.uint32), footprints.OPERAND + footprints.OTHER
            self.launch(wgmma_name(probe), len(out), 128, shared, np.uint64(footprints.descriptor(probe)), out)
            warps = [_spans(np.flatnonzero(out.get() >> warp & 1), 16) for warp in range(4)]
            instruction = footprints.wgmma_instruction(probe, ["%d"], "%sought", "%other")
            yield {**probe, "descriptor": footprints.descriptor(probe), "instruction": instruction, "warps": warps}

    def tensors(self):
        for probe in footprints.tensor_probes():
            words = prod(probe["shape"]) * probe["element"] // 4
            tensor = self.cupy.arange(1, 4 * words, 4, dtype=np.uint32) * (not probe["store"])
            size = probe["element"] * prod(-(-n // step) for n, step in zip(probe["box"], probe["steps"], strict=True))
            out = self.cupy.zeros(footprints.TILE // 4 + 1, np.uint32)
            numbers = map(np.int32, [probe["address"], size, *probe["corner"], 0][:5])
            encoded = self.cupy.asarray(np.frombuffer(_encode(probe, tensor.data.ptr), np.uint8))
            self.launch(f"tensor{probe['store']}{len(probe['box'])}", 1, 32, footprints.TILE, encoded, out, *numbers)
            if probe["store"]:
                written = tensor.get()
                in_shared, in_global = written[written > 0] // 4, np.flatnonzero(written)
                yield {**probe, "shared": _spans(in_shared, 4), "global": _spans(in_global, 4)}
            else:
                tile = out.get()[:-1]
                in_shared, read = (
                    np.flatnonzero(tile != footprints.POISON),
                    tile[(tile != footprints.POISON) & (tile > 0)],
                )
                spans = {"shared": _spans(in_shared, 4), "global": _spans(read // 4, 4)}
                yield {**probe, **spans, "bytes": size, "completed": bool(out.get()[-1])}


def _spans(indices, size):
    spans = []
    for start in sorted({size * index for index in indices.tolist()}):
        if spans and spans[-1][1] == start:
            spans[-1][1] += size
        else:
            spans.append([start, start + size])
    return spans


def _encode(probe, address):
    from cuda.bindings import driver as cu

    strides = [probe["element"] * size for size in accumulate(probe["shape"][:-1], mul)]
    status, encoded = cu.cuTensorMapEncodeTiled(
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * probe['element']}"),
        len(probe["box"]),
        address,
        [cu.cuuint64_t(size) for size in probe["shape"]],
        [cu.cuuint64_t(stride) for stride in strides],
        [cu.cuuint32_t(size) for size in probe["box"]],
        [cu.cuuint32_t(step) for step in probe["steps"]],
        cu.CUtensorMapInterleave(0),
        cu.CUtensorMapSwizzle((0, 32, 64, 128).index(probe["swizzle"])),
        cu.CUtensorMapL2promotion(0),
        cu.CUtensorMapFloatOOBfill(0),
    )
    if status != cu.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{status} for {probe}")
    return ctypes.string_at(encoded.getPtr(), 128)


def main(output):
    with tempfile.TemporaryDirectory() as folder:
        gpu = Gpu(assemble(Path(folder)))
        answers = {"version": 1, "device": gpu.name}
        try:
            for family in (gpu.integers, gpu.matrices, gpu.wgmma, gpu.tensors):
                answers[family.__name__] = []
                for answer in family():
                    answers[family.__name__].append(answer)
                print(family.__name__, len(answers[family.__name__]), flush=True)
        finally:
            output.write_bytes(gzip.compress(json.dumps(answers, separators=(",", ":")).encode(), 6))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
